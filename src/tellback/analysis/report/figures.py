"""Which plots each benchmark gets, and the numbers behind them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import Any

from more_itertools import map_reduce

from tellback.analysis.comparison import score_record
from tellback.analysis.finished import Finished
from tellback.tasks.crai.scoring import DIMENSIONS
from tellback.tasks.crai.tables import Judgements, read_judgements
from tellback.tasks.documents import Doc
from tellback.tasks.encqa.data import ENCODINGS, TASKS
from tellback.tasks.metrics import Outcome
from tellback.tasks.scored import estimate
from tellback.utils import plots, stats
from tellback.utils.plots import Plot
from tellback.utils.text import read_json

_SMAPE_EDGES = (0.05, 0.1, 0.25, 0.5, 1, 2)


def verdict(outcome: Outcome) -> str:
    if outcome.get("acc") or outcome.get("fidelity"):
        return "correct"
    if outcome["unparsed"]:
        return "unparsed"
    return (
        "cannot answer"
        if outcome.get("cannot")
        else "wrong"
        if "n_scored" not in outcome
        else "rated"
    )


def headline(results: Sequence[Finished], controls: dict[str, float | None]) -> list[Plot]:
    records = [score_record(result) for result in results]
    rows = [_interval_row(record["run"], record, record["run"]) for record in records]
    rows += [{"label": name, "value": value} for name, value in controls.items()]
    lowest = -1 if results[0].benchmark.name == "crai" else 0
    return plots.intervals(
        "Scores with 95% intervals, and controls", rows, records[0]["metric"], lowest
    )


def _interval_row(label: str, record: dict[str, Any], run: str) -> dict[str, Any]:
    low, high = record["ci95"] or (None, None)
    return {"label": label, "run": run, "value": record["value"], "low": low, "high": high}


def controls(
    results: Sequence[Finished], everything: Sequence[Finished]
) -> dict[str, float | None]:
    """Chance, and whatever blind or version-only score the runs' folders hold for these items."""
    scored = results[0].scored
    found = {"chance": stats.mean([_chance(results[0], doc) for doc in scored.docs])}
    for result in results:
        audit = result.samples.with_name("audit_questions.json")
        if audit.is_file() and (audited := read_json(audit))["items"] == result.scored.items_digest:
            found["blind reader, made to guess"] = audited["scores"]["blind"]["value"]
        if calibration := result.sibling("calibration"):
            fitted = read_json(calibration)
            found[f"{fitted['covariate']} only"] = fitted["systems"]["version_only"]["spearman"]
    for other in everything:
        is_control = other.task == "encqa_blind" != results[0].task
        if is_control and other.scored.items_digest == scored.items_digest:
            found[f"blind: {other.name}"] = score_record(other, scored.task.headline[1])["value"]
    return found


def _chance(result: Finished, doc: Doc) -> float:
    if result.benchmark.caption_task:
        task, letters = result.scored.task, [chr(ord("A") + i) for i in range(len(doc["options"]))]
        return stats.mean([task.outcome(doc, [x])[task.headline[0]] for x in letters]) or 0.0
    count = len(doc.get("options", []))
    return 0.0 if not count else 1 / (2**count - 1 if doc["answer_type"] == "set" else count)


def for_captions(results: Sequence[Finished]) -> list[Plot]:
    drawn, points = [], []
    for result in results:
        counts = Counter((d["groups"]["category"], verdict(o)) for d, o in result.scored.marked())
        rows = [{"label": c, "verdict": v, "count": n} for (c, v), n in sorted(counts.items())]
        drawn += plots.verdict_shares(f"By category: {result.name}", rows)
        metric = result.scored.metrics[result.scored.task.headline[0]]
        for marked in map_reduce(result.scored.marked(), lambda pair: pair[0]["cluster"]).values():
            words = len(marked[0][0]["inputs"]["caption"].split())
            points.append({"run": result.name, "x": words, "y": estimate(metric, marked)[0]})
    return drawn + plots.scatter("Score against caption length", points, "words", "score")


def for_charts(results: Sequence[Finished], everything: Sequence[Finished]) -> list[Plot]:
    drawn: list[Plot] = []
    spread, outliers, sizes = [], [], []
    order = {name: index for index, name in enumerate(TASKS + ENCODINGS)}
    for result in results:
        scored, accuracy = result.scored, result.scored.metrics["acc"]
        cells = [
            p[0][0]["groups"] | {"value": estimate(accuracy, p)[0]}
            for p in scored.by_group("cell").values()
        ]
        cells.sort(key=lambda cell: (order.get(cell["task"], 99), order.get(cell["encoding"], 99)))
        drawn += plots.heat_map(f"Accuracy by task × encoding: {result.name}", cells)
        errors = [o["smape"] for _, o in scored.marked() if o["smape"] is not None]
        counts = Counter(bisect_left(_SMAPE_EDGES[:-1], error) for error in errors)
        for index, edge in enumerate(_SMAPE_EDGES if errors else []):
            label = f"{(0, *_SMAPE_EDGES)[index]} to {edge}"
            spread.append(
                {"label": label, "run": result.name, "value": counts[index] / len(errors)}
            )
        for kind, part in scored.by_group("outlier").items():
            outliers.append(
                {
                    "label": f"{kind} outlier",
                    "run": result.name,
                    "value": estimate(accuracy, part)[0],
                }
            )
        if parameters := result.entry.get("model", {}).get("parameters"):
            sizes.append(
                {"run": result.name, "x": parameters / 1e9, "y": score_record(result)["value"]}
            )
    drawn += plots.bars("Spread of sMAPE", spread, "share of parsed numeric replies")
    drawn += plots.bars("Small and large outliers", outliers, "accuracy")
    if results[0].task == "encqa_cot":
        drawn += _direct_against_reasoning(results, everything)
    return drawn + plots.scatter(
        "Score against model size", sizes, "billion parameters", "accuracy", log_x=True
    )


def _direct_against_reasoning(
    results: Sequence[Finished], everything: Sequence[Finished]
) -> list[Plot]:
    items = results[0].scored.items_digest
    direct = [r for r in everything if r.task == "encqa" and r.scored.items_digest == items]
    labels = {"encqa": "direct", "encqa_cot": "chain of thought"}
    rows = [
        _interval_row(
            f"{labels[result.task]}: {result.name}", score_record(result, "flexible"), result.name
        )
        for result in sorted([*direct, *results], key=lambda result: result.name)
    ]
    return plots.intervals(
        "Direct against chain of thought", rows if direct else [], "acc,flexible"
    )


def for_judges(results: Sequence[Finished], *, with_gold: bool) -> list[Plot]:
    """Without `with_gold` only aggregates are drawn, since a scatter plot would show the labels."""
    gold = {doc["id"]: doc["target"] for doc in results[0].scored.docs if doc["target"]}
    series: dict[str, Judgements] = {}
    for result in results:
        series[f"raw: {result.name}"] = {d["id"]: o["picked"] for d, o in result.scored.marked()}
        if calibrated := result.sibling("calibrated"):
            series[f"calibrated: {result.name}"] = read_judgements(calibrated)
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
            "Each item", points if with_gold else [], "human", "judge", facet="dimension"
        ),
    ]
