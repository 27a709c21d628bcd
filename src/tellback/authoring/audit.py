"""Is this reader, or this question set, fit to measure with?"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from string import ascii_uppercase
from typing import Self, TypedDict

from tellback.captions.controls import (
    SHUFFLES,
    attach_captions,
    build_control_stage,
    find_guessable,
    reorder_options,
    warn_of_unparsed_guesses,
)
from tellback.captions.mcqa import get_option_text, is_cannot_answer, is_multiple_choice
from tellback.results.controls import average_by_question
from tellback.results.notes import Note
from tellback.results.scored import Scored
from tellback.results.unfinished import MOST_UNFINISHED
from tellback.runner.evaluation import Destination, Evaluation
from tellback.runner.pipeline import raise_first_failure, run_pipeline
from tellback.runner.plan import Plan
from tellback.runner.stage_runner import StageRunner
from tellback.stage import Stage
from tellback.tasks.benchmark import ReaderTest
from tellback.tasks.documents import Doc, Documents, collect_input_captions
from tellback.tasks.metrics import SHARE
from tellback.utils import stats
from tellback.utils.render.cells import Score, Unit, number
from tellback.utils.stats import intervals
from tellback.utils.stats.intervals import SIGNIFICANCE_LEVEL, Spread

LEAST_GAIN = 0.2
LEAST_AGREEMENT = 0.7
MOST_UNPARSED = 0.1
MOST_POSITION_EXCESS = 0.2
LEAST_ABSTENTION = 0.5
LEAST_PASSED = 0.7  # of a benchmark's own test
_GAP_BOUNDS = (-1.0, 1.0)  # of a difference between two shares


class MeanWithError(TypedDict):
    value: float
    stderr: float | None


class Position(TypedDict):
    letter: str
    excess: float


class ReaderFigures(TypedDict):
    reader: str
    accuracy: dict[str, MeanWithError]
    gain: MeanWithError
    cannot_answer_on_empty: float
    position: Position | None  # these two are None for questions without options
    shuffle_agreement: float | None
    unparsed: float
    unfinished: float
    tests: dict[str, float | None]  # the share that passed each of the benchmark's own tests
    questions_per_second: float | None
    fit: bool
    verdict: str


class ReaderComparison(TypedDict):
    agreement: float
    unearned_credit: list[float]
    more_lenient: str | None


class QuestionFigures(TypedDict):
    scores: dict[str, MeanWithError]
    guessable: list[dict[str, str | int]]
    notes: list[Note]


@dataclass(frozen=True)
class ReaderWork:
    """All that a run would ask of its reader."""

    plan: Plan
    questions: Stage  # with true captions
    grading: Stage | None  # the stage in which it grades its answers, if it does
    tests: Sequence[tuple[ReaderTest, Stage]]


@dataclass(frozen=True)
class Answers:
    """A reader's answers under one condition."""

    docs: Sequence[Doc]
    readings: Sequence[str | None]  # letters, where the questions have options
    correct: Sequence[float]
    picked: Sequence[str | None]
    abstained: Sequence[bool]  # only for those questions that allow it

    @classmethod
    def of(cls, scored: Scored) -> Self:
        docs, readings = scored.docs, [reading for (reading,) in scored.readings()]
        if not is_multiple_choice(docs[0]):
            outcomes = [outcome for _, outcome in scored.marked()]
            correct = [scored.metric.observe(*pair) or 0.0 for pair in scored.marked()]
            picks = [outcome["picked"] for outcome in outcomes]
            whole = [
                None if outcome.get("partly_read") else reading
                for outcome, reading in zip(outcomes, readings, strict=True)
            ]
            return cls(docs, whole, correct, picks, [bool(o["cannot"]) for o in outcomes])
        pairs = list(zip(docs, readings, strict=True))
        picks = [get_option_text(*pair) for pair in pairs]
        allowed = (any(map(is_cannot_answer, doc["options"])) for doc in docs)
        abstained = list(compress(map(is_cannot_answer, picks), allowed))
        return cls(docs, readings, [float(x == d["target"]) for d, x in pairs], picks, abstained)


def _share(flags: Sequence[float]) -> float:
    return stats.mean(flags) or 0.0


def _estimate(
    values: Sequence[float], docs: Sequence[Doc], bounds: tuple[float, float] = SHARE
) -> MeanWithError:
    estimate = intervals.estimate_with_interval(
        stats.MEAN, values, [doc["cluster"] for doc in docs], bounds
    )
    return {"value": _share(values), "stderr": estimate.stderr}


def _differences(first: Sequence[float], second: Sequence[float]) -> list[float]:
    return [a - b for a, b in zip(first, second, strict=True)]


def _agreement(answers: Sequence[Answers]) -> float:
    return _share(_agreeing(answers))


def _agreeing(answers: Sequence[Answers]) -> list[bool]:
    picks = zip(*(part.picked for part in answers), strict=True)
    return [None not in same and len(set(same)) == 1 for same in picks]


def _shuffle_agreement(shuffles: Sequence[Answers]) -> float:
    """A question that keeps its order was asked the same way each time, so it proves nothing."""
    pairs = zip(shuffles[0].docs, shuffles[1].docs, strict=True)
    is_moved = [first["options"] != second["options"] for first, second in pairs]
    return _share(list(compress(_agreeing(shuffles), is_moved)) or _agreeing(shuffles))


def _build_stage(template: Stage, docs: Sequence[Doc], condition: str) -> Stage:
    """Returns a stage that asks these documents with the template's task and settings."""
    documents = Documents(docs)
    documents.stamp = template.documents.stamp
    stage = template.with_documents(template.task, documents, f"audit_{condition}")
    return replace(stage, label=condition)


def _run_stages(evaluations: Sequence[Evaluation]) -> dict[str, Scored]:
    """Runs the evaluations, and returns each stage's scored replies by its label."""
    outcomes = run_pipeline(evaluations)
    raise_first_failure(outcomes)
    scored: dict[str, Scored] = {}
    for outcome in outcomes:
        scored |= {label: answered.scored for label, answered in outcome.answered.items()}
        scored |= {label: run.scored for label, run in outcome.runs.items()}
    return scored


def audit_reader(work: ReaderWork, runner: StageRunner) -> tuple[ReaderFigures, Answers]:
    """The reader's figures and verdict, and its answers from the true captions."""
    questions, grading = work.questions, work.grading
    docs, true = questions.docs, collect_input_captions(questions.docs)
    texts, turns = list(true.values()), range(1, SHUFFLES if is_multiple_choice(docs[0]) else 1)
    conditions = {
        "true": list(docs),
        "empty": attach_captions(docs, None),
        "swapped": attach_captions(docs, dict(zip(true, texts[1:] + texts[:1], strict=True))),
    } | {f"shuffle{turn}": [reorder_options(doc, turn) for doc in docs] for turn in turns}
    if turns and not any(is_cannot_answer(option) for doc in docs for option in doc["options"]):
        conditions["abstaining"] = attach_captions(
            [reorder_options(d, 0, abstention=True) for d in docs], None
        )

    stages = [_build_stage(questions, each, name) for name, each in conditions.items()]
    if grading:
        for name in conditions:
            stages.append(
                replace(_build_stage(grading, grading.docs, f"{name}_grades"), reads=name)
            )
    for test, stage in work.tests:
        stages.append(replace(_build_stage(stage, test.docs, stage.task.name), label=test.name))
    stages = [replace(stage, tests_reader=True) for stage in stages]
    scored = _run_stages([Evaluation(runner, work.plan, stages)])
    given = {name: Answers.of(scored[f"{name}_grades" if grading else name]) for name in conditions}
    shuffles = [given["true"], *(given[f"shuffle{turn}"] for turn in turns)]
    control = max(given["empty"].correct, given["swapped"].correct, key=sum)
    gains, spent = _differences(given["true"].correct, control), scored["true"].usage
    figures: ReaderFigures = {
        "reader": runner.models["reader"].spec.name,
        "accuracy": {n: _estimate(given[n].correct, docs) for n in ("true", "empty", "swapped")},
        "gain": _estimate(gains, docs, _GAP_BOUNDS),
        "cannot_answer_on_empty": _share(given.get("abstaining", given["empty"]).abstained),
        "position": _measure_position_bias(shuffles) if turns else None,
        "shuffle_agreement": _shuffle_agreement(shuffles) if turns else None,
        "unparsed": _share([read is None for part in shuffles for read in part.readings]),
        "unfinished": len(scored["true"].unfinished.found) / len(docs),
        "tests": {test.name: test.measure(scored[test.name]) for test, _ in work.tests},
        "questions_per_second": spent.sent / spent.seconds if spent and spent.sent else None,
        "fit": False,
        "verdict": "",
    }
    faults = _faults(figures, gains, [doc["cluster"] for doc in docs], [t for t, _ in work.tests])
    figures["fit"], figures["verdict"] = not faults, _verdict(figures, faults)
    return figures, given["true"]


def _measure_position_bias(answers: Sequence[Answers]) -> Position:
    """Returns the letter that the reader favours most, and its excess: the share of answers that
    pick it, minus the share of questions for which it is right."""
    picked = Counter(letter for part in answers for letter in part.readings)
    right = Counter(doc["target"] for part in answers for doc in part.docs)
    letter = max(ascii_uppercase, key=lambda letter: picked[letter] - right[letter])
    return {"letter": letter, "excess": (picked[letter] - right[letter]) / right.total()}


def _faults(
    figures: ReaderFigures,
    gains: Sequence[float],
    clusters: Sequence[str],
    tests: Sequence[ReaderTest],
) -> list[str]:
    gain, position = figures["gain"], figures["position"]
    # With one item nothing can be tested, so any gain could be chance.
    count, margin = len(set(clusters)), float("inf")
    if count > 1:
        spread = Spread.from_stderr(stats.mean_stderr(gains, clusters) or 0.0, clusters)
        margin = spread.margin(2 * SIGNIFICANCE_LEVEL)  # one-sided
    agreement, unparsed = figures["shuffle_agreement"], figures["unparsed"]
    if (unfinished := figures["unfinished"]) > MOST_UNFINISHED:  # which explains all the rest
        return [
            f"{unfinished:.0%} of its replies are unfinished or refused (more room may help: "
            "max_gen_toks or max_think_toks in --reader_gen_kwargs)"
        ]
    checks = [
        (gain["value"] < LEAST_GAIN, f"true captions gain only {gain['value']:+.2f} in accuracy"),
        (
            LEAST_GAIN <= gain["value"] <= margin,
            f"on {count} item(s) its gain could be chance",
        ),
    ]
    if position and agreement is not None:
        excess = f"{100 * position['excess']:.0f} points more often than that is right"
        checks += [
            (agreement < LEAST_AGREEMENT, f"only {agreement:.0%} of its picks survive reshuffling"),
            (position["excess"] > MOST_POSITION_EXCESS, f"it picks {position['letter']} {excess}"),
        ]
    checks.append((unparsed > MOST_UNPARSED, f"{unparsed:.0%} of its replies are unparsed"))
    for test in tests:
        if (passed := figures["tests"][test.name]) is not None:
            checks.append((passed < LEAST_PASSED, test.describe_fault(passed)))
    return [fault for failed, fault in checks if failed]


def _verdict(figures: ReaderFigures, faults: Sequence[str]) -> str:
    if faults:
        return f"{figures['reader']} is unfit: {'; '.join(faults)}."
    abstains = figures["cannot_answer_on_empty"]
    caveat = f" It is lenient, though: it abstains on only {abstains:.0%} of empty captions."
    agreement = figures["shuffle_agreement"]
    steady = "" if agreement is None else f", and {agreement:.0%} of picks survive reshuffling"
    return (
        f"{figures['reader']} is fit: true captions gain {figures['gain']['value']:+.2f} over "
        f"the better control{steady}."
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
    plan: Plan, runner: StageRunner, captioning: Stage | None, destination: Destination | None
) -> QuestionFigures:
    """Finds which of the plan's questions the reader can guess without a caption, and saves that
    blind score to any `destination`. With captions it also gives their score, and with the stage
    that shows the media to a vision model, that model's score and the gap between the two."""
    (questions,) = plan.stages
    docs, others = questions.docs, []
    if captioning:
        others.append(replace(build_control_stage("direct", questions, captioning), label="media"))
    if "inputs" in docs[0]:
        others.append(replace(_build_stage(questions, docs, "true"), label="caption"))
    guessing = replace(
        plan.label_stage(build_control_stage("blind", questions)), control_of=questions
    )
    scored = _run_stages(
        [Evaluation(runner, plan, [guessing], destination), Evaluation(runner, plan, others)]
    )
    blind, scores = scored[guessing.label], dict[str, list[float]]()
    if "media" in scored:
        scores["media"] = list(average_by_question(scored["media"]).values())
    scores["blind"] = list(average_by_question(blind).values())
    scores["chance"] = [1 / len(doc["choices"]) for doc in docs]
    if "caption" in scored:
        scores["caption"] = list(scored["caption"].observed().observations)
    if {"media", "caption"} <= scores.keys():
        scores["gap"] = _differences(scores["media"], scores["caption"])
    guessed = find_guessable(blind)
    bounds = {"gap": _GAP_BOUNDS, "chance": stats.MEAN.bounds}  # chance is known, not estimated
    return QuestionFigures(
        scores={
            name: _estimate(values, docs, bounds.get(name, SHARE))
            for name, values in scores.items()
        },
        guessable=[
            {"id": doc["id"], "question": doc["question"], "right": guessed[doc["id"]]}
            for doc in docs
            if doc["id"] in guessed
        ],
        notes=warn_of_unparsed_guesses(blind),
    )


def reader_rows(figures: ReaderFigures) -> dict[str, object]:
    """A reader's figures as the cells of one table column."""

    def score(estimate: MeanWithError) -> Score:
        return Score(estimate["value"], estimate["stderr"], Unit.SHARE)

    of_options = {}
    if position := figures["position"]:
        excess = Unit.SHARE.format_difference(position["excess"], signed=True)
        of_options = {
            "favoured position": f"{position['letter']}, {excess}",
            "agreement across shuffles": number(figures["shuffle_agreement"], Unit.SHARE),
        }
    return {f"accuracy, {n} captions": score(e) for n, e in figures["accuracy"].items()} | {
        "gain over the better control": score(figures["gain"]),
        "cannot-answer on an empty caption": number(figures["cannot_answer_on_empty"], Unit.SHARE),
        **of_options,
        **{name: number(passed, Unit.SHARE) for name, passed in figures["tests"].items()},
        "unparsed": number(figures["unparsed"], Unit.SHARE),
        "unfinished": number(figures["unfinished"], Unit.SHARE),
        "questions a second": number(figures["questions_per_second"], Unit.AMOUNT),
    }
