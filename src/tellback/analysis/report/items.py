"""The item browser's data. Captions and thumbnails are stored once, however many questions."""

import base64
import io
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from tellback.analysis.finished import Finished
from tellback.analysis.report.figures import verdict
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc
from tellback.tasks.mcqa import lettered
from tellback.tasks.metrics import Outcome
from tellback.tasks.saved import read_saved
from tellback.utils.errors import TellbackError

_MOST_THUMBNAILS, _THUMBNAIL_SIDE, _IMAGES_IN_A_THUMBNAIL = 2500, 240, 2
_LONGEST_TEXT = 8000


def browser_data(results: Sequence[Finished], *, with_gold: bool) -> dict[str, Any]:
    """`with_gold` lets CRAI's images, captions and labels in."""
    is_crai = results[0].benchmark.name == "crai"
    withheld = is_crai and not with_gold
    marked = [{doc["id"]: (doc, outcome) for doc, outcome in r.scored.marked()} for r in results]
    docs = {doc["id"]: doc for result in reversed(results) for doc in result.scored.docs}
    items = [
        {
            "id": name,
            "source": name if is_crai else doc["cluster"],
            "groups": []
            if withheld
            else [f"{k}: {v}" for k, v in doc["groups"].items() if k != "cell"],
            "question": "" if withheld else _question(doc, results[0]),
            "truth": "" if withheld else _spelled(doc["target"]),
            "answers": [
                _answer(result, *own[name], withheld) if name in own else None
                for result, own in zip(results, marked, strict=True)
            ],
        }
        for name, doc in docs.items()
    ]
    return {
        "runs": [result.name for result in results],
        "items": items,
        "captions": [
            {
                d["cluster"]: d["inputs"].get("caption", "")[:_LONGEST_TEXT]
                for d in r.scored.docs
                if "inputs" in d
            }
            for r in results
        ],
        "thumbnails": {} if withheld else _thumbnails(results, {item["source"] for item in items}),
    }


def _question(doc: Doc, result: Finished) -> str:
    if "question" not in doc:
        return str(doc["caption"])
    options = (
        lettered(doc["options"]) if result.benchmark.caption_task else ", ".join(doc["options"])
    )
    return f"{doc['question']}\n{options}".strip()


def _spelled(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name.upper()} {score:.2f}" for name, score in value.items())
    return ", ".join(value) if isinstance(value, list) else "" if value is None else str(value)


def _answer(result: Finished, doc: Doc, outcome: Outcome, withheld: bool) -> list[str]:
    """The verdict, the reading and the reply. A judge's reply may quote what is withheld."""
    reply = "" if withheld else " | ".join(result.scored.replies[doc["id"]])
    return [verdict(outcome), _spelled(outcome["picked"])[:200], reply[:_LONGEST_TEXT]]


def _thumbnails(results: Sequence[Finished], wanted: set[str]) -> dict[str, str]:
    """Media that have moved since the run are simply not shown."""
    for result in results:
        with suppress(TellbackError):
            task, docs = _media_documents(result)
            key = "id" if result.benchmark.name == "crai" else "cluster"
            sources = list({doc[key]: doc for doc in docs if doc[key] in wanted}.items())
            with ThreadPoolExecutor(max_workers=4) as pool:
                drawn = pool.map(
                    _thumbnail, [task] * len(sources), (d for _, d in sources[:_MOST_THUMBNAILS])
                )
            if found := {name: x for (name, _), x in zip(sources, drawn, strict=False) if x}:
                return found
    return {}


def _media_documents(result: Finished) -> tuple[TaskDefinition, Iterable[Doc]]:
    if result.benchmark.caption_task is None:
        return result.scored.task, result.scored.docs
    task, options = (
        result.benchmark.task(result.benchmark.caption_task),
        result.entry.get("options", {}),
    )
    if "captioner" in result.entry and result.folder:
        label = result.folder.find(result.benchmark.name, task.name)
        return task, read_saved(result.folder.file(label, "samples"), "caption").docs or []
    is_local = options.get("data") and Path(options["data"]).exists()  # a report downloads nothing
    return task, task.documents(task.options.parse(options), inputs=True) if is_local else []


def _thumbnail(task: TaskDefinition, doc: Doc) -> str | None:
    if "sampling" in doc.get("inputs", {}):
        doc = doc | {"inputs": doc["inputs"] | {"sampling": {"frames": _IMAGES_IN_A_THUMBNAIL}}}
    try:
        images = [image.copy() for image in task.images(doc)[:_IMAGES_IN_A_THUMBNAIL]]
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
