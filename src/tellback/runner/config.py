"""A run's settings as a YAML file: what `--config` reads, and what every run folder keeps."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from more_itertools import all_equal, always_iterable
from pydantic import TypeAdapter, ValidationError

from tellback.models.record import IN_MEMORY
from tellback.results.folder import CONFIG_HEADING, find_config_path
from tellback.runner import flag_kinds
from tellback.runner.checkpoints import Checkpoint, TextNameLoader
from tellback.runner.flag_kinds import Kind, parse_task_options, parse_value
from tellback.runner.settings import FLAGS, RunSettings, split_names
from tellback.tasks.options import list_option_namespaces, user_path
from tellback.utils.arguments import is_existing_path, parse_arguments
from tellback.utils.errors import InputError, unknown_name_error
from tellback.utils.files.text import read_yaml
from tellback.utils.secrets import HIDDEN, looks_like_api_key, sanitize_arguments, wrap_secrets

Keywords = dict[str, Any]  # of `tellback.run`
# Each key of a config file, with its keyword and its kind.
_KEYS: dict[str, tuple[str, Kind]] = {
    "benchmarks": ("benchmark", flag_kinds.NAMES),
    "option": ("option", flag_kinds.OPTIONS),
    "options": ("options", flag_kinds.OPTIONS),
    "metadata": ("metadata", flag_kinds.ARGUMENTS),
    "verbose": ("verbose", flag_kinds.SWITCH),
    "json": ("as_json", flag_kinds.SWITCH),
} | {
    spelling.removeprefix("--"): (name, flag.kind)
    for name, flag in FLAGS.items()
    if name != "config"
    for spelling in [name, *flag.list_spellings(name)]
}
_PER_BENCHMARK = ["options", *(name for name, flag in FLAGS.items() if flag.kind.is_per_benchmark)]
_PER_CHECKPOINT = ("model", "model_args", "models", "processor_args")
_WHERE_KEYS_GO = "Put it under model_args or reader_args as api_key, or use api_key_env there."


def merge_with_config(path: str | Path, flags: Keywords) -> Keywords:
    """Returns a config file's settings, overridden by `flags`. Generation settings, options and
    values for each benchmark are overridden name by name."""
    settings = _read_config(user_path(path))
    if isinstance(settings.get("models"), list):
        settings = _lift_shared_settings(settings, flags, path)
    if "models" in flags or "model_args" in flags:
        settings = {k: v for k, v in settings.items() if k not in ("models", "model_args")}
    if "benchmark" in flags:  # what the file says of other benchmarks no longer applies
        dropped = set(split_names(settings.get("benchmark"))) - set(split_names(flags["benchmark"]))
        for name in _PER_BENCHMARK:
            if isinstance(settings.get(name), dict):
                settings[name] = {k: v for k, v in settings[name].items() if k not in dropped}
    for name, value in flags.items():
        if name in FLAGS and FLAGS[name].kind is flag_kinds.MERGED_ARGUMENTS:
            settings[name] = _merge(settings.get(name), parse_arguments(value, f"--{name}"))
        elif name in _PER_BENCHMARK:
            settings[name] = _merge(settings.get(name), value)
        else:
            settings[name] = value
    # A plain --option also overrides what the file says under a benchmark's name.
    options, plain = settings.get("options") or {}, flags.get("options") or {}
    for benchmark in list_option_namespaces(options):
        overridden = plain.keys() - plain.get(benchmark, {}).keys()
        options[benchmark] = {k: v for k, v in options[benchmark].items() if k not in overridden}
    return settings


def _lift_shared_settings(settings: Keywords, flags: Keywords, path: str | Path) -> Keywords:
    """Moves a backend or processor settings that all entries of `models` share to the top level,
    where they apply to new checkpoints too, and where a flag can override them. Raises if flags
    name new checkpoints and the entries disagree on their processor settings."""
    entries = [dict(entry) for entry in settings["models"]]
    lifted = settings | {"models": entries}
    has_new_checkpoints = "models" in flags or "model_args" in flags
    for name in ("model", "processor_args", "gen_kwargs"):
        values = [entry.get(name, settings.get(name)) for entry in entries]
        if name == "gen_kwargs":  # an entry's own override the flag, so they stay with the entry
            if has_new_checkpoints and values and all_equal(values):
                own = parse_arguments(values[0], name)
                lifted[name] = _merge(settings.get(name), own)
        elif values and all_equal(values) and not _holds_an_api_key(values[0]):
            lifted[name] = values[0]
            for entry in entries:
                entry.pop(name, None)
        elif name == "processor_args" and "model_args" in flags and name not in flags:
            raise InputError(
                f"{path}: its checkpoints have different processor_args, so it is not clear which "
                "the new checkpoint should get. Add --processor_args, or '{}' for none."
            )
    return lifted


def _merge(old: object, new: object) -> Any:
    """Returns `new`, with those keys of `old` that it lacks if both are mappings, at any depth."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    return {**old, **{name: _merge(old.get(name), value) for name, value in new.items()}}


def _read_config(path: Path) -> Keywords:
    """Parses and validates a config file."""
    written = read_yaml(path, TextNameLoader)
    if not isinstance(written, dict):
        raise InputError(f"{path}: holds no settings. Write lines such as benchmarks: [encqa].")
    settings: Keywords = {}
    for spelling, value in written.items():
        if _holds_an_api_key(spelling):
            raise InputError(f"{path}: the name of a setting seems to hold a key. {_WHERE_KEYS_GO}")
        key = str(spelling).removeprefix("--")
        if key not in _KEYS:
            raise unknown_name_error(f"key in {path}:", key, _KEYS)
        if value is None:
            continue
        name, kind = _KEYS[key]
        try:
            TypeAdapter(kind.file_type).validate_python(value, strict=True)
        except ValidationError:
            # The value is not quoted, since it may be an API key in the wrong place.
            raise InputError(f"{path}: `{key}` must be {kind.description}.") from None
        # Arguments hide their own keys, and a new folder may be named by a hash.
        may_hold_keys = (kind.is_arguments and name in FLAGS) or name in ("models", "output_path")
        if not may_hold_keys and _holds_an_api_key(value):
            raise InputError(f"{path}: `{key}` seems to hold a key. {_WHERE_KEYS_GO}")
        settings[name] = not value if key.startswith("no_") else parse_value(kind, value, key)
    options = parse_task_options([], settings.pop("metadata", None))
    for name in ("options", "option"):
        given = settings.pop(name, {})
        options = _merge(options, parse_task_options([given] if isinstance(given, str) else given))
    return settings | {"options": options}


def _holds_an_api_key(value: object) -> bool:
    """Returns whether any text in a value looks like an API key, which later errors would quote."""
    if isinstance(value, Mapping):
        return any(_holds_an_api_key([name, entry]) for name, entry in value.items())
    if isinstance(value, list):
        return any(map(_holds_an_api_key, value))
    return isinstance(value, str) and looks_like_api_key(value) and not is_existing_path(value)


def format_config(
    settings: RunSettings, checkpoints: Sequence[Checkpoint], sweep: Path | None = None
) -> str:
    """Returns the text of a config file with every setting and checkpoint, and without API keys.
    For the folder of a `sweep`, it also lists the rows that earlier commands put there."""
    kept: Keywords = {"benchmarks": split_names(settings.benchmark)}
    entries = [_describe_checkpoint(checkpoint) for checkpoint in checkpoints if checkpoint.spec]
    if entries:
        kept |= {"models": entries} if checkpoints[0].name else entries[0]
    for name, flag in FLAGS.items():
        if flag.is_recorded and name not in _PER_CHECKPOINT:
            kept[name] = _format_setting(name, getattr(settings, name))
    kept["option"] = wrap_secrets(settings.options or {})
    plain = {name: _to_plain(value) for name, value in kept.items() if value not in (None, {}, [])}
    if sweep:
        plain |= _list_all_rows(plain, sweep)
    return f"{CONFIG_HEADING}\n{yaml.safe_dump(plain, sort_keys=False, allow_unicode=True)}"


def _format_setting(name: str, value: Any) -> object:
    """Returns a setting's value as a config file keeps it, without API keys or live objects."""
    if FLAGS[name].kind.is_arguments:
        return _drop_api_keys(parse_arguments(value, f"--{name}"))
    if isinstance(value, str):
        return wrap_secrets({name: value})[name]
    if name in ("reader", "checker") and value is not None:
        return IN_MEMORY
    if name == "limit" and value and value >= 1:
        return int(value)
    if name == "workers" and not isinstance(value, int):
        return None
    return value


def _list_all_rows(new: Keywords, sweep: Path) -> Keywords:
    """Returns the setting `models`, or else `captions`, with the rows of the sweep's present config
    file followed by those of the `new` settings."""
    old: Any = None
    with suppress(InputError):
        if find_config_path(sweep).exists():
            old = read_yaml(find_config_path(sweep), TextNameLoader)
    if not isinstance(old, dict):
        return {}
    if "models" in new:
        entries = [entry for entry in old.get("models", []) if isinstance(entry, dict)]
        present = [entry for entry in entries if (sweep / str(entry.get("name"))).is_dir()]
        return {"models": list({e["name"]: e for e in [*present, *new["models"]]}.values())}
    if "models" in old or old.get("benchmarks") != new["benchmarks"]:
        return {}
    return {"captions": _join_captions(old.get("captions"), new["captions"])}


def _join_captions(old: Any, new: Any) -> Any:
    """Returns the sources in both values of the setting `captions`, each once."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: _join_captions(old.get(name), new.get(name)) for name in old | new}
    if isinstance(old, dict) or isinstance(new, dict):
        return new
    return list(dict.fromkeys([*always_iterable(old), *always_iterable(new)]))


def _describe_checkpoint(checkpoint: Checkpoint) -> Keywords:
    """Returns a checkpoint's entry for the setting `models`, without API keys."""
    spec = checkpoint.spec
    assert spec
    entry = {
        "name": checkpoint.name,
        "model": IN_MEMORY if spec.in_memory else spec.backend,
        "model_args": _drop_api_keys(spec.args),
        "processor_args": dict(spec.processor_args),
        "gen_kwargs": _drop_api_keys(checkpoint.gen_kwargs),
    }
    return {name: value for name, value in entry.items() if value}


def _drop_api_keys(arguments: Mapping[str, Any]) -> Keywords:
    """Returns the arguments without those that hold an API key."""
    return {name: value for name, value in sanitize_arguments(arguments).items() if value != HIDDEN}


def _to_plain(value: object) -> object:
    """Returns the value with every path or other object in it turned into a string."""
    if isinstance(value, Mapping):
        return {str(name): _to_plain(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_plain, value))
    return value if value is None or type(value) in (bool, int, float) else str(value)
