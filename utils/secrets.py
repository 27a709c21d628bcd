"""API keys are wrapped as soon as they are read, and unwrapped only to be sent."""

import base64
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import SplitResult, parse_qsl, quote, quote_plus, unquote, urlsplit

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"(?:^|[_-])(?:api_?key|key|secret|password|auth|authorization|headers?|cookies?|credentials?)$"
    r"|^(?:(?:use_)?auth_|hf_|access_|api_|bearer_|aws_session_|azure_ad_)?token$|^extra_query$",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(r"(?:API_?KEY|_TOKEN|_SECRET|PASSWORD)$")
_ADDRESS = re.compile(r"\s*\w+://")
_PUBLIC_PARAMETER = "api-version"
_SHORTEST_SECRET = 6  # hiding a stand-in such as "EMPTY" would garble ordinary text
_sent: set[str] = set()


class Secret(str):
    """A string that is safe to show. The real value is kept aside, out of files and logs."""

    _value: Any

    @classmethod
    def holding(cls, value: Any, shown: str = HIDDEN) -> "Secret":
        secret = cls(shown)
        secret._value = value
        return secret


def is_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def held(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, with every key and every address that could carry one as a `Secret`."""
    return {name: _held(str(name), value) for name, value in arguments.items()}


def _held(name: str, value: Any) -> Any:
    if isinstance(value, Secret):
        return value
    if is_secret(name):
        return Secret.holding(value)
    if isinstance(value, Mapping):
        return held(value)
    return held_address(value) if isinstance(value, str) and _ADDRESS.match(value) else value


def held_address(url: str) -> str:
    """Any user name, password or query value may be a key, whatever it is called."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return Secret.holding(url)
    query = [(n, v if n == _PUBLIC_PARAMETER else HIDDEN) for n, v in parse_qsl(parts.query)]
    shown = _without_user(parts, query)
    return url if shown == url else Secret.holding(url, shown)


def _without_user(parts: SplitResult, query: list[tuple[str, str]]) -> str:
    kept = "&".join(f"{name}={value}" for name, value in query if not is_secret(name))
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query=kept).geturl()


def recorded(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments as a file may hold them."""
    return dict(arguments)


def identifying(value: Any) -> Any:
    """The value as a digest should see it. A URL's query stays, as it may choose the model."""
    if isinstance(value, Mapping):
        return {name: identifying(entry) for name, entry in value.items()}
    if isinstance(value, Secret) and value != HIDDEN:
        return _without_user(parts := urlsplit(value._value), parse_qsl(parts.query))
    return value


def revealed(value: Any) -> Any:
    """Unwrap secrets to send them. They are remembered, since an error may quote them."""
    if isinstance(value, Mapping):
        return {name: revealed(entry) for name, entry in value.items()}
    if not isinstance(value, Secret):
        return value
    if value != HIDDEN:
        _note_address(urlsplit(value._value))
    else:
        for credential in (
            value._value.values() if isinstance(value._value, Mapping) else [value._value]
        ):
            note_sent(str(credential))
    return value._value


def _note_address(parts: SplitResult) -> None:
    user, password = unquote(parts.username or ""), unquote(parts.password or "")
    pairs = [pair.partition("=") for pair in parts.query.split("&")]
    typed = [value or name for name, _, value in pairs if name != _PUBLIC_PARAMETER]
    for credential in [*typed, parts.username or "", parts.password or "", f"{user}:{password}"]:
        note_sent(credential)
        note_sent(unquote(credential))


def note_sent(credential: str) -> None:
    """Remember a credential for `redact`, in each encoding that HTTP may give it."""
    for form in {credential, credential.partition(" ")[2]}:  # also without "Bearer"
        if len(form) >= _SHORTEST_SECRET:
            as_basic = (base64.b64encode(f"{form}{end}".encode()).decode() for end in ("", ":"))
            _sent.update([form, quote(form), quote(form, safe=""), quote_plus(form), *as_basic])


def redact(text: str, shortest: int = _SHORTEST_SECRET) -> str:
    """For text from outside, such as a server's error: hide what was sent, and keys that other
    libraries take from the environment."""
    from_environment = {v for name, v in os.environ.items() if _SECRET_VARIABLE.search(name)}
    for secret in sorted(_sent | from_environment, key=len, reverse=True):
        if len(secret) >= shortest:
            text = text.replace(secret, HIDDEN)
    return text
