"""Loads the rated items as documents, and a judge's existing scores as replies."""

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
from tellback.tasks.ratings.tables import RatingsTable, Scale, read_rating_cell, read_shared_label
from tellback.utils.errors import InputError, join_few
from tellback.utils.identity import check_join
from tellback.utils.media.images import resolve_image_path
from tellback.utils.records import Row

_MAX_COVARIATE_LEVELS = 100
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
class RatingSetup:
    """The dimensions and scales of a set and its judge, as stamped on every document."""

    dimensions: Sequence[str]
    scale: Scale | None
    judge_scale: Scale | None
    is_given: bool  # the scores come from a column, and not from a model's replies
    unit: str  # what a cluster is, in the plural

    @classmethod
    def from_doc(cls, doc: Doc) -> Self:
        return cls(*map(doc["tellback"].__getitem__, cls.__annotations__))

    @property
    def largest_error(self) -> float | None:
        """The width of the scale, or None unless the judge is known to share the human scale."""
        if self.scale and list(self.scale) == list(self.judge_scale or ()):
            return self.scale[1] - self.scale[0]
        return None

    def row_to_scores(self, row: Sequence[float]) -> Scores:
        """Returns a list of scores as a dictionary by dimension, or as a number if only one."""
        return dict(zip(self.dimensions, row, strict=True)) if len(row) > 1 else row[0]

    def scores_to_row(self, scores: Scores) -> list[float]:
        """Returns a number, or a dictionary by dimension, as a list in the dimensions' order."""
        return [scores[n] for n in self.dimensions] if isinstance(scores, dict) else [scores]


class RatedItems(Documents):
    options: RatingsOptions
    table: RatingsTable
    key: Sequence[str]  # the columns that make an item's id
    items: Mapping[str, Sequence[Row]]  # by that id


def build_documents(options: RatingsOptions, inputs: bool) -> Documents:
    """Builds a document for each rated item, whose target is the mean of its human ratings."""
    table = options.load_once("table", lambda: _load_table(options))
    rater, image, prompt = map(table.columns.find, ("rater", "image", "prompt"))
    is_live = inputs and not options.judge  # a report also asks for the images of stored scores
    key = choose_key(table, options)
    rubrics = load_rubrics(options, prompt) if is_live else []
    items = table.group_by_item(key)
    clusters = assign_clusters(table, items, options)
    setup = _build_setup(options, len(rubrics), clusters.unit)
    if is_live:
        table.columns.require("image", advice="A live judge needs each item's image.")
    docs = RatedItems([])
    docs.options, docs.table, docs.key, docs.stamp = options, table, key, asdict(setup)
    docs.items = items
    docs.contents = read_contents(items, options)
    for name, rows in items.items():
        _check_raters(name, rows, rater, table)
    ratings = {name: _read_ratings_by_rater(rows, rater, options) for name, rows in items.items()}
    check_rater_scales(table, options)
    debiased = remove_harshness(ratings)
    for name, rows in items.items():
        docs.append(doc := _start_document(name, rows, options, clusters.names[name]))
        if rated := sorted(ratings[name].values()):
            doc["target"] = setup.row_to_scores(list(map(fmean, zip(*rated, strict=True))))
        if len(rated) > 1:
            doc["ratings"] = sorted(debiased[name].values())
        if prompt:
            doc["prompt"] = read_shared_label(name, rows, [prompt], "")
        if inputs:
            columns = filter(None, [options.reference, image])
            images = [_resolve_image_path(name, rows, column, docs) for column in columns]
            doc["inputs"] = {"images": images, "rubrics": rubrics, "scale": setup.judge_scale}
    _check_labels(docs)
    if not (key or options.raters):
        docs.notes.append(_ROWS_ARE_ITEMS(count=len(docs)))
    return docs


def _load_table(options: RatingsOptions) -> RatingsTable:
    """Reads the table of human ratings, and checks that the columns in the options exist."""
    if options.data is None:
        raise InputError("ratings needs a table of human ratings. Give its file as --data.")
    if options.raters and (options.rater or options.human != ["human"]):
        raise InputError("`raters` names all the ratings. Leave out `human` and `rater`.")
    human = options.rating_columns
    likely = [*human, *options.id, "id", "image"]
    table = RatingsTable.read(user_path(options.data), likely, options)
    advice = "If there are no human ratings, write --option human=none."
    table.require("raters", options.raters)
    table.require("human", human, "" if "human" in options.model_fields_set else advice)
    for option in ("id", "cluster"):
        table.require(option, getattr(options, option))
    for option in ("covariate", "split", "reference"):
        table.columns.find(option)
    unify_spellings(table)
    return table


def _build_setup(options: RatingsOptions, rubric_count: int, unit: str) -> RatingSetup:
    """Builds the rated dimensions' names and the human and judge scales from the options."""
    count = rubric_count or max((len(judge.split("+")) for judge in options.judge), default=1)
    unnamed = [f"rating_{number}" for number in range(1, count + 1)] if count > 1 else ["rating"]
    return RatingSetup(
        dimensions=options.human if options.is_rated else unnamed,
        scale=options.scale,
        judge_scale=options.judge_scale if options.judge else options.live_scale,
        is_given=bool(options.judge),
        unit=unit,
    )


def _check_raters(name: str, rows: Sequence[Row], rater: str | None, table: RatingsTable) -> None:
    """Raises unless each of an item's rows is by another rater, since they will be averaged."""
    remedy = "name all the columns that tell items apart, as in --option id=COLUMN,COLUMN"
    columns = f"The columns are {join_few(table.columns.names, 20)}."
    if len(rows) > 1 and rater is None:
        raise rows[1].error(
            f"the item {name} is on several rows. If each is one rater's, add --option "
            f"rater=COLUMN. Otherwise {remedy}. {columns}"
        )
    if rater and (row := next(duplicates_everseen(rows, lambda row: row.label(rater)), None)):
        raise row.error(
            f"the rater {row.label(rater)} has rated the item {name} before. Remove one of "
            f"the rows, or {remedy}. {columns}"
        )


def _start_document(name: str, rows: Sequence[Row], options: RatingsOptions, cluster: str) -> Doc:
    """Builds an item's document with its id, cluster, covariate and split, but no ratings yet."""
    doc: Doc = {"id": name, "cluster": cluster, "groups": {}, "target": None}
    if covariate := options.covariate:
        level = read_shared_label(name, rows, [covariate], "none")
        doc["groups"][covariate] = collapse_spaces(level)
    if options.split and read_shared_label(name, rows, [options.split], "").lower() in _TRAIN:
        doc["is_train"] = True
    return doc


def _read_ratings_by_rater(
    rows: Sequence[Row], rater: str | None, options: RatingsOptions
) -> Ratings:
    ratings: Ratings = {}
    for row in rows:
        numbers = {
            name: read_rating_cell(row, name, options.scale, "scale")
            for name in options.rating_columns
        }
        present = {name: number for name, number in numbers.items() if number is not None}
        if options.raters:
            ratings |= {name: [number] for name, number in present.items()}
        elif 0 < len(present) < len(numbers):
            empty = join_few(name for name in numbers if name not in present)
            raise row.error(f"{empty} is empty. Fill it in, or score each dimension by itself.")
        elif present:
            ratings[row.label(rater) if rater else ""] = list(present.values())
    return ratings


def _resolve_image_path(name: str, rows: Sequence[Row], column: str, docs: RatedItems) -> str:
    if isinstance(entry := rows[0].value(column), str | int):
        entry = read_shared_label(name, rows, [column], None)
    return resolve_image_path(entry, docs.table.find_image_folder(docs.options), rows[0])


def _check_labels(docs: RatedItems) -> None:
    """Raises if the ratings, the covariate or the split cannot be used, and notes the split."""
    options, path = docs.options, docs.table.path
    if options.is_rated and all(doc["target"] is None for doc in docs):
        raise InputError(
            f"{path}: {join_few(options.human)} is empty in every row. Name another column, or "
            "write --option human=none."
        )
    levels = {label for doc in docs for label in doc["groups"].values()}
    if len(levels) > _MAX_COVARIATE_LEVELS:
        raise InputError(
            f"{path}: the covariate {options.covariate} has {len(levels):,} values, and may have "
            f"{_MAX_COVARIATE_LEVELS}. Name a column of categories, such as the generator."
        )
    if column := options.split:
        count = sum("is_train" in doc for doc in docs)
        if not 0 < count < len(docs):
            values = join_few(dict.fromkeys(row.label(column, "") for row in docs.table.rows))
            raise InputError(
                f"{path}: the column {column} has {values}. To split by it, it must say train for "
                "some items and something else for the others."
            )
        docs.notes.append(_HELD_OUT(count=count, total=len(docs), column=column))


def read_judge_scores(path: Path, docs: Documents) -> Replies | None:
    """Reads the columns that the option `judge` names as replies. Without that option, it returns
    None, and the file must hold replies."""
    assert isinstance(docs, RatedItems)
    options, dimensions = docs.options, docs.stamp["dimensions"]
    signed_columns, columns = options.signed_judge_columns, options.judge_columns
    is_the_data = path.resolve() == docs.table.path.resolve()
    likely = [*columns, *docs.key, "id"]
    table = docs.table if is_the_data else RatingsTable.read(path, likely, options)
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
            f"files have, with --option id=COLUMN. It has {join_few(table.columns.names, 20)}."
        )
    joined = join_scores(table, docs.items, docs.key)
    if not is_the_data:
        check_join(read_contents(joined, options), docs.contents, path)
    repeats = len(dimensions) // len(columns)
    parts = list(zip(columns, (name.startswith("-") for name in signed_columns), strict=True))
    return {
        name: [_format_judge_score(name, rows, *part, options.judge_scale) for part in parts]
        * repeats
        for name, rows in joined.items()
    }


def _format_judge_score(
    name: str, rows: Iterable[Row], column: str, is_reversed: bool, scale: Scale | None
) -> str:
    """Returns an item's one score in a column as a reply, which is empty if it has none."""
    scores = {read_rating_cell(row, column, scale, "judge_scale"): row for row in rows}
    scores.pop(None, None)
    if len(scores) > 1:
        raise [*scores.values()][1].error(
            f"the item {name} has several scores under {column}: {join_few(scores, 3)}. Keep one."
        )
    if (score := next(iter(scores), None)) is None:
        return ""
    return repr(sum(scale or ()) - score if is_reversed else score)
