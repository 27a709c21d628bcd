"""Question sets, predictions and settings as people type and save them."""

import base64
import json
import re
from datetime import date
from pathlib import Path

import pandas as pd
import pytest
from openpyxl import Workbook

import tellback
from support import read_lines, write_json, write_lines
from support.data import BLUE, RED, answer_anything, judge, png
from support.models import ScriptedLM
from support.stand_ins import replace_back_ends
from tellback import InputError
from tellback.tasks.registry import Registry
from tellback.utils.records import read_rows

SHEET = [
    ["question", "A", "B", "C", "D", "answer"],
    ["Which is first?", "green", "red", "café crème", "gray", "B"],
    ["Which is first? Look again.", "red", "blue", "gray", "", "a"],
    ["Which is first?", "red", "", "green", "blue", "C"],
]


def as_workbook(path, rows):
    book = Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet()
    for row in [["My questions"], [], *rows]:
        sheet.append(row)
    book.save(path)


def frame(rows):
    return pd.DataFrame(rows[1:], columns=rows[0]).replace("", None)


WRITERS = {
    "windows.csv": lambda path, rows: frame(rows).to_csv(path, index=False, encoding="cp1252"),
    "german.csv": lambda path, rows: frame(rows).to_csv(path, sep=";", encoding="utf-8-sig"),
    "unicode.txt": lambda path, rows: frame(rows).to_csv(path, sep="\t", encoding="utf-16"),
    "pandas.xlsx": lambda path, rows: frame(rows).to_excel(path),
    "pandas.jsonl": lambda path, rows: frame(rows).to_json(path, orient="records", lines=True),
    "pandas.parquet": lambda path, rows: frame(rows).to_parquet(path),
    "typed.xlsx": as_workbook,
}


@pytest.fixture
def run(cli, monkeypatch, tmp_path):
    replace_back_ends(monkeypatch, answer_anything)
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    models = ["--model_args", "pretrained=model", "--reader_args", "pretrained=model"]
    return lambda *flags: cli("run", *flags, *models, "--output_path", "run", "--json")


@pytest.fixture
def asked(tmp_path):
    """Each question's choices and right answer, and the notes."""

    def load(text, benchmark="captionqa"):
        (path := tmp_path / "set.csv").write_text(text)
        task = Registry().find(benchmark).get_task()
        docs = task.load_documents(task.options(data=str(path)), inputs=False)
        return [(d["choices"], d["options"][ord(d["target"]) - 65]) for d in docs], docs.notes

    return load


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    ("benchmark", "column", "files"),
    [("captionqa", "Image", ["red.png", "green.png"]), ("video", "video", ["a.mp4", "b.mp4"])],
)
def test_a_sheet_runs_as_it_stands(run, suite, name, benchmark, column, files):
    media = [column, files[0], *files]
    WRITERS[name](
        path := suite[benchmark] / name, [[m, *r] for m, r in zip(media, SHEET, strict=True)]
    )
    done = run(benchmark, "--data", path)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["n"], result["metrics"][result["headline"]]) == (3, 1)
    docs = [row["doc"] for row in read_lines(result["files"]["samples"])[:3]]
    assert [(doc["id"], doc["choices"]) for doc in docs] == [
        (f"{files[0]}/0", ["green", "red", "café crème", "gray"]),
        (f"{files[0]}/1", ["red", "blue", "gray"]),
        (f"{files[1]}/0", ["red", "green", "blue"]),
    ]


def test_a_vlmevalkit_file_runs_through_captions(run, tmp_path):
    red, blue = (base64.b64encode(png(color)).decode() for color in (RED, BLUE))
    rows = [["index", "question", "hint", "A", "B", "answer", "category", "image"]]
    for index, image in {7: red, 8: blue, 9: red, 1000008: "8", 11: f"['{blue}', '{red}']"}.items():
        right = "A" if image == red else "B"
        rows.append([index, "Which?", "Look." * (index == 8), "red", "blue", right, "hue", image])
    frame(rows).to_csv(tmp_path / "MMTiny.tsv", sep="\t", index=False)
    result = json.loads(run("captionqa", "--data", "MMTiny.tsv").stdout)
    assert (result["n"], result["metrics"]["score_category_hue,official"]) == (5, 1)
    assert json.loads(Path("run/captions.json").read_text()) == {
        "7": "red",
        "8": "blue",
        "11": "blue red",
    }
    assert read_lines(result["files"]["samples"])[2]["doc"]["question"] == "Hint: Look.\nWhich?"
    assert result["title"] == "MMTiny (questions)"

    rows[1][-1] = red[:60]
    frame(rows).to_csv(tmp_path / "MMTiny.tsv", sep="\t", index=False)
    assert re.search(
        r"MMTiny\.tsv, line 2.*readable", run("captionqa", "--data", "MMTiny.tsv").stderr
    )


@pytest.mark.parametrize(
    ("cell", "choices"),
    [
        ("Red|Blue", ["Red", "Blue"]),
        ("['Red' 'Blue']", ["Red", "Blue"]),
        ("['Red' \"it's\"\n 'a, b']", ["Red", "it's", "a, b"]),
        ('["Red", "1\\/2", "\\ud83d\\ude00"]', ["Red", "1/2", "😀"]),
        ("['Red', '', 'Blue']", ["Red", "Blue"]),
    ],
)
def test_choices_in_one_cell(asked, cell, choices):
    for answer in ("Red", "A"):
        table = frame([["id", "question", "choices", "answer"], [1, "Which?", cell, answer]])
        assert asked(table.to_csv())[0] == [(choices, "Red")]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,a.png,Which?,B,A,A", "line 2.*'A'.*ambiguous"),
        ("1,a.png,Which?,x,,B", "line 2: .*choice.*blank"),
        ("1,a.png,Which?,x,y,", "line 2.*answer is blank"),
        ("1,a.png,Which?,x,y,A\n1,b.png,Which?,x,y,A", r"line 3.*\b1\b.*another image"),
        ("1,a.png,Which?,x,y,E", r"line 2\).*'E'"),
        ("1,a.png,,x,y,A", "line 2.*'question'.*empty"),
    ],
)
@pytest.mark.parametrize(("benchmark", "column"), [("captionqa", "image"), ("video", "video")])
def test_a_faulty_row_is_named(asked, rows, message, benchmark, column):
    with pytest.raises(InputError, match=message):
        asked(f"id,{column},question,A,B,answer\n{rows}", benchmark)


@pytest.mark.parametrize("header", ["Opton C", "D"])
def test_a_stray_choice_column_is_refused(asked, header):
    with pytest.raises(InputError, match="'c' is missing"):
        asked(f"image,question,A,B,{header},answer\na,Q,x,y,z,A")


def test_vlmevalkit_answers_by_letter_among_choices_that_are_letters(asked):
    assert asked("index\timage\tquestion\tA\tB\tanswer\n1\ta\tQ\tB\tA\tA")[0] == [(["B", "A"], "B")]


def test_labels_that_differ_in_case_leave_a_run_readable(run, captionqa):
    rows = "red.png,Q,red,blue,A,Object\ngreen.png,Q,green,blue,A,object"
    (captionqa / "set.csv").write_text("image,question,A,B,answer,category\n" + rows)
    assert run("captionqa", "--data", captionqa / "set.csv").returncode == 0
    assert tellback.score("captionqa", "run")["metrics"]["acc,official"] == 1


def test_an_unusable_question_is_named_with_its_line(asked):
    questions, notes = asked("image,question,A,B,answer\na,Q,B,A,A. B\na,Q,x,,A\na,Q,x,y,(b)")
    assert questions == [(["B", "A"], "B"), (["x", "y"], "y")]
    assert str(notes[0]).startswith("WARNING: 1 of 3 questions")
    assert "set.csv, line 3) has fewer than two choices" in str(notes[0])


@pytest.mark.parametrize(("benchmark", "metric"), [("captionqa", "acc"), ("video", "fidelity")])
def test_either_copy_of_the_right_option_is_right(tmp_path, benchmark, metric):
    (data := tmp_path / "set.csv").write_text("id,video,question,A,B,answer\n1,v,Is it?,x,x,B")
    results = [
        tellback.score(benchmark, write_json(tmp_path / "r.json", {"1/0": letter}), data=data)
        for letter in "AB"
    ]
    assert [result["metrics"][f"{metric},flexible"] for result in results] == [1, 1]
    assert any("appears twice" in note for note in results[0]["notes"])
    if benchmark == "captionqa":
        assert sorted(result["metrics"]["acc,official"] for result in results) == [0, 1]


def test_a_workbooks_cells_are_read_as_they_are_shown(tmp_path):
    book = Workbook()
    book.active.append(list("abcdef"))
    book.active.append([3, 0.25, date(2020, 1, 5), True, "=1+1", 7])
    book.active["B2"].number_format, book.active["F2"].number_format = "0%", "000"
    book.save(tmp_path / "cells.xlsx")
    (row,) = read_rows(tmp_path / "cells.xlsx", ["a"])
    assert list(row.fields.values()) == ["3", "25%", "2020-01-05", "True", "=1+1", "007"]


@pytest.mark.parametrize("name", WRITERS)
def test_a_blank_response_is_a_missing_one(cli, encqa, tmp_path, name):
    rows = [["id", "response"], *([n, "" if n == 4 else "B"] for n in range(6))]
    WRITERS[name](tmp_path / name, rows)
    done = cli("score", "encqa", "--predictions", tmp_path / name, "--data", encqa)
    assert done.returncode == 2
    assert re.search(r"1 of 6.*: 4\.", done.stderr)


def test_our_own_export_keeps_an_empty_reply(encqa, tmp_path):
    lm = ScriptedLM(lambda seen: "" if "How long" in seen.text else "- B")
    expected = tellback.run("encqa", model=lm, data=encqa, output_path=tmp_path / "run")["metrics"]
    for path in tellback.export(tmp_path / "run", output_path=tmp_path / "out")["files"].values():
        assert tellback.score("encqa", path, data=encqa)["metrics"] == expected


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (["1,250", "3.5"], [1250, 3.5]),
        (["1,250", "3,5"], [1.25, 3.5]),
        (["1,250", "2,000,000"], [1250, 2e6]),
        (["1.250", "0,500"], [1250, 0.5]),
        (["1.250", "7"], [1.25, 7]),
        (["1,250", "7"], None),
    ],
)
def test_a_comma_is_settled_by_its_column(tmp_path, column, expected):
    (path := tmp_path / "numbers.tsv").write_text("id\tn\n" + "".join(f"x\t{n}\n" for n in column))
    if expected:
        assert [row.number("n") for row in read_rows(path, ["n"])] == expected
    else:
        with pytest.raises(InputError, match=r"1250.*1\.25"):
            next(read_rows(path, ["n"])).number("n")


def test_predictions_may_start_with_a_doc_id(cli, encqa, tmp_path):
    def score(rows):
        path = write_lines(tmp_path / "replies.jsonl", rows)
        return cli("score", "encqa", "--predictions", path, "--data", encqa)

    assert score([{"doc_id": n, "id": n, "response": "B"} for n in range(6)]).returncode == 0
    done = score([{"doc_id": n, "response": "B"} for n in range(6)])
    assert done.returncode == 2
    assert "'id'" in done.stderr and "doc_id" in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_models_file_keeps_its_names_and_all_its_entries(serve, cli, encqa, tmp_path, encoding):
    def sweep(text):
        entry = f"model_args: {serve(answer_anything).args}"
        (tmp_path / "models.yaml").write_text(text.format(entry), encoding, newline="\r\n")
        line = ["run", "encqa", "--data", encqa, "--model", "local-chat-completions", "--json"]
        return cli(*line, "--models", tmp_path / "models.yaml", "--output_path", tmp_path / "run")

    runs = json.loads(sweep("- name: 1.10\n  {0}\n- name: no\n  {0}\n").stdout)["runs"]
    assert [run["model"] for run in runs] == ["1.10", "no"]
    assert re.search("line 3.*'name'.*twice", sweep("- name: a\n  {0}\n  name: b\n  {0}").stderr)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{culture} dress matters most.", "\n\nQatari dress matters most.\n\n"),
        ("[Draft] Be strict.", "\n\n[Draft] Be strict.\n\n"),
        (
            '```json\n{"CEA": "Count the {culture} hats."}\n```',
            "accuracy. Count the Qatari hats. Scale",
        ),
        ("{'CEA': 'Count the hats.'}", None),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_rubric_is_text_or_json(crai, tmp_path, text, expected, encoding):
    (rubric := tmp_path / "rubric.txt").write_text(text, encoding, newline="\r\n")
    given = {"model": (lm := ScriptedLM(judge)), "data": crai, "options": {"rubric": rubric}}
    if expected:
        tellback.run("crai", limit=1, **given)
        assert expected in lm.seen[0].text
    else:
        with pytest.raises(InputError, match="not valid JSON"):
            tellback.run("crai", **given)
