"""A reader's scored run in short form: each distinct reply, caption and outcome stands once.

Runs of one set differ only in these, so a comparison of many reads the questions only once.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict
from typing import Any, TypedDict

from tellback.models.reply import Reply
from tellback.results.notes import Note
from tellback.results.scored import Scored
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc, caption_id


class Column(TypedDict):
    distinct: list[Any]
    index: list[int]  # into `distinct`, for each document


class Marks(TypedDict):
    stamp: dict[str, Any]
    items_digest: str
    alarms: list[Any]
    are_finished: bool
    inputs: Column
    replies: Column
    outcomes: dict[str, Column]  # by filter


def marks_of(scored: Scored) -> Marks | None:
    if not scored.task.reads_captions:
        return None
    replies = ([[str(r), r.details()] for r in own] for own in scored.replies.values())
    return Marks(
        stamp=scored.docs[0]["tellback"],
        items_digest=scored.items_digest,
        alarms=list(map(asdict, scored.alarms())),
        are_finished=not scored.unfinished.found,
        inputs=_column((caption_id(doc), doc["inputs"]) for doc in scored.docs),
        replies=_column((repr(own), own) for own in replies),
        outcomes={
            name: _column((repr(own), own) for _, own in scored.marked(name))
            for name in scored.task.filters
        },
    )


def _column(keyed: Iterable[tuple[Hashable, Any]]) -> Column:
    column, numbers = Column(distinct=[], index=[]), dict[Hashable, int]()
    for key, value in keyed:
        if key not in numbers or column["distinct"][numbers[key]] != value:
            numbers[key] = len(column["distinct"])
            column["distinct"].append(value)
        column["index"].append(numbers[key])
    return column


def restored(task: TaskDefinition, questions: Sequence[Doc], marks: Marks) -> Scored:
    """`questions` are the documents of any run of the same set, in the same order."""
    stamp, stored = marks["stamp"], marks["replies"]
    docs: list[Doc] = [
        doc | {"inputs": inputs, "tellback": stamp}
        for doc, inputs in zip(questions, _values(marks["inputs"]), strict=True)
    ]
    distinct = [[Reply.restored(*reply) for reply in own] for own in stored["distinct"]]
    replies = {doc["id"]: distinct[at] for doc, at in zip(docs, stored["index"], strict=True)}
    scored = Scored(task, docs, replies)
    outcomes = {name: _values(own) for name, own in marks["outcomes"].items()}
    scored.remember(
        outcomes,
        [Note(**n) for n in marks["alarms"]],
        marks["items_digest"],
        are_finished=marks["are_finished"],
    )
    return scored


def _values(column: Column) -> list[Any]:
    return list(map(column["distinct"].__getitem__, column["index"]))
