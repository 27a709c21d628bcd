"""Prompts with images: each set of images is preprocessed once, and each image encoded once."""

import threading
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from cachetools import LRUCache
from more_itertools import chunked, flatten, map_reduce
from torch import Tensor

from tellback.models.backends.hf_engine import encode_with_images
from tellback.models.packed.attention import disable_cudnn_attention
from tellback.models.packed.support import VISION_FAMILIES
from tellback.models.packed.tree import ImageFeatures, Ints
from tellback.models.prompt import RenderedRequest
from tellback.models.video import is_native

_FEATURE_CACHE_BYTES = 256 << 20


@dataclass(frozen=True)
class Picture:
    """What the vision tower takes on its own: an image, one tile of it, or a video of Qwen's."""

    pixels: Tensor
    layout: Tensor  # its grid of patches, its mask of real pixels or its size, as the tower needs
    key: str
    seconds: Tensor | None = None  # for a video, between one layer of its grid and the next


class _LockedTokenizer:
    """Lets threads share a tokenizer, which fails if one sets its padding while another encodes."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()

    def __getattr__(self, name: str) -> Any:
        """Returns any other attribute of the wrapped tokenizer, without taking the lock."""
        return getattr(self._tokenizer, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return self._tokenizer(*args, **kwargs)

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return self._tokenizer.encode(*args, **kwargs)


def copy_for_threads(lm: Any) -> Any:
    """Returns a shallow copy of the harness's model, for `preprocess` in several threads."""
    lm = copy(lm)
    # The harness would move the inputs to the device, where a thread would wait behind the model.
    lm._device = torch.device("cpu")
    lm.processor = copy(lm.processor)
    lm.tokenizer = lm.processor.tokenizer = _LockedTokenizer(lm.tokenizer)
    return lm


def preprocess(
    lm: Any, requests: Sequence[RenderedRequest], reply_tokens: int
) -> tuple[list[list[int]], list[Picture]]:
    """Returns the tokens of requests that share their images, and the preprocessed images."""
    room = lm.max_length - reply_tokens
    token = lm.processor.video_token if is_native(requests[0].video) else lm.image_token

    def split_at_last_image(context: str) -> tuple[str, list[int]]:
        """Returns the text before the last image or video token, and the token ids after it."""
        head, marker, tail = context.rpartition(token)
        tail_tokens = lm.tokenizer.encode(marker + tail, add_special_tokens=False)[1:]
        return head, tail_tokens

    encoded = encode_with_images(lm, requests[:1], reply_tokens)
    first = encoded["input_ids"][0].tolist()
    first_head, first_tail = split_at_last_image(requests[0].context)
    opening = first[: len(first) - len(first_tail)]
    tokens = [first]
    for request in requests[1:]:
        head, tail = split_at_last_image(request.context)
        # Only the text after the last image may differ, and it must tokenize on its own.
        reusable = (
            head == first_head and opening + first_tail == first and len(opening + tail) <= room
        )
        reusable = reusable and first_tail[:1] == tail[:1] != []
        if reusable:
            tokens.append(opening + tail)
        else:
            tokens.append(encode_with_images(lm, [request], reply_tokens)["input_ids"][0].tolist())
    return tokens, extract_pictures(lm, encoded)


def extract_pictures(lm: Any, encoded: Any) -> list[Picture]:
    """Splits a processor's output into the units that the vision tower encodes separately."""
    kind = VISION_FAMILIES[lm.model.config.model_type]
    if "video_grid_thw" in encoded:
        pixels, layout = encoded["pixel_values_videos"], encoded["video_grid_thw"][0]
        # The same frames at another speed have other positions, so they must not count as shared.
        seconds = torch.as_tensor(encoded.get("second_per_grid_ts", [1.0]))
        return [Picture(pixels, layout, _hash_tensors(pixels, layout, seconds), seconds)]
    pixels = encoded["pixel_values"]
    if kind == "grid":
        layouts = encoded["image_grid_thw"]
        pixels = pixels.split(layouts.prod(dim=1).tolist())
    elif kind == "masked tiles":
        pixels, layouts = pixels[0], encoded["pixel_attention_mask"][0]
    elif kind == "any resolution":  # an image is tiled only if it is the prompt's only one
        sizes = encoded["image_sizes"]
        layouts = torch.cat([sizes, torch.full_like(sizes[:, :1], len(sizes))], dim=1)
    else:
        layouts = torch.zeros(len(pixels), 1)
    tiles = zip(pixels, layouts, strict=True)
    return [Picture(tile, layout, _hash_tensors(tile, layout)) for tile, layout in tiles]


def _hash_tensors(*tensors: Tensor) -> str:
    hashed = xxhash.xxh3_128()
    for tensor in tensors:
        hashed.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return hashed.hexdigest()


class VisionTower:
    def __init__(self, model: Any, image_token: int, *, in_batches: bool) -> None:
        """Sets up the batch size and the feature cache for a model's image encoder."""
        self._model, self._image_token = model, image_token
        self._kind = VISION_FAMILIES[model.config.model_type]
        # On a CPU one picture at a time stays in the cache; an accelerator wants them together.
        self._batch_size = 32 if in_batches and self._kind != "any resolution" else 1
        self._features: LRUCache[str, Tensor] = LRUCache(
            _FEATURE_CACHE_BYTES, lambda features: min(features.nbytes, _FEATURE_CACHE_BYTES)
        )

    def encode_groups(self, groups: Sequence[Sequence[Picture]]) -> list[ImageFeatures | None]:
        """Returns the features of each group's pictures, encoding those that are not cached."""
        pictures = {picture.key: picture for picture in flatten(groups)}
        features = {key: self._features[key] for key in pictures if key in self._features}
        new = (picture for key, picture in pictures.items() if key not in features)
        for stackable in map_reduce(new, self._get_batching_key).values():
            for part in chunked(stackable, self._batch_size):
                features.update(zip((p.key for p in part), self.encode_pictures(part), strict=True))
        self._features.update(features)
        return [self._concat_features(group, features) if group else None for group in groups]

    def _get_batching_key(self, picture: Picture) -> object:
        """Returns a key that is equal for pictures that can share a forward pass."""
        return None if self._kind == "grid" else picture.pixels.shape

    def _concat_features(
        self, pictures: Sequence[Picture], by_key: Mapping[str, Tensor]
    ) -> ImageFeatures:
        """Concatenates the encoded features of a prompt's images, one row per image token."""
        features = [by_key[picture.key] for picture in pictures]
        identities = [-1 - int(picture.key[:15], 16) for picture in pictures]
        return ImageFeatures(
            self._get_placeholder_token(pictures),
            torch.cat(features),
            np.repeat(identities, list(map(len, features))),
            see_ahead=self._model.config.model_type == "gemma3",
        )

    def _get_placeholder_token(self, pictures: Sequence[Picture]) -> int:
        """Returns the id of the video token for a video, or else of the image token."""
        is_video = pictures[0].seconds is not None
        return int(self._model.config.video_token_id) if is_video else self._image_token

    @torch.inference_mode()
    def encode_pictures(self, pictures: Sequence[Picture]) -> list[Tensor]:
        """Runs the vision tower, and returns each picture's features as tokens × levels × width."""
        device = self._model.device
        inputs = {name: x.to(device) for name, x in self._build_tower_inputs(pictures).items()}
        with disable_cudnn_attention(device):
            output = self._model.get_image_features(**inputs, return_dict=True)
        deeper = getattr(output, "deepstack_features", None) or []
        levels = [output.pooler_output, *deeper]
        return [
            torch.stack([x.to(picture[0].device) for x in picture], dim=1)
            for picture in zip(*levels, strict=True)
        ]

    def _build_tower_inputs(self, pictures: Sequence[Picture]) -> dict[str, Tensor]:
        """Batches pictures into the arguments of this family's `get_image_features`."""
        pixels, layouts = [p.pixels for p in pictures], torch.stack([p.layout for p in pictures])
        if self._kind == "grid":
            return {"pixel_values": torch.cat(pixels), "image_grid_thw": layouts}
        tiles = torch.stack(pixels)
        if self._kind == "masked tiles":
            return {"pixel_values": tiles[:, None], "pixel_attention_mask": layouts[:, None]}
        if self._kind == "any resolution":
            # As one of several images it has a single tile, which the model takes from the count.
            sizes, counts = layouts[:, :2], layouts[:, 2]
            return {"pixel_values": tiles, "image_sizes": sizes, "batch_num_images": counts}
        return {"pixel_values": tiles}

    def compute_positions(self, tokens: list[int], pictures: Sequence[Picture]) -> Ints:
        """Returns a prompt's position ids as axes × tokens. Qwen's models have three axes."""
        if self._kind != "grid":
            return np.arange(len(tokens))[None]
        ids, grids = torch.tensor([tokens]), torch.stack([picture.layout for picture in pictures])
        kind, layout = 1, {"image_grid_thw": grids}
        if (seconds := pictures[0].seconds) is not None:
            kind, layout = 2, {"video_grid_thw": grids, "second_per_grid_ts": seconds}
        kinds = kind * (ids == self._get_placeholder_token(pictures)).int()
        rope_index = self._model.model.get_rope_index(ids, mm_token_type_ids=kinds, **layout)
        positions: Ints = rope_index[0].numpy()
        return positions[:, 0]
