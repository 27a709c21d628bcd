"""The two ways in which tellback fails, and wording shared by their messages."""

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


def first_few(names: Iterable[object], shown: int = 5) -> str:
    """Join the first names and count the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - shown} more" if len(listed) > shown else ""
    return ", ".join(listed[:shown]) + rest


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """An error for a name that is not in `known`, pointing at the nearest one."""
    choices = sorted(known)
    nearest = get_close_matches(str(name).lower(), choices, n=1, cutoff=0.5)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return InputError(f"Unknown {kind} '{name}'.{hint} Known: {first_few(choices, 20)}.")


def excerpt(text: object, length: int = 80) -> str:
    """Quote the start of untrusted text, with control characters escaped."""
    whole = str(text)
    return repr(whole if len(whole) <= length else whole[:length] + "…")
