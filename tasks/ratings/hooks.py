"""What the YAML file of `ratings` names."""

from collections.abc import Sequence
from dataclasses import replace

from tellback.judging.agreement import (
    CORRELATIONS,
    build_agreement_metrics,
    build_agreement_outcome,
    to_rating,
)
from tellback.results import kinds
from tellback.results.notes import Note, NoteKind
from tellback.results.scored import Scored
from tellback.results.task_run import TaskRun
from tellback.tasks.benchmark import Benchmark, Findings, ItemView
from tellback.tasks.definition import reading
from tellback.tasks.documents import Doc
from tellback.tasks.metrics import Metric, Outcome, share
from tellback.tasks.ratings import calibration, data, raters, report
from tellback.tasks.ratings.data import Setup
from tellback.tasks.ratings.options import RatingsOptions
from tellback.utils.answers.ratings import read_rating
from tellback.utils.render.tables import Table, to_csv
from tellback.utils.stats import COUNT

_MEANS = NoteKind(
    "mean_ratings",
    "Each rating is the mean under the judge's token probabilities.",
    effect="footnote",
)
_UNRATED = NoteKind(
    "unrated", "{count} of {total} items have no human rating, so they only get a prediction."
)
_MAY_SHARE_A_SCALE = NoteKind(
    "may_share_a_scale",
    "If the judge's scores are also on the scale {scale}, add --option judge_scale={scale} for mae "
    "and bias.",
)
_DIMENSIONS = NoteKind(
    "mean_of_dimensions",
    "The figures are means over the dimensions {ids}. If those columns are raters, name them with "
    "the option `raters`, and not `human`.",
)


def dimension_count(doc: Doc) -> int:
    return len(doc["tellback"]["dimensions"])


@reading
def rating(reply: str, doc: Doc) -> float | None:
    if doc["tellback"]["is_given"]:
        return float(reply) if reply else None
    lowest, highest = doc["tellback"]["judge_scale"]
    return read_rating(reply, lowest, highest)


def outcome(doc: Doc, ratings: Sequence[float | None]) -> Outcome:
    setup, judged = Setup.of(doc), [x for x in ratings if x is not None]
    is_parsed, with_errors = len(judged) == len(ratings), setup.largest_error is not None
    is_scored = is_parsed and doc["target"] is not None and "is_train" not in doc
    human = setup.row(doc["target"]) if is_scored else []
    marks: Outcome = {
        "picked": setup.scores(judged) if is_parsed else None,
        "unparsed": int(not is_parsed),
        "n_scored": int(is_scored),
    }
    overall = (to_rating(judged), to_rating(human)) if is_scored else None
    marks |= build_agreement_outcome(overall, with_errors=with_errors)
    for place, suffix in enumerate(_suffixes(setup)):
        pair = (judged[place], human[place]) if is_scored else None
        marks |= build_agreement_outcome(pair, suffix, with_errors=with_errors)
    return marks


def _suffixes(setup: Setup) -> list[str]:
    return [f"_{name}" for name in setup.dimensions] if setup.dimensions[1:] else []


def metrics(docs: Sequence[Doc]) -> list[Metric]:
    setup = Setup.of(docs[0])
    overall, *dimensions = (
        build_agreement_metrics(suffix, list(CORRELATIONS), setup.largest_error)
        for suffix in ["", *_suffixes(setup)]
    )
    counts = [share("unparsed", False), Metric("n_scored", COUNT, higher_is_better=None)]
    return [*overall, *counts, *(metric for listed in dimensions for metric in listed)]


def _kinds(scored: Scored) -> list[str]:
    return [name for name in (*CORRELATIONS, "mae", "bias") if name in scored.metrics]


def columns(scored: Scored) -> list[str]:
    suffixes = _suffixes(Setup.of(scored.docs[0]))
    return [*_kinds(scored)[1:], *(f"spearman{suffix}" for suffix in suffixes)]


def tables(scored: Scored) -> list[Table]:
    names = _kinds(scored)
    by_dimension = Table(
        title="By dimension",
        columns=["dimension", *names],
        rows=[
            [suffix[1:], *(scored.value(name + suffix) for name in names)]
            for suffix in _suffixes(Setup.of(scored.docs[0]))
        ],
    )
    return [
        by_dimension,
        *(scored.group_table(group, names) for group in scored.groups),
        *([several.table()] if (several := raters.Raters.of(scored)) else []),
    ]


def remarks(scored: Scored) -> list[Note]:
    setup, total, notes = Setup.of(scored.docs[0]), len(scored.docs), list[Note]()
    if not setup.is_given:
        read = [
            name
            for name, each in scored.replies.items()
            if any(reply.mean is None and not reply.is_mean for reply in each)
        ]
        notes.append(kinds.READ_RATINGS(read, total=total) if read else _MEANS())
    elif setup.scale and not setup.judge_scale:
        lowest, highest = setup.scale
        scores = [x for each in scored.readings() for x in each if x is not None]
        fills_it = scores and max(scores) - min(scores) > (highest - lowest) / 2
        if fills_it and lowest <= min(scores) and max(scores) <= highest:
            notes.append(_MAY_SHARE_A_SCALE(scale=f"{lowest:g}-{highest:g}"))
    if setup.dimensions[1:] and any(doc["target"] for doc in scored.docs):
        notes.append(_DIMENSIONS(list(setup.dimensions)))
    if count := sum(doc["target"] is None for doc in scored.docs):
        notes.append(_UNRATED(count=count, total=total))
    return notes


def findings(run: TaskRun) -> Findings:
    found = replace(
        calibration.load_findings(run), main_tables=[report.disagreement_table(run.scored)]
    )
    if (several := raters.Raters.of(run.scored)) is None:
        return found
    rater, judge = several.observed()
    return replace(
        found,
        systems={**found.systems, raters.AS_A_RATER: judge},
        controls={raters.RATER: rater, **found.controls},
        verdict=f"{raters.verdict(run.name, rater, judge)} {found.verdict}".strip(),
        footnotes=[raters.FOOTNOTE],
    )


def outputs(scored: Scored) -> dict[str, str]:
    names = Setup.of(scored.docs[0]).dimensions
    rows = ([doc["id"], *each] for doc, each in zip(scored.docs, scored.readings(), strict=True))
    return {"predictions.csv": to_csv([["id", *(f"judge_{name}" for name in names)], *rows])}


def judges_in(options: RatingsOptions) -> dict[str, dict[str, object]]:
    return {name: {"judge": [name]} for name in options.judge}


BENCHMARK = Benchmark(
    name="ratings",
    tasks=["ratings"],
    tables=tables,
    columns=columns,
    summary=[*CORRELATIONS, "mae", "bias", "unparsed", "n_scored"],
    remarks=remarks,
    read_native=data.given_scores,
    systems_in=judges_in,
    outputs=outputs,
    figures=report.figures,
    findings=findings,
    follow_up=calibration.plan_calibration,
    domains=[],
    items=ItemView(
        question=lambda doc: doc.get("prompt", ""),
        spell=report.spell,
        verdicts=report.verdicts,
        order="The items are in order of how far checkpoint A ranks them from where the people do.",
    ),
)
