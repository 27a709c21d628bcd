"""Python's garbage collector walks every document again and again while a large set is built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS_BETWEEN_WALKS = 100_000  # Python's own is 700


@contextmanager
def seldom_collected() -> Iterator[None]:
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], _ALLOCATIONS_BETWEEN_WALKS), *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)
