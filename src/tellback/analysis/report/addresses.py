"""The page's own links. All that it shows is named in the part of its URL after the #."""

import re
from collections.abc import Sequence
from urllib.parse import urlencode

from tellback.results.task_run import TaskRun
from tellback.utils.plots import Link


def section_keys(fields: Sequence[Sequence[TaskRun]]) -> list[str]:
    """Named after their tasks, so that a link outlives the adding of other runs."""
    keys: list[str] = []
    for number, (first, *_) in enumerate(fields, 1):
        words = [first.benchmark.label(first.task, first.split), first.set_name, first.level]
        key = re.sub(r"\W+", "-", " ".join(filter(None, words))).strip("-")
        keys.append(f"{key}-{number}" if key in ("overview", "items", *keys) else key)
    return keys


def items_address(section: str, link: Link) -> str:
    view = {"at": "items", "task": section, "a": link.run, "verdict": link.verdict}
    view |= {f"group.{group}": label for group, label in link.groups.items()}
    return "#" + urlencode({name: own for name, own in view.items() if own}, errors="replace")
