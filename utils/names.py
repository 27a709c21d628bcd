"""Checkpoints' names: their natural order, the step in them, and short forms that still differ."""

import os
import re
from collections.abc import Sequence
from typing import Any

_STEP = re.compile(
    r"(?:(?<![a-z])(?:checkpoint|ckpt|(?:global_?)?steps?|iter(?:ation)?)[-_= ]?|^(?=[0-9]+$))"
    r"([0-9]{1,12})(k(?![a-z]))?(?![a-z0-9]|\.[0-9])",
    re.IGNORECASE,
)
_SHORT = 28


def natural(name: str) -> tuple[Any, ...]:
    """A sort key under which 80 comes before 900 and 1200."""
    from natsort import natsort_key

    return natsort_key(name.casefold())


def _last_step(name: str) -> re.Match[str] | None:
    found = [match for part in name.split("/") for match in _STEP.finditer(part)]
    return found[-1] if found else None


def step_in(name: str) -> int | None:
    """The step in a name such as checkpoint-80, global_step_80, iter_0000080 or step8k."""
    match = _last_step(name)
    return int(match[1]) * (1000 if match[2] else 1) if match else None


def series_of(name: str) -> str:
    """What the checkpoints of one training run share: the name without its step."""
    match = _last_step(name)
    if match is None:
        return ""
    return "".join(name.rpartition(match[0])[::2]).strip("-_/ ")


def shortened(names: Sequence[str]) -> dict[str, str]:
    """Long names without the start that they share, since they tend to differ at the end."""
    long = [name for name in dict.fromkeys(names) if len(name) > _SHORT]
    start = len(os.path.commonprefix(long)) if long[1:] else 0  # noqa: RUF071 (not paths)
    head = len(re.sub(r"[^/_ -]*$", "", long[0][:start])) if long else 0

    # A bare number says little, so the word before it stays.
    before = re.search(r"[^/_ -]*[/_ -]$", long[0][:head]) if long else None
    kept = before.start() if before and long[0][head : head + 1].isdigit() else head
    fits = all(len(name) - kept < _SHORT for name in long)

    def end_only(name: str) -> str:
        return f"…{name[kept:]}" if fits else tail(name, _SHORT)

    def tail(name: str, length: int) -> str:
        cuts = (m.end() for m in re.finditer(r"[/_ -]", name[:-1]))
        cut = next((cut for cut in cuts if len(name) - cut < length), len(name) - length + 1)
        return f"…{name[cut:]}" if len(name) > length else name

    def both_ends(name: str) -> str:
        rest = name[head:]
        return "…" * bool(head) + (f"{rest[:16]}…{rest[-14:]}" if len(rest) > 32 else rest)

    for shorten in (end_only, both_ends):
        short = {name: shorten(name) if name in long else name for name in names}
        if len(set(short.values())) == len(short):
            return short
    return {name: name for name in names}
