"""A calibration's figures, as `tellback calibrate --json` prints them."""

from typing import NotRequired, TypedDict

from tellback.tasks.benchmark import Summary


class Agreement(TypedDict):
    n: int
    spearman: float | None
    mae: float | None
    bias: float | None


class Figures(TypedDict, total=False):
    spearman: float | None
    mae: float | None
    spearman_ci95: list[float] | None
    mae_ci95: list[float] | None


class System(Figures, total=False):
    """On a split with no human scores, it has only `alpha` and `cv`."""

    alpha: float | None
    cv: dict[str, float | None]
    n: int
    bias: float | None
    dimensions: dict[str, Agreement]


class Difference(Figures):
    better: bool
    p: NotRequired[float | None]  # of the difference in Spearman


ByLabel = dict[str, dict[str, Agreement]]  # for each label, each system's agreement


class Calibration(Summary):
    split: str
    n: int
    covariate: str
    systems: dict[str, System]
    from_covariate_alone: list[str]
    unseen_levels: list[str]
    difference: NotRequired[Difference]
    within: NotRequired[ByLabel]
    categories: NotRequired[ByLabel]
