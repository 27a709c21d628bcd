"""The column `average`, and columns of any metric by any group."""

import json
import math
import random
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import tellback
from support import write_json, write_lines
from support.logs import LMMS_EVAL, NO, YES, copy_lmms_logs, get_cells, get_values
from support.world import World
from tellback import InputError
from tellback.utils.stats import averages, intervals


def score(folder, name, marks, checkpoint, images=None):
    """Scores a set with one open question for each mark, of which a 1 is answered rightly."""
    folder.mkdir(exist_ok=True)
    images = images or [f"{name}{n}.png" for n in range(len(marks))]
    rows = [
        {"image": image, "question": f"{n}?", "answer": "red", "category": f"c{n % 2}"}
        for n, image in enumerate(images)
    ]
    replies = {
        f"{i}/0": "red" if mark else "unknown" for i, mark in zip(images, marks, strict=True)
    }
    data, replies = (
        write_lines(folder / f"{name}.jsonl", rows),
        write_json(folder / "r.json", replies),
    )
    tellback.score("answers", replies, data=data, output_path=folder / "runs" / checkpoint)
    return folder / "runs"


def table(runs, columns="headline,average"):
    names = {path: path.name for path in runs.iterdir()}
    return tellback.table(runs, columns=columns, rename={str(p): n for p, n in names.items()})


def draw(seed, count, chance):
    rng = random.Random(seed)
    return np.array([int(rng.random() < chance) for _ in range(count)])


def test_sets_count_equally_whatever_their_size(tmp_path):
    small, large = draw(0, 20, 0.8), draw(1, 200, 0.3)
    score(tmp_path, "small", small, "a")
    cell = get_cells(table(score(tmp_path, "large", large, "a")), "average")["a"]
    assert cell["value"] == approx((small.mean() + large.mean()) / 2)
    assert cell["stderr"] == approx(math.hypot(stats.sem(small), stats.sem(large)) / 2)


def test_sets_about_the_same_images_are_not_taken_as_independent(tmp_path):
    first, second = draw(0, 60, 0.5), draw(0, 60, 0.6)
    images = [f"{n}.png" for n in range(60)]
    score(tmp_path, "first", first, "a", images)
    cell = get_cells(table(score(tmp_path, "second", second, "a", images)), "average")["a"]
    assert cell["stderr"] == approx(stats.sem((first + second) / 2))


def test_the_paired_test_is_welchs_on_the_sets_differences(tmp_path, cli):
    marks = {
        (name, checkpoint): draw(f"{name}{checkpoint}", count, chance)
        for name, count in {"small": 1500, "large": 4000}.items()
        for checkpoint, chance in {"a": 0.5, "b": 0.52}.items()
    }
    for (name, checkpoint), values in marks.items():
        runs = score(tmp_path, name, values, checkpoint)
    renames = [word for name in "ab" for word in ("--rename", f"{runs / name}={name}")]
    comparison = json.loads(cli("compare", runs, "--metric", "average", "--json", *renames).stdout)
    small, large = (marks[name, "b"] - marks[name, "a"] for name in ("small", "large"))
    expected = stats.ttest_ind(small / 2, -large / 2, equal_var=False)
    (pair,) = comparison["pairs"]
    assert (pair["metric"], pair["diff"]) == ("average", approx((small.mean() + large.mean()) / 2))
    assert pair["p"] == approx(expected.pvalue)
    assert pair["ci95"] == approx(list(expected.confidence_interval()))
    assert [sentence["subject"] for sentence in comparison["typed_verdict"]] == ["Average"]


def test_few_differing_items_must_pass_the_exact_test(tmp_path):
    for name in ("first", "second"):
        score(tmp_path, name, [0] * 30, "a")
        runs = score(tmp_path, name, [1, 1] + [0] * 28, "b")
    board = table(runs)
    assert get_cells(board, "average")["a"]["tied"]
    assert f"p = {2 / 2**4}" in board["typed_verdict"][-1]["text"]


def test_a_row_without_one_of_the_columns_has_a_dash(tmp_path):
    score(tmp_path, "first", [1, 0, 0, 0], "a")
    score(tmp_path, "second", [1, 1, 0, 0], "a")
    runs = score(tmp_path, "first", [1, 1, 1, 1], "b")
    board = table(runs)
    assert get_values(board, "average") == {"a": 0.375, "b": None}
    assert "a column is missing for b" in board["typed_verdict"][-1]["text"]
    with pytest.raises(InputError, match="Fewer than two"):
        tellback.compare(runs, metric="average")
    assert get_values(table(runs, "answers@first,average"), "average") == {"a": 0.25, "b": 1}


def test_a_perfect_score_adds_the_error_that_it_is_shown_with(tmp_path):
    score(tmp_path, "easy", [1] * 10, "a")
    cells = table(score(tmp_path, "hard", [0] * 10, "a"))["rows"][0]["cells"]
    easy, hard, average = (cell["stderr"] for cell in cells)
    assert average == approx(math.hypot(easy, hard) / 2) != 0


def test_any_metric_splits_by_any_group_and_averages(tmp_path):
    runs = score(tmp_path, "set", [1, 0, 1, 0, 0, 1, 1], "a")
    board = table(runs, "cannot.category,average")
    assert [(column["key"], column["heading"]) for column in board["columns"]] == [
        ("answers cannot.category=c0", "c0 cannot"),
        ("answers cannot.category=c1", "c1 cannot"),
        ("average", "average"),
    ]
    assert [cell["value"] for cell in board["rows"][0]["cells"]] == approx([1 / 4, 2 / 3, 11 / 24])
    assert board["columns"][-1]["higher_is_better"] is False
    board = table(runs, ["answers.cannot,flexible.category=c1", "category"])
    assert [cell["value"] for cell in board["rows"][0]["cells"]] == approx([2 / 3, 3 / 4, 1 / 3])


def test_a_total_is_not_averaged_with_its_own_parts(tmp_path):
    runs = score(tmp_path, "set", [1, 0, 1, 0, 0, 1, 1], "a")
    assert get_values(table(runs, "headline,category,average"), "average") == {"a": approx(4 / 7)}


@pytest.mark.parametrize(
    ("columns", "subject", "value"),
    [
        ("headline,cannot", "set (answers)", "57.1%"),
        ("cannot", "set (answers), cannot", "42.9%"),
        ("category=c0", "set (answers), c0", "75.0%"),
        ("category", "set (answers), overall acc", "57.1%"),
    ],
)
def test_a_verdict_is_about_a_shown_column_or_names_its_score(tmp_path, columns, subject, value):
    runs = score(tmp_path, "set", [1, 0, 1, 0, 0, 1, 1], "a")
    (sentence,) = table(runs, columns)["typed_verdict"]
    assert sentence["subject"] == subject
    assert sentence["text"].startswith(f"a scores {value}")


def test_other_directions_and_units_are_refused(tmp_path):
    runs = score(tmp_path, "set", [1, 0], "a")
    with pytest.raises(InputError, match=r"higher is better.*lower is better"):
        table(runs, "acc,cannot,average")
    with pytest.raises(InputError, match=r"percentage.*points"):
        tellback.table(LMMS_EVAL, columns="accuracy,points,average")
    with pytest.raises(InputError, match="no per-item values"):
        tellback.table(LMMS_EVAL, columns="precision.category")


def test_an_average_of_an_untested_figure_is_untested():
    cells = get_cells(tellback.table(LMMS_EVAL, columns="accuracy,precision,average"), "average")
    assert (cells[NO]["value"], cells[NO]["stderr"]) == (approx((8 / 12 + 0) / 2), None)
    assert cells[YES]["untested"]


def test_lengths_and_controls_are_not_averaged(tmp_path):
    world = World("captionqa", tmp_path, 8)
    models = {name: world.build_model(name, 0.5) for name in "ab"}
    world.run(models, options={"blind": True})
    board = tellback.table(tmp_path / "sweep", columns="average")
    assert [column["name"] for column in board["columns"]] == ["score", "blind", "words", "average"]
    for first, *_, average in (row["cells"] for row in board["rows"]):
        for key in ("value", "stderr", "ci95"):
            assert average[key] == approx(first[key])
    with pytest.raises(InputError, match="words"):
        tellback.table(tmp_path / "sweep", columns="headline,words,average")


@pytest.mark.parametrize(
    ("task", "metric"), [("claims_made", "precision"), ("claims", "f1"), ("ratings", "spearman")]
)
def test_the_average_of_one_column_is_that_column_for_any_statistic(tmp_path, task, metric):
    world = World(task, tmp_path, 24)
    world.run(
        {name: world.build_model(name, skill) for name, skill in {"a": 0.4, "b": 0.8}.items()}
    )
    (plain,) = tellback.compare(tmp_path / "sweep", metric=metric)["pairs"]
    (average,) = tellback.compare(tmp_path / "sweep", metric="average", columns=metric)["pairs"]
    for key in ("diff", "p", "ci95"):
        assert average[key] == approx(plain[key])


def test_equal_models_are_rarely_told_apart_on_sets_that_share_images():
    rng, significant = np.random.default_rng(0), 0
    for _ in range(400):
        luck, parts = rng.normal(size=30), []
        for images, per_image in [(30, 5), (30, 1), (12, 3)]:
            clusters = np.repeat(np.arange(images), per_image)
            gaps = np.sign(np.round(luck[clusters] + 0.5 * rng.normal(size=len(clusters))))
            part = intervals.compute_mean_difference(gaps, clusters, 1, 1)
            parts.append(replace(part, cluster_names=list(map(str, range(images)))))
        significant += averages.average_differences(parts, 1).is_significant
    assert 4 <= significant <= 28  # 20 are expected at 5%, with a standard deviation of 4.4


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex on PATH")
def test_the_table_compiles(tmp_path, cli):
    columns = "headline,presence.precision,average"
    done = cli(
        "table", copy_lmms_logs(tmp_path), "--columns", columns, "--output_path", tmp_path / "t.tex"
    )
    assert done.returncode == 0
    command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "t.tex"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0


def test_separate_columns_are_noted_only_if_a_checkpoint_lacks_a_set(tmp_path):
    def list_note_kinds(runs):
        return [note["kind"] for note in table(runs, "headline")["typed_notes"]]

    score(tmp_path, "first", [1, 0], "a")
    score(tmp_path, "second", [1, 0], "a")
    assert "other_set" in list_note_kinds(score(tmp_path, "first", [1, 1], "b"))
    assert "other_set" not in list_note_kinds(score(tmp_path, "second", [1, 1], "b"))
