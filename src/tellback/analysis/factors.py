"""A reader or a caption prompt that differs on purpose: its levels, and whether they agree."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import TypedDict

from more_itertools import flatten, map_reduce

from tellback.analysis.mismatches import matched_options, prompt_mismatches, reader_mismatches
from tellback.results.task_run import TaskRun
from tellback.utils import stats
from tellback.utils.errors import InputError, excerpt, unknown


class Agreement(TypedDict):
    """Between the orders in which two levels put the same checkpoints."""

    benchmark: str
    factor: str
    a: str
    b: str
    checkpoints: int
    kendall: float | None
    spearman: float | None
    swapped: list[list[str]]  # the pairs of checkpoints that they order differently


def _reader_of(run: TaskRun) -> str:
    if run.record.model is None:
        raise InputError(f"{run.record.samples}: its reader is not recorded. Leave out --vary.")
    return run.record.model.name.rstrip("/").rpartition("/")[2]


def _prompt_of(run: TaskRun) -> str:
    if (options := matched_options(run)) is None:
        raise InputError(
            f"{run.record.folder}: its captions came from a file that does not say how "
            "they were prompted. Leave out --vary, and each file gets a row of its own."
        )
    captioning = run.definition.captioning
    if not captioning or options["task"] != captioning.name or run.benchmark.borrows(run.task):
        return str(options["task"])
    if text := options.get("prompt_text"):
        return excerpt(text, 30)
    if taxonomy := options.get("taxonomy"):
        return f"taxonomy {Path(taxonomy).stem}"
    return str(options.get("prompt", "default"))


FACTORS = {"reader": (_reader_of, reader_mismatches), "prompt": (_prompt_of, prompt_mismatches)}


def with_levels(runs: Sequence[list[TaskRun]], factor: str) -> list[list[TaskRun]]:
    """Each caption task gets its level. Another task's replies that recur are kept once."""
    if factor not in FACTORS:
        raise unknown("factor in --vary:", factor, FACTORS)
    name_of, mismatches = FACTORS[factor]
    reading = [run for run in flatten(runs) if run.definition.reads]
    for own in map_reduce(reading, lambda run: run.benchmark.family).values():
        firsts: list[TaskRun] = []
        names: Counter[str] = Counter()
        for run in own:
            name = name_of(run)
            if alike := next((first for first in firsts if not mismatches(first, run)), None):
                run.level = alike.level
            else:
                names[name] += 1
                run.level = f"{factor} {name}" + (f" #{names[name]}" if names[name] > 1 else "")
                firsts.append(run)
    if not any(len({run.level for run in own}) > 1 for own in across_levels(reading)):
        raise InputError(
            f"No two of these runs of a caption task differ in their {factor}. Leave out --vary."
        )
    seen: set[tuple[object, ...]] = set()

    def is_new(run: TaskRun) -> bool:
        key, count = (run.name, run.kind, run.record.provenance.replies or id(run)), len(seen)
        seen.add(key)
        return len(seen) > count

    # Apart, so that a clash of names in another benchmark does not rename the caption task's run.
    return [[task] for task in flatten(runs) if is_new(task)]


def across_levels(runs: Sequence[TaskRun]) -> list[list[TaskRun]]:
    """The runs of each task that has levels."""
    levelled = (run for run in runs if run.level)
    return list(map_reduce(levelled, lambda r: (r.benchmark.family, r.set_name, r.task)).values())


def agreements(runs: Sequence[TaskRun], factor: str) -> Iterator[Agreement]:
    from scipy.stats import kendalltau

    for own in across_levels(runs):
        levels: dict[str, dict[str, float]] = map_reduce(
            (run for run in own if run.scored.score().value is not None),
            lambda run: str(run.level).removeprefix(f"{factor} "),
            lambda run: (run.name, round(run.scored.score().value or 0.0, 12)),
            dict,
        )
        for (a, first), (b, second) in combinations(levels.items(), 2):
            names = [name for name in first if name in second]
            pairs = [(first[name], second[name]) for name in names]
            spearman = stats.spearman(pairs)
            yield Agreement(
                benchmark=own[0].benchmark.family,
                factor=factor,
                a=a,
                b=b,
                checkpoints=len(names),
                kendall=None
                if spearman is None
                else float(kendalltau(*zip(*pairs, strict=True))[0]),
                spearman=spearman,
                swapped=[
                    [x, y]
                    for x, y in combinations(names, 2)
                    if (first[x] - first[y]) * (second[x] - second[y]) < 0
                ],
            )
