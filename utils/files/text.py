"""Reads text, JSON and YAML files, as editors and spreadsheets save them."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import chardetng_py
import webencodings
import yaml
from more_itertools import duplicates_everseen, flatten

from tellback.utils import limits
from tellback.utils.errors import InputError, join_few
from tellback.utils.files.guesses import EncodingGuess, report_guess

_NOT_A_BRACKET = re.compile(r'(?:"(?:[^"\\]++|\\.?)*+"?|[^"\[\]{}]++)++', re.DOTALL)
_DEPTH_CHANGE = {"[": 1, "{": 1, "]": -1, "}": -1}
_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_BLANK = re.compile(r"[^\s\ufeff]")


def read_text(path: Path) -> str:
    """Returns the text of a user's file in any detectable encoding, with `\\n` for line ends."""
    check_file_size(path)
    with wrap_errors(path):
        text, _ = decode_bytes(path.read_bytes(), path)
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def decode_bytes(data: bytes, path: Path) -> tuple[str, object]:
    """Returns the text and its encoding, detected as a browser would. Reports a non-UTF guess."""
    label = chardetng_py.detect(data, allow_utf8=True).replace("cp874", "windows-874")  # for Thai
    text, encoding = webencodings.decode(data, label, errors="strict")
    if "\0" in text:
        raise UnicodeError
    if not encoding.name.startswith("utf"):
        report_guess(EncodingGuess.from_text(path, encoding.name, text))
    return text, encoding


@contextmanager
def wrap_errors(
    path: Path, fault: str = "is not text in an encoding that can be recognised"
) -> Iterator[None]:
    """Turns an OS or Unicode error inside the block into an `InputError` that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {str(error.strerror).lower()}. Check the path.") from None
    except UnicodeError:
        raise InputError(f"{path}: {fault}. Save it as UTF-8 text.") from None


def check_file_size(path: Path) -> None:
    """Raises if a text file is too large to be read whole."""
    with wrap_errors(path):
        size = path.stat().st_size
    if size > limits.TEXT_BYTES:
        raise InputError(
            f"{path}: has more than {limits.TEXT_BYTES:,} bytes, and would have to be read whole. "
            "Give rows as JSON Lines, CSV or Parquet, which may be larger."
        )


def replace_lone_surrogates(text: str) -> str:
    """Replaces lone surrogates, which JSON allows but no tokenizer or file accepts."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def read_json(path: Path) -> Any:
    """Returns the single JSON value in a UTF-8 file that a program wrote, such as run.json."""
    with wrap_errors(path, "is not UTF-8"):
        text = path.read_bytes().decode()
    return parse_single_json_value(text, path)


def parse_single_json_value(text: str, path: Path) -> Any:
    values = list(parse_json_values(text, path))
    if len(values) != 1:
        raise InputError(f"{path}: holds {len(values)} JSON values. Give a file with exactly one.")
    return values[0][1]


def read_yaml(
    path: Path, loader: type[yaml.SafeLoader] = yaml.SafeLoader, *, validate: bool = True
) -> Any:
    """Reads a YAML file with PyYAML, as the harness does. ruamel.yaml would read `n` as false.
    `validate` checks its size and its keys, which takes twice as long as reading it."""
    return deepcopy(_parse_yaml_cached(read_text(path), path, loader, validate))  # type: ignore[arg-type]


@lru_cache(maxsize=64)  # many tasks include the same few files
def _parse_yaml_cached(text: str, path: Path, loader: Any, validate: bool) -> Any:
    try:
        if validate:
            _check_expanded_size(text, path)
        value = yaml.load(text, loader)
        if validate:
            _check_duplicate_keys(text, path)
    except (yaml.YAMLError, RecursionError) as error:
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        cause = getattr(error, "problem", None) or type(error).__name__
        raise InputError(
            f"{path}, line {line}: not valid YAML ({cause}). Correct that line, and indent with "
            "plain spaces, not with tabs or no-break spaces."
        ) from None
    return value


def _check_expanded_size(text: str, path: Path) -> None:
    """Raises if YAML is too large with its aliases expanded, as nested aliases can make it."""
    is_short = len(text) <= limits.YAML_CHARACTERS
    size = 0
    pending = [yaml.compose(text, yaml.SafeLoader)] if is_short else []
    while pending and size <= limits.YAML_CHARACTERS:
        if (node := pending.pop()) is not None:
            size += len(node.value)
            if isinstance(node, yaml.CollectionNode):
                is_mapping = isinstance(node, yaml.MappingNode)
                pending += flatten(node.value) if is_mapping else node.value
    if not is_short or size > limits.YAML_CHARACTERS:
        raise InputError(
            f"{path}: holds more than {limits.YAML_CHARACTERS:,} characters once its aliases are "
            "written out. Shorten it, and remove any alias (*name) of other aliases."
        )


def _check_duplicate_keys(text: str, path: Path) -> None:
    """Raises if a YAML mapping repeats a key, of which PyYAML would silently keep the last."""
    from ruamel.yaml import YAML
    from ruamel.yaml.constructor import DuplicateKeyError
    from ruamel.yaml.error import YAMLError

    try:
        YAML(typ="base", pure=True).load(text)
    except DuplicateKeyError as error:
        key = error.problem.split('"')[1]  # the rest quotes the values, which may be secrets
        raise InputError(
            f"{path}, line {error.problem_mark.line + 1}: the key '{key}' appears twice. Remove "
            "one, or begin a new entry of the list with a dash."
        ) from None
    except YAMLError:
        pass  # its syntax is a little stricter, and what the harness accepts must be accepted


def read_json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields (line number, value) for each value of a UTF-8 JSON Lines file."""
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                text = line.decode()
            except UnicodeError:
                raise InputError(
                    f"{path}, line {number}: is not UTF-8. Save it as UTF-8."
                ) from None
            yield from parse_json_values(text.rstrip(), path, number)


def parse_json_values(text: str, path: Path, first_line: int = 1) -> Iterator[tuple[int, Any]]:
    """Yields (line number, value) for each top-level value: one for JSON, many for JSON Lines."""
    decoder = json.JSONDecoder(object_pairs_hook=_build_dict_without_duplicates)
    line, previous, end = first_line, 0, 0
    while first_character := _NOT_BLANK.search(text, end):
        start = first_character.start()
        line += text.count("\n", previous, start)
        try:
            value, end = decoder.raw_decode(text, start)
            if is_nested_too_deeply(text[start:end]):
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
        previous = start


def is_nested_too_deeply(json_text: str) -> bool:
    if json_text.count("[") + json_text.count("{") <= limits.JSON_DEPTH:
        return False
    brackets = _NOT_A_BRACKET.sub("", json_text)
    return max(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets)), default=0) > limits.JSON_DEPTH


def _build_dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object's dict. Raises on a duplicate key, which would silently drop a value."""
    members = dict(pairs)
    if len(members) < len(pairs):
        repeated = dict.fromkeys(duplicates_everseen(key for key, _ in pairs))
        raise ValueError(
            f"{len(repeated)} duplicate key(s): {join_few(repeated)}. Keep one entry for each."
        )
    return members
