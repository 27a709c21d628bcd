"""One stage's entry in `run.json`, and the small frozen records that it is made of."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

from tellback.models.generation import Decoding
from tellback.models.record import ModelRecord
from tellback.results.notes import Note
from tellback.tasks.options import Options
from tellback.utils.files import file_digest
from tellback.utils.secrets import sanitize_arguments

Version = int | float | str | None


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with these fields changed."""
        return self.model_copy(update=changes)


class Usage(Record):
    """The requests, tokens and time that one stage's replies took."""

    requests: int
    sent: int  # the rest came from the cache
    cut_off: int
    prompt_tokens: int | None
    reply_tokens: int | None
    seconds: float
    load_seconds: float | None = None  # spent waiting for the model to load; None if unknown
    paths: list[str]
    with_reasoning: int = 0
    settings: list[dict[str, Any]] = []  # each set of settings with which replies were generated
    asked_again: list[str] = Field(default=[], exclude=True)  # ids retried with a higher limit

    @field_validator("settings")
    @classmethod
    def _hide_api_keys(cls, settings: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Masks API keys in the recorded request settings."""
        return list(map(sanitize_arguments, settings))

    def add_retries(self, retries: "Usage") -> Self:
        """Returns this usage plus the cost and the settings of a further round of requests."""
        totals = {}
        costs = ("requests", "sent", "prompt_tokens", "reply_tokens", "seconds", "load_seconds")
        for name in costs:
            first, second = getattr(self, name), getattr(retries, name)
            if first is not None and second is not None:
                totals[name] = first + second
        return self.replace(settings=self.settings + retries.settings, **totals)


class Provenance(Record):
    """Digests of what is behind a result. Each is None where it does not apply or is not known."""

    model: str | None = None  # the identity of the model under test
    reader: str | None = None
    questions: str | None = None
    media: str | None = None
    captions: str | None = None
    prompts: str | None = None  # without the captions
    replies: str | None = None


class StageCredit(Record):
    """What compared runs must share of a stage that came before the scored one."""

    task: str
    version: Version
    n: int | None
    questions: str | None  # these two are digests
    prompts: str | None
    reader: str | None  # its name and its decoding, if the reader answered
    reader_name: str | None = None
    decoding: Decoding | None = None  # as requested
    seed: int | None = None


class Defeat(Record):
    """The test that put a checkpoint out of the race on one task."""

    leader: str
    leader_model: str | None = None  # the leader's identity
    size: int  # the number of images, clips or charts in that round
    difference: float | None  # the checkpoint's score minus the leader's
    ci95: list[float] | None


class RaceEntry(Record):
    """How a checkpoint fared in a race."""

    tests: int  # the pairs of checkpoints times the rounds, for which each test was corrected
    is_short: bool  # it stopped before the race's final round
    behind: str | None = None  # the checkpoint that it was clearly behind
    behind_model: str | None = None  # that checkpoint's identity, where it is known
    defeats: dict[str, Defeat] = Field(default_factory=dict)  # by task, since leaders may differ

    def for_task(self, task: str) -> Self:
        """Returns the entry with `behind` naming the leader of this task."""
        if defeat := self.defeats.get(task):
            return self.replace(behind=defeat.leader, behind_model=defeat.leader_model)
        return self


class WholePrompt(Record):
    """One request as the model got it, before its images' slots were filled."""

    id: str
    text: str


class DataSet(Record):
    """The data set that a result is on. A benchmark's default set has no name and no path."""

    name: str | None = None
    path: str | None = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Returns the set that the option `data` gives, named by the option `name` or its file."""
        return cls(name=Options.get_set_name(options, is_own=True), path=options.get("data"))

    def matches(self, other: "DataSet") -> bool:
        """Returns whether both are one set, which may have been moved, edited or renamed."""
        return self.name == other.name or (self.path is not None and self.path == other.path)


class StageIdentity(Record):
    """Which result a stage belongs to, and its role in that result."""

    task: str
    benchmark: str | None = None
    data_set: DataSet = DataSet()
    name: str | None = None  # the checkpoint's, where one command ran several
    answered_by: Literal["model", "reader", "checker"] = "model"
    preparatory: bool = False
    control_of: str | None = None  # the label of the stage whose control this is
    control_items: str | None = None  # the digest of that stage's questions


class StageInputs(Record):
    """The model, data and settings that a stage was run with."""

    version: Version = None
    model: ModelRecord | None = None
    options: dict[str, Any] = {}
    asked_generation_kwargs: Decoding | None = None  # by the task and the command alone
    system_instruction: str | None = None
    seed: int | None = None
    limit: int | None = None
    race: RaceEntry | None = None
    data_digest: str | None = None  # of the questions within the limit, and of their media
    set_digest: str | None = None  # of all the set's questions

    @field_validator("asked_generation_kwargs", "generation_kwargs", check_fields=False)
    @classmethod
    def _hide_api_keys(cls, decoding: Decoding | None) -> Decoding | None:
        """Masks API keys in the extra generation settings."""
        return decoding and decoding.with_changes(**sanitize_arguments(decoding.extras))


class Invocation(Record):
    """The command that made a result."""

    command: str | None = None  # None for a model in memory
    working_directory: str | None = None
    scored_from: str | None = None  # the file of replies that `tellback score` read


class Lineage(Record):
    """The checkpoint's training step, and the earlier stages whose replies a stage read."""

    step: int | None = None
    captioner: ModelRecord | None = None
    caption_task: str | None = None
    caption_options: dict[str, Any] | None = None
    captions_file: str | None = None  # a plain file that an earlier stage read
    earlier_stages: list[StageCredit] = []  # in the order in which they ran


class Generation(Record):
    """How a stage's replies were really generated."""

    generation_kwargs: Decoding | None = None
    replies: Usage | None = None
    prompt: WholePrompt | None = None
    provenance: Provenance = Provenance()
    typed_caveats: list[Note] = []  # the notes that hold however the replies are parsed


class Scores(Record):
    """A stage's metrics and notes, for programs that read `run.json`."""

    n: int | None = None
    metrics: dict[str, int | float | None] = {}
    unfinished: dict[str, str] = {}  # why, by id
    notes: list[str] = []
    caveats: list[str] | None = None  # the sentences of `typed_caveats`


class Storage(Record):
    """Where a stage's files are."""

    # These three describe the entry's place, and are not stored in it.
    label: str = Field(default="", exclude=True)
    folder: Path = Field(default=Path(), exclude=True)
    staging: Path | None = Field(default=None, exclude=True)  # has files not yet moved to `folder`

    status: Literal["running", "incomplete", "complete"] = "complete"
    error: str | None = None
    fingerprint: str | None = None  # of the inputs of its whole result
    files: dict[str, str] = {}  # names, by kind
    file_digests: dict[str, str] = {}  # by kind

    def file(self, kind: str) -> Path | None:
        """Returns the path of the stage's file of this kind, such as "captions", if it has one."""
        if kind not in self.files:
            return None
        name = Path(self.files[kind]).name
        if self.staging and (self.staging / name).exists():
            return self.staging / name
        return self.folder / name

    @property
    def samples(self) -> Path:
        """The path of the stage's samples file, which has its documents and replies."""
        path = self.file("samples")
        assert path
        return path

    def is_edited(self, kind: str) -> bool:
        """Returns whether the file of this kind exists, and has changed since it was written."""
        path, written = self.file(kind), self.file_digests.get(kind)
        return bool(path and written and path.is_file() and file_digest(path) != written)


class TaskRecord(Storage, Scores, Generation, Lineage, Invocation, StageInputs, StageIdentity):
    """All the parts of a stage's entry. For the stock `lm_eval`, only some fields are known."""

    def with_parts(self, *parts: Record) -> Self:
        """Returns a copy updated with the explicitly set fields of these partial records."""
        changes = {name: getattr(part, name) for part in parts for name in part.model_fields_set}
        return self.replace(**changes)

    def is_of_result(self, other: StageIdentity) -> bool:
        """Returns whether both stages are on the same benchmark and data set."""
        return self.benchmark == other.benchmark and self.data_set.matches(other.data_set)

    @property
    def reader_name(self) -> str | None:
        """The text-only reader of this stage, or else of the stage before it."""
        if self.answered_by == "reader":
            return self.model.name if self.model else None
        return self.earlier_stages[-1].reader_name if self.earlier_stages else None

    @property
    def source_of_captions(self) -> str | None:
        """The path of the captions, if they came from a file that does not name their model."""
        if self.captioner:
            return None
        return self.captions_file or self.options.get("captions")

    @property
    def tested_model(self) -> str | None:
        """The name of the model under test. For a reader's stage, that is the captioner."""
        if self.name:
            return self.name
        if self.answered_by != "model" and self.source_of_captions:
            return Path(self.source_of_captions).stem
        if self.answered_by != "model" and self.captioner:
            return self.captioner.name
        return self.model.name if self.model else None


def build_lineage(earlier: TaskRecord | None) -> Lineage:
    """Returns the captioner and the earlier stages behind a stage that reads `earlier`."""
    if earlier is None:
        return Lineage()
    reader = None
    if earlier.answered_by != "model" and earlier.model and earlier.asked_generation_kwargs:
        reader = f"{earlier.model.name}, {earlier.asked_generation_kwargs.as_kwargs()}"
    credit = StageCredit(
        task=earlier.task,
        version=earlier.version,
        n=earlier.n,
        questions=earlier.provenance.questions,
        prompts=earlier.provenance.prompts,
        reader=reader,
        reader_name=earlier.reader_name,
        decoding=earlier.asked_generation_kwargs,
        seed=earlier.seed,
    )
    lineage = Lineage(step=earlier.step, earlier_stages=[*earlier.earlier_stages, credit])
    if earlier.answered_by == "model":
        return lineage.replace(
            captioner=earlier.model, caption_task=earlier.task, caption_options=earlier.options
        )
    return lineage.replace(
        captioner=earlier.captioner,
        captions_file=earlier.source_of_captions,
        caption_task=earlier.caption_task,
        caption_options=earlier.caption_options,
    )
