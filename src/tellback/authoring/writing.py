"""Write questions and distractors with a VLM, and drop those that would measure nothing."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypedDict

from more_itertools import map_reduce

from tellback.authoring import drafts
from tellback.authoring.drafts import Collection, Draft
from tellback.captions.controls import SHUFFLES, blind_alarm, control_stage, guessable, with_media
from tellback.captions.mcqa import Question, question_document
from tellback.harness.task_file import read_task_files
from tellback.models.generation import Decoding
from tellback.models.reply import Reply
from tellback.results.notes import Note
from tellback.results.record import Usage
from tellback.results.scored import Scored
from tellback.runner.ask import ask
from tellback.runner.cache import ReplyCache
from tellback.runner.handle import ModelHandle, probe
from tellback.stage import Stage
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc, Documents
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


_TRIAL = Draft("probe", 0, "", "", "What is shown?", "A dog", ["A boat"])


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
    # A draft's answer comes first, so its own order must never stand.
    rng = random.Random(draft.id)
    return question_document(question, rng, abstention=False, always_shuffle=True)


class Check(TypedDict):
    check: str
    dropped: int
    left: int


@dataclass
class QuestionWriter:
    task: TaskDefinition  # of the reader that will answer the questions
    model: ModelHandle
    reader: ModelHandle
    cache: ReplyCache
    collection: Collection
    items: list[Doc]  # with the inputs that show each image or clip
    decoding: Decoding
    drafts: list[Draft]
    funnel: list[Check] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    usage: dict[str, Usage] = field(default_factory=dict)  # by stage

    @property
    def kept(self) -> list[Draft]:
        return [draft for draft in self.drafts if draft.rejection is None]

    def run(self) -> None:
        """Cheap checks come first, so that no call is spent on a draft that they would drop."""
        self.model.before_spending = partial(probe, self.reader, self._blind([_TRIAL]))
        self._write()
        self._drop("malformed_question", drafts.malformed_question)
        by_item = map_reduce(self.kept, lambda draft: draft.item)
        self._drop("duplicate", lambda d: drafts.duplicate(d, _kept_before(d, by_item[d.item])))
        for stage, prompt in {
            "distract": drafts.distractor_prompt,
            "top_up": drafts.top_up_prompt,
        }.items():
            lacking = [draft for draft in self.kept if len(draft.distractors) < drafts.DISTRACTORS]
            for draft, reply in self._draft(stage, lacking, prompt):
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

        for draft, reply in self._draft("write", self.drafts, question):
            draft.question, draft.answer = drafts.read_question(reply)
        # Small models often stop after the question.
        unanswered = [draft for draft in self.drafts if draft.question and not draft.answer]
        for draft, reply in self._draft("answer", unanswered, answer):
            draft.answer = drafts.read_answer(reply)

    def _ask(self, stage: Stage) -> Scored:
        scored = ask(stage, self.reader if stage.task.is_for_reader else self.model, self.cache)
        assert stage.name and scored.usage
        self.usage[stage.name] = scored.usage
        return scored

    def _questions(self, asked: Sequence[Draft]) -> Stage:
        options, docs = self.task.options(), Documents(map(as_document, asked))
        return Stage(self.task, options, docs, self.task.decoding(options, {}))

    def _blind(self, asked: Sequence[Draft]) -> Stage:
        return control_stage("blind", self._questions(asked))

    def _write_about(
        self, name: str, prompts: Sequence[tuple[Draft, str]], decoding: Decoding
    ) -> list[Reply]:
        """The model's reply to each prompt, with the image or clip of its draft."""
        docs = (
            {"id": str(number), "request_id": draft.id, "cluster": draft.item, "prompt": prompt}
            | {"groups": {}, "target": ""}
            for number, (draft, prompt) in enumerate(prompts)
        )
        task = self.task.chain[0].overlaid(read_task_files(Path(__file__).with_suffix(".yml")))
        stage = self._questions([]).with_documents(task, with_media(docs, self.items), name)
        replies = self._ask(replace(stage, decoding=decoding)).replies
        return [reply for (reply,) in replies.values()]

    def _draft(
        self, stage: str, asked: Sequence[Draft], prompt: Callable[[Draft], str]
    ) -> list[tuple[Draft, str]]:
        replies = self._write_about(stage, [(d, prompt(d)) for d in asked], self.decoding)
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
        blind = self._ask(self._blind(self.kept))
        self.notes += blind_alarm(blind)
        faults = {
            name: f"right in {count} of {SHUFFLES} shuffles with no caption"
            for name, count in guessable(blind).items()
        }
        self._drop("guessable", lambda draft: faults.get(draft.id))

    def _drop_answered_otherwise(self) -> None:
        stage = control_stage("direct", self._questions([]))
        docs = stage.task.checked(with_media(map(as_document, self.kept), self.items))
        faults = {
            doc["id"]: f"shown the media, the model chose {outcome['picked']!r}"
            for doc, outcome in self._ask(replace(stage, documents=docs)).marked()
            if not outcome["acc"]
        }
        self._drop("answered_otherwise", lambda draft: faults.get(draft.id))

    def _drop_true_distractors(self) -> None:
        pairs = [(draft, option) for draft in self.kept for option in draft.distractors]
        prompts = [(draft, drafts.truth_prompt(draft, option)) for draft, option in pairs]
        replies = self._write_about("check", prompts, Decoding(max_gen_toks=8))
        faults = {
            draft.id: f"asked whether {option!r} is true, the model said {reply.strip()!r}"
            for (draft, option), reply in zip(pairs, replies, strict=True)
            if read_choice(reply, ["no", "yes"], lettered=False) != 0
        }
        self._drop("distractor_true", lambda draft: faults.get(draft.id))


def _kept_before(draft: Draft, siblings: Sequence[Draft]) -> list[Draft]:
    return [other for other in siblings if other.index < draft.index and other.rejection is None]
