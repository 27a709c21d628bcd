"""A run's settings as one record, and the command that reproduces them without any API key."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

from more_itertools import always_iterable, first, map_reduce

from tellback.models.spec import ModelArguments, ModelSpec
from tellback.results.folder import config_path
from tellback.runner.checkpoints import Models
from tellback.runner.selection import GivenCaptions
from tellback.stage import check_limit
from tellback.tasks.benchmark import CalibrationFlags
from tellback.tasks.definition import ROLES, Role
from tellback.tasks.options import options_in, user_path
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
    ("race", True): "--race",
}
ADDING_UP = ("gen_kwargs", "reader_gen_kwargs", "checker_gen_kwargs", "wandb_args")  # if repeated
ARGUMENTS = (
    *("model_args", "reader_args", "checker_args", "processor_args", "checker_processor_args"),
    *("gen_kwargs", "reader_gen_kwargs", "checker_gen_kwargs"),
)
BY_BENCHMARK = ("captions", "data", "split")
_OF_THE_LOGGER = ("wandb_args", "log_samples")


PerBenchmark = str | Path | Mapping[str, str | Path] | None


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Its fields have the names of the flags of `tellback run`, so any mapping of them fills it."""

    benchmark: str | Sequence[str] = ()
    model: Any = None
    model_args: Arguments | Sequence[Arguments] = None
    models: Models = None
    reader: Any = None
    reader_args: Arguments = None
    checker: Any = None
    checker_args: Arguments = None
    checker_processor_args: Arguments = None
    checker_gen_kwargs: Arguments = None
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
    calibrator: str | Path | None = None
    stock: bool = False
    report: bool = True
    ray_address: str | None = None
    workers: int | Worker | None = None
    output_path: str | Path | None = None
    include_path: IncludePath = None
    wandb_args: Arguments = None
    log_samples: bool = False
    race: bool = False
    dry_run: bool = False

    def __post_init__(self) -> None:
        if not self.benchmark:
            raise InputError(
                "Name a benchmark, such as captionqa, or list `benchmarks` in --config."
            )
        check_limit(self.limit)
        if self.calibration and self.race:
            raise InputError(
                "--race goes by the raw score, and --calibrate by the calibrated one. Race first, "
                "and then calibrate the checkpoints that are left."
            )
        if self.ray_address is not None and not isinstance(self.workers, int):
            raise InputError("--ray_address needs --workers N, and does not go with torchrun.")

    @property
    def calibration(self) -> CalibrationFlags | None:
        return CalibrationFlags.of(self.calibrate, self.alpha, self.covariate, self.calibrator)

    @property
    def folder(self) -> Path | None:
        return user_path(self.output_path) if self.output_path else None

    @property
    def shared(self) -> ModelArguments:
        return ModelArguments(self.batch_size, self.device, self.chat_template, self.stock)

    @property
    def readers(self) -> dict[Role, ModelSpec]:
        shared, processor = self.shared, self.checker_processor_args
        specs: dict[Role, ModelSpec | None] = {
            "reader": shared.reader(self.reader, self.reader_args),
            "checker": shared.model(self.checker, self.checker_args, processor, "checker"),
        }
        return {role: spec for role, spec in specs.items() if spec}

    @property
    def command(self) -> str | None:
        command = command_line(vars(self))
        if command and self.folder and isinstance(self.models, list | tuple):  # as no flag can
            return shlex.join(["tellback", "run", "--config", str(config_path(self.folder))])
        return command


def names_in(listed: str | Sequence[str] | None) -> list[str]:
    return [name.strip() for entry in always_iterable(listed) for name in entry.split(",")]


def command_line(keywords: Mapping[str, object], command: str = "run") -> str | None:
    """Returns None if a model was in memory, because no command can name it."""
    backends = (backend for name in ROLES for backend in _listed(keywords.get(name)))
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
    elif name in BY_BENCHMARK and isinstance(value, Mapping):
        for benchmark, sources in value.items():
            for source in always_iterable(sources):
                yield from (f"--{name}", f"{benchmark}={source}")
    else:
        for argument in _listed(value):
            if name in ARGUMENTS and isinstance(argument, str | Mapping):
                safe = recorded(parse_arguments(argument, f"--{name}"))
                yield from [f"--{name}", written_arguments(safe)] * bool(argument)
            elif isinstance(argument, str | Path | int | float):  # and not a team of workers
                yield from (f"--{name}", str(held({name: argument})[name]))


def task_options(pairs: Iterable[str] | Mapping[str, Any], metadata: Arguments) -> dict[str, Any]:
    """The options of --metadata, and over them those written as [BENCHMARK.]NAME=VALUE."""
    parsed = parse_arguments(metadata, "--metadata")
    options = dict(options_in(parsed, dict.fromkeys(parsed.keys() - {"tellback"})))
    for name, value in (pairs if isinstance(pairs, Mapping) else _options(pairs)).items():
        benchmark, _, name = name.strip().rpartition(".")
        (options.setdefault(benchmark, {}) if benchmark else options)[name] = value
    return options


def _options(pairs: Iterable[str]) -> dict[str, str]:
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


def by_benchmark(values: list[str] | None, flag: str) -> list[str] | dict[str, list[str]]:
    """Groups values written as BENCHMARK=VALUE. A path that exists is plain, even with a =."""
    named = [v for v in values or [] if re.match(r"[\w-]+=", v) and not user_path(v).exists()]
    if not named:
        return values or []
    if named != values:
        raise InputError(f"Write every {flag} as {flag} BENCHMARK=VALUE, or none of them.")
    return dict(map_reduce((v.partition("=") for v in named), itemgetter(0), itemgetter(2)))


def per_benchmark(values: list[str] | None, flag: str) -> str | dict[str, str] | None:
    """Returns one value, or one for each benchmark."""
    given = by_benchmark(values, flag)
    if any(len(listed) > 1 for listed in (given.values() if isinstance(given, dict) else [given])):
        raise InputError(f"Give {flag} once, or once for each benchmark as {flag} BENCHMARK=VALUE.")
    return (
        {name: listed[0] for name, listed in given.items()}
        if isinstance(given, dict)
        else first(given, None)
    )
