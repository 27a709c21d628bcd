"""Gives a model extra tokens for reasoning, once its replies show that it needs them."""

import logging
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from tellback.models.dialogue import Dialogue
from tellback.models.engine import Engine
from tellback.models.prompt import RenderedRequest
from tellback.models.reply import Batch, Reply
from tellback.utils.reasoning import has_known_start_marker, opens_reasoning
from tellback.utils.secrets import sanitize_arguments

logger = logging.getLogger(__name__)

_TRIALS = 2  # requests that are repeated with the budget, to see whether they were reasoning


class ReasoningBudget:
    """Generates with an engine, and adds the thinking budget once the model is seen to reason.

    The first requests use the task's own limits, so nothing changes for a model that does not
    reason.
    """

    def __init__(self, engine: Engine, dialogue: Dialogue) -> None:
        """Decides from the thinking settings whether to start with extra reasoning tokens."""
        self.engine, self.dialogue = engine, dialogue
        self._settings = settings = dialogue.settings
        self._template_args = dict(settings.template_args)
        self._uses_budget, is_server = settings.thinking is True, engine.has_hidden_template
        # A server's template is hidden, so its switch is tried only on a reader seen to reason.
        self._may_disable_thinking = is_server and settings.is_reader and settings.thinking is None
        # Where the opening of reasoning cannot be seen, a cut-off thought looks like an answer.
        has_unknown_start = not has_known_start_marker(settings.end_marker)
        self._is_start_hidden = is_server or (has_unknown_start and settings.thinking is not False)
        self._has_reasoned = self._uses_budget
        self._trials_left = _TRIALS

    def answer(
        self, requests: Sequence[RenderedRequest], seed: int
    ) -> Generator[Batch, None, None]:
        """Yields batches of parsed replies. Repeats pending requests if the settings change."""
        self._uses_budget = self._uses_budget or opens_reasoning(requests[0].context)
        pending = {request.key: request for request in requests}
        while pending:
            yield from self._generate_until_change(pending, seed)

    def _generate_until_change(
        self, pending: dict[str, RenderedRequest], seed: int
    ) -> Iterator[Batch]:
        """Yields replies and removes them from `pending`, until one calls for other settings."""
        answers = self._generate(list(pending.values()), seed, with_budget=self._uses_budget)
        with closing(answers) as batches:
            for batch in batches:
                replies = ((pending[k], r) for k, r in batch.items() if isinstance(r, Reply))
                if any(self._update_settings(request, reply, seed) for request, reply in replies):
                    return
                for key in batch:
                    del pending[key]
                yield batch

    def _update_settings(self, request: RenderedRequest, reply: Reply, seed: int) -> bool:
        """Turns thinking off or adds the budget if a reply calls for it, and then returns True."""
        self._has_reasoned |= reply.has_reasoning
        if reply.cut_off and self._is_start_hidden and self._trials_left and not self._has_reasoned:
            self._has_reasoned = self._probe_for_reasoning(request, seed)
        if self._has_reasoned and self._may_disable_thinking:
            logger.info("The reader reasons, so its server is asked to turn thinking off.")
            self._template_args["enable_thinking"] = False
            self._may_disable_thinking = self._has_reasoned = False
            self._trials_left = _TRIALS
            return True
        if self._has_reasoned and (reply.cut_off or reply.in_reasoning) and not self._uses_budget:
            budget = self._settings.decoding.thinking_budget
            logger.info("The model reasons, so it gets %d more tokens for that.", budget)
            self._uses_budget = True
            return True
        return False

    def _probe_for_reasoning(self, request: RenderedRequest, seed: int) -> bool:
        """Repeats a cut-off request with the budget, and returns whether the model then reasons."""
        self._trials_left -= 1
        (batch,) = self._generate([request], seed, with_budget=True)
        if not isinstance(reply := batch[request.key], Reply):
            return False
        if not reply.cut_off:
            self._trials_left = 0
        return reply.has_reasoning or (reply.cut_off and self._settings.end_marker is not None)

    def _generate(
        self, requests: Sequence[RenderedRequest], seed: int, *, with_budget: bool
    ) -> Generator[Batch, None, None]:
        """Yields batches of parsed replies, generated with or without the thinking budget."""
        requested = self._settings.decoding
        decoding = requested.with_changes(max_think_toks=0)
        used = sanitize_arguments(requested.as_kwargs() | self._template_args)
        if with_budget:
            decoding = self.dialogue.add_thinking_budget(requested)
            used |= {
                "max_think_toks": requested.thinking_budget,
                "max_total_toks": decoding.max_gen_toks,
            }
        decoding = self.engine.add_template_args(decoding, self._template_args)
        self.dialogue.check_lengths(((r.id, r.context) for r in requests), decoding)
        contexts = {request.key: request.context for request in requests}
        with closing(self.engine.generate(requests, decoding, seed)) as batches:
            for batch in batches:
                yield {
                    key: self._parse_reply(reply, contexts[key], used, with_budget)
                    if isinstance(reply, Reply)
                    else reply
                    for key, reply in batch.items()
                }

    def _parse_reply(
        self, raw: Reply, context: Any, used: Mapping[str, Any], had_budget: bool
    ) -> Reply:
        """Splits off a raw reply's reasoning, and attaches the settings that were used."""
        may_be_reasoning = self._is_start_hidden and self._has_reasoned and not raw.has_reasoning
        opened = opens_reasoning(context) or (may_be_reasoning and raw.cut_off)
        reply = self.dialogue.parse_reply(raw, opened=opened, had_budget=had_budget)
        return reply.with_changes(settings={**used, **raw.settings} if raw.settings else used)
