"""Reads a command's checkpoints from its arguments or a YAML file, and names their folders."""

import glob
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, count, product
from pathlib import Path
from typing import Any

import yaml

from tellback.models.spec import ModelArguments, ModelSpec
from tellback.results.folder import read_sweep_members
from tellback.results.record import TaskRecord
from tellback.tasks.options import user_path
from tellback.utils.arguments import Arguments, parse_arguments
from tellback.utils.errors import InputError, TellbackError, unknown_name_error
from tellback.utils.files.text import read_json, read_yaml
from tellback.utils.names import natural_sort_key, parse_training_step
from tellback.utils.secrets import looks_like_api_key

Origin = tuple[str, ...]  # where a model or a file of captions came from
ModelList = str | Path | Sequence[Mapping[str, Any]] | None  # a file, or its entries
_ENTRY_KEYS = ("name", "model", "model_args", "processor_args", "gen_kwargs")
_TEXT_KEYS = ("name", "model", "pretrained", "revision")


class TextNameLoader(yaml.SafeLoader):
    """A YAML loader that keeps names as text. Otherwise 1.10 would become 1.1, and `no` false."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Builds a YAML mapping in which names stay strings, even if they look like numbers."""
        for key, value in node.value:
            if key.value in _TEXT_KEYS and isinstance(value, yaml.ScalarNode):
                value.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    spec: ModelSpec | None  # None when only a reader runs
    name: str | None = None  # its folder, when there are several
    captions: Mapping[str, Path] = field(default_factory=dict)  # by plan, in a sweep of files
    label: str | None = None  # the path or user-given name that its folder is named after
    origin: Origin | None = None  # None where the user chose its name
    gen_kwargs: Mapping[str, Any] = field(default_factory=dict)  # from its entry in a models file

    @property
    def step(self) -> int | None:
        """The training step. The trainer's state file takes precedence over the folder's name."""
        if self.spec is None or self.spec.in_memory:
            return None
        subfolder = str(self.spec.args.get("subfolder") or "")
        with suppress(InputError, LookupError, TypeError, ValueError):
            state = read_json(user_path(self.spec.name) / subfolder / "trainer_state.json")
            return int(state["global_step"])
        return parse_training_step(f"{subfolder}/{self.spec.args.get('revision') or ''}")


def read_checkpoints(
    shared: ModelArguments,
    model: Any,
    model_args: Arguments | Sequence[Arguments],
    processor_args: Arguments,
    models: ModelList,
) -> tuple[list[Checkpoint], bool]:
    """Returns the checkpoints that the flags give, and whether they make a sweep."""
    backends, arguments = _as_nonempty_list(model), _as_nonempty_list(model_args)
    if len(backends) == len(arguments):
        pairs = list(zip(backends, arguments, strict=True))
    elif len(backends) == 1 or len(arguments) == 1:
        pairs = list(product(backends, arguments))
    else:
        raise InputError("Give --model once, or once for each --model_args.")
    entries = [{"model": backend, "model_args": args} for backend, args in pairs]
    if models is not None:
        if len(pairs) > 1 or arguments[0]:
            raise InputError("--models lists the checkpoints. Leave out --model_args.")
        entries = [{"model": backends[0], **entry} for entry in _read_model_entries(models)]
    expanded = [match for entry in entries for match in _expand_entry(entry)]
    checkpoints = []
    for entry in expanded:
        processor = entry.get("processor_args", processor_args)
        spec = shared.build_model_spec(entry["model"], entry["model_args"], processor)
        label, origin = entry.get("name"), None
        if spec and not label:
            label, origin = spec.name, identify_origin(spec.name, spec.args)
        gen_kwargs = parse_arguments(entry.get("gen_kwargs"), "gen_kwargs")
        checkpoints.append(Checkpoint(spec, label=str(label), origin=origin, gen_kwargs=gen_kwargs))
    return checkpoints, models is not None or len(pairs) > 1 or expanded != entries


def _as_nonempty_list(value: Any) -> list[Any]:
    """Returns a repeatable argument's values as a list, which is [None] if there are none."""
    if isinstance(value, list | tuple):
        return list(value) or [None]
    return [value]


def _expand_entry(entry: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields a model's entry, or a copy for each folder if its path is a glob pattern."""
    args = parse_arguments(entry["model_args"], "--model_args")
    for key in ("pretrained", "peft", "lora_local_path"):
        if (paths := expand_glob(args.get(key))) is None:
            continue
        if not (folders := [path for path in paths if Path(path).is_dir()]):
            raise InputError(f"{key}={args[key]} matches no folder. Check the path.")
        for folder in folders:
            name = f"{entry['name']}-{Path(folder).name}" if entry.get("name") else ""
            yield entry | {"model_args": args | {key: folder}, "name": name}
        return
    yield entry


def expand_glob(pattern: object) -> list[str] | None:
    """Returns the matching paths in natural order, or None if this is not a glob pattern."""
    if not (isinstance(pattern, str) and glob.has_magic(pattern)) or user_path(pattern).exists():
        return None
    return sorted(glob.glob(str(user_path(pattern))), key=natural_sort_key)  # noqa: PTH207 (may be absolute)


def _read_model_entries(models: ModelList) -> list[dict[str, Any]]:
    """Returns the validated entries of --models, which is a YAML file or a list."""
    source, entries = "`models`", models
    if isinstance(models, str | Path):
        source, entries = str(models), read_yaml(user_path(models), TextNameLoader)
    entries = entries.get("models") if isinstance(entries, dict) else entries
    if not (isinstance(entries, list) and entries):
        raise InputError(f"{source}: lists no models. Write a list whose entries have model_args.")
    for number, entry in enumerate(entries, 1):
        where = f"{source}, entry {number}:"
        if isinstance(entry, dict) and (unknown := entry.keys() - _ENTRY_KEYS):
            raise unknown_name_error(f"key in {where}", unknown.pop(), _ENTRY_KEYS)
        if not isinstance(entry, dict) or not isinstance(entry.get("model_args"), str | dict):
            raise InputError(
                f"{where} has no model_args. Add a line such as model_args: pretrained=NAME."
            )
        if looks_like_api_key(str(entry.get("model"))):
            raise InputError(f"{where} `model` seems to hold a key. Put it under model_args.")
        for key in ("gen_kwargs", "processor_args"):
            if not isinstance(entry.get(key), str | dict | None):
                raise InputError(f"{where} {key} must be a mapping.")
    return entries


def assign_folder_names(checkpoints: Sequence[Checkpoint], root: Path | None) -> list[Checkpoint]:
    """Returns copies of the checkpoints, each with the name of its folder in the sweep `root`."""
    members = read_sweep_members(root) if root else {}
    labels = [str(checkpoint.label) for checkpoint in checkpoints]
    # A checkpoint that was moved or copied under the same name keeps its folder.
    origins = [
        None if _has_answered(checkpoint.spec, members.get(name, [])) else checkpoint.origin
        for checkpoint, name in zip(checkpoints, _make_distinct_names(labels), strict=True)
    ]
    names = choose_folder_names(list(zip(labels, origins, strict=True)), root)
    return [replace(each, name=name) for each, name in zip(checkpoints, names, strict=True)]


def _has_answered(spec: ModelSpec | None, records: Sequence[TaskRecord]) -> bool:
    """Returns whether any of the records came from a model with the same files as `spec`."""
    with suppress(TellbackError):  # a damaged checkpoint is reported when it is validated
        if spec and spec.has_files:
            return any(record.provenance.model == spec.identity for record in records)
    return False


def identify_origin(name: str, args: Mapping[str, object], start: Path = Path()) -> Origin:
    """Returns a model's absolute path or hub name, with its revision, subfolder and server."""
    path = start / user_path(name)
    details = (str(args.get(key) or "") for key in ("revision", "subfolder", "base_url"))
    return str(path.resolve()) if path.exists() else name, *details


def _list_origins(records: Sequence[TaskRecord]) -> Iterator[Origin]:
    """Yields the origin of the model or the captions file behind each complete record."""
    for record in (record for record in records if record.status == "complete"):
        if (captions := record.options.get("captions")) and not record.captioner:
            yield identify_origin(captions, {})
        elif model := record.captioner or record.model:
            yield identify_origin(model.name, model.args, Path(record.working_directory or ""))


def choose_folder_names(
    wanted: Sequence[tuple[str, Origin | None]], root: Path | None
) -> list[str]:
    """Chooses a folder name for each label and origin. A checkpoint keeps its existing folder, and
    takes over another's only if its origin is None, as when the user gave it that name."""
    members = read_sweep_members(root) if root else {}
    owners = {name: set(_list_origins(records)) for name, records in members.items()}
    names = _make_distinct_names([label for label, _ in wanted])
    chosen = {index: names[index] for index, (_, origin) in enumerate(wanted) if origin is None}
    for index, (_, origin) in enumerate(wanted):
        existing = [n for n in owners if origin in owners[n] and n not in chosen.values()]
        if existing and index not in chosen:
            chosen[index] = names[index] if names[index] in existing else existing[0]
    occupied = [name for name, origins in owners.items() if origins]
    for index, (label, _) in enumerate(wanted):
        taken = {name.lower() for name in [*occupied, *chosen.values()]}
        numbered = (f"{names[index]}-{number}" for number in count(2))
        candidates = chain([names[index], _make_folder_name(label, parts=2)], numbered)
        chosen.setdefault(index, next(name for name in candidates if name.lower() not in taken))
    return [chosen[index] for index in range(len(wanted))]


def _make_folder_name(label: str, parts: int) -> str:
    """Joins the last `parts` components of a path-like label into a safe folder name."""
    safe = [re.sub(r"[^\w.+-]+", "_", part).strip(".") for part in label.split("/") if part]
    return "__".join(safe[-parts:]) or "model"


def _make_distinct_names(labels: Sequence[str]) -> list[str]:
    """Makes folder names from the labels' last one or two components, and numbers any repeats."""
    for parts in (1, 2):
        names = [_make_folder_name(label, parts) for label in labels]
        counts = Counter(name.lower() for name in names)
        if len(counts) == len(names):
            return names
    return [f"{name}-{n}" if counts[name.lower()] > 1 else name for n, name in enumerate(names, 1)]
