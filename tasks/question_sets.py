"""Images or clips with their questions, as benchmarks publish them and as people type them.

A row holds an item with a list of `questions`, or one question in flat columns.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tellback.tasks.mcqa import Question
from tellback.tasks.question_rows import question_rows, read_question, with_letters_read
from tellback.utils.errors import first_few
from tellback.utils.media import is_embedded
from tellback.utils.records import Row
from tellback.utils.sheets import Required

HEADER: Required = [("question", "questions")]


@dataclass
class Item:
    id: str
    media: tuple[str, ...]
    columns: Row  # of its first row, without the media and the questions, which may be large
    questions: list[Question] = field(default_factory=list)

    @property
    def labels(self) -> str:
        """Who wrote its questions, where the row says."""
        return str(self.columns.fields.get("labels") or "")


@dataclass(frozen=True)
class QuestionSet:
    items: list[Item]
    questions: list[Question]  # in the file's order, on which CaptionQA's shuffle depends


def read_set(
    rows: Iterable[Row], media_columns: Sequence[str], locate: Callable[[object, Row], str]
) -> QuestionSet:
    """`locate` gives the path or the name of one of a row's images or clips."""
    names, items = _Names(media_columns, locate), dict[str, Item]()
    questions: list[Question] = []
    for row in rows:
        name, media = names.of(row)
        if (item := items.get(name)) is None:
            kept = {k: v for k, v in row.fields.items() if k not in (*media_columns, "questions")}
            item = items[name] = Item(name, media, Row(row.where, kept))
        elif row.has("questions"):
            raise row.error(f"duplicate id {name}. Give each item its own id.")
        elif media and item.media and media != item.media:
            raise row.error(
                f"the id {name} has another image or video than at {item.columns.where}. Give "
                "each one its own id, or list an item's images together in one cell."
            )
        item.media = item.media or media
        for entry in question_rows(row):
            item.questions.append(question := read_question(entry, name, len(item.questions)))
            questions.append(question)
    questions = with_letters_read(questions)
    for question in questions:
        items[question.item].questions[question.index] = question
    return QuestionSet(list(items.values()), questions)


class _Names:
    """Without an id, rows about the same media are one item, which is named after them."""

    def __init__(self, columns: Sequence[str], locate: Callable[[object, Row], str]) -> None:
        self._columns, self._locate = columns, locate
        self._by_media: dict[tuple[str, ...], str] = {}
        self._by_index: dict[str, tuple[str, ...]] = {}

    def of(self, row: Row) -> tuple[str, tuple[str, ...]]:
        column = next(filter(row.has, self._columns), "")
        entries, index = row.entries(column), row.label("index", "")
        typed = [Row(row.where, {column: e}).label(column) for e in entries if not is_embedded(e)]
        # VLMEvalKit gives an image once, and afterwards the index of the row that has it.
        media = self._by_index.get("+".join(typed)) or tuple(self._locate(e, row) for e in entries)
        if index and not typed:
            self._by_index[index] = media
        if "id" in row.fields and "a0" not in row.fields:  # NExT-QA's rows go by their clip
            return row.label("id"), media
        if not media:
            wanted = self._columns[0].removesuffix("s")
            raise row.error(
                f"has nothing under '{wanted}' or 'id' (found: {first_few(row.fields, 8)}). "
                f"Name the {wanted} on every row, without merged cells."
            )
        own = "+".join(typed) or index or str(len(self._by_media) + 1)
        return self._by_media.setdefault(media, own), media


def questions_file(folder: Path) -> Path | None:
    names = (f"questions.{suffix}" for suffix in ("jsonl", "json", "csv", "tsv", "xlsx"))
    return next((folder / name for name in names if (folder / name).is_file()), None)
