"""From generated tokens to a reply, in one way for every local back end."""

from collections.abc import Collection, Sequence
from typing import Any

from more_itertools import split_after

from tellback.models.generation import Decoding
from tellback.models.reply import Reply
from tellback.utils.reasoning import MARKER_TOKENS


class Detokenizer:
    def __init__(self, tokenizer: Any, end_marker: str | None) -> None:
        self._tokenizer, vocabulary = tokenizer, tokenizer.get_vocab()
        markers = {vocabulary[m]: m for m in (*MARKER_TOKENS, end_marker) if m and m in vocabulary}
        self.special_markers = {t: marker for t, marker in markers.items() if not self._text([t])}

    def reply(
        self, tokens: Sequence[int], prompt_length: int, endings: Collection[int], asked: Decoding
    ) -> Reply:
        """`tokens` may be padded after their end."""
        own = next(split_after(tokens, endings.__contains__), [])
        whole = "".join(
            self._text(part) + self.special_markers.get(part[-1], "")
            for part in split_after(own, self.special_markers.__contains__)
        )
        text = asked.before_stop(whole)
        if spelt_out := getattr(self._tokenizer, "eos_token", None):  # as the harness does
            text = text.split(spelt_out)[0]
        cut_off = bool(own) and own[-1] not in endings and text == whole
        return Reply(text, cut_off, (prompt_length, len(own)))

    def _text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))


def ending_tokens(named_by_checkpoint: int | list[int] | None, lm: Any) -> frozenset[int]:
    named = named_by_checkpoint if isinstance(named_by_checkpoint, list) else [named_by_checkpoint]
    return frozenset(token for token in [*named, lm.eot_token_id] if token is not None)
