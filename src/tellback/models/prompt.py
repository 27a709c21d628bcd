"""A prompt before any model has seen it, and how each kind of back end must be given it."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any

from tellback.utils.errors import InputError, first_few
from tellback.utils.files import to_json

PLACEHOLDER = "<image>"
# A generation setting: reply with the mean of these ratings under the model's probabilities.
EXPECTED_OVER = "expected_over"
ChatTemplate = Callable[[list[dict[str, str]]], Any]


@dataclass(frozen=True)
class Prompt:
    text: str
    system: str = ""
    images: int = 0

    def dumps(self) -> str:
        return to_json(asdict(self))

    @classmethod
    def loads(cls, dumped: str) -> "Prompt":
        return cls(**json.loads(dumped))


def is_served(lm: object) -> bool:
    """Whether a harness model sends its requests over HTTP."""
    return is_a(lm, "TemplateAPI")


def is_a(lm: object, class_name: str) -> bool:
    """`isinstance` by name, since importing a back end's class costs seconds."""
    kind = lm if isinstance(lm, type) else type(lm)
    return any(parent.__name__ == class_name for parent in kind.__mro__)


def user_message(prompt: Prompt, lm: object) -> str:
    """The text with a slot for each image. Servers get their images beside the text instead."""
    if is_served(lm) or not (prompt.images or getattr(lm, "MULTIMODAL", False)):
        return prompt.text
    text = prompt.text
    for token in {PLACEHOLDER, getattr(lm, "image_token", None) or PLACEHOLDER}:
        # A zero-width space keeps the data's own "<image>" from being taken for a slot.
        text = text.replace(token, f"{token[0]}\u200b{token[1:]}")
    return PLACEHOLDER * prompt.images + text


def render(prompt: Prompt, lm: object, chat_template: ChatTemplate | None) -> Any:
    """The context of a harness request."""
    text = user_message(prompt, lm)
    merged = f"{prompt.system}\n\n{text}" if prompt.system else text
    if chat_template is None:
        return merged
    if prompt.system:
        context = chat_template(
            [{"role": "system", "content": prompt.system}, {"role": "user", "content": text}]
        )
        # The harness drops the system message when a template has no such role.
        if is_served(lm) or not isinstance(context, str) or prompt.system.strip() in context:
            return context
    return chat_template([{"role": "user", "content": merged}])


def decoding_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Spell generation settings so that every back end reads them the same way."""
    spelled = dict(settings)
    for alias in ("max_tokens", "max_new_tokens", "max_completion_tokens"):
        if alias in spelled:
            spelled["max_gen_toks"] = spelled.pop(alias)
    tokens, temperature = spelled.get("max_gen_toks"), spelled.get("temperature", 0.0)
    if not isinstance(tokens, int) or tokens < 1:
        raise InputError(f"max_gen_toks is {tokens!r}. Give a whole number above 0.")
    if not isinstance(temperature, int | float) or temperature < 0:
        raise InputError(f"temperature is {temperature!r}. Give a number of 0 or more.")
    sampled = spelled.setdefault("do_sample", temperature > 0)
    if sampled and not temperature:
        raise InputError("do_sample needs a temperature above 0. Add one to --gen_kwargs.")
    return spelled | {"temperature": float(temperature) if sampled else 0.0}


def check_image_count(lm: object, most_images: int) -> None:
    allowed = getattr(lm, "max_images", None)
    if isinstance(allowed, int) and allowed < most_images:
        raise InputError(
            f"A document has {most_images} images, but this back end would send only {allowed}. "
            f"Add max_images={most_images} to --model_args."
        )


def check_lengths(lm: Any, contexts: Iterable[tuple[str, Any]], max_gen_toks: int) -> None:
    """Refuse (id, context) pairs whose start the harness would cut off."""
    if not (is_a(lm, "HFLM") or is_a(lm, "VLLM")):
        return
    room = lm.max_length - (0 if getattr(lm, "backend", "") == "seq2seq" else max_gen_toks)
    # No tokenizer makes many more tokens than bytes, so most prompts need no tokenizing.
    lengths = {
        name: len(lm.tok_encode(context))
        for name, context in contexts
        if len(context.encode()) + 8 > room
    }
    if too_long := [name for name, length in lengths.items() if length > room]:
        raise InputError(
            f"{len(too_long)} prompt(s) of up to {max(lengths.values())} tokens exceed the {room} "
            f"that the model has room for, and would lose their start: {first_few(too_long)}. "
            "Raise max_length in the model's arguments, or shorten the captions or max_gen_toks."
        )


def refuse_expected_ratings(settings: dict[str, Any], path: str) -> None:
    if EXPECTED_OVER in settings:
        raise InputError(
            "The option `expected` needs the model's probabilities, which only the packed path of "
            f"`tellback run --model hf-multimodal` gives; this is {path}. Leave the option out."
        )
