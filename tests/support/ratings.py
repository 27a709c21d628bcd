"""Simulated human and judge scores, enough of them to calibrate on."""

import random
from pathlib import Path

from tellback.tasks.crai.scoring import DIMENSIONS, Scores
from tellback.tasks.crai.tables import to_tsv
from tellback.utils.files import write_lines, write_text


def write_ratings(folder: Path, seed=0, judge_noise=0.25, dev=8) -> Path:
    """Quality falls with the version. The judge sees it through noise, and overrates everything.
    With no `judge_noise`, it rates at random."""
    rng, splits = random.Random(seed), {"train": range(1, 25), "dev": range(25, 25 + dev)}

    def scores(centre: float, noise: float, penalty: float) -> Scores:
        noisy = {name: min(1, max(0, rng.gauss(centre, noise))) for name in DIMENSIONS}
        return noisy | {"hp": penalty}

    for split, photos in splits.items():
        captions, human, judge = ["id\timage_id\tversion\tcategory\tcaption"], {}, {}
        for photo, version in ((photo, version) for photo in photos for version in range(1, 6)):
            name, quality = f"img_{photo:03}_v{version}", rng.gauss(0.9 - 0.13 * version, 0.15)
            category = ("objects", "people")[photo % 2]
            captions.append(f"{name}\timg_{photo:03}\tv{version}\t{category}\tsimulated")
            human[name] = scores(quality, 0.1, penalty=0.0)
            seen = rng.gauss(quality + 0.2, judge_noise) if judge_noise else rng.random()
            judge[name] = scores(seen, 0.1, penalty=0.3 * rng.random())
        write_lines(folder / split / "captions.tsv", captions)
        write_text(folder / split / "gold_human.tsv", to_tsv(human))
        write_text(folder / split / "judge.tsv", to_tsv(judge))
    return folder
