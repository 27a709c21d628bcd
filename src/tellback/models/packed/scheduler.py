"""The generation loop, which chooses each step's tokens by continuous batching."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from tellback.models.packed.cache import KVCache, round_up_capacity
from tellback.models.packed.decode import ActiveReplies, DecodePart, DecodeRules
from tellback.models.packed.device import MemoryBudget
from tellback.models.packed.network import ForwardPass
from tellback.models.packed.prefill import PathCache, Prefill, PrefillPart
from tellback.models.packed.tree import FinishedGroup, PromptGroup

_LIKELY_REPLY = 1024  # tokens for which memory is set aside, at most
_FIRST_REPLY = 8  # tokens for which a new lane has room


@dataclass(frozen=True)
class BatchSizes:
    groups: int  # in flight
    prompts: int  # in a group
    step: int  # prompt tokens in one forward pass
    block: int  # tokens in one attention call
    share_of_memory: float | None = None  # of what is free, which the groups in flight may take
    drafts: int = 0  # tokens of drafts in one forward pass
    images: int = 1  # of different groups, which are prepared and encoded together

    def halve(self, in_flight: int) -> "BatchSizes | None":
        """Returns smaller sizes to retry with when out of memory, or None at the minimum."""
        if min(in_flight, self.groups) > 1:
            groups = min(in_flight, self.groups) // 2
            return replace(self, groups=groups, drafts=0, images=max(1, self.images // 2))
        if self.images > 1:
            return replace(self, images=1)
        if self.prompts > 1:
            step = max(64, self.step // 2)
            return replace(self, groups=1, prompts=self.prompts // 2, step=step, drafts=0)
        return None


class Scheduler:
    def __init__(
        self,
        waiting: Iterator[Prefill],
        sizes: BatchSizes,
        rules: DecodeRules,
        device: torch.device,
    ) -> None:
        """Sets up the KV cache, decoding state and memory budget for continuous batching."""
        self._waiting, self._sizes, self._rules, self._device = waiting, sizes, rules, device
        self._cache, self._path = KVCache(sizes.groups, device), PathCache()
        self._replies = ActiveReplies(rules, self._cache, sizes.drafts)
        self._budget = MemoryBudget(sizes.share_of_memory)
        self._next: Prefill | None = None  # it has been made, and waits for room
        self._prefill: Prefill | None = None
        self.in_flight: dict[int, PromptGroup] = {}  # by lane

    def schedule(self) -> ForwardPass | None:
        """Returns the next step, of prompt tokens and unfinished replies, or None at the end."""
        prompts: list[PrefillPart] = []
        rows, block = self._sizes.step, self._sizes.block
        while rows > 0 and (prefill := self._next_prefill()):
            prompts.append(PrefillPart(prefill, self._cache, self._path, rows, block, self._device))
            rows -= len(prompts[-1].tokens)
        self._cache.defragment()
        # Replies under way ride along with the next prompts' tokens, at little extra cost.
        replies = DecodePart(self._replies, self._cache) if self._replies else None
        return ForwardPass(replies, prompts) if replies or prompts else None

    def _next_prefill(self) -> Prefill | None:
        """Returns the unfinished prefill, or starts a waiting group's if there is room, or None."""
        if self._prefill is not None and not self._prefill.is_done:
            return self._prefill
        self._prefill = None
        if len(self.in_flight) == self._sizes.groups:
            return None
        if (prefill := self._next or next(self._waiting, None)) is None:
            return None
        nodes, prompts = len(prefill.tree), len(prefill.group.tokens)
        max_tokens = self._rules.most_tokens
        slots = round_up_capacity(nodes + prompts * min(max_tokens, _LIKELY_REPLY))
        if self.in_flight and not self._budget.has_room_for(slots, prompts):
            self._next = prefill
            return None
        lane = self._cache.open_lane(prefill.visibility, prompts * min(max_tokens, _FIRST_REPLY))
        prefill.begin(lane, self._path)
        self._budget.reserve(prefill.lane, slots, prompts)
        self.in_flight[prefill.lane] = prefill.group
        self._next, self._prefill = None, prefill
        return prefill

    def process_logits(self, step: ForwardPass, logits: Tensor) -> list[FinishedGroup]:
        """Chooses the next tokens from a step's logits, and returns the finished groups."""
        if not self._budget.knows_costs:
            state_bytes = _measure_state_bytes(step.prompts[0].prefill)
            self._budget.set_costs(self._cache.measure_bytes_per_slot(), state_bytes)
        counts = [len(part.wanted) if part else 0 for part in (step.replies, *step.prompts)]
        decode, *prefills = logits.to(self._device).tensor_split(list(accumulate(counts))[:-1])
        finished, joining = [], []
        for part, part_logits in zip(step.prompts, prefills, strict=True):
            part.prefill.logits.append(part_logits)
            if part.ends_group:
                self._replies.add_group(part.prefill, logits.shape[1])
                joining += part.prefill.logits
        if self._replies:
            reply_logits = torch.cat([decode, *joining]) if joining else decode
            for lane in self._replies.append_tokens(reply_logits):
                self._cache.close_lane(lane)
                self._budget.release(lane)
                group = self.in_flight.pop(lane)
                replies = self._replies.get_replies(lane, len(group.tokens))
                logprobs = self._replies.pop_logprobs(lane, group)
                finished.append(FinishedGroup(group, replies, logprobs))
        return finished


def _measure_state_bytes(prefill: Prefill) -> Counter[torch.device]:
    """Returns the bytes of one sequence's recurrent states over all layers, by device."""
    sizes: Counter[torch.device] = Counter()
    for state in (prefill.trunk_states or prefill.leaf_states).values():
        for part in state:
            sizes[part.device] += part[0].nbytes
    return sizes


class StepRunner(Protocol):
    def logits(self, step: ForwardPass) -> Tensor:
        """Runs one forward pass, and returns the logits at the positions that need a next token."""


@torch.inference_mode()
def run_steps(network: StepRunner, scheduler: Scheduler) -> Iterator[list[FinishedGroup]]:
    """Runs steps until no request is left, and yields the groups that each step finishes."""
    while step := scheduler.schedule():
        if finished := scheduler.process_logits(step, network.logits(step)):
            yield finished
