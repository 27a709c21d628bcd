"""Assigns GPUs to ranks, Ray actors and vLLM engines."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from more_itertools import chunked
from pydantic import BaseModel, Field

from tellback.models.backends.registry import backend_of
from tellback.models.backends.vllm_sharing import runs_on_vllm
from tellback.models.generation import parse_fields
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_RAY_CLUSTER = "ray"  # stands for the GPUs that Ray chooses
_POSITIVE_COUNT: Any = Field(1, gt=0, description="a whole number above 0")


class _Parallelism(BaseModel):
    """The model arguments that say how many GPUs a model takes."""

    data_parallel_size: int = _POSITIVE_COUNT
    tensor_parallel_size: int = _POSITIVE_COUNT
    pipeline_parallel_size: int = _POSITIVE_COUNT


def list_visible() -> list[str]:
    """Lists the GPUs without starting CUDA, after which this process could not change them."""
    import torch

    count = torch.cuda.device_count()
    names = [name.strip() for name in os.environ.get(VISIBLE_DEVICES, "").split(",")]
    return list(filter(None, names))[:count] or list(map(str, range(count)))


def assign_to_rank(gpus: Sequence[str], rank: int, ranks: int) -> list[str]:
    """Returns a rank's equal part of a machine's GPUs. Too few GPUs are shared."""
    if per_rank := len(gpus) // ranks:
        return list(gpus[rank * per_rank : (rank + 1) * per_rank])
    return [gpus[rank % len(gpus)]]


def assign_to_processes(spec: ModelSpec) -> Sequence[list[str] | None]:
    """Returns the GPUs of each child process that a model needs. Only vLLM needs any."""
    return assign_to_engines(spec, list_visible()) if runs_on_vllm(spec) else []


def assign_to_engines(spec: ModelSpec, gpus: Sequence[str]) -> Sequence[list[str] | None]:
    """Returns the GPUs of each of a model's vLLM engines, or None where vLLM is to choose them.
    Raises InputError if there are too few."""
    engines, per_engine = _count_engines_and_gpus(spec)
    if not gpus or uses_ray_executor(spec):
        return [None] * engines
    usable = gpus[_parse_device_index(spec) or 0 :]
    if len(usable) < engines * per_engine:
        raise InputError(
            f"{spec.name} needs {engines * per_engine} GPUs ({engines} engine(s) of {per_engine} "
            f"each), and this process has {len(usable)}. Lower data_parallel_size or "
            f"tensor_parallel_size in {spec.flag}, or start fewer ranks."
        )
    return list(chunked(usable, per_engine))[:engines]


def estimate_memory_shares(spec: ModelSpec) -> dict[str, float]:
    """Returns the fraction of each GPU's memory that a model may take, by the GPU's name."""
    backend = backend_of(spec)
    if backend.runtime == "vllm":
        if spec.in_memory or uses_ray_executor(spec):
            return dict.fromkeys([*list_visible(), _RAY_CLUSTER], 1.0)
        share = float(spec.args.get("gpu_memory_utilization") or 1)
        return {gpu: share for gpus in assign_to_processes(spec) for gpu in gpus or []}
    if backend.is_server or spec.device == "cpu":
        return {}
    gpus, index = list_visible(), _parse_device_index(spec)
    if index is not None and not _spans_all_gpus(spec):
        gpus = gpus[index : index + 1]
    return dict.fromkeys(gpus, 1.0)


def count_for_actor(spec: ModelSpec, nodes: Sequence[Mapping[str, float]], actors: int) -> int:
    """Returns how many GPUs one of `actors` Ray actors requests, given each node's resources."""
    node_gpus = [int(node.get("GPU", 0)) for node in nodes]
    if not any(node_gpus):
        return 0
    backend = backend_of(spec)
    # vLLM ignores --device cpu.
    if backend.is_server or (spec.device == "cpu" and backend.runtime != "vllm"):
        return 0
    if not _spans_all_gpus(spec):
        engines, per_engine = _count_engines_and_gpus(spec)
        return engines * per_engine
    # Take the most that every actor can have. An actor cannot span two nodes.
    for count in range(max(node_gpus), 1, -1):
        if sum(available // count for available in node_gpus) >= actors:
            return count
    return 1


def uses_ray_executor(spec: ModelSpec) -> bool:
    """Returns whether vLLM is told to place the model's workers through Ray."""
    return spec.args.get("distributed_executor_backend") == "ray"


def _count_engines_and_gpus(spec: ModelSpec) -> tuple[int, int]:
    """Returns the number of data-parallel engines, and the number of GPUs for each."""
    sizes = parse_fields(_Parallelism, spec.args, f" in {spec.flag}")
    return sizes.data_parallel_size, sizes.tensor_parallel_size * sizes.pipeline_parallel_size


def _spans_all_gpus(spec: ModelSpec) -> bool:
    """Returns whether the model's layers are spread over all the GPUs that its process can see."""
    return bool(spec.args.get("parallelize") or spec.args.get("device_map"))


def _parse_device_index(spec: ModelSpec) -> int | None:
    """Returns the number in a device such as "cuda:1", or None if the device has no number."""
    index = str(spec.device).partition(":")[2]
    return int(index) if index else None
