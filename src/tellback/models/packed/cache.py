"""Keys and values, kept so that attention reads them where they lie.

Each group has a lane: a run of slots for its tree's nodes and then its replies. Lanes of about
one length share a shelf, which one attention call serves. So a long prompt never pads short ones.
"""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from tellback.models.packed.device import upload
from tellback.models.packed.tree import Ints

Entries = tuple[Tensor, Tensor]  # keys and values, each ending in heads × slots × width
_SHORTEST_LANE = 128
_EMPTY = -1


def capacity_for(slots: int) -> int:
    return max(_SHORTEST_LANE, 1 << (slots - 1).bit_length())


class Shelf:
    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.lanes: Ints = np.empty(0, dtype=np.int64)  # the lane at each place
        self.layers: dict[int, Entries] = {}
        # For each slot, the first and last of the ranks that see it, and its depth.
        self.sight = torch.zeros(0, 3, capacity, dtype=torch.int32, device=device)

    def layer(self, index: int, like: Entries) -> Entries:
        """Made on first use, when the layer's device and widths are known."""
        if index not in self.layers:
            keys, values = (
                entry.new_zeros(len(self.lanes), entry.shape[-3], self.capacity, entry.shape[-1])
                for entry in like
            )
            self.layers[index] = keys, values
        return self.layers[index]

    def repack(self, spare: int) -> None:
        """Close the gaps between lanes, and leave `spare` places after them."""
        kept = np.flatnonzero(self.lanes != _EMPTY)
        self.lanes = np.append(self.lanes[kept], np.full(spare, _EMPTY))

        def repacked(old: Tensor) -> Tensor:
            new = old.new_empty(len(self.lanes), *old.shape[1:])
            torch.index_select(old, 0, upload(kept, old.device), out=new[: len(kept)])
            new[len(kept) :] = 0
            return new

        self.sight = repacked(self.sight)
        for index, (keys, values) in self.layers.items():
            self.layers[index] = repacked(keys), repacked(values)


class KVCache:
    """Its arrays are indexed by lane, so that a step is planned without a loop over lanes."""

    def __init__(self, lanes: int, device: torch.device) -> None:
        self.capacity, self.place, self.used = np.zeros((3, lanes), dtype=np.int64)
        self.shelves: dict[int, Shelf] = {}
        self.device = device

    def open(self, sight: Ints, room: int) -> int:
        """A new lane for nodes with this sight, and with `room` for their first replies."""
        lane, nodes = int(np.flatnonzero(self.capacity == 0)[0]), sight.shape[1]
        shelf = self._shelve(lane, nodes + room)
        shelf.sight[self.place[lane], :, :nodes] = upload(sight, self.device)
        self.used[lane] = nodes
        return lane

    def entries(self, lane: int, layer: int, like: Entries) -> Entries:
        keys, values = self.shelves[self.capacity[lane]].layer(layer, like)
        return keys[self.place[lane]], values[self.place[lane]]

    def make_room(self, added: Ints) -> None:
        """Move each lane that these slots would overfill to a longer shelf."""
        for lane in np.flatnonzero(self.used + added > self.capacity).tolist():
            old, place, used = self.shelves[self.capacity[lane]], self.place[lane], self.used[lane]
            new = self._shelve(lane, int(used + added[lane]))
            new.sight[self.place[lane], :, :used] = old.sight[place, :, :used]
            for layer, both in old.layers.items():
                for target, source in zip(self.entries(lane, layer, both), both, strict=True):
                    target[:, :used] = source[place, :, :used]
            self._vacate(old, place)

    def take_back(self, lanes: Ints, slots: Ints) -> None:
        """Frees the last slots of these lanes. They lie deeper than the one reply in their lane,
        so it cannot see them until it has written them anew."""
        np.subtract.at(self.used, lanes, slots)

    def close(self, lane: int) -> None:
        self._vacate(self.shelves[self.capacity[lane]], self.place[lane])
        self.capacity[lane] = self.used[lane] = 0

    def tidy(self) -> None:
        """Drop empty shelves, and repack those whose gaps would waste traffic or memory."""
        for shelf in list(self.shelves.values()):
            if not len(taken := np.flatnonzero(shelf.lanes != _EMPTY)):
                del self.shelves[shelf.capacity]
                continue
            gaps = taken[-1] - taken[0] + 1 - len(taken)
            if gaps > 1 + len(taken) // 3 or len(shelf.lanes) > 2 * len(taken) + 2:
                self._repack(shelf, spare=1)

    def bytes_of_a_slot(self) -> Counter[torch.device]:
        sizes: Counter[torch.device] = Counter()
        for both in max((shelf.layers for shelf in self.shelves.values()), key=len).values():
            for entry in both:
                sizes[entry.device] += entry[0, :, 0].nbytes
        return sizes

    def _shelve(self, lane: int, slots: int) -> Shelf:
        if (capacity := capacity_for(slots)) not in self.shelves:
            self.shelves[capacity] = Shelf(capacity, self.device)
        shelf = self.shelves[capacity]
        if _EMPTY not in shelf.lanes:
            self._repack(shelf, spare=max(1, len(shelf.lanes) // 2))
        self.capacity[lane], self.place[lane] = capacity, np.argmax(shelf.lanes == _EMPTY)
        shelf.lanes[self.place[lane]] = lane
        return shelf

    def _repack(self, shelf: Shelf, spare: int) -> None:
        shelf.repack(spare)
        taken = np.flatnonzero(shelf.lanes != _EMPTY)
        self.place[shelf.lanes[taken]] = taken

    def _vacate(self, shelf: Shelf, place: int) -> None:
        shelf.lanes[place], shelf.sight[place] = _EMPTY, 0
        for both in shelf.layers.values():
            for entry in both:
                entry[place] = 0  # a mask would not keep a NaN from the next lane here
