import json
import re
from pathlib import Path

import pytest

from support import REPOSITORY, command, write_json, write_lines
from support.data import ENCQA_REPLIES, answer_anything, captionqa_rows, name_colors, read_colors
from support.server import Raw, completion

REPLIES = [{"id": i, "response": text} for i, text in enumerate(ENCQA_REPLIES.values())]


def test_path(cli):
    assert (Path(cli("path").stdout.strip()) / "encqa/encqa.yaml").is_file()


def test_quick_commands_import_no_torch(encqa, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    predictions = write_lines(tmp_path / "p.jsonl", REPLIES)
    run = REPOSITORY / "tests/stored/run-1"
    for arguments in (
        ["compare", run, run],
        ["table", run],
        ["report", run, "--output_path", tmp_path / "report.html"],
        ["--help"],
        ["path"],
        ["score", "encqa", "--predictions", predictions, "--data", encqa],
    ):
        done = command(*arguments)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert done.returncode == 0
        assert "tellback.cli" in imported
        assert "torch" not in imported


@pytest.mark.parametrize("form", ["jsonl", "list", "object", "csv"])
def test_score_reads_each_form_and_prints_strict_json(cli, encqa, tmp_path, form):
    path = tmp_path / "replies"
    if form == "csv":
        path.write_text(
            "id,response\n" + "".join(f'{r["id"]},"{r["response"]}"\n' for r in REPLIES)
        )
    elif form == "jsonl":
        write_lines(path, REPLIES)
    else:
        write_json(path, REPLIES if form == "list" else {r["id"]: r["response"] for r in REPLIES})
    done = cli("score", "encqa", "--predictions", path, "--data", encqa, "--json")
    result = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (result["benchmark"], result["n"], result["metrics"]["acc,flexible"]) == (
        "encqa",
        6,
        0.5,
    )
    assert result["metrics"]["smape_stderr,official"] is None


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (REPLIES[:5], r"1 of 6.*: 5\b"),
        ([*REPLIES[:5], {"id": 5, "response": None}], r"1 of 6.*: 5\b"),
        ([*REPLIES, {"id": 6, "response": "A"}], r"1 id.*data: 6\b"),
        ([*REPLIES, REPLIES[0]], r"line 7.*duplicate.*: 0\b"),
        ([{"id": 0, "answer": "A"}], r"line 1.*'response'"),
        ([{"id": 0, "response": "A" * 500_001}], r"line 1.*500,000"),
    ],
)
def test_bad_input_exits_2_with_one_line(cli, encqa, tmp_path, rows, message):
    done = cli(
        "score", "encqa", "--predictions", write_lines(tmp_path / "p.jsonl", rows), "--data", encqa
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "p.jsonl" in done.stderr
    assert re.search(message, done.stderr)


def test_a_subset_is_scored_on_request_and_says_so(cli, encqa, tmp_path):
    path = write_lines(tmp_path / "p.jsonl", REPLIES[:5])
    done = cli(
        "score", "encqa", "--predictions", path, "--data", encqa, "--option", "allow_missing=true"
    )
    assert "A subset of 5 items, not the whole set." in done.stdout


def test_run_prints_tables_in_which_data_stays_text(cli, captionqa, serve, tmp_path):
    rows = captionqa_rows()
    rows[0]["questions"][0]["category"] = "[/bold]\x1b[2J"
    write_lines(captionqa / "questions.jsonl", rows)
    captioner = serve(name_colors)
    done = cli(
        *("run", "captionqa", "--data", captionqa, "--output_path", tmp_path / "run"),
        *("--model", "local-chat-completions", "--model_args", captioner.args),
        *("--reader", "local-chat-completions", "--reader_args", serve(read_colors).args),
        *("--metadata", '{"tellback": {"prompt": "short"}}', "--verbose"),
    )
    assert done.returncode == 0, done.stderr
    assert "scripted    100.0 ± 36.1" in done.stdout
    assert "[/bold]\ufffd[2J" in done.stdout
    assert "captionqa_caption: 0 of 3 replies" in done.stderr
    assert captioner.seen[0].text == "Write a very short caption for the given image."


def test_tables_print_in_an_ascii_locale(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = command("score", "encqa", "--predictions", REPOSITORY / "tests/stored/run-1")
    assert "33.3 ? 16.7" in done.stdout


def test_several_benchmarks_run_in_one_command(cli, suite, serve, tmp_path):
    server = serve(answer_anything)
    arguments = [
        *("run", *suite, "--output_path", tmp_path / "run"),
        *(part for name, path in suite.items() for part in ("--data", f"{name}={path}")),
        *("--model", "local-chat-completions", "--model_args", server.args),
        *("--reader", "local-chat-completions", "--reader_args", server.args),
    ]
    printed, dumped = cli(*arguments), cli(*arguments, "--json")
    assert (printed.returncode, dumped.returncode) == (0, 0), printed.stderr
    headlines = {r["benchmark"]: r["metrics"][r["headline"]] for r in json.loads(dumped.stdout)}
    assert headlines == pytest.approx({"captionqa": 1, "encqa": 2 / 6, "crai": 1, "video": 1})
    assert printed.stdout.startswith(cli("table", tmp_path / "run").stdout)
    assert "33.3 ± 16.7" in printed.stdout
    assert len(printed.stdout.splitlines()) <= 45
    assert "The official filter read the replies of own questions" in printed.stdout
    detail = cli(*arguments, "--verbose").stdout
    assert re.search(r"^acc +33.3% +16.7% ", detail, re.M)
    assert "By category (official filter)\n" in detail
    assert "By category\n" in detail
    assert not re.search(r"undefined|\b0\.\d{4}\b", detail)


@pytest.mark.parametrize(("flags", "name"), [((), "pets.v2"), (("--option", "name=Pets"), "Pets")])
def test_an_own_set_goes_by_its_name_everywhere(cli, captionqa, serve, tmp_path, flags, name):
    cut_off = serve(lambda seen: Raw(body=completion(name_colors(seen), "length")))
    done = cli(
        *("run", "captionqa", "--data", captionqa.rename(tmp_path / "pets.v2"), *flags),
        *("--model", "local-chat-completions", "--model_args", cut_off.args, "--verbose"),
        *("--reader", "local-chat-completions", "--reader_args", serve(lambda _: "?").args),
        *("--output_path", folder := tmp_path / "run"),
    )
    assert f"{name} (questions) · scripted · n = 6" in done.stdout
    for form in ("table", "markdown", "latex", "csv"):
        text = cli("table", folder, "--format", form).stdout
        assert f"{name} (questions)" in text
        assert "captioning: the limit" in text
        assert "captionqa" not in text.lower()
    assert f"<h2>{name} (questions)</h2>" in (folder / "report.html").read_text()
