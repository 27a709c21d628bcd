"""Whose result is it? Each command checks, and carries the result's warnings along."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import tellback
from support import command_line, entry_of, write_json
from support.clips import write_clip
from support.data import (
    BLUE,
    GREEN,
    answer_anything,
    judge,
    name_colors,
    png,
    read_colors,
    write_crai,
)
from support.models import ScriptedLM
from support.server import CHECKED

SERVED = "local-chat-completions"


@pytest.fixture
def server(serve):
    """The model named "vague" sees only grey."""
    vague = lambda seen: seen.settings["model"] == "vague" and seen.colors  # noqa: E731
    return serve(lambda seen: "gray" if vague(seen) else answer_anything(seen))


@pytest.fixture
def run(server, cli, captionqa, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(*flags, task="captionqa", model="sharp", data=captionqa, out="run", status=0):
        done = cli(
            *("run", task, "--data", data, "--output_path", out, "--json", *flags),
            *(("--model", SERVED, "--model_args", f"{server.args},model={model}") if model else ()),
            *("--reader", SERVED, "--reader_args", server.args),
        )
        assert done.returncode == status, done.stderr
        return done

    return command


def saved(path):
    return json.loads(Path(path).read_text())


def refusal(done):
    assert (done.returncode, done.stdout) == (2, "")
    return done.stderr


def test_a_result_has_a_digest_of_each_thing_behind_it(run, cli, captionqa):
    first, vague = (
        json.loads(run(model=m, out=m).stdout)["provenance"] for m in ("sharp", "vague")
    )
    assert None not in first.values()
    assert {name for name in first if first[name] != vague[name]} == {
        "model",
        "captions",
        "replies",
    }
    assert entry_of(Path("sharp"), "captionqa")["provenance"] == first
    again = cli("score", "captionqa", "--predictions", "sharp", "--json")
    assert json.loads(again.stdout)["provenance"] == first


@pytest.mark.parametrize("limit", [[], ["--limit", 1]])
def test_a_later_captioner_is_never_mixed_into_an_export(run, cli, limit):
    run(*limit)
    run(task="captionqa_caption", model="vague")
    assert "vague has captioned" in refusal(cli("export", "run", "--output_path", "out"))
    assert (
        cli("export", "run", "--task", "captionqa_caption", "--output_path", "out").returncode == 0
    )
    assert set(saved("out/captions.json").values()) == {"gray"}


def test_a_captions_file_that_has_changed_is_not_mixed_in(run, cli, captionqa):
    run("--captions", captionqa / "captions.json", "--limit", 2, model=None)
    write_json(captionqa / "captions.json", dict.fromkeys(["nat_1", "nat_2", "emb_1"], "other"))
    assert "1 caption(s) missing" in refusal(cli("export", "run"))


def test_runs_on_other_images_are_not_compared(run, cli, captionqa):
    run(out="first")
    other = shutil.copytree(captionqa, Path("other-set"))
    (other / "green.png").write_bytes(png(BLUE))
    run(out="second", data=other)
    assert "2 item(s): nat_2/0" in refusal(cli("compare", "first", "second"))
    done = run("--captions", "first", model=None, data=other, status=2)
    assert "1 item(s): nat_2" in done.stderr
    run("--captions", "first", model=None, data=shutil.copytree(captionqa, Path("copy")))
    assert cli("compare", "first", "run").returncode == 0


def test_runs_on_other_clips_are_not_compared(run, cli, clips):
    run(task="video", data=clips, out="first")
    write_clip(clips.with_name("b.mp4"), [(BLUE, 500), (GREEN, 500)])
    run(task="video", data=clips, out="second")
    assert "2 item(s): b/0" in refusal(cli("compare", "first", "second"))


def test_readers_of_one_name_on_two_servers_are_told_apart(serve, cli, captionqa, tmp_path):
    given = {"data": captionqa, "captions": captionqa / "captions.json", "reader": SERVED}
    for name in "ab":
        own = {"reader_args": serve(read_colors).args, "output_path": tmp_path / name}
        tellback.run("captionqa", **given | own)
    assert "reader's base_url" in refusal(cli("compare", tmp_path / "a", tmp_path / "b"))


def test_a_fit_holds_only_for_its_own_rubric(run, cli, crai):
    write_crai(crai, "train", photos=[7, 8, 9])
    Path("rubric.txt").write_text("Be strict.")
    run("--split", "train", task="crai", data=crai)
    run(task="crai", data=crai)
    run("--option", "rubric=rubric.txt", task="crai", data=crai, out="strict")
    run("--gen_kwargs", "max_gen_toks=99", task="crai", data=crai, out="short")
    line = ["calibrate", "--data", crai]
    assert (
        "WARNING"
        not in cli(*line, "--train", "run", "--apply", "run", "--output_path", "fit.json").stdout
    )
    for fit in (["--train", "run"], ["--calibrator", "fit.json"]):
        assert "in its rubric" in refusal(cli(*line, *fit, "--apply", "strict"))
        assert "in its generation settings" in cli(*line, *fit, "--apply", "short").stdout


@pytest.mark.parametrize("lines", [3, 6 + 5])
@pytest.mark.parametrize("is_moved", [False, True])
def test_a_samples_file_that_ends_early_is_refused(run, cli, lines, is_moved):
    samples = Path(json.loads(run().stdout)["files"]["samples"])
    cut = Path(samples.name) if is_moved else samples
    cut.write_text("".join(samples.read_text().splitlines(keepends=True)[:lines]))
    for command in (
        ["score", "captionqa", "--predictions", cut],
        ["report", cut, "--output_path", "a.html"],
    ):
        assert "6 items" in refusal(cli(*command))


def test_another_runs_samples_under_this_ones_name_are_refused(run, cli):
    ours, theirs = (
        json.loads(run(model=m, out=m).stdout)["files"]["samples"] for m in ("sharp", "vague")
    )
    shutil.copy(theirs, ours)
    assert "not those" in refusal(cli("compare", "sharp", "vague"))


def test_warnings_follow_a_result_into_every_output(run, cli, caplog):
    write_json(Path("gaps.json"), {"nat_1": " ", "nat_2": "nan", "emb_1": "blue"})
    run()
    notes = [
        "1 of 3 captions are empty: nat_1",
        "missing value, such as nan",
        "questions_per_item was set",
    ]
    tellback.run(
        "captionqa",
        reader=ScriptedLM(),
        data="captionqa",
        captions="gaps.json",
        options={"questions_per_item": 1},
        output_path="gaps",
    )
    caplog.clear()
    table = cli("compare", "run", "gaps", "--allow_different", "--format", "csv").stdout
    assert (table.startswith("kind,"), "Their difference is not" in caplog.text) == (True, True)
    for text in [
        caplog.text,
        cli("score", "captionqa", "--predictions", "gaps", "--verbose").stdout,
        cli("compare", "run", "gaps", "--allow_different", "--verbose").stdout,
        Path("gaps/report.html").read_text(),
    ]:
        assert [note for note in notes if note not in text] == []
    in_brief = [
        "1 of 3 captions are empty",
        "missing value, such as nan",
        "A subset of the questions",
    ]
    for name in ("compare", "table"):
        for form in ("table", "markdown"):
            text = cli(name, "run", "gaps", "--allow_different", "--format", form).stdout
            assert [note for note in in_brief if note not in text] == []


@pytest.mark.parametrize(
    ("odd", "count", "warning"),
    [
        ("That is a cat, so B", 1, None),
        ("That is a cat, so B", 2, "read 2 of 20 replies differently"),
        ("Hm.", 2, None),
        (
            "Hm.",
            3,
            "3 of 20 replies are unparsed under the flexible filter. For example 0/0: 'Hm.'",
        ),
        ("kite", 3, "3 of 20 replies are unparsed under the official filter"),
    ],
)
def test_both_filters_are_watched(cli, tmp_path, odd, count, warning):
    rows = "".join(f"{n},Which?,kite,oar,A\n" for n in range(20))
    (data := tmp_path / "set.csv").write_text("id,question,A,B,answer\n" + rows)
    replies = write_json(
        tmp_path / "r.json", {f"{n}/0": odd if n < count else "A" for n in range(20)}
    )
    shown = cli("score", "captionqa", "--predictions", replies, "--data", data, "--verbose").stdout
    assert warning in shown if warning else "WARNING" not in shown


def test_a_users_own_files_stay(run, cli):
    Path("run").mkdir()
    for name in ("report.html", "captions.json"):
        Path("run", name).write_text("mine")
    for flags in ([], [], ["--no_report"]):
        files = json.loads(run(*flags).stdout)["files"]
    assert cli("report", "run", "--output_path", "run").returncode == 0
    assert [Path("run", name).read_text() for name in ("report.html", "captions.json")] == [
        "mine"
    ] * 2
    assert saved(files["captions"])["nat_1"] == "red"


def test_edited_captions_are_kept_and_are_not_the_models(run, cli):
    run()
    write_json(Path("run/captions.json"), edited := saved("run/captions.json") | {"nat_1": "green"})
    result = json.loads(run("--captions", "run", model=None, out="edited").stdout)
    assert (result["metrics"]["acc,official"], result["provenance"]["model"]) == (4 / 6, None)
    assert any("was edited after sharp wrote it" in note for note in result["notes"])
    assert "without those edits" in cli("export", "run", "--output_path", "out").stdout
    assert saved("out/captions.json")["nat_1"] == "red"
    run()
    assert saved("run/earlier/1-sharp/captions.json") == edited


def test_an_export_keeps_what_another_one_wrote(run, cli):
    run()
    run(task="captionqa_caption", model="vague", out="vague")
    assert all(
        "earlier" not in cli("export", "run", "--output_path", "out").stdout for _ in range(2)
    )
    assert "out/earlier/1-captionqa" in cli("export", "vague", "--output_path", "out").stdout
    assert saved("out/earlier/1-captionqa/captions.json")["nat_1"] == "red"
    assert saved("out/captions.json")["nat_1"] == "gray"
    assert not Path("out/leaderboard.md").exists()  # it was the other model's
    assert Path("out/earlier/1-captionqa/leaderboard.md").exists()


@pytest.mark.parametrize("more", [[], ["second"]])
def test_no_report_leaves_no_stale_one(run, server, more):
    models = [flag for name in more for flag in ("--model_args", f"{server.args},model={name}")]
    run(*models)
    assert Path("run/report.html").exists()
    run(*models, "--no_report", "--limit", 1)
    assert not Path("run/report.html").exists()


def test_a_kill_during_the_fit_leaves_no_complete_run(serve, crai, tmp_path, monkeypatch):
    write_crai(crai, "train", photos=[7, 8, 9])
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nfrom tellback.tasks.crai.calibration import fit\n"
        "fit.fit = lambda *_: os.kill(os.getpid(), 9)\n"
    )
    line = ["run", "crai", "--data", crai, "--calibrate", "--output_path", tmp_path / "run"]
    line += ["--model", SERVED, "--model_args", serve(judge).args]
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    done = subprocess.run(command_line(*line))
    assert done.returncode == -signal.SIGKILL
    assert saved(tmp_path / "run/run.json")["status"] == "running"
    with pytest.raises(tellback.InputError, match="is incomplete"):
        tellback.export(tmp_path / "run")


@pytest.mark.parametrize("damage", ["", '{"format_version": 1, "tas', "[]", "\0\0\0\0"])
def test_a_damaged_index_says_how_to_recover(run, server, damage):
    run()
    Path("run/run.json").write_text(damage)
    assert "delete" in run(status=2).stderr
    Path("run/run.json").unlink()
    server.seen.clear()
    assert (json.loads(run().stdout)["n"], len(server.seen)) == (6, 3 + CHECKED)  # of 3 and 6
    assert [path.name for path in Path("run").glob("captions*")] == ["captions.json"]


def test_a_sweep_with_no_folder_names_no_files(captionqa):
    models = [ScriptedLM(name_colors), ScriptedLM(name_colors)]
    result = tellback.run("captionqa", model=models, reader=ScriptedLM(read_colors), data=captionqa)
    assert [own["files"] for own in [result, *result["runs"]]] == [{}, {}, {}]


def test_a_stored_run_is_read_again_and_says_so(cli, tmp_path, monkeypatch):
    stored = Path(__file__).parents[1] / "stored/release-0.1.0"
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "stored"))
    for command in (["score", "captionqa", "--predictions", "captionqa"], ["export", "captionqa"]):
        assert "ran as version 1 of captionqa. The prompts are unchanged" in cli(*command).stdout
    assert "was edited" not in cli("export", "captionqa").stdout
    write_json(Path("captionqa/captions.json"), {"nat_1": "mine"})
    assert "was edited" in cli("export", "captionqa").stdout
