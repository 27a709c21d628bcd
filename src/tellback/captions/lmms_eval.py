"""Captions in the files that `lmms_eval --log_samples` writes."""

import re
from dataclasses import dataclass
from pathlib import Path

from more_itertools import collapse, first

from tellback.utils.files.text import read_json
from tellback.utils.records import DataFile, Row, index_by_id
from tellback.utils.records.keyed_texts import check_text_length

_FILE_NAME = re.compile(r"(?P<date>.+?)_samples_(?P<task>(?P<family>[^_]+).*)\.jsonl")


@dataclass(frozen=True)
class LoggedCaptions:
    files: frozenset[Path]
    model: str | None
    captions: dict[str, str]


def is_samples_file(file: DataFile) -> bool:
    """Returns whether lmms-eval, and not tellback, logged this file."""
    if file.format not in ("log", "json") or (file.mapping and "doc_id" not in file.mapping):
        return False
    fields = next(file.rows(["id"])).fields
    return "filtered_resps" in fields and "tellback" not in (fields.get("doc") or {})


def find_samples_files(folder: Path) -> list[Path]:
    """Finds the samples files of captioning tasks below a folder."""
    matches = {path: _FILE_NAME.fullmatch(path.name) for path in folder.rglob("*_samples_*.jsonl")}
    return sorted(path for path, name in matches.items() if name and "caption" in name["task"])


def read_logged_captions(path: Path) -> LoggedCaptions:
    """Reads the captions in a samples file and in the other files of the same evaluation, since a
    group such as CaptionQA writes one for each domain."""
    captions, files, model = _read_captions(path), {path.resolve()}, None
    if name := _FILE_NAME.fullmatch(path.name):
        for other in sorted(path.parent.iterdir()):
            sibling = _FILE_NAME.fullmatch(other.name)
            if not sibling or sibling.group("date", "family") != name.group("date", "family"):
                continue
            # The same ids again would be another prompt's captions.
            if captions.keys().isdisjoint(more := _read_captions(other)):
                captions |= more
                files.add(other.resolve())
        results = path.with_name(f"{name['date']}_results.json")
        model = read_json(results).get("model_name") if results.is_file() else None
        model = model or path.resolve().parent.name
    return LoggedCaptions(frozenset(files), model, captions)


def _read_captions(path: Path) -> dict[str, str]:
    """Reads the captions in one lmms-eval samples file, by their item's id."""
    rows = []
    for row in DataFile(path).rows(["filtered_resps"]):
        # Current releases leave out the document, and there CaptionQA's target is the image's id.
        doc = row.fields.get("doc")
        name = doc["id"] if isinstance(doc, dict) and "id" in doc else row.value("target")
        caption = first(collapse([row.fields.get("filtered_resps")]), None)
        rows.append(Row(row.where, {"id": name, "caption": caption}))
    return {
        name: check_text_length(row, row.text("caption"))
        for name, row in index_by_id(rows).items()
        if row.fields["caption"] is not None
    }
