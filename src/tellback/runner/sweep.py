"""Several checkpoints in turn, then the reader once for them all, then the comparison."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tellback.analysis.comparison import compare, no_comparison
from tellback.runner.checkpoints import Checkpoint
from tellback.runner.dispatch import dispatching
from tellback.runner.execute import Execution, runs_in, write_report
from tellback.runner.plan import Plan
from tellback.runner.result import Sweep, forget_files
from tellback.runs.folder import withdraw_report
from tellback.utils.errors import RunError, TellbackError
from tellback.utils.secrets import redact
from tellback.workers.job import Worker
from tellback.workers.local import LocalWorker

logger = logging.getLogger(__name__)


def sweep(
    plan: Plan, checkpoints: Sequence[Checkpoint], path: Path | None, worker: Worker | None
) -> Sweep:
    """Each checkpoint gets a run folder of its own. One that fails is listed under `failed`."""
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
        for checkpoint in checkpoints:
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
        compared = no_comparison()
        if len(done) > 1 and plan.is_scored:
            compared = compare(runs_in(plan, done), allow_different=True)
        compared["files"] = write_report(plan, done, root) if path else {}
        results = [result for run in done.values() for result in run.results()]
        for result in results if path is None else []:
            forget_files(result)
        return Sweep(runs=results, failed=failed, **compared)
