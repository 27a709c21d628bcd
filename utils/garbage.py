"""Run the garbage collector less often, since it slows the building of a large set."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS_BETWEEN_WALKS = 100_000  # the default is 700


@contextmanager
def seldom_collected() -> Iterator[None]:
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], _ALLOCATIONS_BETWEEN_WALKS), *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)
