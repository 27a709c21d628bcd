"""Tables of simulated ratings, and photographs of one colour to rate."""

import csv
import random

from PIL import Image

import tellback


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def rated_rows(prompts=12, seed=0, signal=1.0):
    """Four generators, each better than the last. `clip` sees that, and `signal` times the rest."""
    rng, rows = random.Random(seed), []
    for prompt in range(prompts):
        for generator in range(4):
            prior, own = 2 + generator / 2, rng.gauss(0, 0.7)
            rows.append(
                {
                    "id": f"p{prompt}g{generator}",
                    "text": f"prompt {prompt}",
                    "generator": f"g{generator}",
                    "fold": "train" if prompt < prompts * 2 // 3 else "test",
                    "mos": round(min(5, max(1, prior + own)), 1),
                    "clip": (prior + signal * own + rng.gauss(0, 0.4)) * 1e-6,
                    "noise": rng.uniform(1, 5),
                }
            )
    return rows


def score(table, predictions=None, flags=None, **options):
    given = {"data": table, "options": {"human": "mos", "judge": "clip"} | options}
    return tellback.score("ratings", predictions or table, **given | (flags or {}))


def write_photos(folder, count=6):
    """The redder a photograph is, the higher people have rated it."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(count):
        Image.new("RGB", (32, 32), (40 * number, 0, 0)).save(folder / f"{number}.png")
        human = {"mos": 1 + number * 0.8, "sharp": 5 - number * 0.8}
        rows.append({"image": f"{number}.png", "prompt": "Something red", **human})
    return write_table(folder / "photos.csv", rows)


def redness(seen):
    return round(seen.colors[-1][0] / 40)
