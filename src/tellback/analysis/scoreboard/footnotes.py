"""What keeps a run's score from being the benchmark's own."""

import re

from tellback.results.task_run import TaskRun

# Notes are stored as text, also by the stock command and by release 0.1.0.
_SUBSET = re.compile(r"--limit was set|This is a subset")
_READER = re.compile(r"The reader is .*are official")


def footnotes_of(run: TaskRun) -> list[str]:
    entry, official, footnotes = run.entry, run.benchmark.official_reader, []
    if entry.limit is not None or any(map(_SUBSET.match, entry.warnings)):
        footnotes.append(f"A subset of {len(run.scored.docs):,} items, not the whole set.")
    if not run.benchmark.keeps_splits_apart and entry.options.get("split") not in (None, "all"):
        footnotes.append(f"A subset: only the split {entry.options['split']}.")
    reader = entry.model.name if entry.model else "an unknown reader"
    if official not in (None, reader):
        footnotes.append(f"Unofficial: read by {reader}, not by {official}.")
    if unfinished := run.scored.unfinished.found:
        footnotes.append(f"{len(unfinished):,} unfinished or refused replies score as unparsed.")
    return [*footnotes, *run.findings.footnotes]


def is_footnoted(note: str, run_footnotes: set[str]) -> bool:
    return note in run_footnotes or bool(_SUBSET.match(note) or _READER.match(note))
