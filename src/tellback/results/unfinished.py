"""Replies that hold no answer because they were cut off or refused, and when they bar a score."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from more_itertools import map_reduce

from tellback.models.generation import Decoding
from tellback.models.reply import Reply
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.tasks.definition import TaskDefinition
from tellback.tasks.documents import Doc
from tellback.utils.errors import RunError, excerpt, first_few

MOST_UNFINISHED = 0.1
Reason = Literal["in_reasoning", "no_text", "no_option", "refused"]
_WORDS: dict[Reason, str] = {
    "in_reasoning": "ended inside reasoning",
    "no_text": "cut off before any text",
    "no_option": "cut off before naming an option",
    "refused": "refused or filtered by the server",
}
_OPENS_WITH_A_LABEL = re.compile(r"\W*[A-Z][.)] ")  # even if another option's text follows
ALLOW = "--option allow_unfinished=true"


def reason(task: TaskDefinition, doc: Doc, reply: Reply) -> Reason | None:
    if reply.refusal is not None:
        return "refused"
    if reply.in_reasoning:
        return "in_reasoning"
    if not reply.cut_off:
        return None
    if not reply.strip():
        return "no_text"
    if _OPENS_WITH_A_LABEL.match(reply):
        return None
    # The official parser would take the "a" of "Let me take a" for an option.
    careful = "flexible" if "flexible" in task.filters else next(iter(task.filters))
    return (
        "no_option"
        if task.reads_captions and task.read(careful, [doc], [reply]) == [None]
        else None
    )


@dataclass(frozen=True)
class Unfinished:
    task: TaskDefinition
    found: Mapping[str, tuple[Reason, Reply]]  # by document id
    total: int  # of the documents looked at

    @property
    def reasons(self) -> dict[str, str]:
        return {name: why for name, (why, _) in self.found.items()}

    @property
    def refused(self) -> int:
        return sum(why == "refused" for why, _ in self.found.values())

    @property
    def bars_a_score(self) -> bool:
        return bool(self.refused) or len(self.found) > MOST_UNFINISHED * self.total

    def alarms(self) -> list[Note]:
        kind = kinds.UNFINISHED_CAPTIONS if self.task.writes_captions else kinds.UNFINISHED
        note = kind(self.found, total=self.total, stage=self.task.name, reasons=self._by_reason())
        return [note] if self.found else []

    def _by_reason(self) -> str:
        ids = map_reduce(self.found, lambda name: self.found[name][0])
        return "; ".join(
            f"{len(names)} {_WORDS[why]} ({first_few(names)})" for why, names in ids.items()
        )

    def error(self, remedy: str, *, is_early: bool = False, allow: str = ALLOW) -> RunError:
        name, (_, reply) = next(iter(self.found.items()))
        sample = excerpt(reply.refusal or reply or reply.reasoning, 160)
        parts = [
            f"{self.task.name} has no score, because {len(self.found)} of "
            f"{'the first ' * is_early}{self.total} replies are unfinished: {self._by_reason()}.",
            f"For example, {name}: {sample}.",
            remedy,
            f"To score them as unparsed{' instead' * bool(remedy)}, add {allow}",
        ]
        return RunError(" ".join(filter(None, parts)))

    def remedy(self, decoding: Decoding, *, for_reader: bool) -> str:
        """The flag that would let these replies finish."""
        flags = (
            ("--reader_gen_kwargs", "--reader_args")
            if for_reader
            else ("--gen_kwargs", "--model_args")
        )
        reasons = [why for why, _ in self.found.values() if why != "refused"]
        if not reasons:
            return ""
        if 2 * reasons.count("in_reasoning") >= len(reasons):
            is_off = any(r.settings.get("enable_thinking") is False for _, r in self.found.values())
            switch = f", or put enable_thinking=False in {flags[1]} if it has that switch"
            return (
                f"Add {flags[0]} max_think_toks={max(2 * decoding.budget, 1024)} to give it more "
                f"room to reason{'' if is_off else switch}."
            )
        longer = max(2 * decoding.max_gen_toks, 64)
        return f"Add {flags[0]} max_gen_toks={longer} to give it more room to answer."
