"""The functions that the YAML files of `answers` name, and its `Benchmark`."""

from collections.abc import Mapping, Sequence
from functools import partial

from tellback.captions import media_sets, open_questions, report
from tellback.captions.question_sets import list_question_rows
from tellback.results.notes import Note, NoteKind
from tellback.results.scored import Scored
from tellback.tasks.answers import data
from tellback.tasks.answers.data import AnswersOptions
from tellback.tasks.benchmark import Benchmark, ItemView, TaskChoice
from tellback.tasks.documents import Doc, Documents
from tellback.tasks.metrics import Metric, per_every_group, share
from tellback.utils.errors import InputError
from tellback.utils.records import Row
from tellback.utils.render.tables import Table

_BY_RULE, _GRADED = "answers", "answers_graded"
_WITH_CHOICES = NoteKind(
    "with_choices",
    "{count} of {total} questions have choices and are left out[: {ids}]. The benchmark "
    "{benchmark} asks those.",
    effect="footnote",
)


def choose_tasks(choice: TaskChoice) -> list[str]:
    """Returns the tasks to run, choosing between grading by rule and by the reader model."""
    options = choice.options
    if _GRADED in choice.named:
        if options.grading == "anls" and _BY_RULE not in choice.named:
            raise InputError(f"{_GRADED} is graded by the reader. Leave out the option grading.")
        return list(choice.named)
    if choice.named and _BY_RULE not in choice.named:
        return list(choice.named)
    if options.grading:
        needs_reader = not options.marks_only_by_rule
    else:
        needs_reader = not choice.named or data.load_open_set(options).media.public is not None
    return [_GRADED if needs_reader else _BY_RULE]


def build_caption_documents(options: AnswersOptions, inputs: bool) -> Documents:
    """Builds a document for each image or clip to caption."""
    return data.load_open_set(options).media.build_caption_documents(options, inputs)


def build_question_documents(options: AnswersOptions, inputs: bool) -> Documents:
    """Builds a document for each open-ended question, with its accepted answers."""
    loaded, docs = data.load_open_set(options), []
    media, references = loaded.media, dict(loaded.media.references)
    for question in loaded.questions:
        item = media.start_document(question.item, question.id)
        docs.append(doc := open_questions.build_open_document(item, question, options))
        if reference := references.pop(question.item, ""):  # an audit takes it for a true caption
            doc["reference"] = reference
    notes = []
    if ids := loaded.with_choices:
        other = "video" if media.is_of_clips else "captionqa"
        notes.append(_WITH_CHOICES(ids, total=len(docs) + len(ids), benchmark=other))
    return media.wrap_documents(docs, notes)


def build_grading_documents(options: AnswersOptions, inputs: bool) -> Documents:
    """Builds the questions for grading. By default the reader grades all of VDC's long answers."""
    docs = build_question_documents(options, inputs)
    default = "reader" if data.load_open_set(options).media.public else "rule_then_reader"
    if (options.grading or default) != "reader":
        for doc in docs:
            doc["grading"] = "rule_then_reader"
    return docs


def build_row_documents(row: Row) -> Mapping[str, list[Doc]]:
    """Builds the question documents for the one caption that a `CaptionScorer` scores."""
    entries = enumerate(list_question_rows(row))
    questions = (
        open_questions.read_open_question(entry, "", f"caption/{index}") for index, entry in entries
    )
    options = AnswersOptions.parse({})
    return {
        _BY_RULE: [
            open_questions.build_open_document({"groups": {}}, q, options) for q in questions
        ]
    }


def build_metrics(docs: Sequence[Doc]) -> list[Metric]:
    """Builds accuracy, overall and by group, and the abstention and unparsed rates."""
    accuracy = share("acc")
    return [
        accuracy,
        share("cannot", higher_is_better=False),
        share("unparsed", higher_is_better=False),
        *per_every_group([accuracy], docs),
    ]


def build_notes(scored: Scored) -> list[Note]:
    """Returns notes on the protocol, and on answers that the rule could not match."""
    unmatched = open_questions.note_unmatched_answers(scored, _GRADED)
    return media_sets.build_protocol_notes(scored) + unmatched


def build_tables(scored: Scored) -> list[Table]:
    """Builds a table of accuracy and abstention rate for each labelled group."""
    return [
        scored.group_table(group, ["acc", "cannot"])
        for group in media_sets.list_labelled_groups(scored)
    ]


BENCHMARK = Benchmark(
    name="answers",
    tasks=[_BY_RULE, _GRADED],
    choose_tasks=choose_tasks,
    keeps_splits_apart=True,
    tables=build_tables,
    remarks=build_notes,
    export=None,  # it has no leaderboard
    figures=report.build_figures,
    domains=["category"],
    items=ItemView(
        truth=lambda doc: " or ".join(doc["accepted"]),
        verdict=partial(report.classify_outcome, right="acc"),
    ),
    must_match=media_sets.MUST_MATCH,
    row_documents=build_row_documents,
    recognises=lambda name: AnswersOptions.match_public_set(name) is not None,
    set_name=media_sets.get_public_set_name,
)
