"""Every link in a report leads to the items from which its number can be computed again."""

import json
import re
from collections import Counter
from html import unescape
from statistics import fmean
from urllib.parse import parse_qsl

import pytest
from scipy.stats import kendalltau, pearsonr, spearmanr

import tellback
from support import claims, logs, rated, world
from support.data import judge, write_crai
from support.models import ScriptedLM
from tellback.analysis.report import sections, svg

SKILLS = {f"step-{step}": skill for step, skill in enumerate([0.05, 0.2, 0.1, 0.7, 0.85, 0.9], 1)}
READ_LINKS = """() => [document, ...[...document.querySelectorAll("template")].map(t => t.content)]
  .flatMap(root => [...root.querySelectorAll("a[href*='task=']")]).map(link => {
    const texts = (parent) => [...parent?.children ?? []].map(cell => cell.textContent.trim());
    const table = link.closest("table");
    return {
      url: link.getAttribute("href"), text: link.textContent, title: link.getAttribute("title"),
      row: texts(link.closest("tr")), headings: texts(table?.querySelector("thead tr")),
      caption: link.closest(".table")?.querySelector(".caption b")?.textContent,
    };
  })"""
LIST_ITEMS = """urls => urls.map(url => {
  const selection = selectionOf(new URLSearchParams(url.slice(1)));
  const [a, b] = [selection.a, selection.b].map(n => resultsOf(selection.data, n, selection.score));
  if (selection.unknown.length) throw new Error(url);
  return matching(selection).map(item => ({id: item.id, a: a.answerTo(item), b: b.answerTo(item)}));
})"""


def sweep(task, folder, size, skills, **settings):
    place = world.World(task, folder / task, size)
    scripts = {name: place.build_model(name, skill) for name, skill in skills.items()}
    place.run(scripts, **settings)
    return place, scripts


def race_claims(folder):
    """`wordy` covers the most and pads its captions, and `exact` says one true thing."""

    def say(count, rest=""):
        return lambda seen: " ".join(
            [*world.state_facts(world.decode_number(seen.colors[0]))[:count], rest]
        )

    scripts = {"wordy": say(4, "moon is pink. sun is blue."), "exact": say(2)}
    scripts["liar"] = say(1, "cup is gold. moon is pink.")
    return tellback.run(
        "claims",
        model=list(map(ScriptedLM, scripts.values())),
        model_args=[{"model": name} for name in scripts],
        reader=ScriptedLM(claims.read),
        reader_args="model=reader",
        options=world.write_questions(folder / "data", 40) | {"word_limits": 6},
        race=True,
        report=False,
        output_path=folder / "sweep",
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Every benchmark, with races, controls, word limits, two sets and calibrations."""
    root, two = tmp_path_factory.mktemp("links"), dict(list(SKILLS.items())[3:5])
    options = {"word_limits": "3,6", "blind": True}
    place, scripts = sweep("captionqa", root, 80, SKILLS, race=True, options=options)
    race_claims(root / "claims")
    sweep("encqa", root, 8, two)
    sweep("video_fidelity", root, 4, two, options={"frames": 1})
    place, scripts = sweep("answers", root, 8, two, options={"grading": "anls"})
    place.run(
        {"typo": lambda seen: scripts["step-5"](seen).replace("e.", "ee.")},
        options={"grading": "anls"},
    )
    place = world.World("prism_graded", root / "prism", 8)
    rows = rated.read_table(sheet := place.options.pop("data"))
    sets = [sheet, rated.write_table(sheet.with_name("half.csv"), rows[:32])]
    place.run({name: place.build_model(name, skill) for name, skill in two.items()}, data=sets)

    rows = rated.rated_rows()
    for number, row in enumerate(rows):
        row |= {"r1": row["mos"], "r2": 1 + number % 5}
    rows[0]["noise"] = ""
    given = {"raters": "r1,r2", "judge": "clip,noise", "cluster": "text", "scale": "1-5"}
    table = rated.write_table(root / "rated.csv", rows)
    flags = {"calibrate": True, "covariate": "generator", "output_path": root / "ratings/sweep"}
    tellback.score("ratings", table, data=table, options=given, **flags)
    crai = write_crai(write_crai(root / "crai/data"), "train", photos=[7, 8, 9])
    flags = {"calibrate": True, "report": False, "output_path": root / "crai/sweep"}
    tellback.run("crai", model=ScriptedLM(judge), model_args="model=step-5", data=crai, **flags)
    return root


@pytest.fixture
def marks(monkeypatch):
    """The row of each mark that gets a link, and the links of the axes' labels."""
    drawn = []

    def render_plot(plot, subtitle, build_url, palette):
        drawn.extend((build_url(row["link"]), row, plot) for row in plot.rows if row.get("link"))
        drawn.extend((build_url(link), {}, plot) for link in plot.label_links.values())
        return svg.render_plot(plot, subtitle, build_url, palette)

    monkeypatch.setattr(sections, "render_plot", render_plot)
    return drawn


def list_values(items, side="a"):
    return [part for item in items for part in item[side]["value"].split("; ") if part]


def compute_score(items, side="a", name=None):
    """The number that a reader of the listed items' scores would work out."""
    values = list_values(items, side)
    parts = [list(map(float, re.split(" of | against ", value))) for value in values]
    if " against " in values[0]:
        correlate = {"kendall": kendalltau, "pearson": pearsonr}.get(name, spearmanr)
        return correlate(*zip(*parts, strict=True)).statistic
    if " of " in values[0]:
        return sum(part[0] for part in parts) / sum(part[1] for part in parts)
    return fmean(part[0] for part in parts)


def assert_shown_as(text, value):
    digits = re.match(r"[+-]?\d+\.(\d+)", text)
    scale = 100 if len(digits[1]) == 1 else 1  # only percentages have one decimal
    assert float(digits[0]) == pytest.approx(scale * value, abs=0.51 * 10 ** -len(digits[1]))


def check_gap(link, items, shared):
    """The listed items, and no fewer, add up to the row's points."""
    cause = dict(parse_qsl(link["url"])).get("cause")

    def get_loss(answer):
        return 1 - float(answer["value"]) if cause in (None, answer["cause"]) else 0

    gaps = [get_loss(item["a"]) - get_loss(item["b"]) for item in items]
    assert all(gaps)
    assert_shown_as(link["row"][1], sum(gaps) / len(shared))


def check_table_link(page, link, items):
    """Checks a link in a table, and returns the kind of that table."""
    view, cells = (
        dict(parse_qsl(link["url"])),
        dict(zip(link["headings"], link["row"], strict=False)),
    )
    if link["caption"] is None:
        if "score" in view:
            assert_shown_as(link["text"], compute_score(items, name=view["score"]))
        assert link["title"] == f"n = {len(list_values(items)) or len(items)}"
        return "overview"
    if "item" in view:
        assert [item["id"] for item in items] == [link["text"]]
        return "item"
    if view.get("disagree") == "scores":
        everything = re.sub(r"&disagree=.*", "&disagree=shared", link["url"])
        check_gap(link, items, page.evaluate(LIST_ITEMS, [everything])[0])
        return "gap"
    if view.get("disagree") == "shared":
        assert int(cells["n"]) == len(items)
        if cells["b − a"] != "–":
            assert_shown_as(cells["b − a"], compute_score(items) - compute_score(items, "b"))
        return "difference"
    is_scores_table = link["headings"][0] == "checkpoint"
    if "n" in cells:
        assert int(cells["n"]) in (len(items), len(list_values(items)))
    headline = link["row"][1 if is_scores_table else 2]
    if ("score" in view or "stderr" in cells) and headline != "–":
        assert_shown_as(headline, compute_score(items))
    return "scores" if is_scores_table else "group"


def check_links(page, path, marks):
    """Checks every link to items, and returns how many there are of each kind."""
    page.goto(path.as_uri())
    links, counts = page.evaluate(READ_LINKS), Counter()
    urls = list({link["url"] for link in links})
    listed = dict(zip(urls, page.evaluate(LIST_ITEMS, urls), strict=True))
    assert {link["url"] for link in links if not link["row"]} == {url for url, *_ in marks}
    for link in (link for link in links if link["row"]):
        counts[check_table_link(page, link, listed[link["url"]])] += 1
    for url, row, plot in marks:
        items = listed[url]
        assert items, url
        if "count" in row:
            assert len(items) == row["count"], url
        elif "value" in row and list_values(items):
            assert compute_score(items) == pytest.approx(row["value"], abs=1e-5), (plot.title, url)
        elif "dimension" in row:
            assert [item["id"] for item in items] == [row["tip"]]
        counts[plot.title] += 1
    return counts


def write_report(path, *folders, **settings):
    return tellback.report(*folders, output_path=path / "report.html", **settings)


def test_every_link_of_every_benchmark(page, runs, marks, tmp_path):
    folders = [*runs.glob("*/sweep"), logs.LMMS_EVAL]
    columns = "headline,domains,captionqa.acc,flexible,claims.f1.category,claims.factuality"
    path = write_report(tmp_path, *folders, columns=columns, include_private_data=True)
    counts = check_links(page, path, marks)
    assert counts.keys() >= {
        *("overview", "scores", "group", "difference", "gap", "item", "Verdicts by category"),
        *("Score with shortened captions", "Score against step, on unequal samples"),
        *("Accuracy by task × encoding", "Judge against human", "Scores with 95% intervals"),
    }
    linked = {dict(parse_qsl(link["url"])).get("score") for link in page.evaluate(READ_LINKS)}
    assert linked >= {
        *("3 words", "blind", "acc (flexible)", "invented", "factuality", "one rater"),
        *("calibrated with generator", "calibrated with version", "version only"),
    }


def test_every_link_after_rows_of_a_race_are_completed(page, marks, tmp_path):
    skills = {"step-1": 0.05, "step-2": 0.3, "step-3": 0.9, "step-4": 0.92}
    place, scripts = sweep("captionqa", tmp_path, 80, skills, race=True, limit=40)
    place.run({name: scripts[name] for name in ("step-2", "step-4")})
    assert check_links(page, write_report(tmp_path, place.folder / "sweep"), marks)["gap"]
    assert (
        "Each score is on its row's own items"
        in page.locator("#captionqa .table").first.inner_text()
    )
    sizes = page.locator("#captionqa .table").first.locator("tbody td:last-child").all_inner_texts()
    assert sizes[1:4] == ["320", "160", "320"]


def test_several_sets_other_tools_and_their_average(page, runs, marks, tmp_path):
    rename = {logs.YES: "step-5", logs.NO: "step-4"}
    folders = [runs / "prism/sweep", logs.LMMS_EVAL]
    path = write_report(tmp_path, *folders, columns="headline,average", rename=rename)
    check_links(page, path, marks)
    board = page.locator(".board table:visible")
    assert re.search(r"(?s)half.*lmms-eval.*Average", board.inner_text())
    assert "Average: " in page.locator(".sentences").inner_text()
    assert board.locator("td:last-child a").count() == 0


def test_links_of_untested_scores_on_different_items(page, marks, tmp_path, monkeypatch):
    filters = [
        {"name": "plain", "filter": [{"function": "take_first"}]},
        {"name": "lower", "filter": [{"function": "lowercase"}, {"function": "take_first"}]},
    ]
    tasks = tmp_path / "tasks"
    logs.write_task(tasks, "long", logs.number_questions(30), filter_list=filters)
    logs.write_task(tasks, "short", logs.number_questions(4, 8), filter_list=filters)
    metric = {"metric": "exact_match", "weight_by_size": False, "filter_list": ["plain", "lower"]}
    group = {"group": "both", "task": ["long", "short"], "aggregate_metric_list": [metric]}
    (tasks / "both.yaml").write_text(json.dumps(group))

    def answer(seen):
        return "right" if int(seen.text) < 10 else "RIGHT" if int(seen.text) < 15 else "wrong"

    for name, flags in {"a": (), "b": ("--limit", 20)}.items():
        folder = logs.log_with_lm_eval(
            monkeypatch, tasks, "both", f"pretrained={name}", answer, tmp_path / "logs", *flags
        )
    page.goto(write_report(tmp_path, folder, columns="headline,exact_match,lower").as_uri())
    links = [link for link in page.evaluate(READ_LINKS) if link["row"] and not link["caption"]]
    listed = page.evaluate(LIST_ITEMS, [link["url"] for link in links])
    assert [link["title"] for link in links] == ["n = 34", "n = 34", "n = 24", "n = 24"]
    assert [(len(items), sum(map(float, list_values(items)))) for items in listed] == [
        (34, 12),
        (34, 19),
        (24, 12),
        (24, 19),
    ]
    bars = [url for url, row, plot in marks if plot.title == "By subtask" and "value" in row]
    assert sorted(map(len, page.evaluate(LIST_ITEMS, bars))) == [4, 4, 20, 20]


def test_each_task_of_a_race_names_its_own_leader(runs, tmp_path):
    board = tellback.table(runs / "claims/sweep", output_path=tmp_path / "table.tex")
    # The liar covers 1 of 4 claims against 4 of 4, and makes 1 true claim in 3 against 2 in 2.
    expected = {"coverage": "wordy (-75.0 points", "precision": "exact (-66.7 points"}
    (liar,) = (row for row in board["rows"] if row["run"] == "liar")
    for column, cell in zip(board["columns"], liar["cells"], strict=True):
        if column["is_headline"]:
            said = f"clearly behind {expected.pop(column['name'])} on 20 images, 95% interval -"
            assert any(said in board["footnotes"][mark] for mark in cell["footnotes"])
            assert said.replace("%", r"\%") in (tmp_path / "table.tex").read_text()
    assert not expected


def test_a_races_figures_show_the_best_with_their_sample_sizes(runs, marks, tmp_path):
    write_report(tmp_path, runs / "captionqa/sweep")
    shown = {row["run"] for _, row, plot in marks if plot.title == "Score with shortened captions"}
    rows = tellback.table(runs / "captionqa/sweep")["rows"]
    standings = sorted((r["cells"][0]["n"], r["cells"][0]["value"], r["run"]) for r in rows)
    assert shown == {f"{name} (n = {n})" for n, _, name in standings[-4:]}
    assert standings[0][0] < standings[-1][0]


def test_a_table_has_only_its_own_footnotes(page, runs, tmp_path):
    folders = [runs / "captionqa/sweep", runs / "encqa/sweep", runs / "ratings/sweep"]
    path = write_report(tmp_path, *folders, columns="captionqa.category,encqa,ratings")
    page.goto(f"{path.as_uri()}#columns=all")
    assert "the race stopped" in page.locator(".board").inner_text()
    page.get_by_role("button", name="Headlines only").click()
    assert "the race stopped" not in page.locator(".board").inner_text()

    assert "47 items that every run" in page.locator("#ratings > .table").inner_text()
    page.locator("#ratings .details-of").select_option("clip")
    own_tables = page.locator("#ratings .panel .table", has_not_text="corrected for")
    assert own_tables.count() > 2
    assert not [text for text in own_tables.all_text_contents() if "47 items" in text]

    page.locator("#captionqa .details-of").select_option("step-1")
    gap = page.locator("#captionqa .panel .table").first
    assert "These differences are on 80 items that both runs have." in gap.inner_text()


def test_a_word_limit_shows_the_cut_caption(page, runs, tmp_path):
    page.goto(write_report(tmp_path, runs / "captionqa/sweep").as_uri())
    page.locator(".board a:visible[href*='a=step-6&score=3+words']").click()
    captions = page.locator("article p", has_text="Caption: ").all_inner_texts()
    assert {len(caption.split()) for caption in captions} == {1 + 3}


def test_partial_credit_shows_the_items_score(page, runs, tmp_path):
    path = write_report(tmp_path, runs / "answers/sweep")
    page.goto(f"{path.as_uri()}#at=items&a=typo&verdict=partly+correct")
    # "bluee" is one edit away from "blue", in five letters.
    assert "blueeScore:0.8" in re.sub(r"\s", "", page.locator("article").first.inner_text())


def test_an_invented_claim_is_labelled_and_has_both_captions(page, runs, tmp_path):
    path = write_report(tmp_path, runs / "claims/sweep")
    page.goto(f"{path.as_uri()}#at=items&task=claims_made&a=liar&b=exact&verdict=invented")
    text = page.locator("article").first.inner_text()
    assert "The caption's claim: cup is gold." in text
    assert (text.count("Caption: "), "lacks the item" in text) == (2, False)
    page.goto(f"{path.as_uri()}#at=items&task=claims&a=exact&b=wordy&disagree=answers")
    assert page.locator("output").inner_text().startswith("80 of 160 items")


def test_no_colour_has_two_meanings(runs, monkeypatch, tmp_path):
    meanings = {}

    def render_svg(spec):
        colour = spec.get("encoding", {}).get("color", {})
        scale = colour.get("scale", {})
        for name, value in zip(scale.get("domain", []), scale.get("range", []), strict=True):
            meanings.setdefault(value, set()).add(name.partition(" (n = ")[0])

    monkeypatch.setattr(svg.RENDERER, "render_svg", render_svg)
    write_report(tmp_path, *(runs / name / "sweep" for name in ("captionqa", "crai", "ratings")))
    assert len(meanings) > 12
    assert [names for names in meanings.values() if len(names) > 1] == []


def test_a_servers_prompt_is_shown_as_text(serve, encqa, tmp_path):
    server = serve(lambda _: "3")
    given = {"model": "local-chat-completions", "model_args": f"base_url={server.url},model=m"}
    tellback.run("encqa", data=encqa, output_path=tmp_path / "run", **given)
    prompt = unescape(
        re.search(r"(?s)<pre>(.*?)</pre>", (tmp_path / "run/report.html").read_text())[1]
    )
    assert "[user]\nAnswer using only" in prompt
    assert '"role"' not in prompt
