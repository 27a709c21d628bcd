"""The folder of each checkpoint in a sweep, which may hold others already."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, count
from pathlib import Path

from tellback.runs.entry import Entry
from tellback.runs.sweep_folder import members
from tellback.tasks.options import user_path

Origin = tuple[str, ...]  # where a model or a file of captions came from


def origin_of(name: str, args: Mapping[str, object], start: Path = Path()) -> Origin:
    path = start / user_path(name)
    where = (str(args.get(key) or "") for key in ("revision", "subfolder", "base_url"))
    return str(path.resolve()) if path.exists() else name, *where


def _origins(entries: Sequence[Entry]) -> Iterator[Origin]:
    for entry in (entry for entry in entries if entry.status == "complete"):
        model = entry.captioner or entry.model
        if (captions := entry.options.get("captions")) and not entry.captioner:
            yield origin_of(captions, {})
        elif model:
            yield origin_of(model.name, model.args, Path(entry.working_directory or ""))


def folder_names(wanted: Sequence[tuple[str, Origin | None]], root: Path | None) -> list[str]:
    """From each one's label and origin. A checkpoint keeps the folder that it has, and takes no
    other's unless the user named it so."""
    held = {name: set(_origins(own)) for name, own in (members(root) if root else {}).items()}
    names = _distinct([label for label, _ in wanted])
    chosen = {index: names[index] for index, (_, origin) in enumerate(wanted) if origin is None}
    for index, (_, origin) in enumerate(wanted):
        own = [name for name in held if origin in held[name] and name not in chosen.values()]
        if own and index not in chosen:
            chosen[index] = names[index] if names[index] in own else own[0]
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
