"""What a stage's replies took, and with which settings they were really made."""

import json
from collections.abc import Sequence
from typing import Any

from more_itertools import map_reduce

from tellback.models.generation import Decoding
from tellback.models.prompt import Request
from tellback.models.reply import Reply
from tellback.results.record import Usage

_OF_A_SERVER = ("sent", "adapted")


def usage_of(
    requests: Sequence[Request],
    replies: Sequence[Reply],
    sent: int,
    seconds: float,
) -> Usage:
    counts = [reply.tokens for reply in replies if reply.tokens]
    return Usage(
        requests=len(requests),
        sent=sent,
        cut_off=len({r.id for r, reply in zip(requests, replies, strict=True) if reply.cut_off}),
        with_reasoning=sum(reply.shows_thought for reply in replies),
        prompt_tokens=sum(count[0] for count in counts) if counts else None,
        reply_tokens=sum(count[1] for count in counts) if counts else None,
        seconds=seconds,
        paths=sorted({reply.path for reply in replies}),
        settings=_distinct_settings(replies),
    )


def _distinct_settings(replies: Sequence[Reply]) -> list[dict[str, Any]]:
    """The commonest first, each with its number of replies."""
    alike = map_reduce(
        (r.settings for r in replies if r.settings), lambda s: json.dumps(s, sort_keys=True)
    )
    ranked = sorted(alike.values(), key=len, reverse=True)
    return [dict(own[0]) | {"replies": len(own)} for own in ranked]


def decoding_used(asked: Decoding, usage: Usage) -> Decoding:
    """In the harness's spelling."""
    merged = {name: value for own in reversed(usage.settings) for name, value in own.items()}
    used = {name: value for name, value in merged.items() if name not in (*_OF_A_SERVER, "replies")}
    return Decoding.model_validate(used or asked.as_kwargs())


def usage_notes(task: str, usage: Usage) -> list[str]:
    notes = []
    if changes := dict.fromkeys(
        change for own in usage.settings for change in own.get("adapted", [])
    ):
        notes.append(f"{task}: to suit the server, {'; '.join(changes)}.")
    if usage.with_reasoning:
        is_off = any(own.get("enable_thinking") is False for own in usage.settings)
        notes.append(
            f"{task}: {usage.with_reasoning} of {usage.requests} replies had reasoning"
            f"{', although thinking was switched off' * is_off}. It is kept in the samples file, "
            "and only what follows it is read."
        )
    return notes
