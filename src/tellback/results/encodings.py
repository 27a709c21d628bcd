"""The note on a file whose encoding had to be guessed."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import ParamSpec, TypeVar, cast

from tellback.results.notes import Note, Noted, NoteKind, add_notes
from tellback.utils.files.guesses import EncodingGuess, collect_encoding_guesses

P = ParamSpec("P")
R = TypeVar("R")

GUESSED_ENCODING = NoteKind(
    "guessed_encoding",
    "{file} is not UTF-8, so it was read as {encoding}, which is a guess. If its words look wrong, "
    "save it as UTF-8.",
    "warning",
)


def build_encoding_notes(guesses: Iterable[EncodingGuess]) -> list[Note]:
    """Returns a note for each input file whose text encoding had to be guessed."""
    return [
        GUESSED_ENCODING(file=guess.path.name, encoding=guess.encoding, examples=guess.quotes)
        for guess in guesses
    ]


def add_encoding_notes(command: Callable[P, R]) -> Callable[P, R]:
    """Adds a note to a command's result for each file whose encoding it guessed."""

    @wraps(command)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        with collect_encoding_guesses() as guesses:
            result = command(*args, **kwargs)
        if guesses:
            add_notes(cast(Noted, result), build_encoding_notes(guesses))
        return result

    return wrapper
