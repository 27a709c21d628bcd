"""A large set of numbered images, and checkpoints that are right about a known share of them."""

import random
import re

import tellback
from support import write_lines
from support.data import png
from support.models import ScriptedLM

DOMAINS = {"nat": 0.6, "doc": 0.3, "emb": 0.1}


def write_set(folder, count, questions=1):
    """The file is sorted by domain, so that its head is no fair sample."""
    folder.mkdir(parents=True)
    prefixes = [name for name, share in DOMAINS.items() for _ in range(round(share * count))]
    rows = []
    for index, prefix in enumerate(prefixes):
        (folder / f"{index}.png").write_bytes(png((*divmod(index, 256), 0)))
        asked = [
            {
                "question": f"What is fact {n}?",
                "choices": ["good", "bad", "other"],
                "answer": "good",
            }
            for n in range(questions)
        ]
        rows.append({"id": f"{prefix}_{index}", "images": [f"{index}.png"], "questions": asked})
    write_lines(folder / "questions.jsonl", rows)
    return folder


def is_right(skill, index):
    return random.Random(f"{skill} {index}").random() < skill


def captioner(skill):
    def script(seen):
        index = 256 * seen.colors[0][0] + seen.colors[0][1]
        return f"{'good' if is_right(skill, index) else 'bad'} {skill}"

    return script


def read(seen):
    stated = re.search(r"Caption:\n(good|bad)", seen.text)
    return seen.letter_of(stated[1]) if stated else "A"


class Field:
    """Checkpoints by name and skill, and a reader, which count their requests over all runs."""

    def __init__(self, skills, data, folder):
        self.models = {name: ScriptedLM(captioner(skill)) for name, skill in skills.items()}
        self.reader, self.data, self.folder = ScriptedLM(read), data, folder

    def run(self, benchmark="captionqa", **settings):
        given = {"model": list(self.models.values()), "reader": self.reader, "report": False}
        given |= {"model_args": [{"model": name} for name in self.models]}
        given |= {"reader_args": "model=reader", "data": self.data, "output_path": self.folder}
        return tellback.run(benchmark, **given | settings)

    @property
    def captioned(self):
        return {name: len(model.seen) for name, model in self.models.items()}
