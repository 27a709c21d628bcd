"""Turn a run's arguments into stages, checking all that can be checked without a model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tellback.models.prompt import decoding_settings
from tellback.tasks.benchmark import Benchmark, benchmark_names
from tellback.tasks.definition import TaskDefinition, task_files
from tellback.tasks.documents import Doc, essence
from tellback.utils.errors import InputError, unknown
from tellback.utils.files import digest
from tellback.utils.media import check_images


@dataclass
class Stage:
    """One task, run once."""

    benchmark: Benchmark
    task: TaskDefinition
    options: dict[str, Any]
    gen_kwargs: dict[str, Any]
    limit: int | None
    docs: list[Doc]  # those within the limit
    captioner: "Stage | None" = None

    @property
    def is_reading(self) -> bool:
        return self.benchmark.caption_task not in (None, self.task.name)

    @property
    def split(self) -> str | None:
        return getattr(self.task.options.parse(self.options), "split", None)

    @property
    def label(self) -> str:
        """Its name in the run folder."""
        apart = self.benchmark.keeps_splits_apart
        return f"{self.task.name}@{self.split}" if apart else self.task.name

    def describe(self) -> dict[str, Any]:
        images = [i.source.digest() for doc in self.docs for i in self.task.images(doc)]
        return {
            "benchmark": self.benchmark.name,
            "task": self.task.name,
            "version": self.task.version,
            "options": self.task.options.parse(self.options).with_whole_paths(),
            "generation_kwargs": self.gen_kwargs,
            "limit": self.limit,
            "preparatory": self.task.name == self.benchmark.caption_task or self.split == "train",
            "data_digest": digest([[essence(doc) for doc in self.docs], images]),
        }


@dataclass(frozen=True)
class Planner:
    limit: float | None
    gen_kwargs: Mapping[str, Any]
    reader_gen_kwargs: Mapping[str, Any]

    def stages(
        self, benchmark: Benchmark, task_names: Sequence[str], options: Mapping[str, Any]
    ) -> list[Stage]:
        names = [name for name in task_names if name in benchmark.all_tasks]
        scored = [name for name in names or benchmark.tasks[:1] if name != benchmark.caption_task]
        if benchmark.caption_task is None or (options.get("captions") and scored):
            return [self._stage(benchmark, name, options) for name in scored]
        captioner = self._stage(benchmark, benchmark.caption_task, options)
        return [captioner, *(self._stage(benchmark, name, options, captioner) for name in scored)]

    def _stage(
        self,
        benchmark: Benchmark,
        name: str,
        options: Mapping[str, Any],
        captioner: Stage | None = None,
    ) -> Stage:
        task = benchmark.task(name)
        parsed = task.options.parse(options)
        docs: list[Doc] = task.documents(parsed, inputs=captioner is None)
        limit = None
        if captioner is not None:  # the limit counted images; all of their questions are read
            captioned = {doc["id"] for doc in captioner.docs}
            docs = [doc for doc in docs if doc["cluster"] in captioned]
            if not docs:
                raise InputError("No item within --limit has a usable question. Raise it.")
        elif self.limit is not None:
            limit = math.ceil(len(docs) * self.limit) if self.limit < 1 else int(self.limit)
            docs = docs[:limit]
        check_images(image for doc in docs for image in task.images(doc))
        given = parsed.model_dump(exclude_unset=True)
        stage = Stage(benchmark, task, given, {}, limit, docs, captioner)
        overrides = self.reader_gen_kwargs if stage.is_reading else self.gen_kwargs
        shared = {key: value for key, value in overrides.items() if key not in task_files()}
        stage.gen_kwargs = decoding_settings(
            task.config["generation_kwargs"]
            | parsed.generation_kwargs(name)
            | shared
            | overrides.get(name, {})
        )
        return stage


def options_by_benchmark(
    benchmarks: Sequence[Benchmark], options: Mapping[str, Any], flags: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Share out options. One under a benchmark's name is its alone; the rest go where they fit."""
    fields = {b.name: b.task().options.model_fields for b in benchmarks}
    shares: dict[str, dict[str, Any]] = {name: {} for name in fields}
    addressed = [(name, share) for name, share in options.items() if name in benchmark_names()]
    plain = {name: value for name, value in options.items() if name not in benchmark_names()}
    for flag, value in flags.items():
        if isinstance(value, Mapping):
            addressed += [(name, {flag: entry}) for name, entry in value.items()]
        elif value is not None:
            plain[flag] = value
    for option, value in plain.items():
        takers = [name for name in fields if option in fields[name]]
        if not takers:
            raise unknown("option", option, {known for names in fields.values() for known in names})
        if len(takers) > 1 and option in flags:
            raise InputError(f"With several benchmarks, say whose it is: --{option} NAME=VALUE.")
        for name in takers:
            shares[name][option] = value
    for name, share in addressed:
        if name not in shares or not isinstance(share, Mapping):
            raise InputError(f"There are options for '{name}', which this run does not include.")
        shares[name] |= share
    return shares
