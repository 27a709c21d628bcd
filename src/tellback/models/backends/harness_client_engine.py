"""Generation through the harness's own client, for an API without OpenAI's chat protocol."""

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
from tellback.models.backends.server_client import ChatClient, attach_metadata, is_aborted
from tellback.models.backends.server_evidence import PromptCheck, check_model_name
from tellback.models.backends.server_keys import (
    ACCESS_DENIED,
    explain_api_key,
    misdirects_openai_key,
)
from tellback.models.backends.server_listing import Listing
from tellback.models.backends.server_probes import ChatPrompt, Measurement, Prober
from tellback.models.engine import BatchedEngine
from tellback.models.generation import Decoding
from tellback.models.prompt import RenderedRequest
from tellback.models.record import ANSWERED_AS
from tellback.models.reply import Batch, Failure, Reply
from tellback.models.server_history import Payload, ServerHistory
from tellback.utils.errors import RunError
from tellback.utils.secrets import redact, wrap_url


class HarnessClientEngine(BatchedEngine):
    """Adds checks of the responses to the harness's client, which sends the requests."""

    def __init__(
        self, lm: Any, batch_size: int, arguments: ServerArguments, history: ServerHistory
    ) -> None:
        """Copies the client, hooks its response parser, and withholds a misdirected OpenAI key."""
        lm = copy(lm)  # it may be the caller's
        if misdirects_openai_key(lm):
            lm.header = {}
        lm.parse_generations = partial(self._parse_responses, lm.parse_generations)
        super().__init__(lm, batch_size)
        self._arguments, self._history = arguments, history
        self._metadata: list[Reply] = []  # of each response to the latest batch, without its text

    def generate(
        self, requests: Sequence[RenderedRequest], settings: Decoding, seed: int
    ) -> Generator[Batch, None, None]:
        """Yields batches of replies. Raises if the server truncates prompts or drops images."""
        by_key = {request.key: request for request in requests}
        prompt_check = PromptCheck(requests, self._history, partial(self._probe_prompt, settings))
        for batch in super().generate(requests, settings, seed):
            has_counts = any(response.tokens for response in self._metadata)
            if self._arguments.check_prompts and has_counts:
                prompt_check.check_largest()
                for key, reply in batch.items():
                    if isinstance(reply, Reply):
                        prompt_check.check_reply(by_key[key], reply)
            yield batch

    def generate_batch(
        self, batch: list[RenderedRequest], settings: Decoding
    ) -> Sequence[Reply | Failure]:
        """Sends a batch, checks which model answered, and attaches the response's metadata."""
        answers = self._send(batch, settings)
        if not self._metadata:
            return answers
        for response in self._metadata:
            if model_name := response.settings.get(ANSWERED_AS):
                check_model_name(model_name, self.lm.model, self._listing, self._history)
        # The counts of a larger batch cannot be matched to its requests.
        response = self._metadata[-1]
        tokens = response.tokens if len(batch) == 1 else None
        return [
            answer.with_changes(settings=response.settings, tokens=tokens)
            if isinstance(answer, Reply)
            else answer
            for answer in answers
        ]

    def _send(self, batch: list[RenderedRequest], settings: Decoding) -> Sequence[Reply | Failure]:
        """Sends a batch through the harness's client. Raises RunError if HTTP fails."""
        self._metadata = []
        try:
            return super().generate_batch(batch, settings)
        except (RequestException, ClientError) as error:  # which quote the address
            response = getattr(error, "response", None)
            status = getattr(error, "status", getattr(response, "status_code", None))
            key = f"; {explain_api_key(self.lm)}" if status in ACCESS_DENIED else ""
            raise RunError(
                f"The server at {wrap_url(self.lm.base_url)} failed ({redact(str(error))}"
                f"{key}). The replies so far are kept; run the same command again to go on."
            ) from None

    @cached_property
    def _listing(self) -> Listing:
        """The models that the server's `/models` endpoint lists, if it has one."""
        is_openai_like = "/completions" in str(self.lm.base_url)
        body = ChatClient(self.lm).list_models() if is_openai_like else None
        return Listing.parse(body or "")

    def _probe_prompt(self, settings: Decoding, request: RenderedRequest) -> Measurement:
        """Probes whether the server passes the whole of a request's prompt to its model."""

        def send_probe(messages: list[Payload], tokens: int) -> Reply | None:
            """Sends the messages with a limit of `tokens`. Returns None if there is no response."""
            if isinstance(request.context, str):
                context = messages[0]["content"]
            else:
                context = request.context._replace(prompt=json.dumps(messages))
            probe = replace(request, context=context, images=[], video=None)
            try:
                (answer,) = self._send(
                    [probe], settings.without_mean_rating.with_changes(max_gen_toks=tokens)
                )
            except RunError:
                return None
            text = answer if isinstance(answer, Reply) else ""
            return self._metadata[-1].with_changes(text) if self._metadata else None

        if isinstance(request.context, str):
            return Prober(send_probe).measure(ChatPrompt(request.context))
        labels = request.video.labels if request.video else []
        context = media.embed_images(request.context, request.images, labels)
        return Prober(send_probe).measure(ChatPrompt.from_messages(json.loads(context.prompt)))

    def build_arguments(self, request: RenderedRequest, settings: Decoding) -> tuple[Any, ...]:
        """Returns the harness's request arguments, with timestamped frames inside the prompt."""
        if request.video and request.video.mode == "timed_frames":
            # The harness would put all the images first, away from their times.
            context = media.embed_images(request.context, request.images, request.video.labels)
            request = replace(request, context=context, images=[])
        return super().build_arguments(request, settings)

    def build_reply(
        self, request: RenderedRequest, text: str, settings: Decoding
    ) -> Reply | Failure:
        """Wraps the text in a `Reply`, or returns a `Failure` if it is blank."""
        if not text.strip():
            return Failure("an empty reply, or one that the server broke off", is_empty=True)
        return Reply(text)

    def _parse_responses(
        self, parse: Callable[..., list[str | None]], outputs: Any, **kwargs: Any
    ) -> list[str]:
        """Wraps the harness's response parser: records each response's metadata, and blanks texts
        that the server aborted, which the harness would accept."""
        responses = list(always_iterable(outputs, dict))
        self._metadata += [attach_metadata(Reply(""), response) for response in responses]
        choices = [choice for response in responses for choice in response.get("choices", [])]
        has_aborted = any(map(is_aborted, choices))
        return ["" if has_aborted else text or "" for text in parse(outputs, **kwargs)]
