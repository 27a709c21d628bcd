"""A small set with both kinds of question, and a reader for it."""

import base64
import re

from support import claims
from support.data import BLUE, COLOR_NAMES, RED, png

HEADER = ["index", "image", "question", "hint", "A", "B", "C", "answer", "category", "split"]


def write_tsv(path):
    """A VLMEvalKit file, with three multiple-choice questions and three open ones."""
    red, blue = (base64.b64encode(png(color)).decode() for color in (RED, BLUE))
    rows = [
        (1, red, "Which colour?", "", "blue", "red", "", "B", "colour", "dev"),
        (2, "1", "Name the colour.", "", "", "", "", "red", "colour", "val"),
        (3, blue, "Which colour?", "Look.", "red", "green", "blue", "C", "colour", "val"),
        (4, "3", "Name the shade.", "", "", "", "", "blue", "colour", "val"),
        (5, "3", "How many dots?", "", "", "", "", "21", "count", "val"),
        (6, "1", "Which shape?", "", "round", "square", "", "B", "shape", "dev"),
    ]
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in [HEADER, *rows]))
    return path


def read(seen):
    """Is right about colours, in more words for a shade, and wrong about dots and shapes."""
    if "Given answer: " in seen.text:
        return claims.read(seen)
    caption = re.search(r'Caption: "(.*)"', seen.text)
    colour = caption[1].lower() if caption else COLOR_NAMES[seen.colors[0]].lower()
    if "Options:" in seen.text:
        return seen.letter_of(colour) if f". {colour}\n" in seen.text else "A"
    if "dots" in seen.text:
        return "22"
    return f"deep {colour}" if "shade" in seen.text else colour or "red"
