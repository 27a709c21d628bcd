"""`tellback charts`: write a fresh chart set as rows in EncQA's schema."""

import io
import json
import math
import multiprocessing
import os
import textwrap
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self

from more_itertools import always_iterable, chunked
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field, PositiveInt, ValidationError
from tqdm import tqdm

from tellback.results.notes import Printable, serialise_notes
from tellback.tasks.encqa.charts import counts, drawing, quantities
from tellback.tasks.encqa.charts.design import CELLS, NOMINAL, Design, Difficulty
from tellback.tasks.encqa.data import ENCODINGS, GENERATOR, TASKS
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError, unknown_name_error
from tellback.utils.files import digest, open_atomically

GENERATOR_VERSION = 1  # raise it whenever a seed would give other rows
_ROW_GROUP_SIZE = 256
_MIN_CHARTS_PER_PROCESS = 40
_SHEET_COLUMNS, _TILE, _TILE_TEXT = 6, 330, 66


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
    def parse(cls, **values: object) -> Self:
        """Validates the flags, and raises with the allowed range of the first bad one."""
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
    """Writes `per_cell` questions for each cell, at each combination of the given difficulties."""
    from pyarrow import Table, parquet

    flags = _NumericFlags.parse(
        per_cell=per_cell,
        workers=workers,
        marks=_to_unique_list(marks) or [Difficulty.marks],
        min_difference=_to_unique_list(min_difference) or [Difficulty.min_difference],
        size=_to_unique_list(size) or [Difficulty.size],
    )
    levels = product(flags.marks, flags.min_difference, flags.size)
    difficulties = [Difficulty(*level) for level in levels]
    chosen = _select_cells(_to_unique_list(cells))
    designs = [
        Design(seed, task, encoding, index, difficulty)
        for difficulty in difficulties
        for task, encoding in chosen
        for index in range(flags.per_cell)
    ]
    files, samples = {"charts": user_path(output_path)}, []
    rows = _generate_rows(designs, flags.workers or os.cpu_count() or 1)
    with (
        open_atomically(files["charts"]) as stream,
        parquet.ParquetWriter(stream, _build_schema()) as writer,
        tqdm(rows, total=len(designs), desc="charts", unit="chart", disable=None) as progress,
    ):
        for group in chunked(enumerate(progress), _ROW_GROUP_SIZE):
            writer.write_table(Table.from_pylist([row for _, row in group], _build_schema()))
            samples += [row for index, row in group if index % flags.per_cell == 0]
    if contact_sheet is not None:
        files["contact_sheet"] = user_path(contact_sheet)
        with open_atomically(files["contact_sheet"]) as stream:
            _draw_contact_sheet(samples[: len(chosen)]).save(stream, "PNG", optimize=True)
    note = f"{len(designs)} generated questions in {len(chosen)} cells. They are not EncQA's."
    paths = {kind: str(path) for kind, path in files.items()}
    return {
        "n": len(designs),
        "cells": len(chosen),
        "tables": [],
        **serialise_notes([note]),
        "files": paths,
    }


def _to_unique_list(values: Any) -> list[Any]:
    return list(dict.fromkeys(always_iterable(values)))


def _select_cells(names: Sequence[str]) -> list[tuple[str, str]]:
    """Returns the cells that the names select. Each is a task, an encoding, or `task/encoding`."""
    wanted = {name.strip() for entry in names for name in entry.split(",")}
    known = [*TASKS, *ENCODINGS, *map("/".join, CELLS)]
    if extra := sorted(wanted - set(known)):
        raise unknown_name_error("cell", extra[0], known)
    return [cell for cell in CELLS if not wanted or wanted & {*cell, "/".join(cell)}]


def _build_schema() -> Any:
    """Builds the Arrow schema of EncQA's Parquet file."""
    import pyarrow as pa

    text = pa.string()
    types = dict.fromkeys(("image_path", "question", "true_label"), text)
    types |= {"options": pa.list_(text)}
    types |= dict.fromkeys(
        ("task", "task_details", "encoding", "variable_type", "answer_type"), text
    )
    types |= {"num_marks": pa.int8(), "num_categories": pa.int8(), "chart_spec": text}
    types |= {"image": pa.struct({"bytes": pa.binary(), "path": text})}
    return pa.schema(types | dict.fromkeys(("split", "canary_guid"), text))


def build_row_without_image(design: Design) -> dict[str, Any]:
    """Generates one chart question as a row in EncQA's schema, with its Vega-Lite spec."""
    is_nominal = design.encoding in NOMINAL
    generate = (counts if is_nominal else quantities).PUZZLES[design.task]
    puzzle = generate(design, design.seed_rng("data"))
    details = {"generator": GENERATOR, "generator_version": GENERATOR_VERSION, "seed": design.seed}
    kinds: dict[type, str] = {str: "multiple_choice", list: "set"}
    name = f"{design.index}_{digest([design.seed, asdict(design.difficulty)])[:8]}.png"
    return {
        "image_path": f"generated/{design.task}/{design.encoding}/{name}",
        "question": puzzle.question,
        "true_label": str(puzzle.answer),
        "options": puzzle.options and list(puzzle.options),
        "task": design.task,
        "task_details": json.dumps(details | asdict(design.difficulty) | puzzle.details),
        "encoding": design.encoding,
        "variable_type": "nominal" if is_nominal else "quantitative",
        "answer_type": kinds.get(type(puzzle.answer), "numeric"),
        "num_marks": len(puzzle.rows),
        "num_categories": len({row.get("kind", row.get("label")) for row in puzzle.rows}),
        "chart_spec": json.dumps(drawing.build_spec(design, puzzle.rows)),
        "split": "generated",
        "canary_guid": None,
    }


def _build_row_with_image(design: Design) -> dict[str, Any]:
    """Generates one chart question as a row in EncQA's schema, with its chart as a PNG."""
    row = build_row_without_image(design)
    image = drawing.render_png(json.loads(row["chart_spec"]), design.difficulty.size)
    return row | {"image": {"bytes": image, "path": None}}


def _generate_rows(designs: Sequence[Design], workers: int) -> Iterator[dict[str, Any]]:
    """Yields a question with its rendered chart for each design, in parallel if there are many."""
    if (processes := min(workers, len(designs) // _MIN_CHARTS_PER_PROCESS)) < 2:
        yield from map(_build_row_with_image, designs)
        return
    # Spawned, because the renderer's threads do not survive a fork.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
    try:
        yield from pool.map(_build_row_with_image, designs, chunksize=8)
    finally:
        pool.shutdown(cancel_futures=True)


def _draw_contact_sheet(rows: Sequence[dict[str, Any]]) -> Image.Image:
    """Draws a grid of the rows' charts, each under its cell, question and answer."""
    lines = math.ceil(len(rows) / _SHEET_COLUMNS)
    sheet = Image.new("RGB", (_SHEET_COLUMNS * _TILE, lines * (_TILE + _TILE_TEXT)), "white")
    pen = ImageDraw.Draw(sheet)
    for index, row in enumerate(rows):
        left, top = index % _SHEET_COLUMNS * _TILE, index // _SHEET_COLUMNS * (_TILE + _TILE_TEXT)
        pen.text((left + 6, top + 4), f"{row['task']} / {row['encoding']}", "#555555", font_size=12)
        text = textwrap.fill(f"{row['question']}  => {row['true_label']}", 50)
        pen.multiline_text((left + 6, top + 20), text, "black", font_size=13, spacing=1)
        picture = Image.open(io.BytesIO(row["image"]["bytes"])).convert("RGB")
        picture.thumbnail((_TILE - 8, _TILE - 8))
        sheet.paste(picture, (left + 4, top + _TILE_TEXT))
    return sheet
