"""Builds the records of an evaluation's stages: first as planned, and then with their results."""

from tellback.models.checks import count_parameters, get_loaded_from
from tellback.models.record import ANSWERED_AS, SERVED, ModelRecord
from tellback.models.spec import ModelSpec
from tellback.results.provenance import compute_provenance
from tellback.results.record import (
    Generation,
    Lineage,
    StageIdentity,
    StageInputs,
    TaskRecord,
    Usage,
    WholePrompt,
    build_lineage,
)
from tellback.results.scored import Scored
from tellback.runner.evaluation import Evaluation
from tellback.runner.stage_runner import AnsweredStage
from tellback.runner.usage import find_applied_decoding
from tellback.stage import Stage
from tellback.tasks.documents import digest_questions


def plan_records(evaluation: Evaluation) -> dict[str, TaskRecord]:
    """Returns each stage's record by its label, with all that is known before the stage runs."""
    assert evaluation.destination
    records: dict[str, TaskRecord] = {}
    for stage in evaluation.stages:
        earlier = records[stage.reads] if stage.reads else stage.earlier
        step = None if stage.task.is_for_reader else evaluation.runner.checkpoint.step
        record = TaskRecord(task=stage.task.name, label=stage.label).with_parts(
            _build_identity(evaluation, stage),
            _build_inputs(evaluation, stage),
            evaluation.destination.invocation,
            build_lineage(earlier) if earlier else Lineage(step=step),
        )
        if stage.reads and (race := records[stage.reads].race):
            record = record.replace(race=race.for_task(stage.task.name))
        if stage.control_of and stage.control_of.label not in records:
            record = record.replace(options={})  # an audit's control suits any run of its questions
        records[stage.label] = record
    return records


def _build_identity(evaluation: Evaluation, stage: Stage) -> StageIdentity:
    """Returns the record fields that identify a stage: its task, data set, checkpoint and role."""
    plan, parent = evaluation.plan, stage.control_of
    identity = StageIdentity(
        task=stage.task.name,
        benchmark=plan.benchmark.name,
        data_set=plan.data_set,
        name=evaluation.runner.checkpoint.name,
        answered_by=stage.task.answered_by,
        preparatory=not plan.has_a_score(stage) or stage.split in plan.benchmark.preparatory_splits,
    )
    if parent is None:
        return identity
    if stage.task.has_varying_items:
        return identity.replace(control_of=parent.label)
    return identity.replace(control_of=parent.label, control_items=digest_questions(parent.docs))


def _build_inputs(evaluation: Evaluation, stage: Stage) -> StageInputs:
    """Returns the record fields that a stage ran with: model, options, decoding, seed and data."""
    model = evaluation.runner.get_model(stage)
    inputs = StageInputs(
        version=stage.task.version,
        model=model.spec.describe(),
        options=stage.options.dump_with_paths(),
        asked_generation_kwargs=stage.decoding,
        seed=model.seed,
        limit=stage.count,
        data_digest=stage.data_digest,
        set_digest=None if stage.control_of else stage.original_documents.digest,
    )
    return inputs.replace(race=stage.race[0]) if stage.race else inputs


def add_generation(planned: TaskRecord, answered: AnsweredStage, spec: ModelSpec) -> TaskRecord:
    """Returns a planned record with the model, the settings and the digests behind its replies."""
    scored = answered.scored
    assert scored.usage
    record = planned.replace(model=_describe_loaded_model(spec, scored.usage))
    return record.with_parts(
        Generation(
            generation_kwargs=find_applied_decoding(answered.stage.decoding, scored.usage),
            replies=scored.usage,
            prompt=_find_whole_prompt(scored),
            provenance=compute_provenance(scored, record),
            typed_caveats=list(answered.caveats),
        )
    )


def _find_whole_prompt(scored: Scored) -> WholePrompt | None:
    """Returns the first prompt that was stored with its reply, as the model got it."""
    for name, replies in scored.replies.items():
        for reply in replies:
            if reply.prompt:
                return WholePrompt(id=name, text=reply.prompt)
    return None


def _describe_loaded_model(spec: ModelSpec, usage: Usage) -> ModelRecord:
    """Returns a model's record with its size, its files, and what its server said of it."""
    model, served = spec.describe(), dict[str, str]()
    for settings in reversed(usage.settings):
        served |= {name: settings[name] for name in (SERVED, ANSWERED_AS) if name in settings}
    if served.get(ANSWERED_AS) == spec.name:
        del served[ANSWERED_AS]
    details = {
        "parameters": count_parameters(spec),
        "loaded_from": get_loaded_from(spec),
        "revisions": model.revisions | served,
    }
    return model.model_copy(update=details)
