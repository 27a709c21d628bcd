"""Replies from a Hugging Face model: packed where that is exact, else by the stock path."""

import logging
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from more_itertools import chunked, constrained_batches, map_reduce

from tellback.models.backends.hf_engine import UnpackedEngine
from tellback.models.engine import (
    ahead,
    free_device_memory,
    is_out_of_memory,
    out_of_memory,
)
from tellback.models.generation import Decoding
from tellback.models.mean_rating import TOP_TOKENS, list_tokens, with_mean
from tellback.models.packed import self_check, support, vision
from tellback.models.packed.decode import DecodeRules, LogitsNotFiniteError, Sampler
from tellback.models.packed.device import freed_memory_kept, has_slow_fused_attention
from tellback.models.packed.network import Network
from tellback.models.packed.prefill import Prefill
from tellback.models.packed.scheduler import Scheduler, Sizes, run_steps
from tellback.models.packed.tree import Finished, ImageFeatures, PromptGroup
from tellback.models.prompt import RenderedRequest
from tellback.models.record import FELL_BACK
from tellback.models.reply import Batch, Detokenizer, Reply
from tellback.models.video import is_native
from tellback.utils.errors import TellbackError, excerpt

logger = logging.getLogger(__name__)

_GROUPS_PREPARED_AHEAD, _PREPARING_THREADS = 2, 4
_PIXEL_BYTES_IN_A_PASS = 384 << 20  # of the vision tower; 16 photographs of a megapixel
_NOT_FINITE = "the packed path's logits are not finite"
# A reply's attention also passes over its siblings' tokens, so long replies go in smaller groups.
_REPLY_TOKENS_IN_A_GROUP, _FEWEST_PROMPTS = 16_384, 8
# A CPU wants a step and a block to stay in its cache, and shares its memory with other programs.
_CPU_SIZES = Sizes(groups=32, prompts=64, step=1536, block=96, share_of_memory=0.2, drafts=48)
_CPU_SIZES_FOR_PRODUCTS = replace(_CPU_SIZES, block=192)
_ACCELERATOR_SIZES = Sizes(
    groups=256, prompts=64, step=8192, block=1024, share_of_memory=0.5, drafts=1024, images=16
)


class _Prepared(NamedTuple):
    """A group of requests, with the tokens of each and the pictures that they share."""

    requests: list[RenderedRequest]
    tokens: list[list[int]]
    pictures: list[vision.Picture]


def _tokenize(lm: Any, requests: list[RenderedRequest]) -> _Prepared:
    ids, real = lm.tok_batch_encode([request.context for request in requests])
    tokens = [row[mask.bool()].tolist() for row, mask in zip(ids, real, strict=True)]
    return _Prepared(requests, tokens, [])


def _preprocess(lm: Any, reply_tokens: int, requests: list[RenderedRequest]) -> _Prepared:
    if not requests[0].images:
        return _tokenize(lm, requests)
    return _Prepared(requests, *vision.preprocess(lm, requests, reply_tokens))


def _count_pixel_bytes(group: _Prepared) -> int:
    return sum(picture.pixels.nbytes for picture in group.pictures)


@dataclass(frozen=True)
class AutoBatch:
    """As many captions or images are in flight as free memory allows."""

    most: int | None = None


class _WrongLogitsError(Exception):
    """`suspects` are the requests for which the model's own logits may not be finite."""

    def __init__(self, message: str, suspects: Sequence[RenderedRequest] = ()) -> None:
        super().__init__(message)
        self.suspects = suspects


class PackedEngine(UnpackedEngine):
    """Here the batch size counts captions or images in flight, each with all its questions."""

    def __init__(self, lm: Any, batch_size: int, auto: AutoBatch | None = None) -> None:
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
        self.distances: dict[str, float] = {}  # from the stock logits, in each check so far
        self._fault: str | None = None  # why this model is no longer packed

    @cached_property
    def network(self) -> Network:
        return Network(self.lm.model)

    @cached_property
    def _tower(self) -> vision.VisionTower:
        in_batches = self.sizes.images > 1
        return vision.VisionTower(self.network.model, self.lm.image_token_id, in_batches=in_batches)

    def release(self) -> None:
        super().release()
        self._drop_network()

    def _drop_network(self) -> None:
        vars(self).pop("_tower", None)
        vars(self).pop("network", None)

    def generate(
        self, requests: Sequence[RenderedRequest], settings: Decoding, seed: int
    ) -> Generator[Batch, None, None]:
        pending = {request.key: request for request in requests}
        reason = support.obstacle(self.lm, settings, has_video=is_native(requests[0].video))
        if reason:
            logger.info("Taking the stock path, because %s.", reason)
        elif self._fault is None:
            self.path = "packed"
            try:
                self._check_itself(requests[0])
                yield from self._within_memory(pending, settings, seed)
                return
            except TellbackError:
                raise
            except _WrongLogitsError as error:
                self._fault, suspects = str(error), error.suspects
            except Exception as error:
                cause = f"{type(error).__name__}: {excerpt(str(error), 200)}"
                self._fault, suspects = f"the packed path failed ({cause})", []
            self._drop_network()
            free_device_memory()
            # If the model itself is at fault, the stock path says so, and the run stops here.
            for suspect in suspects:
                self.within_memory([suspect], settings.for_text)
            logger.warning("Taking the stock path, because %s.", self._fault)
        self.path = f"stock, because {reason or self._fault}"
        fell_back = {} if reason else {FELL_BACK: self._fault}
        for batch in super().generate(list(pending.values()), settings, seed):
            yield {
                key: reply.but(settings=fell_back) if isinstance(reply, Reply) else reply
                for key, reply in batch.items()
            }

    def _check_itself(self, first: RenderedRequest) -> None:
        """Once for each model, since no test can cover every device and every checkpoint."""
        lm, sizes, checked = self.lm, self.sizes, self.distances
        if "text" not in checked:
            checked["text"] = self_check.distance_on_text(lm, self.network, sizes)
        if first.images and "an image" not in checked:
            checked["an image"] = self_check.distance_on_an_image(
                lm, self.network, self._tower, sizes
            )
        tolerance = self_check.TOLERANCE.get(lm.model.dtype, min(self_check.TOLERANCE.values()))
        for what, distance in checked.items():
            if distance == float("inf"):
                raise _WrongLogitsError(_NOT_FINITE, [first])
            if distance > tolerance:
                raise _WrongLogitsError(
                    f"the packed path's logits for {what} differ from the stock ones by "
                    f"{distance:.1%}, where {tolerance:.1%} is allowed"
                )

    def _within_memory(
        self, pending: dict[str, RenderedRequest], settings: Decoding, seed: int
    ) -> Iterator[Batch]:
        """Answers and removes the pending requests."""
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
        rules = _rules(settings, self.endings)
        detokenizer = self.detokenizer  # made before the preparing thread takes the tokenizer
        most_prompts = max(_FEWEST_PROMPTS, _REPLY_TOKENS_IN_A_GROUP // rules.most_tokens)
        groups = _grouped(requests, min(self.sizes.prompts, most_prompts))
        network = self.network
        waiting = (
            Prefill(self._group(*ready, seed), is_recurrent=network.is_recurrent)
            for ready in self._prepare_and_encode(groups, rules.most_tokens)
        )
        sizes = replace(self.sizes, groups=min(self.sizes.groups, len(groups)))
        scheduler = Scheduler(waiting, sizes, rules, network.device)
        try:
            with freed_memory_kept(self.lm.device.type):
                for finished in run_steps(network, scheduler):
                    yield {
                        key: reply
                        for done in finished
                        for key, reply in self._read_replies(done, detokenizer, settings)
                    }
        except LogitsNotFiniteError as error:
            raise _WrongLogitsError(_NOT_FINITE, scheduler.in_flight[error.lanes[0]].tag) from None
        finally:
            self._in_flight = len(scheduler.in_flight)

    def _read_replies(
        self, done: Finished, detokenizer: Detokenizer, settings: Decoding
    ) -> Iterator[tuple[str, Reply]]:
        for index, request in enumerate(done.group.tag):
            tokens, prompt_length = done.replies[index], len(done.group.tokens[index])
            reply = detokenizer.reply(tokens, prompt_length, self.endings, settings)
            if settings.expected_over:
                listed = list_tokens(zip(tokens, done.logprobs[index], strict=True), detokenizer)
                reply = with_mean(reply, listed, settings.expected_over)
            yield request.key, reply

    def _prepare_and_encode(
        self, groups: list[list[RenderedRequest]], reply_tokens: int
    ) -> Iterator[tuple[_Prepared, ImageFeatures | None]]:
        """Prepares groups in other threads, and encodes the images of several groups at once."""
        if not (images_each := max(len(group[0].images) for group in groups)):
            for group in ahead(partial(_tokenize, self.lm), groups, _GROUPS_PREPARED_AHEAD):
                yield group, None
            return
        lm, together = vision.copy_for_threads(self.lm), max(1, self.sizes.images // images_each)
        prepared = ahead(
            partial(_preprocess, lm, reply_tokens),
            groups,
            count=max(together, _GROUPS_PREPARED_AHEAD),
            threads=_PREPARING_THREADS if self.sizes.images > 1 else 1,
        )
        for batch in constrained_batches(
            prepared, _PIXEL_BYTES_IN_A_PASS, together, _count_pixel_bytes, strict=False
        ):
            features = self._tower.encode_groups([group.pictures for group in batch])
            yield from zip(batch, features, strict=True)

    def _group(
        self,
        prepared: _Prepared,
        images: ImageFeatures | None,
        seed: int,
    ) -> PromptGroup:
        requests, tokens, pictures = prepared
        seeds = [request.seed(seed) for request in requests]
        if images is None:
            return PromptGroup(
                requests, tokens, [np.arange(len(prompt))[None] for prompt in tokens], seeds
            )
        if any(prompt.count(images.token) != len(images.features) for prompt in tokens):
            raise ValueError(f"the image tokens of {requests[0].id} do not match its images")
        positions = [self._tower.positions(prompt, pictures) for prompt in tokens]
        return PromptGroup(requests, tokens, positions, seeds, images)


def _rules(settings: Decoding, endings: frozenset[int]) -> DecodeRules:
    filters = {name: settings.extras.get(name) for name in ("top_k", "top_p", "min_p")}
    return DecodeRules(
        most_tokens=settings.max_gen_toks,
        ending_tokens=endings,
        repetition_penalty=settings.extras.get("repetition_penalty", 1.0),
        sampler=Sampler(settings.temperature, **filters) if settings.do_sample else None,
        top_logprobs=TOP_TOKENS if settings.expected_over else 0,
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
