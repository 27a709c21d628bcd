"""The rated items as documents, and the scores that a judge has given them already."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Self

from more_itertools import duplicates_everseen

from tellback.results.notes import NoteKind
from tellback.results.scored import Replies
from tellback.tasks.documents import Doc, Documents
from tellback.tasks.options import user_path
from tellback.tasks.ratings.harshness import Ratings, remove_harshness
from tellback.tasks.ratings.identity import (
    assign_clusters,
    choose_key,
    collapse_spaces,
    join_scores,
    read_contents,
    unify_spellings,
)
from tellback.tasks.ratings.options import RatingsOptions
from tellback.tasks.ratings.rubrics import load_rubrics
from tellback.tasks.ratings.scales import check_rater_scales
from tellback.tasks.ratings.tables import RatingsTable, Scale, number_in, shared_label
from tellback.utils.errors import InputError, first_few
from tellback.utils.files.given import media_folder
from tellback.utils.identity import check_join
from tellback.utils.media.images import image_path
from tellback.utils.records import Row

_MOST_LEVELS = 100
_TRAIN = ("train", "training")
_HELD_OUT = NoteKind(
    "held_out",
    "The metrics leave out the {count} of {total} items whose {column} is train.",
    effect="footnote",
)
_ROWS_ARE_ITEMS = NoteKind(
    "rows_are_items",
    "Each of the {count} rows counts as an item. If an item has a row for each rater, add the "
    "options `id` and `rater`.",
)
Scores = float | dict[str, float]  # of one item: its only one, or one for each dimension


@dataclass(frozen=True)
class Setup:
    """What every document's stamp says of its set and of its judge."""

    dimensions: Sequence[str]
    scale: Scale | None
    judge_scale: Scale | None
    is_given: bool  # the scores come from a column, and not from a model's replies
    unit: str  # what a cluster is, in the plural

    @classmethod
    def of(cls, doc: Doc) -> Self:
        return cls(*map(doc["tellback"].__getitem__, cls.__annotations__))

    @property
    def largest_error(self) -> float | None:
        """None unless the judge and the people are known to share a scale."""
        if self.scale and list(self.scale) == list(self.judge_scale or ()):
            return self.scale[1] - self.scale[0]
        return None

    def scores(self, row: Sequence[float]) -> Scores:
        return dict(zip(self.dimensions, row, strict=True)) if row[1:] else row[0]

    def row(self, scores: Scores) -> list[float]:
        return [scores[n] for n in self.dimensions] if isinstance(scores, dict) else [scores]


class RatedItems(Documents):
    options: RatingsOptions
    table: RatingsTable
    key: Sequence[str]  # the columns that make an item's id
    items: Mapping[str, Sequence[Row]]  # by that id


def documents(options: RatingsOptions, inputs: bool) -> Documents:
    table = options.once("table", lambda: _table(options))
    rater, image, prompt = map(table.columns.find, ("rater", "image", "prompt"))
    is_live = inputs and not options.judge  # a report also asks for the images of stored scores
    key, rubrics = choose_key(table, options), load_rubrics(options, prompt) if is_live else []
    items = table.by_item(key)
    clusters = assign_clusters(table, items, options)
    setup = _setup(options, len(rubrics), clusters.unit)
    if is_live:
        table.columns.require("image", advice="A live judge needs each item's image.")
    docs = RatedItems([])
    docs.options, docs.table, docs.key, docs.stamp = options, table, key, asdict(setup)
    docs.items = items
    docs.contents = read_contents(items, options)
    for name, rows in items.items():
        _check_raters(name, rows, rater, table)
    ratings = {name: _read_ratings(rows, rater, options) for name, rows in items.items()}
    check_rater_scales(table, options)
    levelled = remove_harshness(ratings)
    for name, rows in items.items():
        docs.append(doc := _document(name, rows, options, clusters.names[name]))
        if rated := sorted(ratings[name].values()):
            doc["target"] = setup.scores(list(map(fmean, zip(*rated, strict=True))))
        if len(rated) > 1:
            doc["ratings"] = sorted(levelled[name].values())
        if prompt:
            doc["prompt"] = shared_label(name, rows, [prompt], "")
        if inputs:
            shown = filter(None, [options.reference, image])
            doc["inputs"] = {
                "images": [_image(name, rows, column, options, table) for column in shown],
                "rubrics": rubrics,
                "scale": setup.judge_scale,
            }
    _check_labels(docs)
    docs.notes += [_ROWS_ARE_ITEMS(count=len(docs))] * (not (key or options.raters))
    return docs


def _table(options: RatingsOptions) -> RatingsTable:
    if options.data is None:
        raise InputError("ratings needs a table of human ratings. Give its file as --data.")
    if options.raters and (options.rater or options.human != ["human"]):
        raise InputError("`raters` names all the ratings. Leave out `human` and `rater`.")
    human = options.rating_columns
    table = RatingsTable.read(
        user_path(options.data), [*human, *options.id, "id", "image"], options
    )
    advice = "If there are no human ratings, write --option human=none."
    table.require("raters", options.raters)
    table.require("human", human, "" if "human" in options.model_fields_set else advice)
    for option in ("id", "cluster"):
        table.require(option, getattr(options, option))
    for option in ("covariate", "split", "reference"):
        table.columns.find(option)
    unify_spellings(table)
    return table


def _setup(options: RatingsOptions, rubrics: int, unit: str) -> Setup:
    count = rubrics or max((len(judge.split("+")) for judge in options.judge), default=1)
    unrated = [f"rating_{number}" for number in range(1, count + 1)] if count > 1 else ["rating"]
    return Setup(
        dimensions=options.human if options.is_rated else unrated,
        scale=options.scale,
        judge_scale=options.judge_scale if options.judge else options.live_scale,
        is_given=bool(options.judge),
        unit=unit,
    )


def _check_raters(name: str, rows: Sequence[Row], rater: str | None, table: RatingsTable) -> None:
    """Rows that only seem to be of one item would be averaged as if they were its raters."""
    others = "name all the columns that tell items apart, as in --option id=COLUMN,COLUMN"
    columns = f"The columns are {first_few(table.columns.names, 20)}."
    if rows[1:] and rater is None:
        raise rows[1].error(
            f"the item {name} is on several rows. If each is one rater's, add --option "
            f"rater=COLUMN. Otherwise {others}. {columns}"
        )
    for row in duplicates_everseen(rows, lambda row: row.label(rater)) if rater else []:
        raise row.error(
            f"the rater {row.label(str(rater))} has rated the item {name} before. Remove one of "
            f"the rows, or {others}. {columns}"
        )


def _document(name: str, rows: Sequence[Row], options: RatingsOptions, cluster: str) -> Doc:
    level = options.covariate and collapse_spaces(
        shared_label(name, rows, [options.covariate], "none")
    )
    doc: Doc = {
        "id": name,
        "cluster": cluster,
        "groups": {options.covariate: level} if level else {},
        "target": None,
    }
    if options.split and shared_label(name, rows, [options.split], "").lower() in _TRAIN:
        doc["is_train"] = True
    return doc


def _read_ratings(rows: Sequence[Row], rater: str | None, options: RatingsOptions) -> Ratings:
    ratings: Ratings = {}
    for row in rows:
        numbers = {
            name: number_in(row, name, options.scale, "scale") for name in options.rating_columns
        }
        present = {name: number for name, number in numbers.items() if number is not None}
        if options.raters:
            ratings |= {name: [number] for name, number in present.items()}
        elif 0 < len(present) < len(numbers):
            empty = first_few(name for name in numbers if name not in present)
            raise row.error(f"{empty} is empty. Fill it in, or score each dimension by itself.")
        elif present:
            ratings[row.label(rater) if rater else ""] = list(present.values())
    return ratings


def _image(
    name: str, rows: Sequence[Row], column: str, options: RatingsOptions, table: RatingsTable
) -> str:
    if isinstance(entry := rows[0].value(column), str | int):
        entry = shared_label(name, rows, [column], None)
    folder = user_path(options.images) if options.images else media_folder(table.path)
    return image_path(entry, folder, rows[0])


def _check_labels(docs: RatedItems) -> None:
    options, path = docs.options, docs.table.path
    if options.is_rated and all(doc["target"] is None for doc in docs):
        raise InputError(
            f"{path}: {first_few(options.human)} is empty in every row. Name another column, or "
            "write --option human=none."
        )
    if len(levels := {label for doc in docs for label in doc["groups"].values()}) > _MOST_LEVELS:
        raise InputError(
            f"{path}: the covariate {options.covariate} has {len(levels):,} values, and may have "
            f"{_MOST_LEVELS}. Name a column of categories, such as the generator."
        )
    if column := options.split:
        count = sum("is_train" in doc for doc in docs)
        if not 0 < count < len(docs):
            found = first_few(dict.fromkeys(row.label(column, "") for row in docs.table.rows))
            raise InputError(
                f"{path}: the column {column} has {found}. To split by it, it must say train for "
                "some items and something else for the others."
            )
        docs.notes.append(_HELD_OUT(count=count, total=len(docs), column=column))


def given_scores(path: Path, docs: Documents) -> Replies | None:
    """A judge's column becomes the replies. Without that option, the file must hold replies."""
    assert isinstance(docs, RatedItems)
    options, dimensions = docs.options, docs.stamp["dimensions"]
    named, columns = options.signed_judge_columns, options.judge_columns
    is_the_data = path.resolve() == docs.table.path.resolve()
    table = (
        docs.table if is_the_data else RatingsTable.read(path, [*columns, *docs.key, "id"], options)
    )
    if not columns:
        if table.columns.find("response", "model_response") is None:
            table.require("judge", ["judge"], "The judge's scores need a column.")
            raise InputError(f"{path}: name the judge's scores, as in --option judge=judge.")
        return None
    table.require("judge", columns)
    assert isinstance(dimensions, list)
    if len(columns) not in (1, len(dimensions)):
        raise InputError(
            f"The judge {options.judge[0]} has {len(columns)} columns, and the human ratings have "
            f"{len(dimensions)}. Name one column, or one for each dimension with + between them."
        )
    if not (docs.key or is_the_data):
        raise InputError(
            f"{path}: its rows cannot be matched with those of the data. Name a column that both "
            f"files have, with --option id=COLUMN. It has {first_few(table.columns.names, 20)}."
        )
    joined = join_scores(table, docs.items, docs.key)
    if not is_the_data:
        check_join(read_contents(joined, options), docs.contents, path)
    repeats = len(dimensions) // len(columns)
    parts = [(column, name.startswith("-")) for column, name in zip(columns, named, strict=True)]
    return {
        name: [_score(name, rows, *part, options.judge_scale) for part in parts] * repeats
        for name, rows in joined.items()
    }


def _score(
    name: str, rows: Iterable[Row], column: str, is_reversed: bool, scale: Scale | None
) -> str:
    scores = {number_in(row, column, scale, "judge_scale"): row for row in rows}
    scores.pop(None, None)
    if len(scores) > 1:
        raise [*scores.values()][1].error(
            f"the item {name} has several scores under {column}: {first_few(scores, 3)}. Keep one."
        )
    if (score := next(iter(scores), None)) is None:
        return ""
    return repr(sum(scale or ()) - score if is_reversed else score)
