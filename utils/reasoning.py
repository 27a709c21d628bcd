"""Separates a model's reasoning from its answer. No other module knows the markers."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from more_itertools import flatten, last

_MARKER_PAIRS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|channel>thought": "<channel|>",
    "<mm:think>": "</mm:think>",
    "<ifm|think>": "</ifm|think>",
    "<ifm|think_fast>": "</ifm|think_fast>",
    "<ifm|think_faster>": "</ifm|think_faster>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|plamo:begin_think:plamo|>": "<|plamo:end_think:plamo|>",
    "<|open|>think<|sep|>": "<|close|>think<|sep|>",
}
# Muse and Inkling end every kind of message with one token, so it closes reasoning only there.
_MESSAGE_MARKERS = {"to=self<|message|>": "<|eom|>", "<|content_thinking|>": "<|end_message|>"}
_BOXES = ("<|begin_of_box|>", "<|end_of_box|>")
_ANSWER_WRAPPERS = (
    *(*_BOXES, *_MESSAGE_MARKERS.values()),
    *("<|return|>", "<|eot|>", "<|content_model_end_sampling|>"),
    *("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    *("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
)
# Other models use some of these tokens for other things, so each set counts only if it is whole.
_TOKEN_SETS = (
    *((token,) for token in (*_MARKER_PAIRS, *_MARKER_PAIRS.values())),
    *((token,) for token in ("<|channel>", "<|channel|>", "<|message|>")),
    *_MESSAGE_MARKERS.items(),
    ("<|message|>", "<|eom|>"),
    ("<|content_thinking|>", "<|content_text|>"),
    ("<|open|>", "<|close|>", "<|sep|>"),
)


def _build_marker_regex(markers: Iterable[str]) -> str:
    """Returns a regex for any marker. Only tags ignore case, as "[think]" is ordinary text."""
    escaped = [(re.escape(marker), marker[0] == "<") for marker in markers]
    return "|".join(f"(?i:{marker})" if is_tag else marker for marker, is_tag in escaped)


def _build_header_regex(recipient: str) -> str:
    """Returns a regex for the header of a Muse message, with or without its special tokens."""
    header = rf"(?:\A ?|(?:<\|start\|>)?assistant ?)to={recipient}(?:<\|message\|>)?"
    return rf"{header}|to={recipient}<\|message\|>"


_TAG = _build_marker_regex([*_MARKER_PAIRS, *_MESSAGE_MARKERS, "<|channel|>analysis<|message|>"])
_TAG += r"|<think:\w+>"  # Hunyuan's tags end in a code that depends on the checkpoint
# gpt-oss names channels. Without their special tokens, the names run into the text.
_START = re.compile(
    rf"{_build_header_regex('self')}|(?:<\|message_model\|>)?(?:{_TAG})"
    r"|<\|channel\|>analysis|\Aanalysis(?=[A-Z])|\A<\|message\|>"
)
_END = re.compile(
    _build_marker_regex(_MARKER_PAIRS.values())
    + r"|(?:<\|end\|>)?(?:<\|start\|>)?(?:assistant)?<\|channel\|>final(?:<\|message\|>)?"
    + r"|assistantfinal|</think:\w+>|(?:<\|message_model\|>)?<\|content_text\|>"
    + f"|{_build_header_regex('(?:user|commentary)')}"
)
_OPENING = re.compile(rf"(?:{_TAG})\Z")
_END_OF_MESSAGE = re.compile(_build_marker_regex(_MESSAGE_MARKERS.values()))
_MESSAGE = re.compile(
    rf"((?:{_build_marker_regex(_MESSAGE_MARKERS)}).*?)({_END_OF_MESSAGE.pattern}|\Z)", re.DOTALL
)
# Granite marks reasoning in words. Any model may write one of them, so only the pair counts.
_GRANITE_START = re.compile(r"\s*Here(?:'s| is) my thought process:")
_GRANITE_END = re.compile(r"Here(?:'s| is) my response:")
_WRAPPING = re.compile(_build_marker_regex(_ANSWER_WRAPPERS))
# Every marker holds one of these. Most replies hold none, and searching for markers is slow.
_MARKER_SUBSTRINGS = ("<", "[", "◁", "analysis", "assistant", "to=", " my thought process:")
_BOXED = re.compile(f"{re.escape(_BOXES[0])}(.{{1,400}}?){re.escape(_BOXES[1])}", re.DOTALL)
_ANSWER_TAGS = re.compile(r"\A<(answer|response)>(.*)</\1>\Z", re.DOTALL)


@dataclass(frozen=True)
class ReplyParts:
    answer: str
    reasoning: str = ""
    is_open: bool = False  # the text ends inside reasoning
    boxed: str = ""  # the part of the answer that stood between box tokens


def split_reasoning(
    text: str, *, opened: bool = False, end_marker: str | None = None
) -> ReplyParts:
    """Splits a reply into reasoning and answer. A text with no markers is left unchanged.

    `opened` says that the prompt began the reasoning. `end_marker` is an extra closing marker.
    """
    if not (opened or end_marker or any(sign in text for sign in _MARKER_SUBSTRINGS)):
        return ReplyParts(text)
    pieces = text.split(end_marker) if end_marker else [text]
    *closed, rest = flatten(_END.split(_normalize_end_markers(piece, opened)) for piece in pieces)
    answer, *unclosed = ["", rest] if opened and not closed else _START.split(rest, maxsplit=1)
    boxed = last(_BOXED.findall(answer), "")
    answer = _WRAPPING.sub("", answer)
    if not (closed or unclosed):
        return ReplyParts(answer, boxed=boxed)
    thoughts = (_START.sub("", thought).strip() for thought in closed + unclosed)
    answer = _ANSWER_TAGS.sub(r"\2", answer.strip()).strip()
    return ReplyParts(answer, "\n".join(filter(None, thoughts)), bool(unclosed), boxed)


def _normalize_end_markers(text: str, opened: bool) -> str:
    """Replaces with `</think>` each marker that ends reasoning only after a matching start."""
    if (start := _GRANITE_START.match(text)) and _GRANITE_END.search(text):
        return _GRANITE_END.sub("</think>", text[start.end() :], count=1)
    text = _MESSAGE.sub(lambda match: f"{match[1]}</think>" if match[2] else match[1], text)
    if opened and not _END.search(_END_OF_MESSAGE.split(text, maxsplit=1)[0]):
        return _END_OF_MESSAGE.sub("</think>", text, count=1)
    return text


def find_marker_tokens(vocabulary: Mapping[str, int]) -> Iterator[str]:
    """Yields the vocabulary's reasoning markers, which decoding must not strip as special."""
    for tokens in _TOKEN_SETS:
        if all(token in vocabulary for token in tokens):
            yield from tokens
    yield from (token for token in vocabulary if token.startswith(("<think:", "</think:")))


def is_partial_start_marker(text: str) -> bool:
    """Returns whether a cut-off reply had begun to reason, although it has no whole marker."""
    stripped = text.strip()
    if stripped == "analysis" or _GRANITE_START.match(stripped):
        return True
    starts = (*_MARKER_PAIRS, *_MESSAGE_MARKERS, "<|channel|>analysis")
    return len(stripped) > 1 and stripped != "to" and any(s.startswith(stripped) for s in starts)


def find_opening_marker(prompt: object) -> str | None:
    """Returns the start-of-reasoning marker at the end of a prompt, or None."""
    match = _OPENING.search(prompt[-64:].rstrip()) if isinstance(prompt, str) else None
    return match[0] if match else None


def opens_reasoning(prompt: object) -> bool:
    """Returns whether a prompt ends inside a reasoning block, so the reply has no start tag."""
    return find_opening_marker(prompt) is not None


def has_end_without_start(text: str) -> bool:
    """Returns whether a reply has an end-of-reasoning marker but no start marker."""
    end = _END.search(text)
    return bool(end and text[: end.start()].strip() and not _START.search(text))


def has_known_start_marker(end_marker: str | None) -> bool:
    """Returns whether `end_marker` is None, or closes a known start-of-reasoning marker."""
    return end_marker is None or end_marker in (*_MARKER_PAIRS.values(), *_MESSAGE_MARKERS.values())
