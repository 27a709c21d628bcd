"""Finished results, from run folders or from the stock `lm_eval --log_samples`."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tellback.runs.folder import INDEX, RunFolder
from tellback.tasks.benchmark import Benchmark, benchmark_of
from tellback.tasks.definition import task_files
from tellback.tasks.saved import Saved, read_saved
from tellback.tasks.scored import Scored
from tellback.utils.arguments import parse_arguments
from tellback.utils.errors import InputError
from tellback.utils.secrets import without_secrets
from tellback.utils.text import read_json

logger = logging.getLogger(__name__)

_SAMPLES_NAME = re.compile(r"samples_(?P<task>\w+?)_(?P<date>\d{4}-.+)\.jsonl")


@dataclass
class Finished:
    """One task's result."""

    name: str
    samples: Path
    entry: dict[str, Any]  # as in run.json, as far as a stock run recorded it
    folder: RunFolder | None = None
    notes: list[str] = field(default_factory=list)

    @cached_property
    def saved(self) -> Saved:
        saved = read_saved(self.samples, "response")
        if saved.docs is None:
            raise InputError(f"{self.samples}: is no samples file. Give a run folder or one.")
        return saved

    @property
    def task(self) -> str:
        return str(self.entry.get("task") or self.saved.task_name)

    @cached_property
    def benchmark(self) -> Benchmark:
        return benchmark_of(self.task)

    @cached_property
    def scored(self) -> Scored:
        return Scored(self.benchmark.task(self.task), self.saved.docs or [], self.saved.replies)

    @property
    def kind(self) -> tuple[str, str | None]:
        """Results of one kind can stand side by side."""
        return self.task, self.scored.docs[0].get("split")

    def sibling(self, kind: str) -> Path | None:
        """Another of this result's files, such as its calibration."""
        name = self.entry.get("files", {}).get(kind)
        return self.samples.with_name(Path(name).name) if name else None


def load_runs(paths: Sequence[Path]) -> list[list[Finished]]:
    """The results of each run. A folder of several checkpoints' runs counts as all of them."""
    runs = [run for path in paths for run in _runs_at(path)]
    names = Counter(run[0].name for run in runs)
    for run in runs:
        place = run[0].samples.parent
        run_name = run[0].name if names[run[0].name] == 1 else place.resolve().name
        for result in run:
            result.name = run_name
    names = Counter(run[0].name for run in runs)
    for number, run in enumerate(runs, 1):
        for result in run if names[run[0].name] > 1 else []:
            result.name += f" ({number})"
    return runs


def _runs_at(path: Path) -> list[list[Finished]]:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder. Give a run's --output_path.")
    if path.is_file():
        return [[_stock_result(path)]]
    if indexes := list(path.glob(INDEX)) or sorted(path.glob(f"*/{INDEX}")):
        runs = [_folder_results(RunFolder(index.parent)) for index in indexes]
        if not any(runs):
            raise InputError(f"{path}: has no complete score. Run its command again to finish.")
        return [run for run in runs if run]
    latest: dict[Path, dict[str, Path]] = {}
    for samples in sorted(path.rglob("samples_*.jsonl")):
        named = _SAMPLES_NAME.fullmatch(samples.name)
        if named and named["task"] in task_files() and _is_scored(named["task"]):
            latest.setdefault(samples.parent, {})[named["task"]] = samples
    if not latest:
        raise InputError(f"{path}: holds no scored run. Under lm_eval, add --log_samples.")
    return [[_stock_result(samples) for samples in own.values()] for own in latest.values()]


def _is_scored(task: str) -> bool:
    return task in benchmark_of(task).tasks


def _folder_results(folder: RunFolder) -> list[Finished]:
    results = []
    for label in folder.labels():
        entry = folder.tasks[label]
        if entry["status"] != "complete":
            logger.warning("%s: %s is incomplete, and is left out.", folder.path, label)
        elif _is_scored(entry["task"]):
            name = entry.get("name") or _tested_model(entry)
            samples = folder.file(label, "samples")
            results.append(Finished(name, samples, entry, folder, list(entry["notes"])))
    return results


def _tested_model(entry: dict[str, Any]) -> str:
    if "captioner" in entry:
        return str(entry["captioner"]["name"])
    captions = entry.get("options", {}).get("captions")
    return Path(captions).stem if captions else str(entry["model"]["name"])


def _stock_result(samples: Path) -> Finished:
    named = _SAMPLES_NAME.fullmatch(samples.name)
    beside = sorted(samples.parent.glob(f"*_{named['date']}.json")) if named else []
    entry: dict[str, Any] = {}
    if named and beside:
        results = read_json(beside[0])
        config, arguments = results["configs"][named["task"]], results["config"]["model_args"]
        revision = results["config"].get("model_sha")
        entry = {
            "task": named["task"],
            "options": config["metadata"].get("tellback", {}),
            "generation_kwargs": config["generation_kwargs"],
            "system_instruction": results.get("system_instruction"),
            "model": {
                "name": results.get("model_name") or samples.parent.name,
                "revisions": {"pretrained": revision} if revision else {},
                "args": without_secrets(parse_arguments(arguments, "model_args")),
                "parameters": results["config"].get("model_num_parameters"),
            },
        }
    result = Finished(_tested_model(entry) if entry else samples.stem, samples, entry)
    if not _is_scored(result.task):
        raise InputError(f"{samples}: holds captions, not scores. Give the reader's samples.")
    return result
