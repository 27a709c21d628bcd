"""Reads the items, per-item values and replies in a samples file of lm-eval or lmms-eval."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pydantic_core
import xxhash
from more_itertools import collapse, first
from numpy.typing import NDArray

from tellback.analysis.external.files import MetricKey, TaskLog
from tellback.utils.errors import InputError
from tellback.utils.files import to_utf8_json

# A logged value is a number or a dictionary of numbers. A bare number is stored under this key.
PLAIN_VALUE = ""
_ADDRESS = re.compile(rb" at 0x[0-9A-Fa-f]+")  # in the logged form of an image or a function
_HASH_OF_NO_DOCUMENT = hashlib.sha256(b"null").hexdigest()
_QUESTION_FIELDS = ("question", "query", "problem", "prompt", "input", "text", "ctx", "sentence")
_MEDIA_FIELDS = (
    *("image_id", "imageId", "image", "images", "image_path", "image_name", "img"),
    *("video_id", "videoID", "video", "video_path", "video_name"),
)
_GROUP_FIELDS = (
    *("category", "subcategory", "l2_category", "subject", "domain", "subdomain"),
    *("type", "question_type"),
)
_FAILURE_MARKER = "[LMMS_EVAL_"  # starts the text that lmms-eval scores in place of a reply

Sample = dict[str, Any]  # one line of a samples file


class Item(NamedTuple):
    doc_id: int
    content_hash: str
    question: str
    target: str
    media_hash: str | None  # equal for items about the same image or clip, if the log says so
    groups: dict[str, str]


@dataclass(frozen=True)
class MetricValues:
    """The numbers that a log holds for one metric. An item without a number has NaN."""

    count: int  # of the items that have any value
    fields: Mapping[str, NDArray[np.float64]]  # by the field of the value that holds the number


@dataclass(frozen=True)
class LoggedItems:
    items: Sequence[Item]  # in the order of the data set
    values: Mapping[MetricKey, MetricValues]
    empty_replies: int
    failed_requests: int


@dataclass
class _ValueCollector:
    count: int = 0
    fields: dict[str, dict[int, float]] = field(default_factory=dict)  # each by `doc_id`

    def add(self, doc_id: int, value: object) -> None:
        """Records an item's value, which is a number or an object with some numeric fields."""
        self.count += 1
        for name, number in value.items() if isinstance(value, dict) else [(PLAIN_VALUE, value)]:
            if isinstance(number, int | float):
                self.fields.setdefault(name, {})[doc_id] = number

    def finish(self, doc_ids: Sequence[int]) -> MetricValues:
        arrays = {
            name: np.array([by_id.get(doc_id, np.nan) for doc_id in doc_ids], dtype=float)
            for name, by_id in self.fields.items()
        }
        return MetricValues(self.count, arrays)


def read_items(log: TaskLog) -> LoggedItems:
    """Reads a task's items and per-item values. Raises if the file is incomplete."""
    items: dict[int, Item] = {}
    collectors = {key: _ValueCollector() for key in log.figures}
    rows, empty, failed = Counter[str](), 0, 0
    for filter_name, sample in _read_samples(log):
        doc_id = sample["doc_id"]
        rows[filter_name] += 1
        if doc_id not in items:
            items[doc_id] = _build_item(log, sample)
            reply = first(_list_replies(sample), "")
            empty += not reply.strip()
            failed += reply.startswith(_FAILURE_MARKER)
        for key, collector in collectors.items():
            if key.filter == filter_name and key.metric in sample:
                collector.add(doc_id, sample[key.metric])
    expected = max(log.count or 1, len(items))
    if (count := min(rows[name] for name in log.filters or rows or [""])) < expected:
        raise InputError(
            f"{log.samples}: ends early, after {count} of its run's {expected} items. Copy it "
            "again, or run the task again."
        )
    doc_ids = sorted(items)  # several processes log their items in turns
    values = {key: collector.finish(doc_ids) for key, collector in collectors.items()}
    return LoggedItems([items[doc_id] for doc_id in doc_ids], values, empty, failed)


class LoggedReply(NamedTuple):
    texts: list[str]  # one for each request, such as each choice's log-likelihood
    filtered: dict[str, str]  # by filter


def read_replies(log: TaskLog) -> dict[int, LoggedReply]:
    """Reads each item's replies, by its `doc_id`. A table does not need them, so they are read
    separately."""
    replies: dict[int, LoggedReply] = {}
    for filter_name, sample in _read_samples(log):
        reply = replies.setdefault(sample["doc_id"], LoggedReply(_list_replies(sample), {}))
        filtered = _list_first_values(sample.get("filtered_resps"))
        if len(filtered) == 1:
            # Most filters change nothing, and then one copy of the text is enough.
            reply.filtered[filter_name] = (reply.texts if filtered == reply.texts else filtered)[0]
    return replies


def _read_samples(log: TaskLog) -> Iterator[tuple[str, Sample]]:
    """Yields each line of a samples file with the name of its filter. lmms-eval does not log that
    name, but repeats each item once for each filter, in order."""
    seen: dict[int, list[str]] = {}
    with log.samples.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if line.isspace():
                continue
            where = f"{log.samples}, line {number}"
            sample = _parse_sample(line, where)
            earlier = seen.setdefault(sample["doc_id"], [])
            name = sample.get("filter") or first(log.filters[len(earlier) :], log.filters[0])
            if name in earlier:
                raise InputError(
                    f"{where}: doc_id {sample['doc_id']} appears twice. Give the samples file of "
                    "a single run."
                )
            earlier.append(name)
            yield name, sample


def _parse_sample(line: bytes, where: str) -> Sample:
    try:
        sample = pydantic_core.from_json(line)
    except ValueError as error:
        raise InputError(
            f"{where}: not valid JSON ({error}). Copy the file again, or run the task again."
        ) from None
    if not (isinstance(sample, dict) and isinstance(sample.get("doc_id"), int)):
        raise InputError(f"{where}: has no doc_id. Give a file that --log_samples wrote.")
    return sample


def _list_replies(sample: Sample) -> list[str]:
    """Returns a sample's raw replies. lmms-eval logs them only if a filter changed them."""
    return _list_first_values(sample.get("resps", sample.get("filtered_resps")))


def _list_first_values(requests: object) -> list[str]:
    """Returns the first value of each request, which leaves out repeats and `is_greedy`."""
    entries = requests if isinstance(requests, list) else [requests]
    values = (first(collapse([entry]), None) for entry in entries)
    return ["" if value is None else str(value) for value in values]


def _build_item(log: TaskLog, sample: Sample) -> Item:
    """Builds an item with a content hash, by which it is paired across checkpoints.

    The logged `doc_hash` cannot be used for pairing. In lm-eval it includes the memory address of
    each image, and lmms-eval 0.7.3 logs the same constant for every item.
    """
    doc, target = sample.get("doc"), str(sample.get("target", ""))
    # lmms-eval logs no document, but its metrics' values often copy some of the fields.
    objects = [doc, *(sample.get(key.metric) for key in log.figures)]
    fields: dict[str, Any] = {}
    for each in reversed(objects):
        if isinstance(each, dict):
            fields |= each
    media = _find_media(log, sample, fields)
    if isinstance(doc, dict):
        texts = (doc[name] for name in _QUESTION_FIELDS if isinstance(doc.get(name), str))
        question = first(texts, "") or str(_get_first_request(sample).get("arg_0", ""))
        content = [dict(sorted(doc.items())), target]
    else:
        question = _remove_model_prompts(log, str(sample.get("input", "")))
        if sample.get("doc_hash") not in (None, _HASH_OF_NO_DOCUMENT):
            content = [sample["doc_hash"], target]
        else:  # items with equal text are told apart by their image, or else by their position
            content = [question, target, media or sample["doc_id"]]
    groups = {name: fields[name] for name in _GROUP_FIELDS if isinstance(fields.get(name), str)}
    media_hash = hash_content(media) if media else None
    return Item(sample["doc_id"], hash_content(content), question, target, media_hash, groups)


def hash_content(content: object) -> str:
    """Returns a short hash of logged JSON, ignoring any memory addresses in it."""
    return xxhash.xxh3_64_hexdigest(_ADDRESS.sub(b"", to_utf8_json(content)))


def _get_first_request(sample: Sample) -> Mapping[str, Any]:
    """Returns the arguments of a sample's first request in lm-eval's log. `arg_0` is the prompt."""
    arguments = sample.get("arguments")
    return arguments.get("gen_args_0", {}) if isinstance(arguments, dict) else {}


def _find_media(log: TaskLog, sample: Sample, fields: Mapping[str, Any]) -> list[Any] | None:
    """Returns the hashes, paths or ids of an item's images or clip, if the log has any."""
    extra = _get_first_request(sample).get("arg_2")
    candidates = [
        fields.get(log.config.get("cluster_key") or ""),
        extra.get("visual") if isinstance(extra, dict) else None,
        sample.get("input_media"),
        *(fields[name] for name in _MEDIA_FIELDS if name in fields),
    ]
    for value in candidates:
        # An image that was logged as an object's address says nothing about its content.
        if value not in (None, "", []) and not _ADDRESS.search(to_utf8_json(value)):
            return value if isinstance(value, list) else [value]
    return None


def get_model_prompts(log: TaskLog) -> dict[str, str]:
    """Returns the texts that lmms-eval put around each question, which vary with the model."""
    settings = log.config.get("lmms_eval_specific_kwargs") or {}
    names = ("pre_prompt", "post_prompt")
    return {name: settings[name] for name in names if isinstance(settings.get(name), str)}


def _remove_model_prompts(log: TaskLog, text: str) -> str:
    prompts = get_model_prompts(log)
    text = text.removeprefix(prompts.get("pre_prompt", ""))
    return text.removesuffix(prompts.get("post_prompt", "")).strip()
