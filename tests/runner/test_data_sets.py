"""One benchmark on several data sets, each of which is a result of its own."""

import json
from pathlib import Path

import pytest
import yaml

import tellback
from support import write_json
from support.data import BLUE, GREEN, RED, encqa_rows, name_colors, png, read_colors, write_encqa
from support.models import ScriptedLM
from support.racing import Field, write_set
from tellback import InputError

COLORS = {"red": RED, "green": GREEN, "blue": BLUE}


def write_sheet(name, rows):
    """Each row is an image's file, its colour, and the answer that counts as right."""
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    for file, color, _ in rows:
        (path.parent / file).write_bytes(png(COLORS[color]))
    lines = [f"{file},What color is it?,red,green,blue,{answer}" for file, _, answer in rows]
    path.write_text("\n".join(["image,question,A,B,C,answer", *lines]))
    return name


@pytest.fixture(autouse=True)
def sheets(tmp_path, monkeypatch):
    """A true caption gets both questions of `a` right, and one of the three of `b`. The sets share
    their green image under two names, and `1.png` is another image in each."""
    monkeypatch.chdir(tmp_path)
    write_sheet("one/a.csv", [("1.png", "red", "A"), ("2.png", "green", "B")])
    write_sheet("two/b.csv", [("1.png", "blue", "C"), ("3.png", "green", "A")])
    with Path("two/b.csv").open("a") as sheet:
        sheet.write("\n3.png,Which color is it?,red,green,blue,C")


BOTH, SCORES = ["one/a.csv", "two/b.csv"], {"a": 1, "b": pytest.approx(1 / 3)}


def run(data, folder="run", name="m", **settings):
    """Returns the result, and how many captions were written."""
    model = ScriptedLM(name_colors)
    given = {"model": model, "model_args": f"model={name}", "report": False}
    given |= {"reader": ScriptedLM(read_colors), "reader_args": "model=reader"}
    result = tellback.run("captionqa", data=data, output_path=folder, **given | settings)
    return result, len(model.seen)


def read_table(*folders, **settings):
    """Returns each row's accuracy on each set."""
    board = tellback.table(*folders, columns="acc", **settings)
    sets = [column["title"].split()[0] for column in board["columns"]]
    return {
        row["run"]: {
            name: cell["value"] for name, cell in zip(sets, row["cells"], strict=True) if cell
        }
        for row in board["rows"]
    }


def test_each_set_is_a_result_with_its_own_columns_and_a_shared_image_is_captioned_once():
    assert [stage["to_send"] for stage in run(BOTH, dry_run=True)[0]["stages"]] == [2, 2, 1, 3]
    results, captioned = run(BOTH, report=True)
    assert {result["data_set"]: result["metrics"]["acc,official"] for result in results} == SCORES
    assert (captioned, read_table("run")) == (3, {"m": SCORES})
    captions = [json.loads(Path(result["files"]["captions"]).read_text()) for result in results]
    assert [sorted(each.values()) for each in captions] == [["green", "red"], ["blue", "green"]]
    assert all(f"<h2>{name} (" in Path("run/report.html").read_text() for name in "ab")
    assert [row["stage"] for row in tellback.items("run")] == 2 * ["captionqa@a"] + 3 * [
        "captionqa@b"
    ]
    files = [result["files"] for result in results]
    assert [result["files"] for result in run(BOTH, report=True)[0]] == files


def test_a_later_command_adds_a_set_and_replaces_only_that_set():
    assert (run("one/a.csv")[1], run("two/b.csv")[1]) == (2, 1)
    assert (read_table("run"), Path("run/earlier").exists()) == ({"m": SCORES}, False)
    run("two/b.csv", limit=1)
    assert read_table("run")["m"]["a"] == 1
    assert tellback.score("captionqa", "run/earlier/1-m")["metrics"]["acc,official"] == SCORES["b"]


def test_the_command_line_and_the_kept_config_take_several_sets(serve, cli):
    models = []
    for role, script in {"model": name_colors, "reader": read_colors}.items():
        models += [f"--{role}", "local-chat-completions", f"--{role}_args", serve(script).args]
    for folder, prefix in {"plain": "", "named": "captionqa="}.items():
        sets = [f"--data={prefix}{path}" for path in BOTH]
        assert cli("run", "captionqa", *sets, *models, "--output_path", folder).returncode == 0
        assert read_table(folder) == {"scripted": SCORES}
    assert yaml.safe_load(Path("plain/config.yaml").read_text())["data"] == BOTH
    assert cli("run", "--config", "named/config.yaml", "--output_path", "again").returncode == 0
    assert read_table("again") == {"scripted": SCORES}


def test_a_sweep_has_one_row_for_each_checkpoint_and_compares_each_set_apart():
    models = [ScriptedLM(name_colors), ScriptedLM(lambda _: "red")]
    run(BOTH, model=models, model_args=["model=sharp", "model=red"])
    assert read_table("run") == {"sharp": SCORES, "red": {"a": 0.5, "b": pytest.approx(1 / 3)}}
    assert [
        (pair["n"], abs(pair["diff"])) for pair in tellback.compare("run", metric="acc")["pairs"]
    ] == [(2, 0.5), (3, 0)]
    run("two/b.csv", name="late")
    assert read_table("run")["late"] == {"b": SCORES["b"]}


def test_a_set_within_another_keeps_its_own_items():
    Path("one/half.csv").write_text(Path("one/a.csv").read_text().rsplit("\n", 1)[0])
    run(["one/a.csv", "one/half.csv"])
    cells = tellback.table("run", columns="headline")["rows"][0]["cells"]
    assert [cell["n"] for cell in cells][::2] == [2, 1]


def test_sets_with_one_file_name_are_named_by_their_folders():
    Path("two/b.csv").rename("two/a.csv")
    results, _ = run(["one/a.csv", "two/a.csv", "./one/a.csv"])
    assert [result["data_set"] for result in results] == ["one/a.csv", "two/a.csv"]
    run("two/a.csv"), run("one/a.csv")
    cells = tellback.table("run", columns="acc")["rows"][0]["cells"]
    assert [cell["value"] for cell in cells] == list(SCORES.values())
    with pytest.raises(InputError, match="name"):
        run(["one/a.csv", "two/a.csv"], options={"name": "mine"})


def test_each_set_reads_its_own_captions_from_a_run_folder():
    run(BOTH)
    run(BOTH, "read", model=None, model_args=None, captions="run")
    assert read_table("read") == {"m": SCORES}
    write_sheet("three/c.csv", [("1.png", "red", "A")])
    with pytest.raises(InputError, match="none for c"):
        run("three/c.csv", "other", model=None, model_args=None, captions="run")


def test_one_file_of_captions_is_refused_for_sets_whose_ids_clash():
    captions = write_json(Path("mine.json"), {"1.png": "red", "2.png": "green", "3.png": "green"})
    with pytest.raises(InputError, match=r"1\.png"):
        run(BOTH, model=None, model_args=None, captions=captions)


def test_score_and_export_never_choose_a_set_by_themselves():
    run(BOTH)
    with pytest.raises(InputError, match="captionqa@b"):
        tellback.score("captionqa", "run")
    assert tellback.score("captionqa", "run", data="two/b.csv")["n"] == 3
    assert tellback.score("captionqa", "run", task="captionqa@a")["n"] == 2
    with pytest.raises(InputError, match=r"2\.png"):
        tellback.export("run", task="captionqa@a", data="two/b.csv")
    sets = [write_encqa(Path(f"{size}.parquet"), encqa_rows()[:size]) for size in (4, 6)]
    tellback.run("encqa", data=sets, model=ScriptedLM(), output_path="open", report=False)
    assert [each["n"] for each in tellback.export("open", output_path="both")] == [4, 6]
    assert tellback.export("open", task="encqa@4", output_path="one")["n"] == 4


def test_each_set_has_a_race_of_its_own():
    sets = [write_set(Path("small"), 20), write_set(Path("large"), 80)]
    raced = Field({"good": 0.99, "poor": 0.01}, sets, "race").run(race=True)
    assert [(result["data_set"], result["n"]) for result in raced["runs"]] == 2 * [
        ("small", 20),
        ("large", 20),
    ]
    assert [verdict["text"].split()[0] for verdict in raced["table"]["typed_verdict"]] == [
        "good"
    ] * 2


def test_a_renamed_file_is_still_the_same_set():
    run(BOTH)
    Path("two/b.csv").rename("two/shops.csv")
    assert run("two/shops.csv")[0]["data_set"] == "b"
    assert len(read_table("run")["m"]) == 2


@pytest.mark.parametrize("race", [False, True])
def test_a_footnote_names_the_set_on_which_a_checkpoint_failed(race):
    def fail_on_blue(seen):
        return 1 / 0 if seen.colors == [BLUE] else name_colors(seen)

    models = [ScriptedLM(name_colors), ScriptedLM(fail_on_blue)]
    swept, _ = run(BOTH, model=models, model_args=["model=sound", "model=frail"], race=race)
    assert list(swept["failed"]) == ["frail"]
    assert read_table("run") == {"sound": SCORES, "frail": {"a": 1}}
    board = tellback.table("run", columns="acc")
    (mark,) = (m for m, text in board["footnotes"].items() if "frail on captionqa@b" in text)
    assert [mark in column["footnotes"] for column in board["columns"]] == [False, True]


def test_the_report_is_told_where_each_set_has_moved(cli):
    run(BOTH)
    Path("one").rename("first"), Path("two").rename("second")
    assert "--data captionqa@b=PATH" in tellback.report("run", output_path="page.html").read_text()
    moved = ["--data=captionqa@a=first/a.csv", "--data=captionqa@b=second/b.csv"]
    assert cli("report", "run", *moved, "--output_path", "page.html").returncode == 0
    assert "The media of" not in Path("page.html").read_text()
