"""Sets of claims and of open questions about plain colours, and models that follow fixed rules.

A caption is a row of sentences such as "colour is red." A claim is supported if the caption has
that sentence, contradicted if it gives the same thing another value, and unmentioned otherwise.
"""

import json
import re

from support import write_lines
from support.clips import nearest_primary
from support.data import COLOR_NAMES, png
from support.models import ScriptedLM

COLORS = list(COLOR_NAMES.values())


def facts(color):
    return [f"colour is {color}.", "shape is square.", "size is small.", "light is even."]


def write_claims(folder, count=3, *, references=True):
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for index in range(count):
        rgb, color = list(COLOR_NAMES.items())[index % 3]
        (folder / f"{index}.png").write_bytes(png(rgb, comment=str(index)))
        claims = [
            {"claim": fact, "category": "look" if place < 2 else "scene"}
            for place, fact in enumerate(facts(color))
        ]
        row = {"id": f"p{index}", "image": f"{index}.png", "claims": claims}
        rows.append(row | ({"reference": " ".join(facts(color))} if references else {}))
    return write_lines(folder / "claims.jsonl", rows)


def write_questions(folder):
    folder.mkdir(parents=True, exist_ok=True)
    lines = ["image,question,answer,category"]
    for rgb, color in COLOR_NAMES.items():
        (folder / f"{color}.png").write_bytes(png(rgb))
        truths = {"colour": color, "shape": "square", "size": "small", "light": "even"}
        lines += [f"{color}.png,Which {thing}?,{truth},{thing}" for thing, truth in truths.items()]
    (folder / "questions.csv").write_text("\n".join(lines))
    return folder / "questions.csv"


def captioner(rest="shape is square. size is huge. mood is calm."):
    """By default it has two facts right, one wrong and one left out, and adds one of its own."""

    def script(seen):
        color = nearest_primary(seen.colors[0])
        if "Claim: " in seen.text:
            return see(seen)
        if "Which " in seen.text:
            return color if "colour" in seen.text else "square"
        return f"colour is {color}. {rest}"

    return script


def field(seen, name):
    return json.loads(re.search(rf"^{name}: (.*)$", seen.text, re.M)[1])


def _stated(text):
    return dict(re.findall(r"(\w+) is (\w+)", text))


def read(seen):
    if "Given answer: " in seen.text:
        is_right = field(seen, "Right answer") in field(seen, "Given answer")
        return "correct" if is_right else "incorrect"
    if "Caption: " not in seen.text:
        return "square"  # a guess
    stated = _stated(field(seen, "Caption"))
    if "List the claims" in seen.text:
        return "\n".join(f"- {thing} is {value}." for thing, value in stated.items()) or "none"
    if "true, false if" in seen.text:
        return _verdict(stated, field(seen, "Question"), "true", "false", "unknown")
    if "Claim: " not in seen.text:
        return stated.get(re.search(r"(\w+)\?$", seen.text, re.M)[1], "unknown")
    return _verdict(stated, field(seen, "Claim"), "supported", "contradicted", "unmentioned")


def _verdict(stated, claim, same, other, absent):
    thing, value = next(iter(_stated(claim).items()), ("", ""))
    if thing not in stated:
        return absent
    return same if stated[thing] == value else other


def see(seen):
    """A vision model that can tell only the colour, and that the size is not huge."""
    claim = _stated(field(seen, "Claim"))
    if "colour" in claim:
        return "Yes" if claim["colour"] == nearest_primary(seen.colors[0]) else "No"
    return "No." if claim.get("size") == "huge" else "unclear"


def models(caption=None, reader=read):
    return {
        "model": ScriptedLM(caption or captioner()),
        "model_args": "model=captioner",
        "reader": ScriptedLM(reader),
        "reader_args": "model=reader",
    }


def values(result):
    """The metrics, without their filter."""
    return {key.partition(",")[0]: value for key, value in result["metrics"].items()}
