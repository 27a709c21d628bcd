"""What CaptionQA's YAML files name."""

from collections.abc import Sequence

from more_itertools import map_reduce

from tellback.tasks import mcqa
from tellback.tasks.benchmark import Benchmark
from tellback.tasks.captionqa import authors, data, prompts, scoring
from tellback.tasks.captions import read_captions
from tellback.tasks.definition import reading
from tellback.tasks.documents import Doc, Documents
from tellback.tasks.metrics import Metric, Outcome, per_group
from tellback.tasks.scored import Scored, Table


def image_documents(options: data.CaptionQAOptions, inputs: bool) -> Documents:
    instruction = prompts.caption_prompt(options)
    return Documents(
        {"id": item.id, "cluster": item.id, "groups": {"domain": item.domain}, "target": ""}
        | ({"inputs": {"images": list(item.images), "instruction": instruction}} if inputs else {})
        for item in data.load(options.data, images=inputs).in_split(options.split)
    )


def question_documents(options: data.CaptionQAOptions, inputs: bool) -> Documents:
    loaded = data.load(options.data, images=False)
    asked = map_reduce(
        prompts.shuffled(loaded.questions, options.yes_no), lambda doc: doc["cluster"]
    )
    items = [item for item in loaded.in_split(options.split) if item.id in asked]
    docs = [
        doc | {"groups": {"domain": item.domain} | doc["groups"]}
        for item in items
        for doc in asked[item.id]
    ]
    chosen = {item.id for item in loaded.in_split(options.split)}
    questions = [question for question in loaded.questions if question.item in chosen]
    notes = mcqa.question_notes(questions, (item.labels for item in items), options.data)
    if options.data in (None, data.HUB_NAME):
        notes.append("These are the public questions only, so this is not a leaderboard score.")
    if options.yes_no == "paper":
        notes.append("With yes_no=paper, scores are not comparable with the authors' script.")
    if not inputs:
        return Documents(docs, notes)
    captions, caption_notes = read_captions(options, [item.id for item in items])
    return Documents(mcqa.with_captions(docs, captions), notes + caption_notes)


@reading
def official(reply: str, doc: Doc) -> str | None:
    return scoring.official_letter(reply, len(doc["options"]))


def outcome(doc: Doc, letters: Sequence[str | None]) -> Outcome:
    picked = mcqa.option_text(doc, letters[0])
    abstained = mcqa.is_cannot_answer(picked)
    correct = letters[0] == doc["target"] and not abstained
    return {
        "score": scoring.question_score(
            correct=correct, abstained=abstained, choice_count=len(doc["choices"])
        ),
        "acc": int(correct),
        "cannot": int(abstained),
        "unparsed": int(picked is None),
        "picked": picked,
    }


def metrics(docs: Sequence[Doc]) -> list[Metric]:
    score = Metric("score")
    return [
        score,
        Metric("acc"),
        Metric("cannot", higher_is_better=False),
        Metric("unparsed", higher_is_better=False),
        *per_group(score, docs, "domain"),
        *per_group(score, docs, "category", infix="category_"),
    ]


def tables(scored: Scored) -> list[Table]:
    return [scored.group_table(g, ["score", "acc", "cannot"]) for g in ("domain", "category")]


BENCHMARK = Benchmark(
    name="captionqa",
    tasks=["captionqa"],
    caption_task="captionqa_caption",
    official_reader="Qwen/Qwen2.5-72B-Instruct",
    tables=tables,
    summary=["score", "acc", "cannot", "unparsed"],
    read_native=authors.read_results,
)
