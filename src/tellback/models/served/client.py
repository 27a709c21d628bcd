"""One chat completion over HTTP, with retries. Anything but a real answer is a failure."""

import queue
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_result,
    stop_after_attempt,
    wait_exponential,
    wait_random,
)

from tellback.models.reply import Failure, Reply
from tellback.models.served.response import read_response
from tellback.utils import limits
from tellback.utils.errors import InputError
from tellback.utils.secrets import note_sent, revealed

_CONNECT_SECONDS = 5
_LIVENESS_SECONDS = 15
_LONGEST_WAIT = 15.0  # between tries; a longer Retry-After is left to the wait with a countdown
_BACK_OFF = wait_exponential(0.5, max=8) + wait_random(0, 0.25)
_LONGEST_BODY = 16 * limits.REPLY_CHARACTERS
UNREACHABLE = "no connection"


class ChatClient:
    def __init__(self, lm: Any) -> None:
        self._lm = lm
        self._verify = lm.verify_certificate and (lm.ca_cert_path or True)
        self._threads, address = threading.local(), urlsplit(lm.base_url)
        # requests would drop a user name that has no password, as in http://KEY@host.
        self._auth = (
            (unquote(address.username), "") if address.username and not address.password else None
        )
        try:
            self._headers = {name: v for name, v in lm.header.items() if v.strip() != "Bearer"}
        except ValueError as error:  # the harness names the variable that lacks a key
            raise InputError(str(error)) from None
        note_sent(self._headers.get("Authorization", ""))

    def complete(
        self,
        payload: Mapping[str, Any],
        stop: threading.Event,
        timeout: float,
        *,
        needs_text: bool = False,
        tries: int | None = None,
    ) -> Reply | Failure:
        def once() -> Reply | Failure:
            if stop.is_set():
                return Failure("the run was stopped", may_pass=False)
            answer = self._post(payload, timeout)
            is_answer = isinstance(answer, Reply) and not answer.cut_off and answer.refusal is None
            if needs_text and isinstance(answer, Reply) and is_answer and not answer.strip():
                where = ", with text only as reasoning" if answer.reasoning else ""
                return Failure(f"an empty reply{where}", is_empty=True)
            return answer

        return Retrying(
            retry=retry_if_result(_is_worth_a_try),
            stop=stop_after_attempt(tries or self._lm.max_retries),
            wait=lambda state: max(_BACK_OFF(state), _last_answer(state).retry_after),
            sleep=stop.wait,  # type: ignore[arg-type]
            retry_error_callback=_last_answer,
        )(once)

    def list_models(self) -> str | None:
        """The body of that listing, whatever its status. None if the server gives no answer."""
        url = self._lm.base_url.replace("/chat/completions", "/models")
        try:
            return requests.get(
                url,
                headers=self._headers,
                auth=self._auth,
                timeout=_LIVENESS_SECONDS,
                verify=self._verify,
            ).text
        except requests.RequestException:
            return None

    def _post(self, payload: Mapping[str, Any], timeout: float) -> Reply | Failure:
        """In a thread, since a socket's time-out starts anew with every byte that drips in."""
        session = vars(self._threads).pop("session", None) or requests.Session()
        opened: list[requests.Response] = []
        result: queue.SimpleQueue[Reply | Failure] = queue.SimpleQueue()
        threading.Thread(
            target=lambda: result.put(self._exchange(session, payload, timeout, opened)),
            daemon=True,
        ).start()
        try:
            answer = result.get(timeout=timeout)
        except queue.Empty:
            for response in opened:
                with suppress(ValueError, RuntimeError, OSError):  # it has just ended
                    response.raw.shutdown()
            return Failure(f"no whole reply within timeout={timeout:g} seconds")
        self._threads.session = session
        return answer

    def _exchange(
        self,
        session: requests.Session,
        payload: Mapping[str, Any],
        timeout: float,
        opened: list[requests.Response],
    ) -> Reply | Failure:
        try:
            with session.post(
                self._lm.base_url,
                json=revealed(payload),
                headers=self._headers,
                auth=self._auth,
                timeout=(_CONNECT_SECONDS, timeout + 1),
                verify=self._verify,
                stream=True,
            ) as response:
                opened.append(response)
                body = bytearray()
                for chunk in response.iter_content(1 << 16):
                    body += chunk
                    if len(body) > _LONGEST_BODY:
                        return Failure("the reply is too long", may_pass=False)
        except Exception as error:  # the caller must hear of it, or it would wait in vain
            is_down = isinstance(error, requests.ConnectionError) and "aborted" not in str(error)
            return Failure(
                f"{UNREACHABLE}: {type(error).__name__}" if is_down else type(error).__name__
            )
        retry_after = response.headers.get("Retry-After", "0")
        return read_response(response.status_code, body.decode(errors="replace"), retry_after)


def _is_worth_a_try(answer: Reply | Failure) -> bool:
    return isinstance(answer, Failure) and answer.may_pass and answer.retry_after <= _LONGEST_WAIT


def _last_answer(state: RetryCallState) -> Any:
    return state.outcome and state.outcome.result()
