"""Which GPUs each rank, actor and vLLM engine gets."""

import os
from collections.abc import Mapping, Sequence

from more_itertools import chunked

from tellback.models.backends import abilities
from tellback.models.checks import kind_of
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError

VISIBLE = "CUDA_VISIBLE_DEVICES"


def visible() -> list[str]:
    """Found without starting CUDA, which would fix them for this process."""
    import torch

    count = torch.cuda.device_count()
    listed = [name.strip() for name in os.environ.get(VISIBLE, "").split(",") if name.strip()]
    return listed[:count] or list(map(str, range(count)))


def for_rank(gpus: Sequence[str], rank: int, ranks: int) -> list[str]:
    """An equal part of one machine's GPUs. Ranks share them only if there are too few."""
    each = len(gpus) // ranks
    return list(gpus[rank * each : (rank + 1) * each]) if each else [gpus[rank % len(gpus)]]


def for_engines(spec: ModelSpec) -> Sequence[list[str] | None]:
    """For each of a model's vLLM engines, its GPUs, or None to leave the choice to vLLM."""
    engines, each = _size(spec, "data_parallel_size"), _in_an_engine(spec)
    if not (gpus := visible()) or spec.args.get("distributed_executor_backend") == "ray":
        return [None] * engines
    usable = gpus[int(str(spec.device).partition(":")[2] or 0) :]
    if len(usable) < engines * each:
        raise InputError(
            f"{spec.name} needs {engines * each} GPUs ({engines} engine(s) of {each} each), and "
            f"this process has {len(usable)}. Lower data_parallel_size or tensor_parallel_size in "
            f"--{spec.role}_args, or start fewer ranks."
        )
    return list(chunked(usable, each))[:engines]


def for_actor(spec: ModelSpec, nodes: Sequence[Mapping[str, float]], actors: int) -> int:
    """How many GPUs a Ray actor asks for, given each node's resources."""
    counts, can = [int(node.get("GPU", 0)) for node in nodes], abilities(kind_of(spec))
    if not any(counts) or can.is_served or (spec.device == "cpu" and not can.uses_vllm):
        return 0
    if spec.args.get("parallelize") or spec.args.get("device_map"):
        # The most that all actors can have, since none can span two nodes.
        fitting = (n for n in range(max(counts), 0, -1) if sum(c // n for c in counts) >= actors)
        return next(fitting, 1)
    return _size(spec, "data_parallel_size") * _in_an_engine(spec)


def _in_an_engine(spec: ModelSpec) -> int:
    return _size(spec, "tensor_parallel_size") * _size(spec, "pipeline_parallel_size")


def _size(spec: ModelSpec, name: str) -> int:
    if not str(size := spec.args.get(name, 1)).isdigit() or int(size) < 1:
        raise InputError(f"{name} is {size!r} in --{spec.role}_args. Give a whole number above 0.")
    return int(size)
