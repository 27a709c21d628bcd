"""Keeps API keys out of files and logs. Keys are wrapped when read, and unwrapped only to be sent.
An argument of any name may hold a key, so files get only values known to be harmless."""

import base64
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import SplitResult, parse_qsl, quote, quote_plus, unquote, urlsplit

from tellback.utils.files import digest

HIDDEN = "<hidden>"
DIGEST = re.compile(r"<hidden:[0-9a-f]{8}>")
# A model's identity leaves these names out, so a change here would invalidate cached replies.
_SECRET_NAME = re.compile(
    r"(?:^|[_-])(?:api_?key|key|secret|password|auth|authorization|headers?|cookies?|credentials?)$"
    r"|^(?:(?:use_)?auth_|hf_|access_|api_|bearer_|aws_session_|azure_ad_)?token$|^extra_query$",
    re.IGNORECASE,
)
_KEY_WORD = r"(?:key|token|secret|pass(?:word|phrase|wd)?|pwd|auth\w*|credentials?|signature)"
_KEY_LIKE_NAME = re.compile(rf"{_KEY_WORD}$", re.IGNORECASE)
# Where a comma was mistyped, a key becomes part of the value before it.
_EMBEDDED_KEY = re.compile(
    rf"[\s;&|\uff0c\uff1b][\w-]{{0,40}}{_KEY_WORD}\s*[=:]|api[_-]?key(?:\s|=)", re.IGNORECASE
)
# The arguments and settings whose text may be recorded. Numbers and booleans need no listing.
_RECORDABLE_NAMES = {
    *("model", "pretrained", "peft", "delta", "lora_local_path", "subfolder", "gguf_file"),
    *("processor", "tokenizer", "tokenizer_backend", "tokenizer_mode", "tokenizer_revision"),
    *("revision", "dtype", "torch_dtype", "softmax_dtype", "mixed_precision_dtype", "backend"),
    *("kv_cache_dtype", "quantization", "bnb_4bit_quant_type", "bnb_4bit_compute_dtype"),
    *("load_format", "config_format", "attn_implementation", "cache_implementation", "tp_plan"),
    *("device", "device_map", "distributed_executor_backend", "batch_size", "max_memory_per_gpu"),
    *("max_cpu_memory", "cache_dir", "download_dir", "offload_folder", "ca_cert_path"),
    *("api_key_env", "min_pixels", "max_pixels", "max_model_len", "image_string", "video_backend"),
    *("eos_string", "think_end_token", "until", "stop", "stop_strings", "padding_side", "type"),
    *("reasoning_effort", "effort", "thinking_mode", "verbosity", "service_tier"),
    *("ignore_weights", "variant"),
    *("adapted", "fell_back", "served", "answered_as"),  # tellback adds these to a reply's settings
}
_NAME = re.compile(r"[A-Za-z_][\w.-]{0,39}")
_HOST = re.compile(r"(?:[\w.-]*|\[[\w:.%]+\])(?::\d*)?")
_PUBLIC_PATH_SEGMENT = re.compile(
    r"|v\d{1,2}(?:(?:alpha|beta)\d?)?|api|openai|openapi|chat|completions|messages|generate|models"
    r"|deployments|engines|inference|invocations|(?:serving-)?endpoints|compat(?:ible-mode)?"
    rf"|projects|locations|accounts|proxy|ai|{DIGEST.pattern}"
)
_PUBLIC_QUERY_NAME = re.compile(r"[A-Za-z_-]{1,24}")
_VERSION = re.compile(r"[\w.-]{0,24}")
_SECRET_VARIABLE = re.compile(r"(?:API_?KEY|_TOKEN|_SECRET|PASSWORD)$")
_URL_SCHEME = re.compile(r"\s*\w+://")
_PUBLIC_PARAMETER = "api-version"
_SHORTEST_SECRET = 6  # hiding a stand-in such as "EMPTY" would garble ordinary text
_SHORTEST_GUESSED = 12  # of a text that is only presumed to be a key
_LOOKS_RANDOM = re.compile(rf"(?=.*\d)[\w+/=.-]{{{_SHORTEST_GUESSED},}}")
_PROVIDERS_KEY = re.compile(r"(?<![\w/.-])(?:sk-|hf_|gsk_|xai-|nvapi-|AIza)[\w-]{12,}(?![\w/.-])")
_BARE_KEY = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9]{24,}")
_KEY_IN_A_PAIR = re.compile(r"(?:api[_-]?key|auth_token)\s*[=:]", re.IGNORECASE)
_sent_credentials: set[str] = set()


class Secret(str):
    """A string that is safe to show. The real value is kept aside, out of files and logs."""

    _value: Any

    @classmethod
    def wrap(cls, value: Any, shown: str = HIDDEN) -> "Secret":
        """Returns a string that reads as `shown` and carries the real `value`."""
        secret = cls(shown)
        secret._value = value
        return secret


def is_secret_name(name: str) -> bool:
    """Returns whether an argument's name says that it holds a credential, as `api_key` does."""
    return _SECRET_NAME.search(name) is not None


def wrap_secrets(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments with each API key, and each URL that may carry one, as a `Secret`."""
    return {name: _wrap_if_secret(str(name), value) for name, value in arguments.items()}


def _wrap_if_secret(name: str, value: Any) -> Any:
    """Wraps an argument's value as a `Secret` if its name or URL suggests a credential."""
    if isinstance(value, Secret):
        return value
    if is_secret_name(name):
        return Secret.wrap(value)
    if isinstance(value, Mapping):
        return wrap_secrets(value)
    return wrap_url(value) if isinstance(value, str) and _URL_SCHEME.match(value) else value


def wrap_url(url: str) -> str:
    """Returns the URL, or a `Secret` that hides its user, password, query and unusual path."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return Secret.wrap(url)
    if not _HOST.fullmatch(parts.netloc.rpartition("@")[2]):  # as after a / in a password
        return Secret.wrap(url, _hide_as_digest(url))
    if parts.scheme in ("http", "https"):  # in any other, such as s3, the path names the weights
        segments = (
            s if _PUBLIC_PATH_SEGMENT.fullmatch(s) else _hide_as_digest(s)
            for s in parts.path.split("/")
        )
        parts = parts._replace(path="/".join(segments))
    query = [
        (name, value if name == _PUBLIC_PARAMETER and _VERSION.fullmatch(value) else HIDDEN)
        for name, value in parse_qsl(parts.query)
        if _PUBLIC_QUERY_NAME.fullmatch(name)
    ]
    shown = _build_url_without_credentials(parts._replace(fragment=""), query)
    return url if shown == url else Secret.wrap(url, shown)


def _build_url_without_credentials(parts: SplitResult, query: list[tuple[str, str]]) -> str:
    public_query = "&".join(f"{name}={value}" for name, value in query if not is_secret_name(name))
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query=public_query).geturl()


def sanitize_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments with possible API keys hidden, for saving to a file. Idempotent."""
    sanitized = {}
    for name, value in arguments.items():
        shown_name = name if _NAME.fullmatch(str(name)) else _hide_as_digest(name)
        sanitized[shown_name] = sanitize_value(str(name), value)
    return sanitized


def sanitize_value(name: str, value: Any) -> Any:
    """Returns an argument's value if it is known to be no API key, or else a placeholder."""
    if isinstance(value := _wrap_if_secret(name, value), Secret):
        return str(value)
    if isinstance(value, Mapping):
        return sanitize_arguments(value)
    if isinstance(value, list | tuple):
        return [sanitize_value(name, entry) for entry in value]
    if value is None or isinstance(value, bool):
        return value
    if name not in _RECORDABLE_NAMES:
        is_number = isinstance(value, int | float) and not _KEY_LIKE_NAME.search(name)
        is_plain_url = isinstance(value, str) and value.startswith(("http://", "https://"))
        return value if is_number or is_plain_url else _hide_as_digest(value)
    if isinstance(value, str) and (embedded_key := _EMBEDDED_KEY.search(value)):
        return value[: embedded_key.start()] + _hide_as_digest(value)
    return value


def _hide_as_digest(value: object) -> str:
    """Returns a `<hidden:digest>` placeholder for a value, unless it is empty or already hidden."""
    text = str(value)
    if text in ("", HIDDEN) or DIGEST.fullmatch(text):
        return text
    return f"<hidden:{digest(text)[:8]}>"


def looks_like_api_key(text: str) -> bool:
    """Returns whether the text resembles an API key, as when one is typed in the wrong place."""
    if is_url(text):
        return False
    patterns = (_PROVIDERS_KEY.search, _KEY_IN_A_PAIR.search, _BARE_KEY.fullmatch)
    return any(matches(text) for matches in patterns)


def is_url(text: str) -> bool:
    return _URL_SCHEME.match(text) is not None


def has_embedded_key(name: str, value: object) -> bool:
    """Returns whether a missing comma put an API key into a value that would be shown."""
    is_shown = name in _RECORDABLE_NAMES and isinstance(value, str) and not is_url(value)
    return is_shown and _EMBEDDED_KEY.search(str(value)) is not None


def register_if_named_like_key(name: str, value: str) -> None:
    """Registers the value for `redact` if its name suggests an API key, as `hub_token` does."""
    is_special_token = value.startswith(("<", "["))  # as in eos_token=<|end|>
    is_harmless = name in _RECORDABLE_NAMES or is_special_token
    if not is_harmless and (is_secret_name(name) or _KEY_LIKE_NAME.search(name)):
        register_credential(value)


def strip_credentials(value: Any) -> Any:
    """Returns the value to hash for a model's identity, with credentials removed from URLs. The
    rest of a URL's query stays, as it may choose the model."""
    if isinstance(value, Mapping):
        return {name: strip_credentials(entry) for name, entry in value.items()}
    if isinstance(value, Secret) and value != HIDDEN:
        parts = urlsplit(value._value)
        return _build_url_without_credentials(parts, parse_qsl(parts.query))
    return value


def unwrap_secrets(value: Any) -> Any:
    """Returns the value with each `Secret` unwrapped for sending, and registered for `redact`."""
    if isinstance(value, Mapping):
        for name, entry in value.items():
            if type(entry) is str and name not in _RECORDABLE_NAMES:
                register_if_named_like_key(str(name), entry)
                if _LOOKS_RANDOM.fullmatch(entry):
                    register_credential(entry)
        return {name: unwrap_secrets(entry) for name, entry in value.items()}
    if not isinstance(value, Secret):
        return value
    if value != HIDDEN:
        _register_url_credentials(urlsplit(value._value))
    else:
        credentials = value._value.values() if isinstance(value._value, Mapping) else [value._value]
        for credential in credentials:
            register_credential(str(credential))
    return value._value


def _register_url_credentials(parts: SplitResult) -> None:
    """Registers for `redact` each part of a URL that may be a credential."""
    user, password = unquote(parts.username or ""), unquote(parts.password or "")
    pairs = [pair.partition("=") for pair in parts.query.split("&")]
    candidates = [value or name for name, _, value in pairs if name != _PUBLIC_PARAMETER]
    if unusual := [s for s in parts.path.split("/") if not _PUBLIC_PATH_SEGMENT.fullmatch(s)]:
        # A short one, such as a deployment's name, is hidden only where the path is quoted.
        pieces = unusual + [piece for part in unusual for piece in re.split(r"[\s;&=:]", part)]
        candidates += [parts.path, *(piece for piece in pieces if len(piece) >= _SHORTEST_GUESSED)]
    candidates += [parts.username or "", parts.password or "", f"{user}:{password}"]
    for credential in candidates:
        register_credential(credential)
        register_credential(unquote(credential))


def register_credential(credential: str) -> None:
    """Registers a credential for `redact`, in each encoding that HTTP may give it."""
    for form in {credential, credential.partition(" ")[2]}:  # also without "Bearer"
        if len(form) >= _SHORTEST_SECRET:
            as_basic = (base64.b64encode(f"{form}{end}".encode()).decode() for end in ("", ":"))
            in_url = quote(form), quote(form, safe=""), quote_plus(form)
            _sent_credentials.update([form, *in_url, *as_basic])


def redact(text: str, shortest: int = _SHORTEST_SECRET) -> str:
    """Hides registered credentials and the environment's API keys in a text, such as an error."""
    from_environment = {v for name, v in os.environ.items() if _SECRET_VARIABLE.search(name)}
    for secret in sorted(_sent_credentials | from_environment, key=len, reverse=True):
        if len(secret) >= shortest:
            text = text.replace(secret, HIDDEN)
    return text
