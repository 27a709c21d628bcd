"""The item browser's data. What recurs, such as a reply or a label, is stored once."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypedDict, TypeVar

from tellback.analysis.report.media import Media, find_media
from tellback.analysis.report.pictures import Gallery, Placed
from tellback.results.notes import Note
from tellback.results.task_run import TaskRun
from tellback.tasks.benchmark import Section
from tellback.tasks.documents import Doc, caption_id, captions_read
from tellback.tasks.metrics import SHARE, Outcome

T = TypeVar("T")
_LONGEST_REPLY, _LONGEST_REASONING = 8000, 1000
_PRIVATE = (
    "This data is private, so its images, texts and labels are left out. To show them, run "
    "tellback report with --include_private_data."
)
Answer = tuple[str, str, str, str]  # the verdict, the reading, the reply and any reasoning
Labels = tuple[tuple[str, str], ...]  # each group, and the item's label in it


class Item(TypedDict):
    id: str
    source: str  # the key of its pictures and its caption
    groups: int  # a place in `labels`
    question: str
    truth: str
    answers: list[int | None]  # for each run, a place in `answers`


class Browser(TypedDict):
    runs: list[str]
    names: list[str]  # the same, shortened
    ranked: list[str]
    items: list[Item]
    labels: list[Labels]
    answers: list[Answer]
    captions: list[dict[str, str]]
    pictures: Placed
    notes: list[str]


class _Pool(Generic[T]):
    def __init__(self) -> None:
        self.places: dict[T, int] = {}

    def place(self, value: T) -> int:
        return self.places.setdefault(value, len(self.places))


def browser_data(
    section: Section, gallery: Gallery, moved: str | None
) -> tuple[Browser, list[Note]]:
    """Also returns what must be said about its pictures."""
    runs, shown, view = section.runs, section.shows_data, section.runs[0].benchmark.items
    marked = [{doc["id"]: (doc, outcome) for doc, outcome in run.scored.marked()} for run in runs]
    docs = {doc["id"]: doc for run in reversed(runs) for doc in run.scored.docs}
    sources, labels, answers = _sources(runs, docs), _Pool[Labels](), _Pool[Answer]()
    items = [
        Item(
            id=name,
            source=sources[name],
            groups=labels.place(
                tuple(
                    own
                    for own in doc["groups"].items()
                    if shown and own[0] not in view.hidden_groups
                )
            ),
            question=question_of(runs[0], doc) if shown else "",
            truth=_truth(runs[0], doc) if shown else "",
            answers=[
                answers.place(_answer(run, *own[name], shown)) if name in own else None
                for run, own in zip(runs, marked, strict=True)
            ],
        )
        for name, doc in docs.items()
    ]
    pictures, notes = gallery.add(find_media(runs, sources, moved) if shown else Media())
    browser = Browser(
        runs=[run.name for run in runs],
        names=[section.labels[run.name] for run in runs],
        ranked=[run.name for run in section.featured],
        items=items,
        labels=list(labels.places),
        answers=list(answers.places),
        captions=[captions_read(run.scored.docs) if shown else {} for run in runs],
        pictures=pictures,
        notes=list(map(str, notes)) if shown else [_PRIVATE],
    )
    return browser, notes


def _sources(runs: Sequence[TaskRun], docs: Mapping[str, Doc]) -> dict[str, str]:
    """Documents that show the same images share the id of the first of them."""
    looking = [run for run in runs if run.scored.task.shows_images]
    media = {name: tuple(own) for run in looking for name, own in run.scored.media.items() if own}
    first: dict[tuple[str, ...], str] = {}
    is_read = bool(runs[0].definition.reads)
    return {
        name: caption_id(doc) if is_read else first.setdefault(media.get(name, (name,)), name)
        for name, doc in docs.items()
    }


def question_of(run: TaskRun, doc: Doc) -> str:
    if own := run.benchmark.items.question:
        return own(doc)
    if "question" in doc:
        return f"{doc['question']}\n{', '.join(map(str, doc.get('options') or []))}".strip()
    if run.record.scored_from and "inputs" not in doc:  # its prompt may need them
        return ""
    return "\n".join(text for text, _ in run.scored.task.prompts(doc))


def _truth(run: TaskRun, doc: Doc) -> str:
    return own(doc) if (own := run.benchmark.items.truth) else _spelled(run, doc["target"])


def _spelled(run: TaskRun, value: Any) -> str:
    return "" if value is None else run.benchmark.items.spell(value)


def _answer(run: TaskRun, doc: Doc, outcome: Outcome, shown: bool) -> Answer:
    """A reply may quote what is withheld."""
    replies = run.scored.replies[doc["id"]] if shown else []
    reply = " | ".join(own.refusal or own for own in replies)
    thoughts = " | ".join(own.reasoning for own in replies if own.reasoning)
    reading = _cut(_spelled(run, outcome.get("picked")), _LONGEST_REPLY)
    verdict = _verdict(run, doc, outcome)
    return verdict, reading, _cut(reply, _LONGEST_REPLY), _cut(thoughts, _LONGEST_REASONING)


def _cut(text: str, length: int) -> str:
    return (
        text if len(text) <= length else f"{text[:length]}… (the run's samples file has the rest)"
    )


def _verdict(run: TaskRun, doc: Doc, outcome: Outcome) -> str:
    if doc["id"] in run.scored.unfinished.found:
        return "unfinished"
    if own := run.benchmark.items.verdict:
        return own(outcome)
    metric = run.scored.metric
    is_marked = run.scored.limits == SHARE and metric.higher_is_better is not None
    if is_marked and (observed := metric.observe(doc, outcome)) in (0, 1):
        if observed == metric.higher_is_better:
            return "correct"
        return "unparsed" if outcome.get("unparsed") else "wrong"
    return "unparsed" if outcome.get("unparsed") else "rated"
