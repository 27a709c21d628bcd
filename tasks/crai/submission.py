"""The rules of a CRAI-Bench submission, and writing one that keeps them."""

import io
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tellback.results import kinds
from tellback.results.notes import Note
from tellback.tasks.benchmark import ExportFlags, Submission, TaskRun
from tellback.tasks.crai import data
from tellback.tasks.crai.scoring import Scores, composite
from tellback.tasks.crai.tables import (
    COLUMNS,
    SCORE_COLUMNS,
    judgements_of,
    read_dimensions,
    to_tsv,
)
from tellback.utils.errors import InputError, first_few
from tellback.utils.files import write_text
from tellback.utils.records import Row, by_id, read_rows

TABLE_NAME, ARCHIVE_NAME = "predictions.tsv", "predictions.zip"
_ID = re.compile(r"img_[0-9]{3}_v[0-9]")
_PLAIN_NUMBER = re.compile(rb" *-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)? *")
_COMPOSITE_TOLERANCE = 0.01 + 1e-9
_CS_STEP = 0.25
_LARGEST_TABLE = 50_000_000


def read_checked(path: Path, ids: Sequence[str], *, as_it_stands: bool) -> dict[str, Scores]:
    """Check a table or an archive against every rule, and return its scores in the ids' order.

    `as_it_stands` also refuses spellings that tellback reads but the organisers' scorer may not.
    """
    with _table_in(path) as table:
        rows = by_id(read_rows(table, [column.lower() for column in COLUMNS]))
        if as_it_stands:
            _check_spelling(table)
        problems = {
            "not of the form img_NNN_vN": [name for name in rows if not _ID.fullmatch(name)],
            "missing": [name for name in ids if name not in rows],
            "not in the split": sorted(rows.keys() - set(ids)),
            "blank, as after an unparsed reply (`tellback calibrate` predicts those)": [
                name
                for name, row in rows.items()
                if not any(row.has(c.lower()) for c in SCORE_COLUMNS)
            ],
        }
        if found := [f"{len(v)} id(s) {kind}: {first_few(v)}" for kind, v in problems.items() if v]:
            raise InputError(f"{table}: {'; '.join(found)}. Give every id of the split once.")
        return {name: _checked_scores(rows[name]) for name in ids}


def _checked_scores(row: Row) -> Scores:
    scores, stated = read_dimensions(row), row.number("crai_composite")
    if abs(stated - composite(scores)) > _COMPOSITE_TOLERANCE:
        raise row.error(f"CRAI_composite is {stated}. By the formula it is {composite(scores)}.")
    return scores


def _check_spelling(table: Path) -> None:
    remedy = "Add --output_path to have it written correctly."
    header, *lines = (line.split(b"\t") for line in table.read_bytes().splitlines())
    if not {column.encode() for column in COLUMNS} <= set(header):
        raise InputError(
            f"{table}, line 1: must be the tab-separated header {' '.join(COLUMNS)}, in UTF-8 with "
            f"no byte-order mark. {remedy}"
        )
    for number, cells in enumerate(lines, 2):
        fields = dict(zip(header, cells, strict=False))
        numbers = [fields.get(column.encode(), b"") for column in COLUMNS[1:]]
        plain = _ID.fullmatch(fields.get(b"id", b"").decode(errors="replace"))
        if any(numbers) and plain and not all(map(_PLAIN_NUMBER.fullmatch, numbers)):
            raise InputError(f"{table}, line {number}: a score is not a plain decimal. {remedy}")


@contextmanager
def _table_in(path: Path) -> Iterator[Path]:
    if not zipfile.is_zipfile(path):
        yield path
        return
    with TemporaryDirectory() as scratch:
        table = Path(scratch) / TABLE_NAME
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.getinfo(TABLE_NAME).file_size > _LARGEST_TABLE:
                    raise InputError(f"{path}: its {TABLE_NAME} is far too large. Check it.")
                table.write_bytes(archive.read(TABLE_NAME))
            yield table
        except (KeyError, zipfile.BadZipFile, NotImplementedError, RuntimeError):
            raise InputError(
                f"{path}: has no readable {TABLE_NAME} at its top. Zip it again."
            ) from None
        except InputError as error:
            raise InputError(str(error).replace(scratch, str(path))) from None


def snapped(scores: Mapping[str, Scores]) -> dict[str, Scores]:
    """CS moved to its nearest tier, upwards on a tie."""
    return {n: s | {"cs": int(s["cs"] / _CS_STEP + 0.5) * _CS_STEP} for n, s in scores.items()}


def tier_warnings(scores: Mapping[str, Scores]) -> list[str]:
    off = [name for name, tiered in snapped(scores).items() if tiered != scores[name]]
    if not off:
        return []
    return [
        f"CS is off its five tiers for {len(off)} item(s), which draws only a warning from the "
        "organisers. --snap_cs moves it to the nearest."
    ]


def of_run(run: TaskRun, flags: ExportFlags) -> Submission:
    calibrated = None if flags.raw else run.record.file("calibrated")
    kind, options = "calibrated" if calibrated else "predictions", run.record.options
    run_flags = replace(flags, data=flags.data or options["data"], split=options["split"])
    notes: list[Note | str] = [f"These are the {'calibrated' if calibrated else 'raw'} scores."]
    if is_edited := run.record.is_edited(kind):
        notes.append(kinds.EDITED_SCORES(file=str(run.record.file(kind))))
    with TemporaryDirectory() as scratch:
        table = run.record.file(kind)
        if table is None or not (calibrated or is_edited):  # as today's parser reads the replies
            write_text(table := Path(scratch) / TABLE_NAME, to_tsv(judgements_of(run.scored)))
        try:
            made = of_file(table, run_flags)
        except InputError as error:
            raise InputError(str(error).replace(scratch, str(run.record.folder))) from None
    return replace(made, notes=[made.notes[0], *notes, *made.notes[1:]])


def of_file(path: Path, flags: ExportFlags) -> Submission:
    if flags.data is None or flags.split is None:
        raise InputError(f"{path}: to check its ids, give --data and --split.")
    ids = [t.id for t in data.load(data.split_folder(flags.data, flags.split), gold=False)]
    scores = read_checked(path, ids, as_it_stands=flags.output is None)
    if flags.snap_cs:
        if flags.output is None:
            raise InputError("--snap_cs changes the scores. Add --output_path for the new files.")
        if path.resolve().parent == flags.output.resolve() and path.stem == "predictions":
            raise InputError(f"{path}: would be overwritten. Choose another --output_path.")
        scores = snapped(scores)
    text, zipped = to_tsv(scores), io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr(_undated(TABLE_NAME), text, zipfile.ZIP_DEFLATED)
    passed = f"All {len(ids)} items of {flags.split} keep the submission's rules."
    files: dict[str, str | bytes] = {TABLE_NAME: text, ARCHIVE_NAME: zipped.getvalue()}
    return Submission(len(ids), files, [passed, *tier_warnings(scores)])


def _undated(name: str) -> zipfile.ZipInfo:
    """Leaves out the date, so that the same scores give the same archive."""
    member = zipfile.ZipInfo(name)
    member.external_attr = 0o644 << 16
    return member
