"""From runs to the table."""

from collections.abc import Callable, Sequence
from string import ascii_lowercase

from more_itertools import map_reduce

from tellback.analysis.factors import across_levels, agreements
from tellback.analysis.mismatches import check_alike
from tellback.analysis.notes import RunNote, footnotes_of, in_brief, in_full, notes_on
from tellback.analysis.order import in_order
from tellback.analysis.scoreboard import sentences
from tellback.analysis.scoreboard.columns import DOMAINS, HEADLINE, Field, Measure, measures
from tellback.analysis.scoreboard.formats import as_table
from tellback.analysis.scoreboard.records import Cell, Column, Row, Scoreboard
from tellback.analysis.units import Units
from tellback.results.notes import Note, noted_as
from tellback.results.task_run import TaskRun
from tellback.utils.names import shortened


def fields_of(runs: Sequence[TaskRun]) -> list[list[TaskRun]]:
    """The runs of each kind in the checkpoints' order, with a benchmark's kinds together."""
    families = map_reduce(runs, lambda run: run.benchmark.family).values()
    return [in_order(own) for kin in families for own in map_reduce(kin, lambda r: r.kind).values()]


def scoreboard(
    runs: Sequence[TaskRun],
    columns: Sequence[str] = (),
    *,
    allow_different: bool,
    vary: str | None = None,
    further: Sequence[RunNote] = (),
    with_examples: bool = True,
) -> Scoreboard:
    fields, notes, unlike = fields_of(runs), list(further), dict[TaskRun, list[Note]]()
    for own in [*across_levels(runs), *(own for own in fields if not own[0].level)]:
        mismatches = check_alike(own, allow_different=allow_different, vary=vary)
        notes += notes_on(own, mismatches)
        unlike |= dict.fromkeys(own, mismatches)
    steps = map_reduce(in_order(runs), lambda run: run.name, lambda run: run.step)
    rows = [Row(run=name, step=own[0], cells=[]) for name, own in steps.items()]
    short, agreed = shortened(list(steps)), list(agreements(runs, vary)) if vary else []
    effects = list(sentences.effects(runs, short))
    wanted = columns or ([HEADLINE] if vary else [HEADLINE, DOMAINS])
    measured = list(zip(fields, measures(fields, wanted), strict=True))
    said = [sentences.standing(own, short) for own, chosen in measured if chosen]
    said += [
        sentences.agreeing(own, short) for own in agreed if own["checkpoints"] > 1 or not effects
    ]
    brief = noted_as(in_brief(notes))
    board = Scoreboard(
        columns=[],
        rows=rows,
        footnotes={},
        verdict="\n".join(said + effects),
        agreement=agreed,
        brief_notes=brief["notes"],
        typed_brief_notes=brief["typed_notes"],
        tables=[],
        **noted_as(in_full(notes, with_examples=with_examples)),
        files={},
    )
    for own, chosen in measured:
        _add(board, own, chosen, lambda run: footnotes_of(run, unlike[run]))
    board["tables"] = [as_table(board)]
    return board


def _add(
    board: Scoreboard,
    runs: Field,
    chosen: Sequence[Measure],
    footnotes: Callable[[TaskRun], list[str]],
) -> None:
    """A footnote that holds for every run stands at the task's title, and any other in a cell."""
    marks = {run.name: [_mark(board, text) for text in footnotes(run)] for run in runs if chosen}
    shared = [m for m in marks.get(runs[0].name, []) if all(m in own for own in marks.values())]
    first = runs[0]
    task = first.benchmark.name if first.benchmark.borrows(first.task) else first.task
    for measure in chosen:
        name = f"{measure.group}={measure.name}" if measure.group else measure.name
        board["columns"].append(
            Column(
                key=" ".join(filter(None, [task, first.set_name, first.split, first.level, name])),
                benchmark=first.benchmark.name,
                title=first.title,
                name=measure.name,
                metric=measure.metric,
                group=measure.group,
                is_headline=measure.is_headline,
                higher_is_better=measure.ranking.higher_is_better,
                is_share=measure.ranking.is_share,
                footnotes=shared,
            )
        )
        for row in board["rows"]:
            own = [m for m in marks.get(row["run"], []) if m not in shared and measure is chosen[0]]
            row["cells"].append(_cell(measure, row["run"], own))


def _mark(board: Scoreboard, text: str) -> str:
    marks = {own: mark for mark, own in board["footnotes"].items()}
    turns, letter = divmod(len(marks), len(ascii_lowercase))
    mark = marks.get(text, ascii_lowercase[letter] * (turns + 1))
    board["footnotes"][mark] = text
    return mark


def _cell(measure: Measure, name: str, footnotes: list[str]) -> Cell | None:
    ranking = measure.ranking
    if name not in ranking.observed:
        return None
    estimate = ranking.observed[name].estimate
    return Cell(
        value=estimate.value,
        stderr=estimate.stderr,
        ci95=estimate.ci95,
        n=estimate.n,
        text=Units(ranking.is_share).with_error(estimate),
        best=name in ranking.best,
        tied=name in ranking.tied,
        footnotes=footnotes,
    )
