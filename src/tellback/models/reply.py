"""What comes back for a request: a reply, or a failure that is never taken for one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from tellback.utils.answers import reasoning_in


class Reply(str):
    """A model's text, with what is known about it. As a string, it passes through the harness
    and its filters whole."""

    ending: Literal["stop", "length"]  # "length" where the token limit is known to have cut it off
    tokens: tuple[int, int] | None  # in the prompt and in the reply
    path: str  # how it was computed

    def __new__(
        cls, text: str, cut_off: bool = False, tokens: Sequence[int] | None = None, path: str = ""
    ) -> Self:
        reply = super().__new__(cls, text)
        reply.ending, reply.path = "length" if cut_off else "stop", path
        reply.tokens = (tokens[0], tokens[1]) if tokens else None
        return reply

    @property
    def text(self) -> str:
        return str(self)

    @property
    def reasoning(self) -> str:
        return reasoning_in(self)

    @property
    def cut_off(self) -> bool:
        return self.ending == "length"


@dataclass(frozen=True)
class Failure:
    reason: str
    may_pass: bool = True  # worth another try
    is_fatal: bool = False  # says that the address, the model's name or the key is wrong
    retry_after: float = 0.0


Batch = dict[str, Reply | Failure]  # by each request's key
