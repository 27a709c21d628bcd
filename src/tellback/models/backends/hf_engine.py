"""Generation with the harness's Hugging Face models, without packing."""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import compress, groupby
from typing import Any

import torch
from lm_eval.models.utils import handle_stop_sequences, resize_image
from more_itertools import all_equal, always_iterable
from torch import Tensor

from tellback.models.engine import BatchedEngine
from tellback.models.generation import Decoding
from tellback.models.prompt import RenderedRequest, too_long_with_images
from tellback.models.reply import Reply, collect_end_tokens
from tellback.models.video import build_native_video, is_native
from tellback.utils.errors import RunError, join_few


def _non_finite_error(ids: Collection[str], dtype: torch.dtype) -> RunError:
    """Returns the error for requests whose logits are NaN or infinite."""
    advice = "Its weights probably hold NaN, as after training that has diverged."
    if dtype == torch.float16:
        advice = (
            "float16 overflows easily, so add dtype=bfloat16 or dtype=float32 to its arguments."
        )
    return RunError(
        f"The model's logits are not finite (NaN or infinite) for {join_few(ids)}, so its "
        f"replies would mean nothing. {advice}"
    )


class _NonFiniteGuard:
    """A logits processor that flags rows with non-finite logits, and then forces all rows to end.
    It works on the device alone, so it adds no synchronisation to `generate`."""

    def __init__(self, endings: frozenset[int]) -> None:
        """Takes the ids of the end tokens, and starts with no row flagged."""
        self._endings = sorted(endings)
        self._end_only_scores: Tensor | None = None
        self.faulty = torch.zeros((), dtype=torch.bool)

    def __call__(self, _: Tensor, scores: Tensor) -> Tensor:
        """Flags rows with NaN or infinite logits. After any, only end tokens are allowed."""
        if self._end_only_scores is None:
            self._end_only_scores = torch.full_like(scores[0], torch.finfo(scores.dtype).min / 1e4)
            self._end_only_scores[[token for token in self._endings if token < scores.shape[1]]] = 0
        self.faulty = self.faulty | ~scores.amax(dim=1).isfinite()
        return torch.where(self.faulty.any(), self._end_only_scores, scores)


class TransformersEngine(BatchedEngine):
    """The engine for a subclass of `HFLM`, which may generate in its own way."""

    has_tokenizer = True

    def sort_requests(self, requests: Sequence[RenderedRequest]) -> list[RenderedRequest]:
        """Sorts requests longest first, as the harness does, so that the batches are the same."""
        return sorted(requests, key=lambda r: (-len(self.lm.tok_encode(r.context)), r.context))

    def build_reply(self, request: RenderedRequest, text: str, settings: Decoding) -> Reply:
        """Wraps the text in a `Reply`, with token counts and whether it reached the limit."""
        # The harness returns only text, so the counts come from tokenizing it again.
        encode = partial(self.lm.tokenizer.encode, add_special_tokens=False)
        counts = (len(encode(request.context)), len(encode(text)))
        return Reply(text, cut_off=counts[1] >= settings.max_gen_toks, tokens=counts)


class UnpackedEngine(TransformersEngine):
    """The stock path: the harness's encoding, and transformers' `generate`.

    `generate_until` would return only text, without token counts, the reason for the ending, or
    the special tokens that mark reasoning.
    """

    checks_logits = True

    @property
    def end_token_ids(self) -> frozenset[int]:
        return collect_end_tokens(self.lm.model.generation_config.eos_token_id, self.lm)

    def generate_batch(self, batch: list[RenderedRequest], settings: Decoding) -> Sequence[Reply]:
        """Runs transformers' `generate` on a batch. Raises if any logits are not finite."""
        if is_native(batch[0].video) and not all_equal(len(request.images) for request in batch):
            # Most video processors can only stack clips that have the same number of frames.
            runs = groupby(batch, lambda request: len(request.images))
            return [reply for _, run in runs for reply in self.generate_batch(list(run), settings)]
        lm, arguments = self.lm, settings.as_kwargs()
        eos = lm.tok_decode(lm.eot_token_id, skip_special_tokens=False)
        stop = handle_stop_sequences(list(always_iterable(arguments.pop("until"))), eos)
        # Unlike max_length, this overrides a checkpoint's limit and is right for encoder-decoders.
        arguments |= {"max_new_tokens": arguments.pop("max_gen_toks"), "max_length": None}
        arguments["logits_processor"] = [guard := _NonFiniteGuard(self.end_token_ids)]
        contexts = [request.context for request in batch]
        if batch[0].images:
            inputs = encode_with_images(lm, batch, settings.max_gen_toks)
            mask = inputs["attention_mask"]
            output = lm._model_multimodal_generate(inputs, stop=stop, **arguments)
        else:
            ids, mask = (part.to(lm.device) for part in lm.tok_batch_encode(contexts))
            output = lm._model_generate(ids, attention_mask=mask, stop=stop, **arguments)
        faulty = guard.faulty.view(len(batch), -1).any(dim=1).tolist()  # a request may have beams
        if any(faulty):
            raise _non_finite_error([r.id for r in compress(batch, faulty)], lm.model.dtype)
        start = 1 if lm.backend == "seq2seq" else mask.shape[1]
        return [
            self.detokenizer.decode_reply(tokens[start:], length, self.end_token_ids, settings)
            for tokens, length in zip(output.tolist(), mask.sum(dim=1).tolist(), strict=True)
        ]


def _resize_images(lm: Any, request: RenderedRequest) -> list[Any]:
    """Returns a request's images, resized to the harness model's size limits."""
    sizes = (lm.image_width, lm.image_height, lm.image_max_side)
    return [resize_image(image, *sizes) for image in request.images]


def _encode_with_videos(lm: Any, requests: Sequence[RenderedRequest]) -> Any:
    """Runs the processor on prompts and their clips, without letting it resample the frames."""
    videos = []
    for request in requests:
        assert request.video is not None
        images = _resize_images(lm, request)
        videos.append(build_native_video(images, request.video.times, lm.processor))
    encoded = lm.processor(
        text=[request.context for request in requests],
        videos=[[video.frames] for video in videos],
        video_metadata=[[video.metadata] for video in videos],
        do_sample_frames=False,
        input_data_format="channels_last",
        padding="longest",
        padding_side="left",
        return_tensors="pt",
    )
    for name in (name for name in encoded if name.startswith("pixel_values")):
        encoded[name] = encoded[name].to(lm.model.dtype)  # 16 bits would round the times
    return encoded.to(lm.device)


def encode_with_images(lm: Any, requests: Sequence[RenderedRequest], reply_tokens: int) -> Any:
    """Runs the processor on prompts and their media. Raises if they exceed the context."""
    if is_native(requests[0].video):
        encoded = _encode_with_videos(lm, requests)
    else:
        encoded = lm.tok_batch_multimodal_encode(
            [request.context for request in requests], [_resize_images(lm, r) for r in requests]
        )
    if (length := encoded["input_ids"].shape[1]) > lm.max_length - reply_tokens:
        raise too_long_with_images(length, lm.max_length - reply_tokens)
    return encoded
