"""Renders requests for a loaded model and parses its replies, also under the stock `lm_eval`."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from tellback.models.backends.registry import backend_of_model
from tellback.models.backends.vllm_settings import read_vllm_context_length
from tellback.models.checkpoint.chat_format import (
    CLIP_PLACEHOLDER,
    PLACEHOLDER,
    ChatFormat,
    ChatTemplate,
)
from tellback.models.generation import Decoding
from tellback.models.prompt import Prompt, PromptTooLongError, Request
from tellback.models.reply import Reply
from tellback.models.settings import RequestSettings
from tellback.utils.errors import join_few


def find_chat_template(lm: Any, arguments: Mapping[str, Any]) -> ChatTemplate | None:
    """Returns a function that renders chat messages for the model, or None if it has no template.

    Where possible, tellback applies the template itself, so that it receives `arguments`.
    """
    from lm_eval.api.model import LM

    backend, chat = backend_of_model(lm), ChatFormat.from_model(lm)
    is_applied_here = backend.is_local or (backend.prompt_format == "text" and arguments)
    if is_applied_here and chat.has_template:
        lm.chat_applied = True  # or the harness would look for image placeholders itself
        return partial(chat.apply, arguments)
    lacks_template = hasattr(chat.processor, "chat_template") and not chat.has_template
    is_unimplemented = type(lm).apply_chat_template is LM.apply_chat_template
    return None if lacks_template or is_unimplemented else lm.apply_chat_template


class Dialogue:
    """The prompt rendering and reply parsing of one loaded model under one stage's settings."""

    def __init__(
        self, lm: Any, settings: RequestSettings, template: ChatTemplate | None, tokenizer: Any
    ) -> None:
        self._lm, self._backend, self.settings = lm, backend_of_model(lm), settings
        self._template, self._tokenizer = template, tokenizer

    def release(self) -> None:
        """Drops the reference to the model. Replies can still be parsed afterwards."""
        self._lm = self._template = None

    def render_prompt(self, request: Request) -> Any:
        """Renders a request's prompt for the model, without a BOS that the processor will add."""
        prompt, bos = request.prompt, self.settings.doubled_bos
        context = self._apply_template(prompt, self._build_user_message(request))
        if self._template is None:
            context = ChatFormat.from_model(self._lm).adapt_placeholders(context)
        return context.removeprefix(bos) if bos and prompt.images else context

    def add_thinking_budget(self, decoding: Decoding) -> Decoding:
        """Returns the decoding with the thinking budget added to its token limit. Stop strings are
        removed, since they would also end the reasoning, and are applied when a reply is parsed."""
        budget = decoding.thinking_budget
        if self._backend.is_local and decoding.max_think_toks is None:
            # The default leaves the prompt as much room as the reasoning.
            budget = min(budget, max(0, self._read_context_length() - decoding.max_gen_toks) // 2)
        limit = decoding.max_gen_toks + budget
        return decoding.with_changes(max_gen_toks=limit, until=[], max_think_toks=budget)

    def check_lengths(self, contexts: Iterable[tuple[str, Any]], decoding: Decoding) -> None:
        """Raises PromptTooLongError if the harness would truncate any of the (id, prompt) pairs."""
        if self._backend.is_local:
            self._check_local_lengths(contexts, decoding.max_gen_toks)
        elif self._backend.prompt_format == "text":
            self._check_completion_lengths(contexts, decoding.max_gen_toks)

    def tokenize(self, text: str) -> list[int]:
        """Tokenizes the text. Returns no tokens if the model's tokenizer is not known."""
        return self._tokenizer.encode(text, add_special_tokens=False) if self._tokenizer else []

    def parse_reply(self, raw: Reply, *, opened: bool, had_budget: bool) -> Reply:
        """Splits a raw reply into reasoning and answer, and applies the answer's limits.

        `opened` says that the text starts inside the reasoning.
        """
        reply = raw.split_off_reasoning(opened=opened, end_marker=self.settings.end_marker)
        if not had_budget:
            return reply
        # The answer keeps its limit, however little of the budget the reasoning used.
        limit = self.settings.decoding.max_gen_toks
        answer = self.settings.decoding.truncate_at_stop(reply.text)
        if len(tokens := self.tokenize(answer)) <= limit:
            return reply.with_changes(answer)
        return reply.with_changes(self._tokenizer.decode(tokens[:limit]), cut_off=True)

    def _build_user_message(self, request: Request) -> str:
        """Returns the prompt's text, with a placeholder for each image unless it is for an API."""
        lm, prompt, video = self._lm, request.prompt, request.video
        if self._backend.is_server or not (prompt.images or getattr(lm, "MULTIMODAL", False)):
            return prompt.text
        text, markers = prompt.text, {PLACEHOLDER, getattr(lm, "image_token", None)}
        if video:
            markers.add(getattr(ChatFormat.from_model(lm).processor, "video_token", None))
        for marker in filter(None, markers):
            # A zero-width space keeps an "<image>" in the data from being taken for a placeholder.
            text = text.replace(marker, f"{marker[0]}\u200b{marker[1:]}")
        if video is None or video.mode == "frames":
            return PLACEHOLDER * prompt.images + text
        if video.mode == "native":
            return CLIP_PLACEHOLDER + text
        return "".join(label + PLACEHOLDER for label in video.labels) + f"\n{text}"

    def _apply_template(self, prompt: Prompt, text: str) -> Any:
        """Renders the system message and the user's `text` with the chat template, if there is one.
        The two are merged into one message if the template drops the system role."""
        if self._template is None:
            return prompt.merge_system_message(text)
        if prompt.system:
            context = self._template(
                [{"role": "system", "content": prompt.system}, {"role": "user", "content": text}]
            )
            can_be_checked = isinstance(context, str) and not self._backend.is_server
            if not can_be_checked or prompt.system.strip() in context:
                return context
        return self._template([{"role": "user", "content": prompt.merge_system_message(text)}])

    def _read_context_length(self) -> int:
        if self._backend.runtime == "vllm":
            return read_vllm_context_length(self._lm)
        return int(self._lm.max_length)

    def _check_local_lengths(self, contexts: Iterable[tuple[str, Any]], max_gen_toks: int) -> None:
        """Raises if a prompt and its reply do not fit into a local model's context."""
        room = self._read_context_length()
        if getattr(self._lm, "backend", "") != "seq2seq":
            room -= max_gen_toks
        # No tokenizer makes many more tokens than bytes, so most prompts need no tokenizing.
        lengths = {
            name: len(self._lm.tok_encode(context))
            for name, context in contexts
            if len(context.encode()) + 8 > room
        }
        if too_long := [name for name, length in lengths.items() if length > room]:
            raise PromptTooLongError(
                f"{len(too_long)} prompt(s) of up to {max(lengths.values())} tokens exceed the "
                f"{room} that the model has room for, and would lose their start: "
                f"{join_few(too_long)}. Raise max_length in that model's or reader's arguments, "
                "or shorten the captions or max_gen_toks (and max_think_toks, for a model that "
                "reasons)."
            )

    def _check_completion_lengths(
        self, contexts: Iterable[tuple[str, Any]], max_gen_toks: int
    ) -> None:
        """Raises if the harness's client for a completions API would truncate a prompt."""
        lm = self._lm
        if not (lm.tokenized_requests and lm.tokenizer):  # the client then sends the text whole
            return
        room = lm.max_length - max_gen_toks
        too_long = [
            name
            for name, context in contexts
            if len(lm.tok_encode(context, add_special_tokens=lm.add_bos_token)) > room
        ]
        if too_long:
            raise PromptTooLongError(
                f"The harness would cut off the start of {len(too_long)} prompt(s) at {room} "
                f"tokens: {join_few(too_long)}. Set max_length to the server's context in its "
                "arguments."
            )
