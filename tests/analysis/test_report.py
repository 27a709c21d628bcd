import base64
import re
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect, sync_playwright

import tellback
from support import write_lines
from support.data import (
    GREEN,
    answer_charts,
    captionqa_rows,
    judge,
    name_colors,
    read_colors,
    write_crai,
)
from support.models import ScriptedLM
from tellback.utils import plots

HOSTILE = "</script><script>window.ran = 1</script><img src=http://127.0.0.1:9/x onerror=ran=1>"


@pytest.fixture
def page():
    program = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if program is None:
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser.new_page()
        browser.close()


def figures(path):
    found = re.findall(
        r'<figcaption>(.*?)</figcaption><img src="data:image/svg\+xml;base64,(.*?)"',
        path.read_text(),
    )
    return {title: base64.b64decode(svg).decode() for title, svg in found}


def test_the_browser_filters_offline_and_shows_model_text_as_text(captionqa, tmp_path, page):
    rows = captionqa_rows()
    rows[0]["questions"][0]["category"] = HOSTILE
    write_lines(captionqa / "questions.jsonl", rows)
    hostile = ScriptedLM(
        lambda seen: f"red {HOSTILE}" if seen.colors == [GREEN] else name_colors(seen)
    )
    result = tellback.run(
        "captionqa",
        model=[ScriptedLM(name_colors), hostile],
        model_args=["model=plain", "model=hostile"],
        reader=ScriptedLM(read_colors),
        data=captionqa,
        output_path=tmp_path / "runs",
    )
    requests, problems = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.goto(f"file://{result['files']['report']}")
    items = page.locator("article")
    expect(items).to_have_count(6)
    expect(items.locator("img")).to_have_count(6)
    page.get_by_label("disagree").check()
    expect(items).to_have_count(2)
    expect(items.first).to_contain_text(f"Caption: red {HOSTILE}")
    page.get_by_label("disagree").uncheck()
    page.locator("[name=group]").select_option("domain: natural")
    expect(items).to_have_count(4)
    page.get_by_label("Search").fill("IS IT RED")
    expect(items).to_have_count(2)
    page.locator("[name=a]").select_option("hostile")
    page.locator("[name=verdict]").select_option("wrong")
    expect(items).to_have_count(1)
    assert page.evaluate("window.ran") is None
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert ([url for url in requests if not url.startswith(("file:", "data:"))], problems) == (
        [],
        [],
    )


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
    assert ">0.50<" in drawn["Accuracy by task × encoding: tiny-3B"]
    chance = (3 * 1 / 3 + 1 / 7) / 6
    assert (
        f"<td>chance</td><td></td><td>{chance:.4f}</td>"
        in (tmp_path / "run/report.html").read_text()
    )


def test_crai_data_is_left_out_unless_asked_for(crai, tmp_path):
    write_crai(crai, "train", photos=[7, 8, 9])
    talkative = ScriptedLM(lambda seen: f"A dhow. {judge(seen)}")
    tellback.run("crai", model=talkative, data=crai, calibrate=True, output_path=tmp_path / "run")
    private = ["dhow", "image/webp", "CEA 0.30", "Each item"]
    withheld = (tmp_path / "run/report.html").read_text()
    assert "version only" in withheld
    assert (
        "calibrated: ScriptedLM"
        in figures(tmp_path / "run/report.html")["Judge against human: mean score"]
    )
    assert not [text for text in private if text in withheld]
    whole = tellback.report(
        tmp_path / "run", output_path=tmp_path / "all.html", include_crai_data=True
    )
    assert all(text in whole.read_text() for text in private)


def test_a_measured_blind_score_is_a_control(captionqa, tmp_path):
    given = {
        "data": captionqa,
        "captions": captionqa / "captions.json",
        "output_path": tmp_path / "run",
    }
    tellback.audit_questions(reader=ScriptedLM(lambda _: "?"), **given)
    tellback.run("captionqa", reader=ScriptedLM(read_colors), **given)
    assert "made to guess</td><td></td><td>0.0000" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(
    "label", ["\x1b[2J", "a\0b", "\uffff", "]]>&#0;'\"", "سوق 🐪", "x" * 9000], ids=range(6)
)
def test_any_label_can_be_drawn(label):
    (plot,) = plots.bars("Title", [{"label": label, "run": label, "value": 1}], "score")
    assert ElementTree.fromstring(base64.b64decode(plot.source.split(",")[1])).tag.endswith("svg")
