"""Derives the task of a control, such as `blind`, from the task that it is a control for."""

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
    """Returns the N of a control named "N_words", or None for any other name."""
    return int(match[1]) if (match := _WORD_LIMIT.fullmatch(control or "")) else None


def list_requested_controls(task: TaskDefinition, options: Mapping[str, Any]) -> list[str]:
    """Returns the names of the baselines that the options turn on, such as blind or 50_words."""
    is_offered = task.is_for_reader and task.captioning and not task.control
    limits = (options.get("word_limits") or []) if is_offered else []
    return [*filter(options.get, task.controls), *(f"{count}_words" for count in limits)]


@cache
def derive_control_task(task: TaskDefinition, name: str) -> TaskDefinition:
    """Builds a baseline variant of a task, whose captions are withheld, replaced or shortened."""
    earlier, keys = task.earlier, {"task": f"{task.name}_{name}", "control": name}
    assert earlier
    if earlier.is_for_reader and (parse_word_limit(name) or name in earlier.controls):
        earlier = derive_control_task(earlier, name)
    if not (earlier.control or parse_word_limit(name)):
        return _derive_captionless_task(task, name, keys)
    config = {**task.config, **keys, "reads": earlier.name, "controls": None}
    return TaskDefinition(config, task.files, earlier)


def _derive_captionless_task(
    task: TaskDefinition, name: str, keys: Mapping[str, str]
) -> TaskDefinition:
    """Overlays blind.yml or direct.yml on the task. `direct` shows the captioner's media."""
    candidates = (file.path.with_name(f"{name}.yml") for file in reversed(task.files))
    files = read_task_files(next(filter(Path.is_file, candidates), TASKS_FOLDER / f"{name}.yml"))
    metric, _, filter_name = str(task.config.get("headline") or "").partition(",")
    config = merge_task_config(files)
    filter_name = "" if "filter_list" in config else filter_name
    fixed = {"reads": None, "headline": f"{config.get('headline', metric)},{filter_name}"}
    if name == "direct":
        doc_to_image = task.chain[0].config.get("doc_to_image")
        fixed |= {"answered_by": "model", "doc_to_image": doc_to_image}
    return task.with_overlay(files, **{"answered_by": "reader", **keys, **fixed})
