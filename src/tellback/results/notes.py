"""What must be said about a result, as data. Words are made from a note last, and never read back.

`kinds.py` declares the kinds that shared code uses, and a benchmark's folder declares its own.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from string import Formatter
from typing import Any, Literal, NotRequired, TypedDict

from more_itertools import unique_everseen
from pydantic import TypeAdapter

from tellback.utils.errors import first_few
from tellback.utils.render.tables import Table

Level = Literal["warning", "note"]
Effect = Literal["stops", "footnote", "information"]
Fact = str | int | None
KINDS: dict[str, "NoteKind"] = {}  # by name, in the order in which footnotes stand
_DETAIL = re.compile(r"\[(.*?)\]")
_IF_KNOWN = re.compile(r"<(.*?\{(\w+)\}.*?)>")


@dataclass(frozen=True)
class NoteKind:
    """Its `wording` may use `count`, `total`, `ids` and a note's other facts. What stands in
    square brackets is detail, which a summary of several runs leaves out. What stands in angle
    brackets is left out if its fact is None.

    Its `effect` is stated once, for every command and format. A warning is always a footnote too.
    """

    name: str
    wording: str
    level: Level = "note"
    effect: Effect = "information"
    footnote: str | None = None  # other words for under a table, which may use the run's `items`
    is_of_a_sample: bool = False  # it says that only some of the set's images or clips were run

    def __post_init__(self) -> None:
        KINDS[self.name] = self

    def __call__(
        self,
        ids: Iterable[str] = (),
        *,
        count: int | None = None,
        total: int | None = None,
        examples: Iterable[str] = (),
        stage: str | None = None,
        is_warning: bool = False,
        **facts: Fact,
    ) -> "Note":
        """A note of this kind. Its count is that of its ids, unless another is given."""
        listed, level = tuple(ids), "warning" if is_warning else self.level
        count = len(listed) if listed and count is None else count
        return Note(self.name, level, count, total, listed, tuple(examples), facts, stage)


@dataclass(frozen=True)
class Note:
    kind: str
    level: Level
    count: int | None = None
    total: int | None = None
    ids: tuple[str, ...] = ()
    examples: tuple[str, ...] = ()  # these quote replies, which may be private
    facts: Mapping[str, Fact] = field(default_factory=dict)
    stage: str | None = None  # the task that it is about, where that must be said

    @property
    def values(self) -> dict[str, Fact]:
        return {"count": self.count, "total": self.total, "ids": first_few(self.ids), **self.facts}

    def _known(self, wording: str) -> str:
        return _IF_KNOWN.sub(lambda part: part[1] * (self.values[part[2]] is not None), wording)

    @property
    def text(self) -> str:
        words = _DETAIL.sub(r"\1", self._known(KINDS[self.kind].wording)).format_map(self.values)
        examples = f" For example {'; '.join(self.examples)}" if self.examples else ""
        return f"{self.stage}: " * bool(self.stage) + words + examples

    @property
    def brief_wording(self) -> str:
        return _DETAIL.sub("", self._known(KINDS[self.kind].wording))

    @property
    def brief_values(self) -> dict[str, Fact]:
        names = (name for _, name, *_ in Formatter().parse(self.brief_wording))
        return {name: self.values[name] for name in names if name}

    @property
    def effect(self) -> Effect:
        kind = KINDS[self.kind]
        is_raised = kind.effect == "information" and (kind.footnote or self.level == "warning")
        return "footnote" if is_raised else kind.effect

    @property
    def is_of_a_sample(self) -> bool:
        return KINDS[self.kind].is_of_a_sample

    def footnote(self, items: int) -> str | None:
        if self.effect == "information":
            return None
        if wording := KINDS[self.kind].footnote:
            return self._known(wording).format_map({"items": items, **self.values})
        return f"{self.stage}: " * bool(self.stage) + self.brief_wording.format_map(self.values)

    def about(self, stage: str) -> "Note":
        return replace(self, stage=stage)

    def printed(self, text: str | None = None) -> "PrintedNote":
        return PrintedNote(
            kind=self.kind,
            level=self.level,
            effect=self.effect,
            text=text or self.text,
            stage=self.stage,
            count=self.count,
            total=self.total,
            ids=list(self.ids),
            examples=list(self.examples),
            facts=dict(self.facts),
        )

    def __str__(self) -> str:
        return sentence(self.level, self.text)


class PrintedNote(TypedDict):
    """A note with its words, as `--json` prints it."""

    kind: str
    level: Level
    effect: Effect
    text: str
    stage: str | None
    count: int | None
    total: int | None
    ids: list[str]
    examples: list[str]
    facts: dict[str, Fact]
    task: NotRequired[str]  # the scored task that it stands with, in a table
    runs: NotRequired[list[str]]  # whose note it is, where there are several


class Noted(TypedDict):
    notes: list[str]  # the sentences of `typed_notes`
    typed_notes: list[PrintedNote]


class Printable(Noted):
    """What every command's result has."""

    tables: list[Table]
    files: dict[str, str]


# For what a benchmark's hooks say in their own words, and for a command's passing remarks.
REMARK = NoteKind("remark", "{text}")
Notes = Sequence[Note | str]


def remark(text: str) -> Note:
    return REMARK(text=text)


def warning(text: str) -> Note:
    return REMARK(text=text, is_warning=True)


def sentence(level: Level, text: str) -> str:
    return f"WARNING: {text}" if level == "warning" else text


def distinct_notes(notes: Iterable[Note | str]) -> list[Note]:
    """A plain sentence becomes a remark."""
    typed = (remark(note) if isinstance(note, str) else note for note in notes)
    return list(unique_everseen(typed, str))


def noted(notes: Iterable[Note | str] = ()) -> Noted:
    return noted_as(note.printed() for note in distinct_notes(notes))


def noted_as(printed: Iterable[PrintedNote]) -> Noted:
    by_sentence = {sentence(note["level"], note["text"]): note for note in printed}
    return Noted(notes=list(by_sentence), typed_notes=list(by_sentence.values()))


def add_notes(result: Noted, notes: Iterable[Note | str], *, first: bool = False) -> None:
    old, new = result["typed_notes"], noted(notes)["typed_notes"]
    result.update(noted_as(new + old if first else old + new))


def notes_of(result: Mapping[str, Any]) -> list[Note]:
    """The notes of a result that was printed, or stored as JSON."""
    return TypeAdapter(list[Note]).validate_python(result["typed_notes"])
