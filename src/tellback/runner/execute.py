"""Carry out one checkpoint's stages in its folder."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import xxhash
from more_itertools import map_reduce, unique_justseen

from tellback.captions.chain import fed, with_items
from tellback.captions.earlier import EarlierStage
from tellback.models.checks import get_loaded_from, parameter_count
from tellback.models.record import ANSWERED_AS, SERVED
from tellback.models.spec import ModelSpec
from tellback.results import kinds
from tellback.results.folder import RunFolder, config_path, package_versions
from tellback.results.notes import Note, add_notes, distinct_notes
from tellback.results.provenance import provenance_of
from tellback.results.record import TaskRecord, Usage, WholePrompt
from tellback.results.scored import Scored
from tellback.results.stored_items import quick_digest, read_items
from tellback.results.task_run import TaskRun, link
from tellback.runner.answering import Answering
from tellback.runner.ask import ask_and_check
from tellback.runner.cache import replies_file
from tellback.runner.plan import Plan
from tellback.runner.result import (
    Result,
    add_summary,
    files_of,
    keep_result,
    keep_summary,
    result_of,
)
from tellback.runner.server_check import check_finished
from tellback.runner.usage import decoding_used, notes_on_replies
from tellback.stage import Stage
from tellback.tasks.benchmark import Benchmark, Summary
from tellback.tasks.definition import Role
from tellback.tasks.documents import caption_id, items_digest, question_fields
from tellback.utils.files import digest, write_text
from tellback.utils.secrets import redact

logger = logging.getLogger(__name__)


class Execution:
    def __init__(self, answering: Answering, plan: Plan, folder: RunFolder, config: str) -> None:
        self._plan, self._checkpoint, self._folder = plan, answering.checkpoint, folder
        self._cache, self._models, self._config = answering.cache, answering.models, config
        self._stages = {stage.label: stage for stage in answering.stages(plan)}
        self.runs: dict[str, TaskRun] = {}  # of the stages that are finished, by label
        self._summaries: dict[str, Summary] = {}
        self._given: dict[str, str] = {}  # a digest of all that each stage is given
        self._pending: dict[str, TaskRecord] = {}
        # A finished result stays until all the stages that replace it have their replies.
        self._waiting: dict[str, dict[str, TaskRecord]] = {}  # those stages, by benchmark
        self._unsaved: list[Stage] = []
        self._begin()
        self.is_unchanged = not self._pending
        pending = [self._stages[label] for label in self._pending]
        self.work = answering.work(pending)
        self.pending_models = answering.pair_with_models(pending)

    def run(self, role: Role) -> None:
        """Runs the stages that this role answers, and then their follow-ups."""
        stages = [stage for stage in self._stages.values() if stage.task.answered_by == role]
        try:
            for stage in (stage for stage in stages if stage.label not in self.runs):
                self._run(stage)
            for stage in (stage for stage in stages if stage.label in self._plan.follow_ups):
                self._follow_up(stage.label)
        except BaseException as error:
            self._folder.mark_incomplete(redact(str(error)) or type(error).__name__)
            raise

    def _run(self, planned: Stage) -> None:
        """Feeds one stage the earlier replies, asks its model, and saves the result."""
        stage, record = self._fed(planned), self._pending[planned.label]
        model = self._models[stage.task.answered_by]
        scored = ask_and_check(stage, model, self._cache)
        if scored.usage and not (scored.usage.sent or record.race):
            whose = ", ".join(filter(None, [self._checkpoint.name, stage.label]))
            logger.info("%s: all %d replies are stored already", whose, scored.usage.requests)
        self.runs[stage.label] = described(
            record, stage, scored, self._plan.benchmark(stage), model.spec
        )
        self._unsaved.append(stage)
        if waiting := self._waiting.get(stage.benchmark):
            if not waiting.keys() <= self.runs.keys():
                return
            self._folder.begin(self._waiting.pop(stage.benchmark), kept=self.runs)
            self._folder.pending_mark(stage.benchmark).unlink(missing_ok=True)
            self._keep_config()
        for answered in [other for other in self._unsaved if other.benchmark == stage.benchmark]:
            self._unsaved.remove(answered)
            self._save(answered)

    def _fed(self, planned: Stage) -> Stage:
        if not planned.reads:
            return replace(planned)  # a copy, so that the plan does not keep its requests in memory
        earlier = self.runs[planned.reads]
        replies = EarlierStage.of(earlier.scored, earlier.record)
        return with_items(fed(planned, replies, allow_missing=True))

    def results(self) -> list[Result]:
        """Returns the results that were asked for, without the stages that only fed them."""
        link(list(self.runs.values()))
        results = []
        for label in self._plan.wanted:
            results.append(result := result_of(self.runs[label]))
            add_notes(result, [note for model in self._models.values() for note in model.notes])
            earlier = self._stages[label].reads
            while earlier:
                result["files"] = files_of(self.runs[earlier].record) | result["files"]
                earlier = self._stages[earlier].reads
            if summary := self._summaries.get(label):
                add_summary(result, summary)
        return results

    def _begin(self) -> None:
        """Keeps the results that are still valid, and plans the records of the others."""
        records: dict[str, TaskRecord] = {}
        for label, stage in self._stages.items():
            records[label] = self._planned_record(stage, records)
            self._given[label] = _digest_of(stage, records[label])
            if self._stands(stage):
                if (model := self._models[stage.task.answered_by]).may_have_changed:
                    check_finished(self._fed(stage), model, self._cache)
                logger.info("%s is finished already, so its files are kept as they are.", label)
                self._folder.reuse(label)
                record, benchmark = self._folder.tasks[label], self._plan.benchmark(stage)
                scored = read_items(stage.task, record, stage.docs)
                self.runs[label] = TaskRun(record, benchmark, scored, stage.options)
        self._pending = {label: records[label] for label in records if label not in self.runs}
        for name, labels in map_reduce(self._pending, lambda k: records[k].benchmark).items():
            pending = {label: records[label] for label in labels}
            if self._folder.holds_a_result(labels):
                self._waiting[str(name)] = pending
                write_text(self._folder.pending_mark(name), "")
            else:
                self._folder.begin(pending, kept=self.runs)
        for name in {record.benchmark for record in records.values()} - self._waiting.keys():
            self._folder.pending_mark(name).unlink(missing_ok=True)
        if not self._waiting:
            self._keep_config()

    def _keep_config(self) -> None:
        write_text(config_path(self._folder.path), self._config)

    def _planned_record(self, stage: Stage, earlier: Mapping[str, TaskRecord]) -> TaskRecord:
        task, benchmark = stage.task, self._plan.benchmark(stage)
        docs = stage.data if stage.data and task.has_varying_items else stage.docs
        images = [image.source.digest() for doc in stage.docs for image in task.images(doc)]
        record = TaskRecord(
            benchmark=benchmark.name,
            task=task.name,
            answered_by=task.answered_by,
            version=task.version,
            options=stage.options.with_whole_paths(),
            asked_generation_kwargs=stage.decoding,
            limit=stage.count,
            preparatory=not self._plan.has_a_result(stage)
            or stage.split in benchmark.preparatory_splits,
            data_digest=digest([list(map(question_fields, docs)), images]),
            name=self._checkpoint.name,
            step=None if task.is_for_reader else self._checkpoint.step,
            command=self._plan.settings.command,
            working_directory=str(Path.cwd()),
            seed=self._plan.settings.seed,
            model=self._models[task.answered_by].spec.describe(),
            status="running",
        )
        if stage.race or (stage.reads and earlier[stage.reads].race):
            record.race = stage.race[0] if stage.race else earlier[str(stage.reads)].race
        record.credit(earlier[stage.reads] if stage.reads else stage.earlier)
        if parent := stage.control_of:
            record.control_of = parent
            if not task.has_varying_items:
                record.control_items = items_digest(self._stages[parent].docs)
        return record

    def _stands(self, stage: Stage) -> bool:
        """Decides whether a saved result is still valid. The hooks of a task from outside could
        have changed unseen, and an unfinished reply may be asked for again."""
        record = self._folder.tasks.get(stage.label)
        if not (record and record.status == "complete" and stage.task.is_built_in):
            return False
        is_open = record.unfinished or stage.label in self._plan.follow_ups
        was_cut = any(note.kind == kinds.FILLED_CONTEXT.name for note in record.typed_caveats)
        if is_open or was_cut or stage.reads not in (None, *self.runs):
            return False
        try:
            return record.seal == self._seal(stage, record)
        except OSError:
            return False

    def _seal(self, stage: Stage, record: TaskRecord) -> str:
        with self._replies_file(stage).open("rb") as file:
            replies = xxhash.xxh3_128_hexdigest(file.read(record.sealed_bytes))
        files = [quick_digest(path) for path in map(record.file, record.files) if path]
        earlier = self._folder.tasks[stage.reads].seal if stage.reads else None
        return digest([self._given[stage.label], earlier, files, replies])

    def _replies_file(self, stage: Stage) -> Path:
        return replies_file(self._folder.path, stage.replies_name)

    def _save(self, stage: Stage) -> None:
        record = self._folder.tasks[stage.label]
        write_files(self._folder, stage, self.runs[stage.label])
        record.status = "running" if stage.label in self._plan.follow_ups else "complete"
        record.sealed_bytes = self._replies_file(stage).stat().st_size
        record.seal = self._seal(stage, record)
        self._folder.save()

    def _follow_up(self, label: str) -> None:
        follow_up = self._plan.follow_ups[label]
        further = [self.runs[stage.label] for stage in follow_up.stages]
        summary = keep_summary(self._folder, label, *follow_up.finish(self.runs[label], further))
        self._summaries[label], self._folder.tasks[label].status = summary, "complete"
        self._folder.save()


def _digest_of(stage: Stage, planned: TaskRecord) -> str:
    inputs = list(unique_justseen((caption_id(doc), doc.get("inputs")) for doc in stage.docs))
    documents, versions = stage.documents, [file.metadata for file in stage.task.files]
    notes = list(map(str, documents.notes))
    return digest(
        [planned.model_dump(), inputs, notes, documents.stamp, versions, package_versions()]
    )


def _notes_on_model(spec: ModelSpec) -> list[Note]:
    if (origin := get_loaded_from(spec)) is None:
        return []
    role, notes = spec.role, []
    if origin.is_base_model:
        notes.append(kinds.BASE_MODEL(adapter=origin.adapter[0], base=origin.weights, role=role))
    if origin.overridden:
        notes.append(kinds.OVERRIDDEN(parts=" and ".join(origin.overridden), role=role))
    return notes


def _read_served_revisions(usage: Usage, spec: ModelSpec) -> dict[str, str]:
    """What a server listed of its model, and any other name that its responses gave."""
    revisions: dict[str, str] = {}
    for settings in reversed(usage.settings):
        revisions |= {name: settings[name] for name in (SERVED, ANSWERED_AS) if name in settings}
    return {
        name: value
        for name, value in revisions.items()
        if (name, value) != (ANSWERED_AS, spec.name)
    }


def described(
    record: TaskRecord, stage: Stage, scored: Scored, benchmark: Benchmark, spec: ModelSpec
) -> TaskRun:
    """Adds to a stage's record how its replies were made. Nothing is written yet."""
    assert scored.usage
    record.credit(stage.earlier)  # which has its digests by now
    record.model, record.replies = spec.describe(), scored.usage
    record.model.parameters = parameter_count(spec)
    record.model.loaded_from = get_loaded_from(spec)
    record.model.revisions = record.model.revisions | _read_served_revisions(scored.usage, spec)
    asked = ((name, reply) for name, replies in scored.replies.items() for reply in replies)
    record.prompt = next((WholePrompt(id=n, text=r.prompt) for n, r in asked if r.prompt), None)
    record.generation_kwargs = decoding_used(stage.decoding, scored.usage)
    caveats = [*stage.documents.notes, *_notes_on_model(spec), *notes_on_replies(stage, scored)]
    record.typed_caveats, record.provenance = distinct_notes(caveats), provenance_of(scored, record)
    record.n = len(scored.docs)
    return TaskRun(record, benchmark, scored, stage.options)


def write_files(folder: RunFolder, stage: Stage, run: TaskRun) -> None:
    """The folder must have begun the run's record."""
    from tellback.harness.logs import write_logs  # the harness takes a second to import

    write_logs(stage, run.scored, run.record, folder)
    keep_result(folder, run)
