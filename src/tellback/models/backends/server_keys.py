"""Chooses the API key that a server is sent. OpenAI's key is not sent to other hosts."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from tellback.utils.errors import InputError
from tellback.utils.secrets import register_credential

OPENAI_VARIABLE = "OPENAI_API_KEY"
ACCESS_DENIED = (401, 403)  # the statuses that are about the key
# The whole network location, since parsers disagree about the host of one with a user name.
_OPENAI_HOST = re.compile(r"(?:[a-z]+\.)?api\.openai\.com(?::443)?", re.IGNORECASE)
_USUAL_VARIABLE = re.compile(r"[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+|[A-Z]{1,12}")


def read_api_key(args: Mapping[str, Any], flag: str) -> str | None:
    """Returns the API key in the environment variable that `api_key_env` names, or None without
    that argument. Raises InputError if the variable is not set."""
    if (name := args.get("api_key_env")) is None:
        return None
    if others := sorted(args.keys() & {"api_key", "auth_token"}):
        raise InputError(f"{flag} has both api_key_env and {others[0]}. Leave one of them out.")
    if key := os.environ.get(str(name), "").strip():
        register_credential(key)
        return key
    if _USUAL_VARIABLE.fullmatch(str(name)):
        raise InputError(
            f"api_key_env in {flag} names the environment variable {name}, which is not set or is "
            "empty. Export the key under that name."
        )
    # It is not quoted, since the shell may have put the key itself there.
    raise InputError(
        f"api_key_env in {flag} names no environment variable that is set. Give the variable's "
        "name without a $, as in api_key_env=MY_API_KEY."
    )


def misdirects_openai_key(lm: Any) -> bool:
    """Returns whether the harness would by default send OpenAI's key to another host. That does not
    count for `openai-chat-completions`, since choosing that backend asks for the key."""
    from lm_eval.models.openai_completions import LocalCompletionsAPI, OpenAICompletionsAPI

    inherited = (LocalCompletionsAPI.api_key, OpenAICompletionsAPI.api_key)
    if getattr(type(lm), "api_key", None) not in inherited or getattr(lm, "_header", None):
        return False
    address = urlsplit(lm.base_url or "")
    return not (address.scheme == "https" and _OPENAI_HOST.fullmatch(address.netloc))


def build_headers(lm: Any) -> dict[str, str]:
    """Returns the HTTP headers to send with each request to a harness model's server."""
    if misdirects_openai_key(lm):
        return {}
    try:
        headers = {name: value for name, value in lm.header.items() if value.strip() != "Bearer"}
    except ValueError as error:  # the harness names the variable that lacks a key
        raise InputError(str(error)) from None
    register_credential(headers.get("Authorization", ""))
    return headers


def explain_api_key(lm: Any, variable: str | None = None) -> str:
    """Returns a clause about the API key that was sent, for an error about denied access."""
    if variable:
        return f"the key was the value of {variable}, which api_key_env names"
    hint = "api_key_env=NAME in the server's arguments sends the environment variable NAME"
    if misdirects_openai_key(lm):
        return f"{OPENAI_VARIABLE} is sent only to OpenAI, and {hint}"
    return hint
