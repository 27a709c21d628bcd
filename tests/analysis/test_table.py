import csv
import io
import json
import shutil
import statistics
import subprocess

import pytest

import tellback
from support import sweeps
from support.sweeps import ABSTENTION, IMAGES, caption_score

SKILLS = {"checkpoint-1200": 20, "checkpoint-80": 4, "checkpoint-900": 18}
ORDER = ["checkpoint-80", "checkpoint-900", "checkpoint-1200"]
ODD_NAME = r"=a|<b>\input{x}_%&#$^~[1]* é模型"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    sweeps.sweep(SKILLS, sweeps.write_sets(root), root / "runs", report=False)
    return root / "runs"


@pytest.fixture
def renamed(folder, tmp_path):
    index = shutil.copytree(folder, tmp_path / "runs") / "checkpoint-80/run.json"
    named = f'"name": {json.dumps(ODD_NAME)}'
    index.write_text(index.read_text().replace('"name": "checkpoint-80"', named))
    return tmp_path / "runs"


def cells_of(board, key):
    index = [column["key"] for column in board["columns"]].index(key)
    return [row["cells"][index] for row in board["rows"]]


def test_rows_are_checkpoints_and_columns_are_headlines_and_domains(folder):
    board = tellback.table(folder)
    assert [(row["run"], row["step"]) for row in board["rows"]] == list(
        zip(ORDER, [80, 900, 1200], strict=True)
    )
    assert [column["name"] for column in board["columns"]] == [
        *("score", "words", "document", "natural"),
        *("acc", "area", "length"),
    ]
    scores = cells_of(board, "captionqa score")
    assert [cell["value"] for cell in scores] == pytest.approx([*map(caption_score, (4, 18, 20))])
    error = statistics.stdev([1] * 4 + [0] * 20) / IMAGES**0.5
    assert cells_of(board, "encqa acc")[0]["text"] == f"16.7 ± {100 * error:.1f}"
    # Two wins prove nothing, and sixteen do.
    assert [(cell["best"], cell["tied"]) for cell in scores] == [
        (False, False),
        (False, True),
        (True, False),
    ]
    assert (
        "encqa: checkpoint-1200 leads, but cannot be told apart from checkpoint-900 (83.3%"
        in board["verdict"]
    )


def test_a_lead_that_could_not_be_tested_does_not_pass_for_a_clear_one(folder, cli, tmp_path):
    sweeps.sweep({"a": 0, "b": 24}, sweeps.write_sets(tmp_path), tmp_path / "runs", limit=2)
    assert "could not be tested" in cli("table", tmp_path / "runs").stdout  # a domain has one image
    assert "could not be tested" not in cli("table", folder).stdout


def test_a_clear_lead_is_called_so(folder):
    verdict = tellback.table(folder / "checkpoint-80", folder / "checkpoint-900")["verdict"]
    assert "checkpoint-900 is clearly ahead of checkpoint-80 (75.0%; +58.3 points" in verdict


def test_a_number_has_one_interval_in_every_command(folder):
    cells, compared = cells_of(tellback.table(folder), "encqa acc"), tellback.compare(folder)
    scores = [score for score in compared["scores"] if score["benchmark"] == "encqa"]
    assert [cell["ci95"] for cell in cells] == [score["ci95"] for score in scores]
    metrics = tellback.score("encqa", folder / ORDER[0])["metrics"]
    assert cells[0]["stderr"] == metrics["acc_stderr,official"]


@pytest.mark.parametrize(
    ("columns", "names"),
    [
        (["headline"], ["score", "words", "acc"]),
        (["words"], ["words"]),
        (["captionqa.cannot,encqa"], ["cannot", "acc"]),
        (["captionqa.category"], list(sweeps.CATEGORIES)),
        (["category=Text", "encqa.acc,flexible"], ["Text", "acc (flexible)"]),
    ],
)
def test_columns_can_be_chosen(folder, columns, names):
    assert [
        column["name"] for column in tellback.table(folder, columns=columns)["columns"]
    ] == names


def test_the_lowest_is_best_where_lower_is_better(folder):
    (cell, *_, best) = cells_of(tellback.table(folder, columns="cannot"), "captionqa cannot")
    assert (cell["value"], best["value"], best["best"]) == (20 / 96, 4 / 96, True)


def test_a_misspelt_column_is_refused(folder, cli):
    done = cli("table", folder, "--columns", "catgory")
    assert (done.returncode, "category" in done.stderr) == (2, True)


def test_subsets_get_footnotes_and_an_own_set_has_no_official_reader(tmp_path):
    data = sweeps.write_sets(tmp_path)
    sweeps.sweep({"a": 4, "b": 9}, data, tmp_path / "runs", limit=6, report=False)
    board = tellback.table(tmp_path / "runs", columns="headline")
    assert [
        [board["footnotes"][m] for m in column["footnotes"]] for column in board["columns"][::2]
    ] == [
        [
            "A subset of 6 of the 24 images, not the whole set.",
        ],
        ["A subset of 6 of the 24 charts, not the whole set."],
    ]


def test_each_format_has_the_numbers_and_keeps_names_as_text(renamed, cli, tmp_path):
    def printed(name):
        return cli("table", renamed, "--columns", "encqa", "--format", name).stdout

    assert "83.3 ± 7.8*" in printed("table")
    assert ODD_NAME in printed("table")
    assert "**83.3 ± 7.8**" in printed("markdown")
    assert r"=a\|\<b\>\\input{x}\_%" in printed("markdown")
    assert r"\textbf{83.3}" in printed("latex")
    rows = {row["checkpoint"]: row for row in csv.DictReader(io.StringIO(printed("csv")))}
    assert [rows[ORDER[1]][key] for key in ("step", "encqa acc", "encqa acc rank")] == [
        "900",
        "75.0",
        "tied",
    ]
    assert f"'{ODD_NAME}" in rows
    assert ODD_NAME in [row["run"] for row in json.loads(printed("json"))["rows"]]
    cli("table", renamed, "--columns", "encqa", "--output_path", tmp_path / "table.md")
    assert (tmp_path / "table.md").read_text() == printed("markdown")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex on PATH")
@pytest.mark.parametrize("command", ["table", "compare"])
def test_the_latex_compiles_alone_and_in_a_paper(renamed, cli, tmp_path, command):
    assert cli(command, renamed, "--output_path", tmp_path / "table.tex").returncode == 0
    (tmp_path / "paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}Before \input{table} after\typeout{THE END}\end{document}"
    )
    for name in ("table", "paper"):
        line = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", name]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, errors="replace", text=True)
        assert (done.returncode, "Overfull \\hbox" in done.stdout) == (0, False), done.stdout
    assert "THE END" in done.stdout


def test_latex_puts_many_columns_in_panels(folder, cli):
    columns = "headline,domains,category,cell"
    text = cli("table", folder, "--columns", columns, "--format", "latex").stdout
    rows = [line for line in text.splitlines() if line.startswith("checkpoint-80 ")]
    assert ([row.count("&") for row in rows], text.count(r"\caption")) == ([8, 7], 1)


def test_a_gap_is_split_into_what_was_left_out_and_what_was_wrong(folder, cli):
    runs = (folder / "checkpoint-80", folder / "checkpoint-1200")
    (gap,) = tellback.compare(*runs)["gaps"]
    left_out, wrong = 16 * (1 - ABSTENTION) / 96, 16 / 96
    assert [gap[part]["diff"] for part in ("left_out", "wrong", "unparsed")] == pytest.approx(
        [left_out, wrong, 0]
    )
    assert gap["diff"] == pytest.approx(left_out + wrong)
    margin = 2.0687 * statistics.stdev([0.25] * 16 + [0] * 8) / IMAGES**0.5  # t with 23 degrees
    assert gap["wrong"]["ci95"] == pytest.approx([wrong - margin, wrong + margin], abs=1e-5)
    assert [(part["label"], part["left_out"], part["wrong"]) for part in gap["categories"]] == [
        ("Count", 0, pytest.approx(wrong)),
        ("Colour", pytest.approx(left_out), 0),
    ]
    for order in (runs, runs[::-1]):
        text = " ".join(cli("compare", *order).stdout.split())
        assert text.index("checkpoint-1200 is clearly ahead") < text.index("paired differences")
        assert "why checkpoint-80 loses to checkpoint-1200" in text
        assert "left out (cannot answer) +11.7" in text


def test_a_run_that_two_paths_reach_gets_one_row(folder):
    assert [row["run"] for row in tellback.table(folder, folder / ORDER[0])["rows"]] == ORDER


def test_the_verdict_is_also_given_as_sentences(folder):
    board = tellback.table(folder)
    lines = [f"{sentence['subject']}: {sentence['text']}" for sentence in board["typed_verdict"]]
    assert (len(lines), "\n".join(lines)) == (2, board["verdict"])
