"""The report, as someone uses it in a browser."""

import csv
import io
from xml.etree import ElementTree

import pytest
from PIL import Image
from playwright.sync_api import expect

import tellback
from support import rated, sweeps, write_lines
from support.data import GREEN, answer_anything, captionqa_rows, name_colors, read_colors
from support.models import ScriptedLM

HOSTILE = "</script><script>window.ran = 1</script><img src=http://127.0.0.1:9/x onerror=ran=1>"
WIDE, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 740}
LONG = "Qwen2.5-VL-7B-Instruct-sft-mix3-lr1e-5-bs256-checkpoint-"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    data = sweeps.write_sets(root)
    Image.new("RGB", (1200, 900), (0, 0, 0)).save(root / "photos/0.png")
    sweeps.sweep({"step-1200": 20, "step-80": 4, "step-900": 18}, data, root / "runs")
    return (root / "runs/report.html").as_uri()


def choose(page, **values):
    for name, value in values.items():
        page.locator(f"form [name='{name}']").select_option(value)


def view(page):
    """What the filters say, and what the list shows."""
    return (
        page.evaluate("Object.fromEntries(new FormData(document.querySelector('form')))"),
        page.locator("output").inner_text(),
        page.locator("article").evaluate_all("all => all.map(item => item.dataset.id)"),
    )


def expect_items(page, count):
    expect(page.locator("output")).to_contain_text(f"{count} of ")
    assert page.locator("output").inner_text().startswith(f"{count} of ")


def test_the_first_screen_answers_and_the_navigation_stays(page, report):
    page.goto(report)
    expect(page.locator(".sentences li").first).to_contain_text("step-1200 leads, but")
    for part in (".sentences", ".board table:visible", ".steps figure"):
        expect(page.locator(part).first).to_be_in_viewport(ratio=1)
    assert page.locator(".board tbody th:visible").all_inner_texts() == [
        "step-80",
        "step-900",
        "step-1200",
    ]
    page.get_by_role("link", name="Items", exact=True).click()
    expect(page.locator("form")).to_be_in_viewport()
    expect(page.locator("nav")).to_be_in_viewport(ratio=1)


def test_filters_combine(page, report):
    page.goto(report)
    choose(page, a="step-80", **{"group.domain": "natural"})
    expect_items(page, 48)
    choose(page, verdict="wrong")
    expect_items(page, 10)  # Count, on the even images from 4
    choose(page, b="step-900", verdict_b="correct")
    expect_items(page, 7)
    page.get_by_role("button", name="Clear filters").click()
    page.get_by_label("Search").fill("DOMAIN: doc")
    expect_items(page, 48)


def test_answers_can_differ_where_verdicts_do_not(page, report):
    page.goto(f"{report}#task=encqa&a=step-80&b=step-900")
    choose(page, disagree="verdicts")
    expect_items(page, 2 * 14)
    choose(page, disagree="answers")
    expect_items(page, 2 * 20)


def test_a_link_a_reload_and_back_all_show_the_same_items(page, report):
    page.goto(report)
    seen = [view(page)]
    for step in (
        lambda: choose(page, a="step-80"),
        lambda: choose(page, **{"group.category": "Count"}),
        lambda: page.get_by_role("button", name="Next").first.click(),
        lambda: page.get_by_label("Search").press_sequentially("nat_1"),
        lambda: choose(page, task="encqa"),
        lambda: choose(page, verdict="wrong"),
    ):
        step()
        seen.append(view(page))
        assert seen[-1] != seen[-2]
        elsewhere = page.context.new_page()
        elsewhere.goto(page.url)
        assert view(elsewhere) == seen[-1]
        elsewhere.close()
    page.reload()
    assert view(page) == seen[-1]
    for earlier in reversed(seen[:-1]):
        page.go_back()
        assert view(page) == earlier
    page.go_forward()
    assert view(page) == seen[1]


def test_a_link_to_what_is_not_here_says_so(page, report):
    page.goto(f"{report}#at=items&a=step-5&group.category=Sound&page=x")
    expect(page.locator("#item-notes")).to_contain_text("step-5, which is not here")
    expect_items(page, 0)
    expect(page.locator("[name='group.category']")).to_have_value("Sound")


def test_a_cell_of_the_heat_map_shows_its_n_and_leads_to_its_items(page, report):
    page.goto(f"{report}#verdict=wrong")
    page.locator("#encqa .details-of").select_option("step-80")
    sizes = page.locator("#encqa .panel svg a", has_text="n = 12")
    expect(sizes).to_have_count(4)
    sizes.filter(has_text="retrieve_value × area").click()
    expect(page.locator("form")).to_be_in_viewport()
    expect_items(page, 12)
    filters, _, ids = view(page)
    assert (filters["a"], filters["group.encoding"], ids[:2]) == ("step-80", "area", ["2", "6"])
    page.go_back()
    expect(sizes.first).to_be_in_viewport()


def test_a_category_and_a_score_lead_to_their_items(page, report):
    page.goto(report)
    page.locator("#captionqa .panel svg a", has_text="Count: 4 of 24 wrong").click()
    expect_items(page, 4)
    page.locator("#captionqa .panel svg .role-axis a", has_text="Colour").click()
    expect_items(page, 24)
    page.locator(".board tbody tr:visible").first.get_by_role("link").nth(1).click()
    filters, _, _ = view(page)
    assert (filters["a"], filters["group.domain"]) == ("step-80", "document")
    expect_items(page, 48)


def test_an_image_opens_large_and_back_closes_it(page, report):
    page.goto(f"{report}#at=items&search=nat_0")
    expect(page.locator("article").first).to_contain_text(". one")
    page.locator("article img").first.click()
    image = page.locator("dialog img")
    expect(image).to_have_js_property("naturalWidth", 1200)
    assert image.bounding_box()["width"] > 850
    page.reload()
    expect(image).to_be_visible()
    page.go_back()
    expect(image).to_be_hidden()
    page.locator("article img").first.click()
    page.keyboard.press("Escape")
    page.wait_for_url(lambda url: "zoom" not in url)


def test_a_figure_is_saved_with_its_title_legend_and_axis_names(page, report):
    page.goto(report)
    with page.expect_download() as saved:
        page.locator("#captionqa .panel").get_by_role("button", name="Save SVG").first.click()
    assert saved.value.suggested_filename == "captionqa-Verdicts-by-category-step-1200.svg"
    root = ElementTree.parse(saved.value.path()).getroot()
    texts = {text.strip() for text in root.itertext()}
    assert {"Verdicts by category", "cannot answer", "share of items", "Colour"} <= texts
    assert root.tag == "{http://www.w3.org/2000/svg}svg"
    assert root.findall(".//{*}a") == []


def test_tables_are_copied_as_csv_and_latex(page, report):
    def copied(place, name):
        page.locator(place).get_by_role("button", name=name).first.click()
        return page.evaluate("navigator.clipboard.readText()")

    page.goto(report)
    rows = list(csv.DictReader(io.StringIO(copied(".board", "Copy CSV"))))
    assert (rows[1]["checkpoint"], rows[1]["encqa acc"]) == ("step-900", "75.0")
    assert r"\textbf{83.3}" in copied(".board", "Copy LaTeX")
    assert r"step-900 & 75.0\%" in copied("#encqa", "Copy LaTeX")
    scores = list(csv.DictReader(io.StringIO(copied("#encqa", "Copy CSV"))))[1]
    board = tellback.table(report.removeprefix("file://").removesuffix("report.html"))
    place = next(at for at, column in enumerate(board["columns"]) if column["key"] == "encqa acc")
    cell = board["rows"][1]["cells"][place]
    figures = [float(scores[f"accuracy{end}"]) / 100 for end in ("", " low", " high")]
    assert figures == pytest.approx([cell["value"], *cell["ci95"]])
    assert scores["table"] == "encqa: scores (official filter)"
    page.locator("#encqa summary").first.click()
    assert "step-1200: Accuracy by task" in copied("#encqa details", "Copy LaTeX")
    page.goto(f"{report}#columns=all")
    assert "domain=natural" in copied(".board", "Copy CSV")
    page.get_by_role("button", name="Headlines only").click()
    assert "domain=natural" not in copied(".board", "Copy CSV")


def tab_to(page, target, most):
    for _ in range(most):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"{target} is more than {most} Tabs away")


def test_the_keyboard_goes_from_the_first_screen_to_an_enlarged_chart(page, report):
    page.goto(report)
    tab_to(page, score := page.locator(".board a:visible[href*='task=encqa']").first, 12)
    page.keyboard.press("Enter")
    tab_to(page, picture := page.locator("article button").first, 1)
    listed, steps = page.url, page.evaluate("history.length")
    page.keyboard.press("Enter")
    question = page.locator("article p").nth(1).inner_text()
    for part in ("img", f"aside p:text-is('{question}')", "aside p:has-text('Reply: ')"):
        expect(page.locator(f"dialog {part}").first).to_be_in_viewport(ratio=1)
    page.keyboard.press("Escape")
    page.wait_for_url(listed)
    expect(picture).to_be_focused()
    page.go_back()  # which is no dead step
    assert "at=items" not in page.url
    expect(score).to_be_focused()
    assert page.evaluate("history.length") == steps + 1


def test_a_cell_of_the_heat_map_is_one_stop(page, report):
    page.goto(report)
    heat_map = page.locator("#encqa .panel svg", has_text="n = 12").first
    expect(heat_map.locator("a:not([tabindex='-1'])")).to_have_count(4)
    page.get_by_role("link", name="encqa", exact=True).press("Enter")
    tab_to(page, heat_map.locator("a").first, 30)


def test_why_it_loses_leads_to_the_lost_questions(page, report):
    page.goto(f"{report}#details.captionqa=step-80")
    page.get_by_role("link", name="stated wrongly").press("Enter")
    filters, _, _ = view(page)
    assert [filters[name] for name in ("a", "b", "disagree")] == [
        *("step-80", "step-1200", "scores")
    ]
    expect_items(page, 16)  # Count, on the images from 4 to 19
    expect(page.locator("output")).to_be_focused()
    page.go_back()
    page.get_by_role("link", name="category Count").click()
    expect_items(page, 16)
    assert page.locator("article").first.locator(".mark").all_inner_texts() == ["wrong", "correct"]


def test_a_search_matches_values_and_another_benchmark_keeps_the_choices(page, report):
    page.goto(f"{report}#at=items&search=cat")
    expect_items(page, 0)
    page.goto(f"{report}#at=items&search=count+what")
    expect_items(page, 24)
    page.goto(f"{report}#at=items&a=step-900&b=step-80&verdict=correct&group.category=Count")
    choose(page, task="encqa")
    filters, _, ids = view(page)
    assert [filters[name] for name in ("a", "b", "verdict")] == ["step-900", "step-80", "correct"]
    assert ids


def test_it_prints_in_ink_and_within_the_paper(page, report):
    page.goto(f"{report}#columns=all")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.set_viewport_size({"width": 720, "height": 1000})
    page.emulate_media(media="print", color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    boxes = [table.bounding_box() for table in page.locator("table:visible").all()]
    assert max(box["x"] + box["width"] for box in boxes) <= 720
    expect(page.locator("nav")).to_be_hidden()
    expect(page.locator("article img").first).to_be_visible()


def test_what_is_folded_is_printed_and_then_folded_again(page, report):
    page.goto(report)
    page.get_by_text("More tables").first.click()
    opened, folds = page.locator("details[open]"), page.locator("details").count()
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert opened.count() == folds > 1
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    expect(opened.locator("summary")).to_have_text(["More tables"])


def test_a_judge_leads_to_the_items_on_which_it_disagrees_most(page, tmp_path):
    rows = [{"id": n, "mos": n, "clip": {1: 9.5, 7: 2.5}.get(n, n)} for n in range(1, 13)]
    rated.score(
        rated.write_table(tmp_path / "t.csv", rows), flags={"output_path": tmp_path / "run"}
    )
    page.goto(tellback.report(tmp_path / "run", output_path=tmp_path).as_uri())
    expect(page.locator(".panel svg", has_text="Judge against human").locator("a")).to_have_count(
        12
    )
    assert view(page)[2][:2] == ["1", "7"]
    page.locator(".panel table").get_by_role("link", name="1", exact=True).click()
    assert view(page)[2] == ["1"]
    expect(page.locator("article .mark")).to_have_text("judge higher")
    expect(page.locator("#items")).not_to_contain_text("missing")
    photos = rated.write_photos(tmp_path / "photos")
    rated.score(photos, judge="sharp", flags={"output_path": tmp_path / "stored"})
    page.goto(tellback.report(tmp_path / "stored", output_path=tmp_path / "photos").as_uri())
    expect(page.locator("article img")).to_have_count(6)


def test_it_works_on_a_phone_and_in_the_dark(page, report):
    page.set_viewport_size(PHONE)
    page.emulate_media(color_scheme="dark")
    page.goto(report)
    for score in page.locator(".board td.headline:visible").all():
        expect(score).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 24, 30)")
    expect(page.locator("svg .role-title text").first).to_have_css("fill", "rgb(228, 232, 238)")


def test_thirty_long_names_stay_apart_and_the_leader_in_view(page, tmp_path):
    data = {"encqa": sweeps.write_sets(tmp_path)["encqa"]}
    skills = {f"{LONG}{100 * n}": n % 25 for n in range(1, 31)}
    page.goto(f"file://{sweeps.sweep(skills, data, tmp_path / 'runs')['files']['report']}")
    for size in (WIDE, PHONE):
        page.set_viewport_size(size)
        page.reload()
        names = page.locator(".board tbody th:visible").all_inner_texts()
        assert names == [f"…checkpoint-{100 * n}" for n in range(1, 31)]
        expect(page.locator(".board .best.headline:visible")).to_be_in_viewport(ratio=0.99)


def test_frames_have_times_and_a_judges_images_have_labels(page, suite, tmp_path):
    model = ScriptedLM(answer_anything)
    data = {name: suite[name] for name in ("video", "crai")}
    given = {"data": data, "output_path": tmp_path / "run", "options": {"frames": 2}}
    tellback.run(list(data), model=model, reader=model, report=False, **given)
    path = tellback.report(tmp_path / "run", output_path=tmp_path, include_private_data=True)
    labels = page.locator("article").first.locator("figcaption")
    page.goto(f"{path.as_uri()}#task=video_fidelity")
    expect(labels).to_have_text(["0.0 s, frame 1 of 2", "0.5 s, frame 2 of 2"])
    page.locator("article img").first.click()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#zoomed")).to_contain_text("frame 2 of 2")
    page.keyboard.press("Escape")
    page.wait_for_url(lambda url: "zoom" not in url)
    choose(page, task="crai-dev")
    expect(labels).to_have_text(["Reference photo", "Generated image"])
    expect(page.locator("article").first).to_contain_text("Truth: composite 0.27")


def test_a_models_text_stays_text_and_can_be_read_whole(captionqa, tmp_path, page):
    rows, long = captionqa_rows(), f"red {HOSTILE} {'and so on ' * 1000}the end"
    rows[0]["questions"][0]["category"] = HOSTILE
    write_lines(captionqa / "questions.jsonl", rows)
    hostile = ScriptedLM(lambda seen: long if seen.colors == [GREEN] else name_colors(seen))
    result = tellback.run(
        "captionqa",
        model=[ScriptedLM(name_colors), hostile],
        model_args=[{"model": "plain"}, {"model": "hostile"}],
        reader=ScriptedLM(read_colors),
        data=captionqa,
        output_path=tmp_path / "runs",
    )
    page.goto(f"file://{result['files']['report']}")
    choose(page, disagree="answers")
    expect_items(page, 2)
    caption = page.locator("article").first.locator("p", has_text="the end")
    folded = caption.bounding_box()["height"]
    page.get_by_role("button", name="Show all").first.click()
    assert caption.inner_text() == f"Caption: {long}"
    assert caption.bounding_box()["height"] > 5 * folded
    assert page.evaluate("window.ran") is None
    assert page.evaluate("[...document.querySelectorAll('article img')].every(i => i.naturalWidth)")
