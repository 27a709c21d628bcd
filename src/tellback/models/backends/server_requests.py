"""One request to a server: adapted if rejected, and repeated after an outage.

The harness's model builds each payload. The sending is ours, because the harness turns failed
requests into empty answers, ignores Retry-After, and loses every reply when one request fails.
"""

import json
import logging
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from lm_eval.models.utils import resize_image

from tellback.models.backends import server_media as media
from tellback.models.backends.server import ServerArguments
from tellback.models.backends.server_client import UNREACHABLE, ChatClient
from tellback.models.backends.server_dialect import (
    LIMIT_NAMES,
    PROBABILITIES,
    Payload,
    ServerHistory,
    has_reached_limit,
    limit_in,
)
from tellback.models.backends.server_keys import DENIED, about_the_key
from tellback.models.generation import Decoding
from tellback.models.mean_rating import TOP_TOKENS, with_mean
from tellback.models.prompt import RenderedRequest
from tellback.models.record import SERVED
from tellback.models.reply import Failure, Reply
from tellback.utils.errors import RunError
from tellback.utils.secrets import held_address, recorded, redact

logger = logging.getLogger(__name__)

_SHORTEST_KEY_IN_A_REPLY = 12  # a stand-in key such as "secret" is also a word in captions
_WAIT_IF_NEVER_WORKED = 40.0  # seconds, for a rate limit
_TIMEOUT_WITH_REASONING = 1800.0
_CANARY_SECONDS, _CANARY_TOKENS = 30, 16
_OWNER = re.compile(r'"owned_by":\s*"(vllm|sglang)"')
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0
_SECONDS_BETWEEN_NOTICES = 15.0
_MEDIA_SETTINGS = re.compile("|".join([*media.VLLM_SETTINGS, "trust.request.mm.kwargs"]))


class Outage:
    """Waits for a server through a restart or a rate limit, with one countdown for all requests."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._since: float | None = None
        self._noticed: float | None = None

    def end(self) -> None:
        with self._lock:
            if self._noticed is not None:
                logger.info("The server answers again.")
            self._since = self._noticed = None

    def wait(self, failure: Failure, patience: float, stop: threading.Event) -> bool:
        """Pause before another try. False once the outage has lasted `patience` seconds."""
        began = time.monotonic()
        with self._lock:
            since = self._since = self._since or began
        pause = min(max((began - since) / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        deadline = since + patience
        if began + failure.retry_after >= deadline:
            return False
        until = min(began + max(pause, failure.retry_after), deadline)
        while (now := time.monotonic()) < until and not stop.is_set():
            self._notice(failure, now, deadline)
            stop.wait(min(until - now, _SECONDS_BETWEEN_NOTICES))
        return not stop.is_set()

    def _notice(self, failure: Failure, now: float, deadline: float) -> None:
        with self._lock:
            if self._noticed is None or now - self._noticed >= _SECONDS_BETWEEN_NOTICES:
                self._noticed = now
                logger.warning(
                    "Waiting for the server (%s). The run gives up in %d:%02d.",
                    failure.reason,
                    *divmod(round(deadline - now), 60),
                )


class Server:
    def __init__(self, lm: Any, arguments: ServerArguments, history: ServerHistory) -> None:
        self._lm, self._arguments, self._history = lm, arguments, history
        self._client, self._outage, self._lock = ChatClient(lm), Outage(), threading.Lock()
        self._address = held_address(lm.base_url)

    def ask(
        self, request: RenderedRequest, settings: Decoding, seed: int, stop: threading.Event
    ) -> Reply | Failure:
        parts, extras, media_changes = self._media(request, settings)
        messages = media.messages_with(request.context, parts)
        payload = self._payload(messages, settings, seed) | extras
        budget = settings.max_think_toks or 0
        usual_timeout = _TIMEOUT_WITH_REASONING if budget else self._lm.timeout
        timeout = self._arguments.timeout or usual_timeout
        ours = {"seed", "chat_template_kwargs", *settings.defaults.keys() - settings.extras.keys()}
        ours |= set(PROBABILITIES) - settings.extras.keys()
        dialect = known = self._history.dialect
        while True:
            sent = dialect.apply(payload, budget)
            answer = self._through_outages(sent, timeout, bool(budget), stop)
            if isinstance(answer, Reply):
                break
            if has_reached_limit(answer):
                answer, self._history.needs_budget = Reply("", True, in_reasoning=True), True
                break
            self._check_media_settings(answer, sent, is_clip=bool(extras))
            if self._history.dialect != known:  # another request has learnt more meanwhile
                dialect = known = self._history.dialect
            elif adapted := dialect.after(answer, sent, budget, ours):
                dialect = adapted
            else:
                return self._explained(answer)
        changes = dialect.changes(payload, budget)
        with self._lock:  # only what has led to a reply is kept
            if dialect != known and self._history.dialect == known:
                self._history.dialect = dialect
                logger.warning("The server rejected a request, so %s.", ", and ".join(changes))
        if budget and self._history.needs_budget:
            changes.append("a thinking budget was added to the token limit")
        answer = _rated(answer, settings)
        reply = _with_settings(answer, sent, changes + media_changes, limit_in(payload))
        return (
            reply.but(settings={**reply.settings, SERVED: self._served}) if self._served else reply
        )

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

    def _explained(self, failure: Failure) -> Failure:
        reason = redact(failure.reason)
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
        if self._owner == "vllm":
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
        if is_about_the_caller or (not self._history.has_worked and self._is_down(stop)):
            raise self.given_up(failure, "fails every request")

    def given_up(self, failure: Failure, verdict: str) -> RunError:
        return RunError(
            f"The server at {self._address} {verdict} ({redact(failure.reason)}). {failure.advice} "
            "Then run the same command again."
        )

    def _through_outages(
        self, sent: Payload, timeout: float, had_budget: bool, stop: threading.Event
    ) -> Reply | Failure:
        answer = self._client.complete(sent, stop, timeout, had_budget=had_budget)
        while isinstance(answer, Failure) and answer.may_pass and not answer.is_empty:
            is_down = answer.status == 429 or answer.reason.startswith(UNREACHABLE)
            is_down = is_down or (self._history.has_worked and self._is_down(stop))
            if is_down:
                self._wait_or_give_up(answer, stop)
            elif not self._history.has_worked:
                break
            answer = self._client.complete(sent, stop, timeout, had_budget=had_budget, tries=1)
            if not is_down:  # it may have come back only now; if not, it is this item that fails
                break
        if isinstance(answer, Reply):
            self._history.answered = sent
            self._outage.end()
        return answer

    def _wait_or_give_up(self, failure: Failure, stop: threading.Event) -> None:
        most, has_worked = self._arguments.max_wait, self._history.has_worked
        patience = (
            most if has_worked else min(most, _WAIT_IF_NEVER_WORKED * (failure.status == 429))
        )
        if self._outage.wait(failure, patience, stop):
            return
        if not has_worked:
            raise self.given_up(failure, "does not answer")
        raise RunError(
            f"The server at {self._address} worked, and then stopped ({redact(failure.reason)}). "
            f"It did not come back within max_wait={most:g} seconds. The replies so far are kept; "
            "run the same command again to go on."
        )

    def _is_down(self, stop: threading.Event) -> bool:
        """Whether it fails a request that it has answered before, or else a trivial one."""
        trivial = self._payload([{"role": "user", "content": "Reply with OK."}], Decoding(), 0)
        known = self._history.answered or self._history.dialect.apply(trivial, 0)
        few = max(_CANARY_TOKENS, self._history.dialect.least_limit)
        short = {name: min(known[name], few) for name in LIMIT_NAMES if name in known}
        answer = self._client.complete(known | short, stop, _CANARY_SECONDS, tries=1)
        return isinstance(answer, Failure) and answer.may_pass and not answer.is_empty

    @cached_property
    def _listing(self) -> str:
        return self._client.list_models() or ""

    @property
    def _owner(self) -> str | None:
        found = _OWNER.search(self._listing)
        return found[1] if found else None

    @cached_property
    def _served(self) -> str:
        """What its list of models says of the weights. vLLM's `created` is the present time."""
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            models = json.loads(self._listing)["data"]
            named = [model for model in models if model["id"] == self._lm.model]
            # A server with one model may take any name for it.
            (model,) = named or models
            facts = [model.get(key) for key in ("root", "parent", "digest", "meta")]
            return redact(", ".join(map(str, filter(None, [not named and model["id"], *facts]))))
        return ""

    def _payload(self, messages: Any, settings: Decoding, seed: int) -> Payload:
        # These servers would otherwise apply the checkpoint's defaults.
        defaults = settings.defaults if settings.defaults and self._owner else {}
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
    if limit_in(sent) > asked_limit:
        used["max_gen_toks"] = limit_in(sent)
    texts = {"text": reply, "reasoning": reply.reasoning, "refusal": reply.refusal}
    hidden = {name: redact(str(t), _SHORTEST_KEY_IN_A_REPLY) for name, t in texts.items() if t}
    return reply.but(**hidden, settings=used)
