"""The command that reproduces a run, from the keywords of its function. It holds no key."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from more_itertools import always_iterable

from tellback.utils.arguments import parse_arguments
from tellback.utils.files import to_json
from tellback.utils.secrets import held

_SWITCHES = {
    ("chat_template", False): "--no_chat_template",
    ("report", False): "--no_report",
    ("calibrate", True): "--calibrate",
    ("stock", True): "--stock",
}
_ARGUMENTS = ("model_args", "reader_args", "processor_args", "gen_kwargs", "reader_gen_kwargs")
_BY_BENCHMARK = ("captions", "data", "split")
_OF_THE_LOGGER = ("wandb_args", "log_samples")


def command_line(keywords: Mapping[str, object], command: str = "run") -> str | None:
    """None where a model was in memory, since no command can name it."""
    backends = (own for name in ("model", "reader") for own in _listed(keywords.get(name)))
    if not all(isinstance(backend, str) for backend in backends):
        return None
    flags = {k: v for k, v in keywords.items() if k not in ("benchmark", *_OF_THE_LOGGER)}
    words = [word for name, value in flags.items() for word in _words(name, value)]
    return shlex.join(["tellback", command, *map(str, _listed(keywords["benchmark"])), *words])


def _listed(value: object) -> list[object]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _words(name: str, value: object) -> Iterator[str]:
    if isinstance(value, bool):
        yield from filter(None, [_SWITCHES.get((name, value))])
    elif name == "options" and isinstance(value, Mapping):
        yield from ["--metadata", to_json({"tellback": held(value)})] * bool(value)
    elif name in _BY_BENCHMARK and isinstance(value, Mapping):
        for benchmark, own in value.items():
            for one in always_iterable(own):
                yield from (f"--{name}", f"{benchmark}={one}")
    else:
        for own in _listed(value):
            if name in _ARGUMENTS and isinstance(own, str | Mapping):
                yield from [f"--{name}", _arguments(own, name)] * bool(own)
            elif isinstance(own, str | Path | int | float):  # and not a team of workers
                yield from (f"--{name}", str(held({name: own})[name]))


def _arguments(given: str | Mapping[str, object], name: str) -> str:
    safe = held(parse_arguments(given, f"--{name}"))
    pairs = ",".join(f"{key}={value}" for key, value in safe.items())
    is_plain = pairs.count(",") < len(safe) and to_json(parse_arguments(pairs, name)) == to_json(
        safe
    )
    return pairs if is_plain else to_json(safe)
