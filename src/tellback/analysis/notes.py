"""Collects the notes on several runs, and formats them in full, in brief or as footnotes."""

from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from more_itertools import flatten, map_reduce

from tellback.results import kinds
from tellback.results.notes import KINDS, Note, PrintedNote, deduplicate_notes
from tellback.tasks.benchmark import TaskRun
from tellback.tasks.documents import get_caption_id
from tellback.utils.errors import join_few
from tellback.utils.names import shorten_names
from tellback.utils.stats.intervals import MIN_TRUSTED_CLUSTERS

UNTESTED_FOOTNOTE = (
    "Untested: this is the figure that the other tool reported for its whole run. It is not the "
    "mean of the logged per-item values, so it has no error and no paired test."
)
UNTESTED_AVERAGE_FOOTNOTE = "Untested: this average includes an untested figure."


@dataclass(frozen=True)
class RunNote:
    """A note, with the task and the run that it is about."""

    note: Note
    task: str
    run: str | None = None
    run_count: int = 1  # how many runs are compared
    own_title: str | None = None  # replaces the task's name on a custom data set
    data_set: str | None = None  # the one that it is about, if the task ran on several

    @property
    def subject(self) -> str:
        """The name under which the note is printed: a custom data set's title, or the task."""
        return self.own_title or self.task


@dataclass(frozen=True)
class _BriefNote:
    """The merged note of one task's runs."""

    note: Note
    about: str  # the task, and the runs if it does not hold for all
    text: str
    task: str
    runs: list[str]

    @property
    def merge_key(self) -> tuple[str, str]:
        """The level, and the sentence that can stand for this note and others like it."""
        return self.note.level, KINDS[self.note.kind].summary or self.text


def _collect_run_notes(run: TaskRun) -> list[Note]:
    """Returns a run's notes. On a custom data set, stage names are replaced, since they would
    suggest the benchmark's official data."""
    notes = deduplicate_notes([*run.notes, *run.findings.notes])
    if not run.own_title:
        return notes
    display_names = {
        task.name: "captioning" for task in run.definition.chain if task.writes_captions
    }
    display_names[run.task] = run.own_title
    return [
        note.with_stage(display_names[note.stage]) if note.stage in display_names else note
        for note in notes
    ]


def collect_notes(runs: Sequence[TaskRun], mismatches: Iterable[Note] = ()) -> list[RunNote]:
    """Returns the mismatches, each run's notes, and any caveats on the intervals of these runs."""
    task, scores = runs[0].task, [run.scored.score() for run in runs]
    run_notes = [
        RunNote(note, run.task, run.name_and_level, len(runs), run.own_title)
        for run in runs
        for note in _collect_run_notes(run)
    ]
    shared_notes, noun = [], runs[0].clusters_are
    fewest = min(scores, key=lambda score: score.spread.degrees_of_freedom if score.spread else 0)
    if 0 < fewest.clusters < MIN_TRUSTED_CLUSTERS:
        counted = noun.removesuffix("s") if fewest.clusters == 1 else noun
        shared_notes.append(kinds.FEW_CLUSTERS(count=fewest.clusters, noun=counted))
    elif fewest.spread and fewest.spread.degrees_of_freedom < MIN_TRUSTED_CLUSTERS / 2:
        shared_notes.append(kinds.UNEVEN_CLUSTERS(count=fewest.clusters, noun=noun))
    if any(score.ci95 and score.ci95[0] == score.ci95[1] for score in scores):
        shared_notes.append(kinds.NO_WIDTH())
    to_task_note = partial(RunNote, task=task, own_title=runs[0].own_title)
    return [*map(to_task_note, mismatches), *run_notes, *map(to_task_note, shared_notes)]


def list_footnotes(run: TaskRun, extra_notes: Iterable[Note] = ()) -> list[str]:
    """Returns the texts of all the footnotes that qualify a run's numbers."""
    notes = _collect_run_notes(run)
    notes += (kinds.FOOTNOTE(text=text) for text in run.findings.footnotes)
    notes.sort(key=lambda note: list(KINDS).index(note.kind))
    docs = run.whole.scored.docs
    items = len(set(map(get_caption_id, docs)) if run.definition.has_varying_items else docs)
    footnotes = (note.format_footnote(items) for note in [*notes, *extra_notes])
    return list(dict.fromkeys(filter(None, footnotes)))


def format_full_notes(notes: Iterable[RunNote], *, with_examples: bool = True) -> list[PrintedNote]:
    """Formats each distinct note once, followed by the names of the runs that it applies to."""
    printed = []
    for identical in map_reduce(notes, lambda entry: (entry.subject, str(entry.note))).values():
        note = identical[0].note if with_examples else replace(identical[0].note, examples=())
        runs = _list_run_names(identical)
        printed.append(note.serialise(f"{note.text} ({', '.join(runs) or identical[0].subject})"))
        printed[-1]["task"], printed[-1]["runs"] = identical[0].task, runs
    return printed


def format_brief_notes(notes: Sequence[RunNote], *, is_single_run: bool) -> list[PrintedNote]:
    """Formats the notes for a summary: warnings first, and without those that a footnote gives.
    A task's notes that differ only in their numbers are merged into one, with ranges. Tasks with
    the same note then share it."""
    notes = [n for n in notes if n.note.level == "warning" or n.note.effect == "information"]
    runs = map_reduce(notes, lambda entry: entry.task, reducefunc=_list_run_names)
    short = shorten_names([name for names in runs.values() for name in names])
    by_subject = []
    for similar in map_reduce(notes, _build_merge_key).values():
        first, task, names = similar[0].note, similar[0].task, _list_run_names(similar)
        applies_to_all = len(names) >= max(
            2, len(runs[task]), *(entry.run_count for entry in similar)
        )
        run_names = "all runs" if applies_to_all else join_few((short[name] for name in names), 3)
        subject = similar[0].subject
        about = f"{subject} ({run_names})" if run_names and not is_single_run else subject
        stage = f"{first.stage}: " if first.stage not in (None, subject) else ""
        text = stage + _merge_texts([entry.note for entry in similar])
        by_subject.append(_BriefNote(first, about, text, task, names))
    printed = []
    for (_, shared), alike in map_reduce(by_subject, lambda brief: brief.merge_key).items():
        text = shared if len(alike) > 1 else alike[0].text
        about = ", ".join(dict.fromkeys(brief.about for brief in alike))
        facts = dict(ChainMap(*(dict(brief.note.facts) for brief in alike)))
        note = replace(alike[0].note, ids=(), examples=(), facts=facts)
        printed.append(note.serialise(f"{about}: {text}"))
        printed[-1]["task"] = alike[0].task
        printed[-1]["runs"] = list(dict.fromkeys(flatten(brief.runs for brief in alike)))
    return sorted(printed, key=lambda note: note["level"] != "warning")


def _list_run_names(notes: Iterable[RunNote]) -> list[str]:
    return list(dict.fromkeys(entry.run for entry in notes if entry.run))


def _build_merge_key(entry: RunNote) -> tuple[object, ...]:
    """Returns a key that is equal for notes which differ only in their numbers."""
    note = entry.note
    if note.kind == kinds.NOT_ALIKE.name:
        return entry.subject, note.kind, note.facts["aspects"]
    words = (value for value in note.brief_values.values() if not isinstance(value, int))
    return entry.subject, note.kind, note.level, note.stage, *words


def _merge_texts(notes: Sequence[Note]) -> str:
    """Returns one text for several similar notes, with each varying number as a range."""
    first, others = notes[0], len(notes) - 1
    if first.kind == kinds.NOT_ALIKE.name:
        return f"{first.text} The same holds for {others} more pair(s)." if others else first.text
    ranges = {
        name: _format_range([note.values[name] for note in notes]) for name in first.brief_values
    }
    return first.brief_wording.format_map(ranges)


def _format_range(values: Sequence[Any]) -> str:
    """Returns "MIN to MAX", or the single value if all are equal."""
    return str(values[0]) if len(set(values)) == 1 else f"{min(values)} to {max(values)}"
