"""CRAI's figures and controls in a report."""

from tellback.tasks.benchmark import Section
from tellback.tasks.crai.calibration.calibrator import CONTROL
from tellback.tasks.crai.scoring import DIMENSIONS, Scores
from tellback.tasks.crai.tables import Judgements, read_judgements
from tellback.utils import plots, stats
from tellback.utils.text import read_json


def spell(scores: Scores) -> str:
    return ", ".join(f"{name.upper()} {score:.2f}" for name, score in scores.items())


def controls(section: Section) -> dict[str, float | None]:
    fits = map(read_json, filter(None, (run.output.file("calibration") for run in section.runs)))
    return {f"{fit['covariate']} only": fit["systems"][CONTROL]["spearman"] for fit in fits}


def figures(section: Section) -> list[plots.Plot]:
    """The scatter plot shows the human labels, so it is drawn only with the private data."""
    gold = {doc["id"]: doc["target"] for doc in section.runs[0].scored.docs if doc["target"]}
    series: dict[str, Judgements] = {}
    for run in section.runs:
        series[f"raw: {run.name}"] = {d["id"]: o["picked"] for d, o in run.scored.marked()}
        if calibrated := run.output.file("calibrated"):
            series[f"calibrated: {run.name}"] = read_judgements(calibrated)
    means, ranks, points = [], [], []
    for dimension in DIMENSIONS if gold else []:
        label = dimension.upper()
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
        *plots.bars("Judge against human: mean score", means, "mean"),
        *plots.bars("Judge against human: rank correlation", ranks, "Spearman"),
        *plots.scatter(
            "Each item", points if section.shows_data else [], "human", "judge", facet="dimension"
        ),
    ]
