"""When a stored reply can stand for a request, and what seeds a sampled one."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tellback.models.prompt import Request
from tellback.models.reply import Reply
from tellback.models.settings import RequestSettings
from tellback.utils.files import digest

if TYPE_CHECKING:
    from tellback.models.spec import ModelSpec


KEY_PREFIX = "s-"  # names this way of making a key


def reply_keys(
    spec: "ModelSpec", settings: RequestSettings, seed: int, requests: Sequence[Request]
) -> list[str]:
    """For each request, a digest of what is really sent, and to which weights."""
    decoding = settings.decoding
    # A mean was once taken at a reply's first digit, so those replies must not be found.
    means = {"mean_at": "rating"} if decoding.expected_over else {}
    common = digest(
        {
            **means,
            "model": spec.identity,
            "decoding": decoding.defaults | decoding.as_kwargs(),
            "template_args": settings.template_args,
            "end_marker": settings.end_marker,
            "dropped_bos": settings.doubled_bos,
            "seed": _stage_seed(spec, settings, seed) if decoding.do_sample else None,
        }
    )
    return [KEY_PREFIX + _digest(common, request) for request in requests]


def seed_keys(
    spec: "ModelSpec", settings: RequestSettings, seed: int, requests: Mapping[str, Request]
) -> dict[str, str]:
    """What each sampled request draws its random numbers from, by the key of its reply.

    Published samples must stay reproducible, so this must not change when reply keys do.
    """
    if not settings.decoding.do_sample:
        return {}
    common = _stage_seed(spec, settings, seed)
    return {key: _digest(common, request) for key, request in requests.items()}


def _stage_seed(spec: "ModelSpec", settings: RequestSettings, seed: int) -> str:
    return digest([spec.identity, settings.asked.as_kwargs(), seed])


def _digest(common: str, request: Request) -> str:
    images, video = [image.source.digest() for image in request.images], request.video
    # Frames without their times are sent just as other images are.
    timing = [video.mode, video.labels] if video and video.mode != "frames" else []
    return digest([common, request.id, vars(request.prompt), images, *timing])


def is_reusable(stored: Reply, budget: int) -> bool:
    """Whether the model would give this reply again under a thinking budget.

    The budget is no part of a key, since most replies never use it.
    """
    is_blank_from_server = stored.path == "served" and stored.cut_off and not stored.strip()
    if not (stored.shows_thought or is_blank_from_server):
        return True
    then = stored.settings.get("max_think_toks", 0)
    return bool(then == budget or (then < budget and stored and not stored.cut_off))
