"""A group's prompts, merged into a prefix tree so that each shared token is one node."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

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
        prompts = zip(self.order, self._starts, strict=True)
        return np.concatenate([per_prompt[index][..., start:] for index, start in prompts], axis=-1)

    def seen_by(self, start: int, stop: int) -> Ints:
        """A run of nodes, after the ancestors of its first."""
        return np.flatnonzero(self.last[:stop] > self.first[start])


@dataclass(frozen=True)
class ImageFeatures:
    token: int
    # For each image token, its embedding, then what some models add after their first layers.
    features: Tensor
    identities: Ints  # for each image token, a negative number that stands for its picture
    see_ahead: bool = False  # an image's tokens also see its later ones, as in Gemma 3


@dataclass(frozen=True)
class PromptGroup:
    """The prompts of one caption or image, which pass through the model together."""

    tag: Any  # the caller's, handed back with the result
    tokens: list[list[int]]
    positions: list[Ints]  # axes × tokens; Qwen-VL has three axes
    seeds: list[int]
    images: ImageFeatures | None = None


@dataclass(frozen=True)
class Finished:
    group: PromptGroup
    replies: list[list[int]] = field(default_factory=list)
    # If they were asked for: for each reply and step, the log-probabilities by token.
    logprobs: list[list[dict[int, float]]] = field(default_factory=list)


class Nodes:
    """What the model needs to know of each node of a group's tree."""

    def __init__(self, group: PromptGroup, tree: PrefixTree) -> None:
        prompts = [np.array(prompt) for prompt in group.tokens]
        self.tokens, self.positions = tree.per_node(prompts), tree.per_node(group.positions)
        self.identities = self.tokens.copy()
        self.feature = np.full(len(tree), -1)  # the row of an image token's features
        self.reach = tree.depth.copy()  # the greatest depth that it sees
        if (images := group.images) is None:
            return
        is_image = self.tokens == images.token
        counts = tree.per_node([np.cumsum(prompt == images.token) for prompt in prompts])
        self.feature[is_image] = counts[is_image] - 1
        self.identities[is_image] = images.identities[self.feature[is_image]]
        if images.see_ahead:
            ends = np.flatnonzero(is_image & ~np.append(is_image[1:], False))
            self.reach[is_image] = tree.depth[ends[np.searchsorted(ends, np.flatnonzero(is_image))]]
