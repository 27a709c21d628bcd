"""Finds a finished run's data and media, which may have moved or changed since.

The `--data` of `report` and `export` says where each benchmark's data is now.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tellback.results.notes import Note, build_remark, warning
from tellback.tasks.benchmark import TaskRun
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError, TellbackError, join_few, unknown_name_error
from tellback.utils.files import digest
from tellback.utils.media.frames import Frame
from tellback.utils.media.images import LazyImage, check_images

_MAX_IMAGES, _MAX_IMAGES_PER_ITEM = 3000, 8
LabelledImages = list[tuple[str, LazyImage]]
MovedData = str | Path | Mapping[str, str | Path] | None


def _get_data_key(run: TaskRun) -> str:
    """Returns the name for a run's data in `--data`: BENCHMARK, or BENCHMARK@SET."""
    is_named = run.other_set and run.other_set == run.record.data_set.name
    return f"{run.benchmark.name}@{run.other_set}" if is_named else run.benchmark.name


def parse_moved_data(data: MovedData, runs: Sequence[TaskRun]) -> dict[str, str]:
    """Returns the new path of each benchmark's or set's data from `--data`. Raises an InputError
    for an unknown name, or for a bare path when the runs have several benchmarks or sets."""
    names = set(map(_get_data_key, runs))
    if not isinstance(data, Mapping):
        if data and len(names) > 1:
            raise InputError(
                f"These runs are of {join_few(sorted(names))}. Name the one whose data has moved, "
                "as in --data BENCHMARK=PATH."
            )
        data = dict.fromkeys(names, data) if data else {}
    if unknown_names := data.keys() - names:
        raise unknown_name_error("benchmark in --data:", min(unknown_names), names)
    return {name: str(path) for name, path in data.items()}


def get_moved_path(moved: Mapping[str, str], run: TaskRun) -> str | None:
    """Returns the new path of a run's data, if `--data` gave one."""
    return moved.get(_get_data_key(run)) or moved.get(run.benchmark.name)


def describe_missing_data(run: TaskRun) -> str | None:
    """Returns a message if the data is no longer where the run found it."""
    data = run.record.options.get("data")
    if not (data and Path(data).is_absolute()) or user_path(data).exists():
        return None
    name = _get_data_key(run)
    return f"The data of {name} is no longer at {data}. Say where it is: --data {name}=PATH."


@dataclass
class FoundMedia:
    images: dict[str, LabelledImages] = field(default_factory=dict)  # by source document
    notes: list[Note] = field(default_factory=list)


def find_media(
    runs: Sequence[TaskRun], sources: Mapping[str, str], moved: str | None
) -> FoundMedia:
    """Loads the images to show for the runs' items, with notes on any that are missing or changed.
    `sources` maps each item to the document that has its media. `moved` is a new data path."""
    benchmark, media = runs[0].benchmark, FoundMedia()
    visual_task = _get_visual_task(runs[0])
    if not (benchmark.items.pictures or visual_task.shows_images):
        return media
    recorded, missing = _collect_recorded_digests(runs, sources), dict.fromkeys(sources.values())
    total, count, changed = len(missing), 0, set()
    for doc in (
        doc
        for docs in _load_candidate_documents(runs, moved)
        for doc in docs
        if doc["id"] in missing
    ):
        if count >= _MAX_IMAGES:
            media.notes.append(
                build_remark(f"To keep this page small, it has only the first {count:,} images.")
            )
            return media
        with suppress(TellbackError):
            model_images = visual_task.load_images(doc)
            current_digest = digest([image.source.digest() for image in model_images])
            if recorded.get(doc["id"], current_digest) != current_digest:
                changed.add(doc["id"])
                continue
            shown = benchmark.items.pictures(doc) if benchmark.items.pictures else model_images
            check_images(shown if shown is not model_images else [])
            media.images[doc["id"]] = _label_images(shown, benchmark.items.picture_labels)
            count += len(media.images[doc["id"]])
            del missing[doc["id"]]
        if not missing:
            break
    altered = [name for name in missing if name in changed]
    lost = [name for name in missing if name not in changed]
    if lost:
        advice = f"To show them, run tellback report with --data {_get_data_key(runs[0])}=PATH."
        missing_data = None if moved else describe_missing_data(runs[0])
        text = f"{_describe_affected_items(lost, total)} are missing. {missing_data or advice}"
        media.notes.append(
            warning(text) if moved or recorded or missing_data else build_remark(text)
        )
    if altered:
        affected = _describe_affected_items(altered, total)
        media.notes.append(warning(f"{affected} have changed since the run, and are left out."))
    return media


def _describe_affected_items(names: Sequence[str], total: int) -> str:
    """Returns a warning's subject, such as "The media of 2 of 50 items (a, b)"."""
    return f"The media of {len(names):,} of {total:,} items ({join_few(names, 3)})"


def _get_visual_task(run: TaskRun) -> TaskDefinition:
    """Returns the task that saw the media: the captioning task, or else the run's own."""
    return run.definition.captioning or run.definition


def _collect_recorded_digests(
    runs: Sequence[TaskRun], sources: Mapping[str, str]
) -> dict[str, str]:
    """Returns the digest of each source's media, from the first run that recorded one."""
    recorded: dict[str, str] = {}
    for run in runs:
        for name, media in (run.captioning or run).scored.media.items():
            is_described = not (run.captioning or run.definition.shows_images)
            source = name if run.captioning else sources[name]
            if media and source not in recorded:
                recorded[source] = media[0] if is_described else digest(media)
    return recorded


def _load_candidate_documents(
    runs: Sequence[TaskRun], moved: str | None
) -> Iterator[Sequence[Doc]]:
    """Yields lists of documents that may name the media: the stored ones, then those of the data
    set. Nothing is downloaded unless `moved` is set."""
    for run in [] if moved else runs:
        if run.captioning or not run.definition.captioning:
            yield [
                doc
                for doc in (run.captioning or run).scored.docs
                if "inputs" in doc or not run.record.scored_from
            ]
    by_data_path = {moved or run.record.options.get("data"): run for run in reversed(runs)}
    for data, run in by_data_path.items():
        # Without `data`, our own tasks would download theirs.
        if moved or (Path(data).exists() if data else not _get_visual_task(run).is_built_in):
            task = _get_visual_task(run)
            try:
                options = run.options
                if moved or not isinstance(options, task.options):
                    recorded = run.record.options | {"data": data}
                    known = recorded.keys() & task.options.model_fields
                    options = task.options.parse({name: recorded[name] for name in known})
                yield task.load_documents(options, inputs=True)
            except TellbackError:
                if moved:
                    raise


def _label_images(images: Sequence[LazyImage], labels: Sequence[str]) -> LabelledImages:
    """Returns an evenly spaced sample of an item's images, each with a label such as its time."""

    def build_label(index: int) -> str:
        """Returns an image's given label, or else its time in the clip or its position."""
        source = images[index].source
        if index < len(labels):
            return labels[index]
        if isinstance(source, Frame):
            return f"{source.seconds:.1f} s, frame {index + 1} of {len(images)}"
        return f"Image {index + 1} of {len(images)}" if len(images) > 1 else ""

    count = min(len(images), _MAX_IMAGES_PER_ITEM)
    indices = (round(part * (len(images) - 1) / max(1, count - 1)) for part in range(count))
    return [(build_label(index), images[index]) for index in indices]
