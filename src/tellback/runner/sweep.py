"""Several checkpoints in turn, then the reader once for them all, then the comparison."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from more_itertools import flatten

from tellback.analysis.comparison import compare, no_comparison
from tellback.analysis.loading import named_apart, scored_in
from tellback.analysis.order import in_order
from tellback.results.folder import withdraw_report
from tellback.results.notes import Note, add_notes, warning
from tellback.results.sweep_folder import run_folders
from tellback.results.task_run import TaskRun
from tellback.runner.checkpoints import Checkpoint
from tellback.runner.dispatch import dispatching
from tellback.runner.execute import Execution, write_report
from tellback.runner.plan import Plan
from tellback.runner.result import Sweep, forget_files
from tellback.runner.wandb_log import WandbLog
from tellback.utils.errors import RunError, TellbackError
from tellback.utils.secrets import redact
from tellback.workers.job import Worker
from tellback.workers.local import LocalWorker

logger = logging.getLogger(__name__)


def sweep(
    plans: Sequence[tuple[Checkpoint, Plan]],
    path: Path | None,
    worker: Worker | None,
    log: WandbLog | None,
) -> Sweep:
    """Each checkpoint gets a run folder of its own. One that fails is listed under `failed`.
    The comparison also covers those that the folder held already."""
    failed: dict[str, str] = {}

    @contextmanager
    def isolated(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a damaged checkpoint can fail anywhere in its libraries
            kind = "" if isinstance(error, TellbackError) else f"{type(error).__name__}: "
            failed[name] = redact(f"{kind}{error}")
            logger.warning("%s failed, and the others go on: %s", name, failed[name])

    worker = worker or LocalWorker()
    with ExitStack() as stack:
        root = path or Path(stack.enter_context(TemporaryDirectory()))
        withdraw_report(root)
        runs: dict[str, Execution] = {}
        for checkpoint, plan in plans:
            with isolated(name := str(checkpoint.name)):
                plan.check_model(checkpoint.spec)
                dispatcher = stack.enter_context(dispatching(root / name, plan.seed, worker))
                runs[name] = Execution(plan, checkpoint, dispatcher)
        for reading in (False, True):
            for name in [name for name in runs if name not in failed]:
                with isolated(name):
                    runs[name].run(reading=reading)
        done = {root / name: run for name, run in runs.items() if name not in failed}
        if not done:
            raise RunError("Every checkpoint failed. " + " ".join(map(": ".join, failed.items())))
        finished = [list(run.finished.values()) for run in done.values()]
        compared, plan, notes = no_comparison(), plans[0][1], list[Note]()
        if plan.is_scored:
            loaded, notes = _everything(plan, root, list(done), list(flatten(finished)))
            compared = compare(loaded, allow_different=True)
            compared["files"] = write_report(lambda: loaded, root) if path and plan.report else {}
        notes += log.send(finished) if log else []
        add_notes(compared, notes)
        if compared["table"]:
            compared["table"]["brief_notes"][:0] = map(str, notes)
            compared["table"]["typed_brief_notes"][:0] = (note.printed() for note in notes)
        results = [result for run in done.values() for result in run.results()]
        for result in results if path is None else []:
            forget_files(result)
        return Sweep(runs=results, failed=failed, folder=str(path) if path else None, **compared)


def _everything(
    plan: Plan, root: Path, done: Sequence[Path], fresh: Sequence[TaskRun]
) -> tuple[list[TaskRun], list[Note]]:
    """An earlier run that cannot be read must not cost this sweep its table."""
    earlier, notes = [], []
    for folder in (folder for folder in run_folders(root) if folder not in done):
        try:
            runs = scored_in(folder, plan.registry)
            earlier += [runs] if all(task.scored for run in runs for task in run) else []
        except TellbackError as error:
            notes.append(warning(f"{folder.name} is left out of the table. {error}"))
    new = (scored_in(folder, plan.registry) for folder in done)
    return in_order(named_apart([*flatten(earlier), *flatten(new)], fresh)), notes
