"""Which GPUs each rank, actor and vLLM engine gets."""

import os
from collections.abc import Mapping, Sequence

from tellback.models.spec import ModelSpec

VISIBLE = "CUDA_VISIBLE_DEVICES"


def visible() -> list[str]:
    """Lists the GPUs without starting CUDA, after which this process could not change them."""
    import torch

    count = torch.cuda.device_count()
    listed = [name.strip() for name in os.environ.get(VISIBLE, "").split(",") if name.strip()]
    return listed[:count] or list(map(str, range(count)))


def for_rank(gpus: Sequence[str], rank: int, ranks: int) -> list[str]:
    """An equal part of one machine's GPUs. Ranks share them only if there are too few."""
    each = len(gpus) // ranks
    return list(gpus[rank * each : (rank + 1) * each]) if each else [gpus[rank % len(gpus)]]


def for_processes(spec: ModelSpec) -> Sequence[list[str] | None]:
    """The GPUs of each child process that a model needs. Raises if there are too few."""
    return spec.backend_kind.gpus_of_processes(spec, visible)


def shares_of(spec: ModelSpec) -> dict[str, float]:
    """Returns the share of each GPU's memory that a model may take, by the GPU's name."""
    return spec.backend_kind.gpu_shares(spec, visible)


def for_actor(spec: ModelSpec, nodes: Sequence[Mapping[str, float]], actors: int) -> int:
    """How many GPUs a Ray actor asks for, given each node's resources."""
    counts = [int(node.get("GPU", 0)) for node in nodes]
    return spec.backend_kind.gpus_of_actor(spec, counts, actors) if any(counts) else 0
