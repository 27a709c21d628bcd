"""A run's settings as one record, and the command that reproduces them without any API key."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from more_itertools import always_iterable

from tellback.models.spec import ModelArguments
from tellback.runner.selection import GivenCaptions
from tellback.tasks.options import user_path
from tellback.tasks.registry import IncludePath
from tellback.utils.arguments import Arguments, parse_arguments, written_arguments
from tellback.utils.errors import InputError
from tellback.utils.files import to_json
from tellback.utils.secrets import held, recorded
from tellback.workers.job import Worker

_SWITCHES = {
    ("chat_template", False): "--no_chat_template",
    ("report", False): "--no_report",
    ("calibrate", True): "--calibrate",
    ("stock", True): "--stock",
}
_ARGUMENTS = ("model_args", "reader_args", "processor_args", "gen_kwargs", "reader_gen_kwargs")
_BY_BENCHMARK = ("captions", "data", "split")
_OF_THE_LOGGER = ("wandb_args", "log_samples")


PerBenchmark = str | Path | Mapping[str, str | Path] | None


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Its fields have the names of the flags of `tellback run`, so any mapping of them fills it."""

    benchmark: str | Sequence[str]
    model: Any = None
    model_args: Arguments | Sequence[Arguments] = None
    models: str | Path | None = None
    reader: Any = None
    reader_args: Arguments = None
    captions: GivenCaptions = None
    data: PerBenchmark = None
    split: PerBenchmark = None
    task: str | Sequence[str] | None = None
    options: Mapping[str, Any] | None = None
    processor_args: Arguments = None
    gen_kwargs: Arguments = None
    reader_gen_kwargs: Arguments = None
    batch_size: int | str | None = None
    device: str | None = None
    limit: float | None = None
    seed: int = 1234
    chat_template: bool = True
    calibrate: bool = False
    alpha: float | None = None
    covariate: str | None = None
    stock: bool = False
    report: bool = True
    ray_address: str | None = None
    workers: int | Worker | None = None
    output_path: str | Path | None = None
    include_path: IncludePath = None
    wandb_args: Arguments = None
    log_samples: bool = False

    def __post_init__(self) -> None:
        if self.limit is not None and not self.limit > 0:
            raise InputError(f"--limit is {self.limit}. Give a count, or a share between 0 and 1.")
        if not self.calibrate and (self.alpha is not None or self.covariate):
            raise InputError(
                "--alpha and --covariate only apply to a calibration. Add --calibrate, or leave "
                "them out."
            )
        if self.ray_address is not None and not isinstance(self.workers, int):
            raise InputError("--ray_address needs --workers N, and does not go with torchrun.")

    @property
    def folder(self) -> Path | None:
        return user_path(self.output_path) if self.output_path else None

    @property
    def shared(self) -> ModelArguments:
        return ModelArguments(self.batch_size, self.device, self.chat_template, self.stock)

    @property
    def command(self) -> str | None:
        return command_line(vars(self))


def names_in(listed: str | Sequence[str] | None) -> list[str]:
    return [name.strip() for entry in always_iterable(listed) for name in entry.split(",")]


def command_line(keywords: Mapping[str, object], command: str = "run") -> str | None:
    """Returns None if a model was in memory, because no command can name it."""
    backends = (backend for name in ("model", "reader") for backend in _listed(keywords.get(name)))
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
        for benchmark, sources in value.items():
            for source in always_iterable(sources):
                yield from (f"--{name}", f"{benchmark}={source}")
    else:
        for argument in _listed(value):
            if name in _ARGUMENTS and isinstance(argument, str | Mapping):
                safe = recorded(parse_arguments(argument, f"--{name}"))
                yield from [f"--{name}", written_arguments(safe)] * bool(argument)
            elif isinstance(argument, str | Path | int | float):  # and not a team of workers
                yield from (f"--{name}", str(held({name: argument})[name]))
