"""`tellback export`: checked files for a leaderboard."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from tellback.analysis.crai import submission
from tellback.runs.folder import INDEX, RunFolder
from tellback.tasks.crai import data as crai_data
from tellback.tasks.options import user_path
from tellback.tasks.scored import Table
from tellback.utils.errors import InputError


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
) -> Exported:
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
    return _crai_run(folder, folder.find("crai", task=task, split=split), request)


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
