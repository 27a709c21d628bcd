"""One checkpoint's models and stored replies, apart from any result that is saved."""

import logging
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from more_itertools import unique_everseen

from tellback.captions.chain import fed_by, with_items
from tellback.models.spec import ModelSpec
from tellback.results.folder import is_sweep_folder
from tellback.results.scored import Scored
from tellback.runner.agenda import Agenda
from tellback.runner.ask import ask_and_check, stored_replies
from tellback.runner.cache import ReplyCache, merge_paces
from tellback.runner.checkpoints import Checkpoint
from tellback.runner.handle import ModelHandle, probe
from tellback.runner.plan import Plan
from tellback.runner.progress import Progress, Work
from tellback.runner.saved_requests import SavedResults
from tellback.runner.server_check import check_folder
from tellback.stage import Stage
from tellback.tasks.definition import ROLES
from tellback.utils.errors import TellbackError
from tellback.utils.secrets import redact
from tellback.workers.job import Worker

logger = logging.getLogger(__name__)


class Answering:
    def __init__(
        self,
        checkpoint: Checkpoint,
        plan: Plan,
        folder: Path | None,
        worker: Worker,
        progress: Progress,
        agenda: Agenda,
    ) -> None:
        self.checkpoint, self.plan = checkpoint, plan
        self.cache = ReplyCache(folder, folder.parent if folder and checkpoint.name else None)
        specs = {"model": checkpoint.spec, **plan.readers}
        saved = SavedResults(_find_root(checkpoint, folder), plan.registry) if folder else None
        seed, name = plan.settings.seed, checkpoint.name
        self.models = {
            role: ModelHandle(spec, worker, seed, progress, name, agenda, saved=saved)
            for role, spec in specs.items()
            if spec
        }
        if "model" in self.models:
            self.models["model"].before_spending = self._probe_readers
        for stage in self.stages():
            if stage.task.answered_by == "model":  # so that a wrong setting is refused now
                self.model(stage).settings(stage)
        progress.paces = merge_paces([progress.paces, self.cache.paces()])

    def check_servers(self, roles: Container[str] = ROLES) -> None:
        """Raises if a server no longer has the model behind the folder's saved results."""
        for role in unique_everseen(stage.task.answered_by for stage in self.stages()):
            if role in roles:
                check_folder(self.models[role], is_needed=False)

    def _probe_readers(self) -> None:
        reading = (stage for stage in self.stages() if stage.task.is_for_reader)
        for stage in unique_everseen(reading, lambda stage: stage.task.answered_by):
            probe(self.model(stage), stage)

    def stages(self, plan: Plan | None = None) -> list[Stage]:
        return (plan or self.plan).stages_for(self.checkpoint.spec)

    def model(self, stage: Stage) -> ModelHandle:
        return self.models[stage.task.answered_by]

    def pair_with_models(self, stages: Iterable[Stage]) -> list[tuple[ModelSpec, Stage]]:
        return [(self.model(stage).spec, stage) for stage in stages]

    def work(self, stages: Iterable[Stage]) -> dict[Work, int]:
        """Counts the requests of each stage, as far as they can be known beforehand."""
        return {self.model(stage).work(stage): stage.request_count for stage in stages}

    def ask(self, stages: Iterable[Stage], scored: dict[str, Scored]) -> None:
        """Asks each stage's model in turn, and stores the results in `scored` under the stage's
        label. A stage that reads an earlier one, such as its captions, finds it there too."""
        for stage in stages:
            fed = with_items(fed_by(stage, scored[stage.reads])) if stage.reads else replace(stage)
            scored[stage.label] = ask_and_check(fed, self.model(stage), self.cache)

    def stored(self, stages: Iterable[Stage]) -> Iterator[tuple[Stage, Stage | None, set[str]]]:
        """Sends nothing. Yields each stage, that part of it whose earlier replies are stored, and
        the keys of that part's requests which are not stored themselves."""
        scored: dict[str, Scored] = {}
        for stage in stages:
            if stage.reads and stage.reads not in scored:
                yield stage, None, set()
                continue
            fed = fed_by(stage, scored[stage.reads]) if stage.reads else replace(stage)
            replies, missing = stored_replies(fed, self.model(stage), self.cache)
            if docs := [doc for doc in fed.docs if doc["id"] in replies]:
                scored[stage.label] = Scored(stage.task, docs, replies)
            yield stage, fed, missing


def _find_root(checkpoint: Checkpoint, folder: Path) -> Path:
    """Returns the folder of all the results that will share a table with this checkpoint's."""
    # A trainer's callback runs each step by itself, in a folder beside those of the earlier steps.
    is_in_training = checkpoint.spec is not None and checkpoint.spec.in_memory
    if checkpoint.name or (is_in_training and is_sweep_folder(folder.parent)):
        return folder.parent
    return folder


@contextmanager
def isolated(name: str, failed: dict[str, str]) -> Iterator[None]:
    """Records an error in `failed` under the checkpoint's name, so that the others can go on."""
    try:
        yield
    except Exception as error:  # a damaged checkpoint can fail anywhere in its libraries
        kind = "" if isinstance(error, TellbackError) else f"{type(error).__name__}: "
        failed[name] = redact(f"{kind}{error}")
        logger.warning("%s failed, and the others go on: %s", name, failed[name])
