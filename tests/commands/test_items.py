"""`tellback items`."""

import json
import shutil

import pandas as pd
import pytest

import tellback
from support import REPOSITORY, release, write_json
from support.data import judge
from support.models import ScriptedLM
from tellback import InputError

READERS = {
    ".csv": lambda path: pd.read_csv(path, dtype={"id": str, "cluster": str}),
    ".parquet": pd.read_parquet,
    ".jsonl": lambda path: pd.DataFrame(map(json.loads, path.read_text().splitlines())),
}


@pytest.fixture
def sweep(suite, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    release.sweep()
    return tmp_path / "sweep"


def test_a_row_has_an_item_with_its_caption_reply_and_scores(sweep):
    rows = tellback.items(sweep)
    assert [(row["checkpoint"], row["benchmark"]) for row in rows] == [
        (name, benchmark)
        for name in ("step-10", "step-20")
        for benchmark in ["captionqa"] * 6 + ["encqa"] * 6
    ]
    (row,) = [row for row in rows if (row["checkpoint"], row["id"]) == ("step-20", "nat_1/0")]
    assert json.loads(row["options"])[ord(row["reply"]) - ord("A")] == "green"
    expected = {
        **{"cluster": "nat_1", "domain": "natural", "category": "Attribute", "encoding": None},
        **{"question": "What color comes first?", "target": "red", "caption": "green"},
        **{"picked": "green", "score": 0, "acc": 0, "cannot": 0, "unparsed": 0, "smape": None},
    }
    assert {name: row[name] for name in expected} == expected
    (row,) = [r for r in rows if r["checkpoint"] == "step-10" and r["question"] == "How long is A?"]
    assert (row["target"], row["picked"], row["task"]) == ("100.0", "96.0", "retrieve_value")
    assert (row["acc"], row["exact"], row["smape"]) == (1, 0, pytest.approx(4 / 98))


def test_the_means_of_its_columns_are_the_tables_scores(sweep):
    frame = pd.DataFrame(tellback.items(sweep))
    table = tellback.table(sweep, columns=["headline"])
    for row in table["rows"]:
        for column, cell in zip(table["columns"], row["cells"], strict=True):
            rows = frame[
                (frame.checkpoint == row["run"]) & (frame.benchmark == column["benchmark"])
            ]
            rows = rows.assign(words=rows.caption.map(lambda text: len(str(text).split())))
            assert rows[column["name"]].mean() == pytest.approx(cell["value"])
    assert [column["name"] for column in table["columns"]] == ["score", "blind", "words", "acc"]


@pytest.mark.parametrize("suffix", READERS)
def test_each_file_holds_what_python_gets(sweep, cli, tmp_path, suffix):
    done = cli("items", sweep, "--output_path", path := tmp_path / f"items{suffix}")
    assert (done.returncode, done.stdout) == (0, f"Wrote 24 rows to {path}\n")
    written, given = READERS[suffix](path), pd.DataFrame(tellback.items(sweep))
    written, given = (frame.astype(object).where(frame.notna(), None) for frame in (written, given))
    pd.testing.assert_frame_equal(written, given)


def test_without_a_file_it_prints_csv_and_its_notes_go_elsewhere(sweep, cli, caplog):
    lines = cli("items", sweep).stdout.splitlines()
    assert lines[0].startswith("checkpoint,benchmark,stage,id,cluster,domain,category,")
    assert (len(lines), "The reader is reader; only scores" in caplog.text) == (25, True)
    assert len(json.loads(cli("items", sweep, "--json").stdout)) == 24
    with pytest.raises(InputError, match=r"\.csv.*\.parquet.*\.jsonl"):
        tellback.items(sweep, output_path="items.xlsx")


def test_a_caption_stays_text_in_a_spreadsheet(captionqa, tmp_path):
    captions = write_json(tmp_path / "c.json", dict.fromkeys(["nat_1", "nat_2", "emb_1"], "=1+1"))
    given = {"data": captionqa, "captions": captions, "output_path": tmp_path / "run"}
    tellback.run("captionqa", reader=ScriptedLM(), **given)
    rows = tellback.items(tmp_path / "run", output_path=tmp_path / "items.csv")
    assert (rows[0]["caption"], pd.read_csv(tmp_path / "items.csv").caption[0]) == ("=1+1", "'=1+1")


def test_private_data_is_left_out_unless_it_is_asked_for(crai, tmp_path, caplog):
    model = ScriptedLM(lambda seen: "A dhow." if seen.colors[0][0] == 3 else judge(seen))
    given = {"data": crai, "options": {"allow_unfinished": True}}
    tellback.run("crai", model=model, output_path=tmp_path / "run", **given)
    caplog.clear()
    row, *_ = rows = tellback.items(tmp_path / "run")
    shown = {"checkpoint", "benchmark", "stage", "id", "cluster", "picked", "unparsed"}
    assert {name for row in rows for name in row if row[name] is not None} == shown
    assert ("dhow" in caplog.text, "--include_private_data" in caplog.text) == (False, True)
    row, *_ = tellback.items(tmp_path / "run", include_private_data=True)
    assert (row["question"], row["category"]) == ("A dhow at {dusk}", "boats")
    assert [row[n] for n in ("spearman_1", "spearman_2", "mae")] == pytest.approx(
        [0.36, 0.27, 0.09]
    )


def test_the_controls_of_an_older_folder_are_columns(tmp_path):
    stored = shutil.copytree(REPOSITORY / "tests/stored/release-1973bf8/video", tmp_path / "video")
    kept, rows = json.loads((stored / "controls.json").read_text()), tellback.items(stored)
    assert {name: {row["id"]: row[name] for row in rows} for name in kept} == kept


def test_runs_that_are_not_comparable_keep_all_their_rows_and_get_a_warning(
    encqa, tmp_path, caplog
):
    for name, limit in {"part": 2, "whole": None}.items():
        settings = {"data": encqa, "limit": limit, "output_path": tmp_path / name, "report": False}
        tellback.run("encqa", model=ScriptedLM(), model_args=f"model={name}", **settings)
    caplog.clear()
    rows = tellback.items(tmp_path / "part", tmp_path / "whole")
    assert [row["checkpoint"] for row in rows].count("whole") == 6
    assert "differ in data" in caplog.text
