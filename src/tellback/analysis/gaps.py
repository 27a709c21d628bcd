"""Why one captioner loses to another: what it left out, and what it stated wrongly."""

from functools import cached_property
from typing import Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from tellback.captions.mcqa import CANNOT_ANSWER
from tellback.results.observed import Observed
from tellback.results.task_run import TaskRun
from tellback.tasks.metrics import SHARE, Outcome, share
from tellback.utils.render.cells import Delta, Interval, Unit, delta
from tellback.utils.render.tables import Table
from tellback.utils.stats import MEAN

CAUSES = ("left_out", "wrong", "unparsed")
_MOST_CATEGORIES, _ENOUGH = 5, 0.8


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
    """b − a. The three causes add up to `diff`."""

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
    def exist_for(run: TaskRun) -> bool:
        _, outcome = run.scored.marked()[0]
        is_reading = run.definition.reads and not run.definition.has_varying_items
        return bool(
            is_reading
            and run.has_score
            and not run.scored.withheld
            and run.scored.metric.estimator is MEAN  # only a mean splits into its questions' parts
            and run.scored.metric.higher_is_better
            and run.scored.limits == SHARE
            and "cannot" in outcome
        )

    @property
    def whole(self) -> Observed:
        return self.run.scored.observed(self._filter)

    @cached_property
    def by_cause(self) -> dict[str, Observed]:
        whole, marked = self.whole, self.run.scored.marked(self._filter)
        counted = (
            outcome for doc, outcome in marked if whole.metric.observe(doc, outcome) is not None
        )
        causes, lost = np.array(list(map(_cause, counted))), whole.values - 1
        return {
            cause: Observed(share(cause), whole.items, (lost * (causes == cause)).tolist(), SHARE)
            for cause in CAUSES
        }

    def example(self, cause: str | None) -> Outcome | None:
        """The outcome of a question that was lost for this cause, or with None, of one won."""
        for doc, outcome in self.run.scored.marked(self._filter):
            earned = self.whole.metric.observe(doc, outcome)
            if earned is not None and cause == (None if earned == 1 else _cause(outcome)):
                return outcome
        return None


def _cause(outcome: Outcome) -> str:
    return "left_out" if outcome["cannot"] else "unparsed" if outcome.get("unparsed") else "wrong"


def gap(a: Losses, b: Losses, tests: int) -> Gap:
    def part(first: Observed, second: Observed) -> GapPart:
        difference = second.minus(first, tests)
        return GapPart(diff=difference.value, ci95=difference.ci95)

    parts = {cause: part(a.by_cause[cause], b.by_cause[cause]) for cause in CAUSES}
    whole = part(a.whole, b.whole)
    return Gap(
        benchmark=a.run.benchmark.name,
        title=a.run.title,
        a=a.run.name,
        b=b.run.name,
        **whole,
        left_out=parts["left_out"],
        wrong=parts["wrong"],
        unparsed=parts["unparsed"],
        can_abstain=any(
            CANNOT_ANSWER in doc.get("options", [CANNOT_ANSWER]) for doc in a.run.scored.docs
        ),
        categories=_categories(a, b, whole["diff"] or 0.0),
    )


def _categories(a: Losses, b: Losses, whole: float) -> list[CategoryGap]:
    """Picks the categories that add most to the gap, until they explain most of it."""
    ours, theirs = a.whole.items, b.whole.items
    shared = None if ours.ids == theirs.ids else set(ours.ids) & set(theirs.ids)
    count = len(ours.ids if shared is None else shared)

    def part(run: Observed, label: str) -> NDArray[np.float64]:
        places, items = run.items.by_label("category")[label]
        values: NDArray[np.float64] = run.values[places]
        return values if shared is None else values[[name in shared for name in items.ids]]

    def total(first: Observed, second: Observed, label: str) -> float:
        return round(float(part(second, label).sum() - part(first, label).sum()) / count, 12)

    in_both = ours.by_label("category").keys() & theirs.by_label("category").keys()
    totals = {label: total(a.whole, b.whole, label) for label in in_both if count}
    labels = [label for label, diff in totals.items() if diff * whole > 0]
    chosen: list[CategoryGap] = []
    for label in sorted(labels, key=lambda label: (-abs(totals[label]), label))[:_MOST_CATEGORIES]:
        if sum(category["diff"] for category in chosen) / whole >= _ENOUGH:
            break
        left_out, wrong = (total(a.by_cause[c], b.by_cause[c], label) for c in CAUSES[:2])
        n = len(part(a.whole, label))
        chosen.append(
            CategoryGap(label=label, n=n, diff=totals[label], left_out=left_out, wrong=wrong)
        )
    return chosen


class GapLabel(str):
    """A row's label, which knows the lost questions that the row is about."""

    cause: str | None = None
    category: str | None = None

    def about(self, cause: str | None = None, category: str | None = None) -> Self:
        self.cause, self.category = cause, category
        return self


def loser_and_winner(gap: Gap) -> tuple[str, str]:
    return (gap["b"], gap["a"]) if (gap["diff"] or 0) < 0 else (gap["a"], gap["b"])


def gap_table(gap: Gap) -> Table:
    """Shows the gap as the loser's deficit, whether the loser is a or b."""
    sign = -1 if (gap["diff"] or 0) < 0 else 1
    loser, winner = loser_and_winner(gap)

    def points(value: float | None) -> Delta | None:
        return delta(value and sign * value, Unit.SHARE)

    def row(words: str, part: GapPart, cause: str | None = None) -> list[object]:
        bounds = part["ci95"] and sorted(sign * end for end in part["ci95"])
        label = GapLabel(words).about(cause)
        return [label, points(part["diff"]), Interval(bounds, Unit.SHARE, signed=True), "", ""]

    rows = [row("the whole gap", gap)]
    if gap["can_abstain"]:
        rows += [
            row("left out (cannot answer)", gap["left_out"], "left_out"),
            row("stated wrongly", gap["wrong"], "wrong"),
        ]
    else:
        rows += [
            row("left out or wrong (--option abstention=true splits these)", gap["wrong"], "wrong")
        ]
    if gap["unparsed"]["diff"]:
        rows.append(row("unparsed replies of the reader", gap["unparsed"], "unparsed"))
    for category in gap["categories"]:
        split = [points(category["left_out"]), points(category["wrong"])]
        label = GapLabel(f"category {category['label']} (n = {category['n']:,})")
        rows.append([label.about(category=category["label"]), points(category["diff"]), "", *split])
    subject = f"why {loser} loses to {winner} (+ is a loss, - a gain)"
    subject = subject if gap["diff"] else f"{loser} is level with {winner}"
    columns = ["part", "points", "95% interval"] + ["left out", "wrong"] * gap["can_abstain"]
    return Table(
        title=f"{gap['title']}: {subject}",
        columns=columns,
        rows=[cells[: len(columns)] for cells in rows],
    )
