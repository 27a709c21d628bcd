"""The harness's Hugging Face models, asked without packing."""

from collections.abc import Collection, Sequence
from itertools import compress, groupby
from typing import Any

import torch
from lm_eval.models.utils import handle_stop_sequences, resize_image
from more_itertools import all_equal, always_iterable
from torch import Tensor

from tellback.models.engine import BatchedEngine
from tellback.models.generation import Decoding
from tellback.models.prompt import RenderedRequest, too_long_with_images
from tellback.models.reply import Reply, ending_tokens
from tellback.models.video import NativeVideo, is_native, video_of
from tellback.utils.errors import RunError, first_few


def _not_finite(ids: Collection[str], dtype: torch.dtype) -> RunError:
    advice = "Its weights probably hold NaN, as after training that has diverged."
    if dtype == torch.float16:
        advice = (
            "float16 overflows easily, so add dtype=bfloat16 or dtype=float32 to its arguments."
        )
    return RunError(
        f"The model's logits are not finite (NaN or infinite) for {first_few(ids)}, so its "
        f"replies would mean nothing. {advice}"
    )


class _FiniteLogits:
    """Notes on the device which rows have had a logit that is not finite, and then ends them all.

    `generate` waits for the device to see whether its rows have ended, so this need not.
    """

    def __init__(self, endings: frozenset[int]) -> None:
        self._endings = sorted(endings)
        self._only_endings: Tensor | None = None
        self.faulty = torch.zeros((), dtype=torch.bool)

    def __call__(self, _: Tensor, scores: Tensor) -> Tensor:
        if self._only_endings is None:
            self._only_endings = torch.full_like(scores[0], torch.finfo(scores.dtype).min / 1e4)
            self._only_endings[[token for token in self._endings if token < scores.shape[1]]] = 0
        self.faulty = self.faulty | ~scores.amax(dim=1).isfinite()
        return torch.where(self.faulty.any(), self._only_endings, scores)


class TransformersEngine(BatchedEngine):
    """For a subclass of `HFLM`, which may have another way to generate."""

    has_tokenizer = True

    def in_order(self, requests: Sequence[RenderedRequest]) -> list[RenderedRequest]:
        """Sorts as the harness does, so that the batches and the replies are the stock ones."""
        return sorted(requests, key=lambda r: (-len(self.lm.tok_encode(r.context)), r.context))

    def reply(self, request: RenderedRequest, text: str, settings: Decoding) -> Reply:
        # The harness returns only text, so the counts come from tokenizing it again.
        asked, said = (
            len(self.lm.tokenizer.encode(part, add_special_tokens=False))
            for part in (request.context, text)
        )
        return Reply(text, cut_off=said >= settings.max_gen_toks, tokens=(asked, said))


class UnpackedEngine(TransformersEngine):
    """The stock path: the harness's encoding, and transformers' `generate`.

    `generate_until` would return only text, without token counts, the reason for the ending, or
    the special tokens that mark reasoning.
    """

    watches_logits = True

    @property
    def endings(self) -> frozenset[int]:
        return ending_tokens(self.lm.model.generation_config.eos_token_id, self.lm)

    def generate_batch(self, batch: list[RenderedRequest], settings: Decoding) -> Sequence[Reply]:
        if is_native(batch[0].video) and not all_equal(len(request.images) for request in batch):
            # Most video processors can only stack clips that have the same number of frames.
            runs = groupby(batch, lambda request: len(request.images))
            return [reply for _, run in runs for reply in self.generate_batch(list(run), settings)]
        lm, arguments = self.lm, settings.as_kwargs()
        eos = lm.tok_decode(lm.eot_token_id, skip_special_tokens=False)
        stop = handle_stop_sequences(list(always_iterable(arguments.pop("until"))), eos)
        # Unlike max_length, this overrides a checkpoint's limit and is right for encoder-decoders.
        arguments |= {"max_new_tokens": arguments.pop("max_gen_toks"), "max_length": None}
        arguments["logits_processor"] = [watch := _FiniteLogits(self.endings)]
        contexts = [request.context for request in batch]
        if batch[0].images:
            inputs = encode_with_images(lm, batch, settings.max_gen_toks)
            real = inputs["attention_mask"]
            output = lm._model_multimodal_generate(inputs, stop=stop, **arguments)
        else:
            ids, real = (part.to(lm.device) for part in lm.tok_batch_encode(contexts))
            output = lm._model_generate(ids, attention_mask=real, stop=stop, **arguments)
        faulty = watch.faulty.view(len(batch), -1).any(dim=1).tolist()  # a request may have beams
        if any(faulty):
            raise _not_finite([r.id for r in compress(batch, faulty)], lm.model.dtype)
        start = 1 if lm.backend == "seq2seq" else real.shape[1]
        return [
            self.detokenizer.reply(tokens[start:], length, self.endings, settings)
            for tokens, length in zip(output.tolist(), real.sum(dim=1).tolist(), strict=True)
        ]


def resized_images(lm: Any, request: RenderedRequest) -> list[Any]:
    sizes = (lm.image_width, lm.image_height, lm.image_max_side)
    return [resize_image(image, *sizes) for image in request.images]


def video_in(lm: Any, request: RenderedRequest) -> NativeVideo:
    assert request.video is not None
    return video_of(resized_images(lm, request), request.video.times, lm.processor)


def _encode_with_videos(lm: Any, requests: Sequence[RenderedRequest]) -> Any:
    videos = [video_in(lm, request) for request in requests]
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
    if is_native(requests[0].video):
        encoded = _encode_with_videos(lm, requests)
    else:
        encoded = lm.tok_batch_multimodal_encode(
            [request.context for request in requests], [resized_images(lm, r) for r in requests]
        )
    if (length := encoded["input_ids"].shape[1]) > lm.max_length - reply_tokens:
        raise too_long_with_images(length, lm.max_length - reply_tokens)
    return encoded
