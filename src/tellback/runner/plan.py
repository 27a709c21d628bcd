"""Turn a run's settings into a list of stages, checking all that can be checked without a model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any

from more_itertools import map_reduce

from tellback.captions.chain import fed_from_its_option, fed_on_trial, score_on_trial
from tellback.captions.controls import chained_control, control_stage
from tellback.models.checks import check_images_fit, check_spec, video_mode_for
from tellback.models.record import refuse_to_check_itself
from tellback.models.spec import ModelSpec
from tellback.models.video import VideoMode
from tellback.runner.selection import Selection
from tellback.runner.settings import RunSettings
from tellback.stage import Stage
from tellback.tasks.benchmark import Benchmark, FollowUp
from tellback.tasks.control_tasks import CONTROL_OPTIONS, control_task, controls_for
from tellback.tasks.definition import CONTROLS, Role, TaskDefinition
from tellback.tasks.documents import caption_id, get_item_id
from tellback.tasks.options import Options
from tellback.tasks.registry import BUILT_IN, Registry
from tellback.utils.arguments import parse_arguments
from tellback.utils.errors import InputError, first_few, unknown
from tellback.utils.files import digest
from tellback.utils.media.images import check_images


@dataclass(frozen=True)
class Plan:
    """Everything about a run except the model under test. Stages are in running order."""

    settings: RunSettings
    registry: Registry
    stages: list[Stage]
    wanted: list[str]  # the labels of the stages whose results were asked for
    follow_ups: dict[str, FollowUp]  # by the label of the stage that each follows
    readers: Mapping[Role, ModelSpec]  # the reader and the checker, where they are given
    _by_modes: dict[object, list[Stage]] = field(default_factory=dict, init=False)
    _by_limits: dict[object, "Plan"] = field(default_factory=dict, init=False)

    def benchmark(self, stage: Stage) -> Benchmark:
        return self.registry.find(stage.benchmark)

    @property
    def is_scored(self) -> bool:
        return any(stage.task.name in self.benchmark(stage).tasks for stage in self.stages)

    @property
    def first_stages(self) -> list[Stage]:
        return [stage for stage in self.stages if not stage.reads]

    def first_of(self, label: str) -> Stage:
        """The first stage of this one's chain."""
        stage = next(stage for stage in self.stages if stage.label == label)
        return self.first_of(stage.reads) if stage.reads else stage

    def within(self, limits: Mapping[str, int]) -> "Plan":
        """Only the chains of these first stages, each with its limit."""
        if (key := tuple(limits.items())) not in self._by_limits:
            firsts = {label: replace(self.first_of(label), limit=n) for label, n in limits.items()}
            self._by_limits[key] = self.starting_with(firsts)
        return self._by_limits[key]

    def starting_with(self, firsts: Mapping[str, Stage]) -> "Plan":
        stages: dict[str | None, Stage] = {}
        for stage in self.stages:
            if stage.label in firsts:
                stages[stage.label] = firsts[stage.label]
            elif earlier := stages.get(stage.reads):
                stages[stage.label] = fed_on_trial(stage, earlier)
        wanted = [label for label in self.wanted if label in stages]
        return replace(self, stages=list(stages.values()), wanted=wanted)

    def has_a_result(self, stage: Stage) -> bool:
        """A scored task has none if it only feeds the task that `replaces` it."""
        replaced = (s.task.config.get("replaces") for s in self.stages if s.reads == stage.label)
        is_scored = stage.task.name in self.benchmark(stage).tasks
        return is_scored and (stage.label in self.wanted or stage.task.name not in replaced)

    def stages_for(self, model: ModelSpec | None) -> list[Stage]:
        """Returns the stages in their models' video modes, followed by their controls."""
        specs, modes = {"model": model, **self.readers}, dict[str | None, VideoMode | None]()
        for stage in self.stages:
            spec, asked = specs.get(stage.task.answered_by), stage.video_input
            modes[stage.label] = (
                video_mode_for(spec, asked) if spec and asked else modes.get(stage.reads)
            )
        if (key := tuple(modes.values())) not in self._by_modes:
            stages = {s.label: s.shown_as(m) if (m := modes[s.label]) else s for s in self.stages}
            for stage in list(filter(self.has_a_result, stages.values())):
                for name in controls_for(stage.task, dict(stage.options)):
                    self._add_control(name, stage, stages)
            self._by_modes[key] = list(stages.values())
        return self._by_modes[key]

    def _add_control(self, name: str, stage: Stage, stages: dict[str, Stage]) -> Stage:
        """Adds it after any stage of the same control that it reads."""
        task, earlier = control_task(stage.task, name), stages.get(str(stage.reads))
        if earlier and task.earlier and task.earlier.control:
            earlier = self._add_control(name, earlier, stages)
        if task.reads:
            control = chained_control(name, stage, earlier)
        else:
            control = control_stage(name, stage, stages[self.first_of(stage.label).label])
        control = replace(placed(control, self.benchmark(stage)), control_of=stage.label)
        return stages.setdefault(control.label, control)

    def check_readers(self) -> None:
        by_role = map_reduce((stage.task for stage in self.stages), lambda task: task.answered_by)
        if (tasks := by_role.get("reader")) and "reader" not in self.readers:
            captioning = tasks[0].captioning
            other = f", or only caption with --task {captioning.name}" if captioning else ""
            raise InputError(
                f"{tasks[0].name} needs a text-only reader. Add --reader hf --reader_args "
                f"pretrained=NAME{other}."
            )
        if "checker" in by_role and "checker" not in self.readers:
            raise InputError(
                f"{by_role['checker'][0].name} needs a second vision model. Add --checker_args "
                "pretrained=NAME."
            )
        if "checker" in self.readers and "checker" not in by_role:
            raise InputError("None of these tasks has a checker. Leave out --checker_args.")
        for role in (role for role in self.readers if role in by_role):
            self._check(self.readers[role], role)

    def check_model(self, model: ModelSpec | None) -> None:
        if task := next((s.task for s in self.stages if not s.task.is_for_reader), None):
            if model is None:
                raise InputError(
                    f"{task.name} needs a model. Add --model hf-multimodal "
                    "--model_args pretrained=NAME."
                )
            self._check(model, "model")
        if checker := self.readers.get("checker"):
            given = [e.captioner or e.model for s in self.first_stages if (e := s.earlier)]
            for tested in filter(None, [model.describe() if model else None, *given]):
                refuse_to_check_itself(tested, checker.describe())

    def _check(self, spec: ModelSpec, role: Role) -> None:
        shown = [s for s in self.stages if s.task.answered_by == role and s.task.shows_images]
        check_spec(spec, shows_images=bool(shown))
        if shown:
            check_images_fit(spec, (i for s in shown for d in s.docs for i in s.task.images(d)))


def placed(stage: Stage, benchmark: Benchmark) -> Stage:
    label = benchmark.label(stage.task.name, stage.split)
    return replace(stage, benchmark=benchmark.name, label=label)


def plan(
    settings: RunSettings,
    registry: Registry,
    selections: Sequence[Selection],
    readers: Mapping[Role, ModelSpec],
    gen_kwargs: Mapping[str, Any],  # a checkpoint's own, over those of the command
) -> Plan:
    planner, wanted, follow_ups = _Planner(settings, registry, gen_kwargs), [], {}
    for selection in selections:
        names = planner.tasks_of(selection, has_checker="checker" in readers)
        scored = [name for name in names if name in selection.benchmark.tasks]
        wanted += (last := [planner.add_chain(selection, name) for name in scored or names])
        _check_controls(last, selection.benchmark)
    flags = settings.calibration
    for stage in wanted:
        benchmark = registry.find(stage.benchmark)
        if flags and benchmark.follow_up and stage.task.name in benchmark.tasks:
            made = benchmark.follow_up(stage, flags)
            further = [planner.add(placed(other, benchmark)) for other in made.stages]
            follow_ups[stage.label] = replace(made, stages=further)
    if flags and not follow_ups:
        raise InputError("None of these benchmarks can be calibrated. Leave out --calibrate.")
    _refuse_idle_prompts(list(planner.stages.values()))
    labels = [stage.label for stage in wanted]
    return Plan(settings, registry, list(planner.stages.values()), labels, follow_ups, readers)


class _Planner:
    def __init__(
        self, settings: RunSettings, registry: Registry, gen_kwargs: Mapping[str, Any]
    ) -> None:
        self.stages: dict[str, Stage] = {}
        self._limit, self._parsed = settings.limit, dict[object, Options]()
        self._tasks = registry.task_names
        self._gen_kwargs = {
            "model": parse_arguments(settings.gen_kwargs, "--gen_kwargs") | dict(gen_kwargs),
            "reader": parse_arguments(settings.reader_gen_kwargs, "--reader_gen_kwargs"),
            "checker": parse_arguments(settings.checker_gen_kwargs, "--checker_gen_kwargs"),
        }

    def add(self, stage: Stage) -> Stage:
        if stage.docs:  # find a faulty headline, template or image before a model loads
            stage.task.headline(list(stage.task.metrics(stage.docs)))
            stage.task.prompts(stage.docs[0])
            check_images(image for doc in stage.docs for image in stage.task.images(doc))
        return self.stages.setdefault(stage.label, stage)

    def tasks_of(self, selection: Selection, *, has_checker: bool) -> list[str]:
        task = selection.benchmark.task(selection.tasks[0])
        given = selection.known_to(task, selection.options_of(task.name))
        options = self._options(selection.benchmark, task, given)
        return selection.chosen(options, has_checker=has_checker)

    def add_chain(self, selection: Selection, name: str) -> Stage:
        """Adds a task after the stages that it reads. Given captions replace the model's stages."""
        benchmark, given = selection.benchmark, selection.options_of(name)
        last_task, earlier = benchmark.task(name), None
        has_captions = bool(given.get("captions")) and any(t.reads for t in selection.related)
        if has_captions and not (last_task.is_for_reader and last_task.captioning):
            raise InputError(
                f"--captions stands for the stages that the model answers before the reader's, and "
                f"{name} has no such stages. Leave it out."
            )
        for task in (t for t in last_task.chain if t.is_for_reader or not has_captions):
            options = self._options(benchmark, task, selection.known_to(task, given))
            if (
                label := benchmark.label(task.name, getattr(options, "split", None))
            ) in self.stages:
                earlier = self.stages[label]
                continue
            stage = placed(self._stage(task, options, earlier), benchmark)
            earlier = self.add(stage)
            if last_task.reads and stage.docs and benchmark.family not in BUILT_IN:
                score_on_trial(stage)
        assert earlier
        return earlier

    def _options(
        self, benchmark: Benchmark, task: TaskDefinition, given: Mapping[str, Any]
    ) -> Options:
        """Stages with equal options share them, and so read their data once."""
        if (key := (benchmark.name, task.options, digest(given))) not in self._parsed:
            self._parsed[key] = task.options.parse(given)
        return self._parsed[key]

    def _stage(self, task: TaskDefinition, options: Options, earlier: Stage | None) -> Stage:
        given = self._gen_kwargs[task.answered_by]
        decoding = task.decoding(options, settings_of(task.name, given, self._tasks))
        stage = Stage(task, options, task.documents(options, inputs=True), decoding)
        if earlier is None:
            stage = replace(stage, limit=self._limit)
            return _checked_media(fed_from_its_option(stage)) if task.reads else stage
        covered = set(map(get_item_id, earlier.docs)) | {doc["id"] for doc in earlier.docs}
        if earlier.limit is not None and covered.isdisjoint(map(caption_id, stage.documents)):
            raise InputError(f"None of the {stage.unit} within --limit has a question. Raise it.")
        return replace(fed_on_trial(stage, earlier), reads=earlier.label)


def settings_of(task: str, given: Mapping[str, Any], tasks: Collection[str]) -> dict[str, Any]:
    """The generation settings for one task. Those under a task's name are for that task alone."""
    shared = {key: value for key, value in given.items() if key not in tasks}
    for key in (key for key, value in shared.items() if isinstance(value, Mapping)):
        if get_close_matches(key, tasks, cutoff=0.8):
            raise unknown("task in the generation settings:", key, tasks)
    return {**shared, **given.get(task, {})}


def _refuse_idle_prompts(stages: Sequence[Stage]) -> None:
    """A user who gives a prompt believes that the captions follow it."""
    if any(stage.task.writes_captions for stage in stages):
        return
    for stage in (stage for stage in stages if stage.task.reads and not stage.reads):
        given, used = stage.options.with_whole_paths(), stage.earlier and stage.earlier.options
        known = stage.task.default_options | (used or {})
        for name in (n for n in stage.options.prompt_options() if given[n] != known.get(n)):
            raise InputError(
                f"The option {name} says how to ask for captions, but --captions gives captions "
                "that are written already. Leave one of them out."
            )


def _check_controls(wanted: Sequence[Stage], benchmark: Benchmark) -> None:
    """`wanted` are the last stages of one benchmark."""
    offered = {name for task in benchmark.tasks for name in benchmark.task(task).controls}
    asked = [name for name in CONTROL_OPTIONS if getattr(wanted[0].options, name, None)]
    for name in (name for name in asked if name in CONTROLS and name not in offered):
        raise InputError(
            f"{benchmark.name} has no control {name}. Leave that option out, or add `controls: "
            f"[{name}]` to its task's file."
        )
    if asked and wanted[0].task.name not in benchmark.tasks:
        raise InputError(
            f"The option {asked[0]} adds a score beside the reader's, and this run only captions. "
            "Leave it out, or leave out --task."
        )
    for name in set(asked) & set(CONTROLS) - {c for stage in wanted for c in stage.task.controls}:
        raise InputError(f"{wanted[0].task.name} has no control {name}. Leave that option out.")
    if "direct" in asked and getattr(wanted[0].options, "captions", None):
        raise InputError(
            "The option direct has the captioning model answer the questions itself, so it does "
            "not go with --captions. Add it to the command that wrote them, which reuses them."
        )


def _checked_media(stage: Stage) -> Stage:
    """Refuses captions that were written about other media with the same ids. Missing media pass,
    because the reader does not need them."""
    task, options = stage.task.captioning, stage.options
    made = stage.earlier.options if stage.earlier else {}
    described = {caption_id(doc): doc["inputs"].get("described") for doc in stage.documents}
    is_its_data = made.get("data") == options.with_whole_paths()["data"]
    if not task or is_its_data or not any(described.values()):
        return stage
    given = (
        made | options.model_dump(exclude_unset=True, exclude={"captions"}) | {"data": options.data}
    )
    try:
        known = task.options.parse({k: given[k] for k in given.keys() & task.options.model_fields})
        other = [
            doc["id"]
            for doc in task.documents(known, inputs=True)
            if described.get(doc["id"])
            and described[doc["id"]] != [digest([i.source.digest() for i in task.images(doc)])]
        ]
    except InputError:
        return stage
    if other:
        raise InputError(
            f"--captions were written about other images or frames than this data has for "
            f"{len(other)} item(s): {first_few(other)}. Give the --data that they were made from."
        )
    return stage
