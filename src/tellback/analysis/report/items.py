"""Builds the item browser's data. Repeated replies, labels and lists are stored once."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar

from more_itertools import flatten, map_reduce

from tellback.analysis.gaps import Losses, classify_loss
from tellback.analysis.media import FoundMedia, find_media
from tellback.analysis.report.gallery import Gallery, Pictures
from tellback.analysis.report.links import ALL_ITEMS, ItemScores, ScoresByName
from tellback.results.notes import Note
from tellback.results.observed import Observed
from tellback.results.scored import Scored
from tellback.tasks.benchmark import Section, TaskRun
from tellback.tasks.documents import Doc, collect_input_captions, get_caption_id
from tellback.tasks.metrics import SHARE
from tellback.utils import plots, stats

T = TypeVar("T")
_MAX_REPLY, _MAX_REASONING = 8000, 1000
_PRIVATE = (
    "This data is private, so its images, texts, labels and scores are left out. To show them, run "
    "tellback report with --include_private_data."
)
Labels = tuple[tuple[str, str], ...]  # each group, and the item's label in it


class Answer(NamedTuple):
    """What the browser shows of one run on one item."""

    verdict: str
    reading: str = ""  # the answer that the filter parsed from the reply
    reply: str = ""
    reasoning: str = ""
    cause: str = ""  # the kind of error, from `classify_loss`
    score: str = ""


class BrowserItem(TypedDict):
    id: str
    source: str  # the key of its pictures and its caption
    groups: int  # an index into `labels`
    question: str
    truth: int  # an index into `truths`


class BrowserScore(TypedDict):
    """One run's items behind one score."""

    answers: int  # an index into `lists`
    captions: int  # an index into `captions`


class Browser(TypedDict):
    """One task's data for the report's script. To save space, values refer to others by index."""

    runs: list[str]  # full names
    names: list[str]  # short names, in the same order
    ranked: list[str]  # the runs that the section features
    items: list[BrowserItem]
    itemsVary: bool  # each run has its own items, such as the claims in its captions
    labels: list[Labels]
    truths: list[str]
    answers: list[Answer]
    # Each list has an entry per item: an index into `answers`, or None if the score omits the item.
    lists: list[tuple[int | None, ...]]
    captions: list[dict[str, str]]
    scores: dict[str, list[BrowserScore | None]]  # by the score's name, and then for each run
    pictures: Pictures
    notes: list[str]
    orders: list[list[int]]  # for each run, indices into `items` in the benchmark's display order


class _ValueIndex(Generic[T]):
    """Numbers distinct values in order of first appearance."""

    def __init__(self) -> None:
        self.indices: dict[T, int] = {}

    def index(self, value: T) -> int:
        """Returns the value's number, adding the value if it is new."""
        return self.indices.setdefault(value, len(self.indices))


class _ScoreEncoder:
    """Encodes the answers and captions behind each score as indices into shared lists."""

    def __init__(self, ids: Sequence[str], *, shows_data: bool) -> None:
        self._ids, self._known_ids, self._shows_data = ids, set(ids), shows_data
        self.answers = _ValueIndex[Answer]()
        self.lists = _ValueIndex[tuple[int | None, ...]]()
        self.captions = _ValueIndex[tuple[tuple[str, str], ...]]()

    def encode_run(self, run: TaskRun, scores: Mapping[str, ItemScores]) -> dict[str, BrowserScore]:
        """Encodes each of a run's scores, by its name."""
        replies: dict[Scored, dict[str, Answer]] = {}
        encoded = {}
        for name, score in scores.items():
            captions: dict[str, str] = {}
            if score.scored is None:
                answers = self._classify_values(score.observed)
            else:
                if score.scored not in replies:
                    replies[score.scored] = _build_answers(run, score.scored, self._shows_data)
                answers = replies[score.scored]
                if self._shows_data:
                    captions = collect_input_captions(score.scored.docs)
            values = self._format_values(score.observed)
            counted = answers if name == ALL_ITEMS else values
            indices = {
                item: self.answers.index(Answer(*answers[item][:-1], values.get(item, "")))
                for item in counted
            }
            encoded[name] = BrowserScore(
                answers=self.lists.index(tuple(map(indices.get, self._ids))),
                captions=self.captions.index(tuple(captions.items())),
            )
        return encoded

    def _get_item_id(self, doc: Doc) -> str:
        """Returns the id of the browser's row for a scored document. Several documents share a
        row if they came from one request."""
        return str(doc["id"] if doc["id"] in self._known_ids else doc.get("request_id", doc["id"]))

    def _format_values(self, observed: Observed) -> dict[str, str]:
        """Returns the text of each counted item's values. The texts are empty for private data,
        since the human labels could be worked out from them."""
        ids = list(map(self._get_item_id, observed.items.docs))
        if not (self._shows_data and observed.observations):
            return dict.fromkeys(ids, "")
        texts: dict[str, str] = {}
        for item, value in zip(ids, observed.observations, strict=True):
            text = _format_observation(value, observed.metric.estimator)
            texts[item] = f"{texts[item]}; {text}" if item in texts else text
        return texts

    def _classify_values(self, observed: Observed) -> dict[str, Answer]:
        """Returns a verdict for each item of a score that has no replies to show."""
        is_share = observed.limits == SHARE and observed.metric.estimator is stats.MEAN
        answers = {}
        for doc, value in zip(observed.items.docs, observed.observations, strict=True):
            verdict = "rated"
            if is_share and observed.metric.higher_is_better:
                verdict = {0: "wrong", 1: "correct"}.get(value, plots.PARTLY_CORRECT)
            answers[self._get_item_id(doc)] = Answer(verdict)
        return answers


def build_browser_data(
    section: Section, scores: ScoresByName, gallery: Gallery, data_path: str | None
) -> tuple[Browser, list[Note]]:
    """Returns the item browser's data for one task, and the notes on its pictures. `data_path` is
    the data set's new location, if it has moved since the run."""
    runs, shows_data = [run.whole for run in section.runs], section.shows_data
    first, view = runs[0], runs[0].benchmark.items
    docs = _collect_documents(runs, scores)
    sources = _map_media_sources(runs, docs)
    labels, truths = _ValueIndex[Labels](), _ValueIndex[str]()
    items = []
    for name, doc in docs.items():
        groups = [pair for pair in doc["groups"].items() if pair[0] not in view.hidden_groups]
        items.append(
            BrowserItem(
                id=name,
                source=sources[name],
                groups=labels.index(tuple(groups) if shows_data else ()),
                question=format_question(first, doc) if shows_data else "",
                truth=truths.index(_format_target(first, doc) if shows_data else ""),
            )
        )
    encoder = _ScoreEncoder(list(docs), shows_data=shows_data)
    encoded = [encoder.encode_run(run, scores[run.name]) for run in runs]
    media = find_media(runs, sources, data_path) if shows_data else FoundMedia()
    pictures, notes = gallery.add(media)
    positions = {name: position for position, name in enumerate(docs)}
    orders = [view.verdicts(run.scored) if view.verdicts else {} for run in runs]
    browser = Browser(
        runs=[run.name for run in runs],
        names=[section.labels[run.name] for run in runs],
        ranked=[run.name for run in section.featured],
        items=items,
        itemsVary=first.definition.has_varying_items,
        labels=list(labels.indices),
        truths=list(truths.indices),
        answers=list(encoder.answers.indices),
        lists=list(encoder.lists.indices),
        captions=list(map(dict, encoder.captions.indices)),
        scores={name: [of_run.get(name) for of_run in encoded] for name in flatten(encoded)},
        pictures=pictures,
        notes=[*map(str, notes), *filter(None, [view.order])] if shows_data else [_PRIVATE],
        orders=[[positions[name] for name in order] for order in orders],
    )
    return browser, notes


def _collect_documents(runs: Sequence[TaskRun], scores: ScoresByName) -> dict[str, Doc]:
    """Returns the documents of all the runs, by id."""
    docs = {doc["id"]: doc for run in reversed(runs) for doc in run.scored.docs}
    if not runs[0].definition.has_varying_items:
        return docs
    # A truncated caption yields different claims, so scores at a word limit have extra documents.
    for score in flatten(of_run.values() for of_run in scores.values()):
        for doc in score.observed.items.docs:
            docs.setdefault(doc["id"], doc)
    by_image = map_reduce(docs.values(), get_caption_id)
    return {doc["id"]: doc for doc in flatten(by_image.values())}


def _map_media_sources(runs: Sequence[TaskRun], docs: Mapping[str, Doc]) -> dict[str, str]:
    """Maps each document's id to a key for its images. Equal images get the same key."""
    visual_runs = [run for run in runs if run.scored.task.shows_images]
    media = {
        name: tuple(digests)
        for run in visual_runs
        for name, digests in run.scored.media.items()
        if digests
    }
    first: dict[tuple[str, ...], str] = {}
    reads_captions = bool(runs[0].definition.reads)
    return {
        name: get_caption_id(doc)
        if reads_captions
        else first.setdefault(media.get(name, (name,)), name)
        for name, doc in docs.items()
    }


def format_question(run: TaskRun, doc: Doc) -> str:
    """Returns the text to show for a document: its question and options, or else its prompt."""
    if hook := run.benchmark.items.question:
        return hook(doc)
    if "question" in doc:
        return f"{doc['question']}\n{', '.join(map(str, doc.get('options') or []))}".strip()
    # The prompt cannot be rebuilt without the earlier stage's output.
    if run.record.scored_from and "inputs" not in doc:
        return ""
    return "\n".join(text for text, _ in run.scored.task.build_prompts(doc))


def _format_target(run: TaskRun, doc: Doc) -> str:
    """Returns a document's gold answer as text for the report's item browser."""
    return hook(doc) if (hook := run.benchmark.items.truth) else _format_value(run, doc["target"])


def _format_value(run: TaskRun, value: Any) -> str:
    """Returns a gold or parsed answer as the benchmark displays it, or "" for None."""
    return "" if value is None else run.benchmark.items.spell(value)


def _format_observation(value: Any, estimator: stats.Estimator) -> str:
    """Returns one item's value of a metric as text, or "" if the value has an unknown shape."""
    if isinstance(value, Real):
        return f"{value:.6g}"
    if not (isinstance(value, tuple | list) and len(value) == 2):
        return ""
    first, second = map(_format_numbers, value)
    if estimator is stats.RATIO:
        return f"{first} of {second}"
    return f"{first} against {second}" if first and second else first


def _format_numbers(value: Any) -> str:
    """Returns a number, or a list of numbers, as text. Anything else gives ""."""
    numbers = value if isinstance(value, tuple | list) else [value]
    return ", ".join(f"{number:.6g}" for number in numbers if isinstance(number, Real))


def _build_answers(run: TaskRun, scored: Scored, shows_data: bool) -> dict[str, Answer]:
    """Returns an `Answer` for each document, with an empty `score`. Replies and reasoning may quote
    private data, so they are included only if `shows_data` is set."""
    verdicts, has_causes = run.benchmark.items.classify_items(scored), Losses.can_split(run)
    answers = {}
    for doc, outcome in scored.marked():
        replies = scored.replies[doc["id"]] if shows_data else []
        text = " | ".join(reply.refusal or reply for reply in replies)
        reasoning = " | ".join(reply.reasoning for reply in replies if reply.reasoning)
        answers[doc["id"]] = Answer(
            verdict=verdicts[doc["id"]],
            reading=_truncate(_format_value(run, outcome.get("picked")), _MAX_REPLY),
            reply=_truncate(text, _MAX_REPLY),
            reasoning=_truncate(reasoning, _MAX_REASONING),
            cause=classify_loss(outcome) if has_causes else "",
        )
    return answers


def _truncate(text: str, length: int) -> str:
    """Cuts a text to `length` characters, and then points to the samples file for the rest."""
    return (
        text if len(text) <= length else f"{text[:length]}… (the run's samples file has the rest)"
    )
