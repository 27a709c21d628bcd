"""One chat completion over HTTP, with retries. Anything but a real answer is a failure."""

import json
import threading
import time
from email.utils import parsedate_to_datetime
from typing import Any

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
from tellback.utils import limits
from tellback.utils.errors import excerpt
from tellback.utils.secrets import redact

_CONNECT_SECONDS = 5
_LIVENESS_SECONDS = 15
_LONGEST_WAIT = 120.0
_BACK_OFF = wait_exponential(0.5, max=8) + wait_random(0, 0.25)
_LONGEST_BODY = 16 * limits.REPLY_CHARACTERS


class ChatClient:
    def __init__(self, lm: Any) -> None:
        self._lm = lm
        self._verify = lm.verify_certificate and (lm.ca_cert_path or True)
        self._threads = threading.local()

    def complete(
        self,
        payload: dict[str, Any],
        stop: threading.Event,
        tries: int | None = None,
        timeout: float | None = None,
    ) -> Reply | Failure:
        retrying = Retrying(
            retry=retry_if_result(lambda answer: isinstance(answer, Failure) and answer.may_pass),
            stop=stop_after_attempt(tries or self._lm.max_retries),
            wait=_pause,
            sleep=stop.wait,  # type: ignore[arg-type]
            retry_error_callback=_last_answer,
        )
        return retrying(self._post, payload, timeout or self._lm.timeout, stop)

    def is_alive(self) -> bool:
        """Whether the server gives any HTTP answer at all."""
        url = self._lm.base_url.replace("/chat/completions", "/models")
        try:
            requests.get(
                url, headers=self._headers(), timeout=_LIVENESS_SECONDS, verify=self._verify
            ).close()
        except requests.RequestException:
            return False
        return True

    def _headers(self) -> dict[str, str]:
        return {name: v for name, v in self._lm.header.items() if v.strip() != "Bearer"}

    def _post(
        self, payload: dict[str, Any], timeout: float, stop: threading.Event
    ) -> Reply | Failure:
        if stop.is_set():
            return Failure("the run was stopped", may_pass=False)
        if not hasattr(self._threads, "session"):
            self._threads.session = requests.Session()
        try:
            with self._threads.session.post(
                self._lm.base_url,
                json=payload,
                headers=self._headers(),
                timeout=(_CONNECT_SECONDS, timeout),
                verify=self._verify,
                stream=True,
            ) as response:
                body = bytearray()
                for chunk in response.iter_content(1 << 16):
                    body += chunk
                    if len(body) > _LONGEST_BODY:
                        return Failure("the reply is too long", may_pass=False)
        except requests.RequestException as error:
            unreachable = isinstance(error, requests.ConnectionError) and "aborted" not in str(
                error
            )
            return Failure(type(error).__name__, is_fatal=unreachable)
        text, status = body.decode(errors="replace"), response.status_code
        if response.ok:
            return _completion(text)
        return Failure(
            f"HTTP {status}: {excerpt(redact(text), 200)}",
            may_pass=status in (408, 409, 429) or status >= 500,
            is_fatal=status in (401, 403, 404, 405),
            retry_after=_seconds(response.headers.get("Retry-After", "0")),
        )


def _last_answer(state: RetryCallState) -> Any:
    return state.outcome and state.outcome.result()


def _pause(state: RetryCallState) -> float:
    return float(min(max(_BACK_OFF(state), _last_answer(state).retry_after), _LONGEST_WAIT))


def _completion(body: str) -> Reply | Failure:
    try:
        parsed = json.loads(body)
        choice = parsed["choices"][0]
        text, ending = choice["message"]["content"], choice.get("finish_reason")
    except (ValueError, LookupError, TypeError, RecursionError):
        return Failure(f"no answer in {excerpt(redact(body), 200)}")
    if isinstance(text, list) and all(isinstance(part, dict) for part in text):
        text = "".join(str(part.get("text", "")) for part in text) or None
    broken_off = ending in ("error", "abort", "content_filter")
    if parsed.get("error") or broken_off or not isinstance(text, str):
        hint = "; raise max_gen_toks" if ending == "length" else ""
        reason = f"no content (finish_reason {excerpt(ending)}){hint}"
        return Failure(reason, may_pass=ending not in ("length", "content_filter"))
    usage = parsed.get("usage") if isinstance(parsed.get("usage"), dict) else {}
    asked, said = usage.get("prompt_tokens"), usage.get("completion_tokens")
    tokens = (asked, said) if isinstance(asked, int) and isinstance(said, int) else None
    return Reply(text, ending == "length", tokens)


def _seconds(retry_after: str) -> float:
    """The header holds a number of seconds or a date."""
    try:
        return float(retry_after)
    except ValueError:
        try:
            return parsedate_to_datetime(retry_after).timestamp() - time.time()
        except ValueError:
            return 0.0
