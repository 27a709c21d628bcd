"""A world of numbered images, in every layout of data, with models that can do any task on it.

A task joins the suites by being registered. It gets the first layout that it can read. A model that
answers directly finds its replies from the task's own documents and filter, and the reader knows
lettered options, open answers, lists of claims, verdicts and grades.
"""

import json
import random
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import tellback
from support import claims
from support.clips import write_clip
from support.data import CRAI_HEADER, png, write_encqa
from support.models import ScriptedLM
from support.rated import write_table
from tellback.tasks.registry import Registry

THINGS = ["hat", "cup", "car", "door"]
COLOURS = ["red", "green", "blue", "black"]
TASKS = [
    name
    for benchmark in Registry().benchmarks
    for name in benchmark.tasks
    if not benchmark.get_task(name).control
]


def encode_number(number):
    """A colour that tells up to 512 images apart, even after a video codec."""
    return tuple(32 * (number // 8**place % 8) + 16 for place in range(3))


def decode_number(color):
    return sum(level // 32 * 8**place for place, level in enumerate(color))


def get_colour(image, thing):
    return random.Random(f"{image} {thing}").choice(COLOURS)


def state_facts(image):
    return [f"{thing} is {get_colour(image, thing)}." for thing in THINGS]


def draw_quality(cluster, member):
    """From 0 to 1. Most of it is shared within a cluster."""
    return (
        0.7 * random.Random(cluster).random() + 0.3 * random.Random(f"{cluster} {member}").random()
    )


def write_image(path, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(png(encode_number(number)))
    return path.name


def write_questions(folder, size, column="image"):
    """Each thing has a question with choices, an open question and a claim. The ids number rows."""
    rows = []
    for image in range(size):
        if column == "image":
            name = write_image(folder / f"{image}.png", image)
        else:
            name = write_clip(folder / f"{image}.mp4", [(encode_number(image), 100)]).name
        shared = {column: name, "reference": " ".join(state_facts(image))}
        for thing, fact in zip(THINGS, state_facts(image), strict=True):
            asked = {"question": f"Which {thing}?", "answer": get_colour(image, thing)}
            asked |= shared | {"category": thing}
            rows.append(asked | dict(zip("ABCD", COLOURS, strict=True)) | {"claim": fact})
            rows.append(asked | dict.fromkeys([*"ABCD", "claim"], ""))
    numbered = [{"id": number} | row for number, row in enumerate(rows)]
    return {"data": write_table(folder / "set.csv", numbered)}


def write_clip_questions(folder, size):
    return write_questions(folder, size, "video")


def write_ratings(folder, size):
    rows = [
        {"id": number, "image": write_image(folder / f"{number}.png", number)}
        | {"prompt": f"Scene {number // 4}", "human": 1 + 4 * draw_quality(*divmod(number, 4))}
        for number in range(4 * size)
    ]
    return {"data": write_table(folder / "set.csv", rows), "rubric": "alignment"}


def write_charts(folder, size):
    rows = [
        {"task": "retrieve_value", "encoding": ("length", "area")[image % 2]}
        | {"answer_type": "multiple_choice", "question": f"Which {thing}?", "options": COLOURS}
        | {"true_label": get_colour(image, thing), "image_path": f"{image}.png"}
        | {"image": {"bytes": png(encode_number(image)), "path": None}}
        for image in range(size)
        for thing in THINGS
    ]
    return {"data": write_encqa(folder / "set.parquet", rows)}


def write_cultural_ratings(folder, size):
    captions, golds = ["id\timage_id\tversion\tcaption"], [f"{CRAI_HEADER}\tcategory"]
    for number in range(4 * size):
        photo, version = divmod(number, 4)
        name, score = f"img_{photo:03}_v{version + 1}", round(draw_quality(photo, version), 2)
        write_image(folder / f"dev/imgs/ref/img_{photo:03}.png", photo)
        write_image(folder / f"dev/imgs/generated/{name}.png", number)
        captions.append(f"{name}\timg_{photo:03}\tv{version + 1}\tA scene")
        golds.append("\t".join(map(str, [name, *[score] * 4, 0, round(0.9 * score, 4), "scenes"])))
    (folder / "dev/captions.tsv").write_text("\n".join(captions))
    (folder / "dev/gold_human.tsv").write_text("\n".join(golds))
    return {"data": folder}


LAYOUTS = [
    write_questions,
    write_clip_questions,
    write_ratings,
    write_charts,
    write_cultural_ratings,
]


def read(seen):
    """A faultless reader. Where it cannot abstain, it picks the first option."""
    if "Options:" not in seen.text:
        return claims.read(seen)
    thing = re.search(r"Which (\w+)\?", seen.text)
    stated = thing and re.search(rf"{thing[1]} is (\w+)", seen.text)
    if "Options:\n" not in seen.text:
        return stated[1] if stated else "unknown"
    for option in (stated and stated[1], "Cannot answer from the caption"):
        if f". {option}\n" in seen.text:
            return seen.letter_of(option)
    return "A"


def check(seen):
    """A faultless checker."""
    is_true = claims.field(seen, "Claim") in state_facts(decode_number(seen.colors[0]))
    return "yes" if is_true else "no"


def measure_distance(reading, wanted):
    if isinstance(reading, dict) and isinstance(wanted, dict):
        return sum(measure_distance(value, wanted[name]) for name, value in reading.items())
    if isinstance(reading, int | float) and isinstance(wanted, int | float):
        return abs(reading - wanted)
    return 0 if reading == wanted else float("inf")


@dataclass
class World:
    """One task with `size` clusters of data."""

    task_name: str
    folder: Path
    size: int

    @cached_property
    def benchmark(self):
        return Registry().find(self.task_name)

    @cached_property
    def first_stage(self):
        return self.benchmark.get_task(self.task_name).chain[0]

    @cached_property
    def options(self):
        task, refusals = self.first_stage, []
        for write in LAYOUTS:
            (folder := self.folder / write.__name__).mkdir(parents=True)
            try:
                task.load_documents(task.options.parse(write(folder, 4)), inputs=True)
            except tellback.InputError as error:
                refusals.append(str(error))
                continue
            return write(folder, self.size)
        raise AssertionError(f"{self.task_name} reads none of the LAYOUTS: {refusals}")

    @cached_property
    def right_replies(self):
        """For each cluster, the right reply to each request, by its text and its last image."""
        task, by_cluster = self.first_stage, {}
        for doc in task.load_documents(task.options.parse(self.options), inputs=True):
            target, requests = doc["target"], task.build_requests(doc)
            spellings = [str(target), json.dumps(target), *map(str, range(10))]
            readings = task.parse_replies(list(task.filters)[-1], [doc] * len(spellings), spellings)
            for place, request in enumerate(requests):
                wanted = list(target.values())[place] if len(requests) > 1 else target
                distances = [measure_distance(reading, wanted) for reading in readings]
                key = identify_request(request.prompt.text, request.images[-1].getpixel((8, 8)))
                reply = spellings[distances.index(min(distances))]
                by_cluster.setdefault(doc["cluster"], {})[key] = reply
        return list(by_cluster.values())

    def build_model(self, seed, skill):
        """A model that is nearly always right about a share `skill` of the clusters, and mostly
        wrong about the others."""

        def draw_chance(cluster):
            return 0.95 if random.Random(f"{seed} {cluster}").random() < skill else 0.2

        def caption(seen):
            image = decode_number(seen.colors[-1])
            rng, chance = random.Random(f"{seed} caption {image}"), draw_chance(image)
            other = state_facts(rng.randrange(self.size))
            pairs = zip(state_facts(image), other, strict=True)
            said = [true if rng.random() < chance else wrong for true, wrong in pairs]
            return " ".join(fact for fact in said if rng.random() < 0.9)

        if self.first_stage.writes_captions:
            return caption
        replies = {}
        for cluster, right in enumerate(self.right_replies):
            rng, chance = random.Random(f"{seed} reply {cluster}"), draw_chance(cluster)
            other = rng.choice(self.right_replies).values()
            for (key, true), wrong in zip(right.items(), other, strict=True):
                replies[key] = true if rng.random() < chance else wrong
        return lambda seen: replies[identify_request(seen.text, seen.colors[-1])]

    def run(self, scripts, name="sweep", **settings):
        """Sweeps the models, which are given by name."""
        roles = {task.answered_by for task in self.benchmark.get_task(self.task_name).chain}
        helpers = {"reader": ScriptedLM(read), "checker": ScriptedLM(check)}
        given = {role: model for role, model in helpers.items() if role in roles}
        given |= {f"{role}_args": f"model={role}" for role in given}
        return tellback.run(
            self.benchmark.name,
            task=self.task_name,
            model=[ScriptedLM(script) for script in scripts.values()],
            model_args=[{"model": model} for model in scripts],
            options=self.options | settings.pop("options", {}),
            output_path=self.folder / name,
            report=False,
            **given | settings,
        )


def identify_request(text, color):
    return text.replace("<image>", "").strip(), decode_number(color)


def build_degenerate_models(world, sound):
    """Returns models by name. Those that say anything true say just what `sound` does."""
    first_replies = []

    def constant(seen):
        first_replies.append(sound(seen))
        return first_replies[0]

    def guess(seen):
        other = random.Random(f"{seen.text} {seen.colors}").randrange(world.size)
        if world.first_stage.writes_captions:
            return " ".join(state_facts(other))
        return random.Random(other).choice(list(world.right_replies[other].values()))

    padding = " ".join(f"unicorn{letter} is pink." for letter in "abcdefghij")
    return {
        "empty": lambda _: "",
        "refusing": lambda _: "I'm sorry, but I can't help with that.",
        "constant": constant,
        "repeated": lambda seen: " ".join([sound(seen)] * 6),
        "looping": lambda _: "It shows that " * 40,
        "padded": lambda seen: f"{sound(seen)} {padding}",
        "random": guess,
    }
