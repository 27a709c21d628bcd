"""Scores with intervals, and paired differences between runs."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from more_itertools import flatten, map_reduce

from tellback.analysis.comparison_records import (
    Comparison,
    GroupPair,
    Heading,
    Pair,
    RunScore,
    group_tables,
    tables_of,
)
from tellback.analysis.gaps import Losses, gap, gap_table
from tellback.analysis.mismatches import check_alike
from tellback.analysis.notes import RunNote
from tellback.analysis.scoreboard.build import scoreboard
from tellback.analysis.units import Units, p_text
from tellback.results.notes import noted
from tellback.results.task_run import TaskRun
from tellback.tasks.metrics import SHARE
from tellback.utils.errors import InputError
from tellback.utils.stats.intervals import Difference


def no_comparison() -> Comparison:
    return Comparison(
        table=None,
        scores=[],
        pairs=[],
        groups=[],
        gaps=[],
        tables=[],
        **noted(),
        verdict="",
        files={},
    )


def line_ups(runs: Sequence[TaskRun]) -> list[list[TaskRun]]:
    """The runs to set against each other: of one task if possible, else of one benchmark."""
    found: list[list[TaskRun]] = []
    for own in map_reduce(runs, lambda run: run.comparison_key).values():
        alike = [same for same in map_reduce(own, lambda run: run.kind).values() if len(same) > 1]
        names = {run.name for run in own}
        left_out = names - {run.name for same in alike for run in same}
        found += [own] if left_out and len(names) == len(own) > 1 else alike
    return found


def compare(
    runs: Sequence[TaskRun], *, allow_different: bool, vary: str | None = None
) -> Comparison:
    """In each pair, a is the one that comes first in `runs`."""
    compared, verdicts, across_tasks, notes = no_comparison(), [], [], []
    for own in line_ups(runs):
        is_mixed = len({run.kind for run in own}) > 1  # the table checks only within a column
        mismatches = check_alike(own, allow_different=allow_different) if is_mixed else []
        notes += [RunNote(note, own[0].task) for note in mismatches]
        said = _add(compared, own)
        verdicts += said
        across_tasks += said if is_mixed else []
    board = scoreboard(runs, allow_different=allow_different, vary=vary, further=notes)
    board["verdict"] = "\n".join([board["verdict"], *across_tasks])
    compared["table"] = board
    compared["notes"], compared["typed_notes"] = board["notes"][:], board["typed_notes"][:]
    compared["verdict"] = "\n".join(verdicts)
    return compared


def _add(compared: Comparison, runs: Sequence[TaskRun]) -> list[str]:
    """Add one line-up, and return the verdict on each of its pairs."""
    pairs, filter_name = list(combinations(runs, 2)), _common_filter(runs)
    observed = {run: run.scored.observed(filter_name) for run in runs}
    headings = {run: _heading(run, filter_name) for run in runs}
    differences = {(a, b): observed[b].minus(observed[a], len(pairs)) for a, b in pairs}
    scores = [
        RunScore(run=run.name, **headings[run], n=own.n, value=own.value, ci95=own.ci95)
        for run, own in ((run, observed[run].estimate) for run in runs)
    ]
    records = [_pair(a, b, headings[a], own) for (a, b), own in differences.items()]
    groups = list(by_group(pairs, len(pairs), filter_name))
    losses = [Losses(run, filter_name) for run in runs if Losses.exist_for(run)]
    gaps = [gap(a, b, len(pairs)) for a, b in combinations(losses, 2)]
    compared["scores"] += scores
    compared["pairs"] += records
    compared["groups"] += groups
    compared["gaps"] += gaps
    compared["tables"] += [
        *tables_of(scores, records),
        *group_tables(groups),
        *map(gap_table, gaps),
    ]
    return [_verdict(a, b, headings[a], own) for (a, b), own in differences.items()]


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
        title=" · ".join(filter(None, [run.benchmark.title(run.scored), run.level])),
        metric=f"{run.scored.metric.name},{filter_name}",
        higher_is_better=run.scored.metric.higher_is_better,
    )


def _pair(a: TaskRun, b: TaskRun, heading: Heading, difference: Difference) -> Pair:
    return Pair(
        a=a.name,
        b=b.name,
        **heading,
        n=difference.n,
        clusters=difference.clusters,
        diff=difference.value,
        ci95=difference.ci95,
        p=difference.p,
        p_uncorrected=difference.p_uncorrected,
        detectable=difference.detectable,
        too_small=difference.is_too_small,
    )


def by_group(
    pairs: Sequence[tuple[TaskRun, TaskRun]], tests: int, filter_name: str
) -> Iterator[GroupPair]:
    """`tests` is the number of all the pairs of their task."""
    parts = {
        run: {
            group: run.scored.observed(filter_name).by_label(group) for group in run.scored.groups
        }
        for run in set(flatten(pairs))
    }
    for a, b in pairs:
        heading = _heading(a, filter_name)
        for group, first in parts[a].items():
            second = parts[b].get(group, {})
            labels = [label for label in first if label in second]
            for label in labels if len(labels) > 1 else []:
                difference = second[label].minus(first[label], tests * len(labels))
                yield GroupPair(**_pair(a, b, heading, difference), group=group, label=label)


def _verdict(a: TaskRun, b: TaskRun, heading: Heading, difference: Difference) -> str:
    task, higher_is_better = heading["title"], heading["higher_is_better"]
    if difference.p is None or difference.value is None:
        return f"{task}: {a.name} and {b.name} cannot be tested on these items."
    if difference.is_clear:
        first, second = (b, a) if (difference.value > 0) != (higher_is_better is False) else (a, b)
        relation = "scores higher" if higher_is_better is None else "is better"
        return f"{task}: {first.name} {relation} than {second.name} ({p_text(difference.p)})."
    doubt = Units(a.scored.limits == SHARE).doubt(difference, a.benchmark.clusters_are)
    return f"{task}: no clear difference between {a.name} and {b.name}. {doubt}".strip()
