"""CaptionQA's images and questions, from the hub or from the user's own file or folder."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Literal

from tellback.tasks.captions import CaptionOptions
from tellback.tasks.documents import interleave
from tellback.tasks.mcqa import Question, read_questions
from tellback.tasks.options import PathOption, user_path
from tellback.utils.errors import InputError, unknown
from tellback.utils.hub import dataset_rows, is_saved_dataset, looks_like_hub_name
from tellback.utils.media import image_path
from tellback.utils.records import Row, read_rows

HUB_NAME = "Borise/CaptionQA"
DOMAINS = {"nat": "natural", "doc": "document", "ecom": "ecommerce", "emb": "embodiedai"}
OTHER_DOMAIN = "other"


class CaptionQAOptions(CaptionOptions):
    split: str = "all"
    prompt: Literal["simple", "short", "long", "taxonomy"] | None = None
    taxonomy: PathOption = None
    yes_no: Literal["official", "paper"] = "official"


@dataclass(frozen=True)
class Item:
    id: str
    domain: str
    images: tuple[str, ...]
    labels: str  # who wrote its questions, where the row says


@dataclass(frozen=True)
class QuestionSet:
    items: list[Item]
    questions: list[Question]  # in the file's order, on which the shuffle depends

    def in_split(self, split: str) -> list[Item]:
        """The items of one domain or of all, with the domains taking turns."""
        domains = {item.domain for item in self.items}
        if split != "all" and split not in domains:
            raise unknown("split", split, domains | {"all"})
        chosen = [item for item in self.items if split in ("all", item.domain)]
        return interleave(chosen, lambda item: item.domain)


def load(options: CaptionQAOptions, *, images: bool) -> QuestionSet:
    """The captioner, the reader and the report share one reading of the data."""
    loaded = options.once("questions", lambda: _read(options.data, images))
    if images and not all(item.images for item in loaded.items):
        return options.once("images", lambda: _read(options.data, images))
    return loaded


def _read(source: str | None, images: bool) -> QuestionSet:
    rows, folder = _rows(source or HUB_NAME, skip=[] if images else ["images", "image"])
    items: dict[str, Item] = {}
    questions: list[Question] = []
    counts: dict[str, int] = {}
    for row in rows:
        name = row.label("id")
        if name in items and row.has("questions"):
            raise row.error(f"duplicate id {name}. Give each item its own.")
        if name not in items:
            domain = row.label("domain", DOMAINS.get(name.split("_")[0], OTHER_DOMAIN))
            paths = _images(row, folder, required=images)
            items[name] = Item(name, domain, paths, str(row.fields.get("labels") or ""))
        asked = list(read_questions(row, name, counts.get(name, 0)))
        counts[name] = counts.get(name, 0) + len(asked)
        questions += asked
    return QuestionSet(list(items.values()), questions)


def _images(row: Row, folder: Path, *, required: bool) -> tuple[str, ...]:
    with nullcontext() if required else suppress(InputError):
        if not (entries := row.entries("images") or row.entries("image")):
            raise row.error("no 'images' to caption. List the image files, or give captions.")
        return tuple(image_path(entry, folder, row) for entry in entries)
    return ()


def _rows(source: str, skip: Sequence[str]) -> tuple[Iterator[Row], Path]:
    """The rows, and the folder that their image paths start from."""
    path = user_path(source)
    if not path.exists() and looks_like_hub_name(source):
        return dataset_rows(source, skip), Path()
    if not path.is_dir():
        return read_rows(path, ["id"], skip), path.parent
    if files := sorted(path.glob("questions.json*"))[-1:]:
        return read_rows(files[0], ["id"], skip), path
    # A copy of the hub set: its card, not the alphabet, orders the domains.
    shards = sorted(chain(path.glob("*.parquet"), path.glob("data/*.parquet")))
    if is_saved_dataset(path) or (shards and (path / "README.md").is_file()):
        return dataset_rows(str(path), skip), path
    if not shards:
        raise InputError(
            f"{path}: holds no questions.jsonl, Parquet files or saved data set. Name the file."
        )
    return chain.from_iterable(read_rows(s, ["id"], skip) for s in _in_hub_order(shards)), path


def _in_hub_order(shards: list[Path]) -> list[Path]:
    order = list(DOMAINS.values())

    def position(shard: Path) -> int:
        return next((i for i, name in enumerate(order) if shard.name.startswith(name)), len(order))

    whole = [shard for shard in shards if shard.stem.split("-")[0] == "all"]
    return whole or sorted(shards, key=position)
