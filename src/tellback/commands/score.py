"""Score saved replies, with no model."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tellback.runner.result import Result, result_of
from tellback.runs.folder import RunFolder
from tellback.tasks.benchmark import Benchmark, load_benchmark
from tellback.tasks.documents import Documents, essence
from tellback.tasks.options import user_path
from tellback.tasks.saved import check_coverage, is_samples_file, read_saved
from tellback.tasks.scored import Scored
from tellback.utils.errors import InputError, first_few
from tellback.utils.files import write_json, write_json_lines, write_text

logger = logging.getLogger(__name__)

Given = Mapping[str, Any]


def score(
    benchmark: str,
    predictions: str | Path,
    *,
    data: str | Path | None = None,
    split: str | None = None,
    task: str | None = None,
    options: Given | None = None,
    output_path: str | Path | None = None,
) -> Result:
    """Score a file of replies, a harness samples file or a run folder."""
    chosen = load_benchmark(benchmark)
    flags: Given = {"data": data, "split": split}
    given = dict(options or {}) | {name: value for name, value in flags.items() if value}
    path = user_path(predictions)
    if path.is_dir():
        folder = RunFolder.existing(path)
        of_split = given.get("split") if chosen.keeps_splits_apart else None
        path = folder.file(folder.find(benchmark, task, of_split), "samples")
    scored, notes = (_samples if is_samples_file(path) else _rows)(chosen, task, path, given)
    result = result_of(chosen, scored, notes)
    for alarm in scored.alarms():
        logger.warning("%s", alarm)
    if output_path is not None:
        _save(chosen, scored, result, user_path(output_path), source=path)
    return result


def _samples(
    benchmark: Benchmark, task_name: str | None, path: Path, given: Given
) -> tuple[Scored, list[str]]:
    """A samples file carries its own questions. Data, if given, must agree with them."""
    saved = read_saved(path, "response")
    assert saved.docs is not None
    if saved.task_name not in benchmark.tasks or task_name not in (None, saved.task_name):
        raise InputError(
            f"{path}: holds samples of {saved.task_name}. "
            f"Give the samples file of {task_name or ' or '.join(benchmark.tasks)}."
        )
    task = benchmark.task(saved.task_name)
    options = task.options.parse(given)
    if not given.keys() - {"allow_missing"}:
        return Scored(task, saved.docs, saved.replies), []
    docs = task.documents(options, inputs=False)
    logged = {doc["id"]: essence(doc) for doc in saved.docs}
    kept = [doc for doc in docs if doc["id"] in logged]
    # Gold may have arrived since; anything else would change what a reply means.
    changed = [d["id"] for d in kept if _asked(essence(d)) != _asked(logged[d["id"]])]
    if changed:
        raise InputError(
            f"{path}: {len(changed)} question(s) were asked differently than the data and options "
            f"give them: {first_few(changed)}. Leave out --data, or give those of that run."
        )
    _refuse_foreign(set(logged), docs, path, given)
    ids = [doc["id"] for doc in docs]
    notes = check_coverage(ids, logged, path, what="reply", allow_missing=True)
    return Scored(task, kept, saved.replies), docs.notes + notes


def _asked(doc: Given) -> Given:
    return {key: value for key, value in doc.items() if key not in ("target", "groups")}


def _rows(
    benchmark: Benchmark, task_name: str | None, path: Path, given: Given
) -> tuple[Scored, list[str]]:
    task = benchmark.task(task_name)
    options = task.options.parse(given)
    docs = task.documents(options, inputs=False)
    replies = benchmark.read_native(path, docs)
    if replies is None:
        if task.config.get("requests_per_document", 1) > 1:
            raise InputError(f"{path}: {task.name} has several replies an id. Give its samples.")
        replies = read_saved(path, "response").replies
    ids = [doc["id"] for doc in docs]
    notes = check_coverage(ids, replies, path, what="reply", allow_missing=options.allow_missing)
    _refuse_foreign(set(replies), docs, path, given)
    return Scored(task, [doc for doc in docs if doc["id"] in replies], replies), docs.notes + notes


def _refuse_foreign(ids: set[str], docs: Documents, path: Path, given: Given) -> None:
    """Ids that the data lacks suggest other data, where the same id is another question."""
    foreign = sorted(ids.difference(doc["id"] for doc in docs))
    if foreign and given.get("split", "all") == "all":
        raise InputError(
            f"{path}: {len(foreign)} id(s) are not in the data: {first_few(foreign)}. "
            "Give the --data and --split that these replies were made for."
        )


def _save(benchmark: Benchmark, scored: Scored, result: Result, folder: Path, source: Path) -> None:
    outputs = benchmark.outputs(scored)
    paths = {name: folder / name for name in ["scores.json", "items.jsonl", *outputs]}
    if (folder / "run.json").exists() or source.resolve() in map(Path.resolve, paths.values()):
        raise InputError(f"{folder}: holds the input or a run. Choose another --output_path.")
    result["files"] = {name: str(path) for name, path in paths.items()}
    for name, text in outputs.items():
        write_text(paths[name], text)
    items = (
        {"id": doc["id"], "filter": name, "replies": scored.replies[doc["id"]]} | outcome
        for name in scored.task.filters
        for doc, outcome in scored.marked(name)
    )
    write_json_lines(paths["items.jsonl"], items)
    write_json(paths["scores.json"], result)
