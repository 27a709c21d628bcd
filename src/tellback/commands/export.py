"""`tellback export`: checked files for a leaderboard."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from tellback.analysis import leaderboards
from tellback.analysis.finished import Finished
from tellback.runs.folder import INDEX, RunFolder
from tellback.tasks.benchmark import load_benchmark
from tellback.tasks.captionqa import data as captionqa_data
from tellback.tasks.captions import CaptionOptions, read_captions
from tellback.tasks.crai import data as crai_data
from tellback.tasks.crai import submission
from tellback.tasks.encqa.data import source_rows
from tellback.tasks.options import user_path
from tellback.tasks.scored import Scored, Table
from tellback.utils.errors import InputError
from tellback.utils.files import to_json, write_text
from tellback.utils.tables import to_csv, to_markdown
from tellback.utils.text import read_json


class Exported(TypedDict):
    benchmark: str
    n: int
    tables: list[Table]
    notes: list[str]
    files: dict[str, str]


@dataclass(frozen=True)
class _Request:
    data: str | Path | None
    split: str | None
    output: Path | None
    snap_cs: bool
    raw: bool


def export(
    source: str | Path,
    *,
    output_path: str | Path | None = None,
    data: str | Path | None = None,
    split: str | None = None,
    task: str | None = None,
    snap_cs: bool = False,
    raw: bool = False,
) -> Exported | list[Exported]:
    """Check a run folder, or a CRAI table or archive. With `output_path`, write the submission."""
    path = user_path(source)
    output = None if output_path is None else user_path(output_path)
    if output is not None and (output / INDEX).exists():
        raise InputError(f"{output}: is a run folder. Choose another --output_path.")
    request = _Request(data, split, output, snap_cs, raw)
    if not path.is_dir():
        if data is None or split is None:
            raise InputError(f"{path}: to check its ids, give --data and --split.")
        return _crai_table(path, data, split, request, [])
    folder = RunFolder.existing(path)
    exporters = {"captionqa": _captionqa_run, "encqa": _encqa_run, "crai": _crai_run}
    labels = folder.labels(task=task, split=split)
    chosen = {label: folder.tasks[label]["benchmark"] for label in labels}
    if list(chosen.values()).count("crai") > 1:
        folder.find("crai", task, split)  # a submission is one split, so this asks which
    exported = [
        exporters[b](folder, label, request) for label, b in chosen.items() if b in exporters
    ]
    if not exported:
        raise InputError(f"{path}: holds nothing that has a leaderboard. Use `tellback report`.")
    return exported[0] if len(exported) == 1 else exported


def _written(request: _Request, texts: dict[str, str]) -> dict[str, str]:
    if request.output is None:
        return {}
    for name, text in texts.items():
        write_text(request.output / name, text)
    return {name: str(request.output / name) for name in texts}


def _scored(folder: RunFolder, label: str) -> Scored:
    return Finished(label, folder.file(label, "samples"), folder.tasks[label]).scored


def _captionqa_run(folder: RunFolder, label: str, request: _Request) -> Exported:
    entry, benchmark = folder.tasks[label], load_benchmark("captionqa")
    options = entry["options"]
    items = captionqa_data.load(str(request.data or options["data"] or "") or None, images=False)
    ids = [item.id for item in items.in_split(options["split"])]
    tables, texts, captions = [], {}, {}
    if entry["task"] == benchmark.caption_task or "captioner" in entry:
        captions = read_json(
            folder.file(folder.find("captionqa", benchmark.caption_task), "captions")
        )
    elif Path(options["captions"]).is_file():
        parsed = CaptionOptions(captions=options["captions"], allow_missing=True)
        captions = read_captions(parsed, ids)[0]
    if entry["task"] != benchmark.caption_task:
        scored = _scored(folder, label)
        captions |= {doc["cluster"]: doc["inputs"]["caption"] for doc in scored.docs}  # as scored
        tables = [leaderboards.leaderboard(scored, entry, benchmark.official_reader)]
        texts["leaderboard.md"] = to_markdown(tables)
        texts["captionqa_results.json"] = to_json(leaderboards.authors_results(scored), indent=2)
    texts["captions.json"] = to_json(leaderboards.checked_captions(captions, ids, folder.path), 2)
    notes = [f"All {len(ids)} images have a caption."]
    if len(ids) != leaderboards.LEADERBOARD_IMAGES:
        notes.append(
            f"The leaderboard takes captions of all {leaderboards.LEADERBOARD_IMAGES} images."
        )
    files = _written(request, texts)
    return Exported(benchmark="captionqa", n=len(ids), tables=tables, notes=notes, files=files)


def _encqa_run(folder: RunFolder, label: str, request: _Request) -> Exported:
    scored, source = _scored(folder, label), request.data or folder.tasks[label]["options"]["data"]
    rows = leaderboards.encqa_responses(scored, source_rows(str(source) if source else None)[0])
    columns = list(dict.fromkeys(name for row in rows for name in row))
    texts = {
        f"{label}_responses.csv": to_csv([columns, *([*map(row.get, columns)] for row in rows)]),
        f"{label}_responses.jsonl": "".join(to_json(row) + "\n" for row in rows),
    }
    notes = [f"{scored.title}: {len(rows)} replies, in the column model_response."]
    return Exported(
        benchmark="encqa", n=len(rows), tables=[], notes=notes, files=_written(request, texts)
    )


def _crai_run(folder: RunFolder, label: str, request: _Request) -> Exported:
    entry = folder.tasks[label]
    kind = (
        "calibrated"
        if "calibrated" in entry.get("files", {}) and not request.raw
        else "predictions"
    )
    notes = [f"These are the {'calibrated' if kind == 'calibrated' else 'raw'} scores."]
    data, split = request.data or entry["options"]["data"], entry["options"]["split"]
    return _crai_table(folder.file(label, kind), data, split, request, notes)


def _crai_table(
    path: Path, data: str | Path, split: str, request: _Request, notes: list[str]
) -> Exported:
    ids = [triple.id for triple in crai_data.load(crai_data.split_folder(data, split), gold=False)]
    scores = submission.read_checked(path, ids, as_it_stands=request.output is None)
    if request.output is None and request.snap_cs:
        raise InputError("--snap_cs changes the scores. Add --output_path for the new files.")
    if request.snap_cs:
        scores = submission.snapped(scores)
    files = {}
    if request.output is not None:
        if (
            request.snap_cs
            and path.resolve().parent == request.output.resolve()
            and path.stem == "predictions"
        ):
            raise InputError(f"{path}: would be overwritten. Choose another --output_path.")
        files = submission.write(scores, request.output)
    passed = f"All {len(ids)} items of {split} keep the submission's rules."
    notes = [passed, *notes, *submission.tier_warnings(scores)]
    return Exported(benchmark="crai", n=len(ids), tables=[], notes=notes, files=files)
