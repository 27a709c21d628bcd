"""Read a judge's reply. Nothing is ever filled in or clipped."""

import math
import re
from collections.abc import Iterator
from itertools import pairwise

from tellback.tasks.crai.scoring import DIMENSIONS, NAMES, TOP_RATING, Scores
from tellback.utils.answers import ratings
from tellback.utils.answers.cleaning import BOLD, cleaned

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
_AT_ONCE = re.compile(
    rf"(?:\)| ?\([^()]{{0,60}}\)|(?: an?)?[ _]{_LABEL}|[\"'>])*+ ?"
    rf"(?:(?:[:=|→]|-(?= )|is\b|of\b)\s{{0,9}}|\n(?=[0-9.]{{1,9}}(?:\n|\Z)))?{_NUMBER}"
)
_LABELLED = re.compile(rf"\b{_LABEL}[\"']?(?:\s{{0,4}}[:=]| is| of)\s{{0,4}}{_NUMBER}")
_SCORE_FIRST = re.compile(
    rf"\{{([^{{}}]{{0,40}}?{_LABEL}\W{{1,5}}[0-9.]{{1,9}}\W{{0,2}}), ?([^{{}}]{{1,400}})\}}"
)
_LIST_NUMBER = re.compile(r"^ ?[1-5][.)] (?=[a-z])", re.MULTILINE)
_ROW_OF_NAMES = re.compile(
    rf"^\|?((?: ?(?:crai_)?(?:{_ONE_NAME}) ?\|?){{5}})\n(?:[|: -]++\n)?\|?([^\n]{{1,200}})",
    re.MULTILINE,
)


def read_scores(reply: str) -> Scores | None:
    """The five scores, as JSON, a list or a table. One missing or out of range leaves None."""
    sets: list[Scores] = [{}]
    for name, score in _scores(_in_reading_order(cleaned(reply).replace(BOLD, "").lower())):
        if name in sets[-1]:
            sets.append({})
        sets[-1][name] = score
    # A revision replaces a draft. Prose that only repeats some scores does not.
    while len(sets) > 1 and sets[-1].items() <= sets[-2].items():
        sets.pop()
    scores = sets[-1]
    if len(scores) < len(DIMENSIONS) or not all(0 <= value <= 1 for value in scores.values()):
        return None
    return {name: scores[name] for name in DIMENSIONS}


def _in_reading_order(text: str) -> str:
    """With each score after its dimension's name."""

    def transposed(table: re.Match[str]) -> str:
        names, scores = (row.strip("| ").split("|") for row in table.groups())
        pairs = zip(names, scores, strict=False)
        return "\n".join(map(":".join, pairs)) if len(names) == len(scores) else table[0]

    def named_first(entry: re.Match[str]) -> str:
        names_it = not _DIMENSION.search(entry[1]) and re.match(
            r"\W?(?:dimension|name|metric)", entry[2]
        )
        return f"{{{entry[2]}, {entry[1]}}}" if names_it else entry[0]

    return _SCORE_FIRST.sub(named_first, _ROW_OF_NAMES.sub(transposed, _LIST_NUMBER.sub("", text)))


def _scores(text: str) -> Iterator[tuple[str, float]]:
    """A dimension's score follows its name at once, or has a label before the next name."""
    is_open_object = text.rfind("{") > text.rfind("}")
    named = [found for found in _DIMENSION.finditer(text) if not _is_in_passing(found)]
    for found, following in pairwise([*named, None]):
        assert found is not None
        part = text[found.end() : following.start() if following else None]
        if score := _AT_ONCE.match(part) or _LABELLED.search(part.partition("}")[0]):
            is_cut_off = is_open_object and not following and part[score.end() :] in ("", ".")
            value = math.nan if score["doubt"] or is_cut_off else float(score["score"])
            yield _BY_NAME.get(found[1].replace("_", " "), found[1]), value


def _is_in_passing(name: re.Match[str]) -> bool:
    """As in a reason such as "its cultural integrity suffers"."""
    is_in_a_sentence = re.search(r"[a-z] $", name.string[max(0, name.start() - 2) : name.start()])
    return bool(is_in_a_sentence) and not _AT_ONCE.match(name.string, name.end())


def read_rating(reply: str, *, whole: bool = True) -> float | None:
    """A rating from 0 to 4 as a score from 0 to 1. A model's "0.75" could mean either scale."""
    rating = ratings.read_rating(reply, 0, TOP_RATING)
    if rating is None or (whole and not rating.is_integer()):
        return None
    return rating / TOP_RATING
