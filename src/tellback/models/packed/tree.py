"""A group's prompts, merged into a prefix tree so that each shared token is one node."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.signedinteger[Any]]


def common_prefix_length(one: Ints, other: Ints) -> int:
    shorter = min(len(one), len(other))
    differing = np.flatnonzero(one[:shorter] != other[:shorter])
    return int(differing[0]) if len(differing) else shorter


class PrefixTree:
    """A prompt's rank is its place in sorted order, and the nodes are in that order too. So the
    prompts that hold a node are a run of ranks, from `first` up to but without `last`."""

    def __init__(self, prompts: Sequence[list[int]], *, forks_once: bool = False) -> None:
        """Builds a trie of token lists as arrays. With `forks_once`, it branches only once."""
        self.order = sorted(range(len(prompts)), key=prompts.__getitem__)
        ranked = [np.array(prompts[index]) for index in self.order]
        self.lengths = np.array([len(prompt) for prompt in ranked])
        # Each prompt keeps its last token to itself.
        shared = [common_prefix_length(one[:-1], other[:-1]) for one, other in pairwise(ranked)]
        self.trunk = min(shared, default=len(ranked[0]) - 1)  # the nodes that all prompts hold
        self._starts = np.array([0, *([self.trunk] * len(shared) if forks_once else shared)])
        depths = list(map(np.arange, self._starts, self.lengths))
        self.depth: Ints = np.concatenate(depths)
        self.leaves: Ints = np.cumsum(self.lengths - self._starts) - 1
        self.first: Ints = np.repeat(np.arange(len(ranked)), self.lengths - self._starts)
        rank_ends = [self._find_rank_ends(rank, depth) for rank, depth in enumerate(depths)]
        self.last: Ints = np.concatenate(rank_ends)

    def __len__(self) -> int:
        """Returns the number of nodes, each of which is one token."""
        return len(self.depth)

    def _find_rank_ends(self, rank: int, depths: Ints) -> Ints:
        """Returns, for a prompt's node at each depth, the rank after the last prompt sharing it."""
        shared_with_later = np.minimum.accumulate(self._starts[rank + 1 :])
        return np.searchsorted(-shared_with_later, -depths) + rank + 1

    def gather_per_node(self, per_prompt: Sequence[Ints]) -> Ints:
        """Returns a value for each node, given each prompt's values per token on the last axis."""
        prompts = zip(self.order, self._starts, strict=True)
        return np.concatenate([per_prompt[index][..., start:] for index, start in prompts], axis=-1)

    def list_visible_nodes(self, start: int, stop: int) -> Ints:
        """Returns the ancestors of node `start`, followed by the nodes from `start` to `stop`."""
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

    @classmethod
    def from_text(cls, tag: Any, tokens: list[list[int]], seeds: list[int]) -> "PromptGroup":
        """Builds a group of text-only prompts, whose position ids count from 0."""
        return cls(tag, tokens, [np.arange(len(prompt))[None] for prompt in tokens], seeds)


@dataclass(frozen=True)
class FinishedGroup:
    group: PromptGroup
    replies: list[list[int]]
    logprobs: list[list[dict[int, float]]]  # by reply, step and token; empty unless requested


class Nodes:
    """What the model needs to know of each node of a group's tree."""

    def __init__(self, group: PromptGroup, tree: PrefixTree) -> None:
        """Gathers the token, position and image feature index of each prefix tree node."""
        prompts = [np.array(prompt) for prompt in group.tokens]
        self.tokens = tree.gather_per_node(prompts)
        self.positions = tree.gather_per_node(group.positions)
        self.identities = self.tokens.copy()
        self.feature = np.full(len(tree), -1)  # the row of an image token's features
        self.reach = tree.depth.copy()  # the greatest depth that it sees
        if (images := group.images) is None:
            return
        is_image = self.tokens == images.token
        counts = tree.gather_per_node([np.cumsum(prompt == images.token) for prompt in prompts])
        self.feature[is_image] = counts[is_image] - 1
        self.identities[is_image] = images.identities[self.feature[is_image]]
        if images.see_ahead:
            ends = np.flatnonzero(is_image & ~np.append(is_image[1:], False))
            self.reach[is_image] = tree.depth[ends[np.searchsorted(ends, np.flatnonzero(is_image))]]
