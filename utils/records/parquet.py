"""Reads a Parquet file a few rows at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tellback.utils import limits
from tellback.utils.errors import InputError
from tellback.utils.records.sizes import build_unpack_error, check_counts, get_unpacked_limit

_MAX_BATCH_ROWS = 32


def read_parquet_records(path: Path, skip: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Yields each row's location and fields, without the columns in `skip`."""
    import pyarrow
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        names = file.schema_arrow.names
        # Without an id, a row is known by its image.
        columns = [n for n in names if n not in skip or ("id" not in names and "image" in n)]
        largest = _measure_largest_chunk(path, file.metadata, columns)
        # A value that is stored once may stand in every row of a batch.
        size = max(1, min(_MAX_BATCH_ROWS, limits.UNPACKED_BYTES // max(1, largest)))
        index, bytes_left = 0, get_unpacked_limit(path)
        for batch in file.iter_batches(size, columns=columns, use_threads=False):
            # Images are not held, and many questions may share one.
            bytes_left -= sum(batch[name].nbytes for name in columns if "image" not in name.lower())
            if bytes_left < 0:
                raise build_unpack_error(path)
            for fields in batch.to_pylist():
                yield f"{path}, row index {index}", fields
                index += 1
    except MemoryError:
        raise build_unpack_error(path) from None
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError, KeyError) as error:
        raise InputError(f"{path}: damaged Parquet file ({error}). Copy it again.") from None


def _measure_largest_chunk(path: Path, metadata: Any, columns: Sequence[str]) -> int:
    """Returns the largest column chunk's size. Raises if the declared sizes exceed the limits."""
    check_counts(path, rows=metadata.num_rows)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    all_chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    prefixes = tuple(f"{name}." for name in columns)
    chunks = [chunk for chunk in all_chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]
    check_counts(path, cells=sum(chunk.num_values for chunk in chunks))
    sizes: list[int] = [chunk.total_uncompressed_size for chunk in chunks]
    if sum(sizes) > get_unpacked_limit(path):
        raise build_unpack_error(path)
    return max(sizes, default=0)
