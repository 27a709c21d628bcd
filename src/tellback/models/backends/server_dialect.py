"""What a server will not take, learnt from its complaints, and how requests are adapted to it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tellback.models.reply import Failure

LIMIT_NAMES = ("max_tokens", "max_completion_tokens")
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


@dataclass(frozen=True)
class Dialect:
    left_out: frozenset[str] = frozenset()
    limit_name: str | None = None
    at_temperature_1: bool = False
    merges_system: bool = False
    most_budget: int | None = None  # the thinking budget that the server has room for

    def apply(self, payload: Mapping[str, Any], budget: int) -> Payload:
        """`budget` is the part of the payload's token limit that is for reasoning."""
        sent = {name: value for name, value in payload.items() if name not in self.left_out}
        for name in (name for name in LIMIT_NAMES if name in payload):
            sent[self.limit_name or name] = sent.pop(name) - budget + self._budget(budget)
        if self.at_temperature_1 and "temperature" in sent:
            sent["temperature"] = 1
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
        if failure.status not in (400, 422):
            return None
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
        if (
            self.at_temperature_1
            and "temperature" not in self.left_out
            and payload["temperature"] != 1
        ):
            changes.append("the temperature was 1, so replies are sampled")
        if self.merges_system and _has_system(payload):
            changes.append("the system message was put before the user's")
        if self._budget(budget) < budget:
            changes.append(f"the thinking budget was {self.most_budget} tokens")
        return changes

    def _budget(self, wanted: int) -> int:
        return min(wanted, self.most_budget or wanted)


@dataclass
class ServerHistory:
    """What one command has learnt of a server, from its probe onwards."""

    dialect: Dialect = Dialect()
    answered: Payload | None = None  # a request that it has answered

    @property
    def has_worked(self) -> bool:
        return self.answered is not None


def _has_system(payload: Mapping[str, Any]) -> bool:
    return bool(payload["messages"][0].get("role") == "system")


def _joined(system: str, content: str | list[Payload]) -> str | list[Payload]:
    if isinstance(content, str):
        return f"{system}\n\n{content}"
    *images, words = content
    return [*images, words | {"text": f"{system}\n\n{words['text']}"}]
