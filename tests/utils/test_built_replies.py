"""Replies built from parts. Each gives its answer or stays unparsed, and never gives another."""

import json
import random

import pytest
from num2words import num2words

from tellback.tasks.crai.reading import read_scores
from tellback.utils.answers import read_choice, read_set
from tellback.utils.numbers import read_number

WRAPPERS = [
    *("{}", "**{}**", "Answer: {}", "Final answer: {}.", "\\boxed{{{}}}", "<answer>{}</answer>"),
    *("The answer is {}.", '{{"answer": "{}"}}', "<|begin_of_box|>{}<|end_of_box|>"),
    *("I would go with {}.", "**Answer:**\n{}"),
]
# {x} and {y} are wrong answers, and {limit} is the question's own number.
ANY_BEFORE = [
    *("", "<think>The answer is {x}.</think>", "[THINK]Answer: {x}[/THINK]", "Is it {x}? No."),
    *("At first I thought of {x}.", "It is not {x}.", "It cannot be {x} or {y}."),
    "The answer is {x}. Wait, I misread the picture.",
]
ANY_AFTER = [
    *(
        "",
        "Question: And the next one?\nAnswer: {x}",
        "It is not {x}.",
        "Let me know if that helps.",
    ),
    *("If the picture were different, the answer would be {x}.", "{X} is incorrect."),
]
NUMBER_BEFORE = [
    *(
        "The axis runs from {x} to {y}.",
        "We need the bars above {limit}.",
        "{x} + {y} is too much.",
    ),
    *("- First bar: {x}\n- Second bar: {y}", "Step 1: look at panel {x}."),
]
NUMBER_AFTER = ["The others are below {x}.", "Confidence: {x}%", "None is near the {x} mark."]
NUMBER_STATEMENTS = [
    *("There are {} bars with a value above {limit}.", "So {} of the {y} bars exceed {limit}."),
    *("The number of bars above {limit} is {}.", "Out of {y} bars, {} have a value above {limit}."),
    *("Therefore, the count is {}, not {x}.", "In panel {x}, {} bars have a value above {limit}."),
]
CHOICE_ASIDES = [
    *("We can rule out {x}.", "The caption never mentions {x} or {y}.", "{X} makes no sense."),
    *("Neither {x} nor {y} fits.", "Nothing points to {x}.", "{X} can be eliminated."),
]
CHOICE_STATEMENTS = [
    *("The man holds {}.", "The man holds {} rather than {x}.", "So it must be {}."),
    *("It is not {x} but {}.", "{} is correct, because {x} is never named."),
]
SET_STATEMENTS = [
    *("The bars above 40 are {}.", "{} are above 40, while {x} is below 40."),
    *("Therefore, {} have a value above 40.", "{}, but not {x}."),
]


def built(rng, answer, statements, before, after, **others):
    others["X"] = others["x"][0].upper() + others["x"][1:]
    parts = [rng.choice(ANY_BEFORE + before), rng.choice(WRAPPERS + statements)]
    parts.append(rng.choice(ANY_AFTER + after))
    return rng.choice(["\n", "\n\n"]).join(part.format(answer, **others) for part in parts).strip()


def number(rng):
    right, x, y, limit = rng.sample(range(2, 99), 4)
    spelt = rng.choice([str(right), str(right), num2words(right)])
    others = {"x": str(x), "y": y, "limit": limit}
    reply = built(rng, spelt, NUMBER_STATEMENTS, NUMBER_BEFORE, NUMBER_AFTER, **others)
    return reply, read_number(reply, f"How many bars have a value above {limit}?"), right


def choice(rng):
    options = rng.sample(["a red kite", "a kite", "two cups", "an oar", "12 eggs", "no hat"], 4)
    forms = ["{text}", "option {letter}", "({letter})", "{letter}. {text}", "{letter}"]
    picks = rng.sample(range(4), 3)
    right, x, y = (rng.choice(forms).format(text=options[i], letter="ABCD"[i]) for i in picks)
    reply = built(rng, right, CHOICE_STATEMENTS, CHOICE_ASIDES, CHOICE_ASIDES, x=x, y=y)
    return reply, read_choice(reply, options, question="What does the man hold?"), picks[0]


def members(rng):
    x, y, *right = rng.sample("ABCDE", rng.randint(3, 5))
    *most, last = right
    spelt = rng.choice([", ".join(right), f"{', '.join(most)} and {last}" if most else last])
    asides = ["{x} is below 40.", "{x} and {y} are not above 40.", f"- {x}: 12\n- {last}: 55"]
    reply = built(rng, spelt, SET_STATEMENTS, asides, asides[:2], x=x, y=y)
    read = read_set(reply, list("ABCDE"), "Which bar(s) have a value above 40?")
    return reply, read, sorted(map(str.lower, right))


def judgement(rng):
    names = ["CEA", "CC", "CS", "CI", "HP"]
    right, draft = ({name: rng.randint(0, 20) / 20 for name in names} for _ in range(2))
    line = rng.choice(
        ["{}: {}", "- **{}**: {}/1", "| {} | {} |", "{} (0-1) = {}", "## {}\nScore: {}"]
    )
    shuffled = rng.sample(sorted(right.items()), 5)
    body = rng.choice([json.dumps(dict(shuffled)), "\n".join(line.format(*s) for s in shuffled)])
    before = rng.choice(
        ["", f"<think>{json.dumps(draft)}</think>", "There are 2 boats. CC is fine."]
    )
    reply = f"{before}\n{body}\n{rng.choice(['', 'Composite: 0.33', 'HP is low, with 1 flaw.'])}"
    return reply, read_scores(reply), {name.lower(): score for name, score in right.items()}


@pytest.mark.parametrize("build", [number, choice, members, judgement])
def test_a_built_reply_gives_its_answer_or_none(build):
    rng = random.Random(0)
    results = [build(rng) for _ in range(1500)]
    assert [(reply, read) for reply, read, right in results if read not in (None, right)] == []
    assert sum(read is None for _, read, _ in results) < 0.1 * len(results)
