"""Turns other tools' results into `TaskRun`s, which tables and comparisons treat like any other."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from more_itertools import first, map_reduce

from tellback.analysis.external.files import LMMS_EVAL, ExternalResult, MetricKey
from tellback.analysis.external.samples import (
    LoggedItems,
    LoggedReply,
    get_model_prompts,
    hash_content,
    read_items,
    read_replies,
)
from tellback.analysis.external.scored import ExternalScored
from tellback.analysis.external.verification import ResultValues, VerifiedScore, verify_scores
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.results.record import Provenance, TaskRecord, Version
from tellback.tasks.benchmark import Benchmark, TaskRun
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc
from tellback.tasks.metrics import SHARE, Metric
from tellback.utils.identity import choose_clusters
from tellback.utils.secrets import sanitize_arguments

SUBTASK = "subtask"  # in a task group, each item gets this label with the name of its task
_PROMPT_KEYS = ("description", "doc_to_text", "doc_to_choice", "gen_prefix")


@dataclass(frozen=True)
class _LoadedResult:
    values: ResultValues
    docs: Sequence[Doc]
    notes: Sequence[Note]


def build_external_runs(results: Sequence[ExternalResult]) -> list[TaskRun]:
    """Reads these results' samples, and returns a run for each, in the same order."""
    runs: dict[int, TaskRun] = {}
    by_task = map_reduce(range(len(results)), lambda i: (results[i].tool, results[i].name))
    for indices in by_task.values():
        runs |= zip(indices, _build_task_runs([results[i] for i in indices]), strict=True)
    return [runs[index] for index in range(len(results))]


def _build_task_runs(results: Sequence[ExternalResult]) -> list[TaskRun]:
    """Builds the runs of one task, which get the same metrics, units and headline."""
    shared_docs: dict[tuple[object, ...], Doc] = {}  # one copy of each item, for all the runs
    loaded = [_load_result(result, shared_docs) for result in results]
    scores = verify_scores([each.values for each in loaded])
    keys = list(dict.fromkeys(key for of_run in scores for key in of_run))
    metrics, headline = _build_metrics(results, scores), _choose_headline(keys, loaded)
    runs = []
    for result, each, of_run in zip(results, loaded, scores, strict=True):
        task = _build_definition(result, metrics, keys, headline)
        scored = ExternalScored(task, each.docs, of_run, partial(_read_replies, result, each.docs))
        runs.append(TaskRun(_build_record(result, each), _build_benchmark(result, task), scored))
    return runs


def _load_result(
    result: ExternalResult, shared_docs: dict[tuple[object, ...], Doc]
) -> _LoadedResult:
    """Reads the samples files of one result. It takes from `shared_docs` each document that an
    earlier result had too, and adds the others."""
    logs = list(map(read_items, result.logs))
    media = [item.media_hash or "" for log in logs for item in log.items]
    has_clusters = choose_clusters({"media": media}) is not None
    knows_media = has_clusters or len(set(media) - {""}) == len(media)
    version, docs, repeats = _get_version(result), [], Counter[str]()
    stamp = {"task": result.name, "version": version, "unit": "images" if knows_media else None}
    for log, logged in zip(result.logs, logs, strict=True):
        for item in logged.items:
            name = f"{log.name}/{item.content_hash}" if result.is_group else item.content_hash
            repeats[name] += 1
            if repeats[name] > 1:  # a set may hold the same item twice
                name += f"-{repeats[name]}"
            key = name, item.doc_id, version, knows_media
            if key not in shared_docs:
                shared_docs[key] = {
                    "id": name,
                    "cluster": (knows_media and item.media_hash) or item.content_hash,
                    "groups": {SUBTASK: log.name} | item.groups if result.is_group else item.groups,
                    "question": item.question,
                    "target": item.target,
                    "inputs": {"doc_id": item.doc_id},
                    "tellback": stamp,
                }
            docs.append(shared_docs[key])
    values = ResultValues(result, [log.values for log in logs], [len(log.items) for log in logs])
    return _LoadedResult(values, docs, _build_notes(result, logs, knows_media=knows_media))


def _get_version(result: ExternalResult) -> Version:
    """Returns the task's version, or the distinct versions of a group's tasks."""
    versions = list(dict.fromkeys(log.version for log in result.logs))
    return versions[0] if len(versions) == 1 else ", ".join(map(str, versions))


def _build_notes(
    result: ExternalResult, logs: Sequence[LoggedItems], *, knows_media: bool
) -> list[Note]:
    """Returns footnotes for a partial or repeated run, bad replies, and unidentified images."""
    notes, count = [], sum(len(log.items) for log in logs)
    if count < (total := sum(log.total or 0 for log in result.logs)):
        notes.append(kinds.LIMIT(count=count, total=total, unit="items"))
    if failed := sum(log.failed_requests for log in logs):
        notes.append(kinds.SCORED_FAILURES(count=failed, total=count, tool=result.tool))
    if empty := sum(log.empty_replies for log in logs):
        notes.append(kinds.EMPTY_REPLIES(count=empty, total=count))
    if result.changed_arguments:
        notes.append(kinds.LATEST_RUN(names=", ".join(sorted(result.changed_arguments))))
    shows_media = result.tool == LMMS_EVAL or result.logs[0].config.get("doc_to_image")
    if shows_media and not knows_media:
        notes.append(kinds.UNKNOWN_CLUSTERS())
    return notes


def _build_metrics(
    results: Sequence[ExternalResult], scores: Sequence[Mapping[MetricKey, VerifiedScore]]
) -> list[Metric]:
    """Builds each metric that any run has. It is a proportion only if it is one in every run."""
    directions = {name: up for result in results for name, up in result.higher_is_better.items()}
    pairs = (pair for of_run in scores for pair in of_run.items())
    are_shares = map_reduce(pairs, lambda pair: pair[0].metric, lambda pair: pair[1].is_share, all)
    return [
        Metric(name, higher_is_better=directions.get(name), bounds=SHARE if is_share else None)
        for name, is_share in are_shares.items()
    ]


def _choose_headline(keys: Sequence[MetricKey], loaded: Sequence[_LoadedResult]) -> MetricKey:
    """Returns the first metric that has a value for every item. Some tasks list sub-scores, which
    cover only some items, before their overall score."""
    config = loaded[0].values.result.logs[0].config
    listed = [entry.get("metric") for entry in config.get("metric_list") or ()]
    ordered = sorted(
        keys, key=lambda key: listed.index(key.metric) if key.metric in listed else len(listed)
    )
    complete = (
        key
        for key in ordered
        if all(each.values.count_items(key) == len(each.docs) for each in loaded)
    )
    return first(complete, ordered[0])


def _build_definition(
    result: ExternalResult,
    metrics: Sequence[Metric],
    keys: Sequence[MetricKey],
    headline: MetricKey,
) -> TaskDefinition:
    """Builds a task that has the other tool's names, and no data, prompt or scoring of its own."""
    filters = dict.fromkeys([headline.filter, *(key.filter for key in keys)])
    return TaskDefinition(
        {
            "task": result.name,
            "qualifier": lambda _: result.tool,
            "documents": lambda *_: [],
            "doc_to_text": "",
            "filter_list": [{"name": name, "filter": []} for name in filters],
            "process_results": lambda *_: {},
            # The first metric and the first filter are the headline.
            "metrics": lambda _: sorted(metrics, key=lambda m: m.name != headline.metric),
            "metadata": {"version": _get_version(result)},
        }
    )


def _build_benchmark(result: ExternalResult, task: TaskDefinition) -> Benchmark:
    return Benchmark(
        name=result.name,
        tasks=[result.name],
        definitions={result.name: task},
        domains=(),
        must_match={"num_fewshot": 0},
        set_name=lambda _: result.tool,  # the two tools run a task of the same name differently
        export=None,
    )


def _build_record(result: ExternalResult, loaded: _LoadedResult) -> TaskRecord:
    """Builds a run's record. Its options hold the settings in which runs may differ."""
    log = result.logs[0]
    options = {
        **sanitize_arguments(log.config.get("generation_kwargs") or {}),
        **get_model_prompts(log),
        "num_fewshot": log.config.get("num_fewshot") or 0,
    }
    if options["num_fewshot"]:
        options["fewshot_seed"] = result.fewshot_seed
    templates = [[each.config.get(key) or None for key in _PROMPT_KEYS] for each in result.logs]
    return TaskRecord(
        task=result.name,
        label=f"{result.name}@{result.tool}",
        name=result.checkpoint,
        version=_get_version(result),
        model=result.model,
        options=options,
        system_instruction=result.system_instruction,
        provenance=Provenance(prompts=hash_content(templates)),
        typed_caveats=list(loaded.notes),
        n=len(loaded.docs),
        folder=result.folder,
        files={"samples": log.samples.name},
    )


def _read_replies(result: ExternalResult, docs: Sequence[Doc]) -> dict[str, LoggedReply]:
    """Reads the replies of one result, by the ids of its documents."""
    by_task = {log.name: read_replies(log) for log in result.logs}
    return {
        doc["id"]: by_task[doc["groups"].get(SUBTASK, result.name)][doc["inputs"]["doc_id"]]
        for doc in docs
    }
