"""A task's YAML file, read without the harness, so that saved replies are scored in a moment."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml

from tellback.tasks.documents import Doc, Documents
from tellback.tasks.metrics import Metric, Outcome
from tellback.tasks.options import Options
from tellback.utils.errors import unknown
from tellback.utils.media import LazyImage

TASKS_FOLDER = Path(__file__).resolve().parent
# YAML keys that are tellback's own; the rest are the harness's.
OWN_KEYS = ("class", "options", "documents", "metrics", "headline", "requests_per_document")

Filter = Callable[[Sequence[Sequence[str]], Sequence[Doc]], list[Any]]


def reading(read: Callable[[str, Doc], Any]) -> Filter:
    """Make a harness filter of a function that reads one reply."""

    @wraps(read)
    def apply(replies: Sequence[Sequence[str]], docs: Sequence[Doc]) -> list[Any]:
        # Only the first counts: padding between ranks repeats a request.
        return [read(repeats[0], doc) for repeats, doc in zip(replies, docs, strict=True)]

    return apply


@dataclass(frozen=True, eq=False)
class TaskDefinition:
    config: Mapping[str, Any]

    @property
    def name(self) -> str:
        return str(self.config["task"])

    @property
    def version(self) -> int:
        return int(self.config["metadata"]["version"])

    @property
    def options(self) -> type[Options]:
        options: type[Options] = self.config["options"]
        return options

    @property
    def headline(self) -> tuple[str, str]:
        """The metric to quote, and its filter."""
        metric, filter_name = self.config["headline"].split(",")
        return metric, filter_name

    @property
    def filters(self) -> dict[str, Filter]:
        return {f["name"]: f["filter"][0]["filter_fn"] for f in self.config["filter_list"]}

    @property
    def shows_images(self) -> bool:
        return self.config.get("doc_to_image") is not None

    def documents(self, options: Options, *, inputs: bool) -> Documents:
        docs: Documents = self.config["documents"](options, inputs)
        stamp = {"task": self.name, "version": self.version}
        for doc in docs:
            doc["tellback"] = stamp
        return docs

    def images(self, doc: Doc) -> list[LazyImage]:
        return list(self.config["doc_to_image"](doc)) if self.shows_images else []

    def texts(self, doc: Doc) -> list[str]:
        """The prompt of each request that a document makes."""
        text = self.config["doc_to_text"](doc)
        return [text] if isinstance(text, str) else list(text)

    def metrics(self, docs: Sequence[Doc]) -> list[Metric]:
        return list(self.config["metrics"](docs))

    def read(self, filter_name: str, doc: Doc, replies: Sequence[str]) -> list[Any]:
        return self.filters[filter_name]([[reply] for reply in replies], [doc] * len(replies))

    def outcome(self, doc: Doc, readings: Sequence[Any]) -> Outcome:
        outcome: Outcome = self.config["process_results"](doc, readings)
        return outcome


def tasks_path() -> Path:
    """The folder for the harness's `--include_path`."""
    return TASKS_FOLDER


def task_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(TASKS_FOLDER.glob("*/*.yaml"))}


@cache
def load_definition(name: str) -> TaskDefinition:
    if name not in task_files():
        raise unknown("task", name, task_files())
    config = _load_yaml(task_files()[name])
    del config["class"]  # importing it would import the harness
    return TaskDefinition(_with_functions(config))


class _FunctionName(str):
    pass


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_constructor("!function", lambda _, node: _FunctionName(node.value))


def _load_yaml(path: Path) -> dict[str, Any]:
    config: dict[str, Any] = yaml.load(path.read_text(encoding="utf-8"), _Loader)
    included = config.pop("include", None)
    return (_load_yaml(path.parent / included) if included else {}) | config


def _with_functions(value: Any) -> Any:
    if isinstance(value, _FunctionName):
        return resolve_name(":".join(value.rsplit(".", 1)))
    if isinstance(value, dict):
        return {key: _with_functions(entry) for key, entry in value.items()}
    return [_with_functions(entry) for entry in value] if isinstance(value, list) else value
