"""Scores with intervals, and paired differences between runs."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from operator import itemgetter
from typing import Any, TypedDict

from more_itertools import map_reduce

from tellback.analysis.mismatches import mismatches
from tellback.tasks.documents import Doc
from tellback.tasks.metrics import direction
from tellback.tasks.task_run import TaskRun
from tellback.utils import inference
from tellback.utils.errors import InputError
from tellback.utils.resampling import TRUSTED_CLUSTERS
from tellback.utils.tables import Printable, Table, bracketed

Paired = Sequence[tuple[Doc, tuple[Any, Any]]]  # a document, and what each run observed on it


class Heading(TypedDict):
    benchmark: str
    task: str
    title: str
    metric: str
    higher_is_better: bool | None


class RunScore(Heading):
    run: str
    n: int
    value: float | None
    ci95: list[float] | None


class Pair(Heading):
    a: str
    b: str
    n: int
    clusters: int
    diff: float | None
    ci95: list[float] | None
    p: float | None
    p_uncorrected: float | None
    detectable: float | None


class GroupPair(Pair):
    group: str
    label: str


class Comparison(Printable):
    scores: list[RunScore]
    pairs: list[Pair]
    groups: list[GroupPair]
    verdict: str


def no_comparison() -> Comparison:
    return Comparison(scores=[], pairs=[], groups=[], tables=[], notes=[], verdict="", files={})


def _line_ups(runs: Sequence[Sequence[TaskRun]]) -> list[list[TaskRun]]:
    """The runs to set against each other: of one task if possible, else of one benchmark."""
    found: list[list[TaskRun]] = []
    for own in map_reduce((t for run in runs for t in run), lambda t: t.benchmark.family).values():
        alike = [same for same in map_reduce(own, lambda run: run.kind).values() if len(same) > 1]
        names = {run.name for run in own}
        left_out = names - {run.name for same in alike for run in same}
        found += [own] if left_out and len(names) == len(own) > 1 else alike
    return found


def compare(runs: Sequence[Sequence[TaskRun]], *, allow_different: bool) -> Comparison:
    if not (lined_up := _line_ups(runs)):
        raise InputError("No two of these runs share a benchmark. Give runs of the same one.")
    compared = no_comparison()
    for own in lined_up:
        pairs = list(combinations(own, 2))
        compared["notes"] += [n for a, b in pairs for n in _check(a, b, allow_different)]
        filter_name = _common_filter(own)
        scores = [_score(run, filter_name) for run in own]
        records = [
            _pair(a, b, filter_name, _paired(a, b, filter_name), len(pairs)) for a, b in pairs
        ]
        groups = [record for a, b in pairs for record in _by_group(a, b, filter_name, len(pairs))]
        compared["scores"] += scores
        compared["pairs"] += records
        compared["groups"] += groups
        compared["tables"] += _tables(scores, records, groups)
        whose = map_reduce(
            ((n, run.name) for run in own for n in run.warnings), itemgetter(0), itemgetter(1)
        )
        compared["notes"] += [f"{note} ({', '.join(names)})" for note, names in whose.items()]
        if (fewest := min(record["clusters"] for record in records)) < TRUSTED_CLUSTERS:
            compared["notes"].append(
                f"{own[0].task}: with {fewest} independent images or clips, intervals and "
                "p-values are rough."
            )
        if any(s["ci95"] and s["ci95"][0] == s["ci95"][1] for s in [*scores, *records]):
            compared["notes"].append(
                f"{own[0].task}: an interval has no width because every cluster gave the same "
                "value and the metric has no bounds. Other items could still give other values."
            )
    compared["verdict"] = "\n".join(map(_verdict, compared["pairs"]))
    return compared


def _check(a: TaskRun, b: TaskRun, allow_different: bool) -> list[str]:
    if not (found := mismatches(a, b)):
        return []
    summary = f"{a.name} and {b.name} differ in {'; '.join(found)}."
    if not allow_different:
        raise InputError(f"{summary} Run them alike, or add --allow_different.")
    return [f"WARNING: {summary} Their difference is not the models' alone."]


def _common_filter(runs: Sequence[TaskRun]) -> str:
    """Where tasks differ, one's headline filter may fail the other's replies by design."""
    metric, headline_filter = runs[0].scored.headline
    preferred = ["flexible"] * (len({run.task for run in runs}) > 1) + [headline_filter]
    for name in preferred:
        if all(name in r.scored.task.filters and r.scored.metric.name == metric for r in runs):
            return name
    raise InputError(
        f"{' and '.join(run.task for run in runs)} share no headline metric and filter, so they "
        "cannot be compared."
    )


def _heading(run: TaskRun, filter_name: str) -> Heading:
    return Heading(
        benchmark=run.benchmark.name,
        task=run.benchmark.qualified_name(run.scored),
        title=run.benchmark.title(run.scored),
        metric=f"{run.scored.metric.name},{filter_name}",
        higher_is_better=run.scored.metric.higher_is_better,
    )


def _score(run: TaskRun, filter_name: str) -> RunScore:
    score, heading = run.scored.score(filter_name), _heading(run, filter_name)
    return RunScore(run=run.name, **heading, n=score.n, value=score.value, ci95=score.ci95)


def _paired(a: TaskRun, b: TaskRun, filter_name: str) -> Paired:
    second = {doc["id"]: value for doc, value in b.scored.observed(filter_name)}
    first = a.scored.observed(filter_name)
    return [(doc, (value, second[doc["id"]])) for doc, value in first if doc["id"] in second]


def _pair(a: TaskRun, b: TaskRun, filter_name: str, paired: Paired, tests: int) -> Pair:
    clusters = [doc["cluster"] for doc, _ in paired]
    gap = inference.difference(a.scored.metric.estimator, [pair for _, pair in paired], clusters)
    widest = max(high - low for low, high in (a.scored.limits, b.scored.limits))
    return Pair(
        a=a.name,
        b=b.name,
        **_heading(a, filter_name),
        n=len(paired),
        clusters=gap.clusters,
        diff=gap.value,
        ci95=gap.interval(tests, (-widest, widest)),
        p=gap.p_value(tests),
        p_uncorrected=gap.p_value(),
        detectable=gap.detectable(tests),
    )


def _by_group(a: TaskRun, b: TaskRun, filter_name: str, pairs: int) -> Iterator[GroupPair]:
    paired = _paired(a, b, filter_name)
    for group in a.scored.groups:
        parts = map_reduce(paired, lambda item, group=group: item[0]["groups"].get(group))  # type: ignore[misc]
        labels = sorted(filter(None, parts))
        for label in labels if len(labels) > 1 else []:
            pair = _pair(a, b, filter_name, parts[label], pairs * len(labels))
            yield GroupPair(**pair, group=group, label=label)


def _tables(scores: list[RunScore], pairs: list[Pair], groups: list[GroupPair]) -> list[Table]:
    def figures(record: Pair) -> list[object]:
        return [record["n"], record["diff"], bracketed(record["ci95"]), record["p"]]

    subject, columns = f"{scores[0]['title']} {scores[0]['metric']}", ["n", "b − a", "95%", "p"]
    return [
        Table(
            title=subject + direction(scores[0]["higher_is_better"]),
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


def _verdict(pair: Pair) -> str:
    task, a, b = pair["title"], pair["a"], pair["b"]
    if pair["p"] is None or pair["diff"] is None:
        return f"{task}: {a} and {b} cannot be tested on these items."
    if pair["p"] < 0.05:
        first, second = (
            (b, a) if (pair["diff"] > 0) != (pair["higher_is_better"] is False) else (a, b)
        )
        relation = "scores higher" if pair["higher_is_better"] is None else "is better"
        return f"{task}: {first} {relation} than {second} (p = {pair['p']:.2g})."
    verdict = f"{task}: no clear difference between {a} and {b}."
    if least := pair["detectable"]:
        verdict += f" With these items, a difference under {least:.3f} could well be missed."
    return verdict
