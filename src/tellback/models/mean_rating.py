"""Computes the expected value of a rating from the log-probabilities of the top tokens."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from pydantic import BaseModel

from tellback.models.reply import Detokenizer, Reply
from tellback.utils.answers.ratings import locate_rating

TOP_TOKENS = 20  # the most that OpenAI's API and vLLM give
# With less of the probability on the ratings, the model was about to say something else.
_MIN_RATING_PROBABILITY = 0.1


class Token(BaseModel):
    """A token in the format of OpenAI's API. A generated token lists the top tokens of its step."""

    token: str
    logprob: float
    top_logprobs: "list[Token]" = []


def list_tokens(
    steps: Iterable[tuple[int, Mapping[int, float]]], detokenizer: Detokenizer
) -> list[Token]:
    """Decodes the steps of a reply, each a chosen token's id and log-probabilities by token id."""
    decoded = []
    for chosen, logprobs in steps:
        tokens = {
            token_id: Token(token=detokenizer.decode_token(token_id), logprob=logprob)
            for token_id, logprob in logprobs.items()
        }
        decoded.append(tokens[chosen].model_copy(update={"top_logprobs": list(tokens.values())}))
    return decoded


def add_mean_rating(reply: Reply, tokens: Sequence[Token], ratings: Sequence[int]) -> Reply:
    """Returns the reply with the probability-weighted mean of the ratings at its rating's
    token, or unchanged if it gives no rating whose probabilities are known."""
    if (index := _find_rating_token(reply.split_off_reasoning(), tokens, ratings)) is None:
        return reply
    # The model may have written a space where it could have written its rating at once.
    start = index
    while start and not tokens[start - 1].token.strip():
        start -= 1
    masses, prefix_logprob = dict.fromkeys(map(str, ratings), 0.0), 0.0
    for token in tokens[start : index + 1]:
        for other in token.top_logprobs:
            if other.token.strip() in masses:
                masses[other.token.strip()] += math.exp(min(0, prefix_logprob + other.logprob))
        prefix_logprob += token.logprob
    total = sum(masses.values())
    # Some servers list only the token that they chose, which says nothing about the others.
    if not total >= _MIN_RATING_PROBABILITY or len(tokens[index].top_logprobs) < 2:
        return reply
    mean = sum(int(text) * mass for text, mass in masses.items()) / total
    return reply.with_changes(mean=round(mean, 6))


def _find_rating_token(
    answer: Reply, tokens: Sequence[Token], ratings: Sequence[int]
) -> int | None:
    """Returns the index of the token that holds the answer's rating, or None. Text and tokens are
    aligned by counting digits, since the tokens may spell the rest differently."""
    offset = locate_rating(answer, min(ratings), max(ratings))
    if offset is None:
        return None
    digits = [match.start() for match in re.finditer("[0-9]", answer)]
    digit_tokens = [i for i, token in enumerate(tokens) for _ in re.findall("[0-9]", token.token)]
    if len(digits) > len(digit_tokens):
        return None
    # The tokens may start with those of the reasoning, whose digits are skipped.
    in_reasoning = len(digit_tokens) - len(digits) if answer.has_reasoning else 0
    index = digit_tokens[in_reasoning + digits.index(offset)]
    return index if tokens[index].token.strip() == answer[offset] else None
