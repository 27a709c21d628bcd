"""Replies from a Hugging Face model: packed where that is exact, else by the stock path."""

import logging
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from more_itertools import chunked, map_reduce

from tellback.models.batched import (
    free_device_memory,
    is_out_of_memory,
    out_of_memory,
)
from tellback.models.engine import RenderedRequest, ahead
from tellback.models.generation import Decoding
from tellback.models.packed import support, vision
from tellback.models.packed.allocator import freed_memory_kept
from tellback.models.packed.choosing import Rules, Sampling
from tellback.models.packed.cpu_kernels import has_slow_fused_attention
from tellback.models.packed.decoding import decode
from tellback.models.packed.group import Finished, Group
from tellback.models.packed.network import Network
from tellback.models.packed.rating import ExpectedRating
from tellback.models.packed.reading import Reading
from tellback.models.packed.scheduler import Scheduler, Sizes
from tellback.models.reply import Batch, Reply
from tellback.models.unpacked import UnpackedEngine
from tellback.models.video import is_native

logger = logging.getLogger(__name__)

_GROUPS_PREPARED_AHEAD = 2
# A reply's attention also passes over its siblings' tokens, so long replies go in smaller groups.
_REPLY_TOKENS_IN_A_GROUP, _FEWEST_PROMPTS = 16_384, 8
# A CPU wants a step and a block to stay in its cache, and shares its memory with other programs.
_CPU_SIZES = Sizes(groups=32, prompts=64, step=1024, block=64, share_of_memory=0.2)
_CPU_SIZES_FOR_PRODUCTS = replace(_CPU_SIZES, step=1536, block=192)
_ACCELERATOR_SIZES = Sizes(groups=256, prompts=64, step=8192, block=1024, share_of_memory=0.5)
Prepared = tuple[list[list[int]], list[vision.Picture]]


@dataclass(frozen=True)
class Auto:
    """As many captions or images are in flight as free memory allows."""

    most: int | None = None


class PackedEngine(UnpackedEngine):
    """Here the batch size counts captions or images in flight, each with all its questions."""

    def __init__(self, lm: Any, batch_size: int, auto: Auto | None = None) -> None:
        super().__init__(lm, batch_size)
        usual = _CPU_SIZES if lm.device.type == "cpu" else _ACCELERATOR_SIZES
        if has_slow_fused_attention(next(lm.model.parameters())):
            usual = _CPU_SIZES_FOR_PRODUCTS
        self.sizes = (
            replace(usual, groups=auto.most or usual.groups)
            if auto
            else replace(usual, groups=batch_size, share_of_memory=None)
        )
        self._in_flight = 0

    @cached_property
    def network(self) -> Network:
        return Network(self.lm.model)

    @cached_property
    def _tower(self) -> vision.VisionTower:
        return vision.VisionTower(self.network.model, self.lm.image_token_id)

    def release(self) -> None:
        super().release()
        vars(self).pop("_tower", None)
        vars(self).pop("network", None)

    def generate(
        self, requests: Sequence[RenderedRequest], settings: Decoding, seed: int
    ) -> Generator[Batch, None, None]:
        if reason := support.obstacle(self.lm, settings, has_video=is_native(requests[0].footage)):
            self.path = f"stock, because {reason}"
            logger.info("Taking the stock path, because %s.", reason)
            yield from super().generate(requests, settings, seed)
            return
        self.path = "packed"
        pending = {request.key: request for request in requests}
        while pending:
            try:
                for replies in self._packed(list(pending.values()), settings, seed):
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
        if (smaller := self.sizes.halved(self._in_flight)) is None:
            raise out_of_memory(first)
        self.sizes = smaller
        logger.warning(
            "Out of memory: going on with %d captions or images at a time, and up to %d questions "
            "of each.",
            *(smaller.groups, smaller.prompts),
        )

    def _packed(
        self, requests: list[RenderedRequest], settings: Decoding, seed: int
    ) -> Iterator[Batch]:
        rating = None
        if settings.expected_over is not None:
            rating = ExpectedRating(self.tokenizer, settings.expected_over)
        rules = _rules(settings, self.endings, rating)
        detokenizer = self.detokenizer  # made before the preparing thread takes the tokenizer
        most_prompts = max(_FEWEST_PROMPTS, _REPLY_TOKENS_IN_A_GROUP // rules.most_tokens)
        groups = _grouped(requests, min(self.sizes.prompts, most_prompts))
        prepared = ahead(
            lambda own: (own, self._prepare(own, rules.most_tokens)), groups, _GROUPS_PREPARED_AHEAD
        )
        network = self.network
        waiting = (
            Reading(self._group(own, *ready, rating, seed), is_recurrent=network.is_recurrent)
            for own, ready in prepared
        )
        sizes = replace(self.sizes, groups=min(self.sizes.groups, len(groups)))
        scheduler = Scheduler(waiting, sizes, rules, network.device)
        try:
            with freed_memory_kept(self.lm.device.type):
                for finished in decode(network, scheduler):
                    if rating:
                        yield dict(pair for own in finished for pair in _ratings(own, rating))
                        continue
                    yield {
                        request.key: detokenizer.reply(reply, len(prompt), self.endings, settings)
                        for own in finished
                        for request, prompt, reply in zip(
                            own.group.tag, own.group.tokens, own.replies, strict=True
                        )
                    }
        finally:
            self._in_flight = len(scheduler.in_flight)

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
        seed: int,
    ) -> Group:
        seeds = [request.seed(seed) for request in requests]
        if rating:
            tokens = [[*prompt, *stem] for prompt in tokens for stem in rating.stems]
        if not pictures:
            return Group(requests, tokens, [np.arange(len(own))[None] for own in tokens], seeds)
        images = self._tower.images(pictures)
        if any(prompt.count(images.token) != len(images.features) for prompt in tokens):
            raise ValueError(f"the image tokens of {requests[0].id} do not match its images")
        positions = [self._tower.positions(prompt, pictures) for prompt in tokens]
        return Group(requests, tokens, positions, seeds, images)


def _rules(settings: Decoding, endings: frozenset[int], rating: ExpectedRating | None) -> Rules:
    filters = {name: settings.extras.get(name) for name in ("top_k", "top_p", "min_p")}
    return Rules(
        most_tokens=settings.max_gen_toks,
        ending_tokens=endings,
        repetition_penalty=settings.extras.get("repetition_penalty", 1.0),
        sampling=Sampling(settings.temperature, **filters) if settings.do_sample else None,
        watched_tokens=tuple(rating.tokens) if rating else (),
    )


def _grouped(requests: Sequence[RenderedRequest], most: int) -> list[list[RenderedRequest]]:
    """Requests with the same group and images, with a group's parts next to each other."""

    def sources(request: RenderedRequest) -> tuple[object, ...]:
        return tuple(getattr(image, "source", id(image)) for image in request.images)

    return [
        part
        for group in map_reduce(requests, lambda request: request.group).values()
        for alike in map_reduce(group, sources).values()
        for part in chunked(sorted(alike, key=lambda request: request.context), most)
    ]


def _ratings(finished: Finished, rating: ExpectedRating) -> Iterator[tuple[str, Reply]]:
    group, each = finished.group, len(rating.stems)
    for index, request in enumerate(group.tag):
        mean = rating.mean(finished.watched[index * each : (index + 1) * each])
        yield request.key, Reply(f"{mean:.6f}", tokens=(len(group.tokens[index * each]), 1))
