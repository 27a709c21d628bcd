"""Results sent to Weights & Biases, through the harness's own logger."""

import logging
import shlex
import sys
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
Checkpoints = Sequence[Sequence[TaskRun]]


@dataclass(frozen=True)
class WandbLog:
    args: Mapping[str, Any]
    with_samples: bool

    def __post_init__(self) -> None:
        if find_spec("wandb") is None:
            raise InputError("--wandb_args needs the package wandb. Install it.")
        import wandb

        known = {*signature(wandb.init).parameters, "step"}
        for name in self.args.keys() - known:
            raise unknown_name_error("name in --wandb_args:", name, known)

    def send(self, checkpoints: Checkpoints) -> list[Note]:
        """The scores are saved by now, so a failure only gives a warning to pass on."""
        try:
            self._send(
                [
                    [run for run in runs if not (run.record.control_of or _is_train(run, runs))]
                    for runs in checkpoints
                ]
            )
        except Exception as error:  # the client's errors share no base class
            failure = redact(
                f"Logging to Weights & Biases failed ({type(error).__name__}: {error})"
            )
            logger.warning("%s", failure)
            return [warning(f"{failure}. Run the same command again to send the stored results.")]
        return []

    def _send(self, checkpoints: Checkpoints) -> None:
        """The checkpoints of one training run make a curve. Others get a run each."""
        import wandb

        by_first = {runs[0]: runs for runs in checkpoints}
        curves = list(group_by_training_run(list(by_first)).values())
        is_curve = len(curves) == 1 and len({run.step for run in curves[0]}) == len(by_first)
        if wandb.run is not None and (len(by_first) == 1 or not is_curve):  # the caller's own run
            for runs in checkpoints:
                self._log(runs, {}, prefix=f"{runs[0].name}: " * (len(by_first) > 1))
        elif is_curve:
            self._in_a_run([by_first[first] for first in curves[0]], {})
        else:
            for runs in checkpoints:
                name = " ".join(filter(None, [self.args.get("name"), runs[0].name]))
                self._in_a_run([runs], {"name": name} if len(by_first) > 1 else {})

    def _in_a_run(self, checkpoints: Checkpoints, args: Mapping[str, Any]) -> None:
        import wandb

        is_ours = wandb.run is None
        try:
            for runs in checkpoints:
                has_step = runs[0].step is not None and (
                    len(checkpoints) > 1 or "step" not in self.args
                )
                self._log(runs, {**args, "step": runs[0].step} if has_step else args)
        finally:
            if is_ours:
                wandb.finish()

    def _log(self, runs: Sequence[TaskRun], args: Mapping[str, Any], prefix: str = "") -> None:
        from lm_eval.loggers import WandbLogger

        results: dict[str, Any] = {key: {} for key in _BY_TASK}
        samples = {}
        for run in runs:
            name = prefix.replace("/", "__") + run.record.label
            logged = read_json(run.record.file("results") or run.record.samples)
            for key in _BY_TASK:
                results[key][name] = logged[key][run.task]
            results["config"] = {**logged["config"], "checkpoint": run.name} | results.get(
                "config", {}
            )
            if self.with_samples:
                samples[name] = _as_the_harness_holds(run, logged["configs"][run.task])
        with _as_if_started_by(runs[0].record.command):
            harness = WandbLogger({**self.args, **args})
        harness.run.config.update(
            {"task_configs": results["configs"], "cli_configs": results["config"]},
            allow_val_change=True,
        )
        harness.post_init(results)
        harness.log_eval_result()
        if self.with_samples:
            harness.log_eval_samples(samples)


@contextmanager
def _as_if_started_by(command: str | None) -> Iterator[None]:
    """A new run uploads the process's arguments, and only the recorded ones are free of keys."""
    typed = sys.argv
    sys.argv = [*typed[:1], *shlex.split(command or "")[1:]]
    try:
        yield
    finally:
        sys.argv = typed


def _is_train(run: TaskRun, others: Sequence[TaskRun]) -> bool:
    is_preparatory = run.split in run.benchmark.preparatory_splits
    return is_preparatory and any(o.task == run.task and o is not run for o in others)


def _as_the_harness_holds(run: TaskRun, config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Every row with its prompts, and with every metric."""
    absent = dict.fromkeys(listed["metric"] for listed in config["metric_list"])
    rows, first_rows = [], dict[int, dict[str, Any]]()
    for _, row in read_json_lines(run.record.samples):
        first = first_rows.setdefault(row["doc_id"], row)
        arguments = [list(request.values()) for request in first["arguments"].values()]
        rows.append(absent | row | {"doc": first["doc"], "arguments": arguments})
    return rows
