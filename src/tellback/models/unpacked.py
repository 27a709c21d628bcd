"""The stock path for Hugging Face models: the harness's own encoding and `generate`.

Its `generate_until` would return only text, without token counts, the reason for the ending, or
the special tokens that mark reasoning.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from lm_eval.models.utils import handle_stop_sequences, resize_image
from more_itertools import all_equal, always_iterable

from tellback.models.batched import BatchedEngine
from tellback.models.detokenizer import ending_tokens
from tellback.models.engine import RenderedRequest
from tellback.models.generation import Decoding
from tellback.models.native_video import Video, video_of
from tellback.models.prompt import too_long_with_images
from tellback.models.reply import Reply
from tellback.models.video import is_native


class UnpackedEngine(BatchedEngine):
    @property
    def endings(self) -> frozenset[int]:
        return ending_tokens(self.lm.model.generation_config.eos_token_id, self.lm)

    def generate_batch(self, batch: list[RenderedRequest], settings: Decoding) -> Sequence[Reply]:
        if is_native(batch[0].footage) and not all_equal(len(own.images) for own in batch):
            # Most video processors can only stack clips that have the same number of frames.
            runs = groupby(batch, lambda request: len(request.images))
            return [reply for _, own in runs for reply in self.generate_batch(list(own), settings)]
        lm, arguments = self.lm, settings.as_kwargs()
        eos = lm.tok_decode(lm.eot_token_id, skip_special_tokens=False)
        stop = handle_stop_sequences(list(always_iterable(arguments.pop("until"))), eos)
        # Given outright, it overrides a checkpoint's own, and counts an encoder's tokens rightly.
        arguments |= {"max_new_tokens": arguments.pop("max_gen_toks"), "max_length": None}
        contexts = [request.context for request in batch]
        if batch[0].images:
            inputs = encode_with_images(lm, batch, settings.max_gen_toks)
            real = inputs["attention_mask"]
            output = lm._model_multimodal_generate(inputs, stop=stop, **arguments)
        else:
            ids, real = (part.to(lm.device) for part in lm.tok_batch_encode(contexts))
            output = lm._model_generate(ids, attention_mask=real, stop=stop, **arguments)
        start = 1 if lm.backend == "seq2seq" else real.shape[1]
        return [
            self.detokenizer.reply(tokens[start:], length, self.endings, settings)
            for tokens, length in zip(output.tolist(), real.sum(dim=1).tolist(), strict=True)
        ]


def resized_images(lm: Any, request: RenderedRequest) -> list[Any]:
    sizes = (lm.image_width, lm.image_height, lm.image_max_side)
    return [resize_image(image, *sizes) for image in request.images]


def video_in(lm: Any, request: RenderedRequest) -> Video:
    assert request.footage is not None
    return video_of(resized_images(lm, request), request.footage.times, lm.processor)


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
    if is_native(requests[0].footage):
        encoded = _encode_with_videos(lm, requests)
    else:
        encoded = lm.tok_batch_multimodal_encode(
            [request.context for request in requests], [resized_images(lm, r) for r in requests]
        )
    if (length := encoded["input_ids"].shape[1]) > lm.max_length - reply_tokens:
        raise too_long_with_images(length, lm.max_length - reply_tokens)
    return encoded
