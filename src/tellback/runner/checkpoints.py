"""The models under test in one command: repeated arguments, or a YAML file."""

import glob
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, count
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
Models = str | Path | Sequence[Mapping[str, Any]] | None  # a file, or its entries
_KEYS = ("name", "model", "model_args", "processor_args", "gen_kwargs")
_NAMES = ("name", "model", "pretrained", "revision")


class NamesAsTyped(yaml.SafeLoader):
    """YAML would read the name 1.10 as the number 1.1, and `no` as false."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, value in node.value:
            if key.value in _NAMES and isinstance(value, yaml.ScalarNode):
                value.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    spec: ModelSpec | None  # None when only a reader runs
    name: str | None = None  # its folder, when there are several
    captions: Mapping[str, Path] = field(default_factory=dict)  # by plan, in a sweep of files
    label: str | None = None  # what its folder is named after: a path, or a name that was chosen
    origin: Origin | None = None  # None where the user chose its name
    gen_kwargs: Mapping[str, Any] = field(default_factory=dict)  # from its entry in a models file

    @property
    def step(self) -> int | None:
        """The training step. The trainer's state file takes precedence over the folder's name."""
        if self.spec is None or self.spec.in_memory:
            return None
        subfolder, revision = (
            str(self.spec.args.get(key) or "") for key in ("subfolder", "revision")
        )
        with suppress(InputError, LookupError, TypeError, ValueError):
            state = read_json(user_path(self.spec.name) / subfolder / "trainer_state.json")
            return int(state["global_step"])
        return parse_training_step(f"{subfolder}/{revision}")


def read_checkpoints(
    shared: ModelArguments,
    model: Any,
    model_args: Arguments | Sequence[Arguments],
    processor_args: Arguments,
    listing: Models,
) -> tuple[list[Checkpoint], bool]:
    """Returns the checkpoints, and whether they make a sweep."""
    backends = list(model) if isinstance(model, list | tuple) else [model]
    arguments: list[Any] = (
        list(model_args) if isinstance(model_args, list | tuple) else [model_args]
    )
    backends, arguments = backends or [None], arguments or [None]
    count = max(len(backends), len(arguments))
    if {len(backends), len(arguments)} - {1, count}:
        raise InputError("Give --model once, or once for each --model_args.")
    entries: list[Mapping[str, Any]] = [
        {"model": backends[i % len(backends)], "model_args": arguments[i % len(arguments)]}
        for i in range(count)
    ]
    if listing is not None:
        if count > 1 or arguments[0]:
            raise InputError("--models lists the checkpoints. Leave out --model_args.")
        entries = [{"model": backends[0], **entry} for entry in _listed(listing)]
    expanded = [match for entry in entries for match in _matching(entry)]
    is_sweep, entries = listing is not None or count > 1 or expanded != entries, expanded
    found = [
        shared.build_model_spec(
            e["model"], e["model_args"], e.get("processor_args", processor_args)
        )
        for e in entries
    ]
    return [
        Checkpoint(
            spec,
            label=str(entry.get("name") or (spec and spec.name)),
            origin=identify_origin(spec.name, spec.args)
            if spec and not entry.get("name")
            else None,
            gen_kwargs=parse_arguments(entry.get("gen_kwargs"), "gen_kwargs"),
        )
        for entry, spec in zip(entries, found, strict=True)
    ], is_sweep


def _matching(entry: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """An entry for each folder that a pattern such as `out/checkpoint-*` matches, in step order."""
    args = parse_arguments(entry["model_args"], "--model_args")
    for key in ("pretrained", "peft", "lora_local_path"):
        pattern = args.get(key)
        if (found := expand_glob(pattern)) is None:
            continue
        if not (folders := [path for path in found if Path(path).is_dir()]):
            raise InputError(f"{key}={pattern} matches no folder. Check the path.")
        prefix = f"{entry['name']}-" if entry.get("name") else ""
        return [
            {
                **entry,
                "model_args": args | {key: folder},
                "name": prefix and prefix + Path(folder).name,
            }
            for folder in folders
        ]
    return [entry]


def expand_glob(pattern: object) -> list[str] | None:
    """Returns the matching paths in natural order, or None if this is not a glob pattern."""
    if not (isinstance(pattern, str) and glob.has_magic(pattern)) or user_path(pattern).exists():
        return None
    return sorted(glob.glob(str(user_path(pattern))), key=natural_sort_key)  # noqa: PTH207 (may be absolute)


def _listed(listing: Models) -> list[dict[str, Any]]:
    path, entries = "`models`", listing
    if isinstance(listing, str | Path):
        path, entries = str(listing), read_yaml(user_path(listing), NamesAsTyped)
    entries = entries.get("models") if isinstance(entries, dict) else entries
    if not (isinstance(entries, list) and entries):
        raise InputError(f"{path}: lists no models. Write a list whose entries have model_args.")
    for number, entry in enumerate(entries, 1):
        for key in entry.keys() - set(_KEYS) if isinstance(entry, dict) else []:
            raise unknown_name_error(f"key in {path}, entry {number}:", key, _KEYS)
        if not isinstance(entry, dict) or not isinstance(entry.get("model_args"), str | dict):
            raise InputError(
                f"{path}, entry {number}: has no model_args. Add a line such as model_args: "
                "pretrained=NAME."
            )
        if looks_like_api_key(str(entry.get("model"))):
            raise InputError(
                f"{path}, entry {number}: `model` seems to hold a key. Put it under model_args."
            )
        for key in ("gen_kwargs", "processor_args"):
            if not isinstance(entry.get(key), str | dict | None):
                raise InputError(f"{path}, entry {number}: {key} must be a mapping.")
    return entries


def assign_folder_names(checkpoints: Sequence[Checkpoint], root: Path | None) -> list[Checkpoint]:
    wanted = [(str(checkpoint.label), checkpoint.origin) for checkpoint in checkpoints]
    named = zip(
        checkpoints, choose_folder_names(_as_before(wanted, checkpoints, root), root), strict=True
    )
    return [replace(checkpoint, name=name) for checkpoint, name in named]


def _as_before(
    wanted: Sequence[tuple[str, Origin | None]],
    checkpoints: Sequence[Checkpoint],
    root: Path | None,
) -> list[tuple[str, Origin | None]]:
    """A checkpoint that has been moved or copied under its name goes on in its folder."""
    members, found = read_sweep_members(root) if root else {}, list(wanted)
    for index, name in enumerate(_distinct([label for label, _ in wanted])):
        spec, records = checkpoints[index].spec, members.get(name, [])
        with suppress(TellbackError):  # which its own check will raise
            if (
                spec
                and spec.has_files
                and any(r.provenance.model == spec.identity for r in records)
            ):
                found[index] = wanted[index][0], None
    return found


def identify_origin(name: str, args: Mapping[str, object], start: Path = Path()) -> Origin:
    path = start / user_path(name)
    where = (str(args.get(key) or "") for key in ("revision", "subfolder", "base_url"))
    return str(path.resolve()) if path.exists() else name, *where


def _origins(records: Sequence[TaskRecord]) -> Iterator[Origin]:
    for record in (record for record in records if record.status == "complete"):
        model = record.captioner or record.model
        if (captions := record.options.get("captions")) and not record.captioner:
            yield identify_origin(captions, {})
        elif model:
            yield identify_origin(model.name, model.args, Path(record.working_directory or ""))


def choose_folder_names(
    wanted: Sequence[tuple[str, Origin | None]], root: Path | None
) -> list[str]:
    """Chooses a folder name for each label and origin. A checkpoint keeps its existing folder, and
    takes over another's only if the user gave it that name."""
    members = read_sweep_members(root) if root else {}
    held = {name: set(_origins(records)) for name, records in members.items()}
    names = _distinct([label for label, _ in wanted])
    chosen = {index: names[index] for index, (_, origin) in enumerate(wanted) if origin is None}
    for index, (_, origin) in enumerate(wanted):
        existing = [name for name in held if origin in held[name] and name not in chosen.values()]
        if existing and index not in chosen:
            chosen[index] = names[index] if names[index] in existing else existing[0]
    for index, (label, _) in enumerate(wanted):
        taken = {name.lower() for name in chain(filter(held.get, held), chosen.values())}
        numbered = (f"{names[index]}-{number}" for number in count(2))
        candidates = chain([names[index], _last_parts(label, 2)], numbered)
        chosen.setdefault(index, next(name for name in candidates if name.lower() not in taken))
    return [chosen[index] for index in range(len(wanted))]


def _last_parts(label: str, parts: int) -> str:
    plain = [re.sub(r"[^\w.+-]+", "_", part).strip(".") for part in label.split("/") if part]
    return "__".join(plain[-parts:]) or "model"


def _distinct(labels: Sequence[str]) -> list[str]:
    """The last part of each label, or more of it, or a number, until they differ."""
    for parts in (1, 2):
        folders = [_last_parts(label, parts) for label in labels]
        if len({folder.lower() for folder in folders}) == len(folders):
            return folders
    repeats = Counter(folder.lower() for folder in folders)
    return [f"{f}-{n}" if repeats[f.lower()] > 1 else f for n, f in enumerate(folders, 1)]
