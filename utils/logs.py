"""Logging to standard error, with API keys and control codes removed."""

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
_STDOUT_FD, _STDERR_FD = 1, 2
_TIMESTAMPS_VARIABLE = "TELLBACK_TIMED_LOG"
_NO_BARS = ("TQDM_DISABLE", "HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS")


def replace_control_codes(text: str) -> str:
    """Replaces control codes with U+FFFD, so that data and replies cannot steer the terminal."""
    return _CONTROL.sub("\ufffd", text)


def prefix_lines_with_time(text: str) -> str:
    now = time.strftime("%H:%M:%S")
    return "\n".join(f"{now} {line}" for line in text.split("\n"))


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = replace_control_codes(redact(super().format(record)))
        return prefix_lines_with_time(text) if os.environ.get(_TIMESTAMPS_VARIABLE) else text


def use_plain_logs_if_redirected() -> None:
    """Adds timestamps and disables progress bars if standard error is not a terminal. The settings
    are environment variables, so child processes inherit them."""
    if not sys.stderr.isatty():
        os.environ.update(dict.fromkeys([_TIMESTAMPS_VARIABLE, *_NO_BARS], "1"))
        logging.captureWarnings(True)


class _BrokenPipeTolerantFile(io.FileIO):
    def write(self, content: Any) -> int:
        """Writes the bytes, and redirects the file to the null device once its pipe has closed."""
        try:
            return super().write(content)
        except BrokenPipeError:
            with open(os.devnull, "wb") as devnull:  # noqa: PTH123
                os.dup2(devnull.fileno(), self.fileno())
            return len(content)


def ignore_broken_pipes() -> None:
    """Makes standard output and error ignore a closed pipe, so that a run survives `| head`."""
    for name, descriptor in {"stdout": _STDOUT_FD, "stderr": _STDERR_FD}.items():
        stream = getattr(sys, name)
        if stream is getattr(sys, f"__{name}__") and stream and not stream.isatty():
            raw = io.BufferedWriter(_BrokenPipeTolerantFile(descriptor, "w", closefd=False))
            wrapper = io.TextIOWrapper(raw, stream.encoding, stream.errors, line_buffering=True)
            setattr(sys, name, wrapper)


def log_to_standard_error() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_RedactingFormatter("%(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("tellback").setLevel(logging.INFO)


@contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Sends standard output to standard error, for compiled code and child processes too."""
    _flush_stdout()
    original_stdout = os.dup(_STDOUT_FD)
    os.dup2(_STDERR_FD, _STDOUT_FD)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _flush_stdout()
        os.dup2(original_stdout, _STDOUT_FD)
        os.close(original_stdout)


def _flush_stdout() -> None:
    """Flushes Python's standard output, and the C library's buffers too."""
    sys.stdout.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)  # what compiled code has printed
