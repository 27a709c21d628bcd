"""What remains to be said of a number stands with it, in every format."""

import csv
import html
import io
import json
import re
from string import Formatter

import pytest

import tellback
from support import write_json, write_lines
from support.data import answer_charts, judge, name_colors, read_colors, write_crai
from support.models import ScriptedLM
from support.server import Raw, completion
from support.stand_ins import run_lm_eval
from tellback.results.notes import KINDS
from tellback.tasks.registry import Registry

Registry(None).benchmarks  # noqa: B018 (each benchmark's folder declares its own kinds)


def scripted(script, name):
    return {"model": ScriptedLM(script), "model_args": f"model={name}", "report": False}


def edit_record(folder, change):
    index = json.loads((folder / "run.json").read_text())
    for record in index["tasks"].values():
        change(record)
    write_json(folder / "run.json", index)


def letters(text):
    return re.sub("[^a-z0-9]", "", text.lower())


def test_every_kind_of_note_has_its_effect_in_every_format(encqa, tmp_path, cli):
    stored, expected = {"stops": [], "footnote": [], "information": []}, {}
    for number, kind in enumerate(KINDS.values(), 1000):
        fields = {name for _, name, *_ in Formatter().parse(kind.wording + (kind.footnote or ""))}
        fields -= {None, "count", "total", "ids", "items"}
        facts = dict.fromkeys([*fields, "aspects"], f"fact{number}")
        note = kind(["an-id"], count=number, total=number, **facts)
        assert note.level == "note" or note.effect != "information", kind.name
        assert (note.format_footnote(6) is None) == (note.effect == "information")
        stored[note.effect].append(vars(note))
        expected[kind.name] = note
    assert all(stored.values())
    for name, notes in {
        "a": stored["footnote"] + stored["information"],
        "b": stored["stops"],
    }.items():
        tellback.run(
            "encqa", data=encqa, output_path=tmp_path / name, **scripted(answer_charts, name)
        )
        edit_record(tmp_path / name, lambda record, n=notes: record["typed_caveats"].extend(n))
    runs = (tmp_path / "a", tmp_path / "b")
    footnotes = [
        note.format_footnote(6) for note in expected.values() if note.effect != "information"
    ]

    def printed(command, name):
        return cli(command, *runs, "--format", name).stdout

    page = tellback.report(*runs, output_path=tmp_path / "page.html").read_text()
    copied = [html.unescape(text) for text in re.findall('data-copy="([^"]*)"', page)]
    shown = {f"copy {n} from the report": text for n, text in enumerate(copied[:4])}
    shown["report"] = html.unescape(re.sub('data-copy="[^"]*"', "", page))
    for command in ("table", "compare"):
        shown |= {
            f"{command} {name}": printed(command, name) for name in ("table", "markdown", "latex")
        }
        rows = csv.DictReader(io.StringIO(printed(command, "csv")))
        shown[f"{command} csv"] = " ".join(row["footnotes"] for row in rows)
    board = json.loads(printed("table", "json"))
    shown["json"] = " ".join(board["footnotes"].values())
    for where, text in shown.items():
        typeset = re.sub(r"(?m)^%.*|\\text[a-z]+", "", text) if "\\toprule" in text else text
        missing = [note for note in footnotes if letters(note) not in letters(typeset)]
        if where.endswith(" table"):  # the terminal merges footnotes that differ only in counts
            merged = [note for note in missing if note.counts and note.counts in text]
            assert all(letters(note.without_counts) in letters(text) for note in merged)
            missing = [note for note in missing if note not in merged]
        assert missing == [], where
    assert set(KINDS) <= {note["kind"] for note in board["typed_notes"]}
    assert [row["cells"][0]["value"] is None for row in board["rows"]] == [False, True]


@pytest.fixture
def caption(captionqa, tmp_path):
    def run(name, more="", **settings):
        given = scripted(name_colors, name + more) | {"data": captionqa, "reader_args": "model=r"}
        given |= {"reader": ScriptedLM(read_colors), "output_path": tmp_path / name}
        tellback.run("captionqa", **given | settings)
        return tmp_path / name

    return run


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"gen_kwargs": "temperature=0.7"}, "the captioner's temperature at 0.7"),
        ({"gen_kwargs": "max_gen_toks=50"}, "the captioner's max_gen_toks at 50"),
        ({"gen_kwargs": "a_setting_of_next_year=3"}, "the captioner's a_setting_of_next_year at 3"),
        ({"more": ",dtype=float16"}, "the captioner's dtype at 'float16'"),
        ({"chat_template": False}, "the captioner's chat template at 'off'"),
    ],
)
def test_any_other_difference_between_the_records_is_named(caption, settings, named):
    compared = tellback.compare(caption("a"), caption("b", **settings))
    board = compared["table"]
    assert any(
        named in board["footnotes"][mark] for mark in board["rows"][1]["cells"][0]["footnotes"]
    )
    assert all(
        named.partition(" at ")[0] in said for said in (board["verdict"], compared["verdict"])
    )


def test_what_only_changes_the_speed_is_not_named(caption):
    board = tellback.table(caption("a"), caption("b", ",num_concurrent=3", batch_size=2, seed=5))
    assert not any("Unlike" in text for text in board["footnotes"].values())


def test_runs_with_different_limits_are_ranked_on_the_items_that_they_share(encqa, tmp_path):
    for name, limit in {"whole": None, "trial": 1}.items():
        given = scripted(answer_charts, name) | {"limit": limit, "output_path": tmp_path / name}
        result = tellback.run("encqa", data=encqa, **given)
    compared = tellback.compare(tmp_path / "whole", tmp_path / "trial", allow_different=True)
    trial = result["metrics"][result["headline"]]
    assert trial != tellback.table(tmp_path / "whole")["rows"][0]["cells"][0]["value"]
    assert [(score["n"], score["value"]) for score in compared["scores"]] == [(2, trial)] * 2
    assert [row["cells"][0]["value"] for row in compared["table"]["rows"]] == [trial] * 2
    assert any(
        "on the 2 items that every run" in text for text in compared["scores"][0]["footnotes"]
    )


def test_runs_on_different_sets_are_never_paired(tmp_path):
    for seed, names in {1: "ab", 2: "c"}.items():
        made = tellback.charts(per_cell=1, seed=seed, output_path=tmp_path / f"set{seed}")
        for name in names:
            given = scripted(lambda _: "A", name) | {"limit": 4, "output_path": tmp_path / name}
            tellback.run("encqa", data=next(iter(made["files"].values())), **given)
    compared = tellback.compare(*(tmp_path / name for name in "abc"), allow_different=True)
    assert [(pair["a"], pair["b"]) for pair in compared["pairs"]] == [("a", "b")]
    assert len({column["title"] for column in compared["table"]["columns"]}) == 2


def test_a_column_with_one_image_claims_no_test(captionqa, caption, tmp_path):
    blind = ScriptedLM(lambda _: "gray")
    worse = caption(
        "b",
        model=blind,
        reader=ScriptedLM(
            lambda seen: "C" if "gray" in seen.text.split("\n")[1] else read_colors(seen)
        ),
    )
    board = tellback.table(caption("a"), worse)
    (place,) = (n for n, column in enumerate(board["columns"]) if column["name"].startswith("emb"))
    cells = [row["cells"][place] for row in board["rows"]]
    assert cells[0]["value"] > cells[1]["value"]
    assert [cell["tied"] for cell in cells] == [False, False]


def skipping(hard):
    return lambda seen: "No idea." if seen.colors[0][0] in hard else judge(seen)


def test_a_judge_gains_nothing_by_skipping_items(tmp_path):
    data = write_crai(tmp_path / "crai", photos=range(1, 21))

    def run(name, script, **more):
        return tellback.run(
            "crai", data=data, output_path=tmp_path / name, **scripted(script, name), **more
        )

    def noisy(seen):  # wrong about the first two photographs
        return judge(seen).replace("0.", "0.0") if seen.colors[0][0] <= 2 else judge(seen)

    with pytest.raises(tellback.RunError, match=r"20 of 40.*unparsed"):
        run("half", skipping(range(1, 11)))
    alone = [run("all", noisy), run("most", skipping([1, 2]))]
    assert alone[0]["metrics"]["spearman,flexible"] < alone[1]["metrics"]["spearman,flexible"]
    run("half", skipping(range(1, 11)), options={"allow_unfinished": True})
    edit_record(tmp_path / "half", lambda record: record["options"].update(allow_unfinished=False))
    board = tellback.table(*(tmp_path / name for name in ("all", "most", "half")))
    cells = [row["cells"][0] for row in board["rows"]]
    assert [cell["n"] for cell in cells] == [36, 36, 0]
    assert (cells[0]["value"], cells[2]["value"]) == (cells[1]["value"], None)
    assert "no score for half" in board["verdict"]
    unparsed = tellback.table(tmp_path / "all", tmp_path / "most", columns="unparsed")
    assert [row["cells"][0]["value"] for row in unparsed["rows"]] == [0, 4 / 40]


def test_calibrated_scores_keep_the_items_that_a_raw_score_lacks(tmp_path):
    data = write_crai(write_crai(tmp_path / "crai", photos=range(1, 13)), "train", range(20, 26))
    board = tellback.run(
        "crai",
        model=[ScriptedLM(judge), ScriptedLM(skipping([1]))],
        model_args=["model=all", "model=most"],
        **{"data": data, "calibrate": True, "report": False},
    )["table"]
    assert [[cell["n"] for cell in row["cells"][:2]] for row in board["rows"]] == [[22, 24]] * 2
    assert "The raw scores are on the 22 items" in str(board["footnotes"])


def test_a_calibrated_sweep_ranks_the_system_that_is_exported(tmp_path):
    data = write_crai(write_crai(tmp_path / "crai", photos=range(1, 9)), "train", range(20, 32))

    def reversed_judge(seen):
        score = round(1 - seen.colors[1][1] / 200, 2)
        return json.dumps(dict.fromkeys(("CEA", "CC", "CS", "CI"), score) | {"HP": 0})

    def coarse(seen):
        return json.dumps(
            dict.fromkeys(("CEA", "CC", "CS", "CI"), int(seen.colors[1][1] > 100)) | {"HP": 0}
        )

    swept = tellback.run(
        "crai",
        model=[ScriptedLM(reversed_judge), ScriptedLM(coarse)],
        model_args=["model=reversed", "model=coarse"],
        **{"data": data, "calibrate": True, "output_path": tmp_path / "sweep"},
    )
    board, label = swept["table"], "calibrated with version"
    raw, calibrated, control = board["rows"][0]["cells"]
    assert [(c["name"], c["is_headline"]) for c in board["columns"][:2]] == [
        ("spearman", False),
        (label, True),
    ]
    assert raw["value"] < 0 < calibrated["value"]
    assert "calibrated with version: reversed leads" in board["verdict"]
    assert swept["scores"][0]["value"] == calibrated["value"]
    detail = {row[0]: row[1] for row in swept["runs"][0]["calibration"]["tables"][0]["rows"]}
    assert detail[label] == pytest.approx(calibrated["value"])
    assert "calibrated" not in detail
    assert control["stderr"] > 0


def test_a_control_that_never_varies_has_the_error_of_its_interval(tmp_path):
    # Either photograph alone gives the same correlation, so the jackknife finds no spread.
    data = write_crai(write_crai(tmp_path / "crai", photos=(1, 2)), "train", (7, 8, 9))
    tellback.run(
        "crai", data=data, calibrate=True, output_path=tmp_path / "run", **scripted(judge, "j")
    )
    control = tellback.table(tmp_path / "run")["rows"][0]["cells"][2]
    low, high = control["ci95"]
    assert high - low > 0.5
    assert control["stderr"] == pytest.approx((high - low) / 3.92)


def test_a_failed_request_in_the_stock_commands_output_stops_its_score(
    serve, encqa, tmp_path, monkeypatch
):
    server = serve(lambda seen: Raw(body=completion("" if "longest" in seen.text else "A")))
    run_lm_eval(
        monkeypatch,
        *("--include_path", tellback.path(), "--tasks", "encqa", "--apply_chat_template"),
        *("--model", "local-chat-completions", "--model_args", server.args, "--log_samples"),
        *("--metadata", json.dumps({"tellback": {"data": str(encqa), "allow_unfinished": True}})),
        *("--output_path", tmp_path / "out"),
    )
    allowed = tellback.table(tmp_path / "out")
    assert any("1 replies were unfinished" in text for text in allowed["footnotes"].values())
    # An earlier release neither stopped nor marked it.
    (results,), (samples,) = (list(tmp_path.glob(f"out/*/{n}_*")) for n in ("results", "samples"))
    results.write_text(
        results.read_text().replace('"allow_unfinished": true', '"allow_unfinished": false')
    )
    samples.write_text(samples.read_text().replace('"is_missing": true', '"is_missing": false'))
    assert tellback.table(tmp_path / "out")["rows"][0]["cells"][0]["value"] is None


def test_null_replies_can_be_counted_as_wrong(encqa, tmp_path):
    replies = [
        {"id": n, "response": text} for n, text in enumerate(["B", "C", "A", None, None, None])
    ]
    given = ("encqa", write_lines(tmp_path / "replies.jsonl", replies))
    with pytest.raises(tellback.InputError, match=r"allow_unfinished=true.*allow_missing=true"):
        tellback.score(*given, data=encqa)
    for option, accuracy in {"allow_unfinished": 0.5, "allow_missing": 1}.items():
        result = tellback.score(*given, data=encqa, options={option: True})
        assert result["metrics"]["acc,flexible"] == accuracy


def test_the_terminal_merges_notes_that_several_benchmarks_share(captionqa, encqa, tmp_path, cli):
    given = scripted(lambda seen: "" if seen.colors[0][0] else "A", "m")
    given |= {"reader": ScriptedLM(lambda _: "A"), "reader_args": "model=r"}
    data = {"captionqa": captionqa, "encqa": encqa}
    tellback.run(list(data), data=data, output_path=tmp_path / "run", **given)
    for number, task in enumerate(data, 1):
        note = vars(KINDS["cut_off"](count=number, total=3 * number, tokens=96))
        index = json.loads((tmp_path / "run/run.json").read_text())
        index["tasks"][task]["typed_caveats"].append(note)
        (tmp_path / "run/run.json").write_text(json.dumps(index))
    printed = cli("table", tmp_path / "run").stdout
    assert re.search(r"cut off replies for some items \(\w: 1 of 3; \w: 2 of 6\)\.", printed)
    assert printed.count("cut off") == printed.count("intervals are rough") == 1
