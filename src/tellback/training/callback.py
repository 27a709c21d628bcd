"""Runs benchmarks on the live model each time that a transformers Trainer saves it."""

import inspect
import logging
import random
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from more_itertools import always_iterable
from torch import distributed
from transformers import Trainer, TrainerCallback

from tellback.commands.analyse import report
from tellback.commands.run import run
from tellback.models.reply import Batch
from tellback.results.folder import find_report_path, find_run_folders
from tellback.runner.result import Result
from tellback.utils.arguments import parse_arguments
from tellback.utils.errors import InputError, TellbackError, unknown_name_error
from tellback.utils.secrets import redact
from tellback.workers.job import Job

logger = logging.getLogger(__name__)

_RANK_TIMEOUT = timedelta(days=7)  # the trainer's own process group gives up far sooner
_RESERVED_SETTINGS = {"benchmark", "model", "models", "captions", "workers", "ray_address"}
Logs = dict[str, float]


class BenchmarkCallback(TrainerCallback):
    """Runs benchmarks at each save. Add it with `trainer.add_callback`.

    The `settings` are the keywords of `tellback.run`. The first rank runs the benchmarks, and the
    others wait for it. Each save gets a run folder in `output_path`, which by default is `tellback`
    in the trainer's `output_dir`.
    """

    def __init__(
        self,
        trainer: Any,
        benchmark: str | Sequence[str],
        *,
        output_path: str | Path | None = None,
        **settings: Any,
    ) -> None:
        """Checks the trainer's type and the settings' names, and chooses the output folder."""
        if not isinstance(trainer, Trainer):
            raise InputError(
                "BenchmarkCallback takes the trainer first, so that it can use its loggers: "
                "trainer.add_callback(BenchmarkCallback(trainer, BENCHMARK, …))."
            )
        known = inspect.signature(run).parameters.keys() - _RESERVED_SETTINGS
        if unknown_names := settings.keys() - known:
            raise unknown_name_error("setting of BenchmarkCallback:", min(unknown_names), known)
        self._trainer, self._benchmark = trainer, benchmark
        self.folder = Path(output_path or Path(trainer.args.output_dir, "tellback")).expanduser()
        self._writes_report = settings.pop("report", True)
        self._model_args = parse_arguments(settings.pop("model_args", None), "model_args")
        self._settings = settings
        self._group: Any = None
        self.failed: dict[int, str] = {}  # the error message of each step that has no scores

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Validates the settings, so that a mistake stops training before the first step."""
        if self._trainer.is_fsdp_enabled or _is_zero_3(self._trainer):
            raise InputError(
                "BenchmarkCallback needs the whole model on one rank, which FSDP and ZeRO-3 do not "
                "keep. Run `tellback run` on the saved checkpoints instead."
            )
        if distributed.is_available() and distributed.is_initialized():
            self._group = distributed.new_group(backend="gloo", timeout=_RANK_TIMEOUT)
        if isinstance(problem := self._run_on_first_rank(state, self._validate_settings), str):
            raise InputError(problem)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Runs the benchmarks and logs their scores. A failure only logs a warning."""
        step = state.global_step
        logs = self._run_on_first_rank(state, lambda: self._evaluate(step))
        if isinstance(logs, str):
            self.failed[step] = logs
            if state.is_world_process_zero:
                logger.warning("Step %d has no scores, and training goes on: %s", step, logs)
        else:
            # A subclass's own `log` would also flush the training metrics that it has gathered.
            Trainer.log(self._trainer, logs)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Closes the callback's process group, and writes the report of all the saves."""
        if self._group is not None:  # or its threads may abort a process that ends just after
            distributed.destroy_process_group(self._group)
            self._group = None
        if self._writes_report and find_run_folders(self.folder) and state.is_world_process_zero:
            include_path = self._settings.get("include_path")
            try:
                with _preserve_random_states():
                    report(
                        self.folder,
                        output_path=find_report_path(self.folder),
                        include_path=include_path,
                    )
            except (TellbackError, OSError) as error:
                logger.warning("No report was written: %s", error)

    def _run_on_first_rank(self, state: Any, work: Callable[[], Logs]) -> Logs | str:
        """Runs `work` on the first rank, and returns its logs or its error message on every
        rank."""
        outcome: list[Logs | str] = [{}]
        if state.is_world_process_zero:
            try:
                with _preserve_random_states():
                    outcome = [work()]
            except Exception as error:
                kind = "" if isinstance(error, TellbackError) else f"{type(error).__name__}: "
                outcome = [redact(f"{kind}{error}")]
        if self._group is not None:
            distributed.broadcast_object_list(outcome, src=0, group=self._group)
        return outcome[0]

    def _validate_settings(self) -> Logs:
        """Saves a copy of the processor, and starts a run that stops before its first request."""
        processor = self._model_args.get("processor", self._trainer.processing_class)
        if hasattr(processor, "image_processor"):
            # A copy on disk takes `processor_args`, and leaves the trainer's own untouched.
            processor.save_pretrained(saved := self.folder.absolute() / ".processor")
            self._model_args["processor"] = str(saved)
        with suppress(_DryRunDoneError):
            self._run_benchmarks("the model in training", workers=_DryRunWorker())
        return {}

    def _evaluate(self, step: int) -> Logs:
        """Runs the benchmarks into this step's run folder, and returns the scores to log."""
        results = self._run_benchmarks(name := f"checkpoint-{step}", output_path=self.folder / name)
        for note in (note for result in results for note in result["typed_notes"]):
            if note["level"] == "warning":
                logger.warning("Step %d: %s", step, note["text"])
        return {
            key: value for result in results for key, value in _list_log_entries(result, results)
        }

    def _run_benchmarks(self, name: str, **overrides: Any) -> list[Result]:
        """Runs the benchmarks on the trainer's model under this name, and returns a result per
        task."""
        model = {"model": self._trainer.model, "model_args": self._model_args | {"model": name}}
        output: Any = run(self._benchmark, report=False, **model, **self._settings, **overrides)
        results = output.get("runs", output) if isinstance(output, dict) else output
        return list(always_iterable(results, dict))


class _DryRunDoneError(TellbackError):
    """Stops a run that has passed all its checks, before it sends a request."""


class _DryRunWorker:
    """A worker that ends a run at its first request, by which time all the settings are
    validated."""

    def answer(self, job: Job) -> Generator[Batch, None, None]:
        """Raises `_DryRunDoneError` instead of generating, which ends the dry run."""
        raise _DryRunDoneError

    def release(self) -> None:
        """Does nothing, since no model was loaded."""
        pass


def _is_zero_3(trainer: Any) -> bool:
    """Returns whether the trainer shards its model with DeepSpeed ZeRO stage 3."""
    return bool(
        trainer.is_deepspeed_enabled and trainer.accelerator.state.deepspeed_plugin.zero_stage == 3
    )


def _list_log_entries(result: Result, results: Sequence[Result]) -> Iterator[tuple[str, float]]:
    """Yields the logger key and value of a result's main metrics and controls, with their
    errors. The key names the data set if `results` has that benchmark on several."""
    filter_name, metrics = result["headline"].partition(",")[2], result["metrics"]
    values = {
        f"{name}{suffix}": metrics[f"{name}{suffix},{filter_name}"]
        for name, *_ in result["tables"][0]["rows"]
        for suffix in ("", "_stderr")
    }
    for name, control in result.get("controls", {}).items():
        values |= {name: control["value"], f"{name}_stderr": control["stderr"]}
    benchmark, task = result["benchmark"], result["task"]
    subject = task if task.startswith(benchmark) else benchmark  # a variant may borrow its task
    if any(r["benchmark"] == benchmark and r["data_set"] != result["data_set"] for r in results):
        subject += f"_{result['data_set']}"
    for name, value in values.items():
        if value is not None:  # loggers group keys with this prefix under "eval"
            yield re.sub(r"\W+", "_", f"eval_{subject}_{name}"), value


@contextmanager
def _preserve_random_states() -> Iterator[None]:
    """Restores the random states of Python, NumPy and torch when the block ends."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # Only the trainer's own GPU, since asking another would take memory on it.
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
