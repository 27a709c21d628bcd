"""API keys are wrapped as soon as they are read, and unwrapped only to be sent.

A key may also be in an argument of any other name, so files get only what is known to be harmless.
"""

import base64
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import SplitResult, parse_qsl, quote, quote_plus, unquote, urlsplit

from tellback.utils.files import digest

HIDDEN = "<hidden>"
DIGEST = re.compile(r"<hidden:[0-9a-f]{8}>")
# A model's identity leaves these names out, so a change here would disown stored replies.
_SECRET_NAME = re.compile(
    r"(?:^|[_-])(?:api_?key|key|secret|password|auth|authorization|headers?|cookies?|credentials?)$"
    r"|^(?:(?:use_)?auth_|hf_|access_|api_|bearer_|aws_session_|azure_ad_)?token$|^extra_query$",
    re.IGNORECASE,
)
_KEY_WORD = r"(?:key|token|secret|pass(?:word|phrase|wd)?|pwd|auth\w*|credentials?|signature)"
_LIKE_A_KEY = re.compile(rf"{_KEY_WORD}$", re.IGNORECASE)
# Where a comma was mistyped, a key becomes part of the value before it.
_RUN_IN_KEY = re.compile(
    rf"[\s;&|\uff0c\uff1b][\w-]{{0,40}}{_KEY_WORD}\s*[=:]|api[_-]?key(?:\s|=)", re.IGNORECASE
)
# The arguments and settings whose text may be recorded. Numbers and booleans need no listing.
_HARMLESS = {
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
_USUAL_IN_A_PATH = re.compile(
    r"|v\d{1,2}(?:(?:alpha|beta)\d?)?|api|openai|openapi|chat|completions|messages|generate|models"
    r"|deployments|engines|inference|invocations|(?:serving-)?endpoints|compat(?:ible-mode)?"
    rf"|projects|locations|accounts|proxy|ai|{DIGEST.pattern}"
)
_USUAL_IN_A_QUERY = re.compile(r"[A-Za-z_-]{1,24}")
_VERSION = re.compile(r"[\w.-]{0,24}")
_SECRET_VARIABLE = re.compile(r"(?:API_?KEY|_TOKEN|_SECRET|PASSWORD)$")
_ADDRESS = re.compile(r"\s*\w+://")
_PUBLIC_PARAMETER = "api-version"
_SHORTEST_SECRET = 6  # hiding a stand-in such as "EMPTY" would garble ordinary text
_SHORTEST_GUESSED = 12  # of a text that is only presumed to be a key
_LOOKS_RANDOM = re.compile(rf"(?=.*\d)[\w+/=.-]{{{_SHORTEST_GUESSED},}}")
_PROVIDERS_KEY = re.compile(r"(?<![\w/.-])(?:sk-|hf_|gsk_|xai-|nvapi-|AIza)[\w-]{12,}(?![\w/.-])")
_BARE_KEY = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9]{24,}")
_KEY_IN_A_PAIR = re.compile(r"(?:api[_-]?key|auth_token)\s*[=:]", re.IGNORECASE)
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
    """Any user name, password, query value or unusual part of a path may be a key."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return Secret.holding(url)
    if not _HOST.fullmatch(parts.netloc.rpartition("@")[2]):  # as after a / in a password
        return Secret.holding(url, _digested(url))
    if parts.scheme in ("http", "https"):  # in any other, such as s3, the path names the weights
        steps = (
            s if _USUAL_IN_A_PATH.fullmatch(s) else _digested(s) for s in parts.path.split("/")
        )
        parts = parts._replace(path="/".join(steps))
    query = [
        (name, value if name == _PUBLIC_PARAMETER and _VERSION.fullmatch(value) else HIDDEN)
        for name, value in parse_qsl(parts.query)
        if _USUAL_IN_A_QUERY.fullmatch(name)
    ]
    shown = _without_user(parts._replace(fragment=""), query)
    return url if shown == url else Secret.holding(url, shown)


def _without_user(parts: SplitResult, query: list[tuple[str, str]]) -> str:
    kept = "&".join(f"{name}={value}" for name, value in query if not is_secret(name))
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query=kept).geturl()


def recorded(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments as a file may hold them. Recording them twice changes nothing more."""
    return {
        name if _NAME.fullmatch(str(name)) else _digested(name): recorded_value(str(name), value)
        for name, value in arguments.items()
    }


def recorded_value(name: str, value: Any) -> Any:
    """The value if it is known to be harmless, or else a digest that tells it from others."""
    if isinstance(value := _held(name, value), Secret):
        return str(value)
    if isinstance(value, Mapping):
        return recorded(value)
    if isinstance(value, list | tuple):
        return [recorded_value(name, entry) for entry in value]
    if value is None or isinstance(value, bool):
        return value
    if name not in _HARMLESS:
        is_number = isinstance(value, int | float) and not _LIKE_A_KEY.search(name)
        is_plain_address = isinstance(value, str) and value.startswith(("http://", "https://"))
        return value if is_number or is_plain_address else _digested(value)
    if isinstance(value, str) and (run_in := _RUN_IN_KEY.search(value)):
        return value[: run_in.start()] + _digested(value)
    return value


def _digested(value: object) -> str:
    text = str(value)
    return (
        text if text in ("", HIDDEN) or DIGEST.fullmatch(text) else f"<hidden:{digest(text)[:8]}>"
    )


def looks_like_a_key(text: str) -> bool:
    """Goes by the text alone, for a key that was typed in the wrong place."""
    if is_address(text):
        return False
    patterns = (_PROVIDERS_KEY.search, _KEY_IN_A_PAIR.search, _BARE_KEY.fullmatch)
    return any(matches(text) for matches in patterns)


def is_address(text: str) -> bool:
    return _ADDRESS.match(text) is not None


def has_run_in_key(name: str, value: object) -> bool:
    """Whether a key has become part of a value that would be shown, such as a model's name."""
    is_shown = name in _HARMLESS and isinstance(value, str) and not is_address(value)
    return is_shown and _RUN_IN_KEY.search(str(value)) is not None


def note_if_named_a_key(name: str, value: str) -> None:
    """Remember the value for `redact` if it has a name such as `hub_token`."""
    is_harmless = name in _HARMLESS or value.startswith(("<", "["))  # as in eos_token=<|end|>
    if not is_harmless and (is_secret(name) or _LIKE_A_KEY.search(name)):
        note_sent(value)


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
        for name, entry in value.items():
            if type(entry) is str and name not in _HARMLESS:
                note_if_named_a_key(str(name), entry)
                if _LOOKS_RANDOM.fullmatch(entry):
                    note_sent(entry)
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
    if unusual := [s for s in parts.path.split("/") if not _USUAL_IN_A_PATH.fullmatch(s)]:
        # A short one, such as a deployment's name, is hidden only where the path is quoted.
        pieces = (piece for step in unusual for piece in [step, *re.split(r"[\s;&=:]", step)])
        typed += [parts.path, *(piece for piece in pieces if len(piece) >= _SHORTEST_GUESSED)]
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
