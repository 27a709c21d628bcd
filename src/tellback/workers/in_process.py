"""The worker that holds a model in the process in which it runs."""

from collections.abc import Generator
from contextlib import closing
from typing import Protocol

from tellback.models.dialogue import Dialogue, find_chat_template
from tellback.models.engine import Engine
from tellback.models.loading import ModelSlot
from tellback.models.prompt import RenderedRequest, check_image_count
from tellback.models.reasoning_budget import ReasoningBudget
from tellback.models.reply import Batch, Failure, Reply
from tellback.models.settings import RequestSettings
from tellback.models.spec import ModelSpec
from tellback.models.video import is_native
from tellback.utils import limits
from tellback.utils.files import to_json
from tellback.utils.files.text import well_formed
from tellback.workers.job import Job


class Slot(Protocol):
    def engine(self, spec: ModelSpec) -> Engine: ...

    def release(self) -> None: ...


class InProcessWorker:
    def __init__(self, slot: Slot | None = None) -> None:
        self._slot = slot or ModelSlot()
        # What it has learnt of the model is kept for the next share of the same stage.
        self._last: tuple[str, RequestSettings, ReasoningBudget] | None = None

    def release(self) -> None:
        self._forget()
        self._slot.release()

    def _forget(self) -> None:
        if self._last is not None:
            self._last[2].dialogue.release()  # a traceback may still hold it
        self._last = None

    def answer(self, job: Job) -> Generator[Batch, None, None]:
        spec, settings = job.spec, job.settings
        if self._last and self._last[:2] != (spec.identity, settings):
            self._forget()
        engine = self._slot.engine(spec)
        yield {}
        engine.end_marker = settings.end_marker
        if self._last and self._last[2].engine is not engine:
            self._forget()
        self._last = self._last or (spec.identity, settings, _asking(engine, job))
        asking = self._last[2]
        stills = (r.images for r in job.requests.values() if not is_native(r.video))
        check_image_count(engine.lm, max(map(len, stills), default=0))
        requests = [
            RenderedRequest(
                key,
                request.id,
                request.group,
                asking.dialogue.context(request),
                request.images,
                video=request.video,
                seed_key=job.seed_keys.get(key, key),
            )
            for key, request in job.in_order()
        ]
        prompts = {request.key: _as_text(request, settings) for request in requests[:1]}
        with closing(asking.answer(requests, job.seed)) as batches:
            for batch in batches:
                yield {k: _storable(answer, engine, prompts.get(k)) for k, answer in batch.items()}


def _as_text(request: RenderedRequest, settings: RequestSettings) -> str:
    """A server gets a list of messages, and applies its own template to them."""
    if isinstance(context := getattr(request.context, "prompt", request.context), str):
        return settings.doubled_bos * bool(request.images) + context
    return to_json(context, indent=1)


def _asking(engine: Engine, job: Job) -> ReasoningBudget:
    lm, template = engine.lm, None
    if job.spec.chat_template:
        template = find_chat_template(lm, job.settings.template_args)
    return ReasoningBudget(engine, Dialogue(lm, job.settings, template, engine.tokenizer))


def _storable(answer: Reply | Failure, engine: Engine, prompt: str | None) -> Reply | Failure:
    if isinstance(answer, Failure):
        return answer
    if len(answer) > limits.REPLY_CHARACTERS:
        return Failure(f"more than {limits.REPLY_CHARACTERS:,} characters")
    texts = {"text": answer, "reasoning": answer.reasoning, "refusal": answer.refusal}
    texts["prompt"] = prompt
    if not engine.watches_logits and answer.is_one_token_repeated:
        answer = answer.but(repeats=True)
    return answer.but(**{name: well_formed(t) for name, t in texts.items() if t}, path=engine.path)
