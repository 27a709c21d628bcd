"""Limits the requests in flight, for a server whose requests share one context."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)


class InFlightLimit:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._in_flight = 0
        self._entrance, self._changed = threading.Lock(), threading.Condition()

    @contextmanager
    def acquire_slot(self) -> Iterator[int]:
        """Waits until another request may be in flight, and yields the limit at that time."""
        with self._entrance, self._changed:
            self._changed.wait_for(lambda: self._in_flight < self.limit)
            self._in_flight += 1
            limit = self.limit
        try:
            yield limit
        finally:
            with self._changed:
                self._in_flight -= 1
                self._changed.notify_all()

    @contextmanager
    def exclude_others(self) -> Iterator[None]:
        """Waits until no request is in flight, and admits none meanwhile."""
        with self._entrance:
            with self._changed:
                self._changed.wait_for(lambda: self._in_flight == 0)
            yield

    def halve(self, too_many: int) -> None:
        """Halves the limit, once for all the requests that failed under the limit `too_many`."""
        with self._changed:
            if self.limit >= too_many:
                self.limit = too_many // 2
                logger.warning(
                    "Requests fit alone but not together: going on with %d at a time.", self.limit
                )
