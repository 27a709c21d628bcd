"""Simulations of `--race` and `--limit`, with checkpoints whose right answers are drawn at random.

    python perf/race.py [--seeds 1000] [--runs 3]

The simulations use the race's own rule, test and sampling. To show that the command does the same,
`--runs` seeds of the first case also go through `tellback.run`, with fake models that count their
requests.
"""

import argparse
import json
import re
import tempfile
from dataclasses import dataclass
from multiprocessing import Pool
from pathlib import Path
from statistics import median

import fakes
import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri
from smoke import choose_size

import tellback
from tellback.analysis.contest import Contest, compute_round_sizes
from tellback.results.observed import Items, Observed
from tellback.tasks.metrics import SHARE, share
from tellback.utils.stats.sampling import shuffle_stratified

SPREAD = [*np.linspace(0.42, 0.575, 12), 0.61]
Marks = NDArray[np.float64]  # by checkpoint, image and question


@dataclass(frozen=True)
class Case:
    title: str
    scores: list[float]
    images: int
    questions: int = 1
    within: float = 0.0  # the correlation of one checkpoint's results within an image


CASES = [
    Case("13 spread out, 10,000 items", SPREAD, choose_size(10_000, 100)),
    Case("13 spread out, 657 images of 13", SPREAD, 657, 13, 0.2),
    Case("13 equal, 10,000 items", [0.5] * 13, 10_000),
    Case("13 equal, 657 images of 13", [0.5] * 13, 657, 13, 0.2),
    Case("2 equal, 657 images of 13", [0.5] * 2, 657, 13, 0.2),
]


def drawn(case: Case, seed: int) -> Marks:
    """A question is right if a normal number is below the checkpoint's threshold. A correlation r
    between such results takes one of about sin(πr/2) between those numbers."""
    rng, shape = np.random.default_rng(seed), (case.images, case.questions)
    between, within = np.sin(np.pi / 2 * np.array([0.5, case.within]))

    def numbers() -> Marks:
        of_images = rng.normal(size=(case.images, 1))
        return np.sqrt(within) * of_images + np.sqrt(1 - within) * rng.normal(size=shape)

    common = np.sqrt(between) * numbers()
    return np.array(
        [common + np.sqrt(1 - between) * numbers() < ndtri(s) for s in case.scores], float
    )


def observed(marks: Marks, items: Items) -> Observed:
    return Observed(share("acc"), items, marks.ravel().tolist(), SHARE)


def items_of(images: int, questions: int) -> Items:
    return Items(
        [{"id": f"{i}/{q}", "cluster": str(i)} for i in range(images) for q in range(questions)]
    )


def raced(marks: Marks) -> Contest:
    names = list(map(str, range(len(marks))))
    contest = Contest(names, compute_round_sizes(marks.shape[1]))
    while running := contest.list_remaining(names):
        size = contest.sizes[contest.next_round]
        items = items_of(size, marks.shape[2])
        contest.record_round({"task": {n: observed(marks[int(n), :size], items) for n in running}})
    return contest


def one_race(case: Case, seed: int) -> tuple[float, bool]:
    """The saving, and whether any checkpoint with the best true score was stopped."""
    contest = raced(drawn(case, seed))
    best = [str(n) for n, score in enumerate(case.scores) if score == max(case.scores)]
    saving = len(case.scores) * case.images / sum(contest.reached.values())
    return saving, any(map(contest.get_defeats, best))


def covers(count: int, seed: int) -> bool:
    """The file is sorted by domain, and the domains differ in size, score and questions."""
    rng, images = np.random.default_rng(0), {}
    for domain, (size, score, questions) in enumerate(
        [(400, 0.75, 20), (180, 0.5, 8), (77, 0.2, 13)]
    ):
        for number, chance in enumerate(rng.beta(4 * score, 4 * (1 - score), size)):
            images[f"{domain}_{number}"] = (rng.random(questions) < chance).tolist()
    whole = np.mean(np.concatenate(list(images.values())))
    sample = shuffle_stratified({name: name[0] for name in images}, seed)[:count]
    pairs = [({"id": "", "cluster": name}, float(x)) for name in sample for x in images[name]]
    low, high = Observed.of(share("acc"), pairs).estimate.ci95
    return low <= whole <= high


class Reader(fakes.FakeModel):
    """Each caption says whether its question is to be answered rightly."""

    asked = 0

    def generate_until(self, requests: list) -> list[str]:
        Reader.asked += len(requests)
        texts = [request.args[0] for request in requests]
        return [
            re.search(rf"(\w)\. {text.split('Caption:')[1].split()[0]}", text)[1] for text in texts
        ]


def through_the_command(seed: int) -> tuple[int, int]:
    """The requests that `tellback.run` sends, and those that the simulation expects."""
    marks, Reader.asked = drawn(CASES[0], seed), 0
    order = shuffle_stratified({f"nat_{n}": "natural" for n in range(marks.shape[1])}, 0)
    question = {"question": "Which?", "choices": ["right", "wrong"], "answer": "right"}
    with tempfile.TemporaryDirectory() as folder:
        rows = [{"id": name, "questions": [question]} for name in sorted(order)]
        (data := Path(folder, "questions.json")).write_text(json.dumps(rows))
        captions = [
            {
                name: f"{'right' if mark else 'wrong'} {n}"
                for name, (mark,) in zip(order, own, strict=True)
            }
            for n, own in enumerate(marks)
        ]
        reader = {"reader": Reader(), "reader_args": "model=fake", "batch_size": 64}
        tellback.run("captionqa", data=data, captions=captions, race=True, **reader)
    return Reader.asked, sum(raced(marks).reached.values())


def main(seeds: int, runs: int) -> None:
    with Pool() as pool:
        for case in CASES:
            results = pool.starmap(one_race, [(case, seed) for seed in range(seeds)])
            savings, dropped = zip(*results, strict=True)
            low, high = np.percentile(savings, [10, 90])
            print(
                f"{case.title}: {median(savings):.1f} times fewer requests ({low:.1f} to {high:.1f}"
                f" in 80%); a best one stopped in {np.mean(dropped):.1%}",
                flush=True,
            )
        for count in (20, 50, 200):
            held = pool.starmap(covers, [(count, seed) for seed in range(seeds)])
            print(f"--limit {count} of 657: the interval covers the whole in {np.mean(held):.1%}")
    for seed in range(runs):
        print(
            "Seed {}: the command sent {:,}, the simulation {:,}".format(
                seed, *through_the_command(seed)
            )
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=3)
    main(**vars(parser.parse_args()))
