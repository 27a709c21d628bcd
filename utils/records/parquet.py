"""Read a Parquet file a few rows at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tellback.utils import limits
from tellback.utils.errors import InputError
from tellback.utils.records.sizes import check_counts, most_unpacked, unpacks_too_far

_BATCH = 32


def parquet_rows(path: Path, skip: Sequence[str]) -> Iterator[tuple[str, Any]]:
    import pyarrow
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        names = file.schema_arrow.names
        # Without an id, a row is known by its image.
        columns = [n for n in names if n not in skip or ("id" not in names and "image" in n)]
        largest = _largest_chunk(path, file.metadata, columns)
        # A value that is stored once may stand in every row of a batch.
        size = max(1, min(_BATCH, limits.UNPACKED_BYTES // max(1, largest)))
        index, room = 0, most_unpacked(path)
        for batch in file.iter_batches(size, columns=columns, use_threads=False):
            # Images are not held, and many questions may share one.
            room -= sum(batch[name].nbytes for name in columns if "image" not in name.lower())
            if room < 0:
                raise unpacks_too_far(path)
            for fields in batch.to_pylist():
                yield f"{path}, row index {index}", fields
                index += 1
    except MemoryError:
        raise unpacks_too_far(path) from None
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError, KeyError) as error:
        raise InputError(f"{path}: damaged Parquet file ({error}). Copy it again.") from None


def _largest_chunk(path: Path, metadata: Any, columns: Sequence[str]) -> int:
    """Checks the sizes that the file declares, and returns that of its largest piece."""
    check_counts(path, rows=metadata.num_rows)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    every = (group.column(index) for group in groups for index in range(group.num_columns))
    starts = tuple(f"{name}." for name in columns)
    chunks = [chunk for chunk in every if f"{chunk.path_in_schema}.".startswith(starts)]
    check_counts(path, cells=sum(chunk.num_values for chunk in chunks))
    sizes: list[int] = [chunk.total_uncompressed_size for chunk in chunks]
    if sum(sizes) > most_unpacked(path):
        raise unpacks_too_far(path)
    return max(sizes, default=0)
