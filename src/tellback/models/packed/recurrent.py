"""Recurrent and convolutional layers, whose state is branched in place of a cache of keys.

The family's own layer does the arithmetic, on transformers' own cache, so nothing here knows
one family from another.
"""

from collections.abc import Iterator
from dataclasses import dataclass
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


def is_recurrent(module: nn.Module) -> bool:
    has_convolution = any(isinstance(child, nn.Conv1d) for child in module.children())
    return has_convolution and hasattr(module, "layer_idx")


class _Kept(LinearAttentionLayer):
    def update_recurrent_state(self, state: Tensor, state_idx: int = 0, **_: Any) -> Tensor:
        """Skips the copy that keeps its address fixed, since a state is large."""
        self.recurrent_states[state_idx] = state
        self.is_recurrent_states_initialized[state_idx] = True
        return state


def advance(layer: Any, hidden: Tensor, state: State) -> tuple[Tensor, State]:
    """Continue sequences by rows of one length. An empty state is their beginning, and any other
    may be overwritten."""
    kept = _Kept()
    cache = Cache(layers=[kept] * (layer.layer_idx + 1))
    for update, part in zip((cache.update_conv_state, cache.update_recurrent_state), state):  # noqa: B905
        update(part, layer.layer_idx)
    output = layer(hidden, cache, **_options(layer, hidden))
    after = (kept.conv_states[0], kept.recurrent_states[0])
    return output, tuple(part for part in after if part is not None)


def _options(layer: Any, hidden: Tensor) -> dict[str, int]:
    """On a CPU, the delta rule would pad even two tokens to a chunk of 64."""
    if not (hidden.is_cpu and type(layer).__name__.endswith("GatedDeltaNet")):
        return {}
    return {"chunk_size": ceil(hidden.shape[1] / ceil(hidden.shape[1] / _LONGEST_CHUNK))}


def joined(first: State, second: State) -> State:
    return tuple(map(torch.cat, zip(first, second, strict=True))) if first else second


@dataclass(frozen=True)
class _Round:
    branches: Tensor
    rows: Tensor  # branches × tokens


class Branches:
    """Runs of rows that all continue from one state."""

    def __init__(self, lengths: Ints, device: torch.device) -> None:
        self._count = len(lengths)
        self._rounds = [
            _Round(upload(branches, device), upload(rows, device))
            for branches, rows in _rounds(lengths)
        ]

    def advance(self, layer: Any, hidden: Tensor, fork: State) -> tuple[Tensor, State]:
        output, states = torch.empty_like(hidden), fork
        for index, round_ in enumerate(self._rounds):
            branches, rows = round_.branches.to(hidden.device), round_.rows.to(hidden.device)
            if index == 0:
                before = tuple(part.repeat_interleave(self._count, dim=0) for part in fork)
                output[rows], states = advance(layer, hidden[rows], before)
                continue
            output[rows], after = advance(layer, hidden[rows], tuple(s[branches] for s in states))
            for state, part in zip(states, after, strict=True):
                state[branches] = part
        return output, states


def _rounds(lengths: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Padding would enter the state, so a call takes rows of one length. All branches first go
    as far as the shortest, and then by powers of two, which needs few calls."""
    starts, shortest = np.cumsum(lengths) - lengths, int(lengths.min())
    yield np.arange(len(lengths)), starts[:, None] + np.arange(shortest)
    rest = lengths - shortest
    for size in (1 << bit for bit in range(int(rest.max()).bit_length())):
        if len(branches := np.flatnonzero(rest & size)):
            yield branches, (starts + shortest + rest % size)[branches, None] + np.arange(size)
