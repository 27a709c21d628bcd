"""What `tellback score --output_path` writes: a run folder, with the scores and items beside it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tellback.results.folder import RunFolder
from tellback.results.notes import add_notes
from tellback.results.record import TaskRecord
from tellback.results.samples import Samples, write_samples
from tellback.results.scored import Scored
from tellback.runner.result import Result
from tellback.tasks.benchmark import Benchmark
from tellback.utils.errors import InputError
from tellback.utils.files import write_json, write_json_lines, write_keeping_the_old

_LATEST = {"scores": "scores.json", "items": "items.jsonl"}  # of whichever task was scored last


def save_scored(
    path: Path,
    benchmark: Benchmark,
    scored: Scored,
    result: Result,
    entry: TaskRecord,
    saved: Samples | None,
) -> None:
    """`saved` are the samples that the replies came from, if they did."""
    outputs, label = (
        benchmark.outputs(scored),
        benchmark.label(entry.task, entry.options.get("split")),
    )
    tasks = RunFolder(path).tasks
    names = [*_LATEST.values(), *outputs, *(tasks[label].files.values() if label in tasks else [])]
    is_input = Path(str(entry.scored_from)) in {(path / name).resolve() for name in names}
    if is_input or not all(own.scored_from for own in tasks.values()):
        raise InputError(
            f"{path}: already holds a run, or the file that is being scored. Choose another "
            "--output_path."
        )
    with RunFolder.locked(path) as folder:
        for other in folder.tasks.values():
            other.files = {k: name for k, name in other.files.items() if k not in _LATEST}
        entry.status, entry.files, entry.file_digests = "running", dict(_LATEST), {}
        folder.begin({label: entry})
        owned = {name for own in folder.tasks.values() for name in own.files.values()}
        result["files"] = {name: str(path / name) for name in _LATEST.values()}
        for name, text in outputs.items():
            in_the_way = {} if name in owned else {path / name: text.encode()}
            add_notes(result, write_keeping_the_old(in_the_way))
            result["files"][name] = str(folder.keep(label, name, text))
        samples = folder.claim(label, "samples", f"samples_{entry.task}.jsonl")
        write_samples(samples, _samples(scored, saved), len(scored.docs))
        result["files"]["samples"] = str(samples)
        write_json_lines(path / _LATEST["items"], _items(scored))
        write_json(path / _LATEST["scores"], result)
        entry.status = "complete"
        folder.save()


def _items(scored: Scored) -> Iterator[dict[str, Any]]:
    for name in scored.task.filters:
        for doc, outcome in scored.marked(name):
            yield {"id": doc["id"], "filter": name, "replies": scored.replies[doc["id"]]} | outcome


def _samples(scored: Scored, saved: Samples | None) -> Iterator[dict[str, Any]]:
    """Questions come from the data, if that was given, but what the model got from its own run."""
    asked = {doc["id"]: doc for doc in saved.docs} if saved else {}
    for index, doc in enumerate(scored.docs):
        kept = {k: v for k, v in asked.get(doc["id"], {}).items() if k in ("inputs", "tellback")}
        yield {
            "doc_id": index,
            "doc": doc | kept,
            "arguments": [(None, None, {"visual": saved.media[doc["id"]] if saved else []})],
            "resps": [[reply] for reply in scored.replies[doc["id"]]],
            "filter": scored.headline[1],
        }
