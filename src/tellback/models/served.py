"""Replies from an OpenAI-compatible server.

The harness's model builds each payload. The sending is ours, because the harness turns failed
requests into empty answers, ignores Retry-After, and loses every reply when one request fails.
"""

import json
import queue
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from lm_eval.models.api_models import create_image_prompt
from lm_eval.models.utils import resize_image

from tellback.models.chat_client import ChatClient
from tellback.models.engine import Engine, RenderedRequest
from tellback.models.generation import Decoding
from tellback.models.reply import Batch, Failure, Reply
from tellback.utils.errors import RunError
from tellback.utils.secrets import redact

_FAILURES_BEFORE_PROBE = 3
_SHORTEST_KEY_IN_A_REPLY = 12  # a stand-in key such as "secret" is also a word in captions
_SILENCE_BEFORE_PROBE = 30.0  # seconds


class ServedEngine(Engine):
    path = "served"

    def __init__(
        self, lm: Any, *, trust_timeout: bool = False, image_max_side: int | None = None
    ) -> None:
        super().__init__(lm)
        self._client = ChatClient(lm)
        self._trust_timeout = trust_timeout
        self._image_max_side = image_max_side  # the harness's own client ignores it

    def generate(
        self, requests: Sequence[RenderedRequest], settings: Decoding, seed: int
    ) -> Iterator[Batch]:
        settings.refuse_expected_ratings("a server")
        waiting: queue.SimpleQueue[RenderedRequest] = queue.SimpleQueue()
        finished: queue.SimpleQueue[Batch | Exception] = queue.SimpleQueue()
        stop = threading.Event()
        # A worker may run ahead by one reply, so that a crash loses only those in flight.
        unstored = threading.Semaphore(self.lm._concurrent)
        for request in requests:
            waiting.put(request)

        def work() -> None:
            while unstored.acquire() and not stop.is_set():
                try:
                    finished.put(self._ask(waiting.get_nowait(), settings, seed, stop))
                except queue.Empty:
                    return
                except Exception as error:
                    finished.put(error)

        for _ in range(self.lm._concurrent):
            threading.Thread(target=work, daemon=True).start()
        try:
            failures_in_a_row = 0
            for remaining in reversed(range(len(requests))):
                batch = self._next(finished)
                yield batch
                unstored.release()
                failed = any(isinstance(answer, Failure) for answer in batch.values())
                failures_in_a_row = failures_in_a_row + 1 if failed else 0
                if failures_in_a_row >= _FAILURES_BEFORE_PROBE and remaining >= self.lm._concurrent:
                    self._give_up_if(self._probe(tries=2), "fails every request")
                    failures_in_a_row = 0
        finally:
            stop.set()
            unstored.release(self.lm._concurrent)

    def _next(self, finished: "queue.SimpleQueue[Batch | Exception]") -> Batch:
        while True:
            try:
                reply = finished.get(timeout=_SILENCE_BEFORE_PROBE)
            except queue.Empty:
                if not self._trust_timeout and not self._client.is_alive() and finished.empty():
                    silent = Failure("if it is only slow, set timeout= in its arguments")
                    self._give_up_if(silent, "has stopped answering")
                continue
            if isinstance(reply, Exception):
                raise reply
            return reply

    def check_reachable(self) -> None:
        """Fail only on what no later request could get past."""
        failure = self._probe(tries=1)
        self._give_up_if(failure if failure and failure.is_fatal else None, "cannot be used")

    def _probe(self, tries: int) -> Failure | None:
        messages = [{"role": "user", "content": "Reply with OK."}]
        payload = self._payload(messages, Decoding(max_gen_toks=4), seed=0)
        answer = self._client.complete(payload, threading.Event(), tries=tries, timeout=10)
        return answer if isinstance(answer, Failure) else None

    def _give_up_if(self, failure: Failure | None, verdict: str) -> None:
        if failure is not None:
            raise RunError(
                redact(f"The server at {self.lm.base_url} {verdict} ({failure.reason}). ")
                + "Check base_url, model and the key, then run the same command again."
            )

    def _payload(self, messages: Any, settings: Decoding, seed: int) -> dict[str, Any]:
        payload: dict[str, Any] = self.lm._create_payload(
            messages,
            generate=True,
            gen_kwargs=settings.as_kwargs(),
            seed=seed,
            eos=self.lm._eos_string,
        )
        return {key: value for key, value in payload.items() if (key, value) != ("stop", [])}

    def _ask(
        self, request: RenderedRequest, settings: Decoding, seed: int, stop: threading.Event
    ) -> Batch:
        messages = json.loads(request.context.prompt)
        if request.images:
            images = [resize_image(i, max_dimension=self._image_max_side) for i in request.images]
            messages = create_image_prompt(images, messages)
        answer = self._client.complete(self._payload(messages, settings, seed), stop)
        if isinstance(answer, Failure):
            return {request.key: Failure(redact(answer.reason))}
        text = answer.text
        if end_of_reasoning := getattr(self.lm, "think_end_token", None):
            text = text.split(end_of_reasoning)[-1].lstrip()
        text = redact(text, _SHORTEST_KEY_IN_A_REPLY)
        return {request.key: Reply(text, answer.cut_off, answer.tokens)}
