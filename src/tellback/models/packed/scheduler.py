"""The loop, and which tokens go into each step. A finished group's place is taken at once."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from tellback.models.packed.cache import KVCache, capacity_for
from tellback.models.packed.decode import (
    ActiveReplies,
    DecodePart,
    DecodeRules,
)
from tellback.models.packed.device import MemoryBudget
from tellback.models.packed.network import ForwardPass
from tellback.models.packed.prefill import PathCache, Prefill, PrefillPart
from tellback.models.packed.tree import Finished, PromptGroup

_LIKELY_REPLY = 1024  # tokens for which memory is set aside, at most
_FIRST_REPLY = 8  # tokens for which a new lane has room


@dataclass(frozen=True)
class Sizes:
    groups: int  # in flight
    prompts: int  # in a group
    step: int  # prompt tokens in one forward pass
    block: int  # tokens in one attention call
    share_of_memory: float | None = None  # of what is free, which the groups in flight may take
    drafts: int = 0  # tokens of drafts in one forward pass
    images: int = 1  # of different groups, which are prepared and encoded together

    def halved(self, in_flight: int) -> "Sizes | None":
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
        self, waiting: Iterator[Prefill], sizes: Sizes, rules: DecodeRules, device: torch.device
    ) -> None:
        self._waiting, self._sizes, self._rules, self._device = waiting, sizes, rules, device
        self._cache, self._path = KVCache(sizes.groups, device), PathCache()
        self._replies = ActiveReplies(rules, self._cache, sizes.drafts)
        self._budget = MemoryBudget(sizes.share_of_memory)
        self._next: Prefill | None = None  # it has been made, and waits for room
        self._prefill: Prefill | None = None
        self.in_flight: dict[int, PromptGroup] = {}  # by lane

    def schedule(self) -> ForwardPass | None:
        prompts: list[PrefillPart] = []
        rows, block = self._sizes.step, self._sizes.block
        while rows > 0 and (prefill := self._next_prefill()):
            prompts.append(PrefillPart(prefill, self._cache, self._path, rows, block, self._device))
            rows -= len(prompts[-1].tokens)
        self._cache.tidy()
        # Replies under way ride along with the next prompts' tokens, at little extra cost.
        replies = DecodePart(self._replies, self._cache) if self._replies else None
        return ForwardPass(replies, prompts) if replies or prompts else None

    def _next_prefill(self) -> Prefill | None:
        if self._prefill is not None and not self._prefill.is_done:
            return self._prefill
        self._prefill = None
        if len(self.in_flight) == self._sizes.groups:
            return None
        if (prefill := self._next or next(self._waiting, None)) is None:
            return None
        nodes, prompts, most = len(prefill.tree), len(prefill.group.tokens), self._rules.most_tokens
        slots = capacity_for(nodes + prompts * min(most, _LIKELY_REPLY))
        if self.in_flight and not self._budget.allows(slots, prompts):
            self._next = prefill
            return None
        prefill.begin(
            self._cache.open(prefill.sight, prompts * min(most, _FIRST_REPLY)), self._path
        )
        self._budget.take(prefill.lane, slots, prompts)
        self.in_flight[prefill.lane] = prefill.group
        self._next, self._prefill = None, prefill
        return prefill

    def settle(self, step: ForwardPass, logits: Tensor) -> list[Finished]:
        """Take in the logits of a step's wanted rows. Returns the groups that it finished."""
        if not self._budget.knows_costs:
            self._budget.learn(self._cache.bytes_of_a_slot(), _state_bytes(step.prompts[0].prefill))
        counts = [len(part.wanted) if part else 0 for part in (step.replies, *step.prompts)]
        going, *of_prompts = logits.to(self._device).tensor_split(list(accumulate(counts))[:-1])
        finished, joining = [], []
        for part, part_logits in zip(step.prompts, of_prompts, strict=True):
            part.prefill.logits.append(part_logits)
            if part.ends_group:
                self._replies.join(part.prefill, logits.shape[1])
                joining += part.prefill.logits
        if self._replies:
            for lane in self._replies.extend(torch.cat([going, *joining]) if joining else going):
                group = self._release(lane)
                said = self._replies.said(lane, len(group.tokens))
                finished.append(Finished(group, said, self._replies.pop_logprobs(lane, group)))
        return finished

    def _release(self, lane: int) -> PromptGroup:
        self._cache.close(lane)
        self._budget.give_back(lane)
        return self.in_flight.pop(lane)


def _state_bytes(prefill: Prefill) -> Counter[torch.device]:
    sizes: Counter[torch.device] = Counter()
    for state in (prefill.trunk_states or prefill.leaf_states).values():
        for part in state:
            sizes[part.device] += part[0].nbytes
    return sizes


class Steps(Protocol):
    def logits(self, step: ForwardPass) -> Tensor: ...


@torch.inference_mode()
def run_steps(network: Steps, scheduler: Scheduler) -> Iterator[list[Finished]]:
    """Yield the groups that each step finishes."""
    while step := scheduler.schedule():
        if finished := scheduler.settle(step, network.logits(step)):
            yield finished
