"""The harness's Hugging Face models: loaded with their faults put right, and asked unpacked."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from lm_eval.models.hf_vlms import HFMultimodalLM
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import handle_stop_sequences, resize_image
from more_itertools import all_equal, always_iterable

from tellback.models.checkpoint.adapters import adapter_folder, with_adapter
from tellback.models.checkpoint.trainer_isolation import isolated_from_trainer
from tellback.models.engine import BatchedEngine
from tellback.models.generation import Decoding
from tellback.models.prompt import RenderedRequest, too_long_with_images
from tellback.models.reply import Reply, ending_tokens
from tellback.models.spec import ModelSpec
from tellback.models.video import NativeVideo, is_native, video_of
from tellback.utils.errors import InputError, first_few

_MOST_MISSING = 0.1  # a share of the tensors, since some checkpoints lack an unused head


def load_hugging_face(spec: ModelSpec, args: dict[str, Any], *, sees: bool) -> Any:
    device = spec.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if spec.in_memory:
        args["pretrained"], device = spec.backend, str(spec.backend.device)
    else:
        args |= {"pretrained": spec.sources.weights, "revision": spec.sources.revision or "main"}
        if args.get("device_map"):  # which the harness would otherwise discard
            args["parallelize"] = True
    # "auto" starts high and halves until a batch fits.
    largest = args.pop("max_batch_size", 8 if device == "cpu" else 64)
    size = int(named) if (named := str(spec.batch_size)).isdigit() else largest
    args |= {"batch_size": size, "device": device, "adapter": adapter_folder(spec)}
    names = ("min_pixels", "max_pixels") if sees else ("add_bos_token",)
    settings = {name: args[name] for name in names if args.get(name) is not None}
    processor = spec.checkpoint.processor(sees=sees, settings=settings | dict(spec.processor_args))
    with nullcontext() if "tp_plan" in args else isolated_from_trainer():
        return (RepairedMultimodalLM if sees else RepairedHFLM)(processor=processor, **args)


class RepairedHFLM(HFLM):
    def __init__(
        self, pretrained: Any, processor: Any, adapter: Path | None, **arguments: Any
    ) -> None:
        self._processor, self._adapter = processor, adapter
        self._stored_head = None if isinstance(pretrained, str) else _head_weight(pretrained)
        super().__init__(pretrained, **arguments)
        # The harness ties the output head to the embeddings even where the checkpoint has its own.
        if self._stored_head is not None and not self._stored_head.is_meta:
            self.model.get_output_embeddings().weight = self._stored_head

    def _create_tokenizer(self, *_: Any, **__: Any) -> None:
        self.tokenizer = self._processor

    def _create_model(self, *args: Any, **kwargs: Any) -> None:
        loader = self.AUTO_MODEL_CLASS  # type: ignore[has-type]
        self.AUTO_MODEL_CLASS = SimpleNamespace(from_pretrained=partial(_load_whole, loader))
        super()._create_model(*args, **kwargs)
        self.AUTO_MODEL_CLASS = loader
        if self._adapter is not None:
            self._model: Any = with_adapter(self._model, self._adapter, len(self.tokenizer))
        self._stored_head = _head_weight(self._model)

    def _get_accelerate_args(self, **settings: Any) -> dict[str, Any]:
        placed: dict[str, Any] = super()._get_accelerate_args(**settings)
        return placed | {"max_memory": placed["max_memory"] or None}  # it is empty without a GPU


class RepairedMultimodalLM(RepairedHFLM, HFMultimodalLM):
    def _create_tokenizer(self, *_: Any, **__: Any) -> None:
        self.processor, self.tokenizer = self._processor, self._processor.tokenizer


def _load_whole(loader: Any, name: str, **settings: Any) -> Any:
    """transformers fills in missing weights at random, and only logs it."""
    network, found = loader.from_pretrained(name, output_loading_info=True, **settings)
    if len(missing := sorted(found["missing_keys"])) > _MOST_MISSING * len(network.state_dict()):
        raise InputError(
            f"{name} lacks {len(missing)} of the model's weights ({first_few(missing, 2)}), so it "
            "would answer at random. Check that it was saved whole, and without a wrapper's prefix."
        )
    return network


def _head_weight(model: Any) -> Any:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    weight = getattr(head, "weight", None)
    return weight if hasattr(weight, "is_meta") else None


class TransformersEngine(BatchedEngine):
    """For a subclass of `HFLM`, which may have another way to generate."""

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
