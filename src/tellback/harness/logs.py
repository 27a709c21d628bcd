"""Writes a scored stage as the harness's results and samples files.

The harness's `evaluate` would write the same, but computes every metric's key for every document
and filter, which takes longer than all the rest of a large run.
"""

import hashlib
import time
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from more_itertools import map_reduce

from tellback.harness.scoring_task import UNDEFINED_STDERR, ScoringTask, observe_metrics
from tellback.models.prompt import Request
from tellback.models.record import ModelRecord
from tellback.results.scored import Scored
from tellback.stage import Stage
from tellback.tasks.documents import Doc
from tellback.utils.files import to_utf8_json
from tellback.utils.secrets import sanitize_arguments

_ID_FIELDS = ("id", "cluster", "groups", "target", "tellback")


class Logs(NamedTuple):
    results: dict[str, Any]
    samples: Iterator[dict[str, Any]]
    date: str  # as in the names of the harness's files


def build_logs(
    stage: Stage, scored: Scored, model: ModelRecord, requests: dict[str, list[Request]]
) -> Logs:
    """Builds lm-eval's results and samples for a scored task. `requests` are by document id."""
    task = ScoringTask(stage)
    task.config.generation_kwargs, task.config.num_fewshot = (
        sanitize_arguments(stage.decoding.as_kwargs()),
        0,
    )
    task.scored = scored
    date = datetime.now().isoformat().replace(":", "-")
    return Logs(_build_results(task, model), _build_samples(task, requests), date)


def _build_results(task: ScoringTask, model: ModelRecord) -> dict[str, Any]:
    """Returns the contents of the harness's results file for one scored task."""
    stage, name, count = task.stage, task.stage.task.name, len(task.stage.docs)
    values = {
        key: UNDEFINED_STDERR if value is None and "_stderr," in key else value
        for key, value in task.scored.values.items()
    }
    task.set_metric_list()
    return {
        "results": {
            name: {"name": name, "alias": task.config.task_alias, "sample_len": count} | values
        },
        "group_subtasks": {},
        "configs": {name: task.dump_config()},
        "versions": {name: stage.task.version},
        "n-shot": {name: 0},
        "higher_is_better": {name: task.higher_is_better()},
        "n-samples": {name: {"original": len(stage.original_documents), "effective": count}},
        "config": {"model": model.backend, "model_args": model.args, "limit": stage.count},
        "model_source": model.backend,
        "model_name": model.name,
        "date": time.time(),
    }


def _build_samples(
    task: ScoringTask, requests: dict[str, list[Request]]
) -> Iterator[dict[str, Any]]:
    """Yields a row of the samples file for each filter and document. To save space, a reader's
    documents and prompts are complete only under the first filter."""
    scored, definition = task.scored, task.stage.task
    metrics = map_reduce(scored.metrics.values(), lambda metric: metric.only)
    targets = list(map(task.doc_to_target, scored.docs))
    for index, name in enumerate(definition.filters):
        marked = zip(scored.marked(name), scored.readings(name), targets, strict=True)
        for number, ((doc, outcome), readings, target) in enumerate(marked):
            applicable = [
                m for only in (None, *doc["groups"].items()) for m in metrics.get(only, ())
            ]
            observed = observe_metrics(applicable, doc, outcome)
            sample = {
                "doc_id": number,
                "doc": doc,
                "target": target,
                "arguments": [],
                "resps": [[reply] for reply in scored.replies[doc["id"]]],
                "filtered_resps": list(map(str, readings)),
                "filter": name,
                "metrics": list(observed),
            }
            if index and definition.is_for_reader:
                sample["doc"] = {key: doc[key] for key in _ID_FIELDS}
            else:
                sample |= _build_request_fields(task, doc, requests[doc["id"]])
                sample["target_hash"] = _compute_sha256(target.encode(errors="replace"))
            yield sample | observed


def _build_request_fields(
    task: ScoringTask, doc: Doc, requests: Sequence[Request]
) -> dict[str, Any]:
    """Returns a sample's logged request arguments, and the hashes of its document and prompt."""
    images = [{"visual": task.scored.media[doc["id"]]}] if task.stage.task.shows_images else []
    arguments = [
        (request.prompt.merge_system_message(), task.config.generation_kwargs, *images)
        for request in requests
    ]
    return {
        "arguments": arguments,
        "doc_hash": _compute_sha256(to_utf8_json(doc, indent=2)),
        "prompt_hash": _compute_sha256(str(arguments[0][0]).encode(errors="replace")),
    }


def _compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
