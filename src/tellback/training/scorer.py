"""Score single captions against questions given as Python values."""

import json
import random
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from operator import itemgetter
from typing import Any, Self, TypedDict

from more_itertools import flatten, unique_everseen

from tellback.captions.mcqa import Question
from tellback.captions.question_sets import question_rows, read_question, with_letters_read
from tellback.models.reply import Reply
from tellback.models.spec import ModelArguments
from tellback.results.scored import Scored
from tellback.results.unfinished import Unfinished
from tellback.stage import Stage
from tellback.tasks.benchmark import QuestionDocuments
from tellback.tasks.documents import Doc, Documents
from tellback.tasks.metrics import Outcome
from tellback.tasks.registry import Registry
from tellback.training.reader import Reader
from tellback.utils.arguments import Arguments, parse_arguments
from tellback.utils.errors import InputError, excerpt, unknown
from tellback.utils.files import digest
from tellback.utils.files.text import well_formed
from tellback.utils.garbage import seldom_collected
from tellback.utils.records import Row

Questions = Iterable[Mapping[str, Any]] | str  # of one image or clip; a string holds them as JSON


class CaptionScore(TypedDict):
    """One caption's score. `acc`, `cannot`, `wrong` and `unparsed` are shares that add up to 1."""

    score: float  # the benchmark's headline
    acc: float
    cannot: float
    wrong: float
    unparsed: float
    picks: list[str | None]  # for each question that was asked, the text of the reader's option
    asked: list[int]  # the places of those questions in their list
    only_reasoning: bool  # the caption ended inside its reasoning, so the reader got an empty one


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
        if chosen.question_documents is None:
            raise InputError(f"{chosen.name} does not read captions, so it cannot score one.")
        self._task, self._make = chosen.task(), chosen.question_documents
        if filter not in (None, *self._task.filters):
            raise unknown("filter", filter, self._task.filters)
        self._filter, self._allows_unfinished = filter, allow_unfinished
        spec = ModelArguments(batch_size, device, chat_template).reader(reader, reader_args)
        if spec is None:
            raise InputError('A CaptionScorer needs a reader. Add reader_args="pretrained=NAME".')
        settings = parse_arguments(reader_gen_kwargs, "reader_gen_kwargs")
        options = self._task.options(allow_unfinished=True)  # they are counted over all calls
        self._decoding = self._task.decoding(options, settings)
        self._reader = Reader(
            spec, Stage(self._task, options, Documents([]), self._decoding), filter
        )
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
            asked = self._documents(separated, lists, sample, seed)
            if not (docs := list(unique_everseen(flatten(asked), itemgetter("id")))):
                return []
            scored = self._reader.ask(docs)
            self._count_unfinished(scored, list(flatten(asked)))
            outcomes = {doc["id"]: outcome for doc, outcome in scored.marked(self._filter)}
            return [
                _summed(scored, caption, its_docs, [outcomes[doc["id"]] for doc in its_docs])
                for caption, its_docs in zip(separated, asked, strict=True)
            ]

    def _documents(
        self,
        captions: Sequence[Reply],
        questions: Sequence[Questions],
        sample: int | None,
        seed: int | None,
    ) -> list[list[Doc]]:
        """Equal captions with equal questions get the same documents, and so are asked once."""
        known: dict[str, list[Doc]] = {}
        made: dict[tuple[str, str], list[Doc]] = {}
        asked, call = [], next(self._calls)
        stamp = {"task": self._task.name, "version": self._task.version}
        for at, (caption, listed) in enumerate(zip(captions, questions, strict=True)):
            if (text := as_json(listed, where := f"questions[{at}]")) not in known:
                known[text] = documents(read_questions(text, where), self._make, sample, seed)
            # Calls from several threads share a batch, so a caption is known by its text.
            shared: Doc = {"cluster": str(at), "caption_id": caption.text or " ", "tellback": stamp}
            shared["inputs"] = {"caption": caption.text}
            if (key := (caption.text, text)) not in made:
                made[key] = [
                    doc
                    | shared
                    | {"id": f"{call}/{at}/{_place(doc)}"}
                    | {"request_id": f"question {_place(doc)} of captions[{at}]"}
                    for doc in known[text]
                ]
            asked.append(made[key])
        return asked

    def _count_unfinished(self, scored: Scored, docs: Sequence[Doc]) -> None:
        """Counts over all calls so far, so that one odd caption does not end a training run."""
        found = scored.unfinished.found
        ids = [doc["id"] for doc in docs if doc["id"] in found]
        with self._counting:
            self._replies, self._unfinished = self._replies + len(docs), self._unfinished + len(ids)
            so_far = self._unfinished, self._replies
        if not self._allows_unfinished:
            named = {name.partition("/")[2]: found[name] for name in ids}
            allow = "allow_unfinished=True to the CaptionScorer."
            unfinished = Unfinished(self._task, named, len(docs))
            unfinished.check(self._decoding, allow=allow, dashes="", so_far=so_far)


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
    scored: Scored, caption: Reply, docs: Sequence[Doc], outcomes: Sequence[Outcome]
) -> CaptionScore:
    pairs, count = list(zip(docs, outcomes, strict=True)), len(docs)
    cannot, unparsed = (
        sum(outcome[kind] for outcome in outcomes) for kind in ("cannot", "unparsed")
    )
    right = sum(outcome["acc" if "acc" in outcome else scored.metric.name] for outcome in outcomes)
    return CaptionScore(
        score=sum(scored.metric.observe(*pair) for pair in pairs) / count,
        acc=right / count,
        cannot=cannot / count,
        wrong=(count - right - cannot - unparsed) / count,
        unparsed=unparsed / count,
        picks=[outcome["picked"] for outcome in outcomes],
        asked=list(map(_place, docs)),
        only_reasoning=caption.in_reasoning,
    )


def as_json(questions: Questions, where: str) -> str:
    """Trainers hand on a column as lists, as NumPy arrays or as JSON."""
    if isinstance(questions, str):
        return questions
    try:
        return json.dumps(questions, default=lambda array: array.tolist())
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{where} must be a list of plain mappings ({error}).") from None


def read_questions(text: str, where: str) -> list[Question]:
    try:
        entries = json.loads(text)
    except ValueError:
        entries = None
    if not (entries and isinstance(entries, list)):
        raise InputError(
            f"{where} is {excerpt(text)}. Give each caption a list of one or more questions, each "
            "with question, choices and answer."
        )
    rows = question_rows(Row(where, {"questions": entries}))
    questions = with_letters_read([read_question(r, "", at) for at, r in enumerate(rows)])
    for question in (question for question in questions if question.fault):
        raise InputError(f"{question.where} {question.fault}. Correct it, or leave it out.")
    name = digest([(q.text, q.choices, q.answer) for q in questions])
    return [replace(question, item=name) for question in questions]


def documents(
    questions: list[Question], make: QuestionDocuments, sample: int | None, seed: int | None
) -> list[Doc]:
    """Nothing but the questions and the seed decides their order and their sample, so candidates
    get the same ones in any call and any process."""
    name = questions[0].item
    docs = make(questions, random.Random(0 if seed is None else f"{seed} {name}"))
    if sample is None or sample >= len(docs):
        return docs
    chosen = random.Random(f"sample {seed} {name}").sample(range(len(docs)), sample)
    return [docs[at] for at in sorted(chosen)]
