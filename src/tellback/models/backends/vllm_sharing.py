"""Which checkpoints can share a vLLM engine, and what that engine must be started with."""

from dataclasses import dataclass
from typing import Any

from tellback.models.backends.registry import backend_of
from tellback.models.checkpoint import layout
from tellback.models.checkpoint.places import ADAPTER_CONFIG
from tellback.models.checkpoint.sources import PATH_ARGUMENTS
from tellback.models.settings import THINKING_ARGUMENTS
from tellback.models.spec import ModelSpec
from tellback.utils.files import digest, file_digest
from tellback.utils.secrets import is_secret_name, strip_credentials

# These may differ between checkpoints that share an engine.
_CHECKPOINT_ARGUMENTS = {
    *PATH_ARGUMENTS,
    *THINKING_ARGUMENTS,
    *("revision", "subfolder", "ignore_weights"),
}
# With these, vLLM keeps caches outside the engine, which cannot all be reset.
_EXTERNAL_CACHES = ("kv_offloading_size", "kv_transfer_config", "ec_transfer_config")
# Saving a checkpoint rewrites these entries of config.json. End tokens go with each request.
_IGNORED_CONFIG = {"_name_or_path", "transformers_version", "use_cache", "eos_token_id", "dtype"}
# Trainer also rewrites these, which vLLM reads only for a few models that have their own code.
_TOKEN_IDS = {"pad_token_id", "bos_token_id"}


@dataclass(frozen=True)
class EngineFeatures:
    """The options of a vLLM engine that depend on its work, and that are fixed once it starts."""

    modalities: frozenset[str] = frozenset()  # of "image" and "video"
    lora_rank: int = 0  # the highest rank of an adapter, or 0 without adapters
    sleep_mode: bool = False

    def merge(self, other: "EngineFeatures") -> "EngineFeatures":
        """Returns the union of both sets of features, with the higher LoRA rank."""
        return EngineFeatures(
            self.modalities | other.modalities,
            max(self.lora_rank, other.lora_rank),
            self.sleep_mode or other.sleep_mode,
        )

    def includes(self, other: "EngineFeatures") -> bool:
        """Returns whether an engine with these features also has all the features of `other`."""
        return self.merge(other) == self


def runs_on_vllm(spec: ModelSpec) -> bool:
    """Returns whether tellback starts a vLLM engine for the model. A model in memory has one."""
    return not spec.in_memory and backend_of(spec).runtime == "vllm"


def get_engine_key(spec: ModelSpec) -> str:
    """Returns a key that is equal for two models if one engine can serve both in turn."""
    if spec.cached_engine_key is None:
        spec.cached_engine_key = _build_engine_key(spec) if runs_on_vllm(spec) else spec.identity
    return spec.cached_engine_key


def read_lora_rank(spec: ModelSpec) -> int:
    """Returns the highest rank in the checkpoint's adapter, or 0 if it has no adapter."""
    if not spec.has_files or spec.sources.adapter is None:
        return 0
    settings = spec.sources.adapter.read_json(ADAPTER_CONFIG)
    return int(max([settings.get("r") or 0, *(settings.get("rank_pattern") or {}).values()]))


def read_engine_defaults(spec: ModelSpec) -> dict[str, Any]:
    """Returns the generation defaults that vLLM's models read once, when the engine starts.

    Those are `suppress_tokens` and a family's own entries, such as Llama 4's
    `attn_temperature_tuning`. All the others go with each request.
    """
    from transformers import GenerationConfig

    standard = vars(GenerationConfig()).keys() - {"suppress_tokens"}
    defaults = backend_of(spec).open_checkpoint(spec).read_defaults().generation
    return {k: v for k, v in defaults.items() if k not in standard and not k.startswith("_")}


def _build_engine_key(spec: ModelSpec) -> str:
    """Digests all that an engine is built from, except what can be changed while it runs: the
    weights' values, the adapter, the chat template and most generation defaults."""
    weights, checkpoint = spec.sources.weights, backend_of(spec).open_checkpoint(spec)
    if not spec.sources.weight_files or spec.args.get("gguf_file"):
        return spec.identity  # vLLM finds these weights by itself
    if any(map(spec.args.get, _EXTERNAL_CACHES)):
        return spec.identity
    arguments = {
        name: strip_credentials(value)
        for name, value in spec.args.items()
        if name not in _CHECKPOINT_ARGUMENTS and not is_secret_name(name)
    }
    config = checkpoint.load_config()
    stored_dtype = config.dtype or config.get_text_config().dtype
    ignored = _IGNORED_CONFIG if hasattr(config, "auto_map") else _IGNORED_CONFIG | _TOKEN_IDS
    code = weights.match_files(*layout.CODE, *layout.QUANTIZATION_SETTINGS)
    return digest(
        {
            "backend": spec.backend,
            "arguments": arguments,
            "device": spec.device,
            "processor_args": spec.processor_args,
            "dtype": stored_dtype if arguments.get("dtype", "auto") == "auto" else None,
            "config": _drop_entries(config.to_dict(), ignored),
            "code": {name: file_digest(weights.path(name)) for name in code},
            "generation": read_engine_defaults(spec),
            "processor": checkpoint.fingerprint_processor(),
        }
    )


def _drop_entries(config: dict[str, Any], ignored: set[str]) -> dict[str, Any]:
    """Returns the configuration without the ignored entries, also in those of the model's parts.
    `quantization_config` stays whole."""
    kept = {name: value for name, value in config.items() if name not in ignored}
    for name, value in kept.items():
        if isinstance(value, dict) and "model_type" in value:
            kept[name] = _drop_entries(value, ignored)
    return kept
