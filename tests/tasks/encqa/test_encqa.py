import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler

import datasets
import pytest

import tellback
from support import write_json, write_lines
from support.data import BLUE, GREEN, RED, answer_charts, encqa_rows
from support.models import ScriptedLM, stock
from support.server import serving
from tellback import InputError, RunError
from tellback.tasks.encqa import data, scoring
from tellback.tasks.encqa.official import parse


def ask(source, task="encqa", script=answer_charts, **settings):
    lm = ScriptedLM(script)
    return lm, stock(task, lm, {"data": source and str(source)}, **settings)[0]


def asked(lm):
    return sorted((seen.text, seen.colors) for seen in lm.seen)


def test_metrics(encqa):
    metrics = ask(encqa)[1]
    expected = {
        "acc,official": 2 / 6,
        "acc,flexible": 3 / 6,
        "acc_macro,official": (0.5 + 0 + 0.5 + 0) / 4,
        "exact,official": 1 / 6,
        "smape,official": 4 / 98,
        "jaccard,official": 1 / 3,
        "unparsed,official": 2 / 6,
        "unparsed,flexible": 1 / 6,
        "acc_find_extrema,flexible": 2 / 3,
        "acc_length,official": 0.5,
        "acc_stderr,official": (1.5 * (1 / 9 + 1 / 9 + 4 / 9)) ** 0.5 / 6,
    }
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)


def test_prompts(encqa):
    direct = {seen.text.split("\n")[1]: seen for seen in ask(encqa)[0].seen}
    assert (
        direct["How long is A?"].text
        == "<image>Answer using only a single number. \nHow long is A?\n"
    )
    assert [direct[q].colors for q in ("Which is longest?", "How long is A?", "Which?")] == [
        [RED],
        [GREEN],
        [BLUE],
    ]
    instruction, _, options, suffix = direct["Which?"].text.split("\n")
    assert instruction == (
        "<image>Answer choosing only from the options provided, "
        "your answer should be just a simple comma separated list. "
    )
    assert (sorted(options.removeprefix("Options: ").split(", ")), suffix) == (
        ["cross", "dot", "star"],
        "",
    )
    assert ask(encqa, "encqa_cot")[0].seen[0].text == direct["Which is longest?"].text + (
        "Think step by step, fully considering all parts of the image. "
        "Format your response as Rationale: \n Answer:"
    )


def test_chain_of_thought_is_headlined_by_the_flexible_reading(encqa):
    lm = ScriptedLM(lambda seen: f"Rationale: I looked.\nAnswer: {answer_charts(seen)}")
    result = tellback.run("encqa", task="encqa_cot", model=lm, data=encqa)
    assert result["headline"] == "acc,flexible"
    assert (result["metrics"]["acc,flexible"], result["metrics"]["acc,official"]) == (0.5, 0)


def test_a_limit_takes_whole_charts(encqa):
    lm, _ = ask(encqa, limit=2)
    charts = [seen.colors[0] for seen in lm.seen]
    assert (len(charts), len(set(charts))) == (4, 2)


def test_cell_table(encqa):
    table = tellback.run("encqa", model=ScriptedLM(answer_charts), data=encqa)["tables"][1]
    assert table["columns"] == ["task", "length", "area", "shape", "all"]
    assert table["rows"][1] == ["find_extrema", 0.5, 0, "", pytest.approx(1 / 3)]


def test_the_three_forms_ask_the_same(encqa, tmp_path):
    datasets.Dataset.from_list(encqa_rows()).cast_column("image", datasets.Image()).save_to_disk(
        tmp_path / "saved"
    )
    (tmp_path / "made/synthetic_data/images").mkdir(parents=True)
    rows = encqa_rows()
    for row in rows:
        (tmp_path / "made" / row["image_path"]).write_bytes(row.pop("image")["bytes"])
    rows[5]["true_label"] = ["star", "cross"]
    for task in {row["task"] for row in rows}:
        write_json(
            tmp_path / f"made/synthetic_data/{task}.json", [r for r in rows if r["task"] == task]
        )
    lm, metrics = ask(encqa)
    for form in ("saved", "made", "made/synthetic_data"):
        other, same = ask(tmp_path / form)
        assert (asked(other), same) == (asked(lm), metrics)


def test_the_release_is_downloaded_once_and_checked(encqa, tmp_path, monkeypatch):
    blob_id = subprocess.check_output(["git", "hash-object", encqa], text=True).strip()
    with serving(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as url:
        monkeypatch.setattr(data, "RELEASE_URL", f"{url}/absent")
        with pytest.raises(RunError, match=r"download.*\b404\b"):
            ask(None)
        monkeypatch.setattr(data, "RELEASE_URL", f"{url}/{encqa.name}")
        with pytest.raises(RunError, match=f"checksum {blob_id}"):
            ask(None)
        monkeypatch.setattr(data, "RELEASE_BLOB_ID", blob_id)
        first = ask(None)[1]
    assert ask(None)[1] == first == ask(encqa)[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answer_type": "essay"}, "answer_type is 'essay'"),
        ({"true_label": "Z"}, "true_label.*'Z'"),
        ({"answer_type": "numeric"}, "'true_label' is 'B'"),
        ({"question": " "}, "'question' is empty"),
        ({"options": None}, "'options'"),
    ],
)
def test_bad_rows_are_named(tmp_path, change, message):
    path = write_lines(tmp_path / "set.jsonl", [encqa_rows()[0] | {"image": "a.png"} | change])
    with pytest.raises(InputError, match=f"set.jsonl, line 1.*{message}"):
        ask(path)


@pytest.mark.parametrize(
    ("truth", "given", "correct"),
    [(100, 95.1, True), (100, 105.2, False), (0, 0, True), (0, 0.01, False), (-20, -20.5, True)],
)
def test_tolerance_is_relative_to_the_truth(truth, given, correct):
    assert scoring.mark_answer(float(truth), float(given)).correct == correct


def test_smape_runs_from_0_to_2():
    assert [
        scoring.compute_smape(*pair) for pair in [(0, 0), (0, 5), (1, 3), (1, 1.7e308)]
    ] == pytest.approx([0, 2, 1, 2])


@pytest.mark.parametrize(
    ("reply", "answer_type", "parsed"),
    [
        ("His guess", "multiple_choice", "guess"),
        ("forest", "multiple_choice", ""),
        ("Red. Rationale: so", "multiple_choice", "Red"),
        ("-0.25", "numeric", 0.25),
        ("6 bars", "numeric", None),
        ("two of 9.5", "numeric", 2),
        ("inf", "numeric", None),
        ("D, E and A", "set", ["d", "e"]),
        ("__import__('os')", "set", ["__import__('os')"]),
    ],
)
def test_official_quirks(reply, answer_type, parsed):
    assert parse(reply, answer_type) == parsed
