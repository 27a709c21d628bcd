"""Score single captions against questions or claims given as Python values."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from operator import itemgetter
from typing import Any, NotRequired, Self, TypedDict

from more_itertools import flatten, map_reduce, unique_everseen

from tellback.captions.chain import fed
from tellback.captions.earlier import EarlierStage
from tellback.models.reply import Reply
from tellback.models.spec import ModelArguments
from tellback.results.scored import Scored
from tellback.results.unfinished import Unfinished
from tellback.runner.planner import settings_of
from tellback.stage import Stage
from tellback.tasks.documents import Doc, Documents
from tellback.tasks.metrics import Outcome
from tellback.tasks.registry import Registry
from tellback.training.questions import ByTask, Questions, as_json, documents
from tellback.training.reader import Reader
from tellback.utils.arguments import Arguments, parse_arguments
from tellback.utils.errors import InputError, unknown
from tellback.utils.files.text import well_formed
from tellback.utils.garbage import seldom_collected


class CaptionScore(TypedDict):
    """One caption's score. `acc`, `cannot`, `wrong` and `unparsed` are shares that add up to 1."""

    score: float  # the benchmark's headline
    acc: float
    cannot: float
    wrong: float
    unparsed: float
    picks: list[str | None]  # for each question that was asked, the reader's answer or verdict
    asked: list[int]  # the places of those questions in their list
    only_reasoning: bool  # the caption ended inside its reasoning, so the reader got an empty one
    # Of the caption's own claims, where it has a reference. None means that the reader failed.
    invented: NotRequired[float | None]
    unverified: NotRequired[float | None]
    claims: NotRequired[int | None]


class CaptionScorer:
    """Holds one reader, and scores captions with a benchmark's own prompt, parser and score.

    `reader` is a harness back end's name, a harness model, or a transformers model in memory. It is
    loaded at the first call and freed by `close`. Any number of threads may call `score`.
    """

    def __init__(
        self,
        reader: Any = None,
        reader_args: Arguments = None,
        *,
        benchmark: str | None = None,
        reader_gen_kwargs: Arguments = None,
        filter: str | None = None,
        allow_unfinished: bool = False,
        batch_size: int | str | None = None,
        device: str | None = None,
        chat_template: bool = True,
    ) -> None:
        registry = Registry()
        chosen = registry.find(benchmark) if benchmark else registry.for_media("image")
        if not (chosen.question_documents or chosen.row_documents):
            raise InputError(f"{chosen.name} does not read captions, so it cannot score one.")
        self._benchmark, self._task = chosen, chosen.task()
        self.columns = chosen.row_columns
        if filter not in (None, *self._task.filters):
            raise unknown("filter", filter, self._task.filters)
        self._filter, self._allows_unfinished = filter, allow_unfinished
        spec = ModelArguments(batch_size, device, chat_template).reader(reader, reader_args)
        if spec is None:
            raise InputError('A CaptionScorer needs a reader. Add reader_args="pretrained=NAME".')
        settings = parse_arguments(reader_gen_kwargs, "reader_gen_kwargs")
        options = self._task.options(allow_unfinished=True)  # they are counted over all calls
        self._stages = {
            task.name: Stage(
                task,
                options,
                Documents([]),
                task.decoding(options, settings_of(task.name, settings, chosen.all_tasks)),
            )
            for task in map(chosen.task, chosen.all_tasks)
        }
        self._reader = Reader(spec, self._stages[self._task.name], filter)
        self._calls = count()
        self._counting, self._replies, self._unfinished = threading.Lock(), 0, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._reader.close()

    def score(
        self,
        captions: Iterable[str],
        questions: Iterable[Questions],
        *,
        sample: int | None = None,
        seed: int | None = None,
    ) -> list[CaptionScore]:
        """One score for each caption, from its own list of questions.

        Captions with equal lists face the same questions in the same order of options. `sample`
        asks only that many of each list. `seed` draws another sample and another order.
        """
        if sample is not None and not (isinstance(sample, int) and sample > 0):
            raise InputError(f"sample is {sample!r}. Give a number of questions, or None for all.")
        with seldom_collected():
            separated, lists = _paired(captions, questions)
            rows = self._documents(separated, lists, sample, seed)
            asked = [row.get(self._task.name, []) for row in rows]
            scored = self._ask(self._stages[self._task.name], list(flatten(asked)))
            outcomes = {d["id"]: o for d, o in scored.marked(self._filter)} if scored else {}
            scores = [
                _summed(scored, caption, docs, [outcomes[doc["id"]] for doc in docs])
                for caption, docs in zip(separated, asked, strict=True)
            ]
            for name in dict.fromkeys(name for row in rows for name in row):
                if name != self._task.name:
                    having = [pair for pair in zip(rows, scores, strict=True) if name in pair[0]]
                    self._check_claims(name, [(row[name][0], score) for row, score in having])
            return scores

    def _ask(self, stage: Stage, docs: list[Doc]) -> Scored | None:
        if not docs:
            return None
        scored = self._reader.ask(stage, list(unique_everseen(docs, itemgetter("id"))))
        self._count_unfinished(stage, scored, docs)
        return scored

    def _check_claims(self, task: str, items: Sequence[tuple[Doc, CaptionScore]]) -> None:
        """Has the reader list each caption's own claims, and then check each of them."""
        checking = self._stages[task]
        docs = list(unique_everseen((doc for doc, _ in items), itemgetter("id")))
        lists = self._ask(self._stages[str(checking.task.reads)], docs)
        assert lists
        made = fed(
            replace(checking, documents=Documents(docs)),
            EarlierStage.of(lists, []),
            allow_missing=True,
        ).docs
        scored = self._ask(checking, made)
        by_item = map_reduce(scored.marked() if scored else [], lambda pair: pair[0]["made_from"])
        for doc, score in items:
            outcomes = [outcome for claim, outcome in by_item[doc["id"]] if claim["among"]]
            read = [outcome for outcome in outcomes if not outcome["unparsed"]]
            is_lost = doc["id"] in lists.unfinished.found
            score["claims"] = None if is_lost else len(outcomes)
            for name in ("invented", "unverified"):
                share = sum(outcome[name] for outcome in read) / max(1, len(read))
                score[name] = None if is_lost or (outcomes and not read) else share

    def _documents(
        self,
        captions: Sequence[Reply],
        questions: Sequence[Questions],
        sample: int | None,
        seed: int | None,
    ) -> list[ByTask]:
        """Equal captions with equal questions get the same documents, and so are asked once."""
        known: dict[str, ByTask] = {}
        made: dict[tuple[str, str], ByTask] = {}
        asked, call = [], next(self._calls)
        stamp = {"task": self._task.name, "version": self._task.version}
        for at, (caption, listed) in enumerate(zip(captions, questions, strict=True)):
            if (text := as_json(listed, where := f"questions[{at}]")) not in known:
                known[text] = documents(self._benchmark, text, where, sample, seed)
            # Calls from several threads share a batch, so a caption is known by its text.
            shared: Doc = {"cluster": str(at), "caption_id": caption.text or " ", "tellback": stamp}
            shared["inputs"] = {"caption": caption.text}
            if (key := (caption.text, text)) not in made:
                made[key] = {
                    task: [
                        doc
                        | shared
                        | {"id": f"{call}/{at}/{_place(doc)}"}
                        | {"request_id": f"question {_place(doc)} of captions[{at}]"}
                        for doc in docs
                    ]
                    for task, docs in known[text].items()
                }
            asked.append(made[key])
        return asked

    def _count_unfinished(self, stage: Stage, scored: Scored, docs: Sequence[Doc]) -> None:
        """Counts over all calls so far, so that one odd caption does not end a training run."""
        found = scored.unfinished.found
        ids = [doc["id"] for doc in docs if doc["id"] in found]
        with self._counting:
            self._replies, self._unfinished = self._replies + len(docs), self._unfinished + len(ids)
            so_far = self._unfinished, self._replies
        if not self._allows_unfinished:
            named = {name.partition("/")[2]: found[name] for name in ids}
            allow = "allow_unfinished=True to the CaptionScorer."
            unfinished = Unfinished(stage.task, named, len(docs))
            unfinished.check(stage.decoding, allow=allow, dashes="", so_far=so_far)


def without_reasoning(caption: str, *, opened: bool = False) -> Reply:
    """Separates a caption from its reasoning, just as a run does. `opened` says that its prompt
    began the reasoning."""
    if isinstance(caption, Reply) and caption.in_reasoning:  # it has been separated already
        return caption
    return Reply(well_formed(caption)).separated(opened=opened)


def _paired(
    captions: Iterable[str], questions: Iterable[Questions]
) -> tuple[list[Reply], list[Questions]]:
    if isinstance(captions, str | Mapping) or isinstance(questions, str | Mapping):
        raise InputError("score takes two lists: the captions, and each one's list of questions.")
    captions, questions = list(captions), list(questions)
    if len(captions) != len(questions):
        raise InputError(
            f"There are {len(captions)} captions and {len(questions)} lists of questions. Give "
            "one list for each caption, as in [questions] * len(captions)."
        )
    for at, caption in enumerate(captions):
        if not isinstance(caption, str):
            raise InputError(
                f"captions[{at}] is of the type {type(caption).__name__}. Give a string."
            )
    return list(map(without_reasoning, captions)), questions


def _place(doc: Doc) -> int:
    return int(doc["id"].rpartition("/")[2])


def _summed(
    scored: Scored | None, caption: Reply, docs: Sequence[Doc], outcomes: Sequence[Outcome]
) -> CaptionScore:
    """An unparsed reply earns nothing. With only a reference, nothing was asked, and all is 0."""
    pairs, count = list(zip(docs, outcomes, strict=True)), len(docs)
    cannot, unparsed = (
        sum(outcome[kind] for outcome in outcomes) for kind in ("cannot", "unparsed")
    )
    earned = [scored.metric.observe(*pair) or 0 for pair in pairs] if scored else []
    right = sum(outcome.get("acc", x) for outcome, x in zip(outcomes, earned, strict=True))
    return CaptionScore(
        score=sum(earned) / (count or 1),
        acc=right / (count or 1),
        cannot=cannot / (count or 1),
        wrong=(count - right - cannot - unparsed) / (count or 1),
        unparsed=unparsed / (count or 1),
        picks=[outcome["picked"] for outcome in outcomes],
        asked=list(map(_place, docs)),
        only_reasoning=caption.in_reasoning,
    )
