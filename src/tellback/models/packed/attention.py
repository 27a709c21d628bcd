"""Attention from a step's rows (tokens) to cache slots, each row seeing only its own sequence."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tellback.models.packed.cache import Entries
from tellback.models.packed.device import has_slow_fused_attention, is_16_bit_emulated

_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
ALIGNMENT = 16  # the kernels want the number of slots to be a multiple of this
_MIN_ROWS_FOR_MATMUL = 16  # the matrix products copy the keys and values


def disable_cudnn_attention(device: torch.device) -> AbstractContextManager[object]:
    """Returns a context without cuDNN attention, which plans anew for each of the many shapes."""
    return sdpa_kernel(_KERNELS) if device.type == "cuda" else nullcontext()


@dataclass(frozen=True)
class Layer:
    index: int
    scale: float | None
    window: int | None
    is_last: bool  # then only the rows whose logits are wanted need an output
    softcap: float | None = None
    sinks: Tensor | None = None  # for each head, the score of attending to nothing


@dataclass
class AttentionView:
    """Which cache slots each row (token) may attend to, for a batch of lanes."""

    rows: Tensor  # lanes × (rank, depth, reach) × rows
    slots: Tensor  # lanes × (first, last, depth) × slots
    _masks: dict[tuple[torch.device, int | None, int], Tensor] = field(default_factory=dict)

    def attend(self, layer: Layer, queries: Tensor, entries: Entries, skipped: int = 0) -> Tensor:
        """Returns the attention of `queries` (lanes × rows × heads × width) to cached keys and
        values, in the same shape. The first `skipped` slots are left out."""
        keys, values = (entry[:, :, skipped : self.slots.shape[2]] for entry in entries)
        (lanes, rows, heads, width), key_heads = queries.shape, keys.shape[1]
        if is_16_bit_emulated(queries):
            as_float32 = keys.float(), values.float()
            cut = AttentionView(self.rows, self.slots[:, :, skipped:], self._masks)
            return cut.attend(layer, queries.float(), as_float32).to(queries.dtype)
        is_fused = layer.softcap is None and layer.sinks is None
        is_tall = is_fused and lanes == 1 and rows >= _MIN_ROWS_FOR_MATMUL
        use_matmul = is_tall and has_slow_fused_attention(queries)
        # Heads that share keys become extra rows, which every kernel can do without copying keys.
        # For the rows of one lane, the CPU's kernel is faster without that.
        keeps_heads = is_fused and not use_matmul and queries.is_cpu and lanes == 1 < rows
        folds = 1 if keeps_heads else heads // key_heads
        folded = queries.transpose(1, 2).reshape(lanes, heads // folds, -1, width)
        if (mask_key := (queries.device, layer.window, folds)) not in self._masks:
            self._masks[mask_key] = self.build_mask(queries, layer.window, folds, skipped)
        mask, shares = self._masks[mask_key], folded.shape[1] > key_heads
        if use_matmul:
            attended = _attend_by_matmul(layer, folded[0], keys[0], values[0], mask[0])
        elif is_fused:
            attended = scaled_dot_product_attention(
                folded, keys, values, mask, scale=layer.scale, enable_gqa=shares
            )
        else:
            attended = _attend_with_softcap_or_sinks(layer, folded, keys, values, mask)
        return attended.reshape(lanes, heads, rows, -1).transpose(1, 2).to(queries.dtype)

    def build_mask(self, like: Tensor, window: int | None, folds: int, skipped: int) -> Tensor:
        """Builds the additive attention mask, in the dtype and on the device of `like`."""
        rank, depth, reach = self.rows.to(like.device)[..., None].unbind(1)
        first, last, slot_depth = self.slots.to(like.device)[:, :, None, skipped:].unbind(1)
        # A row sees a slot if none of these margins is negative. On a CPU this arithmetic is
        # several times as fast as comparisons.
        margin = (rank - first).clamp_max_(last - (rank + 1)).clamp_max_(reach - slot_depth)
        if window is not None:
            margin.clamp_max_(slot_depth - (depth - window + 1))
        mask = margin.clamp_(-1, 0).to(like.dtype).mul_(torch.finfo(like.dtype).max)[:, None]
        return mask if 1 in (mask.shape[2], folds) else mask.repeat(1, 1, folds, 1)


def _attend_by_matmul(
    layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor
) -> Tensor:
    """Computes attention within one lane by two matrix products, without the fused kernel."""
    # What all keys share, such as Qwen2's large bias, changes no weight. Left in, it would push
    # the differences between scores out of their 16 bits.
    centred = keys - keys[:, : 1 - ALIGNMENT].mean(dim=1, keepdim=True)  # without any padding
    scale = layer.scale or queries.shape[-1] ** -0.5
    return torch.baddbmm(mask, queries, centred.mT, alpha=scale).softmax(-1) @ values


def _attend_with_softcap_or_sinks(
    layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor
) -> Tensor:
    """Computes attention without a fused kernel, with tanh soft-capping or attention sinks."""
    scores = queries @ keys.mT * (layer.scale or queries.shape[-1] ** -0.5)
    if layer.softcap is not None:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    scores = (scores + mask).float()
    total = scores.logsumexp(-1, keepdim=True)
    if layer.sinks is not None:
        rows = queries.shape[1] * queries.shape[2] // len(layer.sinks)
        total = total.logaddexp(layer.sinks.repeat_interleave(rows).view(keys.shape[1], -1, 1))
    return (scores - total).exp().to(values.dtype) @ values
