"""Sends results to Weights & Biases, through the harness's own logger."""

import logging
import shlex
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from inspect import signature
from typing import Any

from tellback.analysis.grouping import group_by_training_run
from tellback.results.notes import Note, warning
from tellback.tasks.benchmark import TaskRun
from tellback.utils.errors import InputError, unknown_name_error
from tellback.utils.files.text import read_json, read_json_lines
from tellback.utils.secrets import redact

logger = logging.getLogger(__name__)

_BY_TASK = ("results", "configs", "versions", "n-shot", "higher_is_better", "n-samples")
Checkpoints = Sequence[Sequence[TaskRun]]  # the runs of each checkpoint


@dataclass(frozen=True)
class WandbLog:
    args: Mapping[str, Any]
    with_samples: bool

    def __post_init__(self) -> None:
        """Raises if wandb is not installed, or if --wandb_args has an unknown name."""
        if find_spec("wandb") is None:
            raise InputError("--wandb_args needs the package wandb. Install it.")
        import wandb

        known = {*signature(wandb.init).parameters, "step"}
        if unknown := self.args.keys() - known:
            raise unknown_name_error("name in --wandb_args:", min(unknown), known)

    def send(self, checkpoints: Checkpoints) -> list[Note]:
        """Uploads the results. They are saved already, so a failure only returns a warning."""
        try:
            self._log_all([_select_main_runs(runs) for runs in checkpoints])
        except Exception as error:  # the client's errors share no base class
            cause = redact(f"{type(error).__name__}: {error}")
            failure = f"Logging to Weights & Biases failed ({cause})"
            logger.warning("%s", failure)
            return [warning(f"{failure}. Run the same command again to send the stored results.")]
        return []

    def _log_all(self, checkpoints: Checkpoints) -> None:
        """Logs the checkpoints of one training run as a curve, and others as a W&B run each."""
        import wandb

        by_first = {runs[0]: runs for runs in checkpoints}
        curves = list(group_by_training_run(list(by_first)).values())
        is_curve = len(curves) == 1 and len({run.step for run in curves[0]}) == len(by_first)
        has_several = len(by_first) > 1
        if wandb.run is not None and not (has_several and is_curve):  # the caller's own W&B run
            for runs in checkpoints:
                self._log_checkpoint(runs, {}, prefix=f"{runs[0].name}: " if has_several else "")
        elif is_curve:
            self._log_as_one_run([by_first[first] for first in curves[0]], {})
        else:
            for runs in checkpoints:
                name = " ".join(filter(None, [self.args.get("name"), runs[0].name]))
                self._log_as_one_run([runs], {"name": name} if has_several else {})

    def _log_as_one_run(self, checkpoints: Checkpoints, args: Mapping[str, Any]) -> None:
        """Logs checkpoints at their training steps, and finishes the W&B run if it is new."""
        import wandb

        is_new_run = wandb.run is None
        uses_steps = len(checkpoints) > 1 or "step" not in self.args
        try:
            for runs in checkpoints:
                has_step = uses_steps and runs[0].step is not None
                self._log_checkpoint(runs, {**args, "step": runs[0].step} if has_step else args)
        finally:
            if is_new_run:
                wandb.finish()

    def _log_checkpoint(
        self, runs: Sequence[TaskRun], args: Mapping[str, Any], prefix: str = ""
    ) -> None:
        """Uploads a checkpoint's metrics, settings and any samples with lm-eval's W&B logger."""
        from lm_eval.loggers import WandbLogger

        results: dict[str, Any] = {key: {} for key in _BY_TASK}
        samples = {}
        for run in runs:
            name = prefix.replace("/", "__") + run.record.label
            logged = read_json(run.record.file("results") or run.record.samples)
            for key in _BY_TASK:
                results[key][name] = logged[key][run.task]
            config = {**logged["config"], "checkpoint": run.name}
            results["config"] = config | results.get("config", {})
            if self.with_samples:
                samples[name] = _read_harness_samples(run, logged["configs"][run.task])
        with _replace_argv(runs[0].record.command):
            harness = WandbLogger({**self.args, **args})
        configs = {"task_configs": results["configs"], "cli_configs": results["config"]}
        harness.run.config.update(configs, allow_val_change=True)
        harness.post_init(results)
        harness.log_eval_result()
        if self.with_samples:
            harness.log_eval_samples(samples)


@contextmanager
def _replace_argv(command: str | None) -> Iterator[None]:
    """Sets `sys.argv`, which W&B uploads, to the recorded command, which has no API keys."""
    original = sys.argv
    sys.argv = [*original[:1], *shlex.split(command or "")[1:]]
    try:
        yield
    finally:
        sys.argv = original


def _select_main_runs(runs: Sequence[TaskRun]) -> list[TaskRun]:
    """Drops controls, and runs on a preparatory split such as train if the task has another run."""
    counts = Counter(run.task for run in runs)
    return [
        run
        for run in runs
        if not run.record.control_of
        and (counts[run.task] == 1 or run.split not in run.benchmark.preparatory_splits)
    ]


def _read_harness_samples(run: TaskRun, config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Reads a run's samples as the harness's logger needs them, with all prompts and metrics."""
    blank_metrics = dict.fromkeys(entry["metric"] for entry in config["metric_list"])
    rows, first_rows = [], dict[int, dict[str, Any]]()
    for _, row in read_json_lines(run.record.samples):
        first = first_rows.setdefault(row["doc_id"], row)
        arguments = [list(request.values()) for request in first["arguments"].values()]
        rows.append(blank_metrics | row | {"doc": first["doc"], "arguments": arguments})
    return rows
