"""Rows of a `datasets` data set, from the hub or a folder, with images left undecoded."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tellback.utils.errors import InputError, RunError, TellbackError
from tellback.utils.records import Row
from tellback.utils.records.columns import collect_column_options


def is_saved_dataset(folder: Path) -> bool:
    """Returns whether `save_to_disk` wrote this folder."""
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def looks_like_hub_name(name: str) -> bool:
    path = Path(name)
    is_file_name = path.suffix in {".json", ".jsonl", ".csv", ".tsv", ".xlsx", ".parquet"}
    return len(path.parts) == 2 and not (is_file_name or name[0] in "./~" or path.parent.exists())


def read_dataset_rows(
    source: str, skip: Sequence[str] = (), options: object = None
) -> Iterator[Row]:
    """Yields the rows of the split `all`, or else of every split in order."""
    splits, column_options = _load_splits(source), collect_column_options(options)
    for name in ["all"] if "all" in splits else splits:
        split = splits[name]
        table = split.remove_columns([c for c in split.column_names if c in skip])
        batches = table.with_format("arrow").iter(batch_size=32)
        for index, fields in enumerate(row for batch in batches for row in batch.to_pylist()):
            row = Row(f"{source}, split {name}, row index {index}", fields, None, column_options)
            row.check_options()
            yield row


def _load_splits(source: str) -> dict[str, Any]:
    """Loads a Hugging Face data set from the hub or from disk, and returns its splits by name."""
    import datasets

    try:
        if is_saved_dataset(Path(source)):
            loaded = datasets.load_from_disk(source)
        else:
            loaded = datasets.load_dataset(source)
    except Exception as error:  # the library raises many unrelated types
        cause = str(error).strip().split("\n")[0]
        unreachable = isinstance(error, ConnectionError)
        kind: type[TellbackError] = RunError if unreachable else InputError
        raise kind(
            f"{source}: could not load this data set ({type(error).__name__}: {cause}). "
            "Check the name and your access, or give a local file as the option `data` (--data)."
        ) from None
    return dict(loaded) if isinstance(loaded, dict) else {"all": loaded}
