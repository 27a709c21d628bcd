"""On a CPU, keep freed activations in the process between layers."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters
_LARGEST_HEAP_BLOCK = 32 << 20


@contextmanager
def freed_memory_kept(device_type: str) -> Iterator[None]:
    """glibc otherwise returns them to the kernel, and faulting them in again costs about 15%."""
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
