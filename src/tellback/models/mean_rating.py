"""A rating as its mean under the model's probabilities, from the likeliest tokens at each step."""

import math
import re
from collections.abc import Sequence

from pydantic import BaseModel

from tellback.models.reply import Reply
from tellback.utils.answers.ratings import read_rating

TOP_TOKENS = 20  # the most that OpenAI's API and vLLM give
# With less of the probability on the ratings, the model was about to say something else.
LEAST_SHARE = 0.1
_OPENS_WITH_A_DIGIT = re.compile(r"[\s*\"']*[0-9](?![0-9]|[.,][0-9])")


class Token(BaseModel):
    """As OpenAI's API lists it. A token of a reply has the likeliest ones at its step."""

    token: str
    logprob: float
    top_logprobs: "list[Token]" = []


def as_mean(mean: float, tokens: Sequence[int] | None) -> Reply:
    return Reply(f"{mean:.6f}", tokens=tokens, is_mean=True)


def with_mean(reply: Reply, tokens: Sequence[Token], ratings: Sequence[int]) -> Reply:
    """Returns the reply unchanged if it gives no rating whose probabilities are known."""
    answer = reply.separated()
    if (place := _place_of_the_rating(answer, tokens, ratings)) is None:
        return reply
    # The model may have written a space where it could have written its rating at once.
    start = place
    while start and not tokens[start - 1].token.strip():
        start -= 1
    shares, so_far = dict.fromkeys(map(str, ratings), 0.0), 0.0
    for token in tokens[start : place + 1]:
        for other in (other for other in token.top_logprobs if other.token.strip() in shares):
            shares[other.token.strip()] += math.exp(min(0, so_far + other.logprob))
        so_far += token.logprob
    # Some servers list only the token that they chose, which says nothing about the others.
    if not (total := sum(shares.values())) >= LEAST_SHARE or len(tokens[place].top_logprobs) < 2:
        return reply
    mean = sum(int(text) * share for text, share in shares.items()) / total
    return as_mean(mean, reply.tokens).but(reasoning=answer.reasoning, settings=reply.settings)


def _place_of_the_rating(
    answer: Reply, tokens: Sequence[Token], ratings: Sequence[int]
) -> int | None:
    """It is the answer's first digit, if that opens the answer or is what the answer means."""
    digits = re.findall("[0-9]", answer)
    places = [at for at, token in enumerate(tokens) for _ in re.findall("[0-9]", token.token)]
    if not 0 < len(digits) <= len(places) or int(digits[0]) not in ratings:
        return None
    meant = None if answer.cut_off else read_rating(answer, min(ratings), max(ratings))
    if not (meant == int(digits[0]) or (meant is None and _OPENS_WITH_A_DIGIT.match(answer))):
        return None
    place = places[-len(digits) if answer.shows_thought else 0]  # reasoning may be listed too
    return place if tokens[place].token.strip() == digits[0] else None
