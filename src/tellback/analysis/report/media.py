"""Find the media behind a task's items, if they still are those that the model saw."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tellback.analysis.moved_data import has_gone
from tellback.results.notes import Note, remark, warning
from tellback.results.task_run import TaskRun
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc
from tellback.utils.errors import TellbackError, first_few
from tellback.utils.files import digest
from tellback.utils.media.frames import Frame
from tellback.utils.media.images import LazyImage, check_images

_MOST_IMAGES, _MOST_OF_AN_ITEM = 3000, 8
Labelled = list[tuple[str, LazyImage]]


@dataclass
class Media:
    found: dict[str, Labelled] = field(default_factory=dict)  # by source
    notes: list[Note] = field(default_factory=list)


def find_media(runs: Sequence[TaskRun], sources: Mapping[str, str], moved: str | None) -> Media:
    """`sources` gives, for each item, the id of the document that has its media."""
    benchmark, media = runs[0].benchmark, Media()
    looking = _looking(runs[0])
    if not (benchmark.items.pictures or looking.shows_images):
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
            seen = looking.images(doc)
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
    other, lost = ([n for n in missing if (n in changed) is own] for own in (True, False))
    if lost:
        flag = f"To show them, run tellback report with --data {benchmark.name}=PATH."
        was_there = bool(moved or recorded or has_gone(runs[0]))
        advice = (not moved and has_gone(runs[0])) or flag
        media.notes.append(
            (warning if was_there else remark)(f"{_counted(lost, total)} are missing. {advice}")
        )
    if other:
        media.notes.append(
            warning(f"{_counted(other, total)} have changed since the run, and are left out.")
        )
    return media


def _counted(names: Sequence[str], total: int) -> str:
    return f"The media of {len(names):,} of {total:,} items ({first_few(names, 3)})"


def _looking(run: TaskRun) -> TaskDefinition:
    return run.definition.captioning or run.definition


def _recorded(runs: Sequence[TaskRun], sources: Mapping[str, str]) -> dict[str, str]:
    """By source, the digest of its media in the first run that kept one."""
    recorded: dict[str, str] = {}
    for run in runs:
        for name, media in (run.captioning or run).scored.media.items():
            is_described = run.definition.captioning and not run.captioning
            source = name if run.captioning else sources[name]
            if media and source not in recorded:
                recorded[source] = media[0] if is_described else digest(media)
    return recorded


def _documents(runs: Sequence[TaskRun], moved: str | None) -> Iterator[Sequence[Doc]]:
    """Those that may name the media. Nothing is downloaded unless `moved` asks for it."""
    for run in [] if moved else runs:
        if run.captioning or not run.definition.captioning:
            yield [
                doc
                for doc in (run.captioning or run).scored.docs
                if "inputs" in doc or not run.record.scored_from
            ]
    by_place = {moved or run.record.options.get("data"): run for run in reversed(runs)}
    for data, run in by_place.items():
        if moved or (data and Path(data).exists()):
            task = _looking(run)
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
