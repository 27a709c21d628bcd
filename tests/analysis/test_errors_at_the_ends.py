"""A score of 0% or 100% has an error that agrees with its interval, wherever it is shown."""

import json

import pytest

import tellback
from support import entry_of, write_json, write_lines
from support.models import ScriptedLM, stock

# Clopper and Pearson's interval for 30 of 30 is 11.6 points wide, and lies on one side.
ERROR = (1 - 0.025 ** (1 / 30)) / 1.96


@pytest.mark.parametrize(("reply", "score"), [("red", 1), ("blue", 0)])
def test_every_format_has_that_error(tmp_path, cli, reply, score):
    rows = [{"id": n, "question": "What?", "answer": "red"} for n in range(30)]
    data = write_lines(tmp_path / "set.jsonl", rows)
    captions = write_json(tmp_path / "captions.json", dict.fromkeys(range(30), "A square."))
    reader, folder = ScriptedLM(lambda _: reply), tmp_path / "run"
    given = {"data": data, "captions": captions, "reader": reader, "output_path": folder}
    result = tellback.run("answers", task="answers", **given)
    logged = json.loads(next(folder.glob("results_*.json")).read_text())["results"]["answers"]
    harness, _ = stock("answers", reader, {"data": str(data), "captions": str(captions)})
    for metrics in (result["metrics"], entry_of(folder, "answers")["metrics"], logged, harness):
        assert metrics["acc,flexible"] == score
        assert metrics["acc_stderr,flexible"] == pytest.approx(ERROR)
    for format in ("table", "markdown", "latex", "csv"):
        assert "5.9" in cli("table", folder, "--format", format).stdout
    assert "±5.9" in (folder / "report.html").read_text()
