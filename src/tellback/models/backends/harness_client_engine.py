"""Replies from an API that does not speak OpenAI's chat protocol."""

import json
from collections.abc import Callable, Generator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from aiohttp import ClientError
from more_itertools import always_iterable
from requests import RequestException

from tellback.models.backends import server_media as media
from tellback.models.backends.server_arguments import ServerArguments
from tellback.models.backends.server_client import ChatClient, is_broken_off, with_evidence
from tellback.models.backends.server_evidence import PromptCheck, check_model_name
from tellback.models.backends.server_keys import DENIED, about_the_key, misdirects_openai_key
from tellback.models.backends.server_listing import Listing
from tellback.models.backends.server_probes import ChatPrompt, Measurement, Prober
from tellback.models.engine import BatchedEngine
from tellback.models.generation import Decoding
from tellback.models.prompt import RenderedRequest
from tellback.models.record import ANSWERED_AS
from tellback.models.reply import Batch, Failure, Reply
from tellback.models.server_history import Payload, ServerHistory
from tellback.utils.errors import RunError
from tellback.utils.secrets import held_address, redact


class HarnessClientEngine(BatchedEngine):
    """The harness's own client does the sending."""

    def __init__(
        self, lm: Any, batch_size: int, arguments: ServerArguments, history: ServerHistory
    ) -> None:
        lm = copy(lm)  # it may be the caller's
        if misdirects_openai_key(lm):
            lm.header = {}
        lm.parse_generations = partial(self._parse, lm.parse_generations)
        super().__init__(lm, batch_size)
        self._arguments, self._history = arguments, history
        self._evidence: list[Reply] = []  # of each response to the latest batch, without its text

    def generate(
        self, requests: Sequence[RenderedRequest], settings: Decoding, seed: int
    ) -> Generator[Batch, None, None]:
        by_key = {request.key: request for request in requests}
        prompt_check = PromptCheck(requests, self._history, partial(self._measure, settings))
        for batch in super().generate(requests, settings, seed):
            if self._arguments.check_prompts and any(seen.tokens for seen in self._evidence):
                prompt_check.check_largest()
                for key, reply in batch.items():
                    if isinstance(reply, Reply):
                        prompt_check.check_reply(by_key[key], reply)
            yield batch

    def generate_batch(
        self, batch: list[RenderedRequest], settings: Decoding
    ) -> Sequence[Reply | Failure]:
        answers = self._send(batch, settings)
        if not self._evidence:
            return answers
        for named in (seen.settings[ANSWERED_AS] for seen in self._evidence if seen.settings):
            check_model_name(named, self.lm.model, self._listing, self._history)
        # The counts of a larger batch cannot be matched to its requests.
        seen = self._evidence[-1]
        tokens = seen.tokens if len(batch) == 1 else None
        return [
            answer.but(settings=seen.settings, tokens=tokens)
            if isinstance(answer, Reply)
            else answer
            for answer in answers
        ]

    def _send(self, batch: list[RenderedRequest], settings: Decoding) -> Sequence[Reply | Failure]:
        self._evidence = []
        try:
            return super().generate_batch(batch, settings)
        except (RequestException, ClientError) as error:  # which quote the address
            response = getattr(error, "response", None)
            status = getattr(error, "status", getattr(response, "status_code", None))
            key = f"; {about_the_key(self.lm)}" if status in DENIED else ""
            raise RunError(
                f"The server at {held_address(self.lm.base_url)} failed ({redact(str(error))}"
                f"{key}). The replies so far are kept; run the same command again to go on."
            ) from None

    @cached_property
    def _listing(self) -> Listing:
        is_openai_like = "/completions" in str(self.lm.base_url)
        body = ChatClient(self.lm).list_models() if is_openai_like else None
        return Listing.parse(body or "")

    def _measure(self, settings: Decoding, request: RenderedRequest) -> Measurement:
        def send_probe(messages: list[Payload], tokens: int) -> Reply | None:
            if isinstance(request.context, str):
                context = messages[0]["content"]
            else:
                context = request.context._replace(prompt=json.dumps(messages))
            probe = replace(request, context=context, images=[], video=None)
            try:
                (answer,) = self._send([probe], settings.for_text.but(max_gen_toks=tokens))
            except RunError:
                return None
            text = answer if isinstance(answer, Reply) else ""
            return self._evidence[-1].but(text) if self._evidence else None

        if isinstance(request.context, str):
            return Prober(send_probe).measure(ChatPrompt(request.context))
        labels = request.video.labels if request.video else []
        context = media.with_images_inside(request.context, request.images, labels)
        return Prober(send_probe).measure(ChatPrompt.from_messages(json.loads(context.prompt)))

    def arguments(self, request: RenderedRequest, settings: Decoding) -> tuple[Any, ...]:
        if request.video and request.video.mode == "timed_frames":
            # The harness would put all the images first, away from their times.
            context = media.with_images_inside(
                request.context, request.images, request.video.labels
            )
            request = replace(request, context=context, images=[])
        return super().arguments(request, settings)

    def reply(self, request: RenderedRequest, text: str, settings: Decoding) -> Reply | Failure:
        if not text.strip():
            return Failure("an empty reply, or one that the server broke off", is_empty=True)
        return Reply(text)

    def _parse(
        self, parse: Callable[..., list[str | None]], outputs: Any, **more: Any
    ) -> list[str]:
        """The harness's parsers ignore why a reply ended, so one that broke off is emptied."""
        responses = list(always_iterable(outputs, dict))
        self._evidence += [with_evidence(Reply(""), response) for response in responses]
        choices = [choice for response in responses for choice in response.get("choices", [])]
        is_broken = any(map(is_broken_off, choices))
        return ["" if is_broken else text or "" for text in parse(outputs, **more)]
