"""`tellback charts`: a fresh chart set in EncQA's schema."""

import os
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from more_itertools import always_iterable, chunked
from tqdm import tqdm

from tellback.results.notes import Printable, noted
from tellback.tasks.encqa.charts import rows
from tellback.tasks.encqa.charts.design import CELLS, Design, Difficulty
from tellback.tasks.encqa.data import ENCODINGS, TASKS
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError, unknown
from tellback.utils.files import replacing

_ROWS_IN_A_GROUP = 256


class ChartSet(Printable):
    n: int
    cells: int


def charts(
    *,
    output_path: str | Path,
    seed: int = 0,
    per_cell: int = 50,
    cells: str | Sequence[str] | None = None,
    marks: int | Sequence[int] | None = None,
    min_difference: float | Sequence[float] | None = None,
    size: int | Sequence[int] | None = None,
    workers: int | None = None,
    contact_sheet: str | Path | None = None,
) -> ChartSet:
    """Write `per_cell` questions for each cell, at each combination of the difficulties given."""
    from pyarrow import Table, parquet

    if per_cell < 1 or (workers is not None and workers < 1):
        raise InputError("--per_cell and --workers must be 1 or more.")
    given = {"marks": marks, "min_difference": min_difference, "size": size}
    levels = [_listed(value) or [getattr(Difficulty, name)] for name, value in given.items()]
    difficulties, chosen = (
        [Difficulty(*level) for level in product(*levels)],
        _cells(_listed(cells)),
    )
    designs = [
        Design(seed, task, encoding, index, difficulty)
        for difficulty in difficulties
        for task, encoding in chosen
        for index in range(per_cell)
    ]
    files, first_of_each = {"charts": user_path(output_path)}, []
    made = rows.make_rows(designs, workers or os.cpu_count() or 1)
    with (
        replacing(files["charts"]) as stream,
        parquet.ParquetWriter(stream, rows.schema()) as writer,
        tqdm(made, total=len(designs), desc="charts", unit="chart") as progress,
    ):
        for group in chunked(enumerate(progress), _ROWS_IN_A_GROUP):
            writer.write_table(Table.from_pylist([row for _, row in group], rows.schema()))
            first_of_each += [row for index, row in group if index % per_cell == 0]
    if contact_sheet is not None:
        files["contact_sheet"] = user_path(contact_sheet)
        with replacing(files["contact_sheet"]) as stream:
            rows.contact_sheet(first_of_each[: len(chosen)]).save(stream, "PNG", optimize=True)
    note = f"{len(designs)} generated questions in {len(chosen)} cells. They are not EncQA's."
    paths = {kind: str(path) for kind, path in files.items()}
    return {"n": len(designs), "cells": len(chosen), "tables": [], **noted([note]), "files": paths}


def _listed(values: Any) -> list[Any]:
    return list(dict.fromkeys(always_iterable(values)))


def _cells(names: Sequence[str]) -> list[tuple[str, str]]:
    """Each name is a task, an encoding, or `task/encoding`."""
    wanted = {name.strip() for entry in names for name in entry.split(",")}
    for name in wanted - {*TASKS, *ENCODINGS, *map("/".join, CELLS)}:
        raise unknown("cell", name, [*TASKS, *ENCODINGS, *map("/".join, CELLS)])
    return [cell for cell in CELLS if not wanted or wanted & {*cell, "/".join(cell)}]
