"""Puts the replies of an earlier stage into the documents of the stage that reads them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter

from more_itertools import map_reduce

from tellback.captions.earlier import EarlierStage, load_earlier
from tellback.captions.row_captions import assign_row_captions
from tellback.models.reply import Reply
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.results.samples import check_coverage
from tellback.results.scored import Scored
from tellback.stage import Stage
from tellback.tasks.control_tasks import parse_word_limit
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import (
    Doc,
    Documents,
    Sample,
    digest_questions,
    get_caption_id,
    get_unit_id,
)
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError, RunError, excerpt
from tellback.utils.files import digest
from tellback.utils.identity import Content
from tellback.utils.words import NULL_WORDS, truncate_to_words

_PLACEHOLDER = "A photograph."
_CARRIED_INPUTS = ("caption", "caption_id", "described")


def with_earlier_replies(
    stage: Stage, earlier: EarlierStage, *, allow_missing: bool = False
) -> Stage:
    """Returns the stage with documents that hold the earlier replies, or are derived from them."""
    task, data = stage.task, stage.original_documents
    assert task.earlier
    are_captions, ordered = task.earlier is task.captioning, _order_like_earlier(stage, earlier)
    sampled = replace(stage, documents=ordered)
    questions: Sequence[Doc] = sampled.docs
    samples = earlier.samples
    if are_captions:
        questions, samples = assign_row_captions(questions, data, samples)
    key, by_key = _match_samples(data, samples, are_captions=are_captions)
    needed, notes = list(dict.fromkeys(map(key, questions))), list[Note]()
    is_sample = any(note.is_of_a_sample for note in earlier.notes)
    if not task.earlier.has_varying_items:  # such a stage has already counted what it left out
        notes = check_coverage(
            needed,
            by_key,
            earlier.source,
            what="caption" if are_captions else f"reply of {task.earlier.name}",
            allow_missing=allow_missing or stage.options.allow_missing,
            remedy="give the --limit and any sample_seed that their run had, " if is_sample else "",
        )
        if is_sample and not sampled.count:  # the earlier stage's note explains the gaps
            notes = []
        if key is get_caption_id and not (are_captions or task.config.get("documents_from")):
            _refuse_unpaired(task, data, by_key)
    inputs = {name: _build_inputs(by_key[name], are_captions) for name in needed if name in by_key}
    if are_captions:
        notes += _warn_of_blank_captions(inputs, earlier.unfinished)
        if limit := parse_word_limit(task.control):
            for entry in inputs.values():
                entry["caption"] = truncate_to_words(entry["caption"], limit)
    docs = [d | {"inputs": _merge_inputs(d, inputs[key(d)])} for d in questions if key(d) in inputs]
    carried = [note for note in earlier.notes if not (sampled.count and note.is_of_a_sample)]
    documents = Documents(docs, [*data.notes, *notes, *carried])
    documents.stamp = data.stamp
    earlier_stamp = earlier.samples[0].doc.get("tellback", {}) if earlier.samples else {}
    if task.has_varying_items:
        covered = earlier_stamp.get("made_from") or sorted(inputs)
        documents.stamp = data.stamp | {"made_from": digest([digest_questions(data), covered])}
        documents = _derive_documents(task, documents, lambda doc: by_key[key(doc)])
    if withheld := earlier_stamp.get("withheld"):  # this stage builds on the replies that failed
        documents[:] = [d | {"tellback": d["tellback"] | {"withheld": withheld}} for d in documents]
    documents.order = ordered.order
    return replace(stage, documents=documents, source_documents=data, earlier=earlier.record)


def _order_like_earlier(stage: Stage, earlier: EarlierStage) -> Documents:
    """Returns the data, ordered so that a limit samples the items that the earlier stage did."""
    data, options = stage.original_documents, stage.options
    if not (earlier.record and earlier.record.limit):
        return data
    earlier_seed = earlier.record.options.get("sample_seed", 0)
    if "sample_seed" in options.model_fields_set and options.sample_seed != earlier_seed:
        return data
    taken = [get_unit_id(sample.doc) for sample in earlier.samples]
    ordered = data.with_docs(data)
    ordered.order = list(dict.fromkeys([*taken, *data.order]))
    return ordered


def with_given_captions(stage: Stage, *, allow_missing: bool = False) -> Stage:
    """Returns the stage with the replies from the file or folder in its option `captions`."""
    if (path := getattr(stage.options, "captions", None)) is None:
        raise InputError(
            f"{stage.task.name} needs captions: the replies to {stage.task.reads}. Give the output "
            "folder of that stage as the option `captions`. That is --option captions=FOLDER, or "
            """under lm_eval --metadata '{"tellback": {"captions": "FOLDER"}}'."""
        )
    data = stage.original_documents
    contents = dict.fromkeys(map(get_caption_id, data), Content()) | dict(data.contents)
    earlier = load_earlier(user_path(path), stage.task.earlier, contents, stage.options)
    return require_documents(with_earlier_replies(stage, earlier, allow_missing=allow_missing))


def with_placeholder_replies(stage: Stage, earlier: Stage) -> Stage:
    """Returns the stage with placeholder replies, so that faults show before a model loads."""
    samples = [Sample(doc, [Reply(_PLACEHOLDER)]) for doc in earlier.docs]
    covered = {doc.get("made_from", doc["id"]) for doc in earlier.docs}
    # A control's documents are already cut to the limit of the stage that it belongs to.
    is_subset = bool(earlier.control_of) or len(covered) < len(earlier.original_documents)
    source = f"The task {earlier.task.name}, which {stage.task.name} reads"
    return with_earlier_replies(stage, EarlierStage(source, samples), allow_missing=is_subset)


def score_placeholder_reply(stage: Stage) -> None:
    """Scores a placeholder reply, so that a faulty hook shows before a model loads."""
    doc = stage.docs[0]
    replies = {doc["id"]: [_PLACEHOLDER] * len(stage.task.build_prompts(doc))}
    try:
        scored = Scored(stage.task, stage.docs, replies)
        scored.docs = [doc]
        for name in stage.task.filters:
            scored.marked(name)
    except InputError:
        raise
    except Exception as error:
        cause = " ".join([f"{type(error).__name__}: {error}.", *getattr(error, "__notes__", [])])
        raise stage.task.error(
            f"its hooks fail on the trial reply {excerpt(_PLACEHOLDER)}, and they must cope with "
            f"any text. {cause}"
        ) from error


def require_documents(stage: Stage) -> Stage:
    """Returns the stage, and raises if it has no documents to ask about."""
    if stage.docs:
        return stage
    if stage.count:
        raise InputError(f"None of the {stage.unit} within --limit has a question. Raise it.")
    raise RunError(
        f"{stage.task.name} has no score, because the replies of {stage.task.reads} gave "
        "nothing to ask about. Look at them in its samples file."
    )


def _match_samples(
    docs: Sequence[Doc], samples: Sequence[Sample], *, are_captions: bool
) -> tuple[Callable[[Doc], str], dict[str, list[Sample]]]:
    """Returns a function that gives a document's key, and the earlier samples by that key. Captions
    match by image. A reader's replies match by id if the stages share ids, or else by image."""
    if are_captions:
        return get_caption_id, map_reduce(samples, lambda sample: sample.doc["id"])
    by_id = map_reduce(samples, lambda sample: sample.doc.get("made_from", sample.doc["id"]))
    if any(doc["id"] in by_id for doc in docs):
        return itemgetter("id"), by_id
    return get_caption_id, map_reduce(samples, lambda sample: get_caption_id(sample.doc))


def _refuse_unpaired(
    task: TaskDefinition, docs: Sequence[Doc], by_image: Mapping[str, Sequence[Sample]]
) -> None:
    """Raises if both stages have several documents about one image, and no ids to pair them by."""
    for image, later in map_reduce(docs, get_caption_id).items():
        if len(later) > 1 and len(earlier := by_image.get(image, ())) > 1:
            raise task.error(
                f"it and {task.reads} each have several documents about {image}, but share no id "
                f"({later[0]['id']} against {earlier[0].doc['id']}). Give documents that belong "
                "together the same id, or pair them in `documents_from`."
            )


def _build_inputs(samples: Sequence[Sample], are_captions: bool) -> Doc:
    """Returns the `inputs` that pass these earlier replies on to a document."""
    first = samples[0]
    if are_captions:
        described = {"described": [digest(first.media)]} if first.media else {}
        return {"caption": first.reply} | described
    earlier = first.doc.get("inputs", {})
    carried = {name: earlier[name] for name in _CARRIED_INPUTS if name in earlier}
    return carried | {"reply": "\n\n".join(sample.reply for sample in samples)}


def _merge_inputs(doc: Doc, inputs: Doc) -> Doc:
    """Returns the document's own `inputs`, overridden by these."""
    return doc["inputs"] | inputs if "inputs" in doc else inputs


def _warn_of_blank_captions(inputs: Mapping[str, Doc], unfinished: Collection[str]) -> list[Note]:
    """Returns notes on captions that are empty, unfinished or only a word such as "null"."""
    texts = {name: entry["caption"].strip() for name, entry in inputs.items()}
    blank, notes = [name for name, text in texts.items() if not text], []
    if empty := [name for name in blank if name not in unfinished]:
        notes.append(kinds.EMPTY_CAPTIONS(empty, total=len(texts)))
    if lost := [name for name in blank if name in unfinished]:
        notes.append(kinds.LOST_CAPTIONS(lost, total=len(texts)))
    if null := [name for name, text in texts.items() if text.lower() in NULL_WORDS]:
        notes.append(kinds.NULL_CAPTIONS(null, total=len(texts), word=texts[null[0]]))
    return notes


def _derive_documents(
    task: TaskDefinition, docs: Documents, earlier: Callable[[Doc], list[Sample]]
) -> Documents:
    """Returns the documents that the hook `documents_from` derives from the earlier replies."""
    derive = task.config.get("documents_from") or (lambda doc, _: [doc])
    derived, unused = Documents([], docs.notes), []
    derived.stamp = docs.stamp
    for doc in docs:
        try:
            new = [
                {**doc, **fields, "made_from": doc["id"]}
                | {"inputs": _merge_inputs(doc, fields.get("inputs", {}))}
                for fields in derive(doc, earlier(doc))
            ]
        except Exception as error:
            raise task.error(
                f"`documents_from` fails on the document {doc['id']} with the reply "
                f"{excerpt(earlier(doc)[0].reply)} ({type(error).__name__}: {error}). It must "
                "return a list of documents for any reply, even if that list is empty."
            ) from error
        derived += new
        if not new:
            unused.append(doc["id"])
    if unused:
        derived.notes.append(kinds.NO_DOCUMENTS(unused, total=len(docs), task=task.reads))
    return task.validate_documents(derived)
