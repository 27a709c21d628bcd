"""Loads and runs a model inside a training loop without touching the trainer's state."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ENV_PREFIXES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "ACCELERATE_USE_", "FSDP_")


@contextmanager
def isolate_from_trainer() -> Iterator[None]:
    """Hides the trainer's accelerate state and launcher variables inside the block. The harness's
    `Accelerator` would reset gradient accumulation, and put the model on the trainer's rank."""
    from accelerate.state import AcceleratorState, GradientState, PartialState  # it imports torch

    states = {kind: kind._shared_state for kind in (AcceleratorState, GradientState, PartialState)}
    hidden = {
        name: os.environ.pop(name) for name in list(os.environ) if name.startswith(_ENV_PREFIXES)
    }
    for kind, state in states.items():
        kind._shared_state = type(state)()
    try:
        with hide_deepspeed():
            yield
    finally:
        os.environ.update(hidden)
        for kind, state in states.items():
            kind._shared_state = state


@contextmanager
def hide_deepspeed() -> Iterator[None]:
    """Hides a trainer's ZeRO-3 setting inside the block. transformers would otherwise shard every
    model that it loads, and make `generate` wait for the other ranks."""
    integration: Any = sys.modules.get("transformers.integrations.deepspeed")
    if (setting := getattr(integration, "_hf_deepspeed_config_weak_ref", None)) is None:
        yield
        return
    integration._hf_deepspeed_config_weak_ref = None
    try:
        yield
    finally:
        integration._hf_deepspeed_config_weak_ref = setting
