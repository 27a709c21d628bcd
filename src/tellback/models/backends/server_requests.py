"""One request to a server: adapted if rejected, and repeated after an outage.

The harness's model builds each payload. The sending is ours, because the harness turns failed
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
from tellback.models.backends.server_arguments import RAISE_THE_CONTEXT, ServerArguments
from tellback.models.backends.server_client import (
    ONLY_REASONING,
    UNREACHABLE,
    ChatClient,
    is_out_of_room,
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
from tellback.models.backends.server_keys import DENIED, about_the_key
from tellback.models.backends.server_limit import InFlightLimit
from tellback.models.backends.server_listing import Listing
from tellback.models.backends.server_outage import Outage
from tellback.models.backends.server_probes import SMALLEST_CONTEXT, ChatPrompt, Measurement, Prober
from tellback.models.generation import Decoding
from tellback.models.mean_rating import TOP_TOKENS, with_mean
from tellback.models.prompt import RenderedRequest
from tellback.models.record import ANSWERED_AS, SERVED
from tellback.models.reply import Failure, Reply
from tellback.models.server_history import Payload, ServerHistory
from tellback.models.video import is_native
from tellback.utils.errors import RunError
from tellback.utils.secrets import held_address, recorded, redact

logger = logging.getLogger(__name__)

_SHORTEST_KEY_IN_A_REPLY = 12  # a stand-in key such as "secret" is also a word in captions
_WAIT_IF_NEVER_WORKED = 40.0  # seconds, for a rate limit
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
        self._lm, self._arguments, self._history = lm, arguments, history
        self._client, self._outage, self._lock = ChatClient(lm), Outage(), threading.Lock()
        self._address = held_address(lm.base_url)
        self._limit = InFlightLimit(history.max_in_flight or lm._concurrent)

    def ask(
        self, request: RenderedRequest, settings: Decoding, seed: int, stop: threading.Event
    ) -> Reply | Failure:
        payload, media_changes = self._build_request(request, settings, seed)
        budget = settings.max_think_toks or 0
        usual_timeout = _TIMEOUT_WITH_REASONING if budget else self._lm.timeout
        options = _SendOptions(stop, self._arguments.timeout or usual_timeout, bool(budget))
        ours = {"seed", "chat_template_kwargs", *settings.defaults.keys() - settings.extras.keys()}
        ours |= set(LOGPROB_SETTINGS) - settings.extras.keys()
        dialect = known = self._history.dialect
        while True:
            sent = adapt_payload(dialect, payload, budget)
            if _turns_thinking_off(payload):
                sent, answer = self._send_without_thinking(sent, options)
            else:
                answer = self._through_outages(sent, options)
            if isinstance(answer, Reply):
                break
            if has_reached_limit(answer):
                answer, self._history.needs_budget = Reply("", True, in_reasoning=True), True
                break
            self._check_media_settings(answer, sent, is_clip=is_native(request.video))
            if self._history.dialect != known:  # another request has learnt more meanwhile
                dialect = known = self._history.dialect
            elif adapted := revise_dialect(dialect, answer, sent, budget, ours):
                dialect = adapted
            else:
                return self._explained(answer, payload)
        if answered := answer.settings.get(ANSWERED_AS):
            check_model_name(answered, self._lm.model, self._listing, self._history)
        changes = describe_adaptations(dialect, payload, budget)
        with self._lock:  # only what has led to a reply is kept
            if dialect != known and self._history.dialect == known:
                self._history.dialect = dialect
                logger.warning("The server rejected a request, so %s.", ", and ".join(changes))
        if budget and self._history.needs_budget:
            changes.append("a thinking budget was added to the token limit")
        answer = _rated(answer, settings).but(filled_context=_has_filled_context(answer, sent))
        reply = _with_settings(answer, sent, changes + media_changes, get_token_limit(payload))
        if served := self._listing.describe_weights(self._lm.model):
            return reply.but(settings={**reply.settings, SERVED: served})
        return reply

    def start_prompt_check(
        self,
        requests: Sequence[RenderedRequest],
        settings: Decoding,
        seed: int,
        stop: threading.Event,
    ) -> PromptCheck | None:
        """Returns None if the user has turned that check off."""

        def measure(request: RenderedRequest) -> Measurement:
            payload, _ = self._build_request(request, settings.for_text, seed)
            sent = adapt_payload(self._history.dialect, payload, 0)
            prober = Prober(partial(self._send_probe, sent, stop))
            return prober.measure(ChatPrompt.from_messages(sent["messages"]))

        if not self._arguments.check_prompts:
            return None
        return PromptCheck(requests, self._history, measure)

    def _send_probe(
        self, original: Payload, stop: threading.Event, messages: list[Payload], tokens: int
    ) -> Reply | None:
        dialect = self._history.dialect
        probe = original | {"messages": messages}
        probe |= {name: max(tokens, dialect.min_limit) for name in LIMIT_NAMES if name in probe}
        if "temperature" in probe and not dialect.at_temperature_1:
            probe["temperature"] = 0
        timeout = self._arguments.timeout or self._lm.timeout
        answer = self._through_outages(probe, _SendOptions(stop, timeout, tries=1))
        if isinstance(answer, Reply):
            return answer
        if answer.is_empty:
            return Reply("", tokens=answer.tokens)
        if answer.may_pass:
            logger.warning(
                "A check that the server keeps prompts whole got no reply (%s).", answer.reason
            )
        return None

    def _build_request(
        self, request: RenderedRequest, settings: Decoding, seed: int
    ) -> tuple[Payload, list[str]]:
        """Returns the payload, and what to tell the user about its media."""
        parts, extras, media_changes = self._media(request, settings)
        messages = media.messages_with(request.context, parts)
        return self._payload(messages, settings, seed) | extras, media_changes

    def _send_without_thinking(
        self, sent: Payload, options: _SendOptions
    ) -> tuple[Payload, Reply | Failure]:
        """Tries the other switch if the model still thinks. Also returns what was really sent."""
        history, switched = self._history, sent | _NO_EFFORT
        if history.obeys_no_effort:
            return switched, self._through_outages(switched, options)
        answer = self._through_outages(sent, options)
        has_thought = isinstance(answer, Reply) and answer.separated().shows_thought
        if not has_thought or history.obeys_no_effort is False:
            return sent, answer
        second = self._through_outages(switched, options)
        obeys = isinstance(second, Reply) and not second.separated().shows_thought
        with self._lock:
            history.obeys_no_effort = history.obeys_no_effort or obeys
        return (switched, second) if obeys else (sent, answer)

    def _check_media_settings(self, failure: Failure, sent: Payload, *, is_clip: bool) -> None:
        """They are never left out, since the model would then see other frames or pixels."""
        names = " and ".join(name for name in media.VLLM_SETTINGS if name in sent)
        if not (names and _MEDIA_SETTINGS.search(failure.complaint)):
            return
        instead = (
            "add --option video_input=timed_frames, which sends the frames as images"
            if is_clip
            else "leave that out of the generation settings"
        )
        why = ", without which it would choose other frames of each clip" * is_clip
        raise RunError(
            f"The server at {self._address} rejects {names}{why} ({failure.reason}). Start "
            f"`vllm serve` with --trust-request-mm-kwargs, or {instead}."
        )

    def _explained(self, failure: Failure, payload: Payload) -> Failure:
        reason = redact(failure.reason)
        if is_out_of_room(failure):
            reason += f", even alone. {RAISE_THE_CONTEXT.rstrip('.')}"
        if ONLY_REASONING in reason and _turns_thinking_off(payload):
            reason += (
                "; with thinking off, this server seems to take the answer for reasoning, so add "
                "enable_thinking=True to the model's arguments"
            )
        if failure.status in DENIED:
            reason += f"; {about_the_key(self._lm, self._arguments.api_key_env)}"
        return replace(failure, reason=reason)

    def _media(
        self, request: RenderedRequest, settings: Decoding
    ) -> tuple[list[Payload], Payload, list[str]]:
        """The message's parts, any settings that they need, and what to tell the user."""
        side, most_bytes = self._arguments.image_max_side, self._arguments.max_image_bytes
        if (video := request.video) is None or video.mode != "native":
            encoded = media.encode_images(request.images, side, most_bytes)
            parts = media.labelled_parts(encoded, video.labels if video else [])
            return list(parts), {}, media.image_changes(encoded)
        frames = [resize_image(image, max_dimension=side) for image in request.images]
        part = media.video_part(frames, video.times, most_bytes * media.IMAGES_AT_FULL_SIZE)
        sent = "each clip's chosen frames were sent as an MP4 of the clip's length"
        if self._listing.is_owned_by("vllm"):
            return [part], media.vllm_settings(settings.extras), [sent]
        return [part], {}, [f"{sent}, from which the server may have taken fewer"]

    def check_after_silence(self, stop: threading.Event, has_replied: Callable[[], bool]) -> None:
        """A long reply is silent too, so only a server that ignores a plain request is down."""
        if (
            self._arguments.timeout is None
            and self._client.list_models() is None
            and not has_replied()
        ):
            silent = Failure("it is silent; if it is only slow, set timeout= in its arguments")
            self._wait_or_give_up(silent, stop)

    def check_after_failures(self, failure: Failure, stop: threading.Event) -> None:
        """Tell a server that fails everything from a row of bad items."""
        is_about_the_caller = failure.status in (401, 402, 403, 404, 405, 429)
        if is_about_the_caller or (not self._history.has_answered and self._is_down(stop)):
            raise self.given_up(failure, "fails every request")

    def given_up(self, failure: Failure, verdict: str) -> RunError:
        return RunError(
            f"The server at {self._address} {verdict} ({redact(failure.reason)}). {failure.advice} "
            "Then run the same command again."
        )

    def _through_outages(self, sent: Payload, options: _SendOptions) -> Reply | Failure:
        answer = self._send_within_limit(sent, options)
        while isinstance(answer, Failure) and answer.may_pass and not answer.is_empty:
            if is_out_of_room(answer):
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
        """Lowers the number of requests in flight if one fails among others and succeeds alone."""
        send = partial(
            self._client.complete,
            sent,
            options.stop,
            options.timeout,
            had_budget=options.had_budget,
        )
        with self._limit.share() as most:
            answer = send(tries=options.tries)
        if isinstance(answer, Reply) or not (answer.status == 500 or is_out_of_room(answer)):
            return answer
        if most == 1:
            return answer
        with self._limit.exclude_others():
            answer = send(tries=1)
            if isinstance(answer, Reply):
                self._limit.halve(most)
                self._history.max_in_flight = self._limit.most
        return answer

    def _wait_or_give_up(self, failure: Failure, stop: threading.Event) -> None:
        most, has_answered = self._arguments.max_wait, self._history.has_answered
        patience = (
            most if has_answered else min(most, _WAIT_IF_NEVER_WORKED * (failure.status == 429))
        )
        if self._outage.wait(failure, patience, stop):
            return
        if not has_answered:
            raise self.given_up(failure, "does not answer")
        raise RunError(
            f"The server at {self._address} worked, and then stopped ({redact(failure.reason)}). "
            f"It did not come back within max_wait={most:g} seconds. The replies so far are kept; "
            "run the same command again to go on."
        )

    def _is_down(self, stop: threading.Event) -> bool:
        """Whether it fails a request that it has answered before, or else a trivial one."""
        trivial = self._payload([{"role": "user", "content": "Reply with OK."}], Decoding(), 0)
        known = self._history.last_answered or adapt_payload(self._history.dialect, trivial, 0)
        few = max(_CANARY_TOKENS, self._history.dialect.min_limit)
        short = {name: min(known[name], few) for name in LIMIT_NAMES if name in known}
        answer = self._client.complete(known | short, stop, _CANARY_SECONDS, tries=1)
        return isinstance(answer, Failure) and answer.may_pass and not answer.is_empty

    @cached_property
    def _listing(self) -> Listing:
        return Listing.parse(self._client.list_models() or "")

    def _payload(self, messages: Any, settings: Decoding, seed: int) -> Payload:
        # These servers would otherwise apply the checkpoint's defaults.
        has_defaults = settings.defaults and self._listing.is_owned_by("vllm", "sglang")
        defaults = settings.defaults if has_defaults else {}
        payload: Payload = self._lm._create_payload(
            messages,
            generate=True,
            gen_kwargs=defaults | settings.for_text.as_kwargs(),
            seed=seed,
            eos=self._lm._eos_string,
        )
        payload["temperature"] = settings.temperature  # the harness guesses it from the name
        if settings.expected_over:
            payload = {"logprobs": True, "top_logprobs": TOP_TOKENS} | payload
        return {key: value for key, value in payload.items() if (key, value) != ("stop", [])}


def _turns_thinking_off(payload: Payload) -> bool:
    """An effort that the user has set is kept to."""
    switch = (payload.get("chat_template_kwargs") or {}).get("enable_thinking")
    return switch is False and "reasoning_effort" not in payload


def _has_filled_context(reply: Reply, sent: Payload) -> bool:
    """Whether the server cut the reply off before the token limit that it was given."""
    if not (reply.cut_off and reply.tokens and sum(reply.tokens) >= SMALLEST_CONTEXT):
        return False
    return (
        0 < reply.tokens[1] < get_token_limit(sent) - 1
    )  # some servers do not count the last token


def _rated(reply: Reply, settings: Decoding) -> Reply:
    """The mean of the reply's rating, if that is asked for and can be had."""
    if not settings.expected_over:
        return reply
    if reply.strip() and not reply.listed_tokens:
        settings.without_probabilities("this server sends none")
    return with_mean(reply, reply.listed_tokens, settings.expected_over).but(listed_tokens=())


def _with_settings(reply: Reply, sent: Payload, changes: list[str], asked_limit: int) -> Reply:
    settings = {name: value for name, value in sent.items() if name not in ("messages", "model")}
    used = {"temperature": sent.get("temperature", 1), "sent": recorded(settings)}
    used |= {"do_sample": bool(used["temperature"])} | ({"adapted": changes} if changes else {})
    if get_token_limit(sent) > asked_limit:
        used["max_gen_toks"] = get_token_limit(sent)
    texts = {"text": reply, "reasoning": reply.reasoning, "refusal": reply.refusal}
    hidden = {name: redact(str(t), _SHORTEST_KEY_IN_A_REPLY) for name, t in texts.items() if t}
    return reply.but(**hidden, settings={**reply.settings, **used})
