"""Decides whether an evaluation's saved result is up to date, and commits a new one."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile

from tellback.analysis.loading import link_stages
from tellback.results import kinds
from tellback.results.commit import Records, StageFiles, Texts, commit
from tellback.results.folder import find_config_path, find_report_path
from tellback.results.locked_folder import find_package_versions
from tellback.results.record import TaskRecord, build_lineage
from tellback.results.stored_items import read_items
from tellback.runner.cache import get_cache_path
from tellback.runner.evaluation import Evaluation, Outcome
from tellback.runner.records import add_generation, plan_records
from tellback.runner.result import Calibration, add_scores, build_outputs
from tellback.stage import Stage
from tellback.tasks.benchmark import TaskRun
from tellback.utils.errors import InputError
from tellback.utils.files import digest, to_json, write_text, xxhash_file

logger = logging.getLogger(__name__)


def compute_fingerprint(evaluation: Evaluation, planned: Mapping[str, TaskRecord]) -> str:
    """Returns a digest of everything that a result is computed from: the command, the models, the
    data, the versions of the tasks and the packages, and the cached replies."""
    assert evaluation.destination
    folder = evaluation.destination.folder.path
    caches = sorted({get_cache_path(folder, stage.cache_name) for stage in evaluation.stages})
    return digest(
        [
            [record.model_dump() for record in planned.values()],
            [stage.inputs_digest for stage in evaluation.stages],
            [xxhash_file(path) for path in caches if path.exists()],
            find_package_versions(),
        ]
    )


def reuse_result(outcome: Outcome) -> bool:
    """Fills the outcome from the saved result if that is up to date, and returns whether it is."""
    evaluation, destination = outcome.evaluation, outcome.evaluation.destination
    assert destination
    folder, planned = destination.folder, plan_records(evaluation)
    labels = {label: folder.assign_labels(record).label for label, record in planned.items()}
    if evaluation.plan.follow_ups or not folder.index.tasks.keys() >= set(labels.values()):
        return False
    fingerprint, runs = compute_fingerprint(evaluation, planned), {}
    for stage in evaluation.stages:
        record = folder.index.tasks[labels[stage.label]]
        if record.fingerprint != fingerprint or not _is_reusable(evaluation, stage, record):
            return False
        scored = read_items(stage.task, record, stage.docs)
        if scored is None:
            return False
        assert record.replies
        record = record.replace(replies=record.replies.replace(sent=0, seconds=0.0))
        runs[stage.label] = TaskRun(record, evaluation.plan.benchmark, scored, stage.options)
    logger.info("%s is finished already, so its files are kept as they are.", evaluation.name)
    commit(folder, [run.record for run in runs.values()], {}, config=destination.config)
    outcome.runs = _link(runs)
    return True


def _is_reusable(evaluation: Evaluation, stage: Stage, record: TaskRecord) -> bool:
    """Returns False if a saved stage may be wrong in a way that its fingerprint cannot show."""
    if not stage.task.is_built_in:  # its hooks may have been edited
        return False
    if record.unfinished or any(n.kind == kinds.FILLED_CONTEXT.name for n in record.typed_caveats):
        return False  # those requests may succeed now
    model = evaluation.runner.get_model(stage)
    cache = get_cache_path(record.folder, stage.cache_name)
    server = model.spec.server
    is_unreachable = server.unchecked_reason is not None  # which the result's notes say
    if model.may_have_changed and not (cache in server.checked_files or is_unreachable):
        return False  # asking the stage checks its cached replies against the server
    paths = {kind: record.file(kind) for kind in record.file_digests}
    return all(path and path.exists() and not record.is_edited(k) for k, path in paths.items())


def record_attempt(evaluation: Evaluation, error: str | None = None) -> None:
    """Notes in the run folder's index that the evaluation is running, or has failed with `error`.
    A folder without results also gets the settings with which to resume it."""
    if not (destination := evaluation.destination):
        return
    folder = destination.folder
    if error is not None:
        with suppress(OSError, InputError):  # the disk or the data may be what failed
            folder.record_attempts(list(plan_records(evaluation).values()), error)
        return
    folder.record_attempts(list(plan_records(evaluation).values()))
    if evaluation.runner.checkpoint.name:  # the sweep's report will be out of date
        find_report_path(folder.path.parent).unlink(missing_ok=True)
    if destination.config and not folder.index.tasks:
        write_text(find_config_path(folder.path), destination.config)


def save_result(outcome: Outcome) -> None:
    """Builds the records and the files of an answered evaluation, and commits them."""
    evaluation, destination = outcome.evaluation, outcome.evaluation.destination
    assert destination
    planned = plan_records(evaluation)
    fingerprint = compute_fingerprint(evaluation, planned)
    runs: dict[str, TaskRun] = {}
    files: dict[str, StageFiles] = {}
    for label, record in planned.items():
        answered = outcome.answered[label]
        stage, scored = answered.stage, answered.scored
        if stage.reads:  # the earlier record has its digests by now
            stage = replace(stage, earlier=runs[stage.reads].record)
        record = record.with_parts(build_lineage(stage.earlier)).replace(fingerprint=fingerprint)
        record = add_generation(record, answered, evaluation.runner.get_model(stage).spec)
        runs[label] = add_scores(TaskRun(record, evaluation.plan.benchmark, scored, stage.options))
        files[label] = _build_files(runs[label], stage, answered.stage)
    calibrations = {label: Calibration(f) for label, f in evaluation.plan.follow_ups.items()}
    for label, calibration in calibrations.items():
        finish = partial(_finish_calibration, calibration, label, runs)
        files[label] = replace(files[label], follow_ups=[finish])
    saved = commit(
        destination.folder,
        [run.record for run in runs.values()],
        files,
        outdated=_find_outdated(evaluation, planned),
        config=destination.config,
    )
    outcome.runs = _link({label: run.replace(record=saved[label]) for label, run in runs.items()})
    outcome.summaries = {label: c.summarise(saved[label]) for label, c in calibrations.items()}
    outcome.answered = {}


def save_first_captions(outcome: Outcome) -> None:
    """Saves the captions of an unfinished evaluation as a result without a score, so that they can
    be used while the reader runs or if it fails. It does nothing if that would replace a result."""
    evaluation, plan = outcome.evaluation, outcome.evaluation.plan
    assert evaluation.destination
    for record in evaluation.destination.folder.index.tasks.values():
        if record.benchmark == plan.benchmark.name and record.data_set.matches(plan.data_set):
            return
    answered = [stage for stage in evaluation.stages if stage.label in outcome.answered]
    stages = list(takewhile(lambda stage: stage.task.writes_captions, answered))
    if stages:
        captioning = replace(evaluation, plan=replace(plan, follow_ups={}), stages=stages)
        save_result(Outcome(captioning, outcome.answered))


def _link(runs: Mapping[str, TaskRun]) -> dict[str, TaskRun]:
    """Returns one result's runs, each joined to its captioning stage and its controls."""
    return dict(zip(runs, link_stages(list(runs.values())), strict=True))


def _build_files(run: TaskRun, stage: Stage, as_asked: Stage) -> StageFiles:
    """Returns the contents of a stage's files. `as_asked` is the copy that has its requests."""
    from tellback.harness.logs import build_logs  # the harness takes a second to import

    assert run.record.model
    logs = build_logs(stage, run.scored, run.record.model, as_asked.requests)
    results = to_json(logs.results, indent=1) + "\n"
    return StageFiles(run.scored, logs.samples, build_outputs(run), results, logs.date)


def _finish_calibration(
    calibration: Calibration, label: str, runs: Mapping[str, TaskRun], staged: Records
) -> Texts:
    """Returns the files of a stage's calibration, which may read the files of the `staged` runs."""
    labels = [label, *(stage.label for stage in calibration.follow_up.stages)]
    run, *further = (runs[name].replace(record=staged[name]) for name in labels)
    return calibration.finish(run, further)


def _find_outdated(evaluation: Evaluation, planned: Mapping[str, TaskRecord]) -> list[str]:
    """Returns the labels of the result's other saved stages whose questions are no longer those of
    the data set. Keeping them would put two versions of that set into one table."""
    assert evaluation.destination
    folder, plan = evaluation.destination.folder, evaluation.plan
    new = [folder.assign_labels(record) for record in planned.values()]
    outdated = []
    for label, saved in folder.index.tasks.items():
        if label in (record.label for record in new) or not saved.is_of_result(new[0]):
            continue
        if saved.set_digest and plan.digest_questions(saved) not in (None, saved.set_digest):
            logger.warning("The data has changed since %s ran, so run that task again.", label)
            outdated.append(label)
    return outdated
