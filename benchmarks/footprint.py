"""tellback's own time and peak memory, each case in a process of its own.

python benchmarks/footprint.py
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fakes

import tellback
from tellback.utils.video import Sampling, sample_frames


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(kind: str, folder: Path) -> None:
    idle, started = peak_megabytes(), time.perf_counter()
    common = {"data": folder, "output_path": folder / "run", "batch_size": 8}
    if kind == "images":
        tellback.run("captionqa", task="captionqa_caption", model=fakes.FakeModel(), **common)
    elif kind == "questions":
        tellback.run(
            "captionqa", reader=fakes.FakeModel(), captions=folder / "captions.json", **common
        )
    else:
        for frame in sample_frames(folder / "0.mp4", Sampling(8)):
            frame.getpixel((0, 0))
    print(json.dumps([time.perf_counter() - started, peak_megabytes(), peak_megabytes() - idle]))


def prepare(root: Path) -> None:
    fakes.write_images(fakes.write_questions(root / "0", 2000, 2000), 2000, 1500)
    fakes.write_questions(root / "1", 66, 3303)
    fakes.write_questions(root / "2", 657, 33_027)
    (root / "3").mkdir()
    fakes.write_clip(root / "3/0.mp4", 600, (1280, 720))


def main() -> None:
    cases = {
        "2,000 images of 1500×1500": "images",
        "3,303 questions": "questions",
        "33,027 questions": "questions",
        "8 frames of a ten-minute 720p clip": "frames",
    }
    with tempfile.TemporaryDirectory() as root:
        subprocess.run([sys.executable, __file__, "prepare", root], check=True)
        for index, (name, kind) in enumerate(cases.items()):
            line = [sys.executable, __file__, kind, f"{root}/{index}"]
            seconds, peak, added = json.loads(
                subprocess.check_output(line, stderr=subprocess.DEVNULL)
            )
            print(f"{name}: {seconds:.1f} s, peak {peak:.0f} MB, {added:.0f} MB above idle")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    elif sys.argv[1] == "prepare":
        prepare(Path(sys.argv[2]))
    else:
        measure(sys.argv[1], Path(sys.argv[2]))
