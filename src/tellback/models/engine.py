"""The interface of a generation engine, and the engine that works with any harness model."""

import inspect
import logging
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

from more_itertools import peekable, take

from tellback.models.generation import Decoding
from tellback.models.prompt import RenderedRequest
from tellback.models.reply import Batch, Detokenizer, Failure, Reply
from tellback.utils.errors import RunError
from tellback.utils.files import digest
from tellback.utils.media.images import LazyImage
from tellback.utils.secrets import unwrap_secrets

logger = logging.getLogger(__name__)

T = TypeVar("T")
U = TypeVar("U")


def _prefetch_clips(requests: Sequence[RenderedRequest], count: int) -> Iterator[RenderedRequest]:
    """Yields the requests in order, while a thread decodes the clips of the next `count`."""

    def decode_frames(request: RenderedRequest) -> RenderedRequest:
        images: Any = [i.source.decode() if isinstance(i, LazyImage) else i for i in request.images]
        return replace(request, images=images)

    return prefetch(decode_frames, requests, count) if requests[0].video else iter(requests)


class Engine(ABC):
    """Generates replies with one loaded model."""

    path = "stock"  # how replies are computed, for the run's record
    has_hidden_template = False  # a server applies the chat template, which we cannot read
    has_tokenizer = False  # the model counts its limits in the tokens of `lm.tokenizer`
    checks_logits = False  # the engine raises if any logits are not finite

    def __init__(self, lm: Any) -> None:
        self.lm = lm
        self.end_marker: str | None = None  # a special token that decoding must keep

    @cached_property
    def tokenizer(self) -> Any:
        """A copy of the model's tokenizer, since another thread uses the original."""
        return deepcopy(self.lm.tokenizer) if self.has_tokenizer else None

    @cached_property
    def detokenizer(self) -> Detokenizer:
        """The decoder from tokens to replies, which keeps the tokens that mark reasoning."""
        return Detokenizer(self.tokenizer, self.end_marker)

    def add_template_args(self, decoding: Decoding, arguments: Mapping[str, Any]) -> Decoding:
        """Returns the decoding with the chat template's arguments added, if requests carry them."""
        return decoding

    def release(self) -> None:
        """Drops the reference to the model, even if a traceback still holds the engine."""
        self.lm = None

    @abstractmethod
    def generate(
        self, requests: Sequence[RenderedRequest], settings: Decoding, seed: int
    ) -> Generator[Batch, None, None]:
        """Yields replies in any order, as soon as they exist, so that they can be cached."""


def prefetch(
    prepare: Callable[[T], U], items: Iterable[T], count: int, threads: int = 1
) -> Iterator[U]:
    """Yields `prepare(item)` for each item in order, while threads prepare the next `count`."""
    pool = ThreadPoolExecutor(max_workers=threads)
    futures = (pool.submit(prepare, item) for item in items)
    try:
        upcoming = deque(islice(futures, count))
        while upcoming:
            upcoming.extend(islice(futures, 1))
            yield upcoming.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class BatchedEngine(Engine):
    """Calls the model's `generate_until`, a batch at a time."""

    def __init__(self, lm: Any, batch_size: int) -> None:
        """Stores the batch size, and turns off the model's progress bar if it has one."""
        super().__init__(lm)
        self.batch_size = batch_size
        has_progress_bar = "disable_tqdm" in inspect.signature(lm.generate_until).parameters
        self._quiet_kwargs = {"disable_tqdm": True} if has_progress_bar else {}

    def generate(
        self, requests: Sequence[RenderedRequest], settings: Decoding, seed: int
    ) -> Generator[Batch, None, None]:
        """Yields replies batch by batch, and halves the batch size when memory runs out."""
        settings = settings.without_probabilities(f"this is {self.path}")
        upcoming = peekable(_prefetch_clips(self.sort_requests(requests), self.batch_size))
        while batch := take(self.batch_size, upcoming):
            # Seeded by its content, a sampled batch comes out the same in a resumed run.
            with _seed_torch([seed, [request.seed_key for request in batch]], settings.do_sample):
                replies = self.try_generate_batch(batch, settings)
            if replies is None:
                upcoming.prepend(*batch)
            else:
                yield {request.key: reply for request, reply in zip(batch, replies, strict=True)}

    def sort_requests(self, requests: Sequence[RenderedRequest]) -> list[RenderedRequest]:
        """Returns the requests in the order for batching, which by default is unchanged."""
        return list(requests)  # a caption's questions stay together, for prefix caches

    def try_generate_batch(
        self, batch: list[RenderedRequest], settings: Decoding
    ) -> Sequence[Reply | Failure] | None:
        """Generates a batch. If memory runs out, halves the batch size and returns None."""
        try:
            return self.generate_batch(batch, settings)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback still holds the tensors.
        free_device_memory()
        if len(batch) == 1:
            raise out_of_memory_error(batch[0])
        self.batch_size = len(batch) // 2
        logger.warning("Out of memory: going on with batches of %d.", self.batch_size)
        return None

    def generate_batch(
        self, batch: list[RenderedRequest], settings: Decoding
    ) -> Sequence[Reply | Failure]:
        """Calls the model's `generate_until`, and returns a reply or failure for each request."""
        from lm_eval.api.instance import Instance

        instances = [
            Instance(
                "generate_until", {"id": request.id}, self.build_arguments(request, settings), 0
            )
            for request in batch
        ]
        texts = self.lm.generate_until(instances, **self._quiet_kwargs)
        return [
            self.build_reply(request, text, settings)
            if isinstance(text, str)
            else Failure(f"the model returned {type(text).__name__}, not text")
            for request, text in zip(batch, texts, strict=True)
        ]

    def build_arguments(self, request: RenderedRequest, settings: Decoding) -> tuple[Any, ...]:
        """Returns the `args` of the harness's `Instance` for a request."""
        images = [{"visual": list(request.images)}] if request.images else []
        return request.context, unwrap_secrets(settings.as_kwargs()), *images

    def build_reply(
        self, request: RenderedRequest, text: str, settings: Decoding
    ) -> Reply | Failure:
        """Wraps generated text in a `Reply`. Subclasses add token counts or checks."""
        return Reply(text)


def out_of_memory_error(request: RenderedRequest) -> RunError:
    """Returns the error for a request that does not fit into memory even alone."""
    return RunError(
        f"Memory ran out on {request.id}, even in a batch of its own. Use a smaller dtype, fewer "
        "pixels (--processor_args) or more devices; the replies so far are kept."
    )


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory")
    has_oom_type = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return has_oom_type or any(phrase in str(error).lower() for phrase in phrases)


def free_device_memory() -> None:
    import gc

    gc.collect()
    if "torch" in sys.modules:
        from accelerate.utils.memory import clear_device_cache

        clear_device_cache()


@contextmanager
def _seed_torch(content: object, sampled: bool) -> Iterator[None]:
    """Seeds torch from a hash of `content` inside the block, if decoding is sampled."""
    if not sampled or "torch" not in sys.modules:
        yield
        return
    import torch

    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(int(digest(content)[:15], 16))
        yield
