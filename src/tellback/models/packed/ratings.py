"""A rating as its mean under the model's probabilities, which are read without any decoding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tellback.models.mean_rating import as_mean
from tellback.models.packed.tree import Finished
from tellback.models.reply import Batch, Reply
from tellback.utils.errors import InputError


class ExpectedRating:
    """A reply may open with the digit or with a space, which is often a token of its own."""

    def __init__(self, tokenizer: Any, ratings: Sequence[int], least_share: float) -> None:
        self._ratings, self._least_share = list(ratings), least_share
        self._spellings = [
            {
                tuple(tokenizer.encode(f"{gap}{rating}", add_special_tokens=False))
                for gap in ("", " ")
            }
            for rating in ratings
        ]
        every = sorted(set().union(*self._spellings))
        if len(every) < sum(map(len, self._spellings)):
            raise InputError("This tokenizer cannot tell the ratings apart. Leave out `expected`.")
        # The model is asked what follows each of these continuations of a prompt.
        self.stems = sorted({spelling[:end] for spelling in every for end in range(len(spelling))})
        self.tokens = sorted({token for spelling in every for token in spelling})

    def _mean(self, after_each_stem: Sequence[Tensor]) -> float | None:
        def log_probability(spelling: tuple[int, ...]) -> Tensor:
            steps = [
                after_each_stem[self.stems.index(spelling[:end])][self.tokens.index(token)]
                for end, token in enumerate(spelling)
            ]
            return torch.stack(steps).sum()

        totals = [
            torch.stack(list(map(log_probability, spellings))).logsumexp(0)
            for spellings in self._spellings
        ]
        if torch.stack(totals).exp().sum() < self._least_share:
            return None
        shares = torch.stack(totals).double().softmax(0)
        return float(shares @ torch.tensor(self._ratings, dtype=torch.double))

    def replies(self, finished: Finished) -> Batch:
        """A request whose model was about to say something else gets an empty reply."""
        group, each, replies = finished.group, len(self.stems), Batch()
        for index, request in enumerate(group.tag):
            mean = self._mean(finished.watched[index * each : (index + 1) * each])
            tokens = len(group.tokens[index * each]), 1
            replies[request.key] = Reply("") if mean is None else as_mean(mean, tokens)
        return replies
