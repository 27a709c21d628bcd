"""Captions in the files that `lmms_eval --log_samples` writes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from more_itertools import collapse, first

from tellback.utils.files.text import read_json
from tellback.utils.records import DataFile, Row, by_id
from tellback.utils.records.keyed_texts import within_limit

_NAME = re.compile(r"(?P<date>.+?)_samples_(?P<task>(?P<family>[^_]+).*)\.jsonl")


@dataclass(frozen=True)
class LoggedCaptions:
    files: frozenset[Path]
    model: str | None
    captions: dict[str, str]


def is_samples_file(file: DataFile) -> bool:
    if file.format not in ("log", "json") or (file.mapping and "doc_id" not in file.mapping):
        return False
    fields = next(file.rows(["id"])).fields
    return "filtered_resps" in fields and "tellback" not in (fields.get("doc") or {})


def samples_files(folder: Path) -> list[Path]:
    """Finds the samples files of captioning tasks below a folder."""
    found = {path: _NAME.fullmatch(path.name) for path in folder.rglob("*_samples_*.jsonl")}
    return sorted(path for path, name in found.items() if name and "caption" in name["task"])


def read_evaluation(path: Path) -> LoggedCaptions:
    """A group such as CaptionQA writes a file for each domain, so one file brings the others."""
    captions, files, model = _captions(path), {path.resolve()}, None
    if name := _NAME.fullmatch(path.name):
        for other in sorted(path.parent.iterdir()):
            other_name = _NAME.fullmatch(other.name)
            is_kin = other_name and other_name.group("date", "family") == name.group(
                "date", "family"
            )
            # The same ids again would be another prompt's captions.
            if is_kin and captions.keys().isdisjoint(more := _captions(other)):
                captions |= more
                files.add(other.resolve())
        results = path.with_name(f"{name['date']}_results.json")
        model = read_json(results).get("model_name") if results.is_file() else None
        model = model or path.resolve().parent.name
    return LoggedCaptions(frozenset(files), model, captions)


def _captions(path: Path) -> dict[str, str]:
    rows = by_id(_rows(path))
    return {
        n: within_limit(row, row.text("caption"))
        for n, row in rows.items()
        if row.fields["caption"] is not None
    }


def _rows(path: Path) -> Iterator[Row]:
    """Current releases leave out the document, and there CaptionQA's target is the image's id."""
    for row in DataFile(path).rows(["filtered_resps"]):
        doc = row.fields.get("doc")
        name = doc["id"] if isinstance(doc, dict) and "id" in doc else row.value("target")
        caption = first(collapse([row.fields.get("filtered_resps")]), None)
        yield Row(row.where, {"id": name, "caption": caption})
