"""The task that a YAML file names under the stock `lm_eval`: a stage, with guards around it."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lm_eval.api.instance import Instance

from tellback.captions.chain import with_given_captions
from tellback.captions.controls import refuse_controls
from tellback.captions.reader_checks import check_reader
from tellback.harness import guards
from tellback.harness.guards import StockModel
from tellback.harness.scoring_task import ScoringTask
from tellback.harness.task_file import TASKS_FOLDER, read_task_files
from tellback.models.prompt import check_image_count
from tellback.models.record import ModelRecord, check_checker_is_independent, get_model_name
from tellback.results import kinds
from tellback.results.notes import Notes, add_notes, serialise_notes
from tellback.results.scored import Scored
from tellback.stage import Stage
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc
from tellback.tasks.options import (
    METADATA_KEY,
    extract_options,
    list_option_namespaces,
    resolve_options,
)
from tellback.utils.errors import InputError, unknown_name_error
from tellback.utils.media.images import check_images
from tellback.utils.secrets import unwrap_secrets

# Below the harness's logger, so that the stock command shows these lines.
logger = logging.getLogger("lm_eval.tasks.tellback")
_GROUP_KEYS = ("group_alias", "aggregate_metric_list")  # a group given as a file passes these on
_ALLOW_UNFINISHED = """--metadata '{"tellback": {"allow_unfinished": true}}'"""


class _Headline(str):
    """A key that sorts first, since the harness's table lists metrics in their sorted order."""

    def __lt__(self, _: str) -> bool:
        """Returns True, so that this key sorts before any other."""
        return True

    def __gt__(self, _: str) -> bool:
        """Returns False, so that this key sorts before any other."""
        return False


class TellbackTask(ScoringTask):
    def __init__(self, config: dict[str, Any]) -> None:
        """Builds an lm-eval task from its config, loading its options and documents."""
        super().__init__(_build_stage(config))
        self._model: StockModel
        name = get_model_name(config["metadata"])  # into which the harness merges --model_args
        self._model_record = ModelRecord(name=name or "", args={"model": name})

    @property
    def task_name(self) -> str:
        return self.stage.task.name

    def build_all_requests(self, **settings: Any) -> None:
        """Validates lm-eval's settings, builds the requests, and checks images and lengths."""
        if self.config.num_fewshot:
            raise InputError(f"{self.task_name} is a zero-shot task. Leave out --num_fewshot.")
        if settings.get("samples"):
            settings["samples"].sort()  # in place: unsorted, the harness logs swapped doc_ids
        call = guards.find_evaluate_call(settings.get("chat_template"))
        shows_images = self.stage.task.shows_images
        call.check(templated=bool(settings.get("apply_chat_template")), shows_images=shows_images)
        stage = replace(self.stage, limit=call.limit or settings.get("limit"))
        if asked_mode := stage.video_input:
            stage = stage.with_video_mode(call.choose_video_mode(asked_mode))
        self._set_stage(with_given_captions(stage) if stage.task.reads else stage)
        earlier, is_checker = self.stage.earlier, self.stage.task.answered_by == "checker"
        if is_checker and earlier and (tested := earlier.captioner or earlier.model):
            check_checker_is_independent(tested, self._model_record)
        notes = [*self.stage.documents.notes, *self.stage.limit_notes]
        self._warn([*notes, *(kinds.STOCK_COMMAND(text=text) for text in call.list_warnings())])
        self.stage.decoding.without_probabilities("this is the stock lm_eval")
        asked = self.stage.task.parse_decoding(self.config.generation_kwargs)  # with --gen_kwargs
        self.stage = replace(self.stage, decoding=asked)
        self._model = self._wrap_model(call.lm, settings)
        # Without the chat template, which is a method that would keep the model in memory.
        self._settings = {k: settings.get(k) for k in ("apply_chat_template", "system_instruction")}
        warnings = [kinds.STOCK_COMMAND(text=text) for text in self._model.warnings]
        self._warn(warnings)
        self.config.task, self.config.generation_kwargs = self.task_name, self._model.recorded
        self.config.metadata |= serialise_notes([*notes, *warnings]) | {"limit": self.stage.count}
        self.config.metadata["asked_generation_kwargs"] = asked.as_kwargs()
        # The request cache ignores options, so it would serve another run's prompts.
        super().build_all_requests(**settings | {"cache_requests": False, "limit": None})
        if shows_images:
            visuals = [request.args[2]["visual"] for request in self.instances]
            check_image_count(call.lm, max(map(len, visuals)))
            check_images(image for visual in visuals for image in visual)
        contexts = ((request.doc["id"], request.args[0]) for request in self.instances)
        self._model.check_lengths(contexts)
        self._model.release()  # a task must not keep a model in memory

    def _wrap_model(self, lm: Any, settings: Mapping[str, Any]) -> StockModel:
        """Wraps lm-eval's model in the adapter that builds its prompts and parses its replies."""
        task, decoding = self.stage.task, self.stage.decoding
        return StockModel(
            lm, decoding, settings, is_reader=task.is_for_reader, shows_images=task.shows_images
        )

    def check_reader(self, scored: Scored) -> Scored:
        """Sanity-tests the reader model, and withholds the metrics whose tests it fails."""
        checked = check_reader(self.stage, scored, self._ask_model)
        for logged, doc in zip(scored.docs, checked.docs, strict=True):
            logged["tellback"] = doc["tellback"]
        return checked

    def _ask_model(self, stage: Stage) -> Scored:
        """Sends further requests, after the harness has sent the task's own."""
        lm = guards.find_evaluate_call(None).lm
        settings = self._settings | {"chat_template": lm.apply_chat_template}
        self._model = self._wrap_model(lm, settings)
        requests = [
            Instance("generate_until", doc, arguments, place, (self.task_name, number, 1))
            for number, doc in enumerate(stage.docs)
            for place, arguments in enumerate(self.build_request_arguments(doc, settings))
        ]
        replies = defaultdict(list)
        for request, text in zip(requests, lm.generate_until(requests), strict=True):
            replies[request.doc["id"]].append(self._model.parse_reply(text, request.args[0]))
        self._model.release()
        return Scored(stage.task, stage.docs, replies)

    def doc_iterator(self, **settings: Any) -> Any:
        """Iterates over all the stage's documents, to which `--limit` is already applied."""
        return super().doc_iterator(**settings | {"limit": len(self.stage.docs)})

    def _set_stage(self, stage: Stage) -> None:
        """Switches to this stage, reloads its documents and records its options in the config."""
        self.stage = stage
        self.download()
        self.config.metadata[METADATA_KEY] = stage.options.dump_with_paths()

    def build_request_arguments(self, doc: Doc, settings: dict[str, Any]) -> list[tuple[Any, ...]]:
        """Returns the arguments of `generate_until` for each of a document's requests."""
        task, arguments = self.stage.task, list[tuple[Any, ...]]()
        for request in task.build_requests(doc, settings.get("system_instruction")):
            media = [{"visual": request.images}] if task.shows_images else []
            decoding = unwrap_secrets(self._model.decoding.as_kwargs())
            arguments.append((self._model.build_context(request), decoding, *media))
        return arguments

    def apply_filters(self) -> None:
        """Parses and filters the replies, and raises or warns if some are unfinished."""
        for request in self.instances:
            context = request.args[0]
            request.resps = [self._model.parse_reply(text, context) for text in request.resps]
        super().apply_filters()
        scored, unfinished = self.scored, self.scored.unfinished
        for doc in {request.doc["id"]: request.doc for request in self.instances}.values():
            details = [reply.to_details() for reply in scored.replies[doc["id"]]]
            if any(any(each.values()) for each in details):
                doc["tellback"] = doc["tellback"] | {"replies": details}
        if not (self.stage.options.allow_unfinished or "bypass" in self._aggregation_list):
            scored.check(self._model.remedy_decoding, allow=_ALLOW_UNFINISHED, role="model")
        if unfinished.by_id:
            self.config.metadata["unfinished"] = unfinished.reasons
            self.config.task_alias += f" [{len(unfinished.by_id)} unfinished]"
        cut_off = scored.warn_of_cut_off(self.stage.decoding.max_gen_toks)
        add_notes(self.config.metadata, cut_off)
        self._warn([*scored.alarms, *cut_off])

    def dump_config(self) -> Any:
        """Also tidies the results, since the harness calls this just before it records them."""
        if values := guards.find_pending_results(self):
            self.drop_nested_stderrs(values)
            if self.headline in values:
                values[_Headline(self.headline)] = values.pop(self.headline)
        return super().dump_config()

    def _warn(self, notes: Notes) -> None:
        for note in notes:
            logger.warning("%s: %s", self.task_name, note)


def _build_stage(config: dict[str, Any]) -> Stage:
    """Builds a stage from the harness's task config. The harness replaces a task's metadata with a
    group's or the command's, so the version and default options are read from the file again."""
    source = Path(config["metadata"].get("config_source", ""))
    files = read_task_files(source) if source.is_file() else []
    task_config = {key: value for key, value in config.items() if key not in _GROUP_KEYS}
    if files and not isinstance(task_config["task"], str):  # a group's file passes on its list
        task_config["task"] = files[-1].keys["task"]
    task = TaskDefinition(task_config, files)
    context = guards.find_load_context()
    in_files = [extract_options(file.metadata, {}) for file in files]
    metadata = [*context.metadata, config["metadata"]]
    passed = [extract_options(entry, task.options.model_fields) for entry in metadata]
    known = {task.name, *context.names}
    for path in TASKS_FOLDER.glob("*/*.yaml"):
        known |= {path.stem, path.parent.name}
    namespaces = {name for layer in passed for name in list_option_namespaces(layer, task.options)}
    if unknown := namespaces - known:
        raise unknown_name_error("benchmark in --metadata:", min(unknown), known)
    layers = [layer for layer in passed if layer not in in_files]
    names = [source.parent.name] if files else []
    options = task.options.parse(resolve_options([task], names, *layers))
    refuse_controls(task, options, "lm_eval")
    stage = Stage(
        task, options, task.load_documents(options, inputs=True), task.build_decoding(options, {})
    )
    # The captions need only cover the limit, which is not known yet.
    return with_given_captions(stage, allow_missing=True) if len(task.chain) > 1 else stage
