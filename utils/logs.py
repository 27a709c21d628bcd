"""Everything but a command's result goes to standard error, with no keys and no control codes."""

import ctypes
import io
import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from tellback.utils.secrets import redact

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_OUTPUT, _ERROR = 1, 2
_IS_A_LOG = "TELLBACK_TIMED_LOG"
_NO_BARS = ("TQDM_DISABLE", "HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS")


def printable(text: str) -> str:
    """Replace control codes, so that data and replies cannot steer the terminal."""
    return _CONTROL.sub("\ufffd", text)


def timed(text: str) -> str:
    now = time.strftime("%H:%M:%S")
    return "\n".join(f"{now} {line}" for line in text.split("\n"))


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = printable(redact(super().format(record)))
        return timed(text) if os.environ.get(_IS_A_LOG) else text


def keep_plain_if_redirected() -> None:
    """A long job's log gets the time of day on each line, and no library's progress bars. This goes
    through the environment, so that it holds for child processes too."""
    if not sys.stderr.isatty():
        os.environ.update(dict.fromkeys([_IS_A_LOG, *_NO_BARS], "1"))
        logging.captureWarnings(True)


class _Forgiving(io.FileIO):
    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except BrokenPipeError:
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self.fileno())
            return len(content)


def outlive_readers() -> None:
    """A run goes on if what reads its output has ended, as `head` does."""
    for name, descriptor in {"stdout": _OUTPUT, "stderr": _ERROR}.items():
        stream = getattr(sys, name)
        if stream is getattr(sys, f"__{name}__") and stream and not stream.isatty():
            raw = io.BufferedWriter(_Forgiving(descriptor, "w", closefd=False))
            setattr(
                sys,
                name,
                io.TextIOWrapper(raw, stream.encoding, stream.errors, line_buffering=True),
            )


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
