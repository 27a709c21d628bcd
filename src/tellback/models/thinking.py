"""Give a model that reasons a budget for it, and keep its reasoning out of its answers.

A model is first asked just as the protocol says, so nothing changes for one that does not reason.
Once a reply shows that it does, the remaining requests are made with the budget added.
"""

import logging
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from tellback.models.backends import abilities
from tellback.models.conditions import RequestSettings
from tellback.models.engine import Engine, RenderedRequest
from tellback.models.generation import Decoding
from tellback.models.prompt import check_lengths
from tellback.models.reply import Batch, Reply
from tellback.utils.reasoning import has_known_start, opens_reasoning

logger = logging.getLogger(__name__)

_TRIALS = 2  # requests that are repeated with the budget, to see whether they were reasoning


class ReasoningBudget:
    """Asks one engine under one stage's conditions, and remembers what it learns of the model."""

    def __init__(self, engine: Engine, conditions: RequestSettings) -> None:
        self._engine, self._conditions = engine, conditions
        self._is_server = abilities(engine.lm).speaks_openai_chat
        self._template_args = dict(conditions.template_args)
        self._thinks = conditions.thinking is True
        # A server's template is hidden, so its switch is tried only on a reader seen to reason.
        self._may_switch = self._is_server and conditions.is_reader and conditions.thinking is None
        # Where the opening of reasoning cannot be seen, a cut-off thought looks like an answer.
        has_own_marker = not has_known_start(conditions.end_marker)
        self._is_blind = self._is_server or (has_own_marker and conditions.thinking is not False)
        self._has_thought = self._thinks
        self._trials_left = _TRIALS

    def answer(
        self, requests: Sequence[RenderedRequest], seed: int
    ) -> Generator[Batch, None, None]:
        self._thinks = self._thinks or opens_reasoning(requests[0].context)
        pending = {request.key: request for request in requests}
        while pending:
            yield from self._pass(pending, seed)

    def _pass(self, pending: dict[str, RenderedRequest], seed: int) -> Iterator[Batch]:
        """Answer and remove pending requests, until a reply shows that they need other settings."""
        generous = self._thinks
        with closing(self._generate(list(pending.values()), seed, generous=generous)) as batches:
            for batch in batches:
                for key, reply in batch.items():
                    if isinstance(reply, Reply) and self._calls_for_change(
                        pending[key], reply, seed
                    ):
                        return
                for key in batch:
                    del pending[key]
                yield batch

    def _calls_for_change(self, request: RenderedRequest, reply: Reply, seed: int) -> bool:
        self._has_thought |= reply.shows_thought
        if reply.cut_off and self._is_blind and self._trials_left and not self._has_thought:
            self._has_thought = self._reasons_given_room(request, seed)
        if self._has_thought and self._may_switch:
            logger.info("The reader reasons, so its server is asked to turn thinking off.")
            self._template_args["enable_thinking"] = False
            self._may_switch, self._has_thought, self._trials_left = False, False, _TRIALS
            return True
        if self._has_thought and (reply.cut_off or reply.in_reasoning) and not self._thinks:
            budget = self._conditions.decoding.budget
            logger.info("The model reasons, so it gets %d more tokens for that.", budget)
            self._thinks = True
            return True
        return False

    def _reasons_given_room(self, request: RenderedRequest, seed: int) -> bool:
        self._trials_left -= 1
        (batch,) = self._generate([request], seed, generous=True)
        if not isinstance(reply := batch[request.key], Reply):
            return False
        if not reply.cut_off:
            self._trials_left = 0
        return reply.shows_thought or (reply.cut_off and self._conditions.end_marker is not None)

    def _generate(
        self, requests: Sequence[RenderedRequest], seed: int, *, generous: bool
    ) -> Generator[Batch, None, None]:
        asked, lm = self._conditions.decoding, self._engine.lm
        decoding = with_budget(asked, lm) if generous else asked.but(max_think_toks=0)
        used = asked.as_kwargs() | self._template_args
        if generous:
            used["max_think_toks"] = asked.budget
            used["max_total_toks"] = decoding.max_gen_toks
        if self._is_server and self._template_args:
            given = asked.extras.get("chat_template_kwargs", {})
            decoding = decoding.but(chat_template_kwargs=self._template_args | given)
        check_lengths(lm, ((r.id, r.context) for r in requests), decoding.max_gen_toks)
        contexts = {request.key: request.context for request in requests}
        with closing(self._engine.generate(requests, decoding, seed)) as batches:
            for batch in batches:
                yield {
                    key: self._read(reply, contexts[key], used, generous)
                    if isinstance(reply, Reply)
                    else reply
                    for key, reply in batch.items()
                }

    def _read(self, raw: Reply, context: Any, used: Mapping[str, Any], generous: bool) -> Reply:
        presumed = self._is_blind and self._has_thought and raw.cut_off and not raw.shows_thought
        opened = opens_reasoning(context) or presumed
        reply = raw.separated(opened=opened, end_marker=self._conditions.end_marker)
        if generous:
            reply = within_answer_limit(reply, self._conditions.decoding, self._engine.tokenizer)
        return reply.but(settings={**used, **raw.settings} if raw.settings else used)


def with_budget(asked: Decoding, lm: Any) -> Decoding:
    """Stop strings are left for afterwards, since they would also end reasoning."""
    budget = asked.budget
    if asked.max_think_toks is None and abilities(lm).loads_weights:
        # The default leaves the prompt as much room as the reasoning.
        budget = min(budget, max(0, lm.max_length - asked.max_gen_toks) // 2)
    return asked.but(max_gen_toks=asked.max_gen_toks + budget, until=[], max_think_toks=budget)


def within_answer_limit(reply: Reply, asked: Decoding, tokenizer: Any) -> Reply:
    """What reasoning leaves of its budget does not go to the answer."""
    answer = asked.before_stop(reply.text)
    tokens = tokenizer.encode(answer, add_special_tokens=False) if tokenizer else []
    if len(tokens) <= asked.max_gen_toks:
        return reply.but(answer)
    return reply.but(tokenizer.decode(tokens[: asked.max_gen_toks]), cut_off=True)


def is_reusable(stored: Reply, budget: int) -> bool:
    """Whether the model would give this reply again under a thinking budget."""
    is_blank_from_server = stored.path == "served" and stored.cut_off and not stored.strip()
    if not (stored.shows_thought or is_blank_from_server):
        return True
    then = stored.settings.get("max_think_toks", 0)
    return bool(then == budget or (then < budget and stored and not stored.cut_off))
