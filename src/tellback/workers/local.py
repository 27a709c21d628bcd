"""A worker in this process."""

from collections.abc import Iterator

from tellback.models.engine import RenderedRequest
from tellback.models.loading import ModelSlot, chat_template_of
from tellback.models.prompt import check_image_count, check_lengths, render
from tellback.models.reply import Batch, Failure, Reply
from tellback.utils import limits
from tellback.utils.text import well_formed
from tellback.workers.job import Job


class LocalWorker:
    def __init__(self, device: str | None = None) -> None:
        self._slot, self._device = ModelSlot(), device

    def release(self) -> None:
        self._slot.release()

    def answer(self, job: Job) -> Iterator[Batch]:
        spec = job.spec.on_device(self._device)
        engine = self._slot.engine(spec)
        template = chat_template_of(spec, engine.lm)
        check_image_count(engine.lm, max(len(r.images) for r in job.requests.values()))
        requests = [
            RenderedRequest(key, r.id, r.group, render(r.prompt, engine.lm, template), r.images)
            for group in job.groups()
            for key, r in group.items()
        ]
        check_lengths(engine.lm, ((r.id, r.context) for r in requests), job.decoding.max_gen_toks)
        yield {}
        for batch in engine.generate(requests, job.decoding, job.seed):
            yield {key: _storable(answer, engine.path) for key, answer in batch.items()}


def _storable(answer: Reply | Failure, path: str) -> Reply | Failure:
    if isinstance(answer, Failure):
        return answer
    if len(answer) > limits.REPLY_CHARACTERS:
        return Failure(f"more than {limits.REPLY_CHARACTERS:,} characters")
    return Reply(well_formed(answer), answer.cut_off, answer.tokens, path)
