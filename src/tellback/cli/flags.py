"""Flags that several commands share. A flag that lm_eval also has keeps lm_eval's spelling."""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from tellback.runner.flag_kinds import MERGED_ARGUMENTS, parse_task_options, parse_value
from tellback.runner.settings import DEFAULTS, FLAGS
from tellback.utils.arguments import is_existing_path
from tellback.utils.errors import InputError
from tellback.utils.secrets import register_if_named_like_key

_TAKES_PAIRS = re.compile(r"--\w+_(?:kw)?args\b")
_PAIR = re.compile(r"([\w-]+)=([^\s,;&]+)")
_METAVARS = {str: "TEXT", list[str]: "TEXT", Path: "PATH", int: "N"}


def declare_option(name: str) -> Any:
    """Returns the typer option of the run setting with this name."""
    flag = FLAGS[name]
    return Option(
        "/".join(flag.list_spellings(name)),
        help=flag.help,
        metavar=flag.metavar or _METAVARS.get(flag.kind.flag_type),
        show_default=DEFAULTS[name] is not None,
    )


Model = Annotated[str | None, declare_option("model")]
ModelArgs = Annotated[
    str | None, Option("--model_args", help="The model's arguments, such as pretrained=NAME.")
]
Reader = Annotated[str | None, declare_option("reader")]
ReaderArgs = Annotated[str | None, declare_option("reader_args")]
ProcessorArgs = Annotated[str | None, declare_option("processor_args")]
GenKwargs = Annotated[list[str] | None, declare_option("gen_kwargs")]
ReaderGenKwargs = Annotated[list[str] | None, declare_option("reader_gen_kwargs")]
BatchSize = Annotated[str | None, declare_option("batch_size")]
Device = Annotated[str | None, declare_option("device")]
Limit = Annotated[float | None, declare_option("limit")]
Seed = Annotated[int, declare_option("seed")]
Calibrate = Annotated[bool, declare_option("calibrate")]
Calibrator = Annotated[Path | None, declare_option("calibrator")]
Alpha = Annotated[float | None, declare_option("alpha")]
Covariate = Annotated[str | None, declare_option("covariate")]
IncludePath = Annotated[list[Path] | None, declare_option("include_path")]
Data = Annotated[
    str | None, Option(metavar="PATH", help="The data, as a file, a folder or a name on the hub.")
]
Split = Annotated[str | None, Option(help="A split or a domain of the data.")]
TaskOptions = Annotated[
    list[str] | None,
    Option(
        metavar="[BENCHMARK.]NAME=VALUE",
        help="Set an option that the benchmark's page lists, such as blind=true. May be repeated.",
    ),
]
Metadata = Annotated[
    str | None, Option(metavar="JSON", help='Task options as for lm_eval: {"tellback": {…}}.')
]
OutputFolder = Annotated[
    Path | None, Option("--output_path", metavar="DIR", help="The folder to write to.")
]
Task = Annotated[
    str | None, Option(help="A task other than the benchmark's default, such as encqa_cot.")
]
Verbose = Annotated[
    bool, Option("--verbose", help="Print every table and note, not only the main ones.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON value and nothing else.")]


def guard_api_keys(words: Sequence[str]) -> None:
    """Registers any API key on a command line, so that errors hide it. Raises if a space has split
    a list of name=value pairs, because typer's error would quote the stray word."""
    for name, value in _PAIR.findall(" ".join(words).replace("args=", "args ")):
        register_if_named_like_key(name, value)
    flag = None
    for previous, word in pairwise(["", *words]):
        if word.startswith("--"):
            flag = _TAKES_PAIRS.match(word)
        elif flag and previous != flag[0]:
            is_pair = re.match(r"[,;]?[\w-]*=", word) or previous.endswith("=")
            if is_pair and not is_existing_path(word):
                raise InputError(
                    f"{flag[0]} is followed by a word that belongs to no flag. Separate its "
                    "name=value pairs with commas and no spaces, as in model=NAME,api_key=KEY."
                )


def is_on_command_line(context: Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def read_keywords(context: Context) -> dict[str, Any]:
    """Turns a command's flags into the keywords of its Python function."""
    values: dict[str, Any] = {}
    for name, value in context.params.items():
        values[name] = list(value) if isinstance(value, tuple) else value
        if name in FLAGS and FLAGS[name].kind is MERGED_ARGUMENTS:
            values[name] = parse_value(MERGED_ARGUMENTS, values[name], f"--{name}")
    del values["as_json"]
    values.pop("verbose", None)
    if "option" in values:
        pairs, metadata = values.pop("option") or [], values.pop("metadata", None)
        values["options"] = parse_task_options(pairs, metadata)
    return values
