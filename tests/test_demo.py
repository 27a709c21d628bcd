"""The demo's real models take minutes on all its sets, so they get only the first."""

import json
import math
import re

import pytest
import torch
import transformers

import tellback
from support import tiny
from tellback import demo

pytestmark = pytest.mark.real_model


@torch.no_grad()
def write_digit_model(folder):
    """A random vision model that always replies with one digit, so that it can serve as a judge."""
    tiny.vision_model(folder, "idefics3")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    digits, colon = tokenizer.convert_tokens_to_ids(list("01234")), tokenizer.encode(":")[-1]
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    preferences = head[digits].clone()
    head.zero_()
    head[digits] = preferences
    # One dimension calls for a digit after the prompt's last colon, and another for the end.
    embeddings[colon, 0], head[digits, 0] = 100, 3
    embeddings[digits, 1], head[tokenizer.eos_token_id, 1] = 100, 3
    model.save_pretrained(folder)
    return folder


def test_the_demo_scores_every_benchmark_and_says_that_it_is_a_demo(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "MODEL", str(write_digit_model(tmp_path / "model")))
    done = cli("demo", "--json")
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    tasks = ["captionqa", "encqa", "video_fidelity", "claims", "crai_dimensions"]
    assert [result["task"] for result in results] == tasks
    assert all(math.isfinite(result["metrics"][result["headline"]]) for result in results)
    assert all("demo set" in result["notes"][0] for result in results)
    assert "synthetic" in results[-1]["calibration"]["notes"][0]
    page = (tmp_path / results[0]["files"]["report"]).read_text()
    first_screen = re.sub('data-copy="[^"]*"', "", page.partition("Every warning and note")[0])
    assert first_screen.count("[a] This is a demo set") == first_screen.count("demo set") > 0
    assert first_screen.count("intervals are rough") == 1
    assert "version only" in first_screen


def test_the_demos_models_answer_most_of_its_questions(tmp_path):
    result = tellback.run(
        "captionqa",
        data=demo.sets.write_captionqa(tmp_path),
        model_args={"pretrained": demo.MODEL, "dtype": "float32"},
        processor_args={"do_image_splitting": False},
        reader_args={"pretrained": demo.READER},
        gen_kwargs={"max_gen_toks": 48},
    )
    assert result["metrics"]["acc,official"] > 0.5
