"""`tellback report`."""

from collections.abc import Sequence
from pathlib import Path

from more_itertools import always_iterable

from tellback.analysis.loading import Runs, load_runs, run_paths
from tellback.analysis.moved_data import MovedData, by_benchmark
from tellback.analysis.report.page import Settings, render
from tellback.results.folder import report_path
from tellback.tasks.options import user_path
from tellback.tasks.registry import IncludePath, Registry
from tellback.utils.errors import InputError
from tellback.utils.files import write_text
from tellback.utils.garbage import seldom_collected


@seldom_collected()
def report(
    *runs: Runs,
    output_path: str | Path,
    include_private_data: bool = False,
    include_path: IncludePath = None,
    data: MovedData = None,
    columns: str | Sequence[str] | None = None,
    vary: str | None = None,
) -> Path:
    """Write one HTML page that works offline, and return its path."""
    path = user_path(output_path)
    path = report_path(path) if path.is_dir() else path
    if path.suffix not in (".html", ".htm"):
        raise InputError(f"{path}: a report is an HTML file. End --output_path in .html.")
    loaded = load_runs(run_paths(runs), Registry(include_path), vary=vary)
    settings = Settings(
        with_private_data=include_private_data,
        data=by_benchmark(data, loaded),
        columns=list(always_iterable(columns)),
        vary=vary,
    )
    write_text(path, render(loaded, settings))
    return path
