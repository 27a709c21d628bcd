"""A CRAI judge's scores, from a table or from a run."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from tellback.harness.task_file import TASKS_FOLDER, read_task_files
from tellback.judging.calibrator import Judge
from tellback.results import kinds
from tellback.results.folder import read_existing_folder
from tellback.results.outputs import load_samples
from tellback.results.record import TaskRecord
from tellback.results.scored import Scored
from tellback.tasks.benchmark import TaskRun
from tellback.tasks.crai.tables import Judgements, collect_judgements, read_judgements
from tellback.tasks.definition import TaskDefinition


@dataclass(frozen=True, kw_only=True)
class CraiJudge(Judge):
    scores: Judgements = field(default_factory=dict)


def load_judge(path: Path, split: str) -> CraiJudge:
    """Loads a judge from a table of scores or from a run folder."""
    if not path.is_dir():
        return CraiJudge(source=str(path), scores=read_judgements(path))
    folder = read_existing_folder(path)
    # CRAI, or else a variant of it, which writes the same predictions.
    benchmarks = [task.benchmark for task in folder.tasks.values() if "predictions" in task.files]
    name = "crai" if "crai" in benchmarks or not benchmarks else benchmarks[0]
    record = folder.find_result(name, split=split)
    if name != "crai":
        return _build_judge(record)
    task = TaskDefinition.from_files(read_task_files(TASKS_FOLDER / f"crai/{record.task}.yaml"))
    return _build_judge(record, collect_judgements(Scored.from_samples(task, load_samples(record))))


def build_judge_from_run(run: TaskRun) -> CraiJudge:
    """Builds a judge whose scores are the run's replies, as today's parser reads them."""
    return _build_judge(run.record, collect_judgements(run.scored))


def _build_judge(record: TaskRecord, reparsed: Judgements | None = None) -> CraiJudge:
    """Builds a judge with the `reparsed` scores, or else, or if edited, with the run's table."""
    table = record.file("predictions")
    assert table is not None
    rubric = load_samples(record)[0].doc["inputs"]["rubric"] if record.model else None
    judge = CraiJudge.from_record(str(table.parent), record, rubric)
    if is_edited := record.is_edited("predictions"):
        judge = replace(judge, notes=[*judge.notes, kinds.EDITED_SCORES(file=str(table))])
    scores = read_judgements(table) if is_edited or reparsed is None else reparsed
    return replace(judge, scores=scores)
