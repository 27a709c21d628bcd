"""`tellback compare`."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tellback.analysis import comparison
from tellback.analysis.comparison_records import Comparison
from tellback.analysis.loading import Runs, load_runs, run_paths
from tellback.analysis.order import in_order
from tellback.analysis.scoreboard import formats
from tellback.commands.text_formats import TextOutput
from tellback.tasks.registry import IncludePath, Registry
from tellback.utils.errors import InputError
from tellback.utils.files import to_json
from tellback.utils.garbage import seldom_collected
from tellback.utils.render import latex
from tellback.utils.render.tables import latex_float, to_csv, to_markdown

_CSV_COLUMNS = (
    *("kind", "benchmark", "task", "metric", "run", "a", "b", "group", "label", "n", "value"),
    *("diff", "low", "high", "p", "detectable"),
)


@seldom_collected()
def compare(
    *runs: Runs,
    allow_different: bool = False,
    vary: str | None = None,
    format: str | None = None,
    output_path: str | Path | None = None,
    include_path: IncludePath = None,
) -> Comparison:
    """Scores with intervals, and paired differences, of run folders or stock `lm_eval` outputs."""
    output, paths = TextOutput.of(format, output_path), run_paths(runs)
    loaded = load_runs(paths, Registry(include_path), vary=vary)
    models = len({run.name for run in loaded})
    if not vary and len(paths) == models == 1:
        raise InputError(
            f"{paths[0]}: holds the results of only one model. Add a run to compare them with."
        )
    if not (vary or comparison.line_ups(loaded)):
        raise InputError(
            "No two of these runs share a benchmark. Give at least two runs of the same benchmark."
        )
    is_one_pair = len(paths) == models == 2  # which is b − a as typed
    ordered = loaded if is_one_pair else in_order(loaded)
    compared = comparison.compare(ordered, allow_different=allow_different, vary=vary)
    compared["files"] = output.write("comparison", partial(formatted, compared), compared["notes"])
    return compared


def formatted(compared: Comparison, name: str) -> str:
    board, below = compared["table"], compared["verdict"].split("\n") + compared["notes"]
    assert board is not None
    if name == "json":
        return to_json(compared) + "\n"
    if name == "markdown":
        opening = formats.to_markdown(board, with_notes=False)
        return f"{opening}\n{to_markdown(compared['tables'], below)}"
    if name == "latex":
        floats = [*formats.latex_floats(board), *map(latex_float, compared["tables"])]
        return latex.document(floats, below)
    kinds: dict[str, Sequence[Mapping[str, Any]]] = {
        "scores": compared["scores"],
        "pairs": compared["pairs"],
        "groups": compared["groups"],
    }
    rows = [
        {**record, "kind": kind} | dict(zip(("low", "high"), record["ci95"] or (), strict=False))
        for kind, records in kinds.items()
        for record in records
    ]
    return to_csv([_CSV_COLUMNS, *([*map(row.get, _CSV_COLUMNS)] for row in rows)])
