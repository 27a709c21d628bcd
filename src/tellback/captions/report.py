"""How a report shows questions that were answered from captions."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from string import ascii_uppercase

from more_itertools import map_reduce

from tellback.captions.mcqa import lettered, option_text
from tellback.results.scored import Scored, estimate
from tellback.results.task_run import TaskRun
from tellback.tasks.benchmark import ItemView, Section
from tellback.tasks.documents import Doc, caption_id
from tellback.tasks.metrics import Outcome
from tellback.utils import plots, stats


def item_view(right: str) -> ItemView:
    return ItemView(
        question=lambda doc: f"{doc['question']}\n{lettered(doc['options'])}",
        truth=lambda doc: f"{doc['target']}. {option_text(doc, doc['target'])}",
        target=lambda doc: option_text(doc, doc["target"]),
        verdict=partial(verdict, right=right),
    )


def verdict(outcome: Outcome, right: str) -> str:
    """`right` is the outcome's key that tells a correct answer."""
    if outcome["unparsed"] or outcome["cannot"]:
        return "unparsed" if outcome["unparsed"] else "cannot answer"
    return "correct" if outcome[right] else "wrong"


def chance(scored: Scored) -> float | None:
    """The score of a reader that picks any option at random."""

    def of(doc: Doc) -> float:
        outcomes = (scored.task.outcome(doc, [x]) for x in ascii_uppercase[: len(doc["options"])])
        return stats.mean([scored.metric.observe(doc, outcome) or 0 for outcome in outcomes]) or 0

    return stats.mean(list(map(of, scored.docs)))


def figures(section: Section, right: str) -> list[plots.Plot]:
    drawn = [plot for run in section.runs for plot in _by_category(run, right)]
    points = [
        point for run in section.featured for point in _lengths(run, section.labels[run.name])
    ]
    measure = section.runs[0].scored.metric.axis_title
    title = "Score against caption length"
    return drawn + plots.scatter(title, points, "words in the caption", measure, percent=True)


def _by_category(run: TaskRun, right: str) -> list[plots.Plot]:
    rows = [
        {
            "label": label,
            "verdict": kind,
            "count": count,
            "tip": f"{label}: {count:,} of {len(part):,} {kind}",
            "link": plots.Link(run.name, {"category": label}, kind),
        }
        for label, part in run.scored.by_group("category").items()
        for kind, count in Counter(verdict(outcome, right) for _, outcome in part).items()
    ]
    return plots.verdict_shares("Verdicts by category", rows, run.name)


def _lengths(run: TaskRun, label: str) -> Iterator[dict[str, object]]:
    """Replies that were scored from a plain file come without their captions."""
    captioned = (pair for pair in run.scored.marked() if "inputs" in pair[0])
    for name, marked in map_reduce(captioned, lambda pair: caption_id(pair[0])).items():
        words = len(marked[0][0]["inputs"]["caption"].split())
        yield {"run": label, "x": words, "y": estimate(run.scored.metric, marked)[0], "tip": name}
