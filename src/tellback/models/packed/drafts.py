"""Speculative decoding by prompt lookup, for replies that repeat their prompt, as claims do. One
step checks a whole draft, and keeps only the tokens that the model would have chosen anyway."""

import numpy as np

from tellback.models.packed.tree import Ints

NO_TOKEN = -1
_LONGEST_MATCH = 8  # a draft is as long as the match that it follows


class Drafter:
    """Holds the prompt and the reply so far of each lane that gets drafts."""

    def __init__(self, lanes: int, tokens_in_a_step: int) -> None:
        """Creates empty token histories for prompt-lookup speculative decoding."""
        self._tokens_in_a_step = tokens_in_a_step
        # A text has padding on both sides, so that no match or draft needs a check of its bounds.
        self._texts = np.full((lanes, 0), NO_TOKEN, dtype=np.int32)
        self._ends = np.zeros(lanes, dtype=np.int64)  # 0 for a lane without drafts

    def begin(self, lane: int, prompt: list[int] | None) -> None:
        """Resets a sequence's token history to its prompt. None turns its drafts off."""
        self._texts[lane], self._ends[lane] = NO_TOKEN, 0
        if prompt and self._tokens_in_a_step:
            self._ends[lane] = _LONGEST_MATCH
            self.extend(np.array([lane]), np.array([prompt]))

    def extend(self, lanes: Ints, tokens: Ints) -> None:
        """Appends a row of tokens, which may end in padding, to each sequence's history."""
        if not (is_drafted := self._ends[lanes] > 0).any():
            return
        lanes, tokens = lanes[is_drafted], tokens[is_drafted]
        places = self._ends[lanes, None] + np.arange(tokens.shape[1])
        if (needed := places.max() + _LONGEST_MATCH) > (width := self._texts.shape[1]):
            room = [(0, 0), (0, max(needed - width, width // 4))]
            self._texts = np.pad(self._texts, room, constant_values=NO_TOKEN)
        self._texts[lanes[:, None], places] = tokens
        self._ends[lanes] += (tokens != NO_TOKEN).sum(axis=1)

    def propose(self, lanes: Ints, room: Ints) -> Ints:
        """Returns up to `room` speculative tokens per sequence, copied from its earlier text."""
        if not len(rows := np.flatnonzero(self._ends[lanes])):
            return np.empty((len(lanes), 0), dtype=np.int64)
        lengths, starts = np.zeros((2, len(lanes)), dtype=np.int64)
        matched, starts[rows] = self._find_longest_matches(lanes[rows])
        # The longer the match, the likelier it is to go on. A wrong token costs a row of the step.
        lengths[rows] = np.minimum(matched, room[rows])
        lengths = lengths.clip(max=self._tokens_in_a_step // len(lanes))
        ahead = np.arange(lengths.max())
        following = self._texts[lanes[:, None], starts[:, None] + ahead]
        return np.where(ahead < lengths[:, None], following, NO_TOKEN).astype(np.int64)

    def _find_longest_matches(self, lanes: Ints) -> tuple[Ints, Ints]:
        """Returns, per lane, the length of the longest earlier match of the text's ending, and the
        position after that match. Of equal matches the latest counts."""
        texts, last = self._texts[lanes], self._ends[lanes] - 1
        rows, places = np.nonzero(texts == texts[np.arange(len(lanes)), last, None])
        is_earlier = places < last[rows]
        rows, places = rows[is_earlier, None], places[is_earlier, None]
        back = np.arange(_LONGEST_MATCH)
        is_same = texts[rows, places - back] == texts[rows, last[rows] - back]
        matched, best = is_same.cumprod(axis=1).sum(axis=1), np.zeros(len(lanes), dtype=np.int64)
        np.maximum.at(best, rows[:, 0], matched * texts.shape[1] + places[:, 0] + 1)
        return np.divmod(best, texts.shape[1])
