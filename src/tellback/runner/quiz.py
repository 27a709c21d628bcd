"""Put multiple-choice documents to a reader or a VLM, outside a scored task."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any

from tellback.captions import mcqa
from tellback.models.generation import Decoding
from tellback.models.prompt import Prompt, Request
from tellback.models.reply import Reply
from tellback.models.spec import ModelSpec
from tellback.models.video import VideoFrames, VideoInput
from tellback.results.notes import Note, warning
from tellback.results.unfinished import reason
from tellback.runner.dispatch import Dispatcher
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc, caption_id
from tellback.utils.answers import read_choice
from tellback.utils.media.images import LazyImage

SHUFFLES = 3
SHORT_REPLY = Decoding(max_gen_toks=8)
_LONGER_REPLY = 64  # tokens
Letters = list[str | None]


def rearranged(doc: Doc, turn: int, *, abstention: bool | None = None) -> Doc:
    """The options in another order, with the cannot-answer option added, removed or left alone.

    Each turn moves the right answer on by one place, so a reader that always gives the same
    letter is not right twice.
    """
    answer = doc["options"][ascii_uppercase.index(doc["target"])]
    others = list(doc["options"])
    others.remove(answer)
    if abstention is not None:
        others = [option for option in others if not mcqa.is_cannot_answer(option)]
        others += [mcqa.CANNOT_ANSWER] * abstention
    random.Random(f"{doc['id']} {turn}").shuffle(others)
    place = (ascii_uppercase.index(doc["target"]) + turn) % (len(others) + 1)
    others.insert(place, answer)
    return doc | {"options": others, "target": ascii_uppercase[place]}


def captioned(docs: Sequence[Doc], captions: Mapping[str, str] | None) -> list[Doc]:
    """With these captions, or with empty ones."""
    return [d | {"inputs": {"caption": captions[caption_id(d)] if captions else ""}} for d in docs]


@dataclass(frozen=True)
class Media:
    images: Mapping[str, Sequence[LazyImage]]  # by item
    video_input: VideoInput = "frames"

    @classmethod
    def of(cls, task: TaskDefinition, items: Sequence[Doc]) -> "Media":
        """What a captioning task shows of its documents."""
        way = items[0]["inputs"].get("video_input", "frames")
        return cls({item["id"]: task.images(item) for item in items}, way)

    def about(self, item: str, name: str, text: str) -> Request:
        images = self.images[item]
        footage = VideoFrames.of(images, self.video_input)
        return Request(name, item, Prompt(text, images=len(images)), images, footage)


@dataclass(frozen=True)
class BlindResult:
    right: int
    unparsed: int
    guessable: bool


@dataclass(frozen=True)
class Quiz:
    dispatcher: Dispatcher
    task: TaskDefinition  # the reader's: its system message, decoding and way of reading replies
    gen_kwargs: Mapping[str, Any] = field(default_factory=dict)
    keeps_empty: bool = False  # a served reader's empty reply counts against it, and stops nothing
    unfinished: dict[str, float] = field(default_factory=dict)  # their share, by stage

    def read(self, stage: str, reader: ModelSpec, docs: Sequence[Doc]) -> Letters:
        requests = [request for doc in docs for request in self.task.requests(doc)]
        replies = self.dispatcher.ask(
            stage, reader, requests, self._decoding, keeps_empty=self.keeps_empty
        )
        texts = [None if reason(self.task, d, r) else r for d, r in zip(docs, replies, strict=True)]
        self.unfinished[stage] = texts.count(None) / max(1, len(texts))
        return (
            self.task.read(self.headline(docs)[1], docs, [t or "" for t in texts]) if docs else []
        )

    def probe(self, reader: ModelSpec) -> None:
        question = mcqa.Question("probe", 0, "What is shown?", ("A dog", "A boat"), "A dog", "")
        doc = mcqa.question_document(question, random.Random(0), abstention=False)
        self.dispatcher.probe(
            reader, self.task.requests(captioned([doc], None)[0])[0], self._decoding
        )

    @property
    def _decoding(self) -> Decoding:
        return self.task.decoding_of({**self.task.config["generation_kwargs"], **self.gen_kwargs})

    def headline(self, docs: Sequence[Doc]) -> tuple[str, str]:
        return self.task.headline(list(self.task.metrics(docs)))

    def guess_blind(self, reader: ModelSpec, docs: Sequence[Doc]) -> list[BlindResult]:
        """With no caption and no way to abstain. Guessable is right in two of three shuffles, or
        in all three where there are only two options, since a coin manages two half the time."""
        turns = [rearranged(d, t, abstention=False) for d in docs for t in range(SHUFFLES)]
        letters = self.read("blind", reader, captioned(turns, None))
        results = []
        for start in range(0, len(turns), SHUFFLES):
            own = range(start, start + SHUFFLES)
            right = sum(letters[i] == turns[i]["target"] for i in own)
            needed = 2 if len(turns[start]["options"]) > 2 else SHUFFLES
            results.append(
                BlindResult(right, sum(letters[i] is None for i in own), right >= needed)
            )
        return results

    def look(
        self, model: ModelSpec, docs: Sequence[Doc], media: Media, decoding: Decoding = SHORT_REPLY
    ) -> Letters:
        """The VLM's answers from the media itself."""

        def ask(asked: Sequence[Doc], settings: Decoding) -> dict[str, Reply]:
            requests = [media.about(caption_id(d), d["id"], _direct_prompt(d)) for d in asked]
            replies = self.dispatcher.ask("look", model, requests, settings)
            return {doc["id"]: reply for doc, reply in zip(asked, replies, strict=True)}

        def letter(doc: Doc) -> str | None:
            pick = read_choice(replies[doc["id"]], doc["options"])
            return None if pick is None else ascii_uppercase[pick]

        replies = ask(docs, decoding)
        # A model that opens with a sentence is not wrong for that.
        if again := [doc for doc in docs if replies[doc["id"]].cut_off and letter(doc) is None]:
            usage = self.dispatcher.usage["look"]
            replies |= ask(again, decoding.but(max_gen_toks=_LONGER_REPLY))
            self.dispatcher.usage["look"] = usage.plus(self.dispatcher.usage["look"])
        return list(map(letter, docs))

    def answer_directly(
        self, model: ModelSpec, docs: Sequence[Doc], media: Media, decoding: Decoding = SHORT_REPLY
    ) -> list[bool | None]:
        """Whether it is right, with no way to abstain. None is a reply that names no option."""
        plain = [rearranged(doc, 0, abstention=False) for doc in docs]
        answered = zip(plain, self.look(model, plain, media, decoding), strict=True)
        return [None if letter is None else letter == doc["target"] for doc, letter in answered]


def _direct_prompt(doc: Doc) -> str:
    return f"{doc['question']}\n{mcqa.lettered(doc['options'])}\nAnswer with the letter."


def blind_alarm(results: Sequence[BlindResult]) -> list[Note]:
    unparsed, asked = sum(result.unparsed for result in results), SHUFFLES * len(results)
    if 2 * unparsed <= asked:
        return []
    return [
        warning(
            f"{unparsed} of the reader's {asked} blind replies are unparsed, so guessable "
            "questions were not found. Use a reader that answers with a letter."
        )
    ]
