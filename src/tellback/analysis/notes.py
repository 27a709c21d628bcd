"""The notes on several runs: each in full, or one line for each kind."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from more_itertools import map_reduce

from tellback.analysis.mismatches import labelled
from tellback.results.alarms import EXAMPLES
from tellback.results.task_run import TaskRun
from tellback.utils.errors import first_few
from tellback.utils.names import shortened
from tellback.utils.stats.intervals import TRUSTED_CLUSTERS

WARNING = "WARNING: "
_IDS = re.compile(r"(?:: | \()[^\s,]+(?:, [^\s,]+)*(?: and \d+ more)?\)?(?=\.(?: |$))")
_COUNT = re.compile(r"(?<![\w./-])(\d+)(?![\w/-]|\.\d)")
_PAIR = re.compile(r"WARNING: (.*?) (differ in .*)", re.DOTALL)


@dataclass(frozen=True)
class Note:
    text: str
    subject: str  # the task
    run: str | None = None
    among: int = 1  # the runs that stand side by side


def notes_on(runs: Sequence[TaskRun], mismatches: Iterable[str] = ()) -> list[Note]:
    """For runs that stand side by side."""
    first, notes = runs[0], [Note(text, runs[0].task) for text in mismatches]
    for run in runs:
        texts = [*run.warnings, *run.findings.notes]
        notes += [Note(text, run.task, labelled(run), len(runs)) for text in texts]
    scores, noun = [run.scored.score() for run in runs], first.benchmark.clusters_are
    fewest = min(scores, key=lambda score: score.spread.freedom if score.spread else 0)
    if 0 < fewest.clusters < TRUSTED_CLUSTERS:
        text = f"With only {fewest.clusters} {noun}, the errors and intervals are rough."
        notes.append(Note(text, first.task))
    elif fewest.spread and fewest.spread.freedom < TRUSTED_CLUSTERS / 2:
        text = (
            f"A few of the {fewest.clusters} {noun} hold most of the items, so the standard errors "
            "are too small. The intervals and tests allow for that."
        )
        notes.append(Note(text, first.task))
    if any(score.ci95 and score.ci95[0] == score.ci95[1] for score in scores):
        text = (
            "An interval has no width because every cluster gave the same value and the metric has "
            "no bounds. Other items could still give other values."
        )
        notes.append(Note(text, first.task))
    return notes


def is_mismatch(text: str) -> bool:
    return bool(_PAIR.fullmatch(text))


def in_full(notes: Iterable[Note]) -> list[str]:
    whose = map_reduce(notes, lambda note: (note.subject, note.text), lambda note: note.run)
    lines = (
        f"{text} ({', '.join(dict.fromkeys(filter(None, runs))) or subject})"
        for (subject, text), runs in whose.items()
    )
    return list(dict.fromkeys(lines))


def in_brief(notes: Sequence[Note]) -> list[str]:
    """Warnings first. Notes that differ only in counts and examples become one, with ranges."""
    runs = map_reduce((n for n in notes if n.run), lambda n: n.subject, lambda n: str(n.run))
    short = shortened([name for names in runs.values() for name in names])
    lines = []
    for own in map_reduce(notes, lambda n: (n.subject, *_parts(n.text)[::2])).values():
        subject, names = own[0].subject, dict.fromkeys(note.run for note in own if note.run)
        text = "".join(map(_range, zip(*(_parts(note.text) for note in own), strict=True)))
        if pair := _PAIR.fullmatch(own[0].text):
            others = f" The same holds for {len(own) - 1} more pair(s)." * (len(own) > 1)
            text = pair[0] + others
        is_of_all = len(names) > 1 and names.keys() == set(runs[subject])
        is_of_all = is_of_all and all(len(names) >= note.among for note in own)
        whose = "all runs" if is_of_all else first_few((short[name] for name in names), 3)
        about = f"{subject} ({whose})" if whose else subject
        bare = text.removeprefix(WARNING).removeprefix(f"{subject}: ")
        lines.append(f"{WARNING * text.startswith(WARNING)}{about}: {bare}")
    return sorted(dict.fromkeys(lines), key=lambda line: not line.startswith(WARNING))


def _parts(text: str) -> list[str]:
    """Its words and its counts in turn."""
    if pair := _PAIR.fullmatch(text):
        return [re.sub(r" \(.*?\)(?=[;.])", "", pair[2])]
    bare = text.partition(EXAMPLES)[0]
    return _COUNT.split(_IDS.sub("", bare) if _COUNT.search(bare) else bare)


def _range(spellings: Sequence[str]) -> str:
    if len(set(spellings)) == 1:
        return spellings[0]
    return f"{min(map(int, spellings))} to {max(map(int, spellings))}"
