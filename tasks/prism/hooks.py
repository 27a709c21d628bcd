"""The hooks of `prism`, in which a reader answers any question set from captions."""

from collections.abc import Sequence
from functools import partial

from tellback.captions import marking, mcqa, media_sets, open_questions, report
from tellback.captions.controls import score_letter
from tellback.tasks.benchmark import Benchmark, ItemView, TaskChoice
from tellback.tasks.definition import reading
from tellback.tasks.documents import Doc, Documents
from tellback.tasks.metrics import Metric, Outcome, per_every_group, share
from tellback.tasks.prism.data import PrismOptions, load_set
from tellback.utils.errors import InputError

_BY_RULE, _GRADED = "prism", "prism_graded"


def choose_tasks(choice: TaskChoice) -> Sequence[str]:
    """Chooses `prism_graded` if the reader may have to grade open answers, or else `prism`."""
    options = choice.options
    if _GRADED in choice.named and options.marks_only_by_rule:
        raise InputError(f"{_GRADED} is graded by the reader. Leave out the option grading.")
    if choice.named:
        return choice.named
    has_open = any(not doc["options"] for doc in load_set(options).docs)
    return [_GRADED if has_open and not options.marks_only_by_rule else _BY_RULE]


def describe_protocol(_: Sequence[Doc]) -> str:
    return "tellback's prompts"


def build_caption_documents(options: PrismOptions, inputs: bool) -> Documents:
    return load_set(options).media.build_caption_documents(options, inputs)


def build_question_documents(options: PrismOptions, inputs: bool) -> Documents:
    loaded = load_set(options)
    return loaded.media.wrap_documents(map(dict, loaded.docs), loaded.notes)


def build_grading_documents(options: PrismOptions, inputs: bool) -> Documents:
    """Builds the documents of the grading stage. By default, the reader grades only the open
    answers that string and number matching cannot decide."""
    docs = build_question_documents(options, inputs)
    for doc in docs:
        if doc["options"]:  # the grading prompt is never sent for these, but is logged
            doc["accepted"] = [mcqa.get_option_text(doc, doc["target"])]
        elif options.grading != "reader":
            doc["grading"] = "rule_then_reader"
    return docs


@reading
def parse_reply(reply: str, doc: Doc) -> str | None:
    """Returns the letter that a reply picks, or its bare answer to an open question."""
    if doc["options"]:
        return mcqa.read_letter(reply, doc, doc["question"])
    return marking.extract_answer(reply)


def score_by_rule(doc: Doc, readings: Sequence[str | None]) -> Outcome:
    if doc["options"]:
        return score_letter(doc, readings)
    return _without_abstention(open_questions.score_by_rule(doc, readings))


def grade_without_reader(doc: Doc) -> str | None:
    """Returns the grade of a choice, or of an open answer that the rule can decide."""
    if not doc.get("options"):  # the documents that test the grader have no options
        return open_questions.grade_without_reader(doc)
    if "reply" not in doc.get("inputs", {}):
        return None
    return marking.CORRECT if _score_choice(doc)["acc"] else marking.INCORRECT


def score_by_grade(doc: Doc, grades: Sequence[str | None]) -> Outcome:
    if doc.get("options") and "reply" in doc.get("inputs", {}):
        return _score_choice(doc)
    return _without_abstention(open_questions.score_by_grade(doc, grades))


def _score_choice(doc: Doc) -> Outcome:
    """Scores the earlier stage's reply to a multiple-choice question."""
    return score_letter(doc, [mcqa.read_letter(doc["inputs"]["reply"], doc, doc["question"])])


def _without_abstention(outcome: Outcome) -> Outcome:
    """Drops `cannot`. The reader is told to guess, so "unknown" is only a wrong answer."""
    return {name: value for name, value in outcome.items() if name != "cannot"}


def build_metrics(docs: Sequence[Doc]) -> list[Metric]:
    accuracy = share("acc")
    return [accuracy, share("unparsed", higher_is_better=False), *per_every_group([accuracy], docs)]


def format_question(doc: Doc) -> str:
    return f"{doc['question']}\n{mcqa.format_lettered_options(doc['options'])}".strip()


def get_right_answer(doc: Doc) -> str:
    if doc["options"]:
        return str(mcqa.get_option_text(doc, doc["target"]))
    return " or ".join(doc["accepted"])


BENCHMARK = Benchmark(
    name="prism",
    tasks=[_BY_RULE, _GRADED],
    choose_tasks=choose_tasks,
    keeps_splits_apart=True,
    remarks=partial(open_questions.note_unmatched_answers, graded_task=_GRADED),
    export=None,  # it has no leaderboard
    figures=report.build_figures,
    domains=["split"],
    items=ItemView(
        question=format_question,
        truth=get_right_answer,
        target=get_right_answer,
        verdict=partial(report.classify_outcome, right="acc"),
    ),
    must_match=media_sets.MUST_MATCH,
)
