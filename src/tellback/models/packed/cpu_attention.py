"""A CPU's attention for the questions after a caption, in two parts that are then weighed.

Every row sees the whole trunk, so that part is one large call with no mask and no copy. The
rest is small: each block of rows against its own nodes.
"""

import numpy as np
import torch
from torch import Tensor

from tellback.models.packed.attention import Layer, View
from tellback.models.packed.cache import Entries
from tellback.models.packed.cpu_kernels import is_emulated
from tellback.models.packed.tree import Ints, PrefixTree

_BLOCK_ROWS = 32
_with_weights = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


class Questions:
    """A run of nodes beyond the trunk."""

    def __init__(self, tree: PrefixTree, start: int, stop: int, rows: Ints, sight: Ints) -> None:
        self._trunk, self._count = tree.trunk, stop - start
        starts = range(start, stop, _BLOCK_ROWS)
        seen = [tree.seen_by(at, min(at + _BLOCK_ROWS, stop))[tree.trunk :] for at in starts]
        lengths = np.array(list(map(len, seen)))
        width = lengths.max() + -lengths.max() % 16
        nodes = np.stack([np.pad(own, (0, width - len(own)), mode="edge") for own in seen])
        asking = np.arange(start, start + len(starts) * _BLOCK_ROWS).clip(max=stop - 1)
        asking = asking.reshape(-1, _BLOCK_ROWS)
        slots = sight[:, nodes] * (np.arange(width) < lengths[:, None])  # no rank sees the padding
        by_block = (torch.from_numpy(own).transpose(0, 1) for own in (rows[:, asking], slots))
        self._view = View(next(by_block), next(by_block))
        self._nodes = torch.from_numpy(nodes)

    def attend(self, layer: Layer, queries: Tensor, lane: Entries, output: Tensor) -> None:
        dtype = torch.float32 if is_emulated(queries) else queries.dtype
        (blocks, width), asking = self._nodes.shape, queries.to(dtype)
        keys, values = (own[None, :, : self._trunk].to(dtype) for own in lane)
        far, far_weight = _with_weights(
            asking[None].transpose(1, 2), keys, values, scale=layer.scale
        )
        keys, values = (
            own.index_select(1, self._nodes.flatten())
            .view(len(own), blocks, width, -1)
            .transpose(0, 1)
            .to(dtype)
            for own in lane
        )
        if lacking := blocks * _BLOCK_ROWS - self._count:
            asking = torch.cat([asking, asking[-1:].expand(lacking, -1, -1)])
        asking = asking.reshape(blocks, -1, *asking.shape[1:]).transpose(1, 2)
        mask = self._view.mask(asking, window=None, folds=1, skipped=0)
        near, near_weight = _with_weights(asking, keys, values, attn_mask=mask, scale=layer.scale)
        near, near_weight = (
            own.transpose(1, 2).flatten(0, 1)[: self._count] for own in (near, near_weight)
        )
        share = torch.sigmoid(near_weight - far_weight[0].T)[..., None].to(dtype)
        if dtype == output.dtype:
            torch.lerp(far[0].transpose(0, 1), near, share, out=output)
        else:
            output.copy_(torch.lerp(far[0].transpose(0, 1), near, share))
