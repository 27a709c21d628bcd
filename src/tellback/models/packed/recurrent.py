"""Recurrent and convolutional layers, whose state is branched in place of a cache of keys. The
family's own layer does the arithmetic, so no code here is specific to a family."""

from collections.abc import Iterator
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from tellback.models.packed.device import upload
from tellback.models.packed.tree import Ints

State = tuple[Tensor, ...]  # each has a row for each sequence
_LONGEST_CHUNK = 32


def is_recurrent_layer(module: nn.Module) -> bool:
    """Returns whether a module is a layer with a `Conv1d`, such as Mamba or a gated DeltaNet."""
    has_convolution = any(isinstance(child, nn.Conv1d) for child in module.children())
    return has_convolution and hasattr(module, "layer_idx")


class _StateHolder(LinearAttentionLayer):
    def update_recurrent_state(self, state: Tensor, state_idx: int = 0, **_: Any) -> Tensor:
        """Stores the state without the usual copy to a fixed address, since a state is large."""
        self.recurrent_states[state_idx] = state
        self.is_recurrent_states_initialized[state_idx] = True
        return state


def advance(layer: Any, hidden: Tensor, state: State) -> tuple[Tensor, State]:
    """Runs a recurrent layer on equally long rows, and returns the output and the new state. An
    empty `state` starts the sequences, and any other may be overwritten."""
    holder = _StateHolder()
    cache = Cache(layers=[holder] * (layer.layer_idx + 1))
    for update, part in zip((cache.update_conv_state, cache.update_recurrent_state), state):  # noqa: B905
        update(part, layer.layer_idx)
    output = layer(hidden, cache, **_choose_chunk_size(layer, hidden))
    after = (holder.conv_states[0], holder.recurrent_states[0])
    return output, tuple(part for part in after if part is not None)


def _choose_chunk_size(layer: Any, hidden: Tensor) -> dict[str, int]:
    """Returns a `chunk_size` argument for a delta-rule layer on a CPU, which would pad to 64."""
    if not (hidden.is_cpu and type(layer).__name__.endswith("GatedDeltaNet")):
        return {}
    return {"chunk_size": ceil(hidden.shape[1] / ceil(hidden.shape[1] / _LONGEST_CHUNK))}


def concat_states(first: State, second: State) -> State:
    """Concatenates two recurrent states along the batch axis. The first may be empty."""
    return tuple(map(torch.cat, zip(first, second, strict=True))) if first else second


class Branches:
    """Runs of rows that all continue from one state."""

    def __init__(self, lengths: Ints, device: torch.device) -> None:
        """Plans unpadded batches for sequences of these lengths that continue from one state."""
        self._count = len(lengths)
        self._rounds = [(upload(b, device), upload(r, device)) for b, r in _plan_rounds(lengths)]

    def advance(self, layer: Any, hidden: Tensor, fork: State) -> tuple[Tensor, State]:
        """Runs a recurrent layer on each branch from the `fork` state. Returns (output, states)."""
        output, states = torch.empty_like(hidden), fork
        for index, (branches, rows) in enumerate(self._rounds):
            branches, rows = branches.to(hidden.device), rows.to(hidden.device)
            if index == 0:
                before = tuple(part.repeat_interleave(self._count, dim=0) for part in fork)
                output[rows], states = advance(layer, hidden[rows], before)
                continue
            output[rows], after = advance(layer, hidden[rows], tuple(s[branches] for s in states))
            for state, part in zip(states, after, strict=True):
                state[branches] = part
        return output, states


def _plan_rounds(lengths: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Yields (branches, rows) for calls whose rows have one length, as padding would enter the
    state. All branches go as far as the shortest, and then on by powers of two."""
    starts, shortest = np.cumsum(lengths) - lengths, int(lengths.min())
    yield np.arange(len(lengths)), starts[:, None] + np.arange(shortest)
    rest = lengths - shortest
    for size in (1 << bit for bit in range(int(rest.max()).bit_length())):
        if len(branches := np.flatnonzero(rest & size)):
            yield branches, (starts + shortest + rest % size)[branches, None] + np.arange(size)
