"""Whether the model behind a server is still the one that gave a folder's stored replies."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from math import ceil

import numpy as np
from more_itertools import distribute, flatten, ilen, longest_common_prefix, unique_everseen

from tellback.models.keys import reply_keys, seed_keys
from tellback.models.prompt import Request
from tellback.models.record import SERVED
from tellback.models.reply import Reply
from tellback.models.spec import ModelSpec
from tellback.results import kinds
from tellback.runner.cache import ReplyCache
from tellback.runner.handle import ModelHandle, blamed_on
from tellback.stage import Stage
from tellback.tasks.documents import Documents
from tellback.utils.errors import InputError, RunError, excerpt
from tellback.workers.in_process import InProcessWorker
from tellback.workers.job import Job

logger = logging.getLogger(__name__)

AskAgain = Callable[[Sequence[str]], Mapping[str, Reply]]  # by key, without those that fail
_DOCUMENTS_TO_CHOOSE_FROM = 64
_FIRST_TRIED, _MOST_TRIED = 4, 16
_MOST_TRIES, _MOST_REQUESTS = 12, 96
# A few stored replies give less evidence, and little is lost if they are refused in error.
_LEVEL, _LEVEL_FOR_FEW = Fraction(1, 100), Fraction(1, 10)
_BEGINNING = 120  # characters
# Rounding in another batch breaks a near-tie now and then, in the same way on every try.
_SHARE_THAT_MAY_DIFFER = 0.25


def check_finished(stage: Stage, model: ModelHandle, cache: ReplyCache) -> None:
    """Raises if the server no longer has the model that answered this finished stage."""
    some = stage.docs[:: max(1, len(stage.docs) // _DOCUMENTS_TO_CHOOSE_FROM)]
    requests = list(
        flatten(replace(stage, documents=Documents(some), limit=None).requests.values())
    )
    keys = reply_keys(model.spec, model.settings(stage), model.seed, requests)
    with cache.open(stage.replies_name) as file:
        stored = {key: file.replies[key] for key in keys if key in file.replies}
    check_stored(stage, model, dict(zip(keys, requests, strict=True)), stored, is_needed=False)


def check_stored(
    stage: Stage,
    model: ModelHandle,
    requests: Mapping[str, Request],
    stored: Mapping[str, Reply],
    *,
    is_needed: bool,  # for further requests, whose replies must not mix with another model's
) -> None:
    spec, settings, worker = model.spec, model.settings(stage), InProcessWorker()

    def ask_again(keys: Sequence[str]) -> dict[str, Reply]:
        again = {key: requests[key] for key in keys}
        job = Job(spec, again, settings, model.seed, seed_keys(spec, settings, model.seed, again))
        with blamed_on(stage.replies_name, spec):
            answers = (
                [pair for batch in worker.answer(job) for pair in batch.items()] if keys else []
            )
        return {key: answer for key, answer in answers if isinstance(answer, Reply)}

    unknown = (key for key in stored if key not in spec.server.known)
    stored = {k: stored[k] for k in unknown if stored[k].refusal is None and not stored[k].repeats}
    if not stored or stage.replies_name in model.checked:
        return
    model.checked.add(stage.replies_name)
    is_checked, why = False, ""
    try:
        is_checked = (is_needed or not spec.server.is_gone) and _compare(spec, stored, ask_again)
    except RunError as error:
        if is_needed:
            raise
        why = f" {error}"
    if is_checked:
        spec.server.known |= stored.keys()
    else:
        spec.server.is_gone = True
        model.notes.append(note := kinds.UNCHECKED_SERVER(model=spec.name, why=why))
        logger.warning("%s", note.text)


def _compare(spec: ModelSpec, stored: Mapping[str, Reply], ask_again: AskAgain) -> bool:
    """Asks a few stored requests again, and more of them only if one begins differently. Raises if
    the model is another, and returns False if it gave no reply."""
    keys = _most_telling(stored)
    fresh = {key: [reply] for key, reply in ask_again(keys[:_FIRST_TRIED]).items()}
    now = _served(flatten(fresh.values()))
    if now and (then := _served(stored.values()) - now):
        raise _another_model(spec, f"it served {min(then)} then, and serves {min(now)} now")

    def differing() -> list[str]:
        return [key for key in fresh if _beginning(stored[key]) not in map(_beginning, fresh[key])]

    if not differing():
        return bool(fresh)
    fresh |= {key: [reply] for key, reply in ask_again(keys[_FIRST_TRIED:]).items()}
    enough = min(len(fresh), max(2, ceil(_SHARE_THAT_MAY_DIFFER * len(fresh))))
    tries = min(_MOST_TRIES, _MOST_REQUESTS // len(fresh))
    for _ in range(tries - 1):
        if len(differing()) < enough:
            return True
        # Those that matched are asked too, since they show how much the server varies by itself.
        fresh = {key: [*fresh[key], reply] for key, reply in ask_again(list(fresh)).items()}
        if len(fresh) < enough:
            return False
    changed = differing()
    chance = _chance_of_standing_apart([stored[key], *fresh[key]] for key in fresh)
    # One request alone could never reach the stricter level.
    level = _LEVEL if len(keys) == _MOST_TRIED and len(fresh) > 1 else _LEVEL_FOR_FEW
    if len(changed) >= enough and chance <= level:
        old, new = (_beginning(reply) for reply in (stored[changed[0]], fresh[changed[0]][0]))
        raise _another_model(
            spec,
            f"{len(changed)} of {len(fresh)} requests that were asked again now get another reply, "
            f"such as {excerpt(new, _BEGINNING)} for {excerpt(old, _BEGINNING)}",
        )
    return True


def _served(replies: Iterable[Reply]) -> set[str]:
    return {reply.settings[SERVED] for reply in replies if SERVED in reply.settings}


def _most_telling(stored: Mapping[str, Reply]) -> list[str]:
    """Requests from all over the stage, and first those whose replies differ from each other."""
    keys = list(stored)
    spread = list(flatten(distribute(max(1, len(keys) // _MOST_TRIED), keys)))
    varied = list(unique_everseen(spread[: 4 * _MOST_TRIED], lambda key: _beginning(stored[key])))
    return list(unique_everseen([*varied, *spread]))[:_MOST_TRIED]


def _beginning(reply: Reply) -> str:
    text = round(float(reply)) if reply.is_mean else reply  # its decimals vary with the batch
    return " ".join(f"{reply.reasoning} {text}".split())[:_BEGINNING]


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
    """For each reply, how many others share more of their beginning with the rest than it does."""
    texts = [f"{_beginning(reply)}\0" for reply in replies]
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
