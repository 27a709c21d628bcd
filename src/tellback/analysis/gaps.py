"""Splits the gap between two captioners into omissions, wrong statements and unparsed replies."""

from functools import cached_property
from typing import Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from tellback.captions.mcqa import CANNOT_ANSWER
from tellback.results.observed import Observed
from tellback.tasks.benchmark import TaskRun
from tellback.tasks.metrics import SHARE, Outcome, share
from tellback.utils.render.cells import Delta, Interval, Unit, make_delta_cell
from tellback.utils.render.tables import Table
from tellback.utils.stats import MEAN

CAUSES = ("left_out", "wrong", "unparsed")
_MAX_CATEGORIES, _EXPLAINED_SHARE = 5, 0.8  # categories are listed until they explain this share


class GapPart(TypedDict):
    diff: float | None
    ci95: list[float] | None


class CategoryGap(TypedDict):
    label: str
    n: int
    diff: float  # its part of the whole gap
    left_out: float
    wrong: float


class Gap(GapPart):
    """The difference b − a between two runs' scores. The three causes add up to `diff`."""

    benchmark: str
    title: str
    a: str
    b: str
    left_out: GapPart
    wrong: GapPart
    unparsed: GapPart
    can_abstain: bool
    categories: list[CategoryGap]


class Losses:
    """The points that a run lost on each question, as negative numbers, by their cause."""

    def __init__(self, run: TaskRun, filter_name: str | None = None) -> None:
        self.run, self._filter = run, filter_name

    @staticmethod
    def can_split(run: TaskRun) -> bool:
        """Returns whether a run's score can be split by cause: a mean over fixed questions that a
        reader answered from captions."""
        reads_captions = run.definition.reads and not run.definition.has_varying_items
        return bool(
            reads_captions
            and run.has_score
            and not run.scored.withheld
            and run.scored.metric.estimator is MEAN  # only a mean splits into its questions' parts
            and run.scored.metric.higher_is_better
            and run.scored.limits == SHARE
            and "cannot" in run.scored.marked()[0][1]
        )

    @property
    def total(self) -> Observed:
        """The run's headline score on each question."""
        return self.run.scored.observed(self._filter)

    @cached_property
    def by_cause(self) -> dict[str, Observed]:
        """Each question's lost score (zero or negative), by cause: left out, wrong or unparsed."""
        total, marked = self.total, self.run.scored.marked(self._filter)
        counted = (
            outcome for doc, outcome in marked if total.metric.observe(doc, outcome) is not None
        )
        causes, lost = np.array(list(map(classify_loss, counted))), total.values - 1
        return {
            cause: Observed(share(cause), total.items, (lost * (causes == cause)).tolist(), SHARE)
            for cause in CAUSES
        }


def classify_loss(outcome: Outcome) -> str:
    """Returns the cause of a lost question, one of `CAUSES`."""
    if outcome["cannot"]:
        return "left_out"
    return "unparsed" if outcome.get("unparsed") else "wrong"


def split_gap(a: Losses, b: Losses, tests: int) -> Gap:
    """Returns the difference b − a, split by cause and by category, and corrected for `tests`."""

    def subtract(first: Observed, second: Observed) -> GapPart:
        difference = second.compute_difference(first, tests)
        return GapPart(diff=difference.value, ci95=difference.ci95)

    parts = {cause: subtract(a.by_cause[cause], b.by_cause[cause]) for cause in CAUSES}
    total = subtract(a.total, b.total)
    return Gap(
        benchmark=a.run.benchmark.name,
        title=a.run.title,
        a=a.run.name,
        b=b.run.name,
        **total,
        left_out=parts["left_out"],
        wrong=parts["wrong"],
        unparsed=parts["unparsed"],
        can_abstain=any(
            CANNOT_ANSWER in doc.get("options", [CANNOT_ANSWER]) for doc in a.run.scored.docs
        ),
        categories=_find_main_categories(a, b, total["diff"] or 0.0),
    )


def _find_main_categories(a: Losses, b: Losses, gap: float) -> list[CategoryGap]:
    """Returns the categories that add most to the gap, until they explain most of it."""
    items_a, items_b = a.total.items, b.total.items
    shared = None if items_a.ids == items_b.ids else set(items_a.ids) & set(items_b.ids)
    count = len(items_a.ids if shared is None else shared)

    def select_category_values(run: Observed, label: str) -> NDArray[np.float64]:
        """Returns a run's scores on those questions of a category that both runs have."""
        places, items = run.items.by_label("category")[label]
        values: NDArray[np.float64] = run.values[places]
        return values if shared is None else values[[name in shared for name in items.ids]]

    def compute_contribution(first: Observed, second: Observed, label: str) -> float:
        """Returns how much one category's questions add to the overall gap, second minus first."""
        return round(
            float(
                select_category_values(second, label).sum()
                - select_category_values(first, label).sum()
            )
            / count,
            12,
        )

    in_both = items_a.by_label("category").keys() & items_b.by_label("category").keys()
    totals = {label: compute_contribution(a.total, b.total, label) for label in in_both if count}
    labels = [label for label, diff in totals.items() if diff * gap > 0]
    chosen: list[CategoryGap] = []
    for label in sorted(labels, key=lambda label: (-abs(totals[label]), label))[:_MAX_CATEGORIES]:
        if sum(category["diff"] for category in chosen) / gap >= _EXPLAINED_SHARE:
            break
        left_out, wrong = (
            compute_contribution(a.by_cause[c], b.by_cause[c], label) for c in CAUSES[:2]
        )
        n = len(select_category_values(a.total, label))
        chosen.append(
            CategoryGap(label=label, n=n, diff=totals[label], left_out=left_out, wrong=wrong)
        )
    return chosen


class GapLabel(str):
    """A label in the gap table, with the cause or category that the report links it to."""

    cause: str | None = None
    category: str | None = None

    def with_filter(self, cause: str | None = None, category: str | None = None) -> Self:
        """Stores the cause and category by which this row's link filters items. Returns self."""
        self.cause, self.category = cause, category
        return self


def get_loser_and_winner(gap: Gap) -> tuple[str, str]:
    return (gap["b"], gap["a"]) if (gap["diff"] or 0) < 0 else (gap["a"], gap["b"])


def build_gap_table(gap: Gap) -> Table:
    """Builds the table that shows a gap as the loser's deficit, whether the loser is a or b."""
    sign = -1 if (gap["diff"] or 0) < 0 else 1
    loser, winner = get_loser_and_winner(gap)

    def format_points(value: float | None) -> Delta | None:
        return make_delta_cell(value and sign * value, Unit.SHARE)

    def build_row(words: str, part: GapPart, cause: str | None = None) -> list[object]:
        """Returns a row with the label, points and 95% interval of one part of the gap."""
        bounds = part["ci95"] and sorted(sign * end for end in part["ci95"])
        label = GapLabel(words).with_filter(cause)
        return [
            label,
            format_points(part["diff"]),
            Interval(bounds, Unit.SHARE, signed=True),
            "",
            "",
        ]

    rows = [build_row("the whole gap", gap)]
    if gap["can_abstain"]:
        rows += [
            build_row("left out (cannot answer)", gap["left_out"], "left_out"),
            build_row("stated wrongly", gap["wrong"], "wrong"),
        ]
    else:
        rows += [
            build_row(
                "left out or wrong (--option abstention=true splits these)", gap["wrong"], "wrong"
            )
        ]
    if gap["unparsed"]["diff"]:
        rows.append(build_row("unparsed replies of the reader", gap["unparsed"], "unparsed"))
    for category in gap["categories"]:
        split = [format_points(category["left_out"]), format_points(category["wrong"])]
        label = GapLabel(f"category {category['label']} (n = {category['n']:,})")
        rows.append(
            [
                label.with_filter(category=category["label"]),
                format_points(category["diff"]),
                "",
                *split,
            ]
        )
    subject = f"why {loser} loses to {winner} (+ is a loss, - a gain)"
    subject = subject if gap["diff"] else f"{loser} is level with {winner}"
    columns = ["part", "points", "95% interval"]
    if gap["can_abstain"]:
        columns += ["left out", "wrong"]
    return Table(
        title=f"{gap['title']}: {subject}",
        columns=columns,
        rows=[cells[: len(columns)] for cells in rows],
    )
