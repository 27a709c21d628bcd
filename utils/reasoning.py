"""Tell a model's reasoning from its answer. No other module knows the markers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

_PAIRS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|channel>thought": "<channel|>",
}
_BOXES = ("<|begin_of_box|>", "<|end_of_box|>")
# Special tokens that must survive decoding, or reasoning would pass for an answer.
MARKER_TOKENS = (*_PAIRS, *_PAIRS.values(), "<|channel>", "<|channel|>", "<|message|>")


def _any_of(markers: Iterable[str]) -> str:
    # Tags come in any case, but "[think]" is ordinary text.
    spelled = [(re.escape(marker), marker[0] == "<") for marker in markers]
    return "|".join(f"(?i:{marker})" if is_tag else marker for marker, is_tag in spelled)


# gpt-oss names channels. Without their special tokens, the names run into the text.
_START = re.compile(
    _any_of(_PAIRS) + r"|<\|channel\|>analysis(?:<\|message\|>)?|\Aanalysis(?=[A-Z])"
)
_END = re.compile(
    _any_of(_PAIRS.values())
    + r"|(?:<\|end\|>)?(?:<\|start\|>)?(?:assistant)?<\|channel\|>final(?:<\|message\|>)?"
    + r"|assistantfinal"
)
_WRAPPING = re.compile(_any_of((*_BOXES, "<|return|>")))
_BOXED = re.compile(f"{re.escape(_BOXES[0])}(.{{1,400}}?){re.escape(_BOXES[1])}", re.DOTALL)
_ANSWER_TAGS = re.compile(r"\A<answer>(.*)</answer>\Z", re.DOTALL)


@dataclass(frozen=True)
class Parts:
    answer: str
    reasoning: str = ""
    is_open: bool = False  # the text ends inside reasoning
    boxed: str = ""  # the part of the answer that stood between box tokens


def split(text: str, *, opened: bool = False, end_marker: str | None = None) -> Parts:
    """Split a reply into reasoning and answer. A text with no markers is left unchanged.

    `opened` says that the prompt began the reasoning. `end_marker` is an extra closing marker.
    """
    ended = text.split(end_marker) if end_marker else [text]
    *closed, rest = (part for piece in ended for part in _END.split(piece))
    answer, *unclosed = ["", rest] if opened and not closed else _START.split(rest, maxsplit=1)
    *_, boxed = "", *_BOXED.findall(answer)
    answer = _WRAPPING.sub("", answer)
    if not (closed or unclosed):
        return Parts(answer, boxed=boxed)
    thoughts = (_START.sub("", thought).strip() for thought in closed + unclosed)
    answer = _ANSWER_TAGS.sub(r"\1", answer.strip()).strip()
    return Parts(answer, "\n".join(filter(None, thoughts)), bool(unclosed), boxed)


def is_start_of_marker(text: str) -> bool:
    """Whether a very short limit cut a reply off in the marker that opens its reasoning."""
    begun = text.strip()
    starts = (*_PAIRS, "<|channel|>analysis")
    return begun == "analysis" or (len(begun) > 1 and any(s.startswith(begun) for s in starts))


def opens_reasoning(prompt: object) -> bool:
    """Whether a chat template left the model inside a block, so that its reply has no tag."""
    return isinstance(prompt, str) and prompt[-64:].rstrip().endswith(tuple(_PAIRS))


def has_known_start(end_marker: str | None) -> bool:
    return end_marker is None or end_marker in _PAIRS.values()
