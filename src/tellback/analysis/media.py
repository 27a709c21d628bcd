"""Finds a finished run's data and media, which may have moved or changed since.

The `--data` of `report` and `export` says where each benchmark's data is now.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tellback.results.notes import Note, remark, warning
from tellback.results.task_run import TaskRun
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError, TellbackError, first_few, unknown
from tellback.utils.files import digest
from tellback.utils.media.frames import Frame
from tellback.utils.media.images import LazyImage, check_images

_MOST_IMAGES, _MOST_OF_AN_ITEM = 3000, 8
Labelled = list[tuple[str, LazyImage]]
MovedData = str | Path | Mapping[str, str | Path] | None


def by_benchmark(given: MovedData, runs: Sequence[TaskRun]) -> dict[str, str]:
    names = {run.benchmark.name for run in runs}
    if not isinstance(given, Mapping):
        if given and len(names) > 1:
            raise InputError(
                f"These runs are of {first_few(sorted(names))}. Name the benchmark whose data has "
                "moved, as in --data BENCHMARK=PATH."
            )
        given = dict.fromkeys(names, given) if given else {}
    for name in given.keys() - names:
        raise unknown("benchmark in --data:", name, names)
    return {name: str(path) for name, path in given.items()}


def has_gone(run: TaskRun) -> str | None:
    """Returns a message if the data is no longer where the run found it."""
    data = run.record.options.get("data")
    if not (data and Path(data).is_absolute()) or user_path(data).exists():
        return None
    name = run.benchmark.name
    return f"The data of {name} is no longer at {data}. Say where it is: --data {name}=PATH."


@dataclass
class FoundMedia:
    found: dict[str, Labelled] = field(default_factory=dict)  # by source
    notes: list[Note] = field(default_factory=list)


def find_media(
    runs: Sequence[TaskRun], sources: Mapping[str, str], moved: str | None
) -> FoundMedia:
    """`sources` gives, for each item, the id of the document that has its media."""
    benchmark, media = runs[0].benchmark, FoundMedia()
    visual_task = _visual_task(runs[0])
    if not (benchmark.items.pictures or visual_task.shows_images):
        return media
    recorded, missing = _recorded(runs, sources), dict.fromkeys(sources.values())
    total, count, changed = len(missing), 0, set()
    for doc in (doc for docs in _documents(runs, moved) for doc in docs if doc["id"] in missing):
        if count >= _MOST_IMAGES:
            media.notes.append(
                remark(f"To keep this page small, it has only the first {count:,} images.")
            )
            return media
        with suppress(TellbackError):
            seen = visual_task.images(doc)
            now = digest([image.source.digest() for image in seen])
            if recorded.get(doc["id"], now) != now:
                changed.add(doc["id"])
                continue
            shown = benchmark.items.pictures(doc) if benchmark.items.pictures else seen
            check_images(shown if shown is not seen else [])
            media.found[doc["id"]] = _labelled(shown, benchmark.items.picture_labels)
            count += len(media.found[doc["id"]])
            del missing[doc["id"]]
        if not missing:
            break
    altered = [name for name in missing if name in changed]
    lost = [name for name in missing if name not in changed]
    if lost:
        flag = f"To show them, run tellback report with --data {benchmark.name}=PATH."
        was_there = bool(moved or recorded or has_gone(runs[0]))
        advice = (not moved and has_gone(runs[0])) or flag
        media.notes.append(
            (warning if was_there else remark)(f"{_counted(lost, total)} are missing. {advice}")
        )
    if altered:
        media.notes.append(
            warning(f"{_counted(altered, total)} have changed since the run, and are left out.")
        )
    return media


def _counted(names: Sequence[str], total: int) -> str:
    return f"The media of {len(names):,} of {total:,} items ({first_few(names, 3)})"


def _visual_task(run: TaskRun) -> TaskDefinition:
    return run.definition.captioning or run.definition


def _recorded(runs: Sequence[TaskRun], sources: Mapping[str, str]) -> dict[str, str]:
    """Returns the digest of each source's media, from the first run that recorded one."""
    recorded: dict[str, str] = {}
    for run in runs:
        for name, media in (run.captioning or run).scored.media.items():
            is_described = not (run.captioning or run.definition.shows_images)
            source = name if run.captioning else sources[name]
            if media and source not in recorded:
                recorded[source] = media[0] if is_described else digest(media)
    return recorded


def _documents(runs: Sequence[TaskRun], moved: str | None) -> Iterator[Sequence[Doc]]:
    """Yields documents that may name the media. Nothing is downloaded unless `moved` is set."""
    for run in [] if moved else runs:
        if run.captioning or not run.definition.captioning:
            yield [
                doc
                for doc in (run.captioning or run).scored.docs
                if "inputs" in doc or not run.record.scored_from
            ]
    by_place = {moved or run.record.options.get("data"): run for run in reversed(runs)}
    for data, run in by_place.items():
        # Without `data`, our own tasks would download theirs.
        if moved or (Path(data).exists() if data else not _visual_task(run).is_built_in):
            task = _visual_task(run)
            try:
                options = run.options
                if moved or not isinstance(options, task.options):
                    given = run.record.options | {"data": data}
                    known = given.keys() & task.options.model_fields
                    options = task.options.parse({name: given[name] for name in known})
                yield task.documents(options, inputs=True)
            except TellbackError:
                if moved:
                    raise


def _labelled(images: Sequence[LazyImage], labels: Sequence[str]) -> Labelled:
    def label(index: int) -> str:
        source = images[index].source
        if index < len(labels):
            return labels[index]
        if isinstance(source, Frame):
            return f"{source.seconds:.1f} s, frame {index + 1} of {len(images)}"
        return f"Image {index + 1} of {len(images)}" if len(images) > 1 else ""

    count = min(len(images), _MOST_OF_AN_ITEM)
    spread = (round(part * (len(images) - 1) / max(1, count - 1)) for part in range(count))
    return [(label(index), images[index]) for index in spread]
