"""The replies of an earlier stage: from this run, from another run, or from a file of captions."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Self

from more_itertools import map_reduce, unique_everseen

from tellback.captions import lmms_eval
from tellback.captions.caption_files import read_captions
from tellback.models.record import ModelRecord
from tellback.models.reply import Reply
from tellback.results import kinds, migration
from tellback.results.encodings import build_encoding_notes
from tellback.results.notes import Note
from tellback.results.outputs import find_owning_record, find_saved_runs, load_samples
from tellback.results.provenance import compute_provenance
from tellback.results.record import DataSet, TaskRecord
from tellback.results.samples import read_first_document
from tellback.results.scored import Scored
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Sample
from tellback.tasks.options import Options
from tellback.utils.errors import InputError, join_few
from tellback.utils.files.guesses import collect_encoding_guesses
from tellback.utils.identity import Content
from tellback.utils.records import DataFile


@dataclass(frozen=True)
class EarlierStage:
    source: object  # where its replies came from, for messages
    samples: Sequence[Sample]  # in which an unfinished reply is empty
    record: TaskRecord | None = None
    unfinished: Collection[str] = ()
    notes: Sequence[Note] = ()

    @classmethod
    def from_scored(
        cls, scored: Scored, caveats: Sequence[Note], record: TaskRecord | None = None
    ) -> Self:
        """Returns a scored stage's replies, with its alarms and its caveats as their notes."""
        notes = [*(note.with_stage(scored.task.name) for note in scored.alarms), *caveats]
        source = record.samples if record else scored.task.name
        return cls(source, scored.samples(), record, scored.unfinished.by_id, notes)

    @property
    def texts(self) -> dict[str, str]:
        """The text of each reply, such as a caption, by its document's id."""
        return {sample.doc["id"]: sample.reply for sample in self.samples}


def load_earlier(
    path: Path,
    task: TaskDefinition | None = None,
    contents: Mapping[str, Content] | None = None,
    options: Options | None = None,
) -> EarlierStage:
    """Loads the replies to `task`, or any captions, from a file or a run folder. `contents` helps
    to find a table's column of ids. `options` name its columns, or a folder's data set."""
    if path.is_dir():
        data_set = DataSet.from_options(options.dump_with_paths()) if options else DataSet()
        files = find_reply_files(path, task, data_set)
        if len(files) > 1:
            raise InputError(
                f"{path}: holds the captions of several runs. Give one of these files: "
                f"{join_few(files)}."
            )
        path = files[0]
    with collect_encoding_guesses() as guesses:
        earlier = _load_file(path, task, contents or {}, options)
    return replace(earlier, notes=[*earlier.notes, *build_encoding_notes(guesses)])


def find_captioner_record(path: Path) -> TaskRecord | None:
    """Returns the record of the run that wrote a file of captions, or None for a plain file."""
    file = DataFile(path)
    is_log = lmms_eval.is_samples_file(file) or read_first_document(file) is not None
    return load_earlier(path).record if is_log or find_owning_record(path) else None


def _load_file(
    path: Path,
    task: TaskDefinition | None,
    contents: Mapping[str, Content],
    options: Options | None,
) -> EarlierStage:
    """Loads a samples file of tellback or lmms-eval, a run's captions file, or any other."""
    file = DataFile(path)
    if not lmms_eval.is_samples_file(file) and read_first_document(file) is not None:
        return _load_run(find_saved_runs(path)[0][0], task)
    if task and task.is_for_reader:
        raise InputError(
            f"{path}: is not a samples file of {task.name}, which is the stage that this one "
            "reads. Give the --output_path of the call that ran it."
        )
    if lmms_eval.is_samples_file(file):
        logged = lmms_eval.read_logged_captions(path)
        # Its options are not ours, so none are recorded.
        model = ModelRecord(name=logged.model, backend="lmms-eval") if logged.model else None
        record = TaskRecord(task=task.name if task else "", model=model) if model else None
        return _wrap_texts(path, logged.captions, record)
    owner = find_owning_record(path)
    if owner and owner.is_edited("captions"):
        edited = kinds.EDITED_CAPTIONS(file=path.name, model=owner.tested_model)
        texts = read_captions(path, contents)
        return replace(_wrap_texts(path, texts, None), notes=[edited])
    if owner and owner.samples.exists():
        return replace(_load_run(owner, task), source=path)
    return _wrap_texts(path, read_captions(path, contents, None if owner else options), owner)


def _wrap_texts(path: Path, texts: Mapping[str, str], record: TaskRecord | None) -> EarlierStage:
    """Returns plain captions, by id, as the replies of an earlier stage."""
    replies = {name: Reply(text).split_off_reasoning() for name, text in texts.items()}
    samples = [_Verbatim({"id": name, "cluster": name}, [reply]) for name, reply in replies.items()]
    unfinished = {name for name, reply in replies.items() if reply.in_reasoning}
    return EarlierStage(path, samples, record, unfinished)


class _Verbatim(Sample):
    """A caption from a file reaches the reader with its spaces, as the authors' script sends it."""

    @property
    def reply(self) -> str:
        """The first reply's text, with its surrounding whitespace kept."""
        return self.replies[0].text


def _load_run(record: TaskRecord, task: TaskDefinition | None) -> EarlierStage:
    """Loads a saved stage's replies. Raises unless they are those of `task`, or captions."""
    samples = load_samples(record)
    if task and task.name == record.task:
        scored = Scored.from_samples(task, samples)
        if not record.provenance.replies:  # the stock command records no digests
            record = record.replace(provenance=compute_provenance(scored, record))
        return EarlierStage.from_scored(scored, record.typed_caveats, record)
    problem = f"{record.samples}: holds samples of {record.task}, which are not"
    if task and task.is_for_reader:
        raise InputError(f"{problem} what this stage reads. Give the samples file of {task.name}.")
    if not _wrote_captions(record):
        raise InputError(f"{problem} captions. Give the samples file of a captioning task.")
    unfinished = {s.doc["id"] for s in samples if s.replies[0].in_reasoning} | {*record.unfinished}
    return EarlierStage(record.samples, samples, record, unfinished, record.typed_caveats)


def _wrote_captions(record: TaskRecord) -> bool:
    """Returns whether a saved stage is a captioning stage."""
    first = read_first_document(DataFile(record.samples))
    migration.upgrade_stamps([first])
    return "captions" in record.files or bool(first["tellback"].get("captions"))


def _keep_data_set(run: Sequence[TaskRecord], data_set: DataSet) -> list[TaskRecord]:
    """Returns a run's records, without those on other data sets if their benchmark has this set."""
    kept: list[TaskRecord] = []
    for records in map_reduce(run, lambda record: record.benchmark).values():
        kept += [record for record in records if record.data_set.matches(data_set)] or records
    return kept


def find_reply_files(folder: Path, task: TaskDefinition | None, data_set: DataSet) -> list[Path]:
    """Returns a file of replies for each run of `task` in a folder, or else any files of captions.
    Of a run on several data sets, it takes the replies on `data_set`."""
    records = [r for run in find_saved_runs(folder) for r in _keep_data_set(run, data_set)]
    matching = [record for record in records if task and record.task == task.name]
    if not matching and task and task.is_for_reader:
        raise InputError(
            f"{folder}: holds no finished run of {task.name}, which is the stage that this one "
            "reads. Give the --output_path of the call that ran it with --log_samples."
        )
    matching = matching or [r for r in records if _wrote_captions(r)]
    for first, second in pairwise(matching):
        is_one_run = (first.folder, first.benchmark) == (second.folder, second.benchmark)
        if is_one_run and first.benchmark and not first.is_of_result(second):
            raise InputError(
                f"{folder}: has captions for {first.data_set.name} and {second.data_set.name}, and "
                f"none for {data_set.name or 'this data'}. Give the file of the right captions."
            )
    files = [p if (p := r.file("captions")) and p.exists() else r.samples for r in matching]
    if not (files := files or deduplicate_caption_files(lmms_eval.find_samples_files(folder))):
        raise InputError(
            f"{folder}: holds no finished captions. Give the --output_path of a run that "
            "captioned; under lm_eval or lmms_eval that run needs --log_samples."
        )
    return files


def deduplicate_caption_files(files: Iterable[Path]) -> list[Path]:
    """Returns the files without repeats. The shards of one lmms-eval run count as one file."""

    def find_shards(path: Path) -> frozenset[Path]:
        if path.suffix == ".jsonl" and lmms_eval.is_samples_file(DataFile(path)):
            return lmms_eval.read_logged_captions(path).files
        return frozenset([path.resolve()])

    return list(unique_everseen(files, find_shards))
