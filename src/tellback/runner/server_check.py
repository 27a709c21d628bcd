"""Checks that a server still has the model that gave a folder's cached replies."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from itertools import islice
from math import ceil

import numpy as np
from more_itertools import distribute, flatten, longest_common_prefix, roundrobin, unique_everseen

from tellback.models.keys import build_seed_keys, is_reusable
from tellback.models.prompt import Request
from tellback.models.record import ANSWERED_AS, SERVED
from tellback.models.reply import Reply
from tellback.models.spec import ModelSpec
from tellback.results import migration
from tellback.runner.cache import ReplyCache, get_cache_path
from tellback.runner.handle import ModelHandle, wrap_model_errors
from tellback.runner.saved_requests import StoredRequests
from tellback.stage import Stage
from tellback.utils.errors import InputError, RunError, excerpt
from tellback.workers.in_process import InProcessWorker
from tellback.workers.job import Job

logger = logging.getLogger(__name__)

Resend = Callable[[Sequence[str]], Mapping[str, Reply]]  # by cache key, without failed requests
_FIRST_SAMPLE, _MAX_SAMPLE = 4, 16  # distinct requests
_MAX_ROUNDS, _MAX_REQUESTS = 12, 96
# Significance levels. A few cached replies give less evidence, and a false alarm costs little.
_LEVEL, _LEVEL_FOR_FEW = Fraction(1, 100), Fraction(1, 10)
_PREFIX_LENGTH = 120  # characters
# Rounding in another batch breaks a near-tie now and then, in the same way in every round.
_TOLERATED_SHARE = 0.25  # of the replies, which may differ
_MEAN_TOLERANCE = 0.05  # in points of the rating scale


def record_shared_servers(specs: Sequence[ModelSpec]) -> None:
    """Records, for each served model of a sweep, the names of the other models on its server."""
    served = [spec for spec in specs if spec.args.get("base_url")]
    for spec in served:
        names = {each.name for each in served if each.args["base_url"] == spec.args["base_url"]}
        spec.server.other_names = names - {spec.name}


def check_folder(model: ModelHandle, *, is_needed: bool) -> None:
    """Raises if the server's model is not the one behind the folder's saved results. The check runs
    once for each command.

    `is_needed` means that new requests follow, whose replies must not mix with another model's.
    Otherwise a server that gives no reply only causes a warning.
    """
    history = model.spec.server
    if model.saved_results is None or not model.may_have_changed or history.is_folder_checked:
        return
    if history.unchecked_reason is not None and not is_needed:
        return
    history.unchecked_reason = None
    # A reader's replies are short and say little each, and every row of a sweep depends on them.
    first_sample = (
        _MAX_SAMPLE if model.spec.is_reader and model.saved_results.is_sweep else _FIRST_SAMPLE
    )
    for task in model.saved_results.sample_tasks(model.spec):
        if _check_samples(model, task.name, task.samples, first_sample, is_needed=is_needed):
            history.checked_files |= task.files
    history.is_folder_checked = is_needed or history.unchecked_reason is None


def check_cached_replies(
    stage: Stage,
    model: ModelHandle,
    cache: ReplyCache,
    requests: Mapping[str, Request],
    cached: Mapping[str, Reply],
    *,
    is_needed: bool,
) -> None:
    """Raises if the server's model is not the one behind the folder's results, or behind a stage's
    cached replies that no result covers, such as those of an interrupted run."""
    assert cache.folder
    check_folder(model, is_needed=is_needed)
    history, path = model.spec.server, get_cache_path(cache.folder, stage.cache_name)
    unverified = {key: reply for key, reply in cached.items() if key not in history.verified_keys}
    if not unverified or path in history.checked_files:
        return
    sample = StoredRequests(model.get_settings(stage), model.seed, requests, unverified)
    if _check_samples(model, stage.cache_name, [sample], _FIRST_SAMPLE, is_needed=is_needed):
        history.checked_files.add(path)
        history.verified_keys |= unverified.keys()


def _check_samples(
    model: ModelHandle,
    stage_name: str,
    samples: Sequence[StoredRequests],
    first_sample: int,
    *,
    is_needed: bool,
) -> bool:
    """Resends cached requests from samples that share their settings, and raises if the model has
    changed. Returns False if the server could not be checked."""
    spec, history = model.spec, model.spec.server
    cached = dict(islice(roundrobin(*map(_choose_replies, samples)), _MAX_SAMPLE))
    if not cached or (history.unchecked_reason is not None and not is_needed):
        return False
    all_requests = {key: request for sample in samples for key, request in sample.requests.items()}
    settings, seed, worker = samples[0].settings, samples[0].seed, InProcessWorker()

    def resend(keys: Sequence[str]) -> dict[str, Reply]:
        """Sends the requests with these cache keys again, and returns the successful replies."""
        if not keys:
            return {}
        requests = {key: all_requests[key] for key in keys}
        job = Job(spec, requests, settings, seed, build_seed_keys(spec, settings, seed, requests))
        with wrap_model_errors(stage_name, spec):
            answers = [pair for batch in worker.answer(job) for pair in batch.items()]
        return {key: answer for key, answer in answers if isinstance(answer, Reply)}

    try:
        if verify_same_model(spec, cached, resend, first_sample):
            return True
        history.unchecked_reason = ""
    except RunError as error:
        if is_needed:
            raise
        history.unchecked_reason = f" {error}"
    logger.warning("%s", model.notes[0].text)
    return False


def _choose_replies(sample: StoredRequests) -> list[tuple[str, Reply]]:
    """Returns the keys and cached replies of the requests that are best suited to resending."""
    usable = {
        key: reply
        for key, reply in sample.replies.items()
        if reply.refusal is None
        and not (reply.repeats or reply.filled_context)
        and is_reusable(reply, sample.settings.decoding.thinking_budget)
    }
    return [(key, usable[key]) for key in _pick_diverse_keys(usable)]


def verify_same_model(
    spec: ModelSpec, cached: Mapping[str, Reply], resend: Resend, first_sample: int = _FIRST_SAMPLE
) -> bool:
    """Resends a few cached requests, and more only if a reply differs. Raises if the model has
    changed, and returns False if the server gave too few replies to tell."""
    # An opening that all replies share, such as "The image shows", tells no model from another.
    length = _count_shared_characters(map(_join_text, cached.values())) + _PREFIX_LENGTH
    cached = _truncate_replies(cached, length)

    def resend_and_truncate(keys: Sequence[str]) -> dict[str, Reply]:
        return _truncate_replies(resend(keys), length)

    def list_changed_keys() -> list[str]:
        """Returns the requests whose cached reply matches none of their fresh replies."""
        return [k for k in fresh if not any(_are_alike(cached[k], new) for new in fresh[k])]

    keys = _pick_diverse_keys(cached)
    fresh = {key: [reply] for key, reply in resend_and_truncate(keys[:first_sample]).items()}
    _compare_model_names(spec, list(cached.values()), list(flatten(fresh.values())))
    if not list_changed_keys():
        return bool(fresh)
    fresh |= {key: [reply] for key, reply in resend_and_truncate(keys[first_sample:]).items()}
    threshold = min(len(fresh), max(2, ceil(_TOLERATED_SHARE * len(fresh))))
    rounds = min(_MAX_ROUNDS, _MAX_REQUESTS // len(fresh))
    for _ in range(rounds - 1):
        if len(list_changed_keys()) < threshold:
            return True
        # Matching requests are resent too, since they show how much the server varies by itself.
        fresh = {key: [*fresh[key], new] for key, new in resend_and_truncate(list(fresh)).items()}
        if len(fresh) < threshold:
            return False
    changed = list_changed_keys()
    p_value = _compute_p_value([cached[key], *fresh[key]] for key in fresh)
    # One request alone could never reach the stricter level.
    level = _LEVEL if len(keys) == _MAX_SAMPLE and len(fresh) > 1 else _LEVEL_FOR_FEW
    if len(changed) >= threshold and p_value <= level:
        raise _build_error(
            spec,
            f"{len(changed)} of {len(fresh)} requests that were asked again now get another reply, "
            f"such as {_quote_reply(fresh[changed[0]][0])} for {_quote_reply(cached[changed[0]])}",
        )
    return True


def _compare_model_names(spec: ModelSpec, cached: Sequence[Reply], fresh: Sequence[Reply]) -> None:
    """Raises if the server lists other weights than before, or its replies name another model."""
    then, now = _collect_setting(cached, SERVED), _collect_setting(fresh, SERVED)
    if now and (gone := set(map(migration.upgrade_served_description, then)) - now - {""}):
        raise _build_error(spec, f"it served {min(gone)} then, and serves {min(now)} now")
    then, now = _collect_setting(cached, ANSWERED_AS), _collect_setting(fresh, ANSWERED_AS)
    if then and now and then.isdisjoint(now):
        raise _build_error(spec, f"it answered as {min(then)} then, and as {min(now)} now")


def _collect_setting(replies: Iterable[Reply], name: str) -> set[str]:
    """Returns the distinct values that the replies recorded for one setting."""
    return {reply.settings[name] for reply in replies if name in reply.settings}


def _pick_diverse_keys(replies: Mapping[str, Reply]) -> list[str]:
    """Samples keys from all over a stage, and puts those with distinct replies first."""
    spread = list(flatten(distribute(max(1, len(replies) // _MAX_SAMPLE), list(replies))))
    distinct = unique_everseen(spread[: 4 * _MAX_SAMPLE], lambda key: replies[key].text)
    return list(unique_everseen([*distinct, *spread]))[:_MAX_SAMPLE]


def _join_text(reply: Reply) -> str:
    """Returns a reply's reasoning and answer as one text, with normalised whitespace."""
    return " ".join(f"{reply.reasoning} {reply}".split())


def _count_shared_characters(texts: Iterable[str]) -> int:
    """Returns the length of the texts' longest common prefix."""
    return len(list(longest_common_prefix(texts)))


def _truncate_replies(replies: Mapping[str, Reply], length: int) -> dict[str, Reply]:
    """Cuts replies to `length` characters, since long ones diverge even on an unchanged server."""
    return {key: r.with_changes(_join_text(r)[:length], reasoning="") for key, r in replies.items()}


def _quote_reply(reply: Reply) -> str:
    """Returns a short excerpt of a reply's end, with any mean rating, for an error message."""
    mean = "" if reply.mean is None else f"(mean {reply.mean:.2f}) "
    return excerpt(mean + reply.text[-_PREFIX_LENGTH:], _PREFIX_LENGTH)


def _are_alike(cached: Reply, fresh: Reply) -> bool:
    """Returns whether two replies have nearly the same mean rating, or else the same text."""
    if cached.mean is not None and fresh.mean is not None:
        return abs(cached.mean - fresh.mean) <= _MEAN_TOLERANCE
    return cached.text == fresh.text


def _compute_p_value(replies_by_request: Iterable[Sequence[Reply]]) -> Fraction:
    """Runs an exact permutation test of whether each request's first reply, the cached one, is an
    outlier. From an unchanged model, any of a request's replies could have been the first."""
    null_counts, observed = np.ones(1, np.int64), 0
    for ranks in map(_rank_outliers, replies_by_request):
        null_counts = np.convolve(null_counts, np.bincount(ranks))
        observed += ranks[0]
    return Fraction(int(null_counts[observed:].sum()), int(null_counts.sum()))


def _rank_outliers(replies: Sequence[Reply]) -> list[int]:
    """Counts, for each reply, the replies that are more typical: closer to the rest in their mean
    ratings, or else in their shared prefixes."""
    means = [reply.mean for reply in replies if reply.mean is not None]
    if len(means) == len(replies):
        distances = [sum(abs(mean - other) for other in means) for mean in means]
    else:
        texts = [f"{reply.text}\0" for reply in replies]
        distances = [
            len(text) - sum(_count_shared_characters([text, other]) for other in texts)
            for text in texts
        ]
    return [sum(other < distance for other in distances) for distance in distances]


def _build_error(spec: ModelSpec, evidence: str) -> InputError:
    """Returns the error that the server's model is no longer the one behind the cached replies."""
    return InputError(
        f"The server's model {spec.name} is no longer the one whose replies are stored in this "
        f"folder: {evidence}. To score the new one, choose another --output_path, or give it a "
        f"name of its own with revision=NAME in {spec.flag}. If it is the same model after all, "
        "add check_server=False there."
    )
