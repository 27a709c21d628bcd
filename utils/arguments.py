"""Arguments as the harness takes them: `a=1,b=x`, or a JSON object."""

import json
import re
from collections.abc import Mapping
from glob import glob
from os.path import expanduser, lexists
from typing import Any

from tellback.utils.errors import InputError
from tellback.utils.files import to_json
from tellback.utils.secrets import DIGEST, has_run_in_key, is_address

Arguments = str | Mapping[str, Any] | None
_NAME = re.compile(r"[\w.-]+")
_NEXT_PAIR = re.compile(r"[\s;&|\uff0c\uff1b][A-Za-z_][\w-]*\s*=")
_NEXT_PAIR_AFTER_AN_ADDRESS = re.compile(r"\s|[;|\uff0c\uff1b][A-Za-z_][\w-]*=")


def parse_arguments(given: Arguments, flag: str) -> dict[str, Any]:
    """Parse a user's arguments. Errors never quote `given`, since it may hold an API key."""
    parsed = read_arguments(given, flag)
    for position, (name, value) in enumerate(parsed.items(), 1):
        if not _NAME.fullmatch(str(name)) or has_run_in_key(name, value):
            raise _run_together(position, flag)
        if isinstance(value, str) and DIGEST.search(value):
            raise InputError(
                f"{name} in {flag} holds a digest, which a record shows in place of what may be a "
                "key. Put the real value there."
            )
    if isinstance(given, str) and not _is_json(given):
        for position, part in enumerate(_parts(given), 1):
            if _holds_another_pair(part.partition("=")[2].strip()):
                raise _run_together(position, flag)
    return parsed


def read_arguments(given: Arguments, flag: str) -> dict[str, Any]:
    """Read arguments as the harness does, without looking for mistakes in their values."""
    if not isinstance(given, str):
        return dict(given or {})
    if _is_json(given):
        try:
            return dict(json.loads(given))
        except ValueError as error:
            raise InputError(f"{flag} is not valid JSON ({error}). Correct it.") from None
    from lm_eval.utils import handle_arg_string

    parsed = {}
    for position, part in enumerate(_parts(given), 1):
        name, equals, value = part.partition("=")
        if not equals:
            raise InputError(
                f"Part {position} of {flag} has no '='. Write name=value pairs, as in "
                "pretrained=NAME,dtype=float32, or a JSON object."
            )
        parsed[name.strip()] = handle_arg_string(value)
    return parsed


def written_arguments(arguments: Mapping[str, Any]) -> str:
    """As pairs if they would be read back the same, or else as JSON."""
    pairs, whole = ",".join(f"{k}={v}" for k, v in arguments.items()), to_json(arguments)
    is_plain = pairs.count(",") < len(arguments) and not any(
        _holds_another_pair(str(value)) for value in arguments.values()
    )
    return pairs if is_plain and to_json(read_arguments(pairs, "")) == whole else whole


def setting_of(role: str, name: str) -> str:
    """What a flag such as `gen_kwargs` is called for the model, the reader or the checker."""
    return name if role == "model" else f"{role}_{name}"


def _is_json(given: str) -> bool:
    return given.lstrip().startswith("{")


def _parts(given: str) -> list[str]:
    return [part for part in given.split(",") if part.strip()]


def _holds_another_pair(value: str) -> bool:
    if len(value) > 1 and value[0] == value[-1] in "'\"":
        return False
    if is_address(value):
        return _NEXT_PAIR_AFTER_AN_ADDRESS.search(value) is not None
    return _NEXT_PAIR.search(value) is not None and not is_a_path(value)


def is_a_path(text: str) -> bool:
    """Whether it names or matches a file or a folder, such as `runs/lr=0.1 wd=0`."""
    path = expanduser(text)  # noqa: PTH111 (which never raises)
    return lexists(path) or bool(glob(path))  # noqa: PTH207 (it may be absolute)


def _run_together(position: int, flag: str) -> InputError:
    return InputError(
        f"Part {position} of {flag} seems to run into the next. Separate name=value pairs with "
        "commas only, as in model=NAME,api_key=KEY. Put a value that really holds a space or a "
        "semicolon before a '=' in quotes."
    )
