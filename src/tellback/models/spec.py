"""A model's name, arguments and identity, all of which are known before any weights load."""

import uuid
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tellback.models.checkpoint.sources import PATH_ARGUMENTS, SourceFinder, Sources
from tellback.models.record import (
    IN_MEMORY,
    OPERATIONAL_ARGUMENTS,
    UNKNOWN_REVISION,
    LoadedFrom,
    ModelRecord,
    get_model_name,
)
from tellback.models.server_history import ServerHistory
from tellback.utils.arguments import Arguments, parse_arguments, role_setting_name
from tellback.utils.errors import InputError
from tellback.utils.files import digest
from tellback.utils.secrets import (
    is_secret_name,
    sanitize_arguments,
    strip_credentials,
    wrap_secrets,
)

# The identity depends only on the backend's name, since importing its class takes seconds.
_CHECKPOINT_BACKENDS = ("hf", "huggingface", "vllm", "sglang")  # prefixes of their names
_PROCESSOR_BACKENDS = ("hf-multimodal", "vllm-vlm")
_TEXT_ONLY_BACKENDS = ("hf", "hf-auto", "huggingface", "vllm", "sglang")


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
        """Masks secrets in `args`, applies its device and batch size, and validates that size."""
        self.args = wrap_secrets(self.args)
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
        """Whether the model was passed as a Python object, and not by a backend's name."""
        return not isinstance(self.backend, str)

    @property
    def is_reader(self) -> bool:
        """Whether this model judges captions (a reader or checker) and is not under test."""
        return self.role != "model"

    @property
    def flag(self) -> str:
        """The command-line flag that holds this model's arguments."""
        return f"--{self.role}_args"

    @property
    def backend_name(self) -> str:
        return type(self.backend).__name__ if self.in_memory else str(self.backend)

    @property
    def network(self) -> Any:
        """The bare torch model that was passed in, or None."""
        ancestors = (parent.__name__ for parent in type(self.backend).__mro__)
        nearest = next((name for name in ancestors if name in ("Module", "LM")), None)
        return self.backend if nearest == "Module" else None

    @property
    def loads_processor(self) -> bool:
        """Whether the model is a bare torch model, or on a local backend for vision models."""
        return self.network is not None or self.backend in _PROCESSOR_BACKENDS

    @property
    def name(self) -> str:
        """The adapter's, model's or checkpoint's name in the arguments, or else the backend's."""
        return get_model_name(self.args) or self.backend_name

    @property
    def has_files(self) -> bool:
        """Whether the backend loads a checkpoint, which the argument `pretrained` names."""
        is_local = not self.in_memory and self.backend.startswith(_CHECKPOINT_BACKENDS)
        return is_local and bool(self.args.get("pretrained"))

    @cached_property
    def revisions(self) -> dict[str, str]:
        """The version of each part of the model: a hub commit, or a digest of files or tensors."""
        if self.in_memory:
            return {"weights": _hash_in_memory_model(self.backend, named=bool(self.args))}
        return self.sources.revisions() if self.has_files else {}

    @cached_property
    def sources(self) -> Sources:
        """The locations of the checkpoint's weights, adapter, processor and chat templates."""
        return self.finder.find_sources()

    @property
    def finder(self) -> SourceFinder:
        """A `SourceFinder` that locates the checkpoint's files from this model's arguments."""
        return SourceFinder(self.args, self.flag, self.backend not in _TEXT_ONLY_BACKENDS)

    @cached_property
    def identity(self) -> str:
        """A fingerprint that is equal for two models only if they can share cached replies."""
        args = {
            k: strip_credentials(v)
            for k, v in self.args.items()
            if k not in OPERATIONAL_ARGUMENTS
            and not is_secret_name(k)
            and not self._is_folder_argument(k)
        }
        settings = [self.processor_args, self.chat_template, self.stock]
        return digest([self.backend_name, args, self.revisions, *settings])

    def count_weight_bytes(self) -> int:
        """Returns the size of the model's weight files. Downloads any that are missing."""
        if not self.has_files:
            return 0
        weights = self.sources.weights
        return sum(weights.path(file).stat().st_size for file in self.sources.weight_files)

    def _is_folder_argument(self, key: str) -> bool:
        """Returns whether an argument names a local folder, whose path does not count."""
        names_files = self.has_files and key in PATH_ARGUMENTS
        return names_files and Path(str(self.args[key])).expanduser().exists()

    def on_device(self, device: str | None) -> "ModelSpec":
        """Returns a copy of the spec for a worker's own GPU, unless the user chose the CPU."""
        if device is None or self.device == "cpu":
            return self
        moved = copy(self)
        moved.device = device
        return moved

    def describe(self) -> ModelRecord:
        """Returns the record of the model that a run saves, without API keys."""
        return ModelRecord(
            name=self.name,
            backend=IN_MEMORY if self.in_memory else self.backend,
            args=sanitize_arguments(self.args),
            processor_args=dict(self.processor_args),
            has_chat_template=self.chat_template,
            revisions=self.revisions,
            identity=self.identity,
        )


def _hash_in_memory_model(model: Any, *, named: bool) -> str:
    """Returns a hash of a model's weights, which a training loop changes under one name. Weights
    that cannot be hashed get a random value, unless a model without any is `named`."""
    network = model if hasattr(model, "state_dict") else getattr(model, "model", None)
    if not hasattr(network, "state_dict"):
        return "named by its arguments" if named else UNKNOWN_REVISION + uuid.uuid4().hex
    import torch
    import xxhash

    hasher = xxhash.xxh3_128()
    for tensor in network.state_dict().values():  # type: ignore[union-attr]
        if type(tensor) is not torch.Tensor or tensor.is_meta:  # sharded, quantised or offloaded
            return UNKNOWN_REVISION + uuid.uuid4().hex
        hasher.update(tensor.detach().reshape(-1).contiguous().view(torch.uint8).cpu().numpy().data)
    image_processor = getattr(getattr(model, "processor", None), "image_processor", None)
    hasher.update(f"{image_processor} {getattr(network, 'generation_config', None)}".encode())
    return hasher.hexdigest()


@dataclass(frozen=True)
class ModelArguments:
    """The settings that all the models of a command share."""

    batch_size: int | str | None = None
    device: str | None = None
    chat_template: bool = True
    stock: bool = False

    def build_model_spec(
        self, backend: Any, args: Arguments, processor_args: Arguments, role: str = "model"
    ) -> ModelSpec | None:
        """Builds the spec of the model under test or the checker. Returns None if none is named."""
        if backend is None and not args:
            return None
        return ModelSpec(
            "hf-multimodal" if backend is None else backend,
            parse_arguments(args, f"--{role}_args"),
            role,
            processor_args=parse_arguments(
                processor_args, f"--{role_setting_name(role, 'processor_args')}"
            ),
            **vars(self),
        )

    def build_reader_spec(
        self, backend: Any, args: Arguments, role: str = "reader"
    ) -> ModelSpec | None:
        """Builds the spec of a text model that reads captions. Returns None if none is named."""
        if backend is None and not args:
            return None
        parsed = parse_arguments(args, f"--{role}_args")
        return ModelSpec("hf" if backend is None else backend, parsed, role, **vars(self))
