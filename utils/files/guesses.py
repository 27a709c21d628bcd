"""Carry each guess at a file's encoding from the code that read it to the result that it shaped."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

from more_itertools import unique_everseen

logger = logging.getLogger(__name__)

_WORD = re.compile(r"(?:[A-Za-z]|[^\0-\x7f]){1,30}")
_WORDS_QUOTED = 5


@dataclass(frozen=True)
class Guess:
    path: Path
    encoding: str
    quotes: tuple[str, ...]  # words that another encoding would have read differently

    @classmethod
    def of(cls, path: Path, encoding: str, text: str) -> Self:
        words = (found[0] for found in _WORD.finditer(text) if not found[0].isascii())
        quotes = (f'"{word}"' for word in islice(unique_everseen(words), _WORDS_QUOTED))
        return cls(path, encoding, tuple(quotes))


_collecting: ContextVar[tuple[list[Guess], ...]] = ContextVar("guesses", default=())


@contextmanager
def collected_guesses() -> Iterator[list[Guess]]:
    """Yields a list that gets every guess made within the block. Blocks may be nested."""
    guesses: list[Guess] = []
    token = _collecting.set((*_collecting.get(), guesses))
    try:
        yield guesses
    finally:
        _collecting.reset(token)


def report(guess: Guess) -> None:
    # The log has it at once, since the command may fail, or take hours to give its result.
    if not any(guess in guesses for guesses in _collecting.get()):
        logger.warning("%s is not UTF-8, so it is being read as %s.", guess.path, guess.encoding)
    recall([guess])


def recall(made: Iterable[Guess]) -> None:
    """Passes on earlier guesses, for code that uses again what it read then."""
    for guess in made:
        for guesses in _collecting.get():
            if guess not in guesses:
                guesses.append(guess)
