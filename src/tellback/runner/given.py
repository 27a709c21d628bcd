"""The `data` and `captions` of `tellback.run`, with any Python values in them turned into files."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from tellback.utils.errors import InputError
from tellback.utils.given_values import Rows, captions_file, rows_file

Data = str | Path | Rows | Mapping[str, str | Path | Rows] | None
_Captions = str | Path | Mapping[str, str] | Sequence[str | Path | Mapping[str, Any]]
Captions = _Captions | Mapping[str, _Captions] | None


def data_as_files(data: Any) -> Any:
    if isinstance(data, Mapping):
        if data.keys() & {"id", "question", "questions"}:
            raise InputError("data is a single row. Put it in a list, as in data=[row].")
        return {benchmark: data_as_files(own) for benchmark, own in data.items()}
    return data if isinstance(data, str | Path | None) else rows_file(data)


def captions_as_files(captions: Any, benchmarks: Collection[str]) -> Any:
    """A mapping goes from ids to captions, unless all its keys name benchmarks or tasks. A list
    holds one set's rows, or several sets."""
    if isinstance(captions, Mapping):
        if captions and all(key in benchmarks for key in captions):
            return {benchmark: captions_as_files(own, ()) for benchmark, own in captions.items()}
        if not captions and not benchmarks:
            raise InputError("captions is an empty mapping. Give a caption for each id.")
        return captions_file(_as_rows(captions)) if captions else None
    if isinstance(captions, list | tuple):
        if captions and all(isinstance(own, Mapping) and "id" in own for own in captions):
            return captions_file(captions)
        return [
            captions_file(_as_rows(own), f"captions-{number}") if isinstance(own, Mapping) else own
            for number, own in enumerate(captions, 1)
        ]
    return captions


def _as_rows(captions: Mapping[Any, str]) -> Rows:
    return ({"id": key, "caption": text} for key, text in captions.items())
