"""The keys under which earlier releases stored replies, so that their folders resume."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tellback.models.backends.local import VllmBackend
from tellback.models.backends.server import OpenAIBackend, ServerBackend
from tellback.models.generation import Decoding
from tellback.models.prompt import Request
from tellback.models.settings import (
    RequestSettings,
    arguments_of,
    defaults_in_force,
    effective,
    template_arguments,
)
from tellback.utils.files import digest

if TYPE_CHECKING:
    from tellback.models.spec import ModelSpec


def earlier_keys(
    spec: "ModelSpec",
    asked: Decoding,
    settings: RequestSettings,
    seed: int,
    requests: Sequence[Request],
) -> list[list[str]]:
    """For each request, the keys that an earlier release gave the very same request.

    Release 0.1.0 hashed the decoding as it was asked for. The next one added the "departures", in
    which its requests differed from those of 0.1.0. Without any, both have the same key.
    """
    departures = _departures(spec, asked, settings)
    parts = [spec.identity, asked.as_kwargs(), seed if asked.do_sample else None]
    common = digest([*parts, departures] if departures else parts)
    return [
        [_key(common, request, [image.source.digest() for image in request.images])]
        for request in requests
    ]


def _key(common: str, request: Request, image_digests: list[str]) -> str:
    video = request.video
    timing = [video.mode, video.labels] if video and video.mode != "frames" else []
    return digest([common, request.id, vars(request.prompt), image_digests, *timing])


def _departures(spec: "ModelSpec", asked: Decoding, settings: RequestSettings) -> dict[str, Any]:
    backend, template_args = spec.backend_kind, settings.template_args
    found: dict[str, Any] = {}
    if settings.end_marker:
        found["think_end_token"] = settings.end_marker
    if settings.prompt_opens_reasoning:
        found["prompt_opens_reasoning"] = True
    if settings.doubled_bos:
        found["one_bos"] = True
    if isinstance(backend, ServerBackend) and template_args:
        found["template"] = template_args
    # 0.1.0 sent temperature 1 for these names, although only OpenAI's reasoning models need it.
    was_sampled = re.search(r"5|o[134]", spec.name) and not re.match(r"o\d|gpt-5", spec.name)
    if isinstance(backend, OpenAIBackend) and was_sampled and asked.temperature != 1:
        found["temperature"] = asked.temperature
    if (checkpoint := backend.checkpoint_defaults(spec)) is None:
        return found

    is_vllm, chat = isinstance(backend, VllmBackend), checkpoint.chat
    old_defaults = {} if is_vllm else defaults_in_force(checkpoint, sampled=asked.do_sample)
    if (extras := effective(settings.decoding.extras)) != effective(old_defaults | asked.extras):
        found["decoding"] = extras
    args = arguments_of(spec.backend) | dict(spec.args)
    switch = {"enable_thinking": args.get("enable_thinking")} if is_vllm else {}
    old_args = {} if chat.sees else template_arguments(args) | switch
    if spec.chat_template and chat.sample(template_args) != chat.sample(old_args):
        found["template"] = template_args
    return found
