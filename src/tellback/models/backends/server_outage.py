"""Waits for a server that has stopped answering."""

import logging
import threading
import time

from tellback.models.reply import Failure

logger = logging.getLogger(__name__)

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0
_SECONDS_BETWEEN_NOTICES = 15.0


class Outage:
    """Waits for a server through a restart or a rate limit, with one countdown for all requests."""

    def __init__(self) -> None:
        """Starts with no outage in progress."""
        self._lock = threading.Lock()
        self._start_time: float | None = None
        self._last_logged: float | None = None

    def end(self) -> None:
        """Resets the countdown, and logs that the server is back if the outage was logged."""
        with self._lock:
            if self._last_logged is not None:
                logger.info("The server answers again.")
            self._start_time = self._last_logged = None

    def wait(self, failure: Failure, patience: float, stop: threading.Event) -> bool:
        """Pauses before a retry. Returns False once the outage has lasted `patience` seconds."""
        began = time.monotonic()
        with self._lock:
            start_time = self._start_time = self._start_time or began
        pause = min(max((began - start_time) / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        deadline = start_time + patience
        if began + failure.retry_after >= deadline:
            return False
        until = min(began + max(pause, failure.retry_after), deadline)
        while (now := time.monotonic()) < until and not stop.is_set():
            self._log_countdown(failure, now, deadline)
            stop.wait(min(until - now, _SECONDS_BETWEEN_NOTICES))
        return not stop.is_set()

    def _log_countdown(self, failure: Failure, now: float, deadline: float) -> None:
        """Logs the time left until the run gives up, unless that was logged recently."""
        with self._lock:
            if self._last_logged is None or now - self._last_logged >= _SECONDS_BETWEEN_NOTICES:
                self._last_logged = now
                logger.warning(
                    "Waiting for the server (%s). The run gives up in %d:%02d.",
                    failure.reason,
                    *divmod(round(deadline - now), 60),
                )
