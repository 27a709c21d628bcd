import errno
import json
import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest

import tellback
from support import command_line, write_json
from support.data import GREEN, answer_charts, name_colors, png, read_colors
from support.models import ScriptedLM
from support.server import CHECKED
from tellback import InputError, RunError
from tellback.models.spec import ModelSpec
from tellback.results.folder import read_folder
from tellback.runner.cache import ReplyFile

STORED_RUN = Path(__file__).parents[1] / "stored/run-1"


@pytest.fixture
def run(encqa, tmp_path):
    """Runs EncQA in one folder, and returns the result and how many requests were sent."""

    def run_encqa(script=answer_charts, **settings):
        lm = ScriptedLM(script)
        given = {"model_args": "model=first", "data": encqa, "output_path": tmp_path / "run"}
        return tellback.run("encqa", model=lm, **given | settings), len(lm.seen)

    return run_encqa


def stopping_at(question, error):
    def script(seen):
        if question in seen.text:
            raise error
        return answer_charts(seen)

    return script


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_process_loses_only_the_request_in_flight(encqa, serve, tmp_path, signal_number):
    arrived, dead = threading.Event(), threading.Event()

    def script(seen):
        if len(server.seen) == 5:
            arrived.set()
            dead.wait(60)
        return answer_charts(seen)

    server = serve(script)
    line = command_line(
        *("run", "encqa", "--data", encqa, "--output_path", tmp_path / "run", "--json"),
        *("--model", "local-chat-completions", "--model_args", server.args + ",num_concurrent=1"),
    )
    # A shell's background job ignores SIGINT, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(line, stderr=subprocess.DEVNULL) as process:
        assert arrived.wait(120)
        second = subprocess.run(line, capture_output=True, text=True)
        process.send_signal(signal_number)
        assert process.wait(30) != 0
    dead.set()
    assert second.returncode == 2
    assert "another process" in second.stderr
    resumed = json.loads(subprocess.check_output(line, stderr=subprocess.DEVNULL))
    assert (resumed["metrics"]["acc,flexible"], len(server.seen)) == (0.5, 5 + 2 + CHECKED)


def test_a_write_torn_at_any_byte_loses_only_its_batch(run, tmp_path):
    expected = run(batch_size=2)[0]["metrics"]
    path = tmp_path / "run/replies/encqa.jsonl"
    whole = path.read_bytes()
    last_line = whole.rindex(b"\n", 0, -1) + 1
    for end in (last_line + 1, last_line + 60, len(whole) - 2):
        path.write_bytes(whole[:end])
        result, sent = run(batch_size=2)
        assert (result["metrics"], sent, run()[1]) == (expected, 2, 0)


def test_a_full_disk_is_an_error_and_the_run_goes_on_later(run, monkeypatch):
    add, room = ReplyFile.add, [1] * 4

    def add_until_full(store, replies, requests):
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        del room[: len(replies)]
        add(store, replies, requests)

    with monkeypatch.context() as patched, pytest.raises(RunError, match="No space left"):
        patched.setattr(ReplyFile, "add", add_until_full)
        run()
    assert run()[1] == 2


def test_a_model_that_raises_leaves_its_replies(run):
    with pytest.raises(RunError, match="ValueError: boom"):
        run(stopping_at("Which?", ValueError("boom")))  # the last question
    assert run()[1] == 1


def test_raising_the_limit_reuses_replies(run):
    assert [run(limit=limit)[1] for limit in (1, 2, None)] == [2, 2, 2]


def test_sampled_replies_are_stored_by_their_seed(run):
    assert [run(gen_kwargs="temperature=0.7", seed=seed)[1] for seed in (1, 1, 2)] == [6, 0, 6]


@pytest.mark.parametrize(
    "change",
    [
        {"model_args": "model=second"},
        {"model_args": "model=first,dtype=float16"},
        {"model_args": None},
        {"gen_kwargs": "max_gen_toks=5"},
        {"task": "encqa_cot"},
        {"chat_template": False},
    ],
)
def test_old_replies_never_stand_for_other_settings(run, change):
    first = run()[0]["metrics"]
    result, sent = run(lambda _: "zzz", **change)
    assert (sent, result["metrics"]["acc,flexible"]) == (6, 0)
    result, sent = run()
    assert (sent, result["metrics"]) == (0, first)


def test_a_failed_run_leaves_the_result_before_it(run, tmp_path):
    first, *_ = run()
    with pytest.raises(RunError):
        run(lambda _: None, model_args="model=second")
    kept = tellback.score("encqa", tmp_path / "run")
    assert (kept["model"], kept["metrics"]) == (first["model"], first["metrics"])


def test_a_changed_image_is_captioned_and_read_again(captionqa, tmp_path):
    def sent():
        models = {"model": ScriptedLM(name_colors), "reader": ScriptedLM(read_colors)}
        names = {"model_args": "model=a", "reader_args": "model=b"}
        tellback.run("captionqa", data=captionqa, output_path=tmp_path / "run", **models, **names)
        return [len(lm.seen) for lm in models.values()]

    assert sent() == [3, 6]
    (captionqa / "blue.png").write_bytes(png(GREEN))
    assert sent() == [1, 2]


def test_identity_follows_a_checkpoints_files_and_a_models_weights(tmp_path):
    import torch

    def identities():
        return ModelSpec("hf", {"pretrained": str(tmp_path)}).identity, ModelSpec(network).identity

    network = torch.nn.Linear(2, 2)
    (tmp_path / "model.safetensors").write_bytes(b"step 1")
    before = identities()
    assert identities() == before
    (tmp_path / "model.safetensors").write_bytes(b"step 2")
    network.bias.data += 1
    assert not set(identities()) & set(before)


def test_running_out_of_memory_halves_the_batch(encqa):
    import torch

    class Small(ScriptedLM):
        room = 2

        def generate_until(self, requests):
            if len(requests) > self.room:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().generate_until(requests)

    lm = Small(answer_charts)
    assert (
        tellback.run("encqa", model=lm, data=encqa, batch_size=4)["metrics"]["acc,flexible"] == 0.5
    )
    assert lm.batches == [2, 2, 2]
    lm.room = 0
    with pytest.raises(RunError, match=r"Memory .*on 0\b"):
        tellback.run("encqa", model=lm, data=encqa, batch_size=4)


def test_a_folder_of_format_1_opens_and_resumes(tmp_path):
    folder = shutil.copytree(STORED_RUN, tmp_path / "old")
    assert tellback.score("encqa", folder)["metrics"]["acc,flexible"] == 0.5
    lm = ScriptedLM()
    result = tellback.run(
        "encqa", model=lm, model_args="model=first", data=folder / "set.parquet", output_path=folder
    )
    assert (lm.seen, result["metrics"]["acc,flexible"]) == ([], 0.5)


def test_a_later_format_is_refused(tmp_path):
    write_json(tmp_path / "run.json", {"format_version": 99, "tasks": {}})
    with pytest.raises(InputError, match="Upgrade tellback"):
        read_folder(tmp_path)
