"""Upgrades what older releases stored to the current format, as it is opened.

No module outside this package knows an older format. Nothing here writes to a folder.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tellback.models.checkpoint.sources import PATH_ARGUMENTS
from tellback.models.record import SERVED
from tellback.models.reply import Reply
from tellback.results import kinds
from tellback.results.notes import KINDS, REMARK, Note, NoteKind, parse_notes, serialise_notes
from tellback.results.record import DataSet, TaskRecord
from tellback.results.samples import read_first_document, read_samples
from tellback.tasks.documents import Doc, Sample, collect_input_captions, get_caption_id
from tellback.utils.errors import InputError
from tellback.utils.files import digest, file_digest
from tellback.utils.files.text import read_json
from tellback.utils.records import DataFile

_FIRST_DIGIT_MEANS = NoteKind(
    "first_digit_means",
    "The ratings of {count} of {total} items are means that an earlier release took at the first "
    "digit of a reply, which is wrong if the judge began with a list or a count.[ Run the command "
    "again, which asks for them anew.]",
    "warning",
    footnote="An earlier release took {count:,} of {total:,} ratings at a reply's first digit, "
    "so they may be wrong.",
)
# Formats 1 and 2 kept notes only as sentences. These patterns find the ones that are footnotes.
_FIRST_ITEMS = NoteKind(
    "first_items",
    "--limit was set: {task} covers its first {count} items.",
    footnote=kinds.SUBSET.footnote,
    is_of_a_sample=True,
)
_SENTENCES = {
    "first_items": r"--limit was set: (?P<task>\S+) covers its first (?P<count>\d+) items\.",
    "subset": r"This is a subset, not the whole benchmark: no (?P<what>\w+) for (?P<count>\d+) of "
    r"(?P<total>\d+) ids: (?P<ids>.*)\.",
    "public_questions": r"These are the public questions only, .*",
    "paper_rule": r"With yes_no=paper, .*",
    "not_its_own_score": r"(?P<set>\S+)'s questions were answered from captions, .*",
    "cut_off": r"(?P<stage>\S+): the limit of (?P<tokens>\d+) tokens cut off replies for "
    r"(?P<count>\d+) of (?P<total>\d+) items: (?P<ids>.*)\.",
    "video_input": r"The model got each clip as (?P<how>.*)\.",
}
# These are now computed from the record and the replies each time that a run is opened.
_RECOMPUTED = re.compile(r"^The reader is .*are official|^WARNING: MOST REPLIES|items are unparsed")
_API_BACKEND = re.compile("completions|chat|litellm")  # in a backend's name
_MEAN = re.compile(r"\d+\.\d{6}")  # a first-digit mean, stored in place of its reply's text
_PATH_KEYS = (*PATH_ARGUMENTS, "base")
_DOMAINS = ("nat", "doc", "ecom", "emb")  # the starts of CaptionQA's own ids


def _parse_note(sentence: str) -> Note:
    """Turns the sentence of a note in format 1 or 2 into a typed note."""
    for kind, pattern in _SENTENCES.items():
        if match := re.fullmatch(pattern, sentence):
            facts = match.groupdict()
            count, total = (int(facts.pop(n)) if n in facts else None for n in ("count", "total"))
            stage = facts.pop("stage", None)
            return Note(kind, "note", count, total, facts=facts, stage=stage)
    text, _, example = sentence.removeprefix("WARNING: ").partition(" For example ")
    is_warning = sentence.startswith("WARNING: ")
    return REMARK(examples=[example] if example else [], is_warning=is_warning, text=text)


def read_records(index: Mapping[str, Any], folder: Path) -> list[TaskRecord]:
    """Returns the records of all the stages in an index, including attempts at replacing one."""
    entries = [*index["tasks"].items(), *index.get("replacements", {}).items()]
    records = [parse_record(entry, label, folder) for label, entry in entries]
    if index["format_version"] > 3:
        return records
    records = [_replace_outside_note_kinds(record) for record in records]
    by_label = {record.label: record for record in records}
    for label, record in by_label.items():
        if record.control_of in by_label:  # an audit's control has no options that name its set
            by_label[label] = record.replace(data_set=by_label[record.control_of].data_set)
    return list(by_label.values()) + _read_pending_marks(records, folder)


def _read_pending_marks(records: Sequence[TaskRecord], folder: Path) -> list[TaskRecord]:
    """Returns an attempt for each result that a command of format 3 had begun to replace."""
    return [
        record.replace(status="incomplete", files={}, metrics={})
        for record in records
        if record.status == "complete"
        and not record.preparatory
        and (folder / "replies" / f"{record.benchmark}.pending").exists()
    ]


def _replace_outside_note_kinds(record: TaskRecord) -> TaskRecord:
    """Keeps each note of an outside benchmark's own kind as its sentence. Up to format 3, the
    name of such a kind did not begin with that benchmark's folder."""
    notes, sentences = record.typed_caveats, record.caveats or []
    if len(notes) != len(sentences) or all(note.kind in KINDS for note in notes):
        return record
    pairs = zip(notes, sentences, strict=True)
    notes = [note if note.kind in KINDS else _parse_note(text) for note, text in pairs]
    return record.replace(typed_caveats=notes)


def parse_record(stored: object, label: str, folder: Path) -> TaskRecord:
    """Parses a stage's entry in `run.json`, or as much of one as the stock `lm_eval` recorded."""
    if not isinstance(stored, dict):
        return TaskRecord.model_validate(stored)  # which says that it is damaged
    record = TaskRecord.model_validate(stored | {"label": label, "folder": folder})
    if "data_set" in stored:
        return record
    record = _upgrade_settings(record)
    if "typed_caveats" not in stored:
        sentences = record.notes if stored.get("caveats") is None else stored["caveats"]
        notes = [_parse_note(text) for text in sentences if not _RECOMPUTED.search(text)]
        record = record.replace(typed_caveats=notes)
    if "answered_by" not in stored and (record.captioner or record.options.get("captions")):
        record = record.replace(answered_by="reader")
    if record.status == "complete" and "captions" not in record.file_digests:
        record = _add_digest_of_captions(record)
    return _warn_of_first_digit_means(_upgrade_silent_captions_note(record))


def _warn_of_first_digit_means(record: TaskRecord) -> TaskRecord:
    """Adds a warning if the samples have the flag `is_mean`, which marked first-digit means."""
    decoding, path = record.asked_generation_kwargs, record.file("samples")
    if not path or (decoding and not decoding.expected_over):
        return record
    with suppress(InputError, OSError), path.open("rb") as stream:
        if any(b'"is_mean"' in line for line in stream):  # much faster than parsing
            samples = read_samples(DataFile(path))
            if ids := [s.doc["id"] for s in samples if any(map(_MEAN.fullmatch, s.replies))]:
                note = _FIRST_DIGIT_MEANS(ids, total=len(samples))
                return record.replace(typed_caveats=[note, *record.typed_caveats])
    return record


def _upgrade_settings(record: TaskRecord) -> TaskRecord:
    """Returns the record with its data set, options, models and decoding in today's form."""
    changes: dict[str, Any] = {"data_set": DataSet.from_options(record.options)}
    for name, model in {"model": record.model, "captioner": record.captioner}.items():
        if model:
            revisions = _upgrade_revisions(model.revisions)
            changes[name] = model.model_copy(update={"revisions": revisions})
    for name in ("options", "caption_options"):
        options = getattr(record, name) or {}
        if "frames" in options:  # bare frames were once the only way to give a clip
            changes[name] = {"video_input": "frames"} | options
    if record.scored_from:  # `tellback score` once copied these options without their controls
        switched_off = dict.fromkeys(record.options.keys() & {"blind", "direct"}, False)
        changes["options"] = changes.get("options", record.options) | switched_off
    if record.generation_kwargs and not record.asked_generation_kwargs:
        # Format 1 recorded what was asked for, and not what was used.
        changes |= {"asked_generation_kwargs": record.generation_kwargs, "generation_kwargs": None}
    return record.replace(**changes)


def _upgrade_silent_captions_note(record: TaskRecord) -> TaskRecord:
    """Gives today's kind to the note on captions without a claim, which once had no document."""
    notes, old_kind = record.typed_caveats, kinds.NO_DOCUMENTS.name
    if all(note.kind != old_kind for note in notes) or "samples" not in record.files:
        return record
    with suppress(InputError):
        if "among" in read_first_document(DataFile(record.samples)):
            silent = kinds.SILENT_CAPTIONS
            notes = [silent(n.ids, total=n.total) if n.kind == old_kind else n for n in notes]
            return record.replace(typed_caveats=notes)
    return record


def _upgrade_revisions(stored: Mapping[str, str]) -> dict[str, str]:
    """Returns a model's revisions under the current keys, not the arguments that named them."""
    renamed = {"lora_local_path": "peft"}
    if "base" in stored:
        renamed |= {"pretrained": "peft", "base": "pretrained"}
    revisions = {}
    for key, revision in stored.items():
        # A folder's revision was a digest of file times, which must not be compared with content.
        suffix = " folder" if key in _PATH_KEYS and len(revision) == 32 else ""
        value = upgrade_served_description(revision) if key == SERVED else revision
        revisions[renamed.get(key, key) + suffix] = value
    return revisions


def upgrade_served_description(description: str) -> str:
    """Removes llama.cpp's context size, which is a setting, from a served model's description."""
    return re.sub(r"'n_ctx': \d+, |, 'n_ctx': \d+|(?:, )?\{'n_ctx': \d+\}", "", description)


def _add_digest_of_captions(record: TaskRecord) -> TaskRecord:
    """Returns a format 1 record with a digest by which an edit of its captions file shows. That
    format kept no digests, but its samples have the same captions."""
    path = record.file("captions")
    if not (path and path.is_file()):
        return record
    with suppress(InputError):
        written = read_samples(DataFile(record.samples))
        if read_json(path) == {row.doc["id"]: row.reply for row in written}:
            return record.replace(file_digests={"captions": file_digest(path)})
    return record.replace(file_digests={"captions": "edited"})


def upgrade_samples(record: TaskRecord, samples: list[Sample]) -> None:
    """Adds to the documents and replies, in place, what later formats record."""
    upgrade_stamps(docs := [sample.doc for sample in samples])
    if not record.benchmark and record.model and _API_BACKEND.search(record.model.backend or ""):
        # Under the stock command a failed request became an empty reply, with nothing to mark it.
        for reply in (reply for sample in samples for reply in sample.replies):
            reply.is_missing = not (reply or reply.cut_off or reply.has_reasoning)
    if record.captioner and not (record.provenance.replies or record.options.get("captions")):
        _add_described_media(record, docs)
    if "among" in docs[0] and all(doc["among"] for doc in docs):
        samples += _restore_silent_captions(record, docs[0])
    if any(note.kind == _FIRST_DIGIT_MEANS.name for note in record.typed_caveats):
        for sample in samples:
            sample.doc["tellback"]["is_mean"] = True  # for the file that `tellback score` writes
            for reply in filter(_MEAN.fullmatch, sample.replies):
                reply.mean = float(reply)


def _restore_silent_captions(record: TaskRecord, claim: Doc) -> list[Sample]:
    """Returns a sample for each caption without a claim, which only a note once named."""
    blank = {"groups": {}, "target": "", "question": "", "among": 0, "tellback": claim["tellback"]}
    return [
        Sample({"id": f"{name}/none", "cluster": name, "made_from": name} | blank, [Reply("")])
        for note in record.typed_caveats
        if note.kind == kinds.SILENT_CAPTIONS.name
        for name in note.ids
    ]


def upgrade_stamps(docs: Sequence[Doc]) -> None:
    """Adds to the documents' `tellback` field, in place, the keys that later formats have."""
    first, added = docs[0], dict[str, object]()
    if "instruction" in first.get("inputs", {}) and "question" not in first:
        added["captions"] = True
    is_captionqa = "choices" in first and "domain" in first["groups"] and "abstention" not in first
    if is_captionqa and "own_set" not in first["tellback"]:
        added["own_set"] = any(doc["id"].split("_")[0] not in _DOMAINS for doc in docs)
    if "abstention" in first and "aspect" in first["groups"] and "set" not in first["tellback"]:
        added["set"] = "nextqa"  # only its questions got an aspect
    for doc in docs:
        doc["tellback"] |= added


def _add_described_media(record: TaskRecord, docs: Sequence[Doc]) -> None:
    """Adds the digest of each caption's media, which format 1 kept only with the captioning."""
    with suppress(InputError, LookupError, StopIteration):
        stored = read_json(record.folder / "run.json")["tasks"].values()
        same = (other for other in stored if other["benchmark"] == record.benchmark)
        name = next(other["files"]["samples"] for other in same if "captions" in other["files"])
        written = {s.doc["id"]: s for s in read_samples(DataFile(record.folder / Path(name).name))}
        if all(written[name].reply == text for name, text in collect_input_captions(docs).items()):
            for doc in docs:
                doc["inputs"]["described"] = [digest(written[get_caption_id(doc)].media)]


def read_old_control_scores(record: TaskRecord) -> dict[str, dict[str, float]]:
    """Returns the control scores of a format 2 folder, or none if their file is lost or edited."""
    if not ((path := record.file("controls")) and path.is_file()) or record.is_edited("controls"):
        return {}
    return {name: scores for name, scores in read_json(path).items() if scores}


def read_old_blind_score(record: TaskRecord) -> dict[str, float]:
    """Returns the mean score of a reader without captions, from the audit in a format 2 folder.
    The result is empty if there is no audit, or if it is of other questions."""
    audit = record.folder / "audit_questions.json"
    if audit.is_file() and (audited := read_json(audit))["items"] == record.provenance.questions:
        return {"blind reader, made to guess": audited["scores"]["blind"]["value"]}
    return {}


def upgrade_notes(stored: dict[str, Any]) -> dict[str, Any]:
    """Adds typed notes to an old calibration summary, or to the stock `lm_eval`'s task metadata."""
    if "typed_notes" in stored:
        return stored
    return stored | serialise_notes(map(_parse_note, stored.get("notes", [])))


def upgrade_stock_metadata(stored: dict[str, Any], task: str, limit: int | None) -> dict[str, Any]:
    """Updates the task metadata of an old stock `lm_eval` run. It gets a note if the run had a
    `--limit`, since the harness then took the first documents and not a fair sample."""
    metadata = upgrade_notes(stored)
    if "limit" in metadata or not limit:
        return metadata
    notes = [*parse_notes(metadata), _FIRST_ITEMS(count=limit, task=task)]
    return metadata | serialise_notes(notes) | {"limit": limit}


def upgrade_calibration(stored: dict[str, Any]) -> dict[str, Any]:
    """Upgrades a summary. Format 1 has no p-value, and loses its table of outdated intervals."""
    is_current = "p" in stored.get("difference", {})
    for row in stored["tables"][0]["rows"]:  # formats 1 and 2 gave two systems this label
        row[0] = f"calibrated without {stored['covariate']}" if row[0] == "calibrated" else row[0]
    return upgrade_notes(stored) | {"tables": stored["tables"][0 if is_current else 1 :]}
