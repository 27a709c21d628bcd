"""The `--data` of `report` and `export`: where each benchmark's data lies now."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tellback.results.task_run import TaskRun
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError, first_few, unknown

MovedData = str | Path | Mapping[str, str | Path] | None


def by_benchmark(given: MovedData, runs: Sequence[TaskRun]) -> dict[str, str]:
    names = {run.benchmark.name for run in runs}
    if not isinstance(given, Mapping):
        if given and len(names) > 1:
            raise InputError(
                f"These runs are of {first_few(sorted(names))}. Name the benchmark whose data has "
                "moved, as in --data BENCHMARK=PATH."
            )
        given = dict.fromkeys(names, given) if given else {}
    for name in given.keys() - names:
        raise unknown("benchmark in --data:", name, names)
    return {name: str(path) for name, path in given.items()}


def has_gone(run: TaskRun) -> str | None:
    """What to say if its data is no longer where the run found it."""
    data = run.record.options.get("data")
    if not (data and Path(data).is_absolute()) or user_path(data).exists():
        return None
    name = run.benchmark.name
    return f"The data of {name} is no longer at {data}. Say where it is: --data {name}=PATH."
