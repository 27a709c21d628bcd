"""A prompt before any model has seen it, and how each kind of back end must be given it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tellback.models.backends import abilities
from tellback.models.chat_format import CLIP_PLACEHOLDER, PLACEHOLDER, ChatFormat, Messages
from tellback.models.video import VideoFrames, is_native
from tellback.utils.errors import InputError, first_few
from tellback.utils.media.images import LazyImage

ChatTemplate = Callable[[Messages], Any]


@dataclass(frozen=True)
class Prompt:
    """Reply keys hash these fields by name, so changing them would strand stored replies."""

    text: str
    system: str = ""
    images: int = 0

    def merged(self, text: str | None = None) -> str:
        """The system message before the text, for a model that has no such role."""
        return "\n\n".join(filter(None, [self.system, text or self.text]))


@dataclass(frozen=True)
class Request:
    id: str
    group: str  # requests of one group start alike, as a caption's questions do
    prompt: Prompt
    images: Sequence[LazyImage] = ()
    footage: VideoFrames | None = None


def _user_message(prompt: Prompt, lm: object, footage: VideoFrames | None) -> str:
    """The text with a slot for each image. Servers get their images beside the text instead."""
    if abilities(lm).is_served or not (prompt.images or getattr(lm, "MULTIMODAL", False)):
        return prompt.text
    text, tokens = prompt.text, [PLACEHOLDER, getattr(lm, "image_token", None)]
    tokens += [getattr(ChatFormat.of(lm).holder, "video_token", None)] if footage else []
    for token in set(filter(None, tokens)):
        # A zero-width space keeps the data's own "<image>" from being taken for a slot.
        text = text.replace(token, f"{token[0]}\u200b{token[1:]}")
    if footage is None or footage.way == "frames":
        return PLACEHOLDER * prompt.images + text
    if footage.way == "native":
        return CLIP_PLACEHOLDER + text
    return "".join(label + PLACEHOLDER for label in footage.labels) + f"\n{text}"


def chat_template_of(lm: Any, arguments: Mapping[str, Any]) -> ChatTemplate | None:
    """The model's chat template, unless it has none."""
    from lm_eval.api.model import LM

    chat = ChatFormat.of(lm)
    if hasattr(chat.holder, "chat_template") and not chat.has_template:
        return None
    can = abilities(lm)
    if chat.has_template and (can.loads_weights or (can.templates_by_tokenizer and arguments)):
        lm.chat_applied = True  # or the harness would look for image slots of its own
        return partial(chat.apply, arguments)
    inherited = type(lm).apply_chat_template is LM.apply_chat_template
    return None if inherited else lm.apply_chat_template


def render(
    request: Request, lm: object, template: ChatTemplate | None, doubled_bos: str = ""
) -> Any:
    """The context of a harness request, without a BOS that its processor will add."""
    prompt = request.prompt
    context = _templated(prompt, _user_message(prompt, lm, request.footage), lm, template)
    if template is None and is_native(request.footage):
        context = context.replace(CLIP_PLACEHOLDER, ChatFormat.of(lm).holder.video_token)
    return context.removeprefix(doubled_bos) if doubled_bos and prompt.images else context


def _templated(prompt: Prompt, text: str, lm: object, chat_template: ChatTemplate | None) -> Any:
    merged = prompt.merged(text)
    if chat_template is None:
        return merged
    if prompt.system:
        context = chat_template(
            [{"role": "system", "content": prompt.system}, {"role": "user", "content": text}]
        )
        # The system message is dropped when a template has no such role.
        if (
            abilities(lm).is_served
            or not isinstance(context, str)
            or prompt.system.strip() in context
        ):
            return context
    return chat_template([{"role": "user", "content": merged}])


def check_image_count(lm: object, most_images: int) -> None:
    allowed = getattr(lm, "max_images", None)
    if isinstance(allowed, int) and allowed < most_images:
        raise InputError(
            f"A document has {most_images} images, but this back end would send only {allowed}. "
            f"Add max_images={most_images} to --model_args."
        )


def check_lengths(lm: Any, contexts: Iterable[tuple[str, Any]], max_gen_toks: int) -> None:
    """Refuse (id, context) pairs whose start the harness would cut off."""
    if not abilities(lm).loads_weights:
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
            "Raise max_length in that model's or reader's arguments, or shorten the captions or "
            "max_gen_toks (and max_think_toks, for a model that reasons)."
        )


def too_long_with_images(length: int, room: int) -> InputError:
    return InputError(
        f"With its images a prompt has {length} tokens, and the model has room for {room}. Use "
        "fewer pixels (--processor_args, or for clips the option frame_pixels) or fewer frames, or "
        "lower max_gen_toks or max_think_toks."
    )
