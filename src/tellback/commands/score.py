"""`tellback score`: score saved replies, with no model."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tellback.analysis.comparison import compare
from tellback.captions.chain import fed_from_its_option
from tellback.captions.controls import refuse_controls
from tellback.models.generation import Decoding
from tellback.models.reply import Reply
from tellback.results import kinds
from tellback.results.encodings import encoding_notes
from tellback.results.folder import INDEX, RunFolder
from tellback.results.notes import Notes, add_notes, distinct_notes, notes_of
from tellback.results.outputs import outputs_at, samples_of
from tellback.results.provenance import provenance_of
from tellback.results.record import TaskRecord
from tellback.results.samples import check_coverage, first_document, write_samples
from tellback.results.scored import Scored
from tellback.results.task_run import TaskRun
from tellback.runner.checkpoints import folder_names
from tellback.runner.result import (
    Result,
    Sweep,
    add_summary,
    add_table,
    fill_record,
    forget_files,
    keep_result,
    keep_summary,
    outputs_of,
    result_of,
)
from tellback.runner.selection import Selection, select, share_out
from tellback.runner.settings import command_line
from tellback.stage import Stage
from tellback.tasks.benchmark import Benchmark, CalibrationFlags, FollowUp
from tellback.tasks.control_tasks import CONTROL_OPTIONS
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Documents
from tellback.tasks.options import Options, user_path
from tellback.tasks.registry import IncludePath, Registry
from tellback.utils.errors import InputError, first_few
from tellback.utils.files import write_json, write_json_lines, write_keeping_the_old
from tellback.utils.files.guesses import collected_guesses
from tellback.utils.garbage import seldom_collected
from tellback.utils.records import DataFile
from tellback.utils.records.keyed_texts import read_texts

logger = logging.getLogger(__name__)

Given = Mapping[str, Any]
_OF_ITS_RUN = ("inputs", "tellback")
_LATEST = {"scores": "scores.json", "items": "items.jsonl"}  # of whichever task was scored last


@seldom_collected()
def score(
    benchmark: str,
    predictions: str | Path,
    *,
    data: str | Path | None = None,
    split: str | None = None,
    task: str | None = None,
    options: Given | None = None,
    calibrate: bool = False,
    alpha: float | None = None,
    covariate: str | None = None,
    calibrator: str | Path | None = None,
    output_path: str | Path | None = None,
    include_path: IncludePath = None,
) -> Result | Sweep:
    """Score a file of replies, a harness samples file or a run folder.

    A table with the scores of several judges gives their `runs` and their comparison.
    """
    flags, root = dict(locals()), None if output_path is None else user_path(output_path)
    calibration = CalibrationFlags.of(calibrate, alpha, covariate, calibrator)
    (selection,) = select(Registry(include_path), [benchmark], [task] if task else [])
    share_out([selection], options, data=data, split=split)
    named = selection.tasks[0] if task or benchmark in selection.benchmark.tasks[1:] else None
    path = _file(selection, named, user_path(predictions))
    systems = selection.benchmark.systems_in(
        _options(selection, selection.benchmark.task(selection.tasks[0]))
    )
    runs = [
        _run(
            replace(selection, given={**selection.given, selection.tasks[0]: own}),
            named,
            path,
            name,
        )
        for name, own in systems.items()
    ] or [_run(selection, named, path, None)]
    follow_ups = [_follow_up(run, calibration) if calibration else None for run in runs]
    with ExitStack() as stack:
        # A calibration is shown from its files.
        top = root or (calibration and Path(stack.enter_context(TemporaryDirectory())))
        names = folder_names([(run.name, None) for run in runs], root) if runs[1:] else [""]
        if root and runs[1:] and (root / INDEX).exists():
            raise InputError(f"{root}: already holds a run. Choose another --output_path.")
        for run in runs if top else []:
            run.record.command = command_line(flags, "score")
            run.record.working_directory = str(Path.cwd())
        results = [
            _save(top / name, run, follow_up) if top else result_of(run)
            for name, run, follow_up in zip(names, runs, follow_ups, strict=True)
        ]
        for result in results if root is None else []:
            forget_files(result)
        if not runs[1:]:
            runs[0].name = runs[0].record.tested_model or path.stem
            of_the_run = set(map(str, runs[0].notes))
            add_table(results, runs, [n for n in notes_of(results[0]) if str(n) not in of_the_run])
            return results[0]
        compared = compare(runs, allow_different=True)
        return Sweep(runs=results, failed={}, folder=str(root) if root else None, **compared)


def _file(selection: Selection, named: str | None, path: Path) -> Path:
    """A run folder stands for its samples file."""
    if not path.is_dir():
        return path
    folder, chosen = RunFolder.existing(path), selection.benchmark
    wanted = selection.options_of(selection.tasks[0])
    of_split = wanted.get("split") if chosen.keeps_splits_apart else None
    return folder.complete(folder.find(chosen.name, named, of_split)).samples


def _run(selection: Selection, named: str | None, path: Path, name: str | None) -> TaskRun:
    with collected_guesses() as guesses:
        is_logged = first_document(file := DataFile(path)) is not None
        scored, notes, source = (
            _samples(selection, named, path) if is_logged else _rows(selection, file)
        )
    parsed = _options(selection, scored.task)
    refuse_controls(scored.task, parsed, "`tellback score`")
    if not (parsed.allow_unfinished or source.options.get("allow_unfinished")):
        scored.check(None)
    record = _as_a_run(selection.benchmark, scored, source, parsed)
    record.name, record.scored_from = record.name or name, str(path.resolve())
    record.typed_caveats = distinct_notes([*notes, *encoding_notes(guesses), *source.typed_caveats])
    if is_logged:  # today's prompts say nothing about those of its run
        record.provenance.prompts = source.provenance.prompts
    fill_record(run := TaskRun(record, selection.benchmark, scored, parsed))
    for alarm in scored.alarms:
        logger.warning("%s", alarm)
    return run


def _follow_up(run: TaskRun, flags: CalibrationFlags) -> FollowUp:
    if run.benchmark.follow_up is None:
        raise InputError(f"{run.benchmark.name} cannot be calibrated. Leave out --calibrate.")
    task, docs = run.definition, Documents(run.scored.docs)
    stage = Stage(task, task.options.parse(run.record.options), docs, Decoding())
    if (follow_up := run.benchmark.follow_up(stage, flags)).stages:
        raise InputError(
            f"{run.benchmark.name} is fitted on another split, which this file lacks. Use "
            "`tellback calibrate`, or give a saved fit with --calibrator."
        )
    return follow_up


def _options(selection: Selection, task: TaskDefinition) -> Options:
    return task.options.parse(selection.known_to(task, selection.options_of(task.name)))


def _samples(
    selection: Selection, named: str | None, path: Path
) -> tuple[Scored, Notes, TaskRecord]:
    """A samples file carries its own questions. Data, if given, must agree with them."""
    benchmark, source = selection.benchmark, outputs_at(path)[0][0]
    samples = samples_of(source)
    if source.task not in benchmark.tasks or named not in (None, source.task):
        raise InputError(
            f"{path}: holds samples of {source.task}. "
            f"Give the samples file of {named or ' or '.join(benchmark.tasks)}."
        )
    task = benchmark.task(source.task)
    if not selection.given.keys() - {"allow_missing", "allow_unfinished"}:
        return Scored.of(task, samples), [], source
    if task.has_varying_items:
        raise InputError(
            f"{path}: its documents were made from earlier replies, so it can only be scored as "
            "it stands. Leave out --data and the options."
        )
    options = _options(selection, task)
    docs, logged = task.documents(options, inputs=False), {s.doc["id"]: s for s in samples}
    kept = [doc for doc in docs if doc["id"] in logged]
    # Gold may have arrived since; anything else would change what a reply means.
    changed = [d["id"] for d in kept if _asked(d) != _asked(logged[d["id"]].doc)]
    if changed:
        raise InputError(
            f"{path}: {len(changed)} question(s) were asked differently than the data and options "
            f"give them: {first_few(changed)}. Give the --data and options that the run had, or "
            "leave them out."
        )
    _refuse_foreign(set(logged), docs, path, options)
    ids = [doc["id"] for doc in docs]
    notes = check_coverage(ids, logged, path, what="reply", allow_missing=True)
    # Questions come from the data, but what the model got comes from its own run.
    rows = [(doc, logged[doc["id"]]) for doc in kept]
    joined = [
        sample._replace(
            doc=doc | {key: sample.doc[key] for key in _OF_ITS_RUN if key in sample.doc}
        )
        for doc, sample in rows
    ]
    return Scored.of(task, joined), [*docs.notes, *notes], source


def _asked(doc: Given) -> Given:
    return {
        key: value for key, value in doc.items() if key not in ("target", "groups", *_OF_ITS_RUN)
    }


def _rows(selection: Selection, file: DataFile) -> tuple[Scored, Notes, TaskRecord]:
    task, path = selection.benchmark.task(selection.tasks[0]), file.path
    options, source = _options(selection, task), TaskRecord(task=task.name)
    chosen = replace(selection, named=[task.name]).chosen(options, has_checker=False)
    if task.name not in chosen:
        raise InputError(
            f"With this data and these options, the result comes from {chosen[0]}, which needs a "
            f"reader. Run it with `tellback run`, or score its saved replies with --task "
            f"{chosen[0]}. The benchmark's page lists the options that need no reader."
        )
    docs = task.documents(options, inputs=False)
    if task.reads and (getattr(options, "captions", None) or task.has_varying_items):
        stage = fed_from_its_option(Stage(task, options, docs, task.decoding(options, {})))
        docs = stage.documents
        source.credit(stage.earlier)
    ids, count = [doc["id"] for doc in docs], task.request_count(docs[0])
    replies = selection.benchmark.read_native(path, docs)
    if replies is None:
        texts = read_texts(file, "response", "model_response", contents=docs.list_contents())
        replies = {name: [text] for name, text in texts.items()}
    replies = task.find_known_replies(docs) | dict(replies)
    if any(len(each) != count for each in replies.values()):
        raise InputError(
            f"{path}: {task.name} needs more than one reply for each id. Pass a run folder or a "
            "samples file."
        )
    if options.allow_unfinished and not options.allow_missing and replies.keys() & ids:
        replies = {name: [Reply("", is_missing=True)] * count for name in ids} | dict(replies)
    as_wrong = "count them as unanswered with --option allow_unfinished=true, "
    notes = check_coverage(
        ids, replies, path, what="reply", allow_missing=options.allow_missing, remedy=as_wrong
    )
    _refuse_foreign(set(replies), docs, path, options)
    answered = [doc for doc in docs if doc["id"] in replies]
    return Scored(task, answered, replies), [*docs.notes, *notes], source


def _refuse_foreign(ids: set[str], docs: Documents, path: Path, options: Options) -> None:
    """Ids that the data lacks suggest other data, where the same id is another question."""
    foreign = sorted(ids.difference(doc["id"] for doc in docs))
    split = options.model_dump(exclude_unset=True).get("split", "all")
    if foreign and (split == "all" or not options.split_is_a_part):
        raise InputError(
            f"{path}: {len(foreign)} id(s) are not in the data: {first_few(foreign)}. "
            "Give the --data and --split that these replies were made for."
        )


def _as_a_run(
    benchmark: Benchmark, scored: Scored, source: TaskRecord, options: Options
) -> TaskRecord:
    """Makes the record. Options given now override those of the run that made the replies."""
    whole, record = options.with_whole_paths(), source.model_copy(deep=True)
    given = {name: whole[name] for name in options.model_fields_set}
    record.benchmark, record.options = benchmark.name, whole | source.options | given
    record.answered_by, record.version = (
        scored.task.answered_by,
        source.version or scored.task.version,
    )
    for name in whole.keys() & CONTROL_OPTIONS:  # it does not carry the controls over
        record.options[name] = type(options).model_fields[name].default
    record.label = benchmark.label(record.task, record.options.get("split"))
    record.preparatory = record.options.get("split") in benchmark.preparatory_splits
    record.files, record.file_digests, record.seal = {}, {}, None
    record.provenance = provenance_of(scored, source)
    return record


def _save(path: Path, run: TaskRun, follow_up: FollowUp | None) -> Result:
    """Writes a run folder, and adds the files of scores and items to it."""
    record, label, outputs = run.record, run.record.label, outputs_of(run)
    finished = follow_up.finish(run, []) if follow_up else None  # it may refuse, so it goes first
    tasks = RunFolder(path).tasks
    names = [*_LATEST.values(), *outputs, *(tasks[label].files.values() if label in tasks else [])]
    is_input = Path(str(record.scored_from)) in {(path / name).resolve() for name in names}
    if is_input or not all(other.scored_from for other in tasks.values()):
        raise InputError(
            f"{path}: already holds a run, or the file that is being scored. Choose another "
            "--output_path."
        )
    if not (record.name or record.captioner or record.model):
        record.name = path.resolve().name
    if run.definition.is_for_reader and not record.model:
        record.typed_caveats = distinct_notes([*record.typed_caveats, kinds.UNKNOWN_READER()])
    with RunFolder.locked(path) as folder:
        for other in (other for other in folder.tasks.values() if other.label != label):
            other.files = {k: name for k, name in other.files.items() if k not in _LATEST}
        record.status, record.files = "running", dict(_LATEST)
        folder.begin({label: record})
        owned = {name for other in folder.tasks.values() for name in other.files.values()}
        unowned = {
            path / name: text.encode() for name, text in outputs.items() if name not in owned
        }
        moved = write_keeping_the_old(unowned, record.task)
        samples = folder.claim(label, "samples", f"samples_{record.task}.jsonl")
        write_samples(samples, _sample_rows(run.scored), len(run.scored.docs))
        keep_result(folder, run)
        summary = finished and keep_summary(folder, label, *finished)
        add_notes(result := result_of(run), moved)
        result["files"] = {name: str(path / name) for name in [*_LATEST.values(), *outputs]}
        result["files"]["samples"] = str(samples)
        if summary:
            add_summary(result, summary)
        write_json_lines(path / _LATEST["items"], _items(run.scored))
        write_json(path / _LATEST["scores"], result)
        record.status = "complete"
        folder.save()
    return result


def _items(scored: Scored) -> Iterator[dict[str, Any]]:
    for name in scored.task.filters:
        for doc, outcome in scored.marked(name):
            yield {"id": doc["id"], "filter": name, "replies": scored.replies[doc["id"]]} | outcome


def _sample_rows(scored: Scored) -> Iterator[dict[str, Any]]:
    for index, doc in enumerate(scored.docs):
        shown = scored.media[doc["id"]] if scored.task.shows_images else []
        yield {
            "doc_id": index,
            "doc": doc,
            "arguments": [(None, None, {"visual": shown})],
            "resps": [[reply] for reply in scored.replies[doc["id"]]],
            "filter": scored.headline[1],
        }
