"""The KV cache, laid out so that attention reads keys and values without copying them.

Each prompt group has a lane: a run of slots for its tree's nodes and then its replies. Lanes of
similar length share a bucket and one attention call, so long prompts never pad short ones.
"""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from tellback.models.packed.device import upload
from tellback.models.packed.tree import Ints

Entries = tuple[Tensor, Tensor]  # keys and values, each ending in heads × slots × width
MIN_LANE_CAPACITY = 128
_EMPTY = -1


def round_up_capacity(slots: int) -> int:
    """Rounds a number of cache slots up to a power of two, at least `MIN_LANE_CAPACITY`."""
    return max(MIN_LANE_CAPACITY, 1 << (slots - 1).bit_length())


class Bucket:
    def __init__(self, capacity: int, device: torch.device) -> None:
        """Creates empty KV storage for lanes (prompt groups) of `capacity` tokens each."""
        self.capacity = capacity
        self.lanes: Ints = np.empty(0, dtype=np.int64)  # the lane at each place
        self.layers: dict[int, Entries] = {}
        # For each slot, the first and last of the ranks that see it, and its depth.
        self.visibility = torch.zeros(0, 3, capacity, dtype=torch.int32, device=device)

    def get_layer(self, index: int, like: Entries) -> Entries:
        """Returns a layer's keys and values, allocated on first use to match `like`."""
        if index not in self.layers:
            keys, values = (
                entry.new_zeros(len(self.lanes), entry.shape[-3], self.capacity, entry.shape[-1])
                for entry in like
            )
            self.layers[index] = keys, values
        return self.layers[index]

    def repack(self, spare: int) -> None:
        """Compacts the KV tensors to the lanes (prompt groups) in use, plus `spare` empty ones."""
        occupied = np.flatnonzero(self.lanes != _EMPTY)
        self.lanes = np.append(self.lanes[occupied], np.full(spare, _EMPTY))

        def copy_occupied_rows(old: Tensor) -> Tensor:
            """Returns a tensor with the rows in use first, followed by rows of zeros."""
            new = old.new_empty(len(self.lanes), *old.shape[1:])
            torch.index_select(old, 0, upload(occupied, old.device), out=new[: len(occupied)])
            new[len(occupied) :] = 0
            return new

        self.visibility = copy_occupied_rows(self.visibility)
        for index, (keys, values) in self.layers.items():
            self.layers[index] = copy_occupied_rows(keys), copy_occupied_rows(values)


class KVCache:
    """All lanes. Arrays are indexed by lane, so that a step is planned without a loop."""

    def __init__(self, lanes: int, device: torch.device) -> None:
        """Creates an empty cache for at most `lanes` prompt groups at a time."""
        self.capacity, self.place, self.used = np.zeros((3, lanes), dtype=np.int64)
        self.buckets: dict[int, Bucket] = {}
        self.device = device

    def open_lane(self, visibility: Ints, room: int) -> int:
        """Allocates a prompt group's cache, with `room` reply tokens. Returns its lane number."""
        lane, nodes = int(np.flatnonzero(self.capacity == 0)[0]), visibility.shape[1]
        bucket = self._assign_bucket(lane, nodes + room)
        bucket.visibility[self.place[lane], :, :nodes] = upload(visibility, self.device)
        self.used[lane] = nodes
        return lane

    def get_entries(self, lane: int, layer: int, like: Entries) -> Entries:
        """Returns one lane's keys and values in one layer, allocated to match `like` if new."""
        keys, values = self.buckets[self.capacity[lane]].get_layer(layer, like)
        return keys[self.place[lane]], values[self.place[lane]]

    def make_room(self, added: Ints) -> None:
        """Moves each lane that `added` more slots would overfill to a bucket of longer lanes."""
        for lane in np.flatnonzero(self.used + added > self.capacity).tolist():
            old, place, used = self.buckets[self.capacity[lane]], self.place[lane], self.used[lane]
            new = self._assign_bucket(lane, int(used + added[lane]))
            new.visibility[self.place[lane], :, :used] = old.visibility[place, :, :used]
            for layer, pair in old.layers.items():
                for target, source in zip(self.get_entries(lane, layer, pair), pair, strict=True):
                    target[:, :used] = source[place, :, :used]
            self._clear_place(old, place)

    def free_last_slots(self, lanes: Ints, slots: Ints) -> None:
        """Frees the last slots of these lanes, after a rejected draft. The slots lie deeper than
        the lane's one reply, which cannot see them until it has overwritten them."""
        np.subtract.at(self.used, lanes, slots)

    def close_lane(self, lane: int) -> None:
        """Zeroes a finished prompt group's keys and values, and frees its lane for reuse."""
        self._clear_place(self.buckets[self.capacity[lane]], self.place[lane])
        self.capacity[lane] = self.used[lane] = 0

    def defragment(self) -> None:
        """Drops empty buckets, and repacks those whose gaps would waste bandwidth or memory."""
        for bucket in list(self.buckets.values()):
            if not len(taken := np.flatnonzero(bucket.lanes != _EMPTY)):
                del self.buckets[bucket.capacity]
                continue
            gaps = taken[-1] - taken[0] + 1 - len(taken)
            if gaps > 1 + len(taken) // 3 or len(bucket.lanes) > 2 * len(taken) + 2:
                self._repack(bucket, spare=1)

    def measure_bytes_per_slot(self) -> Counter[torch.device]:
        """Returns the bytes of one token's keys and values over all layers, by device."""
        sizes: Counter[torch.device] = Counter()
        for entries in max((bucket.layers for bucket in self.buckets.values()), key=len).values():
            for entry in entries:
                sizes[entry.device] += entry[0, :, 0].nbytes
        return sizes

    def _assign_bucket(self, lane: int, slots: int) -> Bucket:
        """Places a lane in the bucket for `slots` slots, creating or growing that bucket."""
        if (capacity := round_up_capacity(slots)) not in self.buckets:
            self.buckets[capacity] = Bucket(capacity, self.device)
        bucket = self.buckets[capacity]
        if _EMPTY not in bucket.lanes:
            self._repack(bucket, spare=max(1, len(bucket.lanes) // 2))
        self.capacity[lane], self.place[lane] = capacity, np.argmax(bucket.lanes == _EMPTY)
        bucket.lanes[self.place[lane]] = lane
        return bucket

    def _repack(self, bucket: Bucket, spare: int) -> None:
        """Repacks a bucket, and updates the place of each of its lanes."""
        bucket.repack(spare)
        taken = np.flatnonzero(bucket.lanes != _EMPTY)
        self.place[bucket.lanes[taken]] = taken

    def _clear_place(self, bucket: Bucket, place: int) -> None:
        """Marks one lane's row in a bucket as free, and zeroes its keys and values."""
        bucket.lanes[place], bucket.visibility[place] = _EMPTY, 0
        for entries in bucket.layers.values():
            for entry in entries:
                entry[place] = 0  # a mask would not keep a NaN from the next lane here
