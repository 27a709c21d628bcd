"""The demo's data, written in the same formats as a user's own."""

import random
import shutil
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image, ImageDraw

from tellback.tasks.crai.scoring import DIMENSIONS, compute_composite
from tellback.tasks.crai.tables import SCORE_COLUMNS
from tellback.utils.files import make_folder, write_json_lines, write_lines
from tellback.utils.files.text import read_json


@dataclass(frozen=True)
class Scene:
    """A picture of one to three identical shapes on a plain background."""

    count: int
    color: str
    shape: str
    background: str = "white"

    @property
    def caption(self) -> str:
        """The scene's true caption, such as "Two red circles on a white background"."""
        number = ("One", "Two", "Three")[self.count - 1]
        plural = "s" if self.count > 1 else ""
        return f"{number} {self.color} {self.shape}{plural} on a {self.background} background."

    def draw(self, shift: int = 0) -> Image.Image:
        """Draws the scene, with its shapes moved `shift` pixels to the right."""
        image = Image.new("RGB", (SIDE, SIDE), self.background)
        pen = ImageDraw.Draw(image)
        radius = SIDE // (2 * self.count + 2)
        for index in range(self.count):
            centre = (SIDE * (2 * index + 1) // (2 * self.count) + shift, SIDE // 2, radius)
            if self.shape == "circle":
                pen.circle(centre[:2], radius, fill=self.color)
            else:
                pen.regular_polygon(centre, 4 if self.shape == "square" else 3, fill=self.color)
        return image


_SCENES = (
    Scene(1, "red", "circle"),
    Scene(2, "blue", "square"),
    Scene(1, "yellow", "triangle", "black"),
)
COLORS = ("red", "blue", "green", "yellow")
SHAPES = ("circle", "square", "triangle")
SIDE = 384


def _build_question(text: str, answer: str, choices: Any, category: str) -> dict[str, Any]:
    """Returns a multiple-choice question as an entry of `questions.jsonl`."""
    return {"question": text, "choices": list(choices), "answer": answer, "category": category}


def _build_scene_questions(scene: Scene) -> list[dict[str, Any]]:
    """Returns multiple-choice questions on a scene's shape, colour and background."""
    backgrounds = ("white", "black", "purple")
    return [
        _build_question("What shape is shown?", scene.shape, SHAPES, "Object"),
        _build_question(f"What color is the {scene.shape}?", scene.color, COLORS, "Attribute"),
        _build_question(
            "What color is the background?", scene.background, backgrounds, "Attribute"
        ),
    ]


def write_captionqa(folder: Path) -> Path:
    """Writes a demo CaptionQA set of photographs and drawn shapes, and returns its folder."""
    make_folder(folder)
    rows = []
    # Each entry is a question, its answer, then the distractors.
    photos = read_json(Path(__file__).with_name("photo_questions.json"))["questions"]
    for name, entries in photos.items():
        shutil.copyfile(str(files("sklearn") / "datasets" / "images" / name), folder / name)
        questions = [
            _build_question(entry[0], entry[1], entry[1:], "Photograph") for entry in entries
        ]
        rows.append({"id": name, "domain": "photographs", "images": [name], "questions": questions})
    for index, scene in enumerate(_SCENES):
        name = f"scene_{index}.png"
        scene.draw().save(folder / name)
        rows.append(
            {
                "id": name,
                "domain": "scenes",
                "images": [name],
                "questions": _build_scene_questions(scene),
            }
        )
    write_json_lines(folder / "questions.jsonl", rows)
    return folder


def write_claims(folder: Path) -> Path:
    """Writes a demo set of drawn shapes with true claims about each, and returns its folder."""
    make_folder(folder)
    rows = []
    for index, scene in enumerate(_SCENES):
        scene.draw().save(folder / (name := f"scene_{index}.png"))
        claims = [
            {"claim": f"There is a {scene.shape}.", "category": "Object"},
            {"claim": f"The {scene.shape} is {scene.color}.", "category": "Attribute"},
            {"claim": f"The background is {scene.background}.", "category": "Attribute"},
        ]
        rows.append({"image": name, "claims": claims, "reference": scene.caption})
    write_json_lines(folder / "claims.jsonl", rows)
    return folder


def write_crai(folder: Path) -> Path:
    """Writes a synthetic CRAI set. Each "generated" image is its reference with random faults,
    which its gold scores count. Later versions tend to have more faults."""
    rng = random.Random(0)
    references = [Scene(1 + n % 2, COLORS[n % 4], SHAPES[n % 3]) for n in range(8)]
    for name, numbers in {"train": range(4), "dev": range(4, 8)}.items():
        split = folder / name
        captions = ["id\timage_id\tversion\tcaption"]
        gold = ["\t".join(["id", *SCORE_COLUMNS, "CRAI_composite"])]
        for number in numbers:
            image_id, scene = f"img_{number + 1:03}", references[number]
            scene.draw().save(make_folder(split / "imgs" / "ref") / f"{image_id}.png")
            for version in (1, 2):
                item, generated = f"{image_id}_v{version}", _add_faults(scene, version / 3, rng)
                generated.draw().save(make_folder(split / "imgs" / "generated") / f"{item}.png")
                scores = _compute_gold_scores(scene, generated)
                captions.append(f"{item}\t{image_id}\tv{version}\t{scene.caption}")
                gold.append(
                    "\t".join(map(str, [item, *scores.values(), compute_composite(scores)]))
                )
        write_lines(split / "captions.tsv", captions)
        write_lines(split / "gold_human.tsv", gold)
    return folder


def _add_faults(scene: Scene, chance: float, rng: random.Random) -> Scene:
    """Returns the scene with each of its attributes changed with this probability."""
    return Scene(
        count=scene.count + 1 if rng.random() < chance else scene.count,
        color=COLORS[COLORS.index(scene.color) - 1] if rng.random() < chance else scene.color,
        shape=SHAPES[SHAPES.index(scene.shape) - 1] if rng.random() < chance else scene.shape,
        background="black" if rng.random() < chance else scene.background,
    )


def _compute_gold_scores(reference: Scene, generated: Scene) -> dict[str, float]:
    """Returns a score for each of CRAI's dimensions, from how two scenes differ."""
    shape, color = reference.shape == generated.shape, reference.color == generated.color
    setting = reference.background == generated.background
    invented = generated.count > reference.count
    scores = [(shape + color) / 2, setting, shape, color, invented]
    return dict(zip(DIMENSIONS, map(float, scores), strict=True))


def write_video(folder: Path) -> Path:
    """Writes two short clips in which a shape slides across the picture, with their questions."""
    make_folder(folder)
    rows = []
    for index, (scene, direction) in enumerate([(_SCENES[0], "right"), (_SCENES[2], "left")]):
        shifts = range(-80, 81, 16) if direction == "right" else range(80, -81, -16)
        with av.open(str(folder / f"{index}.mp4"), "w") as container:
            stream = container.add_stream("mpeg4", rate=5, width=SIDE, height=SIDE)
            for shift in shifts:
                frame = av.VideoFrame.from_ndarray(np.asarray(scene.draw(shift)))
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        movement = _build_question(
            "Which way does it move?", direction, ["left", "right", "up", "down"], "Motion"
        )
        reference = f"{scene.caption} It moves to the {direction}."
        row = {"id": f"clip_{index}", "video": f"{index}.mp4", "reference": reference}
        rows.append({**row, "questions": [*_build_scene_questions(scene), movement]})
    write_json_lines(folder / "questions.jsonl", rows)
    return folder
