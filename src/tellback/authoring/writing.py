"""Write questions and distractors with a VLM, and drop those that would measure nothing."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from more_itertools import map_reduce

from tellback.authoring import drafts
from tellback.authoring.collection import Collection
from tellback.authoring.drafts import Draft
from tellback.captions.mcqa import Question, option_text, question_document
from tellback.models.generation import Decoding
from tellback.models.spec import ModelSpec
from tellback.results.notes import Note
from tellback.runner.quiz import SHORT_REPLY, SHUFFLES, Media, Quiz, blind_alarm
from tellback.tasks.documents import Doc
from tellback.utils.answers import read_choice

# Each stage's calls for one draft, if no draft were ever dropped.
MOST_CALLS = {
    "write": 1,
    "answer": 1,
    "distract": 1,
    "top_up": 1,
    "blind": SHUFFLES,
    "look": 1,
    "check": drafts.DISTRACTORS,
}


def plan_drafts(items: Sequence[str], aspects: Sequence[tuple[str, str]], each: int) -> list[Draft]:
    """A large taxonomy is covered across items: each starts at a place set by its own id."""
    planned = []
    for item in items:
        start = random.Random(item).randrange(len(aspects)) if len(aspects) > each else 0
        planned += [Draft(item, i, *aspects[(start + i) % len(aspects)]) for i in range(each)]
    return planned


def as_document(draft: Draft) -> Doc:
    choices = (draft.answer, *draft.distractors)
    question = Question(
        draft.item, draft.index, draft.question, choices, draft.answer, draft.category
    )
    return question_document(question, random.Random(draft.id), abstention=False)


class Check(TypedDict):
    check: str
    dropped: int
    left: int


@dataclass
class QuestionWriter:
    quiz: Quiz
    model: ModelSpec
    reader: ModelSpec
    collection: Collection
    media: Media
    decoding: Decoding
    drafts: list[Draft]
    funnel: list[Check] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    @property
    def kept(self) -> list[Draft]:
        return [draft for draft in self.drafts if draft.rejection is None]

    def run(self) -> None:
        """Cheap checks come first, so that no call is spent on a draft that they would drop."""
        self._write()
        self._drop("malformed_question", drafts.malformed_question)
        by_item = map_reduce(self.kept, lambda draft: draft.item)
        self._drop("duplicate", lambda d: drafts.duplicate(d, _kept_before(d, by_item[d.item])))
        for stage, prompt in {
            "distract": drafts.distractor_prompt,
            "top_up": drafts.top_up_prompt,
        }.items():
            lacking = [draft for draft in self.kept if len(draft.distractors) < drafts.DISTRACTORS]
            for draft, reply in self._ask(stage, lacking, prompt):
                draft.distractors = drafts.read_distractors(reply, draft.answer, draft.distractors)
        self._drop("malformed_options", drafts.malformed_options)
        self._drop("giveaway", drafts.giveaway)
        self._drop_guessable()
        self._drop_answered_otherwise()
        self._drop_true_distractors()

    def _write(self) -> None:
        noun, references = self.collection.noun, self.collection.references
        aspects = len({draft.aspect for draft in self.drafts})

        def question(draft: Draft) -> str:
            reference = references.get(draft.item, "")
            return drafts.question_prompt(draft, noun, reference, draft.index // aspects)

        def answer(draft: Draft) -> str:
            return drafts.answer_prompt(draft, references.get(draft.item, ""))

        for draft, reply in self._ask("write", self.drafts, question):
            draft.question, draft.answer = drafts.read_question(reply)
        # Small models often stop after the question.
        unanswered = [draft for draft in self.drafts if draft.question and not draft.answer]
        for draft, reply in self._ask("answer", unanswered, answer):
            draft.answer = drafts.read_answer(reply)

    def _ask(
        self, stage: str, asked: Sequence[Draft], prompt: Callable[[Draft], str]
    ) -> list[tuple[Draft, str]]:
        requests = [self.media.about(draft.item, draft.id, prompt(draft)) for draft in asked]
        replies = self.quiz.dispatcher.ask(stage, self.model, requests, self.decoding)
        usable = []
        for draft, reply in zip(asked, replies, strict=True):
            draft.replies[stage] = reply.text
            usable.append((draft, drafts.without_cut_end(reply) if reply.cut_off else reply))
        return usable

    def _drop(self, reason: str, fault: Callable[[Draft], str | None]) -> None:
        before = self.kept
        for draft in before:
            if particulars := fault(draft):
                draft.rejection = (reason, particulars)
        left = len(self.kept)
        self.funnel.append({"check": reason, "dropped": len(before) - left, "left": left})

    def _drop_guessable(self) -> None:
        results = self.quiz.guess_blind(self.reader, [as_document(d) for d in self.kept])
        self.notes += blind_alarm(results)
        faults = {
            draft.id: f"right in {result.right} of {SHUFFLES} shuffles with no caption"
            for draft, result in zip(self.kept, results, strict=True)
            if result.guessable
        }
        self._drop("guessable", lambda draft: faults.get(draft.id))

    def _drop_answered_otherwise(self) -> None:
        docs = [as_document(draft) for draft in self.kept]
        faults = {
            doc["id"]: f"shown the media, the model chose {option_text(doc, letter)!r}"
            for doc, letter in zip(docs, self.quiz.look(self.model, docs, self.media), strict=True)
            if letter != doc["target"]
        }
        self._drop("answered_otherwise", lambda draft: faults.get(draft.id))

    def _drop_true_distractors(self) -> None:
        pairs = [(draft, option) for draft in self.kept for option in draft.distractors]
        requests = [self.media.about(d.item, d.id, drafts.truth_prompt(d, o)) for d, o in pairs]
        replies = self.quiz.dispatcher.ask("check", self.model, requests, SHORT_REPLY)
        faults = {
            draft.id: f"asked whether {option!r} is true, the model said {reply.strip()!r}"
            for (draft, option), reply in zip(pairs, replies, strict=True)
            if read_choice(reply, ["no", "yes"], lettered=False) != 0
        }
        self._drop("distractor_true", lambda draft: faults.get(draft.id))


def _kept_before(draft: Draft, siblings: Sequence[Draft]) -> list[Draft]:
    return [other for other in siblings if other.index < draft.index and other.rejection is None]
