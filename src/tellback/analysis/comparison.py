"""Scores with intervals, and paired differences between runs.

Its records are what `tellback compare --json` prints, and its tables are made from them.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import TypedDict

from more_itertools import flatten, map_reduce

from tellback.analysis.baselines import find_submitted_system, get_ranked_scores
from tellback.analysis.columns import race_tests
from tellback.analysis.comparability import align_runs
from tellback.analysis.gaps import Gap, Losses, gap, gap_table
from tellback.analysis.notes import RunNote, footnotes_of
from tellback.analysis.scoreboard import Scoreboard, tabulate
from tellback.analysis.verdicts import (
    Sentence,
    Verdict,
    add_sentences,
    also_differing,
    pair_at_equal_length,
    pair_text,
    verdict_of,
)
from tellback.results.notes import Note, Printable, noted
from tellback.results.task_run import TaskRun
from tellback.tasks.metrics import direction
from tellback.utils.errors import InputError
from tellback.utils.render.cells import Interval, Unit, delta, number, p_value
from tellback.utils.render.tables import Table
from tellback.utils.stats.intervals import Difference

_FIGURES = ["n", "b − a", "95%", "p"]
_MOST_PAIRS, _MOST_GAPS = 6, 3  # for each task, without --verbose


class Subject(TypedDict):
    """What a score or a difference measures."""

    benchmark: str
    task: str
    title: str
    metric: str
    higher_is_better: bool | None
    unit: str  # in which tables show it: share, amount or plain
    measure: str  # the metric in words, with its filter where the task has several


class RunScore(Subject):
    run: str
    n: int
    value: float | None
    ci95: list[float] | None
    footnotes: list[str]
    stopped: bool  # a race stopped it on fewer items than the others have, so it is not ranked


class Pair(Subject):
    a: str
    b: str
    n: int
    clusters: int
    diff: float | None
    ci95: list[float] | None
    p: float | None
    p_uncorrected: float | None
    tests: int  # for which `p` and `ci95` are corrected
    detectable: float | None
    too_small: bool  # these items would miss any difference that the metric allows
    needed: int | None  # about how many clusters would settle a difference that is not clear


class GroupPair(Pair):
    group: str
    label: str


class Comparison(Printable, Verdict):
    """Its verdict has a sentence for each pair."""

    table: Scoreboard | None
    scores: list[RunScore]
    pairs: list[Pair]
    groups: list[GroupPair]
    gaps: list[Gap]


def no_comparison() -> Comparison:
    return Comparison(
        table=None,
        scores=[],
        pairs=[],
        groups=[],
        gaps=[],
        tables=[],
        **noted(),
        **verdict_of([]),
        files={},
    )


def compare(
    runs: Sequence[TaskRun],
    *,
    allow_different: bool,
    vary: str | None = None,
    metric: str | None = None,
    further: Sequence[RunNote] = (),
) -> Comparison:
    """In each pair, a is the one that comes first in `runs`."""
    compared, across_tasks, notes = no_comparison(), [], list(further)
    alignment = align_runs(
        runs, allow_different=allow_different, vary=vary, metric=metric, paired=True
    )
    for line_up in alignment.pairings:
        is_mixed = len({run.kind for run in line_up}) > 1  # the scoreboard checks one kind only
        mismatches = alignment.list_mismatches(line_up)
        notes += [RunNote(note, line_up[0].task) for note in mismatches if is_mixed]
        sentences = _add(compared, line_up, mismatches)
        add_sentences(compared, sentences)
        across_tasks += sentences if is_mixed else []
    board = tabulate(alignment, further=notes)
    add_sentences(board, across_tasks)
    compared["table"] = board
    compared["notes"], compared["typed_notes"] = board["notes"][:], board["typed_notes"][:]
    return compared


def _add(
    compared: Comparison, runs: Sequence[TaskRun], mismatches: Sequence[Note]
) -> list[Sentence]:
    """Adds one line-up, and returns the verdict on each of its pairs."""
    pairs, filter_name = list(combinations(runs, 2)), _common_filter(runs)
    system, tests = find_submitted_system(runs), max(len(pairs), race_tests(runs))
    observed = {run: get_ranked_scores(run, system, filter_name) for run in runs}
    subjects = {run: _subject(run, filter_name, system) for run in runs}
    differences = {(a, b): observed[b].minus(observed[a], tests) for a, b in pairs}
    footnotes = {run: footnotes_of(run, mismatches) for run in runs}
    scores = [
        RunScore(
            run=run.name,
            **subjects[run],
            n=score.n,
            value=score.value,
            ci95=score.ci95,
            footnotes=footnotes[run],
            stopped=run.is_out_of_the_race,
        )
        for run, score in ((run, observed[run].estimate) for run in runs)
    ]
    records = [_pair(a, b, subjects[a], diff) for (a, b), diff in differences.items()]
    groups = list(by_group(pairs, tests, filter_name))
    losses = [Losses(run, filter_name) for run in runs if Losses.exist_for(run)]
    gaps = [gap(a, b, tests) for a, b in combinations(losses, 2)]
    compared["scores"] += scores
    compared["pairs"] += records
    compared["groups"] += groups
    compared["gaps"] += gaps
    compared["tables"] += [
        *_line_up_tables(scores, records),
        *group_tables(groups),
        *map(gap_table, gaps),
    ]
    said = {
        (a, b): [pair_text(a, b, diff), pair_at_equal_length(a, b, tests), also_differing([a, b])]
        for (a, b), diff in differences.items()
    }
    return [
        Sentence(subject=subjects[a]["title"], text=" ".join(filter(None, parts)))
        for (a, _), parts in said.items()
    ]


def _common_filter(runs: Sequence[TaskRun]) -> str:
    """Prefers `flexible` across tasks, since one task's filter may reject the other's replies."""
    metric, headline_filter = runs[0].scored.headline
    preferred = ["flexible"] * (len({run.task for run in runs}) > 1) + [headline_filter]
    for name in preferred:
        if all(name in r.scored.task.filters and r.scored.metric.name == metric for r in runs):
            return name
    raise InputError(
        f"{' and '.join(run.task for run in runs)} share no headline metric and filter, so they "
        "cannot be compared."
    )


def _subject(run: TaskRun, filter_name: str, system: str | None = None) -> Subject:
    return Subject(
        benchmark=run.benchmark.name,
        task=run.benchmark.qualified_name(run.scored),
        title=" · ".join(filter(None, [run.set_title, run.set_apart_as, run.level, system])),
        metric=f"{run.scored.metric.name},{filter_name}",
        higher_is_better=run.scored.metric.higher_is_better,
        unit=run.scored.unit(run.scored.metric.name).value,
        measure=run.scored.metric.name + run.scored.under_filter(filter_name),
    )


def _pair(a: TaskRun, b: TaskRun, subject: Subject, difference: Difference) -> Pair:
    return Pair(
        a=a.name,
        b=b.name,
        **subject,
        n=difference.n,
        clusters=difference.clusters,
        diff=difference.value,
        ci95=difference.ci95,
        p=difference.p,
        p_uncorrected=difference.p_uncorrected,
        tests=difference.tests,
        detectable=difference.detectable,
        too_small=difference.is_too_small,
        needed=difference.needed,
    )


def by_group(
    pairs: Sequence[tuple[TaskRun, TaskRun]], tests: int, filter_name: str
) -> Iterator[GroupPair]:
    """Yields the differences within each label. `tests` counts all the pairs of their task."""
    parts = {
        run: {
            group: run.scored.observed(filter_name).by_label(group) for group in run.scored.groups
        }
        for run in set(flatten(pairs))
    }
    for a, b in pairs:
        subject = _subject(a, filter_name)
        for group, first in parts[a].items():
            second = parts[b].get(group, {})
            labels = [label for label in first if label in second]
            for label in labels if len(labels) > 1 else []:
                difference = second[label].minus(first[label], tests * len(labels))
                yield GroupPair(**_pair(a, b, subject, difference), group=group, label=label)


def _figures(pair: Pair) -> list[object]:
    unit = Unit(pair["unit"])
    interval = Interval(pair["ci95"], unit, signed=True)
    return [pair["n"], delta(pair["diff"], unit), interval, p_value(pair["p"])]


def _title(subject: Subject) -> str:
    return f"{subject['title']} {subject['measure']}"


def _pairs_table(pairs: Sequence[Pair], count: int) -> Table:
    tests, unit = pairs[0]["tests"], Unit(pairs[0]["unit"])
    looks = f"{count} pair{'s' * (count > 1)}" if tests == count else f"the {tests} tests of a race"
    return Table(
        title=f"{_title(pairs[0])}: paired differences, corrected for {looks}"
        + ", in points" * (unit is Unit.SHARE),
        columns=["a", "b", *_FIGURES, "detectable"],
        rows=[
            [
                p["a"],
                p["b"],
                *_figures(p),
                "set too small" if p["too_small"] else delta(p["detectable"], unit),
            ]
            for p in pairs
        ],
    )


def _line_up_tables(scores: list[RunScore], pairs: list[Pair]) -> list[Table]:
    unit = Unit(scores[0]["unit"])
    return [
        Table(
            title=_title(scores[0]) + direction(scores[0]["higher_is_better"]),
            columns=["run", "n", "score", "95%"],
            rows=[
                [s["run"], s["n"], number(s["value"], unit), Interval(s["ci95"], unit)]
                for s in scores
            ],
        ),
        _pairs_table(pairs, len(pairs)),
    ]


def group_tables(groups: Iterable[GroupPair]) -> list[Table]:
    parts = map_reduce(groups, lambda record: (record["a"], record["b"], record["group"]))
    return [
        Table(
            title=f"{_title(records[0])} by {group}: a is {a}, b is {b}; "
            "corrected for pairs and rows",
            columns=[group, *_FIGURES],
            rows=[[record["label"], *_figures(record)] for record in records],
        )
        for (a, b, group), records in parts.items()
    ]


def main_tables(compared: Comparison) -> list[Table]:
    """The tables shown without --verbose: the paired differences, and why the nearest rivals lose
    to the leader. If there are many pairs, only the leader's are shown."""
    tables = []
    for title, pairs in map_reduce(compared["pairs"], lambda pair: pair["title"]).items():
        scores = [s for s in compared["scores"] if s["title"] == title and s["value"] is not None]
        sign = 1 if pairs[0]["higher_is_better"] is False else -1
        scores.sort(key=lambda s: (s["stopped"], sign * (s["value"] or 0)))
        ranked = [s["run"] for s in scores]
        leading = [pair for pair in pairs if {pair["a"], pair["b"]} & {*ranked[:1]}]
        tables.append(
            _pairs_table(leading if leading and pairs[_MOST_PAIRS:] else pairs, len(pairs))
        )
        gaps = {
            frozenset((gap["a"], gap["b"])): gap
            for gap in compared["gaps"]
            if gap["title"] == title and gap["diff"]
        }
        rivals = (frozenset((ranked[0], rival)) for rival in ranked[1 : 1 + _MOST_GAPS])
        tables += [gap_table(gaps[pair]) for pair in rivals if pair in gaps]
    return tables
