"""The functions that CaptionQA's YAML files name, and its `Benchmark`."""

import random
import re
from collections.abc import Sequence

from more_itertools import map_reduce

from tellback.captions import mcqa, report
from tellback.captions.captioning import read_aspects
from tellback.captions.mcqa import Question, build_question_document
from tellback.captions.media_items import collect_contents, note_shared_media
from tellback.results.notes import Note, NoteKind
from tellback.results.scored import Scored
from tellback.tasks.benchmark import Benchmark
from tellback.tasks.captionqa import data, export, scoring
from tellback.tasks.captionqa.data import CaptionQAOptions
from tellback.tasks.definition import reading
from tellback.tasks.documents import Doc, Documents
from tellback.tasks.metrics import Metric, Outcome, per_group, share
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError
from tellback.utils.render.tables import Table

_ONLY_PUBLIC = "These are the public questions only, so this is not a leaderboard score."
_OTHER_RULE = "With yes_no=paper, scores are not comparable with the authors' script."
_PUBLIC_ONLY = NoteKind("public_questions", _ONLY_PUBLIC, footnote=_ONLY_PUBLIC)
_PAPER_RULE = NoteKind("paper_rule", _OTHER_RULE, footnote=_OTHER_RULE)
_ABSTENTION_BONUS = 0.05
_AUXILIARY_VERB = re.compile(
    "(?:is|are|was|were|do|does|did|have|has|had|can|could|will|would|should|shall|may|might|must) "
)


def build_caption_documents(options: CaptionQAOptions, inputs: bool) -> Documents:
    """Builds a document for each image of the split to caption."""
    prompt, docs = _build_prompt_inputs(options), Documents([])
    for item in data.select_split(data.load_question_set(options, images=inputs), options.split):
        groups = {"domain": data.get_domain(item)}
        doc = {"id": item.id, **item.build_identity(), "groups": groups, "target": ""}
        if inputs:
            doc["inputs"] = {"images": list(item.media), **prompt}
        docs.append(doc)
    return docs


def build_question_documents(options: CaptionQAOptions, inputs: bool) -> Documents:
    """Builds a document for each multiple-choice question of the split, with shuffled options."""
    loaded = data.load_question_set(options, images=False)
    is_public = data.is_public_set(options, loaded)
    by_item = map_reduce(
        build_shuffled_documents(
            loaded.questions, random.Random(0), options.yes_no, is_public=is_public
        ),
        lambda doc: doc["cluster"],
    )
    items = [item for item in data.select_split(loaded, options.split) if item.id in by_item]
    docs = []
    for item in items:
        for doc in by_item[item.id]:
            groups = {"domain": data.get_domain(item)} | doc["groups"]
            docs.append(doc | item.build_identity(doc["id"]) | {"groups": groups})
    chosen = {item.id: item for item in data.select_split(loaded, options.split)}
    questions = [question for question in loaded.questions if question.item in chosen]
    notes = mcqa.build_question_notes(questions, (item.labels for item in items), options.data)
    notes += note_shared_media(items)
    if is_public:
        notes.append(_PUBLIC_ONLY())
    if options.yes_no == "paper":
        notes.append(_PAPER_RULE())
    result = Documents(docs, notes)
    result.stamp, result.contents = {"own_set": not is_public}, collect_contents(loaded.items)
    # As the captioning has them, where an image's first item decides.
    result.domains = {item.cluster: data.get_domain(item) for item in reversed(chosen.values())}
    return result


def choose_title(docs: Sequence[Doc]) -> str | None:
    """Returns the display name for a user's own questions, and None for CaptionQA's."""
    return "own questions read through captions" if data.is_own_set(docs) else None


@reading
def parse_officially(reply: str, doc: Doc) -> str | None:
    """Parses the chosen option's letter as the script of CaptionQA's authors does."""
    return scoring.parse_official_letter(reply, len(doc["options"]))


def score_answer(doc: Doc, letters: Sequence[str | None]) -> Outcome:
    """Scores a chosen letter: 1 if right, 0 if wrong, and chance plus a bonus for abstaining."""
    picked = mcqa.get_option_text(doc, letters[0])
    abstained = mcqa.is_cannot_answer(picked)
    correct = letters[0] == doc["target"] and not abstained
    # Abstaining earns a little more than a guess would.
    score = 1 / len(doc["choices"]) + _ABSTENTION_BONUS if abstained else float(correct)
    return {
        "score": score,
        "acc": int(correct),
        "cannot": int(abstained),
        "unparsed": int(picked is None),
        "picked": picked,
    }


def build_metrics(docs: Sequence[Doc]) -> list[Metric]:
    """Builds the score (also by domain and category), accuracy, abstention and unparsed rates."""
    score = share("score")
    infixes = {"domain": "", "category": "category_"}
    # The questions of a CaptionScorer come without groups.
    groups = [group for group in infixes if any(group in doc["groups"] for doc in docs)]
    return [
        score,
        share("acc"),
        share("cannot", higher_is_better=False),
        share("unparsed", higher_is_better=False),
        *(metric for group in groups for metric in per_group(score, docs, group, infixes[group])),
    ]


def build_tables(scored: Scored) -> list[Table]:
    metrics = ["score", "acc", "cannot"]
    return [scored.group_table(group, metrics) for group in ("domain", "category")]


def build_notes(scored: Scored) -> list[Note]:
    """Returns any notes on the order of the options, for a user's own questions only."""
    return mcqa.build_order_notes(scored.docs) if data.is_own_set(scored.docs) else []


def _build_prompt_inputs(options: CaptionQAOptions) -> Doc:
    """Returns the inputs by which the caption task's template chooses its prompt."""
    if options.prompt_text is not None and (options.prompt or options.taxonomy):
        raise InputError(
            "The option prompt_text replaces the options prompt and taxonomy. Leave those two out."
        )
    name = options.prompt or ("taxonomy" if options.taxonomy else "simple")
    if (name == "taxonomy") != (options.taxonomy is not None):
        raise InputError("The options prompt=taxonomy and taxonomy=FILE go together. Give both.")
    aspects = read_aspects(user_path(options.taxonomy)) if options.taxonomy else []
    return {"instruction": options.prompt_text, "prompt": name, "aspects": list(map(str, aspects))}


def is_yes_no(question: Question, rule: str) -> bool:
    """Returns whether a question counts as yes/no, and so gets no cannot-answer option."""
    choices = [choice.strip().lower() for choice in question.choices]
    if rule == "paper":
        return {"yes", "no"} <= {re.split(r"[,.;:!]", choice)[0] for choice in choices}
    # The authors' test also fires inside words, as in "eyes" and "nose".
    has_both = all(any(word in choice for choice in choices) for word in ("yes", "no"))
    return has_both or _AUXILIARY_VERB.match(question.text.strip().lower()) is not None


def build_shuffled_documents(
    questions: Sequence[Question],
    rng: random.Random,
    rule: str = "official",
    *,
    is_public: bool = False,
) -> list[Doc]:
    """Returns a document for each usable question, with its choices shuffled.

    Each shuffle depends on those before it, so pass the whole set and take a subset afterwards.
    In the public set, even a question with "None of the above" is shuffled, as its authors do.
    """
    usable = (question for question in questions if question.is_usable)
    return [
        build_question_document(q, rng, abstention=not is_yes_no(q, rule), always_shuffle=is_public)
        for q in usable
    ]


BENCHMARK = Benchmark(
    name="captionqa",
    tasks=["captionqa"],
    official_reader="Qwen/Qwen2.5-72B-Instruct",
    tables=build_tables,
    summary=["score", "acc", "cannot", "unparsed"],
    read_native=export.read_authors_results,
    export=export.export_run,
    figures=report.build_figures,
    chance=report.compute_chance,
    remarks=build_notes,
    domains=["domain"],
    clusters_are="images",
    items=report.build_item_view(right="acc"),
    must_match={"prompt": "simple", "prompt_text": None, "taxonomy": None},
    question_media="image",
    question_documents=build_shuffled_documents,
)
