"""Prompts merged into a prefix tree, so that each shared token is one node."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]


def common_length(one: Ints, other: Ints) -> int:
    shorter = min(len(one), len(other))
    differing = np.flatnonzero(one[:shorter] != other[:shorter])
    return int(differing[0]) if len(differing) else shorter


class PrefixTree:
    """A prompt's rank is its place in sorted order, and the nodes are in that order too. So the
    prompts that hold a node are a run of ranks, from `first` up to but without `last`."""

    def __init__(self, prompts: Sequence[list[int]], *, forks_once: bool = False) -> None:
        self.order = sorted(range(len(prompts)), key=prompts.__getitem__)
        ranked = [np.array(prompts[index]) for index in self.order]
        self.lengths = np.array([len(prompt) for prompt in ranked])
        # Each prompt keeps its last token to itself.
        shared = [common_length(one[:-1], other[:-1]) for one, other in pairwise(ranked)]
        self.trunk = min(shared, default=len(ranked[0]) - 1)  # the nodes that all prompts hold
        self._starts = np.array([0, *([self.trunk] * len(shared) if forks_once else shared)])
        depths = list(map(np.arange, self._starts, self.lengths))
        self.depth: Ints = np.concatenate(depths)
        self.leaves: Ints = np.cumsum(self.lengths - self._starts) - 1
        self.first: Ints = np.repeat(np.arange(len(ranked)), self.lengths - self._starts)
        self.last: Ints = np.concatenate(list(map(self._last, range(len(ranked)), depths)))

    def __len__(self) -> int:
        return len(self.depth)

    def _last(self, rank: int, depths: Ints) -> Ints:
        shared_with_later = np.minimum.accumulate(self._starts[rank + 1 :])
        return np.searchsorted(-shared_with_later, -depths) + rank + 1

    def per_node(self, per_prompt: Sequence[Ints]) -> Ints:
        """Values for each node, from values for each token along the last axis."""
        own = zip(self.order, self._starts, strict=True)
        return np.concatenate([per_prompt[index][..., start:] for index, start in own], axis=-1)

    def seen_by(self, start: int, stop: int) -> Ints:
        """A run of nodes, after the ancestors of its first."""
        return np.flatnonzero(self.last[:stop] > self.first[start])
