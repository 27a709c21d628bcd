"""What every way of getting replies from a model has in common."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

from tellback.models.backends import abilities
from tellback.models.detokenizer import Detokenizer
from tellback.models.generation import Decoding
from tellback.models.reply import Batch
from tellback.models.video import VideoFrames
from tellback.utils.files import digest
from tellback.utils.media.images import LazyImage


@dataclass(frozen=True)
class RenderedRequest:
    key: str  # under which its reply is stored
    id: str
    group: str
    context: Any  # the prompt, as this model must be given it
    images: Sequence[LazyImage]
    needs_text: bool = False  # an empty reply from a server is then a failure
    footage: VideoFrames | None = None

    def seed(self, of_run: int) -> int:
        """Seeded by request, a sampled reply does not depend on what shares its batch."""
        return int(digest([of_run, self.key])[:15], 16)


def decoded_ahead(requests: Sequence[RenderedRequest], count: int) -> Iterator[RenderedRequest]:
    """A clip is slow to decode, so the next few are decoded while the model works."""

    def decoded(request: RenderedRequest) -> RenderedRequest:
        images: Any = [i.source.decode() if isinstance(i, LazyImage) else i for i in request.images]
        return replace(request, images=images)

    return ahead(decoded, requests, count) if requests[0].footage else iter(requests)


class Engine(ABC):
    path = "stock"  # how replies are computed, for the run's record

    def __init__(self, lm: Any) -> None:
        self.lm = lm
        self.end_marker: str | None = None  # a special token that decoding must keep

    @cached_property
    def tokenizer(self) -> Any:
        """A copy, since the original may be busy in a thread that prepares prompts."""
        return deepcopy(self.lm.tokenizer) if abilities(self.lm).loads_weights else None

    @cached_property
    def detokenizer(self) -> Detokenizer:
        return Detokenizer(self.tokenizer, self.end_marker)

    def release(self) -> None:
        """Let go of the model, even if a traceback still holds the engine."""
        self.lm = None

    @abstractmethod
    def generate(
        self, requests: Sequence[RenderedRequest], settings: Decoding, seed: int
    ) -> Generator[Batch, None, None]:
        """Yield replies in any order, as soon as they exist, so that they can be stored."""


T = TypeVar("T")
U = TypeVar("U")


def ahead(prepare: Callable[[T], U], items: Iterable[T], count: int) -> Iterator[U]:
    pool = ThreadPoolExecutor(max_workers=1)
    futures = (pool.submit(prepare, item) for item in items)
    try:
        coming = deque(islice(futures, count))
        while coming:
            coming.extend(islice(futures, 1))
            yield coming.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
