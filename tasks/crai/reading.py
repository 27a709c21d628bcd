"""Parses a judge's reply. No score is ever filled in or clipped."""

import math
import re
from collections.abc import Iterator
from itertools import pairwise

from tellback.tasks.crai.scoring import DIMENSIONS, NAMES, TOP_RATING, Scores
from tellback.utils.answers import ratings
from tellback.utils.answers.cleaning import BOLD, clean_reply

_BY_NAME = {name: key for key, name in NAMES.items()}
_ONE_NAME = "|".join([*DIMENSIONS, *(name.replace(" ", "[ _]") for name in _BY_NAME)])
_DIMENSION = re.compile(rf"(?<![a-z0-9])({_ONE_NAME})(?![a-z0-9])")
_NUMBER = (
    r"[\"'\[]?(?P<score>-?(?:[0-9]++(?:\.[0-9]++)?|\.[0-9]++)(?:e[+-]?[0-9]++)?)"
    r"(?: ?(?:/|out of) ?1(?:\.0++)?(?![.,]?[0-9]))?+"
    r"(?P<doubt>,[0-9]| ?(?:%|= [a-z ]{1,20}(?:, [0-9]|\n|\Z)|[/|+×-] ?[0-9]|(?:to|or"
    r"|out of) [0-9]))?"
)
_LABEL = r"(?:score|value|rating)"
_ADJACENT_SCORE = re.compile(
    rf"(?:\)| ?\([^()]{{0,60}}\)|(?: an?)?[ _]{_LABEL}|[\"'>])*+ ?"
    rf"(?:(?:[:=|→]|-(?= )|is\b|of\b)\s{{0,9}}|\n(?=[0-9.]{{1,9}}(?:\n|\Z)))?{_NUMBER}"
)
_LABELLED_SCORE = re.compile(rf"\b{_LABEL}[\"']?(?:\s{{0,4}}[:=]| is| of)\s{{0,4}}{_NUMBER}")
_SCORE_FIRST = re.compile(
    rf"\{{([^{{}}]{{0,40}}?{_LABEL}\W{{1,5}}[0-9.]{{1,9}}\W{{0,2}}), ?([^{{}}]{{1,400}})\}}"
)
_LIST_NUMBER = re.compile(r"^ ?[1-5][.)] (?=[a-z])", re.MULTILINE)
_ROW_OF_NAMES = re.compile(
    rf"^\|?((?: ?(?:crai_)?(?:{_ONE_NAME}) ?\|?){{5}})\n(?:[|: -]++\n)?\|?([^\n]{{1,200}})",
    re.MULTILINE,
)


def read_scores(reply: str) -> Scores | None:
    """Parses the five scores from JSON, a list or a table. Returns None unless all are valid."""
    drafts: list[Scores] = [{}]
    text = _put_names_before_scores(clean_reply(reply).replace(BOLD, "").lower())
    for name, score in _find_scores(text):
        if name in drafts[-1]:
            drafts.append({})
        drafts[-1][name] = score
    # A revision replaces a draft. Prose that only repeats some scores does not.
    while len(drafts) > 1 and drafts[-1].items() <= drafts[-2].items():
        drafts.pop()
    scores = drafts[-1]
    if len(scores) < len(DIMENSIONS) or not all(0 <= value <= 1 for value in scores.values()):
        return None
    return {name: scores[name] for name in DIMENSIONS}


def _put_names_before_scores(text: str) -> str:
    """Rewrites a reply's tables and JSON so that each dimension's name precedes its score."""

    def transpose_table(table: re.Match[str]) -> str:
        """Turns a row of names over a row of scores into `name:score` lines."""
        names, scores = (row.strip("| ").split("|") for row in table.groups())
        pairs = zip(names, scores, strict=False)
        return "\n".join(map(":".join, pairs)) if len(names) == len(scores) else table[0]

    def move_name_first(entry: re.Match[str]) -> str:
        """Reorders a JSON object whose score comes before its dimension's name."""
        has_name = not _DIMENSION.search(entry[1]) and re.match(
            r"\W?(?:dimension|name|metric)", entry[2]
        )
        return f"{{{entry[2]}, {entry[1]}}}" if has_name else entry[0]

    text = _ROW_OF_NAMES.sub(transpose_table, _LIST_NUMBER.sub("", text))
    return _SCORE_FIRST.sub(move_name_first, text)


def _find_scores(text: str) -> Iterator[tuple[str, float]]:
    """Yields each dimension with the score after its name, which is NaN if doubtful or cut off."""
    is_open_object = text.rfind("{") > text.rfind("}")
    mentions = [match for match in _DIMENSION.finditer(text) if not _is_passing_mention(match)]
    for mention, following in pairwise([*mentions, None]):
        assert mention is not None
        part = text[mention.end() : following.start() if following else None]
        if score := _ADJACENT_SCORE.match(part) or _LABELLED_SCORE.search(part.partition("}")[0]):
            is_cut_off = is_open_object and not following and part[score.end() :] in ("", ".")
            value = math.nan if score["doubt"] or is_cut_off else float(score["score"])
            yield _BY_NAME.get(mention[1].replace("_", " "), mention[1]), value


def _is_passing_mention(name: re.Match[str]) -> bool:
    """Returns whether a name is only part of a sentence, as in "its cultural integrity suffers"."""
    is_in_a_sentence = re.search(r"[a-z] $", name.string[max(0, name.start() - 2) : name.start()])
    return bool(is_in_a_sentence) and not _ADJACENT_SCORE.match(name.string, name.end())


def read_rating(reply: str, *, whole: bool = True) -> float | None:
    """Parses a rating from 0 to 4 as a score from 0 to 1. With `whole`, a fraction is unparsed,
    since a model's "0.75" could be on either scale."""
    rating = ratings.parse_rating_on_scale(reply, 0, TOP_RATING)
    if rating is None or (whole and not rating.is_integer()):
        return None
    return rating / TOP_RATING
