"""The tests use the real vLLM wherever it is installed, and else a strict stand-in."""

from importlib.util import find_spec

import pytest

from support import REPOSITORY

STAND_IN = REPOSITORY / "tests/support/vllm_stand_in"
IS_INSTALLED = find_spec("vllm") is not None
ENGINE = "dtype=float32,max_model_len=2048,enforce_eager=True,gpu_memory_utilization=0.1"
if IS_INSTALLED:  # vLLM's own estimate fails while other tests use the GPU
    ENGINE += f",kv_cache_memory_bytes={1 << 28}"
with_the_stand_in = pytest.mark.skipif(IS_INSTALLED, reason="it reads the stand-in's log")
