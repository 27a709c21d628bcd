"""Runs a planned command through the pipeline, and builds its results, its table and its report."""

import logging
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from more_itertools import flatten, map_reduce

from tellback.analysis.comparison import build_empty_comparison, compare
from tellback.analysis.grouping import sort_by_checkpoint
from tellback.analysis.loading import load_folder_runs, load_runs, name_runs
from tellback.analysis.report.page import ReportSettings, render_report
from tellback.analysis.scoreboard import add_command_notes
from tellback.results.folder import INDEX, find_config_path, find_report_path, find_run_folders
from tellback.results.locked_folder import LockedFolder
from tellback.results.notes import Note, add_notes, warning
from tellback.results.record import Invocation
from tellback.runner.agenda import Agenda, order_by_engine
from tellback.runner.ask import open_workspace
from tellback.runner.checkpoints import Checkpoint
from tellback.runner.config import format_config
from tellback.runner.evaluation import Destination, Evaluation, Outcome
from tellback.runner.pipeline import describe_failure, raise_first_failure, run_pipeline
from tellback.runner.plan import CommandPlan
from tellback.runner.race import Race
from tellback.runner.result import Result, Sweep, add_table, build_result, forget_files, list_files
from tellback.runner.server_check import record_shared_servers
from tellback.runner.stage_runner import SharedResources, build_runner
from tellback.runner.validation import validate_model
from tellback.runner.wandb_log import WandbLog
from tellback.tasks.benchmark import TaskRun
from tellback.utils.errors import RunError, TellbackError
from tellback.utils.files import write_text
from tellback.workers.job import Worker
from tellback.workers.local import LocalWorker

logger = logging.getLogger(__name__)

WriteReport = Callable[[], dict[str, str]]  # returns the report's path, under "report"
_DEFERRED_REPORTS = ContextVar[list[WriteReport] | None]("reports", default=None)


class PartlyFailedError(RunError):
    """Some benchmarks or data sets of a run failed. The `results` of the others are saved."""

    def __init__(self, message: str, results: list[Result]) -> None:
        super().__init__(message)
        self.results = results


def run_checkpoint(
    command: CommandPlan, worker: Worker | None, log: WandbLog | None
) -> Result | list[Result]:
    """Runs a command with a single checkpoint, whose results go into the folder itself."""
    (checkpoint,), path = command.checkpoints, command.settings.folder
    validate_model(command.plans[checkpoint], checkpoint.spec)
    with open_workspace(path, worker) as (folder, worker):
        config = format_config(command.settings, [checkpoint])
        evaluations = _prepare(command, checkpoint, folder, config, SharedResources(worker))
        evaluations[0].runner.check_servers()
        outcomes = run_pipeline(evaluations)
        finished = [outcome for outcome in outcomes if not outcome.error]
        if not finished:
            raise_first_failure(outcomes)
        runs = _list_runs(finished)
        results = list(flatten(map(_build_results, finished)))
        notes = log.send([runs]) if log else []
        wanted = [o.runs[label] for o in finished for label in o.evaluation.plan.wanted]
        add_table(results, wanted, notes)
    report = {}
    if path and command.settings.report and any(o.evaluation.plan.is_scored for o in finished):
        report = {"report": str(find_report_path(path))}
        if not find_report_path(path).exists():  # a commit deletes the report that it outdates
            report = _write_report(partial(load_runs, [path], command.registry, runs), path)
    for result in results:
        result["files"] |= report
        add_notes(result, notes)
        if path is None:
            forget_files(result)
    if failed := [(o.evaluation.name, describe_failure(o.error)) for o in outcomes if o.error]:
        raise PartlyFailedError(" ".join(f"{name} failed: {why}" for name, why in failed), results)
    return results[0] if len(results) == 1 else results


def run_sweep(command: CommandPlan, worker: Worker | None, log: WandbLog | None) -> Sweep:
    """Runs a command with several checkpoints, each in a run folder of its own. A checkpoint that
    fails is listed under `failed`. The comparison also covers those that the folder had before."""
    settings, path = command.settings, command.settings.folder
    shared = SharedResources(worker or LocalWorker(), agenda=Agenda(is_race=settings.race))
    failed: dict[str, str] = {}
    with ExitStack() as stack:
        root = path or Path(stack.enter_context(TemporaryDirectory()))
        evaluations = _prepare_sweep(command, root, shared, stack, failed)
        outcomes: list[Outcome] = []
        if settings.race and evaluations:
            evaluations, outcomes = Race(evaluations, shared.progress).run()
        names = [str(evaluation.runner.checkpoint.name) for evaluation in evaluations]
        shared.progress.checkpoints = list(dict.fromkeys(names))
        outcomes += run_pipeline(evaluations)
        outcomes.sort(key=lambda o: command.checkpoints.index(o.evaluation.runner.checkpoint))
        _add_failures(outcomes, failed)
        finished = [outcome for outcome in outcomes if not outcome.error]
        if not finished:
            raise RunError("Every checkpoint failed. " + " ".join(map(": ".join, failed.items())))
        compared, notes = build_empty_comparison(), list[Note]()
        if command.is_scored:
            loaded, notes = _load_rows(command, root, outcomes, failed)
            compared = compare(loaded, allow_different=True)
            compared["files"] = {}
            if path and settings.report:
                compared["files"] = _write_report(lambda: loaded, root)
        if log:
            rows = map_reduce(finished, lambda outcome: outcome.evaluation.runner).values()
            notes += log.send([_list_runs(row) for row in rows])
        add_notes(compared, notes)
        if compared["table"]:
            add_command_notes(compared["table"], notes)
        results = list(flatten(map(_build_results, finished)))
    if path is None:
        for result in results:
            forget_files(result)
    return Sweep(runs=results, failed=failed, folder=str(path) if path else None, **compared)


def _prepare(
    command: CommandPlan,
    checkpoint: Checkpoint,
    folder: LockedFolder,
    config: str,
    shared: SharedResources,
) -> list[Evaluation]:
    """Returns a checkpoint's evaluations, one for each benchmark and data set."""
    runner = build_runner(command, checkpoint, folder.path, shared)
    invocation = Invocation(command=command.settings.command, working_directory=str(Path.cwd()))
    destination = Destination(folder, invocation, config)
    return [
        Evaluation(runner, plan, plan.list_stages_for(checkpoint.spec), destination)
        for plan in command.plans[checkpoint]
    ]


def _prepare_sweep(
    command: CommandPlan,
    root: Path,
    shared: SharedResources,
    stack: ExitStack,
    failed: dict[str, str],
) -> list[Evaluation]:
    """Locks each checkpoint's folder until `stack` closes, and returns all the evaluations in
    running order. A checkpoint that cannot run is added to `failed` instead."""
    record_shared_servers(
        [checkpoint.spec for checkpoint in command.checkpoints if checkpoint.spec]
    )
    config = format_config(command.settings, command.checkpoints, root)
    by_name: dict[str, list[Evaluation]] = {}
    for checkpoint in command.checkpoints:
        name = str(checkpoint.name)
        try:
            validate_model(command.plans[checkpoint], checkpoint.spec)
            folder, _ = stack.enter_context(open_workspace(root / name, shared.worker))
            evaluations = _prepare(command, checkpoint, folder, config, shared)
            evaluations[0].runner.check_servers(["model"])
            by_name[name] = evaluations
        except Exception as error:  # a damaged checkpoint can fail anywhere in its libraries
            failed[name] = describe_failure(error)
            logger.warning("%s failed, and the others go on: %s", name, failed[name])
    runners = {name: evaluations[0].runner for name, evaluations in by_name.items()}
    for runner in runners.values():  # another reader or checker would spoil every row
        runner.check_servers()
    if runners and not (root / INDEX).exists():  # or else it has the settings of its own run
        write_text(find_config_path(root), config)
    order = order_by_engine({name: runner.checkpoint.spec for name, runner in runners.items()})
    return [evaluation for name in order for evaluation in by_name[name]]


def _list_runs(outcomes: Sequence[Outcome]) -> list[TaskRun]:
    """Returns the saved runs of every stage of these outcomes."""
    return [run for outcome in outcomes for run in outcome.runs.values()]


def _add_failures(outcomes: Sequence[Outcome], failed: dict[str, str]) -> None:
    """Adds the message of each failed evaluation to `failed`, under its checkpoint's name."""
    for outcome in outcomes:
        if outcome.error:
            name = str(outcome.evaluation.runner.checkpoint.name)
            message = describe_failure(outcome.error)
            if message not in failed.get(name, ""):
                failed[name] = f"{failed.get(name, '')} {message}".strip()


def _build_results(outcome: Outcome) -> list[Result]:
    """Returns the results that were asked for, each with the files of the stages that it read."""
    evaluation, results = outcome.evaluation, []
    reads = {stage.label: stage.reads for stage in evaluation.stages}
    for label in evaluation.plan.wanted:
        result = build_result(outcome.runs[label], outcome.summaries.get(label))
        add_notes(result, flatten(model.notes for model in evaluation.runner.models.values()))
        earlier = reads[label]
        while earlier:
            result["files"] = list_files(outcome.runs[earlier].record) | result["files"]
            earlier = reads[earlier]
        results.append(result)
    return results


def _load_rows(
    command: CommandPlan, root: Path, outcomes: Sequence[Outcome], failed: Container[str]
) -> tuple[list[TaskRun], list[Note]]:
    """Loads every scored run in the sweep's folder, without the older results that this command
    failed to replace. An earlier run that cannot be read only draws a warning."""
    fresh = _list_runs(outcomes)
    folders = list(dict.fromkeys(run.record.folder for run in fresh))
    rows, notes = [], []
    for folder in find_run_folders(root):
        if folder in folders or folder.name in failed:
            continue
        try:
            for row in load_folder_runs(folder, command.registry):
                if all(run.scored for run in row):
                    rows.append(row)
        except TellbackError as error:
            notes.append(warning(f"{folder.name} is left out of the table. {error}"))

    def has_failed(run: TaskRun) -> bool:
        """Returns whether this command failed on the run's checkpoint, benchmark and data set."""
        return any(
            evaluation.runner.checkpoint.name == run.record.folder.name
            and evaluation.plan.benchmark.name == run.benchmark.name
            and evaluation.plan.data_set.matches(run.record.data_set)
            for evaluation in (outcome.evaluation for outcome in outcomes if outcome.error)
        )

    for folder in folders:
        for row in load_folder_runs(folder, command.registry, fresh):
            rows.append([run for run in row if not has_failed(run)])
    return sort_by_checkpoint(name_runs([row for row in rows if row])), notes


@contextmanager
def defer_reports(*, is_wanted: bool) -> Iterator[list[WriteReport]]:
    """Collects a function for each report that a run would write, so that the caller can print the
    scores first. Unless `is_wanted`, reports are written at once as usual."""
    reports: list[WriteReport] = []
    token = _DEFERRED_REPORTS.set(reports if is_wanted else None)
    try:
        yield reports
    finally:
        _DEFERRED_REPORTS.reset(token)


def _write_report(load: Callable[[], Sequence[TaskRun]], folder: Path) -> dict[str, str]:
    """Writes or defers the folder's report, and returns its path if it was written. The scores are
    saved by now, so a report that cannot be made only draws a warning."""
    if (deferred := _DEFERRED_REPORTS.get()) is not None:
        deferred.append(partial(_write_report, load, folder))
        return {}
    try:
        write_text(path := find_report_path(folder), render_report(load(), ReportSettings()))
    except (TellbackError, OSError, ValueError, MemoryError) as error:
        logger.warning("No report was written: %s", error)
        return {}
    return {"report": str(path)}
