"""What older releases stored, turned into today's form as it is opened.

No other module knows an older format. Nothing here writes to a folder.
"""

import re
from collections.abc import Iterable
from typing import Any

from tellback.results.notes import REMARK, Note, noted

# Formats 1 and 2 kept notes only as sentences. These patterns find the ones that are footnotes.
_SENTENCES = {
    "limit": r"--limit was set: (?P<task>\S+) covers its first (?P<count>\d+) items\.",
    "subset": r"This is a subset, not the whole benchmark: no (?P<what>\w+) for (?P<count>\d+) of "
    r"(?P<total>\d+) ids: (?P<ids>.*)\.",
    "public_questions": r"These are the public questions only, .*",
    "paper_rule": r"With yes_no=paper, .*",
    "not_its_own_score": r"(?P<set>\S+)'s questions were answered from captions, .*",
    "video_input": r"The model got each clip as (?P<how>.*)\.",
}
# These are now worked out from the record and the replies each time that a run is opened.
_WORKED_OUT = re.compile(r"^The reader is .*are official|^WARNING: MOST REPLIES|items are unparsed")


def typed_notes(sentences: Iterable[str]) -> list[Note]:
    return list(map(_note, sentences))


def _note(sentence: str) -> Note:
    for kind, pattern in _SENTENCES.items():
        if found := re.fullmatch(pattern, sentence):
            facts = found.groupdict()
            count, total = (int(facts.pop(n)) if n in facts else None for n in ("count", "total"))
            return Note(kind, "note", count, total, facts=facts)
    text, _, example = sentence.removeprefix("WARNING: ").partition(" For example ")
    is_warning = sentence.startswith("WARNING: ")
    return REMARK(examples=[example] if example else [], is_warning=is_warning, text=text)


def record(stored: dict[str, Any]) -> dict[str, Any]:
    """One task's entry in `run.json`."""
    if "typed_caveats" in stored:
        return stored
    sentences = stored.get("notes", []) if stored.get("caveats") is None else stored["caveats"]
    kept = (sentence for sentence in sentences if not _WORKED_OUT.search(sentence))
    return stored | {"typed_caveats": typed_notes(kept)}


def noted_file(stored: dict[str, Any]) -> dict[str, Any]:
    """A calibration's summary, or the metadata of a task under the stock `lm_eval`."""
    if "typed_notes" in stored:
        return stored
    return stored | noted(typed_notes(stored.get("notes", [])))


def calibration(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored no p, and its first table has intervals from another method."""
    is_current = "p" in stored.get("difference", {})
    return noted_file(stored) | {"tables": stored["tables"][0 if is_current else 1 :]}
