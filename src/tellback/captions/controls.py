"""A caption score's controls: their stages, and the hooks of blind.yml and direct.yml."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from more_itertools import map_reduce, padded

from tellback.captions import mcqa
from tellback.captions.chain import with_given_captions, with_placeholder_replies
from tellback.captions.option_order import depends_on_order
from tellback.results import kinds
from tellback.results.controls import Baseline
from tellback.results.notes import Note
from tellback.results.scored import Scored
from tellback.stage import Stage
from tellback.tasks.control_tasks import (
    derive_control_task,
    list_requested_controls,
    parse_word_limit,
)
from tellback.tasks.definition import CONTROLS, TaskDefinition, reading
from tellback.tasks.documents import Doc, get_caption_id
from tellback.tasks.metrics import Metric, Outcome, share
from tellback.tasks.options import Options
from tellback.utils.errors import InputError
from tellback.utils.render.tables import Table

SHUFFLES = 3
_CACHE_NAMES = {"blind": "blind", "direct": "look"}
_ROW_LABELS = {
    "blind": "blind: the reader guesses, with no caption",
    "caption": "the reader answers from the caption",
    "direct": "direct: the model answers from the media",
}


def reorder_options(doc: Doc, turn: int, *, abstention: bool | None = None) -> Doc:
    """Shuffles a document's options. `abstention` adds or removes the cannot-answer option.

    Each turn moves the right answer on by one place, so a reader that always gives the same
    letter is not right twice. Options that refer to each other stay where they were written.
    """
    if mcqa.has_original_option_order(doc) and depends_on_order(doc["question"], doc["options"]):
        return doc if abstention is None else _set_abstention(doc, abstention=abstention)
    answer = doc["options"][ascii_uppercase.index(doc["target"])]
    others = list(doc["options"])
    others.remove(answer)
    if abstention is not None:
        others = [option for option in others if not mcqa.is_cannot_answer(option)]
    if abstention:
        others.append(mcqa.CANNOT_ANSWER)
    random.Random(f"{doc['id']} {turn}").shuffle(others)
    place = (ascii_uppercase.index(doc["target"]) + turn) % (len(others) + 1)
    others.insert(place, answer)
    return doc | {"options": others, "target": ascii_uppercase[place]}


def _set_abstention(doc: Doc, *, abstention: bool) -> Doc:
    """Adds or removes a final cannot-answer option, and leaves the others' letters as they are."""
    options = list(doc["options"])
    is_last_right = doc["target"] == ascii_uppercase[len(options) - 1]
    if mcqa.is_cannot_answer(options[-1]) and not is_last_right:
        options.pop()
    return doc | {"options": [*options, mcqa.CANNOT_ANSWER] if abstention else options}


def attach_captions(docs: Sequence[Doc], captions: Mapping[str, str] | None) -> list[Doc]:
    """Returns the documents with these captions, or with empty ones if none are given."""
    return [
        d | {"inputs": {"caption": captions[get_caption_id(d)] if captions else ""}} for d in docs
    ]


def attach_media(docs: Iterable[Doc], items: Iterable[Doc]) -> list[Doc]:
    """Gives each document the inputs that show its image or clip to the captioner."""
    inputs = {item["id"]: item["inputs"] for item in items}
    return [doc | {"inputs": inputs[get_caption_id(doc)]} for doc in docs]


def build_blind_documents(questions: Sequence[Doc], _: Sequence[Doc]) -> list[Doc]:
    """Returns each question in several option orders, without a caption."""
    turns = [
        reorder_options(doc, turn, abstention=False)
        | {"id": f"{doc['id']}#{turn}", "request_id": doc["id"]}
        for doc in questions
        for turn in range(SHUFFLES)
    ]
    return attach_captions(turns, None)


def build_direct_documents(questions: Sequence[Doc], items: Sequence[Doc]) -> list[Doc]:
    """Returns each question with its image or clip in place of a caption."""
    docs = (reorder_options(d, 0, abstention=False) | {"request_id": d["id"]} for d in questions)
    return attach_media(docs, items)


@reading
def parse_letter(reply: str, doc: Doc) -> str | None:
    return mcqa.read_letter(reply, doc)


def score_letter(doc: Doc, letters: Sequence[str | None]) -> Outcome:
    """Scores the parsed option letter of a multiple-choice reply against the target."""
    picked = mcqa.get_option_text(doc, letters[0])
    is_right = letters[0] == doc["target"]
    return {"acc": int(is_right), "unparsed": int(picked is None), "picked": picked}


def build_metrics(_: Sequence[Doc]) -> list[Metric]:
    """Returns a multiple-choice control's metrics: accuracy and the share of unparsed replies."""
    return [share("acc"), share("unparsed", higher_is_better=False)]


def refuse_controls(task: TaskDefinition, options: Options, command: str) -> None:
    """Raises if the options ask for a control, such as `blind`, which `command` cannot run."""
    if names := list_requested_controls(task, dict(options)):
        option = names[0] if names[0] in CONTROLS else "word_limits"
        raise InputError(
            f"The option {option} puts further questions to a model, which {command} cannot do. "
            "Use `tellback run` for it, or leave it out."
        )


def build_control_stage(name: str, questions: Stage, captioning: Stage | None = None) -> Stage:
    """Builds a control that asks the questions without a caption (`blind`), or with the images
    or clips of `captioning` in its place (`direct`)."""
    task, items = derive_control_task(questions.task, name), captioning.docs if captioning else []
    if build_documents := task.config.get("control_documents"):
        if questions.docs and not mcqa.is_multiple_choice(doc := questions.docs[0]):
            raise questions.task.error(
                f"the control {name} needs documents with a `question`, its `options`, and the "
                f"right option's letter as the `target`, which {doc['id']} lacks."
            )
        docs = build_documents(questions.docs, items)
    elif task.is_for_reader:
        docs = attach_captions(questions.docs, None)
    else:
        docs = attach_media(questions.docs, items)
    stage = questions.with_documents(task, docs, _CACHE_NAMES[name])
    if task.is_for_reader:
        return stage
    budget = captioning.decoding.max_think_toks if captioning else None
    decoding = task.build_decoding(stage.options, {}).with_changes(max_think_toks=budget)
    return replace(stage, decoding=decoding)


def build_chained_control(name: str, stage: Stage, earlier: Stage | None) -> Stage:
    """Builds the stage of a control that reads `earlier`, or else the given captions. It shares the
    cache of `stage`, so a request that the control does not change is not sent again."""
    task, data = derive_control_task(stage.task, name), stage.original_documents
    documents = task.validate_documents(data.with_docs(map(dict, data)))
    control = replace(
        stage, task=task, source_documents=documents, name=stage.cache_name, race=None
    )
    if earlier and not parse_word_limit(task.control):
        control = replace(control, options=earlier.options)
    if earlier is None:
        return with_given_captions(control)
    return replace(with_placeholder_replies(control, earlier), reads=earlier.label)


def find_guessable(blind: Scored) -> dict[str, int]:
    """Returns the guessable questions, each with its number of right blind guesses. Two of three
    must be right, or all three with only two options, where chance gets two half of the time."""
    by_question = map_reduce(blind.marked(), lambda pair: pair[0]["request_id"])
    guessable = {}
    for name, turns in by_question.items():
        right, doc = sum(outcome["acc"] for _, outcome in turns), turns[0][0]
        if right >= (2 if len(doc["options"]) > 2 else SHUFFLES):
            guessable[name] = right
    return guessable


def warn_of_unparsed_guesses(blind: Scored) -> list[Note]:
    """Returns a note if over half of the reader's answers without a caption are unparsed."""
    unparsed = sum(outcome["unparsed"] for _, outcome in blind.marked())
    note = kinds.BLIND_UNREAD(count=unparsed, total=len(blind.docs))
    return [note] if 2 * unparsed > len(blind.docs) else []


def build_controls_table(scored: Scored, controls: Sequence[Baseline]) -> list[Table]:
    """Returns a table of a caption score, its controls and their differences, if it has any."""
    caption = scored.observed()
    observed = {c.label: c.observed for c in controls if c.observed and not c.is_separate_task}
    if not observed:
        return []
    limits = {c.label: f"the caption is cut to {c.label}" for c in controls if c.word_limit}
    rows: list[list[Any]] = []
    for name, source in {"blind": _ROW_LABELS["blind"], **limits, **_ROW_LABELS}.items():
        if name == "caption":
            values = [caption.estimate.value, caption.estimate.stderr]
        elif name in observed:
            estimate, gap = observed[name].estimate, observed[name].compute_difference(caption)
            values = [estimate.value, estimate.stderr, gap.value, gap.stderr]
        else:
            continue
        cells = [scored.format_cell(scored.metric.name, value) for value in values]
        rows.append([source, *padded(cells, "", 4)])
    title = "The caption between its floor and its ceiling"
    if len(limits) == len(observed):
        title = "Shorter captions"
    columns = ["source", scored.metric.name, "stderr", "minus the caption", "its stderr"]
    return [Table(title=title, columns=columns, rows=rows)]
