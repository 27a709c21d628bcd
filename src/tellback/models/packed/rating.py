"""The mean of a rating under the model's own probabilities, instead of its likeliest one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tellback.utils.errors import InputError


class ExpectedRating:
    """A reply may open with the digit or with a space, which is often a token of its own."""

    def __init__(self, tokenizer: Any, ratings: Sequence[int]) -> None:
        self._ratings = list(ratings)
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

    def mean(self, after_each_stem: Sequence[Tensor]) -> float:
        def log_probability(spelling: tuple[int, ...]) -> Tensor:
            steps = [
                after_each_stem[self.stems.index(spelling[:end])][self.tokens.index(token)]
                for end, token in enumerate(spelling)
            ]
            return torch.stack(steps).sum()

        totals = [
            torch.stack(list(map(log_probability, own))).logsumexp(0) for own in self._spellings
        ]
        shares = torch.stack(totals).double().softmax(0)
        return float(shares @ torch.tensor(self._ratings, dtype=torch.double))
