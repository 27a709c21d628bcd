"""`tellback items`: one tidy table, with a row for each checkpoint and item."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from operator import itemgetter
from pathlib import Path
from typing import Any

from more_itertools import flatten

from tellback.analysis.comparability import align_runs
from tellback.analysis.grouping import sort_by_checkpoint
from tellback.analysis.loading import Runs, flatten_paths, load_runs
from tellback.analysis.report.items import format_question
from tellback.results.scored import Scored
from tellback.tasks.benchmark import TaskRun
from tellback.tasks.metrics import Metric
from tellback.tasks.options import user_path
from tellback.tasks.registry import IncludePath, Registry
from tellback.utils import stats
from tellback.utils.errors import InputError
from tellback.utils.files import open_atomically, to_json, write_json_lines, write_text
from tellback.utils.files.text import replace_lone_surrogates
from tellback.utils.garbage import reduce_garbage_collection
from tellback.utils.render.tables import to_csv

logger = logging.getLogger(__name__)

Value = str | int | float | None
ItemRow = dict[str, Value]
_ID_COLUMNS = ("checkpoint", "benchmark", "stage", "id", "cluster", "doc_id")
_TEXT_COLUMNS = ("question", "options", "target", "caption", "earlier_reply", "reply", "picked")
_PUBLIC_COLUMNS = (*_ID_COLUMNS, "picked", "unparsed")  # a reply may quote what is withheld


@reduce_garbage_collection()
def items(
    *runs: Runs,
    output_path: str | Path | None = None,
    rename: Mapping[str, str] | None = None,
    include_private_data: bool = False,
    include_path: IncludePath = None,
) -> list[ItemRow]:
    """Returns a row for each checkpoint and item, scored under the headline's filter, and writes
    the rows to `output_path` if given. `pandas.DataFrame` takes them as they are."""
    path = None if output_path is None else user_path(output_path)
    if path and path.suffix.lower() not in _WRITERS:
        raise InputError(f"{path}: end --output_path in one of {', '.join(_WRITERS)}.")
    loaded = load_runs(flatten_paths(runs), Registry(include_path), rename=rename)
    loaded = sort_by_checkpoint(loaded)
    parts = []
    for run in loaded:
        is_withheld = run.benchmark.is_private and not include_private_data
        parts.append(_build_columns(run, is_withheld=is_withheld))
        for note in run.notes:  # a table has no room for them
            shown = replace(note, examples=()) if is_withheld else note
            logger.warning("%s (%s, %s)", shown, run.name, run.record.label)
    # The rows keep every item, so only the warnings of the alignment apply.
    for mismatch in align_runs(loaded, allow_different=True).mismatches.values():
        logger.warning("%s", mismatch)
    if not include_private_data:
        for name in dict.fromkeys(run.benchmark.name for run in loaded if run.benchmark.is_private):
            logger.warning(
                "The data of %s is private, so its texts, labels and scores are left out. To "
                "include them, add --include_private_data.",
                name,
            )
    rows = _merge_into_rows(parts)
    if path:
        _WRITERS[path.suffix.lower()](path, rows)
    return rows


Columns = dict[tuple[int, str], Sequence[Any]]  # by their section of the table, and their name


def _build_columns(run: TaskRun, *, is_withheld: bool) -> Columns:
    """Returns one run's columns: ids, groups, texts and scores. With `is_withheld`, the values of
    all but the public columns are None."""
    scored, view, count = run.scored, run.benchmark.items, len(run.scored.docs)
    docs, marked = scored.docs, scored.marked()
    stage = f"{run.task}@{run.other_set}" if run.other_set else run.record.label
    id_values = [[run.name] * count, [run.benchmark.name] * count, [stage] * count]
    ids = [doc["id"] for doc in docs]
    id_values += [ids, [doc["cluster"] for doc in docs]]
    id_values.append([doc.get("inputs", {}).get("doc_id") for doc in docs])
    texts = [
        [doc["question"] if "question" in doc else format_question(run, doc) for doc in docs],
        [doc.get("options") or None for doc in docs],
        list(map(view.target, docs)),
        [doc.get("inputs", {}).get("caption") for doc in docs],
        [doc.get("inputs", {}).get("reply") for doc in docs],
        ["\n\n".join(r.refusal or r for r in scored.replies[doc["id"]]) for doc in docs],
        [outcome.get("picked") for _, outcome in marked],
    ]
    numbers = dict(_list_metric_columns(scored))
    for control in run.controls:
        if control.is_separate_task or control.observed is None:
            continue
        scores = _list_item_scores(control.observed.metric, control.observed.observations)
        by_id = dict(zip(control.observed.items.ids, scores, strict=True))
        # A cut caption may make claims that have no row here. The rest would misstate its score.
        if by_id.keys() <= set(ids):
            numbers[control.label] = list(map(by_id.get, ids))
        else:
            logger.warning(
                "The control '%s' has items of its own, so its scores are left out (%s, %s).",
                *(control.label, run.name, run.record.label),
            )
    taken = {*_ID_COLUMNS, *_TEXT_COLUMNS, *numbers}
    groups = {
        f"group_{group}" if group in taken else group: [doc["groups"].get(group) for doc in docs]
        for group in scored.groups
    }
    numbers = {
        f"metric_{n}" if n in (*_ID_COLUMNS, *_TEXT_COLUMNS) else n: numbers[n] for n in numbers
    }
    sections = [
        dict(zip(_ID_COLUMNS, id_values, strict=True)),
        groups,
        dict(zip(_TEXT_COLUMNS, texts, strict=True)),
        numbers,
    ]
    return {
        (position, name): [None] * count if is_withheld and name not in _PUBLIC_COLUMNS else values
        for position, section in enumerate(sections)
        for name, values in section.items()
    }


def _list_metric_columns(scored: Scored) -> Iterator[tuple[str, list[Any]]]:
    """Yields each metric's name and per-item values. A metric made of several numbers, such as a
    ratio, also gets a column for each number."""
    for metric in (metric for metric in scored.metrics.values() if not metric.only):
        observed = [metric.observe(doc, outcome) for doc, outcome in scored.marked()]
        yield metric.name, _list_item_scores(metric, observed)
        first = next((x for x in observed if x is not None), None)
        if isinstance(first, list | tuple) and all(isinstance(part, Real) for part in first):
            for position in range(len(first)):
                yield f"{metric.name}_{position + 1}", [x and x[position] for x in observed]


def _list_item_scores(metric: Metric, observations: Sequence[Any]) -> list[Any]:
    """Returns the metric's value on each observation alone, with booleans as 0 and 1."""
    if metric.estimator is stats.MEAN:
        return [int(x) if isinstance(x, bool) else x for x in observations]
    return [None if x is None else metric.value([x]) for x in observations]


def _merge_into_rows(parts: Sequence[Columns]) -> list[ItemRow]:
    """Merges the runs' columns into rows that all have every column, with one type per column."""
    columns: dict[str, list[Value]] = {}
    for key in sorted(dict.fromkeys(flatten(parts)), key=itemgetter(0)):
        values = [x for part in parts for x in part.get(key) or [None] * len(part[0, "id"])]
        is_optional = key[1] in ("doc_id", "options", "caption", "earlier_reply")
        if not is_optional or any(x is not None for x in values):
            # One benchmark's group may have the name of another's metric.
            columns[f"metric_{key[1]}" if key[1] in columns else key[1]] = _coerce_to_one_type(
                values
            )
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _coerce_to_one_type(values: Sequence[Any]) -> list[Value]:
    """Converts a column's values to all ints, all floats or all strings, keeping each None."""
    kinds = {type(x) for x in values if x is not None}
    if bool not in kinds and all(issubclass(kind, Real) for kind in kinds):
        number = int if all(issubclass(kind, Integral) for kind in kinds) else float
        return [None if x is None else number(x) for x in values]
    return [
        x if x is None else replace_lone_surrogates(str(x) if isinstance(x, str) else to_json(x))
        for x in values
    ]


def format_items_csv(rows: Sequence[ItemRow]) -> str:
    return to_csv([list(rows[0]), *(list(row.values()) for row in rows)])


def _write_parquet(path: Path, rows: Sequence[ItemRow]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    with open_atomically(path) as stream:
        parquet.write_table(pa.Table.from_pylist(rows), stream)


_WRITERS: dict[str, Callable[[Path, Sequence[ItemRow]], None]] = {
    ".csv": lambda path, rows: write_text(path, format_items_csv(rows)),
    ".parquet": _write_parquet,
    ".jsonl": write_json_lines,
}
