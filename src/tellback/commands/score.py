"""`tellback score`: score saved replies, with no model."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tellback.analysis.comparison import compare
from tellback.captions.chain import with_given_captions
from tellback.captions.controls import refuse_controls
from tellback.commands.score_files import save_scores
from tellback.models.generation import Decoding
from tellback.models.reply import Reply
from tellback.results.encodings import build_encoding_notes
from tellback.results.folder import INDEX, build_ambiguity_error, read_existing_folder
from tellback.results.notes import Notes, deduplicate_notes
from tellback.results.outputs import find_saved_runs, load_samples
from tellback.results.provenance import compute_provenance
from tellback.results.record import DataSet, Invocation, Storage, TaskRecord, build_lineage
from tellback.results.samples import check_coverage, read_first_document
from tellback.results.scored import Scored
from tellback.runner.checkpoints import choose_folder_names
from tellback.runner.result import Result, Sweep, add_scores, add_table, build_result, forget_files
from tellback.runner.selection import Selection, assign_options, select
from tellback.runner.settings import format_command
from tellback.stage import Stage
from tellback.tasks.benchmark import Benchmark, CalibrationFlags, FollowUp, TaskRun
from tellback.tasks.control_tasks import CONTROL_OPTIONS
from tellback.tasks.documents import Doc, Documents
from tellback.tasks.options import Options, user_path
from tellback.tasks.registry import IncludePath, Registry
from tellback.utils.errors import InputError, join_few
from tellback.utils.files.guesses import collect_encoding_guesses
from tellback.utils.garbage import reduce_garbage_collection
from tellback.utils.records import DataFile
from tellback.utils.records.keyed_texts import read_texts

logger = logging.getLogger(__name__)

_RUN_KEYS = ("inputs", "tellback")  # of a document, which come from the run and not from the data
_Loaded = tuple[Scored, Notes, TaskRecord]  # replies, notes on them, and their original record


@reduce_garbage_collection()
def score(
    benchmark: str,
    predictions: str | Path,
    *,
    data: str | Path | None = None,
    split: str | None = None,
    task: str | None = None,
    options: Mapping[str, Any] | None = None,
    calibrate: bool = False,
    alpha: float | None = None,
    covariate: str | None = None,
    calibrator: str | Path | None = None,
    output_path: str | Path | None = None,
    include_path: IncludePath = None,
) -> Result | Sweep:
    """Scores a file of replies, a harness samples file or a run folder, without any model.

    For a table with the scores of several judges, returns their `runs` and their comparison.
    """
    keywords = dict(locals())
    root = None if output_path is None else user_path(output_path)
    calibration = CalibrationFlags.parse(calibrate, alpha, covariate, calibrator)
    (selection,) = select(
        Registry(include_path), [benchmark], [task.partition("@")[0]] if task else []
    )
    assign_options([selection], options, data=data, split=split)
    task_name = selection.tasks[0] if task or benchmark in selection.benchmark.tasks[1:] else None
    path = _find_predictions(selection, task or task_name, user_path(predictions))
    first_task = selection.benchmark.get_task(selection.tasks[0])
    systems = selection.benchmark.systems_in(selection.parse_options(first_task))
    runs = [
        _score_file(selection.with_overrides(**system_options), task_name, path, name)
        for name, system_options in systems.items()
    ] or [_score_file(selection, task_name, path, None)]
    follow_ups = [_plan_calibration(run, calibration) if calibration else None for run in runs]
    if root and len(runs) > 1 and (root / INDEX).exists():
        raise InputError(f"{root}: already holds a run. Choose another --output_path.")
    with ExitStack() as stack:
        folder = root
        if calibration and not root:  # a calibration is shown from its files
            folder = Path(stack.enter_context(TemporaryDirectory()))
        if folder:
            command = format_command("score", keywords)
            invocation = Invocation(command=command, working_directory=str(Path.cwd()))
            names = [""]
            if len(runs) > 1:
                names = choose_folder_names([(run.name, None) for run in runs], root)
            runs = [run.replace(record=run.record.with_parts(invocation)) for run in runs]
            saved = [
                save_scores(folder / name, run, follow_up)
                for name, run, follow_up in zip(names, runs, follow_ups, strict=True)
            ]
            runs, results = [run for run, _ in saved], [result for _, result in saved]
        else:
            results = list(map(build_result, runs))
        if root is None:
            for result in results:
                forget_files(result)
        if len(runs) == 1:
            name = runs[0].record.tested_model or path.stem
            add_table(results, [runs[0].replace(given_name=name)], [])
            return results[0]
        comparison = compare(runs, allow_different=True)
        return Sweep(runs=results, failed={}, folder=str(root) if root else None, **comparison)


def _find_predictions(selection: Selection, task_name: str | None, path: Path) -> Path:
    """Returns the file to score, which for a run folder is the chosen samples file."""
    if not path.is_dir():
        return path
    benchmark, options = selection.benchmark, selection.get_options(selection.tasks[0])
    split = options.get("split") if benchmark.keeps_splits_apart else None
    records = read_existing_folder(path).find_results(benchmark.name, task_name, split)
    if options.get("data"):
        records = [r for r in records if r.data_set.matches(selection.data_set)] or records
    if len(records) == 1:
        return records[0].samples
    raise build_ambiguity_error(path, records)


def _score_file(
    selection: Selection, task_name: str | None, path: Path, judge: str | None
) -> TaskRun:
    """Scores a file of replies. `judge` names the result if the file has several judges' scores."""
    with collect_encoding_guesses() as guesses:
        file = DataFile(path)
        is_samples_file = read_first_document(file) is not None
        if is_samples_file:
            scored, notes, source = _load_samples_file(selection, task_name, path)
        else:
            scored, notes, source = _load_replies_file(selection, file)
    options = selection.parse_options(scored.task)
    refuse_controls(scored.task, options, "`tellback score`")
    if not (options.allow_unfinished or source.options.get("allow_unfinished")):
        scored.check(None)
    provenance = compute_provenance(scored, source)
    if is_samples_file:  # its run may have used other prompts than the current ones
        provenance = provenance.replace(prompts=source.provenance.prompts)
    caveats = [*notes, *build_encoding_notes(guesses), *source.typed_caveats]
    record = _build_record(selection.benchmark, scored, source, options).replace(
        name=source.name or judge,
        scored_from=str(path.resolve()),
        typed_caveats=deduplicate_notes(caveats),
        provenance=provenance,
    )
    for alarm in scored.alarms:
        logger.warning("%s", alarm)
    return add_scores(TaskRun(record, selection.benchmark, scored, options))


def _plan_calibration(run: TaskRun, flags: CalibrationFlags) -> FollowUp:
    """Returns the step that calibrates a judge's scores. Raises if there is none, or if that step
    needs a model."""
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


def _load_samples_file(selection: Selection, task_name: str | None, path: Path) -> _Loaded:
    """Loads replies with their logged questions. Any data given must ask the same questions."""
    benchmark, source = selection.benchmark, find_saved_runs(path)[0][0]
    samples = load_samples(source)
    if source.task not in benchmark.tasks or task_name not in (None, source.task):
        raise InputError(
            f"{path}: holds samples of {source.task}. "
            f"Give the samples file of {task_name or ' or '.join(benchmark.tasks)}."
        )
    task = benchmark.get_task(source.task)
    if not {*selection.given, *selection.overrides} - {"allow_missing", "allow_unfinished"}:
        return Scored.from_samples(task, samples), [], source
    if task.has_varying_items:
        raise InputError(
            f"{path}: its documents were made from earlier replies, so it can only be scored "
            "unchanged. Leave out --data and the options."
        )
    options = selection.parse_options(task)
    docs = task.load_documents(options, inputs=False)
    logged = {sample.doc["id"]: sample for sample in samples}
    pairs = [(doc, logged[doc["id"]]) for doc in docs if doc["id"] in logged]
    if changed := [doc["id"] for doc, sample in pairs if not _is_same_question(doc, sample.doc)]:
        raise InputError(
            f"{path}: {len(changed)} question(s) were asked differently than the data and options "
            f"give them: {join_few(changed)}. Give the --data and options that the run had, or "
            "leave them out."
        )
    _check_ids_in_data(set(logged), docs, path, options)
    ids = [doc["id"] for doc in docs]
    notes = check_coverage(ids, logged, path, what="reply", allow_missing=True)
    joined = [
        sample._replace(doc=doc | {key: sample.doc[key] for key in _RUN_KEYS if key in sample.doc})
        for doc, sample in pairs
    ]
    return Scored.from_samples(task, joined), [*docs.notes, *notes], source


def _is_same_question(doc: Doc, logged: Doc) -> bool:
    """Returns whether two documents differ only in their labels, groups and run details."""
    ignored = dict.fromkeys(["target", "groups", *_RUN_KEYS])
    return (doc | ignored) == (logged | ignored)


def _load_replies_file(selection: Selection, file: DataFile) -> _Loaded:
    """Loads a file of ids and replies, or one in the benchmark's own format, against the data."""
    task, path = selection.benchmark.get_task(selection.tasks[0]), file.path
    options, source = selection.parse_options(task), TaskRecord(task=task.name)
    chosen = replace(selection, named=[task.name]).choose_tasks(options, has_checker=False)
    if task.name not in chosen:
        raise InputError(
            f"With this data and these options, the result comes from {chosen[0]}, which needs a "
            f"reader. Run it with `tellback run`, or score its saved replies with --task "
            f"{chosen[0]}. The benchmark's page lists the options that need no reader."
        )
    docs = task.load_documents(options, inputs=False)
    if task.reads and (getattr(options, "captions", None) or task.has_varying_items):
        stage = with_given_captions(Stage(task, options, docs, task.build_decoding(options, {})))
        docs = stage.documents
        source = source.with_parts(build_lineage(stage.earlier))
    ids, count = [doc["id"] for doc in docs], task.count_requests(docs[0])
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
    remedy = "count them as unanswered with --option allow_unfinished=true, "
    notes = check_coverage(
        ids, replies, path, what="reply", allow_missing=options.allow_missing, remedy=remedy
    )
    _check_ids_in_data(set(replies), docs, path, options)
    answered = [doc for doc in docs if doc["id"] in replies]
    return Scored(task, answered, replies), [*docs.notes, *notes], source


def _check_ids_in_data(ids: set[str], docs: Documents, path: Path, options: Options) -> None:
    """Raises if the data lacks some of the ids, a sign that the replies are to other questions."""
    unknown = sorted(ids.difference(doc["id"] for doc in docs))
    split = options.model_dump(exclude_unset=True).get("split", "all")
    if unknown and (split == "all" or not options.split_is_a_part):
        raise InputError(
            f"{path}: {len(unknown)} id(s) are not in the data: {join_few(unknown)}. "
            "Give the --data and --split that these replies were made for."
        )


def _build_record(
    benchmark: Benchmark, scored: Scored, source: TaskRecord, options: Options
) -> TaskRecord:
    """Builds the record of rescored replies, without any files. The options given now override
    those of the `source` run, whose controls are not carried over."""
    defaults = options.dump_with_paths()
    merged = defaults | source.options | {name: defaults[name] for name in options.model_fields_set}
    for name in defaults.keys() & CONTROL_OPTIONS:
        merged[name] = type(options).model_fields[name].default
    data_set = DataSet.from_options(merged)
    return source.with_parts(
        Storage(
            label=benchmark.format_label(source.task, merged.get("split")),
            files={},
            file_digests={},
        )
    ).replace(
        benchmark=benchmark.name,
        data_set=source.data_set if source.data_set.path == data_set.path else data_set,
        options=merged,
        answered_by=scored.task.answered_by,
        version=source.version or scored.task.version,
        preparatory=merged.get("split") in benchmark.preparatory_splits,
        fingerprint=None,
        set_digest=None,
    )
