"""Calls from several threads, carried out together."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

from more_itertools import iter_except

from tellback.utils.errors import InputError, RunError

T = TypeVar("T")
U = TypeVar("U")


class Batcher(Generic[T, U]):
    """Whichever caller finds the work idle does it for all who are waiting by then. So there is no
    thread of its own to stop, and a lone caller never waits for company."""

    def __init__(self, work: Callable[[Sequence[T]], Sequence[U]]) -> None:
        self._work, self.turn = work, threading.Lock()
        self._waiting: deque[tuple[T, Future[U]]] = deque()

    def __call__(self, item: T) -> U:
        self._waiting.append((item, result := Future[U]()))
        with self.turn:
            if not result.done():
                calls = list(iter_except(self._waiting.popleft, IndexError))
                try:
                    self._settle(calls)
                finally:  # after Ctrl-C, the others must not wait for ever
                    for _, own in (call for call in calls if not call[1].done()):
                        own.set_exception(RunError("Scoring was interrupted in another thread."))
        return result.result()

    def _settle(self, calls: Sequence[tuple[T, Future[U]]]) -> None:
        try:
            for (_, own), value in zip(calls, self._work([c[0] for c in calls]), strict=True):
                own.set_result(value)
        except Exception as error:
            for call in calls:
                # One caller's input, such as a caption that is too long, must not fail the others.
                if isinstance(error, InputError) and len(calls) > 1:
                    self._settle([call])
                else:
                    call[1].set_exception(error)
