"""`--dry_run`, `--config`, and the progress that a long command shows."""

import json
import os
import pty
import re
import subprocess
import termios
import time
from pathlib import Path

import pytest
import yaml

import tellback
from support import command, command_line, entry_of
from support.racing import Field, captioner, read, write_set
from tellback import InputError
from tellback.runner import progress

SERVED = "local-chat-completions"


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_set(Path("photos"), 80, questions=2)


@pytest.fixture
def servers(serve):
    return {"a": serve(captioner(0.9)), "b": serve(captioner(0.1)), "reader": serve(read)}


@pytest.fixture
def config(photos, servers):
    def args(name):
        return f"{servers[name].args}-{name},check_server=False,api_key=sk-private-{name}"

    Path("models.yaml").write_text(
        f"- {{name: a, model_args: '{args('a')}'}}\n"
        f"- {{name: b, model_args: '{args('b')}', gen_kwargs: {{max_gen_toks: 77}}}}\n"
    )
    Path("sweep.yaml").write_text(
        f"benchmarks: [captionqa]\ndata: {photos}\nmodel: {SERVED}\nmodels: models.yaml\n"
        f"reader: {SERVED}\nreader_args: {args('reader')}\ngen_kwargs: max_gen_toks=55,top_p=0.5\n"
        "limit: 10\noption: {yes_no: paper}\nno_report: true\noutput_path: sweep\n"
    )
    return "sweep.yaml"


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def column(result, name):
    return [stage[name] for stage in result["stages"]]


def test_a_dry_run_counts_what_the_run_then_sends(config, servers, cli):
    def dry(*flags):
        return json.loads(cli("run", "--config", config, "--dry_run", "--json", *flags).stdout)

    first = dry("--limit", 80)
    assert (column(first, "requests"), first["stored"]) == ([80, 160, 80, 160], 0)
    assert (first["seconds"], set(column(first, "prompt_tokens"))) == (None, {None})
    assert not (Path("sweep").exists() or any(s.paths for s in servers.values()))

    assert cli("run", "--config", config).returncode == 0
    before, sent = files_in("sweep"), sum(len(server.seen) for server in servers.values())
    second = dry("--limit", 80)
    assert (column(second, "stored"), second["to_send"]) == ([10, 20, 10, 20], 420)
    assert column(second, "prompt_tokens") == [700, 1400] * 2  # the server counts 10 and 2 for each
    assert (column(second, "reply_tokens"), second["seconds"] > 0) == ([140, 280] * 2, True)
    assert dry("--limit", 80, "--race")["first_round"] == 2 * (10 + 20)
    shown = cli("run", "--config", config, "--dry_run", "--limit", 80).stdout
    assert re.search(r"It would send 420 requests, which would take about \d+ s", shown)
    assert (files_in("sweep"), sum(len(s.seen) for s in servers.values())) == (before, sent)

    done = json.loads(cli("run", "--config", config, "--limit", 80, "--json").stdout)
    records = [
        entry_of(Path("sweep", n), t) for n in "ab" for t in ("captionqa_caption", "captionqa")
    ]
    assert [record["replies"]["sent"] for record in records] == column(second, "to_send")
    assert (done["failed"], dry("--limit", 80)["to_send"]) == ({}, 0)


def test_a_dry_run_counts_a_shared_request_once_and_names_a_faulty_checkpoint(photos, cli):
    field = Field({"a": 0.9, "b": 0.1}, photos, "sweep")
    result = field.run(dry_run=True, options={"blind": True})
    assert column(result, "to_send") == [80, 160, 480, 80, 160, 0]
    for name in "xy":
        Path(name).mkdir()
    models = ["--model_args", "pretrained=x", "--model_args", "pretrained=y"]
    done = cli("run", "captionqa_caption", "--data", photos, *models, "--dry_run")
    assert (done.returncode, "x: pretrained=x" in done.stderr) == (
        2,
        True,
    )


def test_flags_override_the_file_and_an_entry_has_its_own_decoding(config, servers, cli):
    flags = ["--limit", 4, "--gen_kwargs", "top_p=0.9", "--option", "prompt=long"]
    assert cli("run", "--config", config, *flags).returncode == 0
    for name, limit in {"a": 55, "b": 77}.items():
        sent = [
            (seen.settings["max_tokens"], seen.settings["top_p"]) for seen in servers[name].seen
        ]
        assert sent == [(limit, 0.9)] * 4
    options = entry_of(Path("sweep/a"), "captionqa")["options"]
    assert (options["prompt"], options["yes_no"]) == ("long", "paper")
    assert not Path("sweep/report.html").exists()
    assert "max_gen_toks at 77" in str(tellback.table("sweep")["footnotes"])
    assert tellback.run(config=config, limit=6)["runs"][0]["n"] == 12


def test_every_folder_keeps_settings_that_repeat_the_run(config, servers, cli):
    first = json.loads(cli("run", "--config", config, "--json").stdout)
    for name in ("models.yaml", config):
        Path(name).unlink()
    assert not any(b"sk-private" in content for content in files_in("sweep").values())
    kept = yaml.safe_load(Path("sweep/config.yaml").read_text())
    assert (kept["benchmarks"], kept["limit"], kept["seed"]) == (["captionqa"], 10, 1234)
    assert kept["models"][1]["gen_kwargs"] == {"max_gen_toks": 77}
    sent = [len(server.seen) for server in servers.values()]
    for path in ("sweep/config.yaml", "sweep/b/config.yaml"):
        again = json.loads(cli("run", "--config", path, "--json").stdout)
        assert again["table"] == first["table"]
    assert [len(server.seen) for server in servers.values()] == sent
    elsewhere = cli("run", "--config", "sweep/config.yaml", "--output_path", "new", "--json")
    assert json.loads(elsewhere.stdout)["table"]["rows"] == first["table"]["rows"]


def test_a_single_runs_settings_move_with_it_and_leave_the_users_file(photos, servers, cli):
    Path("run").mkdir()
    mine = f"benchmarks: captionqa_caption\ndata: {photos}\nmodel: {SERVED}\noutput_path: run\n"
    Path("run/config.yaml").write_text(mine)
    for name in "ab":
        args = ["--model_args", servers[name].args + name, "--limit", 2]
        assert cli("run", "--config", "run/config.yaml", *args).returncode == 0
    assert Path("run/config.yaml").read_text() == mine
    for path, name in {"config_2.yaml": "b", "earlier/1-scripteda/config.yaml": "a"}.items():
        kept = yaml.safe_load(Path("run", path).read_text())
        assert kept["model_args"]["model"] == f"scripted{name}"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("benchmarks: encqa\nlimt: 3", "'limt'.*limit"),
        ("benchmarks: encqa\nlimit: few", "`limit`.*number"),
        ("benchmarks: encqa\nrace: maybe", "`race`.*true"),
        ("benchmarks: encqa\nlimit: 3\nlimit: 4", "'limit'.*twice"),
        ("- encqa", "holds no settings"),
        ("limit: 3", "Name a benchmark"),
        ("benchmarks: encqa\nmodels: [{model_args: a=b, gen_kwargs: 3}]", "mapping"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, text, said):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=said):
        tellback.run(config=tmp_path / "run.yaml")


def test_a_log_has_only_plain_lines_with_the_time_of_day(config):
    done = command("run", "--config", config, "--limit", 80, "--race")
    lines = done.stderr.split("\n")[:-1]
    assert (done.returncode, "\r" in done.stderr, "\x1b" in done.stderr) == (0, False, False)
    assert [line for line in lines if not re.match(r"\d\d:\d\d:\d\d \S", line)] == []
    assert "round 1 of 3, a (1 of 2), captionqa_caption: 0 of 20 replies" in done.stderr


def test_lines_come_at_intervals_with_the_time_left_for_everything(photos, monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.05)
    field = Field({"a": 0.9, "b": 0.1}, photos, "sweep")
    for model in [*field.models.values(), field.reader]:
        model.script = lambda seen, script=model.script: time.sleep(0.004) or script(seen)
    field.run()
    said = capsys.readouterr().err
    # Until the reader has begun, its share is not known.
    assert re.search(
        r"b \(2 of 2\), captionqa_caption: \d+ of 80 replies, at least \d+ s left", said
    )
    assert re.search(r"b \(2 of 2\), captionqa: \d+ of 160 replies, about \d+ s left in all", said)


def test_the_time_left_adds_up_every_stage_and_each_load():
    work = {progress.Work(c, "write", c, c): 100 for c in "ab"}
    work |= {progress.Work(c, "read", "reader", "reader"): 1000 for c in "ab"}
    paces = {"write": progress.Pace(requests=10, seconds=30, load_seconds=20)}
    assert progress.estimate_seconds(work, paces) == (2 * (300 + 20), False)
    paces["read"] = progress.Pace(requests=50, seconds=5, load_seconds=60)
    assert progress.estimate_seconds(work, paces) == (640 + 200 + 60, True)
    shared = {progress.Work(c, "write", c, "engine"): 100 for c in "abc"}
    paces["write"].reload_seconds = 4
    assert progress.estimate_seconds(shared, paces) == (3 * 300 + 20 + 2 * 4, True)


def test_a_terminal_shows_the_checkpoint_the_stage_and_the_time_left(config):

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, 160))
    line = command_line("run", "--config", config)
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):  # noqa: PTH123
            while True:
                shown += terminal.read(4096)
    assert process.returncode == 0
    assert re.search(
        r"a \(1 of 2\), captionqa_caption: 10 of 10 \|.*\|, at least \d+ s", shown.decode()
    )
