"""The one way to ask a model: for a stage's replies, of which only the missing ones are sent."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory

from more_itertools import flatten, map_reduce, split_into

from tellback.captions.reader_checks import check_reader
from tellback.models.keys import is_reusable, reply_keys, seed_keys
from tellback.models.prompt import PromptTooLongError, Request
from tellback.models.reply import Batch, Failure, Reply
from tellback.results import migration
from tellback.results.folder import RunFolder
from tellback.results.record import Usage
from tellback.results.scored import Scored
from tellback.results.unfinished import (
    MOST_UNFINISHED,
    UnfinishedMonitor,
    is_clearly_too_many,
    needs_room,
)
from tellback.runner.cache import Pace, ReplyCache
from tellback.runner.handle import ModelHandle, blamed_on
from tellback.runner.server_check import check_stored
from tellback.runner.usage import usage_of
from tellback.stage import Stage
from tellback.tasks.documents import Doc, Documents
from tellback.utils.errors import RunError, first_few
from tellback.workers.job import Job, Worker
from tellback.workers.local import LocalWorker

_LEAST_ROOM, _GROWTH = 64, 4  # for a reply that is asked again, in tokens and as a factor
_FIRST_ASKED_AGAIN = 24


class FailedRequestsError(RunError):
    def __init__(self, message: str, failures: Mapping[str, Failure]) -> None:
        super().__init__(message)
        self.failures = failures  # by their document's id


def ask(stage: Stage, model: ModelHandle, cache: ReplyCache) -> Scored:
    """Raises `RunError` if a request fails or too many replies are unfinished. Every reply that
    arrived is stored all the same."""
    asks_again = not (stage.has_chosen_limit or stage.task.writes_captions)
    monitor = UnfinishedMonitor(stage.task, stage.docs, stage.decoding, asks_again=asks_again)
    asked = stage.without_known_replies()
    is_strict = not stage.options.allow_unfinished
    replies, usage = _replies(asked, model, cache, monitor if is_strict else None)
    if asks_again and (short := _cut_short(stage, asked.docs, replies)):
        usage.asked_again = [doc["id"] for doc in short]
        # A few go first, since a model that never stops would take very long over all of them.
        step = max(1, len(short) // _FIRST_ASKED_AGAIN)
        first, rest = short[::step], [doc for at, doc in enumerate(short) if at % step]
        still = _with_more_room(stage, first, model, cache, replies, usage)
        allowed = MOST_UNFINISHED * len(stage.docs) / len(short)
        if is_strict and rest and is_clearly_too_many(len(still), len(first), allowed):
            Scored(stage.task, first, replies).unfinished.check(stage.decoding, is_early=True)
        _with_more_room(stage, rest, model, cache, replies, usage)
        usage.cut_off = sum(any(reply.cut_off for reply in each) for each in replies.values())
    media = {}
    for doc in stage.docs:
        requests = asked.requests.get(doc["id"])
        images = requests[0].images if requests else stage.task.images(doc)
        media[doc["id"]] = [image.source.digest() for image in images]
    scored = Scored(stage.task, stage.docs, replies, media, usage)
    if is_strict:
        scored.check(stage.decoding)
    return scored


def ask_and_check(stage: Stage, model: ModelHandle, cache: ReplyCache) -> Scored:
    """Asks the stage, and withholds the metrics for which its reader proves unfit."""
    return check_reader(stage, ask(stage, model, cache), partial(ask, model=model, cache=cache))


def _cut_short(stage: Stage, docs: Sequence[Doc], replies: Mapping[str, list[Reply]]) -> list[Doc]:
    return [d for d in docs if any(needs_room(stage.task, d, reply) for reply in replies[d["id"]])]


def _with_more_room(
    stage: Stage,
    docs: Sequence[Doc],
    model: ModelHandle,
    cache: ReplyCache,
    replies: dict[str, list[Reply]],
    usage: Usage,
) -> Sequence[Doc]:
    """Replaces the replies that were cut off before their answer, and adds what that took to
    `usage`. Returns the documents that are still cut off."""
    first_room = max(_LEAST_ROOM, _GROWTH * stage.decoding.max_gen_toks)
    for room in (first_room, _GROWTH * first_room):
        if not docs:
            break
        decoding = stage.decoding.but(max_gen_toks=room)
        again = replace(stage, documents=Documents(docs), decoding=decoding, limit=None)
        try:
            longer, further = _replies(again, model, cache, None)
        except PromptTooLongError:  # the model has no more room to give
            break
        usage.add(further)
        for doc in docs:
            both = zip(replies[doc["id"]], longer[doc["id"]], strict=True)
            replies[doc["id"]] = [
                new if needs_room(stage.task, doc, old) else old for old, new in both
            ]
        docs = _cut_short(stage, docs, replies)
    return docs


def _replies(
    stage: Stage, model: ModelHandle, cache: ReplyCache, monitor: UnfinishedMonitor | None
) -> tuple[dict[str, list[Reply]], Usage]:
    name, settings = stage.replies_name, model.settings(stage)
    docs = [doc for doc in stage.docs for _ in stage.requests[doc["id"]]]
    requests = list(flatten(stage.requests.values()))
    keys = reply_keys(model.spec, settings, model.seed, requests)
    by_key, doc_of = dict(zip(keys, requests, strict=True)), dict(zip(keys, docs, strict=True))
    seconds = load_seconds = 0.0
    with cache.open(name) as file:
        file.add(_found_elsewhere(stage, model, cache, by_key, file.replies), by_key)
        stored = ((key, file.replies[key]) for key in by_key if key in file.replies)
        answers: Batch = {key: reply for key, reply in stored if _stands(reply, stage)}
        pending = {key: request for key, request in by_key.items() if key not in answers}
        if cache.folder and model.may_have_changed:
            reused = {key: file.replies[key] for key in answers}
            check_stored(stage, model, cache, by_key, reused, is_needed=bool(pending))
        if pending:
            if monitor:
                monitor.see(((doc_of[key], file.replies[key]) for key in answers), are_new=False)
            job = Job(
                model.spec,
                pending,
                settings,
                model.seed,
                seed_keys(model.spec, settings, model.seed, pending),
            )
            with blamed_on(name, model.spec), _sent(job, stage, model, cache, len(keys)) as sent:
                batches, load_seconds = sent
                started = time.perf_counter()
                for batch in batches:
                    arrived = {key: r for key, r in batch.items() if isinstance(r, Reply)}
                    file.add(arrived, pending)
                    answers |= batch
                    model.spec.server.known |= arrived.keys() if model.may_have_changed else set()
                    if monitor:
                        monitor.see(((doc_of[key], arrived[key]) for key in arrived), are_new=True)
                        monitor.check_so_far()
                seconds = time.perf_counter() - started
    if model.progress:
        model.progress.finish(model.work(stage), len(keys))
    ids = [doc["id"] for doc in docs]
    replies = _without_failures(stage, ids, requests, [answers[key] for key in keys])
    by_id = map_reduce(zip(ids, replies, strict=True), itemgetter(0), itemgetter(1))
    return by_id, usage_of(requests, replies, len(pending), seconds, load_seconds)


def stored_replies(
    stage: Stage, model: ModelHandle, cache: ReplyCache
) -> tuple[dict[str, list[Reply]], set[str]]:
    """The replies of each document that has them all, and the keys of those that are missing."""
    known, stage = stage.task.find_known_replies(stage.docs), stage.without_known_replies()
    requests = list(flatten(stage.requests.values()))
    keys = reply_keys(model.spec, model.settings(stage), model.seed, requests)
    stored = cache.stored(stage.replies_name)
    stored |= _found_elsewhere(stage, model, cache, dict(zip(keys, requests, strict=True)), stored)
    missing = {key for key in keys if key not in stored or not _stands(stored[key], stage)}
    by_id = zip(stage.requests, split_into(keys, map(len, stage.requests.values())), strict=True)
    whole = {name: [stored[key] for key in own] for name, own in by_id if missing.isdisjoint(own)}
    return whole | known, missing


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
    # A reader's control is the same for every checkpoint, and so are some captions.
    if stage.task.is_for_reader:
        found |= cache.of_other_checkpoints(stage.replies_name, missing.keys() - found.keys())
    return found


def _stands(stored: Reply, stage: Stage) -> bool:
    """Decides whether a stored reply can be reused."""
    # A server may have been put right.
    if stored.refusal is not None or stored.repeats or stored.filled_context:
        return stage.options.allow_unfinished
    is_blank = not (stored.strip() or stored.cut_off or stored.in_reasoning)
    is_failure = stored.path == "served" and is_blank
    return not is_failure and is_reusable(stored, stage.decoding.budget)


@contextmanager
def _sent(
    job: Job, stage: Stage, model: ModelHandle, cache: ReplyCache, total: int
) -> Iterator[tuple[Iterator[Batch], float]]:
    """Sends the job. Once its model has loaded, yields the batches of answers as they arrive, and
    the seconds that loading took."""
    check, model.before_spending = model.before_spending, None
    if check is not None:
        check()
    name, spec = stage.replies_name, model.spec
    if (pace := cache.paces().get(name, Pace())).identity != spec.identity:
        pace = Pace(model=spec.name, identity=spec.identity)

    def counted(batches: Iterable[Batch]) -> Iterator[Batch]:
        since = time.perf_counter()
        for batch in batches:
            pace.count(batch, time.perf_counter() - since)
            since = time.perf_counter()
            advance(len(batch))
            yield batch

    with ExitStack() as stack:
        stack.callback(cache.keep_pace, name, pace)
        advance: Callable[[int], None] = lambda _: None  # noqa: E731
        if progress := model.progress:
            shown = progress.of(model.work(stage), pace, total, len(job.requests))
            advance = stack.enter_context(shown)
        is_reload = model.agenda.has_used_engine_of(spec)
        job = replace(job, outlook=model.agenda.begin_job(spec))
        arriving = stack.enter_context(closing(model.worker.answer(job)))
        started = time.perf_counter()
        first = next(arriving)
        load_seconds = time.perf_counter() - started
        # The longest time counts, because a model that was loaded already takes none.
        if spec.has_files and is_reload:
            pace.reload_seconds = max(pace.reload_seconds, load_seconds)
        elif spec.has_files:
            pace.load_seconds = max(pace.load_seconds, load_seconds)
        yield counted(chain([first], arriving)), load_seconds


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
