"""Local checkpoints that reason, on the packed path, the stock path and under the stock command."""

import json

import pytest
from lm_eval.models.hf_vlms import HFMultimodalLM
from lm_eval.models.huggingface import HFLM

import tellback
from support import entry_of, read_lines, replies_of
from support.models import stock
from support.thinker import thinking_model
from tellback import InputError, RunError

THOUGHT = "Let me take a look. A fits badly"
WHOLE_ANSWER, FOUR_TOKENS = "B is right, as anyone sees", "B is right,"
BOTH_PATHS = pytest.mark.parametrize("unpacked", [False, True])


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return thinking_model(tmp_path_factory.mktemp("reader"), sees=False)


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return thinking_model(tmp_path_factory.mktemp("vlm"), sees=True)


@pytest.fixture
def read(captionqa, tmp_path):
    given = {"data": captionqa, "captions": captionqa / "captions.json", "report": False}
    return lambda args, **more: tellback.run(
        "captionqa", reader_args=f"pretrained={args}", output_path=tmp_path / "run", **given | more
    )


def said(result):
    """The distinct answers, each with its reasoning."""
    rows = read_lines(result["files"]["samples"])
    return {(row["resps"][0][0], row["reply_details"][0].get("reasoning")) for row in rows}


@BOTH_PATHS
def test_a_reader_thinks_only_on_request_and_then_has_a_budget(read, reader, tmp_path, unpacked):
    assert said(read(reader, stock=unpacked)) == {(FOUR_TOKENS, None)}
    assert entry_of(tmp_path / "run", "captionqa")["generation_kwargs"]["enable_thinking"] is False
    assert said(read(f"{reader},enable_thinking=True", stock=unpacked)) == {(FOUR_TOKENS, THOUGHT)}
    assert entry_of(tmp_path / "run", "captionqa")["generation_kwargs"]["max_think_toks"] == 8192


@pytest.mark.parametrize(
    ("marks", "extra"),
    [
        (("<think>", "</think>"), ""),
        (("[THINK]", "[/THINK]"), ""),
        (("<mm:think>", "</mm:think>"), ""),
        (("to=self<|message|>", "<|eom|>"), ""),
        (("<hm>", "<done>"), ",think_end_token=<done>"),
    ],
)
def test_a_reader_with_no_switch_is_found_to_reason(read, tmp_path, marks, extra):
    folder = thinking_model(tmp_path / "model", sees=False, prompt_end="", marks=marks)
    assert said(read(f"{folder}{extra}")) == {(FOUR_TOKENS, THOUGHT)}


@BOTH_PATHS
@pytest.mark.parametrize(("extra", "thought"), [("", THOUGHT), (",enable_thinking=False", None)])
def test_a_caption_holds_no_reasoning(vlm, captionqa, tmp_path, unpacked, extra, thought):
    result = tellback.run(
        "captionqa_caption",
        model_args=f"pretrained={vlm}{extra}",
        **{"data": captionqa, "stock": unpacked, "output_path": tmp_path / "run"},
    )
    assert said(result) == {(WHOLE_ANSWER, thought)}
    assert set(json.loads((tmp_path / "run/captions.json").read_text()).values()) == {WHOLE_ANSWER}


def test_no_answer_is_read_out_of_an_untagged_thought(encqa, tmp_path):
    folder = thinking_model(tmp_path / "model", sees=True, loops=True)
    given = {"model_args": f"pretrained={folder}", "data": encqa, "output_path": tmp_path / "run"}
    given["gen_kwargs"] = "max_think_toks=10,max_gen_toks=6"
    with pytest.raises(RunError, match=r"6 ended.*reasoning.*--gen_kwargs max_think_toks="):
        tellback.run("encqa", **given)
    result = tellback.run("encqa", options={"allow_unfinished": True}, **given)
    assert set(replies_of(result).values()) == {""}
    assert (result["metrics"]["acc,official"], result["metrics"]["acc,flexible"]) == (0, 0)


def test_the_stock_command_asks_and_reads_alike(reader, vlm, captionqa):
    options = {"data": str(captionqa), "captions": str(captionqa / "captions.json")}
    _, samples = stock("captionqa", HFLM(str(reader), device="cpu"), options)
    assert {sample["resps"][0][0] for sample in samples} == {FOUR_TOKENS}
    for switch in ({}, {"chat_template_args": {"enable_thinking": False}}):
        lm = HFMultimodalLM(str(vlm), device="cpu", **switch)
        _, samples = stock("captionqa_caption", lm, {"data": str(captionqa)})
        assert {sample["resps"][0][0] for sample in samples} == {WHOLE_ANSWER}


def test_the_stock_command_gives_no_score_for_unfinished_thoughts(encqa, tmp_path):
    lm = HFMultimodalLM(str(thinking_model(tmp_path / "m", sees=True, loops=True)), device="cpu")
    settings = {"gen_kwargs": {"max_think_toks": 10, "max_gen_toks": 6}}
    with pytest.raises(RunError, match=r"6 ended.*reasoning.*allow_unfinished"):
        stock("encqa", lm, {"data": str(encqa)}, **settings)
    results, _ = stock("encqa", lm, {"data": str(encqa), "allow_unfinished": True}, **settings)
    assert (results["acc,official"], results["acc,flexible"]) == (0, 0)


def test_the_stock_command_says_when_it_would_lose_the_markers(encqa, tmp_path, caplog):
    folder = thinking_model(tmp_path / "m", sees=True, prompt_end="", marks=("[THINK]", "[/THINK]"))
    lm, options = HFMultimodalLM(str(folder), device="cpu"), {"data": str(encqa)}
    stock("encqa", lm, options, limit=1)
    assert "special tokens" in caplog.text
    with pytest.raises(InputError, match="special tokens"):
        stock("encqa", lm, options, gen_kwargs={"max_think_toks": 50})
