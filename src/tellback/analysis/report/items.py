"""The item browser's data. What recurs, such as a reply, a label or an image, is stored once."""

import base64
import io
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypedDict, TypeVar

from more_itertools import flatten, map_reduce
from PIL import Image

from tellback.analysis.media import FoundMedia, find_media
from tellback.results.notes import Note, remark
from tellback.results.task_run import TaskRun
from tellback.tasks.benchmark import Section
from tellback.tasks.documents import Doc, caption_id, captions_read
from tellback.tasks.metrics import SHARE, Outcome
from tellback.utils.media.images import Source

_SIDES = (1600, 1280, 1024, 768, 512, 384, 256)
_MOST_BYTES = 20_000_000  # for each task
_TRIED, _READABLE_SIDE = 8, 1024
Placed = dict[str, list[tuple[str, int]]]  # by source: each picture's label, and its place
T = TypeVar("T")
_LONGEST_REPLY, _LONGEST_REASONING = 8000, 1000
_PRIVATE = (
    "This data is private, so its images, texts and labels are left out. To show them, run "
    "tellback report with --include_private_data."
)
Answer = tuple[str, str, str, str]  # the verdict, the reading, the reply and any reasoning
Labels = tuple[tuple[str, str], ...]  # each group, and the item's label in it


class Gallery:
    """The page's images, each as large as there is room for."""

    def __init__(self) -> None:
        self.addresses: list[str] = []
        self._places: dict[Source, int] = {}

    def add(self, media: FoundMedia) -> tuple[Placed, list[Note]]:
        """Returns where the pictures were placed, and the notes on them."""
        images = {image.source: image for found in media.found.values() for _, image in found}
        new = [image for source, image in images.items() if source not in self._places]
        tried = [image.copy() for image in new[:: max(1, len(new) // _TRIED)]]
        side = _largest_side(tried, len(new))
        for image in new:
            self._places[image.source] = len(self._places)
        # A clip's frames are decoded together, so they stay with one thread.
        by_clip = map_reduce(new, lambda image: getattr(image.source, "clip", image.source))
        with ThreadPoolExecutor(max_workers=4) as pool:
            encoded = pool.map(
                lambda frames: {i.source: _encoded(side, i) for i in frames}, by_clip.values()
            )
            addresses = {source: address for clip in encoded for source, address in clip.items()}
        self.addresses += [addresses[image.source] for image in new]
        placed = {
            name: [(label, self._places[image.source]) for label, image in found]
            for name, found in media.found.items()
        }
        is_small = side < min(_READABLE_SIDE, max((max(i.size) for i in tried), default=0))
        scaled = f"To keep this page small, its images are scaled down to {side} pixels."
        return placed, media.notes + [remark(scaled)] * is_small


def _largest_side(tried: Sequence[Image.Image], count: int) -> int:
    def fits(side: int) -> bool:
        return sum(len(_encoded(side, image)) for image in tried) * count <= _MOST_BYTES * len(
            tried
        )

    return next(filter(fits, _SIDES), _SIDES[-1])


def _encoded(side: int, image: Image.Image) -> str:
    scaled = image.copy()
    scaled.thumbnail((side, side))
    scaled.save(content := io.BytesIO(), "WEBP", quality=70, method=2)
    return "data:image/webp;base64," + base64.b64encode(content.getvalue()).decode()


class BrowserItem(TypedDict):
    id: str
    source: str  # the key of its pictures and its caption
    groups: int  # an index into `labels`
    question: str
    truth: int  # an index into `truths`
    answers: list[int | None]  # for each run, an index into `answers`


class Browser(TypedDict):
    runs: list[str]
    names: list[str]  # the same, shortened
    ranked: list[str]
    items: list[BrowserItem]
    labels: list[Labels]
    truths: list[str]
    answers: list[Answer]
    captions: list[dict[str, str]]
    pictures: Placed
    notes: list[str]
    orders: list[list[int]]  # for each run, the items in its own order, if the benchmark has one


class _Pool(Generic[T]):
    def __init__(self) -> None:
        self.places: dict[T, int] = {}

    def place(self, value: T) -> int:
        return self.places.setdefault(value, len(self.places))


def browser_data(
    section: Section, gallery: Gallery, moved: str | None
) -> tuple[Browser, list[Note]]:
    """Also returns the notes on its pictures."""
    runs, shown, view = section.runs, section.shows_data, section.runs[0].benchmark.items
    marked = [{doc["id"]: (doc, outcome) for doc, outcome in run.scored.marked()} for run in runs]
    docs = {doc["id"]: doc for run in reversed(runs) for doc in run.scored.docs}
    sources, labels, answers = _sources(runs, docs), _Pool[Labels](), _Pool[Answer]()
    truths = _Pool[str]()
    verdicts = [view.verdicts(run.scored) if view.verdicts else {} for run in runs]
    if runs[0].definition.has_varying_items:  # those about one image stay together
        docs = {doc["id"]: doc for doc in flatten(map_reduce(docs.values(), caption_id).values())}
    items = [
        BrowserItem(
            id=name,
            source=sources[name],
            groups=labels.place(
                tuple(
                    (group, label)
                    for group, label in doc["groups"].items()
                    if shown and group not in view.hidden_groups
                )
            ),
            question=question_of(runs[0], doc) if shown else "",
            truth=truths.place(_truth(runs[0], doc) if shown else ""),
            answers=[
                answers.place(_answer(run, *by_id[name], said.get(name), shown))
                if name in by_id
                else None
                for run, by_id, said in zip(runs, marked, verdicts, strict=True)
            ],
        )
        for name, doc in docs.items()
    ]
    pictures, notes = gallery.add(find_media(runs, sources, moved) if shown else FoundMedia())
    places = {name: place for place, name in enumerate(docs)}
    browser = Browser(
        runs=[run.name for run in runs],
        names=[section.labels[run.name] for run in runs],
        ranked=[run.name for run in section.featured],
        items=items,
        labels=list(labels.places),
        truths=list(truths.places),
        answers=list(answers.places),
        captions=[captions_read(run.scored.docs) if shown else {} for run in runs],
        pictures=pictures,
        notes=[*map(str, notes), *filter(None, [view.order])] if shown else [_PRIVATE],
        orders=[[places[name] for name in said] for said in verdicts],
    )
    return browser, notes


def _sources(runs: Sequence[TaskRun], docs: Mapping[str, Doc]) -> dict[str, str]:
    """Documents that show the same images share the id of the first of them."""
    looking = [run for run in runs if run.scored.task.shows_images]
    media = {
        name: tuple(digests)
        for run in looking
        for name, digests in run.scored.media.items()
        if digests
    }
    first: dict[tuple[str, ...], str] = {}
    is_read = bool(runs[0].definition.reads)
    return {
        name: caption_id(doc) if is_read else first.setdefault(media.get(name, (name,)), name)
        for name, doc in docs.items()
    }


def question_of(run: TaskRun, doc: Doc) -> str:
    if hook := run.benchmark.items.question:
        return hook(doc)
    if "question" in doc:
        return f"{doc['question']}\n{', '.join(map(str, doc.get('options') or []))}".strip()
    if run.record.scored_from and "inputs" not in doc:  # its prompt may need the inputs
        return ""
    return "\n".join(text for text, _ in run.scored.task.prompts(doc))


def _truth(run: TaskRun, doc: Doc) -> str:
    return hook(doc) if (hook := run.benchmark.items.truth) else _spelled(run, doc["target"])


def _spelled(run: TaskRun, value: Any) -> str:
    return "" if value is None else run.benchmark.items.spell(value)


def _answer(run: TaskRun, doc: Doc, outcome: Outcome, verdict: str | None, shown: bool) -> Answer:
    """Leaves out the reply unless the data is `shown`, since it may quote private data."""
    replies = run.scored.replies[doc["id"]] if shown else []
    text = " | ".join(reply.refusal or reply for reply in replies)
    thoughts = " | ".join(reply.reasoning for reply in replies if reply.reasoning)
    reading = _cut(_spelled(run, outcome.get("picked")), _LONGEST_REPLY)
    verdict = verdict or _verdict(run, doc, outcome)
    return verdict, reading, _cut(text, _LONGEST_REPLY), _cut(thoughts, _LONGEST_REASONING)


def _cut(text: str, length: int) -> str:
    return (
        text if len(text) <= length else f"{text[:length]}… (the run's samples file has the rest)"
    )


def _verdict(run: TaskRun, doc: Doc, outcome: Outcome) -> str:
    if doc["id"] in run.scored.unfinished.found:
        return "unfinished"
    if hook := run.benchmark.items.verdict:
        return hook(outcome)
    metric = run.scored.metric
    is_marked = run.scored.limits == SHARE and metric.higher_is_better is not None
    if is_marked and (observed := metric.observe(doc, outcome)) in (0, 1):
        if observed == metric.higher_is_better:
            return "correct"
        return "unparsed" if outcome.get("unparsed") else "wrong"
    return "unparsed" if outcome.get("unparsed") else "rated"
