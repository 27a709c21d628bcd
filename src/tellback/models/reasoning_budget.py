"""Gives a model extra tokens for reasoning, once its replies show that it needs them."""

import logging
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from tellback.models.dialogue import Dialogue
from tellback.models.engine import Engine
from tellback.models.prompt import RenderedRequest
from tellback.models.reply import Batch, Reply
from tellback.utils.reasoning import has_known_start, opens_reasoning
from tellback.utils.secrets import recorded

logger = logging.getLogger(__name__)

_TRIALS = 2  # requests that are repeated with the budget, to see whether they were reasoning


class ReasoningBudget:
    """Asks an engine, and gives the model room to reason once it is seen to need that.

    A model is first asked just as the task says, so nothing changes for one that does not reason.
    """

    def __init__(self, engine: Engine, dialogue: Dialogue) -> None:
        self.engine, self.dialogue = engine, dialogue
        self._settings = settings = dialogue.settings
        self._template_args = dict(settings.template_args)
        self._thinks, is_server = settings.thinking is True, engine.hides_template
        # A server's template is hidden, so its switch is tried only on a reader seen to reason.
        self._may_switch = is_server and settings.is_reader and settings.thinking is None
        # Where the opening of reasoning cannot be seen, a cut-off thought looks like an answer.
        has_unknown_start = not has_known_start(settings.end_marker)
        self._is_blind = is_server or (has_unknown_start and settings.thinking is not False)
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
        answers = self._generate(list(pending.values()), seed, with_budget=self._thinks)
        with closing(answers) as batches:
            for batch in batches:
                replies = ((pending[k], r) for k, r in batch.items() if isinstance(r, Reply))
                if any(self._calls_for_change(request, reply, seed) for request, reply in replies):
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
            budget = self._settings.decoding.budget
            logger.info("The model reasons, so it gets %d more tokens for that.", budget)
            self._thinks = True
            return True
        return False

    def _reasons_given_room(self, request: RenderedRequest, seed: int) -> bool:
        self._trials_left -= 1
        (batch,) = self._generate([request], seed, with_budget=True)
        if not isinstance(reply := batch[request.key], Reply):
            return False
        if not reply.cut_off:
            self._trials_left = 0
        return reply.shows_thought or (reply.cut_off and self._settings.end_marker is not None)

    def _generate(
        self, requests: Sequence[RenderedRequest], seed: int, *, with_budget: bool
    ) -> Generator[Batch, None, None]:
        asked = self._settings.decoding
        decoding = self.dialogue.with_budget(asked) if with_budget else asked.but(max_think_toks=0)
        used = recorded(asked.as_kwargs() | self._template_args)
        if with_budget:
            used |= {"max_think_toks": asked.budget, "max_total_toks": decoding.max_gen_toks}
        decoding = self.engine.with_template_args(decoding, self._template_args)
        self.dialogue.check_lengths(((r.id, r.context) for r in requests), decoding)
        contexts = {request.key: request.context for request in requests}
        with closing(self.engine.generate(requests, decoding, seed)) as batches:
            for batch in batches:
                yield {
                    key: self._read(reply, contexts[key], used, with_budget)
                    if isinstance(reply, Reply)
                    else reply
                    for key, reply in batch.items()
                }

    def _read(self, raw: Reply, context: Any, used: Mapping[str, Any], had_budget: bool) -> Reply:
        presumed = self._is_blind and self._has_thought and raw.cut_off and not raw.shows_thought
        opened = opens_reasoning(context) or presumed
        reply = self.dialogue.reply(raw, opened=opened, had_budget=had_budget)
        return reply.but(settings={**used, **raw.settings} if raw.settings else used)
