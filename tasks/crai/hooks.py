"""The functions that CRAI's YAML files name, and its `Benchmark`."""

import json
from collections.abc import Sequence
from pathlib import Path

from tellback.judging.agreement import build_agreement_metrics, build_agreement_outcome
from tellback.results.notes import Note, NoteKind
from tellback.results.scored import Replies, Scored
from tellback.tasks.benchmark import Benchmark, ItemView, Section
from tellback.tasks.crai import data, prompts, submission
from tellback.tasks.crai.calibration import command, fit
from tellback.tasks.crai.reading import read_rating, read_scores
from tellback.tasks.crai.scoring import DIMENSIONS, LARGEST_ERROR, NAMES, Scores, compute_composite
from tellback.tasks.crai.tables import (
    Judgements,
    collect_judgements,
    is_score_table,
    read_judgements,
    to_tsv,
)
from tellback.tasks.definition import reading
from tellback.tasks.documents import Doc, Documents
from tellback.tasks.metrics import Metric, Outcome, share
from tellback.utils import plots, stats
from tellback.utils.render.tables import Table
from tellback.utils.stats import COUNT

_NO_GOLD = NoteKind(
    "no_gold", "This split has no gold_human.tsv: there are predictions, and no metrics."
)
_MAX_PLOTTED_JUDGES = 3  # each takes two of the seven colours


def build_documents(options: data.CraiOptions, inputs: bool) -> Documents:
    """Builds a document for each generated image to judge, with any human scores as target."""
    folder = data.find_split_folder(options.data, options.split)
    rubric = prompts.load_rubric(options)
    docs = Documents([])
    for triple in data.load_triples(folder, options=options):
        doc: Doc = {
            "id": triple.id,
            "cluster": triple.image_id,
            "groups": {k: v for k, v in triple.labels.items() if k in ("version", "category")},
            "split": options.split,
            "caption": triple.caption,
            "target": triple.gold,
        }
        if options.expected:
            doc["expected"] = True
        if inputs:
            doc["inputs"] = {"images": data.find_image_pair(folder, triple), "rubric": rubric}
        docs.append(doc)
    docs.domains = {doc["cluster"]: doc["groups"].get("category", "") for doc in docs}
    return docs


@reading
def parse_json_scores(reply: str, _: Doc) -> Scores | None:
    return read_scores(reply)


@reading
def parse_dimension_rating(reply: str, doc: Doc) -> float | None:
    """Parses one dimension's rating from 0 to 4 as a score from 0 to 1, or returns None."""
    return read_rating(reply, whole=not doc.get("expected"))


def score_json_reply(doc: Doc, readings: Sequence[Scores | None]) -> Outcome:
    """Compares the five scores of a judge's one JSON reply with the human scores."""
    return _score_against_gold(doc["target"], readings[0])


def score_dimension_ratings(doc: Doc, ratings: Sequence[float | None]) -> Outcome:
    """Compares a judge's ratings, one reply for each dimension, with the human scores."""
    scores = {name: x for name, x in zip(DIMENSIONS, ratings, strict=False) if x is not None}
    return _score_against_gold(doc["target"], scores if len(scores) == len(DIMENSIONS) else None)


def _score_against_gold(gold: Scores | None, scores: Scores | None) -> Outcome:
    """Returns an item's (judge, human) pairs and errors, for the composite and each dimension."""
    outcome: Outcome = {
        "picked": scores,
        "unparsed": int(scores is None),
        "n_scored": int(bool(scores and gold)),
    }
    judged = scores | {"composite": compute_composite(scores)} if scores else None
    for name in ("composite", *DIMENSIONS):
        suffix = "" if name == "composite" else f"_{name}"
        pair = (judged[name], gold[name]) if judged and gold else None
        outcome |= build_agreement_outcome(pair, suffix)
    return outcome


def build_metrics(_: Sequence[Doc]) -> list[Metric]:
    """Builds Spearman, MAE and bias, overall and by dimension, and counts of parsed replies."""
    metrics = [
        *build_agreement_metrics("", ["spearman"], LARGEST_ERROR),
        share("unparsed", higher_is_better=False),
        Metric("n_unparsed", COUNT, higher_is_better=False, source="unparsed"),
        Metric("n_scored", COUNT, higher_is_better=None),
    ]
    for name in DIMENSIONS:
        metrics += build_agreement_metrics(f"_{name}", ["spearman"], LARGEST_ERROR)
    return metrics


def build_tables(scored: Scored) -> list[Table]:
    """Builds the tables of agreement with the human scores, by dimension and by category."""
    if not scored.values["n_scored,flexible"]:
        return []
    statistics = ["spearman", "mae", "bias"]
    rows = [
        [name.upper(), *(scored.values[f"{statistic}_{name},flexible"] for statistic in statistics)]
        for name in DIMENSIONS
    ]
    return [
        Table(title="By dimension", columns=["dimension", *statistics], rows=rows),
        scored.group_table("category", statistics),
    ]


def build_notes(scored: Scored) -> list[Note]:
    """Returns a note if the split has no human scores."""
    return [_NO_GOLD()] if scored.docs[0]["target"] is None else []


def read_scores_as_replies(path: Path, _: Documents) -> Replies | None:
    """Reads a table of scores as the JSON replies that would give them, if the file is one."""
    if not is_score_table(path):
        return None
    return {name: [json.dumps(scores)] for name, scores in read_judgements(path).items()}


def build_output_files(scored: Scored) -> dict[str, str]:
    """Returns the text of predictions.tsv, the judge's scores, under that file name."""
    return {"predictions.tsv": to_tsv(collect_judgements(scored))}


def format_scores(scores: Scores) -> str:
    """Formats the composite and each dimension's score as one line of text."""
    all_scores = {"composite": compute_composite(scores)} | scores
    return ", ".join(f"{NAMES.get(name, name)} {score:.2f}" for name, score in all_scores.items())


def build_figures(section: Section) -> list[plots.Plot]:
    """Plots the judges against the humans. The scatter plot shows the private human scores, so it
    is drawn only where the report shows the data."""
    gold = {doc["id"]: doc["target"] for doc in section.runs[0].scored.docs if doc["target"]}
    series: dict[str, Judgements] = {}
    for run in section.featured[:_MAX_PLOTTED_JUDGES]:
        judge = section.labels[run.name]
        series[f"raw: {judge}"] = collect_judgements(run.scored)
        if run.findings.systems and (calibrated := run.record.file("calibrated")):
            series[f"calibrated: {judge}"] = read_judgements(calibrated)
    means, ranks, points = [], [], []
    for dimension in DIMENSIONS if gold else []:
        label = NAMES[dimension]
        for name, judged in series.items():
            pairs = [
                (s[dimension], gold[i][dimension]) for i, s in judged.items() if s and i in gold
            ]
            means.append({"label": label, "run": name, "value": stats.mean([p[0] for p in pairs])})
            ranks.append({"label": label, "run": name, "value": stats.spearman(pairs)})
            points += [{"dimension": label, "run": name, "x": human, "y": y} for y, human in pairs]
        human_mean = stats.mean([scores[dimension] for scores in gold.values()])
        means.append({"label": label, "run": "human", "value": human_mean})
    return [
        *plots.bars("Judge against human: mean score", means, "mean score"),
        *plots.bars("Judge against human: rank correlation", ranks, "Spearman correlation"),
        *plots.scatter(
            "Each item",
            points if section.shows_data else [],
            "human score",
            "judge's score",
            facet="dimension",
        ),
    ]


BENCHMARK = Benchmark(
    name="crai",
    tasks=["crai", "crai_dimensions"],
    keeps_splits_apart=True,
    tables=build_tables,
    remarks=build_notes,
    read_native=read_scores_as_replies,
    outputs=build_output_files,
    summary=["spearman", "mae", "bias", "unparsed", "n_scored"],
    export=submission.export_run,
    export_file=submission.export_table,
    figures=build_figures,
    chance=lambda _: 0.0,
    findings=command.load_findings,
    domains=[],
    clusters_are="reference images",
    items=ItemView(
        question=lambda doc: doc["caption"],
        spell=format_scores,
        picture_labels=["Reference photo", "Generated image"],
    ),
    follow_up=command.plan_calibration,
    preparatory_splits=[fit.TRAIN_SPLIT],
    is_private=True,
)
