"""The order of checkpoints, which is the same in every output."""

import re
from collections.abc import Sequence

from more_itertools import map_reduce

from tellback.results.task_run import TaskRun
from tellback.utils.names import natural, series_of


def series(runs: Sequence[TaskRun]) -> dict[str, list[TaskRun]]:
    """The runs that have a step, by training run and in step order. Those whose names tell no
    series, such as `final`, join the only one."""
    stepped = sorted((run for run in runs if run.step is not None), key=lambda run: run.step or 0)
    named = {series_of(run.name) for run in stepped} - {""}
    steps = {run.step for run in stepped}
    if len(named) == 1 and len(steps) == len({run.name for run in stepped}):
        return {named.pop(): stepped}
    return dict(map_reduce(stepped, lambda run: series_of(run.name)))


def in_order(runs: Sequence[TaskRun]) -> list[TaskRun]:
    """Names that differ only in a step or in digits are sorted. Others stay as they were given."""
    member = {run: name for name, own in series(runs).items() for run in own}
    families = map_reduce(runs, lambda run: member.get(run, (re.sub(r"[0-9]+", "", run.name),)))
    return [
        run
        for own in families.values()
        for run in sorted(own, key=lambda run: (run.step or 0, natural(run.name)))
    ]
