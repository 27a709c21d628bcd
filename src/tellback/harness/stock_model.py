"""Ask the model of the stock `lm_eval` as `tellback run` would, as far as a task can."""

from collections.abc import Mapping
from typing import Any

from tellback.models.backends import abilities
from tellback.models.conditions import CheckpointDefaults, arguments_of, conditions, effective
from tellback.models.detokenizer import Detokenizer
from tellback.models.generation import Decoding
from tellback.models.prompt import Request, chat_template_of, render
from tellback.models.reply import Reply
from tellback.models.thinking import with_budget, within_answer_limit
from tellback.stage import Stage
from tellback.utils.errors import InputError, first_few
from tellback.utils.reasoning import opens_reasoning


class StockModel:
    def __init__(self, lm: Any, stage: Stage, settings: Mapping[str, Any]) -> None:
        can, task, asked = abilities(lm), stage.task, stage.decoding
        templated = bool(settings.get("apply_chat_template"))
        # With data_parallel_size, the harness's vLLM has no engine to ask.
        is_local = can.loads_weights and hasattr(lm, "model")
        traits = CheckpointDefaults.of(lm) if is_local else None
        manner = {"is_reader": task.is_for_reader, "shows_images": task.shows_images}
        own = conditions(can, traits, arguments_of(lm), asked, templated=templated, **manner)
        self._lm, self._conditions, self.is_served = lm, own, can.is_served
        self._template = settings.get("chat_template") if templated else None
        if templated and traits and traits.chat.has_template:
            self._template = chat_template_of(lm, own.template_args)
        self._tokenizer = lm.tokenizer if can.loads_weights else None
        # Its text back ends return only what follows think_end_token, and do not say so.
        self._strips = own.end_marker is not None and not (task.shows_images and can.loads_weights)

        # A task cannot ask again, so only a model that is known to reason gets the budget.
        signs = [own.thinking, asked.max_think_toks, "prompt_opens_reasoning" in own.departures]
        self._thinks = any(signs) or (own.end_marker is not None and own.thinking is None)
        self.warnings = self._check_markers(task.shows_images) if can.uses_transformers else []
        changes = own.decoding.extras if "decoding" in own.departures else {}
        self.decoding = asked.but(**effective(changes) if can.uses_vllm else changes)
        self.recorded = own.decoding.as_kwargs()
        if self._thinks:
            self.decoding = with_budget(self.decoding, lm)
            self.recorded["max_think_toks"] = self.decoding.max_think_toks

    def _check_markers(self, shows_images: bool) -> list[str]:
        """The harness drops special tokens, after which reasoning looks like an answer."""
        lost = Detokenizer(self._tokenizer, self._conditions.end_marker).special_markers
        cuts_by_id = isinstance(self._lm.think_end_token, int) and not shows_images
        if not lost or cuts_by_id or self._conditions.thinking is False:
            return []
        problem = (
            f"This model marks reasoning with special tokens ({first_few(lost.values())}), which "
            "lm_eval drops, so its reasoning would be read as its answer. Use `tellback run`."
        )
        if self._thinks:
            raise InputError(problem)
        return [problem]

    def context(self, request: Request) -> Any:
        return render(request, self._lm, self._template, self._conditions.doubled_bos)

    def let_go(self) -> None:
        self._lm = self._template = None

    def reply(self, text: str, context: Any) -> Reply:
        """The harness returns only text, so a cut-off reply is told by tokenizing it again."""
        tokens = self._tokenizer.encode(text, add_special_tokens=False) if self._tokenizer else []
        cut_off = len(tokens) >= self.decoding.max_gen_toks
        opened = cut_off and self._thinks if self._strips else opens_reasoning(context)
        reply = Reply(text, cut_off).separated(
            opened=opened, end_marker=self._conditions.end_marker
        )
        if self._thinks:
            return within_answer_limit(reply, self._conditions.decoding, self._tokenizer)
        return reply

    @property
    def remedy_basis(self) -> Decoding:
        given = self._conditions.decoding
        return given if self._thinks else given.but(max_think_toks=given.budget // 2)
