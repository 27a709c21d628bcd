"""A model as the user named it, and its identity, both known before any weights load."""

import uuid
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tellback.models.checkpoint.sources import NAMING_ARGUMENTS, SourceFinder, Sources
from tellback.models.record import IN_MEMORY, OPERATIONAL, UNKNOWN, LoadedFrom, ModelRecord, name_in
from tellback.models.server_history import ServerHistory
from tellback.utils.arguments import Arguments, parse_arguments, setting_of
from tellback.utils.errors import InputError
from tellback.utils.files import digest
from tellback.utils.secrets import held, identifying, is_secret, recorded

# An identity is worked out from a back end's name, since importing its class costs seconds.
_LOAD_CHECKPOINTS = ("hf", "huggingface", "vllm", "sglang")  # the starts of their names
_LOAD_PROCESSORS = ("hf-multimodal", "vllm-vlm")
_LOAD_ONLY_TOKENIZERS = ("hf", "hf-auto", "huggingface", "vllm", "sglang")


@dataclass
class ModelSpec:
    backend: Any  # a harness model's name, or a model in memory
    args: Mapping[str, Any] = field(default_factory=dict)
    role: str = "model"  # or "reader" or "checker": the flags' prefix, for messages
    batch_size: int | str | None = None
    device: str | None = None
    processor_args: Mapping[str, Any] = field(default_factory=dict)
    chat_template: bool = True
    stock: bool = False  # keep to the harness's own generation

    def __post_init__(self) -> None:
        self.args = held(self.args)
        self.server = ServerHistory()
        # Filled in on first use, and kept because a trainer may later delete the checkpoint.
        self.cached_engine_key: str | None = None
        self.cached_loaded_from: LoadedFrom | None = None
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
    def flag(self) -> str:
        return f"--{self.role}_args"

    @property
    def backend_name(self) -> str:
        return type(self.backend).__name__ if self.in_memory else str(self.backend)

    @property
    def network(self) -> Any:
        """The bare torch model that was passed in, or else None."""
        ancestors = (parent.__name__ for parent in type(self.backend).__mro__)
        nearest = next((name for name in ancestors if name in ("Module", "LM")), None)
        return self.backend if nearest == "Module" else None

    @property
    def loads_processor(self) -> bool:
        return self.network is not None or self.backend in _LOAD_PROCESSORS

    @property
    def name(self) -> str:
        return name_in(self.args) or self.backend_name

    @property
    def has_files(self) -> bool:
        """Whether its back end loads the checkpoint that `pretrained` names."""
        is_local = not self.in_memory and self.backend.startswith(_LOAD_CHECKPOINTS)
        return is_local and bool(self.args.get("pretrained"))

    @cached_property
    def revisions(self) -> dict[str, str]:
        """What the weights are now: a hub commit, or a digest of files or of tensors."""
        if self.in_memory:
            return {"weights": _in_memory_revision(self.backend, named=bool(self.args))}
        return self.sources.revisions() if self.has_files else {}

    @cached_property
    def sources(self) -> Sources:
        return self.finder.sources()

    @property
    def finder(self) -> SourceFinder:
        return SourceFinder(self.args, self.flag, self.backend not in _LOAD_ONLY_TOKENIZERS)

    @cached_property
    def identity(self) -> str:
        """Equal for two models only if one's replies can stand for the other's."""
        args = {
            k: identifying(v)
            for k, v in self.args.items()
            if k not in OPERATIONAL and not is_secret(k) and not self._names_a_folder(k)
        }
        settings = [self.processor_args, self.chat_template, self.stock]
        return digest([self.backend_name, args, self.revisions, *settings])

    def count_weight_bytes(self) -> int:
        """Returns the size of its files of weights, which are downloaded if they are missing."""
        if not self.has_files:
            return 0
        weights = self.sources.weights
        return sum(weights.path(file).stat().st_size for file in self.sources.weight_files)

    def _names_a_folder(self, key: str) -> bool:
        """What counts of a folder is its content, wherever it lies."""
        is_naming = self.has_files and key in NAMING_ARGUMENTS
        return is_naming and Path(str(self.args[key])).expanduser().exists()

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
            args=recorded(self.args),
            processor_args=dict(self.processor_args),
            has_chat_template=self.chat_template,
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

    def model(
        self, backend: Any, args: Arguments, processor_args: Arguments, role: str = "model"
    ) -> ModelSpec | None:
        """Builds the spec of a vision model, which is the model under test or the checker."""
        if backend is None and not args:
            return None
        return ModelSpec(
            "hf-multimodal" if backend is None else backend,
            parse_arguments(args, f"--{role}_args"),
            role,
            processor_args=parse_arguments(
                processor_args, f"--{setting_of(role, 'processor_args')}"
            ),
            **vars(self),
        )

    def reader(self, backend: Any, args: Arguments, role: str = "reader") -> ModelSpec | None:
        if backend is None and not args:
            return None
        parsed = parse_arguments(args, f"--{role}_args")
        return ModelSpec("hf" if backend is None else backend, parsed, role, **vars(self))
