"""A result is replaced whole, and its neighbours do not suffer from its failure."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import tellback
from support import REPOSITORY, entry_of, write_json
from support.data import answer_anything, answer_charts, encqa_rows, write_encqa
from support.models import ScriptedLM
from support.racing import Field, is_right, write_set
from support.server import Raw
from support.stand_ins import replace_back_ends
from tellback import InputError, RunError

SERVED = "local-chat-completions"


@pytest.fixture(autouse=True)
def work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("limit", [None, 80])
@pytest.mark.parametrize("rival", [0.1, 0.89])
def test_a_leader_that_is_completed_alone_shows_its_own_score(limit, rival):
    photos = write_set(Path("photos"), 160)
    skills = {"leader": 0.9, "rival": rival, "poor": 0.05}
    raced = Field(skills, photos, "race").run(race=True, limit=limit)
    reached = {result["model"]: result["n"] for result in raced["runs"]}
    completed = Field({"leader": 0.9}, photos, "race").run()
    expected = sum(is_right(0.9, index) for index in range(160)) / 160
    for board in (completed["table"], tellback.table("race")):
        cells = {row["run"]: row["cells"][0] for row in board["rows"]}
        assert {name: cell["n"] for name, cell in cells.items()} == reached | {"leader": 160}
        assert cells["leader"]["value"] == pytest.approx(expected)
    pairs = {frozenset([p["a"], p["b"]]): p["n"] for p in tellback.compare("race")["pairs"]}
    assert pairs[frozenset(["leader", "rival"])] == reached["rival"]
    config = yaml.safe_load(Path("race/config.yaml").read_text())
    assert [entry["name"] for entry in config["models"]] == list(skills)


def test_a_sweeps_config_keeps_the_files_of_captions_that_were_added_later(captionqa):
    given = {"data": captionqa, "reader": ScriptedLM(), "reader_args": "model=r", "report": False}
    for name in "abc":
        write_json(Path(f"{name}.json"), {"nat_1": name, "nat_2": name, "emb_1": name})
    for captions in (["a.json", "b.json"], "c.json"):
        tellback.run("captionqa", captions=captions, output_path="runs", **given)
    config = yaml.safe_load(Path("runs/config.yaml").read_text())
    assert config["captions"] == ["a.json", "b.json", "c.json"]


@pytest.mark.parametrize("first", ["pretrained=a", ["pretrained=a", "pretrained=b"]])
def test_a_config_keeps_its_processor_settings_for_a_new_checkpoint(encqa, monkeypatch, first):
    replace_back_ends(monkeypatch, answer_charts)
    for name in "abc":
        Path(name).mkdir()
        write_json(Path(name, "config.json"), {"name": name})
    given = {"data": encqa, "output_path": "runs", "report": False}
    tellback.run("encqa", model_args=first, processor_args="max_pixels=1000", **given)
    for flags, expected in [({}, 1000), ({"processor_args": "max_pixels=5"}, 5)]:
        tellback.run(
            config="runs/config.yaml", model_args="pretrained=c", output_path="c1", **flags
        )
        assert entry_of(Path("c1"), "encqa")["model"]["processor_args"] == {"max_pixels": expected}


def test_a_config_whose_checkpoints_disagree_cannot_serve_a_new_one():
    entries = [{"model_args": f"pretrained={n}", "processor_args": f"size={n}"} for n in (1, 2)]
    Path("run.yaml").write_text(yaml.safe_dump({"benchmarks": "encqa", "models": entries}))
    with pytest.raises(InputError, match="processor_args"):
        tellback.run(config="run.yaml", model_args="pretrained=3")


def run_charts(task, folder="run", **settings):
    given = {"model": ScriptedLM(answer_charts), "model_args": "model=m", "report": False}
    return tellback.run(
        "encqa", task=task, data="set.parquet", output_path=folder, **given | settings
    )


def edit_the_answer_key():
    rows = encqa_rows()
    rows[0] = rows[0] | {"true_label": "C"}
    write_encqa(Path("set.parquet"), rows)


def list_tasks(folder):
    return [c["key"].split()[0] for c in tellback.table(folder, columns="headline")["columns"]]


def test_a_task_that_ran_on_an_older_answer_key_moves_to_earlier():
    write_encqa(Path("set.parquet"))
    run_charts("encqa,encqa_cot")
    run_charts("encqa", limit=2)
    assert list_tasks("run") == ["encqa", "encqa_cot"]
    edit_the_answer_key()
    run_charts("encqa")
    assert list_tasks("run") == ["encqa"]
    assert list_tasks("run/earlier/2-m") == ["encqa", "encqa_cot"]


def test_two_folders_with_two_answer_keys_make_no_row():
    write_encqa(Path("set.parquet"))
    run_charts("encqa", "old/m")
    edit_the_answer_key()
    run_charts("encqa_cot", "new/m")
    Path("both").mkdir()
    shutil.copytree("old/m", "both", dirs_exist_ok=True, ignore=shutil.ignore_patterns("run.json"))
    shutil.copytree("new/m", "both", dirs_exist_ok=True)
    index = json.loads(Path("both/run.json").read_text())
    index["tasks"]["encqa"] = entry_of(Path("old/m"), "encqa")
    write_json(Path("both/run.json"), index)
    with pytest.raises(InputError, match="two versions"):
        tellback.table("both")
    assert "another answer key" in str(tellback.table("both", allow_different=True)["footnotes"])
    assert len(tellback.table("old/m", "new/m")["rows"]) == 2


def fail_on_charts(seen):
    return Raw(400) if "Describe" not in seen.text else answer_anything(seen)


@pytest.mark.parametrize("checkpoints", [["-a"], ["-a", "-b"]])
def test_the_other_benchmarks_finish_when_one_fails(suite, serve, cli, checkpoints):
    server, names = serve(fail_on_charts), ["encqa", "captionqa"]
    arguments = [
        *("run", *names, *(f"--data={name}={suite[name]}" for name in names)),
        *(f"--model_args={server.args}{suffix}" for suffix in checkpoints),
        *("--model", SERVED, "--reader", SERVED, "--reader_args", serve(answer_anything).args),
        *("--output_path", "run"),
    ]
    done = cli(*arguments)
    assert (done.returncode, "100.0" in done.stdout, "encqa" in done.stderr) == (1, True, True)
    assert set(list_tasks("run")) == {"captionqa"}
    server.script = answer_anything
    assert cli(*arguments).returncode == 0
    assert set(list_tasks("run")) == set(names)


def test_python_gets_the_finished_results_with_the_error(suite):
    model = ScriptedLM(lambda seen: answer_anything(seen) if "Describe" in seen.text else 1 / 0)
    data = {name: suite[name] for name in ("encqa", "captionqa")}
    with pytest.raises(RunError, match="encqa") as raised:
        tellback.run(list(data), data=data, model=model, reader=ScriptedLM(answer_anything))
    assert [result["metrics"]["acc,official"] for result in raised.value.results] == [1]


@pytest.fixture
def outside():
    return shutil.copytree(REPOSITORY / "examples/benchmarks", Path("mine"))


def count(outside, benchmark="counting", **settings):
    model = {"model": ScriptedLM(lambda _: "3"), "model_args": "model=m"}
    return tellback.run(benchmark, include_path=outside, report=False, **model, **settings)


def test_a_benchmarks_own_kind_of_note_replaces_none_of_ours(outside):
    with (outside / "counting/hooks.py").open("a") as hooks:
        hooks.write(
            "\nfrom tellback.results.notes import NoteKind\n"
            "from tellback.tasks.benchmark import Benchmark\n"
            'LIMIT = NoteKind("limit", "Counts stop at {most}.")\n'
            'BENCHMARK = Benchmark("counting", ["counting"], remarks=lambda _: [LIMIT(most=9)])\n'
        )
    assert count(outside, limit=2, output_path="run")["notes"] == [
        "Counts stop at 9.",
        "--limit was set, so this covers a sample of 2 of the 8 images.",
    ]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("checklist/hooks.py", "import nothing_of_that_name"),
        ("checklist/hooks.py", "raise SystemExit('It needs a package.')"),
        ("checklist/checklist_claims.yaml", "task: [unclosed"),
        ("checklist/checklist_claims.yaml", "task: checklist_claims\nreads: nothing"),
    ],
)
def test_only_a_broken_benchmark_is_refused(outside, file, text):
    (outside / file).write_text(text)
    assert count(outside)["n"] == 16
    with pytest.raises(InputError, match="checklist/"):
        count(outside, "checklist")
