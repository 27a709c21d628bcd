"""What the release offered keeps working, and the folders of every format keep opening."""

import dataclasses
import json
import pkgutil
import re
import shutil
from itertools import compress
from pathlib import Path

import pytest
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

import tellback
from support import REPOSITORY, read_lines, release, write_lines
from support.models import ScriptedLM
from tellback.analysis.loading import load_runs
from tellback.models.spec import ModelSpec
from tellback.tasks.benchmark import Benchmark
from tellback.tasks.registry import Registry

STORED = REPOSITORY / "tests/stored/release-1973bf8"
LATEST = "release-e4331f6"
INTERFACES = {
    name: json.loads((STORED.with_name(name) / "interface.json").read_text())
    for name in (STORED.name, LATEST)
}
WHOLE_RUNS = {name: given | {"limit": None} for name, given in release.RUNS.items()}
# The arguments that made each release's folders.
RUNS = {
    "release-0.1.0": release.RUNS
    | {
        "captionqa": release.RUNS["captionqa"] | {"options": {"prompt": "long"}},
        "video": release.RUNS["video"] | {"options": {"video_input": "frames"}},
    },
    "release-1973bf8": release.RUNS,
    "run-3": release.RUNS,
    LATEST: WHOLE_RUNS,
    "run-4": WHOLE_RUNS,
}
# Of the record, what is gone. CHANGELOG.md gives the upgrade step for each.
WITHDRAWN = ["include_crai_data", "controls.json", "departures", "seal", ".pending"]
GONE = re.compile(
    r"include_crai_data|\.file(s|_digests)\.controls$|\.replies\.departures|\.seal(ed_bytes)?$"
)
NEW_DEFAULTS = {"answers": {"grading", "tolerance"}}
WITH_A_SWEEP = list(RUNS)[1:]


@pytest.fixture
def enter(tmp_path, monkeypatch):
    return lambda name: monkeypatch.chdir(shutil.copytree(STORED.with_name(name), tmp_path / name))


@pytest.fixture(params=INTERFACES)
def released(request):
    return INTERFACES[request.param]


def never(_):
    pytest.fail("a stored request was sent again")


def is_first_items(name, benchmark):
    """Under these releases, --limit took the first items, which no limit takes now."""
    return name in ("release-0.1.0", STORED.name) and "limit" in RUNS[name][benchmark]


def _is_zero(value):
    return value is not None and round(value, 9) == 0


def list_verdict_facts(line):
    """The subject, the leader and the figures of a verdict's first sentence."""
    sentence = re.split(r"\. [A-Z]", line)[0]
    return re.match(r".*?: [\w-]+", sentence)[0], re.findall(r"[+-]?\d+\.\d+", sentence)


def questions_in(folder, entry):
    docs = [row["doc"] for row in read_lines(Path(folder, entry["files"]["samples"]))][::-1]
    return {d["id"]: {k: v for k, v in d.items() if k not in ("inputs", "tellback")} for d in docs}


def test_the_changelog_has_a_step_for_all_that_was_withdrawn():
    changelog = (REPOSITORY / "CHANGELOG.md").read_text()
    assert [name for name in WITHDRAWN if name not in changelog] == []


def test_every_flag_is_kept(released):
    flags = release.flags()
    expected = {name: flag for name, flag in released["flags"].items() if not GONE.search(name)}
    for name, flag in expected.items():  # a flag that was required may have become optional
        assert flags[name] in (flag, flag | {"required": False}), name
    added = [name for name in flags.keys() - released["flags"].keys() if flags[name]["required"]]
    commands = {" ".join(name.split()[:2]) for name in released["flags"]}
    assert not [name for name in added if " ".join(name.split()[:2]) in commands]


def test_every_call_still_binds(released):
    signatures = release.signatures()
    for name, old in released["signatures"].items():
        new = signatures[name]
        positional = [parameter for parameter in old if "POSITIONAL" in parameter[1]]
        assert [p[:2] for p in new[: len(positional)]] == [p[:2] for p in positional], name
        # A parameter that had no default may have got one.
        required = [p for p in old if "empty" in p[2]]
        kept = [*new, *(p for p in required if p[:2] in [q[:2] for q in new])]
        assert [p for p in old if p not in kept and not GONE.search(p[0])] == [], name
        assert [p for p in new if p not in old and "empty" in p[2]] == [], name


def test_every_documented_name_hook_and_option_is_kept(released):
    assert all(map(pkgutil.resolve_name, released["names"]))
    assert set(released["hooks"]) <= {own.name for own in dataclasses.fields(Benchmark)}
    for record, names in released.get("fields", {}).items():
        fields = dataclasses.fields(getattr(tellback.tasks.benchmark, record))
        assert set(names) <= {field.name for field in fields}
    options = release.task_options()
    for task, defaults in released["options"].items():
        changed = {name for name in defaults if options[task][name] != defaults[name]}
        assert changed <= NEW_DEFAULTS.get(task.partition("_")[0], set()), task


def test_hooks_get_the_documented_attributes(enter):
    enter(LATEST)
    (run,) = load_runs([Path("captionqa")], Registry())
    assert (run.name, run.task, run.options.prompt) == ("first", "captionqa", "long")
    assert (run.split, run.step, run.record.file("ids")) == (None, None, None)
    assert "unofficial_reader" in [note.kind for note in run.notes]
    scored = run.scored
    assert (scored.headline, scored.values["score,official"]) == (("score", "official"), 1)
    assert len(scored.docs) == len(scored.replies) == len(scored.marked("flexible")) == 6
    assert scored.value("acc") == scored.observed("flexible").estimate.value == 1
    assert scored.metric is scored.metrics["score"]
    labels = [row[0] for row in scored.group_table("domain", ["score"])["rows"]]
    assert labels == list(scored.by_group("domain")) == ["embodiedai", "natural"]


def test_the_errors_keep_their_kinds():
    assert {tellback.TellbackError, ValueError} <= set(tellback.InputError.__mro__)
    assert {tellback.TellbackError, RuntimeError} <= set(tellback.RunError.__mro__)


def test_every_json_key_is_kept(tmp_path, monkeypatch):
    shutil.copytree(STORED.with_name(LATEST) / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    made = release.outputs()
    made |= {f"run {name}": make() for name, make in release.FURTHER_RUNS.items()}
    for interface in INTERFACES.values():
        for name, paths in interface["keys"].items():
            present = release.key_paths(json.loads(json.dumps(made[name])))
            kept = [path for path in paths if not GONE.search(path)]
            assert [p for p in kept if not any(now.startswith(p) for now in present)] == [], name


@pytest.mark.parametrize("benchmark", release.RUNS)
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_folder_resumes_without_a_request(enter, name, benchmark):
    enter(name)
    before = json.loads(Path(benchmark, "run.json").read_text())["tasks"]
    asked = {label: questions_in(benchmark, entry) for label, entry in before.items()}
    if is_first_items(name, benchmark):
        release.run(
            benchmark, release.scripted(), {benchmark: RUNS[name][benchmark] | {"limit": None}}
        )
        after = json.loads(Path(benchmark, "run.json").read_text())["tasks"]
        (earlier,) = Path(benchmark, "earlier").iterdir()
        kept = json.loads((earlier / "run.json").read_text())["tasks"]
        for label, entry in before.items():
            usage = after[label]["replies"]
            assert usage["requests"] - usage["sent"] == entry["replies"]["requests"]
            assert asked[label].items() < questions_in(benchmark, after[label]).items()
            assert kept[label]["metrics"] == entry["metrics"]
        return
    release.run(benchmark, release.scripted(never), RUNS[name])
    after = json.loads(Path(benchmark, "run.json").read_text())["tasks"]
    assert [
        label for label in after if label not in before and "control_of" not in after[label]
    ] == []
    for label, entry in before.items():
        assert after[label]["replies"]["sent"] == 0
        # An error of 0 was untrue, and has been replaced by that of its interval.
        untrue = {k for k, v in entry["metrics"].items() if "_stderr," in k and _is_zero(v)}
        now, then = (
            {key: value for key, value in metrics.items() if key not in untrue}
            for metrics in (after[label]["metrics"], entry["metrics"])
        )
        assert now == pytest.approx(then)
        assert questions_in(benchmark, after[label]) == asked[label]


def assert_same_figures(now, then):
    """A later release may add footnotes and lengths, and replace an error of 0 that was untrue."""
    names = [
        {"calibrated": "calibrated with version"}.get(n := c["name"], n) for c in then["columns"]
    ]
    is_old = [column["name"] != "words" or "words" in names for column in now["columns"]]
    assert [column["name"] for column in compress(now["columns"], is_old)] == names
    assert set(then["footnotes"].values()) <= set(now["footnotes"].values())
    for new_row, old_row in zip(now["rows"], then["rows"], strict=True):
        assert new_row["run"] == old_row["run"]
        for new, old in zip(compress(new_row["cells"], is_old), old_row["cells"], strict=True):
            assert bool(new) == bool(old)
            keys = ["value", "ci95", "n", "best"] if old else []
            keys += ["stderr", "text"] * bool(old and round(old["stderr"] or 0, 9))
            assert [new[key] for key in keys] == [old[key] for key in keys]


@pytest.mark.parametrize("name", WITH_A_SWEEP)
def test_a_stored_sweep_resumes_without_a_request(enter, name):
    enter(name)
    then = json.loads(Path("tables.json").read_text())["table sweep"]
    swept = release.sweep(never, never)
    assert swept["failed"] == {}
    assert_same_figures(swept["table"], then)
    lines = (table["verdict"].split("\n") for table in (swept["table"], then))
    for now, old in zip(*lines, strict=True):  # the words may change, but not who leads or by what
        assert list_verdict_facts(now) == list_verdict_facts(old)


@pytest.mark.parametrize("name", WITH_A_SWEEP)
def test_a_stored_folder_gives_the_table_that_it_gave_then(enter, name):
    enter(name)
    for command, then in json.loads(Path("tables.json").read_text()).items():
        if (name, command) == (
            LATEST,
            "table chain",
        ):  # its headline has changed, so it has a test of its own
            continue
        now = tellback.table(command.removeprefix("table "))
        assert_same_figures(now, then)
        # The only news is that today's versions of the tasks have read the same replies again.
        again = [note["text"] for note in now["typed_notes"] if note["kind"] == "read_again"]
        assert again or name in ("run-3", LATEST, "run-4"), command
        assert sorted(now["notes"]) == sorted(then["notes"] + again), command


def test_a_stored_race_resumes_without_a_request(enter):
    enter(LATEST)
    then = json.loads(Path("tables.json").read_text())["table race"]
    raced = release.race(never)
    assert raced["failed"] == {}
    # Running the race again adds the test that stopped each row to its footnote.
    for mark, text in raced["table"]["footnotes"].items():
        raced["table"]["footnotes"][mark] = re.sub(r" \(.* 95% interval .*\)", "", text)
    assert_same_figures(raced["table"], then)


def test_a_stored_chain_opens_whole_and_resumes_without_repeating_a_request(enter):
    enter(LATEST)
    before = json.loads(Path("chain/run.json").read_text())["tasks"]
    # Each caption has two of four facts, and the reference contradicts one of its four claims.
    board = tellback.table("chain", columns="headline,invented")
    columns = zip(board["columns"], board["rows"][0]["cells"], strict=True)
    values = {column["key"]: cell["value"] for column, cell in columns}
    assert values["claims coverage"] == values["claims 6 words"] == 2 / 4
    assert values["claims_made invented"] == 1 / 4
    release.chain()
    after = json.loads(Path("chain/run.json").read_text())["tasks"]
    assert {label: after[label]["replies"]["sent"] for label in before} == dict.fromkeys(before, 0)


def test_a_stored_audit_resumes_and_keeps_its_blind_score(enter):
    enter(LATEST)
    then = json.loads(Path("tables.json").read_text())["table audited"]
    release.audit(never)
    assert_same_figures(tellback.table("audited"), then)


def test_a_stored_folder_with_two_data_sets_resumes_without_a_request(enter):
    enter("run-4")
    then = json.loads(Path("tables.json").read_text())["table sets"]
    assert [result["n"] for result in release.run_two_sets(never)] == [6, 4]
    assert_same_figures(tellback.table("sets"), then)


def test_a_stored_mark_of_an_unfinished_replacement_still_makes_a_footnote(enter):
    enter(LATEST)
    Path("captionqa/replies/captionqa.pending").touch()
    assert "has not finished" in str(tellback.table("captionqa")["footnotes"])
    release.run("captionqa", release.scripted(never), RUNS[LATEST])
    assert "has not finished" not in str(tellback.table("captionqa")["footnotes"])


def test_a_stored_calibration_is_kept_when_it_is_made_again(enter):
    enter(LATEST)
    then = Path("ratings/calibrated.csv").read_text()
    release.calibrated_scores()
    assert [path.read_text() for path in Path("ratings").glob("earlier/*/calibrated.csv")] == [then]


@pytest.mark.parametrize(
    ("benchmark", "task", "headline"),
    [
        ("captionqa", "captionqa", 1),
        ("encqa", "encqa_cot", 3 / 4),
        ("crai", "crai", 1),
        ("video", "video_fidelity", 1),
    ],
)
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_folder_is_scored_compared_and_reported(enter, name, benchmark, task, headline):
    enter(name)
    result = tellback.score(benchmark, benchmark, task=task)
    if RUNS[name] is WHOLE_RUNS and benchmark == "encqa":  # which has all six questions
        headline = 3 / 6
    assert result["metrics"][result["headline"]] == pytest.approx(headline)
    is_other = is_first_items(name, benchmark)
    fresh = RUNS[name][benchmark] | release.scripted(name="second")
    whole = {"limit": None, "calibrate": False} if is_other else {}
    tellback.run(benchmark, output_path="fresh", report=False, **fresh | whole)
    pairs = tellback.compare(benchmark, "fresh", allow_different=is_other)["pairs"]
    assert {(pair["a"], pair["b"], pair["diff"]) for pair in pairs} == {("first", "second", 0)}
    page = tellback.report(benchmark, output_path="page.html").read_text()
    assert f"<h2>{result['title']}" in page


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_folder_is_exported(enter, name):
    enter(name)
    assert tellback.export("captionqa", output_path="out")["n"] == 3
    assert tellback.export("encqa", task="encqa", output_path="out")["n"] == (
        6 if RUNS[name] is WHOLE_RUNS else 4
    )


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("float.tiff", "32b3678c498aa8322467c4ddebc648a7"),
        ("joined.ts", "6603ef63eff16b9559554c099e8a283d"),
        ("mirrored.mp4", "569ecd7329c2dc69b9beb1d454f1b58f"),
        ("starts_mid_gop.ts", "52bb9af6eb68e9f81dac0e1a77cb166b"),
    ],
)
def test_the_releases_replies_about_odd_media_are_found(reference_data, tmp_path, name, key):
    path, is_image = str(reference_data / "media" / name), name.endswith(".tiff")
    task = "captionqa_caption" if is_image else "video_caption"
    question = {"question": "Which?", "choices": ["a", "b"], "answer": "a"}
    row = {"id": name, "questions": [question]} | (
        {"images": [path]} if is_image else {"video": path}
    )
    (tmp_path / "replies").mkdir()
    write_lines(tmp_path / f"replies/{task}.jsonl", [[{"key": key, "id": name, "text": "Stored."}]])
    tellback.run(
        task, data=[row], model=ScriptedLM(never), model_args="model=m", output_path=tmp_path
    )
    assert json.loads((tmp_path / "captions.json").read_text()) == {name: "Stored."}


def test_a_served_models_identity_is_kept():
    arguments = {"base_url": "http://localhost:8000/v1/chat/completions", "model": "m"}
    spec = ModelSpec("local-chat-completions", arguments | {"num_concurrent": 2})
    assert spec.identity == "f291489ff41211e687012ce343f0f99c"


def test_a_benchmark_written_from_the_released_docs_runs_on_the_harness(enter, monkeypatch):
    enter(STORED.name)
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


def test_each_hook_of_that_benchmark_is_served(enter):
    enter(STORED.name)
    outside = {"include_path": "benchmarks"}
    given = {"data": "data/captionqa", "model": ScriptedLM(lambda _: "2"), "calibrate": True}
    result = tellback.run("views", output_path="views", **given, **outside)
    assert "It has 3 views." in result["notes"]
    assert result["calibration"]["notes"] == ["It is only a count."]
    assert Path(result["files"]["ids"]).read_text() == "nat_1 nat_2 emb_1"
    table = tellback.table("views", **outside)
    assert [column["name"] for column in table["columns"]] == ["error", "itself", "emb", "nat"]
    assert list(table["footnotes"].values()) == ["Counted twice."]
    assert "chance 1.500" in table["verdict"]
    assert any(note.startswith("Aside.") for note in table["notes"])
    page = Path("views/report.html").read_text()
    assert all(words in page for words in ("a careful person", "Count nat_1", "First replies"))
    assert "Send it by post." in tellback.export("views", output_path="out", **outside)["notes"]
