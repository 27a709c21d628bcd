"""CaptionQA's images and questions, from the hub or from the user's own file or folder."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

from tellback.captions.captioning import CaptionOptions
from tellback.captions.media_items import MediaItem
from tellback.captions.question_sets import (
    HEADER,
    QuestionSet,
    find_questions_file,
    read_question_set,
)
from tellback.tasks.documents import Doc
from tellback.tasks.options import IS_PROMPT_OPTION, PathOption, user_path
from tellback.utils.errors import InputError, unknown_name_error
from tellback.utils.files import digest
from tellback.utils.files.given import find_media_folder
from tellback.utils.media.images import resolve_image_path
from tellback.utils.records import Row, read_rows
from tellback.utils.records.hub import is_saved_dataset, looks_like_hub_name, read_dataset_rows

HUB_NAME = "Borise/CaptionQA"
DOMAINS = {"nat": "natural", "doc": "document", "ecom": "ecommerce", "emb": "embodiedai"}
OTHER_DOMAIN = "other"
PUBLIC_IMAGES, _PUBLIC_QUESTIONS = 657, 8492
_IMAGE_COLUMNS = ("images", "image", "image_path")
_PromptName = Literal["simple", "short", "long", "taxonomy"]


class CaptionQAOptions(CaptionOptions):
    split: str = "all"
    prompt: Annotated[_PromptName | None, IS_PROMPT_OPTION] = None
    taxonomy: Annotated[PathOption, IS_PROMPT_OPTION] = None
    yes_no: Literal["official", "paper"] = "official"


def get_domain(item: MediaItem) -> str:
    """Returns an image's CaptionQA domain, from its `domain` column or its id's prefix."""
    return item.first_row.label("domain", DOMAINS.get(item.id.split("_")[0], OTHER_DOMAIN))


def select_split(loaded: QuestionSet, split: str) -> list[MediaItem]:
    """Returns the items of one domain, or of all."""
    domains = set(map(get_domain, loaded.items))
    if split != "all" and split not in domains:
        raise unknown_name_error("split", split, domains | {"all"})
    return [item for item in loaded.items if split in ("all", get_domain(item))]


def is_public_set(options: CaptionQAOptions, loaded: QuestionSet) -> bool:
    """Returns whether this is CaptionQA's public set, or a copy with the same ids and counts."""
    if options.data in (None, HUB_NAME):
        return True
    prefixes = {item.id.split("_")[0] for item in loaded.items}
    if len(loaded.items) != PUBLIC_IMAGES or prefixes != DOMAINS.keys():
        return False
    is_relabelled = any(item.labels for item in loaded.items)
    return not is_relabelled and sum(q.is_usable for q in loaded.questions) == _PUBLIC_QUESTIONS


def is_own_set(docs: Sequence[Doc]) -> bool:
    """Returns whether the documents are a user's own questions, and not CaptionQA's."""
    return bool(docs[0]["tellback"].get("own_set"))


def load_question_set(options: CaptionQAOptions, *, images: bool) -> QuestionSet:
    """Loads the set once for the captioner, the reader and the report, and again only for
    images."""
    loaded = options.load_once("questions", lambda: _read_with_needed_images(options, images))
    if images and not all(item.media for item in loaded.items):
        return options.load_once("images", lambda: _read_with_needed_images(options, images))
    return loaded


def _read_with_needed_images(options: CaptionQAOptions, images: bool) -> QuestionSet:
    """Reads the set. The public set's large images are skipped unless they are to be shown. In any
    other set, only the images can tell which rows belong together."""
    loaded = _read_set(options, images, skip=[] if images else _IMAGE_COLUMNS)
    if is_public_set(options, loaded):
        for item in loaded.items:
            item.cluster = item.id
    elif not (images or any(item.media for item in loaded.items)):
        loaded = _read_set(options, images, skip=[])
    if images and (without_images := [item for item in loaded.items if not item.media]):
        raise without_images[0].first_row.error(
            "this row has no 'images' to caption. List the image files, or give captions."
        )
    return loaded


def _read_set(options: CaptionQAOptions, images: bool, skip: Sequence[str]) -> QuestionSet:
    """Reads the multiple-choice questions. With `images`, an invalid image entry is an error."""
    rows, folder = _open_rows(options, skip)

    def locate_image(entry: object, row: Row) -> str:
        """Returns an image's path, or a digest of its entry if it is missing and not needed."""
        with nullcontext() if images else suppress(InputError):  # reading needs no images
            return resolve_image_path(entry, folder, row)
        return digest(entry)

    return read_question_set(rows, _IMAGE_COLUMNS, locate_image, Path)


def _open_rows(options: CaptionQAOptions, skip: Sequence[str]) -> tuple[Iterator[Row], Path]:
    """Returns the rows, and the folder that their image paths start from."""
    source = options.data or HUB_NAME
    path = user_path(source)
    if not path.exists() and looks_like_hub_name(source):
        return read_dataset_rows(source, skip, options), Path()
    if not path.is_dir():
        return read_rows(path, HEADER, skip, options), find_media_folder(path)
    if file := find_questions_file(path):
        return read_rows(file, HEADER, skip, options), path
    # A copy of the hub set: its card, not the alphabet, orders the domains.
    shards = sorted(chain(path.glob("*.parquet"), path.glob("data/*.parquet")))
    if is_saved_dataset(path) or (shards and (path / "README.md").is_file()):
        return read_dataset_rows(str(path), skip, options), path
    if not shards:
        raise InputError(
            f"{path}: holds no questions.jsonl, Parquet files or saved data set. Name the file."
        )
    by_shard = (read_rows(shard, HEADER, skip, options) for shard in _sort_shards(shards))
    return chain.from_iterable(by_shard), path


def _sort_shards(shards: list[Path]) -> list[Path]:
    """Returns the shards of the split `all`, or else every shard in the hub's order of domains."""
    order = list(DOMAINS.values())

    def get_domain_index(shard: Path) -> int:
        return next((i for i, name in enumerate(order) if shard.name.startswith(name)), len(order))

    combined = [shard for shard in shards if shard.stem.split("-")[0] == "all"]
    return combined or sorted(shards, key=get_domain_index)
