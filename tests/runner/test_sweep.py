import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import tellback
from support import entry_of, read_lines, sweeps, write_json, write_lines
from support.data import answer_anything
from support.models import ScriptedLM
from support.stand_ins import replace_back_ends
from support.sweeps import caption_score
from tellback import InputError

SERVED = ("--model", "local-chat-completions")


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return sweeps.write_sets(tmp_path / "data")


@pytest.fixture
def photos(data):
    return {"captionqa": data["captionqa"]}


@pytest.fixture
def charts(data):
    return {"encqa": data["encqa"]}


def headlines(board):
    return [(row["run"], pytest.approx(row["cells"][0]["value"])) for row in board["rows"]]


def read_captions(captions, data, folder="runs", **settings):
    given = {"reader": ScriptedLM(sweeps.read), "data": data["captionqa"], "report": False}
    return tellback.run("captionqa", captions=captions, output_path=folder, **given | settings)


def test_three_checkpoints_on_three_benchmarks_print_one_screen(suite, serve, cli, tmp_path):
    server, names = serve(answer_anything), ["captionqa", "encqa", "video"]
    arguments = [
        *("run", *names, *SERVED, "--reader", SERVED[1], "--reader_args", server.args),
        *(f"--model_args={server.args}-step-{step}" for step in (1200, 80, 900)),
        *(f"--data={name}={suite[name]}" for name in names),
        *("--output_path", tmp_path / "runs"),
    ]
    lines = cli(*arguments).stdout.splitlines()
    assert len(lines) <= 60
    assert [line.split()[0] for line in lines[1:5]] == [
        "checkpoint",
        *(f"scripted-step-{step}" for step in (80, 900, 1200)),
    ]
    assert sum("share the lead" in line for line in lines) == 3
    assert lines[-1] == f"Wrote {tmp_path / 'runs/report.html'}"
    assert "paired differences" in cli(*arguments, "--verbose").stdout


def test_a_trainers_own_step_orders_the_checkpoints(charts, monkeypatch):
    for name, step in {"best": 900, "checkpoint-80": 80, "final": 1200}.items():
        Path("out", name).mkdir(parents=True)
        write_json(Path("out", name, "trainer_state.json"), {"global_step": step})
    replace_back_ends(monkeypatch, sweeps.checkpoint(3))
    result = tellback.run("encqa", model_args="pretrained=out/*", data=charts, output_path="runs")
    shutil.rmtree("out")
    for board in (result["table"], tellback.table("runs")):
        assert [(row["run"], row["step"]) for row in board["rows"]] == [
            ("checkpoint-80", 80),
            ("best", 900),
            ("final", 1200),
        ]
    assert "Score against step" in Path("runs/report.html").read_text()


def test_further_checkpoints_extend_a_sweep(charts):
    sweeps.sweep({"step-1200": 18, "step-80": 6}, charts, "runs")
    added = tellback.run(
        "encqa",
        model=ScriptedLM(sweeps.checkpoint(12)),
        model_args="model=step-900",
        data=charts,
        output_path="runs",
    )
    assert headlines(added["table"]) == [("step-80", 0.25), ("step-900", 0.5), ("step-1200", 0.75)]
    assert Path("runs/report.html").read_text().count("<template>") == 3


def test_a_namesake_from_another_training_run_replaces_nothing(charts):
    sweeps.sweep({"first/step-1": 6, "first/step-2": 12}, charts, "runs", report=False)
    added = sweeps.sweep({"second/step-1": 18, "second/step-3": 24}, charts, "runs", report=False)
    assert dict(headlines(added["table"])) == {
        "step-1": 0.25,
        "step-2": 0.5,
        "second__step-1": 0.75,
        "step-3": 1,
    }


def test_what_score_writes_is_a_run(charts, cli):
    for name, right in {"weak": 12, "strong": 36}.items():
        replies = {str(i): str(i // 2 + 1 if i < right else 999) for i in range(48)}
        tellback.score(
            "encqa",
            write_json(Path(f"{name}.json"), replies),
            data=charts["encqa"],
            output_path=name,
        )
    assert headlines(tellback.table("weak", "strong")) == [("weak", 0.25), ("strong", 0.75)]
    assert tellback.compare("weak", "strong")["pairs"][0]["diff"] == 0.5
    assert "image/webp" in tellback.report("weak", output_path="page.html").read_text()
    assert cli("export", "weak", "--output_path", "sent").returncode == 0
    assert read_lines("sent/encqa_responses.jsonl")[-1]["model_response"] == "999"
    assert tellback.score("encqa", "strong")["metrics"]["acc,official"] == 0.75
    assert Path("weak/scores.json").is_file()


def test_several_files_of_captions_make_a_sweep(data):
    for step, skill in {1200: 20, 80: 4}.items():
        write_json(Path(f"step-{step}.json"), sweeps.captions(skill))
    expected = [("step-80", caption_score(4)), ("step-1200", caption_score(20))]
    assert headlines(read_captions("step-*.json", data)["table"]) == expected
    added = read_captions(write_json(Path("step-2000.json"), sweeps.captions(24)), data)
    assert headlines(added["table"]) == [*expected, ("step-2000", 1)]


def write_lmms_eval(model, skill, *, with_documents):
    """A file for each domain. Older releases keep the document, and give a list of replies."""
    folder = Path("logs", model.replace("/", "__"))
    folder.mkdir(parents=True)
    write_json(folder / "20260101_120000_results.json", {"model_name": model})
    for prefix, domain in {"nat": "natural", "doc": "document"}.items():
        own = [pair for pair in sweeps.captions(skill).items() if pair[0].startswith(prefix)]
        rows = [
            {"doc_id": index, "doc": {"id": name}, "target": "", "filtered_resps": [text]}
            if with_documents
            else {"doc_id": index, "target": name, "filtered_resps": text}
            for index, (name, text) in enumerate(own)
        ]
        file = write_lines(folder / f"20260101_120000_samples_captionqa_{domain}.jsonl", rows)
    return file


@pytest.mark.parametrize("with_documents", [False, True])
def test_captions_come_from_lmms_eval(data, with_documents):
    file = write_lmms_eval("org/small", 4, with_documents=with_documents)
    write_lmms_eval("org/large", 20, with_documents=with_documents)
    one = read_captions(file, data, "one")
    assert headlines(tellback.table("one")) == [("org/small", caption_score(4))]
    assert one["n"] == 96
    assert dict(headlines(read_captions("logs", data)["table"])) == {
        "small": caption_score(4),
        "large": caption_score(20),
    }


def test_the_reader_can_be_varied_on_purpose(photos, cli):
    def prefers_silence(seen):
        return seen.letter_of(sweeps.CANNOT) if "Colour=" in seen.text else sweeps.read(seen)

    skills = {"a": 4, "b": 12, "c": 20}
    sweeps.sweep(skills, photos, "first", report=False)
    sweeps.sweep(skills, photos, "second", prefers_silence, "contrary", report=False)
    refused = cli("table", "first", "second")
    assert (refused.returncode, "--vary reader" in refused.stderr) == (2, True)
    board = tellback.table("first", "second", vary="reader")
    assert [row["run"] for row in board["rows"]] == list(skills)
    assert [own["title"].split(" · ")[-1] for own in board["columns"] if own["is_headline"]] == [
        "reader reader",
        "reader contrary",
    ]
    (agreement,) = board["agreement"]
    assert (agreement["kendall"], agreement["spearman"], len(agreement["swapped"])) == (-1, -1, 3)
    assert not [note for note in board["notes"] if "differ in" in note]
    for name, more in {"compare": [], "report": ["--output_path", "page.html"]}.items():
        done = cli(name, "first", "second", "--vary", "reader", *more)
        assert "tau -1.00" in (Path("page.html").read_text() if more else done.stdout)
    with pytest.raises(InputError, match="their prompt"):
        tellback.table("first", "second", vary="prompt")


def test_the_prompt_can_be_varied_but_nothing_else_with_it(photos):
    for prompt, skills in {"short": {"a": 4, "b": 8}, "long": {"a": 12, "b": 20}}.items():
        sweeps.sweep(skills, photos, prompt, options={"prompt": prompt}, report=False)
    board = tellback.table("short", "long", vary="prompt")
    assert [[cell["value"] for cell in row["cells"][::2]] for row in board["rows"]] == [
        pytest.approx([caption_score(4), caption_score(12)]),
        pytest.approx([caption_score(8), caption_score(20)]),
    ]
    assert board["agreement"][0]["kendall"] == 1
    sweeps.sweep({"a": 4, "b": 8}, photos, "other", reader_name="another", report=False)
    with pytest.raises(InputError, match="readers"):
        tellback.table("short", "other", vary="prompt")


def test_the_stored_command_reproduces_the_run_and_holds_no_key(photos, serve, cli):
    model, reader = serve(sweeps.checkpoint(9)), serve(sweeps.read)
    first = tellback.run(
        "captionqa",
        model=SERVED[1],
        model_args=f"{model.args},api_key=sk-very-secret",
        reader=SERVED[1],
        reader_args=reader.args,
        data=photos,
        options={"prompt_text": 'Say what\'s "there", $HOME'},
        gen_kwargs={"until": ["a,b"], "max_gen_toks": 77},
        limit=10,
        output_path="my run",
    )
    command, asked = entry_of(Path("my run"), "captionqa")["command"], list(model.seen)
    assert "very-secret" not in Path("my run/run.json").read_text()
    shutil.rmtree("my run")
    program, *arguments = shlex.split(command)
    again = cli(*arguments, "--json")
    assert (program, json.loads(again.stdout)["metrics"]) == ("tellback", first["metrics"])
    assert sorted(map(repr, model.seen[len(asked) :])) == sorted(map(repr, asked))


def test_moved_data_is_named_and_can_be_found(data, cli, caplog):
    sweeps.sweep({"a": 4, "b": 8}, data, "runs", report=False)
    Path("data").rename("moved")
    page = tellback.report("runs", output_path="page.html").read_text()
    assert "The media of 24 of 24 items" in page
    assert "--data captionqa=PATH" in caplog.text
    refused = cli("export", "runs/a", "--output_path", "sent")
    assert (refused.returncode, "=PATH" in refused.stderr) == (2, True)

    places = ["--data", "captionqa=moved/photos", "--data", "encqa=moved/charts.parquet"]
    assert cli("export", "runs/a", *places, "--output_path", "sent").returncode == 0
    assert cli("report", "runs", *places, "--output_path", "page.html").returncode == 0
    assert "are missing" not in Path("page.html").read_text()
    shutil.copy("moved/photos/23.png", "moved/photos/0.png")
    cli("report", "runs", *places, "--output_path", "page.html")
    assert "1 of 24 items (nat_0) have changed" in Path("page.html").read_text()


def test_a_sweep_is_a_curve_in_weights_and_biases(charts, offline_wandb, monkeypatch):
    import wandb

    logged, log = [], wandb.sdk.wandb_run.Run.log

    def spy(run, values, step=None, **more):
        logged.append((run.id, step, values))
        return log(run, values, step, **more)

    monkeypatch.setattr(wandb.sdk.wandb_run.Run, "log", spy)
    result = sweeps.sweep(
        {"step-900": 12, "step-80": 6}, charts, "runs", wandb_args="project=p", log_samples=True
    )
    assert not [note for note in result["notes"] if "Weights" in note]
    key = "encqa/acc,official"
    assert [(step, own[key]) for _, step, own in logged if key in own] == [(80, 0.25), (900, 0.5)]
    assert len({run for run, _, _ in logged}) == 1
    tables = [own["encqa_eval_results"] for *_, own in logged if "encqa_eval_results" in own]
    assert len(tables) == 2
    assert wandb.run is None


def test_given_captions_do_not_make_an_own_set_captionqa(data):
    result = read_captions(write_json(Path("mine.json"), sweeps.captions(4)), data)
    titles = {column["title"] for column in tellback.table("runs")["columns"]}
    assert {result["title"]} == titles == {"photos (questions)"}


def test_replacing_another_models_results_is_announced(charts, caplog):
    def run(name, folder):
        model = {"model": ScriptedLM(sweeps.checkpoint(6)), "model_args": {"model": name}}
        tellback.run("encqa", data=charts, output_path=folder, report=False, **model)

    for name in ("step-80", "step-80", "step-900"):
        run(name, f"runs/{name}")
    assert not list(Path("runs").glob("*/earlier"))
    assert headlines(tellback.table("runs")) == [("step-80", 0.25), ("step-900", 0.25)]
    with caplog.at_level("INFO", "tellback"):
        run("step-1200", "runs/step-80")
    assert "runs/step-80/earlier/1-step-80" in caplog.text
    assert headlines(tellback.table("runs")) == [("step-900", 0.25), ("step-1200", 0.25)]


def test_a_warning_names_only_the_runs_that_it_holds_for(charts):
    def unsure(seen):
        return "Hard to say." if seen.colors else "OK"

    scripts = {"a": unsure, "b": unsure, "c": sweeps.checkpoint(6)}
    result = tellback.run(
        "encqa",
        model=list(map(ScriptedLM, scripts.values())),
        model_args=[{"model": name} for name in scripts],
        data=charts,
    )
    (warning,) = (note for note in result["table"]["brief_notes"] if "are unparsed" in note)
    assert warning.startswith("WARNING: encqa (a, b): ")


def test_mistakes_around_a_sweep_are_named(data, cli, caplog):
    sweeps.sweep({"a": 4, "b": 12}, data, "first", report=False)
    sweeps.sweep({"a": 4, "b": 12}, data, "second", reader_name="other", report=False)
    Path("table.pdf").write_text("kept")
    messages = {
        "table first --columns category=count": "'Count'",
        "table first --columns encqa.cannot": "headline, domains, acc",
        "table first --output_path table.pdf": r" \.pdf",
        "table first second": "first/a.*second/a.*readers",
        "compare first/a": "only one",
        "run captionqa --output_path x --captions a.json table.pdf": "quotes",
    }
    for line, message in messages.items():
        done = cli(*line.split())
        assert done.returncode == 2
        assert re.search(message, done.stderr), done.stderr
    assert Path("table.pdf").read_text() == "kept"
    assert "encqa" not in tellback.table("first", columns="cannot")["verdict"]
    tellback.report("first", "second", output_path="page.html")
    assert "add --vary reader" in caplog.text
