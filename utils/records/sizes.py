"""Size limits for a file of rows, which are checked before it is unpacked or held in memory."""

from pathlib import Path

from tellback.utils import limits
from tellback.utils.errors import InputError


def check_counts(path: Path, *, rows: int = 0, cells: int = 0) -> None:
    """Raises if a data file has more rows or cells than the limits allow."""
    if rows > limits.ROWS:
        raise InputError(
            f"{path}: has more than {limits.ROWS:,} rows. Split it into smaller files."
        )
    if cells > limits.CELLS:
        raise InputError(
            f"{path}: has more than {limits.CELLS:,} cells. Remove the rows and columns that are "
            "not needed."
        )


def get_unpacked_limit(path: Path) -> int:
    """Returns the most bytes to which a compressed file may expand, against zip bombs."""
    return limits.UNPACKED_BYTES + limits.UNPACKED_TIMES * path.stat().st_size


def build_unpack_error(path: Path) -> InputError:
    """Builds the error for a compressed file that expands beyond the size limit."""
    return InputError(
        f"{path}: unpacks to more than {limits.UNPACKED_BYTES:,} bytes plus "
        f"{limits.UNPACKED_TIMES} times its own size. Remove what is not needed, or save the "
        "table as CSV or JSON Lines."
    )
