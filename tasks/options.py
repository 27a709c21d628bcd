"""Task options, which travel under the one metadata key `tellback`."""

import os
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from tellback.utils.errors import InputError, excerpt, unknown

METADATA_KEY = "tellback"


class Options(BaseModel):
    """Each benchmark subclasses this with its own options."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    data: str | None = None
    allow_missing: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        for name in given:
            if name not in cls.model_fields:
                raise unknown("option", name, cls.model_fields)
        plain = {k: os.fspath(v) if isinstance(v, Path) else v for k, v in given.items()}
        try:
            return cls.model_validate({k: v for k, v in plain.items() if v is not None})
        except ValidationError as error:
            first = error.errors()[0]
            subject = (
                f"Option '{first['loc'][0]}' is {excerpt(first['input'])}"
                if first["loc"]
                else "Options"
            )
            raise InputError(f"{subject}: {first['msg'].removeprefix('Value error, ')}.") from None

    def generation_kwargs(self, task_name: str) -> dict[str, Any]:
        """Decoding settings that these options call for."""
        return {}

    def with_whole_paths(self) -> dict[str, Any]:
        """The options as a record that stays true in another working folder."""
        values = self.model_dump()
        for name in ("data", "captions", "taxonomy", "rubric", "videos"):
            if values.get(name) and user_path(values[name]).exists():
                values[name] = str(user_path(values[name]).absolute())
        return values

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self:
        return cls.parse(options_in(metadata, cls.model_fields))


def options_in(metadata: Mapping[str, Any], known: Mapping[str, Any]) -> Mapping[str, Any]:
    """The options in the harness's metadata. Misplaced ones would silently keep the defaults."""
    given = metadata.get(METADATA_KEY, {})
    misplaced = [key for key in metadata if key in known]
    misspelt = get_close_matches(METADATA_KEY, [k for k in metadata if k != METADATA_KEY], 1, 0.7)
    if misplaced or misspelt or not isinstance(given, Mapping):
        raise InputError(
            f"The metadata key '{[*misplaced, *misspelt, METADATA_KEY][0]}' is not understood. "
            """Write options as --metadata '{"tellback": {"name": "value"}}'."""
        )
    return given


def user_path(name: str | Path) -> Path:
    """A path from an option, where no shell has expanded `~`."""
    return Path(name).expanduser()
