"""Recurrent and convolutional layers, whose state is branched in place of a cache of keys.

The family's own layer does the arithmetic, on transformers' own cache, so nothing here knows
one family from another.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from tellback.models.packed.tensors import upload
from tellback.models.packed.tree import Ints

State = tuple[Tensor, ...]  # each has a row for each sequence


def is_recurrent(module: nn.Module) -> bool:
    has_convolution = any(isinstance(child, nn.Conv1d) for child in module.children())
    return has_convolution and hasattr(module, "layer_idx")


def advance(layer: Any, hidden: Tensor, state: State) -> tuple[Tensor, State]:
    """Continue sequences by rows of one length. An empty state is their beginning."""
    kept = LinearAttentionLayer()
    cache = Cache(layers=[kept] * (layer.layer_idx + 1))
    for update, own in zip((cache.update_conv_state, cache.update_recurrent_state), state):  # noqa: B905
        update(own, layer.layer_idx)
    output = layer(hidden, cache)
    after = (kept.conv_states[0], kept.recurrent_states[0])
    return output, tuple(own for own in after if own is not None)


def joined(states: Sequence[State]) -> State:
    return tuple(map(torch.cat, zip(*filter(None, states), strict=True)))


@dataclass(frozen=True)
class _Round:
    branches: Tensor
    rows: Tensor  # branches × tokens


class Branches:
    """Runs of rows that all continue from one state."""

    def __init__(self, lengths: Ints, device: torch.device) -> None:
        self._count = len(lengths)
        self._rounds = [
            _Round(upload(own, device), upload(rows, device)) for own, rows in _rounds(lengths)
        ]

    def advance(self, layer: Any, hidden: Tensor, fork: State) -> tuple[Tensor, State]:
        output, states = torch.empty_like(hidden), fork
        for index, own in enumerate(self._rounds):
            branches, rows = own.branches.to(hidden.device), own.rows.to(hidden.device)
            if index == 0:
                before = tuple(part.expand(self._count, *part.shape[1:]) for part in fork)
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
        if len(own := np.flatnonzero(rest & size)):
            yield own, (starts + shortest + rest % size)[own, None] + np.arange(size)
