"""The examples train for real, with a tiny captioner and a scripted reader."""

import json
import runpy
import sys

import pytest

import tellback
from support import REPOSITORY, tiny
from support.stand_ins import replace_back_ends


@pytest.fixture
def example(tmp_path, captionqa, monkeypatch):
    model = tiny.vision_model(tmp_path / "model", "idefics3")

    def run(name, *more):
        given = ["--data", captionqa / "questions.jsonl", "--output_dir", tmp_path / "out"]
        given += ["--model", model, "--reader_args", f"pretrained={model}", *more]
        monkeypatch.setattr(sys, "argv", [name, *map(str, given)])
        seen = replace_back_ends(monkeypatch, lambda seen: "ABC"[len(seen.text) % 3])
        runpy.run_path(str(REPOSITORY / "examples/training" / name))
        state = json.loads((tmp_path / "out/checkpoint-2/trainer_state.json").read_text())
        return state["log_history"], seen

    return run


def test_two_steps_of_grpo(example):
    logs, seen = example("grpo.py")
    assert [own["step"] for own in logs] == [1, 2]
    for own in logs:
        net = own["caption/acc"] - own["caption/wrong"]
        assert own["rewards/caption_reward/mean"] == pytest.approx(net)
    assert max(own["grad_norm"] for own in logs) > 0
    assert len(seen) == 2 * 4 * 2  # steps, candidates and questions


def test_a_trainer_with_the_callback(example, captionqa, tmp_path):
    logs, _ = example("finetune.py", "--captions", captionqa / "captions.json")
    first, second = tellback.table(tmp_path / "out/tellback")["rows"]
    assert (first["step"], second["step"]) == (1, 2)
    assert logs[0]["eval_captionqa_score"] == first["cells"][0]["value"]
