"""One stage's record in `run.json`, and the files that it names."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator

from tellback.models.generation import Decoding
from tellback.models.record import ModelRecord
from tellback.results.notes import Note
from tellback.utils.files import file_digest
from tellback.utils.secrets import recorded


class Usage(BaseModel):
    """What one stage's replies took."""

    requests: int
    sent: int  # the rest were stored already
    cut_off: int
    prompt_tokens: int | None
    reply_tokens: int | None
    seconds: float
    load_seconds: float | None = None  # spent waiting for the model before that; None if unknown
    paths: list[str]
    with_reasoning: int = 0
    settings: list[dict[str, Any]] = []  # each set with which replies were made

    @field_validator("settings")
    @classmethod
    def _without_keys(cls, settings: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return list(map(recorded, settings))

    asked_again: list[str] = Field(default=[], exclude=True)  # with more room, by id

    def add(self, other: "Usage") -> None:
        """Adds the cost and the settings of a further round of requests."""
        for name in (
            "requests",
            "sent",
            "prompt_tokens",
            "reply_tokens",
            "seconds",
            "load_seconds",
        ):
            if None not in (pair := (getattr(self, name), getattr(other, name))):
                setattr(self, name, sum(pair))
        self.settings = self.settings + other.settings


class Provenance(BaseModel):
    """Digests of what is behind a result. Each is None where it does not apply or is not known."""

    model: str | None = None  # the identity of the model under test
    reader: str | None = None
    questions: str | None = None
    media: str | None = None
    captions: str | None = None
    prompts: str | None = None  # without the captions
    replies: str | None = None


class StageCredit(BaseModel):
    """What compared runs must share of a stage that came before the scored one."""

    task: str
    version: int | float | str | None
    n: int | None
    questions: str | None  # these two are digests
    prompts: str | None
    reader: str | None  # its name and its decoding, if the reader answered
    reader_name: str | None = None
    decoding: Decoding | None = None  # as it was asked for
    seed: int | None = None


class RaceEntry(BaseModel):
    """How a checkpoint fared in a race."""

    tests: int  # the pairs of checkpoints times the rounds, for which each test was corrected
    is_short: bool  # it stands on less than the race's last round
    behind: str | None = None  # the checkpoint that it was clearly behind
    behind_model: str | None = None  # that one's identity, where it is known


class WholePrompt(BaseModel):
    """One request as the model got it, before its images' slots were filled."""

    id: str
    text: str


class TaskRecord(BaseModel):
    """One stage's record. For the output of the stock `lm_eval`, only some fields are known."""

    # Where it is kept. These two are not stored.
    label: str = Field(default="", exclude=True)
    folder: Path = Field(default=Path(), exclude=True)

    task: str
    answered_by: Literal["model", "reader", "checker"] = "model"
    benchmark: str | None = None
    version: int | float | str | None = None
    options: dict[str, Any] = {}
    generation_kwargs: Decoding | None = None  # as they were really used
    asked_generation_kwargs: Decoding | None = None  # by the task and the command alone
    system_instruction: str | None = None
    limit: int | None = None
    race: RaceEntry | None = None
    preparatory: bool = False
    data_digest: str | None = None
    name: str | None = None  # the checkpoint's, where one command ran several
    step: int | None = None  # of training, where the checkpoint's folder or name tells it
    command: str | None = None  # that reproduces it; None for a model in memory
    working_directory: str | None = None
    scored_from: str | None = None  # the file of replies, where `tellback score` made the record
    seed: int | None = None
    model: ModelRecord | None = None
    captioner: ModelRecord | None = None
    # These describe the stage that made the captions:
    caption_task: str | None = None
    caption_options: dict[str, Any] | None = None
    captions_file: str | None = None  # a plain file that an earlier stage read
    earlier_stages: list[StageCredit] = []  # in the order in which they ran
    control_of: str | None = None  # the label of the stage beside whose headline it stands
    control_items: str | None = None  # the digest of that stage's questions
    seal: str | None = None  # a digest of all that it was given, and of all that it wrote
    sealed_bytes: int = 0  # the size of its file of replies then, to which other stages may add
    status: Literal["running", "incomplete", "complete"] = "complete"
    error: str | None = None
    files: dict[str, str] = {}
    replies: Usage | None = None
    prompt: WholePrompt | None = None
    n: int | None = None
    metrics: dict[str, int | float | None] = {}
    notes: list[str] = []
    unfinished: dict[str, str] = {}  # why, by id

    provenance: Provenance = Provenance()
    file_digests: dict[str, str] = {}  # of those files that a user may edit, by kind
    typed_caveats: list[Note] = []  # those notes that hold however the replies are read
    caveats: list[str] | None = None  # their sentences

    @field_validator("generation_kwargs", "asked_generation_kwargs")
    @classmethod
    def _without_keys(cls, decoding: Decoding | None) -> Decoding | None:
        return decoding and decoding.but(**recorded(decoding.extras))

    def credit(self, earlier: "TaskRecord | None") -> None:
        """Record the stage that it read, so that its result keeps the name of the model."""
        if earlier is None:
            return
        self.step, reader = earlier.step, None
        if earlier.answered_by != "model" and earlier.model and earlier.asked_generation_kwargs:
            reader = f"{earlier.model.name}, {earlier.asked_generation_kwargs.as_kwargs()}"
        stage = StageCredit(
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
        self.earlier_stages = [*earlier.earlier_stages, stage]
        if earlier.answered_by == "model":
            self.captioner = earlier.model
            self.caption_task, self.caption_options = earlier.task, earlier.options
            return
        self.captioner, self.captions_file = earlier.captioner, earlier.source_of_captions
        self.caption_task, self.caption_options = earlier.caption_task, earlier.caption_options

    @property
    def reader_name(self) -> str | None:
        """The text-only reader, of this stage or of the one before it."""
        if self.answered_by == "reader":
            return self.model.name if self.model else None
        return self.earlier_stages[-1].reader_name if self.earlier_stages else None

    @property
    def source_of_captions(self) -> str | None:
        """The path of the captions, if they came from a file that does not name their model."""
        return None if self.captioner else self.captions_file or self.options.get("captions")

    @property
    def tested_model(self) -> str | None:
        """Whose result this is. After captioning, that is the captioner."""
        is_read = self.answered_by != "model"
        if is_read and not self.name and (captions := self.source_of_captions):
            return Path(captions).stem
        model = (self.captioner if is_read else None) or self.model
        return self.name or (model.name if model else None)

    @property
    def samples(self) -> Path:
        return self.folder / Path(self.files["samples"]).name

    def file(self, kind: str) -> Path | None:
        """One of its files, such as its captions."""
        return self.folder / Path(self.files[kind]).name if kind in self.files else None

    def is_same_result(self, later: "TaskRecord") -> bool:
        """Whether the later record has all that this one has."""
        same = {"provenance", "metrics", "asked_generation_kwargs"}
        return (
            later.status == "complete"
            and self.tested_model == later.tested_model
            and (self.preparatory or self.options.items() <= later.options.items())
            and self.model_dump(mode="json", include=same)
            == later.model_dump(mode="json", include=same)
            and all(
                (path := self.file(kind))
                and (not path.exists() or file_digest(path) == later.file_digests.get(kind))
                for kind in self.file_digests
            )
        )

    def is_edited(self, kind: str) -> bool:
        path, written = self.file(kind), self.file_digests.get(kind)
        return bool(path and written and path.is_file() and file_digest(path) != written)
