"""The record of a model that a run saves."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, field_validator

from tellback.utils.errors import InputError
from tellback.utils.secrets import sanitize_arguments, sanitize_value

IN_MEMORY = "in memory"  # in place of a backend's name
UNKNOWN_REVISION = "unknown "  # starts the revision of weights in memory that cannot be hashed
SERVED = "served"  # in a reply's settings, what its server said that it serves
ANSWERED_AS = "answered_as"  # in a reply's settings, the model that its response named
FELL_BACK = "fell_back"  # in a reply's settings, why the packed path gave way to the stock one
# These arguments change how fast or where a model runs, and not what it says.
OPERATIONAL_ARGUMENTS = frozenset(
    {
        *("batch_size", "max_batch_size", "device", "device_map", "parallelize", "offload_folder"),
        *("max_memory_per_gpu", "max_cpu_memory", "gpu_memory_utilization", "trust_remote_code"),
        *("tensor_parallel_size", "data_parallel_size", "max_images", "cache_dir"),
        *("num_concurrent", "max_retries", "timeout", "verify_certificate", "ca_cert_path"),
        *("max_wait", "api_key_env", "check_server", "check_prompts", "ignore_weights"),
    }
)


class LoadedFrom(BaseModel):
    """Where each part of a local model came from: a folder, a repository or a file in one."""

    weights: str
    adapter: list[str]  # the adapter's files
    overridden: list[str]  # the checkpoint's parts that the arguments replace with different ones
    is_base_model: bool  # the adapter changes nothing
    processor: str | None  # the settings for images
    tokenizer: str
    chat_template: str | None
    chat_template_digest: str | None


class ModelRecord(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str
    backend: str | None = None
    args: dict[str, Any] = {}  # without keys
    processor_args: dict[str, Any] = {}
    has_chat_template: bool = True  # unless the command switched it off
    revisions: dict[str, str] = {}
    identity: str | None = None
    parameters: int | None = None
    loaded_from: LoadedFrom | None = None

    # No record holds an API key, whether it is built here or read from a file.
    @field_validator("args", "processor_args")
    @classmethod
    def _redact_arguments(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        return sanitize_arguments(arguments)

    @field_validator("name")
    @classmethod
    def _redact_name(cls, name: str) -> str:
        return str(sanitize_value("model", name))


def get_model_name(args: Mapping[str, Any]) -> str | None:
    """Returns the adapter, model or checkpoint name in a model's arguments, if there is one."""
    names = map(args.get, ("peft", "lora_local_path", "model", "pretrained"))
    return next((name for name in names if isinstance(name, str)), None)


def check_checker_is_independent(tested: ModelRecord, checker: ModelRecord) -> None:
    """Raises if the checker has the identity, the name or the weights of the model under test."""

    def list_identifiers(model: ModelRecord) -> set[object]:
        """Returns the model's identity, name and weight revisions, as far as they are known."""
        weights = tuple(map(model.revisions.get, ("pretrained", "peft", "delta")))
        values = [model.identity, get_model_name(model.args), weights if any(weights) else None]
        return set(filter(None, values))

    if list_identifiers(tested) & list_identifiers(checker):
        raise InputError(
            f"The checker {checker.name} is the model that wrote the captions, and would confirm "
            "its own mistakes. Name another vision model."
        )
