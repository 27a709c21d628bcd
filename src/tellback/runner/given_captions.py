"""The files of captions that `--captions` names, and the captioners that they stand for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from more_itertools import always_iterable

from tellback.captions.earlier import (
    deduplicate_caption_files,
    find_captioner_record,
    find_reply_files,
)
from tellback.runner.checkpoints import Checkpoint, expand_glob, identify_origin
from tellback.runner.selection import Selection, find_selections
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError
from tellback.utils.files.given import save_captions_to_cache


def find_caption_files(given: Any, selections: Sequence[Selection]) -> dict[str, list[Path]]:
    """Returns, by each selection's title, a file for each captioner whose captions were given.
    `given` has files, patterns or folders, either plainly or by the name of a benchmark."""
    if not given:
        return {}
    if not isinstance(given, Mapping):
        reading = {each.benchmark.name for each in selections if _find_captioning(each)}
        if not reading:
            raise InputError("None of these benchmarks reads captions. Leave out --captions.")
        if len(reading) > 1:
            raise InputError(
                "This run has several benchmarks, so say which one the captions are for: "
                "--captions BENCHMARK=PATH."
            )
        given = dict.fromkeys(reading, given)
    return {
        selection.title: _expand_sources(sources, selection)
        for name, sources in given.items()
        for selection in find_selections(selections, name)
    }


def _find_captioning(selection: Selection) -> TaskDefinition | None:
    """Returns the task that would write the selection's captions, if it reads any."""
    return next((task.captioning for task in selection.related_tasks if task.captioning), None)


def _expand_sources(sources: Any, selection: Selection) -> list[Path]:
    """Returns the files of captions that these paths, patterns and run folders hold."""
    files = []
    for source in always_iterable(sources):
        matching = expand_glob(source)
        if matching == []:
            raise InputError(f"--captions {source} matches no file. Check the path.")
        for path in map(user_path, matching or [source]):
            if path.is_dir():
                files += find_reply_files(path, _find_captioning(selection), selection.data_set)
            else:
                files.append(path)
    return deduplicate_caption_files(files)


def list_captioners(files: Mapping[str, Sequence[Path]]) -> list[Checkpoint]:
    """Returns a checkpoint for each captioner behind the files, which are by a selection's title.
    Files for different selections belong to one captioner if they have the same name."""
    captioners: dict[tuple[str, int], Checkpoint] = {}
    for title, paths in files.items():
        names: list[str] = []
        for path in paths:
            captioner = _identify_captioner(path)
            names.append(str(captioner.label).rpartition("/")[2])
            key = names[-1], names.count(names[-1])
            captioner = captioners.get(key, captioner)
            captioners[key] = replace(captioner, captions={**captioner.captions, title: path})
    return list(captioners.values())


def _identify_captioner(path: Path) -> Checkpoint:
    """Returns a checkpoint named after the model that wrote a file, or else after the file."""
    record, absolute = find_captioner_record(path), path.absolute()
    if record and record.model:
        start = Path(record.working_directory or "")
        origin = identify_origin(record.model.name, record.model.args, start)
        return Checkpoint(None, label=record.tested_model, origin=origin)
    label = absolute.parent if path.stem == "captions" else absolute.with_suffix("")
    return Checkpoint(None, label=label.as_posix(), origin=identify_origin(str(absolute), {}))


def save_captions_as_files(captions: Any, benchmarks: Collection[str]) -> Any:
    """Returns the keyword `captions` with each set of captions in memory replaced by a file's path.

    A mapping goes from ids to captions, unless all its keys are in `benchmarks`. A list holds one
    set's rows, or several sets.
    """
    if isinstance(captions, Mapping):
        if not captions and not benchmarks:
            raise InputError("captions is an empty mapping. Give a caption for each id.")
        if all(key in benchmarks for key in captions):
            return {
                name: save_captions_as_files(each, ()) for name, each in captions.items()
            } or None
        return _save_mapping(captions, "captions")
    if isinstance(captions, list | tuple):
        if captions and all(isinstance(row, Mapping) and "id" in row for row in captions):
            return save_captions_to_cache(captions)
        return [
            _save_mapping(source, f"captions-{number}") if isinstance(source, Mapping) else source
            for number, source in enumerate(captions, 1)
        ]
    return captions


def _save_mapping(captions: Mapping[Any, str], name: str) -> Path:
    """Writes an id-to-caption mapping to a file in the cache folder, and returns its path."""
    return save_captions_to_cache(
        ({"id": key, "caption": text} for key, text in captions.items()), name
    )
