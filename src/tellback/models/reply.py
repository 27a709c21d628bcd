"""The result of a request: a reply, or a failure that is never scored as a reply."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, NotRequired, Self, TypedDict

from more_itertools import always_iterable, split_after

from tellback.models.generation import Decoding
from tellback.utils import reasoning as markers

_LONGEST_TOKEN = 24  # characters
_EXTRAS: Final = ("refusal", "boxed", "repeats", "is_missing", "mean", "filled_context")


class Details(TypedDict):
    """What a run folder saves of a reply beside its text."""

    cut_off: bool
    tokens: tuple[int, int] | None
    reasoning: NotRequired[str]
    in_reasoning: NotRequired[bool]
    refusal: NotRequired[str]
    boxed: NotRequired[str]
    repeats: NotRequired[bool]
    is_missing: NotRequired[bool]
    mean: NotRequired[float]
    filled_context: NotRequired[bool]


class Reply(str):
    """A model's text, with metadata. It is a string, so it passes through the harness and its
    filters. Once any reasoning has been split off, the string is the answer alone."""

    cut_off: bool  # the token limit is known to have ended it
    tokens: tuple[int, int] | None  # in the prompt and in the reply
    path: str  # how it was computed
    reasoning: str = ""
    in_reasoning: bool = False  # the reply ended inside its reasoning, so it has no answer
    refusal: str | None = None  # what a server said in place of an answer
    boxed: str = ""  # the part of its text that the model put between box tokens
    repeats: bool = False  # one token over and over, from a backend that shows no logits
    is_missing: bool = False  # a placeholder for a request that failed elsewhere
    mean: float | None = None  # of the rating in its text, under the model's probabilities
    filled_context: bool = False  # a server's context cut it off, before the token limit could
    listed_tokens: Sequence[Any] = ()  # with their probabilities, if a server sent those
    prompt: str = ""  # as the model got it; only the first reply of a job keeps it
    settings: Mapping[str, Any] = {}  # the settings that were really used, if they are known

    def __new__(
        cls,
        text: str,
        cut_off: bool = False,
        tokens: Sequence[int] | None = None,
        path: str = "",
        **rest: Any,
    ) -> Self:
        """Creates the string, and sets its metadata and any other keywords as attributes."""
        reply = super().__new__(cls, text)
        reply.cut_off, reply.path = cut_off, path
        reply.tokens = (tokens[0], tokens[1]) if tokens else None
        vars(reply).update(rest)
        return reply

    @classmethod
    def from_stored(cls, text: str, stored: Mapping[str, Any]) -> "Reply":
        """Rebuilds a reply from its saved text and metadata, and splits off any reasoning."""
        known = {name: stored[name] for name in cls.__annotations__ if name in stored}
        return cls(text, **known).split_off_reasoning()

    @property
    def text(self) -> str:
        """The reply as a plain string, without its metadata."""
        return str(self)

    @property
    def has_reasoning(self) -> bool:
        return bool(self.reasoning or self.in_reasoning)

    @property
    def is_one_token_repeated(self) -> bool:
        """Whether the text is one token over and over, as non-finite logits would make it."""
        text = "".join(self.split())
        period = (text * 2).find(text, 1)
        return 0 < period <= _LONGEST_TOKEN and len(text) >= period * (4 if self.cut_off else 8)

    def with_changes(self, text: str | None = None, **changes: Any) -> "Reply":
        """Returns a copy with another text or with changed metadata."""
        return Reply(self if text is None else text, **vars(self) | changes)

    def split_off_reasoning(
        self, *, opened: bool = False, end_marker: str | None = None
    ) -> "Reply":
        """Returns a copy with any reasoning moved from the text to `reasoning`. `opened` says that
        the text starts inside the reasoning."""
        opened = opened or (self.cut_off and markers.is_partial_start_marker(self))
        parts = markers.split_reasoning(self.text, opened=opened, end_marker=end_marker)
        if parts == markers.ReplyParts(self):
            return self
        in_reasoning = parts.is_open and (self.cut_off or not parts.answer)
        thoughts = [self.reasoning, parts.answer if in_reasoning else "", parts.reasoning]
        return self.with_changes(
            "" if in_reasoning else parts.answer,
            reasoning="\n".join(filter(None, thoughts)),
            in_reasoning=in_reasoning,
            boxed="" if in_reasoning else parts.boxed,
        )

    def to_details(self) -> Details:
        """Returns the metadata to save, without the optional entries that are unset."""
        details = Details(cut_off=self.cut_off, tokens=self.tokens)
        if self.has_reasoning:
            details["reasoning"], details["in_reasoning"] = self.reasoning, self.in_reasoning
        for name in _EXTRAS:
            value = getattr(self, name)
            if value != getattr(Reply, name):  # the class attribute is the default
                details[name] = value
        return details


@dataclass(frozen=True)
class Failure:
    reason: str
    is_retryable: bool = True
    retry_after: float = 0.0
    status: int | None = None  # of a server's response
    error_message: str = ""  # the message in that response
    is_empty: bool = False  # a server sent no text
    tokens: tuple[int, int] | None = None  # the server's counts for the prompt and the reply

    @property
    def advice(self) -> str:
        """The remedy to suggest for this failure's HTTP status."""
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
    """Decodes generated tokens into a reply, in the same way for every local backend."""

    def __init__(self, tokenizer: Any, end_marker: str | None) -> None:
        """Finds the special tokens that mark reasoning, which decoding would otherwise drop."""
        self._tokenizer, vocabulary = tokenizer, tokenizer.get_vocab()
        candidates = (*markers.find_marker_tokens(vocabulary), end_marker)
        kept = {
            vocabulary[marker]: marker for marker in candidates if marker and marker in vocabulary
        }
        self._decoded: dict[int, str] = {}
        self.special_markers = {t: marker for t, marker in kept.items() if not self._decode([t])}

    def decode_reply(
        self,
        tokens: Sequence[int],
        prompt_length: int,
        endings: Collection[int],
        decoding: Decoding,
    ) -> Reply:
        """Decodes tokens up to the first end token or stop string. Later padding is ignored."""
        generated = next(split_after(tokens, endings.__contains__), [])
        full_text = self.decode_with_markers(generated)
        text = decoding.truncate_at_stop(full_text)
        if eos_text := getattr(self._tokenizer, "eos_token", None):  # as the harness does
            text = text.split(eos_text)[0]
        cut_off = bool(generated) and generated[-1] not in endings and text == full_text
        return Reply(text, cut_off, (prompt_length, len(generated)))

    def decode_with_markers(self, tokens: Sequence[int]) -> str:
        """Decodes tokens, dropping all special tokens except those that mark reasoning."""
        return "".join(
            self._decode(part) + self.special_markers.get(part[-1], "")
            for part in split_after(tokens, self.special_markers.__contains__)
        )

    def decode_token(self, token: int) -> str:
        if token not in self._decoded:
            self._decoded[token] = self.decode_with_markers([token])
        return self._decoded[token]

    def _decode(self, tokens: list[int]) -> str:
        """Decodes tokens, dropping all special tokens."""
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))


def collect_end_tokens(eos_token_id: int | list[int] | None, lm: Any) -> frozenset[int]:
    """Returns the ids that end a reply: the checkpoint's EOS tokens and the harness model's."""
    return frozenset([*always_iterable(eos_token_id), *always_iterable(lm.eot_token_id)])
