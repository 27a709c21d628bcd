"""A model in this very process."""

from collections.abc import Generator
from contextlib import closing

from tellback.models.conditions import RequestSettings
from tellback.models.engine import RenderedRequest
from tellback.models.loading import ModelSlot
from tellback.models.prompt import chat_template_of, check_image_count, render
from tellback.models.reply import Batch, Failure, Reply
from tellback.models.thinking import ReasoningBudget
from tellback.models.video import is_native
from tellback.utils import limits
from tellback.utils.files.text import well_formed
from tellback.workers.job import Job


class InProcessWorker:
    def __init__(self) -> None:
        self._slot = ModelSlot()
        # Kept for the next share of the same stage.
        self._last: tuple[str, RequestSettings, ReasoningBudget] | None = None

    def release(self) -> None:
        self._last = None
        self._slot.release()

    def answer(self, job: Job) -> Generator[Batch, None, None]:
        spec, conditions = job.spec, job.conditions
        if self._last and self._last[:2] != (spec.identity, conditions):
            self._last = None
        engine = self._slot.engine(spec)
        engine.end_marker = conditions.end_marker
        self._last = self._last or (spec.identity, conditions, ReasoningBudget(engine, conditions))
        lm, bos = engine.lm, conditions.doubled_bos
        template = chat_template_of(lm, conditions.template_args) if spec.chat_template else None
        stills = (r.images for r in job.requests.values() if not is_native(r.footage))
        check_image_count(lm, max(map(len, stills), default=0))
        requests = [
            RenderedRequest(
                key,
                r.id,
                r.group,
                render(r, lm, template, bos),
                r.images,
                spec.is_reader,
                r.footage,
            )
            for key, r in job.in_order()
        ]
        yield {}
        with closing(self._last[2].answer(requests, job.seed)) as batches:
            for batch in batches:
                yield {key: _storable(answer, engine.path) for key, answer in batch.items()}


def _storable(answer: Reply | Failure, path: str) -> Reply | Failure:
    if isinstance(answer, Failure):
        return answer
    if len(answer) > limits.REPLY_CHARACTERS:
        return Failure(f"more than {limits.REPLY_CHARACTERS:,} characters")
    texts = {"text": answer, "reasoning": answer.reasoning, "refusal": answer.refusal}
    return answer.but(**{name: well_formed(t) for name, t in texts.items() if t}, path=path)
