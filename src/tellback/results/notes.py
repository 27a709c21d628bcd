"""Notes on a result, as data. A note's sentence is rendered from its fields, and never parsed.

`kinds.py` declares the kinds that shared code uses, and a benchmark's folder declares its own.
"""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import Formatter
from typing import Any, Literal, NotRequired, TypedDict

from pydantic import TypeAdapter

import tellback.tasks
from tellback.utils.errors import join_few
from tellback.utils.files import digest
from tellback.utils.render.cells import Footnote
from tellback.utils.render.tables import Table

Level = Literal["warning", "note"]
Effect = Literal["stops", "footnote", "information"]
Fact = str | int | None
KINDS: dict[str, "NoteKind"] = {}  # by name, in the order of a table's footnotes
_DETAIL = re.compile(r"\[(.*?)\]")
_OPTIONAL_PART = re.compile(r"<(.*?\{(\w+)\}.*?)>")
_COUNTS = re.compile(r"\{count(:,)?\} of \{total(:,)?\}(?= [a-z])")
_OUR_FOLDERS = [Path(__file__).resolve().parents[1], Path(tellback.tasks.__file__).resolve().parent]


class NoteKind:
    """A kind of note, with its wording and its effect in every command and format.

    The `wording` may use `count`, `total`, `ids` and a note's other facts. Text in square brackets
    is detail, which a summary of several runs leaves out. Text in angle brackets is left out if
    its fact is None. A warning is always a footnote too.
    """

    def __init__(
        self,
        name: str,
        wording: str,
        level: Level = "note",
        effect: Effect = "information",
        footnote: str | None = None,  # other wording for under a table, which may use `items`
        is_of_a_sample: bool = False,  # it says that only some of the set was run
        summary: str | None = None,  # one sentence that stands for several such notes
    ) -> None:
        """Registers a note template in `KINDS`. A plugin's names get its folder as a prefix."""
        # An outside benchmark's kinds are named FOLDER.NAME, so that no two names can collide.
        declared_in = Path(sys._getframe(1).f_code.co_filename).resolve()
        is_ours = any(folder in declared_in.parents for folder in _OUR_FOLDERS)
        self.name = name if is_ours else f"{declared_in.parent.name}.{name}"
        self.wording, self.footnote, self.summary = wording, footnote, summary
        self.level, self.effect = level, effect
        self.is_of_a_sample = is_of_a_sample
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
        """Returns a note of this kind. Its count is the number of `ids`, unless one is given."""
        ids = tuple(ids)
        if ids and count is None:
            count = len(ids)
        level = "warning" if is_warning else self.level
        return Note(self.name, level, count, total, ids, tuple(examples), facts, stage)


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

    def __hash__(self) -> int:
        return hash((self.kind, self.count, self.stage, frozenset(self.facts.items())))

    @property
    def values(self) -> dict[str, Fact]:
        """The values of the placeholders in its wording."""
        return {
            "count": self.count,
            "total": self.total,
            "ids": join_few(self.ids),
            **self.facts,
        }

    def _drop_unknown_parts(self, wording: str) -> str:
        """Returns the wording without the parts in angle brackets whose fact is None."""
        values = self.values
        return _OPTIONAL_PART.sub(
            lambda part: "" if values.get(part[2]) is None else part[1], wording
        )

    def _prefix_stage(self, text: str) -> str:
        """Returns "STAGE: text", or the text alone if the note names no stage."""
        return f"{self.stage}: {text}" if self.stage else text

    @property
    def text(self) -> str:
        """The whole sentence, with its details and examples."""
        wording = _DETAIL.sub(r"\1", self._drop_unknown_parts(KINDS[self.kind].wording))
        text = self._prefix_stage(wording.format_map(self.values))
        return f"{text} For example {'; '.join(self.examples)}" if self.examples else text

    @property
    def brief_wording(self) -> str:
        """Its wording without the details, and with the placeholders still unfilled."""
        return _DETAIL.sub("", self._drop_unknown_parts(KINDS[self.kind].wording))

    @property
    def brief_values(self) -> dict[str, Fact]:
        """The values of the placeholders in `brief_wording`."""
        names = (name for _, name, *_ in Formatter().parse(self.brief_wording))
        return {name: self.values[name] for name in names if name}

    @property
    def effect(self) -> Effect:
        """Whether the note withholds the score, is a footnote, or is only information."""
        kind = KINDS[self.kind]
        if kind.effect == "information" and (kind.footnote or self.level == "warning"):
            return "footnote"
        return kind.effect

    @property
    def is_of_a_sample(self) -> bool:
        """Whether the note says that only a sample of the set was run."""
        return KINDS[self.kind].is_of_a_sample

    def format_footnote(self, items: int) -> Footnote | None:
        """Returns the footnote for a run of so many items, or None if the note makes none."""
        if self.effect == "information":
            return None
        values = {"items": items, **self.values}
        if wording := KINDS[self.kind].footnote:
            wording, prefix = self._drop_unknown_parts(wording), ""
        else:
            wording, prefix = self.brief_wording, self._prefix_stage("")
        footnote = Footnote(prefix + wording.format_map(values))
        footnote.is_warning = self.level == "warning"
        if counts := _COUNTS.search(wording):
            some = "some" if counts.start() else "Some"
            footnote.counts = counts[0].format_map(values)
            footnote.without_counts = prefix + wording.replace(counts[0], some).format_map(values)
        return footnote

    def with_stage(self, stage: str) -> "Note":
        """Returns a copy whose sentence begins with the name of this stage."""
        return replace(self, stage=stage)

    def serialise(self, text: str | None = None) -> "PrintedNote":
        """Returns the note as `--json` prints it, with `text` in place of its own sentence."""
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
        return format_sentence(self.level, self.text)


class PrintedNote(TypedDict):
    """A note with its sentence, as `--json` prints it."""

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
    task: NotRequired[str]  # the scored task that it belongs to, in a table
    runs: NotRequired[list[str]]  # whose note it is, where there are several


class Noted(TypedDict):
    notes: list[str]  # the sentences of `typed_notes`
    typed_notes: list[PrintedNote]


class Printable(Noted):
    """What every command's result has."""

    tables: list[Table]
    files: dict[str, str]


# For what a benchmark's hooks say in their own words, and for remarks on a whole command.
REMARK = NoteKind("remark", "{text}")
Notes = Sequence[Note | str]


def warning(text: str) -> Note:
    """Returns a note with this sentence, which is shown as a warning and as a footnote."""
    return REMARK(text=text, is_warning=True)


def format_sentence(level: Level, text: str) -> str:
    """Returns the text as it is printed, which for a warning begins with "WARNING:"."""
    return f"WARNING: {text}" if level == "warning" else text


def deduplicate_notes(notes: Iterable[Note | str]) -> list[Note]:
    """Returns each note once, by its kind and fields. A plain sentence becomes a remark.
    A note that only repeats an earlier stage's note on the same items is dropped."""
    typed = dict.fromkeys(build_remark(note) if isinstance(note, str) else note for note in notes)
    of_earlier_stages = {
        replace(note, stage=None, examples=()) for note in typed if note.stage and note.ids
    }
    return [note for note in typed if replace(note, examples=()) not in of_earlier_stages]


def serialise_notes(notes: Iterable[Note | str] = ()) -> Noted:
    """Returns the keys `notes` and `typed_notes` of a command's result, for these notes."""
    return collect_printed_notes(note.serialise() for note in deduplicate_notes(notes))


def collect_printed_notes(printed: Iterable[PrintedNote]) -> Noted:
    """Returns the keys `notes` and `typed_notes` of a command's result, with each of these
    already rendered notes once, even if several tasks have it."""
    notes = list({digest({**note, "task": None}): note for note in printed}.values())
    return Noted(
        notes=[format_sentence(note["level"], note["text"]) for note in notes], typed_notes=notes
    )


def add_notes(result: Noted, notes: Iterable[Note | str], *, first: bool = False) -> None:
    """Adds to a command's result those notes that it lacks, after its own unless `first`."""
    old, new = result["typed_notes"], serialise_notes(notes)["typed_notes"]
    result.update(collect_printed_notes(new + old if first else old + new))


def parse_notes(result: Mapping[str, Any]) -> list[Note]:
    """Parses the `typed_notes` of a result that was printed or stored as JSON."""
    return TypeAdapter(list[Note]).validate_python(result["typed_notes"])


def build_remark(text: str) -> Note:
    """Returns a note that consists of this sentence, and is only information."""
    return REMARK(text=text)
