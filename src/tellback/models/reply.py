"""What comes back for a request: a reply, or a failure that is never taken for one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, Self, TypedDict

from more_itertools import split_after

from tellback.models.generation import Decoding
from tellback.utils import reasoning as markers

_LONGEST_TOKEN = 24  # characters


class Details(TypedDict):
    """What a run folder keeps of a reply beside its text."""

    cut_off: bool
    tokens: tuple[int, int] | None
    reasoning: NotRequired[str]
    in_reasoning: NotRequired[bool]
    refusal: NotRequired[str]
    boxed: NotRequired[str]
    repeats: NotRequired[bool]
    is_missing: NotRequired[bool]
    mean: NotRequired[float]
    is_mean: NotRequired[bool]
    filled_context: NotRequired[bool]


class Reply(str):
    """A model's text, with what is known about it. As a string, it passes through the harness
    and its filters whole. Once it is `separated`, that string is the answer alone."""

    cut_off: bool  # the token limit is known to have ended it
    tokens: tuple[int, int] | None  # in the prompt and in the reply
    path: str  # how it was computed
    reasoning: str = ""
    in_reasoning: bool = False  # it ended there, so it has no answer
    refusal: str | None = None  # what a server said in place of an answer
    boxed: str = ""  # the part of its text that the model put between box tokens
    repeats: bool = False  # it is one token over and over, and its logits could not be seen
    is_missing: bool = False  # it stands for a request that failed elsewhere
    mean: float | None = None  # of the rating in its text, under the model's probabilities
    is_mean: bool = False  # an earlier release stored such a mean in place of its text
    filled_context: bool = False  # a server's context cut it off, before the token limit could
    listed_tokens: Sequence[Any] = ()  # with their probabilities, if a server sent those
    prompt: str = ""  # as the model got it; only the first reply of a job keeps it
    settings: Mapping[str, Any] = {}  # those that really made it, if they are known

    def __new__(
        cls,
        text: str,
        cut_off: bool = False,
        tokens: Sequence[int] | None = None,
        path: str = "",
        **rest: Any,
    ) -> Self:
        reply = super().__new__(cls, text)
        reply.cut_off, reply.path = cut_off, path
        reply.tokens = (tokens[0], tokens[1]) if tokens else None
        vars(reply).update(rest)
        return reply

    @classmethod
    def restored(cls, text: str, stored: Mapping[str, Any]) -> "Reply":
        known = {name: stored[name] for name in cls.__annotations__ if name in stored}
        return cls(text, **known).separated()

    @property
    def text(self) -> str:
        return str(self)

    @property
    def shows_thought(self) -> bool:
        return bool(self.reasoning or self.in_reasoning)

    @property
    def is_one_token_repeated(self) -> bool:
        """Logits that are not finite choose the same token at every step."""
        text = "".join(self.split())
        period = (text * 2).find(text, 1)
        return 0 < period <= _LONGEST_TOKEN and len(text) >= period * (4 if self.cut_off else 8)

    def but(self, text: str | None = None, **changes: Any) -> "Reply":
        return Reply(self if text is None else text, **vars(self) | changes)

    def separated(self, *, opened: bool = False, end_marker: str | None = None) -> "Reply":
        """A copy with any reasoning moved out of its text."""
        opened = opened or (self.cut_off and markers.begins_reasoning(self))
        parts = markers.split(self.text, opened=opened, end_marker=end_marker)
        if parts == markers.Parts(self):
            return self
        in_reasoning = parts.is_open and (self.cut_off or not parts.answer)
        thoughts = [self.reasoning, parts.answer if in_reasoning else "", parts.reasoning]
        return self.but(
            "" if in_reasoning else parts.answer,
            reasoning="\n".join(filter(None, thoughts)),
            in_reasoning=in_reasoning,
            boxed="" if in_reasoning else parts.boxed,
        )

    def details(self) -> Details:
        details = Details(cut_off=self.cut_off, tokens=self.tokens)
        if self.shows_thought:
            details["reasoning"], details["in_reasoning"] = self.reasoning, self.in_reasoning
        if self.refusal is not None:
            details["refusal"] = self.refusal
        if self.boxed:
            details["boxed"] = self.boxed
        if self.repeats:
            details["repeats"] = True
        if self.is_missing:
            details["is_missing"] = True
        if self.mean is not None:
            details["mean"] = self.mean
        if self.is_mean:
            details["is_mean"] = True
        if self.filled_context:
            details["filled_context"] = True
        return details


@dataclass(frozen=True)
class Failure:
    reason: str
    may_pass: bool = True  # worth another try
    retry_after: float = 0.0
    status: int | None = None  # of a server's response
    complaint: str = ""  # the message in that response
    is_empty: bool = False  # a server sent no text
    tokens: tuple[int, int] | None = None  # that it counted all the same

    @property
    def advice(self) -> str:
        return {
            **dict.fromkeys((400, 422), "Remove or correct what the server objects to."),
            **dict.fromkeys((401, 403), "Check the key."),
            **dict.fromkeys((402, 429), "Check the account's limits and credit."),
            **dict.fromkeys(
                (404, 405), "Check model, and base_url, which usually ends in /chat/completions."
            ),
        }.get(self.status or 0, "Check base_url and the server's log.")


Batch = dict[str, Reply | Failure]  # by each request's key


class Detokenizer:
    """Turns generated tokens into a reply, in one way for every local back end."""

    def __init__(self, tokenizer: Any, end_marker: str | None) -> None:
        self._tokenizer, vocabulary = tokenizer, tokenizer.get_vocab()
        named = (*markers.marker_tokens(vocabulary), end_marker)
        kept = {vocabulary[marker]: marker for marker in named if marker and marker in vocabulary}
        self._decoded: dict[int, str] = {}
        self.special_markers = {t: marker for t, marker in kept.items() if not self._text([t])}

    def reply(
        self, tokens: Sequence[int], prompt_length: int, endings: Collection[int], asked: Decoding
    ) -> Reply:
        """`tokens` may be padded after their end."""
        generated = next(split_after(tokens, endings.__contains__), [])
        whole = self.with_markers(generated)
        text = asked.before_stop(whole)
        if spelt_out := getattr(self._tokenizer, "eos_token", None):  # as the harness does
            text = text.split(spelt_out)[0]
        cut_off = bool(generated) and generated[-1] not in endings and text == whole
        return Reply(text, cut_off, (prompt_length, len(generated)))

    def with_markers(self, tokens: Sequence[int]) -> str:
        """The text without its special tokens, but for those that mark reasoning."""
        return "".join(
            self._text(part) + self.special_markers.get(part[-1], "")
            for part in split_after(tokens, self.special_markers.__contains__)
        )

    def decode_token(self, token: int) -> str:
        if token not in self._decoded:
            self._decoded[token] = self.with_markers([token])
        return self._decoded[token]

    def _text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))


def ending_tokens(named_by_checkpoint: int | list[int] | None, lm: Any) -> frozenset[int]:
    named = named_by_checkpoint if isinstance(named_by_checkpoint, list) else [named_by_checkpoint]
    return frozenset(token for token in [*named, lm.eot_token_id] if token is not None)
