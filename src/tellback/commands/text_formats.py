"""The `--format` that `table` and `compare` share."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tellback.tasks.options import user_path
from tellback.utils.errors import InputError, unknown
from tellback.utils.files import write_text

logger = logging.getLogger(__name__)

TERMINAL = "table"
_SUFFIXES = {".md": "markdown", ".tex": "latex", ".csv": "csv", ".json": "json"}
_NOT_TEXT = (".pdf", ".xlsx", ".xls", ".docx", ".png", ".svg", ".html", ".parquet")


@dataclass(frozen=True)
class TextOutput:
    format: str
    path: Path | None

    @classmethod
    def of(cls, name: str | None, output_path: str | Path | None) -> Self:
        path = None if output_path is None else user_path(output_path)
        if path and path.suffix.lower() in _NOT_TEXT:
            raise InputError(
                f"{path}: a table cannot be written as {path.suffix}. End --output_path in one of "
                f"{', '.join(_SUFFIXES)}."
            )
        name = name or (_SUFFIXES.get(path.suffix.lower(), "markdown") if path else TERMINAL)
        if name not in (known := [*_SUFFIXES.values(), TERMINAL]):
            raise unknown("--format", name, known)
        return cls("markdown" if path and name == TERMINAL else name, path)

    def write(
        self, kind: str, text_in: Callable[[str], str], notes: Sequence[str]
    ) -> dict[str, str]:
        """Returns the file, if one was asked for."""
        for note in notes if self.format == "csv" else []:  # which has no room for them
            logger.warning("%s", note)
        if self.path is None:
            return {}
        write_text(self.path, text_in(self.format))
        return {kind: str(self.path)}
