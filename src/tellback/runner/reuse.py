"""A step whose results stand is not scored and written again."""

from more_itertools import unique_justseen

from tellback.harness.task_file import TASKS_FOLDER
from tellback.results.folder import RunFolder
from tellback.results.marks import marks_of
from tellback.results.memo import Memo
from tellback.results.record import TaskRecord
from tellback.results.scored import Scored
from tellback.runner.plan import Step
from tellback.runner.result import Result
from tellback.tasks.documents import caption_id
from tellback.utils.files import digest


class Reuse:
    """Of one step, which `planned` describes before it runs."""

    def __init__(self, step: Step, planned: TaskRecord, folder: RunFolder) -> None:
        self._step, self._folder, documents = step, folder, step.stage.documents
        inputs = list(unique_justseen((caption_id(doc), doc.get("inputs")) for doc in step.docs))
        self._given = digest([planned.model_dump(), inputs, documents.notes, documents.stamp])

    def earlier_result(self) -> Result | None:
        label = self._step.label
        # An unfinished reply may be asked for again.
        if (entry := self._folder.tasks.get(label)) is None or entry.unfinished:
            return None
        memo = Memo.find(self._folder.path, label, entry)
        result: Result | None = memo.result if memo and memo.asked == self._asked() else None
        return result

    def keep(self, result: Result, scored: Scored) -> None:
        """The hooks of a benchmark from outside could change unseen, so it is always scored."""
        step, folder = self._step, self._folder
        if not step.follow_up and all(TASKS_FOLDER in f.path.parents for f in scored.task.files):
            memo = Memo(self._asked(), result, marks_of(scored))
            memo.save(folder.path, step.label, folder.tasks[step.label])

    def _asked(self) -> str:
        captioner = self._step.captioner
        made = self._folder.tasks[captioner.label] if captioner else None
        return digest([self._given, made and made.model_dump(include={"provenance", "notes"})])
