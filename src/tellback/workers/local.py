"""Who answers a stage's requests: this process, or several workers that share them out."""

import queue
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from more_itertools import chunked, map_reduce
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from tellback.models import prompt as prompts
from tellback.models.engine import Reply, Request
from tellback.models.loading import ModelSlot, chat_template_of
from tellback.models.spec import ModelSpec
from tellback.runner.cache import StoredReply
from tellback.utils import limits
from tellback.utils.errors import InputError, RunError
from tellback.utils.media import LazyImage
from tellback.utils.text import well_formed

_LEAST_SHARE = 8
_TRIES = 3


@dataclass(frozen=True)
class Ask:
    id: str
    group: str  # asks of one group start alike, and go to one worker
    prompt: prompts.Prompt
    images: Sequence[LazyImage] = ()


@dataclass(frozen=True)
class Job:
    spec: ModelSpec
    asks: dict[str, Ask]  # by the key of their replies
    settings: dict[str, Any]
    seed: int


@dataclass
class Answers:
    replies: list[StoredReply] = field(default_factory=list)
    failures: list[tuple[str, str]] = field(default_factory=list)  # an id, and what went wrong


class Worker(Protocol):
    def answer(self, job: Job) -> Iterator[Answers]: ...

    def release(self) -> None:
        """Free the model."""


class WorkerLostError(RunError):
    """A worker died and has been replaced, so its share can be tried again."""


class LocalWorker:
    def __init__(self, device: str | None = None) -> None:
        self._slot, self._device = ModelSlot(), device

    def release(self) -> None:
        self._slot.release()

    def answer(self, job: Job) -> Iterator[Answers]:
        asks, spec = job.asks, job.spec.on_device(self._device)
        engine = self._slot.engine(spec)
        template = chat_template_of(spec, engine.lm)
        prompts.check_image_count(engine.lm, max(len(ask.images) for ask in asks.values()))
        requests = [
            Request(
                key, ask.id, ask.group, prompts.render(ask.prompt, engine.lm, template), ask.images
            )
            for group in _groups(asks)
            for key, ask in group.items()
        ]
        contexts = ((request.id, request.context) for request in requests)
        prompts.check_lengths(engine.lm, contexts, job.settings["max_gen_toks"])
        yield Answers()  # the model is ready, so timing can start
        for batch in engine.generate(requests, job.settings, job.seed):
            yield _sorted_out(batch, engine.path)


def _sorted_out(batch: Sequence[Reply], path: str) -> Answers:
    answers = Answers()
    for reply in batch:
        request = reply.request
        if reply.text is None or len(reply.text) > limits.REPLY_CHARACTERS:
            too_long = f"more than {limits.REPLY_CHARACTERS:,} characters"
            answers.failures.append((request.id, reply.failure or too_long))
        else:
            text = well_formed(reply.text)
            answers.replies.append(
                StoredReply(request.key, request.id, text, reply.cut_off, reply.tokens, path)
            )
    return answers


def _groups(asks: dict[str, Ask]) -> list[dict[str, Ask]]:
    """A group's requests together, which is what makes any prefix cache hit."""
    return list(map(dict, map_reduce(asks.items(), lambda keyed: keyed[1].group).values()))


class Team:
    """Workers take shares of whole groups as they come free. Only this process stores replies."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = workers

    def release(self) -> None:
        for worker in self._workers:
            worker.release()

    def answer(self, job: Job) -> Iterator[Answers]:
        if job.spec.in_memory or "tp_plan" in job.spec.args:
            raise InputError("Each worker loads its own model. Name one, and leave out tp_plan.")
        shares: queue.SimpleQueue[Job] = queue.SimpleQueue()
        for share in self._shares(job):
            shares.put(share)
        arrived: queue.SimpleQueue[Answers | BaseException | None] = queue.SimpleQueue()
        stop = threading.Event()

        def work(worker: Worker) -> None:
            try:
                while not stop.is_set():
                    for answers in _persistently(worker, shares.get_nowait()):
                        arrived.put(answers)
            except queue.Empty:
                arrived.put(None)
            except BaseException as error:
                arrived.put(error)

        for worker in self._workers:
            threading.Thread(target=work, args=[worker], daemon=True).start()
        try:
            for _ in self._workers:
                while (answers := arrived.get()) is not None:
                    if isinstance(answers, BaseException):
                        raise answers
                    yield answers
        finally:
            stop.set()

    def _shares(self, job: Job) -> Iterator[Job]:
        groups, named = _groups(job.asks), str(job.spec.batch_size or 1)
        worthwhile = max(_LEAST_SHARE, 2 * int(named) if named.isdigit() else 64)
        size = max(1, min(worthwhile, len(groups) // (2 * len(self._workers))))
        for part in chunked(groups, size):
            asks = {key: ask for group in part for key, ask in group.items()}
            yield replace(job, asks=_with_shared_images(asks))


def _with_shared_images(asks: dict[str, Ask]) -> dict[str, Ask]:
    """One object for each image, so that its pixels travel once."""
    images = {image.source: image for ask in asks.values() for image in ask.images}
    return {k: replace(a, images=[images[i.source] for i in a.images]) for k, a in asks.items()}


def _persistently(worker: Worker, share: Job) -> Iterator[Answers]:
    """A remote worker answers a share whole or not at all, so another try repeats no reply."""
    lost = retry_if_exception_type(WorkerLostError)
    for attempt in Retrying(retry=lost, stop=stop_after_attempt(_TRIES), reraise=True):
        with attempt:
            yield from worker.answer(share)
