import json
import os
import random
import shutil
import socket

import numpy as np
import pytest
import torch
import transformers

import tellback
from support import REPOSITORY, command, entry_of, tiny
from support.models import ScriptedLM
from support.training import trainer_for
from tellback import InputError
from tellback.training import BenchmarkCallback


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.vision_model(tmp_path_factory.mktemp("base"), "qwen2_5_vl")


class Logger(transformers.TrainerCallback):
    def __init__(self):
        self.logs = {}

    def on_log(self, args, state, control, logs, **_):
        self.logs.setdefault(state.global_step, {}).update(logs)


def unruly(seen):
    """A reader that draws on every random state."""
    random.random(), np.random.rand(), torch.rand(1)
    return "AB"[len(seen.text) % 2]


def settings_for(captionqa, script=unruly):
    reader = {"reader": ScriptedLM(script), "reader_args": "model=reader"}
    return reader | {"data": captionqa, "gen_kwargs": "max_gen_toks=4"}


def test_each_save_is_scored_logged_and_kept_and_training_is_undisturbed(base, captionqa, tmp_path):
    (plain := trainer_for(base, tmp_path / "plain")).train()
    draws = random.random(), np.random.rand()
    trainer = trainer_for(base, output := tmp_path / "out")
    settings = settings_for(captionqa) | {"options": {"blind": True}}
    settings |= {"processor_args": "max_pixels=3136"}
    for callback in (logger := Logger(), BenchmarkCallback(trainer, "captionqa", **settings)):
        trainer.add_callback(callback)
    trainer.train()
    assert (random.random(), np.random.rand()) == draws
    assert trainer.model.training
    assert torch.equal(trainer.model.lm_head.weight, plain.model.lm_head.weight)

    board = tellback.table(output / "tellback", columns=["headline"])
    assert [(r["run"], r["step"]) for r in board["rows"]] == [
        ("checkpoint-2", 2),
        ("checkpoint-4", 4),
    ]
    assert (output / "tellback/report.html").is_file()
    captions = set()
    for step, row in zip((2, 4), board["rows"], strict=True):
        saved, logs = f"pretrained={output}/checkpoint-{step}", logger.logs[step]
        afterwards = tellback.run("captionqa", model_args=saved, **settings)
        metrics = afterwards["metrics"]
        assert logs["eval_captionqa_score"] == row["cells"][0]["value"] == metrics["score,official"]
        assert logs["eval_captionqa_score_stderr"] == metrics["score_stderr,official"]
        assert logs["eval_captionqa_blind"] == afterwards["controls"]["blind"]["value"]
        entry = entry_of(output / f"tellback/checkpoint-{step}", "captionqa")
        assert entry["provenance"]["captions"] == afterwards["provenance"]["captions"]
        captions.add(entry["provenance"]["captions"])
    assert len(captions) == 2

    swept = tellback.run(
        "captionqa", model_args=f"pretrained={base}", output_path=output / "tellback", **settings
    )
    assert len(swept["table"]["rows"]) == 3  # the base model has joined them


def test_a_mistake_is_found_before_the_first_step(base, captionqa, tmp_path):
    trainer = trainer_for(base, tmp_path / "out")
    with pytest.raises(InputError, match="'limit'"):
        BenchmarkCallback(trainer, "captionqa", limt=3)
    with pytest.raises(InputError, match="trainer first"):
        BenchmarkCallback("captionqa", "encqa")
    trainer.add_callback(BenchmarkCallback(trainer, "captionqa", data=captionqa))
    with pytest.raises(InputError, match="text-only reader"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_failure_logs_no_score_and_does_not_end_the_training(base, captionqa, tmp_path, caplog):
    trainer = trainer_for(base, tmp_path / "out")
    settings = settings_for(captionqa, lambda _: "A" if trainer.state.global_step > 2 else 1 / 0)
    trainer.add_callback(callback := BenchmarkCallback(trainer, "captionqa", **settings))
    trainer.train()
    assert [x["step"] for x in trainer.state.log_history if "eval_captionqa_score" in x] == [4]
    assert "ZeroDivisionError" in callback.failed[2]
    assert "Step 2 has no" in caplog.text


def test_under_two_ranks(base, captionqa, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master_addr", "127.0.0.1", "--master_port", free.getsockname()[1]]
    reader, output = tiny.text_model(tmp_path / "reader", "llama"), tmp_path / "out"
    script = ["-m", "support.training", base, reader, captionqa, output]
    path = os.pathsep.join(str(REPOSITORY / folder) for folder in ("src", "tests"))
    monkeypatch.setenv("PYTHONPATH", path, prepend=os.pathsep)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    done = command(*address, "--nproc_per_node", 2, *script, module="torch.distributed.run")
    assert done.returncode == 0, done.stderr
    assert [json.loads((output / f"rank{n}.json").read_text()) for n in (0, 1)] == [[2, 4]] * 2
    assert [row["step"] for row in tellback.table(output / "tellback")["rows"]] == [2, 4]


def test_each_data_set_is_logged_under_its_own_name(base, captionqa, tmp_path):
    sets = [shutil.copytree(captionqa, tmp_path / name) for name in ("street", "shops")]
    (trainer := trainer_for(base, tmp_path / "out")).add_callback(logger := Logger())
    trainer.add_callback(BenchmarkCallback(trainer, "captionqa", **settings_for(sets)))
    trainer.train()
    logged = {key for logs in logger.logs.values() for key in logs}
    assert {"eval_captionqa_street_score", "eval_captionqa_shops_score"} <= logged
