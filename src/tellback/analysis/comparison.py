"""Scores with intervals, and paired differences between runs."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

from more_itertools import map_reduce

from tellback.analysis.finished import Finished
from tellback.analysis.mismatches import differences
from tellback.tasks.documents import Doc
from tellback.tasks.scored import Table
from tellback.utils import inference, stats
from tellback.utils.errors import InputError
from tellback.utils.resampling import TRUSTED_CLUSTERS
from tellback.utils.tables import bracketed

Record = dict[str, Any]


def line_ups(runs: Sequence[Sequence[Finished]]) -> list[list[Finished]]:
    """The results to set against each other: of one task if possible, else of one benchmark."""
    found: list[list[Finished]] = []
    results = [result for run in runs for result in run]
    for own in map_reduce(results, lambda result: result.benchmark.name).values():
        alike = [same for same in map_reduce(own, lambda r: r.kind).values() if len(same) > 1]
        matched = {result.name for same in alike for result in same}
        left_out = {result.name for result in own} - matched
        one_each = len({result.name for result in own}) == len(own) > 1
        found += [own] if left_out and one_each else alike
    return found


def compare(runs: Sequence[Sequence[Finished]], *, allow_different: bool) -> Record:
    if not (lined_up := line_ups(runs)):
        raise InputError("No two of these runs share a benchmark. Give runs of the same one.")
    compared: Record = {"scores": [], "pairs": [], "groups": [], "tables": [], "notes": []}
    for results in lined_up:
        pairs = list(combinations(results, 2))
        compared["notes"] += [n for a, b in pairs for n in _check(a, b, allow_different)]
        # Where tasks differ, a headline filter may fail one of them by design.
        same_task = len({result.task for result in results}) == 1
        filter_name = results[0].scored.task.headline[1] if same_task else "flexible"
        scores = [score_record(result, filter_name) for result in results]
        records = [_pair(a, b, filter_name, len(pairs)) for a, b in pairs]
        groups = [record for a, b in pairs for record in _by_group(a, b, filter_name, len(pairs))]
        compared["scores"] += scores
        compared["pairs"] += records
        compared["groups"] += groups
        compared["tables"] += _tables(scores, records, groups)
        compared["notes"] += [note for result in results for note in result.scored.alarms()]
        if (fewest := min(record["clusters"] for record in records)) < TRUSTED_CLUSTERS:
            compared["notes"].append(
                f"{results[0].task}: with {fewest} independent images or clips, intervals and "
                "p-values are rough."
            )
    return compared | {"verdict": "\n".join(map(_verdict, compared["pairs"])), "files": {}}


def _check(a: Finished, b: Finished, allow_different: bool) -> list[str]:
    if not (found := differences(a, b)):
        return []
    summary = f"{a.name} and {b.name} differ in {'; '.join(found)}."
    if not allow_different:
        raise InputError(f"{summary} Run them alike, or add --allow_different.")
    return [f"WARNING: {summary} Their difference is not the models' alone."]


def _observed(result: Finished, filter_name: str) -> dict[str, tuple[Doc, Any]]:
    metric = result.scored.metrics[result.scored.task.headline[0]]
    observed = ((doc, metric.observe(doc, o)) for doc, o in result.scored.marked(filter_name))
    return {doc["id"]: (doc, value) for doc, value in observed if value is not None}


def _estimator(result: Finished) -> stats.Estimator:
    return result.scored.metrics[result.scored.task.headline[0]].estimator


def _heading(result: Finished, filter_name: str) -> Record:
    metric = f"{result.scored.task.headline[0]},{filter_name}"
    return {"benchmark": result.benchmark.name, "task": result.scored.title, "metric": metric}


def score_record(result: Finished, filter_name: str | None = None) -> Record:
    filter_name = filter_name or result.scored.task.headline[1]
    observed = list(_observed(result, filter_name).values())
    clusters = [doc["cluster"] for doc, _ in observed]
    estimate = inference.estimate(_estimator(result), [value for _, value in observed], clusters)
    lowest = 0 if _estimator(result) is stats.MEAN else -1
    return {"run": result.name, **_heading(result, filter_name), "n": len(observed)} | {
        "value": estimate.value,
        "ci95": estimate.interval(bounds=(float(lowest), 1.0)),
    }


def _shared(a: Finished, b: Finished, filter_name: str) -> list[tuple[Doc, tuple[Any, Any]]]:
    first, second = _observed(a, filter_name), _observed(b, filter_name)
    return [
        (doc, (value, second[name][1])) for name, (doc, value) in first.items() if name in second
    ]


def _difference(result: Finished, shared: Sequence[tuple[Doc, Any]], tests: int) -> Record:
    clusters = [doc["cluster"] for doc, _ in shared]
    gap = inference.difference(_estimator(result), [pair for _, pair in shared], clusters)
    widest = 1.0 if _estimator(result) is stats.MEAN else 2.0
    return {
        "n": len(shared),
        "clusters": gap.clusters,
        "diff": gap.value,
        "ci95": gap.interval(tests, (-widest, widest)),
        "p": gap.p_value(tests),
        "p_uncorrected": gap.p_value(),
        "detectable": gap.detectable(tests),
    }


def _pair(a: Finished, b: Finished, filter_name: str, tests: int) -> Record:
    figures = _difference(a, _shared(a, b, filter_name), tests)
    return {"a": a.name, "b": b.name} | _heading(a, filter_name) | figures


def _by_group(a: Finished, b: Finished, filter_name: str, pairs: int) -> Iterator[Record]:
    shared = _shared(a, b, filter_name)
    for group in dict.fromkeys(group for doc, _ in shared for group in doc["groups"]):
        parts = map_reduce(shared, lambda item, group=group: item[0]["groups"].get(group))  # type: ignore[misc]
        labels = sorted(filter(None, parts))
        for label in labels if len(labels) > 1 else []:
            names = {"a": a.name, "b": b.name, **_heading(a, filter_name), "group": group}
            yield names | {"label": label} | _difference(a, parts[label], pairs * len(labels))


def _tables(scores: list[Record], pairs: list[Record], groups: list[Record]) -> list[Table]:
    def figures(record: Record) -> list[Any]:
        return [record["n"], record["diff"], bracketed(record["ci95"]), record["p"]]

    subject, columns = f"{scores[0]['task']} {scores[0]['metric']}", ["n", "b − a", "95%", "p"]
    return [
        Table(
            title=subject,
            columns=["run", "n", "score", "95%"],
            rows=[[s["run"], s["n"], s["value"], bracketed(s["ci95"])] for s in scores],
        ),
        Table(
            title=f"{subject}: paired differences, corrected for {len(pairs)} pair(s)",
            columns=["a", "b", *columns, "detectable"],
            rows=[[pair["a"], pair["b"], *figures(pair), pair["detectable"]] for pair in pairs],
        ),
        *(
            Table(
                title=f"{subject} by {group}: a is {a}, b is {b}; corrected for pairs and rows",
                columns=[group, *columns],
                rows=[[record["label"], *figures(record)] for record in own],
            )
            for (a, b, group), own in map_reduce(
                groups, lambda r: (r["a"], r["b"], r["group"])
            ).items()
        ),
    ]


def _verdict(pair: Record) -> str:
    if pair["p"] is None:
        return f"{pair['task']}: {pair['a']} and {pair['b']} cannot be tested on these items."
    if pair["p"] < 0.05:
        better, worse = (pair["b"], pair["a"]) if pair["diff"] > 0 else (pair["a"], pair["b"])
        return f"{pair['task']}: {better} is better than {worse} (p = {pair['p']:.2g})."
    reach = f"; these items could detect {pair['detectable']:.3f}" if pair["detectable"] else ""
    return f"{pair['task']}: no clear difference between {pair['a']} and {pair['b']}{reach}."
