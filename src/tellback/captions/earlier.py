"""The replies of an earlier stage: from this run, from another run, or from a file of captions."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from more_itertools import unique_everseen

from tellback.captions import lmms_eval
from tellback.models.record import ModelRecord
from tellback.models.reply import Reply
from tellback.results import kinds, migration
from tellback.results.encodings import encoding_notes
from tellback.results.notes import Note
from tellback.results.outputs import outputs_at, owner_of, samples_of
from tellback.results.provenance import provenance_of
from tellback.results.record import TaskRecord
from tellback.results.samples import first_document
from tellback.results.scored import Scored
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc, Sample
from tellback.utils.errors import InputError, first_few
from tellback.utils.files.guesses import collected_guesses
from tellback.utils.identity import Content
from tellback.utils.records import DataFile
from tellback.utils.records.keyed_texts import read_texts


@dataclass(frozen=True)
class EarlierStage:
    source: object  # where its replies came from, for messages
    samples: Sequence[Sample]  # in which an unfinished reply is empty
    record: TaskRecord | None = None
    unfinished: Collection[str] = ()
    notes: Sequence[Note] = ()

    @classmethod
    def of(cls, scored: Scored, record: TaskRecord) -> Self:
        alarms = [note.about(record.task) for note in scored.alarms]
        notes = [*alarms, *record.typed_caveats]
        return cls(
            record.file("samples") or Path(record.task),
            scored.samples(),
            record,
            scored.unfinished.found,
            notes,
        )

    @property
    def texts(self) -> dict[str, str]:
        return {sample.doc["id"]: sample.reply for sample in self.samples}


def load_earlier(
    path: Path, task: TaskDefinition | None = None, contents: Mapping[str, Content] | None = None
) -> EarlierStage:
    """The replies to `task`, or any captions, from a file or the folder of a run. The set's
    `contents`, by id, tell which of a table's columns names its images."""
    with collected_guesses() as guesses:
        earlier = _load(path, task, contents or {})
    return replace(earlier, notes=[*earlier.notes, *encoding_notes(guesses)])


def _load(path: Path, task: TaskDefinition | None, contents: Mapping[str, Content]) -> EarlierStage:
    if path.is_dir():
        path, *others = found = replies_in(folder := path, task)
        if others:
            raise InputError(
                f"{folder}: holds the captions of several runs. Give one of these files: "
                f"{first_few(found)}."
            )
    file = DataFile(path)
    if not lmms_eval.is_samples_file(file) and first_document(file) is not None:
        return _of_a_run(outputs_at(path)[0][0], task)
    if task and task.is_for_reader:
        raise InputError(
            f"{path}: is not a samples file of {task.name}, which is the stage that this one "
            "reads. Give the --output_path of the call that ran it."
        )
    if lmms_eval.is_samples_file(file):
        logged = lmms_eval.read_evaluation(path)
        # Its options are not ours, so none are recorded.
        model = ModelRecord(name=logged.model, backend="lmms-eval") if logged.model else None
        record = TaskRecord(task=task.name if task else "", model=model) if model else None
        return _plain(path, logged.captions, record)
    owner = owner_of(path)
    if owner and owner.is_edited("captions"):
        edited = kinds.EDITED_CAPTIONS(file=path.name, model=owner.tested_model)
        return replace(
            _plain(path, read_texts(file, "caption", contents=contents), None), notes=[edited]
        )
    if owner and owner.samples.exists():
        return replace(_of_a_run(owner, task), source=path)
    return _plain(path, read_texts(file, "caption", contents=contents), owner)


def _plain(path: Path, texts: Mapping[str, str], record: TaskRecord | None) -> EarlierStage:
    replies = {name: Reply(text).separated() for name, text in texts.items()}
    samples = [_AsTyped({"id": name, "cluster": name}, [reply]) for name, reply in replies.items()]
    lost = {name for name, reply in replies.items() if reply.in_reasoning}
    return EarlierStage(path, samples, record, lost)


class _AsTyped(Sample):
    """A caption from a file reaches the reader with its spaces, as the authors' script sends it."""

    @property
    def reply(self) -> str:
        return self.replies[0].text


def _of_a_run(record: TaskRecord, task: TaskDefinition | None) -> EarlierStage:
    samples = samples_of(record)
    if task and task.name == record.task:
        scored = Scored.of(task, samples)
        if not record.provenance.replies:  # the stock command records no digests
            record.provenance = provenance_of(scored, record)
        return EarlierStage.of(scored, record)
    if (task and task.is_for_reader) or not _wrote_captions(record, samples[0].doc):
        wanted = task.name if task and task.is_for_reader else "a captioning task"
        raise InputError(
            f"{record.samples}: holds samples of {record.task}, which are not "
            f"{'what this stage reads' if task and task.is_for_reader else 'captions'}. Give the "
            f"samples file of {wanted}."
        )
    lost = {s.doc["id"] for s in samples if s.replies[0].in_reasoning}.union(record.unfinished)
    return EarlierStage(record.samples, samples, record, lost, record.typed_caveats)


def _wrote_captions(record: TaskRecord, first: Doc) -> bool:
    return "captions" in record.files or bool(first["tellback"].get("captions"))


def replies_in(folder: Path, task: TaskDefinition | None) -> list[Path]:
    """A file for each run of that task in a folder. Failing that, any captions will do."""
    records = [record for run in outputs_at(folder) for record in run]
    found = [record for record in records if task and record.task == task.name]
    if not found and task and task.is_for_reader:
        raise InputError(
            f"{folder}: holds no finished run of {task.name}, which is the stage that this one "
            "reads. Give the --output_path of the call that ran it with --log_samples."
        )
    found = found or [r for r in records if _wrote_captions(r, _first_document(r))]
    files = [path if (path := r.file("captions")) and path.exists() else r.samples for r in found]
    if not (files := files or distinct(lmms_eval.samples_files(folder))):
        raise InputError(
            f"{folder}: holds no finished captions. Give the --output_path of a run that "
            "captioned; under lm_eval or lmms_eval that run needs --log_samples."
        )
    return files


def _first_document(record: TaskRecord) -> Doc:
    doc: Doc = first_document(DataFile(record.samples))
    migration.stamp([doc])
    return doc


def distinct(files: Iterable[Path]) -> list[Path]:
    """One file for each set of captions."""

    def whole(path: Path) -> frozenset[Path]:
        is_part = path.suffix == ".jsonl" and lmms_eval.is_samples_file(DataFile(path))
        return lmms_eval.read_evaluation(path).files if is_part else frozenset([path.resolve()])

    return list(unique_everseen(files, whole))
