"""What a server will not take, learnt from its complaints, and how requests are adapted to it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tellback.models.reply import Failure

LIMIT_NAMES = ("max_tokens", "max_completion_tokens")
PROBABILITIES = ("logprobs", "top_logprobs")
_FEW_TOP_TOKENS = 5  # the most that some APIs list
Payload = dict[str, Any]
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
_SMALLEST_BUDGET = 128
_A_TOKEN_LIMIT = re.compile(r"max[_ ]?(?:\w+[_ ])?(?:output)?tokens", re.IGNORECASE)
_LEAST = re.compile(
    r"(?:>=|at least|greater than or equal to|(?:no|not be) (?:less|lower|smaller) than|between"
    r"|minimum(?: value)?(?: of| is)?|(?P<above>>|greater than))[\s:=`']*(?P<count>\d+)",
    re.IGNORECASE,
)
_LIMIT_REACHED = re.compile(
    r"could not finish the message|(?:max_\w*tokens|output limit)(?: limit)? (?:was|has been) "
    r"reached",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Dialect:
    left_out: frozenset[str] = frozenset()
    limit_name: str | None = None
    at_temperature_1: bool = False
    merges_system: bool = False
    most_budget: int | None = None  # the thinking budget that the server has room for
    least_limit: int = 0  # the lowest token limit that it takes
    lists_few_tokens: bool = False

    def apply(self, payload: Mapping[str, Any], budget: int) -> Payload:
        """`budget` is the part of the payload's token limit that is for reasoning."""
        sent = {name: value for name, value in payload.items() if name not in self.left_out}
        for name in (name for name in LIMIT_NAMES if name in payload):
            limit = sent.pop(name) - budget + self._budget(budget)
            sent[self.limit_name or name] = max(limit, self.least_limit)
        if self.at_temperature_1 and "temperature" in sent:
            sent["temperature"] = 1
        if self.lists_few_tokens and "top_logprobs" in sent:
            sent["top_logprobs"] = _FEW_TOP_TOKENS
        if self.merges_system and _has_system(sent):
            system, user = sent["messages"]
            sent["messages"] = [user | {"content": _joined(system["content"], user["content"])}]
        return sent

    def after(
        self, failure: Failure, sent: Payload, budget: int, ours: set[str]
    ) -> "Dialect | None":
        """A dialect that may get past this rejection. Only settings in `ours` may be left out."""
        complaint = failure.complaint
        if (
            failure.status in (400, 422, 500)
            and _has_system(sent)
            and _SYSTEM_ROLE.search(complaint)
        ):
            return replace(self, merges_system=True)
        is_ours = ours >= set(PROBABILITIES) and "logprobs" in sent
        if is_ours and failure.status in (400, 403, 422) and "logprobs" in complaint.lower():
            if self.lists_few_tokens:
                return replace(self, left_out=self.left_out | set(PROBABILITIES))
            return replace(self, lists_few_tokens=True)
        if failure.status not in (400, 422):
            return None
        if (least := _least_limit(complaint, sent)) > limit_in(sent):
            return replace(self, least_limit=least)
        if "token" in complaint and _TOO_MANY_TOKENS.search(complaint):
            halved = self._budget(budget) // 2
            return replace(self, most_budget=halved) if halved >= _SMALLEST_BUDGET else None
        named = "|".join(sorted(sent.keys() & {*ours, *LIMIT_NAMES, "temperature"}))
        if not (found := re.search(rf"\b({named})\b", complaint, re.IGNORECASE)):
            return None
        if (name := found[1].lower()) in LIMIT_NAMES:
            other = LIMIT_NAMES[name == LIMIT_NAMES[0]]
            return None if self.limit_name else replace(self, limit_name=other)
        if name == "temperature" and sent[name] != 1:
            return replace(self, at_temperature_1=True)
        return replace(self, left_out=self.left_out | {name})

    def changes(self, payload: Mapping[str, Any], budget: int) -> list[str]:
        """What `apply` does to this payload, as clauses for the user."""
        changes = [f"`{name}` was left out" for name in sorted(self.left_out & payload.keys())]
        if self.limit_name and self.limit_name not in payload:
            changes.append(f"the token limit was sent as `{self.limit_name}`")
        if limit_in(payload) < self.least_limit:
            changes.append(f"the token limit was raised to {self.least_limit}")
        if (
            self.at_temperature_1
            and "temperature" not in self.left_out
            and payload["temperature"] != 1
        ):
            changes.append("the temperature was 1, so replies are sampled")
        if self.merges_system and _has_system(payload):
            changes.append("the system message was put before the user's")
        if self.lists_few_tokens and "top_logprobs" in payload.keys() - self.left_out:
            changes.append(f"only the {_FEW_TOP_TOKENS} likeliest tokens were asked for")
        if self._budget(budget) < budget:
            changes.append(f"the thinking budget was {self.most_budget} tokens")
        return changes

    def _budget(self, wanted: int) -> int:
        return min(wanted, self.most_budget or wanted)


@dataclass
class Coverage:
    """The range of prompts that have been shown to reach a server's model whole."""

    sizes: dict[str, int] = field(default_factory=dict)  # the largest, by each measure of size
    tokens: int = 0  # every count below this one is covered
    tokens_per_image: float = math.inf  # the lowest

    def add_count(self, tokens: int, images: int) -> None:
        self.tokens = max(self.tokens, tokens + 1)
        if images:
            self.tokens_per_image = min(self.tokens_per_image, tokens / images)


@dataclass
class ServerHistory:
    """What one command has learnt of a server, from its probe onwards."""

    dialect: Dialect = Dialect()
    answered: Payload | None = None  # a request that it has answered
    needs_budget: bool = False  # it has rejected a request whose reasoning reached the limit
    obeys_no_effort: bool | None = (
        None  # reasoning_effort="none" ends its thinking; None if untried
    )
    most_in_flight: int | None = None  # after requests have failed together
    answered_as: str | None = None  # the model that its first response named
    other_names: set[str] = field(default_factory=set)  # that a sweep asks the same server for
    coverage: dict[str, Coverage] = field(default_factory=dict)  # for text, images and video
    is_folder_checked: bool = False  # against the saved results of the whole folder
    checked_files: set[Path] = field(default_factory=set)  # of replies, which a check has covered
    unchecked_reason: str | None = None  # why a check got no reply; it may be empty
    known: set[str] = field(default_factory=set)  # the keys of replies that are surely its own

    @property
    def has_worked(self) -> bool:
        return self.answered is not None


def limit_in(payload: Mapping[str, Any]) -> int:
    return int(next(payload[name] for name in LIMIT_NAMES if name in payload))


def has_reached_limit(failure: Failure) -> bool:
    """Some APIs reject a request, where others return a reply that was cut off in its reasoning."""
    return failure.status in (400, 422) and _LIMIT_REACHED.search(failure.complaint) is not None


def _least_limit(complaint: str, sent: Payload) -> int:
    """The lowest token limit that a complaint asks for, or 0 if it is about something else."""
    found = _LEAST.search(complaint)
    if not found or re.search("context|(?:input|prompt).tokens", complaint, re.IGNORECASE):
        return 0
    others = "|".join(map(re.escape, sent.keys() - {*LIMIT_NAMES, "model"}))
    is_unnamed = "below minimum" in complaint and not re.search(rf"\b(?:{others})\b", complaint)
    is_about_it = is_unnamed or _A_TOKEN_LIMIT.search(complaint)
    return int(found["count"]) + bool(found["above"]) if is_about_it else 0


def _has_system(payload: Mapping[str, Any]) -> bool:
    return bool(payload["messages"][0].get("role") == "system")


def _joined(system: str, content: str | list[Payload]) -> str | list[Payload]:
    if isinstance(content, str):
        return f"{system}\n\n{content}"
    *images, words = content
    return [*images, words | {"text": f"{system}\n\n{words['text']}"}]
