"""Load a model inside a training loop without touching the trainer's state."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from accelerate.state import AcceleratorState, GradientState, PartialState

_OF_A_LAUNCHER = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "ACCELERATE_USE_",
    "FSDP_",
)


@contextmanager
def isolated_from_trainer() -> Iterator[None]:
    """The harness makes an `Accelerator`, and all of those share one state. It would reset a
    trainer's gradient accumulation, and put the model where the trainer's rank is."""
    states = {kind: kind._shared_state for kind in (AcceleratorState, GradientState, PartialState)}
    hidden = {
        name: os.environ.pop(name) for name in list(os.environ) if name.startswith(_OF_A_LAUNCHER)
    }
    for kind, state in states.items():
        kind._shared_state = type(state)()
    try:
        yield
    finally:
        os.environ.update(hidden)
        for kind, state in states.items():
            kind._shared_state = state
