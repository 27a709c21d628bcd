"""Finds out whether a server gives its model a whole prompt, from the prompt tokens that it counts.

The server's tokenizer is unknown, so one count proves nothing. A probe is a variant of the prompt,
such as one half of it, and only the differences between the counts of probes are evidence.
"""

import math
import secrets
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Self

from PIL import Image

from tellback.models.backends.server_media import build_image_part, read_image_size
from tellback.models.reply import Reply
from tellback.models.server_history import Payload

# Takes messages and a token limit. Returns None if the server does not answer them.
SendProbe = Callable[[list[Payload], int], Reply | None]

SMALLEST_CONTEXT = 128  # tokens; a lower count is not the result of truncation
TOLERANCE = 16  # tokens, for the seams between the parts of a prompt
# Ollama leaves a tag such as "[img-0]" in place of an image that it drops, which costs less.
_MIN_IMAGE_TOKENS = 10
# Some models use fewer tiles for each image when there are more images. That saves at least this.
_MIN_TILE_TOKENS = 64
_ORDINARY_SIDE = 224  # pixels; a smaller image may cost almost no tokens
_MAX_CHARS_PER_TOKEN = 12  # on average; English has about 4
_EXCERPT = 256  # characters, which fit into any context
_PADDING_WORD, _MIN_PADDING = " more", 32
_COLOUR_QUESTION, _COLOUR_TOKENS = "What colour is this image? Answer in one word.", 16
_TEST_SIZE = (448, 448)
_RED, _BLUE = (221, 0, 0), (2, 0, 221)


@dataclass(frozen=True)
class ChatPrompt:
    text: str = ""
    system: str = ""
    parts: tuple[Payload, ...] = ()  # before the text: images or a clip, and their labels

    @classmethod
    def from_messages(cls, messages: list[Payload]) -> Self:
        """Splits OpenAI chat messages into the system text, user's text and media parts."""
        system = messages[0]["content"] if len(messages) > 1 else ""
        content = messages[-1]["content"]
        if isinstance(content, str):
            return cls(content, system)
        return cls(content[-1]["text"], system, tuple(content[:-1]))

    @property
    def media(self) -> list[int]:
        """The positions of the images or the clip among the parts."""
        return [index for index, part in enumerate(self.parts) if part["type"] != "text"]

    def keep_media(self, kept: Container[int]) -> Self:
        """Returns the prompt with only the media at the positions `kept`, and all of its text."""
        parts = (p for index, p in enumerate(self.parts) if p["type"] == "text" or index in kept)
        return replace(self, parts=tuple(parts))

    def add_nonce(self) -> Self:
        """Returns the prompt with a random prefix, as some servers do not count a cached one."""
        nonce = f"{secrets.randbelow(10**6):06}\n"
        if self.system:
            return replace(self, system=nonce + self.system)
        if self.parts:
            return replace(self, parts=({"type": "text", "text": nonce}, *self.parts))
        return replace(self, text=nonce + self.text)

    def to_messages(self) -> list[Payload]:
        content = [*self.parts, {"type": "text", "text": self.text}] if self.parts else self.text
        user: Payload = {"role": "user", "content": content}
        return [{"role": "system", "content": self.system}, user] if self.system else [user]


@dataclass(frozen=True)
class Measurement:
    tokens: int = 0  # of the whole prompt, without any cache
    capacity: int = 0  # the highest count that the server gave to a probe
    is_truncated: bool = False
    drops_media: bool = False

    @property
    def has_loss(self) -> bool:
        """Whether the server truncated the prompt or dropped any of its media."""
        return self.is_truncated or self.drops_media


class Prober:
    """Sends probes and compares their token counts. A rejected probe is no evidence."""

    def __init__(self, send: SendProbe) -> None:
        self._send = send

    def measure(self, prompt: ChatPrompt) -> Measurement:
        """Detects truncation or dropped media from token counts, confirmed by a second round."""
        first = self._measure_once(prompt)
        if not first.has_loss:
            return first
        second = self._measure_once(prompt)
        if abs(second.tokens - first.tokens) > TOLERANCE:
            return Measurement(second.tokens, second.capacity)
        return second

    def _measure_once(self, prompt: ChatPrompt) -> Measurement:
        """Sends variants of a prompt, and infers truncation or dropped media from the counts."""
        whole = self._count_tokens(prompt)
        if whole is None:
            return Measurement()
        if self._counts_far_too_few(prompt, whole):
            return Measurement(whole, whole, is_truncated=True)
        capacity = whole
        if whole >= SMALLEST_CONTEXT:
            padding = _PADDING_WORD * max(_MIN_PADDING, whole // 4)
            padded = self._count_tokens(replace(prompt, text=prompt.text + padding))
            is_capped = padded == whole and not self._ignores_text()
            if is_capped or self._halves_count_more(prompt, whole):
                return Measurement(whole, whole, is_truncated=True)
            capacity = max(whole, padded or 0)
        drops_media = bool(prompt.media) and self._drops_media(prompt, whole)
        return Measurement(whole, capacity, drops_media=drops_media)

    def _count_tokens(self, prompt: ChatPrompt) -> int | None:
        """Sends a prompt, and returns the server's count of its tokens, if there is one."""
        reply = self._send(prompt.add_nonce().to_messages(), 1)
        return reply.tokens[0] if reply is not None and reply.tokens else None

    def _count_added(self, prompt: ChatPrompt, baseline: int | None) -> int | None:
        """Returns how many more tokens than `baseline` the server counts for a prompt, or None."""
        count = None if baseline is None else self._count_tokens(prompt)
        return None if count is None or baseline is None else count - baseline

    def _ignores_text(self) -> bool:
        """Returns whether the server's token count stays the same when text is added."""
        longer = ChatPrompt(_PADDING_WORD * _MIN_PADDING)
        added = self._count_added(longer, self._count_tokens(ChatPrompt()))
        return added is not None and added <= 0

    def _counts_far_too_few(self, prompt: ChatPrompt, whole: int) -> bool:
        """Returns whether the count `whole` is under half of what an excerpt predicts. That catches
        a server that drops whole lines or messages."""
        length = len(prompt.text)
        if length < max(_MAX_CHARS_PER_TOKEN * whole, 2 * _EXCERPT):
            return False
        excerpt = ChatPrompt(prompt.text[(length - _EXCERPT) // 2 :][:_EXCERPT])
        tokens = self._count_added(excerpt, self._count_tokens(ChatPrompt())) or 0
        return tokens * length / _EXCERPT > 2 * whole

    def _halves_count_more(self, prompt: ChatPrompt, whole: int) -> bool:
        """Returns whether the two halves of the text count more tokens than the `whole` prompt.
        That catches a server that cuts out a block of text, so that its count has no fixed cap."""
        if len(prompt.text.encode()) < 2 * SMALLEST_CONTEXT:
            return False
        middle = len(prompt.text) // 2
        first = self._count_tokens(replace(prompt, text=prompt.text[:middle]))
        baseline = self._count_tokens(ChatPrompt())
        second = self._count_added(ChatPrompt(prompt.text[middle:]), baseline)
        return first is not None and second is not None and first + second > whole + TOLERANCE

    def _drops_media(self, prompt: ChatPrompt, whole: int) -> bool:
        """Returns whether the counts with and without each image show that one is dropped."""
        media, text_only = prompt.media, self._count_tokens(prompt.keep_media([]))
        if text_only is None:
            return False
        total = whole - text_only
        if total < _MIN_IMAGE_TOKENS * len(media):
            return self._ignores_media(prompt, text_only, total)
        if len(media) == 1:
            return False
        # A server that has no room for all the images drops the first ones or the last ones.
        costs = []
        for index in (media[0], media[-1]):
            alone = self._count_added(prompt.keep_media([index]), text_only)
            without = self._count_tokens(prompt.keep_media(set(media) - {index}))
            if alone is None or without is None:
                return False
            is_free = -_MIN_TILE_TOKENS < whole - without < _MIN_IMAGE_TOKENS
            if is_free and (alone >= _MIN_IMAGE_TOKENS or not _is_tiny_image(prompt.parts[index])):
                return True
            if alone < _MIN_IMAGE_TOKENS <= whole - without:
                return True  # it counts only once there is another image to drop in its place
            costs += [alone, whole - without]
        # If each image has the same cost, the total says how many were kept.
        is_uniform = len({read_image_size(prompt.parts[index]) for index in media}) == 1
        has_fixed_cost = is_uniform and max(costs) - min(costs) < _MIN_IMAGE_TOKENS
        return has_fixed_cost and total < (len(media) - 0.5) * min(costs) - TOLERANCE

    def _ignores_media(self, prompt: ChatPrompt, text_only: int, total: int) -> bool:
        """Returns whether media that add only `total` tokens, which is almost none, were dropped.
        Compares with the cost of plain test images."""
        parts, without_media = [prompt.parts[i] for i in prompt.media], prompt.keep_media([])
        tiny_sizes = [read_image_size(part) for part in parts if _is_tiny_image(part)]

        def count_plain_image(size: tuple[int, int]) -> int | None:
            """Returns the tokens that a plain test image of this size adds to the prompt."""
            added = (_build_plain_image(_RED, size), *without_media.parts)
            return self._count_added(replace(without_media, parts=added), text_only)

        if tiny_sizes:
            cost = count_plain_image(min(tiny_sizes, key=math.prod)) or 0
            if cost >= _MIN_IMAGE_TOKENS:
                return total < (len(parts) - 0.5) * cost
        ordinary_cost = count_plain_image(_TEST_SIZE)
        if ordinary_cost is None:
            return False
        if ordinary_cost >= _MIN_IMAGE_TOKENS:
            return not tiny_sizes  # images of ordinary size cost tokens, so these were dropped
        return not self._ignores_text() and self._is_colour_blind()

    def _is_colour_blind(self) -> bool:
        """Returns whether the model cannot tell a red image from a blue one. A model with
        cross-attention sees images without any tokens for them, so only its answers show this."""
        answers = []
        for colour in (_RED, _BLUE, _RED):
            question = ChatPrompt(_COLOUR_QUESTION, parts=(_build_plain_image(colour, _TEST_SIZE),))
            reply = self._send(question.to_messages(), _COLOUR_TOKENS)
            if reply is None:
                return False
            answers.append(f"{reply.reasoning} {reply}".strip().lower())
        red, blue, red_again = answers
        names_both = "red" in red and "blue" in blue
        follows_the_image = red == red_again != blue
        return any(answers) and not (names_both or follows_the_image)


def _build_plain_image(colour: tuple[int, int, int], size: tuple[int, int]) -> Payload:
    """Returns an image of one colour as a chat message's content part."""
    return build_image_part(Image.new("RGB", size, colour))


def _is_tiny_image(part: Payload) -> bool:
    return part["type"] == "image_url" and min(read_image_size(part)) < _ORDINARY_SIDE
