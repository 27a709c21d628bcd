"""The tasks of a caption score's controls, each derived from the task that it stands beside."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from tellback.harness.task_file import TASKS_FOLDER, merge_task_config, read_task_files
from tellback.tasks.definition import CONTROLS, TaskDefinition

CONTROL_OPTIONS = (*CONTROLS, "word_limits")
_WORD_LIMIT = re.compile(r"([1-9][0-9]*)_words")


def parse_word_limit(control: str | None) -> int | None:
    """The length to which this control cuts each caption."""
    return int(found[1]) if (found := _WORD_LIMIT.fullmatch(control or "")) else None


def list_requested_controls(task: TaskDefinition, options: Mapping[str, Any]) -> list[str]:
    """The names of the controls that these options ask of the task."""
    is_offered = task.is_for_reader and task.captioning and not task.control
    limits = (options.get("word_limits") or []) if is_offered else []
    return [*filter(options.get, task.controls), *(f"{count}_words" for count in limits)]


@cache
def derive_control_task(task: TaskDefinition, name: str) -> TaskDefinition:
    """A control changes what the reader's first stage is given. Any later stage follows it."""
    earlier, keys = task.earlier, {"task": f"{task.name}_{name}", "control": name}
    assert earlier
    if earlier.is_for_reader and (parse_word_limit(name) or name in earlier.controls):
        earlier = derive_control_task(earlier, name)
    if not (earlier.control or parse_word_limit(name)):
        return _without_a_caption(task, name, keys)
    config = {**task.config, **keys, "reads": earlier.name, "controls": None}
    return TaskDefinition(config, task.files, earlier)


def _without_a_caption(task: TaskDefinition, name: str, keys: Mapping[str, str]) -> TaskDefinition:
    """Lays the control's file over the task. `direct` shows the captioning's media."""
    beside = (file.path.with_name(f"{name}.yml") for file in reversed(task.files))
    files = read_task_files(next(filter(Path.is_file, beside), TASKS_FOLDER / f"{name}.yml"))
    metric, _, filter_name = str(task.config.get("headline") or "").partition(",")
    own = merge_task_config(files)
    filter_name = "" if "filter_list" in own else filter_name
    fixed = {"reads": None, "headline": f"{own.get('headline', metric)},{filter_name}"}
    if name == "direct":
        shown = task.chain[0].config.get("doc_to_image")
        fixed |= {"answered_by": "model", "doc_to_image": shown}
    return task.overlaid(files, **{"answered_by": "reader", **keys, **fixed})
