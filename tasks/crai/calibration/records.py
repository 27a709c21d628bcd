"""A calibration's figures, as `--json` prints them and as tables."""

from collections.abc import Mapping
from typing import Literal, NotRequired, TypedDict

from tellback.tasks.benchmark import Summary
from tellback.tasks.crai.calibration.calibrator import CONTROL, SYSTEM
from tellback.tasks.crai.scoring import DIMENSIONS
from tellback.utils import stats
from tellback.utils.render.cells import bracketed
from tellback.utils.render.tables import Table

_Kind = Literal["spearman", "mae", "bias"]


class HumanAgreement(TypedDict):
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
    """What each system is called, in every table."""
    return {
        "raw": "raw",
        "calibrated": f"calibrated without {covariate}",
        SYSTEM: f"calibrated with {covariate}",
        CONTROL: f"{covariate} only",
        "train_mean": "train mean",
    }


def calibration_tables(result: Calibration) -> list[Table]:
    covariate, systems = result["covariate"], result["systems"]
    labels = system_labels(covariate)
    main = Table(
        title=f"Composite on {result['split']}; CV is on train, by reference image, and optimistic",
        columns=["system", "spearman", "95%", "mae", "95%", "CV spearman", "CV mae", "alpha"],
        rows=[
            [
                labels[name],
                *_with_intervals(figures),
                *(figures["cv"].get(key) for key in ("spearman", "mae")),
                "" if figures["alpha"] is None else f"{figures['alpha']:g}",
            ]
            for name, figures in systems.items()
        ],
    )
    if "difference" not in result:
        return [main]
    main["rows"].append(["system − control", *_with_intervals(result["difference"]), "", "", ""])
    kinds: tuple[_Kind, ...] = ("spearman", "mae", "bias")
    dimensions = Table(
        title=f"By dimension: raw, then {labels[SYSTEM]}",
        columns=["dimension", *(f"raw {kind}" for kind in kinds), *kinds],
        rows=[
            [d.upper(), *(systems[n]["dimensions"][d][k] for n in ("raw", SYSTEM) for k in kinds)]
            for d in DIMENSIONS
        ],
    )
    within = _by_label(
        f"Spearman within each {covariate}: the part that the {covariate} cannot explain",
        covariate,
        result["within"],
        {labels[name]: (name, "spearman") for name in ("raw", SYSTEM)},
    )
    columns = zip(*(row[2:] for row in within["rows"]), strict=True)
    within["rows"].append(
        ["mean", "", *(stats.mean([x for x in c if x is not None]) for c in columns)]
    )
    shown = {"raw": "raw", "system": SYSTEM, "control": CONTROL}
    categories = _by_label(
        "By category",
        "category",
        result["categories"],
        {f"{label} {kind}": (name, kind) for kind in kinds[:2] for label, name in shown.items()},
    )
    return [table for table in (main, dimensions, within, categories) if table["rows"]]


def _with_intervals(figures: Figures) -> list[object]:
    spearman, mae = bracketed(figures.get("spearman_ci95")), bracketed(figures.get("mae_ci95"))
    return [figures["spearman"], spearman, figures["mae"], mae]


def _by_label(
    title: str, group: str, parts: ByLabel, columns: Mapping[str, tuple[str, _Kind]]
) -> Table:
    return Table(
        title=title,
        columns=[group, "n", *columns],
        rows=[
            [label, part["train_mean"]["n"], *(part[name][kind] for name, kind in columns.values())]
            for label, part in parts.items()
        ],
    )
