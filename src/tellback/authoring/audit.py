"""Is this reader, or this question set, fit to measure with?"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import TypedDict

from tellback.captions.mcqa import is_cannot_answer, option_text
from tellback.models.spec import ModelSpec
from tellback.results.notes import Note
from tellback.results.unfinished import MOST_UNFINISHED
from tellback.runner.quiz import (
    SHUFFLES,
    Letters,
    Media,
    Quiz,
    blind_alarm,
    captioned,
    rearranged,
)
from tellback.tasks.documents import Doc, caption_id
from tellback.utils import stats
from tellback.utils.stats.intervals import LEVEL, Spread

LEAST_GAIN = 0.2
LEAST_AGREEMENT = 0.7
MOST_UNPARSED = 0.1
MOST_POSITION_EXCESS = 0.2
LEAST_ABSTENTION = 0.5


class Estimate(TypedDict):
    value: float
    stderr: float | None


class Position(TypedDict):
    letter: str
    excess: float


class ReaderFigures(TypedDict):
    reader: str
    accuracy: dict[str, Estimate]
    gain: Estimate
    cannot_answer_on_empty: float
    position: Position
    shuffle_agreement: float
    unparsed: float
    unfinished: float
    questions_per_second: float | None
    fit: bool
    verdict: str


class ReaderComparison(TypedDict):
    agreement: float
    unearned_credit: list[float]
    more_lenient: str | None


class QuestionFigures(TypedDict):
    scores: dict[str, Estimate]
    guessable: list[dict[str, str | int]]
    notes: list[Note]


@dataclass(frozen=True)
class Answers:
    docs: Sequence[Doc]
    letters: Letters

    @property
    def correct(self) -> list[float]:
        return [float(x == doc["target"]) for doc, x in zip(self.docs, self.letters, strict=True)]

    @property
    def picked(self) -> list[str | None]:
        return [option_text(doc, x) for doc, x in zip(self.docs, self.letters, strict=True)]


def _share(flags: Sequence[float]) -> float:
    return stats.mean(flags) or 0.0


def _estimate(values: Sequence[float], docs: Sequence[Doc]) -> Estimate:
    return {
        "value": _share(values),
        "stderr": stats.mean_stderr(values, [d["cluster"] for d in docs]),
    }


def _differences(first: Sequence[float], second: Sequence[float]) -> list[float]:
    return [a - b for a, b in zip(first, second, strict=True)]


def _agreement(answers: Sequence[Answers]) -> float:
    picks = zip(*(part.picked for part in answers), strict=True)
    return _share([None not in same and len(set(same)) == 1 for same in picks])


def audit_reader(
    quiz: Quiz, reader: ModelSpec, docs: Sequence[Doc]
) -> tuple[ReaderFigures, Answers]:
    """The reader's figures and verdict, and its answers from the true captions."""
    true = {caption_id(doc): doc["inputs"]["caption"] for doc in docs}
    texts = list(true.values())
    conditions = {
        "true": list(docs),
        "empty": captioned(docs, None),
        "swapped": captioned(docs, dict(zip(true, texts[1:] + texts[:1], strict=True))),
    } | {f"shuffle{turn}": [rearranged(doc, turn) for doc in docs] for turn in range(1, SHUFFLES)}
    if not any(is_cannot_answer(option) for doc in docs for option in doc["options"]):
        conditions["abstaining"] = captioned(
            [rearranged(d, 0, abstention=True) for d in docs], None
        )
    given = {n: Answers(d, quiz.read(f"audit_{n}", reader, d)) for n, d in conditions.items()}
    shuffles = [given["true"], *(given[f"shuffle{turn}"] for turn in range(1, SHUFFLES))]
    control = max(given["empty"].correct, given["swapped"].correct, key=sum)
    unaided = given.get("abstaining", given["empty"])
    abstained = [
        is_cannot_answer(pick)
        for doc, pick in zip(unaided.docs, unaided.picked, strict=True)
        if any(map(is_cannot_answer, doc["options"]))
    ]
    spent = quiz.dispatcher.usage["audit_true"]
    figures: ReaderFigures = {
        "reader": reader.name,
        "accuracy": {n: _estimate(given[n].correct, docs) for n in ("true", "empty", "swapped")},
        "gain": _estimate(_differences(given["true"].correct, control), docs),
        "cannot_answer_on_empty": _share(abstained),
        "position": _position_preference(shuffles),
        "shuffle_agreement": _agreement(shuffles),
        "unparsed": _share([letter is None for part in shuffles for letter in part.letters]),
        "unfinished": quiz.unfinished["audit_true"],
        "questions_per_second": spent.sent / spent.seconds if spent.sent else None,
        "fit": False,
        "verdict": "",
    }
    faults = _faults(figures, [doc["cluster"] for doc in docs])
    figures["fit"], figures["verdict"] = not faults, _verdict(figures, faults)
    return figures, given["true"]


def _position_preference(answers: Sequence[Answers]) -> Position:
    """The letter that is picked most beyond how often it is right."""
    picked = Counter(letter for part in answers for letter in part.letters)
    right = Counter(doc["target"] for part in answers for doc in part.docs)
    letter = max(ascii_uppercase, key=lambda letter: picked[letter] - right[letter])
    return {"letter": letter, "excess": (picked[letter] - right[letter]) / right.total()}


def _faults(figures: ReaderFigures, clusters: Sequence[str]) -> list[str]:
    gain, position = figures["gain"], figures["position"]
    spread = Spread.of(gain["stderr"] or 0.0, clusters)
    margin = spread.margin(2 * LEVEL)  # one-sided
    agreement, unparsed = figures["shuffle_agreement"], figures["unparsed"]
    excess = f"{100 * position['excess']:.0f} points more often than that is right"
    if (unfinished := figures["unfinished"]) > MOST_UNFINISHED:  # which explains all the rest
        return [
            f"{unfinished:.0%} of its replies are unfinished or refused (more room may help: "
            "max_gen_toks or max_think_toks in --reader_gen_kwargs)"
        ]
    checks = [
        (gain["value"] < LEAST_GAIN, f"true captions gain only {gain['value']:+.2f} in accuracy"),
        (
            LEAST_GAIN <= gain["value"] <= margin,
            f"on {spread.clusters} items its gain could be chance",
        ),
        (agreement < LEAST_AGREEMENT, f"only {agreement:.0%} of its picks survive reshuffling"),
        (position["excess"] > MOST_POSITION_EXCESS, f"it picks {position['letter']} {excess}"),
        (unparsed > MOST_UNPARSED, f"{unparsed:.0%} of its replies are unparsed"),
    ]
    return [fault for failed, fault in checks if failed]


def _verdict(figures: ReaderFigures, faults: Sequence[str]) -> str:
    if faults:
        return f"{figures['reader']} is unfit: {'; '.join(faults)}."
    abstains = figures["cannot_answer_on_empty"]
    caveat = f" It is lenient, though: it abstains on only {abstains:.0%} of empty captions."
    return (
        f"{figures['reader']} is fit: true captions gain {figures['gain']['value']:+.2f} over "
        f"the better control, and {figures['shuffle_agreement']:.0%} of picks survive reshuffling."
    ) + (caveat if abstains < LEAST_ABSTENTION else "")


def compare_readers(audits: Sequence[tuple[ReaderFigures, Answers]]) -> ReaderComparison:
    """The more lenient reader gives more credit to captions that do not hold the answer."""
    unearned = [
        _share([figures["accuracy"][name]["value"] for name in ("empty", "swapped")])
        for figures, _ in audits
    ]
    lenient = audits[unearned.index(max(unearned))][0]["reader"]
    return {
        "agreement": _agreement([answers for _, answers in audits]),
        "unearned_credit": unearned,
        "more_lenient": lenient if len(set(unearned)) > 1 else None,
    }


def audit_questions(
    quiz: Quiz, reader: ModelSpec, docs: Sequence[Doc], looker: tuple[ModelSpec, Media] | None
) -> QuestionFigures:
    """With captions this also gives their score, and with a VLM their gap to the media."""
    scores: dict[str, list[float]] = {}
    if looker is not None:
        answered = quiz.answer_directly(looker[0], docs, looker[1])
        scores["media"] = [float(bool(is_right)) for is_right in answered]
    blind = quiz.guess_blind(reader, docs)
    scores["blind"] = [result.right / SHUFFLES for result in blind]
    scores["chance"] = [1 / len(doc["choices"]) for doc in docs]
    if "inputs" in docs[0]:
        read = zip(docs, quiz.read("audit_true", reader, docs), strict=True)
        metric = quiz.headline(docs)[0]
        scores["caption"] = [quiz.task.outcome(d, [x])[metric] for d, x in read]
    if {"media", "caption"} <= scores.keys():
        scores["gap"] = _differences(scores["media"], scores["caption"])
    return {
        "scores": {name: _estimate(values, docs) for name, values in scores.items()},
        "guessable": [
            {"id": doc["id"], "question": doc["question"], "right": result.right}
            for doc, result in zip(docs, blind, strict=True)
            if result.guessable
        ],
        "notes": blind_alarm(blind),
    }


def reader_rows(figures: ReaderFigures) -> dict[str, object]:
    """A reader's figures as the cells of one table column."""

    def with_error(estimate: Estimate) -> str:
        return f"{estimate['value']:.3f} ± {estimate['stderr']:.3f}"

    position = figures["position"]
    return {f"accuracy, {n} captions": with_error(e) for n, e in figures["accuracy"].items()} | {
        "gain over the better control": with_error(figures["gain"]),
        "cannot-answer on an empty caption": figures["cannot_answer_on_empty"],
        "favoured position": f"{position['letter']} {position['excess']:+.3f}",
        "agreement across shuffles": figures["shuffle_agreement"],
        "unparsed": figures["unparsed"],
        "unfinished": figures["unfinished"],
        "questions a second": figures["questions_per_second"],
    }
