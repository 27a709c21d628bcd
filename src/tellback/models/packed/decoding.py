"""The decode loop: schedule a step, run it, and take in its logits."""

from collections.abc import Iterator

import torch

from tellback.models.packed.group import Finished
from tellback.models.packed.network import Network
from tellback.models.packed.scheduler import Scheduler


@torch.inference_mode()
def decode(network: Network, scheduler: Scheduler) -> Iterator[list[Finished]]:
    """Yield the groups that each step finishes."""
    while step := scheduler.schedule():
        if finished := scheduler.settle(step, network.logits(step)):
            yield finished
