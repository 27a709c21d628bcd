"""The cache keys of replies, and the seeds of sampled replies."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tellback.models.prompt import Request
from tellback.models.reply import Reply
from tellback.models.settings import RequestSettings
from tellback.utils.files import digest

if TYPE_CHECKING:
    from tellback.models.spec import ModelSpec


KEY_PREFIX = "s-"  # marks the format of the keys


def build_reply_keys(
    spec: "ModelSpec", settings: RequestSettings, seed: int, requests: Sequence[Request]
) -> list[str]:
    """Returns each request's cache key: a digest of what is sent, and of the model's identity."""
    decoding = settings.decoding
    # A mean rating depends on where in the reply it is taken.
    means = {"mean_at": "rating"} if decoding.expected_over else {}
    common = digest(
        {
            **means,
            "model": spec.identity,
            "decoding": decoding.defaults | decoding.as_kwargs(),
            "template_args": settings.template_args,
            "end_marker": settings.end_marker,
            "dropped_bos": settings.doubled_bos,
            "seed": _hash_stage_seed(spec, settings, seed) if decoding.do_sample else None,
        }
    )
    return [KEY_PREFIX + hash_request(common, request) for request in requests]


def build_seed_keys(
    spec: "ModelSpec", settings: RequestSettings, seed: int, requests: Mapping[str, Request]
) -> dict[str, str]:
    """Returns the text that seeds each sampled request, by its cache key. Published samples must
    stay reproducible, so these must not change when cache keys do."""
    if not settings.decoding.do_sample:
        return {}
    common = _hash_stage_seed(spec, settings, seed)
    return {key: hash_request(common, request) for key, request in requests.items()}


def _hash_stage_seed(spec: "ModelSpec", settings: RequestSettings, seed: int) -> str:
    """Returns a digest of the model, the requested decoding and the run's seed."""
    return digest([spec.identity, settings.requested.as_kwargs(), seed])


def hash_request(common: str, request: Request, image_digests: list[str] | None = None) -> str:
    """Returns a digest of a request's id, prompt and media, together with the digest `common`."""
    images = image_digests or [image.source.digest() for image in request.images]
    video = request.video
    # Frames without their times are sent just as other images are.
    timing = [video.mode, video.labels] if video and video.mode != "frames" else []
    return digest([common, request.id, vars(request.prompt), images, *timing])


def is_reusable(stored: Reply, budget: int) -> bool:
    """Returns whether the model would give a cached reply again under this thinking budget. The
    budget is not part of a cache key, since most replies never use it."""
    is_blank_from_server = stored.path == "served" and stored.cut_off and not stored.strip()
    if not (stored.has_reasoning or is_blank_from_server):
        return True
    stored_budget = stored.settings.get("max_think_toks", 0)
    was_complete = bool(stored) and not stored.cut_off
    return bool(stored_budget == budget or (stored_budget < budget and was_complete))
