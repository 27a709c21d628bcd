"""How a report shows questions that were answered from captions."""

from collections import Counter
from string import ascii_uppercase

from more_itertools import map_reduce

from tellback.tasks.benchmark import Section
from tellback.tasks.documents import Doc
from tellback.tasks.mcqa import lettered
from tellback.tasks.metrics import Outcome
from tellback.tasks.scored import Scored, estimate
from tellback.utils import plots, stats
from tellback.utils.text import read_json

AUDIT_FILE = "audit_questions.json"


def question(doc: Doc) -> str:
    return f"{doc['question']}\n{lettered(doc['options'])}"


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


def controls(section: Section) -> dict[str, float | None]:
    """The blind score, if `tellback audit questions` left one for these questions."""
    for run in section.runs:
        audit = run.output.samples.with_name(AUDIT_FILE)
        if audit.is_file() and (audited := read_json(audit))["items"] == run.scored.items_digest:
            return {"blind reader, made to guess": audited["scores"]["blind"]["value"]}
    return {}


def figures(section: Section, right: str) -> list[plots.Plot]:
    drawn, points = [], []
    for run in section.runs:
        counts = Counter(
            (d["groups"]["category"], verdict(o, right)) for d, o in run.scored.marked()
        )
        rows = [{"label": c, "verdict": v, "count": n} for (c, v), n in sorted(counts.items())]
        drawn += plots.verdict_shares(f"By category: {run.name}", rows)
        for marked in map_reduce(run.scored.marked(), lambda pair: pair[0]["cluster"]).values():
            words = len(marked[0][0]["inputs"]["caption"].split())
            points.append(
                {"run": run.name, "x": words, "y": estimate(run.scored.metric, marked)[0]}
            )
    return drawn + plots.scatter("Score against caption length", points, "words", "score")
