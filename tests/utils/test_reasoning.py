import re

import pytest

from support import tiny
from tellback.models.generation import Decoding
from tellback.models.reply import Detokenizer, Reply
from tellback.utils.reasoning import ReplyParts, opens_reasoning, split_reasoning

# Whole replies of families whose markers are special tokens.
IN_TOKENS = [
    "<mm:think>Maybe A.</mm:think>B",
    " to=self<|message|>Maybe A.<|eom|><|start|>assistant to=user<|message|>B<|eot|>",
    "<|START_THINKING|>Maybe A.<|END_THINKING|><|START_RESPONSE|>B<|END_RESPONSE|>",
    "<|plamo:begin_think:plamo|>Maybe A.<|plamo:end_think:plamo|>B",
    "<ifm|think_fast>Maybe A.</ifm|think_fast>B",
    "<think:6124c78e>Maybe A.</think:6124c78e>B",
    "<|open|>think<|sep|>Maybe A.<|close|>think<|sep|><|open|>response<|sep|>B"
    "<|close|>response<|sep|><|close|>message<|sep|>",
    "<|message_model|><|content_thinking|>Maybe A.<|end_message|>"
    "<|message_model|><|content_text|>B<|end_message|>",
]


@pytest.mark.parametrize(
    "text",
    [
        "<think>Maybe A.</think>\n\nB",
        "Maybe A.\n</think>B",
        "<THINKING>Maybe A.</THINKING> B",
        "[THINK]Maybe A.[/THINK]B",
        "◁think▷Maybe A.◁/think▷B",
        "analysisMaybe A.assistantfinalB",
        "<|channel|>analysis<|message|>Maybe A.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>B",
        "<think>Maybe A.</think><answer><|begin_of_box|>B<|end_of_box|></answer>",
        "<think>Maybe A.</think>\n<response>\nB\n</response>",
        "to=self<|message|>Maybe A.<|eom|>B",
        " to=selfMaybe A.assistant to=userB",
        "Here is my thought process: Maybe A. Here's my response: B",
        *IN_TOKENS,
    ],
)
def test_each_familys_markers(text):
    assert (split_reasoning(text).answer, split_reasoning(text).reasoning) == ("B", "Maybe A.")


@pytest.mark.parametrize(
    "text",
    [
        *(" A red kite.\n", "analysis of a chart", "I [think] so", "A sign says <b>think</b>.", ""),
        *("Here is my response: B", "Here's my thought process: it is B", "A URL ends ?to=user"),
    ],
)
def test_text_without_markers_is_untouched(text):
    assert split_reasoning(text) == ReplyParts(text)


def decoded(text):
    tokenizer = tiny.tokenizer_and_sizes()[0]
    tokenizer.add_tokens(sorted(set(re.findall(r"<[^<>]+>", text))), special_tokens=True)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert "<" not in tokenizer.decode(tokens, skip_special_tokens=True)
    return Detokenizer(tokenizer, None).decode_reply(tokens, 0, (), Decoding())


@pytest.mark.parametrize("text", IN_TOKENS)
def test_markers_that_are_special_tokens_survive_decoding(text):
    reply = decoded(text).split_off_reasoning()
    assert (reply, reply.reasoning) == ("B", "Maybe A.")


@pytest.mark.parametrize("text", ["B<|eom|>", "B<|sep|>", "B<|end_message|>"])
def test_another_models_token_of_the_same_name_is_no_marker(text):
    assert decoded(text) == "B"


@pytest.mark.parametrize(
    "text", [" to=user<|message|>B<|eom|>", "<|content_text|>B<|end_message|>"]
)
def test_the_end_of_an_answers_message_ends_no_reasoning(text):
    assert split_reasoning(text) == ReplyParts("B")


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("<mm:think>", "</mm:think>"),
        ("<think:6124c78e>", "</think:6124c78e>"),
        (" to=self<|message|>", "<|eom|>"),
        ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    ],
)
def test_any_family_may_open_its_block_in_the_prompt(start, end):
    assert opens_reasoning(f"assistant{start}")
    assert not opens_reasoning(f"assistant{start}{end}")
    assert split_reasoning(f"Hm.{end}B", opened=True) == ReplyParts("B", "Hm.")


def test_box_tokens_leave_a_caption():
    assert split_reasoning("A <|begin_of_box|>red<|end_of_box|> kite.") == ReplyParts(
        "A red kite.", boxed="red"
    )


def test_a_block_that_the_prompt_opened_has_no_tag():
    assert opens_reasoning("<|im_start|>assistant\n<think>\n")
    assert not opens_reasoning("<|im_start|>assistant\n<think>\n\n</think>\n\n")
    assert split_reasoning("The user wants", opened=True) == ReplyParts(
        "", "The user wants", is_open=True
    )
    assert split_reasoning("Hm.</think>B", opened=True) == ReplyParts("B", "Hm.")


def test_a_models_own_end_marker():
    assert split_reasoning("Maybe A. FINAL: B", end_marker="FINAL:") == ReplyParts("B", "Maybe A.")


def test_only_what_follows_the_last_thought_is_the_answer():
    assert split_reasoning("<think>one</think>A<think>two</think>B").answer == "B"


@pytest.mark.parametrize(
    "text",
    [
        *("<think>Let me take a", "<thi", "◁think", "A<think>but", "<mm:think>A", " to=self"),
        "to=self<|message|>A<|eom|><|start|>assistant to=self<|message|>or",
        "Here is my thought process: A",
    ],
)
def test_a_reply_cut_off_in_reasoning_has_no_answer(text):
    reply = Reply(text, cut_off=True).split_off_reasoning()
    assert (reply, reply.in_reasoning) == ("", True)
