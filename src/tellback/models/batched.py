"""Replies from a harness model's own `generate_until`, a batch at a time."""

import inspect
import logging
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lm_eval.api.instance import Instance
from more_itertools import peekable, take

from tellback.models.backends import abilities
from tellback.models.engine import Engine, RenderedRequest, decoded_ahead
from tellback.models.generation import Decoding
from tellback.models.reply import Batch, Failure, Reply
from tellback.models.served.images import with_images_inside
from tellback.utils.errors import RunError
from tellback.utils.files import digest
from tellback.utils.secrets import revealed

logger = logging.getLogger(__name__)


class BatchedEngine(Engine):
    def __init__(self, lm: Any, batch_size: int) -> None:
        super().__init__(lm)
        self.batch_size, self._abilities = batch_size, abilities(lm)
        has_bar = "disable_tqdm" in inspect.signature(lm.generate_until).parameters
        self._quiet = {"disable_tqdm": True} if has_bar else {}

    def generate(
        self, requests: Sequence[RenderedRequest], settings: Decoding, seed: int
    ) -> Generator[Batch, None, None]:
        settings.refuse_expected_ratings(self.path)
        coming = peekable(decoded_ahead(self.in_order(requests), self.batch_size))
        while batch := take(self.batch_size, coming):
            # Seeded by its content, a sampled batch comes out the same in a resumed run.
            with _seeded([seed, [request.key for request in batch]], settings.do_sample):
                replies = self.within_memory(batch, settings)
            if replies is None:
                coming.prepend(*batch)
            else:
                yield {request.key: reply for request, reply in zip(batch, replies, strict=True)}

    def in_order(self, requests: Sequence[RenderedRequest]) -> list[RenderedRequest]:
        if not self._abilities.uses_transformers:
            return list(requests)  # a caption's questions stay together, for prefix caches
        # The harness's own order, so that the batches, and so the replies, are the stock ones.
        return sorted(requests, key=lambda r: (-len(self.lm.tok_encode(r.context)), r.context))

    def within_memory(
        self, batch: list[RenderedRequest], settings: Decoding
    ) -> Sequence[Reply | Failure] | None:
        """The batch's replies, or None after halving a batch size that did not fit."""
        try:
            return self.generate_batch(batch, settings)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback still holds the tensors.
        free_device_memory()
        if len(batch) == 1:
            raise out_of_memory(batch[0])
        self.batch_size = len(batch) // 2
        logger.warning("Out of memory: going on with batches of %d.", self.batch_size)
        return None

    def generate_batch(
        self, batch: list[RenderedRequest], settings: Decoding
    ) -> Sequence[Reply | Failure]:
        instances = [
            Instance("generate_until", {"id": request.id}, self._arguments(request, settings), 0)
            for request in batch
        ]
        texts = self.lm.generate_until(instances, **self._quiet)
        return [self.reply(r, text, settings) for r, text in zip(batch, texts, strict=True)]

    def _arguments(self, request: RenderedRequest, settings: Decoding) -> tuple[Any, ...]:
        context, images, footage = request.context, list(request.images), request.footage
        if self._abilities.is_served and footage and footage.way == "timed_frames":
            # The harness would put all the images first, away from their times.
            context, images = with_images_inside(context, images, footage.labels), []
        return context, revealed(settings.as_kwargs()), *([{"visual": images}] if images else [])

    def reply(self, request: RenderedRequest, text: object, settings: Decoding) -> Reply | Failure:
        if not isinstance(text, str):
            return Failure(f"the model returned {type(text).__name__}, not text")
        if not text and self._abilities.is_served:
            return Failure("an empty reply, which this back end gives for failures", is_empty=True)
        if not self._abilities.loads_weights:
            return Reply(text)
        # The harness returns only text, so the counts come from tokenizing it again.
        asked, said = (
            len(self.lm.tokenizer.encode(part, add_special_tokens=False))
            for part in (request.context, text)
        )
        return Reply(text, cut_off=said >= settings.max_gen_toks, tokens=(asked, said))


def out_of_memory(request: RenderedRequest) -> RunError:
    return RunError(
        f"Memory ran out on {request.id}, even in a batch of its own. Use a smaller dtype, fewer "
        "pixels (--processor_args) or more devices; the replies so far are kept."
    )


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory")
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or any(phrase in str(error).lower() for phrase in words)


def free_device_memory() -> None:
    import gc

    gc.collect()
    if "torch" in sys.modules:
        from accelerate.utils.memory import clear_device_cache

        clear_device_cache()


@contextmanager
def _seeded(content: object, sampled: bool) -> Iterator[None]:
    if not sampled or "torch" not in sys.modules:
        yield
        return
    import torch

    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(int(digest(content)[:15], 16))
        yield
