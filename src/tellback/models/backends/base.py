"""The interface of a backend, with defaults that work for any model of the harness."""

from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from tellback.models.engine import BatchedEngine, Engine
from tellback.models.model_class import find_model_class, list_constructor_parameters
from tellback.models.settings import THINKING_ARGUMENTS, extract_template_arguments
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError
from tellback.utils.secrets import unwrap_secrets

if TYPE_CHECKING:
    from tellback.models.checkpoint.pretrained import CheckpointFiles

HF_ARGUMENTS = frozenset({"token", "attn_implementation", "device_map", "cache_dir", "use_kernels"})
_DEFAULT_BATCH_SIZE = 32


class Backend:
    """Validates and loads one kind of harness model. Its engine then generates, and is released.

    A backend holds no state. Shared code adapts to it by the values that it declares.
    """

    runtime: ClassVar[Literal["transformers", "vllm", "server", "other"]] = "other"
    provider: ClassVar[Literal["openai", "litellm"] | None] = None
    # What a server accepts: text that was rendered here, chat messages, or either.
    prompt_format: ClassVar[Literal["text", "messages", "any"]] = "any"
    drops_images: ClassVar[bool] = False  # although the harness marks it as multimodal
    takes_native_video: ClassVar[bool] = False
    takes_template_arguments: ClassVar[bool] = False  # even if its constructor does not
    verifies_weights: ClassVar[bool] = False  # tellback checks and loads every weight file itself
    # The model arguments that are valid although the harness's constructor does not name them.
    extra_arguments: ClassVar[frozenset[str]] = HF_ARGUMENTS | {
        *(*THINKING_ARGUMENTS, "processor", "peft", "ignore_weights"),
        *("api_key", "max_wait", "image_max_side", "max_image_bytes"),
    }

    @property
    def is_server(self) -> bool:
        return self.runtime == "server"

    @property
    def is_local(self) -> bool:
        """Whether the model's checkpoint and tokenizer can be read on this machine."""
        return self.runtime in ("transformers", "vllm")

    def validate(self, spec: ModelSpec) -> None:
        """Raises InputError if the spec's arguments are wrong for this backend."""
        parameters = list_constructor_parameters(find_model_class(spec))
        self._check_argument_names(spec, parameters)
        is_supported = self.takes_template_arguments or "enable_thinking" in parameters
        if extract_template_arguments(spec.args) and not is_supported:
            raise InputError(
                f"--{spec.role} {spec.backend} cannot pass enable_thinking or chat_template_args "
                "to a chat template. Use hf, vllm or local-chat-completions, or leave them out."
            )

    def load(self, spec: ModelSpec) -> Any:
        """Constructs and returns the harness's model."""
        # Not every backend understands the batch size "auto".
        placement = {"batch_size": spec.batch_size or 1, "device": spec.device}
        return find_model_class(spec).create_from_arg_obj(build_model_arguments(spec), placement)

    def create_engine(self, spec: ModelSpec, lm: Any) -> Engine:
        """Returns the engine that generates replies with a loaded harness model."""
        return BatchedEngine(lm, resolve_batch_size(spec, lm))

    def open_checkpoint(self, spec: ModelSpec) -> "CheckpointFiles":
        """Returns a reader of a local checkpoint's files. Imports transformers, which is slow."""
        from tellback.models.checkpoint.pretrained import CheckpointFiles

        return CheckpointFiles(spec)

    def _check_argument_names(self, spec: ModelSpec, parameters: set[str]) -> None:
        """Raises if an argument looks like a misspelling of a constructor parameter or an extra
        argument. Other names are accepted, because most backends pass them on."""
        known = parameters | self.extra_arguments
        for name in spec.args.keys() - known:
            if nearest := get_close_matches(name, known, n=1, cutoff=0.86):
                raise InputError(f"Unknown name '{name}' in {spec.flag}. Use '{nearest[0]}'.")


class UnknownBackend(Backend):
    """Stands for an object that is not a model, or for a model that a task cannot access."""


def build_model_arguments(spec: ModelSpec) -> dict[str, Any]:
    """Returns the user's arguments for the harness's constructor, with secrets in plain text."""
    excluded = ("batch_size", "device", "ignore_weights")
    return {
        name: value for name, value in unwrap_secrets(spec.args).items() if name not in excluded
    }


def resolve_batch_size(spec: ModelSpec, lm: Any) -> int:
    """Returns the user's batch size if it is a number, or else the loaded model's or a default."""
    size = str(spec.batch_size or getattr(lm, "batch_size", 1))
    if size.isdigit():
        return int(size)
    model_size = getattr(lm, "batch_size", None)
    return model_size if isinstance(model_size, int) else _DEFAULT_BATCH_SIZE
