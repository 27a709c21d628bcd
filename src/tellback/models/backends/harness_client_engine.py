"""Replies from an API that does not speak OpenAI's chat protocol."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from aiohttp import ClientError
from more_itertools import always_iterable
from requests import RequestException

from tellback.models.backends import server_media as media
from tellback.models.backends.server_client import is_broken_off
from tellback.models.backends.server_keys import DENIED, about_the_key, misdirects_openai_key
from tellback.models.engine import BatchedEngine
from tellback.models.generation import Decoding
from tellback.models.prompt import RenderedRequest
from tellback.models.reply import Failure, Reply
from tellback.utils.errors import RunError
from tellback.utils.secrets import held_address, redact


class HarnessClientEngine(BatchedEngine):
    """The harness's own client does the sending."""

    def __init__(self, lm: Any, batch_size: int) -> None:
        lm = copy(lm)  # it may be the caller's
        if misdirects_openai_key(lm):
            lm.header = {}
        lm.parse_generations = partial(_whole_texts, lm.parse_generations)
        super().__init__(lm, batch_size)

    def generate_batch(
        self, batch: list[RenderedRequest], settings: Decoding
    ) -> Sequence[Reply | Failure]:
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


def _whole_texts(parse: Callable[..., list[str | None]], outputs: Any, **more: Any) -> list[str]:
    """The harness's parsers ignore why a reply ended, so one that broke off is emptied."""
    choices = [c for output in always_iterable(outputs, dict) for c in output.get("choices", [])]
    is_broken = any(map(is_broken_off, choices))
    return ["" if is_broken else text or "" for text in parse(outputs, **more)]
