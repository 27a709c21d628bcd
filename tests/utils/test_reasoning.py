import pytest

from tellback.models.reply import Reply
from tellback.utils.reasoning import Parts, opens_reasoning, split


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
    ],
)
def test_each_familys_markers(text):
    assert (split(text).answer, split(text).reasoning) == ("B", "Maybe A.")


@pytest.mark.parametrize(
    "text",
    [" A red kite.\n", "analysis of a chart", "I [think] so", "A sign says <b>think</b>.", ""],
)
def test_text_without_markers_is_untouched(text):
    assert split(text) == Parts(text)


def test_box_tokens_leave_a_caption():
    assert split("A <|begin_of_box|>red<|end_of_box|> kite.") == Parts("A red kite.", boxed="red")


def test_a_block_that_the_prompt_opened_has_no_tag():
    assert opens_reasoning("<|im_start|>assistant\n<think>\n")
    assert not opens_reasoning("<|im_start|>assistant\n<think>\n\n</think>\n\n")
    assert split("The user wants", opened=True) == Parts("", "The user wants", is_open=True)
    assert split("Hm.</think>B", opened=True) == Parts("B", "Hm.")


def test_a_models_own_end_marker():
    assert split("Maybe A. FINAL: B", end_marker="FINAL:") == Parts("B", "Maybe A.")


def test_only_what_follows_the_last_thought_is_the_answer():
    assert split("<think>one</think>A<think>two</think>B").answer == "B"


@pytest.mark.parametrize("text", ["<think>Let me take a", "<thi", "◁think", "A<think>but"])
def test_a_reply_cut_off_in_reasoning_has_no_answer(text):
    reply = Reply(text, cut_off=True).separated()
    assert (reply, reply.in_reasoning) == ("", True)
