"""EncQA's figures and controls in a report."""

from bisect import bisect_left
from collections import Counter
from operator import itemgetter

from tellback.results.scored import Scored, estimate_metric
from tellback.tasks.benchmark import Section, TaskRun
from tellback.tasks.encqa.data import ENCODINGS, TASKS, Answer
from tellback.utils import plots, stats

_SMAPE_EDGES = (0.05, 0.1, 0.25, 0.5, 1, 2)
_ORDER = {name: index for index, name in enumerate(TASKS + ENCODINGS)}


def format_answer(answer: Answer) -> str:
    return ", ".join(sorted(answer)) if isinstance(answer, list) else str(answer)


def compute_chance(scored: Scored) -> float | None:
    """Returns the accuracy of random guesses, which is 0 on a numeric question."""
    chances = []
    for doc in scored.docs:
        count = len(doc["options"])
        answers = 2**count - 1 if doc["answer_type"] == "set" else count
        chances.append(1 / answers if answers else 0.0)
    return stats.mean(chances)


def build_figures(section: Section) -> list[plots.Plot]:
    """Builds EncQA's plots, such as accuracy heat maps, sMAPE histograms and score by size."""
    spread, outliers, sizes = [], [], []
    for run in section.featured:
        name, scored = section.labels[run.name], run.scored
        errors = [o["smape"] for _, o in scored.marked() if o["smape"] is not None]
        counts = Counter(bisect_left(_SMAPE_EDGES[:-1], error) for error in errors)
        for index, edge in enumerate(_SMAPE_EDGES if errors else []):
            label = f"{(0, *_SMAPE_EDGES)[index]} to {edge}"
            spread.append({"label": label, "run": name, "value": counts[index] / len(errors)})
        for kind, part in scored.by_group("outlier").items():
            value = estimate_metric(scored.metrics["acc"], part)[0]
            link = plots.Link(run.name, {"outlier": kind})
            outliers.append({"label": f"{kind} outlier", "run": name, "value": value, "link": link})
    for run in section.runs:
        if run.record.model and (parameters := run.record.model.parameters):
            name, link = section.labels[run.name], plots.Link(run.name)
            sizes.append(
                {"run": name, "x": parameters / 1e9, "y": run.scored.value("acc"), "link": link}
            )
    of_one_size = len(sizes) > 1 and len({size["x"] for size in sizes}) == 1
    return [
        *(plot for run in section.runs for plot in _plot_heat_map(run)),
        *plots.bars("Spread of sMAPE", spread, "share of parsed numeric replies", percent=True),
        *plots.bars("Small and large outliers", outliers, "accuracy", percent=True),
        *(_plot_direct_against_reasoning(section) if section.runs[0].task == "encqa_cot" else []),
        *plots.scatter(
            "Score against model size",
            [] if of_one_size else sizes,
            "billion parameters",
            "accuracy",
            log_x=True,
            percent=True,
        ),
    ]


def _plot_heat_map(run: TaskRun) -> list[plots.Plot]:
    """Plots a run's accuracy for each pair of task and visual encoding."""
    cells = []
    for part in run.scored.by_group("cell").values():
        groups = {name: part[0][0]["groups"][name] for name in ("task", "encoding")}
        cell = {name: label.replace("_", " ") for name, label in groups.items()}
        cell |= {"value": estimate_metric(run.scored.metrics["acc"], part)[0], "n": len(part)}
        cell |= {"link": plots.Link(run.name, groups), "tip": " × ".join(groups.values())}
        cells.append(([_ORDER.get(label, 99) for label in groups.values()], cell))
    rows = [cell for _, cell in sorted(cells, key=itemgetter(0))]
    title = "Accuracy by task × encoding"
    return plots.heat_map(title, rows, "encoding", "task", measure="accuracy", run=run.name)


def _plot_direct_against_reasoning(section: Section) -> list[plots.Plot]:
    """Plots each chain-of-thought run beside the direct runs on the same charts."""
    items, rows = section.runs[0].scored.items_digest, []
    all_direct = (run for run in section.everything if run.task == "encqa")
    direct = {run.name: run for run in all_direct if run.scored.items_digest == items}
    for reasoning in section.runs if direct else []:
        others = [direct[reasoning.name]] if reasoning.name in direct else direct.values()
        for run in [*others, reasoning]:
            score = run.scored.score("flexible")
            prompting = "chain of thought" if run is reasoning else "direct"
            label = f"{section.labels[run.name]}, {prompting}"
            rows.append(plots.interval_row(label, prompting, score.value, score.ci95))
    title = "Direct against chain of thought"
    return plots.intervals(title, rows, "accuracy, read flexibly", (0, 1))
