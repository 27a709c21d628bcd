"""Replies from a Hugging Face model: packed where that is exact, else by the stock path."""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import torch
from more_itertools import chunked, map_reduce

from tellback.models.batched import (
    free_device_memory,
    is_out_of_memory,
    out_of_memory,
)
from tellback.models.engine import RenderedRequest
from tellback.models.generation import Decoding
from tellback.models.packed import support, vision
from tellback.models.packed.allocator import freed_memory_kept
from tellback.models.packed.decoding import Rules, Sizes, decode
from tellback.models.packed.group import Group, Prompts
from tellback.models.packed.rating import ExpectedRating
from tellback.models.reply import Batch, Reply
from tellback.models.unpacked import UnpackedEngine

logger = logging.getLogger(__name__)

_PROMPTS_IN_A_GROUP = 64
_GROUPS_PREPARED_AHEAD = 2
# Tokens in a step and in an attention block. A CPU wants them to stay in its cache.
_CPU_SIZES, _ACCELERATOR_SIZES = (1024, 64), (8192, 1024)
Prepared = tuple[list[list[int]], list[vision.Picture]]


class PackedEngine(UnpackedEngine):
    """Here the batch size counts captions or images in flight, each with all its questions."""

    def __init__(self, lm: Any, batch_size: int) -> None:
        super().__init__(lm, batch_size)
        step, block = _CPU_SIZES if lm.device.type == "cpu" else _ACCELERATOR_SIZES
        self.sizes = Sizes(batch_size, _PROMPTS_IN_A_GROUP, step, block)

    @cached_property
    def _tower(self) -> vision.VisionTower:
        return vision.VisionTower(self.lm)

    def generate(
        self, requests: Sequence[RenderedRequest], settings: Decoding, seed: int
    ) -> Generator[Batch, None, None]:
        if reason := support.obstacle(self.lm, settings):
            self.path = f"stock, because {reason}"
            logger.info("Taking the stock path, because %s.", reason)
            yield from super().generate(requests, settings, seed)
            return
        self.path = "packed"
        pending = {request.key: request for request in requests}
        while pending:
            try:
                for replies in self._packed(list(pending.values()), settings):
                    for key in replies:
                        del pending[key]
                    yield replies
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if pending:
                self._shrink(next(iter(pending.values())))

    def _shrink(self, first: RenderedRequest) -> None:
        vars(self).pop("_tower", None)  # with the features that it keeps
        free_device_memory()
        if (smaller := self.sizes.halved()) is None:
            raise out_of_memory(first)
        self.sizes = smaller
        logger.warning("Out of memory: going on with %s.", smaller)

    def _packed(self, requests: list[RenderedRequest], settings: Decoding) -> Iterator[Batch]:
        rating = None
        if settings.expected_over is not None:
            rating = ExpectedRating(self.tokenizer, settings.expected_over)
        rules = Rules(
            most_tokens=settings.max_gen_toks,
            ending_tokens=self.endings,
            repetition_penalty=settings.extras.get("repetition_penalty", 1.0),
            watched_tokens=rating.tokens if rating else (),
        )
        detokenizer = self.detokenizer  # made before the preparing thread takes the tokenizer
        prepared = _ahead(
            lambda own: self._prepare(own, rules.most_tokens),
            _grouped(requests, self.sizes.prompts),
        )
        groups = (self._group(own, *ready, rating) for own, ready in prepared)
        with freed_memory_kept(self.lm.device.type):
            for finished in decode(self.lm.model, groups, self.sizes, rules):
                if rating:
                    yield dict(pair for group in finished for pair in _ratings(group, rating))
                else:
                    yield {
                        request.key: detokenizer.reply(reply, len(prompt), self.endings, settings)
                        for group in finished
                        for request, prompt, reply in zip(
                            group.tag, group.prompts.tokens, group.replies, strict=True
                        )
                    }

    def _prepare(self, requests: list[RenderedRequest], reply_tokens: int) -> Prepared:
        if requests[0].images:
            return vision.preprocess(self.lm, requests, reply_tokens)
        ids, real = self.lm.tok_batch_encode([request.context for request in requests])
        return [row[mask.bool()].tolist() for row, mask in zip(ids, real, strict=True)], []

    def _group(
        self,
        requests: list[RenderedRequest],
        tokens: list[list[int]],
        pictures: list[vision.Picture],
        rating: ExpectedRating | None,
    ) -> Group:
        if rating:
            tokens = [[*prompt, *stem] for prompt in tokens for stem in rating.stems]
        if not pictures:
            return Group(requests, Prompts(tokens, [torch.arange(len(p))[None] for p in tokens]))
        features, image_token = self._tower.features(pictures), self.lm.image_token_id
        if any(prompt.count(image_token) != len(features) for prompt in tokens):
            raise ValueError(f"the image tokens of {requests[0].id} do not match its images")
        positions = [self._tower.positions(prompt, pictures) for prompt in tokens]
        return Group(requests, Prompts(tokens, positions, image_token, features))


def _grouped(requests: Sequence[RenderedRequest], most: int) -> list[list[RenderedRequest]]:
    """Requests with the same group and images, with a group's parts next to each other."""

    def sources(request: RenderedRequest) -> tuple[object, ...]:
        return tuple(getattr(image, "source", id(image)) for image in request.images)

    return [
        part
        for group in map_reduce(requests, lambda request: request.group).values()
        for alike in map_reduce(group, sources).values()
        for part in chunked(alike, most)
    ]


def _ahead(
    prepare: Callable[[list[RenderedRequest]], Prepared], groups: list[list[RenderedRequest]]
) -> Iterator[tuple[list[RenderedRequest], Prepared]]:
    """Decode, resize and tokenize the next groups while the model works on this one."""
    with ThreadPoolExecutor(max_workers=1) as pool:
        futures: deque[Future[Prepared]] = deque()
        for index, group in enumerate(groups):
            for coming in groups[index + len(futures) : index + _GROUPS_PREPARED_AHEAD + 1]:
                futures.append(pool.submit(prepare, coming))
            yield group, futures.popleft().result()


def _ratings(group: Group, rating: ExpectedRating) -> Iterator[tuple[str, Reply]]:
    watched, each = [row for row in group.watched if row is not None], len(rating.stems)
    for index, request in enumerate(group.tag):
        mean = rating.mean(watched[index * each : (index + 1) * each])
        yield request.key, Reply(f"{mean:.6f}", tokens=(len(group.prompts.tokens[index * each]), 1))
