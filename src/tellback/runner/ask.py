"""The one way to ask a model: for a stage's replies, of which only the missing ones are sent."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import chain
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory

from more_itertools import flatten, map_reduce, side_effect
from tqdm import tqdm

from tellback.models.keys import is_reusable, reply_keys, seed_keys
from tellback.models.prompt import Request
from tellback.models.reply import Batch, Failure, Reply
from tellback.results import migration
from tellback.results.folder import RunFolder
from tellback.results.record import Usage
from tellback.results.scored import Scored
from tellback.results.unfinished import UnfinishedMonitor
from tellback.runner.cache import ReplyCache
from tellback.runner.handle import ModelHandle, blamed_on
from tellback.runner.server_check import check_stored
from tellback.runner.usage import usage_of
from tellback.stage import Stage
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc, Documents
from tellback.utils.errors import RunError, first_few
from tellback.workers.job import Job, Worker
from tellback.workers.local import LocalWorker

logger = logging.getLogger(__name__)


class FailedRequestsError(RunError):
    def __init__(self, message: str, failures: Mapping[str, Failure]) -> None:
        super().__init__(message)
        self.failures = failures  # by their document's id


def ask(stage: Stage, model: ModelHandle, cache: ReplyCache) -> Scored:
    """Raises `RunError` if a request fails or too many replies are unfinished. Every reply that
    arrived is stored all the same."""
    replies, usage = _replies(stage, model, cache)
    if room := stage.task.config.get("retry_max_gen_toks"):
        docs = [doc for doc in stage.docs if _needs_room(stage.task, doc, replies[doc["id"]])]
        decoding = stage.decoding.but(max_gen_toks=room)
        again = replace(stage, documents=Documents(docs), decoding=decoding, limit=None)
        longer, further = _replies(again, model, cache)
        replies, usage = replies | longer, usage.plus(further)
    media = {
        name: [image.source.digest() for image in requests[0].images]
        for name, requests in stage.requests.items()
    }
    scored = Scored(stage.task, stage.docs, replies, media, usage)
    if not stage.options.allow_unfinished:
        scored.unfinished.check(stage.decoding)
    return scored


def _needs_room(task: TaskDefinition, doc: Doc, replies: Sequence[Reply]) -> bool:
    cut_off = [reply for reply in replies if reply.cut_off]
    return None in task.read(next(iter(task.filters)), [doc] * len(cut_off), cut_off)


def _replies(
    stage: Stage, model: ModelHandle, cache: ReplyCache
) -> tuple[dict[str, list[Reply]], Usage]:
    name, settings = stage.replies_name, model.settings(stage)
    docs = [doc for doc in stage.docs for _ in stage.requests[doc["id"]]]
    requests = list(flatten(stage.requests.values()))
    keys = reply_keys(model.spec, settings, model.seed, requests)
    by_key, doc_of = dict(zip(keys, requests, strict=True)), dict(zip(keys, docs, strict=True))
    monitor = UnfinishedMonitor(stage.task, stage.docs, stage.decoding)
    is_watched, seconds = not stage.options.allow_unfinished, 0.0
    with cache.open(name) as file:
        file.add(_found_elsewhere(stage, model, cache, by_key, file.replies), by_key)
        stored = ((key, file.replies[key]) for key in by_key if key in file.replies)
        answers: Batch = {key: reply for key, reply in stored if _stands(reply, stage)}
        pending = {key: request for key, request in by_key.items() if key not in answers}
        if cache.folder and model.may_have_changed:
            reused = {key: file.replies[key] for key in answers}
            check_stored(stage, model, by_key, reused, is_needed=bool(pending))
        if pending:
            for key in answers if is_watched else ():
                monitor.see(doc_of[key], file.replies[key], is_new=False)
            job = Job(
                model.spec,
                pending,
                settings,
                model.seed,
                seed_keys(model.spec, settings, model.seed, pending),
            )
            with blamed_on(name, model.spec), _sent(job, model, name, len(requests)) as batches:
                started = time.perf_counter()
                for batch in batches:
                    arrived = {key: r for key, r in batch.items() if isinstance(r, Reply)}
                    file.add(arrived, pending)
                    answers |= batch
                    for key in arrived if is_watched else ():
                        monitor.see(doc_of[key], arrived[key], is_new=True)
                    monitor.check_so_far()
                seconds = time.perf_counter() - started
        elif requests and not model.is_quiet:
            logger.info("%s: all %d replies are stored already", name, len(requests))
    ids = [doc["id"] for doc in docs]
    replies = _without_failures(stage, ids, requests, [answers[key] for key in keys])
    by_id = map_reduce(zip(ids, replies, strict=True), itemgetter(0), itemgetter(1))
    return by_id, usage_of(requests, replies, len(pending), seconds)


def _found_elsewhere(
    stage: Stage,
    model: ModelHandle,
    cache: ReplyCache,
    requests: Mapping[str, Request],
    stored: Mapping[str, Reply],
) -> dict[str, Reply]:
    """Finds missing replies under an older release's keys, or in another checkpoint's folder."""
    missing = {key: request for key, request in requests.items() if key not in stored}
    found = migration.replies(model.spec, model.settings(stage), model.seed, missing, stored)
    # A reader's control does not depend on the checkpoint.
    if len(found) < len(missing) and stage.task.control and stage.task.is_for_reader:
        for batch in cache.of_other_checkpoints(stage.replies_name):
            found |= {key: batch[key] for key in missing.keys() & batch}
            if len(found) == len(missing):
                break
    return found


def _stands(stored: Reply, stage: Stage) -> bool:
    """Decides whether a stored reply can be reused."""
    if stored.refusal is not None or stored.repeats:  # a server may have been put right
        return stage.options.allow_unfinished
    is_blank = not (stored.strip() or stored.cut_off or stored.in_reasoning)
    is_failure = stored.path == "served" and is_blank
    return not is_failure and is_reusable(stored, stage.decoding.budget)


@contextmanager
def _sent(job: Job, model: ModelHandle, name: str, total: int) -> Iterator[Iterator[Batch]]:
    """Sends the job, and yields the batches of answers as they arrive."""
    check, model.before_spending = model.before_spending, None
    if check is not None:
        check()
    with closing(model.worker.answer(job)) as arriving:
        first, done = next(arriving), total - len(job.requests)
        with tqdm(
            total=total, initial=done, desc=name, unit="reply", disable=model.is_quiet
        ) as bar:
            yield side_effect(lambda batch: bar.update(len(batch)), chain([first], arriving))


def _without_failures(
    stage: Stage,
    ids: Sequence[str],
    requests: Sequence[Request],
    answers: Sequence[Reply | Failure],
) -> list[Reply]:
    failed = [
        (name, request.id, answer)
        for name, request, answer in zip(ids, requests, answers, strict=True)
        if isinstance(answer, Failure) and not (stage.keeps_empty and answer.is_empty)
    ]
    if not failed:
        return [answer if isinstance(answer, Reply) else Reply("") for answer in answers]
    first = failed[0][2]
    advice = f"{first.advice} " if first.status else ""
    raise FailedRequestsError(
        f"{stage.replies_name} is incomplete and has no score: {len(failed)} of "
        f"{len(requests)} requests failed: {first_few(shown for _, shown, _ in failed)} "
        f"({first.reason}). {advice}Any other replies are kept, and the same command sends only "
        "these requests again.",
        {name: failure for name, _, failure in failed},
    )


@contextmanager
def working_in(
    path: Path | None, worker: Worker | None = None
) -> Iterator[tuple[RunFolder, Worker]]:
    """Hold a folder, or a temporary one, and release any model at the end."""
    with ExitStack() as stack:
        path = path or Path(stack.enter_context(TemporaryDirectory()))
        folder, worker = stack.enter_context(RunFolder.locked(path)), worker or LocalWorker()
        stack.callback(worker.release)
        try:
            yield folder, worker
        except OSError as error:
            raise RunError(
                f"Could not go on in {path}: {error}. The replies so far are kept; put this right "
                "and run the same command again."
            ) from error
