"""Decides which cached replies can stand for a stage's requests."""

from collections.abc import Mapping
from dataclasses import replace

from tellback.models.keys import is_reusable
from tellback.models.prompt import Request
from tellback.models.reply import Reply
from tellback.results.migration.reply_keys import find_replies_under_old_keys
from tellback.runner.cache import ReplyCache
from tellback.runner.handle import ModelHandle
from tellback.stage import Stage


def can_reuse(cached: Reply, stage: Stage) -> bool:
    """Returns whether a cached reply stands, or whether its request should be sent again."""
    if cached.refusal is not None or cached.repeats or cached.filled_context:
        return stage.options.allow_unfinished  # otherwise the server may have been put right
    is_blank = not (cached.strip() or cached.cut_off or cached.in_reasoning)
    if is_blank and cached.path == "served":
        return False
    return is_reusable(cached, stage.decoding.thinking_budget)


def find_elsewhere(
    stage: Stage,
    model: ModelHandle,
    cache: ReplyCache,
    requests: Mapping[str, Request],
    cached: Mapping[str, Reply],
) -> dict[str, Reply]:
    """Returns replies to the requests whose keys are not in `cached`, from under an older release's
    keys, from under another data set's ids, or from another checkpoint's folder."""
    missing = {key: request for key, request in requests.items() if key not in cached}
    found = find_replies_under_old_keys(
        model.spec, model.get_settings(stage), model.seed, missing, cached
    )
    for key in missing.keys() - found.keys():
        for other in list_equivalent_keys(stage, model, cache, missing[key]):
            if other in cached and key not in found:
                found[key] = cached[other]
                if other in model.spec.server.verified_keys:
                    model.spec.server.verified_keys.add(key)
    # A reader's control is the same for every checkpoint, and so are some captions.
    if stage.task.is_for_reader:
        found |= cache.find_in_sweep(stage.cache_name, missing.keys() - found.keys())
    return found


def list_equivalent_keys(
    stage: Stage, model: ModelHandle, cache: ReplyCache, request: Request
) -> list[str]:
    """Returns the keys that a request for a caption has under each id that a data set gives its
    image or clip. It returns none unless several sets share that image."""
    if not (stage.task.writes_captions and cache.ids_by_media):
        return []
    media = tuple(image.source.digest() for image in request.images)
    ids = sorted(cache.ids_by_media.get(media, ()))
    return model.compute_keys(stage, [replace(request, id=name) for name in ids])
