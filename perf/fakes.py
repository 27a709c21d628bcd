"""A fake model and made-up sets of any size, for measuring tellback's own costs."""

import hashlib
import io
import json
import random
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from lm_eval.api.model import LM
from PIL import Image

DOMAINS = ("nat", "doc", "ecom", "emb")
KEYFRAME_EVERY = 250


def reply_to(text: str) -> str:
    """Varied, but always the same for one prompt."""
    rng = random.Random(hashlib.sha256(text.encode()).digest())
    if "JSON object" in text:
        return json.dumps({key: round(rng.random(), 2) for key in ("CEA", "CC", "CS", "CI", "HP")})
    if "Given answer:" in text:
        return rng.choice(["correct", "incorrect"])
    if "reply: unknown" in text:
        return f"a thing with the number {rng.randrange(1000)}"
    return f"Scene {rng.random()}" if "Describe" in text else rng.choice("ABC")


class FakeModel(LM):
    """Answers at once, after reading every image's pixels as a processor would."""

    MULTIMODAL = True

    def generate_until(self, requests: list) -> list[str]:
        for request in requests:
            for image in request.args[2]["visual"] if len(request.args) > 2 else []:
                image.getpixel((0, 0))
        return [reply_to(request.args[0]) for request in requests]

    def loglikelihood(self, requests: list) -> list:
        raise NotImplementedError

    loglikelihood_rolling = loglikelihood


def write_questions(folder: Path, items: int, questions: int) -> Path:
    """`questions` spread over `items`, in 24 categories, with a 250-word caption for each item."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for index in range(items):
        asked = [
            {"question": f"What is number {number} of the things in the picture?"}
            | {"choices": ["a cat", "a dog", "a lamp", "a tree"], "answer": "a cat"}
            | {"category": [f"Category {number % 24} - Part"]}
            for number in range(index, questions, items)
        ]
        media = {"images": [f"{index}.jpg"], "video": f"{index}.mp4"}
        rows.append({"id": f"{DOMAINS[index % 4]}_{index}", **media, "questions": asked})
    (folder / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    _write_captions(folder, [row["id"] for row in rows])
    return folder


def _write_captions(folder: Path, ids: list[str]) -> None:
    rng, words = random.Random(0), ["light", "table", "green", "beside", "small", "the"]
    captions = {name: " ".join(rng.choices(words, k=250)) for name in ids}
    (folder / "captions.json").write_text(json.dumps(captions))


def write_open_questions(folder: Path, clips: int, questions: int) -> None:
    """In VDC's layout, with a 250-word caption of each clip for each of its five kinds."""
    folder.mkdir(parents=True)
    kinds = ["detailed", "short", "background", "camera", "main_object"]
    pairs = [(f"clip-{number:032}", kind) for kind in kinds for number in range(clips)]
    for place, (clip, kind) in enumerate(pairs):
        asked = [
            {"question": f"What is number {number} of the things?", "answer": "a lamp on a table"}
            for number in range(place, questions, len(pairs))
        ]
        with (folder / f"{kind}.jsonl").open("a") as file:
            print(json.dumps({clip: asked}), file=file)
    _write_captions(folder, list(map("/".join, pairs)))


def write_images(folder: Path, count: int, side: int) -> None:
    content = io.BytesIO()
    Image.radial_gradient("L").resize((side, side)).convert("RGB").save(content, "JPEG")
    for index in range(count):  # the trailing bytes make each a different file
        (folder / f"{index}.jpg").write_bytes(content.getvalue() + str(index).encode())


def write_clip(path: Path, seconds: int, size: tuple[int, int] = (64, 64), rate: int = 30) -> None:
    """H.264 with B-frames and a keyframe every 250 frames, as x264 makes it by default. One such
    stretch is encoded, and then repeated."""
    picture = np.asarray(Image.radial_gradient("L").resize(size).convert("RGB"))
    with av.open(stretch := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate, {"preset": "veryfast", "sc_threshold": "0"})
        stream.codec_context.width, stream.codec_context.height = size
        for number in range(min(KEYFRAME_EVERY, seconds * rate)):
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.roll(picture, 8 * number, 1)))
            )
        container.mux(stream.encode())
    with av.open(io.BytesIO(stretch.getvalue())) as source, av.open(str(path), "w") as container:
        stream = container.add_stream_from_template(first := source.streams.video[0])
        for turn in range(-(-seconds * rate // KEYFRAME_EVERY)):
            source.seek(0)
            shift = round(Fraction(turn * KEYFRAME_EVERY, rate) / first.time_base)
            for packet in (own for own in source.demux(first) if own.size):
                packet.pts, packet.dts, packet.stream = (
                    packet.pts + shift,
                    packet.dts + shift,
                    stream,
                )
                container.mux(packet)
