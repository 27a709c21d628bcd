"""Generates questions and distractors with a VLM, and drops those that would measure nothing."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypedDict

from more_itertools import map_reduce

from tellback.authoring import drafts
from tellback.authoring.drafts import Collection, Draft
from tellback.captions.controls import (
    SHUFFLES,
    attach_media,
    build_control_stage,
    find_guessable,
    warn_of_unparsed_guesses,
)
from tellback.captions.mcqa import Question, build_question_document
from tellback.harness.task_file import read_task_files
from tellback.models.generation import Decoding
from tellback.models.reply import Reply
from tellback.results.notes import Note
from tellback.results.record import Usage
from tellback.results.scored import Scored
from tellback.runner.ask import ask
from tellback.runner.cache import ReplyCache
from tellback.runner.handle import ModelHandle, probe_reader
from tellback.stage import Stage
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc, Documents
from tellback.utils.answers import read_choice

# Each stage's calls for one draft, if no draft were ever dropped.
MAX_CALLS = {
    "write": 1,
    "answer": 1,
    "distract": 1,
    "top_up": 1,
    "blind": SHUFFLES,
    "look": 1,
    "check": drafts.DISTRACTORS,
}


_PROBE_DRAFT = Draft("probe", 0, "", "", "What is shown?", "A dog", ["A boat"])


def plan_drafts(
    items: Sequence[str], aspects: Sequence[tuple[str, str]], per_item: int
) -> list[Draft]:
    """Returns `per_item` empty drafts for each item, cycling through the aspects. Each item starts
    at an aspect set by its id, so that the items together cover a large taxonomy."""
    planned = []
    for item in items:
        start = random.Random(item).randrange(len(aspects)) if len(aspects) > per_item else 0
        planned += [Draft(item, i, *aspects[(start + i) % len(aspects)]) for i in range(per_item)]
    return planned


def build_document(draft: Draft) -> Doc:
    """Converts a draft to a reader's multiple-choice document, with its options shuffled."""
    choices = (draft.answer, *draft.distractors)
    question = Question(
        draft.item, draft.index, draft.question, choices, draft.answer, draft.category
    )
    # A draft's answer comes first, so the options are always shuffled.
    rng = random.Random(draft.id)
    return build_question_document(question, rng, abstention=False, always_shuffle=True)


class Check(TypedDict):
    """How many drafts one validation step dropped, and how many are left."""

    check: str
    dropped: int
    left: int


@dataclass
class QuestionWriter:
    """Fills in the drafts with a VLM, and validates them by rule, with a reader and with the
    VLM."""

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
        """The draft questions that no check has rejected so far."""
        return [draft for draft in self.drafts if draft.rejection is None]

    def run(self) -> None:
        """Generates and validates all the drafts. Cheap checks come first, to save model calls."""
        self.model.before_first_request = partial(
            probe_reader, self.reader, self._build_blind_stage([_PROBE_DRAFT])
        )
        self._generate_questions()
        self._drop("malformed_question", drafts.check_question)
        by_item = map_reduce(self.kept, lambda draft: draft.item)
        self._drop(
            "duplicate", lambda d: drafts.check_duplicate(d, _list_earlier_kept(d, by_item[d.item]))
        )
        prompts = {"distract": drafts.build_distractor_prompt, "top_up": drafts.build_top_up_prompt}
        for stage, prompt in prompts.items():
            lacking = [draft for draft in self.kept if len(draft.distractors) < drafts.DISTRACTORS]
            for draft, reply in self._generate_for_drafts(stage, lacking, prompt):
                draft.distractors = drafts.parse_distractors(reply, draft.answer, draft.distractors)
        self._drop("malformed_options", drafts.check_distractors)
        self._drop("giveaway", drafts.check_giveaway)
        self._drop_guessable()
        self._drop_unconfirmed_answers()
        self._drop_true_distractors()

    def _generate_questions(self) -> None:
        """Fills in each draft's question and answer."""
        noun, references = self.collection.noun, self.collection.references
        aspects = len({draft.aspect for draft in self.drafts})

        def build_question_prompt(draft: Draft) -> str:
            reference = references.get(draft.item, "")
            return drafts.build_question_prompt(draft, noun, reference, draft.index // aspects)

        def build_answer_prompt(draft: Draft) -> str:
            return drafts.build_answer_prompt(draft, references.get(draft.item, ""))

        for draft, reply in self._generate_for_drafts("write", self.drafts, build_question_prompt):
            draft.question, draft.answer = drafts.parse_question(reply)
        # Small models often stop after the question.
        unanswered = [draft for draft in self.drafts if draft.question and not draft.answer]
        for draft, reply in self._generate_for_drafts("answer", unanswered, build_answer_prompt):
            draft.answer = drafts.parse_answer(reply)

    def _run_stage(self, stage: Stage) -> Scored:
        """Runs a stage on the reader or the VLM, and records its token usage."""
        scored = ask(stage, self.reader if stage.task.is_for_reader else self.model, self.cache)
        assert stage.name and scored.usage
        self.usage[stage.name] = scored.usage
        return scored

    def _build_reader_stage(self, selected: Sequence[Draft]) -> Stage:
        """Builds the stage that puts these drafts to the reader as multiple-choice questions."""
        options, docs = self.task.options(), Documents(map(build_document, selected))
        return Stage(self.task, options, docs, self.task.build_decoding(options, {}))

    def _build_blind_stage(self, selected: Sequence[Draft]) -> Stage:
        """Builds the stage in which the reader answers these drafts without a caption."""
        return build_control_stage("blind", self._build_reader_stage(selected))

    def _generate_with_media(
        self, name: str, prompts: Sequence[tuple[Draft, str]], decoding: Decoding
    ) -> list[Reply]:
        """Returns the VLM's reply to each prompt, shown with the image or clip of its draft."""
        docs = (
            {"id": str(number), "request_id": draft.id, "cluster": draft.item, "prompt": prompt}
            | {"groups": {}, "target": ""}
            for number, (draft, prompt) in enumerate(prompts)
        )
        task = self.task.chain[0].with_overlay(read_task_files(Path(__file__).with_suffix(".yml")))
        stage = self._build_reader_stage([]).with_documents(
            task, attach_media(docs, self.items), name
        )
        replies = self._run_stage(replace(stage, decoding=decoding)).replies
        return [reply for (reply,) in replies.values()]

    def _generate_for_drafts(
        self, stage: str, selected: Sequence[Draft], prompt: Callable[[Draft], str]
    ) -> list[tuple[Draft, str]]:
        """Prompts the VLM once for each draft. Returns each draft with its reply's complete
        part."""
        replies = self._generate_with_media(
            stage, [(d, prompt(d)) for d in selected], self.decoding
        )
        usable = []
        for draft, reply in zip(selected, replies, strict=True):
            draft.replies[stage] = reply.text
            usable.append((draft, drafts.drop_incomplete_end(reply) if reply.cut_off else reply))
        return usable

    def _drop(self, reason: str, check: Callable[[Draft], str | None]) -> None:
        """Rejects each kept draft for which `check` returns a fault, and records the counts."""
        before = self.kept
        for draft in before:
            if detail := check(draft):
                draft.rejection = (reason, detail)
        left = len(self.kept)
        self.funnel.append({"check": reason, "dropped": len(before) - left, "left": left})

    def _drop_guessable(self) -> None:
        """Rejects the drafts that the reader answers correctly without a caption."""
        blind = self._run_stage(self._build_blind_stage(self.kept))
        self.notes += warn_of_unparsed_guesses(blind)
        faults = {
            name: f"right in {count} of {SHUFFLES} shuffles with no caption"
            for name, count in find_guessable(blind).items()
        }
        self._drop("guessable", lambda draft: faults.get(draft.id))

    def _drop_unconfirmed_answers(self) -> None:
        """Rejects the drafts for which the VLM, shown the media, picks another option."""
        stage = build_control_stage("direct", self._build_reader_stage([]))
        docs = stage.task.validate_documents(
            attach_media(map(build_document, self.kept), self.items)
        )
        faults = {
            doc["id"]: f"shown the media, the model chose {outcome['picked']!r}"
            for doc, outcome in self._run_stage(replace(stage, documents=docs)).marked()
            if not outcome["acc"]
        }
        self._drop("answered_otherwise", lambda draft: faults.get(draft.id))

    def _drop_true_distractors(self) -> None:
        """Rejects the drafts with a distractor that the VLM does not call false."""
        pairs = [(draft, option) for draft in self.kept for option in draft.distractors]
        prompts = [(draft, drafts.build_truth_prompt(draft, option)) for draft, option in pairs]
        replies = self._generate_with_media("check", prompts, Decoding(max_gen_toks=8))
        faults = {
            draft.id: f"asked whether {option!r} is true, the model said {reply.strip()!r}"
            for (draft, option), reply in zip(pairs, replies, strict=True)
            if read_choice(reply, ["no", "yes"], lettered=False) != 0
        }
        self._drop("distractor_true", lambda draft: faults.get(draft.id))


def _list_earlier_kept(draft: Draft, siblings: Sequence[Draft]) -> list[Draft]:
    """Returns the siblings that come before this draft and have not been rejected."""
    return [other for other in siblings if other.index < draft.index and other.rejection is None]
