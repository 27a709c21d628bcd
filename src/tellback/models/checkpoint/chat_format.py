"""A checkpoint's chat template, applied in one way for every local backend.

The harness passes no arguments to a vision model's template, and its `vllm` and `hf` pass
different values of `enable_thinking`.
"""

import re
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from math import isqrt
from typing import Any

from PIL import Image

from tellback.models.checkpoint.places import File
from tellback.utils.errors import InputError

PLACEHOLDER = "<image>"
CLIP_PLACEHOLDER = "\ue000clip\ue000"  # private characters, so that no data holds it
Messages = list[dict[str, str]]
ChatTemplate = Callable[[Messages], Any]
Parts = list[dict[str, str]]
_SWITCHES = ("enable_thinking", "thinking")  # Qwen's name for it, and DeepSeek's
_GREETING = [{"role": "user", "content": "Hello"}]
# Some templates print the day, and a prompt must be the same on every day.
_CLOCK, _DAY = "strftime_now", datetime(2025, 1, 1, 12)
_FIXED_CLOCK = "{{% macro {}(text) %}}{{{{ text{} }}}}{{% endmacro %}}\n".format(
    _CLOCK,
    "".join(f"|replace('%{c}', '{_DAY:%{c}}')" for c in "aAbBcdHIjmMpSUwWxXyYzZ")
    + "|replace('%-d', '1')|replace('%e', ' 1')|replace('%-m', '1')|replace('%F', '2025-01-01')",
)


@dataclass(frozen=True)
class ChatFormat:
    """A processor, or the tokenizer of a text model, together with its chat template."""

    processor: Any  # or the tokenizer of a text model

    @classmethod
    def from_model(cls, lm: Any) -> "ChatFormat":
        """Returns the chat format of a loaded harness model."""
        return cls(getattr(lm, "processor", None) or getattr(lm, "tokenizer", None))

    @property
    def tokenizer(self) -> Any:
        return self.processor.tokenizer if self.is_vlm else self.processor

    @property
    def is_vlm(self) -> bool:
        return hasattr(self.processor, "image_processor")

    @property
    def template(self) -> str | None:
        """The processor's chat template, or else its tokenizer's."""
        of_processor = getattr(self.processor, "chat_template", None)
        template = of_processor or getattr(self.tokenizer, "chat_template", None)
        return template.get("default") if isinstance(template, dict) else template

    @property
    def has_template(self) -> bool:
        return bool(self.template)

    @property
    def prints_the_date(self) -> bool:
        """Whether the chat template puts the current date into the prompt."""
        return _CLOCK in (self.template or "")

    def list_differences(self, other: "ChatFormat") -> list[str]:
        """Names the parts that differ in `other`: image settings, tokenizer or chat template."""

        def list_parts(chat: ChatFormat) -> dict[str, object]:
            """Returns a format's image settings, vocabulary and chat template, by name."""
            is_usable = not chat.is_vlm or chat.supports_images
            return {
                "image settings": str(getattr(chat.processor, "image_processor", "")),
                "tokenizer": chat.tokenizer.get_vocab(),
                "chat template": chat.template if is_usable else "",
            }

        parts, other_parts = list_parts(self), list_parts(other)
        return [name for name, part in parts.items() if part and part != other_parts[name]]

    def check_template(self, name: str) -> None:
        """Raises if a vision model has no template for images, since it would answer badly."""
        if self.is_vlm and not self.supports_images:
            detail = " with a place for an image" if self.has_template else ""
            raise InputError(
                f"{name} has no chat template{detail}. Add processor=NAME to its arguments, naming "
                "the model that it was trained from. If it was trained without one, add "
                "--no_chat_template."
            )

    def apply(self, arguments: Mapping[str, Any], messages: Messages) -> str:
        """Renders a prompt. Drops the system message if the template refuses that role."""
        from jinja2 import TemplateError

        turns = [m | {"content": self._build_content(m["content"])} for m in messages]
        try:
            return self._render_turns(turns, add_generation_prompt=True, **arguments)
        except TemplateError:
            if messages[0]["role"] != "system":
                raise
            return self.apply(arguments, messages[1:])

    def _render_turns(self, turns: object, **arguments: Any) -> str:
        """Renders chat turns with the template, using a fixed date if the template prints one."""
        if self.prints_the_date:
            arguments["chat_template"] = f"{_FIXED_CLOCK}{self.template}"
        elif not getattr(self.processor, "chat_template", None):
            arguments["chat_template"] = self.template or ""
        return str(self.processor.apply_chat_template(turns, tokenize=False, **arguments))

    def adapt_placeholders(self, text: str) -> str:
        """Adapts a prompt's media placeholders to the processor, for use without a template."""
        if not self.is_vlm:
            return text
        if hasattr(self.processor.image_processor, "merge_size"):
            # Qwen's models would take two images with nothing between them for one.
            text = re.sub(f"{PLACEHOLDER}(?={PLACEHOLDER})", f"{PLACEHOLDER}\n", text)
        return text.replace(CLIP_PLACEHOLDER, str(getattr(self.processor, "video_token", "")))

    def _build_content(self, text: str) -> str | Parts:
        """Converts a text with media placeholders to the message content of the template."""
        if not self.is_vlm:
            return text
        parts = _split_into_parts(text)
        if any(part["type"] == "text" for part in parts[:-1]) and not self._keeps_order:
            return [{"type": "text", "text": text.replace(PLACEHOLDER, self.processor.image_token)}]
        return parts

    @cached_property
    def _keeps_order(self) -> bool:
        """Whether the template keeps images between texts. LLaVA's moves them to the front."""
        texts = (f"1{PLACEHOLDER}2", f"{PLACEHOLDER}12")
        rendered = [self._render_user_message(text) for text in texts]
        token = str(getattr(self.processor, "image_token", None))
        return token not in rendered[0] or rendered[0].find(token) > rendered[1].find(token)

    @property
    def supports_images(self) -> bool:
        """Whether the template renders images. A text-only one fails, prints or skips them."""
        try:
            with_image = self._render_user_message(f"{PLACEHOLDER}Hello")
            without_image = self._render_user_message("Hello")
        except Exception:  # a template can raise anything, and so does the lack of one
            return False
        return with_image != without_image and "Hello" in with_image and "'Hello'" not in with_image

    @property
    def supports_video(self) -> bool:
        """Whether the processor has a video token, which any chat template also renders."""
        from jinja2 import TemplateError

        token = getattr(self.processor, "video_token", None)
        try:
            text = self._render_user_message(CLIP_PLACEHOLDER) if self.has_template else token
        except TemplateError:
            return False
        return bool(token and token in str(text))

    def _render_user_message(self, text: str) -> str:
        return self._render_turns([{"role": "user", "content": _split_into_parts(text)}])

    def render_sample(self, arguments: Mapping[str, Any]) -> str:
        """Renders a short greeting, to show what the template does with these arguments."""
        return self.apply(arguments, _GREETING) if self.has_template else ""

    def encode_sample(self, image: Image.Image | None) -> Any:
        """Returns the model's inputs for a short prompt, with the image in the fewest tiles."""
        if image is None:
            return self.tokenizer(["Hello"], return_tensors="pt")
        if self.supports_images:
            text = self.apply({}, [{"role": "user", "content": f"{PLACEHOLDER}What is this?"}])
        else:
            text = f"{self.processor.image_token}What is this?"
        processor, small = self.processor, {}
        if type(processor).__name__ in ("Idefics3Processor", "SmolVLMProcessor"):
            # SmolVLM would enlarge it to 17 tiles. Its tower also takes one tile of 2×2 tokens.
            tile = processor.image_processor.max_image_size["longest_edge"]
            size = {"longest_edge": 2 * tile // isqrt(processor.image_seq_len)}
            small = {"do_image_splitting": False, "max_image_size": size, "size": size}
            (processor := copy(processor)).image_seq_len = 4
        return processor(text=[text], images=[[image]], return_tensors="pt", **small)

    def find_thinking_switches(self) -> list[str]:
        """Returns the names of the template's arguments that turn thinking on and off."""
        named = [name for name in _SWITCHES if name in (self.template or "")]
        return [
            name
            for name in named
            if self.render_sample({name: True}) != self.render_sample({name: False})
        ]

    def find_doubled_bos(self) -> str:
        """Returns the BOS token if both template and processor add it to an image prompt."""
        bos = getattr(self.tokenizer, "bos_token", None)
        if not (bos and self.is_vlm and self.render_sample({}).startswith(bos)):
            return ""
        text = self.apply({}, [{"role": "user", "content": PLACEHOLDER}])
        start = self.tokenizer.bos_token_id
        if self.tokenizer.encode("")[:1] != [start]:
            return ""
        encoded = self.processor(text=[text], images=[[Image.new("RGB", (64, 64))]])
        return str(bos) if list(encoded["input_ids"][0][:2]) == [start, start] else ""


@dataclass(frozen=True)
class CheckpointDefaults:
    """A local checkpoint's chat format and generation defaults."""

    chat: ChatFormat
    generation: Mapping[str, Any]
    template_file: File | None = None


def _split_into_parts(text: str) -> Parts:
    """Splits a text at its image and clip placeholders into the parts of a chat message."""
    kinds = {PLACEHOLDER: "image", CLIP_PLACEHOLDER: "video"}
    *before, last_text = re.split(f"({'|'.join(kinds)})", text)
    return [
        {"type": kinds[piece]} if piece in kinds else {"type": "text", "text": piece}
        for piece in [*filter(None, before), last_text]
    ]
