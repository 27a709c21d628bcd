"""Extracts the caption from a trainer's completion, without any reasoning.

A chat template may open the reasoning in the prompt. A completion that is cut off then has no
marker at all, and only the template tells it from a caption. Neither TRL nor verl passes the
template to a reward function, so it is looked up on the caller.
"""

import inspect
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tellback.models.checkpoint.chat_format import ChatFormat
from tellback.models.reply import Detokenizer, Reply
from tellback.training.scorer import strip_reasoning
from tellback.utils.errors import InputError, join_few
from tellback.utils.reasoning import (
    ReplyParts,
    find_opening_marker,
    has_end_without_start,
    opens_reasoning,
    split_reasoning,
)

logger = logging.getLogger(__name__)

Message = Mapping[str, Any]
Turns = str | Sequence[Message]  # a prompt or a completion: text, or the messages of a chat
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Template:
    """How a trainer turns a chat into its model's prompt."""

    chat: ChatFormat
    arguments: Mapping[str, Any]

    @cached_property
    def detokenizer(self) -> Detokenizer:
        """The decoder from token ids to text, which keeps the tokens that mark reasoning."""
        return Detokenizer(self.chat.tokenizer, None)

    def render_prompt(self, messages: Sequence[Message] | None) -> str:
        """Returns the prompt for these messages, or a sample prompt if there are none."""
        if not (messages and self.chat.has_template):
            return self.chat.render_sample(self.arguments)
        turns = [
            {"role": message["role"], "content": _get_message_text(message)} for message in messages
        ]
        return self.chat.apply(self.arguments, turns)


@dataclass
class CaptionExtractor:
    """Extracts captions for one reward function, and remembers its trainer's chat template."""

    starts_in_reasoning: bool | None  # None to detect it
    _template: Template | None = field(default=None, init=False)
    _has_seen_unopened_end: bool = field(default=False, init=False)

    def from_trl(
        self,
        prompts: Sequence[Turns] | None,
        completions: Sequence[Turns],
        columns: Mapping[str, Any],
    ) -> list[Reply]:
        """Returns the caption in each of TRL's completions. `columns` are the call's keywords."""
        self._template = self._template or _find_trl_template(columns)
        unknown = [None] * len(completions)
        ids = columns.get("completion_ids") or unknown
        texts = list(map(self._restore_markers, completions, ids))
        has_prompts = prompts is not None and len(prompts) == len(texts)
        opened = self._detect_opened_reasoning(
            prompts if prompts and has_prompts else unknown, texts
        )
        return list(map(_extract_caption, completions, texts, opened))

    def from_verl(self, text: str, extra_info: object) -> Reply:
        """Returns the caption in the text that verl passes to a reward function."""
        raw = extra_info.get("raw_prompt") if isinstance(extra_info, Mapping) else None
        prompt = raw if raw is None or isinstance(raw, str) else list(raw)
        if self._template is None and (template := _find_verl_template()):
            if self.starts_in_reasoning is not False:
                _check_verl_keeps_markers(template)
            self._template = template
        (opened,) = self._detect_opened_reasoning([prompt], [text])
        return strip_reasoning(text, opened=opened)

    def _restore_markers(self, completion: Turns, ids: Sequence[int] | None) -> str:
        """Returns a completion's text with its reasoning markers, decoded from `ids` if possible.
        TRL drops the markers that are special tokens, and a tokenizer's parser drops all."""
        is_one_turn = isinstance(completion, str) or len(completion) == 1
        if self._template and ids and is_one_turn:
            decoded = self._template.detokenizer.decode_with_markers(ids)
            if split_reasoning(decoded) != ReplyParts(decoded):
                return decoded
        return (
            completion
            if isinstance(completion, str)
            else _get_message_text(_get_last_assistant_message(completion))
        )

    def _detect_opened_reasoning(
        self, prompts: Sequence[Turns | None], texts: Sequence[str]
    ) -> list[bool]:
        """Returns, for each completion, whether its prompt already opened the reasoning."""
        if self.starts_in_reasoning is not None:
            return [self.starts_in_reasoning] * len(texts)
        known = list(map(self._prompt_opens_reasoning, prompts))
        if (
            None in known
            and not self._has_seen_unopened_end
            and any(map(has_end_without_start, texts))
        ):
            self._has_seen_unopened_end = True
            logger.warning(
                "A completion ends reasoning that it did not begin, so the chat template seems to "
                "open it. From now on, a completion that does not end its reasoning is scored as "
                "empty. To decide this from the first step, set the reward's starts_in_reasoning."
            )
        return [self._has_seen_unopened_end if opened is None else opened for opened in known]

    def _prompt_opens_reasoning(self, prompt: Turns | None) -> bool | None:
        """Returns whether a prompt ends inside reasoning, or None if that cannot be known."""
        if isinstance(prompt, str):
            return opens_reasoning(prompt)
        if self._template:
            return opens_reasoning(self._template.render_prompt(prompt))
        is_prefilled = prompt and prompt[-1].get("role") == "assistant"
        return opens_reasoning(_get_message_text(prompt[-1])) if prompt and is_prefilled else None


def _extract_caption(completion: Turns, text: str, opened: bool) -> Reply:
    """Returns a completion's caption without its reasoning. `opened` says that the prompt opened
    it."""
    message = {} if isinstance(completion, str) else _get_last_assistant_message(completion)
    if all(message.get(name) is None for name in _REASONING_FIELDS):
        return strip_reasoning(text, opened=opened)
    # The tokenizer's own parser has taken the reasoning out, and it knew the prompt.
    return strip_reasoning(content := _get_message_text(message), opened=not content.strip())


def _get_last_assistant_message(completion: Sequence[Message]) -> Message:
    messages = [
        message for message in completion if message.get("role", "assistant") == "assistant"
    ]
    return messages[-1] if messages else {}


def _get_message_text(message: Message) -> str:
    if isinstance(content := message.get("content"), str | None):
        return content or ""
    return "".join(part.get("text") or "" for part in content)


def _find_trl_template(columns: Mapping[str, Any]) -> Template | None:
    """Returns the chat template of TRL's trainer, found through `log_metric` or on the stack."""
    bound = getattr(columns.get("log_metric"), "__self__", None)
    trainer = (
        bound if hasattr(bound, "processing_class") else _find_caller("trl", "processing_class")
    )
    if trainer is None:
        return None
    arguments = getattr(trainer, "chat_template_kwargs", None) or {}
    return Template(ChatFormat(trainer.processing_class), arguments)


def _find_verl_template() -> Template | None:
    """Returns the policy's chat template from verl's reward manager on the stack, if there is
    one."""
    manager = _find_caller("verl", "tokenizer")
    if (config := getattr(manager, "config", None)) is None:
        return None
    arguments = dict(config.get("data", {}).get("apply_chat_template_kwargs") or {})
    if custom := config.get("actor_rollout_ref", {}).get("model", {}).get("custom_chat_template"):
        arguments["chat_template"] = custom
    chat = ChatFormat(manager.tokenizer)
    return Template(chat, arguments) if chat.has_template else None


def _find_caller(package: str, attribute: str) -> Any:
    """Returns the nearest `self` on the stack with this attribute and a class from this package."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        caller = frame.f_locals.get("self")
        packages = {kind.__module__.partition(".")[0] for kind in type(caller).__mro__}
        if package in packages and hasattr(caller, attribute):
            return caller
    return None


def _check_verl_keeps_markers(template: Template) -> None:
    """Warns if the model's reasoning markers are special tokens, which verl drops. Raises an
    InputError instead if the template opens the reasoning with one of them."""
    dropped = list(template.detokenizer.special_markers.values())
    problem = (
        f"This model marks its reasoning with special tokens ({join_few(dropped)}), which verl "
        "drops, so the reward cannot tell reasoning from a caption. Turn thinking off with verl's "
        "data.apply_chat_template_kwargs."
    )
    marker = find_opening_marker(template.render_prompt(None))
    if marker and any(token in marker for token in dropped):
        raise InputError(problem)
    if dropped:
        logger.warning("%s If it is off already, set starts_in_reasoning=False.", problem)
