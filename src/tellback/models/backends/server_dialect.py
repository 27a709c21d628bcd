"""Learns from a server's error messages what it rejects, and adapts requests accordingly."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tellback.models.reply import Failure
from tellback.models.server_history import Dialect, Payload

LIMIT_NAMES = ("max_tokens", "max_completion_tokens")
LOGPROB_SETTINGS = ("logprobs", "top_logprobs")
_FEW_TOP_TOKENS = 5  # the most that some APIs list
_MIN_BUDGET = 128
_SYSTEM_ROLE = re.compile(
    r"system (?:role|message|prompt|instruction)|role.{0,40}\bsystem\b|developer instruction"
    r"|roles must alternate",
    re.IGNORECASE,
)
_TOO_MANY_TOKENS = re.compile(
    r"context (?:length|window|size)|too (?:large|high|long)|exceed|at most|less than|<=|range"
    r"|maximum|max_model_len",
    re.IGNORECASE,
)
_TOKEN_LIMIT = re.compile(r"max[_ ]?(?:\w+[_ ])?(?:output)?tokens", re.IGNORECASE)
_LOWER_BOUND = re.compile(
    r"(?:>=|at least|greater than or equal to|(?:no|not be) (?:less|lower|smaller) than|between"
    r"|minimum(?: value)?(?: of| is)?|(?P<above>>|greater than))[\s:=`']*(?P<count>\d+)",
    re.IGNORECASE,
)
_LIMIT_REACHED = re.compile(
    r"could not finish the message|(?:max_\w*tokens|output limit)(?: limit)? (?:was|has been) "
    r"reached",
    re.IGNORECASE,
)


def adapt_payload(dialect: Dialect, payload: Mapping[str, Any], budget: int) -> Payload:
    """Returns a request body with the changes that this server needs to accept it.

    `budget` is the part of the payload's token limit that is for reasoning.
    """
    sent = {name: value for name, value in payload.items() if name not in dialect.omitted_settings}
    for name in LIMIT_NAMES:
        if name in payload:
            limit = sent.pop(name) - budget + _cap_budget(dialect, budget)
            sent[dialect.limit_name or name] = max(limit, dialect.min_limit)
    if dialect.at_temperature_1 and "temperature" in sent:
        sent["temperature"] = 1
    if dialect.has_few_logprobs and "top_logprobs" in sent:
        sent["top_logprobs"] = _FEW_TOP_TOKENS
    if dialect.merges_system and _has_system_message(sent):
        system, user = sent["messages"]
        sent["messages"] = [user | {"content": _prepend_text(system["content"], user["content"])}]
    return sent


def revise_dialect(
    dialect: Dialect, failure: Failure, sent: Payload, budget: int, optional: set[str]
) -> Dialect | None:
    """Returns a dialect that may avoid the server's rejection of `sent`, or None if there is none.

    `optional` names the settings that tellback added itself, and that may therefore be omitted.
    """
    message, status, omitted = failure.error_message, failure.status, dialect.omitted_settings
    if status in (400, 422, 500) and _has_system_message(sent) and _SYSTEM_ROLE.search(message):
        return replace(dialect, merges_system=True)
    has_optional_logprobs = optional >= set(LOGPROB_SETTINGS) and "logprobs" in sent
    if has_optional_logprobs and status in (400, 403, 422) and "logprobs" in message.lower():
        if dialect.has_few_logprobs:
            return replace(dialect, omitted_settings=omitted | set(LOGPROB_SETTINGS))
        return replace(dialect, has_few_logprobs=True)
    if status not in (400, 422):
        return None
    if (min_limit := _parse_min_limit(message, sent)) > get_token_limit(sent):
        return replace(dialect, min_limit=min_limit)
    if "token" in message and _TOO_MANY_TOKENS.search(message):
        halved = _cap_budget(dialect, budget) // 2
        return replace(dialect, max_budget=halved) if halved >= _MIN_BUDGET else None
    adaptable = "|".join(sorted(sent.keys() & {*optional, *LIMIT_NAMES, "temperature"}))
    if not (match := re.search(rf"\b({adaptable})\b", message, re.IGNORECASE)):
        return None
    if (name := match[1].lower()) in LIMIT_NAMES:
        other_name = "max_completion_tokens" if name == "max_tokens" else "max_tokens"
        return None if dialect.limit_name else replace(dialect, limit_name=other_name)
    if name == "temperature" and sent[name] != 1:
        return replace(dialect, at_temperature_1=True)
    return replace(dialect, omitted_settings=omitted | {name})


def describe_adaptations(dialect: Dialect, payload: Mapping[str, Any], budget: int) -> list[str]:
    """Returns a clause for the user about each change that the dialect makes to the payload."""
    omitted = dialect.omitted_settings
    changes = [f"`{name}` was left out" for name in sorted(omitted & payload.keys())]
    if dialect.limit_name and dialect.limit_name not in payload:
        changes.append(f"the token limit was sent as `{dialect.limit_name}`")
    if get_token_limit(payload) < dialect.min_limit:
        changes.append(f"the token limit was raised to {dialect.min_limit}")
    if dialect.at_temperature_1 and "temperature" not in omitted and payload["temperature"] != 1:
        changes.append("the temperature was 1, so replies are sampled")
    if dialect.merges_system and _has_system_message(payload):
        changes.append("the system message was put before the user's")
    if dialect.has_few_logprobs and "top_logprobs" in payload.keys() - omitted:
        changes.append(f"only the {_FEW_TOP_TOKENS} likeliest tokens were asked for")
    if _cap_budget(dialect, budget) < budget:
        changes.append(f"the thinking budget was {dialect.max_budget} tokens")
    return changes


def get_token_limit(payload: Mapping[str, Any]) -> int:
    """Returns the payload's `max_tokens` or `max_completion_tokens`."""
    return int(next(payload[name] for name in LIMIT_NAMES if name in payload))


def has_reached_limit(failure: Failure) -> bool:
    """Returns whether the failure says that reasoning used up the token limit. Some APIs reject
    such a request, where others return a reply that is cut off."""
    return failure.status in (400, 422) and _LIMIT_REACHED.search(failure.error_message) is not None


def _cap_budget(dialect: Dialect, budget: int) -> int:
    """Returns the thinking budget, lowered to the most that the server accepts."""
    return min(budget, dialect.max_budget or budget)


def _parse_min_limit(message: str, sent: Payload) -> int:
    """Returns the lowest token limit that an error message demands, or 0 if it demands none."""
    match = _LOWER_BOUND.search(message)
    if not match or re.search("context|(?:input|prompt).tokens", message, re.IGNORECASE):
        return 0
    others = "|".join(map(re.escape, sent.keys() - {*LIMIT_NAMES, "model"}))
    names_no_setting = "below minimum" in message and not re.search(rf"\b(?:{others})\b", message)
    if not (names_no_setting or _TOKEN_LIMIT.search(message)):
        return 0
    return int(match["count"]) + 1 if match["above"] else int(match["count"])


def _has_system_message(payload: Mapping[str, Any]) -> bool:
    return bool(payload["messages"][0].get("role") == "system")


def _prepend_text(text: str, content: str | list[Payload]) -> str | list[Payload]:
    """Puts `text` before the text of a message's content, and after any images."""
    if isinstance(content, str):
        return f"{text}\n\n{content}"
    *images, text_part = content
    return [*images, text_part | {"text": f"{text}\n\n{text_part['text']}"}]
