"""One checkpoint's models and reply cache, which together answer its stages."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from more_itertools import unique_everseen

from tellback.captions.chain import require_documents, with_earlier_replies
from tellback.captions.earlier import EarlierStage
from tellback.captions.reader_checks import check_reader
from tellback.results.folder import is_sweep_folder, read_folder
from tellback.results.notes import Note
from tellback.results.scored import Scored
from tellback.runner.agenda import Agenda
from tellback.runner.ask import ask, find_cached_replies
from tellback.runner.cache import ReplyCache, merge_paces
from tellback.runner.checkpoints import Checkpoint
from tellback.runner.handle import ModelHandle, probe_reader
from tellback.runner.plan import CommandPlan, Plan
from tellback.runner.progress import Progress, Work
from tellback.runner.saved_requests import SavedResults
from tellback.runner.server_check import check_folder
from tellback.runner.usage import list_caveats
from tellback.stage import Stage
from tellback.tasks.benchmark import TaskRun
from tellback.tasks.definition import ROLES, Role
from tellback.utils.errors import InputError
from tellback.workers.job import Worker


@dataclass(frozen=True)
class AnsweredStage:
    stage: Stage  # with the earlier stage's replies in its documents
    scored: Scored
    caveats: Sequence[Note] = ()  # the notes that hold however its replies are parsed


class CacheStatus(NamedTuple):
    """How much of a stage the reply cache has."""

    stage: Stage
    known: Stage | None  # the part of the stage whose earlier replies are cached
    missing: set[str]  # the keys of that part's requests that are not cached


@dataclass(frozen=True, eq=False)
class StageRunner:
    models: Mapping[Role, ModelHandle]
    cache: ReplyCache
    checkpoint: Checkpoint = field(default_factory=lambda: Checkpoint(None))

    def get_model(self, stage: Stage) -> ModelHandle:
        """Returns the model that answers this stage."""
        return self.models[stage.task.answered_by]

    def run_stage(self, stage: Stage, earlier: AnsweredStage | None) -> AnsweredStage:
        """Puts the earlier stage's replies into the documents, generates the replies that the cache
        lacks, and scores them. Metrics are withheld if the reader fails a test for them."""
        model = self.get_model(stage)
        stage = require_documents(_with_earlier_replies(stage, earlier))
        scored = ask(stage, model, self.cache)
        if not stage.tests_reader:
            scored = check_reader(stage, scored, partial(ask, model=model, cache=self.cache))
        return AnsweredStage(stage, scored, list_caveats(stage, scored, model.spec))

    def inspect_cache(self, stages: Iterable[Stage]) -> Iterator[CacheStatus]:
        """Yields what the reply cache has of each stage, without sending any request."""
        answered: dict[str, AnsweredStage] = {}
        for stage in stages:
            if stage.reads and stage.reads not in answered:
                yield CacheStatus(stage, None, set())
                continue
            known = _with_earlier_replies(stage, answered[stage.reads] if stage.reads else None)
            replies, missing = find_cached_replies(known, self.get_model(stage), self.cache)
            if docs := [doc for doc in known.docs if doc["id"] in replies]:
                answered[stage.label] = AnsweredStage(known, Scored(stage.task, docs, replies))
            yield CacheStatus(stage, known, missing)

    def count_requests(self, stages: Iterable[Stage]) -> dict[Work, int]:
        """Counts the requests of each stage, as far as they can be known beforehand."""
        return {self.get_model(stage).describe_work(stage): stage.request_count for stage in stages}

    def check_servers(self, roles: Container[str] = ROLES) -> None:
        """Raises if a server no longer has the model behind the folder's saved results."""
        for role, model in self.models.items():
            if role in roles:
                check_folder(model, is_needed=False)


def _with_earlier_replies(stage: Stage, earlier: AnsweredStage | None) -> Stage:
    """Returns a copy of the stage, whose documents hold the earlier stage's replies if it has one.
    Only the copy keeps its requests in memory, and not the plan."""
    if earlier is None:
        return replace(stage)
    return with_earlier_replies(
        stage, EarlierStage.from_scored(earlier.scored, earlier.caveats), allow_missing=True
    )


@dataclass(frozen=True)
class SharedResources:
    """What all the checkpoints of one command share."""

    worker: Worker
    progress: Progress = field(default_factory=Progress)
    agenda: Agenda = field(default_factory=Agenda)


def build_runner(
    command: CommandPlan, checkpoint: Checkpoint, folder: Path | None, shared: SharedResources
) -> StageRunner:
    """Prepares the models that a checkpoint's stages need, without loading any. It raises if a
    generation setting does not suit the checkpoint."""
    plans = command.plans[checkpoint]
    stages = [stage for plan in plans for stage in plan.list_stages_for(checkpoint.spec)]
    first_by_role = list(unique_everseen(stages, lambda stage: stage.task.answered_by))
    saved = SavedResults(_find_root(checkpoint, folder), command.registry) if folder else None
    specs = {"model": checkpoint.spec, **plans[0].readers}
    models: dict[Role, ModelHandle] = {}
    for role in (stage.task.answered_by for stage in first_by_role):
        spec = specs[role]
        assert spec
        models[role] = ModelHandle(
            spec,
            shared.worker,
            seed=command.settings.seed,
            progress=shared.progress,
            checkpoint=checkpoint.name,
            agenda=shared.agenda,
            saved_results=saved,
        )
    for stage in stages:
        if stage.task.answered_by == "model":
            models["model"].get_settings(stage)

    def probe_readers() -> None:
        """Raises if a reader or checker is misconfigured, before any captioning starts."""
        for stage in first_by_role:
            if stage.task.is_for_reader:
                probe_reader(models[stage.task.answered_by], stage)

    if "model" in models:
        models["model"].before_first_request = probe_readers
    sweep = folder.parent if folder and checkpoint.name else None
    cache = ReplyCache(folder, sweep, _index_shared_media(plans, checkpoint, folder))
    shared.progress.paces = merge_paces([shared.progress.paces, cache.read_paces()])
    return StageRunner(models, cache, checkpoint)


def _find_root(checkpoint: Checkpoint, folder: Path) -> Path:
    """Returns the folder of all the results that will share a table with this checkpoint's."""
    # A trainer's callback runs each step by itself, in a folder beside those of the earlier steps.
    is_in_training = checkpoint.spec is not None and checkpoint.spec.in_memory
    if checkpoint.name or (is_in_training and is_sweep_folder(folder.parent)):
        return folder.parent
    return folder


def _index_shared_media(
    plans: Sequence[Plan], checkpoint: Checkpoint, folder: Path | None
) -> dict[tuple[str, ...], set[str]]:
    """Maps the digests of each image or clip to the ids under which a benchmark's data sets have it
    captioned. It covers the sets of this command, and those whose results the folder holds."""
    saved = list(read_folder(folder).tasks.values()) if folder else []
    ids: dict[tuple[str, ...], set[str]] = {}
    for plan in plans:
        of_other_sets = [
            record
            for record in saved
            if record.benchmark == plan.benchmark.name
            and "captions" in record.files
            and not record.data_set.matches(plan.data_set)
        ]
        if not (of_other_sets or plan.is_one_of_several):
            continue
        for record in of_other_sets:
            with suppress(InputError):  # then its images are captioned again
                for name, media in TaskRun(record, plan.benchmark).scored.media.items():
                    ids.setdefault(tuple(media), set()).add(name)
        for stage in plan.list_stages_for(checkpoint.spec):
            if stage.task.writes_captions:
                for doc in stage.docs:
                    media = [image.source.digest() for image in stage.task.load_images(doc)]
                    ids.setdefault(tuple(media), set()).add(doc["id"])
    return {media: names for media, names in ids.items() if media and len(names) > 1}
