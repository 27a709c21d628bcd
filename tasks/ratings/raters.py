"""Agreement between the human raters, in a form that a judge can be compared with.

A rater cannot be set against a mean that holds their own rating, and the mean of the others is
noisier than the mean of all. So the judge is also put in each rater's place, against those others.
"""

from dataclasses import dataclass
from math import fsum
from typing import Self

from tellback.judging.agreement import CORRELATIONS, Pair, to_rating
from tellback.results.observed import Observed
from tellback.results.scored import Scored
from tellback.tasks.documents import Doc
from tellback.tasks.metrics import Metric
from tellback.utils.render.cells import Interval, Score, Unit
from tellback.utils.render.tables import Table

RATER, AS_A_RATER = "one rater", "in a rater's place"
FOOTNOTE = (
    f"“{RATER}” sets each human rating against the mean of the item's other raters, and "
    f"“{AS_A_RATER}” sets the judge against the same means."
)


@dataclass(frozen=True)
class RaterAgreement:
    """Each rating, and the judge's score, paired with the mean of the item's other ratings."""

    docs: list[Doc]
    rater_pairs: list[Pair]
    judge_pairs: list[Pair]

    @classmethod
    def from_scored(cls, scored: Scored) -> Self | None:
        """Collects the pairs, or returns None if no scored item has several ratings."""
        raters = cls([], [], [])
        for doc, outcome in scored.marked():
            if outcome["spearman"] is None or "ratings" not in doc:
                continue
            rows = doc["ratings"]
            for index, row in enumerate(rows):
                others = zip(*rows[:index], *rows[index + 1 :], strict=True)
                mean = to_rating([fsum(column) / len(column) for column in others])
                item = {"request_id": doc["id"], "cluster": doc["cluster"]}
                raters.docs.append(item | {"id": f"{doc['id']}#{index}"})
                raters.rater_pairs.append((to_rating(row), mean))
                raters.judge_pairs.append((outcome["spearman"][0], mean))
        return raters if raters.docs else None

    def observe(self, correlation: str = "spearman") -> tuple[Observed, Observed]:
        """Returns one rater's and the judge's per-item data for correlating with other raters."""
        metric = Metric(correlation, CORRELATIONS[correlation])
        rater, judge = (
            Observed.of(metric, zip(self.docs, pairs, strict=True))
            for pairs in (self.rater_pairs, self.judge_pairs)
        )
        return rater, judge

    def build_table(self) -> Table:
        """Builds the table of how one rater and the judge each correlate with the other raters."""
        columns = [[side.estimate for side in self.observe(name)] for name in CORRELATIONS]
        return Table(
            title="Against the mean of an item's other raters",
            columns=["rating by", *CORRELATIONS],
            rows=[
                [label, *(Score(e.value, e.stderr, Unit.PLAIN) for e in estimates)]
                for label, *estimates in zip((RATER, "the judge"), *columns, strict=True)
            ],
        )


def write_verdict(name: str, rater: Observed, judge: Observed) -> str:
    """Returns the sentence that compares the judge with one human rater, if there is an
    interval."""
    gap = judge.compute_difference(rater)
    if gap.value is None or gap.ci95 is None:
        return ""
    standing = "cannot be told apart from"
    if gap.is_significant:
        standing = f"agrees with the others clearly {'more' if gap.value > 0 else 'less'} than"
    return (
        f"In a rater's place, {name} {standing} a human rater ({gap.value:+.3f}, 95% interval "
        f"{Interval(gap.ci95, Unit.PLAIN, signed=True)})."
    )
