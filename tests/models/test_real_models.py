import json

import pytest
from lm_eval.models.hf_vlms import HFMultimodalLM
from lm_eval.models.huggingface import HFLM

import tellback
from support import FLAN, SMOLLM, SMOLVLM, read_lines, write_json
from support.data import encqa_rows, write_encqa
from support.models import stock
from tellback import InputError

pytestmark = pytest.mark.real_model
SMALL_IMAGES = {"do_image_splitting": False}


def replies(samples):
    return {sample["doc"]["id"]: sample["resps"] for sample in samples}


def test_a_causal_reader_replies_as_under_the_stock_harness(captionqa, tmp_path):
    options = {"data": str(captionqa), "captions": str(captionqa / "captions.json")}
    lm = HFLM(SMOLLM, device="cpu", dtype="float32", batch_size=2)
    expected = replies(stock("captionqa", lm, options)[1])
    for size in (1, 2, 5):
        result = tellback.run(
            "captionqa",
            reader_args=f"pretrained={SMOLLM},dtype=float32",
            options=options,
            batch_size=size,
            output_path=tmp_path / str(size),
        )
        assert replies(read_lines(result["files"]["samples"])) == expected


def test_a_vlm_replies_as_under_the_stock_harness(tmp_path):
    lm = HFMultimodalLM(SMOLVLM, device="cpu", dtype="float32", batch_size=2)
    lm.processor.image_processor.do_image_splitting = False
    encqa = write_encqa(tmp_path / "two.parquet", encqa_rows()[:2])
    settings = {"gen_kwargs": {"max_gen_toks": 6}}
    expected = replies(stock("encqa", lm, {"data": str(encqa)}, **settings)[1])
    result = tellback.run(
        "encqa",
        model_args=f"pretrained={SMOLVLM},dtype=float32",
        processor_args=SMALL_IMAGES,
        data=encqa,
        batch_size=2,
        output_path=tmp_path / "run",
        **settings,
    )
    assert replies(read_lines(result["files"]["samples"])) == expected


def test_a_processor_argument_that_would_be_ignored_is_refused(encqa):
    with pytest.raises(InputError, match="'do_image_splitting'"):
        tellback.run(
            "encqa",
            model_args=f"pretrained={SMOLVLM}",
            processor_args="image_splitting=False",
            data=encqa,
        )


def test_a_prompt_that_would_lose_its_start_is_refused(captionqa):
    captions = write_json(
        captionqa / "long.json", {"nat_1": "red " * 200, "nat_2": "a", "emb_1": "b"}
    )
    with pytest.raises(InputError, match="start: nat_1/0, nat_1/1"):
        tellback.run(
            "captionqa",
            reader_args=f"pretrained={SMOLLM},max_length=200",
            captions=captions,
            data=captionqa,
        )
    lm = HFLM(SMOLLM, device="cpu", max_length=200)
    with pytest.raises(InputError, match="their start"):
        stock("captionqa", lm, {"data": str(captionqa), "captions": str(captions)}, chat=False)


def test_a_model_in_memory_keeps_its_head_and_its_training_mode(captionqa):
    from transformers import AutoModelForSeq2SeqLM

    network = AutoModelForSeq2SeqLM.from_pretrained(FLAN).train()
    head = network.lm_head.weight
    result = tellback.run(
        "captionqa",
        reader=network,
        captions=captionqa / "captions.json",
        data=captionqa,
        batch_size=6,
    )
    assert result["metrics"]["unparsed,flexible"] == 0
    assert network.lm_head.weight is head
    assert network.training


def test_flan_reads_true_captions_far_better_than_moved_ones(reference_data, tmp_path):
    folder = reference_data / "captionqa"
    true = json.loads((folder / "captions.json").read_text())
    texts = list(true.values())
    moved = write_json(tmp_path / "moved.json", dict(zip(true, texts[1:] + texts[:1], strict=True)))

    def accuracy(captions):
        result = tellback.run(
            "captionqa",
            reader_args=f"pretrained={FLAN}",
            captions=captions,
            data=folder,
            batch_size=6,
        )
        return result["metrics"]["acc,official"]

    assert accuracy(folder / "captions.json") >= 0.9
    assert accuracy(moved) < 0.5
