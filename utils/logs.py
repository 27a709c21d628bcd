"""Everything but a command's result goes to standard error, with no keys and no control codes."""

import ctypes
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from tellback.utils.secrets import redact

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_OUTPUT, _ERROR = 1, 2


def printable(text: str) -> str:
    """Replace control codes, so that data and replies cannot steer the terminal."""
    return _CONTROL.sub("\ufffd", text)


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(redact(super().format(record)))


def log_to_standard_error() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_RedactingFormatter("%(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("tellback").setLevel(logging.INFO)


@contextmanager
def output_diverted() -> Iterator[None]:
    """Send standard output to standard error, for compiled code and child processes too."""
    _flush()
    kept = os.dup(_OUTPUT)
    os.dup2(_ERROR, _OUTPUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _flush()
        os.dup2(kept, _OUTPUT)
        os.close(kept)


def _flush() -> None:
    sys.stdout.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)  # what compiled code has printed
