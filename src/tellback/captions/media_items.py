"""Groups the rows of a set into items, each of which is one image or clip and gets one caption."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path

from more_itertools import all_unique, flatten, map_reduce

from tellback.captions.mcqa import Question
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.tasks.documents import Doc
from tellback.utils.identity import Content, find_originals
from tellback.utils.media.images import is_embedded_image
from tellback.utils.records import Row

Locate = Callable[[object, Row], str]  # gives the path or the name of one of a row's media
FindFile = Callable[[str], Path | None]  # gives the file for such a name, where that is known


@dataclass
class MediaItem:
    id: str
    media: tuple[str, ...]
    first_row: Row  # without the media and the questions, which may be large
    cluster: str  # its own id, unless other items have the same image or clip
    # Each id that its rows have, with the media as they are typed there.
    row_ids: dict[str, Content] = field(default_factory=dict)
    questions: list[Question] = field(default_factory=list)
    _counts: Counter[str] = field(default_factory=Counter)

    @property
    def labels(self) -> str:
        """Who wrote its questions, where the row says."""
        return str(self.first_row.fields.get("labels") or "")

    def allocate_question_id(self, row_id: str) -> str:
        """Returns the next question id under a row's id, so that saved replies keep their ids."""
        self._counts[row_id] += 1
        return f"{row_id}/{self._counts[row_id] - 1}"

    def build_identity(self, question_id: str | None = None) -> Doc:
        """Returns the fields that tie a document to this item, or to one of its questions.

        `cluster` groups the errors, `caption_id` finds the caption, and `media_id` is what
        `--limit` counts. `row_ids` finds captions that are given by the ids of the rows.
        """
        fields: Doc = {"cluster": self.cluster}
        if self.cluster != self.id:
            fields |= {"caption_id": self.id, "media_id": self.cluster}
        if list(self.row_ids) != [self.id]:
            row_ids = [question_id.rpartition("/")[0]] if question_id else list(self.row_ids)
            fields["row_ids"] = row_ids
        return fields


def collect_contents(items: Iterable[MediaItem]) -> dict[str, Content]:
    """Returns the media that each id stands for, by the ids of the items and of their rows."""
    of_items, of_rows = {}, dict[str, Content]()
    for item in items:
        of_items[item.id] = next(iter(item.row_ids.values()))
        of_rows |= item.row_ids
    return of_items | of_rows


def note_shared_media(items: Collection[MediaItem]) -> list[Note]:
    """Returns a note if several row ids are about the same image or clip."""
    ids, clusters = sum(len(item.row_ids) for item in items), {item.cluster for item in items}
    return [kinds.SHARED_MEDIA(count=len(clusters), total=ids)] if len(clusters) < ids else []


def group_rows(
    rows: Iterable[Row],
    columns: Sequence[str],
    locate: Locate,
    find_file: FindFile,
    list_column: str,
) -> Iterator[tuple[MediaItem, str, Row]]:
    """Yields (image or clip, row id, row) for each row of a data file.

    `columns` names the columns in which to look for the image or clip.
    Rows about the same image or clip are one item, whatever their ids. A row with a list of
    questions in `list_column` stands alone as an item, but shares a cluster with the others.
    """
    media_rows = _read_media_rows(rows, columns, locate, list_column)
    first_rows = _find_first_rows(media_rows)
    image_names = _name_images(first_rows, find_file)
    standalone = {entry.id for entry in media_rows if entry.row.has(list_column)}
    item_ids = image_names | {row_id: row_id for row_id in standalone}
    items: dict[str, MediaItem] = {}
    for entry in media_rows:
        first, cluster, name = first_rows[entry.id], image_names[entry.id], item_ids[entry.id]
        if name not in items:
            kept = {key: value for key, value in entry.row.fields.items() if key != list_column}
            items[name] = MediaItem(name, first.media, Row(entry.row.where, kept), cluster)
        items[name].row_ids.setdefault(entry.id, Content(first.typed))
    for entry in media_rows:
        yield items[item_ids[entry.id]], entry.id, entry.row


@dataclass
class _MediaRow:
    """A row without the images that it held, which are in the cache now."""

    row: Row
    typed: tuple[str, ...]  # the names in its cell of media
    media: tuple[str, ...]
    id: str = ""


def _read_media_rows(
    rows: Iterable[Row], columns: Sequence[str], locate: Locate, list_column: str
) -> list[_MediaRow]:
    """Gives each row its media and its id. A row without an id is named after its media."""
    media_rows = [_extract_media(row, columns, locate) for row in rows]
    # VLMEvalKit gives an image in one row, and in the others the index of that row.
    indexed = (entry for entry in media_rows if entry.row.has("index") and not entry.typed)
    by_index = {entry.row.label("index").removesuffix(".0"): entry.media for entry in indexed}
    names: dict[tuple[str, ...], str] = {}
    seen = set()
    for entry in media_rows:
        row, typed = entry.row, "+".join(entry.typed)
        if media := by_index.get(typed.removesuffix(".0")):  # pandas may write 7 as 7.0
            entry.media, entry.typed = media, ()
        if "id" in row.fields and "a0" not in row.fields:  # NExT-QA's rows go by their clip
            entry.id = row.label("id")
        elif entry.media:
            name = typed or row.label("index", "") or str(len(names) + 1)
            entry.id = names.setdefault(entry.media, name)
        else:
            kind = columns[0].removesuffix("s")
            raise row.columns.build_error(
                *columns,
                problem=f"has nothing under '{kind}' or 'id'",
                advice=f"Name the {kind} on every row, without merged cells.",
            )
        if entry.id in seen and row.has(list_column):
            raise row.error(f"duplicate id {entry.id}. Give each item its own id.")
        seen.add(entry.id)
    return media_rows


def _extract_media(row: Row, columns: Sequence[str], locate: Locate) -> _MediaRow:
    """Splits a data row into its images or clips and its remaining fields."""
    column = row.find_filled(*columns)
    entries = row.entries(column)
    typed = tuple(
        Row(row.where, {column: e}).label(column) for e in entries if not is_embedded_image(e)
    )
    media = tuple(locate(entry, row) for entry in entries)
    rest = copy(row)
    # The names stay, since a message about a missing column lists them.
    rest.fields = row.fields | dict.fromkeys(row.fields.keys() & {*columns, column})
    return _MediaRow(rest, typed, media)


def _find_first_rows(media_rows: Iterable[_MediaRow]) -> dict[str, _MediaRow]:
    """Returns each id's first row that has media. Raises if an id has other media elsewhere."""
    first_rows: dict[str, _MediaRow] = {}
    for entry in media_rows:
        first = first_rows.setdefault(entry.id, entry)
        if entry.media and not first.media:
            first_rows[entry.id] = entry
        elif entry.media and entry.media != first.media:
            raise entry.row.error(
                f"the id {entry.id} has another image or video than at {first.row.where}. Give "
                "each one its own id, or list an item's images together in one cell."
            )
    return first_rows


def _name_images(first_rows: Mapping[str, _MediaRow], find_file: FindFile) -> dict[str, str]:
    """Returns the name of each id's image or clip. That is its first id. But if any two ids
    have the same path, the ids only name rows, and every image is named by its path."""
    all_media = dict.fromkeys(flatten(entry.media for entry in first_rows.values()))
    originals = find_originals({name: file for name in all_media if (file := find_file(name))})

    def identify_media(entry: _MediaRow) -> object:
        """Returns a key that is equal for rows whose media files are copies of each other."""
        return tuple(originals.get(name, name) for name in entry.media) or entry.id

    groups = list(map_reduce(first_rows.values(), identify_media).values())
    names = [group[0].id for group in groups]
    if not all_unique(entry.media for entry in first_rows.values() if entry.media):
        typed = ["+".join(group[0].typed) or group[0].id for group in groups]
        names = typed if all_unique(typed) else names
    return {entry.id: name for name, group in zip(names, groups, strict=True) for entry in group}
