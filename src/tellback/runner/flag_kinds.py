"""The kinds of value that a run's settings have, and how their text is parsed."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

from more_itertools import always_iterable, first, map_reduce

from tellback.tasks.options import extract_options, user_path
from tellback.utils.arguments import Arguments, parse_arguments
from tellback.utils.errors import InputError

_Scalar = str | int | float
_Pairs = str | dict[str, Any]
_PerBenchmark = _Scalar | list[_Scalar] | dict[str, _Scalar | list[_Scalar]]


@dataclass(frozen=True, eq=False)
class Kind:
    flag_type: Any  # on the command line, where a list is a flag that may be repeated
    file_type: Any  # in a config file
    description: str  # of that type, for errors
    is_arguments: bool = False  # name=value pairs, which may hold an API key
    is_per_benchmark: bool = False  # it may be written as BENCHMARK=VALUE


TEXT = Kind(str, str, "text")
PATH = Kind(Path, str, "text")
NAMES = Kind(list[str], str | list[str], "a name or a list")
PATHS = Kind(list[Path], str | list[str], "a name or a list")
NUMBER = Kind(float, int | float, "a number")
WHOLE_NUMBER = Kind(int, int, "a whole number")
NUMBER_OR_AUTO = Kind(str, int | str, "a number or auto")
SWITCH = Kind(bool, bool, "true or false")
MODELS = Kind(Path, str | list[dict[str, Any]], "a file or a list of entries")
OPTIONS = Kind(list[str], _Pairs | list[str], "a mapping")
ARGUMENTS = Kind(str, _Pairs, "a mapping", is_arguments=True)
ARGUMENTS_PER_MODEL = Kind(list[str], _Pairs | list[_Pairs], "a mapping", is_arguments=True)
MERGED_ARGUMENTS = Kind(list[str], _Pairs | list[_Pairs], "a mapping", is_arguments=True)
_EACH = "a value, or one for each benchmark"
ONE_PER_BENCHMARK = Kind(list[str], _PerBenchmark, _EACH, is_per_benchmark=True)
LIST_PER_BENCHMARK = Kind(list[str], _PerBenchmark, _EACH, is_per_benchmark=True)


@dataclass(frozen=True)
class Flag:
    """How a setting is given on the command line and in a config file."""

    kind: Kind
    help: str
    metavar: str | None = None
    spelling: str | None = None  # where it is not --NAME; a switch may have --ON/--OFF
    is_recorded: bool = True  # in a result's command, and in its folder's config file

    def list_spellings(self, name: str) -> list[str]:
        """Returns the flag of the setting with this name, and then any that switches it off."""
        return (self.spelling or f"--{name}").split("/")


def parse_value(kind: Kind, value: Any, name: str) -> Any:
    """Turns a flag's or a config file's value into that of the Python keyword. `name` is for
    errors."""
    if kind is MERGED_ARGUMENTS:
        merged: dict[str, Any] = {}
        for part in value if isinstance(value, list) else [value]:
            merged |= parse_arguments(part, name)
        return merged
    if not kind.is_per_benchmark:
        return value
    if isinstance(value, dict):
        return {benchmark: parse_value(kind, entry, name) for benchmark, entry in value.items()}
    texts = list(map(str, always_iterable(value)))  # YAML makes a number of a name such as 2024
    if kind is ONE_PER_BENCHMARK:
        return per_benchmark(texts, name)
    return _group_by_benchmark(texts, name) or None


def _group_by_benchmark(values: list[str], flag: str) -> list[str] | dict[str, list[str]]:
    """Returns values written as BENCHMARK=VALUE in a list for each benchmark, and plain values as
    they are. A path that exists is plain, even if it has a =."""
    named = [v for v in values if re.match(r"[\w-]+(@[^=]+)?=", v) and not user_path(v).exists()]
    if not named:
        return values
    if named != values:
        raise InputError(f"Write every {flag} as {flag} BENCHMARK=VALUE, or none of them.")
    return dict(map_reduce((v.partition("=") for v in named), itemgetter(0), itemgetter(2)))


def per_benchmark(values: list[str] | None, flag: str) -> str | dict[str, str] | None:
    """Parses a flag that is given once, or once for each benchmark as BENCHMARK=VALUE."""
    grouped = _group_by_benchmark(values or [], flag)
    lists = grouped.values() if isinstance(grouped, dict) else [grouped]
    if any(len(each) > 1 for each in lists):
        raise InputError(f"Give {flag} once, or once for each benchmark as {flag} BENCHMARK=VALUE.")
    if isinstance(grouped, dict):
        return {benchmark: each[0] for benchmark, each in grouped.items()}
    return first(grouped, None)


def parse_task_options(
    pairs: Iterable[str] | Mapping[str, Any], metadata: Arguments = None
) -> dict[str, Any]:
    """Returns the options in --metadata, overridden by `pairs` written as [BENCHMARK.]NAME=VALUE.
    A benchmark's own options are in a mapping under its name."""
    parsed = parse_arguments(metadata, "--metadata")
    options = dict(extract_options(parsed, dict.fromkeys(parsed.keys() - {"tellback"})))
    for full_name, value in (pairs if isinstance(pairs, Mapping) else _split_pairs(pairs)).items():
        benchmark, _, name = full_name.strip().rpartition(".")
        if benchmark:
            options.setdefault(benchmark, {})[name] = value
        else:
            options[name] = value
    return options


def _split_pairs(pairs: Iterable[str]) -> dict[str, str]:
    """Parses the NAME=VALUE of each --option, and raises if a name has two values."""
    options: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise InputError(f"--option {pair} has no value. Write it as NAME=VALUE.")
        if options.setdefault(name := name.strip(), value) != value:
            raise InputError(
                f"--option {name} is given twice, with different values. Give it once. If it takes "
                f"several, separate them with commas, as in --option {name}=A,B."
            )
    return options
