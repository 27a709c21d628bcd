"""A stage as a harness task. The harness builds and logs the requests, and `Scored` scores them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask
from more_itertools import all_equal, always_iterable, map_reduce

from tellback.harness.task_keys import HARNESS_KEYS
from tellback.results.outputs import METADATA_KEYS
from tellback.results.record import TaskRecord, build_lineage
from tellback.results.scored import Scored
from tellback.stage import Stage
from tellback.tasks.documents import Doc, Documents
from tellback.tasks.metrics import Metric, Outcome
from tellback.tasks.options import METADATA_KEY

UNDEFINED_STDERR = "N/A"  # the harness's table crashes on None in this column


class _ParsedAnswer(str):
    """A parsed answer as the harness logs it, with the outcome of its document. It is a string
    because Weights & Biases refuses a column that mixes numbers, strings and lists."""

    outcome: Outcome


class ScoringTask(ConfigurableTask):
    def __init__(self, stage: Stage) -> None:
        """Builds the harness's task config and metric aggregations from the stage's task."""
        self.stage, task = stage, stage.task
        self._metrics = task.build_metrics(stage.docs)
        self.headline = ",".join(task.choose_headline(list(self._metrics)))
        # Made anew, since the harness merges model_args into the metadata, and they may hold a key.
        metadata: dict[str, Any] = {
            "version": task.version,
            METADATA_KEY: stage.options.dump_with_paths(),
        }
        remarks = [f"headline: {self.headline}"]
        credited = TaskRecord(task=task.name, answered_by=task.answered_by)
        credited = credited.with_parts(build_lineage(stage.earlier))
        metadata |= credited.model_dump(include=set(METADATA_KEYS), exclude_unset=True)
        if credited.captioner:
            remarks.insert(0, f"captions by {credited.captioner.name}")
        title = task.own_title(stage.docs, metadata[METADATA_KEY]) or task.title(stage.docs)
        defaults = {"task_alias": f"{title} [{'; '.join(remarks)}]", "doc_to_target": "target"}
        declared = {
            key: task.config[key] for key in HARNESS_KEYS if task.config.get(key) is not None
        }
        fixed = {
            "test_split": "test",
            "fewshot_config": {"samples": []},
            "generation_kwargs": {"until": [], **declared.get("generation_kwargs", {})},
            "metric_list": [],
            "metadata": metadata,
        }
        super().__init__(config=defaults | declared | fixed)
        self._higher_is_better = {name: m.higher_is_better for name, m in self._metrics.items()}
        self._aggregation_list: dict[str, Callable[[Any], Any]] = {}
        for name, metric in self._metrics.items():
            # The harness gives a custom aggregation no error, so each is a metric of its own.
            self._aggregation_list |= {
                name: metric.value,
                f"{name}_stderr": partial(_aggregate_stderr, metric),
            }

    def build_request_arguments(self, doc: Doc, settings: dict[str, Any]) -> list[tuple[Any, ...]]:
        """Returns the context, decoding settings and any images of each of a document's
        requests."""
        raise NotImplementedError

    def check_reader(self, scored: Scored) -> Scored:
        """Returns the scores without the metrics on which the judge model fails its checks."""
        raise NotImplementedError

    def download(self, *_: Any, **__: Any) -> None:
        """Sets the harness's data set to the stage's documents. Nothing is downloaded."""
        # The harness takes a prefix of these for a limit.
        self.dataset = {"test": Documents(self.stage.documents.sample())}

    def doc_to_text(self, doc: Doc, *_: Any) -> str:
        return self.stage.task.build_prompts(doc)[0][0]

    def doc_to_target(self, doc: Doc, *_: Any) -> str:
        return str(super().doc_to_target(doc))

    def fewshot_context(self, doc: Doc, *_: Any, **settings: Any) -> list[tuple[Any, ...]]:
        """Returns a document's request arguments, which the harness passes to
        `construct_requests`."""
        return self.build_request_arguments(doc, settings)

    def construct_requests(self, doc: Doc, ctx: list[Any], metadata: Any, **_: Any) -> list[Any]:
        """Returns a `generate_until` request for each tuple of arguments in `ctx`."""
        return [
            Instance("generate_until", doc, arguments, i, metadata)
            for i, arguments in enumerate(ctx)
        ]

    def apply_filters(self) -> None:
        """Parses and scores all the replies, and stores each parsed answer on its request."""
        by_id = map_reduce(self.instances, lambda request: request.doc["id"])
        if self.stage.task.shows_images:  # sample logging would encode each image only to hash it
            for request in self.instances:
                digests = [image.source.digest() for image in request.args[2]["visual"]]
                request.arguments = (*request.args[:2], {"visual": digests})
        scored = Scored(
            self.stage.task,
            [requests[0].doc for requests in by_id.values()],
            # Only the first counts: padding between ranks repeats a request.
            {name: [request.resps[0] for request in requests] for name, requests in by_id.items()},
            {
                name: requests[0].args[2]["visual"]
                for name, requests in by_id.items()
                if len(requests[0].args) > 2
            },
        )
        self.scored = self.check_reader(scored)
        for name in self.stage.task.filters:
            marked = zip(self.scored.marked(name), self.scored.readings(name), strict=True)
            for (doc, outcome), readings in marked:
                for request, answer in zip(by_id[doc["id"]], readings, strict=True):
                    request.filtered_resps[name] = logged = _ParsedAnswer(answer)
                    logged.outcome = outcome
        if "bypass" not in self._aggregation_list:
            self.set_metric_list()

    def set_metric_list(self) -> None:
        """Sets the config's `metric_list` to the metrics that loggers can store as a column."""
        self.config.metric_list = [
            {"metric": name, "higher_is_better": metric.higher_is_better}
            for name, metric in self._metrics.items()
            if self._fits_a_column(metric)
        ]

    def _fits_a_column(self, metric: Metric) -> bool:
        """Returns whether a metric's observations have one type, as a logger's column needs."""
        observed = (metric.observe(doc, outcome) for doc, outcome in self.scored.marked())
        first = next((value for value in observed if value is not None), None)
        return all_equal(isinstance(part, str) for part in always_iterable(first))

    def process_results(self, doc: Doc, results: Sequence[_ParsedAnswer]) -> dict[str, Any]:
        """Returns a document's observation for every metric and for its standard error."""
        if "bypass" in self._aggregation_list:  # --predict_only
            return {"bypass": None}
        return observe_metrics(self._metrics.values(), doc, results[0].outcome)

    def drop_nested_stderrs(self, values: dict[str, Any]) -> None:
        """Removes the standard error that the harness adds for each standard error."""
        for key in [key for key in values if key.partition(",")[0].endswith("_stderr_stderr")]:
            del values[key]


def observe_metrics(metrics: Iterable[Metric], doc: Doc, outcome: Outcome) -> dict[str, Any]:
    """Returns each metric's observation on a document, and under `NAME_stderr` the same with its
    cluster, from which the standard error is computed."""
    row = {}
    for metric in metrics:
        observed = row[metric.name] = metric.observe(doc, outcome)
        row[f"{metric.name}_stderr"] = None if observed is None else (observed, doc["cluster"])
    return row


def _aggregate_stderr(metric: Metric, clustered: Sequence[Any]) -> float | str:
    """Returns a metric's clustered standard error, or "N/A" if it is undefined."""
    stderr = metric.stderr(clustered)
    return UNDEFINED_STDERR if stderr is None else stderr
