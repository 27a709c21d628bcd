"""What release 0.1.0 offered, and what it wrote, keep working."""

import json
import shutil
from pathlib import Path

import pytest
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

import tellback
from support import REPOSITORY, release
from support.models import ScriptedLM
from tellback.models.spec import ModelSpec

STORED = REPOSITORY / "tests/stored/release-0.1.0"
RELEASED = json.loads((STORED / "interface.json").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def test_every_flag_is_kept():
    flags = release.flags()
    now_repeat = [
        "tellback run --gen_kwargs",
        "tellback run --reader_gen_kwargs",
        "tellback questions --gen_kwargs",
        "tellback export --data",
    ]
    expected = RELEASED["flags"] | {n: RELEASED["flags"][n] | {"repeats": True} for n in now_repeat}
    assert {name: flags.get(name) for name in expected} == expected
    added = [name for name in flags.keys() - RELEASED["flags"].keys() if flags[name]["required"]]
    commands = {" ".join(name.split()[:2]) for name in RELEASED["flags"]}
    assert not [name for name in added if " ".join(name.split()[:2]) in commands]


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_every_call_still_binds(name):
    old, new = RELEASED["signatures"][name], release.signatures()[name]
    positional = [parameter for parameter in old if parameter[1] != "KEYWORD_ONLY"]
    assert new[: len(positional)] == positional
    assert [parameter for parameter in old if parameter not in new] == []
    assert [p for p in new if p not in old and "empty" in p[2]] == []


def test_the_errors_keep_their_kinds():
    assert {tellback.TellbackError, ValueError} <= set(tellback.InputError.__mro__)
    assert {tellback.TellbackError, RuntimeError} <= set(tellback.RunError.__mro__)


def test_every_json_key_is_kept(tmp_path, monkeypatch):
    shutil.copytree(STORED / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    made = release.outputs()
    for name, paths in RELEASED["keys"].items():
        present = release.key_paths(made[name])
        assert [p for p in paths if not any(own.startswith(p) for own in present)] == [], name


@pytest.mark.parametrize("benchmark", release.RUNS)
def test_a_stored_folder_resumes_without_a_request(stored, benchmark):
    before = json.loads((STORED / benchmark / "run.json").read_text())["tasks"]
    models = release.scripted(lambda _: pytest.fail("a stored request was sent again"))
    release.run(benchmark, models)
    after = json.loads(Path(benchmark, "run.json").read_text())["tasks"]
    assert after.keys() == before.keys()
    for label, entry in before.items():
        assert after[label]["replies"]["sent"] == 0
        assert after[label]["metrics"] == pytest.approx(entry["metrics"])
        assert after[label]["data_digest"] == entry["data_digest"]


@pytest.mark.parametrize(
    ("benchmark", "task", "headline"),
    [
        ("captionqa", "captionqa", 1),
        ("encqa", "encqa_cot", 3 / 4),
        ("crai", "crai", 1),
        ("video", "video_fidelity", 1),
    ],
)
def test_a_stored_folder_is_scored_compared_and_reported(stored, benchmark, task, headline):
    result = tellback.score(benchmark, benchmark, task=task)
    assert result["metrics"][result["headline"]] == pytest.approx(headline)
    fresh = release.RUNS[benchmark] | release.scripted(name="second")
    tellback.run(benchmark, output_path="fresh", report=False, **fresh)
    pairs = tellback.compare(benchmark, "fresh")["pairs"]
    assert {(pair["a"], pair["b"], pair["diff"]) for pair in pairs} == {("first", "second", 0)}
    assert f"<h2>{task}" in tellback.report(benchmark, output_path="page.html").read_text()


def test_a_stored_folder_is_exported(stored):
    assert tellback.export("captionqa", output_path="out")["n"] == 3
    assert tellback.export("encqa", task="encqa", output_path="out")["n"] == 4


def test_a_served_models_identity_is_kept():
    arguments = {"base_url": "http://localhost:8000/v1/chat/completions", "model": "m"}
    spec = ModelSpec("local-chat-completions", arguments | {"num_concurrent": 2})
    assert spec.identity == "f291489ff41211e687012ce343f0f99c"


def test_a_benchmark_written_from_the_released_docs_runs_on_the_harness(stored, monkeypatch):
    shutil.copy(tellback.path() / "defaults.yml", "benchmarks")
    beside_ours = [*tellback.tasks.__path__, str(STORED / "benchmarks")]
    monkeypatch.setattr(tellback.tasks, "__path__", beside_ours)
    options = {"tellback": {"data": "data/captionqa", "offset": 1}}
    manager = TaskManager(include_path="benchmarks", include_defaults=False, metadata=options)
    lm = ScriptedLM(lambda seen: "4" if "again" in seen.text else "2")
    results = evaluate(lm=lm, task_dict=manager.load(["views"]))["results"]["views"]
    # The mean reply is 3, and the targets are 2, 2 and 3.
    assert results["error,flexible"] == pytest.approx(2 / 3)
    assert results["error_stderr,flexible"] == pytest.approx(1 / 3)
    assert [len(seen.colors) for seen in lm.seen] == [1, 1, 1, 1, 2, 2]
