"""The stages that a command will run."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tellback.captions.chain import with_placeholder_replies
from tellback.captions.controls import build_chained_control, build_control_stage
from tellback.models.checks import resolve_video_mode
from tellback.models.spec import ModelSpec
from tellback.models.video import VideoMode
from tellback.results.record import DataSet, TaskRecord
from tellback.runner.checkpoints import Checkpoint
from tellback.runner.settings import RunSettings
from tellback.stage import Stage
from tellback.tasks.benchmark import Benchmark, FollowUp
from tellback.tasks.control_tasks import derive_control_task, list_requested_controls
from tellback.tasks.definition import Role
from tellback.tasks.registry import Registry
from tellback.utils.errors import InputError
from tellback.utils.files import digest


@dataclass(frozen=True, eq=False)
class Plan:
    """The stages of one benchmark on one data set, in running order, for any model under test."""

    benchmark: Benchmark
    data_set: DataSet
    stages: Sequence[Stage] = ()
    wanted: Sequence[str] = ()  # the labels of the stages whose results were asked for
    follow_ups: Mapping[str, FollowUp] = field(default_factory=dict)  # by their stage's label
    readers: Mapping[Role, ModelSpec] = field(default_factory=dict)  # the reader and the checker
    is_one_of_several: bool = False  # the command runs this benchmark on other sets too
    # A sweep's checkpoints share a plan, so these spare them the same work.
    _stages_by_modes: dict[object, list[Stage]] = field(default_factory=dict, init=False)
    _plans_by_limits: dict[object, "Plan"] = field(default_factory=dict, init=False)
    _question_digests: dict[str, str | None] = field(default_factory=dict, init=False)

    @property
    def title(self) -> str:
        """The benchmark's name, with that of the data set if the command has several."""
        if self.is_one_of_several:
            return f"{self.benchmark.name}@{self.data_set.name}"
        return self.benchmark.name

    @property
    def is_scored(self) -> bool:
        """Whether any stage has a score, which captioning alone has not."""
        return any(stage.task.name in self.benchmark.tasks for stage in self.stages)

    @property
    def first_stages(self) -> list[Stage]:
        """The stages that wait for no other stage's replies."""
        return [stage for stage in self.stages if not stage.reads]

    def label_stage(self, stage: Stage) -> Stage:
        """Returns the stage with its label in this plan, and its title for progress lines."""
        label = self.benchmark.format_label(stage.task.name, stage.split)
        title = f"{label}@{self.data_set.name}" if self.is_one_of_several else label
        return replace(stage, label=label, title=title)

    def find_first_stage(self, label: str) -> Stage:
        """Returns the stage that begins the chain of the stage with this label."""
        stage = next(stage for stage in self.stages if stage.label == label)
        return self.find_first_stage(stage.reads) if stage.reads else stage

    def with_limits(self, limits: Mapping[str, int]) -> "Plan":
        """Returns a plan with only the chains that begin with these labels, each with its limit."""
        key = tuple(limits.items())
        if key not in self._plans_by_limits:
            firsts = [replace(self.find_first_stage(label), limit=n) for label, n in limits.items()]
            self._plans_by_limits[key] = self.with_first_stages(firsts)
        return self._plans_by_limits[key]

    def with_first_stages(self, firsts: Sequence[Stage]) -> "Plan":
        """Returns a plan with only the chains that begin with these stages."""
        by_label = {stage.label: stage for stage in firsts}
        stages: dict[str | None, Stage] = {}
        for stage in self.stages:
            if stage.label in by_label:
                stages[stage.label] = by_label[stage.label]
            elif stage.reads in stages:
                stages[stage.label] = with_placeholder_replies(stage, stages[stage.reads])
        wanted = [label for label in self.wanted if label in stages]
        return replace(self, stages=list(stages.values()), wanted=wanted)

    def has_a_score(self, stage: Stage) -> bool:
        """Returns whether tables show the stage. A scored task is not shown if it only feeds the
        task that `replaces` it."""
        if stage.task.name not in self.benchmark.tasks:
            return False
        later = [other.task for other in self.stages if other.reads == stage.label]
        is_replaced = any(task.config.get("replaces") == stage.task.name for task in later)
        return stage.label in self.wanted or not is_replaced

    def list_stages_for(self, model: ModelSpec | None) -> list[Stage]:
        """Returns the stages in the video modes that their models take, and then their controls."""
        specs = {"model": model, **self.readers}
        modes: dict[str | None, VideoMode | None] = {}
        for stage in self.stages:
            spec = specs.get(stage.task.answered_by)
            if spec and stage.video_input:
                modes[stage.label] = resolve_video_mode(spec, stage.video_input)
            else:
                modes[stage.label] = modes.get(stage.reads)
        key = tuple(modes.values())
        if key not in self._stages_by_modes:
            stages = {}
            for stage in self.stages:
                mode = modes[stage.label]
                stages[stage.label] = stage.with_video_mode(mode) if mode else stage
            for stage in list(filter(self.has_a_score, stages.values())):
                for name in list_requested_controls(stage.task, dict(stage.options)):
                    self._add_control(name, stage, stages)
            self._stages_by_modes[key] = list(stages.values())
        return self._stages_by_modes[key]

    def _add_control(self, name: str, stage: Stage, stages: dict[str, Stage]) -> Stage:
        """Adds a stage's control to `stages`, after any earlier stage of the same control."""
        task, earlier = derive_control_task(stage.task, name), stages.get(str(stage.reads))
        if earlier and task.earlier and task.earlier.control:
            earlier = self._add_control(name, earlier, stages)
        if task.reads:
            control = build_chained_control(name, stage, earlier)
        else:
            control = build_control_stage(
                name, stage, stages[self.find_first_stage(stage.label).label]
            )
        control = replace(self.label_stage(control), control_of=stage)
        return stages.setdefault(control.label, control)

    def digest_questions(self, saved: TaskRecord) -> str | None:
        """Returns the digest of the questions that a saved stage would get from this plan's data
        today, or None if its task has changed or cannot read that data."""
        options = saved.options | {"data": self.data_set.path}
        key = digest([saved.task, saved.version, options])
        if key not in self._question_digests:
            self._question_digests[key] = None
            with suppress(InputError):
                task = self.benchmark.get_task(saved.task)
                if task.version == saved.version:
                    documents = task.load_documents(task.options.parse(options), inputs=True)
                    self._question_digests[key] = documents.digest
        return self._question_digests[key]


@dataclass(frozen=True)
class CommandPlan:
    """Everything that one `tellback run` will do."""

    settings: RunSettings
    registry: Registry
    plans: Mapping[Checkpoint, Sequence[Plan]]

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return list(self.plans)

    @property
    def is_sweep(self) -> bool:
        """Whether each checkpoint gets a run folder of its own."""
        return self.checkpoints[0].name is not None

    @property
    def is_scored(self) -> bool:
        """Whether any planned stage has a score, which captioning alone has not."""
        return any(plan.is_scored for plans in self.plans.values() for plan in plans)
