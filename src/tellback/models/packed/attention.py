"""Attention for many sequences laid out in one row, through transformers' attention interface.

Keys and values live in numbered slots. A step says where each new token's go, and, in blocks,
which slots each token may see, so the cost follows what is visible and not the row's length.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

_NAME = "tellback_packed"


class SlotPool:
    def __init__(self) -> None:
        self._layers: dict[int, Tensor] = {}  # slot, key or value, head, width
        self._free: list[int] = []
        self._size = 0

    def take(self, count: int) -> Tensor:
        if (lacking := count - len(self._free)) > 0:
            added = max(lacking, self._size // 4)
            self._free += range(self._size, self._size + added)
            self._size += added
        taken, self._free = self._free[:count], self._free[count:]
        return torch.tensor(taken)

    def give_back(self, slots: Tensor) -> None:
        self._free += slots.tolist()

    def write(self, layer: int, slots: Tensor, entries: Tensor) -> Tensor:
        stored = self._layers.get(layer, entries[:0])
        if len(stored) < self._size:
            room = entries.new_zeros(self._size - len(stored), *entries.shape[1:])
            stored = self._layers[layer] = torch.cat([stored, room])
        return stored.index_copy_(0, slots, entries)


@dataclass(frozen=True)
class View:
    """Some of a step's tokens, and the slots that each sees."""

    rows: Tensor
    slots: Tensor
    visible: Tensor  # rows × slots


@dataclass(frozen=True)
class _Block:
    rows: Tensor  # views × rows
    slots: Tensor  # views × slots
    mask: Tensor


@dataclass
class Step:
    pool: SlotPool
    slots: Tensor
    batches: Sequence[Sequence[View]]  # the views of a batch are padded to one size
    _on_device: dict[torch.device, tuple[Tensor, list[_Block]]] = field(default_factory=dict)

    def on(self, like: Tensor, heads_per_key: int) -> tuple[Tensor, list[_Block]]:
        """Built once for all the layers of a device."""
        if like.device not in self._on_device:
            blocks = [_block(views, like, heads_per_key) for views in self.batches]
            self._on_device[like.device] = self.slots.to(like.device), blocks
        return self._on_device[like.device]


def _block(views: Sequence[View], like: Tensor, heads_per_key: int) -> _Block:
    height, width = max(len(v.rows) for v in views), max(len(v.slots) for v in views)
    rows = torch.empty(len(views), height, dtype=torch.long)
    slots = torch.zeros(len(views), width, dtype=torch.long)
    visible = torch.zeros(len(views), height, width, dtype=torch.bool)
    for index, view in enumerate(views):
        padded = torch.arange(height).clamp(max=len(view.rows) - 1)  # the last row, repeated
        rows[index] = view.rows[padded]
        slots[index] = view.slots[0]  # its own, so that another sequence's NaN cannot reach it
        slots[index, : len(view.slots)] = view.slots
        visible[index, :, : len(view.slots)] = view.visible[padded]
    mask = like.new_zeros(visible.shape).masked_fill_(~visible.to(like.device), -torch.inf)
    mask = mask.repeat_interleave(heads_per_key, dim=1)[:, None]
    return _Block(rows.to(like.device), slots.to(like.device), mask)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, *, step: Step, **options: Any
) -> tuple[Tensor, None]:
    key_heads, width = key.shape[1], key.shape[3]
    heads_per_key = query.shape[1] // key_heads
    slots, blocks = step.on(query, heads_per_key)
    entries = torch.stack([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1)
    stored = step.pool.write(module.layer_idx, slots, entries)
    queries = query[0].transpose(0, 1)
    output = queries.new_empty(queries.shape)
    for block in blocks:
        views, height = block.rows.shape
        seen = stored.index_select(0, block.slots.flatten()).view(views, -1, 2, key_heads, width)
        # Heads that share keys become extra rows, which every kernel can do without copying keys.
        asking = queries.index_select(0, block.rows.flatten())
        asking = asking.view(views, height, key_heads, heads_per_key, width).transpose(1, 2)
        attended = scaled_dot_product_attention(
            asking.reshape(views, key_heads, -1, width),
            seen[:, :, 0].transpose(1, 2),
            seen[:, :, 1].transpose(1, 2),
            attn_mask=block.mask,
            scale=options["scaling"],
        )
        attended = attended.reshape(views, key_heads, height, heads_per_key, width).transpose(1, 2)
        output.index_copy_(0, block.rows.flatten(), attended.reshape(views * height, -1, width))
    return output[None], None


AttentionInterface.register(_NAME, _attend)


@contextmanager
def packing(decoder: Any, wanted_rows: Tensor) -> Iterator[None]:
    """For one step, use the attention above, and run the last feed-forward only where needed."""
    length = 0

    def narrow(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        nonlocal length
        length = inputs[0].shape[1]
        return inputs[0][:, wanted_rows.to(inputs[0].device)]

    def widen(_: Any, __: Any, output: Tensor) -> Tensor:
        whole = output.new_zeros(1, length, output.shape[2])
        return whole.index_copy_(1, wanted_rows.to(output.device), output)

    last, usual = decoder.layers[-1].mlp, decoder.config._attn_implementation
    with last.register_forward_pre_hook(narrow), last.register_forward_hook(widen):
        decoder.config._attn_implementation = _NAME
        try:
            yield
        finally:
            decoder.config._attn_implementation = usual
