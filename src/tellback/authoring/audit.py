"""Measures whether a reader is reliable, and which questions can be guessed without a caption."""

from collections import Counter
from collections.abc import Iterator, Sequence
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
from tellback.results.unfinished import MAX_UNFINISHED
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
from tellback.utils.render.tables import Table
from tellback.utils.stats import intervals
from tellback.utils.stats.intervals import SIGNIFICANCE_LEVEL, Spread

MIN_GAIN = 0.2
MIN_AGREEMENT = 0.7
MAX_UNPARSED = 0.1
MAX_POSITION_EXCESS = 0.2
MIN_ABSTENTION = 0.5
MIN_PASS_RATE = 0.7  # of a benchmark's own test
_CAPTION_KINDS = ("true", "empty", "swapped")
_GAP_BOUNDS = (-1.0, 1.0)  # of a difference between two shares


class MeanWithError(TypedDict):
    value: float
    stderr: float | None


class PositionBias(TypedDict):
    letter: str
    excess: float


class ReaderFigures(TypedDict):
    reader: str
    accuracy: dict[str, MeanWithError]
    gain: MeanWithError
    cannot_answer_on_empty: float
    position: PositionBias | None  # these two are None for questions without options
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
    """The stages that a run would give its reader."""

    plan: Plan
    questions: Stage  # with true captions
    grading: Stage | None  # where the reader grades its own answers
    tests: Sequence[tuple[ReaderTest, Stage]]


@dataclass(frozen=True)
class Answers:
    """A reader's answers under one condition."""

    docs: Sequence[Doc]
    parsed: Sequence[str | None]  # letters, where the questions have options
    correct: Sequence[float]
    picked: Sequence[str | None]  # the chosen option's text, which a shuffle does not change
    abstained: Sequence[bool]  # only for the questions that allow abstaining

    @classmethod
    def from_scored(cls, scored: Scored) -> Self:
        """Extracts each question's parsed answer, pick and correctness, and the abstentions."""
        docs, parsed = scored.docs, [answer for (answer,) in scored.readings()]
        has_grades = scored.task.earlier is not scored.task.captioning
        if has_grades or not all(map(is_multiple_choice, docs)):
            outcomes = [outcome for _, outcome in scored.marked()]
            correct = [scored.metric.observe(*pair) or 0.0 for pair in scored.marked()]
            picked = [outcome["picked"] for outcome in outcomes]
            fully_parsed = [
                None if outcome.get("partly_read") else answer
                for outcome, answer in zip(outcomes, parsed, strict=True)
            ]
            abstained = [bool(outcome["cannot"]) for outcome in outcomes if "cannot" in outcome]
            return cls(docs, fully_parsed, correct, picked, abstained)
        correct = [float(letter == doc["target"]) for doc, letter in zip(docs, parsed, strict=True)]
        picked = list(map(get_option_text, docs, parsed))
        may_abstain = (any(map(is_cannot_answer, doc["options"])) for doc in docs)
        abstained = list(compress(map(is_cannot_answer, picked), may_abstain))
        return cls(docs, parsed, correct, picked, abstained)


def _average(values: Sequence[float]) -> float:
    """Returns the mean, or 0 if there are no values."""
    return stats.mean(values) or 0.0


def _estimate_mean(
    values: Sequence[float], docs: Sequence[Doc], bounds: tuple[float, float] = SHARE
) -> MeanWithError:
    """Returns the mean of one value for each document, with its clustered standard error."""
    clusters = [doc["cluster"] for doc in docs]
    estimate = intervals.estimate_with_interval(stats.MEAN, values, clusters, bounds)
    return {"value": _average(values), "stderr": estimate.stderr}


def _subtract(first: Sequence[float], second: Sequence[float]) -> list[float]:
    return [a - b for a, b in zip(first, second, strict=True)]


def _compare_picks(answers: Sequence[Answers]) -> list[bool]:
    """Returns, for each question, whether all the sets of answers picked the same option."""
    by_question = zip(*(each.picked for each in answers), strict=True)
    return [None not in picks and len(set(picks)) == 1 for picks in by_question]


def _measure_shuffle_agreement(shuffles: Sequence[Answers]) -> float:
    """Returns the share of picks that survive shuffling, among the questions whose options move."""
    pairs = zip(shuffles[0].docs, shuffles[1].docs, strict=True)
    is_moved = [first["options"] != second["options"] for first, second in pairs]
    agrees = _compare_picks(shuffles)
    return _average(list(compress(agrees, is_moved)) or agrees)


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


def _build_conditions(docs: Sequence[Doc]) -> dict[str, Sequence[Doc]]:
    """Returns the questions with true, empty and swapped captions, and with shuffled options."""
    captions = collect_input_captions(docs)
    texts = list(captions.values())
    conditions: dict[str, Sequence[Doc]] = {
        "true": list(docs),
        "empty": attach_captions(docs, None),
        "swapped": attach_captions(docs, dict(zip(captions, texts[1:] + texts[:1], strict=True))),
    }
    if all(map(is_multiple_choice, docs)):
        for turn in range(1, SHUFFLES):
            conditions[f"shuffle{turn}"] = [reorder_options(doc, turn) for doc in docs]
        if not any(is_cannot_answer(option) for doc in docs for option in doc["options"]):
            with_abstention = [reorder_options(doc, 0, abstention=True) for doc in docs]
            conditions["abstaining"] = attach_captions(with_abstention, None)
    return conditions


def audit_reader(work: ReaderWork, runner: StageRunner) -> tuple[ReaderFigures, Answers]:
    """Runs a reader under each condition. Returns its figures, and its answers to true captions."""
    docs, grading = work.questions.docs, work.grading
    conditions = _build_conditions(docs)
    stages = [_build_stage(work.questions, each, name) for name, each in conditions.items()]
    if grading:
        for name in conditions:
            grades = _build_stage(grading, grading.docs, f"{name}_grades")
            stages.append(replace(grades, reads=name))
    for test, stage in work.tests:
        stages.append(replace(_build_stage(stage, test.docs, stage.task.name), label=test.name))
    stages = [replace(stage, tests_reader=True) for stage in stages]
    scored = _run_stages([Evaluation(runner, work.plan, stages)])

    suffix = "_grades" if grading else ""
    answers = {name: Answers.from_scored(scored[name + suffix]) for name in conditions}
    shuffles = [answers[name] for name in answers if name == "true" or name.startswith("shuffle")]
    better_control = max(answers["empty"].correct, answers["swapped"].correct, key=sum)
    gains = _subtract(answers["true"].correct, better_control)
    has_options, usage = all(map(is_multiple_choice, docs)), scored["true"].usage
    figures: ReaderFigures = {
        "reader": runner.models["reader"].spec.name,
        "accuracy": {name: _estimate_mean(answers[name].correct, docs) for name in _CAPTION_KINDS},
        "gain": _estimate_mean(gains, docs, _GAP_BOUNDS),
        "cannot_answer_on_empty": _average(answers.get("abstaining", answers["empty"]).abstained),
        "position": _measure_position_bias(shuffles) if has_options else None,
        "shuffle_agreement": _measure_shuffle_agreement(shuffles) if has_options else None,
        "unparsed": _average([answer is None for each in shuffles for answer in each.parsed]),
        "unfinished": len(scored["true"].unfinished.by_id) / len(docs),
        "tests": {test.name: test.measure(scored[test.name]) for test, _ in work.tests},
        "questions_per_second": usage.sent / usage.seconds if usage and usage.sent else None,
        "fit": False,
        "verdict": "",
    }
    faults = list(_list_faults(figures, gains, work))
    figures["fit"], figures["verdict"] = not faults, _format_verdict(figures, faults)
    return figures, answers["true"]


def _measure_position_bias(answers: Sequence[Answers]) -> PositionBias:
    """Returns the letter that the reader favours most, and its excess: the share of answers that
    pick it, minus the share of questions for which it is right."""
    picked = Counter(letter for part in answers for letter in part.parsed)
    right = Counter(doc["target"] for part in answers for doc in part.docs)
    letter = max(ascii_uppercase, key=lambda letter: picked[letter] - right[letter])
    return {"letter": letter, "excess": (picked[letter] - right[letter]) / right.total()}


def _list_faults(figures: ReaderFigures, gains: Sequence[float], work: ReaderWork) -> Iterator[str]:
    """Yields each reason why the reader is unfit. `gains` has each question's gain in accuracy."""
    if (unfinished := figures["unfinished"]) > MAX_UNFINISHED:
        yield (
            f"{unfinished:.0%} of its replies are unfinished or refused (more room may help: "
            "max_gen_toks or max_think_toks in --reader_gen_kwargs)"
        )
        return  # unfinished replies explain any other fault
    clusters = [doc["cluster"] for doc in work.questions.docs]
    items, margin = len(set(clusters)), float("inf")  # on one item, any gain could be chance
    if items > 1:
        spread = Spread.from_stderr(stats.mean_stderr(gains, clusters) or 0.0, clusters)
        margin = spread.margin(2 * SIGNIFICANCE_LEVEL)  # one-sided
    if (gain := figures["gain"]["value"]) < MIN_GAIN:
        yield f"true captions gain only {100 * gain:.1f} points of accuracy"
    elif gain <= margin:
        yield f"on {items} item(s) its gain could be chance"
    if (agreement := figures["shuffle_agreement"]) is not None and agreement < MIN_AGREEMENT:
        yield f"only {agreement:.0%} of its picks survive reshuffling"
    if (position := figures["position"]) and position["excess"] > MAX_POSITION_EXCESS:
        points = 100 * position["excess"]
        yield f"it picks {position['letter']} {points:.0f} points more often than that is right"
    if figures["unparsed"] > MAX_UNPARSED:
        yield f"{figures['unparsed']:.0%} of its replies are unparsed"
    for test, _ in work.tests:
        if (passed := figures["tests"][test.name]) is not None and passed < MIN_PASS_RATE:
            yield test.describe_fault(passed)


def _format_verdict(figures: ReaderFigures, faults: Sequence[str]) -> str:
    """Returns the sentence that calls a reader model fit or unfit, with the evidence."""
    reader, gain = figures["reader"], figures["gain"]["value"]
    if faults:
        return f"{reader} is unfit: {'; '.join(faults)}."
    verdict = f"{reader} is fit: true captions gain {100 * gain:.1f} points over the better control"
    if (agreement := figures["shuffle_agreement"]) is not None:
        verdict += f", and {agreement:.0%} of picks survive reshuffling"
    if (abstained := figures["cannot_answer_on_empty"]) < MIN_ABSTENTION:
        verdict += f". It is lenient, though: it abstains on only {abstained:.0%} of empty captions"
    return f"{verdict}."


def compare_readers(audits: Sequence[tuple[ReaderFigures, Answers]]) -> ReaderComparison:
    """Measures how often readers agree, and which scores higher with empty or swapped captions."""
    unearned = [
        _average([figures["accuracy"][name]["value"] for name in ("empty", "swapped")])
        for figures, _ in audits
    ]
    lenient = audits[unearned.index(max(unearned))][0]["reader"]
    return {
        "agreement": _average(_compare_picks([answers for _, answers in audits])),
        "unearned_credit": unearned,
        "more_lenient": lenient if len(set(unearned)) > 1 else None,
    }


def audit_questions(
    plan: Plan, runner: StageRunner, media_stage: Stage | None, destination: Destination | None
) -> QuestionFigures:
    """Finds which of the plan's questions the reader can guess without a caption, and saves that
    blind score to any `destination`. Also scores any captions, a vision model's answers from
    the images or clips of any `media_stage`, and the gap between those two."""
    (questions,) = plan.stages
    docs, others = questions.docs, []
    if media_stage:
        direct = build_control_stage("direct", questions, media_stage)
        others.append(replace(direct, label="media"))
    if "inputs" in docs[0]:
        others.append(replace(_build_stage(questions, docs, "true"), label="caption"))
    guessing = plan.label_stage(build_control_stage("blind", questions))
    guessing = replace(guessing, control_of=questions)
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
        scores["gap"] = _subtract(scores["media"], scores["caption"])
    guessed = find_guessable(blind)
    bounds = {"gap": _GAP_BOUNDS, "chance": stats.MEAN.bounds}  # chance is known, not estimated
    return QuestionFigures(
        scores={
            name: _estimate_mean(values, docs, bounds.get(name, SHARE))
            for name, values in scores.items()
        },
        guessable=[
            {"id": doc["id"], "question": doc["question"], "right": guessed[doc["id"]]}
            for doc in docs
            if doc["id"] in guessed
        ],
        notes=warn_of_unparsed_guesses(blind),
    )


def build_reader_table(readers: Sequence[ReaderFigures], questions: int) -> Table:
    """Builds the table of a reader audit, with a column for each reader."""
    columns = [_build_column(figures) for figures in readers]
    return Table(
        title=f"Reader audit on {questions} questions",
        columns=["measure", *(figures["reader"] for figures in readers)],
        rows=[[name, *(column[name] for column in columns)] for name in columns[0]],
    )


def _build_column(figures: ReaderFigures) -> dict[str, object]:
    """Returns a reader's table cells by the name of their row."""
    means = {f"accuracy, {kind} captions": mean for kind, mean in figures["accuracy"].items()}
    means["gain over the better control"] = figures["gain"]
    cells: dict[str, object] = {
        name: Score(mean["value"], mean["stderr"], Unit.SHARE) for name, mean in means.items()
    }
    abstained = figures["cannot_answer_on_empty"]
    cells["cannot-answer on an empty caption"] = number(abstained, Unit.SHARE)
    if position := figures["position"]:
        excess = Unit.SHARE.format_difference(position["excess"], signed=True)
        cells["favoured position"] = f"{position['letter']}, {excess}"
        cells["agreement across shuffles"] = number(figures["shuffle_agreement"], Unit.SHARE)
    return cells | {
        **{name: number(passed, Unit.SHARE) for name, passed in figures["tests"].items()},
        "unparsed": number(figures["unparsed"], Unit.SHARE),
        "unfinished": number(figures["unfinished"], Unit.SHARE),
        "questions a second": number(figures["questions_per_second"], Unit.AMOUNT),
    }
