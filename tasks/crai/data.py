"""CRAI-Bench in the organisers' folder layout."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tellback.tasks.crai.scoring import TOP_RATING, compute_composite
from tellback.tasks.crai.tables import read_dimension_scores
from tellback.tasks.options import Options, PathOption, user_path
from tellback.utils.errors import InputError, join_few, unknown_name_error
from tellback.utils.records import Row, index_by_id, read_rows

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")


class CraiOptions(Options):
    split: str = "dev"
    culture: str = "Qatari"
    rubric: PathOption = None
    expected: bool = False

    def generation_kwargs(self, task_config: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the setting that asks for the probability-weighted rating, if `expected`."""
        if self.expected and task_config.get("requests_per_document", 1) == 1:
            raise InputError("The option `expected` belongs to crai_dimensions. Use that task.")
        return {"expected_over": list(range(TOP_RATING + 1))} if self.expected else {}


@dataclass(frozen=True)
class Triple:
    id: str
    image_id: str
    caption: str
    labels: dict[str, str]  # version, category, and the tables' other columns
    gold: dict[str, float] | None  # the five dimensions and the composite
    row: Row


def find_split_folder(data: str | Path | None, split: str) -> Path:
    if data is None:
        raise InputError(
            "CRAI needs its data. Download CRAI-Bench by the links in task2 of "
            "github.com/ImageEval2026/ImageEval2026-tasks, and give the folder of its splits as "
            "the option `data` (--data)."
        )
    root = user_path(data)
    splits = [path.parent.name for path in root.glob("*/captions.tsv")]
    if split in splits:
        return root / split
    if splits:
        raise unknown_name_error(f"split of {root}:", split, splits)
    if (root / "captions.tsv").is_file():
        raise InputError(
            f"{root}: is the folder of a single split. Give its parent as the data, and "
            f"{root.name} as the split."
        )
    raise InputError(f"{root}: holds no {split}/captions.tsv. Give the organisers' data folder.")


def load_triples(folder: Path, *, gold: bool = True, options: object = None) -> list[Triple]:
    """Reads a split's (photo, caption, generated image) items. `gold` adds the human scores."""
    rows = read_rows(folder / "captions.tsv", ["id", "image_id", "caption"], options=options)
    captions = index_by_id(rows)
    gold_path = folder / "gold_human.tsv"
    gold_rows = index_by_id(read_rows(gold_path, ["id"])) if gold_path.exists() else {}
    if gold_rows and (unmatched := sorted(captions.keys() ^ gold_rows.keys())):
        raise InputError(
            f"{gold_path}: {len(unmatched)} id(s) are not in both this file and captions.tsv: "
            f"{join_few(unmatched)}. Make the two agree."
        )
    return [
        Triple(
            id=name,
            image_id=row.label("image_id"),
            caption=row.text("caption").strip(),
            labels=(_read_labels(gold_rows[name]) if gold_rows else {}) | _read_labels(row),
            gold=_read_gold_scores(gold_rows[name]) if gold_rows and gold else None,
            row=row,
        )
        for name, row in captions.items()
    ]


def _read_labels(row: Row) -> dict[str, str]:
    """Returns a row's non-empty metadata: all columns but the id, the caption and the scores."""
    names = [n for n in row.fields if n not in ("id", "caption") and not n.startswith("crai_")]
    return {name: label for name in names if (label := row.label(name, ""))}


def _read_gold_scores(row: Row) -> dict[str, float]:
    """Returns a row's human scores by dimension, with the stated or computed composite."""
    scores = read_dimension_scores(row)
    stated = (
        row.number("crai_composite")
        if "crai_composite" in row.fields
        else compute_composite(scores)
    )
    if not -0.1 <= stated <= 1:
        raise row.error(f"CRAI_composite is {stated}. It must be from -0.1 to 1.")
    return scores | {"composite": stated}


def find_image_pair(folder: Path, triple: Triple) -> list[str]:
    """Returns the paths of the reference photo and of the generated image."""
    paths = []
    for kind, stem in (("ref", triple.image_id), ("generated", triple.id)):
        if (path := find_image(folder, kind, stem)) is None:
            raise triple.row.error(
                f"no image imgs/{kind}/{stem}.png, .jpg or .jpeg in {folder}. Add it."
            )
        paths.append(str(path.absolute()))
    return paths


def find_image(folder: Path, kind: str, stem: str) -> Path | None:
    """Returns `imgs/<kind>/<stem>` with an image suffix, in the folder or its parent, or None."""
    suffixes = [*_IMAGE_SUFFIXES, *map(str.upper, _IMAGE_SUFFIXES)]
    bases = (folder, folder.parent)
    paths = (base / "imgs" / kind / f"{stem}{suffix}" for base in bases for suffix in suffixes)
    return next((path for path in paths if path.is_file()), None)
