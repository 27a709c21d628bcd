"""The report's figures and item view for questions that were answered from captions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from string import ascii_uppercase

from more_itertools import map_reduce

from tellback.captions.mcqa import format_lettered_options, get_option_text, is_cannot_answer
from tellback.results.scored import Scored, estimate_metric
from tellback.tasks.benchmark import ItemView, Section, TaskRun
from tellback.tasks.documents import Doc, get_caption_id
from tellback.tasks.metrics import Outcome
from tellback.utils import plots, stats
from tellback.utils.words import count_words


def build_item_view(right: str) -> ItemView:
    """Builds the item browser's view of multiple-choice questions. `right` is the outcome's key
    that is true for a correct answer."""
    return ItemView(
        question=lambda doc: f"{doc['question']}\n{format_lettered_options(doc['options'])}",
        truth=lambda doc: f"{doc['target']}. {get_option_text(doc, doc['target'])}",
        target=lambda doc: get_option_text(doc, doc["target"]),
        verdict=partial(classify_outcome, right=right),
    )


def classify_outcome(outcome: Outcome, right: str) -> str:
    """Returns "unparsed", "cannot answer", "correct", "partly correct" or "wrong". `right` is the
    outcome's key that is 1 for a correct answer."""
    if outcome["unparsed"]:
        return "unparsed"
    if outcome.get("cannot"):
        return "cannot answer"
    if not outcome[right]:
        return "wrong"
    return "correct" if outcome[right] == 1 else plots.PARTLY_CORRECT


def compute_chance(scored: Scored) -> float | None:
    """Returns the expected score of a reader that picks an option at random."""

    def compute_expected_score(doc: Doc) -> float:
        """Returns the mean of a question's score over all its options."""
        letters = ascii_uppercase[: len(doc["options"])]
        outcomes = (scored.task.score_document(doc, [letter]) for letter in letters)
        return stats.mean([scored.metric.observe(doc, outcome) or 0 for outcome in outcomes]) or 0

    if not scored.task.is_built_in:
        return stats.mean(list(map(compute_expected_score, scored.docs)))
    # The built-in scores depend only on a question's shape, of which a set has few.
    shapes = [
        (doc["target"], len(doc["choices"]), *map(is_cannot_answer, doc["options"]))
        for doc in scored.docs
    ]
    examples = dict(zip(shapes, scored.docs, strict=True))
    expected = {shape: compute_expected_score(doc) for shape, doc in examples.items()}
    return stats.mean([expected[shape] for shape in shapes])


def build_figures(section: Section, verdicts: Sequence[str] = plots.VERDICTS) -> list[plots.Plot]:
    """Plots each run's verdicts by category, and each caption's score against its length."""
    bars = [plot for run in section.runs for plot in _plot_verdicts(run, verdicts)]
    points = [
        point
        for run in section.featured
        for point in _list_length_points(run, section.labels[run.name])
    ]
    measure = section.runs[0].scored.metric.axis_title
    title = "Score against caption length"
    return bars + plots.scatter(title, points, "words in the caption", measure, percent=True)


def _plot_verdicts(run: TaskRun, verdicts: Sequence[str]) -> list[plots.Plot]:
    """Plots the share of each verdict in each category of one run's questions."""
    verdict_of = run.benchmark.items.classify_items(run.scored)
    parts = run.scored.by_group("category")
    rows = [
        {
            "label": label,
            "verdict": kind,
            "count": count,
            "tip": f"{label}: {count:,} of {len(part):,} {kind}",
            "link": plots.Link(run.name, {"category": label} if parts else {}, kind),
        }
        for label, part in (parts or {"all": run.scored.marked()}).items()
        for kind, count in Counter(verdict_of[doc["id"]] for doc, _ in part).items()
    ]
    title = "Verdicts by category" if parts else "Verdicts"
    return plots.plot_verdict_shares(title, rows, run.name, verdicts)


def _list_length_points(run: TaskRun, label: str) -> Iterator[dict[str, object]]:
    """Yields a point with each caption's length and score, for replies stored with their
    caption."""
    captioned = (pair for pair in run.scored.marked() if "inputs" in pair[0])
    for name, marked in map_reduce(captioned, lambda pair: get_caption_id(pair[0])).items():
        words = count_words(marked[0][0]["inputs"]["caption"])
        yield {
            "run": label,
            "x": words,
            "y": estimate_metric(run.scored.metric, marked)[0],
            "tip": name,
        }
