"""What a stage's replies took, how they were really made, and what must be said of that."""

import json
from collections.abc import Sequence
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
        settings=_distinct_settings(replies),
    )


def _distinct_settings(replies: Sequence[Reply]) -> list[dict[str, Any]]:
    """The commonest first, each with its number of replies."""
    alike = map_reduce(
        (r.settings for r in replies if r.settings), lambda s: json.dumps(s, sort_keys=True)
    )
    ranked = sorted(alike.values(), key=len, reverse=True)
    return [dict(group[0]) | {"replies": len(group)} for group in ranked]


def find_applied_decoding(asked: Decoding, usage: Usage) -> Decoding:
    """Returns the decoding that was really used, with the harness's names for its settings."""
    merged = {
        name: value for settings in reversed(usage.settings) for name, value in settings.items()
    }
    used = {name: value for name, value in merged.items() if name not in _NOT_DECODING}
    return Decoding.model_validate(used or sanitize_arguments(asked.as_kwargs()))


def list_caveats(stage: Stage, scored: Scored, spec: ModelSpec) -> list[Note]:
    """Returns the notes on a stage's data, model and replies that hold however those are parsed."""
    notes = [*stage.documents.notes, *_notes_on_model(spec), *_notes_on_replies(stage, scored)]
    return deduplicate_notes(notes)


def _notes_on_model(spec: ModelSpec) -> list[Note]:
    if (origin := get_loaded_from(spec)) is None:
        return []
    role, notes = spec.role, []
    if origin.is_base_model:
        notes.append(kinds.BASE_MODEL(adapter=origin.adapter[0], base=origin.weights, role=role))
    if origin.overridden:
        notes.append(kinds.OVERRIDDEN(parts=" and ".join(origin.overridden), role=role))
    return notes


def _notes_on_replies(stage: Stage, scored: Scored) -> list[Note]:
    task, total = stage.task, len(scored.docs)
    notes, limit = stage.notes_on_limit, stage.decoding.max_gen_toks
    if scored.usage and (again := scored.usage.asked_again):
        notes.append(kinds.ASKED_AGAIN(again, total=total, stage=task.name, tokens=limit))
    else:
        notes += scored.notes_on_cut_off(limit)
    notes += _notes_on_full_context(scored)
    if stage.decoding.expected_over and not stage.decoding.may_reply_instead:
        replies = scored.replies.items()
        if without_mean := [name for name, own in replies if any(r.mean is None for r in own)]:
            notes.append(kinds.READ_RATINGS(without_mean, total=total))
    return notes + (_usage_notes(task.name, scored.usage) if scored.usage else [])


def _notes_on_full_context(scored: Scored) -> list[Note]:
    lengths = {
        name: sum(reply.tokens or ())
        for name, replies in scored.replies.items()
        for reply in replies
        if reply.filled_context
    }
    if not lengths:
        return []
    total, tokens = len(scored.docs), max(lengths.values())
    return [kinds.FILLED_CONTEXT(lengths, total=total, stage=scored.task.name, tokens=tokens)]


def _usage_notes(task: str, usage: Usage) -> list[Note]:
    notes, all_settings = [], usage.settings
    if changes := dict.fromkeys(
        change for settings in all_settings for change in settings.get("adapted", [])
    ):
        notes.append(kinds.ADAPTED(stage=task, changes="; ".join(changes)))
    for why in dict.fromkeys(
        settings[FELL_BACK] for settings in all_settings if FELL_BACK in settings
    ):
        notes.append(kinds.FELL_BACK(stage=task, why=why))
    if count := usage.with_reasoning:
        is_off = any(settings.get("enable_thinking") is False for settings in all_settings)
        although = ", although thinking was switched off" * is_off
        notes.append(
            kinds.REASONING(count=count, total=usage.requests, stage=task, although=although)
        )
    return notes
