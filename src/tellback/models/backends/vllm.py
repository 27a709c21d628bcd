"""The vLLM backend. A model that is named, and not in memory, is loaded by `vllm_loading`."""

from difflib import get_close_matches
from typing import Any

from tellback.models.backends.base import HF_ARGUMENTS, resolve_batch_size
from tellback.models.backends.local import DTYPES, LocalBackend
from tellback.models.engine import BatchedEngine, Engine
from tellback.models.model_class import list_constructor_parameters
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError


class VllmBackend(LocalBackend):
    runtime = "vllm"
    takes_native_video = True
    verifies_weights = True

    def create_engine(self, spec: ModelSpec, lm: Any) -> Engine:
        """Returns a continuous-batching engine, or a batched one under data parallelism."""
        from tellback.models.backends.vllm_engine import VllmEngine

        if lm.data_parallel_size == 1:
            return VllmEngine(lm)
        # With data parallelism, the harness's model holds no engine that could be fed directly.
        engine = BatchedEngine(lm, resolve_batch_size(spec, lm))
        engine.has_tokenizer = True
        return engine

    def _check_argument_names(self, spec: ModelSpec, parameters: set[str]) -> None:
        """Raises if the spec has an argument that neither the harness nor vLLM accepts."""
        import vllm

        known = (parameters | self.extra_arguments) - HF_ARGUMENTS
        for vllm_class in (vllm.LLM, vllm.EngineArgs):
            known |= list_constructor_parameters(vllm_class)
        if unknown_names := sorted(spec.args.keys() - known - {"device", "swap_space"}):
            nearest = get_close_matches(unknown_names[0], known, n=1)
            hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
            raise InputError(f"vLLM takes no '{unknown_names[0]}' in {spec.flag}.{hint}")

    def _supports_dtype(self, name: str) -> bool:
        return name in (*DTYPES, "half", "float")
