"""A calibration's figures, as `--json` prints them and as tables."""

from collections.abc import Callable, Mapping
from typing import Literal, NotRequired, TypedDict

from tellback.judging.agreement import HumanAgreement
from tellback.judging.ridge import CONSTANT, CONTROL, RAW, SYSTEM
from tellback.tasks.benchmark import Summary
from tellback.utils import stats
from tellback.utils.render.cells import Interval
from tellback.utils.render.tables import Table

_Kind = Literal["spearman", "mae", "bias"]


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
    dimensions: dict[str, HumanAgreement]


class LeadOverControl(Figures):
    better: bool
    p: NotRequired[float | None]  # of the difference in Spearman


ByLabel = dict[str, dict[str, HumanAgreement]]  # for each label, each system's agreement


class Calibration(Summary):
    split: str
    n: int
    covariate: str
    systems: dict[str, System]
    from_covariate_alone: list[str]
    unseen_levels: list[str]
    difference: NotRequired[LeadOverControl]
    within: NotRequired[ByLabel]
    categories: NotRequired[ByLabel]


def system_labels(covariate: str) -> dict[str, str]:
    """What each system is called. Without a covariate, two of them only repeat others."""
    if not covariate:
        return {RAW: "raw", SYSTEM: "calibrated", CONTROL: "train mean"}
    return {
        RAW: "raw",
        "calibrated": f"calibrated without {covariate}",
        SYSTEM: f"calibrated with {covariate}",
        CONTROL: f"{covariate} only",
        CONSTANT: "train mean",
    }


def calibration_tables(result: Calibration, title: str, spell: Callable[[str], str]) -> list[Table]:
    """`title` is that of the first table, and `spell` gives a dimension's name."""
    covariate, systems = result["covariate"], result["systems"]
    labels = system_labels(covariate)
    validated = ("spearman", "mae") if systems[SYSTEM]["cv"] else ()
    main = Table(
        title=title,
        columns=[
            "system",
            "spearman",
            "95%",
            "mae",
            "95%",
            *(f"CV {n}" for n in validated),
            "alpha",
        ],
        rows=[
            [
                label,
                *_with_intervals(systems[name]),
                *map(systems[name]["cv"].get, validated),
                "" if systems[name]["alpha"] is None else f"{systems[name]['alpha']:g}",
            ]
            for name, label in labels.items()
        ],
    )
    if "difference" not in result:
        return [main]
    blank = [""] * (len(validated) + 1)
    main["rows"].append(["system − control", *_with_intervals(result["difference"]), *blank])
    kinds: tuple[_Kind, ...] = ("spearman", "mae", "bias")
    names = list(systems[RAW]["dimensions"])
    dimensions = Table(
        title=f"By dimension: raw, then {labels[SYSTEM]}",
        columns=["dimension", *(f"raw {kind}" for kind in kinds), *kinds],
        rows=[
            [spell(d), *(systems[n]["dimensions"][d][k] for n in (RAW, SYSTEM) for k in kinds)]
            for d in (names if names[1:] else [])
        ],
    )
    within = _by_label(
        f"Spearman within each {covariate}: the part that the {covariate} cannot explain",
        covariate,
        result["within"],
        {labels[name]: (name, "spearman") for name in (RAW, SYSTEM)},
    )
    if columns := list(zip(*(row[2:] for row in within["rows"]), strict=True)):
        means = (stats.mean([x for x in column if x is not None]) for column in columns)
        within["rows"].append(["mean", "", *means])
    shown = {"raw": RAW, "system": SYSTEM, "control": CONTROL}
    categories = _by_label(
        "By category",
        "category",
        result.get("categories", {}),
        {f"{label} {kind}": (name, kind) for kind in kinds[:2] for label, name in shown.items()},
    )
    return [table for table in (main, dimensions, within, categories) if table["rows"]]


def _with_intervals(figures: Figures) -> list[object]:
    spearman, mae = Interval(figures.get("spearman_ci95")), Interval(figures.get("mae_ci95"))
    return [figures["spearman"], spearman, figures["mae"], mae]


def _by_label(
    title: str, group: str, parts: ByLabel, columns: Mapping[str, tuple[str, _Kind]]
) -> Table:
    return Table(
        title=title,
        columns=[group, "n", *columns],
        rows=[
            [label, part[CONSTANT]["n"], *(part[name][kind] for name, kind in columns.values())]
            for label, part in parts.items()
        ],
    )
