"""The item browser's data. Captions and thumbnails are stored once, however many questions."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from PIL import Image

from tellback.tasks.benchmark import Section
from tellback.tasks.documents import Doc
from tellback.tasks.metrics import SHARE, Outcome
from tellback.tasks.task_run import TaskRun
from tellback.utils.errors import TellbackError
from tellback.utils.media import LazyImage

_MOST_THUMBNAILS, _THUMBNAIL_SIDE, _IMAGES_IN_A_THUMBNAIL = 2500, 240, 2
_LONGEST_TEXT, _LONGEST_REASONING = 8000, 1000


class Item(TypedDict):
    id: str
    source: str  # the key of its thumbnail and its caption
    groups: list[str]
    question: str
    truth: str
    answers: list[list[str] | None]  # each run's verdict, reading, reply and any reasoning


class Browser(TypedDict):
    runs: list[str]
    items: list[Item]
    captions: list[dict[str, str]]
    thumbnails: dict[str, str]


def browser_data(section: Section) -> Browser:
    runs, shown, view = section.runs, section.shows_data, section.runs[0].benchmark.items
    marked = [{doc["id"]: (doc, outcome) for doc, outcome in run.scored.marked()} for run in runs]
    docs = {doc["id"]: doc for run in reversed(runs) for doc in run.scored.docs}
    sources = _sources(runs, docs)
    items = [
        Item(
            id=name,
            source=sources[name],
            groups=[
                f"{k}: {v}"
                for k, v in doc["groups"].items()
                if shown and k not in view.hidden_groups
            ],
            question=_question(runs[0], doc)[:_LONGEST_TEXT] if shown else "",
            truth=_spelled(runs[0], doc["target"]) if shown else "",
            answers=[
                _answer(run, *own[name], shown) if name in own else None
                for run, own in zip(runs, marked, strict=True)
            ],
        )
        for name, doc in docs.items()
    ]
    return Browser(
        runs=[run.name for run in runs],
        items=items,
        captions=[_captions(run) if shown and run.benchmark.caption_task else {} for run in runs],
        thumbnails=_thumbnails(runs, sources) if shown else {},
    )


def _sources(runs: Sequence[TaskRun], docs: Mapping[str, Doc]) -> dict[str, str]:
    """Documents that show the same images share the id of the first of them."""
    looking = [run for run in runs if run.scored.task.shows_images]
    media = {name: tuple(own) for run in looking for name, own in run.scored.media.items() if own}
    first: dict[tuple[str, ...], str] = {}
    return {
        name: first.setdefault(media[name], name) if name in media else doc["cluster"]
        for name, doc in docs.items()
    }


def _captions(run: TaskRun) -> dict[str, str]:
    return {doc["cluster"]: doc["inputs"]["caption"][:_LONGEST_TEXT] for doc in run.scored.docs}


def _question(run: TaskRun, doc: Doc) -> str:
    if own := run.benchmark.items.question:
        return own(doc)
    if "question" in doc:
        return f"{doc['question']}\n{', '.join(map(str, doc.get('options') or []))}".strip()
    return "\n".join(text for text, _ in run.scored.task.prompts(doc))


def _spelled(run: TaskRun, value: Any) -> str:
    return "" if value is None else run.benchmark.items.spell(value)


def _answer(run: TaskRun, doc: Doc, outcome: Outcome, shown: bool) -> list[str]:
    """A reply may quote what is withheld."""
    replies = run.scored.replies[doc["id"]] if shown else []
    reply = " | ".join(own.refusal or own for own in replies)
    thoughts = " | ".join(own.reasoning for own in replies if own.reasoning)
    reading = _spelled(run, outcome.get("picked"))[:200]
    return [_verdict(run, doc, outcome), reading, reply[:_LONGEST_TEXT]] + [
        thoughts[:_LONGEST_REASONING]
    ] * bool(thoughts)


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


def _thumbnails(runs: Sequence[TaskRun], sources: Mapping[str, str]) -> dict[str, str]:
    """Media that have moved since the run are simply not shown."""
    for run in runs:
        with suppress(TellbackError), ThreadPoolExecutor(max_workers=4) as pool:
            pictures = (
                run.benchmark.items.pictures
                or run.benchmark.task(run.benchmark.caption_task or run.task).images
            )
            wanted = set(sources.values())
            docs = [doc for doc in _media_documents(run) if doc["id"] in wanted][:_MOST_THUMBNAILS]
            drawn = zip(docs, pool.map(partial(_thumbnail, pictures), docs), strict=True)
            if found := {doc["id"]: thumbnail for doc, thumbnail in drawn if thumbnail}:
                return found
    return {}


def _media_documents(run: TaskRun) -> Sequence[Doc]:
    if run.benchmark.caption_task is None or run.captioning:
        return (run.captioning or run).scored.docs
    if not (run.options.data and Path(run.options.data).exists()):  # a report downloads nothing
        return []
    return run.benchmark.task(run.benchmark.caption_task).documents(run.options, inputs=True)


def _thumbnail(pictures: Callable[[Doc], list[LazyImage]], doc: Doc) -> str | None:
    try:
        images = [image.copy() for image in pictures(doc)[:_IMAGES_IN_A_THUMBNAIL]]
    except TellbackError:
        return None
    if not images:
        return None
    for image in images:
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    sheet = Image.new("RGB", (max(i.width for i in images), sum(i.height for i in images)), "white")
    for index, image in enumerate(images):
        sheet.paste(image, (0, sum(above.height for above in images[:index])))
    sheet.save(content := io.BytesIO(), "WEBP", quality=60, method=2)
    return "data:image/webp;base64," + base64.b64encode(content.getvalue()).decode()
