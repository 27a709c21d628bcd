"""Reduces garbage collection, which slows down the building of a large data set."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS_PER_COLLECTION = 100_000  # the default is 700


@contextmanager
def reduce_garbage_collection() -> Iterator[None]:
    """Makes the garbage collector run less often inside the block, unless it is disabled."""
    original = gc.get_threshold()
    if original[0]:
        gc.set_threshold(max(original[0], _ALLOCATIONS_PER_COLLECTION), *original[1:])
    try:
        yield
    finally:
        gc.set_threshold(*original)
