"""Scores single captions against questions or claims given as Python values."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from operator import itemgetter
from typing import Any, NotRequired, Self, TypedDict

from more_itertools import flatten, map_reduce, unique_everseen

from tellback.captions.chain import with_earlier_replies
from tellback.captions.earlier import EarlierStage
from tellback.models.reply import Reply
from tellback.models.spec import ModelArguments
from tellback.results.scored import Scored
from tellback.results.unfinished import Unfinished
from tellback.runner.planner import select_gen_kwargs
from tellback.stage import Stage
from tellback.tasks.documents import Doc, Documents
from tellback.tasks.metrics import Outcome
from tellback.tasks.registry import Registry
from tellback.training.questions import ByTask, Questions, build_documents, serialize_questions
from tellback.training.reader import Reader
from tellback.utils.arguments import Arguments, parse_arguments
from tellback.utils.errors import InputError, unknown_name_error
from tellback.utils.files.text import replace_lone_surrogates
from tellback.utils.garbage import reduce_garbage_collection


class CaptionScore(TypedDict):
    """One caption's score. `acc`, `cannot`, `wrong` and `unparsed` are shares that add up to 1."""

    score: float  # the benchmark's headline
    acc: float
    cannot: float
    wrong: float
    unparsed: float
    picks: list[str | None]  # for each question that was asked, the reader's answer or verdict
    asked: list[int]  # the positions of those questions in their list
    only_reasoning: bool  # the caption ended inside its reasoning, so the reader got an empty one
    # Of the caption's own claims, where it has a reference. None means that the reader failed.
    invented: NotRequired[float | None]
    unverified: NotRequired[float | None]
    claims: NotRequired[int | None]


class CaptionScorer:
    """Holds one reader, and scores captions with a benchmark's own prompt, parser and score.

    `reader` is a harness backend's name, a harness model, or a transformers model in memory. It is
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
        """Finds the benchmark and validates the judge model's settings, without loading it."""
        registry = Registry()
        resolved = registry.find(benchmark) if benchmark else registry.find_for_media("image")
        if not (resolved.question_documents or resolved.row_documents):
            raise InputError(f"{resolved.name} does not read captions, so it cannot score one.")
        self._benchmark, self._task = resolved, resolved.get_task()
        self.columns = resolved.row_columns
        if filter not in (None, *self._task.filters):
            raise unknown_name_error("filter", filter, self._task.filters)
        self._filter, self._allows_unfinished = filter, allow_unfinished
        spec = ModelArguments(batch_size, device, chat_template).build_reader_spec(
            reader, reader_args
        )
        if spec is None:
            raise InputError('A CaptionScorer needs a reader. Add reader_args="pretrained=NAME".')
        settings = parse_arguments(reader_gen_kwargs, "reader_gen_kwargs")
        options = self._task.options(allow_unfinished=True)  # they are counted over all calls
        self._stages = {
            task.name: Stage(
                task,
                options,
                Documents([]),
                task.build_decoding(
                    options, select_gen_kwargs(task.name, settings, resolved.all_tasks)
                ),
            )
            for task in map(resolved.get_task, resolved.all_tasks)
        }
        self._reader = Reader(spec, self._stages[self._task.name], filter)
        self._call_numbers = count()
        self._count_lock, self._replies, self._unfinished = threading.Lock(), 0, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the reader. The scorer cannot be used afterwards."""
        self._reader.close()

    def score(
        self,
        captions: Iterable[str],
        questions: Iterable[Questions],
        *,
        sample: int | None = None,
        seed: int | None = None,
    ) -> list[CaptionScore]:
        """Returns a score for each caption, from that caption's list of questions.

        Captions with equal lists get the same questions in the same order of options. `sample` asks
        only that many of each list. `seed` draws another sample and another order.
        """
        if sample is not None and not (isinstance(sample, int) and sample > 0):
            raise InputError(f"sample is {sample!r}. Give a number of questions, or None for all.")
        with reduce_garbage_collection():
            replies, question_lists = _validate_inputs(captions, questions)
            rows = self._build_caption_documents(replies, question_lists, sample, seed)
            asked = [row.get(self._task.name, []) for row in rows]
            scored = self._run_stage(self._stages[self._task.name], list(flatten(asked)))
            outcomes = {d["id"]: o for d, o in scored.marked(self._filter)} if scored else {}
            scores = [
                _aggregate_score(scored, caption, docs, [outcomes[doc["id"]] for doc in docs])
                for caption, docs in zip(replies, asked, strict=True)
            ]
            for name in dict.fromkeys(name for row in rows for name in row):
                if name != self._task.name:
                    with_task = [pair for pair in zip(rows, scores, strict=True) if name in pair[0]]
                    self._add_claim_scores(
                        name, [(row[name][0], score) for row, score in with_task]
                    )
            return scores

    def _run_stage(self, stage: Stage, docs: list[Doc]) -> Scored | None:
        """Has the reader answer the distinct documents. Returns None if there are none."""
        if not docs:
            return None
        scored = self._reader.ask(stage, list(unique_everseen(docs, itemgetter("id"))))
        self._check_unfinished(stage, scored, docs)
        return scored

    def _add_claim_scores(self, task: str, items: Sequence[tuple[Doc, CaptionScore]]) -> None:
        """Has the reader list each caption's claims and check them against its reference. Adds
        `claims`, `invented` and `unverified` to each score."""
        checking = self._stages[task]
        docs = list(unique_everseen((doc for doc, _ in items), itemgetter("id")))
        lists = self._run_stage(self._stages[str(checking.task.reads)], docs)
        assert lists
        checking = replace(checking, documents=Documents(docs))
        claim_docs = with_earlier_replies(
            checking, EarlierStage.from_scored(lists, []), allow_missing=True
        ).docs
        scored = self._run_stage(self._stages[task], claim_docs)
        by_item = map_reduce(scored.marked() if scored else [], lambda pair: pair[0]["made_from"])
        for doc, score in items:
            outcomes = [outcome for claim, outcome in by_item[doc["id"]] if claim["among"]]
            parsed = [outcome for outcome in outcomes if not outcome["unparsed"]]
            is_unfinished = doc["id"] in lists.unfinished.by_id
            score["claims"] = None if is_unfinished else len(outcomes)
            for name in ("invented", "unverified"):
                share = sum(outcome[name] for outcome in parsed) / max(1, len(parsed))
                score[name] = None if is_unfinished or (outcomes and not parsed) else share

    def _build_caption_documents(
        self,
        captions: Sequence[Reply],
        questions: Sequence[Questions],
        sample: int | None,
        seed: int | None,
    ) -> list[ByTask]:
        """Returns each caption's documents, by task. Equal captions with equal questions share
        their documents, so the reader answers them once."""
        by_questions: dict[str, ByTask] = {}
        by_pair: dict[tuple[str, str], ByTask] = {}
        rows, call = [], next(self._call_numbers)
        for index, (caption, caption_questions) in enumerate(zip(captions, questions, strict=True)):
            text = serialize_questions(caption_questions, where := f"questions[{index}]")
            if text not in by_questions:
                by_questions[text] = build_documents(self._benchmark, text, where, sample, seed)
            if (caption.text, text) not in by_pair:
                by_pair[caption.text, text] = {
                    task: [self._attach_caption(doc, caption.text, index, call) for doc in docs]
                    for task, docs in by_questions[text].items()
                }
            rows.append(by_pair[caption.text, text])
        return rows

    def _attach_caption(self, doc: Doc, caption: str, index: int, call: int) -> Doc:
        """Returns a question's document with the caption at `index`, and an id unique to `call`."""
        question = _get_question_index(doc)
        return doc | {
            "cluster": str(index),
            "caption_id": caption or " ",  # by its text, since threads' calls share a batch
            "tellback": {"task": self._task.name, "version": self._task.version},
            "inputs": {"caption": caption},
            "id": f"{call}/{index}/{question}",
            "request_id": f"question {question} of captions[{index}]",
        }

    def _check_unfinished(self, stage: Stage, scored: Scored, docs: Sequence[Doc]) -> None:
        """Raises a RunError if too many replies over all calls so far are unfinished. Counting over
        all calls keeps one odd caption from ending a training run."""
        reasons = scored.unfinished.by_id
        ids = [doc["id"] for doc in docs if doc["id"] in reasons]
        with self._count_lock:
            self._replies, self._unfinished = self._replies + len(docs), self._unfinished + len(ids)
            so_far = self._unfinished, self._replies
        if not self._allows_unfinished:
            named = {name.partition("/")[2]: reasons[name] for name in ids}
            allow = "allow_unfinished=True to the CaptionScorer."
            unfinished = Unfinished(stage.task, named, len(docs))
            unfinished.check(stage.decoding, allow=allow, dashes="", so_far=so_far)


def strip_reasoning(caption: str, *, opened: bool = False) -> Reply:
    """Separates a caption from its reasoning, as a run does. `opened` says that its prompt already
    opened the reasoning."""
    if isinstance(caption, Reply) and caption.in_reasoning:  # it has been separated already
        return caption
    return Reply(replace_lone_surrogates(caption)).split_off_reasoning(opened=opened)


def _validate_inputs(
    captions: Iterable[str], questions: Iterable[Questions]
) -> tuple[list[Reply], list[Questions]]:
    """Checks that each caption is a string with one list of questions. Returns both as lists, with
    the captions' reasoning removed."""
    if isinstance(captions, str | Mapping) or isinstance(questions, str | Mapping):
        raise InputError("score takes two lists: the captions, and each one's list of questions.")
    captions, questions = list(captions), list(questions)
    if len(captions) != len(questions):
        raise InputError(
            f"There are {len(captions)} captions and {len(questions)} lists of questions. Give "
            "one list for each caption, as in [questions] * len(captions)."
        )
    for index, caption in enumerate(captions):
        if not isinstance(caption, str):
            raise InputError(
                f"captions[{index}] is of the type {type(caption).__name__}. Give a string."
            )
    return list(map(strip_reasoning, captions)), questions


def _get_question_index(doc: Doc) -> int:
    """Returns a question's position in its list, which is the last part of its id."""
    return int(doc["id"].rpartition("/")[2])


def _aggregate_score(
    scored: Scored | None, caption: Reply, docs: Sequence[Doc], outcomes: Sequence[Outcome]
) -> CaptionScore:
    """Averages the outcomes of one caption's questions. Unparsed replies earn nothing, and a
    caption without questions scores 0."""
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
        asked=list(map(_get_question_index, docs)),
        only_reasoning=caption.in_reasoning,
    )
