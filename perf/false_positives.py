"""How often is each kind of verdict given for equal models, and how often for unequal ones?

    python perf/false_positives.py [--sweeps 10] [--trials 400]

Each sweep has 12 equal checkpoints and a worse one, on 40 clusters, and every pair of them is one
trial. The exit status is 1 if a rate is clearly above its level.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from multiprocessing import Pool
from pathlib import Path

from scipy.stats import binom
from smoke import choose_size
from tabulate import tabulate

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import trials, world

Verdicts = dict[str, list[bool]]  # by kind
LEVEL = 0.05


def try_task(task: str, sweeps: int) -> tuple[Verdicts, Verdicts]:
    false, true = defaultdict(list), defaultdict(list)
    for seed in range(1, sweeps + 1):  # the tests use the seed 0
        with tempfile.TemporaryDirectory() as folder:
            data = world.World(task, Path(folder), 40)
            found = trials.compare_checkpoints(data, choose_size(12, 2), f"{task} {seed}")
        for totals, verdicts in zip((false, true), found, strict=True):
            for kind in verdicts:
                totals[kind] += verdicts[kind]
    return false, true


def try_other_verdict(kind: str, count: int, is_real: bool) -> list[bool]:
    run_trial, verdicts = trials.OTHER_VERDICTS[kind][0], []
    for seed in range(100, 100 + count):
        with tempfile.TemporaryDirectory() as folder:
            verdicts.append(run_trial(Path(folder), seed, is_real))
    return verdicts


def describe_rate(verdicts: list[bool]) -> str:
    return f"{sum(verdicts) / len(verdicts):.1%} of {len(verdicts):,}"


def main(sweeps: int, count: int) -> None:
    tasks, kinds = choose_size(world.TASKS, world.TASKS[:1]), list(trials.OTHER_VERDICTS)
    with Pool() as pool:
        by_task = pool.starmap(try_task, [(task, sweeps) for task in tasks], 1)
        equal = pool.starmap(try_other_verdict, [(kind, count, False) for kind in kinds], 1)
        real = pool.starmap(try_other_verdict, [(k, max(1, count // 8), True) for k in kinds], 1)
    rows, too_high = [], []

    def add_row(kind: str, false: list[bool], true: list[bool], level: float, worst: str) -> None:
        rows.append([kind, describe_rate(false), worst, describe_rate(true)])
        if binom.sf(sum(false) - 1, len(false), level) < 0.001:
            too_high.append(kind)

    for kind in dict.fromkeys(kind for false, _ in by_task for kind in false):
        having = {t: pair for t, pair in zip(tasks, by_task, strict=True) if kind in pair[0]}
        rates = {t: sum(false[kind]) / len(false[kind]) for t, (false, _) in having.items()}
        worst = max(rates, key=rates.get)
        false, true = ([x for pair in having.values() for x in pair[at][kind]] for at in (0, 1))
        add_row(kind, false, true, LEVEL, f"{rates[worst]:.1%} ({worst})")
    for kind, false, true in zip(kinds, equal, real, strict=True):
        add_row(kind, false, true, trials.OTHER_VERDICTS[kind][1], "")
    headings = ["Verdict", "For equal models", "In the worst task", "For unequal models"]
    print(tabulate(rows, headings, tablefmt="github"))
    if too_high:
        sys.exit(f"Given too often: {', '.join(too_high)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=10)
    parser.add_argument("--trials", type=int, default=400, dest="count")
    main(**vars(parser.parse_args()))
