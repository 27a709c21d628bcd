"""Turns a run's settings into plans, and loads and validates their data before any model loads."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from more_itertools import flatten, unique_everseen

from tellback.captions.chain import (
    score_placeholder_reply,
    with_given_captions,
    with_placeholder_replies,
)
from tellback.models.spec import ModelSpec
from tellback.results.folder import is_sweep_folder, read_folder, read_sweep_members
from tellback.results.record import TaskRecord
from tellback.runner.checkpoints import Checkpoint, assign_folder_names, read_checkpoints
from tellback.runner.given_captions import find_caption_files, list_captioners
from tellback.runner.plan import CommandPlan, Plan
from tellback.runner.selection import Selection, assign_options, select, split_by_data_set
from tellback.runner.settings import RunSettings, split_names
from tellback.runner.validation import (
    validate_caption_media,
    validate_controls,
    validate_model,
    validate_prompt_options,
    validate_readers,
    validate_shared_captions,
)
from tellback.stage import Stage
from tellback.tasks.definition import Role, TaskDefinition
from tellback.tasks.documents import get_caption_id, get_item_id
from tellback.tasks.options import Options
from tellback.tasks.registry import BUILT_IN, Registry
from tellback.utils.arguments import parse_arguments
from tellback.utils.errors import InputError, unknown_name_error
from tellback.utils.files import digest
from tellback.utils.media.images import check_images


def plan_command(settings: RunSettings, registry: Registry) -> CommandPlan:
    """Returns the plans of every checkpoint, benchmark and data set that the settings name."""
    readers, folder = settings.readers, settings.folder
    selections = select(registry, split_names(settings.benchmark), split_names(settings.task))
    assign_options(selections, settings.options, data=settings.data, split=settings.split)
    selections = split_by_data_set(selections)
    files = find_caption_files(settings.captions, selections)

    saved = _read_saved_records(folder) if folder else []

    def plan_with(captions: Mapping[str, Path], gen_kwargs: Mapping[str, Any]) -> list[Plan]:
        """Plans each benchmark with these caption files and a checkpoint's generation settings."""
        chosen = [
            selection.with_overrides(captions=captions[selection.title])
            if selection.title in captions
            else selection
            for selection in selections
            if selection.title in captions or selection.title not in files
        ]
        plans = _plan_selections(settings, registry, chosen, readers, gen_kwargs)
        return [_keep_saved_set_name(plan, saved) for plan in plans]

    checkpoints, is_sweep = read_checkpoints(
        settings.shared,
        settings.model,
        settings.model_args,
        settings.processor_args,
        settings.models,
    )
    has_several_files = any(len(paths) > 1 for paths in files.values())
    has_a_model = checkpoints[0].spec is not None
    joins_a_sweep = folder is not None and is_sweep_folder(folder)
    if has_several_files and has_a_model:
        raise InputError(
            "With several --captions, each file stands for a model, and no model is run. Leave "
            "out --model_args."
        )
    plans: dict[Checkpoint, list[Plan]] = {}
    if has_several_files or (files and joins_a_sweep and not has_a_model):
        for captioner in assign_folder_names(list_captioners(files), folder):
            plans[captioner] = plan_with(captioner.captions, {})
            validate_model(plans[captioner], None)
    else:
        if is_sweep or (joins_a_sweep and has_a_model):
            checkpoints = assign_folder_names(checkpoints, folder)
        captions = {title: paths[0] for title, paths in files.items()}
        all_gen_kwargs = unique_everseen((c.gen_kwargs for c in checkpoints), digest)
        by_decoding = {digest(kwargs): plan_with(captions, kwargs) for kwargs in all_gen_kwargs}
        plans = {c: by_decoding[digest(c.gen_kwargs)] for c in checkpoints}
        first_stages = [stage for plan in plans[checkpoints[0]] for stage in plan.first_stages]
        if is_sweep and any(stage.task.reads for stage in first_stages):
            raise InputError(
                "--captions cannot stand for several models at once. Leave out --captions, or "
                "name only one model."
            )
    validate_readers(next(iter(plans.values())))
    return CommandPlan(settings, registry, plans)


def _read_saved_records(folder: Path) -> list[TaskRecord]:
    """Returns the records in a run folder, and in those of any sweep below it."""
    records = list(flatten(read_sweep_members(folder).values()))
    with suppress(InputError):  # locking the folder will say what is wrong with its index
        records += read_folder(folder).records
    return records


def _keep_saved_set_name(plan: Plan, saved: Sequence[TaskRecord]) -> Plan:
    """Returns the plan with the name under which the folder already has its data set. That is the
    set at the same path, or one with the same questions whose file has been renamed."""
    path, last = plan.data_set.path, plan.stages[-1]
    if path is None or getattr(last.options, "name", None):
        return plan
    unnamed = [r for r in saved if r.benchmark == plan.benchmark.name and not r.options.get("name")]
    same = [record for record in unnamed if record.data_set.path == path]
    if not any(record.data_set.matches(plan.data_set) for record in unnamed):
        gone = [r for r in unnamed if r.data_set.path and not Path(r.data_set.path).exists()]
        same = [r for r in gone if r.set_digest == last.original_documents.digest]
    if not same:
        return plan
    return replace(plan, data_set=plan.data_set.replace(name=same[0].data_set.name))


def _plan_selections(
    settings: RunSettings,
    registry: Registry,
    selections: Sequence[Selection],
    readers: Mapping[Role, ModelSpec],
    checkpoint_gen_kwargs: Mapping[str, Any],
) -> list[Plan]:
    """Returns a plan for each selection. A checkpoint's generation settings override the run's."""
    gen_kwargs = {
        "model": parse_arguments(settings.gen_kwargs, "--gen_kwargs") | dict(checkpoint_gen_kwargs),
        "reader": parse_arguments(settings.reader_gen_kwargs, "--reader_gen_kwargs"),
        "checker": parse_arguments(settings.checker_gen_kwargs, "--checker_gen_kwargs"),
    }
    plans = [
        _Planner(selection, settings, readers, gen_kwargs, registry.task_names).build_plan()
        for selection in selections
    ]
    if settings.calibration and not any(plan.follow_ups for plan in plans):
        raise InputError("None of these benchmarks can be calibrated. Leave out --calibrate.")
    validate_prompt_options([stage for plan in plans for stage in plan.stages])
    validate_shared_captions(plans)
    return plans


class _Planner:
    """Builds the plan of one benchmark on one data set."""

    def __init__(
        self,
        selection: Selection,
        settings: RunSettings,
        readers: Mapping[Role, ModelSpec],
        gen_kwargs: Mapping[str, Mapping[str, Any]],  # by role
        task_names: Collection[str],
    ) -> None:
        """Starts an empty plan for one benchmark and data set."""
        self._selection, self._settings = selection, settings
        self._gen_kwargs, self._task_names = gen_kwargs, task_names
        self._plan = Plan(
            selection.benchmark,
            selection.data_set,
            readers=readers,
            is_one_of_several=selection.set_name is not None,
        )
        self._stages: dict[str, Stage] = {}
        self._parsed_options: dict[object, Options] = {}

    def build_plan(self) -> Plan:
        """Returns the plan: the chosen tasks, the stages that they read, and any calibration."""
        selection, benchmark = self._selection, self._plan.benchmark
        task = benchmark.get_task(selection.tasks[0])
        options = self._parse_options(task, selection.get_options(task.name))
        names = selection.choose_tasks(options, has_checker="checker" in self._plan.readers)
        scored = [name for name in names if name in benchmark.tasks]
        wanted = [self._add_chain(name) for name in scored or names]
        validate_controls(wanted, benchmark)
        follow_ups, flags = {}, self._settings.calibration
        if flags and benchmark.follow_up and scored:
            for stage in wanted:
                follow_up = benchmark.follow_up(stage, flags)
                further = [self._add_stage(self._plan.label_stage(s)) for s in follow_up.stages]
                follow_ups[stage.label] = replace(follow_up, stages=further)
        stages, labels = list(self._stages.values()), [stage.label for stage in wanted]
        return replace(self._plan, stages=stages, wanted=labels, follow_ups=follow_ups)

    def _add_stage(self, stage: Stage) -> Stage:
        """Adds a stage unless its label is there already. A faulty headline, template or image is
        refused here, before a model loads."""
        if stage.docs:
            stage.task.choose_headline(list(stage.task.build_metrics(stage.docs)))
            stage.task.build_prompts(stage.docs[0])
            check_images(image for doc in stage.docs for image in stage.task.load_images(doc))
        return self._stages.setdefault(stage.label, stage)

    def _add_chain(self, name: str) -> Stage:
        """Adds a task after the stages that it reads, and returns its stage. Captions that were
        given replace the stages of the model under test."""
        benchmark, given = self._plan.benchmark, self._selection.get_options(name)
        last_task = benchmark.get_task(name)
        reads = any(task.reads for task in self._selection.related_tasks)
        chain = last_task.chain
        if given.get("captions") and reads:
            if not (last_task.is_for_reader and last_task.captioning):
                raise InputError(
                    "--captions stands for the stages that the model answers before the reader's, "
                    f"and {name} has no such stages. Leave it out."
                )
            chain = [task for task in chain if task.is_for_reader]
        stage = None
        for task in chain:
            options = self._parse_options(task, given)
            label = benchmark.format_label(task.name, getattr(options, "split", None))
            if label in self._stages:
                stage = self._stages[label]
                continue
            stage = self._add_stage(self._plan.label_stage(self._build_stage(task, options, stage)))
            if last_task.reads and stage.docs and benchmark.family not in BUILT_IN:
                score_placeholder_reply(stage)
        assert stage
        return stage

    def _parse_options(self, task: TaskDefinition, given: Mapping[str, Any]) -> Options:
        """Parses a task's options. Stages with equal options share them, and read the data once."""
        given = self._selection.drop_other_stages_options(task, given)
        key = task.options, digest(given)
        if key not in self._parsed_options:
            self._parsed_options[key] = task.options.parse(given)
        return self._parsed_options[key]

    def _build_stage(self, task: TaskDefinition, options: Options, earlier: Stage | None) -> Stage:
        """Loads a task's documents. If it reads `earlier`, they hold placeholder replies."""
        gen_kwargs = select_gen_kwargs(
            task.name, self._gen_kwargs[task.answered_by], self._task_names
        )
        decoding = task.build_decoding(options, gen_kwargs)
        stage = Stage(task, options, task.load_documents(options, inputs=True), decoding)
        if earlier is None:
            stage = replace(stage, limit=self._settings.limit)
            if task.reads:
                stage = with_given_captions(stage)
                validate_caption_media(stage)
            return stage
        covered = set(map(get_item_id, earlier.docs)) | {doc["id"] for doc in earlier.docs}
        if earlier.limit is not None and covered.isdisjoint(map(get_caption_id, stage.documents)):
            raise InputError(f"None of the {stage.unit} within --limit has a question. Raise it.")
        return replace(with_placeholder_replies(stage, earlier), reads=earlier.label)


def select_gen_kwargs(
    task: str, given: Mapping[str, Any], tasks: Collection[str]
) -> dict[str, Any]:
    """Returns one task's generation settings: the plain ones in `given`, overridden by those under
    the task's name. `tasks` names all tasks, so that a misspelt name is refused."""
    shared = {key: value for key, value in given.items() if key not in tasks}
    for key, value in shared.items():
        if isinstance(value, Mapping) and get_close_matches(key, tasks, cutoff=0.8):
            raise unknown_name_error("task in the generation settings:", key, tasks)
    return {**shared, **given.get(task, {})}
