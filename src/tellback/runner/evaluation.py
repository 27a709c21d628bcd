"""What goes into the pipeline, and what comes out of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tellback.results.locked_folder import LockedFolder
from tellback.results.record import Invocation
from tellback.runner.plan import Plan
from tellback.runner.stage_runner import AnsweredStage, StageRunner
from tellback.stage import Stage
from tellback.tasks.benchmark import Summary, TaskRun
from tellback.tasks.definition import Role


@dataclass(frozen=True)
class Destination:
    """The run folder that a result is committed to, and what is recorded of its command."""

    folder: LockedFolder
    invocation: Invocation
    config: str | None = None  # the text of the folder's settings file


@dataclass(frozen=True, eq=False)
class Evaluation:
    """One checkpoint on one benchmark and data set, which gives one result."""

    runner: StageRunner
    plan: Plan
    stages: Sequence[Stage]  # those to run, each after any stage that it reads
    destination: Destination | None = None  # without one, only the replies are kept

    @property
    def name(self) -> str:
        """Its checkpoint, benchmark and data set, for messages."""
        checkpoint = self.runner.checkpoint.name
        return f"{checkpoint} on {self.plan.title}" if checkpoint else self.plan.title

    def list_stages(self, role: Role) -> list[Stage]:
        """Returns the stages that the model in this role answers."""
        return [stage for stage in self.stages if stage.task.answered_by == role]


@dataclass(eq=False)
class Outcome:
    """How far an evaluation has got. The mappings are by the labels of its stages."""

    evaluation: Evaluation
    answered: dict[str, AnsweredStage] = field(default_factory=dict)  # until they are saved
    runs: dict[str, TaskRun] = field(default_factory=dict)  # once they are saved
    summaries: dict[str, Summary] = field(default_factory=dict)  # of calibrations
    error: Exception | None = None

    @property
    def is_pending(self) -> bool:
        """Whether it has neither failed nor been saved."""
        return not (self.error or self.runs)

    @property
    def has_all_replies(self) -> bool:
        """Whether every stage of the evaluation has been answered."""
        return len(self.answered) == len(self.evaluation.stages)
