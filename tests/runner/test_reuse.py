"""A finished task is not scored again, unless anything behind it has changed."""

import shutil
from pathlib import Path

import pytest

import tellback
from support import REPOSITORY, entry_of, read_lines, write_json, write_lines
from support.data import answer_anything, captionqa_rows
from support.models import ScriptedLM, stock
from tellback import InputError
from tellback.tasks.registry import Registry

EVERYTHING_WRONG = {"score": 0, "acc": 0, "cannot": 0, "unparsed": 0, "picked": "x"}


@pytest.fixture
def run(captionqa, tmp_path):
    def read(folder="run", script=answer_anything, **settings):
        given = {"reader": ScriptedLM(script), "reader_args": "model=reader", "data": captionqa}
        if "model" not in settings:
            given["captions"] = captionqa / "captions.json"
        return tellback.run("captionqa", output_path=tmp_path / folder, **given | settings)

    return read


def written(result):
    return {kind: (path, Path(path).stat().st_mtime_ns) for kind, path in result["files"].items()}


@pytest.mark.parametrize("captioner", [{}, {"model": ScriptedLM(answer_anything)}])
def test_a_finished_run_gives_its_result_again_and_rewrites_nothing(run, tmp_path, captioner):
    captioner = captioner and captioner | {"model_args": "model=first"}
    files = written(first := run(**captioner))
    again = run(**captioner)
    assert (again, written(again)) == (first, files)
    assert entry_of(tmp_path / "run", "captionqa")["replies"]["sent"] == 0
    Path(first["files"]["report"]).unlink()
    assert Path(run(**captioner)["files"]["report"]).is_file()


def test_other_captions_or_answers_under_the_same_paths_are_scored(run, captionqa):
    assert run()["metrics"]["acc,official"] == 1
    write_json(
        captionqa / "captions.json", {"nat_1": "green", "nat_2": "green", "emb_1": "blue red"}
    )
    assert run()["metrics"]["acc,official"] == pytest.approx(4 / 6)
    rows = captionqa_rows()
    rows[0]["questions"][0]["answer"] = "green"
    write_lines(captionqa / "questions.jsonl", rows)
    assert run()["metrics"]["acc,official"] == pytest.approx(5 / 6)


@pytest.mark.parametrize("pattern", ["samples_*", "results_*", "items_*", "replies/*"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")])
def test_a_damaged_file_is_written_again(run, tmp_path, pattern, damage):
    first = run()
    damage(next((tmp_path / "run").glob(pattern)))
    again = run()
    assert again["metrics"] == first["metrics"]
    assert again["files"]["samples"] != first["files"]["samples"]


def test_new_captions_of_the_same_captioner_are_read(run, captionqa, tmp_path):
    def captioner(script):
        return {"model": ScriptedLM(script), "model_args": "model=first"}

    assert run(**captioner(answer_anything))["metrics"]["acc,official"] == 1
    (tmp_path / "run/replies/captionqa_caption.jsonl").unlink()
    run(**captioner(lambda _: "green"), task="captionqa_caption")
    assert run(**captioner(lambda _: "green"))["metrics"]["acc,official"] == pytest.approx(3 / 6)


def test_another_version_of_the_task_reads_the_replies_again(run, tmp_path, monkeypatch):
    first = run()
    task = Registry().find("captionqa").get_task()
    monkeypatch.setitem(task.config, "process_results", lambda *_: EVERYTHING_WRONG)
    assert tellback.table(tmp_path / "run")["rows"][0]["cells"][0]["value"] == 1
    monkeypatch.setitem(task.files[-1].metadata, "version", 99)
    assert tellback.table(tmp_path / "run")["rows"][0]["cells"][0]["value"] == 0
    again = run()
    assert (first["metrics"]["acc,official"], again["metrics"]["acc,official"]) == (1, 0)


def test_a_benchmark_from_outside_is_always_scored(tmp_path):
    def samples():
        return tellback.run(
            "counting",
            model=ScriptedLM(lambda _: "3"),
            model_args="model=first",
            include_path=REPOSITORY / "examples/benchmarks",
            output_path=tmp_path,
            report=False,
        )["files"]["samples"]

    assert samples() != samples()


def test_the_stored_items_change_no_comparison_report_or_export(run, captionqa, tmp_path):
    other = write_json(tmp_path / "other.json", {"nat_1": "blue", "nat_2": "red", "emb_1": "blue"})
    run("a"), run("b", captions=other)
    paths = [tmp_path / "a", tmp_path / "b"]

    def outputs():
        page = tellback.report(paths, output_path=tmp_path / "page.html").read_text()
        exported = tellback.export(paths[1], output_path=tmp_path / "out")["files"]
        return tellback.compare(paths), page, [Path(own).read_bytes() for own in exported.values()]

    quick = outputs()
    for path in paths:
        (path / "items_captionqa.jsonl.gz").unlink()
    assert outputs() == quick
    assert quick[0]["pairs"][0]["diff"] == pytest.approx(-4 / 6)


def test_the_samples_are_the_harnesss_without_repeats(run, captionqa):
    rows = read_lines(run()["files"]["samples"])
    options = {"data": str(captionqa), "captions": str(captionqa / "captions.json")}
    _, theirs = stock("captionqa", ScriptedLM(answer_anything), options, chat=False)
    by_id = {(sample["filter"], sample["doc"]["id"]): sample for sample in theirs}
    assert len(by_id) == len(rows)
    for row in rows:
        expected = by_id[row["filter"], row["doc"]["id"]]
        keys = ["target", "filter", *(m for m in row["metrics"] if "stderr" not in m)]
        if row["filter"] == "official":
            keys += ["doc", "doc_hash", "prompt_hash", "target_hash"]
        assert {key: row[key] for key in keys} == {key: expected[key] for key in keys}
        assert set(row["metrics"]) == {m for m in expected["metrics"] if expected[m] is not None}
    assert ["Caption:" in str(row) for row in rows] == [True] * 6 + [False] * 6


def test_samples_in_another_order_are_read_but_one_filters_alone_are_refused(run, tmp_path):
    rows = read_lines(run()["files"]["samples"])
    turned = write_lines(tmp_path / "turned.jsonl", rows[::-1])
    assert tellback.score("captionqa", turned)["metrics"]["acc,flexible"] == 1
    with pytest.raises(InputError, match="first filter"):
        tellback.score("captionqa", write_lines(tmp_path / "half.jsonl", rows[6:]))


def test_a_folder_of_format_2_opens_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(REPOSITORY / "tests/stored/run-2", tmp_path / "old"))
    assert tellback.score("captionqa", "run")["metrics"]["acc,flexible"] == pytest.approx(4 / 6)
    assert tellback.table("run")["rows"][0]["cells"][0]["value"] == pytest.approx(4 / 6)
    reader = {"reader": (lm := ScriptedLM()), "reader_args": "model=reader"}
    result = tellback.run(
        "captionqa", data=".", captions="captions.json", output_path="run", **reader
    )
    assert (lm.seen, result["metrics"]["acc,flexible"]) == ([], pytest.approx(4 / 6))
