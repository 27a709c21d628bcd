"""The settings of `tellback run`, each declared once with its help.

The command's flags, the keys of a config file and the keywords of `tellback.run` all come from
the fields of `RunSettings`.
"""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from more_itertools import always_iterable

from tellback.models.spec import ModelArguments, ModelSpec
from tellback.results.folder import find_config_path
from tellback.runner import flag_kinds as kind
from tellback.runner.checkpoints import ModelList
from tellback.runner.flag_kinds import Flag
from tellback.stage import check_limit
from tellback.tasks.benchmark import CalibrationFlags
from tellback.tasks.definition import ROLES, Role
from tellback.tasks.options import user_path
from tellback.tasks.registry import IncludePath
from tellback.utils.arguments import Arguments, format_arguments, parse_arguments
from tellback.utils.errors import InputError
from tellback.utils.files import to_json
from tellback.utils.files.given import Rows
from tellback.utils.secrets import sanitize_arguments, wrap_secrets
from tellback.workers.job import Worker

_Data = str | Path | Rows | Sequence[str | Path]
_Captions = str | Path | Mapping[str, str] | Sequence[str | Path | Mapping[str, Any]]
_EACH = " With several benchmarks, write BENCHMARK=VALUE."


@dataclass(frozen=True)
class RunSettings:
    benchmark: str | Sequence[str] = ()
    _: KW_ONLY
    output_path: Annotated[
        str | Path | None, Flag(kind.PATH, "The run folder to write to, or to resume.", "DIR")
    ] = None
    config: Annotated[
        str | Path | None,
        Flag(
            kind.PATH,
            "A YAML file with `benchmarks` and any of these flags' names as keys. Flags "
            "override it.",
            "FILE",
            is_recorded=False,
        ),
    ] = None
    model: Annotated[
        Any,
        Flag(
            kind.NAMES,
            "The backend of the model under test, such as vllm-vlm. [default: hf-multimodal]",
        ),
    ] = None
    model_args: Annotated[
        Arguments | Sequence[Arguments],
        Flag(
            kind.ARGUMENTS_PER_MODEL,
            "The model's arguments, as for lm_eval: pretrained=NAME. Repeat this flag, or quote a "
            "pattern such as 'pretrained=out/checkpoint-*', to compare checkpoints.",
        ),
    ] = None
    models: Annotated[ModelList, Flag(kind.MODELS, "A YAML list of checkpoints to compare.")] = None
    reader: Annotated[
        Any,
        Flag(
            kind.TEXT,
            "The backend of the reader, a text-only model that answers from captions. "
            "[default: hf]",
        ),
    ] = None
    reader_args: Annotated[
        Arguments, Flag(kind.ARGUMENTS, "The reader's arguments, such as pretrained=NAME.")
    ] = None
    checker: Annotated[
        Any, Flag(kind.TEXT, "The backend of the checker. [default: hf-multimodal]")
    ] = None
    checker_args: Annotated[
        Arguments,
        Flag(
            kind.ARGUMENTS,
            "A second vision model, the checker, which tests a caption's own claims against the "
            "image or clip instead of a reference: pretrained=NAME.",
        ),
    ] = None
    captions: Annotated[
        _Captions | Mapping[str, _Captions] | None,
        Flag(
            kind.LIST_PER_BENCHMARK,
            "Read the captions in this file or run folder instead of captioning. Repeat this flag, "
            "or quote a pattern, to compare several sets of captions." + _EACH,
        ),
    ] = None
    data: Annotated[
        _Data | Mapping[str, _Data] | None,
        Flag(
            kind.LIST_PER_BENCHMARK,
            "The data, as a file, a folder or a name on the hub. It can also be a public set: "
            "tempcompass, nextqa or videomme for video, capeval or dream1k for claims, and vdc for "
            "answers. Repeat this flag to run several data sets." + _EACH,
        ),
    ] = None
    split: Annotated[
        str | Mapping[str, str] | None,
        Flag(kind.ONE_PER_BENCHMARK, "A split or a domain of the data." + _EACH),
    ] = None
    task: Annotated[
        str | Sequence[str] | None,
        Flag(
            kind.NAMES,
            "A task other than the benchmark's default, such as encqa_cot. May be repeated.",
        ),
    ] = None
    options: Mapping[str, Any] | None = None  # from the two flags --option and --metadata
    processor_args: Annotated[
        Arguments,
        Flag(
            kind.ARGUMENTS, "Settings for the model's processor, such as do_image_splitting=False."
        ),
    ] = None
    gen_kwargs: Annotated[
        Arguments,
        Flag(kind.MERGED_ARGUMENTS, "The model's generation settings, such as max_gen_toks=256."),
    ] = None
    reader_gen_kwargs: Annotated[
        Arguments,
        Flag(kind.MERGED_ARGUMENTS, "The reader's generation settings, such as max_gen_toks=16."),
    ] = None
    checker_processor_args: Annotated[
        Arguments, Flag(kind.ARGUMENTS, "Settings for the checker's processor.")
    ] = None
    checker_gen_kwargs: Annotated[
        Arguments, Flag(kind.MERGED_ARGUMENTS, "The checker's generation settings.")
    ] = None
    batch_size: Annotated[
        int | str | None,
        Flag(
            kind.NUMBER_OR_AUTO,
            "How many images or captions a local model works on at once. [default: auto]",
            "N",
        ),
    ] = None
    device: Annotated[
        str | None,
        Flag(
            kind.TEXT,
            "Where local models run, such as cpu or cuda:1. [default: a GPU if there is one]",
        ),
    ] = None
    limit: Annotated[
        float | None,
        Flag(
            kind.NUMBER,
            "Use a fair sample of N images, clips or charts, with all their questions. A number "
            "below 1 is a share, such as 0.1.",
            "N",
        ),
    ] = None
    race: Annotated[
        bool,
        Flag(
            kind.SWITCH,
            "Find the best of several checkpoints on growing samples, and stop each one as soon as "
            "it is clearly behind.",
            spelling="--race/--no_race",
        ),
    ] = False
    dry_run: Annotated[
        bool,
        Flag(
            kind.SWITCH,
            "Only count the requests, and estimate tokens and time. No model is loaded.",
            is_recorded=False,
        ),
    ] = False
    seed: Annotated[
        int,
        Flag(kind.WHOLE_NUMBER, "The seed of random choices, such as those of sampled decoding."),
    ] = 1234
    chat_template: Annotated[
        bool,
        Flag(
            kind.SWITCH,
            "Use each model's chat template if it has one.",
            spelling="--apply_chat_template/--no_chat_template",
        ),
    ] = True
    calibrate: Annotated[
        bool,
        Flag(
            kind.SWITCH,
            "For a judge, also fit its scores to the human ones, and score that fit on held-out "
            "items. CRAI's fit is on its train split, which is then judged too.",
        ),
    ] = False
    alpha: Annotated[
        float | None,
        Flag(
            kind.NUMBER,
            "The ridge penalty of the calibration. [default: chosen by cross-validation]",
            "A",
        ),
    ] = None
    covariate: Annotated[
        str | None,
        Flag(
            kind.TEXT,
            "The column of the data from which the calibration's control predicts, without seeing "
            "any image. [default: version for CRAI]",
        ),
    ] = None
    calibrator: Annotated[
        str | Path | None, Flag(kind.PATH, "A saved fit to apply, in place of a new one.", "FILE")
    ] = None
    stock: Annotated[
        bool,
        Flag(
            kind.SWITCH,
            "Use the harness's own, slower generation, which reads a caption again for each "
            "question.",
        ),
    ] = False
    report: Annotated[
        bool, Flag(kind.SWITCH, "Write report.html.", spelling="--report/--no_report")
    ] = True
    ray_address: Annotated[
        str | None,
        Flag(
            kind.TEXT,
            "The address of a Ray cluster for --workers. [default: start one on this machine]",
        ),
    ] = None
    workers: Annotated[
        int | Worker | None,
        Flag(
            kind.WHOLE_NUMBER, "Run on this many Ray workers, each with its own copy of the model."
        ),
    ] = None
    wandb_args: Annotated[
        Arguments,
        Flag(
            kind.MERGED_ARGUMENTS,
            "Log to Weights & Biases, as lm_eval does: project=NAME,…",
            is_recorded=False,
        ),
    ] = None
    log_samples: Annotated[
        bool, Flag(kind.SWITCH, "With --wandb_args, upload the samples too.", is_recorded=False)
    ] = False
    include_path: Annotated[
        IncludePath,
        Flag(kind.PATHS, "A folder that holds benchmarks of your own. May be repeated.", "DIR"),
    ] = None

    def __post_init__(self) -> None:
        """Raises if no benchmark is named, --limit is invalid, or flags conflict."""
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
        """The settings for calibrating a judge's scores, or None if that was not asked for."""
        return CalibrationFlags.parse(self.calibrate, self.alpha, self.covariate, self.calibrator)

    @property
    def folder(self) -> Path | None:
        """The output folder, or None if nothing is to be kept."""
        return user_path(self.output_path) if self.output_path else None

    @property
    def shared(self) -> ModelArguments:
        """The settings that apply to the model, the reader and the checker alike."""
        return ModelArguments(self.batch_size, self.device, self.chat_template, self.stock)

    @property
    def readers(self) -> dict[Role, ModelSpec]:
        """The reader and the checker, where they are given."""
        shared, processor = self.shared, self.checker_processor_args
        specs: dict[Role, ModelSpec | None] = {
            "reader": shared.build_reader_spec(self.reader, self.reader_args),
            "checker": shared.build_model_spec(
                self.checker, self.checker_args, processor, "checker"
            ),
        }
        return {role: spec for role, spec in specs.items() if spec}

    @property
    def command(self) -> str | None:
        """The command line that repeats this run, or None if a model was passed in memory."""
        command = format_command("run", vars(self))
        if command and self.folder and isinstance(self.models, list | tuple):  # which no flag takes
            return shlex.join(["tellback", "run", "--config", str(find_config_path(self.folder))])
        return command


DEFAULTS = {field.name: field.default for field in fields(RunSettings)}
FLAGS: dict[str, Flag] = {
    field.name: field.type.__metadata__[0]
    for field in fields(RunSettings)
    if hasattr(field.type, "__metadata__")
}


def split_names(names: str | Sequence[str] | None) -> list[str]:
    """Returns the names in a string or a list of strings, in which commas separate several."""
    return [name.strip() for entry in always_iterable(names) for name in entry.split(",")]


def format_command(command: str, keywords: Mapping[str, object]) -> str | None:
    """Returns the command line for a Python call's keywords, without any API key. Returns None if
    a model was passed in memory, because no command can name it."""
    backends = (backend for role in ROLES for backend in _as_list(keywords.get(role)))
    if not all(isinstance(backend, str) for backend in backends):
        return None
    words = ["tellback", command, *map(str, _as_list(keywords["benchmark"]))]
    for name, value in keywords.items():
        if name == "options" and isinstance(value, Mapping) and value:
            words += ["--metadata", to_json({"tellback": wrap_secrets(value)})]
        elif name not in ("benchmark", "options"):
            words += _format_flag(name, value)
    return shlex.join(words)


def _as_list(value: object) -> list[object]:
    """Returns a list or tuple as a list, None as [], and any other value as [value]."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def _format_flag(name: str, value: object) -> Iterator[str]:
    """Yields the words of a command line that give one setting this value."""
    flag = FLAGS.get(name, Flag(kind.TEXT, ""))
    if not flag.is_recorded:
        return
    if flag.kind is kind.SWITCH:
        if value != DEFAULTS[name]:
            spellings = flag.list_spellings(name)
            yield spellings[0] if value else spellings[-1]
    elif flag.kind.is_per_benchmark and isinstance(value, Mapping):
        for benchmark, sources in value.items():
            for source in always_iterable(sources):
                yield from (f"--{name}", f"{benchmark}={source}")
    else:
        for argument in _as_list(value):
            if flag.kind.is_arguments and isinstance(argument, str | Mapping):
                if argument:
                    without_keys = sanitize_arguments(parse_arguments(argument, f"--{name}"))
                    yield from (f"--{name}", format_arguments(without_keys))
            elif isinstance(argument, str | Path | int | float):  # and not a team of workers
                yield from (f"--{name}", str(wrap_secrets({name: argument})[name]))
