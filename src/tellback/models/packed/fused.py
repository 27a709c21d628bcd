"""The commonest layers, with fewer passes over memory and fewer kernels to launch.

Each replaces only classes whose arithmetic is known to be this. Any other runs as it is.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from tellback.models.packed.cpu_kernels import OneDnnLinear
from tellback.models.packed.patches import PatchAttention
from tellback.models.packed.rotation import rotated
from tellback.models.packed.twin import is_plain, replace_modules

Attend = Callable[..., tuple[Tensor, None]]
_LLAMA_LIKE = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3VLText", "Qwen2VL", "Qwen2_5_VL")
_SAME_NORM = (*_LLAMA_LIKE, "Qwen3Moe", "Qwen3VLMoeText")
_SAME_FEED_FORWARD = (*_LLAMA_LIKE, "Qwen3_5")
# The first is Qwen2-VL's, whose class has no prefix.
_QWEN_TOWERS = ("", "Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe")


def fuse(model: nn.Module, attend: Attend) -> None:
    def fused(module: Any) -> nn.Module | None:
        name = type(module).__name__
        if not (is_plain(module) and type(module).__module__.startswith("transformers.")):
            return None
        if name.removesuffix("RMSNorm") in _SAME_NORM:
            return _Norm(module)
        if name.removesuffix("MLP") in _SAME_FEED_FORWARD and _is_silu(module.act_fn):
            return _FeedForward(module)
        if name.removesuffix("VisionAttention") in _QWEN_TOWERS:
            return PatchAttention(module)
        return _Attention(module, attend) if name.removesuffix("Attention") in _LLAMA_LIKE else None

    replace_modules(model, fused)


def _is_silu(activation: nn.Module) -> bool:
    return type(activation).__name__ in ("SiLU", "SiLUActivation") and is_plain(activation)


class _Norm(nn.Module):
    def __init__(self, usual: Any) -> None:
        super().__init__()
        self.weight: Tensor = usual.weight
        self._epsilon = usual.variance_epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        if not hidden.is_cpu:  # where torch has one kernel for it
            return self.weight * rms_norm(hidden, hidden.shape[-1:], eps=self._epsilon)
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(hidden.shape[-1]).add_(self._epsilon).rsqrt_()
        scaled: Tensor = (hidden * scale).to(hidden.dtype)
        return scaled.mul_(self.weight)


class _FeedForward(nn.Module):
    def __init__(self, usual: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (
            usual.gate_proj,
            usual.up_proj,
            usual.down_proj,
        )

    def forward(self, hidden: Tensor) -> Any:
        gate, up = self.gate_proj, self.up_proj
        if isinstance(gate, OneDnnLinear) and isinstance(up, OneDnnLinear):
            return self.down_proj(up.gated(gate, hidden))
        return self.down_proj(silu(gate(hidden), inplace=True).mul_(up(hidden)))


class _Attention(nn.Module):
    def __init__(self, usual: Any, attend: Attend) -> None:
        super().__init__()
        self._modules.update(usual.named_children())
        self.layer_idx, self._scaling, self._attend = usual.layer_idx, usual.scaling, attend
        self._width = usual.head_dim

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any
    ) -> tuple[Tensor, None]:
        own: dict[str, Any] = self._modules
        query, key, value = (
            own[name](hidden_states).unflatten(-1, (-1, self._width))
            for name in ("q_proj", "k_proj", "v_proj")
        )
        if "q_norm" in own:
            query, key = own["q_norm"](query), own["k_norm"](key)
        cos, sin = (part[:, :, None] for part in position_embeddings)
        by_head = (rotated(query, cos, sin), rotated(key, cos, sin), value)
        output = self._attend(self, *(x.transpose(1, 2) for x in by_head), scaling=self._scaling)[0]
        return own["o_proj"](output.flatten(2)), None
