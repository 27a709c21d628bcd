import json
import logging
import re
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import tellback
from support import SMOLLM, read_lines
from support.data import answer_charts, encqa_rows, is_probe, name_colors, read_colors
from support.server import CHECKED, Raw, completion
from tellback import RunError
from tellback.models.backends import server_engine

KEY = "sk-0123456789-private"
SERVED = "local-chat-completions"
ONE_QUESTION = encqa_rows()[:1]


@pytest.fixture
def run(encqa, tmp_path):
    def run_encqa(server, extra="", **settings):
        given = {"model": SERVED, "data": encqa, "output_path": tmp_path / "run"} | settings
        return tellback.run("encqa", model_args=server.args + extra, **given)

    return run_encqa


def failing_once(failure):
    failures = [failure]
    return lambda seen: failures.pop() if failures else answer_charts(seen)


def failing_on_one_question(failure):
    return lambda seen: failure if "longest" in seen.text else answer_charts(seen)


def test_requests_run_concurrently(serve, run):
    together = threading.Barrier(6, timeout=20)
    server = serve(lambda seen: (together.wait(), answer_charts(seen))[1])
    assert run(server, ",max_retries=1")["metrics"]["acc,flexible"] == 0.5


@pytest.mark.parametrize("status", [429, 500, 503])
def test_passing_failures_are_retried(serve, run, status):
    server = serve(failing_once(Raw(status)))
    assert run(server)["metrics"]["acc,flexible"] == 0.5
    assert len(server.seen) == 7


def test_retry_after_is_honoured(serve, run):
    times, script = [], failing_once(Raw(429, headers={"Retry-After": "2"}))
    run(serve(lambda seen: (times.append(time.monotonic()), script(seen))[1]), data=ONE_QUESTION)
    assert times[1] - times[0] >= 2


def test_a_time_out_is_retried(serve, run):
    waits = [3]
    server = serve(lambda seen: (time.sleep(waits.pop() if waits else 0), answer_charts(seen))[1])
    assert run(server, ",timeout=1", data=ONE_QUESTION)["metrics"]["acc,flexible"] == 1
    assert len(server.seen) == 2


@pytest.mark.parametrize(
    "failure",
    [
        Raw(500),
        Raw(400, {"error": "too large"}),
        Raw(200, {"error": {"message": "overloaded"}}),
        Raw(200, completion(None)),
        Raw(200, {"choices": []}),
        Raw(200, "<html>"),
        Raw(200, "[" * 100_000),
        "A" * 500_001,
        Raw(200, completion("B", "abort")),
        Raw(200, completion("B", "ERROR")),
        Raw(200, completion("B", "insufficient_system_resource")),
        Raw(200, completion("B", "tool_calls")),
        Raw(200, {"choices": [{"message": {"content": "B"}, "error": {"code": 502}}]}),
        "",
        " \n",
        "<think>Hm.</think>\n",
    ],
    ids=range(16),
)
def test_a_failure_is_never_an_answer_and_costs_no_other_item(serve, run, tmp_path, failure):
    server = serve(failing_on_one_question(failure))
    with pytest.raises(RunError, match=r"1 of 6.*failed: 0\b"):
        run(server, ",max_retries=1")
    assert json.loads((tmp_path / "run/run.json").read_text())["status"] == "incomplete"
    assert not list((tmp_path / "run").glob("results*"))
    server.script, server.seen[:] = answer_charts, []
    assert run(server)["metrics"]["acc,flexible"] == 0.5
    assert len(server.seen) == 1 + CHECKED


def test_a_row_of_bad_items_does_not_end_the_run(serve, run):
    server = serve(lambda seen: "OK" if "Which?" in seen.text or not seen.colors else Raw(400))
    with pytest.raises(RunError, match=r"5 of 6.*failed"):
        run(server, ",num_concurrent=1")


def test_a_dead_server_is_given_up_on(serve, run):
    server = serve(lambda _: Raw(503))
    with pytest.raises(RunError, match="fails every request"):
        run(server, ",num_concurrent=1,max_retries=1")
    assert sum(bool(seen.colors) for seen in server.seen) < 6


def test_a_server_that_never_answers_is_given_up_on(serve, run, monkeypatch):
    monkeypatch.setattr(server_engine, "SILENCE_BEFORE_CHECK", 0.2)
    monkeypatch.setattr("tellback.models.backends.server_client.LIVENESS_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0), backlog=32) as silent:
        server = serve(answer_charts)
        server.url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(RunError, match="does not answer"):
            run(server)


@pytest.mark.parametrize("ending", ["STOP", "eos", "eos_token", "end_turn", "stop_sequence", None])
def test_each_servers_normal_ending_is_an_answer(serve, run, ending):
    result = run(serve(lambda seen: Raw(body=completion(answer_charts(seen), ending))))
    assert result["metrics"]["acc,flexible"] == 0.5
    assert not any("cut off" in note for note in result["notes"])


@pytest.mark.parametrize("ending", ["length", "MAX_TOKENS", "model_length"])
def test_cut_off_replies_are_counted(serve, run, ending):
    result = run(serve(failing_on_one_question(Raw(200, completion("B", ending)))))
    assert any("cut off replies for 1 of 6 items: 0" in note for note in result["notes"])


def caption_and_read(cli, captionqa, captioner, reader, folder, extra=""):
    return cli(
        *("run", "captionqa", "--data", captionqa, "--output_path", folder),
        *("--model", SERVED, "--model_args", captioner.args + extra),
        *("--reader", SERVED, "--reader_args", reader.args + extra),
    )


def test_a_broken_reader_is_found_before_captioning(serve, cli, captionqa, tmp_path):
    captioner = serve(name_colors)
    done = caption_and_read(cli, captionqa, captioner, serve(lambda _: Raw(404)), tmp_path / "run")
    assert (done.returncode, done.stdout, captioner.seen) == (1, "", [])
    assert "HTTP 404" in done.stderr


def test_a_reader_that_breaks_later_leaves_the_captions(serve, cli, captionqa, tmp_path):
    reader = serve(lambda seen: "OK" if is_probe(seen) else Raw(404))
    done = caption_and_read(cli, captionqa, serve(name_colors), reader, tmp_path / "run")
    assert (done.returncode, done.stdout) == (1, "")
    assert json.loads((tmp_path / "run/captions.json").read_text())["emb_1"] == "blue red"


@pytest.mark.parametrize(
    "empty", ["", Raw(body=completion("", reasoning_content="Blue, then red?"))], ids=range(2)
)
def test_an_empty_caption_is_asked_for_again(serve, cli, captionqa, tmp_path, empty):
    captioner = serve(lambda seen: empty if len(seen.colors) > 1 else name_colors(seen))
    line = (cli, captionqa, captioner, serve(read_colors), tmp_path / "run", ",max_retries=1")
    done = caption_and_read(*line)
    assert done.returncode == 1
    assert re.search("failed: emb_1.*empty", done.stderr)
    assert "emb_1" not in (tmp_path / "run/replies/captionqa_caption.jsonl").read_text()
    captioner.script, captioner.seen[:] = name_colors, []
    assert (caption_and_read(*line).returncode, len(captioner.seen)) == (0, 1 + 2)  # 2 checks
    assert json.loads((tmp_path / "run/captions.json").read_text())["emb_1"] == "blue red"


@pytest.mark.parametrize("place", ["environment", "api_key", "auth_token"])
def test_a_key_reaches_the_server_and_nothing_else(
    serve, cli, captionqa, tmp_path, monkeypatch, caplog, place
):
    key, extra = f"{KEY}-{place}", ""
    caplog.set_level(logging.DEBUG)
    if place == "environment":
        monkeypatch.setenv("OF_THE_SERVER", key)
        extra = ",api_key_env=OF_THE_SERVER"
    else:
        extra = f",{place}={key}"
    captioner = serve(lambda seen: f"{name_colors(seen)} {key}")
    reader = serve(lambda seen: "OK" if is_probe(seen) else Raw(400, f"bad key {key}"))
    written = ""
    for status in (1, 0):
        done = caption_and_read(cli, captionqa, captioner, reader, tmp_path / "run", extra)
        assert done.returncode == status
        written += done.stdout + done.stderr
        written += "".join(
            p.read_text("latin-1") for p in (tmp_path / "run").rglob("*") if p.is_file()
        )
        reader.script = read_colors
    assert set(captioner.keys + reader.keys) == {f"Bearer {key}"}
    assert key not in written + caplog.text


def test_a_new_key_or_batch_size_changes_nothing(serve, run):
    server = serve(answer_charts)
    run(server, f",api_key={KEY}")
    run(server, ",api_key=another-key,num_concurrent=2", batch_size=3)
    assert len(server.seen) == 6 + CHECKED


def test_images_are_scaled_on_request(serve, run):
    run(server := serve(answer_charts), ",image_max_side=4")
    assert server.seen[0].sizes == [(4, 4)]


@pytest.mark.real_model
def test_a_real_server_replies_as_the_local_model_does(captionqa, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = [Path(sys.executable).with_name("transformers"), "serve", SMOLLM, "--device", "cpu"]
    line += ["--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]

    def replies(**reader):
        captions, folder = captionqa / "captions.json", tmp_path / reader["reader"]
        result = tellback.run(
            "captionqa", data=captionqa, captions=captions, output_path=folder, **reader
        )
        return [sample["resps"] for sample in read_lines(result["files"]["samples"])]

    with subprocess.Popen(line) as server:
        try:
            local = replies(reader="hf", reader_args=f"pretrained={SMOLLM},dtype=float32")
            for _ in range(240):
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0 or server.poll() is not None:
                        break
                time.sleep(0.5)
            arguments = f"base_url=http://127.0.0.1:{port}/v1/chat/completions,model={SMOLLM}"
            assert replies(reader=SERVED, reader_args=arguments) == local
        finally:
            server.kill()


def test_a_stand_in_key_that_is_a_word_stays_in_replies(serve, run):
    result = run(serve(lambda _: "a secret garden"), ",api_key=secret", limit=1)
    assert read_lines(result["files"]["samples"])[0]["resps"] == [["a secret garden"]]


@pytest.mark.parametrize(("text", "ending"), [(None, None), (" ", "stop"), ("A", "abort")])
def test_another_api_back_ends_empty_or_broken_reply_is_a_failure(serve, captionqa, text, ending):
    choice = {"index": 0, "text": text, "finish_reason": ending}
    server = serve(lambda _: Raw(200, {"choices": [choice]}))
    arguments = server.args + ",tokenizer_backend=none,tokenized_requests=False"
    with pytest.raises(RunError, match=r"6 of 6.*failed"):
        tellback.run(
            "captionqa",
            reader="local-completions",
            reader_args=arguments,
            data=captionqa,
            captions=captionqa / "captions.json",
        )
