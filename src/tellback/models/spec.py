"""A model as the user named it, and its identity, both known before any weights load."""

import uuid
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tellback.models.backends import LOAD_FROM_THE_HUB, RUN_ON_VLLM, TAKE_PROCESSOR_ARGS
from tellback.models.record import IN_MEMORY, UNKNOWN, ModelRecord
from tellback.models.served.dialect import ServerHistory
from tellback.models.sources import Finder, Sources
from tellback.utils.arguments import Arguments, parse_arguments
from tellback.utils.errors import InputError
from tellback.utils.files import digest
from tellback.utils.secrets import held, identifying, is_secret

# These change how fast or where a model runs, and are not meant to change what it says.
_OPERATIONAL = frozenset(
    {
        *("batch_size", "max_batch_size", "device", "device_map", "parallelize", "offload_folder"),
        *("max_memory_per_gpu", "max_cpu_memory", "gpu_memory_utilization", "trust_remote_code"),
        *("tensor_parallel_size", "data_parallel_size", "max_images", "cache_dir"),
        *("num_concurrent", "max_retries", "timeout", "verify_certificate", "ca_cert_path"),
        *("max_wait",),
    }
)


@dataclass
class ModelSpec:
    backend: Any  # a harness model's name, or a model in memory
    args: Mapping[str, Any] = field(default_factory=dict)
    role: str = "model"  # or "reader": the flags' prefix, for messages
    batch_size: int | str | None = None
    device: str | None = None
    processor_args: Mapping[str, Any] = field(default_factory=dict)
    chat_template: bool = True
    stock: bool = False  # keep to the harness's own generation

    def __post_init__(self) -> None:
        self.args = held(self.args)
        self.server = ServerHistory()
        self.batch_size = self.args.get("batch_size", self.batch_size)
        self.device = self.args.get("device", self.device)
        size = str(self.batch_size or "auto").partition(":")[0]
        if self.batch_size == 0 or not (size == "auto" or (size.isdigit() and int(size) > 0)):
            raise InputError(f"The batch size is '{self.batch_size}'. Give 1 or more, or auto.")

    @property
    def in_memory(self) -> bool:
        return not isinstance(self.backend, str)

    @property
    def is_reader(self) -> bool:
        return self.role != "model"

    @property
    def runs_on_vllm(self) -> bool:
        return not self.in_memory and self.backend in RUN_ON_VLLM

    @property
    def name(self) -> str:
        for key in ("peft", "lora_local_path", "model", "pretrained"):
            if isinstance(self.args.get(key), str):
                return str(self.args[key])
        return type(self.backend).__name__ if self.in_memory else str(self.backend)

    @cached_property
    def revisions(self) -> dict[str, str]:
        """What the weights are now: a hub commit, or a digest of a folder or of the tensors."""
        if self.in_memory:
            return {"weights": _in_memory_revision(self.backend, named=bool(self.args))}
        is_checkpoint = self.backend.startswith(LOAD_FROM_THE_HUB) and self.args.get("pretrained")
        return self.sources.revisions if is_checkpoint else {}

    @cached_property
    def sources(self) -> Sources:
        return Finder(
            self.args, f"--{self.role}_args", self.backend in TAKE_PROCESSOR_ARGS
        ).sources()

    @cached_property
    def identity(self) -> str:
        """Equal for two models only if one's replies can stand for the other's."""
        args = {
            k: identifying(v)
            for k, v in self.args.items()
            if k not in _OPERATIONAL and not is_secret(k)
        }
        backend = type(self.backend).__name__ if self.in_memory else self.backend
        settings = [self.processor_args, self.chat_template, self.stock]
        return digest([backend, args, self.revisions, *settings])

    def on_device(self, device: str | None) -> "ModelSpec":
        """The same model on a worker's own GPU, unless the user chose the CPU."""
        if device is None or self.device == "cpu":
            return self
        moved = copy(self)
        moved.device = device
        return moved

    def describe(self) -> ModelRecord:
        return ModelRecord(
            name=self.name,
            backend=IN_MEMORY if self.in_memory else self.backend,
            args=dict(self.args),
            processor_args=dict(self.processor_args),
            revisions=self.revisions,
            identity=self.identity,
        )


def _in_memory_revision(model: Any, *, named: bool) -> str:
    """A training loop changes the weights under one name, so they are hashed."""
    network = model if hasattr(model, "state_dict") else getattr(model, "model", None)
    if not hasattr(network, "state_dict"):
        return "named by its arguments" if named else UNKNOWN + uuid.uuid4().hex
    import torch
    import xxhash

    hashed = xxhash.xxh3_128()
    for tensor in network.state_dict().values():  # type: ignore[union-attr]
        if type(tensor) is not torch.Tensor or tensor.is_meta:  # sharded, quantised or offloaded
            return UNKNOWN + uuid.uuid4().hex
        hashed.update(tensor.detach().reshape(-1).contiguous().view(torch.uint8).cpu().numpy().data)
    image_processor = getattr(getattr(model, "processor", None), "image_processor", None)
    hashed.update(f"{image_processor} {getattr(network, 'generation_config', None)}".encode())
    return hashed.hexdigest()


@dataclass(frozen=True)
class ModelArguments:
    """Holds what a command's models share. Each method gives None if that model was not named."""

    batch_size: int | str | None = None
    device: str | None = None
    chat_template: bool = True
    stock: bool = False

    def model(self, backend: Any, args: Arguments, processor_args: Arguments) -> ModelSpec | None:
        if backend is None and not args:
            return None
        return ModelSpec(
            "hf-multimodal" if backend is None else backend,
            parse_arguments(args, "--model_args"),
            processor_args=parse_arguments(processor_args, "--processor_args"),
            **vars(self),
        )

    def reader(self, backend: Any, args: Arguments, role: str = "reader") -> ModelSpec | None:
        if backend is None and not args:
            return None
        parsed = parse_arguments(args, f"--{role}_args")
        return ModelSpec("hf" if backend is None else backend, parsed, role, **vars(self))
