"""Shows where a judge and the humans disagree: a figure, a table and a verdict for each item."""

from math import ceil
from typing import NamedTuple

import numpy as np

from tellback.results.scored import Scored
from tellback.tasks.benchmark import Section
from tellback.tasks.documents import Doc
from tellback.tasks.ratings.data import RatingSetup, Scores
from tellback.utils import plots
from tellback.utils.render.cells import Unit, make_delta_cell
from tellback.utils.render.tables import Table

_FAR_APART = 0.25  # of the whole ranking
_MAX_TABLE_ROWS, _MAX_POINTS = 10, 400


class Disagreement(NamedTuple):
    doc: Doc
    picked: Scores
    gap: float  # the item's percentile for the judge minus that for the people, from −1 to 1


def rank_disagreements(scored: Scored) -> list[Disagreement]:
    """Returns the scored items, with the largest gap in rank first, since the judge may have
    another scale. An item with several dimensions counts by its largest gap."""
    from scipy.stats import rankdata

    if not (marked := [pair for pair in scored.marked() if pair[1]["spearman"] is not None]):
        return []
    pairs = np.array([outcome["spearman"] for _, outcome in marked]).reshape(len(marked), 2, -1)
    ranks = rankdata(pairs, axis=0) / len(marked)
    gaps = ranks[:, 0] - ranks[:, 1]
    widest = gaps[np.arange(len(gaps)), np.abs(gaps).argmax(axis=1)].tolist()
    rows = zip(marked, widest, strict=True)
    entries = (Disagreement(doc, outcome["picked"], gap) for (doc, outcome), gap in rows)
    return sorted(entries, key=lambda entry: -abs(entry.gap))


def label_items(scored: Scored) -> dict[str, str]:
    """Returns each item's verdict for the report, with the largest disagreement first."""
    labels = {}
    for doc, _, gap in rank_disagreements(scored):
        direction = "judge higher" if gap > 0 else "judge lower"
        labels[doc["id"]] = "close" if abs(gap) < _FAR_APART else direction
    for doc, outcome in scored.marked():
        labels.setdefault(doc["id"], "unparsed" if outcome["unparsed"] else "not scored")
    return labels


def format_scores(scores: Scores) -> str:
    if isinstance(scores, dict):
        return ", ".join(f"{name} {score:.4g}" for name, score in scores.items())
    return f"{scores:.4g}"


def build_disagreement_table(scored: Scored) -> Table:
    return Table(
        title="The items on which the judge and the people disagree most",
        columns=["item", "judge", "human", "gap in percentile"],
        rows=[
            [
                doc["id"],
                format_scores(picked),
                format_scores(doc["target"]),
                make_delta_cell(gap, Unit.SHARE),
            ]
            for doc, picked, gap in rank_disagreements(scored)[:_MAX_TABLE_ROWS]
            if gap
        ],
    )


def build_figures(section: Section) -> list[plots.Plot]:
    """Plots each judge's scores against the human ratings, in a figure for each judge's scale."""
    figures = []
    for run in section.runs:
        setup, ranked = RatingSetup.from_doc(run.scored.docs[0]), rank_disagreements(run.scored)
        step = max(1, ceil(len(ranked) / _MAX_POINTS))
        points = [
            {"dimension": name, "run": section.labels[run.name], "x": human, "y": judged}
            | {"tip": doc["id"], "link": plots.Link(run.name, item=doc["id"])}
            for doc, picked, _ in ranked[::step]
            for name, judged, human in zip(
                setup.dimensions,
                setup.scores_to_row(picked),
                setup.scores_to_row(doc["target"]),
                strict=True,
            )
        ]
        title = "Judge against human" + (f", for one item in {step}" if step > 1 else "")
        facet = "dimension" if len(setup.dimensions) > 1 else ""
        axes = "human rating", "judge's score"
        figures += plots.scatter(title, points, *axes, facet=facet, run=run.name, from_zero=False)
    return figures
