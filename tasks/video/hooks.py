"""What the video tasks' YAML files name."""

import random
from collections.abc import Iterator, Sequence

from more_itertools import map_reduce

from tellback.captions import mcqa, media_sets, report
from tellback.captions.media_items import MediaItem, collect_contents, note_shared_media
from tellback.results.notes import Note, NoteKind
from tellback.results.scored import Scored
from tellback.tasks.benchmark import Benchmark
from tellback.tasks.documents import Doc, Documents, caption_id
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


def clip_documents(options: data.VideoOptions, inputs: bool) -> Documents:
    loaded = data.load(options)
    docs = Documents(
        {"id": i.id, **loaded.build_identity(i), "groups": {}, "target": data.reference(i)}
        for i in loaded.items
    )
    docs.domains = loaded.domains
    if inputs:
        shown = options.clip_inputs(loaded.items)
        docs.notes += options.notes_on_clips()
        for doc in docs:
            doc["inputs"] = shown[doc["id"]] | {"instruction": options.prompt_text}
    return docs


def _questions_about(item: MediaItem, loaded: data.ClipSet, *, abstention: bool) -> Iterator[Doc]:
    usable = [question for question in item.questions if question.is_usable]
    for question in usable:
        # Seeded by its own place, a question keeps its order in any subset. The sets that letter
        # their options keep their own order, on which "none of the above" depends.
        rng = None if loaded.layout else random.Random(question.place)
        doc = mcqa.question_document(question, rng, abstention=abstention)
        doc |= loaded.build_identity(item, question.id)
        for group in ("duration", "domain") if loaded.layout else ():
            doc["groups"] |= (
                {group: item.first_row.label(group)} if item.first_row.has(group) else {}
            )
        reference = data.reference(item) if question is usable[0] else ""  # once for each clip
        yield doc | {"abstention": abstention, "reference": reference}


def question_documents(options: data.VideoOptions, inputs: bool) -> Documents:
    items = (loaded := data.load(options)).items
    docs = [d for i in items for d in _questions_about(i, loaded, abstention=options.abstention)]
    questions = [question for item in items for question in item.questions]
    notes = mcqa.question_notes(questions, (item.labels for item in items), options.data)
    notes += note_shared_media(items)
    public = loaded.layout or (public_sets.NEXTQA if public_sets.is_nextqa(items) else None)
    for doc in docs if public is public_sets.NEXTQA else []:
        doc["groups"]["aspect"] = public_sets.NEXTQA_ASPECTS[doc["category"]]
    bare = Documents(
        docs, [*notes, _NOT_ITS_SCORE(set=public.title)] if public and inputs else notes
    )
    bare.stamp = {"set": public.name} if public else {}
    bare.domains, bare.contents = loaded.domains, collect_contents(items)
    return bare


def with_abstention(questions: Sequence[mcqa.Question], rng: random.Random) -> list[Doc]:
    """Adds the cannot-answer option, so that a reward can tell a silent caption from a false
    one."""
    fields = {"abstention": True, "reference": ""}
    return [
        mcqa.question_document(question, rng, abstention=True) | fields for question in questions
    ]


def title(docs: Sequence[Doc]) -> str | None:
    if (public := public_sets.set_of(docs)) is None:
        return None
    return (
        f"{public.title} {'read through captions' if _has_captions(docs) else 'from saved replies'}"
    )


def _has_captions(docs: Sequence[Doc]) -> bool:
    """Bare replies that are scored may just as well have been given from the clips."""
    return "caption" in docs[0].get("inputs", {})


def outcome(doc: Doc, letters: Sequence[str | None]) -> Outcome:
    picked = mcqa.option_text(doc, letters[0])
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


def metrics(docs: Sequence[Doc]) -> list[Metric]:
    fidelity = share("fidelity")
    listed = [fidelity, share("unparsed", higher_is_better=False)]
    if docs[0].get("abstention"):
        listed += [
            share("factuality"),
            Metric("coverage", source="fidelity", bounds=SHARE),
            Metric("f1", RATIO, bounds=SHARE),
        ]
        listed.append(share("cannot", higher_is_better=False))
    if any(doc.get("reference") and "inputs" in doc for doc in docs):
        listed.append(Metric("bleu", Estimator(bleu), source="captions", bounds=(0, 100)))
        listed.append(Metric("chrf", Estimator(chrf), source="captions", bounds=(0, 100)))
    return listed + per_every_group([fidelity], docs)


def disagreements(scored: Scored) -> Table:
    """The clips whose fidelity and chrF, both from 0 to 1, lie furthest apart."""
    gaps = []
    for clip, marked in map_reduce(scored.marked(), lambda pair: caption_id(pair[0])).items():
        if pair := next((o["captions"] for _, o in marked if o["captions"]), None):
            fidelity = sum(outcome["fidelity"] for _, outcome in marked) / len(marked)
            overlap = chrf([pair]) or 0.0
            row = [
                clip,
                scored.cell("fidelity", fidelity),
                bleu([pair]),
                overlap,
                " ".join(pair[0].split())[:90],
            ]
            gaps.append((-abs(fidelity - overlap / 100), row))
    return Table(
        title="Where fidelity and n-gram overlap disagree most",
        columns=["clip", "fidelity", "bleu", "chrf", "caption"],
        rows=[row for _, row in sorted(gaps)[:_DISAGREEMENTS_SHOWN]],
    )


def tables(scored: Scored) -> list[Table]:
    shown = [name for name in ("fidelity", "factuality", "cannot") if name in scored.metrics]
    return [*(scored.group_table(group, shown) for group in scored.groups), disagreements(scored)]


def remarks(scored: Scored) -> list[Note]:
    public = public_sets.set_of(scored.docs)
    kind = _NOT_ITS_SCORE if _has_captions(scored.docs) else _UNKNOWN_SOURCE
    notes = [kind(set=public.title)] if public else []
    return notes + mcqa.order_notes(scored.docs)


BENCHMARK = Benchmark(
    name="video",
    tasks=["video_fidelity"],
    tables=tables,
    summary=["fidelity", "factuality", "coverage", "f1", "cannot", "unparsed", "bleu", "chrf"],
    export=None,  # it has no leaderboard
    figures=report.figures,
    chance=report.chance,
    remarks=remarks,
    domains=["category", "duration"],
    clusters_are="clips",
    items=report.item_view(right="fidelity"),
    must_match=media_sets.MUST_MATCH,
    question_media="video",
    question_documents=with_abstention,
    recognises=data.is_about_clips,
    set_name=media_sets.set_name,
)


Pair = Sequence[str]  # a caption and its reference


def bleu(pairs: Sequence[Pair]) -> float | None:
    from sacrebleu import BLEU

    # A single short caption may have no 4-grams at all, which the effective order allows for.
    metric = BLEU(effective_order=len(pairs) == 1)
    return float(metric.corpus_score(*_sides(pairs)).score) if pairs else None


def chrf(pairs: Sequence[Pair]) -> float | None:
    from sacrebleu import CHRF

    return float(CHRF().corpus_score(*_sides(pairs)).score) if pairs else None


def _sides(pairs: Sequence[Pair]) -> tuple[list[str], list[list[str]]]:
    return [pair[0] for pair in pairs], [[pair[1] for pair in pairs]]
