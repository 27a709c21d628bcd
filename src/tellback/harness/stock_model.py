"""Ask the model of the stock `lm_eval` as `tellback run` would, as far as a task can."""

from collections.abc import Iterable, Mapping
from typing import Any

from tellback.models.backends import backend_of
from tellback.models.dialogue import Dialogue
from tellback.models.generation import Decoding
from tellback.models.prompt import Request
from tellback.models.reply import Reply
from tellback.models.settings import RequestSettings, arguments_of
from tellback.utils.errors import InputError, first_few
from tellback.utils.reasoning import opens_reasoning


class StockModel:
    """The harness sends the requests, so this has only the steps before and after that."""

    def __init__(
        self,
        lm: Any,
        asked: Decoding,
        harness_settings: Mapping[str, Any],  # the keywords of a task's `build_all_requests`
        *,
        is_reader: bool,
        shows_images: bool,
    ) -> None:
        backend, templated = backend_of(lm), bool(harness_settings.get("apply_chat_template"))
        # With data_parallel_size, the harness's vLLM has no engine to ask.
        checkpoint = backend.defaults_of(lm) if hasattr(lm, "model") else None
        settings = RequestSettings.resolve(
            asked,
            arguments_of(lm),
            checkpoint,
            is_reader=is_reader,
            templated=templated,
            shows_images=shows_images,
        )
        template = harness_settings.get("chat_template") if templated else None
        if templated and checkpoint and checkpoint.chat.has_template:
            template = backend.chat_template(lm, settings.template_args)
        self._dialogue = Dialogue(lm, settings, template, backend.tokenizer(lm))
        self.hides_failures = backend.stock_hides_failures()

        # A task cannot ask again, so only a model that is known to reason gets the budget.
        has_marker = settings.end_marker is not None
        signs = [settings.thinking, asked.max_think_toks, settings.prompt_opens_reasoning]
        self._thinks = any(signs) or (has_marker and settings.thinking is None)
        self._is_stripped = has_marker and backend.stock_strips_reasoning(shows_images=shows_images)
        self.warnings = self._check_markers(
            backend.stock_lost_markers(lm, settings.end_marker, shows_images=shows_images)
        )
        # What the harness is given, and what the results record.
        self.decoding = backend.stock_decoding(settings, checkpoint) if checkpoint else asked
        self.recorded = settings.decoding.as_kwargs()
        if self._thinks:
            self.decoding = self._dialogue.with_budget(self.decoding)
            self.recorded["max_think_toks"] = self.decoding.max_think_toks

    def _check_markers(self, lost: list[str]) -> list[str]:
        """Without its markers, reasoning looks like an answer."""
        if not lost or self._dialogue.settings.thinking is False:
            return []
        problem = (
            f"This model marks reasoning with special tokens ({first_few(lost)}), which lm_eval "
            "drops, so its reasoning would be read as its answer. Use `tellback run`."
        )
        if self._thinks:
            raise InputError(problem)
        return [problem]

    def context(self, request: Request) -> Any:
        return self._dialogue.context(request)

    def check_lengths(self, contexts: Iterable[tuple[str, Any]]) -> None:
        """Refuses the (id, context) pairs whose start the harness would cut off."""
        self._dialogue.check_lengths(contexts, self.decoding)

    def let_go(self) -> None:
        """Drops the model. Replies can still be read afterwards."""
        self._dialogue.release()

    def reply(self, text: str, context: Any) -> Reply:
        """The harness returns only text, so a cut-off reply is told by tokenizing it again."""
        cut_off = len(self._dialogue.tokens(text)) >= self.decoding.max_gen_toks
        opened = cut_off and self._thinks if self._is_stripped else opens_reasoning(context)
        return self._dialogue.reply(Reply(text, cut_off), opened=opened, had_budget=self._thinks)

    @property
    def remedy_decoding(self) -> Decoding:
        """The decoding on which to base advice about unfinished replies."""
        decoding = self._dialogue.settings.decoding
        # The advice is to double the budget, and a model that got none should try the whole first.
        return decoding if self._thinks else decoding.but(max_think_toks=decoding.budget // 2)
