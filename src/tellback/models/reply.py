"""What comes back for a request: a reply, or a failure that is never taken for one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, Self, TypedDict

from tellback.utils import reasoning as markers


class Details(TypedDict):
    """What a run folder keeps of a reply beside its text."""

    cut_off: bool
    tokens: tuple[int, int] | None
    reasoning: NotRequired[str]
    in_reasoning: NotRequired[bool]
    refusal: NotRequired[str]
    boxed: NotRequired[str]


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
    settings: Mapping[str, Any] = {}  # with which it was really made, where they are known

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

    def but(self, text: str | None = None, **changes: Any) -> "Reply":
        return Reply(self if text is None else text, **vars(self) | changes)

    def separated(self, *, opened: bool = False, end_marker: str | None = None) -> "Reply":
        """With any reasoning moved out of its text."""
        opened = opened or (self.cut_off and markers.is_start_of_marker(self))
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
        return details


@dataclass(frozen=True)
class Failure:
    reason: str
    may_pass: bool = True  # worth another try
    retry_after: float = 0.0
    status: int | None = None  # of a server's response
    complaint: str = ""  # that response's own message
    is_empty: bool = False  # a served reader sent no text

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
