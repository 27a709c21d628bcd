"""A checkpoint's chat template, applied in one way for every local back end.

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

from tellback.models.checkpoint.sources import File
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
    processor: Any  # or the tokenizer of a text model

    @classmethod
    def of(cls, lm: Any) -> "ChatFormat":
        return cls(getattr(lm, "processor", None) or getattr(lm, "tokenizer", None))

    @property
    def tokenizer(self) -> Any:
        return self.processor.tokenizer if self.sees else self.processor

    @property
    def sees(self) -> bool:
        return hasattr(self.processor, "image_processor")

    @property
    def template(self) -> str | None:
        """The processor's, or else its tokenizer's."""
        own = getattr(self.processor, "chat_template", None)
        found = own or getattr(self.tokenizer, "chat_template", None)
        return found.get("default") if isinstance(found, dict) else found

    @property
    def has_template(self) -> bool:
        return bool(self.template)

    @property
    def prints_the_date(self) -> bool:
        return _CLOCK in (self.template or "")

    def differences(self, other: "ChatFormat") -> list[str]:
        """Names those of its parts that the other has otherwise."""

        def parts(chat: ChatFormat) -> dict[str, object]:
            return {
                "image settings": str(getattr(chat.processor, "image_processor", "")),
                "tokenizer": chat.tokenizer.get_vocab(),
                "chat template": chat.template
                if not chat.sees or chat.has_a_place_for_images
                else "",
            }

        theirs = parts(other)
        return [name for name, part in parts(self).items() if part and part != theirs[name]]

    def check_template(self, name: str) -> None:
        """Without its template a vision model still answers, but far worse."""
        if self.sees and not self.has_a_place_for_images:
            lacks = "no chat template" + " with a place for an image" * self.has_template
            raise InputError(
                f"{name} has {lacks}. Add processor=NAME to its arguments, naming the model that "
                "it was trained from. If it was trained without one, add --no_chat_template."
            )

    def apply(self, arguments: Mapping[str, Any], messages: Messages) -> str:
        """Renders a prompt. Drops the system message if the template refuses that role."""
        from jinja2 import TemplateError

        turns = [m | {"content": self._content(m["content"])} for m in messages]
        try:
            return self._filled(turns, add_generation_prompt=True, **arguments)
        except TemplateError:
            if messages[0]["role"] != "system":
                raise
            return self.apply(arguments, messages[1:])

    def _filled(self, turns: object, **arguments: Any) -> str:
        if self.prints_the_date or not getattr(self.processor, "chat_template", None):
            arguments["chat_template"] = _FIXED_CLOCK * self.prints_the_date + (self.template or "")
        return str(self.processor.apply_chat_template(turns, tokenize=False, **arguments))

    def without_template(self, text: str) -> str:
        """A prompt with its slots as the processor needs them, where no template marks them."""
        if not self.sees:
            return text
        if hasattr(self.processor.image_processor, "merge_size"):
            # Qwen's models would take two images with nothing between them for one.
            text = re.sub(f"{PLACEHOLDER}(?={PLACEHOLDER})", f"{PLACEHOLDER}\n", text)
        return text.replace(CLIP_PLACEHOLDER, str(getattr(self.processor, "video_token", "")))

    def _content(self, text: str) -> str | Parts:
        if not self.sees:
            return text
        parts = _parts(text)
        if any(part["type"] == "text" for part in parts[:-1]) and not self._keeps_order:
            return [{"type": "text", "text": text.replace(PLACEHOLDER, self.processor.image_token)}]
        return parts

    @cached_property
    def _keeps_order(self) -> bool:
        """LLaVA's templates move every image before all the text, away from its label."""
        texts = (f"1{PLACEHOLDER}2", f"{PLACEHOLDER}12")
        rendered = [self._rendered(_parts(text)) for text in texts]
        token = str(getattr(self.processor, "image_token", None))
        return token not in rendered[0] or rendered[0].find(token) > rendered[1].find(token)

    @property
    def has_a_place_for_images(self) -> bool:
        """A template for text alone fails on a list of parts, prints it, or skips the image."""
        try:
            shown, bare = (self._rendered(_parts(f"{slot}Hello")) for slot in (PLACEHOLDER, ""))
        except Exception:  # a template can raise anything, and so does the lack of one
            return False
        return shown != bare and "Hello" in shown and "'Hello'" not in shown

    @property
    def has_a_place_for_video(self) -> bool:
        from jinja2 import TemplateError

        token = getattr(self.processor, "video_token", None)
        try:
            text = self._rendered(_parts(CLIP_PLACEHOLDER)) if self.has_template else token
        except TemplateError:
            return False
        return bool(token and token in str(text))

    def _rendered(self, parts: Parts) -> str:
        return self._filled([{"role": "user", "content": parts}])

    def sample(self, arguments: Mapping[str, Any]) -> str:
        """A prompt that shows what the template does with these arguments."""
        return self.apply(arguments, _GREETING) if self.has_template else ""

    def encoded_sample(self, image: Image.Image | None) -> Any:
        """The model's inputs for a short prompt, with the image in as few tiles as can be."""
        if image is None:
            return self.tokenizer(["Hello"], return_tensors="pt")
        if self.has_a_place_for_images:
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

    def switches(self) -> list[str]:
        """The template's arguments that turn thinking on and off."""
        named = [name for name in _SWITCHES if name in (self.template or "")]
        return [name for name in named if self.sample({name: True}) != self.sample({name: False})]

    def doubled_bos(self) -> str:
        """The BOS token, if both the template and the processor put it before an image prompt."""
        bos = getattr(self.tokenizer, "bos_token", None)
        if not (bos and self.sees and self.sample({}).startswith(bos)):
            return ""
        text = self.apply({}, [{"role": "user", "content": PLACEHOLDER}])
        start = self.tokenizer.bos_token_id
        if self.tokenizer.encode("")[:1] != [start]:
            return ""
        encoded = self.processor(text=[text], images=[[Image.new("RGB", (64, 64))]])
        return str(bos) if list(encoded["input_ids"][0][:2]) == [start, start] else ""


@dataclass(frozen=True)
class CheckpointDefaults:
    """What a local checkpoint's small files say about how to ask it."""

    chat: ChatFormat
    generation: Mapping[str, Any]
    template_file: File | None = None


def _parts(text: str) -> Parts:
    kinds = {PLACEHOLDER: "image", CLIP_PLACEHOLDER: "video"}
    *before, words = re.split(f"({'|'.join(kinds)})", text)
    return [
        {"type": kinds[piece]} if piece in kinds else {"type": "text", "text": piece}
        for piece in [*filter(None, before), words]
    ]
