"""`tellback table`."""

from collections.abc import Sequence
from pathlib import Path

from more_itertools import always_iterable

from tellback.analysis.loading import Runs, load_runs, run_paths
from tellback.analysis.scoreboard.build import scoreboard
from tellback.analysis.scoreboard.formats import FORMATS
from tellback.analysis.scoreboard.records import Scoreboard
from tellback.commands.text_formats import TextOutput
from tellback.tasks.registry import IncludePath, Registry
from tellback.utils.garbage import seldom_collected


@seldom_collected()
def table(
    *runs: Runs,
    columns: str | Sequence[str] | None = None,
    vary: str | None = None,
    allow_different: bool = False,
    format: str | None = None,
    output_path: str | Path | None = None,
    include_path: IncludePath = None,
) -> Scoreboard:
    """One table of run folders or stock `lm_eval` outputs, with a row for each checkpoint."""
    output = TextOutput.of(format, output_path)
    loaded = load_runs(run_paths(runs), Registry(include_path), vary=vary)
    chosen = list(always_iterable(columns))
    board = scoreboard(loaded, chosen, allow_different=allow_different, vary=vary)
    board["files"] = output.write("table", lambda name: FORMATS[name](board), board["notes"])
    return board
