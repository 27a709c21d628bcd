"""CaptionQA's choice of a caption prompt, and its order of options."""

import random
import re
from collections.abc import Sequence

from tellback.captions.captioning import read_aspects
from tellback.captions.mcqa import Question, question_document
from tellback.tasks.captionqa.data import CaptionQAOptions
from tellback.tasks.documents import Doc
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError

_AUXILIARY_VERB = re.compile(
    "(?:is|are|was|were|do|does|did|have|has|had|can|could|will|would|should|shall|may|might|must) "
)


def prompt_inputs(options: CaptionQAOptions) -> Doc:
    """What the caption task's template chooses its prompt by."""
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
    """Whether a question goes without the cannot-answer option."""
    choices = [choice.strip().lower() for choice in question.choices]
    if rule == "paper":
        return {"yes", "no"} <= {re.split(r"[,.;:!]", choice)[0] for choice in choices}
    # The authors' test also fires inside words, as in "eyes" and "nose".
    has_both = all(any(word in choice for choice in choices) for word in ("yes", "no"))
    return has_both or _AUXILIARY_VERB.match(question.text.strip().lower()) is not None


def shuffled(
    questions: Sequence[Question], rng: random.Random, rule: str = "official"
) -> list[Doc]:
    """One generator runs through the whole set, so choose a subset only afterwards."""
    usable = (question for question in questions if question.is_usable)
    return [question_document(own, rng, abstention=not is_yes_no(own, rule)) for own in usable]
