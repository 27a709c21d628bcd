"""Keep keys out of everything that tellback writes or prints."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlsplit

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"(?:^|[_-])(?:api_?key|key|secret|password|authorization|headers?)$"
    r"|^(?:(?:use_)?auth_|hf_|access_|api_|bearer_)?token$",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(r"(?:API_?KEY|_TOKEN|_SECRET|PASSWORD)$")
_SHORTEST_SECRET = 6  # hiding a stand-in such as "EMPTY" would garble ordinary text
_known: set[str] = set()


def is_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def without_secrets(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that is safe to save. Its secrets are remembered, for `redact` to hide as well."""
    safe: dict[str, Any] = {}
    for name, value in arguments.items():
        if is_secret(name):
            for secret in value.values() if isinstance(value, Mapping) else [value]:
                _known.update({str(secret), str(secret).removeprefix("Bearer ")})
            safe[name] = HIDDEN
        elif isinstance(value, Mapping):
            safe[name] = without_secrets(value)
        else:
            safe[name] = _safe_url(value) if isinstance(value, str) and "://" in value else value
    return safe


def _safe_url(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        return HIDDEN
    query = parse_qsl(parts.query)
    _known.update(filter(None, [parts.password, *(v for k, v in query if is_secret(k))]))
    kept = "&".join(f"{name}={value}" for name, value in query if not is_secret(name))
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query=kept).geturl()


def redact(text: str, shortest: int = _SHORTEST_SECRET) -> str:
    """Hide every key given in model arguments or the environment."""
    from_environment = {v for name, v in os.environ.items() if _SECRET_VARIABLE.search(name)}
    for secret in sorted(_known | from_environment, key=len, reverse=True):
        if len(secret) >= shortest:
            text = text.replace(secret, HIDDEN)
    return text
