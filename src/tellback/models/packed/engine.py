"""Generates replies with a Hugging Face model, packed if that is exact and otherwise stock."""

import logging
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from more_itertools import chunked, constrained_batches, map_reduce

from tellback.models.backends.hf_engine import UnpackedEngine
from tellback.models.engine import (
    free_device_memory,
    is_out_of_memory,
    out_of_memory_error,
    prefetch,
)
from tellback.models.generation import Decoding
from tellback.models.mean_rating import TOP_TOKENS, add_mean_rating, list_tokens
from tellback.models.packed import self_check, support, vision
from tellback.models.packed.decode import DecodeRules, LogitsNotFiniteError, Sampler
from tellback.models.packed.device import has_slow_fused_attention, retain_freed_memory
from tellback.models.packed.network import Network
from tellback.models.packed.prefill import Prefill
from tellback.models.packed.scheduler import BatchSizes, Scheduler, run_steps
from tellback.models.packed.tree import FinishedGroup, ImageFeatures, PromptGroup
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
CPU_SIZES = BatchSizes(groups=32, prompts=64, step=1536, block=96, share_of_memory=0.2, drafts=48)
_CPU_SIZES_FOR_PRODUCTS = replace(CPU_SIZES, block=192)
ACCELERATOR_SIZES = BatchSizes(
    groups=256, prompts=64, step=8192, block=1024, share_of_memory=0.5, drafts=1024, images=16
)


class _PreparedGroup(NamedTuple):
    """A group of requests, with the tokens of each and the pictures that they share."""

    requests: list[RenderedRequest]
    tokens: list[list[int]]
    pictures: list[vision.Picture]


def _tokenize(lm: Any, requests: list[RenderedRequest]) -> _PreparedGroup:
    """Tokenizes a group of text-only requests, without padding."""
    ids, real = lm.tok_batch_encode([request.context for request in requests])
    tokens = [row[mask.bool()].tolist() for row, mask in zip(ids, real, strict=True)]
    return _PreparedGroup(requests, tokens, [])


def _preprocess(lm: Any, reply_tokens: int, requests: list[RenderedRequest]) -> _PreparedGroup:
    """Tokenizes a group's requests, and preprocesses the images that they share."""
    if not requests[0].images:
        return _tokenize(lm, requests)
    return _PreparedGroup(requests, *vision.preprocess(lm, requests, reply_tokens))


def _count_pixel_bytes(group: _PreparedGroup) -> int:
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
        """Chooses the batch sizes for the model's device. With `auto`, free memory limits them."""
        super().__init__(lm, batch_size)
        defaults = CPU_SIZES if lm.device.type == "cpu" else ACCELERATOR_SIZES
        if has_slow_fused_attention(next(lm.model.parameters())):
            defaults = _CPU_SIZES_FOR_PRODUCTS
        if auto:
            self.sizes = replace(defaults, groups=auto.most or defaults.groups)
        else:
            self.sizes = replace(defaults, groups=batch_size, share_of_memory=None)
        self._in_flight = 0
        self.distances: dict[str, float] = {}  # from the stock logits, in each check so far
        self._fallback_reason: str | None = None  # why this model is no longer packed

    @cached_property
    def network(self) -> Network:
        """A wrapper that runs the loaded model on packed batches, and shares its weights."""
        return Network(self.lm.model)

    @cached_property
    def _tower(self) -> vision.VisionTower:
        """The image encoder of the loaded model, with a cache of image features."""
        in_batches = self.sizes.images > 1
        return vision.VisionTower(self.network.model, self.lm.image_token_id, in_batches=in_batches)

    def release(self) -> None:
        """Drops the references to the model and its wrappers, so that memory can be freed."""
        super().release()
        self._drop_network()

    def _drop_network(self) -> None:
        """Discards the cached model wrapper and image encoder, which are rebuilt on next use."""
        vars(self).pop("_tower", None)
        vars(self).pop("network", None)

    def generate(
        self, requests: Sequence[RenderedRequest], settings: Decoding, seed: int
    ) -> Generator[Batch, None, None]:
        """Yields replies computed with shared prefixes, falling back to plain `generate`."""
        pending = {request.key: request for request in requests}
        reason = support.find_obstacle(self.lm, settings, has_video=is_native(requests[0].video))
        if reason:
            logger.info("Taking the stock path, because %s.", reason)
        elif self._fallback_reason is None:
            self.path = "packed"
            try:
                self._run_self_check(requests[0])
                yield from self._generate_pending(pending, settings, seed)
                return
            except TellbackError:
                raise
            except _WrongLogitsError as error:
                self._fallback_reason, suspects = str(error), error.suspects
            except Exception as error:
                cause = f"{type(error).__name__}: {excerpt(str(error), 200)}"
                self._fallback_reason, suspects = f"the packed path failed ({cause})", []
            self._drop_network()
            free_device_memory()
            # If the model itself is at fault, the stock path says so, and the run stops here.
            for suspect in suspects:
                self.try_generate_batch([suspect], settings.without_mean_rating)
            logger.warning("Taking the stock path, because %s.", self._fallback_reason)
        self.path = f"stock, because {reason or self._fallback_reason}"
        fell_back = {} if reason else {FELL_BACK: self._fallback_reason}
        for batch in super().generate(list(pending.values()), settings, seed):
            yield {
                key: reply.with_changes(settings=fell_back) if isinstance(reply, Reply) else reply
                for key, reply in batch.items()
            }

    def _run_self_check(self, first: RenderedRequest) -> None:
        """Raises if the packed logits differ from the model's own. Each check runs only once."""
        lm, sizes, checked = self.lm, self.sizes, self.distances
        if "text" not in checked:
            checked["text"] = self_check.measure_error_on_text(lm, self.network, sizes)
        if first.images and "an image" not in checked:
            checked["an image"] = self_check.measure_error_on_image(
                lm, self.network, self._tower, sizes
            )
        tolerance = self_check.TOLERANCE.get(lm.model.dtype, min(self_check.TOLERANCE.values()))
        for input_kind, distance in checked.items():
            if distance == float("inf"):
                raise _WrongLogitsError(_NOT_FINITE, [first])
            if distance > tolerance:
                raise _WrongLogitsError(
                    f"the packed path's logits for {input_kind} differ from the stock ones by "
                    f"{distance:.1%}, where {tolerance:.1%} is allowed"
                )

    def _generate_pending(
        self, pending: dict[str, RenderedRequest], settings: Decoding, seed: int
    ) -> Iterator[Batch]:
        """Answers and removes the pending requests, shrinking the batch when memory runs out."""
        while pending:
            try:
                for replies in self._generate_packed(list(pending.values()), settings, seed):
                    for key in replies:
                        del pending[key]
                    yield replies
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if pending:
                self._shrink_batch(next(iter(pending.values())))

    def _shrink_batch(self, first: RenderedRequest) -> None:
        """Halves the batch after running out of memory, or raises if it cannot get smaller."""
        vars(self).pop("_tower", None)  # with the features that it keeps
        free_device_memory()
        if (smaller := self.sizes.halve(self._in_flight)) is None:
            raise out_of_memory_error(first)
        self.sizes = smaller
        logger.warning(
            "Out of memory: going on with %d captions or images at a time, and up to %d questions "
            "of each.",
            *(smaller.groups, smaller.prompts),
        )

    def _generate_packed(
        self, requests: list[RenderedRequest], settings: Decoding, seed: int
    ) -> Iterator[Batch]:
        """Runs the requests through the scheduler, and yields each step's finished replies."""
        rules = _build_decode_rules(settings, self.end_token_ids)
        detokenizer = self.detokenizer  # made before the preparing thread takes the tokenizer
        most_prompts = max(_FEWEST_PROMPTS, _REPLY_TOKENS_IN_A_GROUP // rules.most_tokens)
        groups = _group_requests(requests, min(self.sizes.prompts, most_prompts))
        network = self.network
        waiting = (
            Prefill(self._build_prompt_group(*ready, seed), is_recurrent=network.is_recurrent)
            for ready in self._prepare_and_encode(groups, rules.most_tokens)
        )
        sizes = replace(self.sizes, groups=min(self.sizes.groups, len(groups)))
        scheduler = Scheduler(waiting, sizes, rules, network.device)
        try:
            with retain_freed_memory(self.lm.device.type):
                for finished in run_steps(network, scheduler):
                    yield dict(self._detokenize_replies(finished, detokenizer, settings))
        except LogitsNotFiniteError as error:
            raise _WrongLogitsError(_NOT_FINITE, scheduler.in_flight[error.lanes[0]].tag) from None
        finally:
            self._in_flight = len(scheduler.in_flight)

    def _detokenize_replies(
        self, finished: list[FinishedGroup], detokenizer: Detokenizer, settings: Decoding
    ) -> Iterator[tuple[str, Reply]]:
        """Yields each finished request's key and decoded reply, with any mean rating."""
        for done in finished:
            for index, request in enumerate(done.group.tag):
                tokens, prompt_length = done.replies[index], len(done.group.tokens[index])
                reply = detokenizer.decode_reply(
                    tokens, prompt_length, self.end_token_ids, settings
                )
                if settings.expected_over:
                    steps = zip(tokens, done.logprobs[index], strict=True)
                    top_tokens = list_tokens(steps, detokenizer)
                    reply = add_mean_rating(reply, top_tokens, settings.expected_over)
                yield request.key, reply

    def _prepare_and_encode(
        self, groups: list[list[RenderedRequest]], reply_tokens: int
    ) -> Iterator[tuple[_PreparedGroup, ImageFeatures | None]]:
        """Prepares groups in other threads, and encodes the images of several groups at once."""
        if not (images_each := max(len(group[0].images) for group in groups)):
            for group in prefetch(partial(_tokenize, self.lm), groups, _GROUPS_PREPARED_AHEAD):
                yield group, None
            return
        lm, together = vision.copy_for_threads(self.lm), max(1, self.sizes.images // images_each)
        prepared = prefetch(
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

    def _build_prompt_group(
        self, prepared: _PreparedGroup, images: ImageFeatures | None, seed: int
    ) -> PromptGroup:
        """Bundles a group's tokens, position ids, seeds and image features for the scheduler."""
        requests, tokens, pictures = prepared
        seeds = [request.derive_seed(seed) for request in requests]
        if images is None:
            return PromptGroup.from_text(requests, tokens, seeds)
        if any(prompt.count(images.token) != len(images.features) for prompt in tokens):
            raise ValueError(f"the image tokens of {requests[0].id} do not match its images")
        positions = [self._tower.compute_positions(prompt, pictures) for prompt in tokens]
        return PromptGroup(requests, tokens, positions, seeds, images)


def _build_decode_rules(settings: Decoding, endings: frozenset[int]) -> DecodeRules:
    """Converts generation settings to the token limit, end tokens, penalty and sampler."""
    filters = {name: settings.extras.get(name) for name in ("top_k", "top_p", "min_p")}
    return DecodeRules(
        most_tokens=settings.max_gen_toks,
        ending_tokens=endings,
        repetition_penalty=settings.extras.get("repetition_penalty", 1.0),
        sampler=Sampler(settings.temperature, **filters) if settings.do_sample else None,
        top_logprobs=TOP_TOKENS if settings.expected_over else 0,
    )


def _group_requests(
    requests: Sequence[RenderedRequest], max_size: int
) -> list[list[RenderedRequest]]:
    """Splits requests into lists of at most `max_size` that share their group and images."""

    def get_image_sources(request: RenderedRequest) -> tuple[object, ...]:
        return tuple(getattr(image, "source", id(image)) for image in request.images)

    return [
        part
        for group in map_reduce(requests, lambda request: request.group).values()
        for same_images in map_reduce(group, get_image_sources).values()
        for part in chunked(sorted(same_images, key=lambda request: request.context), max_size)
    ]
