"""The caption in a trainer's completion.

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
from tellback.training.scorer import without_reasoning
from tellback.utils.errors import InputError, first_few
from tellback.utils.reasoning import Parts, closes_unopened, opening_marker, opens_reasoning, split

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
        return Detokenizer(self.chat.tokenizer, None)

    def rendered(self, messages: Sequence[Message] | None) -> str:
        if not (messages and self.chat.has_template):
            return self.chat.sample(self.arguments)
        turns = [{"role": message["role"], "content": _text_of(message)} for message in messages]
        return self.chat.apply(self.arguments, turns)


@dataclass
class CaptionFinder:
    """One reward function's view of its trainer, which lasts from call to call."""

    starts_in_reasoning: bool | None  # None to find it out
    _template: Template | None = field(default=None, init=False)
    _has_seen_an_end: bool = field(default=False, init=False)

    def from_trl(
        self,
        prompts: Sequence[Turns] | None,
        completions: Sequence[Turns],
        columns: Mapping[str, Any],
    ) -> list[Reply]:
        self._template = self._template or _template_of_trl(columns)
        unknown = [None] * len(completions)
        ids = columns.get("completion_ids") or unknown
        texts = list(map(self._as_generated, completions, ids))
        has_prompts = prompts is not None and len(prompts) == len(texts)
        opened = self._are_opened(prompts if prompts and has_prompts else unknown, texts)
        return list(map(_caption, completions, texts, opened))

    def from_verl(self, text: str, extra_info: object) -> Reply:
        raw = extra_info.get("raw_prompt") if isinstance(extra_info, Mapping) else None
        prompt = None if raw is None else raw if isinstance(raw, str) else list(raw)
        if self._template is None and (template := _template_of_verl()):
            if self.starts_in_reasoning is not False:
                _check_markers_reach_verls_reward(template)
            self._template = template
        (opened,) = self._are_opened([prompt], [text])
        return without_reasoning(text, opened=opened)

    def _as_generated(self, completion: Turns, ids: Sequence[int] | None) -> str:
        """TRL drops the markers that are special tokens, and a tokenizer's parser drops all."""
        is_one_turn = isinstance(completion, str) or len(completion) == 1
        if self._template and ids and is_one_turn:
            whole = self._template.detokenizer.with_markers(ids)
            if split(whole) != Parts(whole):
                return whole
        return completion if isinstance(completion, str) else _text_of(_last_said(completion))

    def _are_opened(self, prompts: Sequence[Turns | None], texts: Sequence[str]) -> list[bool]:
        if self.starts_in_reasoning is not None:
            return [self.starts_in_reasoning] * len(texts)
        known = list(map(self._is_opened_by, prompts))
        if None in known and not self._has_seen_an_end and any(map(closes_unopened, texts)):
            self._has_seen_an_end = True
            logger.warning(
                "A completion ends reasoning that it did not begin, so the chat template seems to "
                "open it. From now on, a completion that does not end its reasoning is scored as "
                "empty. To decide this from the first step, set the reward's starts_in_reasoning."
            )
        return [self._has_seen_an_end if opened is None else opened for opened in known]

    def _is_opened_by(self, prompt: Turns | None) -> bool | None:
        if isinstance(prompt, str):
            return opens_reasoning(prompt)
        if self._template:
            return opens_reasoning(self._template.rendered(prompt))
        is_begun = prompt and prompt[-1].get("role") == "assistant"
        return opens_reasoning(_text_of(prompt[-1])) if prompt and is_begun else None


def _caption(completion: Turns, text: str, opened: bool) -> Reply:
    said = {} if isinstance(completion, str) else _last_said(completion)
    if all(said.get(name) is None for name in _REASONING_FIELDS):
        return without_reasoning(text, opened=opened)
    # The tokenizer's own parser has taken the reasoning out, and it knew the prompt.
    return without_reasoning(content := _text_of(said), opened=not content.strip())


def _last_said(completion: Sequence[Message]) -> Message:
    said = [message for message in completion if message.get("role", "assistant") == "assistant"]
    return said[-1] if said else {}


def _text_of(message: Message) -> str:
    if isinstance(content := message.get("content"), str | None):
        return content or ""
    return "".join(part.get("text") or "" for part in content)


def _template_of_trl(columns: Mapping[str, Any]) -> Template | None:
    """TRL passes a method of its trainer as `log_metric`. If not, the trainer is the caller."""
    bound = getattr(columns.get("log_metric"), "__self__", None)
    trainer = bound if hasattr(bound, "processing_class") else _caller("trl", "processing_class")
    if trainer is None:
        return None
    arguments = getattr(trainer, "chat_template_kwargs", None) or {}
    return Template(ChatFormat(trainer.processing_class), arguments)


def _template_of_verl() -> Template | None:
    """A reward manager holds the policy's tokenizer, and the whole configuration."""
    manager = _caller("verl", "tokenizer")
    if (config := getattr(manager, "config", None)) is None:
        return None
    arguments = dict(config.get("data", {}).get("apply_chat_template_kwargs") or {})
    if custom := config.get("actor_rollout_ref", {}).get("model", {}).get("custom_chat_template"):
        arguments["chat_template"] = custom
    chat = ChatFormat(manager.tokenizer)
    return Template(chat, arguments) if chat.has_template else None


def _caller(package: str, attribute: str) -> Any:
    """The nearest object on the stack that has this attribute, and a class from this package."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self")
        packages = {kind.__module__.partition(".")[0] for kind in type(caller).__mro__}
        if package in packages and hasattr(caller, attribute):
            return caller
    return None


def _check_markers_reach_verls_reward(template: Template) -> None:
    """verl passes only text, from which it has dropped every special token."""
    lost = list(template.detokenizer.special_markers.values())
    problem = (
        f"This model marks its reasoning with special tokens ({first_few(lost)}), which verl "
        "drops, so the reward cannot tell reasoning from a caption. Turn thinking off with verl's "
        "data.apply_chat_template_kwargs."
    )
    marker = opening_marker(template.rendered(None))
    if marker and any(token in marker for token in lost):
        raise InputError(problem)
    if lost:
        logger.warning("%s If it is off already, set starts_in_reasoning=False.", problem)
