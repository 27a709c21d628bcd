"""One chat completion over HTTP, with retries. Anything but a real answer is a failure."""

import json
import queue
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
from more_itertools import always_iterable
from pydantic import TypeAdapter, ValidationError
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_result,
    stop_after_attempt,
    wait_exponential,
    wait_random,
)

from tellback.models.backends.server_keys import build_headers
from tellback.models.mean_rating import Token
from tellback.models.record import ANSWERED_AS
from tellback.models.reply import Failure, Reply
from tellback.utils import limits
from tellback.utils.errors import excerpt
from tellback.utils.secrets import redact, unwrap_secrets

_CONNECT_SECONDS = 5
LIVENESS_SECONDS = 15
_MAX_RETRY_WAIT = 15.0  # between tries; a longer Retry-After is left to the wait with a countdown
_BACK_OFF = wait_exponential(0.5, max=8) + wait_random(0, 0.25)
_MAX_BODY_BYTES = 16 * limits.REPLY_CHARACTERS
UNREACHABLE = "no connection"
ONLY_REASONING = "with text only as reasoning"
_FILTERED = re.compile(
    r"content[_ ](?:filter|policy|management policy)|ResponsibleAIPolicy|prohibited_content"
    r"|invalid_prompt|^(?:refusal|safety|recitation)$",
    re.IGNORECASE,
)
_OUT_OF_CREDIT = re.compile(r"insufficient_quota|billing_not_active|credit balance", re.IGNORECASE)
# The requests in flight share one context or cache, and have filled it.
_CONTEXT_FULL = re.compile(r"context size has been exceeded|KV cache|memory slot", re.IGNORECASE)
_TOKENS = TypeAdapter(list[Token])
_THINKING_PARTS = ("thinking", "reasoning")
# The values of finish_reason for a whole reply, and for one that a token limit ended. After any
# other, such as "abort", the text may be only the start of what the model would have said.
_ENDED = {
    *("", "none", "null", "stop", "stop_sequence", "stop_token", "eos", "eos_token", "end"),
    *("end_turn", "end_of_turn", "complete", "completed", "finished", "normal"),
}
_CUT_OFF = {
    *("length", "max_length", "max_tokens", "max_output_tokens", "model_length"),
    "model_context_window_exceeded",
}


class _Session(requests.Session):
    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        """Drops custom headers, such as api-key, after a redirect to another host."""
        if self.should_strip_auth(response.request.url, prepared_request.url):  # type: ignore[no-untyped-call]
            usual = {*self.headers.keys(), "Content-Type", "Content-Length"}
            for name in prepared_request.headers.keys() - usual:
                del prepared_request.headers[name]
        super().rebuild_auth(prepared_request, response)  # type: ignore[no-untyped-call]


class ChatClient:
    def __init__(self, lm: Any) -> None:
        """Takes the URL credentials, headers and TLS settings from a harness API model."""
        self._lm = lm
        self._verify = lm.verify_certificate and (lm.ca_cert_path or True)
        self._threads, address = threading.local(), urlsplit(lm.base_url)
        # requests would drop a user name that has no password, as in http://KEY@host.
        self._auth = (
            (unquote(address.username), "") if address.username and not address.password else None
        )
        self._headers = build_headers(lm)

    def complete(
        self,
        payload: Mapping[str, Any],
        stop: threading.Event,
        timeout: float,
        *,
        had_budget: bool = False,
        tries: int | None = None,
    ) -> Reply | Failure:
        """Posts a chat completion, with retries. Returns the reply or the last failure."""

        def post_once() -> Reply | Failure:
            """Makes one attempt unless the run was stopped. An empty reply becomes a failure."""
            if stop.is_set():
                return Failure("the run was stopped", is_retryable=False)
            answer = self._post(payload, timeout)
            return _reject_if_empty(answer, had_budget) if isinstance(answer, Reply) else answer

        return Retrying(
            retry=retry_if_result(_should_retry),
            stop=stop_after_attempt(tries or self._lm.max_retries),
            wait=lambda state: max(_BACK_OFF(state), _get_last_result(state).retry_after),
            sleep=stop.wait,  # type: ignore[arg-type]
            retry_error_callback=_get_last_result,
        )(post_once)

    def list_models(self) -> str | None:
        """Returns the body of the server's `/models` response, or None if there is no response."""
        url = re.sub("(?:/chat)?/completions", "/models", self._lm.base_url)
        try:
            with _Session() as session:
                return session.get(
                    url,
                    headers=self._headers,
                    auth=self._auth,
                    timeout=LIVENESS_SECONDS,
                    verify=self._verify,
                ).text
        except requests.RequestException:
            return None

    def _post(self, payload: Mapping[str, Any], timeout: float) -> Reply | Failure:
        """Posts a payload once, and fails if the whole response takes longer than `timeout`. It
        uses a thread, because a socket's timeout restarts with each byte that arrives."""
        session = vars(self._threads).pop("session", None) or _Session()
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
        """Posts a payload and parses the response. Adds it to `opened`, for a timeout to abort."""
        try:
            with session.post(
                self._lm.base_url,
                json=unwrap_secrets(payload),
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
                    if len(body) > _MAX_BODY_BYTES:
                        return Failure("the reply is too long", is_retryable=False)
        except Exception as error:  # the caller must hear of it, or it would wait in vain
            is_down = isinstance(error, requests.ConnectionError) and "aborted" not in str(error)
            return Failure(
                f"{UNREACHABLE}: {type(error).__name__}" if is_down else type(error).__name__
            )
        retry_after = _read_retry_after(response.headers)
        return _parse_response(response.status_code, body.decode(errors="replace"), retry_after)


def _reject_if_empty(reply: Reply, had_budget: bool) -> Reply | Failure:
    """Turns an empty reply into a failure. A reply that ended inside its reasoning is kept if it
    had no thinking budget, so that it is repeated with one."""
    if reply.cut_off or reply.refusal is not None or (parts := reply.split_off_reasoning()).strip():
        return reply
    if parts.in_reasoning and not had_budget:
        return reply
    where = f", {ONLY_REASONING}" if parts.reasoning else ""
    return Failure(f"an empty reply{where}", is_empty=True, tokens=reply.tokens)


def is_aborted(choice: Mapping[str, Any]) -> bool:
    """Returns whether something other than the model or a token limit ended a choice's text."""
    finish_reason = _get_finish_reason(choice)
    return bool(choice.get("error")) or not (finish_reason in _ENDED or finish_reason in _CUT_OFF)


def _get_finish_reason(choice: Mapping[str, Any]) -> str:
    return str(choice.get("finish_reason")).strip().lower()


def is_context_full(failure: Failure) -> bool:
    """Returns whether the failure says that the server's shared context or KV cache is full."""
    return _CONTEXT_FULL.search(failure.error_message) is not None


def _should_retry(answer: Reply | Failure) -> bool:
    if isinstance(answer, Reply) or is_context_full(answer):
        return False
    return answer.is_retryable and answer.retry_after <= _MAX_RETRY_WAIT


def _get_last_result(state: RetryCallState) -> Any:
    """Returns the result of the latest attempt, or None before the first."""
    return state.outcome.result() if state.outcome else None


def _parse_response(status: int, body: str, retry_after: float = 0.0) -> Reply | Failure:
    """Parses an HTTP response into a reply, a refusal of the item, or a failure."""
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError):
        parsed = None
    if status < 400:
        try:
            return _parse_completion(parsed)
        except (LookupError, TypeError, AttributeError):
            return Failure(f"no answer in {excerpt(redact(body), 200)}")
    error_message = redact(
        _extract_error_message(parsed) or (body if parsed is None else json.dumps(parsed))
    )
    if status in (400, 422) and _FILTERED.search(error_message):
        return Reply("", refusal=error_message[:2000])
    is_transient = status in (408, 409, 429) or status >= 500
    return Failure(
        f"HTTP {status}: {excerpt(error_message, 200)}",
        is_retryable=is_transient and not _OUT_OF_CREDIT.search(error_message),
        retry_after=retry_after,
        status=status,
        error_message=error_message,
    )


def _extract_error_message(error: Any, depth: int = 0) -> str:
    """Extracts the message from a JSON error, without the copy of the request that some add."""
    if depth > 8 or error is None:
        return ""
    if isinstance(error, dict):
        names = ("error", "detail", "param", "loc", "message", "msg", "code", "metadata", "raw")
        error = [error.get(name) for name in names]
    if isinstance(error, list):
        return " ".join(filter(None, (_extract_error_message(part, depth + 1) for part in error)))
    return error if isinstance(error, str) else ""


def _parse_completion(parsed: Any) -> Reply | Failure:
    """Parses a chat completion's JSON into a reply, a refusal, or a failure."""
    choice = parsed["choices"][0]
    message, reason = choice.get("message") or {}, str(choice.get("finish_reason"))
    text, thought = _split_message(message)
    if message.get("refusal") or _FILTERED.search(reason):
        words = [message.get("refusal"), text, f"(finish_reason {reason})"]
        return Reply("", refusal=" ".join(map(str, filter(None, words))))
    if parsed.get("error") or is_aborted(choice):
        return Failure(f"the server broke its reply off (finish_reason {excerpt(redact(reason))})")
    cut_off = _get_finish_reason(choice) in _CUT_OFF
    if text is None and not (cut_off or thought):
        return Failure(f"no content (finish_reason {excerpt(reason)})")
    usage = parsed.get("usage") if isinstance(parsed.get("usage"), dict) else {}
    reply = attach_metadata(Reply(text or "", cut_off), parsed)
    if hidden := (usage.get("completion_tokens_details") or {}).get("reasoning_tokens"):
        thought = thought or f"({hidden} tokens that the server does not show)"
    with suppress(LookupError, TypeError, ValidationError):
        reply = reply.with_changes(
            listed_tokens=_TOKENS.validate_python(choice["logprobs"]["content"])
        )
    # Hosted models also reason without showing it, and then the limit leaves no text.
    in_reasoning = not reply.strip() and (cut_off or bool(thought))
    if thought or in_reasoning:
        return reply.with_changes(reasoning=thought, in_reasoning=in_reasoning)
    return reply


def attach_metadata(reply: Reply, response: Mapping[str, Any]) -> Reply:
    """Returns the reply with the response's token counts and model name attached."""
    usage = response["usage"] if isinstance(response.get("usage"), dict) else {}
    prompt_tokens, reply_tokens = usage.get("prompt_tokens"), usage.get("completion_tokens") or 0
    if type(prompt_tokens) is int and type(reply_tokens) is int:
        reply = reply.with_changes(tokens=(prompt_tokens, reply_tokens))
    if isinstance(name := response.get("model"), str) and name:
        reply = reply.with_changes(settings={ANSWERED_AS: redact(name)})
    return reply


def _split_message(message: dict[str, Any]) -> tuple[str | None, str]:
    """Returns the answer text and the reasoning in a chat message from a server."""
    content = message.get("content")
    thoughts = [message.get("reasoning_content") or message.get("reasoning")]
    if isinstance(content, list):  # of parts, as Mistral sends
        for part in (part for part in content if part.get("type") in _THINKING_PARTS):
            inner = part.get(part["type"]) or part.get("text")
            thoughts += [
                x.get("text") if isinstance(x, dict) else x
                for x in always_iterable(inner, (str, dict))
            ]
        texts = [
            part.get("text", "") for part in content if part.get("type") not in _THINKING_PARTS
        ]
        content = "".join(map(str, texts)) or None
    thought = "\n".join(text.strip() for text in thoughts if isinstance(text, str)).strip()
    return content if isinstance(content, str) else None, thought


def _read_retry_after(headers: Mapping[str, str]) -> float:
    """Returns the seconds to wait that the headers ask for, as a number or as a date."""
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    retry_after = headers.get("Retry-After", "0")
    try:
        return float(retry_after)
    except ValueError:
        try:
            return parsedate_to_datetime(retry_after).timestamp() - time.time()
        except ValueError:
            return 0.0
