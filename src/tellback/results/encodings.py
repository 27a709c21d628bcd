"""The note on a file whose encoding had to be guessed."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import ParamSpec, TypeVar, cast

from tellback.results.notes import Note, Noted, NoteKind, add_notes
from tellback.utils.files.guesses import Guess, collected_guesses

P = ParamSpec("P")
R = TypeVar("R")

GUESSED_ENCODING = NoteKind(
    "guessed_encoding",
    "{file} is not UTF-8, so it was read as {encoding}, which is a guess. If its words look wrong, "
    "save it as UTF-8.",
    "warning",
)


def encoding_notes(guesses: Iterable[Guess]) -> list[Note]:
    return [
        GUESSED_ENCODING(file=guess.path.name, encoding=guess.encoding, examples=guess.quotes)
        for guess in guesses
    ]


def noting_encodings(command: Callable[P, R]) -> Callable[P, R]:
    """Adds a note to a command's result for each file whose encoding it guessed."""

    @wraps(command)
    def noting(*args: P.args, **kwargs: P.kwargs) -> R:
        with collected_guesses() as guesses:
            result = command(*args, **kwargs)
        if guesses:
            add_notes(cast(Noted, result), encoding_notes(guesses))
        return result

    return noting
