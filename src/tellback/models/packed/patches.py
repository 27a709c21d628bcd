"""Attention in Qwen's vision towers, which lay the patches of all windows or images in one row.

transformers calls the kernel once for each window, and waits for the device in every layer.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.weak import WeakIdKeyDictionary

from tellback.models.packed.rotation import rotated
from tellback.models.packed.tensors import upload

_LONGEST_PADDED = 256  # a longer run of patches is worth a call of its own


class _Runs:
    """The windows or images, each of whose patches attend only to each other."""

    def __init__(self, bounds: Tensor, like: Tensor) -> None:
        ends = np.array(bounds.tolist())
        self._lengths = lengths = np.diff(ends)
        self._is_padded = len(lengths) > 1 and lengths.max() <= _LONGEST_PADDED
        if self._is_padded:
            is_real = np.arange(lengths.max()) < lengths[:, None]
            self._grid = upload(ends[:-1, None] + is_real.cumsum(axis=1) - 1, like.device)
            self._real = upload(np.flatnonzero(is_real), like.device)
            self._mask = upload(np.where(is_real, 0, -np.inf)[:, None, None], like.device).to(like)

    def attend(self, projected: Tensor, scale: float) -> Tensor:
        """From patches × (query, key, value) × heads × width to patches × heads × width."""

        def within(runs: Tensor, mask: Tensor | None) -> Tensor:
            queries, keys, values = runs.permute(2, 0, 3, 1, 4)
            attended = scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
            return attended.transpose(1, 2).flatten(0, 1)

        if self._is_padded:
            return within(projected[self._grid], self._mask)[self._real]
        runs = torch.split(projected, self._lengths.tolist())
        return torch.cat([within(own[None], None) for own in runs])


class PatchAttention(nn.Module):
    _runs: Any = WeakIdKeyDictionary()  # by the bounds, which all layers of one pass share

    def __init__(self, usual: Any) -> None:
        super().__init__()
        self.qkv, self.proj = usual.qkv, usual.proj
        self._heads, self._scale = usual.num_heads, usual.scaling

    def forward(
        self,
        hidden_states: Tensor,
        cu_seqlens: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        **_: Any,
    ) -> Any:
        projected = self.qkv(hidden_states).unflatten(-1, (3, self._heads, -1))
        cos, sin = (part[:, None, None].float() for part in position_embeddings)
        projected[:, :2] = rotated(projected[:, :2], cos, sin)
        if cu_seqlens not in self._runs:
            self._runs[cu_seqlens] = _Runs(cu_seqlens, projected)
        return self.proj(self._runs[cu_seqlens].attend(projected, self._scale).flatten(1))
