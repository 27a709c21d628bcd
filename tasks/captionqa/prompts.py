"""CaptionQA's caption prompts and option order. The quoted strings are the authors'."""

import random
import re
from collections.abc import Iterator, Sequence

from tellback.tasks.captionqa.data import CaptionQAOptions
from tellback.tasks.documents import Doc
from tellback.tasks.mcqa import Question, question_document
from tellback.tasks.options import user_path
from tellback.tasks.taxonomy import read_aspects
from tellback.utils.errors import InputError

CAPTION_PROMPTS = {
    "simple": "Describe this image in detail.",
    "short": "Write a very short caption for the given image.",
    "long": "Write a very long and detailed caption describing the given image as "
    "comprehensively as possible.",
}
TAXONOMY_PROMPT = (
    "Describe this image from the following perspectives. "
    "Skip if no information applies to the specific aspect."
)
_AUXILIARY_VERB = re.compile(
    "(?:is|are|was|were|do|does|did|have|has|had|can|could|will|would|should|shall|may|might|must) "
)


def caption_prompt(options: CaptionQAOptions) -> str:
    if options.prompt_text is not None:
        if options.prompt or options.taxonomy:
            raise InputError("The option prompt_text replaces prompt and taxonomy. Give only it.")
        return options.prompt_text
    name = options.prompt or ("taxonomy" if options.taxonomy else "simple")
    if (name == "taxonomy") != (options.taxonomy is not None):
        raise InputError("The options prompt=taxonomy and taxonomy=FILE go together. Give both.")
    if options.taxonomy is None:
        return CAPTION_PROMPTS[name]
    aspects = read_aspects(user_path(options.taxonomy))
    return "\n".join([TAXONOMY_PROMPT + "\n", *(f"- {aspect}" for aspect in aspects)])


def is_yes_no(question: Question, rule: str) -> bool:
    """Whether a question goes without the cannot-answer option."""
    choices = [choice.strip().lower() for choice in question.choices]
    if rule == "paper":
        return {"yes", "no"} <= {re.split(r"[,.;:!]", choice)[0] for choice in choices}
    # The authors' test also fires inside words, as in "eyes" and "nose".
    has_both = all(any(word in choice for choice in choices) for word in ("yes", "no"))
    return has_both or _AUXILIARY_VERB.match(question.text.strip().lower()) is not None


def shuffled(questions: Sequence[Question], rule: str) -> Iterator[Doc]:
    """One generator runs through the whole set, so choose a subset only afterwards."""
    rng = random.Random(0)
    for question in questions:
        if question.is_usable:
            yield question_document(question, rng, abstention=not is_yes_no(question, rule))
