"""The options of `ratings`. Most of them name a column of the user's table."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

from more_itertools import all_unique, always_iterable
from pydantic import AfterValidator, BeforeValidator, ValidatorFunctionWrapHandler, WrapValidator

from tellback.tasks.options import Options, PathOption
from tellback.utils.errors import InputError
from tellback.utils.records.columns import normalise_column

BUILT_IN_RUBRICS = ("alignment", "quality")
_DEFAULT_SCALE, _HIGHEST_DIGIT = (1, 5), 9
_NUMBER = r"-?\d+(?:\.\d+)?"
_SCALE = re.compile(rf"\s*({_NUMBER})\s*(?:-|–|\.\.|to|,|:)\s*({_NUMBER})\s*")


def parse_name_list(value: object) -> list[str]:
    """Parses a list, or names with commas between them."""
    names = value.split(",") if isinstance(value, str) else map(str, always_iterable(value))
    return [name.strip() for name in names if name.strip()]


def _parse_column_list(value: object) -> list[str]:
    if not all_unique(names := list(map(normalise_column, parse_name_list(value)))):
        raise ValueError("a column is named twice")
    return names


def _parse_scale(value: object, validate: ValidatorFunctionWrapHandler) -> tuple[float, float]:
    if isinstance(value, str):
        if not (match := _SCALE.fullmatch(value)):
            raise ValueError("write its lowest and highest rating, as in 1-5")
        value = match.groups()
    lowest, highest = validate(value)
    if not -math.inf < lowest < highest < math.inf:
        raise ValueError("write its lowest rating first, as in 1-5")
    return lowest, highest


Column = Annotated[str, AfterValidator(normalise_column)] | None
Columns = Annotated[list[str], BeforeValidator(_parse_column_list)]
Scale = Annotated[tuple[float, float], WrapValidator(_parse_scale)] | None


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
    judge: Annotated[list[str], BeforeValidator(parse_name_list)] = []  # noqa: RUF012
    judge_scale: Scale = None
    # For a live judge:
    image: Column = None
    prompt: Column = None
    reference: Column = None
    images: PathOption = None
    rubric: Annotated[PathOption, BeforeValidator(lambda v: ",".join(parse_name_list(v)))] = None
    expected: bool | None = None

    @property
    def is_rated(self) -> bool:
        """Whether the data has human ratings, which `human=none` denies."""
        return self.human not in ([], ["none"])

    @property
    def rating_columns(self) -> list[str]:
        """A column for each rater, or else for each dimension."""
        return self.raters or (self.human if self.is_rated else [])

    @property
    def signed_judge_columns(self) -> list[str]:
        """The judge's columns, with a minus before those in which lower scores are better."""
        return [name.strip() for judge in self.judge for name in judge.split("+")]

    @property
    def judge_columns(self) -> list[str]:
        """The names of the columns that hold precomputed judge scores."""
        return [normalise_column(name.removeprefix("-")) for name in self.signed_judge_columns]

    @property
    def has_built_in_rubrics(self) -> bool:
        """Whether the option `rubric` names only built-in rubrics, and no user's file."""
        return set(parse_name_list(self.rubric)) <= set(BUILT_IN_RUBRICS)

    @property
    def live_scale(self) -> tuple[int, int]:
        """The whole numbers that a live judge is asked for. A user's rubric may spell out the
        human scale, so that one is kept even where its ratings are not single digits."""
        lowest, highest = self.judge_scale or self.scale or _DEFAULT_SCALE
        is_whole = lowest % 1 == highest % 1 == 0
        if self.judge_scale and not is_whole:
            raise InputError("A live judge gives whole numbers. Write judge_scale as in 1-5.")
        is_suited = _is_single_digit_scale(lowest, highest) or not self.has_built_in_rubrics
        is_kept = self.judge_scale or (is_whole and is_suited and highest - lowest > 1)
        return (int(lowest), int(highest)) if is_kept else _DEFAULT_SCALE

    def generation_kwargs(self, task_config: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the settings that ask for the mean rating under the token probabilities."""
        if self.judge:
            raise InputError(
                "The option `judge` names a column of scores that exist already. Use `tellback "
                "score ratings`, or leave the option out to run a model."
            )
        lowest, highest = self.live_scale
        if self.expected and not _is_single_digit_scale(lowest, highest):
            raise InputError(
                "The option `expected` needs ratings of one digit, since 10 begins as 1 does. Add "
                "--option judge_scale=1-5."
            )
        if self.expected is False or not _is_single_digit_scale(lowest, highest):
            return {}
        ratings = list(range(lowest, highest + 1))
        return {"expected_over": ratings, "may_reply_instead": not self.expected}


def _is_single_digit_scale(lowest: float, highest: float) -> bool:
    return lowest >= 0 and highest <= _HIGHEST_DIGIT
