"""`tellback audit reader` and `tellback audit questions`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NotRequired

from tellback.authoring import audit
from tellback.captions.chain import with_given_captions
from tellback.captions.controls import SHUFFLES, attach_captions
from tellback.captions.mcqa import is_multiple_choice
from tellback.models.checks import check_spec, resolve_video_mode
from tellback.models.generation import Decoding
from tellback.models.spec import ModelArguments, ModelSpec
from tellback.results.locked_folder import LockedFolder
from tellback.results.notes import Printable, add_notes, serialise_notes
from tellback.results.record import DataSet, Invocation
from tellback.runner.ask import open_workspace
from tellback.runner.cache import ReplyCache
from tellback.runner.evaluation import Destination
from tellback.runner.handle import ModelHandle
from tellback.runner.plan import Plan
from tellback.runner.planner import select_gen_kwargs
from tellback.runner.selection import Selection, assign_options
from tellback.runner.stage_runner import StageRunner
from tellback.stage import Stage, check_limit
from tellback.tasks.benchmark import Benchmark
from tellback.tasks.definition import Role, TaskDefinition
from tellback.tasks.documents import Documents, get_caption_id
from tellback.tasks.options import user_path
from tellback.tasks.registry import IncludePath, Registry
from tellback.utils.arguments import Arguments, parse_arguments
from tellback.utils.errors import InputError
from tellback.utils.media.images import check_images
from tellback.utils.render.cells import Unit, number
from tellback.utils.render.tables import Table


class ReaderAudit(Printable):
    benchmark: str
    n: int
    fit: bool
    readers: list[audit.ReaderFigures]
    comparison: NotRequired[audit.ReaderComparison]
    verdict: str


class QuestionAudit(Printable):
    scores: dict[str, audit.MeanWithError]
    guessable: list[dict[str, str | int]]
    benchmark: str
    n: int
    verdict: str


def _load_questions(
    name: str | None,
    registry: Registry,
    limit: float | None,
    options: Mapping[str, Any] | None,
    data: str | Path | None,
    captions: str | Path | None,
) -> tuple[Benchmark, Stage]:
    """Returns a benchmark and its reader's stage, with any given captions or else references."""
    source = data or (options or {}).get("data")
    benchmark = registry.find(name) if name else registry.find_for_data(source)
    if (task := benchmark.get_task()).is_for_reader and not task.controls:
        raise InputError(
            f"{benchmark.name} cannot be audited, because an audit is built on the controls, and "
            "its task has none. Add `controls` to that task's file, as the manual's page on hooks "
            "describes."
        )
    if not task.controls:
        raise InputError(
            f"{benchmark.name} has no reader to audit. Name a benchmark that reads captions, such "
            "as captionqa."
        )
    check_limit(limit)
    selection = Selection(benchmark)
    assign_options([selection], options, data=data, captions=captions)
    unparsed = selection.drop_other_stages_options(task, selection.get_options(task.name))
    parsed = task.options.parse(unparsed)
    documents = task.load_documents(parsed, inputs=False)
    stage = Stage(task, parsed, documents, task.build_decoding(parsed, {}), limit)
    if "captions" in unparsed:
        return benchmark, with_given_captions(stage)
    references = {get_caption_id(d): d["reference"] for d in stage.docs if d.get("reference")}
    if all(get_caption_id(doc) in references for doc in stage.docs):
        notes = [*stage.documents.notes, "The set's references serve as the true captions."]
        documents = Documents(attach_captions(stage.docs, references), notes)
        stage = replace(stage, documents=documents, limit=None)
    return benchmark, stage


def _plan_questions(benchmark: Benchmark, questions: Stage) -> Plan:
    """Returns a plan whose only stage is that of the audited questions."""
    plan = Plan(benchmark, DataSet.from_options(questions.options.dump_with_paths()))
    return replace(plan, stages=[plan.label_stage(questions)])


def _plan_reader_work(
    registry: Registry, benchmark: Benchmark, questions: Stage, gen_kwargs: Arguments
) -> audit.ReaderWork:
    """Builds the stages that a run would give its reader, with the same generation settings."""
    options, kwargs = questions.options, parse_arguments(gen_kwargs, "--reader_gen_kwargs")

    def build_stage(task: TaskDefinition) -> Stage:
        """Builds a task's stage with the reader's generation settings."""
        decoding = task.build_decoding(
            options, select_gen_kwargs(task.name, kwargs, registry.task_names)
        )
        if task is questions.task:
            return replace(questions, decoding=decoding)
        return Stage(task, options, task.load_documents(options, inputs=False), decoding)

    chosen = map(benchmark.get_task, Selection(benchmark).choose_tasks(options, has_checker=False))
    grading = next((task for task in chosen if task.reads == questions.task.name), None)
    tests = [
        (test, benchmark.definitions[test.task] if test.task else questions.task)
        for test in benchmark.reader_tests(options, questions.docs)
    ]
    return audit.ReaderWork(
        plan=_plan_questions(benchmark, questions),
        questions=build_stage(questions.task),
        grading=build_stage(grading) if grading else None,
        # A variant of one task does not run the others.
        tests=[
            (test, build_stage(task)) for test, task in tests if task.name in benchmark.all_tasks
        ],
    )


def _require_reader(spec: ModelSpec | None) -> ModelSpec:
    """Returns the reader's spec, and raises if the spec is missing or invalid."""
    if spec is None:
        raise InputError("An audit needs a reader. Add --reader hf --reader_args pretrained=NAME.")
    check_spec(spec, shows_images=False)
    return spec


def audit_reader(
    benchmark: str | None = None,
    *,
    data: str | Path | None = None,
    captions: str | Path | None = None,
    reader: Any = None,
    reader_args: Arguments = None,
    reader_gen_kwargs: Arguments = None,
    second_reader: Any = None,
    second_reader_args: Arguments = None,
    options: Mapping[str, Any] | None = None,
    batch_size: int | str | None = None,
    device: str | None = None,
    limit: float | None = None,
    output_path: str | Path | None = None,
    include_path: IncludePath = None,
) -> ReaderAudit:
    """Measures a reader on a question set whose captions are known to be true."""
    registry = Registry(include_path)
    chosen, questions = _load_questions(benchmark, registry, limit, options, data, captions)
    if "inputs" not in questions.docs[0]:
        raise InputError("Auditing a reader needs true captions. Give them with --captions.")
    if len({doc["inputs"]["caption"] for doc in questions.docs}) < 2:
        raise InputError(
            "The audit swaps captions between items, so it needs at least two different "
            "captions. Add items or raise --limit."
        )
    work = _plan_reader_work(registry, chosen, questions, reader_gen_kwargs)
    shared = ModelArguments(batch_size, device)
    second = shared.build_reader_spec(second_reader, second_reader_args, "second_reader")
    readers = [_require_reader(shared.build_reader_spec(reader, reader_args))]
    if second:
        readers.append(_require_reader(second))
    with open_workspace(user_path(output_path) if output_path else None) as (folder, worker):
        cache = ReplyCache(folder.path)
        runners = [StageRunner({"reader": ModelHandle(spec, worker)}, cache) for spec in readers]
        audits = [audit.audit_reader(work, runner) for runner in runners]
    figures = [each for each, _ in audits]
    result = ReaderAudit(
        benchmark=chosen.name,
        n=len(questions.docs),
        fit=figures[0]["fit"],
        readers=figures,
        verdict="\n".join(each["verdict"] for each in figures),
        tables=[audit.build_reader_table(figures, len(questions.docs))],
        notes=[],
        typed_notes=[],
        files={},
    )
    add_notes(result, questions.documents.notes)
    if second:
        comparison = result["comparison"] = audit.compare_readers(audits)
        credit = " against ".join(f"{share:.0%}" for share in comparison["unearned_credit"])
        note = (
            f"The readers agree on {comparison['agreement']:.0%} of the questions. "
            f"{comparison['more_lenient'] or 'Neither'} is the more lenient (right with an empty "
            f"or swapped caption: {credit})."
        )
        add_notes(result, [note])
    return result


def _has_blind_score(folder: LockedFolder, plan: Plan) -> bool:
    """Returns whether the folder has a run of the plan's questions with the option `blind`."""
    return any(
        record.task == plan.stages[0].task.name
        and record.data_set.matches(plan.data_set)
        and record.options.get("blind")
        for record in folder.index.tasks.values()
    )


def _build_media_stage(questions: Stage, model: ModelSpec) -> Stage:
    """Builds the stage that shows the questions' images or clips, and checks that they load."""
    task, options = questions.task.chain[0], questions.options
    stage = Stage(task, options, task.load_documents(options, inputs=True), Decoding())
    if stage.video_input:
        stage = stage.with_video_mode(resolve_video_mode(model, stage.video_input))
    ids = set(map(get_caption_id, questions.docs))
    check_images(image for doc in stage.docs if doc["id"] in ids for image in task.load_images(doc))
    return stage


def audit_questions(
    benchmark: str | None = None,
    *,
    data: str | Path | None = None,
    captions: str | Path | None = None,
    reader: Any = None,
    reader_args: Arguments = None,
    model: Any = None,
    model_args: Arguments = None,
    processor_args: Arguments = None,
    options: Mapping[str, Any] | None = None,
    batch_size: int | str | None = None,
    device: str | None = None,
    limit: float | None = None,
    output_path: str | Path | None = None,
    include_path: IncludePath = None,
) -> QuestionAudit:
    """Lists the questions that a reader can guess without a caption. With a `model`, also scores
    that model's answers from the images or clips."""
    registry = Registry(include_path)
    chosen, questions = _load_questions(benchmark, registry, limit, options, data, captions)
    if not all(map(is_multiple_choice, questions.docs)):
        raise InputError(
            f"Only multiple-choice questions can be audited. For {chosen.name}, add --option "
            "blind=true or --option direct=true to `tellback run`."
        )
    shared, notes = ModelArguments(batch_size, device), list(questions.documents.notes)
    reader_spec, media_stage = _require_reader(shared.build_reader_spec(reader, reader_args)), None
    if vlm := shared.build_model_spec(model, model_args, processor_args):
        check_spec(vlm, shows_images=True)
        media_stage = _build_media_stage(questions, vlm)
        notes += media_stage.documents.notes
    with open_workspace(user_path(output_path) if output_path else None) as (folder, worker):
        specs: dict[Role, ModelSpec | None] = {"model": vlm, "reader": reader_spec}
        models = {role: ModelHandle(spec, worker) for role, spec in specs.items() if spec}
        runner = StageRunner(models, ReplyCache(folder.path))
        plan, destination = _plan_questions(chosen, questions), None
        if output_path and not _has_blind_score(folder, plan):
            destination = Destination(folder, Invocation())
        figures = audit.audit_questions(plan, runner, media_stage, destination)
    scores = Table(
        title="Score from each source (gap: media minus caption)",
        columns=["source", "score", "stderr"],
        rows=[
            [name, number(score["value"], Unit.SHARE), number(score["stderr"], Unit.SHARE)]
            for name, score in figures["scores"].items()
        ],
    )
    guessable = Table(
        title="Guessable with no caption",
        columns=["id", "question", f"right of {SHUFFLES}"],
        rows=[list(question.values()) for question in figures["guessable"]],
    )
    return QuestionAudit(
        benchmark=chosen.name,
        n=len(questions.docs),
        scores=figures["scores"],
        guessable=figures["guessable"],
        verdict=f"{len(guessable['rows'])} of {len(questions.docs)} questions were guessed blind.",
        tables=[table for table in (guessable, scores) if table["rows"]],
        **serialise_notes([*notes, *figures["notes"]]),
        files={},
    )
