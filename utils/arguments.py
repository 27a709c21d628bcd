"""Arguments as the harness takes them: `a=1,b=x`, or a JSON object."""

import json
from collections.abc import Mapping
from typing import Any

from tellback.utils.errors import InputError

Arguments = str | Mapping[str, Any] | None


def parse_arguments(given: Arguments, flag: str) -> dict[str, Any]:
    """Parse the arguments. Errors never quote `given`, since it may hold an API key."""
    if not isinstance(given, str):
        return dict(given or {})
    if given.lstrip().startswith("{"):
        try:
            return dict(json.loads(given))
        except ValueError as error:
            raise InputError(f"{flag} is not valid JSON ({error}). Correct it.") from None
    from lm_eval.utils import handle_arg_string

    parsed = {}
    for position, part in enumerate(filter(str.strip, given.split(",")), 1):
        name, equals, value = part.partition("=")
        if not equals:
            raise InputError(
                f"Part {position} of {flag} has no '='. Write name=value pairs, as in "
                "pretrained=NAME,dtype=float32, or a JSON object."
            )
        parsed[name.strip()] = handle_arg_string(value)
    return parsed
