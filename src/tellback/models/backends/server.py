"""The backends that send requests to a server or a hosted API."""

import re
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from tellback.models.backends.base import Backend, build_model_arguments, resolve_batch_size
from tellback.models.backends.server_arguments import ServerArguments
from tellback.models.backends.server_keys import read_api_key
from tellback.models.engine import Engine
from tellback.models.generation import parse_fields
from tellback.models.model_class import find_model_class
from tellback.models.spec import ModelSpec
from tellback.utils.errors import InputError

_DEFAULT_ARGUMENTS = {"num_concurrent": 8, "max_retries": 4, "max_images": 999}
_TELLBACK_ARGUMENTS = {"api_key_env", "check_server", "check_prompts"}  # not for the harness
_TEMPERATURE_1_MODELS = re.compile(r"o\d|gpt-5")  # prefixes of OpenAI's model names


class ServerBackend(Backend):
    """Any API client of the harness. It sends images beside the text, and "" for a failure."""

    runtime = "server"
    extra_arguments = Backend.extra_arguments | _TELLBACK_ARGUMENTS

    def validate(self, spec: ModelSpec) -> None:
        """Raises InputError for a bad argument, API key variable, URL or chat setting."""
        super().validate(spec)
        read_api_key(spec.args, spec.flag)
        url = urlsplit(str(spec.args.get("base_url", "")))
        is_valid_url = url.scheme in ("http", "https") and url.netloc
        if (spec.backend.startswith("local-") or spec.args.get("base_url")) and not is_valid_url:
            raise InputError(
                f"{spec.flag} needs the server's address, as in "
                "base_url=http://localhost:8000/v1/chat/completions,model=NAME."
            )
        if self.prompt_format == "messages" and not spec.chat_template:
            raise InputError(f"{spec.backend} takes chat messages. Leave out --no_chat_template.")

    def load(self, spec: ModelSpec) -> Any:
        """Constructs the harness's API client, with the API key as a bearer token."""
        args = build_model_arguments(spec)
        if environment_key := read_api_key(args, spec.flag):
            args["auth_token"] = environment_key  # which the harness also sends to a tokenizer
        args = {name: args[name] for name in args.keys() - _TELLBACK_ARGUMENTS}
        if key := args.pop("api_key", None) or args.get("auth_token"):
            args["header"] = {"Authorization": f"Bearer {key}"} | (args.get("header") or {})
        return find_model_class(spec).create_from_arg_obj(_DEFAULT_ARGUMENTS | args)

    def create_engine(self, spec: ModelSpec, lm: Any) -> Engine:
        """Returns an engine that sends requests through the harness's own API client."""
        from tellback.models.backends.harness_client_engine import HarnessClientEngine

        batch_size = resolve_batch_size(spec, lm)
        return HarnessClientEngine(lm, batch_size, _parse_server_arguments(spec), spec.server)


class CompletionsBackend(ServerBackend):
    """A completions API. Its prompts are rendered here, by a tokenizer, and sent as text."""

    prompt_format = "text"
    drops_images = True
    takes_template_arguments = True


class LiteLLMBackend(ServerBackend):
    """LiteLLM, which chooses the address and the API key from the model's name."""

    provider = "litellm"
    prompt_format = "messages"

    def validate(self, spec: ModelSpec) -> None:
        """Validates the server's arguments, and rejects `api_key_env`."""
        if "api_key_env" in spec.args:
            raise InputError(
                f"{spec.backend} reads each provider's usual variable, and cannot take "
                "api_key_env. Leave it out, or use local-chat-completions."
            )
        super().validate(spec)


class AnthropicBackend(ServerBackend):
    prompt_format = "messages"
    drops_images = True

    def load(self, spec: ModelSpec) -> Any:
        """Constructs the harness's Anthropic client, and sets its API key if one is given."""
        # The harness's client builds its own header, and ignores the argument `header`.
        args = build_model_arguments(spec)
        key = read_api_key(args, spec.flag) or args.get("api_key")
        lm = super().load(spec)
        if key:
            lm.api_key = key
        return lm


class ChatServerBackend(ServerBackend):
    """A server with OpenAI's chat protocol, to which tellback's own client sends the requests."""

    prompt_format = "messages"
    takes_native_video = True
    takes_template_arguments = True  # they are sent as `chat_template_kwargs`

    def validate(self, spec: ModelSpec) -> None:
        """Raises InputError for an invalid server argument, such as a negative timeout."""
        super().validate(spec)
        _parse_server_arguments(spec)

    def create_engine(self, spec: ModelSpec, lm: Any) -> Engine:
        """Returns an engine that sends concurrent requests with tellback's own HTTP client."""
        from tellback.models.backends.server_engine import ServedEngine
        from tellback.models.backends.server_requests import Server

        return ServedEngine(lm, Server(lm, _parse_server_arguments(spec), spec.server))


class OpenAIBackend(ChatServerBackend):
    provider = "openai"

    def create_engine(self, spec: ModelSpec, lm: Any) -> Engine:
        """Returns the chat server engine, fixed at temperature 1 for o-series and GPT-5."""
        if _TEMPERATURE_1_MODELS.match(str(lm.model)):  # saves a rejected request
            spec.server.dialect = replace(spec.server.dialect, at_temperature_1=True)
        return super().create_engine(spec, lm)


class AzureBackend(OpenAIBackend):
    """Always refused, because the harness's constructor drops arguments such as the API key."""

    def validate(self, spec: ModelSpec) -> None:
        """Always raises an InputError, which says how to reach Azure with another backend."""
        raise InputError(
            f"lm-eval's {spec.backend} drops its arguments, so tellback does not use it. Write "
            f"--{spec.role} local-chat-completions {spec.flag} "
            "base_url=https://RESOURCE.openai.azure.com/openai/v1/chat/completions,"
            "model=DEPLOYMENT,api_key_env=AZURE_OPENAI_API_KEY."
        )


def _parse_server_arguments(spec: ModelSpec) -> ServerArguments:
    return parse_fields(ServerArguments, spec.args, f" in {spec.flag}")
