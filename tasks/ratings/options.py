"""The options of `ratings`. Most of them name a column of the user's table."""

import math
import re
from typing import Annotated, Any

from more_itertools import all_unique, always_iterable
from pydantic import AfterValidator, BeforeValidator

from tellback.tasks.definition import TaskDefinition
from tellback.tasks.options import Options, PathOption
from tellback.utils.errors import InputError
from tellback.utils.records.columns import normalise_column

BUILT_IN_RUBRICS = ("alignment", "quality")
_USUAL_SCALE, _HIGHEST_DIGIT = (1, 5), 9
_NUMBER = r"-?\d+(?:\.\d+)?"
_SCALE = re.compile(rf"\s*({_NUMBER})\s*(?:-|–|\.\.|to|,|:)\s*({_NUMBER})\s*")


def listed(given: object) -> list[str]:
    """A list, or names with commas between them."""
    names = given.split(",") if isinstance(given, str) else map(str, always_iterable(given))
    return [name.strip() for name in names if name.strip()]


def _columns(given: object) -> list[str]:
    if not all_unique(names := list(map(normalise_column, listed(given)))):
        raise ValueError("a column is named twice")
    return names


def _ends(given: object) -> object:
    if not isinstance(given, str):
        return given
    if not (found := _SCALE.fullmatch(given)):
        raise ValueError("write its lowest and highest rating, as in 1-5")
    return found.groups()


def _rising(ends: tuple[float, float]) -> tuple[float, float]:
    if not -math.inf < ends[0] < ends[1] < math.inf:
        raise ValueError("write its lowest rating first, as in 1-5")
    return ends


Column = Annotated[str, AfterValidator(normalise_column)] | None
Columns = Annotated[list[str], BeforeValidator(_columns)]
Scale = Annotated[tuple[float, float], BeforeValidator(_ends), AfterValidator(_rising)] | None


class RatingsOptions(Options):
    split_is_a_part = False

    human: Columns = ["human"]  # noqa: RUF012 (pydantic copies it)
    id: Columns = []  # noqa: RUF012
    rater: Column = None
    raters: Columns = []  # noqa: RUF012 (a column for each, in place of `human` and `rater`)
    cluster: Columns = []  # noqa: RUF012
    covariate: Column = None
    split: Column = None
    scale: Scale = None
    # For scores that exist already:
    judge: Annotated[list[str], BeforeValidator(listed)] = []  # noqa: RUF012
    judge_scale: Scale = None
    # For a live judge:
    image: Column = None
    prompt: Column = None
    reference: Column = None
    images: PathOption = None
    rubric: Annotated[PathOption, BeforeValidator(lambda given: ",".join(listed(given)))] = None
    expected: bool | None = None

    @property
    def is_rated(self) -> bool:
        return self.human not in ([], ["none"])

    @property
    def rating_columns(self) -> list[str]:
        """A column for each rater, or else for each dimension."""
        return self.raters or (self.human if self.is_rated else [])

    @property
    def signed_judge_columns(self) -> list[str]:
        """A minus before a name says that lower scores are better."""
        return [name.strip() for judge in self.judge for name in judge.split("+")]

    @property
    def judge_columns(self) -> list[str]:
        return [normalise_column(name.removeprefix("-")) for name in self.signed_judge_columns]

    @property
    def has_built_in_rubrics(self) -> bool:
        return set(listed(self.rubric)) <= set(BUILT_IN_RUBRICS)

    @property
    def live_scale(self) -> tuple[int, int]:
        """The whole numbers that a live judge is asked for. A user's rubric may spell out the
        human scale, so that one is kept even where its ratings are not single digits."""
        lowest, highest = self.judge_scale or self.scale or _USUAL_SCALE
        is_whole = lowest % 1 == highest % 1 == 0
        if self.judge_scale and not is_whole:
            raise InputError("A live judge gives whole numbers. Write judge_scale as in 1-5.")
        is_suited = _is_of_digits(lowest, highest) or not self.has_built_in_rubrics
        is_kept = self.judge_scale or (is_whole and is_suited and highest - lowest > 1)
        return (int(lowest), int(highest)) if is_kept else _USUAL_SCALE

    def generation_kwargs(self, task: TaskDefinition) -> dict[str, Any]:
        if self.judge:
            raise InputError(
                "The option `judge` names a column of scores that exist already. Use `tellback "
                "score ratings`, or leave the option out to run a model."
            )
        lowest, highest = self.live_scale
        if self.expected and not _is_of_digits(lowest, highest):
            raise InputError(
                "The option `expected` needs ratings of one digit, since 10 begins as 1 does. Add "
                "--option judge_scale=1-5."
            )
        if self.expected is False or not _is_of_digits(lowest, highest):
            return {}
        ratings = list(range(lowest, highest + 1))
        return {"expected_over": ratings, "may_reply_instead": not self.expected}


def _is_of_digits(lowest: float, highest: float) -> bool:
    return lowest >= 0 and highest <= _HIGHEST_DIGIT
