"""`tellback.run` with rows and captions as Python values."""

import json

import pandas as pd
import pytest
from PIL import Image

import tellback
from support import data, read_lines
from support.models import ScriptedLM
from tellback import InputError


def run(benchmark, **settings):
    models = {name: ScriptedLM(data.answer_anything) for name in ("model", "reader")}
    return tellback.run(benchmark, **models | settings)


def alike(first, second):
    digests = ("questions", "media", "replies")
    same = all(first["provenance"][name] == second["provenance"][name] for name in digests)
    return same and first["metrics"] == second["metrics"]


def test_rows_give_the_files_result_with_paths_from_the_working_folder(suite, monkeypatch):
    for benchmark in ("captionqa", "video"):
        monkeypatch.chdir(suite[benchmark])
        given = run(benchmark, data=read_lines("questions.jsonl"), output_path="run")
        assert alike(given, run(benchmark, data=suite[benchmark]))
        monkeypatch.chdir("..")
        page = tellback.report(suite[benchmark] / "run", output_path="page.html").read_text()
        assert "are missing" not in page
    assert alike(run("encqa", data={"encqa": data.encqa_rows()}), run("encqa", data=suite["encqa"]))


def test_a_row_may_hold_its_images(captionqa):
    rows = read_lines(captionqa / "questions.jsonl")
    for row in rows:
        row["images"] = [Image.open(captionqa / name) for name in row["images"]]
    assert run("captionqa", data=rows)["metrics"] == run("captionqa", data=captionqa)["metrics"]


def test_captions_may_be_a_mapping_or_rows(captionqa, tmp_path):
    captions = json.loads((file := captionqa / "captions.json").read_text())
    settings = {"data": captionqa, "model": None}
    expected = run("captionqa", captions=file, **settings)
    rows = [{"id": name, "caption": text} for name, text in captions.items()]
    for given in (captions, rows, *({"captionqa": own} for own in (captions, rows, file))):
        assert alike(run("captionqa", captions=given, **settings), expected)
    swept = run("captionqa", captions=[captions, dict.fromkeys(captions, "red")], **settings)
    assert [row["run"] for row in swept["table"]["rows"]] == ["captions-1", "captions-2"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": []}, "empty list"),
        ({"data": pd.DataFrame({"question": ["Which?"]})}, "frame.to_dict"),
        ({"data": [{"question": {1, 2}}]}, r"Row 1.*type set"),
        ({"data": [{"id": "a", "question": "Which?"}]}, r"line 1.*'answer'"),
        ({"data": {"id": "a", "questions": []}}, r"single row.*data=\[row\]"),
        ({"captions": {"nat_1": "red", "nat_2": None}}, "nat_2"),
        ({"captions": {"nat_9.png": "red"}}, r"nat_9\.png"),
    ],
)
def test_bad_values_are_named(captionqa, settings, message):
    with pytest.raises(InputError, match=message):
        run("captionqa", **{"data": captionqa} | settings)
