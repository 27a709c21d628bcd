"""Notes are data: what stands with a number goes by their kinds, and never by their words."""

import json
import shutil
from pathlib import Path

import pytest

import tellback
from support import REPOSITORY, write_json
from support.data import judge, read_colors
from support.models import ScriptedLM


def read(captionqa, folder, captions, **settings):
    given = {"data": captionqa, "captions": write_json(folder.with_suffix(".json"), captions)}
    reader = {"reader": ScriptedLM(lambda _: "A"), "reader_args": "model=reader"}
    return tellback.run("captionqa", output_path=folder, **given, **reader, **settings)


def test_each_sentence_has_its_record_beside_it(captionqa, tmp_path):
    result = read(captionqa, tmp_path / "run", {"nat_1": " ", "nat_2": "nan", "emb_1": "red"})
    assert result["notes"][:2] == [
        "1 of 3 captions are empty: nat_1.",
        "WARNING: 1 of 3 captions are only a word for a missing value, such as nan, and are read "
        "as they stand: nat_2.",
    ]
    assert [[n[k] for k in ("kind", "level", "count", "ids")] for n in result["typed_notes"]] == [
        ["empty_captions", "note", 1, ["nat_1"]],
        ["null_captions", "warning", 1, ["nat_2"]],
        ["unofficial_reader", "note", None, []],
    ]
    again = tellback.score("captionqa", tmp_path / "run")
    assert again["typed_notes"] == result["typed_notes"]


def test_each_run_keeps_its_own_count_in_a_note(captionqa, tmp_path):
    read(captionqa, tmp_path / "one", {"nat_1": "", "nat_2": "red", "emb_1": "red"})
    read(captionqa, tmp_path / "two", {"nat_1": "", "nat_2": "", "emb_1": "red"})
    table = tellback.table(tmp_path / "one", tmp_path / "two")
    assert {f"{n} of 3 captions are empty." for n in (1, 2)} <= set(table["footnotes"].values())
    empty = [note for note in table["typed_notes"] if note["kind"] == "empty_captions"]
    assert [(note["runs"], note["count"]) for note in empty] == [(["one"], 1), (["two"], 2)]


def test_the_words_of_users_and_models_do_not_steer_a_note(captionqa, tmp_path):
    rows = (captionqa / "questions.jsonl").read_text()
    labels = "{count} [x]. --limit was set. For example WARNING: no"
    labelled = rows.replace('{"id"', f'{{"labels": "{labels}", "id"')
    (captionqa / "questions.jsonl").write_text(labelled)
    given = {"captions": captionqa / "captions.json", "output_path": tmp_path / "run"}
    tellback.run("captionqa", data=captionqa, reader=ScriptedLM(read_colors), **given)
    table = tellback.table(tmp_path / "run")
    assert f"The questions are {labels}." in table["footnotes"].values()
    assert not any("subset" in footnote for footnote in table["footnotes"].values())


def test_a_report_quotes_no_reply_about_private_data(crai, tmp_path):
    model = ScriptedLM(lambda seen: "A secret dhow." if seen.colors[0][0] == 3 else judge(seen))
    given = {"data": crai, "options": {"allow_unfinished": True}}
    result = tellback.run("crai", model=model, output_path=tmp_path / "run", **given)
    assert "secret" in str(result["typed_notes"][0]["examples"])
    page = Path(result["files"]["report"]).read_text()
    assert ("2 of 6 replies are unparsed" in page, "secret" in page) == (True, False)


def test_an_older_folders_sentences_keep_their_level_and_their_footnote(tmp_path):
    stored = REPOSITORY / "tests/stored/release-1973bf8/captionqa"
    index = json.loads((stored / "run.json").read_text())
    index["tasks"]["captionqa"]["caveats"] += [
        "This is a subset, not the whole benchmark: no caption for 2 of 5 ids: a, b.",
        "These are the public questions only, so this is not a leaderboard score.",
        "WARNING: 1 of 3 captions were unfinished or refused, and are read as empty: nat_1.",
    ]
    write_json(shutil.copytree(stored, tmp_path / "run") / "run.json", index)
    table = tellback.table(tmp_path / "run")
    assert list(table["footnotes"].values()) == [
        "1 of 3 captions were unfinished or refused, and are read as empty: nat_1.",
        "A subset of 6 items, not the whole set.",
        "Unofficial: read by reader, not by Qwen/Qwen2.5-72B-Instruct.",
        "These are the public questions only, so this is not a leaderboard score.",
    ]
    assert table["brief_notes"][0].startswith("WARNING: captionqa: 1 of 3 captions were")
    assert any("no caption for 2 of 5 ids: a, b." in note for note in table["notes"])


@pytest.mark.parametrize("name", ["release-0.1.0", "release-1973bf8"])
def test_opening_an_older_folder_changes_nothing_in_it(tmp_path, name):
    folder = shutil.copytree(REPOSITORY / "tests/stored" / name / "video", tmp_path / "run")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    tellback.items(folder), tellback.report(folder, output_path=tmp_path / "page.html")
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before
