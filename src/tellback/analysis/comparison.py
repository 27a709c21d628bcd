"""Paired differences between runs: the records of `tellback compare --json`, and their tables."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import TypedDict

from more_itertools import flatten, map_reduce

from tellback.analysis.average import TITLE, AverageColumn, choose_table_columns
from tellback.analysis.baselines import find_submitted_system, get_ranked_scores
from tellback.analysis.columns import AVERAGE
from tellback.analysis.comparability import Alignment, align_runs
from tellback.analysis.gaps import Gap, Losses, build_gap_table, split_gap
from tellback.analysis.notes import (
    UNTESTED_AVERAGE_FOOTNOTE,
    UNTESTED_FOOTNOTE,
    RunNote,
    list_footnotes,
)
from tellback.analysis.ranking import count_race_tests
from tellback.analysis.scoreboard import Scoreboard, tabulate
from tellback.analysis.verdicts import (
    Sentence,
    Verdict,
    add_sentences,
    build_verdict,
    describe_other_differences,
    describe_pair,
    describe_truncated_pair,
)
from tellback.results.notes import Note, Printable, serialise_notes
from tellback.tasks.benchmark import TaskRun
from tellback.tasks.metrics import describe_direction
from tellback.utils.errors import InputError
from tellback.utils.render.cells import Interval, Unit, make_delta_cell, make_p_value_cell, number
from tellback.utils.render.tables import Table
from tellback.utils.stats.intervals import Difference

_DIFFERENCE_COLUMNS = ["n", "b − a", "95%", "p"]
_MAX_PAIRS, _MAX_GAPS = 6, 3  # for each task, without --verbose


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
    """The result of `compare`. Its verdict has a sentence for each pair."""

    table: Scoreboard | None
    scores: list[RunScore]
    pairs: list[Pair]
    groups: list[GroupPair]
    gaps: list[Gap]


def build_empty_comparison() -> Comparison:
    """Returns a comparison with no scores, pairs or notes."""
    return Comparison(
        table=None,
        scores=[],
        pairs=[],
        groups=[],
        gaps=[],
        tables=[],
        **serialise_notes(),
        **build_verdict([]),
        files={},
    )


def compare(
    runs: Sequence[TaskRun],
    *,
    allow_different: bool,
    vary: str | None = None,
    metric: str | None = None,
    columns: Sequence[str] = (),
    extra_notes: Sequence[RunNote] = (),
) -> Comparison:
    """Checks that the runs are comparable, and tests the difference in every pair of them. In each
    pair, a is the run that comes first in `runs`."""
    comparison, across_tasks, notes = build_empty_comparison(), [], list(extra_notes)
    is_by_average = metric == AVERAGE
    if is_by_average:
        metric, columns = None, [*columns, AVERAGE]
    alignment = align_runs(
        runs, allow_different=allow_different, vary=vary, metric=metric, paired=not is_by_average
    )
    for group in alignment.pairings:
        mismatches = alignment.list_mismatches(group)
        sentences = _add_pairs(comparison, group, mismatches)
        add_sentences(comparison, sentences)
        if len({run.kind for run in group}) > 1:  # the scoreboard only covers one task at a time
            notes += [RunNote(note, group[0].task) for note in mismatches]
            across_tasks += sentences
    if columns and (average := choose_table_columns(alignment.runs, columns).average):
        add_sentences(comparison, _add_average_pairs(comparison, average, alignment))
    board = tabulate(alignment, columns, extra_notes=notes)
    add_sentences(board, across_tasks)
    comparison["table"] = board
    comparison["notes"], comparison["typed_notes"] = board["notes"][:], board["typed_notes"][:]
    return comparison


def _add_pairs(
    comparison: Comparison, runs: Sequence[TaskRun], mismatches: Sequence[Note]
) -> list[Sentence]:
    """Adds the scores, paired differences and tables of one group of runs to the comparison.
    Returns the verdict on each pair."""
    pairs, filter_name = list(combinations(runs, 2)), _choose_common_filter(runs)
    system, tests = find_submitted_system(runs), max(len(pairs), count_race_tests(runs))
    observed = {run: get_ranked_scores(run, system, filter_name) for run in runs}
    subjects = {run: _build_subject(run, filter_name, system) for run in runs}
    differences = {(a, b): observed[b].compute_difference(observed[a], tests) for a, b in pairs}
    footnotes = {run: list_footnotes(run, mismatches) for run in runs}
    for run in runs:
        if observed[run].is_untested:
            footnotes[run].append(UNTESTED_FOOTNOTE)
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
    records = [
        _build_pair(a.name, b.name, subjects[a], diff) for (a, b), diff in differences.items()
    ]
    groups = list(compare_by_group(pairs, tests, filter_name))
    losses = [Losses(run, filter_name) for run in runs if Losses.can_split(run)]
    gaps = [split_gap(a, b, tests) for a, b in combinations(losses, 2)]
    comparison["scores"] += scores
    comparison["pairs"] += records
    comparison["groups"] += groups
    comparison["gaps"] += gaps
    comparison["tables"] += [
        _build_scores_table(scores),
        _build_pairs_table(records, len(records)),
        *build_group_tables(groups),
        *map(build_gap_table, gaps),
    ]
    sentences = []
    for (a, b), difference in differences.items():
        caveat = describe_other_differences([a, b])
        texts = [
            describe_pair(a.name, b.name, difference, observed[a], a.clusters_are, caveat),
            describe_truncated_pair(a, b, tests),
        ]
        sentences += [Sentence(subject=subjects[a]["title"], text=text) for text in texts if text]
    return sentences


def _add_average_pairs(
    comparison: Comparison, average: AverageColumn, alignment: Alignment
) -> list[Sentence]:
    """Adds the averages and their paired differences to the comparison. Returns the verdict on each
    pair. Raises an InputError unless two checkpoints have an average."""
    ranking, averages = average.ranking, average.scores
    names = [name for name in dict.fromkeys(r.name for r in alignment.runs) if name in averages]
    if len(names) < 2:
        raise InputError(
            "Fewer than two checkpoints have a score in every averaged column. See `tellback "
            "table` for the gaps. Choose fewer columns with --columns, or join rows with --rename."
        )
    subject = Subject(
        benchmark=AVERAGE,
        task=AVERAGE,
        title=TITLE,
        metric=AVERAGE,
        higher_is_better=ranking.higher_is_better,
        unit=ranking.unit.value,
        measure=f"of {len(average.columns)} columns",
    )
    scores = []
    for name in names:
        estimate = averages[name].estimate
        scores.append(
            RunScore(
                run=name,
                **subject,
                n=estimate.n,
                value=estimate.value,
                ci95=estimate.ci95,
                footnotes=_list_average_footnotes(average, name, alignment),
                stopped=name in ranking.stopped,
            )
        )
    records, sentences = [], []
    for a, b in combinations(names, 2):
        difference = averages[b].compute_difference(averages[a], ranking.tests)
        records.append(_build_pair(a, b, subject, difference))
        caveat = describe_other_differences([run for run in average.runs if run.name in (a, b)])
        text = describe_pair(a, b, difference, averages[a], average.clusters_are, caveat)
        sentences.append(Sentence(subject=TITLE, text=text))
    comparison["scores"] += scores
    comparison["pairs"] += records
    comparison["tables"] += [_build_scores_table(scores), _build_pairs_table(records, len(records))]
    return sentences


def _list_average_footnotes(average: AverageColumn, name: str, alignment: Alignment) -> list[str]:
    """Returns the footnotes on one checkpoint's average, including those on each of its parts."""
    footnotes = [average.description]
    if average.scores[name].is_untested:
        footnotes.append(UNTESTED_AVERAGE_FOOTNOTE)
    for column in average.columns:
        run = next(run for run in column.runs if run.name == name)
        texts = list_footnotes(run, alignment.list_mismatches(column.runs))
        footnotes += (f"{run.title}: {text}" for text in texts)
    return list(dict.fromkeys(footnotes))


def _choose_common_filter(runs: Sequence[TaskRun]) -> str:
    """Returns a filter that all the runs have. Across tasks it prefers `flexible`, since one task's
    filter may reject the other's replies."""
    metric, headline_filter = runs[0].scored.headline
    spans_tasks = len({run.task for run in runs}) > 1
    for name in ["flexible", headline_filter] if spans_tasks else [headline_filter]:
        if all(name in r.scored.task.filters and r.scored.metric.name == metric for r in runs):
            return name
    raise InputError(
        f"{' and '.join(run.task for run in runs)} share no headline metric and filter, so they "
        "cannot be compared."
    )


def _build_subject(run: TaskRun, filter_name: str, system: str | None = None) -> Subject:
    """Returns the fields that say what a run's score measures: its task, metric and unit."""
    return Subject(
        benchmark=run.benchmark.name,
        task=run.benchmark.qualified_name(run.scored),
        title=" · ".join(filter(None, [run.set_title, run.set_apart_as, run.level, system])),
        metric=f"{run.scored.metric.name},{filter_name}",
        higher_is_better=run.scored.metric.higher_is_better,
        unit=run.scored.unit(run.scored.metric.name).value,
        measure=run.scored.metric.name + run.scored.format_filter_suffix(filter_name),
    )


def _build_pair(a: str, b: str, subject: Subject, difference: Difference) -> Pair:
    """Builds the JSON record of two runs' paired difference, with its interval and p-value."""
    return Pair(
        a=a,
        b=b,
        **subject,
        n=difference.n,
        clusters=difference.clusters,
        diff=difference.value,
        ci95=difference.ci95,
        p=difference.p,
        p_uncorrected=difference.p_uncorrected,
        tests=difference.tests,
        detectable=difference.detectable_difference,
        too_small=difference.has_too_few_clusters,
        needed=difference.clusters_needed,
    )


def compare_by_group(
    pairs: Sequence[tuple[TaskRun, TaskRun]], tests: int, filter_name: str
) -> Iterator[GroupPair]:
    """Yields each pair's difference within every label of every group, such as each category.
    `tests` counts all the pairs of their task."""
    parts = {
        run: {
            group: run.scored.observed(filter_name).by_label(group) for group in run.scored.groups
        }
        for run in set(flatten(pairs))
    }
    for a, b in pairs:
        subject = _build_subject(a, filter_name)
        for group, first in parts[a].items():
            second = parts[b].get(group, {})
            labels = [label for label in first if label in second]
            for label in labels if len(labels) > 1 else []:
                difference = second[label].compute_difference(first[label], tests * len(labels))
                pair = _build_pair(a.name, b.name, subject, difference)
                yield GroupPair(**pair, group=group, label=label)


def _format_difference_cells(pair: Pair) -> list[object]:
    """Returns a pair's table cells: n, the difference, its 95% interval and its p-value."""
    unit = Unit(pair["unit"])
    interval = Interval(pair["ci95"], unit, signed=True)
    return [pair["n"], make_delta_cell(pair["diff"], unit), interval, make_p_value_cell(pair["p"])]


def _format_title(subject: Subject) -> str:
    """Returns a table's title: the data set's title, followed by the metric's name."""
    return f"{subject['title']} {subject['measure']}"


def _build_pairs_table(pairs: Sequence[Pair], count: int) -> Table:
    """Builds the table of paired differences. `count` includes the pairs that are not shown."""
    tests, unit = pairs[0]["tests"], Unit(pairs[0]["unit"])
    pair_count = "1 pair" if count == 1 else f"{count} pairs"
    correction = pair_count if tests == count else f"the {tests} tests of a race"
    title = f"{_format_title(pairs[0])}: paired differences, corrected for {correction}"
    return Table(
        title=f"{title}, in points" if unit is Unit.SHARE else title,
        columns=["a", "b", *_DIFFERENCE_COLUMNS, "detectable"],
        rows=[
            [
                p["a"],
                p["b"],
                *_format_difference_cells(p),
                "set too small" if p["too_small"] else make_delta_cell(p["detectable"], unit),
            ]
            for p in pairs
        ],
    )


def _build_scores_table(scores: Sequence[RunScore]) -> Table:
    """Builds a table of each run's item count, score and 95% interval."""
    unit = Unit(scores[0]["unit"])
    return Table(
        title=_format_title(scores[0]) + describe_direction(scores[0]["higher_is_better"]),
        columns=["run", "n", "score", "95%"],
        rows=[
            [s["run"], s["n"], number(s["value"], unit), Interval(s["ci95"], unit)] for s in scores
        ],
    )


def build_group_tables(groups: Iterable[GroupPair]) -> list[Table]:
    """Builds a table of per-label differences for each pair of runs and each group."""
    parts = map_reduce(groups, lambda record: (record["a"], record["b"], record["group"]))
    return [
        Table(
            title=f"{_format_title(records[0])} by {group}: a is {a}, b is {b}; "
            "corrected for pairs and rows",
            columns=[group, *_DIFFERENCE_COLUMNS],
            rows=[[record["label"], *_format_difference_cells(record)] for record in records],
        )
        for (a, b, group), records in parts.items()
    ]


def build_main_tables(comparison: Comparison) -> list[Table]:
    """Returns the tables shown without --verbose: the paired differences, and why the nearest
    rivals lose to the leader. If there are many pairs, only the leader's are shown."""
    tables = []
    for title, pairs in map_reduce(comparison["pairs"], lambda pair: pair["title"]).items():
        scores = [s for s in comparison["scores"] if s["title"] == title and s["value"] is not None]
        sign = 1 if pairs[0]["higher_is_better"] is False else -1
        scores.sort(key=lambda s: (s["stopped"], sign * (s["value"] or 0)))
        ranked = [s["run"] for s in scores]
        leading = [pair for pair in pairs if {pair["a"], pair["b"]} & {*ranked[:1]}]
        tables.append(
            _build_pairs_table(
                leading if leading and len(pairs) > _MAX_PAIRS else pairs, len(pairs)
            )
        )
        gaps = {
            frozenset((gap["a"], gap["b"])): gap
            for gap in comparison["gaps"]
            if gap["title"] == title and gap["diff"]
        }
        rivals = (frozenset((ranked[0], rival)) for rival in ranked[1 : 1 + _MAX_GAPS])
        tables += [build_gap_table(gaps[pair]) for pair in rivals if pair in gaps]
    return tables
