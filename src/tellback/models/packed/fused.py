"""Faster fused versions of common layers. Only classes with known arithmetic are replaced."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu
from torch.utils.weak import WeakIdKeyDictionary

from tellback.models.packed.device import OneDnnLinear, upload
from tellback.models.packed.twin import is_unpatched, replace_modules

Attend = Callable[..., tuple[Tensor, None]]
_LLAMA_LIKE = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3VLText", "Qwen2VL", "Qwen2_5_VL")
_SAME_NORM = (*_LLAMA_LIKE, "Qwen3Moe", "Qwen3VLMoeText")
_SAME_FEED_FORWARD = (*_LLAMA_LIKE, "Qwen3_5")
# The first is Qwen2-VL's, whose class has no prefix.
_QWEN_TOWERS = ("", "Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe")
_LONGEST_PADDED = 256  # a longer run of patches is worth a call of its own


def fuse_layers(model: nn.Module, attend: Attend) -> None:
    """Replaces the model's known norm, feed-forward and attention layers with fused versions."""

    def build_fused_layer(module: Any) -> nn.Module | None:
        """Returns the fused replacement for a known transformers layer, or None."""
        name = type(module).__name__
        if not (is_unpatched(module) and type(module).__module__.startswith("transformers.")):
            return None
        if name.removesuffix("RMSNorm") in _SAME_NORM:
            return _Norm(module)
        if name.removesuffix("MLP") in _SAME_FEED_FORWARD:
            is_silu = type(module.act_fn).__name__ in ("SiLU", "SiLUActivation")
            return _FeedForward(module) if is_silu and is_unpatched(module.act_fn) else None
        if name.removesuffix("VisionAttention") in _QWEN_TOWERS:
            return _PatchAttention(module)
        return _Attention(module, attend) if name.removesuffix("Attention") in _LLAMA_LIKE else None

    replace_modules(model, build_fused_layer)


class _Norm(nn.Module):
    def __init__(self, original: Any) -> None:
        """Shares the weight and epsilon of an RMSNorm layer."""
        super().__init__()
        self.weight: Tensor = original.weight
        self._epsilon = original.variance_epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        """Applies RMS normalisation."""
        if not hidden.is_cpu:  # where torch has one kernel for it
            return self.weight * rms_norm(hidden, hidden.shape[-1:], eps=self._epsilon)
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(hidden.shape[-1]).add_(self._epsilon).rsqrt_()
        scaled: Tensor = (hidden * scale).to(hidden.dtype)
        return scaled.mul_(self.weight)


class _FeedForward(nn.Module):
    def __init__(self, original: Any) -> None:
        """Shares the three projections of a SwiGLU feed-forward layer."""
        super().__init__()
        self.gate_proj, self.up_proj = original.gate_proj, original.up_proj
        self.down_proj = original.down_proj

    def forward(self, hidden: Tensor) -> Any:
        """Computes SwiGLU: `down(silu(gate(hidden)) * up(hidden))`."""
        gate, up = self.gate_proj, self.up_proj
        if isinstance(gate, OneDnnLinear) and isinstance(up, OneDnnLinear):
            return self.down_proj(up.forward_gated(gate, hidden))
        return self.down_proj(silu(gate(hidden), inplace=True).mul_(up(hidden)))


class _Attention(nn.Module):
    def __init__(self, original: Any, attend: Attend) -> None:
        """Shares an attention layer's submodules, and takes `attend` as its kernel."""
        super().__init__()
        self._modules.update(original.named_children())
        self.layer_idx, self._scaling, self._attend = original.layer_idx, original.scaling, attend
        self._width = original.head_dim

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any
    ) -> tuple[Tensor, None]:
        """Computes Llama-style self-attention with rotary embeddings."""
        modules: dict[str, Any] = self._modules
        query, key, value = (
            modules[name](hidden_states).unflatten(-1, (-1, self._width))
            for name in ("q_proj", "k_proj", "v_proj")
        )
        if "q_norm" in modules:
            query, key = modules["q_norm"](query), modules["k_norm"](key)
        cos, sin = (part[:, :, None] for part in position_embeddings)
        by_head = (_apply_rotary(query, cos, sin), _apply_rotary(key, cos, sin), value)
        output = self._attend(self, *(x.transpose(1, 2) for x in by_head), scaling=self._scaling)[0]
        return modules["o_proj"](output.flatten(2)), None


class PatchWindows:
    """The windows or images, each of whose patches attend only to each other."""

    def __init__(self, bounds: Tensor, like: Tensor) -> None:
        """Takes cumulative window lengths, and plans one padded batch if the windows are short."""
        ends = np.array(bounds.tolist())
        self._lengths = lengths = np.diff(ends)
        self._is_padded = len(lengths) > 1 and lengths.max() <= _LONGEST_PADDED
        if self._is_padded:
            is_real = np.arange(lengths.max()) < lengths[:, None]
            self._grid = upload(ends[:-1, None] + is_real.cumsum(axis=1) - 1, like.device)
            self._real = upload(np.flatnonzero(is_real), like.device)
            mask = np.where(is_real, 0, -np.inf).astype(np.float32)  # Apple's GPUs have no float64
            self._mask = upload(mask[:, None, None], like.device).to(like)

    def attend(self, projected: Tensor, scale: float) -> Tensor:
        """Attends within each window, from patches × (query, key, value) × heads × width."""

        def attend_within(runs: Tensor, mask: Tensor | None) -> Tensor:
            """Computes self-attention for a batch of windows, and returns one row per patch."""
            queries, keys, values = runs.permute(2, 0, 3, 1, 4)
            attended = scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
            return attended.transpose(1, 2).flatten(0, 1)

        if self._is_padded:
            return attend_within(projected[self._grid], self._mask)[self._real]
        runs = torch.split(projected, self._lengths.tolist())
        return torch.cat([attend_within(run[None], None) for run in runs])


class _PatchAttention(nn.Module):
    """Attention in Qwen's vision towers, which lay all windows or images in one row.

    transformers calls the kernel once for each window, and waits for the device in every layer.
    """

    _runs: Any = WeakIdKeyDictionary()  # by the bounds, which all layers of one pass share

    def __init__(self, original: Any) -> None:
        """Shares the projections of a Qwen vision attention layer."""
        super().__init__()
        self.qkv, self.proj = original.qkv, original.proj
        self._heads, self._scale = original.num_heads, original.scaling

    def forward(
        self,
        hidden_states: Tensor,
        cu_seqlens: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        **_: Any,
    ) -> Any:
        """Computes self-attention with rotary embeddings within each window of image patches."""
        projected = self.qkv(hidden_states).unflatten(-1, (3, self._heads, -1))
        cos, sin = (part[:, None, None].float() for part in position_embeddings)
        projected[:, :2] = _apply_rotary(projected[:, :2], cos, sin)
        if cu_seqlens not in self._runs:
            self._runs[cu_seqlens] = PatchWindows(cu_seqlens, projected)
        return self.proj(self._runs[cu_seqlens].attend(projected, self._scale).flatten(1))


def _apply_rotary(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies rotary position embeddings, without transformers' copies of a head's halves."""
    output, half = heads * cos, heads.shape[-1] // 2
    output[..., :half].addcmul_(heads[..., half:], sin[..., :half], value=-1)
    output[..., half:].addcmul_(heads[..., :half], sin[..., half:])
    return output
