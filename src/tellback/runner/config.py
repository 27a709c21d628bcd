"""A run's settings as a YAML file: what `--config` reads, and what every run folder keeps."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from more_itertools import always_iterable
from pydantic import TypeAdapter, ValidationError

from tellback.models.record import IN_MEMORY
from tellback.results.folder import CONFIG_HEADING
from tellback.runner.checkpoints import Checkpoint, NamesAsTyped
from tellback.runner.settings import (
    ADDING_UP,
    ARGUMENTS,
    BY_BENCHMARK,
    RunSettings,
    by_benchmark,
    names_in,
    per_benchmark,
    task_options,
)
from tellback.tasks.options import addressed, user_path
from tellback.utils.arguments import is_a_path, parse_arguments
from tellback.utils.errors import InputError, unknown
from tellback.utils.files.text import read_yaml
from tellback.utils.secrets import HIDDEN, held, looks_like_a_key, recorded

Keywords = dict[str, Any]  # of `tellback.run`
_Text = str | int | float
_Pairs = str | dict[str, Any]
_Each = _Text | list[_Text] | dict[str, _Text | list[_Text]]
_TYPES: dict[str, tuple[Any, str]] = {
    name: (kind, wanted)
    for names, kind, wanted in [
        ("benchmarks model task include_path", str | list[str], "a name or a list"),
        ("reader checker device output_path covariate calibrator ray_address", str, "text"),
        (" ".join(["model_args", *ADDING_UP]), _Pairs | list[_Pairs], "a mapping"),
        ("reader_args processor_args metadata", _Pairs, "a mapping"),
        ("checker_args checker_processor_args", _Pairs, "a mapping"),
        ("option options", _Pairs | list[str], "a mapping"),
        ("models", str | list[dict[str, Any]], "a file or a list of entries"),
        ("captions data split", _Each, "a value, or one for each benchmark"),
        ("batch_size", int | str, "a number or auto"),
        ("limit alpha", int | float, "a number"),
        ("seed workers", int, "a whole number"),
        ("calibrate stock race dry_run log_samples verbose json", bool, "true or false"),
        (
            "chat_template apply_chat_template no_chat_template report no_report",
            bool,
            "true or false",
        ),
    ]
    for name in names.split()
}
_SPELLINGS = {"benchmarks": "benchmark", "apply_chat_template": "chat_template", "json": "as_json"}
_NOT_KEPT = ("benchmark", "dry_run", "wandb_args", "log_samples", "options")
# Arguments hide their own keys, and a new folder may be named by a hash.
_MAY_HOLD_KEYS = (*ARGUMENTS, "wandb_args", "models", "output_path")
_WHERE_KEYS_GO = "Put it under model_args or reader_args as api_key, or use api_key_env there."
_OF_A_CHECKPOINT = ("model", "model_args", "models", "processor_args")


def with_config(path: str | Path, flags: Keywords) -> Keywords:
    """The file's settings with the flags over them. Those that are mappings merge by name."""
    settings = _read(user_path(path))
    if "models" in flags or "model_args" in flags:
        entries = settings["models"] if isinstance(settings.get("models"), list) else []
        if len(backends := {str(entry["model"]) for entry in entries if "model" in entry}) == 1:
            settings.setdefault("model", backends.pop())  # a kept file has it only in its entries
        settings = {k: v for k, v in settings.items() if k not in ("models", "model_args")}
    if "benchmark" in flags:  # what the file says of other benchmarks no longer applies
        gone = set(names_in(settings.get("benchmark"))) - set(names_in(flags["benchmark"]))
        for name in (n for n in (*BY_BENCHMARK, "options") if isinstance(settings.get(n), dict)):
            settings[name] = {k: v for k, v in settings[name].items() if k not in gone}
    for name, value in flags.items():
        value = parse_arguments(value, f"--{name}") if name in ADDING_UP else value
        is_merged = name in (*ADDING_UP, *BY_BENCHMARK, "options")
        settings[name] = _merged(settings.get(name), value) if is_merged else value
    # A plain --option also overrides what the file says under a benchmark's name.
    options, plain = settings.get("options") or {}, flags.get("options") or {}
    for benchmark in addressed(options):
        outdone = plain.keys() - plain.get(benchmark, {}).keys()
        options[benchmark] = {k: v for k, v in options[benchmark].items() if k not in outdone}
    return settings


def _merged(old: object, new: object) -> object:
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    return {**old, **{name: _merged(old.get(name), value) for name, value in new.items()}}


def _read(path: Path) -> Keywords:
    written = read_yaml(path, NamesAsTyped)
    if not isinstance(written, dict):
        raise InputError(f"{path}: holds no settings. Write lines such as benchmarks: [encqa].")
    settings: Keywords = {}
    for key, value in written.items():
        if _holds_a_key(key):
            raise InputError(f"{path}: the name of a setting seems to hold a key. {_WHERE_KEYS_GO}")
        if (name := str(key).removeprefix("--")) not in _TYPES:
            raise unknown(f"key in {path}:", name, _TYPES)
        if value is None:
            continue
        kind, wanted = _TYPES[name]
        try:
            TypeAdapter(kind).validate_python(value, strict=True)
        except ValidationError:
            # The value is not quoted, since it may be a key in the wrong place.
            raise InputError(f"{path}: `{name}` must be {wanted}.") from None
        if name not in _MAY_HOLD_KEYS and _holds_a_key(value):
            raise InputError(f"{path}: `{name}` seems to hold a key. {_WHERE_KEYS_GO}")
        if name.startswith("no_"):
            name, value = name.removeprefix("no_"), not value
        settings[_SPELLINGS.get(name, name)] = _as_a_keyword(name, value)
    options = task_options([], settings.pop("metadata", None))
    for name in ("options", "option"):
        options = _merged(options, settings.pop(name, {}))  # type: ignore[assignment]
    return settings | {"options": options}


def _holds_a_key(value: object) -> bool:
    """Later errors quote a value that is no back end, device or file, so a key must stop here."""
    if isinstance(value, Mapping):
        return any(_holds_a_key([name, entry]) for name, entry in value.items())
    if isinstance(value, list):
        return any(map(_holds_a_key, value))
    return isinstance(value, str) and looks_like_a_key(value) and not is_a_path(value)


def _as_a_keyword(name: str, value: Any) -> Any:
    if name in ADDING_UP:
        parts = value if isinstance(value, list) else [value]
        return {k: v for part in parts for k, v in parse_arguments(part, name).items()}
    if name in ("option", "options"):
        return task_options(value if isinstance(value, dict) else always_iterable(value), None)
    if name in BY_BENCHMARK and isinstance(value, dict):
        return {benchmark: _as_a_keyword(name, own) for benchmark, own in value.items()}
    if name in BY_BENCHMARK:  # YAML would make a number of a name such as 2024
        texts = list(map(str, always_iterable(value)))
        return by_benchmark(texts, name) if name == "captions" else per_benchmark(texts, name)
    return value


def config_text(settings: RunSettings, checkpoints: Sequence[Checkpoint]) -> str:
    """Every setting, without any key, and with each checkpoint written out."""
    kept: Keywords = {"benchmarks": names_in(settings.benchmark)}
    entries = [_entry(checkpoint) for checkpoint in checkpoints if checkpoint.spec]
    if entries:
        kept |= {"models": entries} if checkpoints[0].name else entries[0]
    for name in (f.name for f in fields(settings) if f.name not in _NOT_KEPT + _OF_A_CHECKPOINT):
        value = getattr(settings, name)
        if name in ARGUMENTS:
            value = _without_keys(parse_arguments(value, f"--{name}"))
        elif name in ("reader", "checker") and not isinstance(value, str | None):
            value = IN_MEMORY
        elif name == "limit" and value and value >= 1:
            value = int(value)
        elif name == "workers" and not isinstance(value, int):
            value = None
        kept[name] = held({name: value})[name] if isinstance(value, str) else value
    kept["option"] = held(settings.options or {})
    plain = {name: _plain(value) for name, value in kept.items() if value not in (None, {}, [])}
    return f"{CONFIG_HEADING}\n{yaml.safe_dump(plain, sort_keys=False, allow_unicode=True)}"


def _entry(checkpoint: Checkpoint) -> Keywords:
    spec = checkpoint.spec
    assert spec
    entry = {
        "name": checkpoint.name,
        "model": IN_MEMORY if spec.in_memory else spec.backend,
        "model_args": _without_keys(spec.args),
        "processor_args": dict(spec.processor_args),
        "gen_kwargs": _without_keys(checkpoint.gen_kwargs),
    }
    return {name: value for name, value in entry.items() if value}


def _without_keys(arguments: Mapping[str, Any]) -> Keywords:
    return {name: value for name, value in recorded(arguments).items() if value != HIDDEN}


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(name): _plain(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if value is None or type(value) in (bool, int, float) else str(value)
