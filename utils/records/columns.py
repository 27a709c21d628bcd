"""Finds a column by its usual names, or by the task option that names it."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from more_itertools import always_iterable

from tellback.utils.errors import InputError, excerpt, join_few

Required = Sequence[str | tuple[str, ...]]  # column names; a tuple lists alternatives
# For each optional column, the misspellings: a pattern, and the least similarity to the name.
# Longer names, such as `subcategory` or `category_id`, are columns in their own right.
_MISSPELLINGS = {
    "category": [("c.{,9}", 0.75)],
    "domain": [("d.{,7}", 0.75)],
    "reference": [("r.{,10}", 0.75), ("ref.*", 0.6), ("refe?rence.*|refs?", 0)],
    "claim": [(".*", 0.8)],
    "claims": [(".*", 0.8)],
}


class MissingColumnError(InputError):
    pass


class ColumnOption(NamedTuple):
    option: str
    column: str | None  # None if the user has not set the option


ColumnOptions = Mapping[str, ColumnOption]  # by the column's usual name


@lru_cache(maxsize=4096)
def normalise_column(header: str) -> str:
    """Returns a header in snake case: `Image ID`, `image-id` and `imageId` all give `image_id`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header.strip(" \t\xa0\ufeff"))
    return re.sub(r"[\s_-]+", "_", words).lower()


def collect_column_options(options: object) -> dict[str, ColumnOption]:
    """Returns each of a task's options that is called `NAME_column`, by NAME. Options that have
    been collected already pass through."""
    if isinstance(options, Mapping):
        return dict(options)
    values = dict(getattr(options, "__dict__", {}))
    if "captions" in values:  # these two are about that file, and not about the data
        values |= dict.fromkeys(("caption_column", "caption_id_column"))
    return {
        name.removesuffix("_column"): ColumnOption(name, normalise_column(value) if value else None)
        for name, value in values.items()
        if name.endswith("_column") and isinstance(value, str | None)
    }


@dataclass(frozen=True)
class Columns:
    """The columns of a file or of one row, with the options that may name some of them."""

    where: str | Path
    names: Collection[str]
    options: ColumnOptions = field(default_factory=dict)

    def list_candidates(self, *usual: str) -> Sequence[str]:
        """Returns the column that an option names in place of the usual names, or else those."""
        if not self.options:
            return usual
        chosen = [self.options[name].column for name in usual if name in self.options]
        return list(filter(None, chosen)) or usual

    def find(self, *usual: str) -> str | None:
        """Returns the first candidate that exists. Raises if an option names a missing column."""
        candidates = self.list_candidates(*usual)
        for name in candidates:
            if name in self.names:
                return name
        if candidates != usual:
            raise self.build_error(*usual)
        return None

    def require(self, *usual: str, advice: str = "") -> str:
        """Returns the first candidate that exists, and raises if there is none."""
        if (column := self.find(*usual)) is None:
            raise self.build_error(*usual, advice=advice)
        return column

    def list_missing(self, required: Required) -> list[tuple[str, ...]]:
        """Returns the usual names of each required column that is missing."""
        groups, names = (tuple(always_iterable(usual)) for usual in required), set(self.names)
        return [usual for usual in groups if names.isdisjoint(self.list_candidates(*usual))]

    def check_spelling(self, *usual: str) -> None:
        """Raises if an optional column is missing and another looks like a misspelling of it,
        which would silently turn off a score."""
        if self.find(*usual) is None and (typo := _find_misspelling(tuple(self.names), usual)):
            problem = f"has '{typo[0]}' and no '{typo[1]}'"
            raise self.build_error(*usual, problem=problem, advice="Rename it, or remove it.")

    def build_error(self, *usual: str, problem: str = "", advice: str = "") -> MissingColumnError:
        """Builds the error for a missing column, which lists the columns and names any option."""
        missing = self.list_candidates(*usual)[0]
        others = [name for name in self.names if name and name != missing]
        sentences = [f"{self.where}: {problem or f'no {missing!r} column'}."]
        if not problem and (nearest := get_close_matches(missing, others, n=1)):
            sentences.append(f"Did you mean {excerpt(nearest[0])}?")
        names = (name if re.fullmatch(r"\w{,40}", name) else excerpt(name, 40) for name in others)
        sentences.append(f"The columns are: {join_few(names, 20) or 'none'}.")
        option = next((self.options[name].option for name in usual if name in self.options), None)
        if advice or not option:
            sentences.append(advice or "Add it.")
        if option:
            sentences.append(f"Name the right column with --option {option}=COLUMN.")
        return MissingColumnError(" ".join(sentences))


def build_header_error(candidates: Iterable[Columns], required: Required) -> MissingColumnError:
    """Builds the error for a table without a header, from the line that comes closest to one."""
    closest = min(candidates, key=lambda line: len(line.list_missing(required)))
    advice = f"Start the table with a row that names {format_required(required)}."
    return closest.build_error(*closest.list_missing(required)[0], advice=advice)


def format_required(required: Required) -> str:
    """Returns the required columns' names, joined by commas, for an error message."""
    return ", ".join(column if isinstance(column, str) else column[0] for column in required)


@lru_cache(maxsize=256)
def _find_misspelling(columns: tuple[str, ...], usual: tuple[str, ...]) -> tuple[str, str] | None:
    """Returns the first column that looks like one of the usual names, with that name."""
    for column in columns:
        for name in get_close_matches(column, usual, len(usual), 0):  # the most similar first
            for pattern, similarity in _MISSPELLINGS[name]:
                if re.fullmatch(pattern, column) and get_close_matches(
                    column, [name], 1, similarity
                ):
                    return column, name
    return None
