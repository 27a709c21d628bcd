"""The order in which EncQA's prompts list the options."""

import random

from tellback.tasks.encqa.data import ChartQuestion


def shuffled_options(question: ChartQuestion) -> list[str]:
    """Seeded by the question itself, so the order is the same in any subset or form of a file."""
    options = sorted(question.options)
    random.Random(f"{question.chart}\n{question.text}").shuffle(options)
    return options
