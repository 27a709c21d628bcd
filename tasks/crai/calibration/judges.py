"""A judge's scores, and how it was set up. A fit holds only for the judge that it was made for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tellback.harness.task_file import TASKS_FOLDER, read_task_files
from tellback.models.record import UNKNOWN, ModelRecord
from tellback.results import kinds
from tellback.results.folder import RunFolder
from tellback.results.notes import Note, warning
from tellback.results.outputs import samples_of
from tellback.results.record import TaskRecord
from tellback.results.scored import Scored
from tellback.results.task_run import TaskRun
from tellback.tasks.crai.tables import Judgements, judgements_of, read_judgements
from tellback.tasks.definition import TaskDefinition
from tellback.utils.errors import InputError
from tellback.utils.files import digest

_RUBRIC = "rubric or culture"
Setup = Mapping[str, str]  # a digest of each thing that shapes a judge's scores


@dataclass(frozen=True)
class Judge:
    source: str  # where its scores came from, for messages
    scores: Judgements
    name: str | None = None
    setup: Setup = field(default_factory=dict)
    notes: Sequence[Note] = ()

    def check_against(self, fitted_name: str | None, fitted: Setup) -> list[Note]:
        """Refuse another judge, and warn of one that may only be reached in another way."""
        if fitted_name and self.name and fitted_name != self.name:
            raise InputError(
                f"{self.source}: was judged by {self.name}, but the fit is for {fitted_name}. "
                "Give the same judges in the same order."
            )
        differing = [name for name, value in self.setup.items() if fitted.get(name, value) != value]
        problem = (
            f"{self.source}: its judge differs from that of train in its "
            f"{' and its '.join(differing)}, so the fit"
        )
        if _RUBRIC in differing:
            raise InputError(
                f"{problem} does not hold for it. Judge both splits with the same settings."
            )
        return [warning(f"{problem} may not hold for it.")] if differing else []


def judge_at(path: Path, split: str) -> Judge:
    """Loads a judge from a table of scores or from a run folder."""
    if not path.is_dir():
        return Judge(str(path), read_judgements(path))
    folder = RunFolder.existing(path)
    # CRAI, or else a variant of it, which writes the same predictions.
    judged = [record.benchmark for record in folder.tasks.values() if "predictions" in record.files]
    name = "crai" if "crai" in judged or not judged else judged[0]
    record = folder.complete(folder.find(name, split=split))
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
    notes = [
        note
        for note in record.typed_caveats
        if note.level == "warning" or note.kind == kinds.LIMIT.name
    ]
    if is_edited := record.is_edited("predictions"):
        notes.append(kinds.EDITED_SCORES(file=str(table)))
    scores = read_judgements(table) if is_edited or read_again is None else read_again
    if record.model is None:  # `tellback score` made this run of a plain file
        return Judge(str(table.parent), scores, notes=notes)
    doc, decoding = samples_of(record)[0].doc, record.asked_generation_kwargs
    setup = {
        _RUBRIC: doc["inputs"]["rubric"],
        "weights or model arguments": None
        if _has_no_identity(record.model)
        else record.model.identity,
        "generation settings": decoding and decoding.as_kwargs(),
    }
    return Judge(
        str(table.parent),
        scores,
        f"{record.model.name} ({record.task})",
        {name: digest(value) for name, value in setup.items() if value},
        notes,
    )


def _has_no_identity(model: ModelRecord) -> bool:
    return any(revision.startswith(UNKNOWN) for revision in model.revisions.values())
