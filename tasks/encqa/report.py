"""EncQA's figures and controls in a report."""

from bisect import bisect_left
from collections import Counter

from tellback.tasks.benchmark import Section
from tellback.tasks.documents import Doc
from tellback.tasks.encqa.data import ENCODINGS, TASKS, Answer
from tellback.tasks.scored import Scored, estimate
from tellback.tasks.task_run import TaskRun
from tellback.utils import plots, stats

_SMAPE_EDGES = (0.05, 0.1, 0.25, 0.5, 1, 2)
_ORDER = {name: index for index, name in enumerate(TASKS + ENCODINGS)}


def spell(answer: Answer) -> str:
    return ", ".join(answer) if isinstance(answer, list) else str(answer)


def chance(scored: Scored) -> float | None:
    def of(doc: Doc) -> float:
        count = len(doc["options"])
        return 1 / (2**count - 1 if doc["answer_type"] == "set" else count) if count else 0.0

    return stats.mean(list(map(of, scored.docs)))


def _on_the_same_charts(section: Section, task: str) -> list[TaskRun]:
    items = section.runs[0].scored.items_digest
    return [r for r in section.everything if r.task == task and r.scored.items_digest == items]


def controls(section: Section) -> dict[str, float | None]:
    first = section.runs[0]
    blind = _on_the_same_charts(section, "encqa_blind") if first.task != "encqa_blind" else []
    return {f"blind: {run.name}": run.scored.score(first.scored.headline[1]).value for run in blind}


def figures(section: Section) -> list[plots.Plot]:
    drawn, spread, outliers, sizes = [], [], [], []
    for run in section.runs:
        scored, accuracy, name = run.scored, run.scored.metrics["acc"], run.name
        cells = [
            part[0][0]["groups"] | {"value": estimate(accuracy, part)[0]}
            for part in scored.by_group("cell").values()
        ]
        cells.sort(key=lambda cell: [_ORDER.get(cell[side], 99) for side in ("task", "encoding")])
        drawn += plots.heat_map(f"Accuracy by task × encoding: {name}", cells, "encoding", "task")
        errors = [o["smape"] for _, o in scored.marked() if o["smape"] is not None]
        counts = Counter(bisect_left(_SMAPE_EDGES[:-1], error) for error in errors)
        for index, edge in enumerate(_SMAPE_EDGES if errors else []):
            label = f"{(0, *_SMAPE_EDGES)[index]} to {edge}"
            spread.append({"label": label, "run": name, "value": counts[index] / len(errors)})
        for kind, part in scored.by_group("outlier").items():
            value = estimate(accuracy, part)[0]
            outliers.append({"label": f"{kind} outlier", "run": name, "value": value})
        if run.entry.model and (parameters := run.entry.model.parameters):
            sizes.append({"run": name, "x": parameters / 1e9, "y": scored.value("acc")})
    return [
        *drawn,
        *plots.bars("Spread of sMAPE", spread, "share of parsed numeric replies"),
        *plots.bars("Small and large outliers", outliers, "accuracy"),
        *(_direct_against_reasoning(section) if section.runs[0].task == "encqa_cot" else []),
        *plots.scatter(
            "Score against model size", sizes, "billion parameters", "accuracy", log_x=True
        ),
    ]


def _direct_against_reasoning(section: Section) -> list[plots.Plot]:
    direct, rows = _on_the_same_charts(section, "encqa"), []
    for run in sorted([*direct, *section.runs], key=lambda run: run.name) if direct else []:
        score, way = run.scored.score("flexible"), "direct" if run in direct else "chain of thought"
        rows.append(plots.interval_row(f"{way}: {run.name}", run.name, score.value, score.ci95))
    return plots.intervals("Direct against chain of thought", rows, "acc,flexible", (0, 1))
