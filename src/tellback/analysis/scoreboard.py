"""The scoreboard: a row for each checkpoint, and a block of columns for each task.

Its records are what `tellback table --json` prints, and `scoreboard_table` makes them a table.
"""

from collections.abc import Mapping, Sequence
from string import ascii_lowercase
from typing import TypedDict

from more_itertools import first, flatten, map_reduce

from tellback.analysis.average import TITLE, AverageColumn, choose_board_columns
from tellback.analysis.columns import AVERAGE, RankedColumn
from tellback.analysis.comparability import Alignment, align_runs
from tellback.analysis.grouping import (
    RankAgreement,
    compute_rank_agreements,
    group_across_levels,
    group_by_kind,
    sort_by_checkpoint,
)
from tellback.analysis.notes import (
    UNTESTED_AVERAGE_FOOTNOTE,
    UNTESTED_FOOTNOTE,
    RunNote,
    collect_notes,
    format_brief_notes,
    format_full_notes,
    list_footnotes,
)
from tellback.analysis.ranking import Rankable, Ranking
from tellback.analysis.verdicts import (
    Sentence,
    Verdict,
    build_verdict,
    describe_agreement,
    describe_average,
    describe_columns,
    describe_factor_effects,
)
from tellback.results import kinds as note_kinds
from tellback.results.notes import Note, Printable, PrintedNote, collect_printed_notes
from tellback.tasks.benchmark import TaskRun
from tellback.utils.names import shorten_names
from tellback.utils.render.cells import ABSENT, Heading, RunName, Score, Unit, format_with_stderr
from tellback.utils.render.tables import Table, build_legend, flatten_headings


class ScoreboardColumn(TypedDict):
    key: str
    label: str  # the column's name in CSV
    filter: str | None  # that parsed the replies, if the task has several
    benchmark: str
    title: str  # of its task's block
    name: str
    heading: str  # the name, with the metric if a group's column does not show the headline
    metric: str
    group: str | None  # if set, `name` is a label of this group
    is_headline: bool
    higher_is_better: bool | None
    is_share: bool  # it is shown in percent
    unit: str  # share, amount or plain
    footnotes: list[str]  # the marks of the footnotes that hold for every row


class ScoreboardCell(TypedDict):
    value: float | None
    stderr: float | None
    ci95: list[float] | None
    n: int
    text: str
    best: bool
    tied: bool  # it cannot be told apart from the best
    untested: bool  # it is another tool's figure, which its per-item values do not confirm
    footnotes: list[str]


class ScoreboardRow(TypedDict):
    run: str
    step: int | None
    cells: list[ScoreboardCell | None]


class Scoreboard(Printable, Verdict):
    columns: list[ScoreboardColumn]
    rows: list[ScoreboardRow]
    footnotes: dict[str, str]  # by mark
    agreement: list[RankAgreement]
    brief_notes: list[str]
    typed_brief_notes: list[PrintedNote]


def build_scoreboard(
    runs: Sequence[TaskRun], columns: Sequence[str] = (), *, allow_different: bool
) -> Scoreboard:
    """Checks that the runs are comparable, and builds their scoreboard."""
    return tabulate(align_runs(runs, allow_different=allow_different), columns)


def tabulate(
    alignment: Alignment,
    columns: Sequence[str] = (),
    *,
    extra_notes: Sequence[RunNote] = (),
    with_examples: bool = True,
) -> Scoreboard:
    """Builds the scoreboard of aligned runs: its cells, footnotes, verdicts and notes."""
    runs, vary = alignment.runs, alignment.vary
    kinds, notes, mismatches = group_by_kind(runs), list(extra_notes), dict[TaskRun, list[Note]]()
    chosen = choose_board_columns(alignment, columns)
    shown = [block[0].runs for block in chosen.blocks]
    for group in [*group_across_levels(runs), *(kind for kind in kinds if not kind[0].level)]:
        warnings = alignment.list_mismatches(group)
        if not set(group).isdisjoint(flatten(shown)):
            notes += collect_notes(group, warnings)
        mismatches |= dict.fromkeys(group, warnings)
    steps = map_reduce(sort_by_checkpoint(runs), lambda run: run.name, lambda run: run.step, first)
    short_names = shorten_names(list(steps))
    rank_agreements = list(compute_rank_agreements(runs, vary)) if vary else []
    factor_effects = list(describe_factor_effects(runs, short_names))
    sentences = []
    for block in chosen.blocks:
        sentences += describe_columns(block, short_names, mismatches[block[0].runs[0]])
    if chosen.average:
        warnings = list(flatten(mismatches[run] for run in chosen.average.runs))
        sentences.append(describe_average(chosen.average, short_names, warnings))
    sentences += [
        Sentence(subject=pair["benchmark"], text=describe_agreement(pair, short_names))
        for pair in rank_agreements
        if pair["checkpoints"] > 1 or not factor_effects
    ]
    is_single_run = len(steps) == 1 and not (vary or extra_notes)
    brief = collect_printed_notes(format_brief_notes(notes, is_single_run=is_single_run))
    board = Scoreboard(
        columns=[],
        rows=[ScoreboardRow(run=name, step=step, cells=[]) for name, step in steps.items()],
        footnotes={},
        **build_verdict(sentences + factor_effects),
        agreement=rank_agreements,
        brief_notes=brief["notes"],
        typed_brief_notes=brief["typed_notes"],
        tables=[],
        **collect_printed_notes(format_full_notes(notes, with_examples=with_examples)),
        files={},
    )
    for block in chosen.blocks:
        _add_task_columns(board, block, mismatches)
    if chosen.average:
        _add_average_column(board, chosen.average)
    for entry in extra_notes:
        is_mismatch = entry.note.kind == note_kinds.NOT_ALIKE.name  # already in the runs' footnotes
        if entry.note.effect != "information" and not entry.run and not is_mismatch:
            _add_task_footnote(board, entry)
    # JSON cannot hold block titles or a legend, so its copy has them in the headings and title.
    table = build_scoreboard_table(board)
    title = build_legend(table, has_bold=False)
    board["tables"] = [Table(title=title, columns=flatten_headings(table), rows=table["rows"])]
    return board


def add_command_notes(board: Scoreboard, notes: Sequence[Note]) -> None:
    """Prepends notes about the command as a whole to the scoreboard's brief notes."""
    board["brief_notes"][:0] = map(str, notes)
    board["typed_brief_notes"][:0] = (note.serialise() for note in notes)


def _add_task_columns(
    board: Scoreboard,
    columns: Sequence[RankedColumn],
    mismatches: Mapping[TaskRun, Sequence[Note]],
) -> None:
    """Adds one task's columns and cells to the board. A footnote that applies to every run marks
    the block's title, and any other footnote marks the first cell of its run's row."""
    runs = columns[0].runs
    marks = {
        run.name: sorted(
            _add_footnote(board, text) for text in list_footnotes(run, mismatches[run])
        )
        for run in runs
    }
    run = runs[0]
    shared = [mark for mark in marks[run.name] if all(mark in other for other in marks.values())]
    task = run.benchmark.name if run.benchmark.inherits_task(run.task) else run.task
    key_parts = [task, run.set_name, run.other_set, run.split, run.level]
    label_parts = [run.own_title or task, run.set_name, run.set_apart_as, run.split, run.level]
    has_filters = len(run.definition.filters) > 1
    for column in columns:
        board["columns"].append(
            ScoreboardColumn(
                key=" ".join(filter(None, [*key_parts, column.key])),
                label=" ".join(filter(None, [*label_parts, column.key])),
                filter=(column.metric.partition(",")[2] or None) if has_filters else None,
                benchmark=run.benchmark.name,
                title=run.title,
                name=column.name,
                heading=column.heading,
                metric=column.metric,
                group=column.group,
                is_headline=column.is_headline,
                higher_is_better=column.ranking.higher_is_better,
                is_share=column.ranking.is_share,
                unit=column.ranking.unit.value,
                footnotes=shared,
            )
        )
        for row in board["rows"]:
            first = next((c for c in columns if row["run"] in c.ranking.observed), None)
            row_marks = marks.get(row["run"], []) if column is first else []
            unshared = [mark for mark in row_marks if mark not in shared]
            cell = _build_cell(column.ranking, column.whole_scores, row["run"], unshared)
            if cell and cell["untested"]:
                cell["footnotes"].append(_add_footnote(board, UNTESTED_FOOTNOTE))
            row["cells"].append(cell)


def _add_average_column(board: Scoreboard, average: AverageColumn) -> None:
    """Adds the average's column and cells, with a footnote that lists the averaged columns."""
    like = average.columns[0].ranking  # all the columns have one unit and direction
    board["columns"].append(
        ScoreboardColumn(
            key=AVERAGE,
            label=AVERAGE,
            filter=None,
            benchmark=AVERAGE,
            title=TITLE,
            name=AVERAGE,
            heading=AVERAGE,
            metric=AVERAGE,
            group=None,
            is_headline=True,
            higher_is_better=like.higher_is_better,
            is_share=like.is_share,
            unit=like.unit.value,
            footnotes=[_add_footnote(board, average.description)],
        )
    )
    for row in board["rows"]:
        cell = _build_cell(average.ranking, average.whole_scores, row["run"], [])
        if cell and cell["untested"]:
            cell["footnotes"].append(_add_footnote(board, UNTESTED_AVERAGE_FOOTNOTE))
        row["cells"].append(cell)


def _add_task_footnote(board: Scoreboard, entry: RunNote) -> None:
    """Adds a note as a footnote on its task's columns, or on all columns if the task has none."""
    footnote = entry.note.format_footnote(0)
    assert footnote
    mark = _add_footnote(board, footnote)
    task_columns = [column for column in board["columns"] if column["key"].split()[0] == entry.task]
    if entry.data_set:
        task_columns = [c for c in task_columns if f" {entry.data_set} " in c["key"]]
    for column in task_columns or board["columns"]:
        column["footnotes"] = list(dict.fromkeys([*column["footnotes"], mark]))


def _add_footnote(board: Scoreboard, text: str) -> str:
    """Adds the footnote to the board if it is new, and returns its mark: a to z, then aa."""
    marks = {footnote: mark for mark, footnote in board["footnotes"].items()}
    repeats, letter = divmod(len(marks), len(ascii_lowercase))
    mark = marks.get(text, ascii_lowercase[letter] * (repeats + 1))
    board["footnotes"][mark] = text
    return mark


def _build_cell(
    ranking: Ranking, whole_scores: Mapping[str, Rankable], name: str, marks: list[str]
) -> ScoreboardCell | None:
    """Returns a checkpoint's cell in a ranked column, or None if it has no result there."""
    if name not in ranking.observed:
        return None
    estimate = whole_scores.get(name, ranking.observed[name]).estimate
    return ScoreboardCell(
        value=estimate.value,
        stderr=estimate.stderr,
        ci95=estimate.ci95,
        n=estimate.n,
        text=format_with_stderr(estimate.value, estimate.stderr, ranking.unit),
        best=name in ranking.best,
        tied=name in ranking.tied,
        untested=ranking.observed[name].is_untested,
        footnotes=marks,
    )


def build_scoreboard_table(board: Scoreboard) -> Table:
    """Converts the scoreboard to a `Table` that every output format can render."""
    short_names = shorten_names([row["run"] for row in board["rows"]])
    return Table(
        title="",
        columns=["checkpoint", *map(_build_heading, board["columns"])],
        rows=[
            [
                RunName(row["run"], short_names[row["run"]], row["step"]),
                *map(_format_cell, board["columns"], row["cells"]),
            ]
            for row in board["rows"]
        ],
        footnotes=board["footnotes"],
    )


def _build_heading(column: ScoreboardColumn) -> Heading:
    """Converts a scoreboard column to a table heading with its footnote marks."""
    return Heading(
        column["heading"],
        column["title"],
        marks=column["footnotes"],
        key=column["label"],
        filter=column["filter"] if column["is_headline"] else None,
        lower_is_better=column["higher_is_better"] is False,
        is_headline=column["is_headline"],
    )


def _format_cell(column: ScoreboardColumn, cell: ScoreboardCell | None) -> str:
    """Formats a score with its standard error and marks, or a placeholder if it is absent."""
    if cell is None:
        return ABSENT
    return Score(
        cell["value"],
        cell["stderr"],
        Unit(column["unit"]),
        n=cell["n"],
        best=cell["best"],
        tied=cell["tied"],
        marks=cell["footnotes"],
    )
