"""How each backend behaves under the stock `lm_eval`, where the harness sends the requests."""

import os
from typing import Any

from tellback.models.backends.registry import backend_of_model
from tellback.models.backends.server_keys import OPENAI_VARIABLE, misdirects_openai_key
from tellback.models.checkpoint.chat_format import CheckpointDefaults
from tellback.models.generation import Decoding
from tellback.models.reply import Detokenizer
from tellback.models.settings import RequestSettings, drop_neutral_settings, get_generation_defaults
from tellback.models.video import VideoInput, VideoMode
from tellback.utils.errors import InputError


def check_call(lm: Any, *, templated: bool, shows_images: bool) -> None:
    """Raises if the harness would lose the images or the chat format of each request."""
    backend = backend_of_model(lm)
    if shows_images and backend.drops_images:
        raise InputError("This backend takes no images. Use local-chat-completions.")
    needs_messages = backend.prompt_format == "messages" or (backend.is_server and shows_images)
    if needs_messages and not templated:
        raise InputError("This backend takes chat messages. Add --apply_chat_template.")


def choose_video_mode(lm: Any, requested: VideoInput) -> VideoMode:
    """Returns how the harness can send a clip's frames. Raises if it cannot do as requested.

    The harness carries only images. For a server it puts them all before the text, away from their
    timestamps.
    """
    is_server = backend_of_model(lm).is_server
    supported: list[VideoMode] = ["frames"] if is_server else ["timed_frames", "frames"]
    if requested == "auto":
        return supported[0]
    if requested not in supported:
        raise InputError(
            f"Under lm_eval, this backend cannot take video_input={requested}. Use `tellback run "
            f"video`, or set video_input to {' or '.join(supported)}."
        )
    return requested


def list_warnings(lm: Any) -> list[str]:
    """Returns warnings about the API key or the temperature that the harness would send."""
    backend = backend_of_model(lm)
    if backend.provider == "openai" and "5" in str(lm.model):
        return [
            "openai-chat-completions samples at temperature 1 from any model with a 5 in its "
            "name. For a served open model, use local-chat-completions."
        ]
    is_other_server = backend.is_server and backend.provider is None
    if is_other_server and os.environ.get(OPENAI_VARIABLE) and misdirects_openai_key(lm):
        return [
            f"lm_eval sends {OPENAI_VARIABLE} to this server, which is not OpenAI's. Unset that "
            "variable if it is not this server's key, or use `tellback run`."
        ]
    return []


def choose_decoding(lm: Any, settings: RequestSettings, checkpoint: CheckpointDefaults) -> Decoding:
    """Returns the generation settings to pass to `lm_eval` so that it decodes as `settings`."""
    requested, wanted = settings.requested, drop_neutral_settings(settings.decoding.extras)
    if backend_of_model(lm).runtime == "vllm":
        # vLLM applies no defaults itself, and lacks the names of some settings that do nothing.
        return requested.with_changes(**wanted)
    # transformers applies the checkpoint's defaults itself, which a task may have to override.
    applied = get_generation_defaults(checkpoint, sampled=requested.do_sample) | requested.extras
    return requested if drop_neutral_settings(applied) == wanted else settings.decoding


def strips_reasoning(lm: Any, *, shows_images: bool) -> bool:
    """Returns whether the harness silently drops the text before `think_end_token`."""
    return not (shows_images and backend_of_model(lm).is_local)


def list_lost_markers(lm: Any, end_marker: str | None, *, shows_images: bool) -> list[str]:
    """Returns the special tokens that mark reasoning and that the harness drops from a reply."""
    if backend_of_model(lm).runtime != "transformers":
        return []
    if isinstance(lm.think_end_token, int) and not shows_images:
        return []  # the harness cuts at that token before it decodes
    return list(Detokenizer(lm.tokenizer, end_marker).special_markers.values())
