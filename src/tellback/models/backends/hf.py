"""The transformers backends. Engines are imported only when needed, since that takes seconds."""

from typing import Any

import torch

from tellback.models.backends.base import resolve_batch_size
from tellback.models.backends.local import LocalBackend, build_local_arguments
from tellback.models.engine import Engine
from tellback.models.spec import ModelSpec


class TransformersBackend(LocalBackend):
    """Any subclass of the harness's `HFLM`, which may load and generate in its own way."""

    runtime = "transformers"

    def create_engine(self, spec: ModelSpec, lm: Any) -> Engine:
        from tellback.models.backends.hf_engine import TransformersEngine

        return TransformersEngine(lm, resolve_batch_size(spec, lm))

    def _supports_dtype(self, name: str) -> bool:
        return name == "auto" or isinstance(getattr(torch, name, None), torch.dtype)


class HfBackend(TransformersBackend):
    """`hf`, `hf-multimodal` and bare torch models, whose network tellback can run directly."""

    takes_native_video = True
    verifies_weights = True

    def load(self, spec: ModelSpec) -> Any:
        from tellback.models.backends.hf_loading import load_hugging_face

        return load_hugging_face(spec, build_local_arguments(spec))

    def create_engine(self, spec: ModelSpec, lm: Any) -> Engine:
        """Returns the prefix-sharing engine, or else one that calls transformers' `generate`."""
        from tellback.models.backends.hf_engine import UnpackedEngine
        from tellback.models.backends.hf_loading import RepairedHFLM
        from tellback.models.packed.engine import AutoBatch, PackedEngine

        batch_size = resolve_batch_size(spec, lm)
        if spec.stock or not isinstance(lm, RepairedHFLM):  # only what tellback loaded is packed
            return UnpackedEngine(lm, batch_size)
        is_fixed = str(spec.batch_size).isdigit()
        auto = None if is_fixed else AutoBatch(spec.args.get("max_batch_size"))
        return PackedEngine(lm, batch_size, auto)
