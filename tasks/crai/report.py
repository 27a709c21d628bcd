"""CRAI's figures in a report."""

from tellback.tasks.benchmark import Section
from tellback.tasks.crai.scoring import DIMENSIONS, NAMES, Scores, composite
from tellback.tasks.crai.tables import Judgements, read_judgements
from tellback.utils import plots, stats

_MOST_JUDGES = 3  # each takes two of the seven colours


def spell(scores: Scores) -> str:
    whole = {"composite": composite(scores)} | scores
    return ", ".join(f"{NAMES.get(name, name)} {score:.2f}" for name, score in whole.items())


def figures(section: Section) -> list[plots.Plot]:
    """The scatter plot shows the human labels, so it is drawn only with the private data."""
    gold = {doc["id"]: doc["target"] for doc in section.runs[0].scored.docs if doc["target"]}
    series: dict[str, Judgements] = {}
    for run in section.featured[:_MOST_JUDGES]:
        judge = section.labels[run.name]
        series[f"raw: {judge}"] = {d["id"]: o["picked"] for d, o in run.scored.marked()}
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
