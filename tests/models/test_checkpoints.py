"""Model families and checkpoints as people have them, against transformers alone."""

import json
import logging
import shutil

import pytest
from lm_eval.models.hf_vlms import HFMultimodalLM
from PIL import Image

import tellback
from support import entry_of, plain, read_lines, replies_of, tiny
from support.models import ScriptedLM, stock
from support.trainer import train
from tellback import InputError
from tellback.models.backends import hf_engine

SHORT = "max_gen_toks=6"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.vision_model(tmp_path_factory.mktemp("base"), "idefics3")


@pytest.fixture(scope="module")
def full(base, tmp_path_factory):
    return train(base, tmp_path_factory.mktemp("full"), lora=False)


@pytest.fixture(scope="module")
def lora(base, tmp_path_factory):
    return train(base, tmp_path_factory.mktemp("lora"), lora=True)


@pytest.fixture
def caption(captionqa, tmp_path):
    given = {"data": captionqa, "gen_kwargs": SHORT, "output_path": tmp_path / "run"}
    return lambda args, **more: tellback.run(
        "captionqa_caption", model_args=f"pretrained={args}", **given | more
    )


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "gemma3", "internvl"])
def test_a_family_gets_the_token_ids_of_its_own_template(
    family, captionqa, encqa, tmp_path, monkeypatch
):
    folder, sent = tiny.vision_model(tmp_path / "model", family), []
    loaded, encode = plain.load(folder), hf_engine.encode_with_images

    def recording(*arguments):
        inputs = encode(*arguments)
        rows = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
        sent.extend(ids[real.bool()].tolist() for ids, real in rows)
        return inputs

    monkeypatch.setattr(hf_engine, "encode_with_images", recording)
    for task, data in {"captionqa_caption": captionqa, "encqa": encqa}.items():
        _, samples = stock(task, asked := ScriptedLM(), {"data": str(data)})
        images = [[Image.new("RGB", (16, 16), c) for c in seen.colors] for seen in asked.seen]
        texts = [seen.text.replace("<image>", "") for seen in asked.seen]
        ids, replies = zip(
            *(plain.ask(*loaded, *pair, 6) for pair in zip(images, texts, strict=True)), strict=True
        )
        expected = dict(zip([sample["doc"]["id"] for sample in samples], replies, strict=False))
        assert len(set(replies)) > 2  # the prompts matter
        given = {"model_args": f"pretrained={folder}", "data": data, "gen_kwargs": SHORT}
        given["options"] = {"allow_unfinished": True}
        for is_stock in (False, True):
            sent.clear()
            result = tellback.run(task, stock=is_stock, output_path=tmp_path / "run", **given)
            assert replies_of(result) == expected
            assert entry_of(tmp_path / "run", task)["replies"]["prompt_tokens"] == sum(
                map(len, ids)
            )
        assert sorted(sent) == sorted(ids)


def test_gemma_has_one_bos_under_the_stock_command_too(captionqa, tmp_path):
    folder = tiny.vision_model(tmp_path / "model", "gemma3")
    loaded = plain.load(folder)
    assert loaded[1](text=["<s>"])["input_ids"][0] == [1, 1]  # the trap is set
    lm, settings = HFMultimodalLM(str(folder), device="cpu"), {"gen_kwargs": {"max_gen_toks": 6}}
    _, samples = stock("captionqa_caption", lm, {"data": str(captionqa)}, **settings)
    assert {s["doc"]["id"]: s["resps"][0][0] for s in samples} == plain.captions(
        loaded, captionqa, 6
    )


def test_a_model_keeps_its_penalty_and_a_reader_has_none(caption, captionqa, tmp_path):
    penalty = {"repetition_penalty": 0.5}  # below 1, so that a random model feels it
    vlm = tiny.vision_model(tmp_path / "vlm", "qwen2_5_vl", penalty)
    with_it = replies_of(caption(vlm))
    assert with_it == plain.captions(plain.load(vlm), captionqa, 6)
    used = entry_of(tmp_path / "run", "captionqa_caption")["generation_kwargs"]
    assert used["repetition_penalty"] == 0.5
    assert replies_of(caption(vlm, gen_kwargs=f"{SHORT},repetition_penalty=1.0")) != with_it
    assert entry_of(tmp_path / "run", "captionqa_caption")["replies"]["paths"] == ["packed"]

    def read(name, generation):
        reader = tiny.text_model(tmp_path / name, "qwen2", generation)
        return replies_of(
            tellback.run(
                "captionqa",
                **{"reader_args": f"pretrained={reader}", "output_path": tmp_path / "run"},
                **{"data": captionqa, "captions": captionqa / "captions.json"},
                options={"allow_unfinished": True},
            )
        )

    assert read("with", penalty) == read("without", None)


def test_a_full_checkpoint_needs_only_a_processor(base, full, caption, captionqa):
    folder = full / "checkpoint-10"
    with pytest.raises(InputError, match=r"without its processor.*processor=NAME"):
        caption(folder)
    expected = plain.captions(plain.load(folder, base), captionqa, 6)
    assert replies_of(caption(f"{folder},processor={base}")) == expected
    assert expected != plain.captions(plain.load(base), captionqa, 6)
    whole = caption(f"{folder},processor={base}", processor_args="do_image_splitting=False")
    assert replies_of(whole) != expected


@pytest.mark.parametrize("is_stock", [False, True])
def test_a_lora_folder_finds_its_base(base, lora, caption, captionqa, is_stock):
    folder = lora / "checkpoint-10"
    expected = plain.captions(plain.load(base, adapter=folder), captionqa, 6)
    assert replies_of(caption(folder, stock=is_stock)) == expected
    assert expected != plain.captions(plain.load(base), captionqa, 6)


def test_a_lora_run_records_the_size_of_its_base(base, lora, caption, tmp_path):
    caption(lora / "checkpoint-5")
    size = entry_of(tmp_path / "run", "captionqa_caption")["model"]["parameters"]
    assert size == plain.load(base)[0].num_parameters()


def test_a_near_miss_for_a_checkpoint_names_those_that_exist(lora, caption):
    with pytest.raises(InputError, match=r"exist: .*checkpoint-5\b"):
        caption(lora / "checkpoint-50")
    with pytest.raises(InputError, match=r"all with pretrained=.*/checkpoint-\*"):
        caption(lora)


def test_an_adapter_for_another_model_is_refused(lora, caption, tmp_path):
    other = tiny.vision_model(tmp_path / "other", "qwen2_vl")
    with pytest.raises(InputError, match=r"\bfit\b|not load"):
        caption(f"{other},peft={lora / 'checkpoint-10'}")


def test_a_pattern_is_a_sweep_in_step_order_and_one_bad_checkpoint_costs_nothing(
    base, full, cli, encqa, tmp_path
):
    out = shutil.copytree(full, tmp_path / "out")
    damaged = shutil.copytree(out / "checkpoint-5", out / "checkpoint-7")
    (damaged / "model.safetensors").write_bytes(b"cut off")
    (out / "checkpoint-8").mkdir()
    done = cli(
        *("run", "encqa", "--data", encqa, "--gen_kwargs", SHORT, "--json"),
        *("--model_args", f"pretrained={out}/checkpoint-*,processor={base}"),
        *("--output_path", tmp_path / "sweep", "--option", "allow_unfinished=true"),
    )
    result = json.loads(done.stdout)
    assert [run["model"] for run in result["runs"]] == ["checkpoint-5", "checkpoint-10"]
    assert (done.returncode, sorted(result["failed"])) == (1, ["checkpoint-7", "checkpoint-8"])
    assert "checkpoint-7 failed" in done.stderr
    assert len(read_lines(result["runs"][1]["files"]["samples"])) == 12


def test_a_device_map_reaches_transformers(base, caption, captionqa, monkeypatch):
    from transformers import Idefics3ForConditionalGeneration as Model

    load, maps = Model.from_pretrained, []
    expected = plain.captions(plain.load(base), captionqa, 6)
    monkeypatch.setattr(
        Model, "from_pretrained", lambda *a, **k: maps.append(k["device_map"]) or load(*a, **k)
    )
    assert replies_of(caption(f"{base},device_map=auto")) == expected
    assert [placed for placed in maps if placed != "meta"] == ["auto"]


def test_loading_raises_no_false_alarm(base, caption, caplog):
    caption(base)
    assert [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING] == []
