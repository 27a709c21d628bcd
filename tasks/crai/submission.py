"""Validates and writes a CRAI-Bench submission."""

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
from tellback.tasks.crai.scoring import Scores, compute_composite
from tellback.tasks.crai.tables import (
    COLUMNS,
    SCORE_COLUMNS,
    collect_judgements,
    read_dimension_scores,
    to_tsv,
)
from tellback.utils.errors import InputError, join_few
from tellback.utils.files import write_text
from tellback.utils.records import Row, index_by_id, read_rows

TABLE_NAME, ARCHIVE_NAME = "predictions.tsv", "predictions.zip"
_ID = re.compile(r"img_[0-9]{3}_v[0-9]")
_PLAIN_NUMBER = re.compile(rb" *-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)? *")
_COMPOSITE_TOLERANCE = 0.01 + 1e-9
_CS_STEP = 0.25
_MAX_TABLE_BYTES = 50_000_000


def _read_validated_scores(path: Path, ids: Sequence[str], *, strict: bool) -> dict[str, Scores]:
    """Validates a table or an archive, and returns its scores in the ids' order.

    `strict` also refuses spellings that tellback reads but the organisers' scorer may not.
    """
    with _extract_table(path) as table:
        rows = index_by_id(read_rows(table, [column.lower() for column in COLUMNS]))
        if strict:
            _check_strict_format(table)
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
        if messages := [
            f"{len(names)} id(s) {kind}: {join_few(names)}"
            for kind, names in problems.items()
            if names
        ]:
            raise InputError(f"{table}: {'; '.join(messages)}. Give every id of the split once.")
        return {name: _read_row_scores(rows[name]) for name in ids}


def _read_row_scores(row: Row) -> Scores:
    """Returns a row's scores, and raises if its composite does not follow from them."""
    scores, stated = read_dimension_scores(row), row.number("crai_composite")
    if abs(stated - compute_composite(scores)) > _COMPOSITE_TOLERANCE:
        raise row.error(
            f"CRAI_composite is {stated}. By the formula it is {compute_composite(scores)}."
        )
    return scores


def _check_strict_format(table: Path) -> None:
    """Raises unless the header and the numbers are written exactly as the organisers expect."""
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
        has_valid_id = _ID.fullmatch(fields.get(b"id", b"").decode(errors="replace"))
        if any(numbers) and has_valid_id and not all(map(_PLAIN_NUMBER.fullmatch, numbers)):
            raise InputError(f"{table}, line {number}: a score is not a plain decimal. {remedy}")


@contextmanager
def _extract_table(path: Path) -> Iterator[Path]:
    """Yields the path itself, or a temporary copy of the table in an archive."""
    if not zipfile.is_zipfile(path):
        yield path
        return
    with TemporaryDirectory() as scratch:
        table = Path(scratch) / TABLE_NAME
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.getinfo(TABLE_NAME).file_size > _MAX_TABLE_BYTES:
                    raise InputError(f"{path}: its {TABLE_NAME} is far too large. Check it.")
                table.write_bytes(archive.read(TABLE_NAME))
            yield table
        except (KeyError, zipfile.BadZipFile, NotImplementedError, RuntimeError):
            raise InputError(
                f"{path}: has no readable {TABLE_NAME} at its top. Zip it again."
            ) from None
        except InputError as error:
            raise InputError(str(error).replace(scratch, str(path))) from None


def _snap_cs(scores: Mapping[str, Scores]) -> dict[str, Scores]:
    """Moves each item's CS score to its nearest tier, upwards on a tie."""
    return {n: s | {"cs": int(s["cs"] / _CS_STEP + 0.5) * _CS_STEP} for n, s in scores.items()}


def export_run(run: TaskRun, flags: ExportFlags) -> Submission:
    """Builds a submission from a run's calibrated scores, or else from its raw ones."""
    calibrated = None if flags.raw else run.record.file("calibrated")
    kind, options = "calibrated" if calibrated else "predictions", run.record.options
    run_flags = replace(flags, data=flags.data or options["data"], split=options["split"])
    notes: list[Note | str] = [f"These are the {'calibrated' if calibrated else 'raw'} scores."]
    if is_edited := run.record.is_edited(kind):
        notes.append(kinds.EDITED_SCORES(file=str(run.record.file(kind))))
    with TemporaryDirectory() as scratch:
        table = run.record.file(kind)
        if table is None or not (calibrated or is_edited):  # as today's parser reads the replies
            write_text(table := Path(scratch) / TABLE_NAME, to_tsv(collect_judgements(run.scored)))
        try:
            submission = export_table(table, run_flags)
        except InputError as error:
            raise InputError(str(error).replace(scratch, str(run.record.folder))) from None
    return replace(submission, notes=[submission.notes[0], *notes, *submission.notes[1:]])


def export_table(path: Path, flags: ExportFlags) -> Submission:
    """Validates a table of scores against its split, and builds the submission's files."""
    if flags.data is None or flags.split is None:
        raise InputError(f"{path}: to check its ids, give --data and --split.")
    folder = data.find_split_folder(flags.data, flags.split)
    ids = [triple.id for triple in data.load_triples(folder, gold=False)]
    scores = _read_validated_scores(path, ids, strict=flags.output is None)
    if flags.snap_cs:
        if flags.output is None:
            raise InputError("--snap_cs changes the scores. Add --output_path for the new files.")
        if path.resolve().parent == flags.output.resolve() and path.stem == "predictions":
            raise InputError(f"{path}: would be overwritten. Choose another --output_path.")
        scores = _snap_cs(scores)
    text, zipped = to_tsv(scores), io.BytesIO()
    member = zipfile.ZipInfo(TABLE_NAME)  # undated, so that the same scores give the same archive
    member.external_attr = 0o644 << 16
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr(member, text, zipfile.ZIP_DEFLATED)
    notes = [f"All {len(ids)} items of {flags.split} keep the submission's rules."]
    if off_tier := sum(snapped != scores[name] for name, snapped in _snap_cs(scores).items()):
        notes.append(
            f"CS is off its five tiers for {off_tier} item(s), which draws only a warning from the "
            "organisers. --snap_cs moves it to the nearest."
        )
    return Submission(len(ids), {TABLE_NAME: text, ARCHIVE_NAME: zipped.getvalue()}, notes)
