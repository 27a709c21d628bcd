"""Designs made into rows of EncQA's schema, on any number of processes."""

import io
import json
import multiprocessing
import textwrap
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from typing import Any

from PIL import Image, ImageDraw

from tellback.tasks.encqa.charts import counts, drawing, quantities
from tellback.tasks.encqa.charts.design import NOMINAL, Design
from tellback.tasks.encqa.data import GENERATOR
from tellback.utils.files import digest

GENERATOR_VERSION = 1  # raise it whenever a seed would give other rows
_CHARTS_WORTH_A_PROCESS = 40
_SHEET_COLUMNS, _TILE, _TILE_TEXT = 6, 330, 66


def schema() -> Any:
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


def unpictured_row(design: Design) -> dict[str, Any]:
    is_nominal = design.encoding in NOMINAL
    puzzle = (counts if is_nominal else quantities).PUZZLES[design.task](design, design.rng("data"))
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
        "chart_spec": json.dumps(drawing.specification(design, puzzle.rows)),
        "split": "generated",
        "canary_guid": None,
    }


def whole_row(design: Design) -> dict[str, Any]:
    row = unpictured_row(design)
    image = drawing.to_png(json.loads(row["chart_spec"]), design.difficulty.size)
    return row | {"image": {"bytes": image, "path": None}}


def make_rows(designs: Sequence[Design], workers: int) -> Iterator[dict[str, Any]]:
    if (processes := min(workers, len(designs) // _CHARTS_WORTH_A_PROCESS)) < 2:
        yield from map(whole_row, designs)
        return
    # Spawned, because the renderer's threads do not survive a fork.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
    try:
        yield from pool.map(whole_row, designs, chunksize=8)
    finally:
        pool.shutdown(cancel_futures=True)


def contact_sheet(rows: Sequence[dict[str, Any]]) -> Image.Image:
    """Each row's picture under its cell, question and answer."""
    lines = -(-len(rows) // _SHEET_COLUMNS)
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
