"""The harness's samples files, which hold each document with its replies."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tellback.models.reply import Reply
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.tasks.documents import Sample
from tellback.utils.errors import InputError, join_few
from tellback.utils.files import open_atomically, to_utf8_json
from tellback.utils.records import DataFile
from tellback.utils.records.keyed_texts import check_text_length


def read_first_document(file: DataFile) -> Any:
    """Returns the first row's document, or None if this is not a samples file."""
    fields = file.mapping or {}  # whose keys may be ids, and must not be taken for columns
    if file.mapping is None and file.format in ("log", "json"):
        fields = next(file.rows(["id"])).fields
    return fields.get("doc") if "resps" in fields else None


def read_samples(file: DataFile) -> list[Sample]:
    """Reads each document and its replies from a harness samples file. Raises if it is partial."""
    if read_first_document(file) is None:
        raise InputError(
            f"{file.path}: is not a samples file. Pass a run folder, or a samples_*.jsonl file "
            "from lm_eval --log_samples."
        )
    samples, seen, expected = dict[str, Sample](), set(), 0
    for row in file.rows(["doc"]):
        doc, repeats = row.value("doc"), row.value("resps")
        if not isinstance(doc, dict) or "tellback" not in doc:
            raise row.error(
                "this is not a sample of a tellback task. Give a samples file that one of "
                "tellback's tasks wrote."
            )
        if (key := (doc["id"], row.fields.get("filter"))) in seen:
            raise row.error(f"duplicate id {doc['id']}. Give the samples file of a single run.")
        seen.add(key)
        expected = expected or row.fields.get("items_in_file", 0)
        # Each filter has a row with the same replies, and a later one may leave out the question.
        if doc["id"] in samples or row.fields.get("arguments") == {}:
            continue
        if isinstance(doc.get("inputs", {}).get("caption"), str):  # one copy for its questions
            doc["inputs"]["caption"] = sys.intern(doc["inputs"]["caption"])
        media = row.fields.get("arguments", {}).get("gen_args_0", {}).get("arg_2", {})
        # The stock command writes its own rows, so there the details are in the document.
        details = row.fields.get("reply_details") or doc["tellback"].get("replies")
        texts = [check_text_length(row, row.as_text("resps", resps[0])) for resps in repeats]
        pairs = zip(texts, details or [{}] * len(texts), strict=True)
        replies = [Reply.from_stored(*pair) for pair in pairs]
        samples[doc["id"]] = Sample(doc, replies, media.get("visual", []), texts)
    if missing := sorted({name for name, _ in seen} - samples.keys()):
        raise InputError(
            f"{file.path}: lacks the first filter's rows, which hold the questions, for "
            f"{join_few(missing)}. Give the whole file."
        )
    for rows in Counter(name for _, name in seen).values():
        check_item_count(file.path, rows, max(expected, len(samples)))
    return list(samples.values())


def check_item_count(path: Path, count: int, expected: int | None) -> None:
    """Raises if a samples file has fewer items than its run wrote."""
    if count < (expected or 0):
        raise InputError(
            f"{path}: ends early, after {count} of its run's {expected} items. Copy it again, or "
            "run its command again to write it anew from the stored replies."
        )


def write_samples(path: Path, samples: Iterable[Mapping[str, Any]], count: int) -> None:
    """Atomically writes a JSONL samples file in lm-eval's layout. lm-eval's own writer is not
    atomic, and swallows errors."""

    def build_row(sample: Mapping[str, Any]) -> dict[str, Any]:
        """Converts a sample to a row of lm-eval's samples file, with the replies' details."""
        arguments = {
            f"gen_args_{i}": {f"arg_{j}": argument for j, argument in enumerate(request)}
            for i, request in enumerate(sample["arguments"])
        }
        details = [repeats[0].to_details() for repeats in sample["resps"]]
        return {**sample, "arguments": arguments, "reply_details": details, "items_in_file": count}

    with open_atomically(path) as stream:
        stream.writelines(to_utf8_json(build_row(sample)) + b"\n" for sample in samples)


def check_coverage(
    needed: Sequence[str],
    found: Iterable[str],
    path: object,
    *,
    what: str,
    allow_missing: bool,
    remedy: str = "",
) -> list[Note]:
    """Raises if `found` lacks any needed id. With `allow_missing`, returns a note instead."""
    present = dict.fromkeys(found)
    if not (missing := [name for name in needed if name not in present]):
        return []
    summary = f"no {what} for {len(missing)} of {len(needed)} ids: {join_few(missing)}"
    if len(missing) == len(needed):
        others = f" Its own ids are {join_few(present)}." if present else ""
        raise InputError(
            f"{path}: {summary}.{others} Check that it belongs to this data and split."
        )
    if not allow_missing:
        raise InputError(
            f"{path}: {summary}. Add them, {remedy}or score the subset with the option "
            "allow_missing=true (--option allow_missing=true)."
        )
    return [kinds.SUBSET(missing, total=len(needed), what=what)]
