"""The worker that loads and runs a model in the current process."""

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
from tellback.utils.files.text import replace_lone_surrogates
from tellback.workers.job import Job


class Slot(Protocol):
    def engine(self, spec: ModelSpec) -> Engine:
        """Returns the generation engine for this model."""

    def release(self) -> None:
        """Frees the loaded model."""


class InProcessWorker:
    def __init__(self, slot: Slot | None = None) -> None:
        """Takes the holder of the model, by default one that loads each model on demand."""
        self._slot = slot or ModelSlot()
        # Kept for the next shard of the same stage, since it has learnt whether the model reasons.
        self._budget: ReasoningBudget | None = None
        self._budget_key: tuple[str, RequestSettings] | None = None

    def release(self) -> None:
        """Frees the loaded model."""
        self._drop_budget()
        self._slot.release()

    def _drop_budget(self) -> None:
        """Forgets the cached ReasoningBudget, and its reference to the model."""
        if self._budget is not None:
            self._budget.dialogue.release()  # a traceback may still hold the dialogue
        self._budget = None

    def answer(self, job: Job) -> Generator[Batch, None, None]:
        """Loads the model, yields an empty batch, and then yields the replies to the job."""
        spec, settings = job.spec, job.settings
        if self._budget_key != (spec.identity, settings):
            self._drop_budget()
        engine = self._slot.engine(spec)
        yield {}
        engine.end_marker = settings.end_marker
        if self._budget is None or self._budget.engine is not engine:
            self._drop_budget()
            self._budget = _build_reasoning_budget(engine, job)
            self._budget_key = (spec.identity, settings)
        budget = self._budget
        stills = (r.images for r in job.requests.values() if not is_native(r.video))
        check_image_count(engine.lm, max(map(len, stills), default=0))
        requests = [
            RenderedRequest(
                key,
                request.id,
                request.group,
                budget.dialogue.render_prompt(request),
                request.images,
                video=request.video,
                seed_key=job.seed_keys.get(key, key),
            )
            for key, request in job.order_requests()
        ]
        prompts = {request.key: _format_prompt(request, settings) for request in requests[:1]}
        with closing(budget.answer(requests, job.seed)) as batches:
            for batch in batches:
                yield {k: _finalize_reply(r, engine, prompts.get(k)) for k, r in batch.items()}


def _format_prompt(request: RenderedRequest, settings: RequestSettings) -> str:
    """Returns a request's prompt as the model receives it. A server's chat messages become JSON."""
    if isinstance(context := getattr(request.context, "prompt", request.context), str):
        return settings.doubled_bos + context if request.images else context
    return to_json(context, indent=1)


def _build_reasoning_budget(engine: Engine, job: Job) -> ReasoningBudget:
    """Wraps an engine with the job's chat template and its extra tokens for reasoning."""
    lm, template = engine.lm, None
    if job.spec.chat_template:
        template = find_chat_template(lm, job.settings.template_args)
    return ReasoningBudget(engine, Dialogue(lm, job.settings, template, engine.tokenizer))


def _finalize_reply(answer: Reply | Failure, engine: Engine, prompt: str | None) -> Reply | Failure:
    """Prepares a reply for the cache: repairs its Unicode, and records how it was generated. A
    reply that is too long becomes a failure."""
    if isinstance(answer, Failure):
        return answer
    if len(answer) > limits.REPLY_CHARACTERS:
        return Failure(f"more than {limits.REPLY_CHARACTERS:,} characters")
    texts = {"text": answer, "reasoning": answer.reasoning, "refusal": answer.refusal}
    texts["prompt"] = prompt
    if not engine.checks_logits and answer.is_one_token_repeated:
        answer = answer.with_changes(repeats=True)
    return answer.with_changes(
        **{name: replace_lone_surrogates(t) for name, t in texts.items() if t}, path=engine.path
    )
