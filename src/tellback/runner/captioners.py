"""The captioners behind `--captions`, of which several make a sweep."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from more_itertools import always_iterable

from tellback.captions.earlier import distinct, load_earlier, replies_in
from tellback.runner.checkpoints import Checkpoint, matches, origin_of
from tellback.runner.selection import Selection
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError
from tellback.utils.files.given import Rows, captions_file, rows_file

Sources = str | Path | Sequence[str | Path]
GivenCaptions = Sources | Mapping[str, Sources] | None


def caption_files(given: GivenCaptions, selections: Sequence[Selection]) -> dict[str, list[Path]]:
    """By benchmark: a file for each captioner that the files, patterns and folders hold."""
    reading = {
        selection.benchmark.name: task
        for selection in selections
        for name in [*selection.tasks, *selection.benchmark.tasks][::-1]
        if (task := selection.benchmark.task(name).captioning)
    }
    if not given:
        return {}
    if not isinstance(given, Mapping):
        if not reading:
            raise InputError("None of these benchmarks reads captions. Leave out --captions.")
        if len(reading) > 1:
            raise InputError(
                "This run has several benchmarks, so say which one the captions are for: "
                "--captions BENCHMARK=PATH."
            )
        given = dict.fromkeys(reading, given)
    return {name: _files(sources, reading.get(name)) for name, sources in given.items()}


def _files(sources: Sources, task: TaskDefinition | None) -> list[Path]:
    files = []
    for source in always_iterable(sources):
        if (found := matches(source)) == []:
            raise InputError(f"--captions {source} matches no file. Check the path.")
        for path in map(user_path, found or [source]):
            files += replies_in(path, task) if path.is_dir() else [path]
    return distinct(files)


def captioners(files: Mapping[str, Sequence[Path]]) -> list[Checkpoint]:
    """Files for different benchmarks belong to one captioner if they have the same name."""
    found: dict[tuple[str, int], Checkpoint] = {}
    for benchmark, paths in files.items():
        names: list[str] = []
        for path in paths:
            new = _captioner(path)
            names.append(name := str(new.label).rpartition("/")[2])
            known = found.get(key := (name, names.count(name)), new)
            found[key] = replace(known, captions={**known.captions, benchmark: path})
    return list(found.values())


def _captioner(path: Path) -> Checkpoint:
    made_by, whole = load_earlier(path).record, path.absolute()
    if made_by and made_by.model:
        origin = origin_of(
            made_by.model.name, made_by.model.args, Path(made_by.working_directory or "")
        )
        return Checkpoint(None, label=made_by.tested_model, origin=origin)
    label = whole.parent if path.stem == "captions" else whole.with_suffix("")
    return Checkpoint(None, label=label.as_posix(), origin=origin_of(str(whole), {}))


Data = str | Path | Rows | Mapping[str, str | Path | Rows] | None
_Captions = str | Path | Mapping[str, str] | Sequence[str | Path | Mapping[str, Any]]
Captions = _Captions | Mapping[str, _Captions] | None


def data_as_files(data: Any) -> Any:
    if isinstance(data, Mapping):
        if data.keys() & {"id", "question", "questions"}:
            raise InputError("data is a single row. Put it in a list, as in data=[row].")
        return {benchmark: data_as_files(own) for benchmark, own in data.items()}
    return data if isinstance(data, str | Path | None) else rows_file(data)


def captions_as_files(captions: Any, benchmarks: Collection[str]) -> Any:
    """A mapping goes from ids to captions, unless all its keys name benchmarks or tasks. A list
    holds one set's rows, or several sets."""
    if isinstance(captions, Mapping):
        if captions and all(key in benchmarks for key in captions):
            return {benchmark: captions_as_files(own, ()) for benchmark, own in captions.items()}
        if not captions and not benchmarks:
            raise InputError("captions is an empty mapping. Give a caption for each id.")
        return captions_file(_as_rows(captions)) if captions else None
    if isinstance(captions, list | tuple):
        if captions and all(isinstance(own, Mapping) and "id" in own for own in captions):
            return captions_file(captions)
        return [
            captions_file(_as_rows(own), f"captions-{number}") if isinstance(own, Mapping) else own
            for number, own in enumerate(captions, 1)
        ]
    return captions


def _as_rows(captions: Mapping[Any, str]) -> Rows:
    return ({"id": key, "caption": text} for key, text in captions.items())
