"""Prompts merged into a prefix tree, so that each shared token is one node."""

from collections.abc import Sequence
from itertools import takewhile
from operator import eq

import torch
from torch import Tensor


class PrefixTree:
    """Nodes are in depth-first order, so a node's descendants are the run of nodes after it."""

    def __init__(self, prompts: Sequence[list[int]]) -> None:
        self.leaves = [0] * len(prompts)  # each prompt's last node
        self._shares: list[tuple[int, int]] = []  # a prompt, and where its own nodes start
        ends: list[int] = []
        path: list[int] = []
        previous: list[int] = []
        for index in sorted(range(len(prompts)), key=prompts.__getitem__):
            prompt = prompts[index]
            shared = sum(takewhile(bool, map(eq, previous, prompt)))
            for node in path[shared:]:
                ends[node] = len(ends)
            path[shared:] = range(len(ends), len(ends) + len(prompt) - shared)
            ends += [0] * (len(prompt) - shared)
            self._shares.append((index, shared))
            self.leaves[index], previous = path[-1], prompt
        for node in path:
            ends[node] = len(ends)
        self._ends = torch.tensor(ends)

    def __len__(self) -> int:
        return len(self._ends)

    def per_node(self, per_prompt: Sequence[Tensor]) -> Tensor:
        """Values for each node, from values for each token along the last axis."""
        return torch.cat([per_prompt[index][..., start:] for index, start in self._shares], dim=-1)

    def sees(self, nodes: Tensor, others: Tensor) -> Tensor:
        """For each of `nodes`, which of `others` are itself or its ancestors."""
        return (others <= nodes[:, None]) & (nodes[:, None] < self._ends[others])

    def seen_by(self, start: int, stop: int) -> Tensor:
        """The nodes that any of a run of nodes sees."""
        return (self._ends[:stop] > start).nonzero()[:, 0]
