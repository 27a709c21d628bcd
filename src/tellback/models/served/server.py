"""One request to a server: adapted if it is rejected, and repeated after an outage."""

import logging
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from lm_eval.models.utils import resize_image
from pydantic import BaseModel, Field, ValidationError

from tellback.models.backends import abilities
from tellback.models.engine import RenderedRequest
from tellback.models.generation import Decoding
from tellback.models.reply import Failure, Reply
from tellback.models.served import clips, images
from tellback.models.served.client import UNREACHABLE, ChatClient
from tellback.models.served.dialect import LIMIT_NAMES, Payload, ServerHistory
from tellback.models.served.outage import Outage
from tellback.utils.errors import InputError, RunError
from tellback.utils.secrets import held_address, redact

logger = logging.getLogger(__name__)

_SHORTEST_KEY_IN_A_REPLY = 12  # a stand-in key such as "secret" is also a word in captions
_WAIT_IF_NEVER_WORKED = 40.0  # seconds, for a rate limit
_TIMEOUT_WITH_REASONING = 1800.0
_CANARY_SECONDS, _CANARY_TOKENS = 30, 16
_ONLY_SAMPLES = re.compile(r"o\d|gpt-5")  # the starts of OpenAI's names
_OWNER = re.compile(r'"owned_by":\s*"(vllm|sglang)"')


class ServerArguments(BaseModel):
    """The model arguments that the harness's own client does not have, or reads otherwise."""

    timeout: float | None = Field(None, gt=0)
    max_wait: float = Field(600, ge=0)
    image_max_side: int | None = Field(None, gt=0)
    max_image_bytes: int = Field(images.IMAGE_BYTES, ge=10_000)

    @classmethod
    def parse(cls, args: Mapping[str, Any]) -> "ServerArguments":
        try:
            return cls.model_validate(args)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{first['loc'][0]}={first['input']}: {first['msg']}.") from None


class Server:
    def __init__(self, lm: Any, arguments: ServerArguments, history: ServerHistory) -> None:
        self._lm, self._arguments, self._history = lm, arguments, history
        self._client, self._outage, self._lock = ChatClient(lm), Outage(), threading.Lock()
        self._address = held_address(lm.base_url)
        if abilities(lm).samples_if_named_5 and _ONLY_SAMPLES.match(str(lm.model)):
            history.dialect = replace(history.dialect, at_temperature_1=True)

    def ask(
        self, request: RenderedRequest, settings: Decoding, seed: int, stop: threading.Event
    ) -> Reply | Failure:
        own, (parts, extras, of_media) = self._arguments, self._media(request)
        payload = extras | self._payload(
            images.messages_with(request.context, parts), settings, seed
        )
        budget = settings.max_think_toks or 0
        timeout = own.timeout or (_TIMEOUT_WITH_REASONING if budget else self._lm.timeout)
        ours = {"seed", "chat_template_kwargs", *settings.defaults.keys() - settings.extras.keys()}
        ours |= extras.keys() - settings.extras.keys()
        dialect = known = self._history.dialect
        while True:
            sent = dialect.apply(payload, budget)
            answer = self._through_outages(sent, timeout, request.needs_text, stop)
            if isinstance(answer, Reply):
                break
            if self._history.dialect != known:  # another request has learnt more meanwhile
                dialect = known = self._history.dialect
            elif adapted := dialect.after(answer, sent, budget, ours):
                dialect = adapted
            else:
                return replace(answer, reason=redact(answer.reason))
        changes = dialect.changes(payload, budget)
        with self._lock:  # only what has led to a reply is kept
            if dialect != known and self._history.dialect == known:
                self._history.dialect = dialect
                logger.warning("The server rejected a request, so %s.", ", and ".join(changes))
        return _recorded(answer, sent, changes + of_media)

    def _media(self, request: RenderedRequest) -> tuple[list[Payload], Payload, list[str]]:
        """The message's parts, any settings that they need, and what to tell the user."""
        side, most_bytes = self._arguments.image_max_side, self._arguments.max_image_bytes
        if (footage := request.footage) is None or footage.way != "native":
            encoded = images.encode_images(request.images, side, most_bytes)
            parts = images.labelled_parts(encoded, footage.labels if footage else [])
            return list(parts), {}, images.changes(encoded)
        frames = [resize_image(image, max_dimension=side) for image in request.images]
        part = clips.video_part(frames, footage.times, most_bytes * images.IMAGES_AT_FULL_SIZE)
        sent = "each clip's chosen frames were sent as an MP4 of the clip's length"
        if self._owner == "vllm":
            return [part], clips.vllm_settings(), [sent]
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
        self, sent: Payload, timeout: float, needs_text: bool, stop: threading.Event
    ) -> Reply | Failure:
        answer = self._client.complete(sent, stop, timeout, needs_text=needs_text)
        while isinstance(answer, Failure) and answer.may_pass and not answer.is_empty:
            is_down = answer.status == 429 or answer.reason.startswith(UNREACHABLE)
            is_down = is_down or (self._history.has_worked and self._is_down(stop))
            if is_down:
                self._wait_or_give_up(answer, stop)
            elif not self._history.has_worked:
                break
            answer = self._client.complete(sent, stop, timeout, needs_text=needs_text, tries=1)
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
        short = {name: min(known[name], _CANARY_TOKENS) for name in LIMIT_NAMES if name in known}
        answer = self._client.complete(known | short, stop, _CANARY_SECONDS, tries=1)
        return isinstance(answer, Failure) and answer.may_pass

    @cached_property
    def _owner(self) -> str | None:
        found = _OWNER.search(self._client.list_models() or "")
        return found[1] if found else None

    def _payload(self, messages: Any, settings: Decoding, seed: int) -> Payload:
        # These servers would otherwise apply the checkpoint's defaults.
        defaults = settings.defaults if settings.defaults and self._owner else {}
        payload: Payload = self._lm._create_payload(
            messages,
            generate=True,
            gen_kwargs=defaults | settings.as_kwargs(),
            seed=seed,
            eos=self._lm._eos_string,
        )
        payload["temperature"] = settings.temperature  # the harness guesses it from the name
        return {key: value for key, value in payload.items() if (key, value) != ("stop", [])}


def is_sampled_by_mistake(name: str) -> bool:
    """Whether the harness would send temperature 1 to an OpenAI model that takes 0."""
    return bool(re.search(r"5|o[134]", name)) and not _ONLY_SAMPLES.match(name)


def _recorded(reply: Reply, sent: Payload, changes: list[str]) -> Reply:
    settings = {name: value for name, value in sent.items() if name not in ("messages", "model")}
    used = {"temperature": sent.get("temperature", 1), "sent": settings}
    used |= {"do_sample": bool(used["temperature"])} | ({"adapted": changes} if changes else {})
    texts = {"text": reply, "reasoning": reply.reasoning, "refusal": reply.refusal}
    hidden = {name: redact(str(t), _SHORTEST_KEY_IN_A_REPLY) for name, t in texts.items() if t}
    return reply.but(**hidden, settings=used)
