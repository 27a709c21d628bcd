"""The functions that the YAML file of `ratings` names, and its `Benchmark`."""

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
from tellback.tasks.benchmark import Benchmark, Findings, ItemView, TaskRun
from tellback.tasks.definition import reading
from tellback.tasks.documents import Doc
from tellback.tasks.metrics import Metric, Outcome, share
from tellback.tasks.ratings import calibration, data, raters, report
from tellback.tasks.ratings.data import RatingSetup
from tellback.tasks.ratings.options import RatingsOptions
from tellback.utils.answers.ratings import parse_rating_on_scale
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


def count_dimensions(doc: Doc) -> int:
    return len(doc["tellback"]["dimensions"])


@reading
def parse_rating(reply: str, doc: Doc) -> float | None:
    """Parses a judge's reply as a rating on its scale, or a precomputed score as a number."""
    if doc["tellback"]["is_given"]:
        return float(reply) if reply else None
    lowest, highest = doc["tellback"]["judge_scale"]
    return parse_rating_on_scale(reply, lowest, highest)


def score_item(doc: Doc, ratings: Sequence[float | None]) -> Outcome:
    """Pairs an item's judge and human ratings for the metrics, overall and by dimension."""
    setup, judged = RatingSetup.from_doc(doc), [x for x in ratings if x is not None]
    is_parsed, with_errors = len(judged) == len(ratings), setup.largest_error is not None
    is_scored = is_parsed and doc["target"] is not None and "is_train" not in doc
    human = setup.scores_to_row(doc["target"]) if is_scored else []
    outcome: Outcome = {
        "picked": setup.row_to_scores(judged) if is_parsed else None,
        "unparsed": int(not is_parsed),
        "n_scored": int(is_scored),
    }
    overall = (to_rating(judged), to_rating(human)) if is_scored else None
    outcome |= build_agreement_outcome(overall, with_errors=with_errors)
    for index, suffix in enumerate(_list_dimension_suffixes(setup)):
        pair = (judged[index], human[index]) if is_scored else None
        outcome |= build_agreement_outcome(pair, suffix, with_errors=with_errors)
    return outcome


def _list_dimension_suffixes(setup: RatingSetup) -> list[str]:
    """Returns each dimension's suffix for metric names, or none if there is only one."""
    return [f"_{name}" for name in setup.dimensions] if len(setup.dimensions) > 1 else []


def build_metrics(docs: Sequence[Doc]) -> list[Metric]:
    """Builds the metrics of a judge's agreement with human ratings, overall and by dimension."""
    setup = RatingSetup.from_doc(docs[0])
    overall, *dimensions = (
        build_agreement_metrics(suffix, list(CORRELATIONS), setup.largest_error)
        for suffix in ["", *_list_dimension_suffixes(setup)]
    )
    counts = [share("unparsed", False), Metric("n_scored", COUNT, higher_is_better=None)]
    return [*overall, *counts, *(metric for group in dimensions for metric in group)]


def _list_statistics(scored: Scored) -> list[str]:
    """Returns the names of the run's overall agreement metrics: correlations, MAE and bias."""
    return [name for name in (*CORRELATIONS, "mae", "bias") if name in scored.metrics]


def list_table_columns(scored: Scored) -> list[str]:
    """Returns the metrics that the main table shows beside the headline."""
    suffixes = _list_dimension_suffixes(RatingSetup.from_doc(scored.docs[0]))
    return [*_list_statistics(scored)[1:], *(f"spearman{suffix}" for suffix in suffixes)]


def build_tables(scored: Scored) -> list[Table]:
    """Builds the agreement tables: by dimension, by group, and against individual raters."""
    names = _list_statistics(scored)
    by_dimension = Table(
        title="By dimension",
        columns=["dimension", *names],
        rows=[
            [suffix[1:], *(scored.value(name + suffix) for name in names)]
            for suffix in _list_dimension_suffixes(RatingSetup.from_doc(scored.docs[0]))
        ],
    )
    tables = [by_dimension, *(scored.group_table(group, names) for group in scored.groups)]
    if agreement := raters.RaterAgreement.from_scored(scored):
        tables.append(agreement.build_table())
    return tables


def build_notes(scored: Scored) -> list[Note]:
    """Returns notes on how ratings were read, on scales, on dimensions and on unrated items."""
    setup, total, notes = RatingSetup.from_doc(scored.docs[0]), len(scored.docs), list[Note]()
    if not setup.is_given:
        from_text = [
            name
            for name, replies in scored.replies.items()
            if any(reply.mean is None for reply in replies)
        ]
        notes.append(kinds.READ_RATINGS(from_text, total=total) if from_text else _MEANS())
    elif setup.scale and not setup.judge_scale:
        lowest, highest = setup.scale
        scores = [x for row in scored.readings() for x in row if x is not None]
        spans_scale = scores and max(scores) - min(scores) > (highest - lowest) / 2
        if spans_scale and lowest <= min(scores) and max(scores) <= highest:
            notes.append(_MAY_SHARE_A_SCALE(scale=f"{lowest:g}-{highest:g}"))
    if len(setup.dimensions) > 1 and any(doc["target"] for doc in scored.docs):
        notes.append(_DIMENSIONS(list(setup.dimensions)))
    if count := sum(doc["target"] is None for doc in scored.docs):
        notes.append(_UNRATED(count=count, total=total))
    return notes


def build_findings(run: TaskRun) -> Findings:
    """Returns the calibration's findings, and the judge against one rater if there are several."""
    disagreements = report.build_disagreement_table(run.scored)
    calibrated = replace(calibration.load_findings(run), main_tables=[disagreements])
    if (agreement := raters.RaterAgreement.from_scored(run.scored)) is None:
        return calibrated
    rater, judge = agreement.observe()
    return replace(
        calibrated,
        systems={**calibrated.systems, raters.AS_A_RATER: judge},
        controls={raters.RATER: rater, **calibrated.controls},
        verdict=f"{raters.write_verdict(run.name, rater, judge)} {calibrated.verdict}".strip(),
        footnotes=[raters.FOOTNOTE],
    )


def build_output_files(scored: Scored) -> dict[str, str]:
    """Returns the text of predictions.csv, the judge's ratings, under that file name."""
    names = RatingSetup.from_doc(scored.docs[0]).dimensions
    rows = ([doc["id"], *row] for doc, row in zip(scored.docs, scored.readings(), strict=True))
    return {"predictions.csv": to_csv([["id", *(f"judge_{name}" for name in names)], *rows])}


def split_options_by_judge(options: RatingsOptions) -> dict[str, dict[str, object]]:
    """Returns, for each judge that the options name, the override that selects it alone."""
    return {name: {"judge": [name]} for name in options.judge}


BENCHMARK = Benchmark(
    name="ratings",
    tasks=["ratings"],
    tables=build_tables,
    columns=list_table_columns,
    summary=[*CORRELATIONS, "mae", "bias", "unparsed", "n_scored"],
    remarks=build_notes,
    read_native=data.read_judge_scores,
    systems_in=split_options_by_judge,
    outputs=build_output_files,
    figures=report.build_figures,
    findings=build_findings,
    follow_up=calibration.plan_calibration,
    domains=[],
    items=ItemView(
        question=lambda doc: doc.get("prompt", ""),
        spell=report.format_scores,
        verdicts=report.label_items,
        order="The items are in order of how far checkpoint A ranks them from where the people do.",
    ),
)
