"""Generation through a chat server, with several requests in flight."""

import queue
import threading
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from tellback.models.backends.server_requests import Server
from tellback.models.engine import Engine
from tellback.models.generation import Decoding
from tellback.models.prompt import RenderedRequest
from tellback.models.reply import Batch, Failure, Reply

_FAILURES_BEFORE_CHECK = 3
SILENCE_BEFORE_CHECK = 30.0  # seconds


class ServedEngine(Engine):
    path = "served"
    has_hidden_template = True

    def __init__(self, lm: Any, server: Server) -> None:
        super().__init__(lm)
        self._server = server

    def add_template_args(self, decoding: Decoding, arguments: Mapping[str, Any]) -> Decoding:
        """Returns the settings with the arguments merged into `chat_template_kwargs`."""
        if not arguments:
            return decoding
        user_kwargs = decoding.extras.get("chat_template_kwargs", {})
        return decoding.with_changes(chat_template_kwargs={**arguments, **user_kwargs})

    def generate(
        self, requests: Sequence[RenderedRequest], settings: Decoding, seed: int
    ) -> Generator[Batch, None, None]:
        """Sends the requests from several threads, and yields each result as it arrives."""
        waiting: queue.SimpleQueue[RenderedRequest] = queue.SimpleQueue()
        finished: queue.SimpleQueue[Batch | Exception] = queue.SimpleQueue()
        stop, concurrent = threading.Event(), self.lm._concurrent
        # A worker may run ahead by one reply, so that a crash loses only those in flight.
        uncached_slots = threading.Semaphore(concurrent)
        for request in requests:
            waiting.put(request)

        def work() -> None:
            """Sends waiting requests one at a time, and queues each reply or error."""
            while uncached_slots.acquire() and not stop.is_set():
                try:
                    request = waiting.get_nowait()
                    finished.put({request.key: self._server.send(request, settings, seed, stop)})
                except queue.Empty:
                    return
                except Exception as error:
                    finished.put(error)

        by_key = {request.key: request for request in requests}
        prompt_check = self._server.start_prompt_check(requests, settings, seed, stop)
        for _ in range(concurrent):
            threading.Thread(target=work, daemon=True).start()
        try:
            failures_in_a_row = 0
            for remaining in reversed(range(len(requests))):
                ((key, answer),) = (batch := self._wait_for_reply(finished, stop)).items()
                if prompt_check and isinstance(answer, Reply):
                    prompt_check.check_reply(by_key[key], answer)
                yield batch
                uncached_slots.release()
                if not isinstance(answer, Failure):
                    failures_in_a_row = 0
                elif (failures_in_a_row := failures_in_a_row + 1) >= _FAILURES_BEFORE_CHECK:
                    if remaining >= concurrent:
                        self._server.check_after_failures(answer, stop)
                    failures_in_a_row = 0
        finally:
            stop.set()
            uncached_slots.release(concurrent)

    def _wait_for_reply(
        self, finished: "queue.SimpleQueue[Batch | Exception]", stop: threading.Event
    ) -> Batch:
        """Waits for the next reply, and checks that the server is alive after each long silence."""
        while True:
            try:
                batch = finished.get(timeout=SILENCE_BEFORE_CHECK)
            except queue.Empty:
                self._server.check_after_silence(stop, lambda: not finished.empty())
                continue
            if isinstance(batch, Exception):
                raise batch
            return batch
