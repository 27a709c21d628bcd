"""The prompts of one caption or image, which pass through the model together."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from tellback.models.packed.tree import Ints, PrefixTree


@dataclass(frozen=True)
class Images:
    token: int
    # For each image token, its embedding, then what some models add after their first layers.
    features: Tensor
    identities: Ints  # for each image token, a negative number that stands for its picture
    see_ahead: bool = False  # an image's tokens also see its later ones, as in Gemma 3


@dataclass(frozen=True)
class Group:
    tag: Any  # the caller's, handed back with the result
    tokens: list[list[int]]
    positions: list[Ints]  # axes × tokens; Qwen-VL has three axes
    seeds: list[int]
    images: Images | None = None


@dataclass(frozen=True)
class Finished:
    group: Group
    replies: list[list[int]] = field(default_factory=list)
    watched: list[Tensor] = field(default_factory=list)  # log-probabilities, in place of replies


class Nodes:
    """What the model needs to know of each node of a group's tree."""

    def __init__(self, group: Group, tree: PrefixTree) -> None:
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
