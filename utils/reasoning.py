"""Tell a model's reasoning from its answer. No other module knows the markers."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

_PAIRS = {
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
_MESSAGES = {"to=self<|message|>": "<|eom|>", "<|content_thinking|>": "<|end_message|>"}
_BOXES = ("<|begin_of_box|>", "<|end_of_box|>")
_AROUND_AN_ANSWER = (
    *(*_BOXES, *_MESSAGES.values(), "<|return|>", "<|eot|>", "<|content_model_end_sampling|>"),
    *("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    *("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
)
# Other models use some of these tokens for other things, so each set counts only if it is whole.
_TOKEN_SETS = (
    *(
        (token,)
        for token in (*_PAIRS, *_PAIRS.values(), "<|channel>", "<|channel|>", "<|message|>")
    ),
    *_MESSAGES.items(),
    ("<|message|>", "<|eom|>"),
    ("<|content_thinking|>", "<|content_text|>"),
    ("<|open|>", "<|close|>", "<|sep|>"),
)


def _any_of(markers: Iterable[str]) -> str:
    # Tags come in any case, but "[think]" is ordinary text.
    spelled = [(re.escape(marker), marker[0] == "<") for marker in markers]
    return "|".join(f"(?i:{marker})" if is_tag else marker for marker, is_tag in spelled)


def _addressed(recipient: str) -> str:
    """The header of one of Muse's messages, with or without its special tokens."""
    header = rf"(?:\A ?|(?:<\|start\|>)?assistant ?)to={recipient}(?:<\|message\|>)?"
    return rf"{header}|to={recipient}<\|message\|>"


# Hunyuan's tags end in a code of the checkpoint's.
_TAG = _any_of([*_PAIRS, *_MESSAGES, "<|channel|>analysis<|message|>"]) + r"|<think:\w+>"
# gpt-oss names channels. Without their special tokens, the names run into the text.
_START = re.compile(
    rf"{_addressed('self')}|(?:<\|message_model\|>)?(?:{_TAG})"
    r"|<\|channel\|>analysis|\Aanalysis(?=[A-Z])|\A<\|message\|>"
)
_END = re.compile(
    _any_of(_PAIRS.values())
    + r"|(?:<\|end\|>)?(?:<\|start\|>)?(?:assistant)?<\|channel\|>final(?:<\|message\|>)?"
    + r"|assistantfinal|</think:\w+>|(?:<\|message_model\|>)?<\|content_text\|>"
    + f"|{_addressed('(?:user|commentary)')}"
)
_OPENING = re.compile(rf"(?:{_TAG})\Z")
_END_OF_MESSAGE = re.compile(_any_of(_MESSAGES.values()))
_MESSAGE = re.compile(rf"((?:{_any_of(_MESSAGES)}).*?)({_END_OF_MESSAGE.pattern}|\Z)", re.DOTALL)
# Granite marks reasoning in words. Any model may write one of them, so only the pair counts.
_SAYS_IT_THINKS = re.compile(r"\s*Here(?:'s| is) my thought process:")
_SAYS_IT_ANSWERS = re.compile(r"Here(?:'s| is) my response:")
_WRAPPING = re.compile(_any_of(_AROUND_AN_ANSWER))
# Every marker holds one of these. Most replies hold none, and searching for markers is slow.
_SIGNS = ("<", "[", "◁", "analysis", "assistant", "to=", " my thought process:")
_BOXED = re.compile(f"{re.escape(_BOXES[0])}(.{{1,400}}?){re.escape(_BOXES[1])}", re.DOTALL)
_ANSWER_TAGS = re.compile(r"\A<(answer|response)>(.*)</\1>\Z", re.DOTALL)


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
    if not (opened or end_marker or any(sign in text for sign in _SIGNS)):
        return Parts(text)
    ended = text.split(end_marker) if end_marker else [text]
    *closed, rest = (part for piece in ended for part in _END.split(_with_end_tags(piece, opened)))
    answer, *unclosed = ["", rest] if opened and not closed else _START.split(rest, maxsplit=1)
    *_, boxed = "", *_BOXED.findall(answer)
    answer = _WRAPPING.sub("", answer)
    if not (closed or unclosed):
        return Parts(answer, boxed=boxed)
    thoughts = (_START.sub("", thought).strip() for thought in closed + unclosed)
    answer = _ANSWER_TAGS.sub(r"\2", answer.strip()).strip()
    return Parts(answer, "\n".join(filter(None, thoughts)), bool(unclosed), boxed)


def _with_end_tags(text: str, opened: bool) -> str:
    """Writes `</think>` for each marker that ends reasoning only after the right start."""
    if (start := _SAYS_IT_THINKS.match(text)) and _SAYS_IT_ANSWERS.search(text):
        return _SAYS_IT_ANSWERS.sub("</think>", text[start.end() :], count=1)
    text = _MESSAGE.sub(lambda found: found[1] + "</think>" * bool(found[2]), text)
    if opened and not _END.search(_END_OF_MESSAGE.split(text, maxsplit=1)[0]):
        return _END_OF_MESSAGE.sub("</think>", text, count=1)
    return text


def marker_tokens(vocabulary: Mapping[str, int]) -> Iterator[str]:
    """The tokens that must survive decoding, or reasoning would pass for an answer."""
    for tokens in _TOKEN_SETS:
        if all(token in vocabulary for token in tokens):
            yield from tokens
    yield from (token for token in vocabulary if token.startswith(("<think:", "</think:")))


def begins_reasoning(text: str) -> bool:
    """Whether a reply that was cut off had begun to reason, although it has no whole marker."""
    begun = text.strip()
    if begun == "analysis" or _SAYS_IT_THINKS.match(begun):
        return True
    starts = (*_PAIRS, *_MESSAGES, "<|channel|>analysis")
    return len(begun) > 1 and begun != "to" and any(s.startswith(begun) for s in starts)


def opening_marker(prompt: object) -> str | None:
    """The marker with which a chat template left the model inside a block, if it did."""
    found = _OPENING.search(prompt[-64:].rstrip()) if isinstance(prompt, str) else None
    return found[0] if found else None


def opens_reasoning(prompt: object) -> bool:
    """Whether a chat template left the model inside a block, so that its reply has no tag."""
    return opening_marker(prompt) is not None


def closes_unopened(text: str) -> bool:
    """Whether a reply ends reasoning that it did not begin, so that its prompt must have."""
    end = _END.search(text)
    return bool(end and text[: end.start()].strip() and not _START.search(text))


def has_known_start(end_marker: str | None) -> bool:
    return end_marker is None or end_marker in (*_PAIRS.values(), *_MESSAGES.values())
