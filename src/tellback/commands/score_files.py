"""The run folder that `tellback score` writes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tellback.results import kinds
from tellback.results.commit import Records, StageFiles, Texts, commit
from tellback.results.folder import read_folder
from tellback.results.locked_folder import list_file_names, lock_folder
from tellback.results.notes import deduplicate_notes
from tellback.results.record import TaskRecord
from tellback.results.scored import Scored
from tellback.runner.result import (
    Calibration,
    Result,
    add_scores,
    build_outputs,
    build_result,
    list_files,
)
from tellback.tasks.benchmark import FollowUp, TaskRun
from tellback.utils.errors import InputError
from tellback.utils.files import to_json

_SCORES, _ITEMS = "scores.json", "items.jsonl"


def save_scores(path: Path, run: TaskRun, follow_up: FollowUp | None) -> tuple[TaskRun, Result]:
    """Commits a scored file to a run folder, with its calibration if there is one. Returns the
    saved run and what `--json` prints of it."""
    record, outputs = run.record, build_outputs(run)
    _refuse_to_overwrite(path, record, [_SCORES, _ITEMS, *outputs])
    if not (record.name or record.captioner or record.model):
        record = record.replace(name=path.resolve().name)
    if run.definition.is_for_reader and not record.model:
        caveats = deduplicate_notes([*record.typed_caveats, kinds.UNKNOWN_READER()])
        record = record.replace(typed_caveats=caveats)
    run, label = add_scores(run.replace(record=record)), record.label
    calibration = Calibration(follow_up) if follow_up else None

    def calibrate(staged: Records) -> Texts:
        """Runs any calibration on the staged result, and returns its files' texts by name."""
        return calibration.finish(run.replace(record=staged[label]), []) if calibration else {}

    def describe(record: TaskRecord) -> Result:
        """Returns what `--json` prints for the saved record, with its files' paths."""
        summary = calibration.summarise(record) if calibration else None
        result, paths = build_result(run.replace(record=record), summary), list_files(record)
        names = [_SCORES, _ITEMS, *outputs]
        result["files"] = {name: paths.get(Path(name).stem, str(path / name)) for name in names}
        result["files"]["samples"] = paths["samples"]
        return result

    def format_scores(staged: Records) -> Texts:
        """Returns the staged result as the JSON text of the scores file, by the file's name."""
        return {_SCORES: to_json(describe(staged[label]), indent=1) + "\n"}

    items = "".join(to_json(row) + "\n" for row in _build_item_rows(run.scored))
    samples, texts = _build_sample_rows(run.scored), {**outputs, _ITEMS: items}
    files = StageFiles(run.scored, samples, texts, follow_ups=[calibrate, format_scores])
    with lock_folder(path) as folder:
        saved = commit(folder, [record], {label: files}, taken_over=[_SCORES, _ITEMS])[label]
    return run.replace(record=saved), describe(saved)


def _refuse_to_overwrite(path: Path, record: TaskRecord, names: list[str]) -> None:
    """Raises if the folder holds a model's run, or if saving would replace the scored file."""
    saved = read_folder(path).records
    replaced = [
        other for other in saved if other.task == record.task and other.is_of_result(record)
    ]
    targets = {(path / name).resolve() for name in [*names, *list_file_names(replaced)]}
    if Path(str(record.scored_from)) in targets or not all(other.scored_from for other in saved):
        raise InputError(
            f"{path}: already holds a run, or the file that is being scored. Choose another "
            "--output_path."
        )


def _build_item_rows(scored: Scored) -> Iterator[dict[str, Any]]:
    """Yields each document's replies and outcome, under each filter."""
    for name in scored.task.filters:
        for doc, outcome in scored.marked(name):
            yield {"id": doc["id"], "filter": name, "replies": scored.replies[doc["id"]]} | outcome


def _build_sample_rows(scored: Scored) -> Iterator[dict[str, Any]]:
    """Yields the rows of a samples file, with only what is needed to score them again."""
    for index, doc in enumerate(scored.docs):
        shown = scored.media[doc["id"]] if scored.task.shows_images else []
        yield {
            "doc_id": index,
            "doc": doc,
            "arguments": [(None, None, {"visual": shown})],
            "resps": [[reply] for reply in scored.replies[doc["id"]]],
            "filter": scored.headline[1],
        }
