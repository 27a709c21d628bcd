"""Agreement with what the benchmarks' own scorers gave on the reference data."""

import json

import pytest

import tellback
from support import read_lines
from support.models import ScriptedLM, stock
from tellback.tasks.captionqa.scoring import parse_official_letter
from tellback.tasks.encqa.official import parse


def unordered(answer):
    return sorted(answer) if isinstance(answer, list) else answer


def test_captionqa_prompts_and_scores(reference_data):
    folder = reference_data / "captionqa"
    expected = {row["id"]: row for row in read_lines(folder / "expected.jsonl")}
    replies = {(row["system"], row["user"]): row["response"] for row in expected.values()}
    lm = ScriptedLM(lambda seen: replies[seen.system, seen.text])
    options = {"data": str(folder), "captions": str(folder / "captions.json")}
    metrics, samples = stock("captionqa", lm, options)
    scores = {s["doc"]["id"]: s["score"] for s in samples if s["filter"] == "official"}
    assert scores == pytest.approx({name: row["score"] for name, row in expected.items()}, abs=1e-4)
    assert len(scores) == 36
    assert metrics["score,official"] == pytest.approx(0.281944, abs=1e-6)


@pytest.mark.parametrize("name", ["predictions.jsonl", "qa_results.json"])
def test_captionqa_totals(reference_data, name):
    folder = reference_data / "captionqa"
    metrics = tellback.score("captionqa", folder / name, data=folder)["metrics"]
    totals = [metrics[f"{key},official"] for key in ("score", "acc", "cannot")]
    assert totals == pytest.approx([0.281944, 9 / 36, 3 / 36], abs=1e-6)


def test_captionqa_letters(reference_data):
    cases = read_lines(reference_data / "captionqa/letter_cases.jsonl")
    read = [parse_official_letter(case["response"], case["options"]) for case in cases]
    assert read == [case["official"] for case in cases]


def test_encqa_parse_cases(reference_data):
    cases = read_lines(reference_data / "encqa/parse_cases.jsonl")
    assert [parse(c["response"], c["answer_type"]) for c in cases] == [c["parsed"] for c in cases]


def test_encqa_rows_and_totals(reference_data, tmp_path):
    folder = reference_data / "encqa"
    result = tellback.score(
        "encqa",
        folder / "predictions.jsonl",
        data=folder / "encqa_regenerated.parquet",
        output_path=tmp_path,
    )
    items = [item for item in read_lines(tmp_path / "items.jsonl") if item["filter"] == "official"]
    expected = read_lines(folder / "expected.jsonl")
    assert len(expected) == 2525
    assert {i["id"]: (unordered(i["picked"]), i["acc"]) for i in items} == {
        row["id"]: (unordered(row["parsed"]), row["correct"]) for row in expected
    }
    totals = [result["metrics"][f"{k},official"] for k in ("acc", "acc_macro", "jaccard", "smape")]
    assert totals == pytest.approx([0.514851, 0.499545, 0.759778, 0.248373], abs=1e-6)


def test_crai_raw_figures(reference_data):
    folder = reference_data / "crai"
    expected = json.loads((folder / "expected.json").read_text())
    figures = expected["raw"] | {
        f"{kind}_{column.removeprefix('CRAI_').lower()}": value
        for column, values in expected["raw_per_dimension"].items()
        for kind, value in values.items()
    }
    metrics = tellback.score("crai", folder / "dev/gold_llm.tsv", data=folder)["metrics"]
    assert {key: metrics[f"{key},flexible"] for key in figures} == pytest.approx(figures, abs=1e-4)
