"""Several checkpoints in turn, then the reader once for them all, then the comparison."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tellback.commands.compare import compare
from tellback.runner.checkpoints import Checkpoint
from tellback.runner.execute import Execution, Plan, executing, write_report
from tellback.utils.errors import RunError, TellbackError
from tellback.utils.secrets import redact
from tellback.workers.local import LocalWorker, Worker

logger = logging.getLogger(__name__)


def sweep(
    plan: Plan, checkpoints: Sequence[Checkpoint], path: Path | None, worker: Worker | None
) -> dict[str, Any]:
    """Each checkpoint gets a run folder of its own. One that fails is listed under `failed`."""
    failed: dict[str, str] = {}

    @contextmanager
    def isolated(name: str) -> Iterator[None]:
        try:
            yield
        except TellbackError as error:
            failed[name] = redact(str(error))
            logger.warning("%s failed, and the others go on: %s", name, failed[name])

    worker = worker or LocalWorker()
    with ExitStack() as stack:
        root = path or Path(stack.enter_context(TemporaryDirectory()))
        runs: dict[str, Execution] = {}
        for checkpoint in checkpoints:
            with isolated(name := str(checkpoint.name)):
                plan.check_model(checkpoint.spec)
                runs[name] = stack.enter_context(executing(plan, checkpoint, root / name, worker))
        for reading in (False, True):
            for name in [name for name in runs if name not in failed]:
                with isolated(name):
                    runs[name].run(reading=reading)
        done = {name: run for name, run in runs.items() if name not in failed}
        if not done:
            raise RunError("Every checkpoint failed. " + " ".join(map(": ".join, failed.items())))
        folders = [root / name for name in done]
        comparable = len(done) > 1 and plan.is_scored
        return {
            "runs": [result for run in done.values() for result in run.results()],
            "failed": failed,
            **(compare(folders, allow_different=True) if comparable else {"pairs": []}),
            "files": write_report(plan, folders, root / "report.html") if path else {},
        }
