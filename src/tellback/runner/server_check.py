"""Whether the model behind a server is still the one that gave a folder's stored replies."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import islice
from math import ceil

import numpy as np
from more_itertools import (
    distribute,
    flatten,
    ilen,
    longest_common_prefix,
    roundrobin,
    unique_everseen,
)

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

AskAgain = Callable[[Sequence[str]], Mapping[str, Reply]]  # by key, without those that fail
_FIRST_TRIED, _MOST_TRIED = 4, 16
_MOST_TRIES, _MOST_REQUESTS = 12, 96
# A few stored replies give less evidence, and little is lost if they are refused in error.
_LEVEL, _LEVEL_FOR_FEW = Fraction(1, 100), Fraction(1, 10)
_BEGINNING = 120  # characters
# Rounding in another batch breaks a near-tie now and then, in the same way on every try.
_SHARE_THAT_MAY_DIFFER = 0.25
_MEANS_MAY_DIFFER_BY = 0.05  # in points of the scale, through the same rounding


def note_shared_servers(specs: Sequence[ModelSpec]) -> None:
    """Tells each of a sweep's models which other names its server is asked for."""
    served = [spec for spec in specs if spec.args.get("base_url")]
    for spec in served:
        beside = (other for other in served if other.args["base_url"] == spec.args["base_url"])
        spec.server.other_names = {other.name for other in beside} - {spec.name}


def check_folder(model: ModelHandle, *, is_needed: bool) -> None:
    """Compares the server with its saved results in the whole folder, once for each command.

    `is_needed` says that new requests follow, whose replies must not mix with another model's.
    Otherwise a server that gives no reply only draws a warning.
    """
    history = model.spec.server
    if model.saved is None or not model.may_have_changed or history.is_folder_checked:
        return
    if history.unchecked_reason is not None and not is_needed:
        return
    history.unchecked_reason = None
    # A reader's replies are short and say little each, and every row of a sweep depends on it.
    first_tried = _MOST_TRIED if model.spec.is_reader and model.saved.is_sweep else _FIRST_TRIED
    for task in model.saved.sample_tasks(model.spec):
        if _check_samples(model, task.name, task.samples, first_tried, is_needed=is_needed):
            history.checked_files |= task.files
    history.is_folder_checked = is_needed or history.unchecked_reason is None


def check_stored(
    stage: Stage,
    model: ModelHandle,
    cache: ReplyCache,
    requests: Mapping[str, Request],
    stored: Mapping[str, Reply],
    *,
    is_needed: bool,
) -> None:
    """Also checks replies that `check_folder` cannot reach, such as an interrupted stage's."""
    assert cache.folder
    check_folder(model, is_needed=is_needed)
    history, path = model.spec.server, get_cache_path(cache.folder, stage.replies_name)
    unknown = {key: reply for key, reply in stored.items() if key not in history.verified_keys}
    if not unknown or path in history.checked_files:
        return
    sample = StoredRequests(model.settings(stage), model.seed, requests, unknown)
    if _check_samples(model, stage.replies_name, [sample], _FIRST_TRIED, is_needed=is_needed):
        history.checked_files.add(path)
        history.verified_keys |= unknown.keys()


def _check_samples(
    model: ModelHandle,
    stage_name: str,
    samples: Sequence[StoredRequests],
    first_tried: int,
    *,
    is_needed: bool,
) -> bool:
    """The samples have the same settings. Returns whether the server was shown to be the same."""
    spec, history = model.spec, model.spec.server
    chosen = list(islice(roundrobin(*map(_choose_replies, samples)), _MOST_TRIED))
    if not chosen or (history.unchecked_reason is not None and not is_needed):
        return False
    requests = {key: request for sample in samples for key, request in sample.requests.items()}
    merged = replace(samples[0], requests=requests, replies=dict(chosen))
    ask_again = partial(_ask_again, spec, InProcessWorker(), stage_name, merged)
    try:
        if _compare(spec, merged.replies, ask_again, first_tried):
            return True
        history.unchecked_reason = ""
    except RunError as error:
        if is_needed:
            raise
        history.unchecked_reason = f" {error}"
    logger.warning("%s", model.notes[0].text)
    return False


def _choose_replies(sample: StoredRequests) -> list[tuple[str, Reply]]:
    usable = {
        key: reply
        for key, reply in sample.replies.items()
        if reply.refusal is None
        and not (reply.repeats or reply.filled_context)
        and is_reusable(reply, sample.settings.decoding.thinking_budget)
    }
    return [(key, usable[key]) for key in _most_telling(usable)]


def _ask_again(
    spec: ModelSpec,
    worker: InProcessWorker,
    stage_name: str,
    stored: StoredRequests,
    keys: Sequence[str],
) -> dict[str, Reply]:
    if not keys:
        return {}
    settings, seed, requests = stored.settings, stored.seed, {k: stored.requests[k] for k in keys}
    job = Job(spec, requests, settings, seed, build_seed_keys(spec, settings, seed, requests))
    with wrap_model_errors(stage_name, spec):
        answers = [pair for batch in worker.answer(job) for pair in batch.items()]
    return {key: answer for key, answer in answers if isinstance(answer, Reply)}


def _compare(
    spec: ModelSpec,
    stored: Mapping[str, Reply],
    ask_again: AskAgain,
    first_tried: int = _FIRST_TRIED,
) -> bool:
    """Asks a few stored requests again, and more of them only if a reply differs. Raises if the
    model is another, and returns False if it gave no reply."""
    # An opening that all replies share, such as "The image shows", tells no model from another.
    length = ilen(longest_common_prefix(map(_join_text, stored.values()))) + _BEGINNING
    stored = _cut_replies(stored, length)

    def ask_and_cut(keys: Sequence[str]) -> dict[str, Reply]:
        return _cut_replies(ask_again(keys), length)

    keys = _most_telling(stored)
    fresh = {key: [reply] for key, reply in ask_and_cut(keys[:first_tried]).items()}
    _compare_names(spec, list(stored.values()), list(flatten(fresh.values())))

    def differing() -> list[str]:
        return [k for k in fresh if not any(_are_alike(stored[k], new) for new in fresh[k])]

    if not differing():
        return bool(fresh)
    fresh |= {key: [reply] for key, reply in ask_and_cut(keys[first_tried:]).items()}
    enough = min(len(fresh), max(2, ceil(_SHARE_THAT_MAY_DIFFER * len(fresh))))
    tries = min(_MOST_TRIES, _MOST_REQUESTS // len(fresh))
    for _ in range(tries - 1):
        if len(differing()) < enough:
            return True
        # Those that matched are asked too, since they show how much the server varies by itself.
        fresh = {key: [*fresh[key], reply] for key, reply in ask_and_cut(list(fresh)).items()}
        if len(fresh) < enough:
            return False
    changed = differing()
    chance = _chance_of_standing_apart([stored[key], *fresh[key]] for key in fresh)
    # One request alone could never reach the stricter level.
    level = _LEVEL if len(keys) == _MOST_TRIED and len(fresh) > 1 else _LEVEL_FOR_FEW
    if len(changed) >= enough and chance <= level:
        old, new = (_describe(reply) for reply in (stored[changed[0]], fresh[changed[0]][0]))
        raise _another_model(
            spec,
            f"{len(changed)} of {len(fresh)} requests that were asked again now get another reply, "
            f"such as {excerpt(new, _BEGINNING)} for {excerpt(old, _BEGINNING)}",
        )
    return True


def _compare_names(spec: ModelSpec, stored: Sequence[Reply], fresh: Sequence[Reply]) -> None:
    """Raises if the server lists other weights than it did, or names another model."""
    then, now = _collect_setting(stored, SERVED), _collect_setting(fresh, SERVED)
    if now and (gone := set(map(migration.upgrade_served_description, then)) - now - {""}):
        raise _another_model(spec, f"it served {min(gone)} then, and serves {min(now)} now")
    then, now = _collect_setting(stored, ANSWERED_AS), _collect_setting(fresh, ANSWERED_AS)
    if then and now and then.isdisjoint(now):
        raise _another_model(spec, f"it answered as {min(then)} then, and as {min(now)} now")


def _collect_setting(replies: Iterable[Reply], name: str) -> set[str]:
    return {reply.settings[name] for reply in replies if name in reply.settings}


def _most_telling(stored: Mapping[str, Reply]) -> list[str]:
    """Requests from all over the stage, and first those whose replies differ from each other."""
    keys = list(stored)
    spread = list(flatten(distribute(max(1, len(keys) // _MOST_TRIED), keys)))
    varied = list(unique_everseen(spread[: 4 * _MOST_TRIED], lambda key: stored[key].text))
    return list(unique_everseen([*varied, *spread]))[:_MOST_TRIED]


def _join_text(reply: Reply) -> str:
    return " ".join(f"{reply.reasoning} {reply}".split())


def _cut_replies(replies: Mapping[str, Reply], length: int) -> dict[str, Reply]:
    """Keeps only the beginnings, since long replies drift apart even on an unchanged server."""
    return {key: r.with_changes(_join_text(r)[:length], reasoning="") for key, r in replies.items()}


def _describe(reply: Reply) -> str:
    mean = "" if reply.mean is None else f"(mean {reply.mean:.2f}) "
    return mean + reply.text[-_BEGINNING:]


def _are_alike(stored: Reply, fresh: Reply) -> bool:
    if stored.mean is not None and fresh.mean is not None:
        return abs(stored.mean - fresh.mean) <= _MEANS_MAY_DIFFER_BY
    return stored.text == fresh.text


def _chance_of_standing_apart(requests: Iterable[Sequence[Reply]]) -> Fraction:
    """An exact permutation test of whether each request's first reply, the stored one, is unlike
    its others. From one model, any of a request's replies could as well have been the first."""
    ways, observed = np.ones(1, np.int64), 0
    for replies in requests:
        oddness = _oddness(replies)
        ways = np.convolve(ways, np.bincount(oddness))
        observed += oddness[0]
    return Fraction(int(ways[observed:].sum()), int(ways.sum()))


def _oddness(replies: Sequence[Reply]) -> list[int]:
    """For each reply, how many others are closer to the rest than it is, in their means or else in
    the beginnings that they share."""
    means = [reply.mean for reply in replies if reply.mean is not None]
    if len(means) == len(replies):
        distances = [sum(abs(mean - other) for other in means) for mean in means]
        return [sum(theirs < its for theirs in distances) for its in distances]
    texts = [f"{reply.text}\0" for reply in replies]
    shared = [
        sum(ilen(longest_common_prefix([text, other])) for other in texts) - len(text)
        for text in texts
    ]
    return [sum(theirs > its for theirs in shared) for its in shared]


def _another_model(spec: ModelSpec, evidence: str) -> InputError:
    return InputError(
        f"The server's model {spec.name} is no longer the one whose replies are stored in this "
        f"folder: {evidence}. To score the new one, choose another --output_path, or give it a "
        f"name of its own with revision=NAME in {spec.flag}. If it is the same model after all, "
        "add check_server=False there."
    )
