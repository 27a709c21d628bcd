"""Flags that several commands share. Those that the harness has keep its spelling."""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from tellback.runner.settings import ADDING_UP, task_options
from tellback.utils.arguments import is_a_path, parse_arguments
from tellback.utils.errors import InputError
from tellback.utils.secrets import note_if_named_a_key

_TAKES_PAIRS = re.compile(r"--\w+_(?:kw)?args\b")
_PAIR = re.compile(r"([\w-]+)=([^\s,;&]+)")


def _text(name: str, description: str, metavar: str = "TEXT") -> Any:
    return Option(name, help=description, metavar=metavar, show_default=False)


Model = Annotated[
    str | None,
    _text(
        "--model",
        "The back end of the model under test, such as vllm-vlm. [default: hf-multimodal]",
    ),
]
ModelArgs = Annotated[
    str | None,
    _text("--model_args", "The model's arguments, as for lm_eval: pretrained=NAME,dtype=float32."),
]
Reader = Annotated[
    str | None,
    _text(
        "--reader",
        "The back end of the reader, a text-only model that answers from captions. [default: hf]",
    ),
]
ReaderArgs = Annotated[
    str | None, _text("--reader_args", "The reader's arguments, such as pretrained=NAME.")
]
ProcessorArgs = Annotated[
    str | None,
    _text(
        "--processor_args", "Settings for the model's processor, such as do_image_splitting=False."
    ),
]
GenKwargs = Annotated[
    list[str] | None,
    _text("--gen_kwargs", "The model's generation settings, such as max_gen_toks=256."),
]
ReaderGenKwargs = Annotated[
    list[str] | None,
    _text("--reader_gen_kwargs", "The reader's generation settings, such as max_gen_toks=16."),
]
BatchSize = Annotated[
    str | None,
    _text(
        "--batch_size",
        "How many images or captions a local model works on at once. [default: auto]",
        "N",
    ),
]
Device = Annotated[
    str | None,
    _text(
        "--device",
        "Where local models run, such as cpu or cuda:1. [default: a GPU if there is one]",
    ),
]
Limit = Annotated[
    float | None,
    _text(
        "--limit",
        "Use a fair sample of N images, clips or charts, with all their questions. A number "
        "below 1 is a share, such as 0.1.",
        "N",
    ),
]
Seed = Annotated[
    int, Option("--seed", help="The seed of random choices, such as those of sampled decoding.")
]
Data = Annotated[
    str | None, _text("--data", "The data, as a file, a folder or a name on the hub.", "PATH")
]
Split = Annotated[str | None, _text("--split", "A split or a domain of the data.")]
TaskOptions = Annotated[
    list[str] | None,
    _text(
        "--option",
        "Set an option that the benchmark's page lists, such as blind=true. May be repeated.",
        "[BENCHMARK.]NAME=VALUE",
    ),
]
Metadata = Annotated[
    str | None, _text("--metadata", 'Task options as for lm_eval: {"tellback": {…}}.', "JSON")
]
OutputFolder = Annotated[Path, _text("--output_path", "The folder to write to.", "DIR")]
OptionalFolder = Annotated[Path | None, _text("--output_path", "A folder to write to.", "DIR")]
Task = Annotated[
    str | None, _text("--task", "A task other than the benchmark's default, such as encqa_cot.")
]
Calibrate = Annotated[
    bool,
    Option(
        "--calibrate",
        help="For a judge, also fit its scores to the human ones, and score that fit on held-out "
        "items. CRAI's fit is on its train split, which is then judged too.",
    ),
]
Calibrator = Annotated[
    Path | None, _text("--calibrator", "A saved fit to apply, in place of a new one.", "FILE")
]
Alpha = Annotated[
    float | None,
    _text(
        "--alpha",
        "The ridge penalty of the calibration. [default: chosen by cross-validation]",
        "A",
    ),
]
Covariate = Annotated[
    str | None,
    _text(
        "--covariate",
        "The column of the data from which the calibration's control predicts, without seeing "
        "any image. [default: version for CRAI]",
    ),
]
IncludePath = Annotated[
    list[Path] | None,
    _text("--include_path", "A folder that holds benchmarks of your own; may be repeated.", "DIR"),
]
Verbose = Annotated[
    bool, Option("--verbose", help="Print every table and note, not only the main ones.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON value and nothing else.")]


def guard_keys(words: Sequence[str]) -> None:
    """Errors quote a word that is out of place, and such a word may hold a key.

    After a space in a list of pairs, the shell makes the rest a word of its own.
    """
    for name, value in _PAIR.findall(" ".join(words).replace("args=", "args ")):
        note_if_named_a_key(name, value)
    flag = None
    for before, word in pairwise(["", *words]):
        if word.startswith("--"):
            flag = _TAKES_PAIRS.match(word)
        elif flag and before != flag[0]:
            is_a_pair = re.match(r"[,;]?[\w-]*=", word) or before.endswith("=")
            if is_a_pair and not is_a_path(word):
                raise InputError(
                    f"{flag[0]} is followed by a word that belongs to no flag. Separate its "
                    "name=value pairs with commas and no spaces, as in model=NAME,api_key=KEY."
                )


def is_typed(context: Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def keywords(context: Context) -> dict[str, Any]:
    """Turns a command's flags into the keywords of its Python function."""
    given: dict[str, Any] = {
        k: list(v) if isinstance(v, tuple) else v for k, v in context.params.items()
    }
    del given["as_json"]
    given.pop("verbose", None)
    for name in given.keys() & ADDING_UP:
        parts = (parse_arguments(text, f"--{name}") for text in given[name] or [])
        given[name] = {key: value for part in parts for key, value in part.items()}
    if "option" in given:
        given["options"] = task_options(given.pop("option") or [], given.pop("metadata", None))
    return given
