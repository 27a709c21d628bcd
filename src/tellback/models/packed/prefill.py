"""Prefill: runs each group's prefix tree through the model, a block of nodes at a time."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tellback.models.packed import recurrent
from tellback.models.packed.attention import ALIGNMENT, AttentionView, Layer
from tellback.models.packed.cache import Entries, KVCache
from tellback.models.packed.device import upload
from tellback.models.packed.recurrent import State
from tellback.models.packed.tree import Ints, Nodes, PrefixTree, PromptGroup, common_prefix_length


class PathCache:
    """The keys and values of the nodes that the present block sees, side by side.

    Only what differs from the block before is copied in. A caption therefore stays in place for
    all its questions, and the system message for all captions.
    """

    def __init__(self) -> None:
        """Creates an empty buffer for the keys and values of the current prompt prefix."""
        self.trunk: Ints = np.empty(0, dtype=np.int64)  # the last group's trunk comes first
        self._layers: dict[int, Entries] = {}

    def get_layer(self, index: int, like: Entries, slots: int) -> Entries:
        """Returns a layer's keys and values, grown to hold at least `slots` slots."""
        entries = self._layers.get(index) or (like[0][:, :0], like[1][:, :0])
        if (lacking := slots - entries[0].shape[1]) > 0:
            room = (0, 0, 0, max(lacking, slots // 4))
            entries = self._layers[index] = pad(entries[0], room), pad(entries[1], room)
        return entries


class Prefill:
    """A group on its way through the model, until all its prompts have been read."""

    def __init__(self, group: PromptGroup, *, is_recurrent: bool) -> None:
        """Merges a group's prompts into a prefix tree, and finds where chunks of it may end."""
        self.group, self.is_recurrent = group, is_recurrent
        self.tree = tree = PrefixTree(group.tokens, forks_once=is_recurrent)
        self.nodes = Nodes(group, tree)
        self.visibility = np.stack([tree.first, tree.last, tree.depth]).astype(np.int32)
        self.lane = self.inherited = self.progress = 0
        self.on_path: Ints = np.empty(0, dtype=np.int64)
        self.logits: list[Tensor] = []  # one row for each leaf so far
        self.trunk_states: dict[int, State] = {}  # by layer
        self.leaf_states: dict[int, State] = {}
        # A block may not end inside an image that sees ahead, or inside a recurrent branch.
        may_end = self.nodes.reach == tree.depth
        if is_recurrent:
            may_end[tree.trunk :] = False
            may_end[tree.leaves] = True
        self._stops = np.flatnonzero(may_end) + 1

    @property
    def is_done(self) -> bool:
        return self.progress == len(self.tree)

    def begin(self, lane: int, path: PathCache) -> None:
        """Assigns the KV cache lane, and skips the prefix shared with the previous group."""
        trunk = self.nodes.identities[: self.tree.trunk]
        # A recurrent state cannot be taken back to where two trunks part.
        shared = 0 if self.is_recurrent else common_prefix_length(path.trunk, trunk)
        self.lane, self.inherited, self.progress = lane, shared, shared
        self.on_path, path.trunk = np.arange(shared), trunk

    def find_block_end(self, start: int, rows: int) -> int:
        """Returns the first node index, at least `rows` after `start`, where a block may end."""
        return int(self._stops[np.searchsorted(self._stops, min(start + rows, len(self.tree)))])


@dataclass(frozen=True)
class _Block:
    rows: slice  # within its part
    kept: int  # slots of the path that are already in place
    added: Tensor  # the nodes that follow them
    least_depth: int
    view: AttentionView

    def count_outside_window(self, window: int | None) -> int:
        """Counts the ancestors that lie before every row's sliding window."""
        return 0 if window is None else max(0, self.least_depth - window + 1)


class PrefillPart:
    """The next nodes of one group, as a part of a step."""

    def __init__(
        self, prefill: Prefill, cache: KVCache, path: PathCache, rows: int, block: int, device: Any
    ) -> None:
        """Takes about `rows` more tokens of a prefill, and splits them into attention blocks."""
        self.prefill, self._cache, self._path, self._device = prefill, cache, path, device
        start, stop = prefill.progress, prefill.find_block_end(prefill.progress, rows)
        self._nodes, prefill.progress = slice(start, stop), stop
        tree, nodes = prefill.tree, prefill.nodes
        self.ends_group = prefill.is_done
        self.tokens = upload(nodes.tokens[start:stop], device)
        self.positions = upload(nodes.positions[:, start:stop], device)
        self.wanted: Ints = tree.leaves[(start <= tree.leaves) & (tree.leaves < stop)] - start
        self._rows = np.stack([tree.first, tree.depth, nodes.reach]).astype(np.int32)
        self._blocks = []
        while start < stop:
            end = min(stop, prefill.find_block_end(start, block))
            self._blocks.append(self._plan_block(start, end))
            start = end

    def _plan_block(self, start: int, stop: int) -> _Block:
        """Plans the attention call for nodes `start` to `stop`: the mask and the keys to copy."""
        prefill, first = self.prefill, self._nodes.start
        seen = prefill.tree.list_visible_nodes(start, stop)
        kept, prefill.on_path = common_prefix_length(prefill.on_path, seen), seen
        # The padding repeats this group's last node, and is masked out.
        padding = -len(seen) % ALIGNMENT
        added = upload(np.pad(seen[kept:], (0, padding), mode="edge"), self._device)
        visibility = np.pad(prefill.visibility[:, seen], [(0, 0), (0, padding)])
        view = self._build_attention_view(np.arange(start, stop), visibility)
        least_depth = int(prefill.tree.depth[start:stop].min())
        return _Block(slice(start - first, stop - first), kept, added, least_depth, view)

    def _build_attention_view(self, nodes: Ints, visibility: Ints) -> AttentionView:
        """Returns the data for the attention mask of these tokens, on the device."""
        rows = self._rows[:, nodes]
        return AttentionView(
            upload(rows[None], self._device), upload(visibility[None], self._device)
        )

    def collect_images(self) -> tuple[Ints, Tensor] | None:
        """Returns the rows that hold image tokens, with their features, or None."""
        feature, images = self.prefill.nodes.feature[self._nodes], self.prefill.group.images
        if images is None or not len(rows := np.flatnonzero(feature >= 0)):
            return None
        return rows, images.features[upload(feature[rows], images.features.device)]

    def attend(self, layer: Layer, queries: Tensor, new: Entries, output: Tensor) -> None:
        """Caches these nodes' keys and values, and writes their attention into `output`."""
        lane = self._cache.get_entries(self.prefill.lane, layer.index, new)
        longest = max(block.view.slots.shape[2] for block in self._blocks)
        path, inherited = self._path.get_layer(layer.index, new, longest), self.prefill.inherited
        for stored, on_path, entry in zip(lane, path, new, strict=True):
            if 0 < inherited == self._nodes.start:
                stored[:, :inherited] = on_path[:, :inherited]
            stored[:, self._nodes] = entry
        for block in self._blocks:
            added = block.added.to(queries.device)
            for stored, on_path in zip(lane, path, strict=True):
                on_path[:, block.kept : block.kept + len(added)] = stored.index_select(1, added)
            if not layer.is_last:
                block_queries = queries[None, block.rows]
                skipped = block.count_outside_window(layer.window)
                entries = path[0][None], path[1][None]
                output[block.rows] = block.view.attend(layer, block_queries, entries, skipped)[0]
        if layer.is_last:
            self._attend_from_leaves(layer, queries, lane, output)

    def _attend_from_leaves(
        self, layer: Layer, queries: Tensor, lane: Entries, output: Tensor
    ) -> None:
        """Computes attention only for each prompt's last token, as the last layer needs no more."""
        output.zero_()
        if len(self.wanted):
            visibility, rows = self.prefill.visibility, upload(self.wanted, queries.device)
            nodes = self.wanted + self._nodes.start
            view = self._build_attention_view(nodes, visibility[:, : self._nodes.stop])
            entries = lane[0][None], lane[1][None]
            output[rows] = view.attend(layer, queries[rows][None], entries)[0]

    def run_recurrent_layer(self, layer: Any, hidden: Tensor) -> Tensor:
        """Runs a recurrent layer over the shared trunk, and then over each prompt's own branch."""
        prefill, index, outputs = self.prefill, layer.layer_idx, []
        state = prefill.trunk_states.get(index, ())
        if self._rows_in_trunk:
            output, state = recurrent.advance(layer, hidden[None, : self._rows_in_trunk], state)
            prefill.trunk_states[index] = state
            outputs.append(output[0])
        if len(self.wanted):
            output, state = self._branches.advance(layer, hidden[self._rows_in_trunk :], state)
            earlier = prefill.leaf_states.get(index, ())
            prefill.leaf_states[index] = recurrent.concat_states(earlier, state)
            outputs.append(output)
        return torch.cat(outputs)

    @property
    def _rows_in_trunk(self) -> int:
        """The number of this part's tokens in the prefix that all the group's prompts share."""
        return max(0, min(self._nodes.stop, self.prefill.tree.trunk) - self._nodes.start)

    @cached_property
    def _branches(self) -> recurrent.Branches:
        """The runs of tokens after the shared prefix, one per prompt, for recurrent layers."""
        lengths = np.diff(self.wanted + 1, prepend=self._rows_in_trunk)
        return recurrent.Branches(lengths, self._device)
