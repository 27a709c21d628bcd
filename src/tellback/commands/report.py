"""`tellback report`."""

from pathlib import Path

from tellback.analysis.loading import Runs, load_runs, run_paths
from tellback.analysis.report.page import render
from tellback.runs.folder import report_path
from tellback.tasks.options import user_path
from tellback.tasks.registry import IncludePath, Registry
from tellback.utils.errors import InputError
from tellback.utils.files import write_text


def report(
    *runs: Runs,
    output_path: str | Path,
    include_crai_data: bool = False,
    include_private_data: bool = False,
    include_path: IncludePath = None,
) -> Path:
    """Write one HTML page that works offline, and return its path.

    `include_crai_data` is another name for `include_private_data`.
    """
    path = user_path(output_path)
    path = report_path(path) if path.is_dir() else path
    if path.suffix not in (".html", ".htm"):
        raise InputError(f"{path}: a report is an HTML file. End --output_path in .html.")
    loaded = load_runs(run_paths(runs), Registry(include_path))
    write_text(path, render(loaded, with_private_data=include_private_data or include_crai_data))
    return path
