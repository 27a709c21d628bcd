"""Where a judge and the people disagree, as a figure, a table and the order of the items."""

from typing import NamedTuple

import numpy as np

from tellback.results.scored import Scored
from tellback.tasks.benchmark import Section
from tellback.tasks.documents import Doc
from tellback.tasks.ratings.data import Scores, Setup
from tellback.utils import plots
from tellback.utils.render.cells import Unit, delta
from tellback.utils.render.tables import Table

_FAR_APART = 0.25  # of the whole ranking
_MOST_LISTED, _MOST_POINTS = 10, 400


class Disagreement(NamedTuple):
    doc: Doc
    picked: Scores
    gap: float  # the item's percentile for the judge minus that for the people, from −1 to 1


def disagreements(scored: Scored) -> list[Disagreement]:
    """The largest first. They go by rank, since the judge may have another scale. An item with
    several dimensions counts by the one in which they differ most."""
    from scipy.stats import rankdata

    if not (marked := [pair for pair in scored.marked() if pair[1]["spearman"] is not None]):
        return []
    pairs = np.array([outcome["spearman"] for _, outcome in marked]).reshape(len(marked), 2, -1)
    ranks = rankdata(pairs, axis=0) / len(marked)
    gaps = ranks[:, 0] - ranks[:, 1]
    widest = gaps[np.arange(len(gaps)), np.abs(gaps).argmax(axis=1)].tolist()
    found = (Disagreement(d, o["picked"], gap) for (d, o), gap in zip(marked, widest, strict=True))
    return sorted(found, key=lambda each: -abs(each.gap))


def verdicts(scored: Scored) -> dict[str, str]:
    found = {
        doc["id"]: "close" if abs(gap) < _FAR_APART else f"judge {'higher' if gap > 0 else 'lower'}"
        for doc, _, gap in disagreements(scored)
    }
    others = ((doc, outcome) for doc, outcome in scored.marked() if doc["id"] not in found)
    return found | {d["id"]: "unparsed" if o["unparsed"] else "not scored" for d, o in others}


def spell(scores: Scores) -> str:
    if isinstance(scores, dict):
        return ", ".join(f"{name} {score:.4g}" for name, score in scores.items())
    return f"{scores:.4g}"


def disagreement_table(scored: Scored) -> Table:
    return Table(
        title="The items on which the judge and the people disagree most",
        columns=["item", "judge", "human", "gap in percentile"],
        rows=[
            [doc["id"], spell(picked), spell(doc["target"]), delta(gap, Unit.SHARE)]
            for doc, picked, gap in disagreements(scored)[:_MOST_LISTED]
            if gap
        ],
    )


def figures(section: Section) -> list[plots.Plot]:
    """Each judge has a figure of its own, since judges' scales differ."""
    drawn = []
    for run in section.runs:
        setup, found = Setup.of(run.scored.docs[0]), disagreements(run.scored)
        step = -(-len(found) // _MOST_POINTS) or 1
        points = [
            {"dimension": name, "run": section.labels[run.name], "x": human, "y": judged}
            | {"tip": doc["id"], "link": plots.Link(run.name, item=doc["id"])}
            for doc, picked, _ in found[::step]
            for name, judged, human in zip(
                setup.dimensions, setup.row(picked), setup.row(doc["target"]), strict=True
            )
        ]
        title = "Judge against human" + f", for one item in {step}" * (step > 1)
        facet = "dimension" if setup.dimensions[1:] else ""
        axes = "human rating", "judge's score"
        drawn += plots.scatter(title, points, *axes, facet=facet, run=run.name, from_zero=False)
    return drawn
