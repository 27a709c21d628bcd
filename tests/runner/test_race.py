"""`--race` stops the checkpoints that are clearly behind."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import tellback
from support import entry_of, read_lines, sweeps
from support.models import ScriptedLM
from support.racing import Field, captioner, is_right, read, write_set
from support.stand_ins import replace_back_ends
from tellback import InputError
from tellback.models import loading
from tellback.runner import ask

SKILLS = {"poor": 0.05, "fair": 0.55, "good": 0.9, "close": 0.75}
SIZES = [25, 50, 100, 200, 400]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("photos") / "set", 400)


@pytest.fixture
def field(photos, tmp_path):
    return Field(SKILLS, photos, tmp_path / "sweep")


def counts(swept):
    return {result["model"]: result["n"] for result in swept["runs"]}


def cells(table):
    return {row["run"]: row["cells"][0] for row in table["rows"]}


def stops_worked_out(order, skills):
    """By scipy's paired t-test and sign test, at 5% over every pair and round."""
    level, left, reached = 0.05 / (len(skills) * (len(skills) - 1) / 2 * len(SIZES)), skills, {}
    for size in SIZES:
        marks = {
            n: np.array([is_right(s, i) for i in order[:size]], float) for n, s in left.items()
        }
        reached |= dict.fromkeys(left, size)
        best = max(marks.values(), key=sum)

        def is_behind(own, best=best):
            won, lost = int((best > own).sum()), int((best < own).sum())
            return won > lost and level > max(
                stats.ttest_rel(best, own).pvalue, stats.binomtest(won, won + lost).pvalue
            )

        left = {name: skill for name, skill in left.items() if not is_behind(marks[name])}
        if len(left) == 1:
            break
    return reached


def test_each_checkpoint_stops_where_the_paired_test_says(field, tmp_path):
    swept = field.run(race=True)
    ordered = Field({"any": 1}, field.data, tmp_path / "order").run("captionqa_caption", limit=399)
    rows = read_lines(ordered["files"]["samples"])[:399]
    order = [int(row["doc"]["cluster"].split("_")[1]) for row in rows]
    expected = stops_worked_out([*order, *(set(range(400)) - set(order))], SKILLS)
    assert counts(swept) == field.captioned == expected
    assert len(set(expected.values())) > 2
    assert len(field.reader.seen) == sum(expected.values())
    for name, cell in cells(swept["table"]).items():
        right = [is_right(SKILLS[name], index) for index in order[: expected[name]]]
        assert (cell["n"], cell["best"], cell["tied"]) == (expected[name], name == "good", False)
        assert cell["value"] == pytest.approx(np.mean(right), abs=0.003)
    assert "(95.0%; +20.0 points against close" in swept["table"]["verdict"]
    assert "good is clearly ahead of all the others" in swept["table"]["verdict"]
    assert not list(field.folder.rglob("earlier"))


def test_the_table_says_how_far_each_row_got_and_why(field, cli):
    reached = counts(field.run(race=True, report=True))
    said = f"It ran on {reached['poor']} of the 400 images: the race stopped it there, as it was"
    for name in ("table", "markdown", "latex", "csv", "json"):
        done = cli("table", field.folder, "--format", name)
        assert (done.returncode, said in " ".join(done.stdout.split())) == (0, True), name
    assert said in (field.folder / "report.html").read_text()
    compared = tellback.compare(field.folder)
    assert {pair["tests"] for pair in compared["pairs"]} == {6 * 5}
    assert cli("compare", field.folder).returncode == 0
    # Without the one that beat them, two rows are compared on the items that they share.
    two = tellback.table(field.folder / "poor", field.folder / "fair")
    assert [cell["n"] for cell in cells(two).values()] == [reached["poor"]] * 2


def test_it_resumes_and_is_completed_without_a_repeated_request(field, photos, tmp_path):
    unbroken = Field(SKILLS, photos, tmp_path / "unbroken").run(race=True)

    def interrupted(seen):
        if len(field.reader.seen) == 130:
            raise KeyboardInterrupt
        return read(seen)

    field.reader.script = interrupted
    with pytest.raises(KeyboardInterrupt):
        field.run(race=True)
    resumed = field.run(race=True)
    assert (resumed["table"]["rows"], field.captioned) == (
        unbroken["table"]["rows"],
        counts(resumed),
    )
    before = len(field.reader.seen)
    assert (field.run(race=True)["table"], len(field.reader.seen)) == (resumed["table"], before)

    whole = field.run()
    assert counts(whole) == field.captioned == dict.fromkeys(SKILLS, 400)
    assert len(field.reader.seen) - before == 4 * 400 - sum(counts(resumed).values())
    assert "race" not in json.dumps(whole["table"]["footnotes"])
    again = field.run(race=True)  # which must not cut the whole results short
    assert (counts(again), again["table"]["verdict"]) == (counts(whole), whole["table"]["verdict"])


def test_equal_checkpoints_run_to_the_end(photos, tmp_path):
    swept = Field({"a": 0.6, "b": 0.6001, "c": 0.05}, photos, tmp_path).run(race=True)
    assert (counts(swept)["a"], counts(swept)["b"], counts(swept)["c"] < 200) == (400, 400, True)
    assert "cannot be told apart from" in swept["table"]["verdict"]
    assert "; the race stopped c)." in swept["table"]["verdict"]


def test_a_checkpoint_goes_on_in_the_benchmark_where_it_could_win(photos, tmp_path):
    data = sweeps.write_sets(tmp_path / "sets") | {"captionqa": photos}
    field = Field({"writer": 0.95, "counter": 0.05}, data, tmp_path / "sweep")
    for model, skill in zip(field.models.values(), (0, 24), strict=True):
        model.script = lambda seen, write=model.script, count=sweeps.checkpoint(skill): (  # noqa: B008
            count(seen) if "How large" in seen.text else write(seen)
        )
    swept = field.run(["captionqa", "encqa"], race=True)
    assert {(r["benchmark"], r["n"]) for r in swept["runs"]} == {("captionqa", 25), ("encqa", 48)}
    assert [s["text"].split()[0] for s in swept["table"]["typed_verdict"]] == ["writer", "counter"]


def test_those_beaten_by_one_that_fails_go_on(photos, tmp_path):
    field = Field({"best": 1.0, "near": 0.93, "poor": 0.1, "poorer": 0.09}, photos, tmp_path)
    for name in ("best", "near"):
        model = field.models[name]
        model.script = lambda seen, m=model, s=model.script: 1 / 0 if m.seen[25:] else s(seen)
    swept = field.run(race=True)
    assert (sorted(swept["failed"]), counts(swept)) == (
        ["best", "near"],
        {"poor": 400, "poorer": 400},
    )


def test_files_of_captions_race_too_and_controls_follow(photos, tmp_path):
    ids = [row["id"] for row in read_lines(photos / "questions.jsonl")]
    captions = [dict.fromkeys(ids, "good"), dict.fromkeys(ids, "bad")]
    reader = ScriptedLM(read)
    given = {"reader": reader, "reader_args": "model=r", "options": {"blind": True}}
    swept = tellback.run("captionqa", data=photos, captions=captions, race=True, **given)
    assert ([run["n"] for run in swept["runs"]], len(reader.seen)) == ([25, 25], 2 * 25 + 3 * 25)


@pytest.mark.parametrize(("load_seconds", "loads_each"), [(20, 3), (30, 2), (80, 1)])
def test_a_model_that_is_slow_to_load_works_ahead(
    photos, tmp_path, monkeypatch, load_seconds, loads_each
):
    clock = [0]
    monkeypatch.setattr(ask, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def answer(seen):
        clock[0] += bool(seen.colors)  # a second for each caption
        return captioner(0.5)(seen) if seen.colors else read(seen)

    replace_back_ends(monkeypatch, answer)
    loads, engine = [], loading.ModelSlot.engine

    def slowly(slot, spec):
        if loads[-1:] != [spec.name] and not loads.append(spec.name) and not spec.is_reader:
            clock[0] += load_seconds
        return engine(slot, spec)

    monkeypatch.setattr(loading.ModelSlot, "engine", slowly)
    for name in "abr":
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps({"name": name}))
    swept = tellback.run(
        "captionqa",
        model_args=[f"pretrained={tmp_path / name}" for name in "ab"],
        **{"reader_args": f"pretrained={tmp_path / 'r'}", "data": photos, "limit": 100},
        **{"race": True, "report": False, "output_path": tmp_path / "sweep"},
    )
    assert list(counts(swept).values()) == [100, 100]
    assert [loads.count(str(tmp_path / name)) for name in "abr"] == [loads_each] * 3
    assert entry_of(tmp_path / "sweep/a", "captionqa")["race"]["tests"] == 3


def test_a_race_that_cannot_be_run_is_refused_before_any_request(field, crai, tmp_path):
    with pytest.raises(InputError, match="several checkpoints"):
        Field({"one": 1}, field.data, tmp_path / "one").run(race=True)
    with pytest.raises(InputError, match="no score"):
        field.run(race=True, task="captionqa_caption")
    with pytest.raises(InputError, match="Race first"):
        field.run("crai", data=crai, race=True, calibrate=True)
    assert not any(field.captioned.values())
