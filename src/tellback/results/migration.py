"""What older releases stored, turned into today's form as it is opened.

No other module knows an older format. Nothing here writes to a folder.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tellback.results.notes import REMARK, Note, noted
from tellback.results.record import TaskRecord
from tellback.results.samples import read_samples
from tellback.tasks.documents import Doc, caption_id, captions_read
from tellback.utils.errors import InputError
from tellback.utils.files import digest, file_digest
from tellback.utils.files.text import read_json
from tellback.utils.records import DataFile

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
_DOMAINS = ("nat", "doc", "ecom", "emb")  # the starts of CaptionQA's own ids


def _typed_notes(sentences: Iterable[str]) -> list[Note]:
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


def record(stored: object, label: str, folder: Path) -> TaskRecord:
    """One task's entry in `run.json`, or as much of one as the stock `lm_eval` recorded."""
    if not isinstance(stored, dict):
        return TaskRecord.model_validate(stored)  # which says that it is damaged
    entry = TaskRecord.model_validate(stored | {"label": label, "folder": folder})
    if "typed_caveats" not in stored:
        sentences = entry.notes if stored.get("caveats") is None else stored["caveats"]
        entry.typed_caveats = _typed_notes(s for s in sentences if not _WORKED_OUT.search(s))
    for options in filter(None, [entry.options, entry.caption_options]):
        if "frames" in options:  # bare frames were once the only way to give a clip
            options.setdefault("video_input", "frames")
    if entry.generation_kwargs and not entry.asked_generation_kwargs:
        # Format 1 recorded what was asked for, and not what was used.
        entry.asked_generation_kwargs, entry.generation_kwargs = entry.generation_kwargs, None
    if entry.status == "complete" and "captions" not in entry.file_digests:
        _add_digest_of_captions(entry)
    return entry


def _add_digest_of_captions(entry: TaskRecord) -> None:
    """Format 1 kept no digests, but its samples have the same captions."""
    if (path := entry.file("captions")) and path.is_file():
        is_as_written = False
        with suppress(InputError):
            written = read_samples(DataFile(entry.samples))
            is_as_written = read_json(path) == {row.doc["id"]: row.reply for row in written}
        entry.file_digests = {"captions": file_digest(path) if is_as_written else "edited"}


def samples(entry: TaskRecord, docs: Sequence[Doc]) -> None:
    """Add to a samples file's documents what later formats record."""
    stamp(docs)
    if entry.captioner and not (entry.provenance.replies or entry.options.get("captions")):
        _add_described_media(entry, docs)


def stamp(docs: Sequence[Doc]) -> None:
    first, added = docs[0], dict[str, object]()
    if "instruction" in first.get("inputs", {}):
        added["captions"] = True
    is_captionqa = "choices" in first and "domain" in first["groups"] and "abstention" not in first
    if is_captionqa and "own_set" not in first["tellback"]:
        added["own_set"] = any(doc["id"].split("_")[0] not in _DOMAINS for doc in docs)
    for doc in docs if added else []:
        doc["tellback"] |= added


def _add_described_media(entry: TaskRecord, docs: Sequence[Doc]) -> None:
    """Format 1 recorded a caption's media only with the captioning."""
    with suppress(InputError, LookupError, StopIteration):
        stored = read_json(entry.folder / "run.json")["tasks"].values()
        same = (other for other in stored if other["benchmark"] == entry.benchmark)
        name = next(other["files"]["samples"] for other in same if "captions" in other["files"])
        written = {s.doc["id"]: s for s in read_samples(DataFile(entry.folder / Path(name).name))}
        if all(written[name].reply == text for name, text in captions_read(docs).items()):
            for doc in docs:
                doc["inputs"]["described"] = [digest(written[caption_id(doc)].media)]


def control_scores(entry: TaskRecord) -> dict[str, dict[str, float]] | None:
    """Format 2 kept each question's controls in one file. None if that was lost or edited."""
    if (path := entry.file("controls")) is None:
        return {}
    if not path.is_file() or entry.is_edited("controls"):
        return None
    return {name: scores for name, scores in read_json(path).items() if scores}


def audited_blind_score(entry: TaskRecord) -> dict[str, float]:
    """Format 2 kept only the mean of an audit's blind score, in a file of its own."""
    audit = entry.folder / "audit_questions.json"
    if audit.is_file() and (audited := read_json(audit))["items"] == entry.provenance.questions:
        return {"blind reader, made to guess": audited["scores"]["blind"]["value"]}
    return {}


def noted_file(stored: dict[str, Any]) -> dict[str, Any]:
    """A calibration's summary, or the metadata of a task under the stock `lm_eval`."""
    if "typed_notes" in stored:
        return stored
    return stored | noted(_typed_notes(stored.get("notes", [])))


def calibration(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored no p, and its first table has intervals from another method."""
    is_current = "p" in stored.get("difference", {})
    return noted_file(stored) | {"tables": stored["tables"][0 if is_current else 1 :]}
