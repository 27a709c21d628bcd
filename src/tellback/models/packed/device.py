"""What depends on the device: moving arrays to it, its free memory, and the kernels of a CPU."""

import ctypes
import platform
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import silu

from tellback.models.packed.twin import is_plain, replace_modules

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters
_LARGEST_HEAP_BLOCK = 32 << 20
_TYPICAL_ROWS = 1024
_SHARE_OF_MEMORY = 0.4  # the most that a second copy of the weights may take
_backends: Any = torch.backends
_CPU: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # older torch does not tell
_IS_X86 = bool(_CPU.get("avx2") and _backends.mkldnn.is_available())
_mkl, _onednn = torch.ops.mkl, torch.ops.mkldnn


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Moves a small array to a device without waiting for that device."""
    tensor = torch.from_numpy(np.array(array, order="C"))
    return tensor.to(device, non_blocking=device.type == "cuda")


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


class MemoryBudget:
    """What a slot and a recurrent state cost on each device is measured after the first step,
    which therefore holds one group. Without a share, it allows everything."""

    def __init__(self, share: float | None) -> None:
        self._share = share
        self.knows_costs = share is None
        self._devices: list[tuple[int, int, float]] = []  # a slot, a state, and the bytes to spend
        self._taken: dict[int, tuple[int, int]] = {}

    def learn(self, slot: Counter[torch.device], state: Counter[torch.device]) -> None:
        share, self.knows_costs = self._share or 0, True
        self._devices = [
            (slot[device], state[device], share * free_bytes(device)) for device in slot | state
        ]

    def allows(self, slots: int, states: int) -> bool:
        slots, states = map(sum, zip((slots, states), *self._taken.values(), strict=True))
        return self.knows_costs and all(
            slots * slot + states * state <= most for slot, state, most in self._devices
        )

    def take(self, lane: int, slots: int, states: int) -> None:
        self._taken[lane] = slots, states

    def give_back(self, lane: int) -> None:
        del self._taken[lane]


@contextmanager
def freed_memory_kept(device_type: str) -> Iterator[None]:
    """On a CPU, keeps freed activations in the process. Faulting them in again costs about 15%."""
    if device_type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
    mallopt(_TRIM_THRESHOLD, 16 * _LARGEST_HEAP_BLOCK)
    try:
        yield
    finally:  # the highest values that glibc's own tuning reaches
        mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_HEAP_BLOCK)


def is_emulated(tensor: Tensor) -> bool:
    """Where a CPU has no 16-bit products, it works them out in float32, only far more slowly."""
    is_native = tensor.dtype == torch.bfloat16 and _CPU.get("avx512_bf16", False)
    return bool(_IS_X86 and tensor.is_cpu and tensor.element_size() == 2 and not is_native)


def has_slow_fused_attention(tensor: Tensor) -> bool:
    """Without AMX, torch's fused attention gains nothing from native bfloat16. Its products do."""
    is_suited = _CPU.get("avx512_bf16") and not _CPU.get("amx_bf16")
    return bool(_IS_X86 and is_suited and tensor.is_cpu and tensor.dtype == torch.bfloat16)


def use_cpu_kernels(twin: nn.Module) -> None:
    """Lays out linear layers' weights for MKL or oneDNN, on x86 and if a copy fits easily."""
    has_mkl = _backends.mkl.is_available() and "Intel" in _CPU.get("cpu_name", "")

    def faster(layer: Any) -> nn.Module | None:
        if not _is_eligible(layer):
            return None
        is_for_mkl = has_mkl and layer.weight.dtype == torch.float32
        return MklLinear(layer) if is_for_mkl else OneDnnLinear(layer)

    weights: list[Any] = [layer.weight for layer in twin.modules() if _is_eligible(layer)]
    needed = sum(weight.numel() * _working_type(weight).itemsize for weight in weights)
    if _IS_X86 and needed < _SHARE_OF_MEMORY * free_bytes(torch.device("cpu")):
        replace_modules(twin, faster)


def _working_type(weight: Tensor) -> torch.dtype:
    return torch.float32 if is_emulated(weight) else weight.dtype


def _is_eligible(layer: Any) -> bool:
    if not (type(layer) is nn.Linear and is_plain(layer) and type(layer.weight) is nn.Parameter):
        return False
    return layer.weight.is_cpu and layer.weight.dtype in (torch.float32, torch.bfloat16, torch.half)


class MklLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self._packed = _mkl._mkl_reorder_linear_weight(layer.weight.detach(), _TYPICAL_ROWS)

    def forward(self, hidden: Tensor) -> Tensor:
        rows = hidden.shape[:-1].numel()  # the layout serves any number, if torch is told so
        output: Tensor = _mkl._mkl_linear(
            hidden.float(), self._packed, self.weight, self.bias, rows
        )
        return output


class OneDnnLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self._dtype = dtype = _working_type(layer.weight)
        self._packed = _onednn._reorder_linear_weight(layer.weight.detach().to(dtype), None)
        self._bias = None if layer.bias is None else layer.bias.detach().to(dtype)

    def forward(self, hidden: Tensor) -> Tensor:
        return self._product(hidden.to(self._dtype), "none").to(hidden.dtype)

    def gated(self, gate: "OneDnnLinear", hidden: Tensor) -> Tensor:
        """`silu(gate(hidden)) * self(hidden)`. With AVX-512, the kernels take in both operations.
        Without it, that would slow them by a fifth."""
        inputs = hidden.to(self._dtype)
        if not _CPU.get("avx512_f"):
            factor = silu(gate._product(inputs, "none"), inplace=True)
            return factor.mul_(self._product(inputs, "none")).to(hidden.dtype)
        output: Tensor = _onednn._linear_pointwise.binary(
            inputs, gate._product(inputs, "swish"), self._packed, self._bias, "mul"
        )
        return output.to(hidden.dtype)

    def _product(self, hidden: Tensor, then: str) -> Tensor:
        output: Tensor = _onednn._linear_pointwise(hidden, self._packed, self._bias, then, [], "")
        return output
