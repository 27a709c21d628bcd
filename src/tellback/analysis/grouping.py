"""Groups and orders runs by data set, task, training run and level.

With `--vary`, the reader or the caption prompt is a factor, and each of its values is a level.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import TypedDict

from more_itertools import all_equal, all_unique, flatten, map_reduce, unique_everseen

from tellback.analysis.mismatches import (
    find_prompt_mismatches,
    find_reader_mismatches,
    find_shared_ids,
    get_must_match_options,
)
from tellback.tasks.benchmark import TaskRun
from tellback.utils import stats
from tellback.utils.errors import InputError, excerpt, unknown_name_error
from tellback.utils.names import natural_sort_key, strip_training_step


def group_by_training_run(runs: Sequence[TaskRun]) -> dict[str, list[TaskRun]]:
    """Groups the runs that have a step by training run, in step order. If there is only one
    training run, checkpoints with a name such as `final` join it."""
    stepped = sorted((run for run in runs if run.step is not None), key=lambda run: run.step or 0)
    named = {strip_training_step(run.name) for run in stepped} - {""}
    steps = {run.step for run in stepped}
    if len(named) == 1 and len(steps) == len({run.name for run in stepped}):
        return {named.pop(): stepped}
    return dict(map_reduce(stepped, lambda run: strip_training_step(run.name)))


def sort_by_checkpoint(runs: Sequence[TaskRun]) -> list[TaskRun]:
    """Sorts runs whose names differ only in a step or in digits. Other runs keep their order."""
    member = {run: name for name, members in group_by_training_run(runs).items() for run in members}
    families = map_reduce(runs, lambda run: member.get(run, (re.sub(r"[0-9]+", "", run.name),)))
    return [
        run
        for family in families.values()
        for run in sorted(family, key=lambda run: (run.step or 0, natural_sort_key(run.name)))
    ]


def group_by_kind(runs: Sequence[TaskRun]) -> list[list[TaskRun]]:
    """Groups the runs by task, data set and level, in checkpoint order and benchmark by
    benchmark."""
    return [
        sort_by_checkpoint(same_kind)
        for family in map_reduce(runs, lambda run: run.benchmark.family).values()
        for same_kind in map_reduce(family, lambda run: run.kind).values()
    ]


def group_for_pairing(runs: Sequence[TaskRun]) -> list[list[TaskRun]]:
    """Groups the runs to compare with each other: by task if possible, or else by benchmark."""
    groups: list[list[TaskRun]] = []
    for group in map_reduce(runs, lambda run: run.comparison_key).values():
        by_task = [same for same in map_reduce(group, lambda r: r.kind).values() if len(same) > 1]
        names = {run.name for run in group}
        unpaired = names - {run.name for run in flatten(by_task)}
        groups += [group] if unpaired and len(names) == len(group) > 1 else by_task
    return groups


def name_data_sets(runs: Sequence[TaskRun]) -> list[TaskRun]:
    """Returns the runs with their data set's name as `other_set`, for each benchmark that some
    folder has run on several sets. Each set then gets columns of its own."""
    names: dict[TaskRun, str] = {}
    for family in map_reduce(runs, _get_family_key).values():
        results = map_reduce(family, lambda run: (run.record.folder, run.record.benchmark))
        pairs = flatten(combinations(each, 2) for (_, name), each in results.items() if name)
        if all(a.record.is_of_result(b.record) for a, b in pairs):
            continue
        sets = _partition(family, lambda a, b: a.record.data_set.matches(b.record.data_set))
        for number, members in enumerate(sets, 1):
            name = members[0].record.data_set.name or "default"
            names |= dict.fromkeys(
                members, f"set {number}" if family[0].benchmark.is_private else name
            )
    return [run.replace(other_set=names[run]) if run in names else run for run in runs]


def separate_data_sets(runs: Sequence[TaskRun]) -> list[TaskRun]:
    """Returns the runs with an `other_set` wherever a benchmark's runs share no item, so that they
    are never paired. The same id may be a different question in another set."""

    def is_on_same_set(a: TaskRun, b: TaskRun) -> bool:
        is_one_result = a.record.folder == b.record.folder and a.record.is_of_result(b.record)
        return (is_one_result and a.task != b.task) or bool(find_shared_ids(a, b))

    new_names: dict[TaskRun, str] = {}
    fixed_item_runs = (run for run in runs if not run.definition.has_varying_items)
    for family in map_reduce(fixed_item_runs, lambda r: (_get_family_key(r), r.other_set)).values():
        sets = _partition(family, is_on_same_set)
        if len(sets) == 1:
            continue
        names = [members[0].record.data_set.name for members in sets]
        can_use_names = all(names) and all_unique(names) and not family[0].benchmark.is_private
        for number, (name, members) in enumerate(zip(names, sets, strict=True), 1):
            numbered = f"{family[0].other_set or 'set'} {number}"
            new_names |= dict.fromkeys(members, str(name) if can_use_names else numbered)
    return [run.replace(other_set=new_names[run]) if run in new_names else run for run in runs]


def _get_family_key(run: TaskRun) -> tuple[str | None, ...]:
    """Returns a key that is equal for runs on one benchmark, public set and split."""
    return run.benchmark.family, run.set_name, run.split


def _partition(
    runs: Sequence[TaskRun], belong_together: Callable[[TaskRun, TaskRun], bool]
) -> list[list[TaskRun]]:
    """Groups the runs, each with the first group in which it belongs with some member."""
    groups: list[list[TaskRun]] = []
    for run in runs:
        matching = (group for group in groups if any(belong_together(m, run) for m in group))
        if group := next(matching, None):
            group.append(run)
        else:
            groups.append([run])
    return groups


class RankAgreement(TypedDict):
    """How far two levels agree on the order of the same checkpoints."""

    benchmark: str
    factor: str
    a: str
    b: str
    checkpoints: int
    kendall: float | None
    spearman: float | None
    swapped: list[list[str]]  # the pairs of checkpoints that they order differently


def _name_reader_level(run: TaskRun) -> str:
    """Returns the last part of the name of a run's reader. Raises if no reader is recorded."""
    if run.record.model is None:
        raise InputError(f"{run.record.samples}: its reader is not recorded. Leave out --vary.")
    return run.record.model.name.rstrip("/").rpartition("/")[2]


def _name_prompt_level(run: TaskRun) -> str:
    """Returns a short name for a run's caption prompt. Raises if the prompt is not recorded."""
    if (options := get_must_match_options(run)) is None:
        raise InputError(
            f"{run.record.folder}: its captions came from a file that does not say how "
            "they were prompted. Leave out --vary, and each file gets a row of its own."
        )
    captioning = run.definition.captioning
    if (
        not captioning
        or options["task"] != captioning.name
        or run.benchmark.inherits_task(run.task)
    ):
        return str(options["task"])
    if text := options.get("prompt_text"):
        return excerpt(text, 30)
    if taxonomy := options.get("taxonomy"):
        return f"taxonomy {Path(taxonomy).stem}"
    return str(options.get("prompt", "default"))


FACTORS = {
    "reader": (_name_reader_level, find_reader_mismatches),
    "prompt": (_name_prompt_level, find_prompt_mismatches),
}


def assign_levels(runs: Sequence[list[TaskRun]], factor: str) -> list[list[TaskRun]]:
    """Labels each caption run with its reader or prompt, whichever `factor` names. Returns each
    run in a list of its own, once for each name, kind and set of replies."""
    if factor not in FACTORS:
        raise unknown_name_error("factor in --vary:", factor, FACTORS)
    name_level, find_mismatches = FACTORS[factor]
    levels: dict[TaskRun, tuple[str, str]] = {}
    caption_runs = (run for run in flatten(runs) if run.definition.reads)
    for family in map_reduce(caption_runs, lambda run: run.benchmark.family).values():
        representatives: list[TaskRun] = []
        names: Counter[str] = Counter()
        for run in family:
            name = name_level(run)
            matching = (first for first in representatives if not find_mismatches(first, run))
            if same_level := next(matching, None):
                levels[run] = levels[same_level]
            else:
                names[name] += 1
                levels[run] = factor, (f"{name} #{names[name]}" if names[name] > 1 else name)
                representatives.append(run)
    levelled = [run.replace(varied=levels.get(run)) for run in flatten(runs)]
    if all(all_equal(run.level for run in group) for group in group_across_levels(levelled)):
        raise InputError(
            f"No two of these runs of a caption task differ in their {factor}. Leave out --vary."
        )
    distinct = unique_everseen(
        levelled, lambda run: (run.name, run.kind, run.record.provenance.replies or id(run))
    )
    # One list for each task, so that a name clash in one benchmark renames no run of another.
    return [[run] for run in distinct]


def group_across_levels(runs: Sequence[TaskRun]) -> list[list[TaskRun]]:
    """Groups runs by task and data set, across the readers or prompts that `--vary` compares."""
    with_level = (run for run in runs if run.level)
    return list(
        map_reduce(
            with_level, lambda r: (r.benchmark.family, r.set_name, r.other_set, r.task)
        ).values()
    )


def compute_rank_agreements(runs: Sequence[TaskRun], factor: str) -> Iterator[RankAgreement]:
    """Yields Kendall's and Spearman's correlation of the checkpoints' scores under each pair of
    readers or prompts, for each task."""
    from scipy.stats import kendalltau

    for task_runs in group_across_levels(runs):
        levels: dict[str, dict[str, float]] = map_reduce(
            (run for run in task_runs if run.scored.score().value is not None),
            lambda run: run.varied[1] if run.varied else "",
            lambda run: (run.name, round(run.scored.score().value or 0.0, 12)),
            dict,
        )
        for (a, first), (b, second) in combinations(levels.items(), 2):
            names = [name for name in first if name in second]
            pairs = [(first[name], second[name]) for name in names]
            spearman, kendall = stats.spearman(pairs), None
            if spearman is not None:
                kendall = float(kendalltau(*zip(*pairs, strict=True))[0])
            yield RankAgreement(
                benchmark=task_runs[0].benchmark.family,
                factor=factor,
                a=a,
                b=b,
                checkpoints=len(names),
                kendall=kendall,
                spearman=spearman,
                swapped=[
                    [x, y]
                    for x, y in combinations(names, 2)
                    if (first[x] - first[y]) * (second[x] - second[y]) < 0
                ],
            )
