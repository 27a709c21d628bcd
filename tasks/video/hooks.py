"""The functions that the video tasks' YAML files name, and their `Benchmark`."""

import random
from collections.abc import Iterator, Sequence

from more_itertools import map_reduce

from tellback.captions import mcqa, media_sets, report
from tellback.captions.media_items import MediaItem, collect_contents, note_shared_media
from tellback.results.notes import Note, NoteKind
from tellback.results.scored import Scored
from tellback.tasks.benchmark import Benchmark
from tellback.tasks.documents import Doc, Documents, get_caption_id
from tellback.tasks.metrics import SHARE, Metric, Outcome, per_every_group, share
from tellback.tasks.video import data, public_sets
from tellback.utils.render.tables import Table
from tellback.utils.stats import RATIO, Estimator

_DISAGREEMENTS_SHOWN = 5
_FROM_CAPTIONS = "{set}'s questions were answered from captions, so this is not its own score."
_NOT_ITS_SCORE = NoteKind("not_its_own_score", _FROM_CAPTIONS, footnote=_FROM_CAPTIONS)
_UNKNOWN_SOURCE = NoteKind(
    "unknown_source",
    "These replies do not say what their model was shown, and tellback's parser read them, so this "
    "may not be {set}'s own score.",
    effect="footnote",
)


def build_caption_documents(options: data.VideoOptions, inputs: bool) -> Documents:
    """Builds a document for each clip to caption, with any reference caption as its target."""
    loaded = data.load_clip_set(options)
    docs = Documents(
        {
            "id": item.id,
            **loaded.build_identity(item),
            "groups": {},
            "target": data.get_reference_caption(item),
        }
        for item in loaded.items
    )
    docs.domains = loaded.domains
    if inputs:
        clip_inputs = options.build_clip_inputs(loaded.items)
        docs.notes += options.build_video_input_notes()
        for doc in docs:
            doc["inputs"] = clip_inputs[doc["id"]] | {"instruction": options.prompt_text}
    return docs


def _build_clip_questions(item: MediaItem, loaded: data.ClipSet, abstention: bool) -> Iterator[Doc]:
    """Yields a document for each of a clip's usable multiple-choice questions."""
    usable = [question for question in item.questions if question.is_usable]
    for question in usable:
        # Seeded by its own place, a question keeps its order in any subset. The sets that letter
        # their options keep their own order, on which "none of the above" depends.
        rng = None if loaded.layout else random.Random(question.position)
        doc = mcqa.build_question_document(question, rng, abstention=abstention)
        doc |= loaded.build_identity(item, question.id)
        for group in ("duration", "domain"):
            if loaded.layout and item.first_row.has(group):
                doc["groups"][group] = item.first_row.label(group)
        # A clip's reference is stored once, with its first question.
        reference = data.get_reference_caption(item) if question is usable[0] else ""
        yield doc | {"abstention": abstention, "reference": reference}


def build_question_documents(options: data.VideoOptions, inputs: bool) -> Documents:
    """Builds a document for each multiple-choice question about the clips."""
    items = (loaded := data.load_clip_set(options)).items
    docs = [
        doc for item in items for doc in _build_clip_questions(item, loaded, options.abstention)
    ]
    questions = [question for item in items for question in item.questions]
    notes = mcqa.build_question_notes(questions, (item.labels for item in items), options.data)
    notes += note_shared_media(items)
    public = loaded.layout or (public_sets.NEXTQA if public_sets.is_nextqa(items) else None)
    if public is public_sets.NEXTQA:
        for doc in docs:
            doc["groups"]["aspect"] = public_sets.NEXTQA_ASPECTS[doc["category"]]
    if public and inputs:
        notes.append(_NOT_ITS_SCORE(set=public.title))
    result = Documents(docs, notes)
    result.stamp = {"set": public.name} if public else {}
    result.domains, result.contents = loaded.domains, collect_contents(items)
    return result


def build_reward_documents(questions: Sequence[mcqa.Question], rng: random.Random) -> list[Doc]:
    """Builds questions with the cannot-answer option, so a reward can tell silence from error."""
    fields = {"abstention": True, "reference": ""}
    return [
        mcqa.build_question_document(question, rng, abstention=True) | fields
        for question in questions
    ]


def choose_title(docs: Sequence[Doc]) -> str | None:
    """Returns the display name for a public set, which says that this is not its own score."""
    if (public := public_sets.get_public_set(docs)) is None:
        return None
    source = "read through captions" if _has_captions(docs) else "from saved replies"
    return f"{public.title} {source}"


def _has_captions(docs: Sequence[Doc]) -> bool:
    """Returns whether the documents hold captions. Saved replies may have come from the clips."""
    return "caption" in docs[0].get("inputs", {})


def score_answer(doc: Doc, letters: Sequence[str | None]) -> Outcome:
    """Scores a chosen option letter for fidelity (accuracy), abstention, factuality and F1."""
    picked = mcqa.get_option_text(doc, letters[0])
    correct, abstained = int(letters[0] == doc["target"]), mcqa.is_cannot_answer(picked)
    committed = picked is not None and not abstained
    has_both = doc["reference"] and "inputs" in doc
    return {
        "fidelity": correct,
        "cannot": int(abstained),
        "unparsed": int(picked is None),
        "factuality": correct if committed else None,
        "f1": (2 * correct, 1 + committed),  # the harmonic mean of factuality and coverage
        "captions": (doc["inputs"]["caption"], doc["reference"]) if has_both else None,
        "picked": picked,
    }


def build_metrics(docs: Sequence[Doc]) -> list[Metric]:
    """Builds fidelity (accuracy), plus abstention metrics, BLEU and chrF where they apply."""
    fidelity = share("fidelity")
    metrics = [fidelity, share("unparsed", higher_is_better=False)]
    if docs[0].get("abstention"):
        metrics += [
            share("factuality"),
            Metric("coverage", source="fidelity", bounds=SHARE),
            Metric("f1", RATIO, bounds=SHARE),
            share("cannot", higher_is_better=False),
        ]
    if any(doc.get("reference") and "inputs" in doc for doc in docs):
        metrics.append(Metric("bleu", Estimator(compute_bleu), source="captions", bounds=(0, 100)))
        metrics.append(Metric("chrf", Estimator(compute_chrf), source="captions", bounds=(0, 100)))
    return metrics + per_every_group([fidelity], docs)


def _build_disagreement_table(scored: Scored) -> Table:
    """Lists the clips whose fidelity and chrF, both scaled from 0 to 1, lie furthest apart."""
    gaps = []
    for clip, marked in map_reduce(scored.marked(), lambda pair: get_caption_id(pair[0])).items():
        if pair := next((o["captions"] for _, o in marked if o["captions"]), None):
            fidelity = sum(outcome["fidelity"] for _, outcome in marked) / len(marked)
            overlap = compute_chrf([pair]) or 0.0
            excerpt = " ".join(pair[0].split())[:90]
            row = [
                clip,
                scored.format_cell("fidelity", fidelity),
                compute_bleu([pair]),
                overlap,
                excerpt,
            ]
            gaps.append((-abs(fidelity - overlap / 100), row))
    return Table(
        title="Where fidelity and n-gram overlap disagree most",
        columns=["clip", "fidelity", "bleu", "chrf", "caption"],
        rows=[row for _, row in sorted(gaps)[:_DISAGREEMENTS_SHOWN]],
    )


def build_tables(scored: Scored) -> list[Table]:
    """Builds the scores by group, and the clips on which fidelity and chrF disagree most."""
    names = [name for name in ("fidelity", "factuality", "cannot") if name in scored.metrics]
    by_group = [scored.group_table(group, names) for group in scored.groups]
    return [*by_group, _build_disagreement_table(scored)]


def build_notes(scored: Scored) -> list[Note]:
    """Returns notes that this is not a public set's official score, and on the options' order."""
    public = public_sets.get_public_set(scored.docs)
    kind = _NOT_ITS_SCORE if _has_captions(scored.docs) else _UNKNOWN_SOURCE
    notes = [kind(set=public.title)] if public else []
    return notes + mcqa.build_order_notes(scored.docs)


BENCHMARK = Benchmark(
    name="video",
    tasks=["video_fidelity"],
    tables=build_tables,
    summary=["fidelity", "factuality", "coverage", "f1", "cannot", "unparsed", "bleu", "chrf"],
    export=None,  # it has no leaderboard
    figures=report.build_figures,
    chance=report.compute_chance,
    remarks=build_notes,
    domains=["category", "duration"],
    clusters_are="clips",
    items=report.build_item_view(right="fidelity"),
    must_match=media_sets.MUST_MATCH,
    question_media="video",
    question_documents=build_reward_documents,
    recognises=data.is_video_set,
    set_name=media_sets.get_public_set_name,
)


Pair = Sequence[str]  # a caption and its reference


def compute_bleu(pairs: Sequence[Pair]) -> float | None:
    from sacrebleu import BLEU

    # A single short caption may have no 4-grams at all, which the effective order allows for.
    metric = BLEU(effective_order=len(pairs) == 1)
    return float(metric.corpus_score(*_to_sacrebleu_arguments(pairs)).score) if pairs else None


def compute_chrf(pairs: Sequence[Pair]) -> float | None:
    from sacrebleu import CHRF

    return float(CHRF().corpus_score(*_to_sacrebleu_arguments(pairs)).score) if pairs else None


def _to_sacrebleu_arguments(pairs: Sequence[Pair]) -> tuple[list[str], list[list[str]]]:
    return [pair[0] for pair in pairs], [[pair[1] for pair in pairs]]
