"""Text and JSON files, as editors and spreadsheets save them."""

import json
import logging
import re
from collections.abc import Iterator
from itertools import accumulate
from math import inf
from pathlib import Path
from typing import Any

import yaml
from charset_normalizer import from_path
from more_itertools import duplicates_everseen

from tellback.utils import limits
from tellback.utils.errors import InputError, first_few

logger = logging.getLogger(__name__)

# With every encoding allowed, short Western files are taken for Central European or Japanese ones.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "cp1256", "gb18030"]
_NOT_A_BRACKET = re.compile(r'(?:"(?:[^"\\]++|\\.?)*+"?|[^"\[\]{}]++)++', re.DOTALL)
_DEEPER = {"[": 1, "{": 1, "]": -1, "}": -1}
_SURROGATE = re.compile("[\ud800-\udfff]")
_BLANK = re.compile(r"[\s\ufeff]*")


def read_text(path: Path) -> str:
    """A file's text, with `\\n` for line ends."""
    try:
        found = from_path(path, cp_isolation=_ENCODINGS, threshold=inf, preemptive_behaviour=False)
    except OSError as error:
        raise InputError(f"{path}: {str(error.strerror).lower()}. Check the path.") from None
    if not found:
        raise InputError(f"{path}: is not a text file. Save it as UTF-8 text.")
    # Its own first choice garbles many short UTF-8 files. A zero byte is UTF-16's.
    match = min(found, key=lambda m: "utf_8" not in m.could_be_from_charset or "\0" in str(m))
    if not match.encoding.startswith(("utf", "ascii")):
        logger.warning("%s is not UTF-8, so it is being read as %s.", path, match.encoding)
    return str(match).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def well_formed(text: str) -> str:
    """Replace lone surrogates, which JSON can spell but no tokenizer or file accepts."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def read_json(path: Path) -> Any:
    """The one JSON value in a file."""
    return one_json_value(read_text(path), path)


def one_json_value(text: str, path: Path) -> Any:
    values = list(json_values(text, path))
    if len(values) != 1:
        raise InputError(f"{path}: holds {len(values)} JSON values. Give a file with exactly one.")
    return values[0][1]


def read_yaml(path: Path, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> Any:
    """PyYAML gives the values, as in the harness. ruamel.yaml would read `n` and `1e-4` otherwise.

    But PyYAML keeps the last of two equal keys, so a forgotten dash would drop an entry unseen.
    """
    from ruamel.yaml import YAML, YAMLError
    from ruamel.yaml.constructor import DuplicateKeyError

    text = read_text(path)
    try:
        value = yaml.load(text, loader)
        YAML(typ="base", pure=True).load(text)
    except DuplicateKeyError as error:
        key = error.problem.split('"')[1]  # the rest quotes the values, which may be secrets
        raise InputError(
            f"{path}, line {error.problem_mark.line + 1}: the key '{key}' appears twice. Remove "
            "one, or begin a new entry of the list with a dash."
        ) from None
    except (yaml.YAMLError, YAMLError, RecursionError) as error:
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        cause = getattr(error, "problem", None) or type(error).__name__
        raise InputError(
            f"{path}, line {line}: not valid YAML ({cause}). Correct that line, and indent with "
            "plain spaces, not with tabs or no-break spaces."
        ) from None
    return value


def json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """The values of a UTF-8 JSON Lines file, without holding all of it."""
    with path.open(encoding="utf-8", errors="replace", newline="\n") as lines:
        for number, line in enumerate(lines, 1):
            yield from json_values(line.rstrip(), path, number)


def json_values(text: str, path: Path, first_line: int = 1) -> Iterator[tuple[int, Any]]:
    """Each top-level value with its line: one for JSON, many for JSON Lines."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, previous, start = first_line, 0, _skip_blank(text, 0)
    while start < len(text):
        line += text.count("\n", previous, start)
        try:
            value, end = decoder.raw_decode(text, start)
            if nested_too_deeply(text[start:end]):
                raise RecursionError
        except json.JSONDecodeError as error:
            line = error.lineno + first_line - 1
            raise InputError(
                f"{path}, line {line}: not valid JSON ({error.msg}, column {error.colno}). "
                "Correct that line."
            ) from None
        except RecursionError:
            raise InputError(
                f"{path}, line {line}: JSON nested more than {limits.JSON_DEPTH} deep. Flatten it."
            ) from None
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
        yield line, value
        previous, start = start, _skip_blank(text, end)


def nested_too_deeply(json_text: str) -> bool:
    if json_text.count("[") + json_text.count("{") <= limits.JSON_DEPTH:
        return False
    brackets = _NOT_A_BRACKET.sub("", json_text)
    return max(accumulate(map(_DEEPER.__getitem__, brackets)), default=0) > limits.JSON_DEPTH


def _skip_blank(text: str, start: int) -> int:
    blank = _BLANK.match(text, start)
    return blank.end() if blank else start


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # The standard decoder keeps the last of two equal keys, which would drop a caption unseen.
    members = dict(pairs)
    if len(members) < len(pairs):
        repeated = dict.fromkeys(duplicates_everseen(key for key, _ in pairs))
        raise ValueError(
            f"{len(repeated)} duplicate key(s): {first_few(repeated)}. Keep one entry for each."
        )
    return members
