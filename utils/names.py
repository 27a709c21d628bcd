"""Sorts, shortens and parses the names of checkpoints."""

import os
import re
from collections.abc import Sequence
from typing import Any

_STEP = re.compile(
    r"(?:(?<![a-z])(?:checkpoint|ckpt|(?:global_?)?steps?|iter(?:ation)?)[-_= ]?|^(?=[0-9]+$))"
    r"([0-9]{1,12})(k(?![a-z]))?(?![a-z0-9]|\.[0-9])",
    re.IGNORECASE,
)
_MAX_LENGTH = 28  # characters


def natural_sort_key(name: str) -> tuple[Any, ...]:
    """Returns a case-insensitive sort key under which 80 comes before 900 and 1200."""
    from natsort import natsort_key

    return natsort_key(name.casefold())


def _match_last_step_number(name: str) -> re.Match[str] | None:
    matches = [match for part in name.split("/") for match in _STEP.finditer(part)]
    return matches[-1] if matches else None


def parse_training_step(name: str) -> int | None:
    """Returns the step in a name such as checkpoint-80, iter_0000080 or step8k, or None."""
    match = _match_last_step_number(name)
    return int(match[1]) * (1000 if match[2] else 1) if match else None


def strip_training_step(name: str) -> str:
    """Returns a checkpoint's name without its training step, or "" if the name has no step."""
    match = _match_last_step_number(name)
    if match is None:
        return ""
    before, _, after = name.rpartition(match[0])
    return (before + after).strip("-_/ ")


def shorten_names(names: Sequence[str]) -> dict[str, str]:
    """Maps each name to a unique short form, preferably by dropping the long names' prefix."""
    long = [name for name in dict.fromkeys(names) if len(name) > _MAX_LENGTH]
    if not long:
        return {name: name for name in names}
    common = os.path.commonprefix(long) if len(long) > 1 else ""  # noqa: RUF071 (not paths)
    prefix = re.sub(r"[^/_ -]*$", "", common)
    # A bare number says little, so the word before the number stays.
    last_word = re.search(r"[^/_ -]*[/_ -]$", prefix)
    start = last_word.start() if last_word and long[0][len(prefix) :][:1].isdigit() else len(prefix)
    if all(len(name) - start < _MAX_LENGTH for name in long):
        endings = {name: f"…{name[start:]}" for name in long}
    else:
        endings = {name: _keep_last_words(name) for name in long}
    for short_forms in (endings, {name: _elide_prefix_and_middle(name, prefix) for name in long}):
        result = {name: short_forms.get(name, name) for name in names}
        if len(set(result.values())) == len(result):
            return result
    return {name: name for name in names}


def _keep_last_words(name: str) -> str:
    """Shortens a long name to "…" and its end, cutting at a separator where possible."""
    cuts = (match.end() for match in re.finditer(r"[/_ -]", name[:-1]))
    cut = next((cut for cut in cuts if len(name) - cut < _MAX_LENGTH), len(name) - _MAX_LENGTH + 1)
    return f"…{name[cut:]}"


def _elide_prefix_and_middle(name: str, prefix: str) -> str:
    """Shortens a name by replacing the prefix, and the middle of a long rest, with "…"."""
    rest = name.removeprefix(prefix)
    if len(rest) > 32:
        rest = f"{rest[:16]}…{rest[-14:]}"
    return f"…{rest}" if prefix else rest
