"""With PERF_SMOKE=1 each script does very little work, so that a test can check that it runs."""

import os
from typing import TypeVar

T = TypeVar("T")


def choose_size(full: T, smoke: T) -> T:
    return smoke if os.environ.get("PERF_SMOKE") else full
