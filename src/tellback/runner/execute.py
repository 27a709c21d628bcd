"""Carry out one checkpoint's steps in its folder."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tellback.analysis.report.page import Settings, render
from tellback.captions.captioning import Captions, with_captions
from tellback.captions.controls import CONTROLS_FILE
from tellback.models.checks import parameter_count
from tellback.models.prompt import Request
from tellback.models.spec import ModelSpec
from tellback.results.folder import report_path
from tellback.results.outputs import Output
from tellback.results.provenance import captions_of, provenance_of
from tellback.results.record import TaskRecord
from tellback.results.scored import Scored
from tellback.results.task_run import TaskRun
from tellback.results.unfinished import MOST_UNFINISHED
from tellback.runner.checkpoints import Checkpoint
from tellback.runner.controls import ControlRun
from tellback.runner.dispatch import Dispatcher
from tellback.runner.plan import Plan, Step
from tellback.runner.result import Result, add_controls, result_of
from tellback.runner.reuse import Reuse
from tellback.runner.usage import decoding_used, usage_notes
from tellback.runner.watch import Watch
from tellback.stage import Stage
from tellback.utils.errors import TellbackError, first_few
from tellback.utils.files import to_json, write_text
from tellback.utils.secrets import redact

logger = logging.getLogger(__name__)

_TRIAL_CAPTION = "A photograph."
_OPENS_WITH_A_LETTER = re.compile(
    r"\W*(?:(?:the )?answer(?: is)?\W*)?[a-z]\b|cannot", re.IGNORECASE
)


class Execution:
    def __init__(self, plan: Plan, checkpoint: Checkpoint, dispatcher: Dispatcher) -> None:
        self._plan = plan = plan.for_model(checkpoint.spec)
        self._name, self._dispatcher = checkpoint.name, dispatcher
        self._step = checkpoint.step
        self._folder = dispatcher.folder
        steps = [*plan.steps, *(further for step in plan.steps for further in step.further)]
        wanted = {step: plan.reader if step.is_reading else checkpoint.spec for step in steps}
        self._specs = {step: spec for step, spec in wanted.items() if spec is not None}
        self._results: dict[Step, Result] = {}
        self.finished: dict[Step, TaskRun] = {}
        if plan.reader is not None and (first := next((s for s in steps if s.is_reading), None)):
            request = _trial_request(first)
            dispatcher.before_spending = partial(
                dispatcher.probe, plan.reader, request, first.stage.decoding
            )
        entries = {step: self._entry(step) for step in steps}
        self._reuse = {step: Reuse(step, entries[step], self._folder) for step in steps}
        for step in steps:
            may_stand = not step.follow_up and step.captioner in (None, *self._results)
            if may_stand and (result := self._reuse[step].earlier_result()):
                logger.info("%s is finished already, so its files are kept as they are.", step.task)
                self._folder.reuse(step.label)
                self._finish(step, result)
        self._controls = {
            s: ControlRun(s, dispatcher) for s in steps if s.controls and s not in self._results
        }
        self.is_unchanged = len(self._results) == len(steps)
        if not self.is_unchanged:
            _warn_of_another_way(steps, self._folder.tasks)
            self._folder.begin({s.label: entries[s] for s in steps if s not in self._results})

    def _entry(self, step: Step) -> TaskRecord:
        entry = step.describe()
        entry.name, entry.seed, entry.model = (
            self._name,
            self._plan.seed,
            self._specs[step].describe(),
        )
        entry.command, entry.working_directory = self._plan.command, str(Path.cwd())
        entry.step = self._step if step.captioner or not step.is_reading else None
        if step.captioner:
            entry.captioner = self._specs[step.captioner].describe()
        else:
            entry.credit(step.stage.documents.captioning)
        return entry

    def run(self, *, reading: bool) -> None:
        """The model's steps, or the reader's."""
        steps = [step for step in self._specs if step.is_reading == reading]
        try:
            for step in steps:
                if step not in self._results:
                    self._run(step, self._specs[step])
            for step, controls in self._controls.items():
                if step.captioner and not reading:
                    controls.ask_the_model(self._specs[step.captioner])
            for step in steps:
                self._follow_up(step)
        except BaseException as error:
            self._folder.mark_incomplete(redact(str(error)) or type(error).__name__)
            raise

    def results(self) -> list[Result]:
        """Those asked for, without the steps that only fed them."""
        feeding = [step.captioner for step in self._plan.steps]
        return [self._results[step] for step in self._plan.steps if step not in feeding]

    def _run(self, step: Step, spec: ModelSpec) -> None:
        from tellback.harness.logs import score_and_log  # the harness takes a second to import

        stage, entry = self._with_captions(step), self._folder.tasks[step.label]
        requests = [request for doc in stage.docs for request in stage.task.requests(doc)]
        watch = None if stage.options.allow_unfinished else Watch(stage, for_reader=step.is_reading)
        replies = self._dispatcher.ask(step.task, spec, requests, stage.decoding, watch)
        entry.model, entry.replies = spec.describe(), self._dispatcher.usage[step.task]
        entry.asked_generation_kwargs = stage.decoding
        entry.generation_kwargs = decoding_used(stage.decoding, entry.replies)
        entry.model.parameters = parameter_count(spec)
        if controls := self._controls.get(step):
            controls.ask_the_reader(spec)
        scored = score_and_log(stage, requests, replies, entry.model, self._folder, step.label)
        notes = stage.documents.notes + _notes(step, spec, scored)
        notes += controls.notes if controls else []
        entry.caveats = list(dict.fromkeys(notes + usage_notes(step.task, entry.replies)))
        entry.provenance = provenance_of(scored, entry)
        result = result_of(step.benchmark, scored, entry.caveats, entry.provenance)
        if controls:
            add_controls(result, controls.scores, scored)
            self._keep(step, {CONTROLS_FILE: controls.scores.model_dump_json() + "\n"})
        self._keep(
            step, _caption_file(scored) if step.is_captioning else step.benchmark.outputs(scored)
        )
        entry.n, entry.metrics, entry.notes = result["n"], result["metrics"], list(result["notes"])
        entry.unfinished = result["unfinished"]
        entry.status = "running" if step.follow_up else "complete"
        self._folder.save()
        self._reuse[step].keep(result, scored)
        self._finish(step, result).scored = scored

    def _finish(self, step: Step, result: Result) -> TaskRun:
        entry, self._results[step] = self._folder.tasks[step.label], result
        earlier = self._results[step.captioner] if step.captioner else None
        result["model"] = self._name or self._specs[step].name
        if entry.captioner and not self._name:
            result["model"] = entry.captioner.name
        paths = {kind: self._folder.path / name for kind, name in entry.files.items()}
        result["files"] = (earlier["files"] if earlier else {}) | {k: str(paths[k]) for k in paths}
        output = Output(step.label, entry, paths["samples"])
        run = self.finished[step] = TaskRun(result["model"], step.benchmark, output)
        run.options = step.stage.options
        return run

    def _with_captions(self, step: Step) -> Stage:
        if step.captioner is None:
            return step.stage
        run = self.finished[step.captioner]
        captions = Captions(
            run.output.samples,
            captions_of(run.scored),
            run.entry,
            run.entry.unfinished,
            run.scored.media,
            run.warnings,
        )
        is_subset = step.captioner.stage.limit is not None
        documents = with_captions(step.stage.documents, captions, allow_missing=is_subset)
        return replace(step.stage, documents=documents)

    def _follow_up(self, step: Step) -> None:
        if step.follow_up is not None:
            further = [self.finished[own] for own in step.further]
            summary, texts = step.follow_up.finish(self.finished[step], further)
            saved = to_json(summary, indent=1) + "\n"
            summary["files"] = self._keep(step, {**texts, "calibration.json": saved})
            self._results[step]["calibration"] = summary
            self._folder.tasks[step.label].status = "complete"
            self._folder.save()

    def _keep(self, step: Step, texts: Mapping[str, str]) -> dict[str, str]:
        return {Path(n).stem: str(self._folder.keep(step.label, n, texts[n])) for n in texts}


def _warn_of_another_way(steps: Sequence[Step], earlier: Mapping[str, TaskRecord]) -> None:
    for step in (step for step in steps if step.is_captioning and step.label in earlier):
        then = step.stage.options.as_recorded(earlier[step.label].options).get("video_input")
        if step.stage.video_input not in (None, then):
            logger.warning(
                "This folder's captions were written with video_input=%s, and this run takes %s. "
                "Their replies are kept, so --option video_input=%s brings them back.",
                *(then, step.stage.video_input, then),
            )


def _trial_request(step: Step) -> Request:
    """One of a reader's real questions, about a caption that may not exist yet."""
    doc = step.docs[0]
    return step.stage.task.requests({"inputs": {"caption": _TRIAL_CAPTION}} | doc)[0]


def _caption_file(scored: Scored) -> dict[str, str]:
    return {"captions.json": to_json(captions_of(scored), indent=1) + "\n"}


def _notes(step: Step, spec: ModelSpec, scored: Scored) -> list[str]:
    notes, count = [], len(scored.docs)
    if step.stage.limit is not None:
        notes.append(f"--limit was set: {step.task} covers its first {count} items.")
    cut_off = [name for name, own in scored.replies.items() if any(r.cut_off and r for r in own)]
    if cut_off and not step.is_reading:  # a reader is meant to be cut off after its letter
        notes.append(
            f"{step.task}: the limit of {step.stage.decoding.max_gen_toks} tokens cut off replies "
            f"for {len(cut_off)} of {count} items: {first_few(cut_off)}."
        )
    rambling = [name for name in cut_off if not _OPENS_WITH_A_LETTER.match(scored.replies[name][0])]
    rambling = [name for name in rambling if name not in scored.unfinished.found]
    if step.is_reading and len(rambling) > MOST_UNFINISHED * count:
        notes.append(
            f"WARNING: {len(rambling)} of {count} replies of the reader were cut off in a sentence "
            f"that names an option, which may not be its answer: {first_few(rambling)}. Raise "
            "max_gen_toks in --reader_gen_kwargs, or set think_end_token in --reader_args."
        )
    official = step.benchmark.official_reader
    if step.is_reading and official not in (None, spec.name):
        notes.append(f"The reader is {spec.name}; only scores read by {official} are official.")
    return notes


def write_report(runs: Callable[[], Sequence[TaskRun]], folder: Path) -> dict[str, str]:
    """The scores are saved by now, so a report that cannot be made only draws a warning."""
    try:
        write_text(path := report_path(folder), render(runs(), Settings()))
    except (TellbackError, OSError, ValueError) as error:
        logger.warning("No report was written: %s", error)
        return {}
    return {"report": str(path)}
