"""A set of multiple-choice and open questions, from a VLMEvalKit TSV or the user's own sheet."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tellback.captions import mcqa, question_sets
from tellback.captions.media_sets import MediaOptions, MediaSet
from tellback.captions.open_questions import GradingOptions, build_open_document, read_open_question
from tellback.results.notes import Note, NoteKind
from tellback.tasks.documents import Doc
from tellback.utils.errors import InputError, unknown_name_error
from tellback.utils.records import Row, read_rows

_POOLED = NoteKind(
    "pooled_splits", "The overall score pools the splits {splits}.", effect="footnote"
)
_UNANSWERED = NoteKind(
    "unanswered_split", "The split {split} has no answers, and is left out.", effect="footnote"
)


class PrismOptions(MediaOptions, GradingOptions):
    split: str | None = None
    split_column: str | None = None
    no_data_message = (
        "The benchmark prism needs questions. Give the option `data` (--data): a VLMEvalKit TSV, "
        "or your own file with the columns image, question and answer, and any choices."
    )


@dataclass(frozen=True)
class MixedSet:
    media: MediaSet
    docs: Sequence[Doc]  # only a multiple-choice question has any `options`
    notes: Sequence[Note]


@dataclass(frozen=True)
class _Entry:
    """A question that has not been parsed yet, since its split may not be wanted."""

    item: str
    id: str
    split: str
    row: Row


def load_set(options: PrismOptions) -> MixedSet:
    return options.load_once("questions", lambda: _read_set(options))


def _read_set(options: PrismOptions) -> MixedSet:
    """Reads every row's image, since a row may refer to one of another split, and then parses the
    questions of the chosen splits."""
    media, entries = MediaSet(), []
    rows = read_rows(options.fetch_data_files()[0], question_sets.HEADER, options=options)
    for item, row_id, row in media.add_rows(rows, "questions", options):
        for question in question_sets.list_question_rows(row):
            split = question.label("split", row.label("split", ""))
            entries.append(_Entry(item.id, item.allocate_question_id(row_id), split, question))
    entries, notes = _select_splits(entries, options)
    with_choices = [entry for entry in entries if question_sets.has_choices(entry.row)]
    parsed = (question_sets.read_question(e.row, e.item, 0, e.id) for e in with_choices)
    choices = {q.id: q for q in question_sets.resolve_answer_letters(list(parsed))}
    if choices:
        notes += mcqa.build_question_notes(list(choices.values()), (), options.data)
    docs, has_splits = [], len({entry.split for entry in entries}) > 1
    for entry in entries:
        if entry.id in choices and not choices[entry.id].is_usable:
            continue
        doc = _build_document(entry, media, choices.get(entry.id), options)
        if has_splits:
            doc["groups"]["split"] = entry.split or "none"
        media.domains.setdefault(entry.item, doc["groups"]["category"])
        docs.append(doc)
    asked_about = {entry.item for entry in entries}
    media.items = {name: item for name, item in media.items.items() if name in asked_about}
    return MixedSet(media, docs, notes)


def _select_splits(entries: list[_Entry], options: PrismOptions) -> tuple[list[_Entry], list[Note]]:
    """Returns the questions of the chosen split, or else of every split that has answers."""
    counts = Counter(entry.split for entry in entries)
    answered = {entry.split for entry in entries if entry.row.find_filled("answer", "answers")}
    if options.split not in (None, "all"):
        if list(counts) == [""]:
            raise entries[0].row.columns.build_error("split", advice="Leave out --split.")
        if options.split not in counts:
            raise unknown_name_error(f"split of {options.data}:", options.split, [*counts, "all"])
        if answered and options.split not in answered:
            raise InputError(
                f"{options.data}: the split {options.split} has no answers, so it cannot be "
                f"scored. These splits have answers: {', '.join(sorted(answered))}."
            )
        return [entry for entry in entries if entry.split == options.split], []
    kept = [split for split in counts if split in answered or not answered]
    notes = [_UNANSWERED(split=split or "none") for split in counts if split not in kept]
    if len(kept) > 1:
        sizes = (f"{split or 'none'} ({counts[split]:,} questions)" for split in kept)
        notes.append(_POOLED(splits=" and ".join(sizes)))
    return [entry for entry in entries if entry.split in kept], notes


def _build_document(
    entry: _Entry, media: MediaSet, question: mcqa.Question | None, options: PrismOptions
) -> Doc:
    """Builds a question's document. A multiple-choice question keeps its order of options."""
    row, item = entry.row, media.start_document(entry.item, entry.id)
    if row.has("l2_category"):
        item["groups"]["l2_category"] = row.label("l2_category")
    if question is None:
        doc = build_open_document(item, read_open_question(row, entry.item, entry.id), options)
        return doc | {"options": []}
    question = replace(question, text=question_sets.read_question_text(row))
    doc = mcqa.build_question_document(question, None, abstention=False)
    groups = {"category": question.category or "none", **item["groups"]}
    return doc | item | {"groups": groups, "target": doc["target"]}
