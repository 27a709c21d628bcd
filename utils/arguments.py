"""Parses and formats arguments in the harness's syntax: `a=1,b=x`, or a JSON object."""

import json
import re
from collections.abc import Mapping
from glob import glob
from os.path import expanduser, lexists
from typing import Any

from tellback.utils.errors import InputError
from tellback.utils.files import to_json
from tellback.utils.secrets import DIGEST, has_embedded_key, is_url

Arguments = str | Mapping[str, Any] | None
_NAME = re.compile(r"[\w.-]+")
_NEXT_PAIR = re.compile(r"[\s;&|\uff0c\uff1b][A-Za-z_][\w-]*\s*=")
_NEXT_PAIR_AFTER_URL = re.compile(r"\s|[;|\uff0c\uff1b][A-Za-z_][\w-]*=")


def parse_arguments(arguments: Arguments, flag: str) -> dict[str, Any]:
    """Parses and validates a flag's arguments. Errors quote no value, which may be an API key."""
    parsed = parse_arguments_unchecked(arguments, flag)
    for position, (name, value) in enumerate(parsed.items(), 1):
        if not _NAME.fullmatch(str(name)) or has_embedded_key(name, value):
            raise _build_missing_comma_error(position, flag)
        if isinstance(value, str) and DIGEST.search(value):
            raise InputError(
                f"{name} in {flag} holds a digest, which a record shows in place of what may be a "
                "key. Put the real value there."
            )
    if isinstance(arguments, str) and not arguments.lstrip().startswith("{"):
        for position, part in enumerate(filter(str.strip, arguments.split(",")), 1):
            if _contains_another_pair(part.partition("=")[2].strip()):
                raise _build_missing_comma_error(position, flag)
    return parsed


def parse_arguments_unchecked(arguments: Arguments, flag: str) -> dict[str, Any]:
    """Parses `a=1,b=x` or a JSON object as the harness does, without validating the values."""
    if not isinstance(arguments, str):
        return dict(arguments or {})
    if arguments.lstrip().startswith("{"):
        try:
            return dict(json.loads(arguments))
        except ValueError as error:
            raise InputError(f"{flag} is not valid JSON ({error}). Correct it.") from None
    from lm_eval.utils import handle_arg_string

    parsed = {}
    for position, part in enumerate(filter(str.strip, arguments.split(",")), 1):
        name, equals, value = part.partition("=")
        if not equals:
            raise InputError(
                f"Part {position} of {flag} has no '='. Write name=value pairs, as in "
                "pretrained=NAME,dtype=float32, or a JSON object."
            )
        parsed[name.strip()] = handle_arg_string(value)
    return parsed


def format_arguments(arguments: Mapping[str, Any]) -> str:
    """Formats arguments as `a=1,b=x`, or as JSON if those pairs would not parse back the same."""
    pairs, as_json = ",".join(f"{k}={v}" for k, v in arguments.items()), to_json(arguments)
    is_plain = pairs.count(",") < len(arguments) and not any(
        _contains_another_pair(str(value)) for value in arguments.values()
    )
    return (
        pairs if is_plain and to_json(parse_arguments_unchecked(pairs, "")) == as_json else as_json
    )


def role_setting_name(role: str, name: str) -> str:
    """Returns a setting's name for a role, such as `reader_gen_kwargs`. "model" adds no prefix."""
    return name if role == "model" else f"{role}_{name}"


def _contains_another_pair(value: str) -> bool:
    """Returns whether a value contains a further `name=`, as happens when a comma is missing."""
    if len(value) > 1 and value[0] == value[-1] in "'\"":
        return False
    if is_url(value):
        return _NEXT_PAIR_AFTER_URL.search(value) is not None
    return _NEXT_PAIR.search(value) is not None and not is_existing_path(value)


def is_existing_path(text: str) -> bool:
    """Returns whether the text names or glob-matches a file or folder, such as `lr=0.1 wd=0`."""
    path = expanduser(text)  # noqa: PTH111 (which never raises)
    return lexists(path) or bool(glob(path))  # noqa: PTH207 (it may be absolute)


def _build_missing_comma_error(position: int, flag: str) -> InputError:
    return InputError(
        f"Part {position} of {flag} seems to run into the next. Separate name=value pairs with "
        "commas only, as in model=NAME,api_key=KEY. Put a value that really holds a space or a "
        "semicolon before a '=' in quotes."
    )
