"""The order of a whole run: each checkpoint in turn, the reader once for all, then the report."""

import logging
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from more_itertools import flatten

from tellback.analysis.comparison import compare, no_comparison
from tellback.analysis.grouping import in_order
from tellback.analysis.loading import load_runs, named_apart, scored_in
from tellback.analysis.report.page import ReportSettings, render
from tellback.analysis.scoreboard import add_passing_notes
from tellback.results.folder import INDEX, config_path, report_path, run_folders, withdraw_report
from tellback.results.notes import Note, add_notes, warning
from tellback.results.task_run import TaskRun
from tellback.runner.agenda import Agenda, order_by_engine
from tellback.runner.answering import Answering, isolated
from tellback.runner.ask import working_in
from tellback.runner.checkpoints import Checkpoint
from tellback.runner.config import config_text
from tellback.runner.execute import Execution
from tellback.runner.plan import Plan
from tellback.runner.progress import Progress
from tellback.runner.race import Race
from tellback.runner.result import Result, Sweep, add_table, forget_files
from tellback.runner.server_check import note_shared_servers
from tellback.runner.wandb_log import WandbLog
from tellback.tasks.definition import ROLES
from tellback.utils.errors import RunError, TellbackError
from tellback.utils.files import write_text
from tellback.workers.job import Worker
from tellback.workers.local import LocalWorker

logger = logging.getLogger(__name__)

_PUT_OFF = ContextVar[list[Callable[[], dict[str, str]]] | None]("reports", default=None)


def run_one(
    checkpoint: Checkpoint, plan: Plan, worker: Worker | None, log: WandbLog | None
) -> Result | list[Result]:
    path, page = plan.settings.folder, {}
    with working_in(path, worker) as (folder, worker):
        progress, agenda = Progress(), Agenda()
        answering = Answering(checkpoint, plan, folder.path, worker, progress, agenda)
        answering.check_servers()
        execution = Execution(answering, plan, folder, config_text(plan.settings, [checkpoint]))
        progress.work = execution.work
        agenda.add(execution.pending_models)
        for role in ROLES:
            execution.run(role)
        results, finished = execution.results(), list(execution.runs.values())
        notes = log.send([finished]) if log else []
        add_table(results, [execution.runs[label] for label in plan.wanted], notes)
    if path and plan.settings.report and plan.is_scored:
        page = {"report": str(report_path(path))}
        if not (execution.is_unchanged and report_path(path).exists()):
            page = _write_report(partial(load_runs, [path], plan.registry, finished), path)
    for result in results:
        result["files"] |= page
        add_notes(result, notes)
        if path is None:
            forget_files(result)
    return results[0] if len(results) == 1 else results


def sweep(
    plans: Sequence[tuple[Checkpoint, Plan]],
    worker: Worker | None,
    log: WandbLog | None,
) -> Sweep:
    """Each checkpoint gets a run folder of its own. One that fails is listed under `failed`.
    The comparison also covers those that the folder held already."""
    settings, failed = plans[0][1].settings, dict[str, str]()
    path, config = settings.folder, config_text(settings, [checkpoint for checkpoint, _ in plans])
    worker, progress, agenda = worker or LocalWorker(), Progress(), Agenda(is_race=settings.race)
    note_shared_servers([checkpoint.spec for checkpoint, _ in plans if checkpoint.spec])
    with ExitStack() as stack:
        root = path or Path(stack.enter_context(TemporaryDirectory()))
        entrants, folders, runs = dict[str, Answering](), {}, dict[str, Execution]()
        for checkpoint, plan in plans:
            with isolated(name := str(checkpoint.name), failed):
                plan.check_model(checkpoint.spec)
                folders[name], _ = stack.enter_context(working_in(root / name, worker))
                entrant = Answering(checkpoint, plan, root / name, worker, progress, agenda)
                entrant.check_servers(["model"])
                entrants[name] = entrant
        for entrant in entrants.values():  # another reader or checker would spoil every row
            entrant.check_servers()
        if entrants and not (root / INDEX).exists():  # or else it has the settings of its own run
            write_text(config_path(root), config)
        final = {name: entrant.plan for name, entrant in entrants.items()}
        if settings.race:
            final = Race(entrants, failed, progress, agenda).run()
        for name, plan in final.items():
            with isolated(name, failed):
                runs[name] = Execution(entrants[name], plan, folders[name], config)
                progress.work |= runs[name].work
        order = order_by_engine({name: entrants[name].checkpoint.spec for name in runs})
        progress.checkpoints = order
        agenda.add(flatten(runs[name].pending_models for name in order))
        if not all(run.is_unchanged for run in runs.values()):
            withdraw_report(root)
        for role in ROLES:
            for name in [name for name in order if name not in failed]:
                with isolated(name, failed):
                    runs[name].run(role)
        done = {root / name: run for name, run in runs.items() if name not in failed}
        if not done:
            raise RunError("Every checkpoint failed. " + " ".join(map(": ".join, failed.items())))
        finished = [list(run.runs.values()) for run in done.values()]
        compared, plan, notes = no_comparison(), plans[0][1], list[Note]()
        if plan.is_scored:
            loaded, notes = _everything(plan, root, list(done), list(flatten(finished)), failed)
            compared = compare(loaded, allow_different=True)
            compared["files"] = (
                _write_report(lambda: loaded, root) if path and plan.settings.report else {}
            )
        notes += log.send(finished) if log else []
        add_notes(compared, notes)
        if compared["table"]:
            add_passing_notes(compared["table"], notes)
        results = [result for run in done.values() for result in run.results()]
        for result in results if path is None else []:
            forget_files(result)
        return Sweep(runs=results, failed=failed, folder=str(path) if path else None, **compared)


def _everything(
    plan: Plan, root: Path, done: Sequence[Path], fresh: Sequence[TaskRun], failed: Container[str]
) -> tuple[list[TaskRun], list[Note]]:
    """Loads every run in the sweep's folder. An unreadable earlier run only draws a warning."""
    earlier, notes = [], []
    for folder in (
        folder for folder in run_folders(root) if folder not in done and folder.name not in failed
    ):
        try:
            runs = scored_in(folder, plan.registry)
            earlier += [runs] if all(task.scored for run in runs for task in run) else []
        except TellbackError as error:
            notes.append(warning(f"{folder.name} is left out of the table. {error}"))
    new = (scored_in(folder, plan.registry, fresh) for folder in done)
    return in_order(named_apart([*flatten(earlier), *flatten(new)])), notes


@contextmanager
def reports_put_off(*, is_wanted: bool) -> Iterator[list[Callable[[], dict[str, str]]]]:
    """Gives the reports that are still to be written, so that the scores can be printed first."""
    reports: list[Callable[[], dict[str, str]]] = []
    token = _PUT_OFF.set(reports if is_wanted else None)
    try:
        yield reports
    finally:
        _PUT_OFF.reset(token)


def _write_report(runs: Callable[[], Sequence[TaskRun]], folder: Path) -> dict[str, str]:
    """The scores are saved by now, so a report that cannot be made only draws a warning."""
    if (later := _PUT_OFF.get()) is not None:
        later.append(partial(_write_report, runs, folder))
        return {}
    try:
        write_text(path := report_path(folder), render(runs(), ReportSettings()))
    except (TellbackError, OSError, ValueError, MemoryError) as error:
        logger.warning("No report was written: %s", error)
        return {}
    return {"report": str(path)}
