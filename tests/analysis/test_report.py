import re
from xml.etree import ElementTree

import pytest

import tellback
from support.data import answer_charts, judge, read_colors, write_crai
from support.models import ScriptedLM
from tellback.analysis.report.svg import Palette, render_plot
from tellback.utils import plots


def figures(path):
    """The texts of each, by its title."""
    drawn = map(ElementTree.fromstring, re.findall(r"<svg.*?</svg>", path.read_text()))
    return {svg.get("aria-label"): list(svg.itertext()) for svg in drawn}


def test_chart_sections(encqa, tmp_path):
    result = tellback.run(
        "encqa",
        task=["encqa", "encqa_cot"],
        model=ScriptedLM(answer_charts),
        model_args="model=tiny-3B",
        data=encqa,
        output_path=tmp_path / "run",
    )
    drawn = figures(tmp_path / "run/report.html")
    assert result[0]["files"]["report"] == str(tmp_path / "run/report.html")
    assert {
        "Spread of sMAPE",
        "Direct against chain of thought",
        "Score against model size",
    } <= drawn.keys()
    assert {"50%", "n = 2"} <= set(drawn["Accuracy by task × encoding"])
    chance = (3 * 1 / 3 + 1 / 7) / 6
    assert f"<th>chance</th><td>{chance:.1%}</td>" in (tmp_path / "run/report.html").read_text()


def test_crai_data_is_left_out_unless_asked_for(crai, tmp_path):
    write_crai(crai, "train", photos=[7, 8, 9])
    talkative = ScriptedLM(lambda seen: f"A dhow. {judge(seen)}")
    tellback.run("crai", model=talkative, data=crai, calibrate=True, output_path=tmp_path / "run")
    private = ["dhow", "image/webp", "composite 0.27", "Each item"]
    withheld = (tmp_path / "run/report.html").read_text()
    assert "version only" in withheld
    assert (
        "calibrated: ScriptedLM"
        in figures(tmp_path / "run/report.html")["Judge against human: mean score"]
    )
    assert not [text for text in private if text in withheld]
    whole = tellback.report(
        tmp_path / "run", output_path=tmp_path / "all.html", include_private_data=True
    )
    assert all(text in whole.read_text() for text in private)


def test_a_judge_stands_beside_its_control_or_is_said_to_lack_it(crai, tmp_path):
    write_crai(crai, "train", photos=[7, 8, 9])
    given = {"model": ScriptedLM(judge), "model_args": "model=our-judge", "data": crai}
    tellback.run("crai", output_path=tmp_path / "raw", **given)
    assert "The version-only control is missing" in (tmp_path / "raw/report.html").read_text()

    result = tellback.run("crai", calibrate=True, output_path=tmp_path / "run", **given)
    page, board = (tmp_path / "run/report.html").read_text(), tellback.table(tmp_path / "run")
    assert "The calibrated judge our-judge is not clearly better than the control" in page
    assert "control is missing" not in page
    cells = dict(zip((c["name"] for c in board["columns"]), board["rows"][0]["cells"], strict=True))
    systems = {
        "spearman": "raw",
        "calibrated with version": "calibrated_version",
        "version only": "version_only",
    }
    for name, key in systems.items():
        system = result["calibration"]["systems"][key]
        assert cells[name]["value"] == pytest.approx(system["spearman"])
        assert cells[name]["ci95"] == pytest.approx(system["spearman_ci95"])


def test_a_measured_blind_score_is_a_control(captionqa, tmp_path):
    given = {
        "data": captionqa,
        "captions": captionqa / "captions.json",
        "output_path": tmp_path / "run",
        "reader_args": "model=reader",
    }
    tellback.audit_questions(reader=ScriptedLM(lambda _: "?"), **given)
    tellback.run("captionqa", reader=ScriptedLM(read_colors), **given)
    assert ">blind</a></th><td>0.0%" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(
    "label", ["\x1b[2J", "a\0b", "\uffff", "]]>&#0;'\"", "سوق 🐪", "x" * 9000], ids=range(6)
)
def test_any_label_can_be_drawn(label):
    (plot,) = plots.bars("Title", [{"label": label, "run": label, "value": 1}], "score")
    assert ElementTree.fromstring(render_plot(plot, label, str, Palette())).tag.endswith("svg")


def test_a_checkpoint_has_one_colour_in_every_figure():
    palette = Palette()

    def colours(*runs):
        rows = [{"label": "all", "run": run, "value": 1, "tip": run} for run in runs]
        root = ElementTree.fromstring(
            render_plot(*plots.bars("Title", rows, "score"), "", str, palette)
        )
        return {mark[0].text: mark.get("fill") for mark in root.iterfind(".//{*}title/..")}

    first, second = colours("a", "b", "c"), colours("human", "c", "a")
    assert (second["a"], second["c"]) == (first["a"], first["c"])
    assert len({*first.values(), second["human"]}) == 4
