"""Sends one request to a server, adapts it if it is rejected, and repeats it after an outage.

The harness's model builds each payload. tellback sends it, because the harness turns failed
requests into empty answers, ignores Retry-After, and loses every reply when one request fails.
"""

import logging
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from lm_eval.models.utils import resize_image

from tellback.models.backends import server_media as media
from tellback.models.backends.server_arguments import LARGER_CONTEXT_ADVICE, ServerArguments
from tellback.models.backends.server_client import (
    ONLY_REASONING,
    UNREACHABLE,
    ChatClient,
    is_context_full,
)
from tellback.models.backends.server_dialect import (
    LIMIT_NAMES,
    LOGPROB_SETTINGS,
    adapt_payload,
    describe_adaptations,
    get_token_limit,
    has_reached_limit,
    revise_dialect,
)
from tellback.models.backends.server_evidence import PromptCheck, check_model_name
from tellback.models.backends.server_keys import ACCESS_DENIED, explain_api_key
from tellback.models.backends.server_limit import InFlightLimit
from tellback.models.backends.server_listing import Listing
from tellback.models.backends.server_outage import Outage
from tellback.models.backends.server_probes import SMALLEST_CONTEXT, ChatPrompt, Measurement, Prober
from tellback.models.generation import Decoding
from tellback.models.mean_rating import TOP_TOKENS, add_mean_rating
from tellback.models.prompt import RenderedRequest
from tellback.models.record import ANSWERED_AS, SERVED
from tellback.models.reply import Failure, Reply
from tellback.models.server_history import Payload, ServerHistory
from tellback.models.video import is_native
from tellback.utils.errors import RunError
from tellback.utils.secrets import redact, sanitize_arguments, wrap_url

logger = logging.getLogger(__name__)

_MIN_REDACTED_LENGTH = 12  # a stand-in key such as "secret" is also a word in captions
_INITIAL_RATE_LIMIT_WAIT = 40.0  # seconds, if the server has never answered
_TIMEOUT_WITH_REASONING = 1800.0
_CANARY_SECONDS, _CANARY_TOKENS = 30, 16
_NO_EFFORT = {"reasoning_effort": "none"}  # Ollama's switch, which ignores chat_template_kwargs
_MEDIA_SETTINGS = re.compile("|".join([*media.VLLM_SETTINGS, "trust.request.mm.kwargs"]))


@dataclass(frozen=True)
class _SendOptions:
    stop: threading.Event
    timeout: float
    had_budget: bool = False
    tries: int | None = None  # by default, the model's max_retries


class Server:
    def __init__(self, lm: Any, arguments: ServerArguments, history: ServerHistory) -> None:
        """Sets up the HTTP client, the outage countdown and the limit on concurrent requests."""
        self._lm, self._arguments, self._history = lm, arguments, history
        self._client, self._outage, self._lock = ChatClient(lm), Outage(), threading.Lock()
        self._address = wrap_url(lm.base_url)
        self._in_flight = InFlightLimit(history.max_in_flight or lm._concurrent)

    def send(
        self, request: RenderedRequest, settings: Decoding, seed: int, stop: threading.Event
    ) -> Reply | Failure:
        """Sends a chat request, and resends it with adapted settings if the server rejects it."""
        payload, media_changes = self._build_request(request, settings, seed)
        budget = settings.max_think_toks or 0
        usual_timeout = _TIMEOUT_WITH_REASONING if budget else self._lm.timeout
        options = _SendOptions(stop, self._arguments.timeout or usual_timeout, bool(budget))
        optional = {*settings.defaults, *LOGPROB_SETTINGS} - settings.extras.keys()
        optional |= {"seed", "chat_template_kwargs"}
        dialect = known = self._history.dialect
        while True:
            sent = adapt_payload(dialect, payload, budget)
            if _turns_thinking_off(payload):
                sent, answer = self._send_without_thinking(sent, options)
            else:
                answer = self._send_through_outages(sent, options)
            if isinstance(answer, Reply):
                break
            if has_reached_limit(answer):
                answer, self._history.needs_budget = Reply("", True, in_reasoning=True), True
                break
            self._check_media_settings(answer, sent, is_clip=is_native(request.video))
            if self._history.dialect != known:  # another request has learnt more meanwhile
                dialect = known = self._history.dialect
            elif adapted := revise_dialect(dialect, answer, sent, budget, optional):
                dialect = adapted
            else:
                return self._add_advice(answer, payload)
        if answered := answer.settings.get(ANSWERED_AS):
            check_model_name(answered, self._lm.model, self._listing, self._history)
        changes = describe_adaptations(dialect, payload, budget)
        with self._lock:  # only what has led to a reply is kept
            if dialect != known and self._history.dialect == known:
                self._history.dialect = dialect
                logger.warning("The server rejected a request, so %s.", ", and ".join(changes))
        if budget and self._history.needs_budget:
            changes.append("a thinking budget was added to the token limit")
        answer = _add_mean_rating(answer, settings)
        answer = answer.with_changes(filled_context=_has_filled_context(answer, sent))
        reply = _attach_settings(answer, sent, changes + media_changes, get_token_limit(payload))
        if served := self._listing.describe_weights(self._lm.model):
            return reply.with_changes(settings={**reply.settings, SERVED: served})
        return reply

    def start_prompt_check(
        self,
        requests: Sequence[RenderedRequest],
        settings: Decoding,
        seed: int,
        stop: threading.Event,
    ) -> PromptCheck | None:
        """Returns a checker for truncated prompts and dropped images, or None if disabled."""

        def measure(request: RenderedRequest) -> Measurement:
            """Tests whether the server truncates this request's prompt or drops its media."""
            payload, _ = self._build_request(request, settings.without_mean_rating, seed)
            sent = adapt_payload(self._history.dialect, payload, 0)
            prober = Prober(partial(self._send_probe, sent, stop))
            return prober.measure(ChatPrompt.from_messages(sent["messages"]))

        if not self._arguments.check_prompts:
            return None
        return PromptCheck(requests, self._history, measure)

    def _send_probe(
        self, original: Payload, stop: threading.Event, messages: list[Payload], tokens: int
    ) -> Reply | None:
        """Sends `original` with other messages and token limit. Returns None if that fails."""
        dialect = self._history.dialect
        probe = original | {"messages": messages}
        probe |= {name: max(tokens, dialect.min_limit) for name in LIMIT_NAMES if name in probe}
        if "temperature" in probe and not dialect.at_temperature_1:
            probe["temperature"] = 0
        timeout = self._arguments.timeout or self._lm.timeout
        answer = self._send_through_outages(probe, _SendOptions(stop, timeout, tries=1))
        if isinstance(answer, Reply):
            return answer
        if answer.is_empty:
            return Reply("", tokens=answer.tokens)
        if answer.is_retryable:
            logger.warning(
                "A check that the server keeps prompts whole got no reply (%s).", answer.reason
            )
        return None

    def _build_request(
        self, request: RenderedRequest, settings: Decoding, seed: int
    ) -> tuple[Payload, list[str]]:
        """Returns the payload, and what to tell the user about its media."""
        parts, extras, media_changes = self._encode_media(request, settings)
        messages = media.build_messages(request.context, parts)
        return self._build_payload(messages, settings, seed) | extras, media_changes

    def _send_without_thinking(
        self, sent: Payload, options: _SendOptions
    ) -> tuple[Payload, Reply | Failure]:
        """Sends a request that turns thinking off, and tries `reasoning_effort="none"` if the model
        still reasons. Returns the payload that was used, and its result."""
        history, switched = self._history, sent | _NO_EFFORT
        if history.obeys_no_effort:
            return switched, self._send_through_outages(switched, options)
        answer = self._send_through_outages(sent, options)
        has_reasoned = isinstance(answer, Reply) and answer.split_off_reasoning().has_reasoning
        if not has_reasoned or history.obeys_no_effort is False:
            return sent, answer
        second = self._send_through_outages(switched, options)
        obeys = isinstance(second, Reply) and not second.split_off_reasoning().has_reasoning
        with self._lock:
            history.obeys_no_effort = history.obeys_no_effort or obeys
        return (switched, second) if obeys else (sent, answer)

    def _check_media_settings(self, failure: Failure, sent: Payload, *, is_clip: bool) -> None:
        """Raises if the server rejects vLLM's media settings. They are never omitted, since the
        model would then see other frames or pixels."""
        names = " and ".join(name for name in media.VLLM_SETTINGS if name in sent)
        if not (names and _MEDIA_SETTINGS.search(failure.error_message)):
            return
        why, instead = "", "leave that out of the generation settings"
        if is_clip:
            why = ", without which it would choose other frames of each clip"
            instead = "add --option video_input=timed_frames, which sends the frames as images"
        raise RunError(
            f"The server at {self._address} rejects {names}{why} ({failure.reason}). Start "
            f"`vllm serve` with --trust-request-mm-kwargs, or {instead}."
        )

    def _add_advice(self, failure: Failure, payload: Payload) -> Failure:
        """Returns the failure with secrets redacted from its reason, and with advice added."""
        reason = redact(failure.reason)
        if is_context_full(failure):
            reason += f", even alone. {LARGER_CONTEXT_ADVICE.rstrip('.')}"
        if ONLY_REASONING in reason and _turns_thinking_off(payload):
            reason += (
                "; with thinking off, this server seems to take the answer for reasoning, so add "
                "enable_thinking=True to the model's arguments"
            )
        if failure.status in ACCESS_DENIED:
            reason += f"; {explain_api_key(self._lm, self._arguments.api_key_env)}"
        return replace(failure, reason=reason)

    def _encode_media(
        self, request: RenderedRequest, settings: Decoding
    ) -> tuple[list[Payload], Payload, list[str]]:
        """Returns the message parts for a request's media, their settings, and notes on them."""
        side, max_bytes = self._arguments.image_max_side, self._arguments.max_image_bytes
        if (video := request.video) is None or video.mode != "native":
            encoded = media.encode_images(request.images, side, max_bytes)
            parts = media.build_labelled_parts(encoded, video.labels if video else [])
            return list(parts), {}, media.describe_compression(encoded)
        frames = [resize_image(image, max_dimension=side) for image in request.images]
        part = media.build_video_part(frames, video.times, max_bytes * media.IMAGES_AT_FULL_SIZE)
        sent = "each clip's chosen frames were sent as an MP4 of the clip's length"
        if self._listing.is_owned_by("vllm"):
            return [part], media.build_vllm_settings(settings.extras), [sent]
        return [part], {}, [f"{sent}, from which the server may have taken fewer"]

    def check_after_silence(self, stop: threading.Event, has_replied: Callable[[], bool]) -> None:
        """Waits for a silent server, or gives up, if it does not even list its models."""
        if (
            self._arguments.timeout is None
            and self._client.list_models() is None
            and not has_replied()
        ):
            silent = Failure("it is silent; if it is only slow, set timeout= in its arguments")
            self._wait_or_give_up(silent, stop)

    def check_after_failures(self, failure: Failure, stop: threading.Event) -> None:
        """Raises if consecutive failures are due to the server or account, not the items."""
        is_about_the_caller = failure.status in (401, 402, 403, 404, 405, 429)
        if is_about_the_caller or (not self._history.has_answered and self._is_down(stop)):
            raise self._build_fatal_error(failure, "fails every request")

    def _build_fatal_error(self, failure: Failure, verdict: str) -> RunError:
        """Returns the error that stops the run. `verdict` says what the server does wrong."""
        return RunError(
            f"The server at {self._address} {verdict} ({redact(failure.reason)}). {failure.advice} "
            "Then run the same command again."
        )

    def _send_through_outages(self, sent: Payload, options: _SendOptions) -> Reply | Failure:
        """Sends a payload. If the server is down or rate-limited, waits and sends it again."""
        answer = self._send_within_limit(sent, options)
        while isinstance(answer, Failure) and answer.is_retryable and not answer.is_empty:
            if is_context_full(answer):
                break
            is_down = answer.status == 429 or answer.reason.startswith(UNREACHABLE)
            is_down = is_down or (self._history.has_answered and self._is_down(options.stop))
            if is_down:
                self._wait_or_give_up(answer, options.stop)
            elif not self._history.has_answered:
                break
            answer = self._send_within_limit(sent, replace(options, tries=1))
            if not is_down:  # it may have come back only now; if not, it is this item that fails
                break
        if isinstance(answer, Reply):
            self._history.last_answered = sent
            self._outage.end()
        return answer

    def _send_within_limit(self, sent: Payload, options: _SendOptions) -> Reply | Failure:
        """Sends a payload. Halves the concurrency if it fails among others but succeeds alone."""
        send = partial(
            self._client.complete,
            sent,
            options.stop,
            options.timeout,
            had_budget=options.had_budget,
        )
        with self._in_flight.acquire_slot() as limit:
            answer = send(tries=options.tries)
        if isinstance(answer, Reply) or not (answer.status == 500 or is_context_full(answer)):
            return answer
        if limit == 1:
            return answer
        with self._in_flight.exclude_others():
            answer = send(tries=1)
            if isinstance(answer, Reply):
                self._in_flight.halve(limit)
                self._history.max_in_flight = self._in_flight.limit
        return answer

    def _wait_or_give_up(self, failure: Failure, stop: threading.Event) -> None:
        """Pauses before a retry, or raises RunError if the server has been down for too long."""
        max_wait, has_answered = self._arguments.max_wait, self._history.has_answered
        patience = max_wait
        if not has_answered:
            patience = min(max_wait, _INITIAL_RATE_LIMIT_WAIT) if failure.status == 429 else 0.0
        if self._outage.wait(failure, patience, stop):
            return
        if not has_answered:
            raise self._build_fatal_error(failure, "does not answer")
        raise RunError(
            f"The server at {self._address} worked, and then stopped ({redact(failure.reason)}). "
            f"It did not come back within max_wait={max_wait:g} seconds. The replies so far are "
            "kept; run the same command again to go on."
        )

    def _is_down(self, stop: threading.Event) -> bool:
        """Returns whether the server fails a request that it once answered, or a trivial one."""
        messages = [{"role": "user", "content": "Reply with OK."}]
        trivial = self._build_payload(messages, Decoding(), 0)
        payload = self._history.last_answered or adapt_payload(self._history.dialect, trivial, 0)
        max_tokens = max(_CANARY_TOKENS, self._history.dialect.min_limit)
        limits = {name: min(payload[name], max_tokens) for name in LIMIT_NAMES if name in payload}
        answer = self._client.complete(payload | limits, stop, _CANARY_SECONDS, tries=1)
        return isinstance(answer, Failure) and answer.is_retryable and not answer.is_empty

    @cached_property
    def _listing(self) -> Listing:
        """The models that the server's `/models` endpoint lists."""
        return Listing.parse(self._client.list_models() or "")

    def _build_payload(self, messages: Any, settings: Decoding, seed: int) -> Payload:
        """Builds the JSON body of a chat completion request."""
        # These servers would otherwise apply the checkpoint's defaults.
        has_defaults = settings.defaults and self._listing.is_owned_by("vllm", "sglang")
        defaults = settings.defaults if has_defaults else {}
        payload: Payload = self._lm._create_payload(
            messages,
            generate=True,
            gen_kwargs=defaults | settings.without_mean_rating.as_kwargs(),
            seed=seed,
            eos=self._lm._eos_string,
        )
        payload["temperature"] = settings.temperature  # the harness guesses it from the name
        if settings.expected_over:
            payload = {"logprobs": True, "top_logprobs": TOP_TOKENS} | payload
        return {key: value for key, value in payload.items() if (key, value) != ("stop", [])}


def _turns_thinking_off(payload: Payload) -> bool:
    """Returns whether the payload disables thinking and has no `reasoning_effort` from the user."""
    switch = (payload.get("chat_template_kwargs") or {}).get("enable_thinking")
    return switch is False and "reasoning_effort" not in payload


def _has_filled_context(reply: Reply, sent: Payload) -> bool:
    """Returns whether the server cut the reply off before the token limit that it was sent."""
    if not (reply.cut_off and reply.tokens and sum(reply.tokens) >= SMALLEST_CONTEXT):
        return False
    return (
        0 < reply.tokens[1] < get_token_limit(sent) - 1
    )  # some servers do not count the last token


def _add_mean_rating(reply: Reply, settings: Decoding) -> Reply:
    """Adds the mean of the reply's rating, if the settings ask for it and the server allows."""
    if not settings.expected_over:
        return reply
    if reply.strip() and not reply.listed_tokens:
        settings.without_probabilities("this server sends none")
    return add_mean_rating(reply, reply.listed_tokens, settings.expected_over).with_changes(
        listed_tokens=()
    )


def _attach_settings(reply: Reply, sent: Payload, changes: list[str], task_limit: int) -> Reply:
    """Returns the reply with the settings that were sent attached, and with secrets redacted."""
    settings = {name: value for name, value in sent.items() if name not in ("messages", "model")}
    used = {"temperature": sent.get("temperature", 1), "sent": sanitize_arguments(settings)}
    used |= {"do_sample": bool(used["temperature"])} | ({"adapted": changes} if changes else {})
    if get_token_limit(sent) > task_limit:
        used["max_gen_toks"] = get_token_limit(sent)
    texts = {"text": reply, "reasoning": reply.reasoning, "refusal": reply.refusal}
    hidden = {name: redact(str(t), _MIN_REDACTED_LENGTH) for name, t in texts.items() if t}
    return reply.with_changes(**hidden, settings={**reply.settings, **used})
