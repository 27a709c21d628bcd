"""A CRAI judge's scores, from a table or from a run."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from tellback.harness.task_file import TASKS_FOLDER, read_task_files
from tellback.judging.calibrator import Origin
from tellback.results import kinds
from tellback.results.folder import read_existing_folder
from tellback.results.outputs import samples_of
from tellback.results.record import TaskRecord
from tellback.results.scored import Scored
from tellback.tasks.benchmark import TaskRun
from tellback.tasks.crai.tables import Judgements, judgements_of, read_judgements
from tellback.tasks.definition import TaskDefinition


@dataclass(frozen=True)
class Judge:
    source: str  # where its scores came from, for messages
    scores: Judgements
    origin: Origin = field(default_factory=Origin)


def judge_at(path: Path, split: str) -> Judge:
    """Loads a judge from a table of scores or from a run folder."""
    if not path.is_dir():
        return Judge(str(path), read_judgements(path))
    folder = read_existing_folder(path)
    # CRAI, or else a variant of it, which writes the same predictions.
    judged = [record.benchmark for record in folder.tasks.values() if "predictions" in record.files]
    name = "crai" if "crai" in judged or not judged else judged[0]
    record = folder.find_result(name, split=split)
    if name != "crai":
        return _judge(record)
    task = TaskDefinition.of(read_task_files(TASKS_FOLDER / f"crai/{record.task}.yaml"))
    return _judge(record, judgements_of(Scored.of(task, samples_of(record))))


def judge_of(run: TaskRun) -> Judge:
    """Makes a judge of a run, with its replies as today's parser reads them."""
    return _judge(run.record, judgements_of(run.scored))


def _judge(record: TaskRecord, read_again: Judgements | None = None) -> Judge:
    table = record.file("predictions")
    assert table is not None
    origin = Origin.of(record, record.model and samples_of(record)[0].doc["inputs"]["rubric"])
    if is_edited := record.is_edited("predictions"):
        origin = replace(origin, notes=[*origin.notes, kinds.EDITED_SCORES(file=str(table))])
    scores = read_judgements(table) if is_edited or read_again is None else read_again
    return Judge(str(table.parent), scores, origin)
