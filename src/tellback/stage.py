"""One task with everything that it needs, each part worked out once."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tellback.models.generation import Decoding
from tellback.models.video import VideoInput, VideoMode
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc, Documents
from tellback.tasks.options import Options


@dataclass(frozen=True, eq=False)
class Stage:
    task: TaskDefinition
    options: Options
    documents: Documents
    decoding: Decoding
    limit: float | None = None  # a count, or a share of the documents

    @property
    def count(self) -> int | None:
        if self.limit is None:
            return None
        return math.ceil(len(self.documents) * self.limit) if self.limit < 1 else int(self.limit)

    @cached_property
    def docs(self) -> list[Doc]:
        """The documents within the limit."""
        return self.documents[: self.count]

    @property
    def video_input(self) -> VideoInput | None:
        """Of a task that shows clips."""
        way: VideoInput | None = self.documents[0].get("inputs", {}).get("video_input")
        return way

    def shown_as(self, way: VideoMode) -> "Stage":
        """With the way in which one model gets the clips."""
        options, task = self.options.model_copy(update={"video_input": way}), self.task
        documents = task.documents(options, inputs=True) if task.shows_images else self.documents
        return replace(self, options=options, documents=documents)

    def with_options(self, **changes: Any) -> "Stage":
        """The same task on other data, such as another split."""
        options = self.task.options.parse(self.options.model_dump(exclude_unset=True) | changes)
        return replace(self, options=options, documents=self.task.documents(options, inputs=True))
