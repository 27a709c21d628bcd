"""A set with known facts, and checkpoints whose every score can be worked out by hand.

Each of 24 images has a fact in each of four categories. A checkpoint of skill s states the facts
of images 0 to s − 1 truly. Of each other image it leaves out `Colour`, misstates `Count`, and
states the rest truly. It reads charts 0 to s − 1 of 24 rightly, each of which has two questions.
"""

import re

import pyarrow as pa
from pyarrow import parquet

import tellback
from support import write_lines
from support.data import is_probe, png
from support.models import ScriptedLM

IMAGES = 24
CATEGORIES = ("Colour", "Count", "Place", "Text")
CHOICES = ["one", "two", "three", "four"]
CANNOT = "Cannot answer from the caption"
ABSTENTION = 1 / 4 + 0.05  # what CaptionQA gives for "cannot answer" among four choices


def caption_score(skill):
    return (4 * skill + (IMAGES - skill) * (2 + ABSTENTION)) / (4 * IMAGES)


def write_sets(folder):
    (folder / "photos").mkdir(parents=True)
    rows, charts = [], []
    for index in range(IMAGES):
        (folder / f"photos/{index}.png").write_bytes(png((index, 0, 0)))
        questions = [
            {"question": f"What is its {name}?", "choices": CHOICES, "answer": CHOICES[index % 4]}
            | {"category": [name]}
            for name in CATEGORIES
        ]
        name = f"{('nat', 'doc')[index % 2]}_{index}"
        rows.append({"id": name, "images": [f"{index}.png"], "questions": questions})
        charts += [
            {"task": task, "encoding": ("length", "area")[index % 2], "answer_type": "numeric"}
            | {"question": "How large is it?", "true_label": str(index + 1), "options": None}
            | {"image_path": f"{index}.png", "task_details": "{}"}
            | {"image": {"bytes": png((index, 99, 0)), "path": None}}
            for task in ("retrieve_value", "compute_derived_value_exact")
        ]
    write_lines(folder / "photos/questions.jsonl", rows)
    parquet.write_table(pa.Table.from_pylist(charts), folder / "charts.parquet")
    return {"captionqa": folder / "photos", "encqa": folder / "charts.parquet"}


def caption(index, skill):
    facts = dict.fromkeys(CATEGORIES, CHOICES[index % 4])
    if index >= skill:
        facts |= {"Count": CHOICES[(index + 1) % 4]}
        del facts["Colour"]
    return " ".join(f"{name}={fact}" for name, fact in facts.items())


def captions(skill):
    return {f"{('nat', 'doc')[i % 2]}_{i}": caption(i, skill) for i in range(IMAGES)}


def checkpoint(skill):
    def script(seen):
        if not seen.colors:
            return "OK"
        index = seen.colors[0][0]
        if "How large" in seen.text:
            return str(index + 1 if index < skill else 1000 + skill)
        return caption(index, skill)

    return script


def read(seen):
    if "Caption:\n" not in seen.text or is_probe(seen):
        return "OK"
    category = re.search(r"What is its (\w+)", seen.text)[1]
    stated = re.search(rf"{category}=(\w+)", seen.text)
    return seen.letter_of(stated[1] if stated else CANNOT)


def sweep(skills, data, folder, reader=read, reader_name="reader", **settings):
    """`skills` are by the checkpoints' names."""
    return tellback.run(
        list(data),
        model=[ScriptedLM(checkpoint(skill)) for skill in skills.values()],
        model_args=[{"model": name} for name in skills],
        **(
            {"reader": ScriptedLM(reader), "reader_args": {"model": reader_name}}
            if "captionqa" in data
            else {}
        ),
        data=data,
        output_path=folder,
        **settings,
    )
