"""EncQA's figures and controls in a report."""

from bisect import bisect_left
from collections import Counter

from tellback.results.scored import Marked, Scored, estimate
from tellback.tasks.benchmark import Section, TaskRun
from tellback.tasks.documents import Doc
from tellback.tasks.encqa.data import ENCODINGS, TASKS, Answer
from tellback.utils import plots, stats

_SMAPE_EDGES = (0.05, 0.1, 0.25, 0.5, 1, 2)
_ORDER = {name: index for index, name in enumerate(TASKS + ENCODINGS)}


def spell(answer: Answer) -> str:
    return ", ".join(sorted(answer)) if isinstance(answer, list) else str(answer)


def chance(scored: Scored) -> float | None:
    def of(doc: Doc) -> float:
        count = len(doc["options"])
        return 1 / (2**count - 1 if doc["answer_type"] == "set" else count) if count else 0.0

    return stats.mean(list(map(of, scored.docs)))


def _on_the_same_charts(section: Section, task: str) -> list[TaskRun]:
    items = section.runs[0].scored.items_digest
    return [r for r in section.everything if r.task == task and r.scored.items_digest == items]


def figures(section: Section) -> list[plots.Plot]:
    spread, outliers, sizes = [], [], []
    for run in section.featured:
        name, scored = section.labels[run.name], run.scored
        errors = [o["smape"] for _, o in scored.marked() if o["smape"] is not None]
        counts = Counter(bisect_left(_SMAPE_EDGES[:-1], error) for error in errors)
        for index, edge in enumerate(_SMAPE_EDGES if errors else []):
            label = f"{(0, *_SMAPE_EDGES)[index]} to {edge}"
            spread.append({"label": label, "run": name, "value": counts[index] / len(errors)})
        for kind, part in scored.by_group("outlier").items():
            value, link = (
                estimate(scored.metrics["acc"], part)[0],
                plots.Link(run.name, {"outlier": kind}),
            )
            outliers.append({"label": f"{kind} outlier", "run": name, "value": value, "link": link})
    for run in section.runs:
        if run.record.model and (parameters := run.record.model.parameters):
            name, link = section.labels[run.name], plots.Link(run.name)
            sizes.append(
                {"run": name, "x": parameters / 1e9, "y": run.scored.value("acc"), "link": link}
            )
    of_one_size = len(sizes) > 1 and len({size["x"] for size in sizes}) == 1
    return [
        *(plot for run in section.runs for plot in _heat_map(run)),
        *plots.bars("Spread of sMAPE", spread, "share of parsed numeric replies", percent=True),
        *plots.bars("Small and large outliers", outliers, "accuracy", percent=True),
        *(_direct_against_reasoning(section) if section.runs[0].task == "encqa_cot" else []),
        *plots.scatter(
            "Score against model size",
            [] if of_one_size else sizes,
            "billion parameters",
            "accuracy",
            log_x=True,
            percent=True,
        ),
    ]


def _heat_map(run: TaskRun) -> list[plots.Plot]:
    def sides(part: list[Marked]) -> dict[str, str]:
        return {side: part[0][0]["groups"][side] for side in ("task", "encoding")}

    parts = run.scored.by_group("cell").values()
    cells = [
        {side: label.replace("_", " ") for side, label in sides(part).items()}
        | {"value": estimate(run.scored.metrics["acc"], part)[0], "n": len(part)}
        | {"link": plots.Link(run.name, sides(part)), "tip": " × ".join(sides(part).values())}
        for part in sorted(
            parts, key=lambda cell: [_ORDER.get(x, 99) for x in sides(cell).values()]
        )
    ]
    title = "Accuracy by task × encoding"
    return plots.heat_map(title, cells, "encoding", "task", measure="accuracy", run=run.name)


def _direct_against_reasoning(section: Section) -> list[plots.Plot]:
    direct, rows = {run.name: run for run in _on_the_same_charts(section, "encqa")}, []
    for reasoning in section.runs if direct else []:
        others = [direct[reasoning.name]] if reasoning.name in direct else []
        for run in [*(others or direct.values()), reasoning]:
            score, prompting = (
                run.scored.score("flexible"),
                "chain of thought" if run is reasoning else "direct",
            )
            label = f"{section.labels[run.name]}, {prompting}"
            rows.append(plots.interval_row(label, prompting, score.value, score.ci95))
    title = "Direct against chain of thought"
    return plots.intervals(title, rows, "accuracy, read flexibly", (0, 1))
