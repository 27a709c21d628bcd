"""A rating as its mean under the model's probabilities, from the likeliest tokens at each step."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from pydantic import BaseModel

from tellback.models.reply import Detokenizer, Reply
from tellback.utils.answers.ratings import locate_rating

TOP_TOKENS = 20  # the most that OpenAI's API and vLLM give
# With less of the probability on the ratings, the model was about to say something else.
LEAST_SHARE = 0.1


class Token(BaseModel):
    """As OpenAI's API lists it. A token of a reply has the likeliest ones at its step."""

    token: str
    logprob: float
    top_logprobs: "list[Token]" = []


def list_tokens(
    steps: Iterable[tuple[int, Mapping[int, float]]], detokenizer: Detokenizer
) -> list[Token]:
    """Each step has the chosen token's id, and the log-probabilities of it and the likeliest."""
    listed = []
    for chosen, logprobs in steps:
        tokens = {
            number: Token(token=detokenizer.decode_token(number), logprob=logprob)
            for number, logprob in logprobs.items()
        }
        listed.append(tokens[chosen].model_copy(update={"top_logprobs": list(tokens.values())}))
    return listed


def with_mean(reply: Reply, tokens: Sequence[Token], ratings: Sequence[int]) -> Reply:
    """Adds the mean at the token that the parser reads as the rating. Returns the reply unchanged
    if it gives no rating whose probabilities are known."""
    if (place := _find_rating_token(reply.separated(), tokens, ratings)) is None:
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
    return reply.but(mean=round(mean, 6))


def _find_rating_token(
    answer: Reply, tokens: Sequence[Token], ratings: Sequence[int]
) -> int | None:
    """Counts digits to match the text to the tokens, which may spell the rest differently."""
    offset = locate_rating(answer, min(ratings), max(ratings))
    if offset is None:
        return None
    digits = [found.start() for found in re.finditer("[0-9]", answer)]
    places = [at for at, token in enumerate(tokens) for _ in re.findall("[0-9]", token.token)]
    if len(digits) > len(places):
        return None
    in_reasoning = len(places) - len(digits) if answer.shows_thought else 0  # which may be listed
    place = places[in_reasoning + digits.index(offset)]
    return place if tokens[place].token.strip() == answer[offset] else None
