"""How many groups fit in the memory that is free."""

from collections import Counter

import psutil
import torch


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


class Budget:
    """What a slot and a recurrent state cost on each device is measured after the first step,
    which therefore holds one group. Without a share, it allows everything."""

    def __init__(self, share: float | None) -> None:
        self._share = share
        self.knows_costs = share is None
        self._devices: list[tuple[int, int, float]] = []  # a slot, a state, and the bytes to spend
        self._taken: dict[int, tuple[int, int]] = {}

    def learn(self, slot: Counter[torch.device], state: Counter[torch.device]) -> None:
        share, self.knows_costs = self._share or 0, True
        self._devices = [(slot[own], state[own], share * free_bytes(own)) for own in slot | state]

    def allows(self, slots: int, states: int) -> bool:
        slots, states = map(sum, zip((slots, states), *self._taken.values(), strict=True))
        return self.knows_costs and all(
            slots * slot + states * state <= most for slot, state, most in self._devices
        )

    def take(self, lane: int, slots: int, states: int) -> None:
        self._taken[lane] = slots, states

    def give_back(self, lane: int) -> None:
        del self._taken[lane]
