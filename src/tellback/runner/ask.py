"""Gets a stage's replies from the cache, and generates those that are missing."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import chain
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory

from more_itertools import flatten, map_reduce, split_into

from tellback.models.keys import build_seed_keys
from tellback.models.prompt import PromptTooLongError, Request
from tellback.models.reply import Batch, Failure, Reply
from tellback.results.locked_folder import LockedFolder, lock_folder
from tellback.results.record import Usage
from tellback.results.scored import Scored
from tellback.results.unfinished import (
    MAX_UNFINISHED,
    UnfinishedMonitor,
    is_clearly_too_many,
    needs_more_tokens,
)
from tellback.runner.cache import Pace, ReplyCache
from tellback.runner.cache_lookup import can_reuse, find_elsewhere, list_equivalent_keys
from tellback.runner.handle import ModelHandle, wrap_model_errors
from tellback.runner.server_check import check_cached_replies
from tellback.runner.usage import measure_usage
from tellback.stage import Stage
from tellback.tasks.documents import Doc, Documents
from tellback.utils.errors import RunError, join_few
from tellback.workers.job import Job, Worker
from tellback.workers.local import LocalWorker

_LIMIT_GROWTH, _MIN_RETRY_LIMIT = 4, 64  # of the token limit, when a cut-off reply is retried
_FIRST_RETRIES = 24

Replies = dict[str, list[Reply]]  # by document id


class FailedRequestsError(RunError):
    def __init__(self, message: str, failures: Mapping[str, Failure]) -> None:
        super().__init__(message)
        self.failures = failures  # by their document's id


def ask(stage: Stage, model: ModelHandle, cache: ReplyCache) -> Scored:
    """Returns a stage's replies, scored. Only the requests that the cache lacks are sent.

    Raises `RunError` if a request fails or too many replies are unfinished. Every reply that
    arrived is cached all the same.
    """
    may_retry = not (stage.has_user_token_limit or stage.task.writes_captions)
    is_strict = not stage.options.allow_unfinished
    monitor = UnfinishedMonitor(stage.task, stage.docs, stage.decoding, asks_again=may_retry)
    asked = stage.without_known_replies()
    replies, usage = _generate(asked, model, cache, monitor if is_strict else None)
    if may_retry and (cut_off := _find_cut_off(stage, asked.docs, replies)):
        # A few go first, since a model that never stops would take very long over all of them.
        step = max(1, len(cut_off) // _FIRST_RETRIES)
        first, rest = cut_off[::step], [doc for index, doc in enumerate(cut_off) if index % step]
        usage = _retry_with_more_tokens(stage, first, model, cache, replies, usage)
        still_cut_off = len(_find_cut_off(stage, first, replies))
        allowed_share = MAX_UNFINISHED * len(stage.docs) / len(cut_off)
        if is_strict and rest and is_clearly_too_many(still_cut_off, len(first), allowed_share):
            Scored(stage.task, first, replies).unfinished.check(stage.decoding, is_early=True)
        usage = _retry_with_more_tokens(stage, rest, model, cache, replies, usage).replace(
            asked_again=[doc["id"] for doc in cut_off],
            cut_off=sum(any(reply.cut_off for reply in each) for each in replies.values()),
        )
    media = {}
    for doc in stage.docs:
        requests = asked.requests.get(doc["id"])
        images = requests[0].images if requests else stage.task.load_images(doc)
        media[doc["id"]] = [image.source.digest() for image in images]
    scored = Scored(stage.task, stage.docs, replies, media, usage)
    if is_strict:
        scored.check(stage.decoding)
    return scored


def _find_cut_off(stage: Stage, docs: Sequence[Doc], replies: Replies) -> list[Doc]:
    """Returns the documents with a reply that the token limit ended before its answer."""
    return [
        d
        for d in docs
        if any(needs_more_tokens(stage.task, d, reply) for reply in replies[d["id"]])
    ]


def _retry_with_more_tokens(
    stage: Stage,
    docs: Sequence[Doc],
    model: ModelHandle,
    cache: ReplyCache,
    replies: Replies,
    usage: Usage,
) -> Usage:
    """Replaces these documents' cut-off entries in `replies` with longer ones, in up to two rounds.
    Returns `usage` with the cost of that added."""
    first_limit = max(_MIN_RETRY_LIMIT, _LIMIT_GROWTH * stage.decoding.max_gen_toks)
    for limit in (first_limit, _LIMIT_GROWTH * first_limit):
        if not docs:
            break
        decoding = stage.decoding.with_changes(max_gen_toks=limit)
        retry = replace(stage, documents=Documents(docs), decoding=decoding, limit=None)
        try:
            longer, retry_usage = _generate(retry, model, cache, None)
        except PromptTooLongError:  # the model's context has no more room
            break
        usage = usage.add_retries(retry_usage)
        for doc in docs:
            pairs = zip(replies[doc["id"]], longer[doc["id"]], strict=True)
            replies[doc["id"]] = [
                new if needs_more_tokens(stage.task, doc, old) else old for old, new in pairs
            ]
        docs = _find_cut_off(stage, docs, replies)
    return usage


def _generate(
    stage: Stage, model: ModelHandle, cache: ReplyCache, monitor: UnfinishedMonitor | None
) -> tuple[Replies, Usage]:
    """Returns a reply to each of the stage's requests, from the cache or else from the model, and
    what they took. New replies are cached as they arrive."""
    name, settings = stage.cache_name, model.get_settings(stage)
    docs = [doc for doc in stage.docs for _ in stage.requests[doc["id"]]]
    requests = list(flatten(stage.requests.values()))
    keys = model.compute_keys(stage, requests)
    by_key, doc_by_key = dict(zip(keys, requests, strict=True)), dict(zip(keys, docs, strict=True))
    seconds = load_seconds = 0.0
    with cache.open(name) as file:
        file.add(find_elsewhere(stage, model, cache, by_key, file.replies), by_key)
        stored = ((key, file.replies[key]) for key in by_key if key in file.replies)
        cached = {key: reply for key, reply in stored if can_reuse(reply, stage)}
        pending = {key: request for key, request in by_key.items() if key not in cached}
        if cache.folder and model.may_have_changed:
            check_cached_replies(stage, model, cache, by_key, cached, is_needed=bool(pending))
        answers: Batch = dict(cached)
        if pending:
            if monitor:
                monitor.add_replies(
                    ((doc_by_key[key], cached[key]) for key in cached), are_new=False
                )
            seeds = build_seed_keys(model.spec, settings, model.seed, pending)
            job = Job(model.spec, pending, settings, model.seed, seeds)
            sending = _send_job(job, stage, model, cache, len(keys))
            with wrap_model_errors(name, model.spec), sending as (batches, load_seconds):
                started = time.perf_counter()
                for batch in batches:
                    new = {key: reply for key, reply in batch.items() if isinstance(reply, Reply)}
                    file.add(new, pending)
                    answers |= batch
                    if model.may_have_changed:
                        model.spec.server.verified_keys.update(new)
                    if monitor:
                        monitor.add_replies(
                            ((doc_by_key[key], new[key]) for key in new), are_new=True
                        )
                        monitor.check_so_far()
                seconds = time.perf_counter() - started
    if model.progress:
        model.progress.mark_answered(model.describe_work(stage), len(keys))
    ids = [doc["id"] for doc in docs]
    replies = _require_replies(stage, ids, requests, [answers[key] for key in keys])
    by_id = map_reduce(zip(ids, replies, strict=True), itemgetter(0), itemgetter(1))
    return by_id, measure_usage(requests, replies, len(pending), seconds, load_seconds)


def find_cached_replies(
    stage: Stage, model: ModelHandle, cache: ReplyCache
) -> tuple[Replies, set[str]]:
    """Returns the replies of each document whose replies are all cached, and the keys of the
    requests that are not. Requests that would share a reply have the same key here."""
    known, stage = stage.task.find_known_replies(stage.docs), stage.without_known_replies()
    requests = list(flatten(stage.requests.values()))
    keys = model.compute_keys(stage, requests)
    by_key, stored = dict(zip(keys, requests, strict=True)), cache.read_replies(stage.cache_name)
    stored |= find_elsewhere(stage, model, cache, by_key, stored)
    missing = {key for key in keys if key not in stored or not can_reuse(stored[key], stage)}
    keys_by_doc = split_into(keys, map(len, stage.requests.values()))
    replies = {
        name: [stored[key] for key in doc_keys]
        for name, doc_keys in zip(stage.requests, keys_by_doc, strict=True)
        if missing.isdisjoint(doc_keys)
    }
    shared_keys = {min([k, *list_equivalent_keys(stage, model, cache, by_key[k])]) for k in missing}
    return replies | known, shared_keys


@contextmanager
def _send_job(
    job: Job, stage: Stage, model: ModelHandle, cache: ReplyCache, total: int
) -> Iterator[tuple[Iterator[Batch], float]]:
    """Sends the job, and shows its progress among the stage's `total` requests. Once the model has
    loaded, yields the batches of answers as they arrive, and the seconds that loading took."""
    if model.before_first_request:
        model.before_first_request()
        model.before_first_request = None
    name, spec = stage.cache_name, model.spec
    if (pace := cache.read_paces().get(name, Pace())).identity != spec.identity:
        pace = Pace(model=spec.name, identity=spec.identity)

    def time_batches(batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the batches, adding each one's time to the pace and advancing the progress."""
        since = time.perf_counter()
        for batch in batches:
            pace.add_batch(batch, time.perf_counter() - since)
            since = time.perf_counter()
            if advance:
                advance(len(batch))
            yield batch

    with ExitStack() as stack:
        stack.callback(cache.save_pace, name, pace)
        advance: Callable[[int], None] | None = None
        if model.progress:
            display = model.progress.track_job(
                model.describe_work(stage), pace, total, len(job.requests)
            )
            advance = stack.enter_context(display)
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
        yield time_batches(chain([first], arriving)), load_seconds


def _require_replies(
    stage: Stage,
    ids: Sequence[str],
    requests: Sequence[Request],
    answers: Sequence[Reply | Failure],
) -> list[Reply]:
    """Returns the answers as replies, and raises `FailedRequestsError` if any request failed. The
    three lists are in the same order, and `ids` are those of the requests' documents."""
    failed = [
        (name, request.id, answer)
        for name, request, answer in zip(ids, requests, answers, strict=True)
        if isinstance(answer, Failure) and not (stage.tests_reader and answer.is_empty)
    ]
    if not failed:
        return [answer if isinstance(answer, Reply) else Reply("") for answer in answers]
    first = failed[0][2]
    advice = f"{first.advice} " if first.status else ""
    raise FailedRequestsError(
        f"{stage.title or stage.cache_name} is incomplete and has no score: {len(failed)} of "
        f"{len(requests)} requests failed: {join_few(shown for _, shown, _ in failed)} "
        f"({first.reason}). {advice}Any other replies are kept, and the same command sends only "
        "these requests again.",
        {name: failure for name, _, failure in failed},
    )


@contextmanager
def open_workspace(
    path: Path | None, worker: Worker | None = None
) -> Iterator[tuple[LockedFolder, Worker]]:
    """Locks a run folder, or a temporary one if `path` is None, and yields it with a worker. At the
    end, the worker frees any model that it has loaded."""
    with ExitStack() as stack:
        path = path or Path(stack.enter_context(TemporaryDirectory()))
        folder, worker = stack.enter_context(lock_folder(path)), worker or LocalWorker()
        stack.callback(worker.release)
        try:
            yield folder, worker
        except OSError as error:
            raise RunError(
                f"Could not go on in {path}: {error}. The replies so far are kept; put this right "
                "and run the same command again."
            ) from error
