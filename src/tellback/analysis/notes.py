"""The notes on several runs: in full, in brief, and as a table's footnotes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from more_itertools import map_reduce, unique_everseen

from tellback.results import kinds
from tellback.results.notes import KINDS, Note, PrintedNote, distinct_notes
from tellback.results.task_run import TaskRun
from tellback.tasks.documents import caption_id
from tellback.utils.errors import first_few
from tellback.utils.names import shortened
from tellback.utils.stats.intervals import TRUSTED_CLUSTERS


@dataclass(frozen=True)
class RunNote:
    note: Note
    task: str
    run: str | None = None
    among: int = 1  # how many runs stand side by side
    own_title: str | None = None  # which stands for the task, on a set with a name of its own

    @property
    def subject(self) -> str:
        return self.own_title or self.task


def _notes_of(run: TaskRun) -> list[Note]:
    """On a set with a name of its own, a stage's name would suggest the benchmark's data."""
    notes = distinct_notes([*run.notes, *run.findings.notes])
    if not run.own_title:
        return notes
    plain = {task.name: "captioning" for task in run.definition.chain if task.writes_captions}
    plain[run.task] = run.own_title
    return [note.about(plain[note.stage]) if note.stage in plain else note for note in notes]


def notes_on(runs: Sequence[TaskRun], mismatches: Iterable[Note] = ()) -> list[RunNote]:
    """Collects the notes on runs that are shown side by side."""
    task, scores = runs[0].task, [run.scored.score() for run in runs]
    of_runs = [
        RunNote(note, run.task, run.name_and_level, len(runs), run.own_title)
        for run in runs
        for note in _notes_of(run)
    ]
    of_all, noun = [], runs[0].clusters_are
    fewest = min(scores, key=lambda score: score.spread.freedom if score.spread else 0)
    if 0 < fewest.clusters < TRUSTED_CLUSTERS:
        counted = noun.removesuffix("s") if fewest.clusters == 1 else noun
        of_all.append(kinds.FEW_CLUSTERS(count=fewest.clusters, noun=counted))
    elif fewest.spread and fewest.spread.freedom < TRUSTED_CLUSTERS / 2:
        of_all.append(kinds.UNEVEN_CLUSTERS(count=fewest.clusters, noun=noun))
    if any(score.ci95 and score.ci95[0] == score.ci95[1] for score in scores):
        of_all.append(kinds.NO_WIDTH())
    of_task = partial(RunNote, task=task, own_title=runs[0].own_title)
    return [*map(of_task, mismatches), *of_runs, *map(of_task, of_all)]


def footnotes_of(run: TaskRun, further: Iterable[Note] = ()) -> list[str]:
    """Lists all that must stand with a run's numbers."""
    notes = _notes_of(run)
    notes += (kinds.FOOTNOTE(text=text) for text in run.findings.footnotes)
    notes.sort(key=lambda note: list(KINDS).index(note.kind))
    docs = run.whole.scored.docs
    items = len(set(map(caption_id, docs)) if run.definition.has_varying_items else docs)
    footnotes = (note.footnote(items) for note in [*notes, *further])
    return list(dict.fromkeys(filter(None, footnotes)))


def in_full(notes: Iterable[RunNote], *, with_examples: bool = True) -> list[PrintedNote]:
    printed = []
    for alike in map_reduce(notes, lambda entry: (entry.subject, str(entry.note))).values():
        note = alike[0].note if with_examples else replace(alike[0].note, examples=())
        runs = _runs(alike)
        printed.append(note.printed(f"{note.text} ({', '.join(runs) or alike[0].subject})"))
        printed[-1]["task"], printed[-1]["runs"] = alike[0].task, runs
    return printed


def in_brief(notes: Sequence[RunNote], *, is_of_one_run: bool) -> list[PrintedNote]:
    """Puts warnings first, and drops the notes that a footnote already gives. Notes that differ
    only in their numbers are merged into one, with ranges."""
    notes = [n for n in notes if n.note.level == "warning" or n.note.effect == "information"]
    runs = map_reduce(notes, lambda entry: entry.task, reducefunc=_runs)
    short = shortened([name for names in runs.values() for name in names])
    printed = []
    for alike in map_reduce(notes, _likeness).values():
        first, task, names = alike[0].note, alike[0].task, _runs(alike)
        is_of_all = len(names) >= max(2, len(runs[task]), *(entry.among for entry in alike))
        whose = "all runs" if is_of_all else first_few((short[name] for name in names), 3)
        subject = alike[0].subject
        about = f"{subject} ({whose})" if whose and not is_of_one_run else subject
        stage = f"{first.stage}: " if first.stage not in (None, subject) else ""
        text = _merged([entry.note for entry in alike])
        printed.append(replace(first, ids=(), examples=()).printed(f"{about}: {stage}{text}"))
        printed[-1]["task"], printed[-1]["runs"] = task, names
    distinct = unique_everseen(printed, lambda note: note["text"])
    return sorted(distinct, key=lambda note: note["level"] != "warning")


def _runs(notes: Iterable[RunNote]) -> list[str]:
    return list(dict.fromkeys(entry.run for entry in notes if entry.run))


def _likeness(entry: RunNote) -> tuple[object, ...]:
    note = entry.note
    if note.kind == kinds.NOT_ALIKE.name:
        return entry.subject, note.kind, note.facts["aspects"]
    words = (value for value in note.brief_values.values() if not isinstance(value, int))
    return entry.subject, note.kind, note.level, note.stage, *words


def _merged(notes: Sequence[Note]) -> str:
    first, others = notes[0], len(notes) - 1
    if first.kind == kinds.NOT_ALIKE.name:
        return first.text + f" The same holds for {others} more pair(s)." * bool(others)
    ranges = {name: _range([note.values[name] for note in notes]) for name in first.brief_values}
    return first.brief_wording.format_map(ranges)


def _range(values: Sequence[Any]) -> str:
    return str(values[0]) if len(set(values)) == 1 else f"{min(values)} to {max(values)}"
