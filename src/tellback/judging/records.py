"""A calibration's summary, as `--json` prints it and as tables."""

from collections.abc import Callable, Mapping
from typing import Literal, NotRequired, TypedDict

from tellback.judging.agreement import HumanAgreement
from tellback.judging.ridge import CONSTANT, CONTROL, RAW, SYSTEM
from tellback.tasks.benchmark import Summary
from tellback.utils import stats
from tellback.utils.render.cells import Interval
from tellback.utils.render.tables import Table

_Statistic = Literal["spearman", "mae", "bias"]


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


def get_system_labels(covariate: str) -> dict[str, str]:
    """Returns each system's display name. Without a covariate, two systems only repeat others."""
    if not covariate:
        return {RAW: "raw", SYSTEM: "calibrated", CONTROL: "train mean"}
    return {
        RAW: "raw",
        "calibrated": f"calibrated without {covariate}",
        SYSTEM: f"calibrated with {covariate}",
        CONTROL: f"{covariate} only",
        CONSTANT: "train mean",
    }


def build_tables(
    summary: Calibration, title: str, format_dimension: Callable[[str], str]
) -> list[Table]:
    """Builds the main table under `title`, and those by dimension, covariate and category."""
    covariate, systems = summary["covariate"], summary["systems"]
    labels = get_system_labels(covariate)
    cv_statistics = ("spearman", "mae") if systems[SYSTEM]["cv"] else ()
    cv_columns = [f"CV {statistic}" for statistic in cv_statistics]
    columns = ["system", "spearman", "95%", "mae", "95%", *cv_columns, "alpha"]
    main = Table(title=title, columns=columns, rows=[])
    for name, label in labels.items():
        system = systems[name]
        alpha = "" if system["alpha"] is None else f"{system['alpha']:g}"
        cv_cells = map(system["cv"].get, cv_statistics)
        main["rows"].append([label, *_build_score_cells(system), *cv_cells, alpha])
    if "difference" not in summary:
        return [main]
    blank = [""] * (len(cv_statistics) + 1)
    main["rows"].append(["system − control", *_build_score_cells(summary["difference"]), *blank])
    statistics: tuple[_Statistic, ...] = ("spearman", "mae", "bias")
    names = list(systems[RAW]["dimensions"])
    dimensions = Table(
        title=f"By dimension: raw, then {labels[SYSTEM]}",
        columns=["dimension", *(f"raw {statistic}" for statistic in statistics), *statistics],
        rows=[],
    )
    if len(names) > 1:
        for name in names:
            sides = [systems[RAW]["dimensions"][name], systems[SYSTEM]["dimensions"][name]]
            cells = [side[statistic] for side in sides for statistic in statistics]
            dimensions["rows"].append([format_dimension(name), *cells])
    within = _build_table_by_label(
        f"Spearman within each {covariate}: the part that the {covariate} cannot explain",
        covariate,
        summary["within"],
        {labels[name]: (name, "spearman") for name in (RAW, SYSTEM)},
    )
    if spearmans := list(zip(*(row[2:] for row in within["rows"]), strict=True)):
        means = (stats.mean([x for x in column if x is not None]) for column in spearmans)
        within["rows"].append(["mean", "", *means])
    compared = {"raw": RAW, "system": SYSTEM, "control": CONTROL}
    categories = _build_table_by_label(
        "By category",
        "category",
        summary.get("categories", {}),
        {
            f"{label} {statistic}": (name, statistic)
            for statistic in statistics[:2]
            for label, name in compared.items()
        },
    )
    return [table for table in (main, dimensions, within, categories) if table["rows"]]


def _build_score_cells(figures: Figures) -> list[object]:
    """Returns the table cells for Spearman and MAE, each followed by its 95% interval."""
    spearman, mae = Interval(figures.get("spearman_ci95")), Interval(figures.get("mae_ci95"))
    return [figures["spearman"], spearman, figures["mae"], mae]


def _build_table_by_label(
    title: str, group: str, parts: ByLabel, columns: Mapping[str, tuple[str, _Statistic]]
) -> Table:
    """Builds a row for each label. `columns` gives each column's system and statistic."""
    return Table(
        title=title,
        columns=[group, "n", *columns],
        rows=[
            [label, part[CONSTANT]["n"], *(part[name][kind] for name, kind in columns.values())]
            for label, part in parts.items()
        ],
    )
