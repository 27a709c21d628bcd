"""Score single captions against questions given as Python values."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from operator import itemgetter
from typing import Any, Self, TypedDict

from more_itertools import flatten, unique_everseen

from tellback.models.reply import Reply
from tellback.models.spec import ModelArguments
from tellback.results.scored import Scored
from tellback.results.unfinished import Unfinished
from tellback.stage import Stage
from tellback.tasks.documents import Doc, Documents
from tellback.tasks.metrics import Outcome
from tellback.tasks.registry import Registry
from tellback.training.questions import Questions, as_json, documents, read_questions
from tellback.training.reader import Reader
from tellback.utils.arguments import Arguments, parse_arguments
from tellback.utils.errors import InputError, unknown
from tellback.utils.files.text import well_formed
from tellback.utils.garbage import seldom_collected


class CaptionScore(TypedDict):
    """Of one caption. `acc`, `cannot`, `wrong` and `unparsed` are shares that add up to 1."""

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
        """Over all calls so far, so that one odd caption does not end a training run."""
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


def without_reasoning(caption: str) -> Reply:
    """As in a run."""
    return Reply(well_formed(caption)).separated()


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
    cannot, unparsed = (sum(own[kind] for own in outcomes) for kind in ("cannot", "unparsed"))
    right = sum(own["acc" if "acc" in own else scored.metric.name] for own in outcomes)
    return CaptionScore(
        score=sum(scored.metric.observe(*pair) for pair in pairs) / count,
        acc=right / count,
        cannot=cannot / count,
        wrong=(count - right - cannot - unparsed) / count,
        unparsed=unparsed / count,
        picks=[own["picked"] for own in outcomes],
        asked=list(map(_place, docs)),
        only_reasoning=caption.in_reasoning,
    )
