"""`tellback score`: score saved replies, with no model."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tellback.captions.captioning import refuse_controls
from tellback.results import kinds
from tellback.results.folder import RunFolder
from tellback.results.notes import Note, distinct_notes
from tellback.results.outputs import outputs_at
from tellback.results.provenance import provenance_of, rereading_notes
from tellback.results.record import TaskRecord
from tellback.results.samples import Samples, check_coverage, first_document
from tellback.results.scored import Scored
from tellback.runner.command_line import command_line
from tellback.runner.result import Result, result_of
from tellback.runner.scored_folder import save_scored
from tellback.runner.selection import Selection, select, share_out
from tellback.tasks.benchmark import Benchmark
from tellback.tasks.documents import Documents, question_fields
from tellback.tasks.options import Options, user_path
from tellback.tasks.registry import IncludePath, Registry
from tellback.utils.errors import InputError, first_few
from tellback.utils.garbage import seldom_collected
from tellback.utils.records import DataFile
from tellback.utils.records.keyed_texts import read_texts

logger = logging.getLogger(__name__)

Given = Mapping[str, Any]


@seldom_collected()
def score(
    benchmark: str,
    predictions: str | Path,
    *,
    data: str | Path | None = None,
    split: str | None = None,
    task: str | None = None,
    options: Given | None = None,
    output_path: str | Path | None = None,
    include_path: IncludePath = None,
) -> Result:
    """Score a file of replies, a harness samples file or a run folder."""
    command = command_line(locals(), "score")
    (selection,) = select(Registry(include_path), [benchmark], [task] if task else [])
    share_out([selection], options, data=data, split=split)
    chosen, path = selection.benchmark, user_path(predictions)
    named = selection.tasks[0] if task or benchmark in chosen.tasks[1:] else None
    if path.is_dir():
        run = RunFolder.existing(path)
        given = selection.options_of(selection.tasks[0])
        of_split = given.get("split") if chosen.keeps_splits_apart else None
        path = run.file(run.find(chosen.name, named, of_split), "samples")
    file = DataFile(path)
    saved = None
    if first_document(file) is not None:
        output = outputs_at(path)[0][0]
        scored, notes = _samples(selection, named, saved := output.read(), output.samples)
        source, rereading = output.entry, rereading_notes(scored.task, saved.docs[0])
        notes += source.typed_caveats
    else:
        scored, notes, source = _rows(selection, file)
        rereading = []
    own = scored.task.options.parse(selection.options_of(scored.task.name))
    refuse_controls(own, "`tellback score`")
    if scored.unfinished.bars_a_score and not (
        own.allow_unfinished or source.options.get("allow_unfinished")
    ):
        raise scored.unfinished.error(remedy="")
    provenance = provenance_of(scored, source)
    if saved:  # today's prompts say nothing about those of its run
        provenance.prompts = source.provenance.prompts
    result = result_of(chosen, scored, notes + rereading, provenance)
    if source.tested_model:
        result["model"] = source.tested_model
    for alarm in scored.alarms():
        logger.warning("%s", alarm)
    if output_path is not None:
        folder = user_path(output_path)
        entry = _as_a_run(chosen, scored, result, source, own)
        entry.name = source.name if source.tested_model else folder.resolve().name
        entry.provenance, entry.typed_caveats = provenance, distinct_notes(notes)
        if chosen.caption_task and not source.model:
            entry.typed_caveats.append(kinds.UNKNOWN_READER())
        entry.command, entry.working_directory = command, str(Path.cwd())
        entry.scored_from = str(path.resolve())
        save_scored(folder, chosen, scored, result, entry, saved)
    return result


def _samples(
    selection: Selection, named: str | None, saved: Samples, path: Path
) -> tuple[Scored, list[Note | str]]:
    """A samples file carries its own questions. Data, if given, must agree with them."""
    benchmark = selection.benchmark
    if saved.task not in benchmark.tasks or named not in (None, saved.task):
        raise InputError(
            f"{path}: holds samples of {saved.task}. "
            f"Give the samples file of {named or ' or '.join(benchmark.tasks)}."
        )
    task = benchmark.task(saved.task)
    options = task.options.parse(selection.options_of(saved.task))
    if not selection.given.keys() - {"allow_missing", "allow_unfinished"}:
        return Scored(task, saved.docs, saved.replies, saved.media), []
    docs = task.documents(options, inputs=False)
    logged = {doc["id"]: question_fields(doc) for doc in saved.docs}
    kept = [doc for doc in docs if doc["id"] in logged]
    # Gold may have arrived since; anything else would change what a reply means.
    changed = [d["id"] for d in kept if _asked(question_fields(d)) != _asked(logged[d["id"]])]
    if changed:
        raise InputError(
            f"{path}: {len(changed)} question(s) were asked differently than the data and options "
            f"give them: {first_few(changed)}. Give the --data and options that the run had, or "
            "leave them out."
        )
    _refuse_foreign(set(logged), docs, path, options)
    ids = [doc["id"] for doc in docs]
    notes = check_coverage(ids, logged, path, what="reply", allow_missing=True)
    return Scored(task, kept, saved.replies, saved.media), docs.notes + notes


def _asked(doc: Given) -> Given:
    return {key: value for key, value in doc.items() if key not in ("target", "groups")}


def _rows(selection: Selection, file: DataFile) -> tuple[Scored, list[Note | str], TaskRecord]:
    task, path = selection.benchmark.task(selection.tasks[0]), file.path
    if task.requests_per_document > 1:
        raise InputError(
            f"{path}: {task.name} needs more than one reply for each id. Pass a run folder or a "
            "samples file."
        )
    options = task.options.parse(selection.options_of(task.name))
    has_captions = task.reads_captions and bool(getattr(options, "captions", None))
    docs = task.documents(options, inputs=has_captions)
    replies = selection.benchmark.read_native(path, docs)
    if replies is None:
        replies = {
            name: [text] for name, text in read_texts(file, "response", "model_response").items()
        }
    ids = [doc["id"] for doc in docs]
    notes = check_coverage(ids, replies, path, what="reply", allow_missing=options.allow_missing)
    _refuse_foreign(set(replies), docs, path, options)
    source = TaskRecord(task=task.name)
    source.credit(docs.captioning)
    answered = [doc for doc in docs if doc["id"] in replies]
    return Scored(task, answered, replies), docs.notes + notes, source


def _refuse_foreign(ids: set[str], docs: Documents, path: Path, options: Options) -> None:
    """Ids that the data lacks suggest other data, where the same id is another question."""
    foreign = sorted(ids.difference(doc["id"] for doc in docs))
    if foreign and options.model_dump(exclude_unset=True).get("split", "all") == "all":
        raise InputError(
            f"{path}: {len(foreign)} id(s) are not in the data: {first_few(foreign)}. "
            "Give the --data and --split that these replies were made for."
        )


def _as_a_run(
    benchmark: Benchmark, scored: Scored, result: Result, source: TaskRecord, options: Options
) -> TaskRecord:
    """The options that were given now count before those of the replies' own run."""
    whole = options.with_whole_paths()
    given = {name: whole[name] for name in options.model_fields_set}
    entry = source.model_copy(deep=True)
    entry.benchmark, entry.options = (
        benchmark.name,
        whole | options.as_recorded(source.options) | given,
    )
    entry.version = source.version or scored.task.version
    entry.preparatory = entry.options.get("split") in benchmark.preparatory_splits
    entry.n, entry.metrics, entry.notes = result["n"], result["metrics"], list(result["notes"])
    entry.unfinished = result["unfinished"]
    return entry
