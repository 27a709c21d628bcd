"""The prompts of one caption or image, as they pass through the model together."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tellback.models.packed.attention import SlotPool, View
from tellback.models.packed.tree import PrefixTree

_REPLIES_IN_A_VIEW = 17  # fewer skip more of their siblings' tokens, but copy the prefix more often


@dataclass(frozen=True)
class Prompts:
    tokens: list[list[int]]
    positions: list[Tensor]  # axes × tokens; Qwen-VL has three axes
    image_token: int | None = None
    # For each image token, its embedding, then what some models add after their first layers.
    image_features: Tensor | None = None


@dataclass(frozen=True)
class Piece:
    """A group's part of a step."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    views: list[View]
    wanted: list[tuple[int, int]]  # a row whose logits are needed, and the prompt that needs them
    image_rows: Tensor | None = None
    image_features: Tensor | None = None


@dataclass
class Group:
    tag: Any  # the caller's, handed back with the result
    prompts: Prompts
    replies: list[list[int]] = field(init=False)
    watched: list[Tensor | None] = field(init=False)  # log-probabilities, where they are asked for

    def __post_init__(self) -> None:
        tokens = self.prompts.tokens
        self.replies, self.watched = [[] for _ in tokens], [None] * len(tokens)
        self.open = set(range(len(tokens)))
        self._tree = PrefixTree(tokens)
        self._read = 0
        self._leaves = torch.tensor(self._tree.leaves)
        self._tokens = self._tree.per_node([torch.tensor(prompt) for prompt in tokens])
        self._positions = self._tree.per_node(self.prompts.positions)
        self._next_positions = torch.stack([p.max() + 1 for p in self.prompts.positions])
        self._visible = self._tree.sees(self._leaves, torch.arange(len(self._tree)))
        self.slots = torch.empty(0, dtype=torch.long)

    @property
    def unread(self) -> int:
        return len(self._tree) - self._read

    def read(self, pool: SlotPool, count: int, first_row: int, block_rows: int) -> Piece:
        """The next nodes of the tree."""
        start, stop = self._read, min(self._read + count, len(self._tree))
        self._read, self.slots = stop, torch.cat([self.slots, pool.take(stop - start)])
        views = []
        for nodes in torch.split(torch.arange(start, stop), block_rows):
            seen = self._tree.seen_by(int(nodes[0]), int(nodes[-1]) + 1)
            views.append(
                View(nodes - start + first_row, self.slots[seen], self._tree.sees(nodes, seen))
            )
        leaves = enumerate(self._tree.leaves)
        wanted = [(leaf - start + first_row, i) for i, leaf in leaves if start <= leaf < stop]
        part = slice(start, stop)
        image = self._image_part(part, first_row)
        return Piece(
            self._tokens[part], self._positions[:, part], self.slots[part], views, wanted, *image
        )

    def _image_part(self, part: slice, first_row: int) -> tuple[Tensor | None, Tensor | None]:
        features, token = self.prompts.image_features, self.prompts.image_token
        if features is None or token is None:
            return None, None
        counts = [(torch.tensor(prompt) == token).cumsum(0) - 1 for prompt in self.prompts.tokens]
        rows = (self._tokens[part] == token).nonzero()[:, 0]
        return rows + first_row, features[self._tree.per_node(counts)[part][rows]]

    def extend(self, pool: SlotPool, first_row: int) -> Piece:
        """One more token for every reply that has not ended."""
        going = sorted(self.open, key=self._tree.leaves.__getitem__)
        chosen, slots = torch.tensor(going), pool.take(len(going))
        own = torch.arange(len(self.replies))[:, None] == chosen
        self.slots = torch.cat([self.slots, slots])
        self._visible = torch.cat([self._visible, own], dim=1)
        positions = self._next_positions[chosen].expand(len(self._positions), -1)
        self._next_positions += 1
        views = []
        for rows in torch.split(torch.arange(len(going)), _REPLIES_IN_A_VIEW):
            visible = self._visible[chosen[rows]]
            needed = visible.any(dim=0)
            views.append(View(rows + first_row, self.slots[needed], visible[:, needed]))
        tokens = torch.tensor([self.replies[index][-1] for index in going])
        return Piece(tokens, positions, slots, views, list(enumerate(going, first_row)))
