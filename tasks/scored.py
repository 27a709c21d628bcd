"""Replies that have been read and marked, and the numbers and tables made of them."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from more_itertools import map_reduce

from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc, items_digest
from tellback.tasks.metrics import Metric, Outcome
from tellback.utils.errors import excerpt
from tellback.utils.tables import Table as Table

Replies = Mapping[str, Sequence[str]]  # by document id, one reply for each of its prompts
Marked = tuple[Doc, Outcome]


class Scored:
    """Applies the same hooks as the harness does, to replies from anywhere."""

    def __init__(self, task: TaskDefinition, docs: Sequence[Doc], replies: Replies) -> None:
        self.task, self.docs, self.replies = task, docs, replies
        self.metrics = {metric.name: metric for metric in task.metrics(docs)}
        self._marked: dict[str, list[Marked]] = {}

    def marked(self, filter_name: str | None = None) -> list[Marked]:
        """Each document with its outcome, under the headline filter unless one is named."""
        name = filter_name or self.task.headline[1]
        if name not in self._marked:
            self._marked[name] = [
                (doc, self.task.outcome(doc, self.task.read(name, doc, self.replies[doc["id"]])))
                for doc in self.docs
            ]
        return self._marked[name]

    @cached_property
    def values(self) -> dict[str, float | None]:
        """Every metric and standard error, keyed as the harness keys them."""
        values = {}
        for filter_name in self.task.filters:
            for name, metric in self.metrics.items():
                value, stderr = estimate(metric, self.marked(filter_name))
                values[f"{name},{filter_name}"] = value
                values[f"{name}_stderr,{filter_name}"] = stderr
        return values

    def value(self, name: str) -> float | None:
        """One metric under the headline filter."""
        return estimate(self.metrics[name], self.marked())[0] if name in self.metrics else None

    @property
    def title(self) -> str:
        """The task's name, which must never pass off a generated set as the benchmark."""
        return self.task.name + (" (generated charts)" if self.is_generated else "")

    @cached_property
    def is_generated(self) -> bool:
        return any(doc.get("generated") for doc in self.docs)

    @cached_property
    def items_digest(self) -> str:
        return items_digest(self.docs)

    def by_group(self, group: str) -> dict[str, list[Marked]]:
        labelled = [pair for pair in self.marked() if group in pair[0]["groups"]]
        return dict(sorted(map_reduce(labelled, lambda pair: pair[0]["groups"][group]).items()))

    def group_table(self, group: str, names: Sequence[str]) -> Table:
        """A row for each label: the first metric with its error, then the others."""
        first, *others = (self.metrics[name] for name in names)
        return Table(
            title=f"By {group.replace('_', ' ')} ({self.task.headline[1]})",
            columns=[group, "n", first.name, "stderr", *names[1:]],
            rows=[
                [label, len(part), *estimate(first, part), *(estimate(m, part)[0] for m in others)]
                for label, part in self.by_group(group).items()
            ],
        )

    def alarms(self) -> list[str]:
        """Say so loudly when a score mostly measures that replies could not be read."""
        kind = "unparsed" if "unparsed" in self.metrics else "empty"
        unread = [doc["id"] for doc, outcome in self.marked() if outcome[kind]]
        if 2 * len(unread) <= len(self.docs):
            return []
        shown = "; ".join(f"{name}: {excerpt(self.replies[name][0], 60)}" for name in unread[:3])
        return [
            f"WARNING: MOST REPLIES ARE {kind.upper()} ({len(unread)} of {len(self.docs)} under "
            f"the {self.task.headline[1]} filter), so this result says little about the model. "
            f"Check its chat template, weights and max_gen_toks. For example {shown}"
        ]


def estimate(metric: Metric, marked: Sequence[Marked]) -> tuple[float | None, float | None]:
    """A metric's value and its clustered standard error."""
    clustered = [
        (observed, doc["cluster"])
        for doc, outcome in marked
        if (observed := metric.observe(doc, outcome)) is not None
    ]
    return metric.value(observed for observed, _ in clustered), metric.stderr(clustered)
