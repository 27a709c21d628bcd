"""One task's record in `run.json`."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from tellback.models.generation import Decoding
from tellback.models.record import ModelRecord

_ABOUT_PARSING = re.compile(r"^WARNING: MOST REPLIES|items are unparsed")


class Usage(BaseModel):
    """What one stage's replies took."""

    requests: int
    sent: int  # the rest were stored already
    cut_off: int
    prompt_tokens: int | None
    reply_tokens: int | None
    seconds: float
    paths: list[str]
    with_reasoning: int = 0
    # Each set of settings with which replies were made. Release 0.1.0 recorded none.
    settings: list[dict[str, Any]] = []

    def plus(self, other: "Usage") -> "Usage":
        """With the cost of a further round."""
        costs = ("requests", "sent", "prompt_tokens", "reply_tokens", "seconds")
        both = {name: (getattr(self, name), getattr(other, name)) for name in costs}
        return self.model_copy(update={n: sum(own) for n, own in both.items() if None not in own})


class Provenance(BaseModel):
    """Digests of what is behind a result. Each is None where it does not apply or is not known."""

    model: str | None = None  # the identity of the model under test
    reader: str | None = None
    questions: str | None = None
    media: str | None = None
    captions: str | None = None
    prompts: str | None = None  # without the captions
    replies: str | None = None


class TaskRecord(BaseModel):
    """For the output of the stock `lm_eval`, as much of it as the harness recorded."""

    model_config = ConfigDict(extra="allow")

    task: str
    benchmark: str | None = None
    version: int | float | str | None = None
    options: dict[str, Any] = {}
    generation_kwargs: Decoding | None = None  # as they were really used
    asked_generation_kwargs: Decoding | None = None  # by the task and the command alone
    system_instruction: str | None = None
    limit: int | None = None
    preparatory: bool = False
    data_digest: str | None = None
    name: str | None = None  # the checkpoint's, where one command ran several
    step: int | None = None  # of training, where the checkpoint's folder or name tells it
    command: str | None = None  # that reproduces it; None for a model in memory
    working_directory: str | None = None
    scored_from: str | None = None  # the file of replies, where `tellback score` made the entry
    seed: int | None = None
    model: ModelRecord | None = None
    captioner: ModelRecord | None = None
    # Where another command made the captions:
    caption_task: str | None = None
    caption_options: dict[str, Any] | None = None
    status: Literal["running", "incomplete", "complete"] = "complete"
    error: str | None = None
    files: dict[str, str] = {}
    replies: Usage | None = None
    n: int | None = None
    metrics: dict[str, int | float | None] = {}
    notes: list[str] = []
    unfinished: dict[str, str] = {}  # why, by id

    provenance: Provenance = Provenance()
    file_digests: dict[str, str] = {}  # of those files that a user may edit, by kind
    caveats: list[str] | None = None  # those notes that hold however the replies are read

    @property
    def warnings(self) -> list[str]:
        """Release 0.1.0 kept its caveats among the notes on what its parser left unparsed."""
        if self.caveats is not None:
            return self.caveats
        return [note for note in self.notes if not _ABOUT_PARSING.search(note)]

    def credit(self, captioning: "TaskRecord | None") -> None:
        """Record the run that made its captions, if that is known."""
        if captioning is not None:
            self.captioner, self.step = captioning.model, captioning.step
            self.caption_task, self.caption_options = captioning.task, captioning.options

    @property
    def tested_model(self) -> str | None:
        """Whose result this is. For a reader's task, that is the captioner."""
        if (captions := self.options.get("captions")) and not (self.name or self.captioner):
            return Path(captions).stem
        model = self.captioner or self.model
        return self.name or (model.name if model else None)
