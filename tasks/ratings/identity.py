"""Decides which rows of a table of ratings are one item, and which items are one cluster."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from posixpath import normpath
from unicodedata import normalize

from more_itertools import all_equal, all_unique, map_reduce

from tellback.tasks.ratings.options import RatingsOptions
from tellback.tasks.ratings.tables import RatingsTable, join_labels, read_shared_label
from tellback.utils.files import digest
from tellback.utils.identity import Content, choose_clusters, find_originals
from tellback.utils.media.images import is_embedded_image, resolve_path
from tellback.utils.records import Row
from tellback.utils.records.keyed_texts import FILE_COLUMNS, MEDIA_COLUMNS, read_content

Items = Mapping[str, Sequence[Row]]  # each item's rows, by its id


def choose_key(table: RatingsTable, options: RatingsOptions) -> list[str]:
    """Returns the columns that name an item. Without any, each row is an item."""
    rater = table.columns.find("rater")
    by_id = options.id or (["id"] if table.columns.find("id") else [])
    image = _find_image_column(table) if by_id else table.columns.find("image")
    by_content = _choose_content_key(table, image, options)
    if by_id and by_content and _is_row_level_id(table, by_id, by_content, options):
        # The user's own choice stands, unless the raters show that the rows are of one item.
        each_rater_rates_once = rater and all_unique(
            join_labels(row, [*by_content, rater]) for row in table.rows
        )
        return by_content if each_rater_rates_once or not options.id else by_id
    if rater and not (by_id or by_content):
        table.require("id", ["id"], "With several raters, each row must name its item.")
    return by_id or by_content


def _find_image_column(table: RatingsTable) -> str | None:
    return table.columns.find("image", *MEDIA_COLUMNS, *FILE_COLUMNS)


def unify_spellings(table: RatingsTable) -> None:
    """Spells each image's path and each prompt in every row as its first row does."""
    normalisers = {
        _find_image_column(table): _normalise_path,
        table.columns.find("prompt"): _normalise_text,
    }
    for column, normalise in normalisers.items():
        spellings: dict[str, str] = {}
        for row in table.rows:
            if column and isinstance(text := row.fields.get(column), str):
                row.fields[column] = spellings.setdefault(normalise(text), text)


def _normalise_path(path: str) -> str:
    return path if is_embedded_image(path) else normpath(path.strip().replace("\\", "/"))


def _normalise_text(text: str) -> str:
    return collapse_spaces(normalize("NFC", text))


def _choose_content_key(
    table: RatingsTable, image: str | None, options: RatingsOptions
) -> list[str]:
    """Returns the image column, plus the prompt or the reference if an image has several."""
    if not (image and all(_holds_name(row, image) for row in table.rows)):
        return []
    key = [image]
    for column in (table.columns.find("prompt"), options.reference):
        if column and all(_holds_name(row, column) for row in table.rows):
            pairs = {(join_labels(row, key), row.label(column)) for row in table.rows}
            if not all_unique(name for name, _ in pairs):
                key.append(column)
    return key


def _holds_name(row: Row, column: str) -> bool:
    """Returns whether a cell holds text or an integer, and not embedded data."""
    return row.has(column) and isinstance(row.fields[column], str | int)


def _is_row_level_id(
    table: RatingsTable,
    id_columns: Sequence[str],
    content_columns: Sequence[str],
    options: RatingsOptions,
) -> bool:
    """Returns whether each row has its own id, although some rows are about the same content. Rows
    to which a judge gave different scores must differ, perhaps in a column that is not named."""
    groups = map_reduce(table.rows, lambda row: join_labels(row, content_columns)).values()
    ids = (join_labels(row, id_columns) for row in table.rows)
    if len(groups) == len(table.rows) or not all_unique(ids):
        return False
    return all(
        all_equal(row.fields[column] for row in rows if row.has(column))
        for column in options.judge_columns
        for rows in groups
    )


@dataclass(frozen=True)
class Clusters:
    names: Mapping[str, str]  # by the item's id
    unit: str  # what a cluster is, in the plural


def assign_clusters(table: RatingsTable, items: Items, options: RatingsOptions) -> Clusters:
    """Groups the items by the option `cluster`, or else by a shared prompt, reference or image."""
    if options.cluster:
        names = {
            name: collapse_spaces(read_shared_label(name, rows, options.cluster, None))
            for name, rows in items.items()
        }
        return Clusters(names, f"values of {' and '.join(options.cluster)}")
    first_rows = [rows[0] for rows in items.values()]
    texts = [table.columns.find("prompt"), table.columns.find("prompt_id")]
    images = [table.columns.find("reference"), _find_image_column(table)]
    values = {}
    for column in filter(None, texts):
        values[column] = [_read_cluster_value(row, column) for row in first_rows]
    for column in filter(None, images):
        paths = [_read_cluster_value(row, column) for row in first_rows]
        folder = table.find_image_folder(options)
        originals = find_originals({name: resolve_path(name, folder) for name in paths if name})
        values[column] = [originals.get(name, "") for name in paths]
    if (chosen := choose_clusters(values)) is None:
        return Clusters({name: name for name in items}, "items")
    names = {name: value or name for name, value in zip(items, values[chosen], strict=True)}
    return Clusters(names, f"values of {chosen}")


def _read_cluster_value(row: Row, column: str) -> str:
    """Returns a cell's text, or a digest if it holds embedded data."""
    if not row.has(column):
        return ""
    value = row.fields[column]
    is_text = isinstance(value, str | int) and not is_embedded_image(value)
    return collapse_spaces(str(value)) if is_text else digest(repr(value))


def collapse_spaces(label: str) -> str:
    return " ".join(label.split())


def read_contents(items: Items, options: RatingsOptions) -> dict[str, Content]:
    """Returns each item's image names and prompt, against which a join by id is checked."""
    images = [options.image or "image", *MEDIA_COLUMNS, *FILE_COLUMNS]
    prompt = options.prompt or "prompt"
    columns = {column for rows in items.values() for column in rows[0].fields}
    images = [column for column in images if column in columns]
    if not images and prompt not in columns:
        return {}
    return {name: read_content(rows[0], images, [prompt]) for name, rows in items.items()}


def join_scores(scores: RatingsTable, items: Items, key: Sequence[str]) -> Items:
    """Returns the rows of a judge's scores by the id of their item."""
    if not scores.columns.list_missing(key) or not scores.columns.find("id"):
        scores.require("id", key, "Both files need the columns that name an item.")
        return scores.group_by_item(key)
    # Its column `id` has the items' ids, or those that the rows have in the data.
    by_id = scores.group_by_item(["id"])
    item_ids = {row.label("id", ""): name for name, rows in items.items() for row in rows}
    has_row_ids = by_id.keys() <= item_ids.keys() and not by_id.keys() <= items.keys()
    if not has_row_ids:
        return by_id
    return dict(map_reduce(scores.rows, lambda row: item_ids[row.label("id")]))
