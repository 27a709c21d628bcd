"""Prompts with images: each set of images is preprocessed once, and each image encoded once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from cachetools import LRUCache
from more_itertools import chunked
from torch import Tensor

from tellback.models.engine import RenderedRequest
from tellback.models.packed.support import GRID_FAMILIES
from tellback.models.unpacked import encode_with_images

_FEATURE_BYTES_KEPT = 256 << 20


@dataclass(frozen=True)
class Picture:
    """What the vision tower takes on its own: an image, or one tile of it."""

    pixels: Tensor
    layout: Tensor  # its grid of patches, or its mask of real pixels
    key: str


def preprocess(
    lm: Any, requests: Sequence[RenderedRequest], reply_tokens: int
) -> tuple[list[list[int]], list[Picture]]:
    """The tokens of requests that share their images, and those images' pictures."""
    room = lm.max_length - reply_tokens

    def split(context: str) -> tuple[str, list[int]]:
        head, marker, tail = context.rpartition(lm.image_token)
        own = lm.tokenizer.encode(marker + tail, add_special_tokens=False)[1:]
        return head, own

    encoded = encode_with_images(lm, requests[:1], reply_tokens)
    first = encoded["input_ids"][0].tolist()
    first_head, first_tail = split(requests[0].context)
    opening = first[: len(first) - len(first_tail)]
    tokens = [first]
    for request in requests[1:]:
        head, tail = split(request.context)
        # Only the text after the last image may differ, and it must tokenize on its own.
        reusable = (
            head == first_head and opening + first_tail == first and len(opening + tail) <= room
        )
        reusable = reusable and first_tail[:1] == tail[:1] != []
        if reusable:
            tokens.append(opening + tail)
        else:
            tokens.append(encode_with_images(lm, [request], reply_tokens)["input_ids"][0].tolist())
    return tokens, _pictures(lm.config.model_type, encoded)


def _pictures(family: str, encoded: Any) -> list[Picture]:
    if family in GRID_FAMILIES:
        layouts = encoded["image_grid_thw"]
        pixels = encoded["pixel_values"].split(layouts.prod(dim=1).tolist())
    else:
        pixels, layouts = encoded["pixel_values"][0], encoded["pixel_attention_mask"][0]
    return [
        Picture(own, layout, _key(own, layout)) for own, layout in zip(pixels, layouts, strict=True)
    ]


def _key(*tensors: Tensor) -> str:
    hashed = xxhash.xxh3_128()
    for tensor in tensors:
        hashed.update(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
    return hashed.hexdigest()


class VisionTower:
    def __init__(self, lm: Any) -> None:
        self._model, self._has_grid = lm.model, lm.config.model_type in GRID_FAMILIES
        self._image_token = lm.image_token_id
        # On a CPU one picture at a time stays in the cache; an accelerator wants them together.
        self._together = 1 if lm.device.type == "cpu" else 32
        self._features: LRUCache[str, Tensor] = LRUCache(
            _FEATURE_BYTES_KEPT, lambda features: min(features.nbytes, _FEATURE_BYTES_KEPT)
        )

    def features(self, pictures: Sequence[Picture]) -> Tensor:
        """Image tokens × levels × width."""
        known = {p.key: self._features[p.key] for p in pictures if p.key in self._features}
        new = {p.key: p for p in pictures if p.key not in known}
        for part in chunked(new.values(), self._together):
            known.update(zip((p.key for p in part), self._encode(part), strict=True))
        self._features.update(known)
        return torch.cat([known[picture.key] for picture in pictures])

    @torch.inference_mode()
    def _encode(self, pictures: Sequence[Picture]) -> list[Tensor]:
        pixels, layouts = [p.pixels for p in pictures], torch.stack([p.layout for p in pictures])
        if self._has_grid:
            output = self._model.get_image_features(torch.cat(pixels), layouts, return_dict=True)
        else:
            tiles = torch.stack(pixels)[:, None]
            output = self._model.get_image_features(tiles, layouts[:, None], return_dict=True)
        sizes = [len(own) for own in output.pooler_output]
        deeper = getattr(output, "deepstack_features", None) or []
        # Early releases of transformers 5 leave the pictures of a deeper level in one piece.
        deeper = [torch.split(own, sizes) if isinstance(own, Tensor) else own for own in deeper]
        levels = [output.pooler_output, *deeper]
        return [
            torch.stack([x.to(own[0].device) for x in own], dim=1)
            for own in zip(*levels, strict=True)
        ]

    def positions(self, tokens: list[int], pictures: Sequence[Picture]) -> Tensor:
        if not self._has_grid:
            return torch.arange(len(tokens))[None]
        ids = torch.tensor([tokens])
        base = (
            self._model.get_base_model() if hasattr(self._model, "get_base_model") else self._model
        )
        positions: Tensor = base.model.get_rope_index(
            ids,
            mm_token_type_ids=(ids == self._image_token).int(),
            image_grid_thw=torch.stack([picture.layout for picture in pictures]).cpu(),
        )[0]
        return positions[:, 0]
