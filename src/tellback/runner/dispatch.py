"""Ask a model only for the replies that a run folder does not hold yet."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from tqdm import tqdm

from tellback.models.checks import settings_for
from tellback.models.generation import Decoding
from tellback.models.keys import is_reusable, reply_keys, seed_keys
from tellback.models.prompt import Request
from tellback.models.reply import Batch, Failure, Reply
from tellback.models.settings import RequestSettings
from tellback.models.spec import ModelSpec
from tellback.results.earlier_keys import earlier_keys
from tellback.results.folder import RunFolder
from tellback.results.record import Usage
from tellback.runner.cache import ReplyCache
from tellback.runner.usage import usage_of
from tellback.runner.watch import Watch
from tellback.utils.errors import RunError, TellbackError, first_few
from tellback.workers import gpus
from tellback.workers.job import Job, Worker
from tellback.workers.local import InProcessWorker, LocalWorker

logger = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, folder: RunFolder, worker: Worker, seed: int) -> None:
        self.folder, self.seed = folder, seed
        self._worker = worker
        self.usage: dict[str, Usage] = {}  # by stage
        # Called once, if any model is about to be asked something.
        self.before_spending: Callable[[], None] | None = None

    def ask(
        self,
        stage: str,
        spec: ModelSpec,
        requests: Sequence[Request],
        decoding: Decoding,
        watch: Watch | None = None,
        *,
        keeps_empty: bool = False,
    ) -> list[Reply]:
        """A reply for each request. If any fails, the rest are stored and `RunError` is raised.

        With a `watch`, so it is for unfinished replies. With `keeps_empty`, a served reader's empty
        reply is returned, though never stored.
        """
        settings = self._settings(spec, requests, decoding)
        keys = reply_keys(spec, settings, self.seed, requests)
        by_key, seconds = dict(zip(keys, requests, strict=True)), 0.0
        with ReplyCache(self.folder.path / "replies" / f"{stage}.jsonl") as cache:
            stored = self._stored(cache, spec, settings, by_key)
            found = {
                k: reply for k, reply in stored.items() if _stands(reply, spec, decoding, watch)
            }
            if watch:
                for key, reply in found.items():
                    watch.see(by_key[key].id, reply, is_new=False)
            if pending := {key: request for key, request in by_key.items() if key not in found}:
                seeds = seed_keys(spec, settings, self.seed, pending)
                job = Job(spec, pending, settings, self.seed, seeds)
                answers, seconds = self._generate(stage, job, cache, len(requests), watch)
                found |= _replies(stage, job, answers, len(requests), keeps_empty)
            elif requests:
                logger.info("%s: all %d replies are stored already", stage, len(requests))
        if watch:
            watch.check()
        replies = [found[key] for key in keys]
        self.usage[stage] = usage_of(requests, replies, len(pending), seconds)
        return replies

    def _stored(
        self,
        cache: ReplyCache,
        spec: ModelSpec,
        settings: RequestSettings,
        requests: dict[str, Request],
    ) -> dict[str, Reply]:
        """The replies that the folder holds, each under its present key."""
        found = {key: cache.get(key) for key in requests}
        if missing := {key: requests[key] for key, reply in found.items() if reply is None}:
            earlier = earlier_keys(spec, settings.asked, settings, self.seed, [*missing.values()])
            for key, candidates in zip(missing, earlier, strict=True):
                found[key] = next((r for r in map(cache.get, candidates) if r is not None), None)
        return {key: reply for key, reply in found.items() if reply is not None}

    def probe(self, spec: ModelSpec, request: Request, decoding: Decoding) -> None:
        """Find now what would stop a model that is needed only later."""
        settings = self._settings(spec, [request], decoding)
        if isinstance(self._worker, LocalWorker):
            gpus.for_processes(spec)
        if not spec.backend_kind.can_be_tried_early():
            return
        with _blamed_on("The probe of the reader", spec):
            batches = list(
                InProcessWorker().answer(Job(spec, {"probe": request}, settings, self.seed))
            )
        answer = batches[-1]["probe"]
        # A dropped connection is no refusal: the server may only be starting.
        if isinstance(answer, Failure) and (answer.status or answer.is_empty):
            raise RunError(
                f"The reader {spec.name} fails a trial question ({answer.reason}), so nothing was "
                "captioned. Check its base_url, its model, its key and the account's credit."
            )

    def _settings(
        self, spec: ModelSpec, requests: Sequence[Request], decoding: Decoding
    ) -> RequestSettings:
        with _blamed_on("Its chat template", spec):
            return settings_for(spec, decoding, shows_images=any(r.images for r in requests))

    def _generate(
        self, stage: str, job: Job, cache: ReplyCache, total: int, watch: Watch | None
    ) -> tuple[Batch, float]:
        """The answers, and the seconds that they took without loading the model."""
        check, self.before_spending = self.before_spending, None
        if check is not None and not job.spec.is_reader:
            check()
        answers: Batch = {}
        with _blamed_on(stage, job.spec), closing(self._worker.answer(job)) as arriving:
            first, started = next(arriving), time.perf_counter()
            done = total - len(job.requests)
            with tqdm(total=total, initial=done, desc=stage, unit="reply") as bar:
                for batch in chain([first], arriving):
                    replies = {key: own for key, own in batch.items() if isinstance(own, Reply)}
                    cache.add(replies, job.requests)
                    answers |= batch
                    bar.update(len(batch))
                    if watch:
                        for key, reply in replies.items():
                            watch.see(job.requests[key].id, reply, is_new=True)
                        watch.check_so_far()
        return answers, time.perf_counter() - started


def _stands(stored: Reply, spec: ModelSpec, decoding: Decoding, watch: Watch | None) -> bool:
    """Whether a stored reply spares its request."""
    if stored.refusal is not None:
        return watch is None  # a run that it would stop asks again, in case a filter has changed
    is_failure = (
        spec.is_reader and stored.path == "served" and not (stored.strip() or stored.cut_off)
    )
    return not is_failure and is_reusable(stored, decoding.budget)


def _replies(
    stage: str, job: Job, answers: Batch, total: int, keeps_empty: bool
) -> dict[str, Reply]:
    failures = {
        key: answer
        for key, answer in answers.items()
        if isinstance(answer, Failure) and not (keeps_empty and answer.is_empty)
    }
    if failures:
        failed = first_few(job.requests[key].id for key in failures)
        first = next(iter(failures.values()))
        advice = f"{first.advice} " if first.status else ""
        raise RunError(
            f"{stage} is incomplete and has no score: {len(failures)} of {total} requests failed: "
            f"{failed} ({first.reason}). {advice}Any other replies are kept, and the same "
            "command sends only these requests again."
        )
    return {key: own if isinstance(own, Reply) else Reply("") for key, own in answers.items()}


@contextmanager
def _blamed_on(what: str, spec: ModelSpec) -> Iterator[None]:
    try:
        yield
    except (TellbackError, OSError):
        raise
    except Exception as error:
        raise RunError(
            f"{what}: {spec.name} failed ({type(error).__name__}: {error}). The replies so far are "
            "kept; run the same command again to go on."
        ) from error


@contextmanager
def dispatching(
    path: Path | None, seed: int = 1234, worker: Worker | None = None
) -> Iterator[Dispatcher]:
    """Hold a folder, or a temporary one, and release any model at the end."""
    with ExitStack() as stack:
        path = path or Path(stack.enter_context(TemporaryDirectory()))
        worker = worker or LocalWorker()
        dispatcher = Dispatcher(stack.enter_context(RunFolder.locked(path)), worker, seed)
        stack.callback(worker.release)
        try:
            yield dispatcher
        except OSError as error:
            raise RunError(
                f"Could not go on in {path}: {error}. The replies so far are kept; put this right "
                "and run the same command again."
            ) from error
