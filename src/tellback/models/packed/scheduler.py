"""Which tokens go into each step. A finished group's place is taken by the next at once."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from tellback.models.packed.cache import Cache, capacity_for
from tellback.models.packed.choosing import Rules
from tellback.models.packed.group import Finished, Group
from tellback.models.packed.memory import Budget
from tellback.models.packed.reading import Path, PromptPart, Reading
from tellback.models.packed.replying import Replies, ReplyPart
from tellback.models.packed.step import Step
from tellback.models.packed.tensors import upload

_LIKELY_REPLY = 1024  # tokens for which memory is set aside, at most
_FIRST_REPLY = 8  # tokens for which a new lane has room


@dataclass(frozen=True)
class Sizes:
    groups: int  # in flight
    prompts: int  # in a group
    step: int  # prompt tokens in one forward pass
    block: int  # tokens in one attention call
    share_of_memory: float | None = None  # of what is free, which the groups in flight may take

    def halved(self, in_flight: int) -> "Sizes | None":
        if min(in_flight, self.groups) > 1:
            return replace(self, groups=min(in_flight, self.groups) // 2)
        if self.prompts > 1:
            step = max(64, self.step // 2)
            return replace(self, groups=1, prompts=self.prompts // 2, step=step)
        return None


class Scheduler:
    def __init__(
        self, waiting: Iterator[Reading], sizes: Sizes, rules: Rules, device: torch.device
    ) -> None:
        self._waiting, self._sizes, self._rules, self._device = waiting, sizes, rules, device
        self._cache, self._path = Cache(sizes.groups, device), Path()
        self._replies = Replies(rules, sizes.groups, device)
        self._budget = Budget(sizes.share_of_memory)
        self._next: Reading | None = None  # it has been made, and waits for room
        self._reading: Reading | None = None
        self.in_flight: dict[int, Group] = {}  # by lane

    def schedule(self) -> Step | None:
        prompts: list[PromptPart] = []
        rows, block = self._sizes.step, self._sizes.block
        while rows > 0 and (reading := self._next_to_read()):
            prompts.append(PromptPart(reading, self._cache, self._path, rows, block, self._device))
            rows -= len(prompts[-1].tokens)
        self._cache.tidy()
        # Replies under way ride along with the next prompts' tokens, at little extra cost.
        replies = ReplyPart(self._replies, self._cache) if self._replies else None
        return Step(replies, prompts) if replies or prompts else None

    def _next_to_read(self) -> Reading | None:
        if self._reading is not None and not self._reading.is_read:
            return self._reading
        self._reading = None
        if len(self.in_flight) == self._sizes.groups:
            return None
        if (reading := self._next or next(self._waiting, None)) is None:
            return None
        nodes, prompts, most = len(reading.tree), len(reading.group.tokens), self._rules.most_tokens
        slots = capacity_for(nodes + prompts * min(most, _LIKELY_REPLY))
        if self.in_flight and not self._budget.allows(slots, prompts):
            self._next = reading
            return None
        reading.begin(
            self._cache.open(reading.sight, prompts * min(most, _FIRST_REPLY)), self._path
        )
        self._budget.take(reading.lane, slots, prompts)
        self.in_flight[reading.lane] = reading.group
        self._next, self._reading = None, reading
        return reading

    def settle(self, step: Step, logits: Tensor) -> list[Finished]:
        """Take in the logits of a step's wanted rows. Returns the groups that it finished."""
        if not self._budget.knows_costs:
            self._budget.learn(self._cache.bytes_of_a_slot(), _state_bytes(step.prompts[0].reading))
        counts = [len(self._replies), *(len(part.wanted) for part in step.prompts)]
        going, *of_prompts = logits.to(self._device).tensor_split(list(accumulate(counts))[:-1])
        finished, joining = [], []
        for part, own in zip(step.prompts, of_prompts, strict=True):
            part.reading.logits.append(own)
            if part.ends_group and self._rules.watched_tokens:
                finished.append(self._watched(part.reading))
            elif part.ends_group:
                self._replies.join(part.reading, logits.shape[1])
                joining += part.reading.logits
        if self._replies:
            for lane in self._replies.extend(torch.cat([going, *joining]) if joining else going):
                group = self._release(lane)
                finished.append(Finished(group, self._replies.said(lane, len(group.tokens))))
        return finished

    def _watched(self, reading: Reading) -> Finished:
        tokens = upload(np.array(self._rules.watched_tokens), self._device)
        by_rank = torch.cat(reading.logits).log_softmax(dim=1)[:, tokens].cpu()
        ranks = np.argsort(reading.tree.order)
        return Finished(self._release(reading.lane), watched=[by_rank[rank] for rank in ranks])

    def _release(self, lane: int) -> Group:
        self._cache.close(lane)
        self._budget.give_back(lane)
        return self.in_flight.pop(lane)


def _state_bytes(reading: Reading) -> Counter[torch.device]:
    sizes: Counter[torch.device] = Counter()
    for state in (reading.trunk_states or reading.leaf_states).values():
        for own in state:
            sizes[own.device] += own[0].nbytes
    return sizes
