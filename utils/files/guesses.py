"""Collects the guessed encodings of files, so that a result can report them."""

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
class EncodingGuess:
    path: Path
    encoding: str
    quotes: tuple[str, ...]  # words that another encoding would have read differently

    @classmethod
    def from_text(cls, path: Path, encoding: str, text: str) -> Self:
        """Returns the guess for a file, quoting a few non-ASCII words so a user can check it."""
        words = (match[0] for match in _WORD.finditer(text) if not match[0].isascii())
        quotes = (f'"{word}"' for word in islice(unique_everseen(words), _WORDS_QUOTED))
        return cls(path, encoding, tuple(quotes))


_active_collectors: ContextVar[tuple[list[EncodingGuess], ...]] = ContextVar("guesses", default=())


@contextmanager
def collect_encoding_guesses() -> Iterator[list[EncodingGuess]]:
    """Yields a list that receives every encoding guess made in the block. Blocks may be nested."""
    guesses: list[EncodingGuess] = []
    token = _active_collectors.set((*_active_collectors.get(), guesses))
    try:
        yield guesses
    finally:
        _active_collectors.reset(token)


def report_guess(guess: EncodingGuess) -> None:
    """Collects an encoding guess, and logs it at once, since the command may fail or take hours."""
    if not any(guess in guesses for guesses in _active_collectors.get()):
        logger.warning("%s is not UTF-8, so it is being read as %s.", guess.path, guess.encoding)
    add_encoding_guesses([guess])


def add_encoding_guesses(new_guesses: Iterable[EncodingGuess]) -> None:
    """Adds encoding guesses to every active collector, as when a cached file is used again."""
    for guess in new_guesses:
        for guesses in _active_collectors.get():
            if guess not in guesses:
                guesses.append(guess)
