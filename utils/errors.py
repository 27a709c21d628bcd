"""The exception types, and helpers for error messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class TellbackError(Exception):
    """An error whose message is written for the user and needs no traceback."""

    exit_status = 1


class InputError(TellbackError, ValueError):
    """The user's files or options are wrong."""

    exit_status = 2


class RunError(TellbackError, RuntimeError):
    """The run failed or is incomplete."""


def join_few(names: Iterable[object], limit: int = 5) -> str:
    """Joins up to `limit` names with commas and counts the rest, as in "a, b and 3 more"."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def unknown_name_error(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Builds the error for a name that is not in `known`, suggesting the closest match."""
    choices = sorted(known)
    nearest = get_close_matches(str(name).lower(), choices, n=1, cutoff=0.5)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return InputError(f"Unknown {kind} '{name}'.{hint} Known: {join_few(choices, 20)}.")


def excerpt(text: object, length: int = 80) -> str:
    """Returns the start of untrusted text in quotes, with control characters escaped."""
    full_text = str(text)
    return repr(full_text if len(full_text) <= length else full_text[:length] + "…")
