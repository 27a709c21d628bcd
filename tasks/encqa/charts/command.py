"""`tellback charts`: a fresh chart set in EncQA's schema."""

import os
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self

from more_itertools import always_iterable, chunked
from pydantic import BaseModel, Field, PositiveInt, ValidationError
from tqdm import tqdm

from tellback.tasks.encqa.charts import rows
from tellback.tasks.encqa.charts.design import CELLS, Design, Difficulty
from tellback.tasks.encqa.data import ENCODINGS, TASKS
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError, unknown
from tellback.utils.files import replacing
from tellback.utils.render.tables import Printable

_ROWS_IN_A_GROUP = 256


class ChartSet(Printable):
    n: int
    cells: int


class _NumericFlags(BaseModel):
    per_cell: PositiveInt = Field(description="1 or more")
    workers: PositiveInt | None = Field(description="1 or more")
    marks: list[Annotated[int, Field(ge=4, le=12)]] = Field(description="4 to 12")
    min_difference: list[Annotated[float, Field(ge=0.01, le=0.3)]] = Field(
        description="0.01 to 0.3"
    )
    size: list[Annotated[int, Field(ge=128, le=2048)]] = Field(description="128 to 2048")

    @classmethod
    def checked(cls, **values: object) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            allowed = cls.model_fields[name].description
            raise InputError(f"--{name} is {first['input']}. Give {allowed}.") from None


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

    flags = _NumericFlags.checked(
        per_cell=per_cell,
        workers=workers,
        marks=_listed(marks) or [Difficulty.marks],
        min_difference=_listed(min_difference) or [Difficulty.min_difference],
        size=_listed(size) or [Difficulty.size],
    )
    levels = product(flags.marks, flags.min_difference, flags.size)
    difficulties, chosen = [Difficulty(*level) for level in levels], _cells(_listed(cells))
    designs = [
        Design(seed, task, encoding, index, difficulty)
        for difficulty in difficulties
        for task, encoding in chosen
        for index in range(flags.per_cell)
    ]
    files, first_of_each = {"charts": user_path(output_path)}, []
    made = rows.make_rows(designs, flags.workers or os.cpu_count() or 1)
    with (
        replacing(files["charts"]) as stream,
        parquet.ParquetWriter(stream, rows.schema()) as writer,
        tqdm(made, total=len(designs), desc="charts", unit="chart") as progress,
    ):
        for group in chunked(enumerate(progress), _ROWS_IN_A_GROUP):
            writer.write_table(Table.from_pylist([row for _, row in group], rows.schema()))
            first_of_each += [row for index, row in group if index % flags.per_cell == 0]
    if contact_sheet is not None:
        files["contact_sheet"] = user_path(contact_sheet)
        with replacing(files["contact_sheet"]) as stream:
            rows.contact_sheet(first_of_each[: len(chosen)]).save(stream, "PNG", optimize=True)
    note = f"{len(designs)} generated questions in {len(chosen)} cells. They are not EncQA's."
    paths = {kind: str(path) for kind, path in files.items()}
    return {"n": len(designs), "cells": len(chosen), "tables": [], "notes": [note], "files": paths}


def _listed(values: Any) -> list[Any]:
    return list(dict.fromkeys(always_iterable(values)))


def _cells(names: Sequence[str]) -> list[tuple[str, str]]:
    """Each name is a task, an encoding, or `task/encoding`."""
    wanted = {name.strip() for entry in names for name in entry.split(",")}
    for name in wanted - {*TASKS, *ENCODINGS, *map("/".join, CELLS)}:
        raise unknown("cell", name, [*TASKS, *ENCODINGS, *map("/".join, CELLS)])
    return [cell for cell in CELLS if not wanted or wanted & {*cell, "/".join(cell)}]
