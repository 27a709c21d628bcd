"""Builds the item browser's data. Repeated replies, labels and images are stored once."""

import base64
import io
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypedDict, TypeVar

from more_itertools import flatten, map_reduce
from PIL import Image

from tellback.analysis.media import FoundMedia, find_media
from tellback.results.notes import Note, build_remark
from tellback.tasks.benchmark import Section, TaskRun
from tellback.tasks.documents import Doc, collect_input_captions, get_caption_id
from tellback.tasks.metrics import SHARE, Outcome
from tellback.utils.media.images import ImageSource

_SIDES = (1600, 1280, 1024, 768, 512, 384, 256)
_MAX_BYTES = 20_000_000  # for each task
_SAMPLE_SIZE, _READABLE_SIDE = 8, 1024
Pictures = dict[str, list[tuple[str, int]]]  # by source: each picture's label and index
T = TypeVar("T")
_MAX_REPLY, _MAX_REASONING = 8000, 1000
_PRIVATE = (
    "This data is private, so its images, texts and labels are left out. To show them, run "
    "tellback report with --include_private_data."
)
Answer = tuple[str, str, str, str]  # the verdict, the reading, the reply and any reasoning
Labels = tuple[tuple[str, str], ...]  # each group, and the item's label in it


class Gallery:
    """The page's images as data URLs, each as large as the page's size limit allows."""

    def __init__(self) -> None:
        self.data_urls: list[str] = []
        self._indices: dict[ImageSource, int] = {}

    def add(self, media: FoundMedia) -> tuple[Pictures, list[Note]]:
        """Encodes the images that are new. Returns each source's image indices, and any notes."""
        images = {
            image.source: image for labelled in media.images.values() for _, image in labelled
        }
        new = [image for source, image in images.items() if source not in self._indices]
        sample = [image.copy() for image in new[:: max(1, len(new) // _SAMPLE_SIZE)]]
        side = _choose_image_side(sample, len(new))
        for image in new:
            self._indices[image.source] = len(self._indices)
        # A clip's frames are decoded together, so they stay with one thread.
        by_clip = map_reduce(new, lambda image: getattr(image.source, "clip", image.source))
        with ThreadPoolExecutor(max_workers=4) as pool:
            encoded = pool.map(
                lambda frames: {i.source: _encode_data_url(side, i) for i in frames},
                by_clip.values(),
            )
            urls = {source: url for clip in encoded for source, url in clip.items()}
        self.data_urls += [urls[image.source] for image in new]
        pictures = {
            name: [(label, self._indices[image.source]) for label, image in labelled]
            for name, labelled in media.images.items()
        }
        if side < min(_READABLE_SIDE, max((max(i.size) for i in sample), default=0)):
            note = build_remark(
                f"To keep this page small, its images are scaled down to {side} pixels."
            )
            return pictures, [*media.notes, note]
        return pictures, media.notes


def _choose_image_side(sample: Sequence[Image.Image], count: int) -> int:
    """Returns the largest side in pixels at which `count` images like these fit the size limit."""
    for side in _SIDES:
        if sum(len(_encode_data_url(side, image)) for image in sample) * count <= _MAX_BYTES * len(
            sample
        ):
            return side
    return _SIDES[-1]


def _encode_data_url(side: int, image: Image.Image) -> str:
    """Returns the image as a base64 WebP data URL, shrunk to at most `side` pixels a side."""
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
    pictures: Pictures
    notes: list[str]
    orders: list[list[int]]  # for each run, the items in its own order, if the benchmark has one


class _ValueIndex(Generic[T]):
    """Numbers distinct values in order of first appearance."""

    def __init__(self) -> None:
        self.indices: dict[T, int] = {}

    def index(self, value: T) -> int:
        """Returns the value's number, adding the value if it is new."""
        return self.indices.setdefault(value, len(self.indices))


def build_browser_data(
    section: Section, gallery: Gallery, moved: str | None
) -> tuple[Browser, list[Note]]:
    """Returns the item browser's data for one task, and the notes on its pictures."""
    runs, shows_data, view = section.runs, section.shows_data, section.runs[0].benchmark.items
    marked = [{doc["id"]: (doc, outcome) for doc, outcome in run.scored.marked()} for run in runs]
    docs = {doc["id"]: doc for run in reversed(runs) for doc in run.scored.docs}
    sources, labels, answers = (
        _map_media_sources(runs, docs),
        _ValueIndex[Labels](),
        _ValueIndex[Answer](),
    )
    truths = _ValueIndex[str]()
    verdicts = [view.verdicts(run.scored) if view.verdicts else {} for run in runs]
    if runs[0].definition.has_varying_items:  # those about one image stay together
        docs = {
            doc["id"]: doc for doc in flatten(map_reduce(docs.values(), get_caption_id).values())
        }
    items = [
        BrowserItem(
            id=name,
            source=sources[name],
            groups=labels.index(
                tuple(
                    (group, label)
                    for group, label in doc["groups"].items()
                    if shows_data and group not in view.hidden_groups
                )
            ),
            question=format_question(runs[0], doc) if shows_data else "",
            truth=truths.index(_format_target(runs[0], doc) if shows_data else ""),
            answers=[
                answers.index(_build_answer(run, *by_id[name], verdict_by_id.get(name), shows_data))
                if name in by_id
                else None
                for run, by_id, verdict_by_id in zip(runs, marked, verdicts, strict=True)
            ],
        )
        for name, doc in docs.items()
    ]
    pictures, notes = gallery.add(find_media(runs, sources, moved) if shows_data else FoundMedia())
    positions = {name: position for position, name in enumerate(docs)}
    browser = Browser(
        runs=[run.name for run in runs],
        names=[section.labels[run.name] for run in runs],
        ranked=[run.name for run in section.featured],
        items=items,
        labels=list(labels.indices),
        truths=list(truths.indices),
        answers=list(answers.indices),
        captions=[collect_input_captions(run.scored.docs) if shows_data else {} for run in runs],
        pictures=pictures,
        notes=[*map(str, notes), *filter(None, [view.order])] if shows_data else [_PRIVATE],
        orders=[[positions[name] for name in verdict_by_id] for verdict_by_id in verdicts],
    )
    return browser, notes


def _map_media_sources(runs: Sequence[TaskRun], docs: Mapping[str, Doc]) -> dict[str, str]:
    """Maps each document's id to its media's key, which documents with the same images share."""
    visual_runs = [run for run in runs if run.scored.task.shows_images]
    media = {
        name: tuple(digests)
        for run in visual_runs
        for name, digests in run.scored.media.items()
        if digests
    }
    first: dict[tuple[str, ...], str] = {}
    reads_captions = bool(runs[0].definition.reads)
    return {
        name: get_caption_id(doc)
        if reads_captions
        else first.setdefault(media.get(name, (name,)), name)
        for name, doc in docs.items()
    }


def format_question(run: TaskRun, doc: Doc) -> str:
    """Returns the text to show for a document: its question and options, or else its prompt."""
    if hook := run.benchmark.items.question:
        return hook(doc)
    if "question" in doc:
        return f"{doc['question']}\n{', '.join(map(str, doc.get('options') or []))}".strip()
    if run.record.scored_from and "inputs" not in doc:  # its prompt may need the inputs
        return ""
    return "\n".join(text for text, _ in run.scored.task.build_prompts(doc))


def _format_target(run: TaskRun, doc: Doc) -> str:
    """Returns a document's gold answer as text for the report's item browser."""
    return hook(doc) if (hook := run.benchmark.items.truth) else _format_value(run, doc["target"])


def _format_value(run: TaskRun, value: Any) -> str:
    """Returns a gold or parsed answer as the benchmark displays it, or "" for None."""
    return "" if value is None else run.benchmark.items.spell(value)


def _build_answer(
    run: TaskRun, doc: Doc, outcome: Outcome, verdict: str | None, shows_data: bool
) -> Answer:
    """Returns a run's verdict, parsed answer, reply and reasoning for one document. The last two
    are empty unless `shows_data` is set, since they may quote private data."""
    replies = run.scored.replies[doc["id"]] if shows_data else []
    text = " | ".join(reply.refusal or reply for reply in replies)
    reasoning = " | ".join(reply.reasoning for reply in replies if reply.reasoning)
    parsed = _truncate(_format_value(run, outcome.get("picked")), _MAX_REPLY)
    verdict = verdict or _classify_outcome(run, doc, outcome)
    return verdict, parsed, _truncate(text, _MAX_REPLY), _truncate(reasoning, _MAX_REASONING)


def _truncate(text: str, length: int) -> str:
    """Cuts a text to `length` characters, and then points to the samples file for the rest."""
    return (
        text if len(text) <= length else f"{text[:length]}… (the run's samples file has the rest)"
    )


def _classify_outcome(run: TaskRun, doc: Doc, outcome: Outcome) -> str:
    """Returns the word that the browser shows for an outcome, such as "correct" or "unparsed"."""
    if doc["id"] in run.scored.unfinished.by_id:
        return "unfinished"
    if hook := run.benchmark.items.verdict:
        return hook(outcome)
    metric = run.scored.metric
    is_pass_fail = run.scored.limits == SHARE and metric.higher_is_better is not None
    if is_pass_fail and (observed := metric.observe(doc, outcome)) in (0, 1):
        if observed == metric.higher_is_better:
            return "correct"
        return "unparsed" if outcome.get("unparsed") else "wrong"
    return "unparsed" if outcome.get("unparsed") else "rated"
