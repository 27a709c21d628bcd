"""Prepare the next items in another thread while the present one is in use."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def ahead(prepare: Callable[[T], U], items: Iterable[T], count: int) -> Iterator[U]:
    pool = ThreadPoolExecutor(max_workers=1)
    futures = (pool.submit(prepare, item) for item in items)
    try:
        coming = deque(islice(futures, count))
        while coming:
            coming.extend(islice(futures, 1))
            yield coming.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
