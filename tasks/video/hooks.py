"""What the video tasks' YAML files name."""

import random
from collections.abc import Sequence
from functools import partial

from more_itertools import map_reduce

from tellback.tasks import mcqa, mcqa_report
from tellback.tasks.benchmark import Benchmark
from tellback.tasks.captions import with_given_captions
from tellback.tasks.documents import Doc, Documents
from tellback.tasks.metrics import SHARE, Metric, Outcome, per_group, share
from tellback.tasks.scored import Scored, Table
from tellback.tasks.video import data, scoring
from tellback.utils.media import LazyImage
from tellback.utils.stats import RATIO, Estimator
from tellback.utils.video import Sampling, sample_frames

_DISAGREEMENTS_SHOWN = 5


def clip_documents(options: data.VideoOptions, inputs: bool) -> Documents:
    items = data.load(options)
    docs = Documents(
        {"id": i.id, "cluster": i.id, "groups": {}, "target": data.reference(i)} for i in items
    )
    if inputs:
        paths = data.clip_paths(options, items)
        for doc in docs:
            doc["inputs"] = {
                "video": paths[doc["id"]],
                "sampling": vars(options.sampling),
                "instruction": options.prompt_text,
            }
    return docs


def frames(doc: Doc) -> list[LazyImage]:
    return sample_frames(doc["inputs"]["video"], Sampling(**doc["inputs"]["sampling"]))


def question_documents(options: data.VideoOptions, inputs: bool) -> Documents:
    items = data.load(options)
    docs: list[Doc] = []
    for item in items:
        usable = [question for question in item.questions if question.is_usable]
        for question in usable:
            # Seeded by its own id, a question keeps its order in any subset.
            rng = random.Random(question.id)
            doc = mcqa.question_document(question, rng, abstention=options.abstention)
            reference = data.reference(item) if question is usable[0] else ""  # once for each clip
            docs.append(doc | {"abstention": options.abstention, "reference": reference})
    questions = [question for item in items for question in item.questions]
    notes = mcqa.question_notes(questions, (item.labels for item in items), options.data)
    bare = Documents(docs, notes)
    # BLEU and chrF need the captions even when saved replies are scored.
    return (
        with_given_captions(bare, options, "video_caption") if inputs or options.captions else bare
    )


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
        listed.append(Metric("bleu", Estimator(scoring.bleu), source="captions", bounds=(0, 100)))
        listed.append(Metric("chrf", Estimator(scoring.chrf), source="captions", bounds=(0, 100)))
    return listed + per_group(fidelity, docs, "category", infix="category_")


def disagreements(scored: Scored) -> Table:
    """The clips whose fidelity and chrF, both from 0 to 1, lie furthest apart."""
    gaps = []
    for clip, marked in map_reduce(scored.marked(), lambda pair: pair[0]["cluster"]).items():
        if pair := next((o["captions"] for _, o in marked if o["captions"]), None):
            fidelity = sum(outcome["fidelity"] for _, outcome in marked) / len(marked)
            overlap = scoring.chrf([pair]) or 0.0
            row = [clip, fidelity, scoring.bleu([pair]), overlap, " ".join(pair[0].split())[:90]]
            gaps.append((-abs(fidelity - overlap / 100), row))
    return Table(
        title="Where fidelity and n-gram overlap disagree most",
        columns=["clip", "fidelity", "bleu", "chrf", "caption"],
        rows=[row for _, row in sorted(gaps)[:_DISAGREEMENTS_SHOWN]],
    )


def tables(scored: Scored) -> list[Table]:
    shown = [name for name in ("fidelity", "factuality", "cannot") if name in scored.metrics]
    return [scored.group_table("category", shown), disagreements(scored)]


BENCHMARK = Benchmark(
    name="video",
    tasks=["video_fidelity"],
    caption_task="video_caption",
    tables=tables,
    summary=["fidelity", "factuality", "coverage", "f1", "cannot", "unparsed", "bleu", "chrf"],
    export=None,  # it has no leaderboard
    figures=partial(mcqa_report.figures, right="fidelity"),
    chance=mcqa_report.chance,
    controls=mcqa_report.controls,
    domains=["category"],
    clusters_are="clips",
    items=mcqa_report.item_view(right="fidelity"),
    must_match={"prompt_text": None, "frames": None, "fps": None},
    question_media="video",
)
