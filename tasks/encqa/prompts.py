"""EncQA's prompt. The quoted strings are the paper's (Mukherjee et al., arXiv:2508.04650)."""

import random
from collections.abc import Sequence

from tellback.tasks.encqa.data import ChartQuestion

INSTRUCTIONS = {
    "multiple_choice": "Answer using only a single word or letter from the options provided. ",
    "numeric": "Answer using only a single number. ",
    "set": "Answer choosing only from the options provided, your answer should be just a simple "
    "comma separated list. ",
}
CHAIN_OF_THOUGHT = (
    "Think step by step, fully considering all parts of the image. "
    "Format your response as Rationale: \n Answer:"
)


def shuffled_options(question: ChartQuestion) -> list[str]:
    """Seeded by the question itself, so the order is the same in any subset or form of a file."""
    options = sorted(question.options)
    random.Random(f"{question.chart}\n{question.text}").shuffle(options)
    return options


def prompt(answer_type: str, question: str, options: Sequence[str], suffix: str = "") -> str:
    listed = f"\nOptions: {', '.join(options)}" if options else ""
    return f"{INSTRUCTIONS[answer_type]}\n{question}{listed}\n{suffix}"
