"""Replies that were cut off, refused or senseless, and when they bar a score."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from more_itertools import map_reduce

from tellback.models.generation import Decoding
from tellback.models.reply import Reply
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.tasks.definition import Role, TaskDefinition
from tellback.tasks.documents import Doc
from tellback.utils.errors import RunError, excerpt, first_few

MOST_UNFINISHED = 0.1
Reason = Literal["in_reasoning", "no_text", "no_option", "no_answer", "refused", "repeats"]
_WORDS: dict[Reason, str] = {
    "in_reasoning": "ended inside reasoning",
    "no_text": "cut off before any text",
    "no_option": "cut off before naming an option",
    "no_answer": "cut off before an answer",
    "refused": "refused or filtered by the server",
    "repeats": "only one token over and over",
}
_OPENS_WITH_A_LABEL = re.compile(r"\W*[A-Z][.)] ")  # even if another option's text follows
_ALLOW = "--option allow_unfinished=true"
_LEAST_REPLIES = 24
_LEAST_CLUSTERS = 3  # one odd caption spoils all its questions, and says little about the rest
_FALSE_ALARM = 0.001


def reason(task: TaskDefinition, doc: Doc, reply: Reply) -> Reason | None:
    if reply.refusal is not None:
        return "refused"
    if reply.repeats:
        return "repeats"
    if reply.in_reasoning:
        return "in_reasoning"
    if not reply.cut_off:
        return None
    if not reply.strip():
        return "no_text"
    if "options" in doc and _OPENS_WITH_A_LABEL.match(reply):
        return None
    # The official parser would take the "a" of "Let me take a" for an option.
    careful = "flexible" if "flexible" in task.filters else next(iter(task.filters))
    if not task.is_for_reader or task.read(careful, [doc], [reply]) != [None]:
        return None
    return "no_option" if "options" in doc else "no_answer"


@dataclass(frozen=True)
class Unfinished:
    task: TaskDefinition
    found: Mapping[str, tuple[Reason, Reply]]  # by document id
    total: int  # of the documents looked at

    @property
    def reasons(self) -> dict[str, str]:
        return {name: why for name, (why, _) in self.found.items()}

    def alarms(self) -> list[Note]:
        kind = kinds.UNFINISHED_CAPTIONS if self.task.writes_captions else kinds.UNFINISHED
        note = kind(self.found, total=self.total, stage=self.task.name, reasons=self._by_reason())
        return [note] if self.found else []

    def _by_reason(self) -> str:
        ids = map_reduce(self.found, lambda name: self.found[name][0])
        return "; ".join(
            f"{len(names)} {_WORDS[why]} ({first_few(names)})" for why, names in ids.items()
        )

    def check(
        self,
        decoding: Decoding | None,
        *,
        allow: str = _ALLOW,
        role: Role | None = None,
        dashes: str = "--",
        so_far: tuple[int, int] | None = None,
        is_early: bool = False,
    ) -> None:
        """Raises if any reply was refused, or if too many are unfinished.

        If `decoding` is given, the error suggests a remedy with the flags of `role`. If `so_far` is
        given, its counts of unfinished and of all replies decide in place of this stage's.
        """
        count, total = so_far or (len(self.found), self.total)
        is_refused = "refused" in self.reasons.values()
        if not self.found or not (is_refused or count > MOST_UNFINISHED * total):
            return
        remedy = self._remedy(decoding, role or self.task.answered_by, dashes) if decoding else ""
        name, (_, reply) = next(iter(self.found.items()))
        sample = excerpt(reply.refusal or reply or reply.reasoning, 160)
        parts = [
            f"{self.task.name} has no score, because {len(self.found)} of "
            f"{'the first ' * is_early}{self.total} replies are unfinished: {self._by_reason()}.",
            f"For example, {name}: {sample}.",
            remedy,
            f"To score them as unparsed{' instead' * bool(remedy)}, add {allow}",
        ]
        raise RunError(" ".join(filter(None, parts)))

    def _remedy(self, decoding: Decoding, role: Role, dashes: str) -> str:
        """The flag that would let these replies finish."""
        prefix = "reader_" * (role == "reader")
        flags = f"{dashes}{prefix}gen_kwargs", f"{dashes}{role}_args"
        reasons = [why for why, _ in self.found.values() if why != "refused"]
        if not reasons:
            return ""
        if 2 * reasons.count("repeats") >= len(reasons):
            return (
                "That is what logits that are not finite give. Check the weights for NaN, and run "
                "the model in bfloat16 or float32 instead of float16."
            )
        if 2 * reasons.count("in_reasoning") >= len(reasons):
            is_off = any(r.settings.get("enable_thinking") is False for _, r in self.found.values())
            switch = f", or put enable_thinking=False in {flags[1]} if it has that switch"
            return (
                f"Add {flags[0]} max_think_toks={max(2 * decoding.budget, 1024)} to give it more "
                f"room to reason{'' if is_off else switch}."
            )
        longer = max(2 * decoding.max_gen_toks, 64)
        return f"Add {flags[0]} max_gen_toks={longer} to give it more room to answer."


class UnfinishedMonitor:
    """Stops a stage as soon as it is clear that too many of its replies are unfinished."""

    def __init__(self, task: TaskDefinition, docs: Sequence[Doc], decoding: Decoding) -> None:
        self._task, self._docs, self._decoding = task, docs, decoding
        self._seen: set[str] = set()
        self._found: dict[str, tuple[Reason, Reply]] = {}
        self._clusters: set[str] = set()
        self._new = 0

    def see(self, doc: Doc, reply: Reply, *, is_new: bool) -> None:
        self._seen.add(doc["id"])
        self._new += is_new
        if why := reason(self._task, doc, reply):
            self._found.setdefault(doc["id"], (why, reply))
            self._clusters.add(doc["cluster"])

    def check_so_far(self) -> None:
        count, seen, total = len(self._found), len(self._seen), len(self._docs)
        if self._new < _LEAST_REPLIES or count <= MOST_UNFINISHED * seen:
            return
        from scipy.stats import binom

        is_certain = count > MOST_UNFINISHED * total
        is_spread = len(self._clusters) >= _LEAST_CLUSTERS
        if is_certain or (is_spread and binom.sf(count - 1, seen, MOST_UNFINISHED) < _FALSE_ALARM):
            ids = (doc["id"] for doc in self._docs)
            in_order = {name: self._found[name] for name in ids if name in self._found}
            Unfinished(self._task, in_order, seen).check(self._decoding, is_early=seen < total)
