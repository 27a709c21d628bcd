"""The captioners behind `--captions`, of which several make a sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from more_itertools import always_iterable

from tellback.runner.checkpoints import Checkpoint, matches
from tellback.runner.folder_names import origin_of
from tellback.runner.selection import Selection
from tellback.tasks.captions import captions_in, distinct, load_captions
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError

Sources = str | Path | Sequence[str | Path]
GivenCaptions = Sources | Mapping[str, Sources] | None


def caption_files(given: GivenCaptions, selections: Sequence[Selection]) -> dict[str, list[Path]]:
    """By benchmark: a file for each captioner that the files, patterns and folders hold."""
    reading = {s.benchmark.name: s.benchmark for s in selections if s.benchmark.caption_task}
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
    return {
        name: _files(sources, reading[name].caption_task if name in reading else None)
        for name, sources in given.items()
    }


def _files(sources: Sources, caption_task: str | None) -> list[Path]:
    files = []
    for source in always_iterable(sources):
        if (found := matches(source)) == []:
            raise InputError(f"--captions {source} matches no file. Check the path.")
        for path in map(user_path, found or [source]):
            files += captions_in(path, caption_task) if path.is_dir() else [path]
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
    made_by, whole = load_captions(path).made_by, path.absolute()
    if made_by and made_by.model:
        origin = origin_of(
            made_by.model.name, made_by.model.args, Path(made_by.working_directory or "")
        )
        return Checkpoint(None, label=made_by.tested_model, origin=origin)
    label = whole.parent if path.stem == "captions" else whole.with_suffix("")
    return Checkpoint(None, label=label.as_posix(), origin=origin_of(str(whole), {}))
