"""The back ends that send requests to a server or a hosted API."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic import BaseModel, Field

from tellback.models.backends.base import Backend, no_stock_video, template_of_checkpoint
from tellback.models.backends.server_dialect import Dialect
from tellback.models.backends.server_keys import (
    OPENAI_VARIABLE,
    key_in_variable,
    misdirects_openai_key,
)
from tellback.models.checkpoint.chat_format import ChatTemplate
from tellback.models.generation import validated
from tellback.models.prompt import PromptTooLongError, Request
from tellback.models.video import VideoInput, VideoMode
from tellback.utils.errors import InputError, first_few

if TYPE_CHECKING:
    from tellback.models.spec import ModelSpec

IMAGE_BYTES = 3_700_000  # in base64 this stays under the 5 MB that providers accept
RAISE_THE_CONTEXT = (
    "Restart the server with a larger context: OLLAMA_CONTEXT_LENGTH or num_ctx for Ollama, "
    "--ctx-size for llama.cpp, --max-model-len for vLLM, or Context Length in LM Studio."
)
_DEFAULTS = {"num_concurrent": 8, "max_retries": 4, "max_images": 999}
_OWN_ARGUMENTS = {"api_key_env", "check_server", "check_prompts"}  # which the harness never gets
_ONLY_SAMPLES = re.compile(r"o\d|gpt-5")  # the starts of OpenAI's names


class ServerArguments(BaseModel):
    """The model arguments that the harness's client lacks, or reads differently."""

    timeout: float | None = Field(None, gt=0, description="a number of seconds above 0")
    max_wait: float = Field(600, ge=0, description="a number of seconds, 0 or more")
    image_max_side: int | None = Field(None, gt=0, description="a whole number above 0")
    max_image_bytes: int = Field(IMAGE_BYTES, ge=10_000, description="a whole number from 10000")
    api_key_env: str | None = Field(None, description="the name of an environment variable")
    check_prompts: bool = Field(True, description="True or False")

    @classmethod
    def of(cls, spec: "ModelSpec") -> "ServerArguments":
        return validated(cls, spec.args, f" in {spec.flag}")


class ServerBackend(Backend):
    """Any API of the harness. It gets images beside the text, and gives "" for a failure."""

    def check_arguments(self, spec: "ModelSpec") -> None:
        super().check_arguments(spec)
        key_in_variable(spec.args, spec.flag)
        url = urlsplit(str(spec.args.get("base_url", "")))
        is_address = url.scheme in ("http", "https") and url.netloc
        if (spec.backend.startswith("local-") or spec.args.get("base_url")) and not is_address:
            raise InputError(
                f"{spec.flag} needs the server's address, as in "
                "base_url=http://localhost:8000/v1/chat/completions,model=NAME."
            )

    def _known_arguments(self, spec: "ModelSpec", usual: set[str]) -> set[str]:
        return usual | _OWN_ARGUMENTS

    def default_video_mode(self, spec: "ModelSpec") -> VideoMode:
        """Chooses timed frames, because a server does not say whether its model takes video."""
        return "timed_frames"

    def can_be_tried_early(self) -> bool:
        return True

    def create(self, spec: "ModelSpec", args: dict[str, Any]) -> Any:
        if from_variable := key_in_variable(args, spec.flag):
            args["auth_token"] = from_variable  # which the harness also sends to a tokenizer
        args = {name: args[name] for name in args.keys() - _OWN_ARGUMENTS}
        if key := args.pop("api_key", None) or args.get("auth_token"):
            args["header"] = {"Authorization": f"Bearer {key}"} | (args.get("header") or {})
        return spec.model_class.create_from_arg_obj(_DEFAULTS | args)

    def gpu_shares(self, spec: "ModelSpec", visible: Callable[[], list[str]]) -> dict[str, float]:
        return {}

    def gpus_of_actor(self, spec: "ModelSpec", nodes: Sequence[int], actors: int) -> int:
        return 0

    def user_message(self, lm: Any, request: Request) -> str:
        return request.prompt.text

    def kept_system_message(self, context: Any, system: str) -> bool:
        return True

    def check_stock_call(self, *, templated: bool, shows_images: bool) -> None:
        if shows_images and not templated:
            raise _needs_template()

    def stock_video_mode(self, asked: VideoInput) -> VideoMode:
        """The harness puts all the images before the text, away from their times."""
        if asked not in ("auto", "frames"):
            raise no_stock_video(asked, offered="frames")
        return "frames"

    def stock_warnings(self, lm: Any) -> list[str]:
        if not (os.environ.get(OPENAI_VARIABLE) and misdirects_openai_key(lm)):
            return []
        return [
            f"lm_eval sends {OPENAI_VARIABLE} to this server, which is not OpenAI's. Unset that "
            "variable if it is not this server's key, or use `tellback run`."
        ]

    def stock_hides_failures(self) -> bool:
        return True


class _TextOnly(ServerBackend):
    """The harness marks it as multimodal, but it drops the images."""

    def takes_images(self, spec: "ModelSpec") -> bool:
        return False

    def check_stock_call(self, *, templated: bool, shows_images: bool) -> None:
        if shows_images:
            raise InputError("This back end takes no images. Use local-chat-completions.")
        super().check_stock_call(templated=templated, shows_images=shows_images)


class CompletionsBackend(_TextOnly):
    """Its prompts are rendered here, by a tokenizer, and sent as text."""

    def _check_template_arguments(self, spec: "ModelSpec") -> None:
        """tellback applies the template itself, so any will do."""

    def chat_template(self, lm: Any, arguments: Mapping[str, Any]) -> ChatTemplate | None:
        template = template_of_checkpoint(lm, arguments) if arguments else None
        return template or super().chat_template(lm, arguments)

    def check_lengths(
        self, lm: Any, contexts: Iterable[tuple[str, Any]], max_gen_toks: int
    ) -> None:
        if not (lm.tokenized_requests and lm.tokenizer):  # it then sends the text whole
            return
        room = lm.max_length - max_gen_toks
        too_long = [
            name
            for name, context in contexts
            if len(lm.tok_encode(context, add_special_tokens=lm.add_bos_token)) > room
        ]
        if too_long:
            raise PromptTooLongError(
                f"The harness would cut off the start of {len(too_long)} prompt(s) at {room} "
                f"tokens: {first_few(too_long)}. Set max_length to the server's context in its "
                "arguments."
            )


class MessagesBackend(ServerBackend):
    """It takes chat messages, and no plain text."""

    def check_arguments(self, spec: "ModelSpec") -> None:
        super().check_arguments(spec)
        if not spec.chat_template:
            raise InputError(f"{spec.backend} takes chat messages. Leave out --no_chat_template.")

    def check_stock_call(self, *, templated: bool, shows_images: bool) -> None:
        if not templated:
            raise _needs_template()


class LiteLLMBackend(MessagesBackend):
    """LiteLLM chooses the address and the key from the model's name."""

    def check_arguments(self, spec: "ModelSpec") -> None:
        if "api_key_env" in spec.args:
            raise InputError(
                f"{spec.backend} reads each provider's usual variable, and cannot take "
                "api_key_env. Leave it out, or use local-chat-completions."
            )
        super().check_arguments(spec)

    def stock_warnings(self, lm: Any) -> list[str]:
        return []


class AnthropicBackend(_TextOnly, MessagesBackend):
    """It takes chat messages without images."""

    def create(self, spec: "ModelSpec", args: dict[str, Any]) -> Any:
        """It makes its own header, and ignores the one that it is given."""
        key = key_in_variable(args, spec.flag) or args.get("api_key")
        lm = super().create(spec, args)
        if key:
            lm.api_key = key
        return lm


class ChatServerBackend(MessagesBackend):
    """It speaks OpenAI's chat protocol, so tellback's client can send its requests."""

    def check_arguments(self, spec: "ModelSpec") -> None:
        super().check_arguments(spec)
        ServerArguments.of(spec)

    def _check_template_arguments(self, spec: "ModelSpec") -> None:
        """They are sent as `chat_template_kwargs`, so any will do."""

    def why_no_native_video(self, spec: "ModelSpec") -> str | None:
        return None

    def with_known_limits(self, dialect: Dialect, model: str) -> Dialect:
        """Adds what this model is known to reject, so that no request has to find it out."""
        return dialect


class OpenAIBackend(ChatServerBackend):
    def with_known_limits(self, dialect: Dialect, model: str) -> Dialect:
        return replace(dialect, at_temperature_1=True) if _ONLY_SAMPLES.match(model) else dialect

    def stock_warnings(self, lm: Any) -> list[str]:
        if "5" not in str(lm.model):
            return []
        return [
            "openai-chat-completions samples at temperature 1 from any model with a 5 in its "
            "name. For a served open model, use local-chat-completions."
        ]


class AzureBackend(OpenAIBackend):
    """Its constructor passes on none of its arguments, such as the key or the time-out."""

    def check_arguments(self, spec: "ModelSpec") -> None:
        raise InputError(
            f"lm-eval's {spec.backend} drops its arguments, so tellback does not use it. Write "
            f"--{spec.role} local-chat-completions {spec.flag} "
            "base_url=https://RESOURCE.openai.azure.com/openai/v1/chat/completions,"
            "model=DEPLOYMENT,api_key_env=AZURE_OPENAI_API_KEY."
        )


def _needs_template() -> InputError:
    return InputError("This back end takes chat messages. Add --apply_chat_template.")
