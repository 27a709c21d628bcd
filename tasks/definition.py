"""A task as its YAML file defines it: its documents, prompts, filters and metrics."""

import re
from ast import literal_eval
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, cached_property, wraps
from operator import itemgetter
from typing import Any, Literal, Self, get_args

from more_itertools import always_iterable, collapse, duplicates_everseen, last, map_reduce

from tellback.harness.task_file import (
    TASKS_FOLDER,
    TaskFile,
    find_caption_task,
    merge_task_config,
    read_sibling_tasks,
)
from tellback.harness.task_keys import check_keys
from tellback.models.generation import Decoding
from tellback.models.prompt import Prompt, Request
from tellback.models.reply import Reply
from tellback.models.video import VideoFrames
from tellback.results import kinds
from tellback.results.encodings import build_encoding_notes
from tellback.tasks.documents import Doc, Documents, get_caption_id, warn_of_similar_labels
from tellback.tasks.metrics import Metric, Outcome, build_text_metrics, score_text
from tellback.tasks.options import Options, extract_options, with_stage_options
from tellback.utils.errors import InputError, excerpt, join_few, unknown_name_error
from tellback.utils.files.guesses import add_encoding_guesses, collect_encoding_guesses
from tellback.utils.media.images import LazyImage, open_lazily
from tellback.utils.stats.sampling import shuffle_by_hash
from tellback.utils.words import collapse_repetitions, quote_for_prompt

Filter = Callable[[Sequence[Sequence[str]], Sequence[Doc]], Any]

Role = Literal["model", "reader", "checker"]  # in the order in which they are loaded
ROLES: tuple[Role, ...] = get_args(Role)
CONTROLS = ("blind", "direct")  # each is a file beside the task's, or else beside defaults.yml


def reading(read: Callable[[str, Doc], Any]) -> Filter:
    """Turns a function that parses one reply into a harness filter."""

    @wraps(read)
    def apply(replies: Sequence[Sequence[str]], docs: Sequence[Doc]) -> list[Any]:
        """Parses the first reply to each request."""
        # Only the first counts: padding between ranks repeats a request.
        return [read(repeats[0], doc) for repeats, doc in zip(replies, docs, strict=True)]

    return apply


class TaskDefinition:
    def __init__(
        self,
        config: Mapping[str, Any],
        files: Sequence[TaskFile] = (),
        earlier: "TaskDefinition | None" = None,
    ) -> None:
        """Validates the task's keys. `earlier` overrides the stage that its `reads` names."""
        self.config, self.files, self.name = config, files, str(config["task"])
        self._source, self._earlier = str(files[-1].path) if files else self.name, earlier
        check_keys(config, self.error)
        versions = [file.metadata for file in files] or [config.get("metadata") or {}]
        latest = next((data for data in reversed(versions) if "version" in data), {"version": 1})
        self.version: int | float | str = latest["version"]
        # Stored replies of these versions answer the same prompts, and are parsed again.
        self.same_prompts = [self.version, *always_iterable(latest.get("same_prompts_as"))]
        self.shows_images = config.get("doc_to_image") is not None
        self.is_built_in = all(TASKS_FOLDER in file.path.parents for file in files)
        self.included_benchmarks = [f.path.parent.name for f in files[:-1] if "task" in f.keys]
        self.reads: str | None = config["reads"] if "reads" in config else find_caption_task(files)
        self.answered_by: Role = config.get("answered_by") or ("reader" if self.reads else "model")
        self.is_for_reader = self.answered_by != "model"  # a checker is a reader that sees images
        self.is_scored = config.get("process_results") is not None
        self.writes_captions = not (self.is_scored or self.is_for_reader)
        self.control: str | None = config.get("control")  # its name, if this is a control
        self.controls: list[str] = list(always_iterable(config.get("controls")))
        self.options: type[Options] = with_stage_options(
            config.get("options", Options), bool(self.reads), *self.controls
        )
        self._check_stage()

    @classmethod
    def from_files(cls, files: list[TaskFile]) -> Self:
        """Builds a task from its YAML file and those it includes, with their keys merged."""
        return cls(merge_task_config(files), files)

    def error(self, problem: str) -> InputError:
        """Builds an error that starts with the task's YAML file, or else with its name."""
        return InputError(f"{self._source}: {problem}")

    def _check_name(self, kind: str, name: str, known: Collection[str]) -> None:
        """Raises unless `name` is in `known`, and suggests the closest match."""
        if name not in known:
            raise self.error(str(unknown_name_error(kind, name, known)))

    def _check_stage(self) -> None:
        """Raises if `answered_by`, `reads` or `controls` is invalid or conflicts with a key."""
        self._check_name("`answered_by`:", self.answered_by, ROLES)
        if not isinstance(self.reads, str | None):
            raise self.error("`reads` must name one task.")
        if self.answered_by == "reader" and self.shows_images:
            raise self.error(
                "the reader sees no images. Remove `doc_to_image`, or write `answered_by: model`."
            )
        if self.config.get("documents_from") and not self.reads:
            raise self.error("has `documents_from`, but reads no stage. Add `reads: TASK`.")
        for name in self.controls:
            self._check_name("control", name, CONTROLS)
        if self.controls and not (self.reads and self.is_for_reader):
            raise self.error("only a reader that answers from captions can have `controls`.")

    def link_earlier(self, known: Mapping[str, "TaskDefinition"]) -> None:
        """Looks up the earlier stage among `known`, so that no folder has to be searched."""
        self._earlier = known.get(str(self.reads))

    @cached_property
    def earlier(self) -> "TaskDefinition | None":
        """The stage whose replies this task reads."""
        if self._earlier or not self.reads:
            return self._earlier
        siblings = read_sibling_tasks(self.files)
        self._check_name("task to read:", self.reads, siblings)
        return TaskDefinition.from_files(siblings[self.reads])

    @cached_property
    def chain(self) -> "list[TaskDefinition]":
        """The stages in the order in which they run, ending with this task."""
        chain = [self]
        while earlier := (later := chain[0]).earlier:
            if earlier.name in (task.name for task in chain):
                names = " reads ".join(task.name for task in reversed([earlier, *chain]))
                raise self.error(f"its stages go in a circle ({names}). Change one `reads`.")
            if ROLES.index(earlier.answered_by) > ROLES.index(later.answered_by):
                raise later.error(
                    f"the {later.answered_by} cannot read {earlier.name}, which the "
                    f"{earlier.answered_by} answers, because each is loaded only once and the "
                    f"{later.answered_by} goes first."
                )
            chain.insert(0, earlier)
        return chain

    @property
    def captioning(self) -> "TaskDefinition | None":
        """The last earlier stage that the model answers. Its replies are the captions."""
        earlier = (task for task in self.chain[:-1] if not (task.is_for_reader or task.control))
        return last(earlier, None)

    def get_limit_unit(self, docs: Documents) -> str:
        """Returns the plural noun for what `--limit` counts, such as "images"."""
        first = self.chain[0]
        declared = docs.stamp.get("unit") or first.config.get("unit")
        return str(declared or ("images" if first.shows_images else "items"))

    @property
    def has_varying_items(self) -> bool:
        """Whether the documents depend on earlier replies, and so differ between checkpoints."""
        return any(task.config.get("documents_from") for task in self.chain)

    def with_overlay(self, files: list[TaskFile], **keys: object) -> "TaskDefinition":
        """Returns a new task in which these files, and then `keys`, override this one's keys."""
        cleared = ("controls", "documents_from", "reader_checks", "title", "task_alias")
        config = {**self.config, **dict.fromkeys(cleared), **merge_task_config(files), **keys}
        return TaskDefinition(config, [*self.files, *files])

    @property
    def default_options(self) -> dict[str, Any]:
        """The options under `metadata.tellback`. Paths start at the folder of their YAML file."""
        options: dict[str, Any] = {}
        for file in self.files:
            if misplaced := file.metadata.keys() & self.options.model_fields.keys():
                raise self.error(f"move {join_few(misplaced)} under `tellback` in its `metadata`.")
            declared = extract_options(file.metadata, {})
            options |= self.options.resolve_paths(file.path.parent, declared)
        return options

    @cached_property
    def filters(self) -> dict[str, list[Filter]]:
        """The steps of each filter, by its name. The default filter leaves a reply unchanged."""
        default: Any = [{"name": "none", "filter": [{"function": "take_first"}]}]
        try:
            filter_list = self.config.get("filter_list") or default
            return {
                declared["name"]: [_build_filter_step(**step) for step in declared["filter"]]
                for declared in filter_list
            }
        except (KeyError, TypeError) as error:
            raise self.error(f"`filter_list` is not understood ({error}).") from None

    def choose_headline(self, metrics: Sequence[str]) -> tuple[str, str]:
        """Returns the names of the headline metric and filter, by default the first of each."""
        metric, _, name = str(self.config.get("headline") or "").partition(",")
        metric, name = metric.strip() or metrics[0], name.strip() or next(iter(self.filters))
        self._check_name("headline metric", metric, metrics)
        self._check_name("headline filter", name, self.filters)
        return metric, name

    def title(self, docs: Sequence[Doc]) -> str:
        """Returns the display name, which the hook `title` may replace on unofficial data."""
        custom = self.config["title"](docs) if self.config.get("title") else None
        if not custom:
            return self.qualified_name(docs)
        return f"{custom} ({self.name})" if self.included_benchmarks else custom

    def is_own_set(self, docs: Sequence[Doc]) -> bool:
        """Returns whether the documents are a user's own data, and not a public data set."""
        is_own = self.config.get("is_own_set")
        return bool(is_own(docs) if callable(is_own) else is_own)

    def own_title(self, docs: Sequence[Doc], options: Mapping[str, Any]) -> str | None:
        """Returns the display name on a user's own or named data set, and otherwise None."""
        name = self.options.get_set_name(options, is_own=self.is_own_set(docs))
        if name is None or name in {self.name, *(file.path.parent.name for file in self.files)}:
            return None
        declared = None if self.included_benchmarks else self.config.get("own_title")
        return f"{name} ({declared or self.name})"

    def qualified_name(self, docs: Sequence[Doc]) -> str:
        """Returns the task's name with any qualifier, as in "encqa (generated charts)"."""
        qualifier = self.config["qualifier"](docs) if self.config.get("qualifier") else None
        return f"{self.name} ({qualifier})" if qualifier else self.name

    def build_decoding(self, options: Options, overrides: Mapping[str, Any]) -> Decoding:
        """Returns the decoding from the YAML file, overridden by the options and `overrides`."""
        declared = self.config.get("generation_kwargs") or {}
        from_options = options.generation_kwargs(self.config)
        return self.parse_decoding({**declared, **from_options, **overrides})

    def parse_decoding(self, settings: Mapping[str, Any]) -> Decoding:
        """Parses generation settings, and adds the task's `generation_defaults`."""
        defaults = self.config.get("generation_defaults") or {}
        return Decoding.parse(settings).with_changes(defaults=defaults)

    def load_documents(self, options: Options, *, inputs: bool) -> Documents:
        """Loads the documents from the data. They do not hold any earlier stage's replies yet."""
        with collect_encoding_guesses() as guesses:
            add_encoding_guesses(guess for file in self.files for guess in file.guesses)
            docs = self.validate_documents(self.config["documents"](options, inputs))
        docs.notes += [*build_encoding_notes(guesses), *warn_of_similar_labels(docs)]
        if not docs:
            raise self.error("its data gave no documents. Check the option `data`.")
        self._check_inputs(docs[0])
        docs.seed = options.sample_seed
        if self.is_for_reader and (most := getattr(options, "questions_per_item", None)):
            self._sample_questions(docs, most)
        return docs

    def _sample_questions(self, docs: Documents, most: int) -> None:
        """Keeps a seeded sample of each item's questions. A larger one contains a smaller one."""
        by_item = map_reduce(docs, get_caption_id, itemgetter("id")).values()
        kept = {name for ids in by_item for name in shuffle_by_hash(ids, docs.seed)[:most]}
        if len(kept) < len(docs):
            total, unit = len(docs), self.get_limit_unit(docs)
            note = kinds.FEWER_QUESTIONS(count=len(kept), total=total, most=most, unit=unit)
            docs.notes.append(note)
            docs[:] = [doc for doc in docs if doc["id"] in kept]

    def validate_documents(self, documents: Iterable[Doc]) -> Documents:
        """Validates a hook's documents, and stamps them with the task's name and version."""
        docs = documents if isinstance(documents, Documents) else Documents(documents)
        stamp = {"task": self.name, "version": self.version} | docs.stamp
        if self.writes_captions:
            stamp["captions"] = True
        for doc in docs:
            if missing := {"id", "cluster", "groups", "target"} - doc.keys():
                names = join_few(sorted(missing))
                raise self.error(f"a document has no {names}. Add what is missing.")
            doc["id"], doc["cluster"], doc["tellback"] = str(doc["id"]), str(doc["cluster"]), stamp
            doc["groups"] = {group: str(label) for group, label in doc["groups"].items()}
        if repeated := list(duplicates_everseen(doc["id"] for doc in docs)):
            names = join_few(dict.fromkeys(repeated))
            raise self.error(f"several documents have the id {names}. Give each its own.")
        return docs

    def _check_inputs(self, doc: Doc) -> None:
        """Raises for mistakes that would hide the data from the model and lower its score."""
        inputs = doc.get("inputs", {})
        if "images" in inputs and "doc_to_image" not in self.config and not self.is_for_reader:
            raise self.error(
                "its documents have images, but it has no `doc_to_image`. Add one, or write "
                "`doc_to_image: null` to withhold them."
            )
        fields = {*doc, *inputs, "caption", "inputs.caption", "inputs.reply"}
        for key in ("doc_to_text", "description"):
            braced = re.findall(r"(?<!\{)\{ ?([\w.]+) ?\}(?!\})", str(self.config.get(key)))
            if names := [name for name in braced if name in fields]:
                raise self.error(f"`{key}` has {{{names[0]}}}. A template needs double braces.")

    def load_images(self, doc: Doc) -> list[LazyImage]:
        """Returns the images that `doc_to_image` gives for a document, not yet decoded."""
        if not self.shows_images:
            return []
        sources = always_iterable(self.config["doc_to_image"])
        values = [self._resolve_field(doc, source) for source in sources]
        # A template renders a list of paths as a Python literal.
        values = [literal_eval(x) if isinstance(x, str) and x[:2] == "['" else x for x in values]
        try:
            return [x if isinstance(x, LazyImage) else open_lazily(x) for x in collapse(values)]
        except TypeError:
            raise self.error("`doc_to_image` must give the paths of image files.") from None

    def build_prompts(self, doc: Doc) -> list[tuple[str, str]]:
        """Returns the text and the system message of each of a document's requests."""
        system = self._resolve_field(doc, self.config.get("description") or "")
        texts = always_iterable(self._resolve_field(doc, self.config["doc_to_text"]))
        return [(text, system) for text in texts]

    def find_known_replies(self, docs: Iterable[Doc]) -> dict[str, list[Reply]]:
        """Returns the replies that the hook `known_reply` gives without a model, by id."""
        if (hook := self.config.get("known_reply")) is None:
            return {}
        return {doc["id"]: [Reply(text)] for doc in docs if (text := hook(doc)) is not None}

    def count_requests(self, doc: Doc) -> int:
        count = self.config.get("requests_per_document", 1)
        return int(count(doc) if callable(count) else count)

    def build_requests(self, doc: Doc, instruction: str | None = None) -> list[Request]:
        """Builds a document's requests. `instruction` precedes the task's system message."""
        images = self.load_images(doc)
        prompts = [
            Prompt(text, "\n\n".join(filter(None, [instruction, system])), len(images))
            for text, system in self.build_prompts(doc)
        ]
        video = VideoFrames.from_images(images, doc.get("inputs", {}).get("video_input", "frames"))
        name, group = doc.get("request_id") or doc["id"], get_caption_id(doc)
        return [Request(name, group, prompt, images, video) for prompt in prompts]

    def build_metrics(self, docs: Sequence[Doc]) -> dict[str, Metric]:
        """Returns the task's metrics by name. The default ones are word count and empty rate."""
        build_metrics = self.config.get("metrics") or build_text_metrics
        return {metric.name: metric for metric in build_metrics(docs)}

    def parse_replies(
        self, filter_name: str, docs: Sequence[Doc], replies: Sequence[str]
    ) -> list[Any]:
        """Parses each reply with this filter. `docs` has the document of each reply."""
        readings: Any = [[reply] for reply in replies]
        for step in self.filters[filter_name]:
            try:
                readings = list(step(readings, docs))
            except Exception as error:
                error.add_note(f"In the filter {filter_name}. Does its function have @reading?")
                raise
        return list(readings)

    def score_document(self, doc: Doc, readings: Sequence[Any]) -> Outcome:
        """Scores a document's parsed replies with the hook `process_results`."""
        try:
            outcome: Outcome = (self.config.get("process_results") or score_text)(doc, readings)
        except Exception as error:
            error.add_note(f"For the document {doc['id']}, with the readings {excerpt(readings)}.")
            raise
        return outcome

    def _resolve_field(self, doc: Doc, source: Any) -> Any:
        """Evaluates a function, a field's name or a Jinja template on a document."""
        if callable(source):
            return source(doc)
        if source in doc or "{" not in source:
            return doc.get(source, source)
        from jinja2 import TemplateError

        try:
            return _compile_template(source).render(**doc)
        except TemplateError as error:
            fields = [*doc, *(f"inputs.{name}" for name in doc.get("inputs", {}))]
            raise self.error(
                f"a template fails on the document {doc['id']} ({error}). It can use "
                f"{join_few(fields, 20)}."
            ) from None


@cache
def _compile_template(source: str) -> Any:
    """Compiles a Jinja prompt template, with the filters `quoted` and `without_loops`."""
    from lm_eval.utils import env

    environment = env.overlay()
    filters = {"quoted": quote_for_prompt, "without_loops": collapse_repetitions}
    environment.filters = env.filters | filters
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # a chain of maps, which each render copies slowly
    return template


def _build_filter_step(function: str, **settings: Any) -> Any:
    """Returns the function for one step of `filter_list`: a custom one, or lm-eval's."""
    if function == "custom":
        return settings["filter_fn"]
    from lm_eval.filters import get_filter

    return get_filter(function)(**settings).apply
