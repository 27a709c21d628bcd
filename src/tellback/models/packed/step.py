"""One forward pass: the tokens of many sequences in one row, divided into parts."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tellback.models.packed.attention import Layer
from tellback.models.packed.reading import PromptPart
from tellback.models.packed.replying import ReplyPart
from tellback.models.packed.tensors import upload


@dataclass(frozen=True)
class ImageRows:
    rows: Tensor
    features: Tensor


class Step:
    def __init__(self, replies: ReplyPart | None, prompts: list[PromptPart]) -> None:
        self.replies, self.prompts = replies, prompts
        self._parts: list[ReplyPart | PromptPart] = [replies, *prompts] if replies else [*prompts]
        self._starts = [0, *accumulate(len(part.tokens) for part in self._parts)]
        self.tokens = torch.cat([part.tokens for part in self._parts])
        axes = max(len(part.positions) for part in self._parts)  # text is alike on every axis
        self.positions = torch.cat([part.positions.expand(axes, -1) for part in self._parts], dim=1)
        wanted = np.concatenate([part.wanted + rows.start for part, rows in self._divided()])
        self.wanted_count = len(wanted)
        # The rows whose logits are needed. Not every layer can take none, so there is always one.
        self.wanted = upload(wanted if len(wanted) else np.zeros(1, np.int64), self.tokens.device)

    def _divided(self) -> Iterator[tuple[ReplyPart | PromptPart, slice]]:
        return zip(self._parts, (slice(*ends) for ends in pairwise(self._starts)), strict=True)

    def images(self) -> ImageRows | None:
        found = [
            (own[0] + rows.start, own[1])
            for part, rows in self._divided()
            if isinstance(part, PromptPart) and (own := part.images())
        ]
        if not found:
            return None
        numbers, features = zip(*found, strict=True)
        return ImageRows(upload(np.concatenate(numbers), self.tokens.device), torch.cat(features))

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """From heads × rows × width to rows × heads × width."""
        queries = queries.transpose(0, 1)
        output = queries.new_empty(*queries.shape[:2], values.shape[2])
        for part, rows in self._divided():
            part.attend(layer, queries[rows], (keys[:, rows], values[:, rows]), output[rows])
        return output

    def recur(self, layer: Any, hidden: Tensor) -> Tensor:
        return torch.cat([part.recur(layer, hidden[rows]) for part, rows in self._divided()])
