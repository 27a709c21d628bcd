import ast
import io
import itertools
import json
import math
import re
import statistics
from collections import Counter, defaultdict

import pytest
from PIL import Image
from pyarrow import parquet

import tellback
from support.models import ScriptedLM, stock
from tellback import InputError
from tellback.tasks.encqa.charts.command import build_row_without_image
from tellback.tasks.encqa.charts.design import CELLS, Design, Difficulty

LEVELS = [Difficulty(), Difficulty(4, 0.3), Difficulty(12, 0.3), Difficulty(9, 0.01)]


def rows_of(seed, per_cell, difficulty=LEVELS[0]):
    return [
        build_row_without_image(Design(seed, *cell, i, difficulty))
        for cell in CELLS
        for i in range(per_cell)
    ]


class Chart:
    """Reads a Vega-Lite specification as its picture is read, with none of the generator's code."""

    def __init__(self, spec, panel=None):
        self.spec, self.channels = spec, spec["encoding"]
        self.marks = [
            m for m in spec["data"]["values"] if panel is None or m[self.field("column")] == panel
        ]
        self.kind = next(
            (c for c in ("color", "shape") if self.channels.get(c, {}).get("type") == "nominal"),
            None,
        )
        self.channel = next((c for c in ("size", "color") if c in self.channels), "y")

    def field(self, channel):
        return self.channels[channel]["field"]

    def amounts(self):
        if self.kind:
            return Counter(mark[self.field(self.kind)] for mark in self.marks)
        return {mark[self.field("x")]: mark[self.field(self.channel)] for mark in self.marks}

    def readable(self):
        guide = self.channels[self.channel]
        return (guide.get("axis") or guide["legend"])["values"]

    def correlation(self):
        if self.channels["x"]["type"] == "quantitative":
            return statistics.correlation(
                *([m[self.field(axis)] for m in self.marks] for axis in "xy")
            )
        series = defaultdict(list)
        for mark in sorted(self.marks, key=lambda mark: mark[self.field("x")]):
            series[mark[self.field("row" if "row" in self.channels else "y")]].append(
                mark[self.field(self.channel)]
            )
        return statistics.correlation(*series.values())


def clear_winner(scores, margin):
    first, second = sorted(scores, key=scores.get, reverse=True)[:2]
    assert scores[first] - scores[second] >= margin - 0.01
    return first


def solve(spec, question, least_difference):
    chart = Chart(spec)
    margin = 1 if chart.kind else 100 * least_difference
    if "panel" in question:
        panels = {side: Chart(spec, side) for side in ("LEFT", "RIGHT")}
        if "together" in question:
            return clear_winner(
                {side: p.correlation() for side, p in panels.items()},
                min(0.9, 5 * least_difference),
            )
        return clear_winner(
            {side: statistics.mean(p.amounts().values()) for side, p in panels.items()}, margin
        )
    if "together" in question:
        assert not 0.05 < abs(chart.correlation()) < 0.9
        for point in range(
            len(chart.marks) if chart.channels["x"]["type"] == "quantitative" else 0
        ):
            rest = Chart(
                spec | {"data": {"values": chart.marks[:point] + chart.marks[point + 1 :]}}
            )
            assert abs(rest.correlation() - chart.correlation()) < 0.4
        return "yes" if chart.correlation() > 0.5 else "no"
    amounts = chart.amounts()
    if "differs" in question:
        middle = statistics.median(amounts.values())
        return clear_winner({name: abs(x - middle) for name, x in amounts.items()}, margin)
    if found := re.search(r"(above|below|more than) (\d+)", question):
        threshold = int(found[2])
        assert min(abs(x - threshold) for x in amounts.values()) >= margin - 0.01
        assert chart.kind or threshold in chart.readable()
        return sorted(
            name for name, x in amounts.items() if (x < threshold) == (found[1] == "below")
        )
    if question.startswith("Which"):
        sign = -1 if re.search("least|lowest|shortest|smallest|lightest", question) else 1
        return clear_winner({name: sign * x for name, x in amounts.items()}, margin)
    assert chart.kind or set(amounts.values()) <= set(chart.readable())
    if "mean" in question:
        return statistics.mean(amounts.values())
    return amounts[re.search(r"(\w+)(?:-shaped\?| show\?|\?)$", question)[1]]


@pytest.mark.parametrize("difficulty", LEVELS)
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_every_label_follows_from_the_spec_with_no_near_tie(seed, difficulty):
    rows = rows_of(seed, 12, difficulty)
    assert len({(row["task"], row["encoding"]) for row in rows}) == 44
    for row in rows:
        spec, label = json.loads(row["chart_spec"]), row["true_label"]
        answer = solve(spec, row["question"], difficulty.min_difference)
        if row["answer_type"] == "numeric":
            assert answer == pytest.approx(float(label), abs=0.006)
        else:
            assert answer == (ast.literal_eval(label) if row["answer_type"] == "set" else label)
        assert row["num_marks"] <= 127  # the schema's type
        assert all(10 <= mark.get("value", 10) <= 100 for mark in spec["data"]["values"])


@pytest.mark.parametrize("difficulty", LEVELS)
def test_marks_to_count_never_overlap(difficulty):
    for row in rows_of(0, 4, difficulty):
        spec = json.loads(row["chart_spec"])
        for a, b in itertools.combinations(spec["data"]["values"] if Chart(spec).kind else [], 2):
            apart = max(abs(a[axis] - b[axis]) for axis in "xy") * spec["width"]
            assert (
                a.get("panel") != b.get("panel") or apart > math.sqrt(spec["mark"]["size"]) * 1.15
            )


def test_no_answer_is_more_common_than_chance():
    answers, outliers = defaultdict(list), Counter()
    for row in rows_of(3, 20):
        if row["answer_type"] == "multiple_choice":
            answers[row["task"], row["encoding"], len(row["options"])].append(row["true_label"])
        outliers[json.loads(row["task_details"]).get("outlier_type")] += 1
    assert len(answers) == 26
    assert all(
        max(Counter(labels).values()) == 20 / options for (*_, options), labels in answers.items()
    )
    assert outliers["small"] == outliers["large"] == 60


def test_rows_depend_on_the_seed_alone(tmp_path):
    def generated(**settings):
        tellback.charts(output_path=tmp_path / "set.parquet", size=200, **settings)
        return parquet.read_table(tmp_path / "set.parquet").to_pylist()

    everything = generated(seed=5, per_cell=2, workers=2)
    shapes = [row for row in everything if row["encoding"] == "shape"]
    assert generated(seed=5, per_cell=2, cells="shape", workers=1) == shapes
    assert generated(seed=5, per_cell=1, cells="find_extrema/shape") == shapes[2:3]
    assert (
        generated(seed=6, per_cell=1, cells="find_extrema/shape")[0]["chart_spec"]
        != shapes[2]["chart_spec"]
    )
    assert {max(Image.open(io.BytesIO(row["image"]["bytes"])).size) for row in everything} == {200}


def test_encqa_runs_the_set_and_calls_it_generated(cli, tmp_path):
    path = tmp_path / "set.parquet"
    cli(
        "charts",
        "--seed",
        1,
        "--per_cell",
        2,
        "--cells",
        "correlate_values",
        "--marks",
        4,
        "--marks",
        8,
        "--output_path",
        path,
    )
    lm = ScriptedLM(lambda _: "yes")
    seeing, blind = tellback.run(
        "encqa", task="encqa,encqa_blind", model=lm, data=path, output_path=tmp_path / "run"
    )
    assert seeing["metrics"]["acc,official"] == blind["metrics"]["acc,official"] == 0.5
    assert seeing["title"] == "encqa (generated charts)"
    assert "not an EncQA score" in seeing["notes"][0]
    assert [row[:2] for row in seeing["tables"][-1]["rows"]] == [["4", 8], ["8", 8]]
    assert [(seen.text.removeprefix("<image>"), []) for seen in lm.seen[:16]] == [
        (s.text, s.colors) for s in lm.seen[16:]
    ]
    assert "blind: ScriptedLM" in (tmp_path / "run/report.html").read_text()


def test_the_blind_task_takes_a_text_only_model(encqa):
    lm = ScriptedLM()
    lm.MULTIMODAL = False
    assert stock("encqa_blind", lm, {"data": str(encqa)})[0]["acc,official"] == pytest.approx(1 / 6)


def test_the_schema_is_encqas(reference_data, tmp_path):
    tellback.charts(output_path=tmp_path / "set.parquet", per_cell=1, cells="retrieve_value/area")
    ours, theirs = map(
        parquet.read_schema,
        [tmp_path / "set.parquet", reference_data / "encqa/encqa_small.parquet"],
    )
    assert ours.names == theirs.names
    assert [f.type for f in ours if f.name != "image"] == [
        f.type for f in theirs if f.name != "image"
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cells": "correlate_values/shape"}, "Unknown cell"),
        ({"marks": 2}, r"--marks .*\b2\b.*\b4\b.*\b12\b"),
        ({"size": [128, 4096]}, "--size .*4096.*128.*2048"),
        ({"min_difference": math.nan}, r"--min_difference .*nan.*0\.01.*0\.3"),
        ({"per_cell": 0}, r"--per_cell .*\b0\b.*\b1\b"),
        ({"workers": 0}, r"--workers .*\b0\b.*\b1\b"),
    ],
)
def test_bad_settings_are_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        tellback.charts(output_path=tmp_path / "set.parquet", **settings)
