"""Turn a run's arguments into steps, checking all that can be checked without a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any

from tellback.captions.captioning import wanted_controls
from tellback.models.checks import check_spec, video_mode_for
from tellback.models.spec import ModelSpec
from tellback.models.video import VideoMode
from tellback.results.record import TaskRecord
from tellback.runner.quiz import BlindResult
from tellback.runner.selection import Selection
from tellback.stage import Stage
from tellback.tasks.benchmark import Benchmark, CalibrationFlags, FollowUp
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc, Documents, caption_id, question_fields
from tellback.tasks.options import Options
from tellback.tasks.registry import Registry
from tellback.utils.errors import InputError, first_few, unknown
from tellback.utils.files import digest
from tellback.utils.media.images import check_images


@dataclass(eq=False)
class Step:
    """A stage, and its place in a run."""

    benchmark: Benchmark
    stage: Stage
    captioner: "Step | None" = None  # its replies are this step's captions
    follow_up: FollowUp | None = None
    further: "list[Step]" = field(default_factory=list)  # those that the follow-up needs

    def __post_init__(self) -> None:
        task = self.stage.task
        self.task = task.name
        self.is_captioning = task.name == self.benchmark.caption_task
        self.is_reading = self.benchmark.caption_task is not None and not self.is_captioning
        self.controls = wanted_controls(self.stage.options) if self.is_reading else []
        self.guesses: list[BlindResult] = []  # the reader's, once they have been asked for
        self.split: str | None = getattr(self.stage.options, "split", None)
        if self.captioner is None:  # find a faulty headline or template before a model loads
            task.headline(list(task.metrics(self.docs)))
            task.prompts(self.docs[0])
        check_images(image for doc in self.docs for image in task.images(doc))

    @property
    def docs(self) -> list[Doc]:
        """After captioning, the limit has counted images, and all of their questions are read."""
        if self.captioner is None:
            return self.stage.docs
        captioned = {doc["id"] for doc in self.captioner.docs}
        return [doc for doc in self.stage.docs if caption_id(doc) in captioned]

    @property
    def label(self) -> str:
        return self.benchmark.label(self.task, self.split)

    def describe(self) -> TaskRecord:
        stage, docs = self.stage, self.docs
        images = [image.source.digest() for doc in docs for image in stage.task.images(doc)]
        return TaskRecord(
            benchmark=self.benchmark.name,
            task=self.task,
            version=stage.task.version,
            options=stage.options.with_whole_paths(),
            generation_kwargs=stage.decoding,
            limit=stage.count,
            preparatory=self.is_captioning or self.split in self.benchmark.preparatory_splits,
            data_digest=digest([list(map(question_fields, docs)), images]),
            status="running",
        )


@dataclass(frozen=True)
class Planner:
    limit: float | None
    gen_kwargs: Mapping[str, Any]
    reader_gen_kwargs: Mapping[str, Any]
    known_tasks: Sequence[str]

    def steps(self, selection: Selection) -> list[Step]:
        benchmark, captioning = selection.benchmark, selection.benchmark.caption_task
        parsed: dict[tuple[type, str], Options] = {}

        def options_of(name: str, given: Mapping[str, Any]) -> Options:
            kind = benchmark.task(name).options
            if (key := (kind, digest(given))) not in parsed:
                parsed[key] = kind.parse(given)
            return parsed[key]

        scored = [name for name in selection.tasks if name != captioning]
        given = {name: selection.options_of(name) for name in scored or selection.tasks}
        first, captioner = next(iter(given.values())), None
        if captioning and not (scored and first.get("captions")):
            captioner = self._step(benchmark, captioning, options_of(captioning, first))
        steps = [self._step(benchmark, n, options_of(n, given[n]), captioner) for n in scored]
        if not all(step.docs for step in steps):
            raise InputError("No item within --limit has a usable question. Raise --limit.")
        _check_controls(captioner, steps)
        return [*filter(None, [captioner]), *steps]

    def _step(
        self, benchmark: Benchmark, name: str, options: Options, captioner: Step | None = None
    ) -> Step:
        task = benchmark.task(name)
        is_reading = benchmark.caption_task not in (None, name)
        overrides = self.reader_gen_kwargs if is_reading else self.gen_kwargs
        shared = {key: value for key, value in overrides.items() if key not in self.known_tasks}
        for key in (key for key, value in shared.items() if isinstance(value, Mapping)):
            if get_close_matches(key, self.known_tasks, cutoff=0.8):
                raise unknown("task in the generation settings:", key, self.known_tasks)
        decoding = task.decoding(options, shared | overrides.get(name, {}))
        documents = task.documents(options, inputs=captioner is None)
        if documents.captioning and benchmark.caption_task:
            _check_described_media(benchmark.task(benchmark.caption_task), options, documents)
        limit = None if captioner else self.limit
        return Step(benchmark, Stage(task, options, documents, decoding, limit), captioner)


def _check_controls(captioner: Step | None, readers: Sequence[Step]) -> None:
    for name in wanted_controls(captioner.stage.options) if captioner and not readers else []:
        raise InputError(
            f"The option {name} adds a score beside the reader's, and this run only captions. "
            "Leave it out, or leave out --task."
        )
    if captioner is None and any("direct" in step.controls for step in readers):
        raise InputError(
            "The option direct has the captioning model answer the questions itself, so it does "
            "not go with --captions. Add it to the command that wrote them, which reuses them."
        )


def _check_described_media(task: TaskDefinition, options: Options, read: Documents) -> None:
    """Another set can have the same ids. Reading needs no media, so absent ones pass."""
    made = read.captioning.options if read.captioning else {}
    described = {caption_id(doc): doc["inputs"].get("described") for doc in read}
    if not any(described.values()) or made.get("data") == options.with_whole_paths()["data"]:
        return
    own = options.model_dump(exclude_unset=True, exclude={"captions"}) | {"data": options.data}
    try:
        docs = task.documents(task.options.parse(task.options.as_recorded(made) | own), inputs=True)
        other = [
            doc["id"]
            for doc in docs
            if described.get(doc["id"])
            and described[doc["id"]] != [digest([i.source.digest() for i in task.images(doc)])]
        ]
    except InputError:
        return
    if other:
        raise InputError(
            f"--captions were written about other images or frames than this data has for "
            f"{len(other)} item(s): {first_few(other)}. Give the --data that they were made from."
        )


def add_follow_ups(steps: Sequence[Step], flags: CalibrationFlags) -> None:
    for step in steps:
        if step.benchmark.follow_up and not step.is_captioning:
            step.follow_up = step.benchmark.follow_up(step.stage, flags)
            step.further = [Step(step.benchmark, stage) for stage in step.follow_up.stages]
    if not any(step.follow_up for step in steps):
        raise InputError("None of these benchmarks can be calibrated. Leave out --calibrate.")


@dataclass(frozen=True)
class Plan:
    """All of a run but the model under test."""

    registry: Registry
    steps: list[Step]
    reader: ModelSpec | None
    seed: int
    report: bool
    command: str | None = None  # that reproduces the run
    _shown: dict[tuple[Step, VideoMode], Step] = field(default_factory=dict)

    def for_model(self, model: ModelSpec | None) -> "Plan":
        """With the way in which this model gets the clips, which its reader's step records too."""
        own: dict[Step | None, Step] = {}
        for step in self.steps:
            if not (model and (asked := (step.captioner or step).stage.video_input)):
                own[step] = step
                continue
            if (key := (step, way := video_mode_for(model, asked))) not in self._shown:
                stage, captioner = step.stage.shown_as(way), own.get(step.captioner)
                self._shown[key] = replace(step, stage=stage, captioner=captioner)
            own[step] = self._shown[key]
        return replace(self, steps=list(own.values()))

    @property
    def is_scored(self) -> bool:
        return not all(step.is_captioning for step in self.steps)

    def check_reader(self) -> None:
        if first := next((step for step in self.steps if step.is_reading), None):
            if self.reader is None:
                raise InputError(
                    f"{first.task} needs a text-only reader. Add --reader hf --reader_args "
                    f"pretrained=NAME, or only caption with --task {first.benchmark.caption_task}."
                )
            check_spec(self.reader, shows_images=False)

    def check_model(self, model: ModelSpec | None) -> None:
        if looking := [step for step in self.steps if not step.is_reading]:
            if model is None:
                raise InputError(
                    f"{looking[0].task} needs a model. Add --model hf-multimodal "
                    "--model_args pretrained=NAME."
                )
            check_spec(model, shows_images=any(step.stage.task.shows_images for step in looking))
