"""Finds the logs of lm-eval and lmms-eval, and reads their results files."""

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from more_itertools import always_iterable, first, flatten, map_reduce
from pydantic import BaseModel, Field, ValidationError

from tellback.models.record import ModelRecord, get_model_name
from tellback.results.folder import INDEX
from tellback.results.record import Version
from tellback.utils.arguments import parse_arguments_unchecked
from tellback.utils.errors import InputError, join_few
from tellback.utils.files.text import read_json, read_json_lines
from tellback.utils.names import natural_sort_key

logger = logging.getLogger(__name__)

LM_EVAL, LMMS_EVAL = "lm-eval", "lmms-eval"
_ISO_DATE = r"(?P<date>\d{4}-\d\d-\d\dT[\d.-]+)"
_FILE_NAMES = [
    (LM_EVAL, re.compile(rf"samples_(?P<task>.+)_{_ISO_DATE}\.jsonl")),
    (LM_EVAL, re.compile(rf".*_{_ISO_DATE}\.json")),
    (LMMS_EVAL, re.compile(r"(?P<date>\d[\dT_.:-]*)_samples_(?P<task>.+)\.jsonl")),
    (LMMS_EVAL, re.compile(r"(?P<date>\d[\dT_.:-]*)_results\.json")),
]
_STDERR = re.compile(r"_stderr(?:_clt|_clustered)?$")


class MetricKey(NamedTuple):
    metric: str
    filter: str


@dataclass(frozen=True)
class TaskLog:
    """One task's samples file, with what the results file says about the task."""

    name: str
    samples: Path
    config: Mapping[str, Any]
    version: Version
    figures: Mapping[MetricKey, float]
    filters: Sequence[str]  # in the order in which the tool logged them
    count: int | None  # of the items that ran
    total: int | None  # of the items in the set


@dataclass(frozen=True)
class ExternalResult:
    """One checkpoint's result on a task, or on a group of tasks that has figures of its own."""

    tool: str
    name: str
    model: ModelRecord
    figures: Mapping[MetricKey, float]
    higher_is_better: Mapping[str, bool | None]
    logs: Sequence[TaskLog]  # one, unless this is a group
    is_group: bool
    system_instruction: str | None
    fewshot_seed: int | None
    # The model arguments that were different in earlier runs, which this one replaces.
    changed_arguments: frozenset[str] = frozenset()

    @property
    def folder(self) -> Path:
        return self.logs[0].samples.parent

    @property
    def checkpoint(self) -> str:
        """The model's name, with any subfolder, file or revision that was loaded from it."""
        args = self.model.args
        parts = [self.model.name, args.get("subfolder"), args.get("gguf_file")]
        name = "/".join(str(part) for part in parts if part)
        return name if args.get("revision") in (None, "main") else f"{name}@{args['revision']}"


class _Command(BaseModel):
    model: object = None
    model_args: str | dict[str, Any] | None = None
    model_sha: str | None = None
    offset: int | None = None
    fewshot_seed: int | None = None


class _ResultsFile(BaseModel):
    """The keys that tellback reads from a results file. The dictionaries are keyed by task name."""

    results: dict[str, dict[str, Any]]
    configs: dict[str, dict[str, Any]] = {}
    group_subtasks: dict[str, list[str]] = {}
    versions: dict[str, Version] = {}
    higher_is_better: dict[str, dict[str, bool | None]] = {}
    counts: dict[str, dict[str, int]] = Field(default={}, alias="n-samples")
    config: _Command = _Command()
    model_name: str | None = None
    system_instruction: str | None = None
    chat_template: str | None = None


class _LogFile(NamedTuple):
    path: Path
    tool: str
    date: str
    task: str | None  # None for a results file


def is_external_file(path: Path) -> bool:
    """Returns whether this is a results or samples file of a task from outside tellback."""
    file = _parse_file_name(path) if path.is_file() else None
    return file is not None and not _is_tellback_file(file)


def find_external_results(path: Path) -> list[ExternalResult]:
    """Returns the results in a samples file, in a results file, or anywhere below a folder.

    If a folder has several runs of the same task and checkpoint, only the latest is returned.
    """
    if path.is_file():
        return _read_named_file(path)
    files = filter(None, map(_parse_file_name, sorted(path.rglob("*.json*"))))
    calls = map_reduce(files, lambda file: (file.path.parent, file.date))
    latest: dict[tuple[object, ...], ExternalResult] = {}
    for folder, date in sorted(calls, key=lambda key: (natural_sort_key(str(key[0])), key[1])):
        for result in _read_call(calls[folder, date]):
            key = folder, result.checkpoint, result.tool, result.name
            if key in latest:
                older = latest[key].logs[0].samples
                logger.warning("%s is left out, because its folder has a later run of it.", older)
                changed = _find_changed_arguments(latest[key], result)
                result = replace(result, changed_arguments=changed)
            latest[key] = result
    return list(latest.values())


def _find_changed_arguments(older: ExternalResult, newer: ExternalResult) -> frozenset[str]:
    """Returns the model arguments in which a run differs from any of the runs that it replaces."""
    old, new = older.model.args, newer.model.args
    changed = {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
    return older.changed_arguments | changed


def _parse_file_name(path: Path) -> _LogFile | None:
    """Returns the tool, date and task in a log file's name, or None for any other file."""
    for tool, pattern in _FILE_NAMES:
        if match := pattern.fullmatch(path.name):
            return _LogFile(path, tool, match["date"], match.groupdict().get("task"))
    return None


def _is_tellback_file(file: _LogFile) -> bool:
    """Returns whether a file lies in a run folder, or holds the samples of a tellback task."""
    if (file.path.parent / INDEX).exists() and file.tool == LM_EVAL:
        return True
    _, row = first(read_json_lines(file.path), (0, None)) if file.task else (0, None)
    return isinstance(row, dict) and isinstance(row.get("doc"), dict) and "tellback" in row["doc"]


def _read_named_file(path: Path) -> list[ExternalResult]:
    """Returns the result in one samples file, or all the results in one results file."""
    if not is_external_file(path):
        return []
    named = _parse_file_name(path)
    assert named
    beside = filter(None, map(_parse_file_name, sorted(path.parent.iterdir())))
    files = [file for file in beside if file.date == named.date]
    results = [file for file in files if file.task is None]
    if not results:
        raise InputError(_describe_missing_results(named))
    return _read_call(files, named.task)


def _describe_missing_results(samples: _LogFile) -> str:
    return (
        f"{samples.path}: has no results file of the same date beside it. Copy that file too, "
        "since it has the model's name and the task's figures."
    )


def _read_call(files: Sequence[_LogFile], only_task: str | None = None) -> list[ExternalResult]:
    """Returns the results of one call of a tool, from the files that it wrote."""
    external = [file for file in files if not _is_tellback_file(file)]
    samples = {file.task: file for file in external if file.task}
    results_file = next((file for file in external if file.task is None), None)
    if results_file is None:
        if samples:
            logger.warning("%s", _describe_missing_results(first(samples.values())))
        return []
    content = _read_results_file(results_file.path)
    logged = {file.task for file in files}
    if unlogged := [name for name in content.configs if name not in logged and not only_task]:
        logger.warning(
            "%s: there is no samples file for %s, which is left out. Run it with --log_samples.",
            *(results_file.path, join_few(unlogged)),
        )
    logs = {
        name: _build_task_log(content, name, samples[name].path)
        for name in content.results
        if name in samples and only_task in (None, name)
    }
    if not logs:
        return []
    return list(_list_results(content, results_file, logs))


def _read_results_file(path: Path) -> _ResultsFile:
    try:
        return _ResultsFile.model_validate(read_json(path))
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"])) or "results"
        raise InputError(
            f"{path}: is not a results file of lm-eval or lmms-eval, because its key '{key}' is "
            "missing or invalid. Move it out of this folder, or restore it."
        ) from None


def _list_results(
    content: _ResultsFile, file: _LogFile, logs: Mapping[str, TaskLog]
) -> Iterator[ExternalResult]:
    """Yields a result for each outermost group that has figures, and for each other task."""
    model = _build_model_record(content, file)
    members = {name: _list_members(content, name) for name in content.results}
    groups = {
        name: tasks
        for name, tasks in members.items()
        if name not in logs and set(tasks) <= logs.keys() and _read_figures(content, name)
    }
    inner = set(flatten(_list_descendants(content, name) for name in groups))
    for name, tasks in members.items():
        if name in inner or not (name in groups or name in logs):
            continue
        if not (figures := _read_figures(content, name)):
            logger.warning("%s: %s has no score, and is left out.", file.path, name)
            continue
        directions: dict[str, bool | None] = {}
        for task in [*tasks, name]:
            directions |= content.higher_is_better.get(task, {})
        yield ExternalResult(
            tool=file.tool,
            name=name,
            model=model,
            figures=figures,
            higher_is_better=directions,
            logs=[logs[task] for task in sorted(tasks)],
            is_group=name in groups,
            system_instruction=content.system_instruction,
            fewshot_seed=content.config.fewshot_seed,
        )


def _list_descendants(content: _ResultsFile, group: str) -> list[str]:
    """Returns the names of the groups and tasks in a group, at any depth."""
    found: dict[str, None] = {}
    waiting = [group]
    while waiting:
        children = content.group_subtasks.get(waiting.pop(), [])
        waiting += (name for name in children if name not in found)
        found |= dict.fromkeys(children)
    return [name for name in found if name != group]


def _list_members(content: _ResultsFile, name: str) -> list[str]:
    """Returns the tasks in a group, or the name itself if it is a task."""
    descendants = _list_descendants(content, name)
    return [task for task in descendants if not content.group_subtasks.get(task)] or [name]


def _read_figures(content: _ResultsFile, task: str) -> dict[MetricKey, float]:
    """Returns a task's numeric metrics. It skips standard errors, and values such as the None that
    a task reports when it only writes a submission file."""
    figures = {}
    for key, value in content.results[task].items():
        metric, comma, filter_name = key.rpartition(",")
        is_number = isinstance(value, int | float) and math.isfinite(value)
        if comma and is_number and not _STDERR.search(metric):
            figures[MetricKey(metric, filter_name)] = float(value)
    return figures


def _build_task_log(content: _ResultsFile, name: str, samples: Path) -> TaskLog:
    config, counts = content.configs.get(name, {}), content.counts.get(name, {})
    # lmms-eval gives the version "Yaml" for most tasks, whose metadata has the real one.
    metadata = always_iterable(config.get("metadata"), base_type=dict)
    versions = (entry["version"] for entry in metadata if "version" in entry)
    count, total = counts.get("effective"), counts.get("original")
    if count and total and content.config.offset:
        count = min(count, total - content.config.offset)
    keys = (key.rpartition(",") for key in content.results[name])
    return TaskLog(
        name=name,
        samples=samples,
        config=config,
        version=first(versions, content.versions.get(name)),
        figures=_read_figures(content, name),
        filters=list(dict.fromkeys(filter_name for _, comma, filter_name in keys if comma)),
        count=count,
        total=total,
    )


def _build_model_record(content: _ResultsFile, file: _LogFile) -> ModelRecord:
    """Builds the model's record. If the log has no model name, the folder's name is used."""
    command = content.config
    try:
        args = parse_arguments_unchecked(command.model_args, "model_args")
    except InputError:  # a value with a comma, which only some backends accept
        args = {}
    # For a LoRA adapter on vLLM, `model_name` is the base model, so prefer the arguments.
    name = args.get("delta") or get_model_name(args) or content.model_name
    return ModelRecord(
        name=str(name or file.path.resolve().parent.name),
        backend=command.model if isinstance(command.model, str) else None,
        args=args,
        has_chat_template=file.tool == LMMS_EVAL or content.chat_template is not None,
        revisions={"pretrained": command.model_sha} if command.model_sha else {},
    )
