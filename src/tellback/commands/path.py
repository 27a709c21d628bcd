"""`tellback path`."""

from pathlib import Path

from tellback.harness.task_file import TASKS_FOLDER


def path() -> Path:
    """The folder for the harness's `--include_path`."""
    return TASKS_FOLDER
