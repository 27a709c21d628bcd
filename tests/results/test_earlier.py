"""A complete result is never destroyed."""

import json
import multiprocessing
import os
import random
import resource
import shlex
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

import tellback
from support import command, command_line, entry_of
from support.data import COLOR_NAMES, answer_anything, answer_charts, name_colors, read_colors
from support.models import ScriptedLM
from support.server import Raw

SERVED = "local-chat-completions"


def rows_of(folder):
    """What tells each result in a folder from any other, as its table gives it."""
    found = set()
    for label, record in json.loads((folder / "run.json").read_text())["tasks"].items():
        if record["status"] == "complete" and not record["preparatory"]:
            found.add(
                (label, json.dumps([record["provenance"], record["metrics"]], sort_keys=True))
            )
    if found:
        board = tellback.table(folder, columns="headline")
        assert sum(column["is_headline"] for column in board["columns"]) >= len(found)
    return found


def everything_in(folder):
    return set().union(*(rows_of(index.parent) for index in folder.rglob("run.json")))


@pytest.fixture
def run(captionqa, tmp_path):
    def with_model(name, script=name_colors, **more):
        given = {"model": ScriptedLM(script), "model_args": f"model={name}", "data": captionqa}
        given |= {"reader": ScriptedLM(read_colors), "reader_args": "model=reader"}
        return tellback.run("captionqa", output_path=tmp_path / "run", **given | more)

    return with_model


def test_a_displaced_result_moves_whole_and_every_command_opens_it(run, tmp_path):
    old = run("old", options={"blind": True}, reader=ScriptedLM(lambda seen: "A"))
    files = {path.name: path.read_bytes() for path in (tmp_path / "run").glob("*.*")}
    run("new", lambda _: "gray", limit=2, reader=ScriptedLM(lambda seen: "A"))
    (earlier,) = (tmp_path / "run/earlier").iterdir()
    moved = {path.name: path.read_bytes() for path in earlier.iterdir()}
    assert earlier.name == "1-old"
    assert {
        n: c for n, c in files.items() if n not in (".lock", "run.json")
    }.items() <= moved.items()
    assert [row["run"] for row in tellback.table(tmp_path / "run")["rows"]] == ["new"]
    assert "blind" in [column["name"] for column in tellback.table(earlier)["columns"]]
    assert tellback.score("captionqa", earlier)["metrics"] == old["metrics"]
    assert tellback.export(earlier)["n"] == 3
    assert {row["checkpoint"] for row in tellback.items(earlier)} == {"old"}
    assert len(tellback.compare(earlier, tmp_path / "run", allow_different=True)["pairs"]) == 1
    assert "old" in tellback.report(earlier, output_path=tmp_path / "page.html").read_text()


def test_a_result_stays_until_the_next_is_complete(run, serve, tmp_path):
    def read_result():
        files = {path.name: path.read_bytes() for path in (tmp_path / "run").glob("*.*")}
        return files | {"run.json": json.loads(files["run.json"])["tasks"]}

    run("good")
    before = read_result()
    mistyped = serve(lambda _: Raw(404))
    with pytest.raises(tellback.RunError):
        run("typo", model=SERVED, model_args=mistyped.args)
    with pytest.raises(tellback.RunError):  # its captions are finished, but not its score
        run("other", lambda _: "gray", reader=ScriptedLM(lambda _: 1 / 0))
    assert read_result() == before
    assert not (tmp_path / "run/earlier").exists()

    def footnotes():
        return str(tellback.table(tmp_path / "run")["footnotes"])

    assert "A later command in the folder of good has not finished" in footnotes()
    run("good")
    assert "A later command" not in footnotes()


def test_a_table_names_the_checkpoint_that_failed(run, tmp_path):
    models = [ScriptedLM(name_colors), ScriptedLM(lambda _: 1 / 0)]
    run("", model=models, model_args=["model=good", "model=broken"])
    run("", model=models[:1], model_args=["model=late"], reader=ScriptedLM(read_colors))
    edited = json.loads((index := tmp_path / "run/late/run.json").read_text())
    edited["tasks"]["captionqa"]["status"] = "running"
    index.write_text(json.dumps(edited))
    footnotes = str(tellback.table(tmp_path / "run")["footnotes"])
    assert all(f"{name} is left out" in footnotes for name in ("broken", "late"))


def test_the_same_result_again_displaces_nothing(run, tmp_path):
    for settings in ({}, {"batch_size": 2}, {"seed": 3}):
        run("same", **settings)
    assert not (tmp_path / "run/earlier").exists()


def test_another_readers_result_takes_a_copy_of_its_captions(run, tmp_path):
    run("model")
    run("model", reader=ScriptedLM(lambda _: "A"), reader_args="model=second")
    assert entry_of(tmp_path / "run", "captionqa_caption")["replies"]["sent"] == 0
    assert tellback.export(tmp_path / "run/earlier/1-model")["n"] == 3
    assert (
        len(tellback.table(tmp_path / "run/earlier", tmp_path / "run", vary="reader")["agreement"])
        == 1
    )


def test_a_refused_server_costs_no_result(serve, encqa, tmp_path):
    server = serve(answer_charts)
    given = {
        "model": SERVED,
        "model_args": server.args,
        "data": encqa,
        "output_path": tmp_path / "run",
    }
    tellback.run("encqa", limit=2, **given)
    server.script = lambda _: "It is hard to say."
    with pytest.raises(tellback.InputError, match="no longer the one"):
        tellback.run("encqa", **given)
    assert tellback.table(tmp_path / "run")["rows"][0]["cells"][0]["n"] == 4


def _dying_at(step, work):
    """Ends the process at once at its so-manyth request or change to a file."""
    steps = count()

    def counted(function):
        return lambda *a, **k: os._exit(9) if next(steps) == step else function(*a, **k)

    for owner, name in [(Path, "replace"), (Path, "unlink"), (shutil, "copy2"), (shutil, "rmtree")]:
        setattr(owner, name, counted(getattr(owner, name)))
    ScriptedLM.generate_until = counted(ScriptedLM.generate_until)
    work()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("seed", range(4))
def test_every_result_survives_any_sequence_of_commands(suite, tmp_path, seed):
    rng, folder, ever, killed = random.Random(seed), tmp_path / "run", set(), 0

    def answering(name):
        def script(seen):
            if name == "broken" and rng.random() < 0.5:
                raise ConnectionResetError
            is_caption = "Describe" in seen.text
            if name == "vague" and is_caption:
                return " ".join(["gray", *map(COLOR_NAMES.get, seen.colors)])
            return "A" if name == "lazy" and not is_caption else answer_anything(seen)

        return ScriptedLM(script)

    for _ in range(16):
        names = rng.sample(["captionqa", "encqa", "crai"], rng.randint(1, 2))
        model, reader = (
            rng.choice(["sharp", "vague", "broken"]),
            rng.choice(["good", "lazy", "broken"]),
        )
        given = {"model": answering(model), "model_args": f"model={model}", "report": False}
        given |= {"limit": rng.choice([None, None, 2, 4]), "data": {n: suite[n] for n in names}}
        if "captionqa" in names:
            given |= {"reader": answering(reader), "reader_args": f"model={reader}"}
            given |= {"options": {"blind": reader == "lazy" and rng.random() < 0.5}}
        given |= {"calibrate": True} if "crai" in names and not given["limit"] else {}

        def work(names=names, given=given):
            try:
                tellback.run(names, output_path=folder, **given)
            except tellback.RunError:
                assert "broken" in given["model_args"] + given.get("reader_args", "")

        if rng.random() < 0.5:
            child = multiprocessing.get_context("fork").Process(
                target=_dying_at, args=(rng.randrange(45), work)
            )
            child.start()
            child.join()
            assert child.exitcode in (0, 9)
            killed += child.exitcode == 9
        else:
            work()
        assert ever <= (ever := everything_in(folder))
    assert killed
    assert len(ever) > 4


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_step_leaves_the_old_result_or_the_new_one_whole(run, tmp_path):
    folder, original, states = tmp_path / "run", tmp_path / "original", []
    settings = {"options": {"blind": True}, "reader": ScriptedLM(lambda _: "A"), "report": False}

    def replace_the_result():
        return run("new", lambda _: "gray", **settings)

    def read_state():
        """The checkpoint, its captions, and whether it has its control."""
        board = tellback.table(folder, columns="headline")
        exported = tellback.export(folder, output_path=tmp_path / f"out{len(states)}")
        captions = json.loads(Path(exported["files"]["captions.json"]).read_text())
        has_control = "blind" in [column["name"] for column in board["columns"]]
        return board["rows"][0]["run"], captions["nat_1"], has_control

    replace_the_result()  # so that every later step is one of saving
    run("old", report=False)
    shutil.rmtree(folder / "earlier")
    shutil.copytree(folder, original)
    old, new, exit_code = read_state(), ("new", "gray", True), 9
    while exit_code:
        shutil.rmtree(folder)
        shutil.copytree(original, folder)
        arguments = len(states), replace_the_result
        child = multiprocessing.get_context("fork").Process(target=_dying_at, args=arguments)
        child.start()
        child.join()
        exit_code = child.exitcode
        states.append(read_state())
        replace_the_result()
        assert read_state() == new
        index = json.loads((folder / "run.json").read_text())
        listed = {name for entry in index["tasks"].values() for name in entry["files"].values()}
        others = {".lock", "run.json", "config.yaml", "replies", "earlier"}
        assert {path.name for path in folder.iterdir()} == listed | others
        kept = [tellback.table(each)["rows"][0]["run"] for each in (folder / "earlier").iterdir()]
        assert set(kept) == {"old"}
    switch = states.index(new)
    assert (old[0], switch > 10, len(states) - switch > 10) == ("old", True, True)
    assert states == [old] * switch + [new] * (len(states) - switch)


def test_a_resumed_sweep_asks_for_the_blind_score_and_for_equal_captions_once(captionqa, tmp_path):
    asked, is_interrupted = [], [True]

    def read(seen):
        if "gray" in seen.text.split("Question")[0] and is_interrupted:
            raise KeyboardInterrupt(is_interrupted.pop())
        asked.append(seen.text)
        return "A"

    def sweep():
        return tellback.run(
            "captionqa",
            model=[ScriptedLM(s) for s in (name_colors, lambda _: "gray", name_colors)],
            model_args=[f"model={name}" for name in "abc"],
            **{"reader": ScriptedLM(read), "reader_args": "model=r", "options": {"blind": True}},
            **{"data": captionqa, "output_path": tmp_path / "sweep", "report": False},
        )

    with pytest.raises(KeyboardInterrupt):
        sweep()
    assert len(sweep()["runs"]) == 3
    blind = sum("Caption:\n\n" in text for text in asked)
    assert 6 < blind <= 18  # each question in up to three orders
    assert len(asked) - blind == 2 * 6


@pytest.fixture
def served_run(serve, encqa, tmp_path):
    return (
        *("run", "encqa", "--data", encqa, "--output_path", tmp_path / "run"),
        *("--model", SERVED, "--model_args", serve(answer_charts).args),
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it sets a limit on address space")
def test_the_score_comes_first_and_a_figure_cannot_end_the_run(served_run, tmp_path):
    done = command(
        *served_run, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (32 << 30,) * 2)
    )
    assert done.returncode == 0, done.stderr
    assert "scripted    33.3 ± 16.7" in done.stdout
    assert done.stdout.splitlines()[-1] == f"Wrote {tmp_path / 'run/report.html'}"
    assert "scripted scores" in (tmp_path / "run/report.html").read_text()


def test_a_run_outlives_what_reads_its_output(served_run, tmp_path):
    line = f"set -o pipefail; {shlex.join(command_line(*served_run))} 2>&1 | head -1"
    assert subprocess.run(["bash", "-c", line], capture_output=True).returncode == 0
    assert entry_of(tmp_path / "run", "encqa")["status"] == "complete"
    assert (tmp_path / "run/report.html").exists()
