"""The cost of a stage's replies, the settings that produced them, and the notes on both."""

import json
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import Any

from more_itertools import map_reduce

from tellback.models.checks import get_loaded_from
from tellback.models.generation import Decoding
from tellback.models.prompt import Request
from tellback.models.record import ANSWERED_AS, FELL_BACK, SERVED
from tellback.models.reply import Reply
from tellback.models.spec import ModelSpec
from tellback.results import kinds
from tellback.results.notes import Note, deduplicate_notes
from tellback.results.record import Usage
from tellback.results.scored import Scored
from tellback.stage import Stage
from tellback.utils.secrets import sanitize_arguments

_NOT_DECODING = ("sent", "adapted", "replies", FELL_BACK, SERVED, ANSWERED_AS)


def measure_usage(
    requests: Sequence[Request],
    replies: Sequence[Reply],
    sent: int,
    seconds: float,
    load_seconds: float,
) -> Usage:
    """Sums up a stage's replies. `sent` is the number of requests that the cache lacked."""
    counts = [reply.tokens for reply in replies if reply.tokens]
    return Usage(
        requests=len(requests),
        sent=sent,
        cut_off=len({r.id for r, reply in zip(requests, replies, strict=True) if reply.cut_off}),
        with_reasoning=sum(reply.has_reasoning for reply in replies),
        prompt_tokens=sum(count[0] for count in counts) if counts else None,
        reply_tokens=sum(count[1] for count in counts) if counts else None,
        seconds=seconds,
        load_seconds=load_seconds,
        paths=sorted({reply.path for reply in replies}),
        settings=_count_settings(replies),
    )


def _count_settings(replies: Sequence[Reply]) -> list[dict[str, Any]]:
    """Returns the replies' distinct settings, commonest first, each with its number of replies."""
    groups = map_reduce(
        (r.settings for r in replies if r.settings), lambda s: json.dumps(s, sort_keys=True)
    )
    ranked = sorted(groups.values(), key=len, reverse=True)
    return [dict(group[0]) | {"replies": len(group)} for group in ranked]


def find_applied_decoding(asked: Decoding, usage: Usage) -> Decoding:
    """Returns the decoding that was really used, with the harness's names for its settings."""
    merged = ChainMap(*usage.settings)  # the commonest settings win
    used = {name: value for name, value in merged.items() if name not in _NOT_DECODING}
    return Decoding.model_validate(used or sanitize_arguments(asked.as_kwargs()))


def list_caveats(stage: Stage, scored: Scored, spec: ModelSpec) -> list[Note]:
    """Returns the notes on a stage's data, model and replies that do not depend on parsing."""
    notes = [*stage.documents.notes, *_list_model_notes(spec), *_list_reply_notes(stage, scored)]
    if scored.usage:
        notes += _list_usage_notes(stage.task.name, scored.usage)
    return deduplicate_notes(notes)


def _list_model_notes(spec: ModelSpec) -> Iterator[Note]:
    """Yields notes on an adapter that changes nothing, and on overridden parts of a checkpoint."""
    origin = get_loaded_from(spec)
    if origin and origin.is_base_model:
        yield kinds.BASE_MODEL(adapter=origin.adapter[0], base=origin.weights, role=spec.role)
    if origin and origin.overridden:
        yield kinds.OVERRIDDEN(parts=" and ".join(origin.overridden), role=spec.role)


def _list_reply_notes(stage: Stage, scored: Scored) -> Iterator[Note]:
    """Yields notes on replies that were cut off, filled the context, or lack a mean rating."""
    task, total, limit = stage.task.name, len(scored.docs), stage.decoding.max_gen_toks
    yield from stage.limit_notes
    if scored.usage and scored.usage.asked_again:
        yield kinds.ASKED_AGAIN(scored.usage.asked_again, total=total, stage=task, tokens=limit)
    else:
        yield from scored.warn_of_cut_off(limit)
    replies = [(doc_id, reply) for doc_id, each in scored.replies.items() for reply in each]
    if lengths := {doc_id: sum(r.tokens or ()) for doc_id, r in replies if r.filled_context}:
        yield kinds.FILLED_CONTEXT(lengths, total=total, stage=task, tokens=max(lengths.values()))
    if stage.decoding.expected_over and not stage.decoding.may_reply_instead:
        without_mean = dict.fromkeys(doc_id for doc_id, reply in replies if reply.mean is None)
        if without_mean:
            yield kinds.READ_RATINGS(without_mean, total=total)


def _list_usage_notes(task: str, usage: Usage) -> Iterator[Note]:
    """Yields notes on requests adapted to a server, on fallbacks, and on replies with reasoning."""
    changes = [change for settings in usage.settings for change in settings.get("adapted", [])]
    if changes:
        yield kinds.ADAPTED(stage=task, changes="; ".join(dict.fromkeys(changes)))
    for why in dict.fromkeys(each[FELL_BACK] for each in usage.settings if FELL_BACK in each):
        yield kinds.FELL_BACK(stage=task, why=why)
    if count := usage.with_reasoning:
        is_off = any(settings.get("enable_thinking") is False for settings in usage.settings)
        although = ", although thinking was switched off" if is_off else ""
        yield kinds.REASONING(count=count, total=usage.requests, stage=task, although=although)
