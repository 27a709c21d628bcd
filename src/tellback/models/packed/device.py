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

from tellback.models.packed.twin import is_unpatched, replace_modules

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters
_LARGEST_HEAP_BLOCK = 32 << 20
_TYPICAL_ROWS = 1024
_MAX_COPY_SHARE = 0.4  # the most that a second copy of the weights may take
_backends: Any = torch.backends
CPU_CAPABILITIES: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # {} in old torch
IS_X86 = bool(CPU_CAPABILITIES.get("avx2") and _backends.mkldnn.is_available())
_mkl, _onednn = torch.ops.mkl, torch.ops.mkldnn


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Moves a small array to a device without waiting for that device."""
    tensor = torch.from_numpy(np.array(array, order="C"))
    return tensor.to(device, non_blocking=device.type == "cuda")


def measure_free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


class MemoryBudget:
    """Limits the groups in flight to a share of free memory, or not at all without a share. Costs
    are measured after the first step, which therefore holds one group."""

    def __init__(self, share: float | None) -> None:
        """Takes the fraction of free memory that the KV cache may use, or None for no limit."""
        self._share = share
        self.knows_costs = share is None
        self._devices: list[tuple[int, int, float]] = []  # a slot, a state, and the bytes to spend
        self._reserved: dict[int, tuple[int, int]] = {}

    def set_costs(self, slot: Counter[torch.device], state: Counter[torch.device]) -> None:
        """Records each device's budget, and its bytes per cache slot and per recurrent state."""
        share, self.knows_costs = self._share or 0, True
        self._devices = [
            (slot[device], state[device], share * measure_free_bytes(device))
            for device in slot | state
        ]

    def has_room_for(self, slots: int, states: int) -> bool:
        """Returns whether this many more KV slots and recurrent states fit on every device."""
        slots, states = map(sum, zip((slots, states), *self._reserved.values(), strict=True))
        return self.knows_costs and all(
            slots * slot + states * state <= most for slot, state, most in self._devices
        )

    def reserve(self, lane: int, slots: int, states: int) -> None:
        """Counts a prompt group's KV slots and recurrent states against the budget."""
        self._reserved[lane] = slots, states

    def release(self, lane: int) -> None:
        """Returns a finished prompt group's reservation to the budget."""
        del self._reserved[lane]


@contextmanager
def retain_freed_memory(device_type: str) -> Iterator[None]:
    """Makes glibc keep freed CPU memory in the block, as faulting it in again costs about 15%."""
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


def is_16_bit_emulated(tensor: Tensor) -> bool:
    """Returns whether the tensor is 16-bit on an x86 CPU that slowly emulates such products."""
    is_native = tensor.dtype == torch.bfloat16 and CPU_CAPABILITIES.get("avx512_bf16", False)
    return bool(IS_X86 and tensor.is_cpu and tensor.element_size() == 2 and not is_native)


def has_slow_fused_attention(tensor: Tensor) -> bool:
    """Returns whether matmul beats fused attention: native bfloat16 on a CPU without AMX."""
    is_suited = CPU_CAPABILITIES.get("avx512_bf16") and not CPU_CAPABILITIES.get("amx_bf16")
    return bool(IS_X86 and is_suited and tensor.is_cpu and tensor.dtype == torch.bfloat16)


def use_cpu_kernels(twin: nn.Module) -> None:
    """Swaps linear layers for prepacked MKL or oneDNN ones, on x86 and if a copy fits easily."""
    has_mkl = _backends.mkl.is_available() and "Intel" in CPU_CAPABILITIES.get("cpu_name", "")

    def convert_layer(layer: Any) -> nn.Module | None:
        """Returns an MKL or oneDNN version of a plain CPU linear layer, or None for others."""
        if not _is_plain_cpu_linear(layer):
            return None
        is_for_mkl = has_mkl and layer.weight.dtype == torch.float32
        return MklLinear(layer) if is_for_mkl else OneDnnLinear(layer)

    weights: list[Any] = [layer.weight for layer in twin.modules() if _is_plain_cpu_linear(layer)]
    needed = sum(weight.numel() * _get_compute_dtype(weight).itemsize for weight in weights)
    if IS_X86 and needed < _MAX_COPY_SHARE * measure_free_bytes(torch.device("cpu")):
        replace_modules(twin, convert_layer)


def _get_compute_dtype(weight: Tensor) -> torch.dtype:
    """Returns float32 if the CPU only emulates the weight's 16-bit dtype, or else that dtype."""
    return torch.float32 if is_16_bit_emulated(weight) else weight.dtype


def _is_plain_cpu_linear(layer: Any) -> bool:
    """Returns whether a layer is an unquantised `nn.Linear` on the CPU, without hooks."""
    if type(layer) is not nn.Linear or type(layer.weight) is not nn.Parameter:
        return False
    is_float = layer.weight.dtype in (torch.float32, torch.bfloat16, torch.half)
    return is_unpatched(layer) and layer.weight.is_cpu and is_float


class MklLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        """Prepacks a linear layer's weight for MKL's matrix product."""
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
        """Prepacks a linear layer's weight for oneDNN's matrix product."""
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self._dtype = dtype = _get_compute_dtype(layer.weight)
        self._packed = _onednn._reorder_linear_weight(layer.weight.detach().to(dtype), None)
        self._bias = None if layer.bias is None else layer.bias.detach().to(dtype)

    def forward(self, hidden: Tensor) -> Tensor:
        return self._run_linear(hidden.to(self._dtype), "none").to(hidden.dtype)

    def forward_gated(self, gate: "OneDnnLinear", hidden: Tensor) -> Tensor:
        """Returns `silu(gate(hidden)) * self(hidden)`. The operations are fused only with AVX-512,
        since otherwise fusing slows them by a fifth."""
        inputs = hidden.to(self._dtype)
        if not CPU_CAPABILITIES.get("avx512_f"):
            factor = silu(gate._run_linear(inputs, "none"), inplace=True)
            return factor.mul_(self._run_linear(inputs, "none")).to(hidden.dtype)
        output: Tensor = _onednn._linear_pointwise.binary(
            inputs, gate._run_linear(inputs, "swish"), self._packed, self._bias, "mul"
        )
        return output.to(hidden.dtype)

    def _run_linear(self, hidden: Tensor, activation: str) -> Tensor:
        output: Tensor = _onednn._linear_pointwise(
            hidden, self._packed, self._bias, activation, [], ""
        )
        return output
