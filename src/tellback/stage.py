"""A stage: one task with its documents and settings, which one model answers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from more_itertools import unique_justseen

from tellback.models.generation import Decoding
from tellback.models.prompt import Request
from tellback.models.video import VideoInput, VideoMode
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.results.record import RaceEntry, TaskRecord
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc, Documents, get_caption_id, get_question_fields
from tellback.tasks.options import Options
from tellback.utils.errors import InputError
from tellback.utils.files import digest


def check_limit(limit: float | None) -> None:
    """Raises unless --limit is unset, a share between 0 and 1, or a positive whole number."""
    if limit is not None and not (0 < limit < 1 or (1 <= limit < math.inf and limit % 1 == 0)):
        raise InputError(
            f"--limit is {limit}. Give a count, or a share between 0 and 1. A count above the "
            "set's size takes all of it."
        )


@dataclass(frozen=True, eq=False)
class Stage:
    task: TaskDefinition
    options: Options
    documents: Documents
    decoding: Decoding
    limit: float | None = None  # a count or a share of its images, clips or charts
    # Only for a stage that reads another:
    source_documents: Documents | None = None  # the documents without the earlier replies
    earlier: TaskRecord | None = None  # the stage that made those replies, if known
    # Its place in a run:
    label: str = ""  # its name among the stages of one benchmark and data set
    title: str = ""  # its name in messages, with the data set if the command has several
    reads: str | None = None  # the label of the stage whose replies it is still waiting for
    control_of: "Stage | None" = None  # the stage whose control this is
    name: str | None = None  # names its file of replies, in place of the task's name
    race: tuple[RaceEntry, Note] | None = None  # how the race ended that set its limit
    tests_reader: bool = False  # it measures the reader, so an empty reply only counts as wrong

    @property
    def count(self) -> int | None:
        """The number of images, clips or charts that the limit keeps, or None for all."""
        if self.limit is None:
            return None
        count = math.ceil(round(self.total * self.limit, 9)) if self.limit < 1 else int(self.limit)
        return count if count < self.total else None

    @property
    def total(self) -> int:
        """The number of images, clips or charts in the data set, before any limit."""
        return len(self.documents.order)

    @property
    def unit(self) -> str:
        """The plural noun for what --limit counts, such as "images"."""
        return self.task.get_limit_unit(self.documents)

    @property
    def limit_notes(self) -> list[Note]:
        """The note that --limit or a race kept only a sample of the data, if one did."""
        if not self.count:
            return []
        if self.race:
            return [self.race[1]]
        return [kinds.LIMIT(count=self.count, total=self.total, unit=self.unit)]

    @cached_property
    def docs(self) -> list[Doc]:
        """The documents within the limit."""
        return self.documents.sample(self.count) if self.count else list(self.documents)

    @cached_property
    def requests(self) -> dict[str, list[Request]]:
        """The requests of each document, by its id."""
        return {doc["id"]: self.task.build_requests(doc) for doc in self.docs}

    @property
    def original_documents(self) -> Documents:
        """All the documents as loaded from the data, without a limit or an earlier stage's text."""
        return self.source_documents or self.documents

    @cached_property
    def data_digest(self) -> str:
        """A digest of the questions within the limit, and of their images or frames."""
        docs = (
            self.source_documents
            if self.source_documents and self.task.has_varying_items
            else self.docs
        )
        images = [
            image.source.digest() for doc in self.docs for image in self.task.load_images(doc)
        ]
        return digest([list(map(get_question_fields, docs)), images])

    @cached_property
    def inputs_digest(self) -> str:
        """A digest of the documents' inputs, the notes on the data and the task's versions."""
        inputs = unique_justseen((get_caption_id(doc), doc.get("inputs")) for doc in self.docs)
        notes = [str(note) for note in self.documents.notes]
        versions = [file.metadata for file in self.task.files]
        return digest([list(inputs), notes, self.documents.stamp, versions])

    @property
    def request_count(self) -> int:
        """The number of requests, which is known even before an earlier stage has replied."""
        return sum(map(self.task.count_requests, self.docs))

    @property
    def modalities(self) -> set[str]:
        """Which of "image" and "video" the model is shown."""
        if not self.task.shows_images:
            return set()
        # The documents of a stage that reads another get their mode only with those replies.
        mode = self.video_input and getattr(self.options, "video_input", self.video_input)
        return {"video" if mode == "native" else "image"}

    @property
    def has_user_token_limit(self) -> bool:
        """Whether the user has overridden the task's token limit, which is then never raised."""
        return self.decoding.max_gen_toks != self.task.build_decoding(self.options, {}).max_gen_toks

    @property
    def cache_name(self) -> str:
        """The name of the file that caches the stage's replies."""
        return self.name or self.task.name

    @property
    def split(self) -> str | None:
        """The data split, such as "dev", or None if the task has no splits."""
        return getattr(self.options, "split", None)

    @property
    def video_input(self) -> VideoInput | None:
        """The video mode that was asked for, or None if the task shows no clips."""
        inputs = self.documents[0].get("inputs", {}) if self.documents else {}
        mode: VideoInput | None = inputs.get("video_input")
        return mode

    def without_known_replies(self) -> "Stage":
        """Returns a copy without the documents that the hook `known_reply` answers."""
        if not (known := self.task.find_known_replies(self.docs)):
            return self
        unknown = Documents(doc for doc in self.docs if doc["id"] not in known)
        return replace(self, documents=unknown, limit=None)

    def with_video_mode(self, mode: VideoMode) -> "Stage":
        """Returns a copy that gives the clips to the model in this mode."""
        options = self.options.model_copy(update={"video_input": mode})
        if not self.task.shows_images:
            return replace(self, options=options)
        documents = self.task.load_documents(options, inputs=True)
        if self.task.reads:
            return replace(self, options=options, source_documents=documents)
        return replace(self, options=options, documents=documents)

    def with_options(self, **changes: Any) -> "Stage":
        """Returns a copy with these options changed, such as `split`, and its data reloaded."""
        options = self.task.options.parse(self.options.model_dump(exclude_unset=True) | changes)
        documents = self.task.load_documents(options, inputs="inputs" in self.documents[0])
        return replace(self, options=options, documents=documents)

    def with_documents(self, task: TaskDefinition, docs: Iterable[Doc], name: str) -> "Stage":
        """Returns a stage for other documents with the same settings. Its unfinished replies count
        as wrong, and do not stop the run."""
        options = self.options.model_copy(update={"allow_unfinished": True})
        return Stage(task, options, task.validate_documents(docs), self.decoding, name=name)
