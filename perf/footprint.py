"""tellback's own time, peak memory and disk space, each case in a process of its own.

    python perf/footprint.py [--repeats 3] [CASE ...]

Importing tellback is not timed. Times are medians.
"""

import argparse
import base64
import io
import json
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fakes
from PIL import Image
from smoke import choose_size

import tellback
from tellback.tasks.options import FrameOptions
from tellback.utils.media.frames import sample_frames
from tellback.utils.media.images import check_images

ITEMS, QUESTIONS = choose_size((657, 33_027), (8, 40))
IMAGES = choose_size(2000, 2)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def read(root: Path, folder: str, captions: str = "captions.json") -> None:
    reader = {"reader": fakes.FakeModel(), "reader_args": "model=fake", "batch_size": 8}
    data = root / "questions"
    tellback.run(
        "captionqa", data=data, captions=data / captions, output_path=root / folder, **reader
    )


def caption(root: Path) -> None:
    settings = {"data": root / "images", "output_path": root / "fresh", "batch_size": 8}
    tellback.run("captionqa", task="captionqa_caption", model=fakes.FakeModel(), **settings)


def write_tsv(path: Path, size: int) -> None:
    """VLMEvalKit's layout. Each image has two questions, and the first names the second's row."""
    noise = Image.effect_noise((700, 700), 64).convert("RGB")
    noise.save(content := io.BytesIO(), "JPEG")
    with path.open("w", encoding="utf-8") as table:
        table.write("index\tquestion\tA\tB\tanswer\timage\n")
        while (index := table.tell()) < size:
            image = base64.b64encode(content.getvalue() + str(index).encode()).decode()
            table.write(f"{index}\tWhich comes first?\tred\tblue\tA\t{index + 1}\n")
            table.write(f"{index + 1}\t哪个在后面\tred\tblue\tB\t{image}\n")


def run_tsv(root: Path, limit: int | None) -> None:
    os.environ["TELLBACK_CACHE"] = str(root / "fresh/cache")
    models = {"model": fakes.FakeModel(), "reader": fakes.FakeModel(), "batch_size": 8}
    tellback.run(
        "captionqa", data=root / "large.tsv", limit=limit, output_path=root / "fresh/run", **models
    )


def score_captions(root: Path) -> None:
    """A step of 64 images with 16 candidates each, and 8 questions for every candidate."""
    rows = list(map(json.loads, (root / "questions/questions.jsonl").read_text().splitlines()[:64]))
    texts = json.loads((root / "questions/captions.json").read_text())
    captions = [f"{number} {texts[row['id']]}" for row in rows for number in range(16)]
    with tellback.CaptionScorer(fakes.FakeModel(), batch_size=8) as scorer:
        scorer.score(captions, [row["questions"][:8] for row in rows for _ in range(16)])


def grade(root: Path) -> None:
    reader = {"reader": fakes.FakeModel(), "reader_args": "model=fake", "batch_size": 8}
    data = {"data": root / "vdc", "captions": root / "vdc/captions.json"}
    tellback.run("answers", output_path=root / "fresh", **data, **reader)


def write_ratings(path: Path, count: int) -> None:
    """Each row is an item and a cluster of its own, which is the most work for the errors."""
    rng = random.Random(0)
    with path.open("w") as table:
        table.write("id,generator,mos,clip,other\n")
        for index in range(count):
            mos = round(rng.uniform(1, 5), 2)
            table.write(f"{index},g{index % 5},{mos},{rng.gauss(mos, 1)},{rng.gauss(mos, 2)}\n")


def rate(root: Path, judge: str, **more: object) -> None:
    options, table = {"human": "mos", "judge": judge}, root / "ratings.csv"
    tellback.score(
        "ratings", table, data=table, options=options, output_path=root / "fresh", **more
    )


def compare(root: Path, count: int) -> None:
    tellback.compare([root / f"run{index}" for index in range(count)])


def look_at_frames(root: Path, case: str) -> None:
    """As in a first run: find the frames, check the clip, and decode them."""
    os.environ["TELLBACK_CACHE"] = str(root / "fresh")
    frames = sample_frames(root / f"{case}.mp4", FrameOptions(frames=32).sampling)
    check_images(frames)
    for frame in frames:
        frame.getpixel((0, 0))


CASES = {
    "images": ("2,000 images of 1500×1500", caption),
    "questions": ("33,027 questions", lambda root: read(root, "fresh")),
    "again": ("The same again, when finished", lambda root: read(root, "run0", "captions0.json")),
    "compare2": ("compare of 2 such runs", lambda root: compare(root, 2)),
    "compare5": ("compare of 5 such runs", lambda root: compare(root, 5)),
    "compare10": ("compare of 10 such runs", lambda root: compare(root, 10)),
    "vdc": ("96,902 open questions, answered and graded", grade),
    "ratings": ("100,000 ratings of one judge", lambda root: rate(root, "clip")),
    "judges": ("The same for two judges, compared", lambda root: rate(root, "clip,other")),
    "calibrated": (
        "One judge, cross-validated with a covariate",
        lambda root: rate(root, "clip", calibrate=True, covariate="generator"),
    ),
    "tsv": ("A VLMEvalKit TSV of 2 GB", lambda root: run_tsv(root, None)),
    "tsv2": ("The same with --limit 2", lambda root: run_tsv(root, 2)),
    "scorer": ("CaptionScorer with 8,192 questions", score_captions),
    "minute": ("32 frames of a one-minute 720p clip", lambda root: look_at_frames(root, "minute")),
    "hour": ("32 frames of an hour-long 720p clip", lambda root: look_at_frames(root, "hour")),
}
CLIP_SECONDS = {"minute": choose_size(60, 2), "hour": 3600}
FINISHED_RUNS = {"again": 1, "compare2": 2, "compare5": 5, "compare10": 10}


def prepare(root: Path, cases: list[str]) -> None:
    data = fakes.write_questions(root / "questions", ITEMS, QUESTIONS)
    captions = json.loads((data / "captions.json").read_text())
    for index in range(max(FINISHED_RUNS.get(case, 0) for case in cases)):
        own = {name: f"{index} {text}" for name, text in captions.items()}  # so other replies too
        (data / f"captions{index}.json").write_text(json.dumps(own))
        read(root, f"run{index}", f"captions{index}.json")
    if "images" in cases:
        fakes.write_images(fakes.write_questions(root / "images", IMAGES, IMAGES), IMAGES, 1500)
    if "vdc" in cases:
        fakes.write_open_questions(root / "vdc", *choose_size((1027, 96_902), (4, 20)))
    if {"ratings", "judges", "calibrated"} & set(cases):
        write_ratings(root / "ratings.csv", choose_size(100_000, 100))
    if {"tsv", "tsv2"} & set(cases):
        write_tsv(root / "large.tsv", choose_size(2_000_000_000, 2_000_000))
    for case in CLIP_SECONDS.keys() & cases:
        fakes.write_clip(root / f"{case}.mp4", CLIP_SECONDS[case], (1280, 720))


def measure(root: Path, case: str) -> None:
    shutil.rmtree(root / "fresh", ignore_errors=True)
    idle, started = peak_megabytes(), time.perf_counter()
    CASES[case][1](root)
    print(json.dumps([time.perf_counter() - started, peak_megabytes(), peak_megabytes() - idle]))


def main(cases: list[str], repeats: int) -> None:
    with tempfile.TemporaryDirectory() as root:
        line = [sys.executable, __file__, "--root", root]
        subprocess.run([*line, "--prepare", *cases], check=True, stderr=subprocess.DEVNULL)
        for case in cases:
            measured = (
                json.loads(subprocess.check_output([*line, case], stderr=subprocess.DEVNULL))
                for _ in range(repeats)
            )
            seconds, peak, added = map(statistics.median, zip(*measured, strict=True))
            print(f"{CASES[case][0]}: {seconds:.1f} s, peak {peak:.0f} MB, {added:.0f} above idle")
            if case == "questions":
                size = sum(path.stat().st_size for path in Path(root, "fresh").rglob("*"))
                print(f"  The folder takes {size / QUESTIONS:,.0f} bytes a question.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--root", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--prepare", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.root is None:
        main(given.cases, given.repeats)
    elif given.prepare:
        prepare(given.root, given.cases)
    else:
        measure(given.root, *given.cases)
