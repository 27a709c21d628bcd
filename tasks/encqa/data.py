"""EncQA's questions: the released Parquet file, a saved data set, or the generator's JSON files."""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any

from tellback.tasks.options import Options, user_path
from tellback.utils.errors import InputError, excerpt
from tellback.utils.files import download
from tellback.utils.files.given import find_media_folder
from tellback.utils.media.images import resolve_image_path, resolve_path
from tellback.utils.records import Row, read_rows
from tellback.utils.records.hub import is_saved_dataset, looks_like_hub_name, read_dataset_rows

RELEASE_URL = (
    "https://raw.githubusercontent.com/apple/ml-encqa/"
    "93fde0f5697d0cd5bcc491c37fd38d42c030965d/data/encqa_v1.parquet"
)
RELEASE_BLOB_ID = "587d48636d19dfd5db4551f71fdeb2574bc5ed91"

ENCODINGS = ("position", "length", "area", "color_quantitative", "color_nominal", "shape")
TASKS = (
    "retrieve_value",
    "find_extrema",
    "find_anomaly",
    "filter_values",
    "compute_derived_value_exact",
    "compute_derived_value_relative",
    "correlate_values",
    "correlate_values_relative",
)
GENERATOR = "tellback"  # in the task_details of generated rows
ANSWER_TYPES = ("multiple_choice", "numeric", "set")
_COLUMNS = ("question", "true_label", "answer_type", "task", "encoding")

Answer = str | float | list[str]


@dataclass(frozen=True)
class ChartQuestion:
    index: int
    chart: str  # the same for questions about one picture
    text: str
    options: tuple[str, ...]
    answer_type: str
    answer: Answer
    task: str
    encoding: str
    details: dict[str, Any]
    image: str | None


def load_questions(options: Options, *, images: bool) -> list[ChartQuestion]:
    rows, folder = open_rows(options.data, options)
    questions = [_read_question(index, row, folder, images) for index, row in enumerate(rows)]
    if not questions:
        raise InputError(f"{options.data}: holds no rows. Give a set in EncQA's schema.")
    return questions


def open_rows(source: str | None, options: object) -> tuple[Iterator[Row], Path]:
    """Returns the rows, and the folder that their image paths start from."""
    if source is None:
        path = download(RELEASE_URL, RELEASE_BLOB_ID, "encqa_v1.parquet")
    else:
        path = user_path(source)
        if not path.exists() and looks_like_hub_name(source):
            return read_dataset_rows(source, (), options), Path()
    if is_saved_dataset(path):
        return read_dataset_rows(str(path), (), options), path
    files = _find_data_files(path) if path.is_dir() else [path]
    rows = chain.from_iterable(read_rows(file, _COLUMNS, ["chart_spec"], options) for file in files)
    return rows, find_media_folder(files[0])


def _find_data_files(folder: Path) -> Sequence[Path]:
    """Returns a folder's one Parquet file, or else its JSON files. Raises if it has neither."""
    for pattern in ("*.parquet", "synthetic_data/*.json", "*.json"):
        if files := sorted(folder.glob(pattern)):
            if len(files) > 1 and pattern == "*.parquet":
                raise InputError(f"{folder}: holds several Parquet files. Name one of them.")
            return files
    raise InputError(f"{folder}: holds no Parquet file, saved data set or JSON. Name the file.")


def _read_question(index: int, row: Row, folder: Path, images: bool) -> ChartQuestion:
    answer_type = row.label("answer_type")
    if answer_type not in ANSWER_TYPES:
        raise row.error(f"answer_type is {excerpt(answer_type)}. Use {', '.join(ANSWER_TYPES)}.")
    options = () if answer_type == "numeric" else tuple(row.texts("options"))
    if answer_type != "numeric" and not options:
        raise row.error(f"a {answer_type} question has no 'options'. List them.")
    embedded = row.fields.get("image")
    return ChartQuestion(
        index=index,
        chart=row.label("image_path", "") or _identify_image(embedded) or f"row {index}",
        text=row.require_text("question"),
        options=options,
        answer_type=answer_type,
        answer=_read_true_answer(row, answer_type, options),
        task=row.label("task"),
        encoding=row.label("encoding"),
        details=_read_task_details(row),
        image=_resolve_image_path(row, folder) if images else None,
    )


def _read_true_answer(row: Row, answer_type: str, options: Sequence[str]) -> Answer:
    """Returns a row's `true_label` as a number, an option or a sorted list of options."""
    if answer_type == "numeric":
        return row.number("true_label")
    if answer_type == "set" and "true_label" in row.fields:
        members = row.texts("true_label")
    else:
        members = [row.text("true_label")]
    offered = {option.strip().lower() for option in options}
    if foreign := [member for member in members if member.strip().lower() not in offered]:
        raise row.error(
            f"true_label {excerpt(foreign[0])} is not among the options. Correct the label or the "
            "options."
        )
    if answer_type == "set":
        return sorted(member.strip().lower() for member in members)
    return members[0].strip()


def _read_task_details(row: Row) -> dict[str, Any]:
    """Returns a row's `task_details` as a dictionary, which is empty if they are malformed."""
    details = row.fields.get("task_details") or {}
    try:
        details = json.loads(details) if isinstance(details, str) else details
    except (ValueError, RecursionError):
        return {}  # only a breakdown depends on them
    return details if isinstance(details, dict) else {}


def _identify_image(image: object) -> str | None:
    """Returns a digest of an embedded image, or else its path, if it has either."""
    if isinstance(image, dict) and "sha256" in image:  # given in Python, and in the cache now
        return str(image["sha256"])[:16]
    content = (image.get("bytes") or image.get("path")) if isinstance(image, dict) else image
    if isinstance(content, bytes):
        return sha256(content).hexdigest()[:16]
    return content if isinstance(content, str) else None


def _resolve_image_path(row: Row, folder: Path) -> str:
    if row.has("image"):
        return resolve_image_path(row.value("image"), folder, row)
    # The generator's paths start at the folder above its JSON files.
    candidates = [
        resolve_path(row.text("image_path"), f) for f in (folder, folder.absolute().parent)
    ]
    return str(next((path for path in candidates if path.is_file()), candidates[0]))


def shuffle_options(question: ChartQuestion) -> list[str]:
    """Returns the options in an order that is seeded by the question, and so alike in any
    subset."""
    options = sorted(question.options)
    random.Random(f"{question.chart}\n{question.text}").shuffle(options)
    return options
