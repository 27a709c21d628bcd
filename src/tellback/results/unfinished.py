"""Finds replies that were cut off, refused or degenerate, and decides when they prevent a score."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal
from unicodedata import east_asian_width

from more_itertools import map_reduce

from tellback.models.backends.server_arguments import LARGER_CONTEXT_ADVICE
from tellback.models.generation import Decoding
from tellback.models.reply import Reply
from tellback.results import kinds
from tellback.results.notes import Note
from tellback.tasks.definition import Role, TaskDefinition
from tellback.tasks.documents import Doc
from tellback.utils.arguments import role_setting_name
from tellback.utils.errors import RunError, excerpt, join_few

MAX_UNFINISHED = 0.1
Reason = Literal[
    "in_reasoning",
    "no_text",
    "no_option",
    "no_answer",
    "refused",
    "repeats",
    "runs_away",
    "missing",
]
_LABELS: dict[Reason, str] = {
    "in_reasoning": "ended inside reasoning",
    "no_text": "cut off before any text",
    "no_option": "cut off before naming an option",
    "no_answer": "cut off before an answer",
    "refused": "refused or filtered by the server",
    "repeats": "only one token over and over",
    "runs_away": "running on far past any answer",
    "missing": "missing, as after a failed request",
}
_CUT_SHORT: tuple[Reason, ...] = ("no_text", "no_option", "no_answer")  # more room may help
_NEVER_ALLOWED: tuple[Reason, ...] = ("refused", "missing")
# A label counts even if another option's text follows, or if the limit was a single token.
_OPENS_WITH_A_LABEL = re.compile(r"\W*[A-Z](?:[.)] |\W*$)")
_STATES_AN_ANSWER = re.compile(r"answer\W{0,3}(?:is|:|=|>)|\\boxed\{[^{}]+\}|答案", re.IGNORECASE)
_UNPARSED = (None, "[invalid]")  # the second is from the harness's filters
_MAX_ANSWER_WORDS, _OPENING_WORDS = 5, 3
ALLOW = "--option allow_unfinished=true"
_MIN_REPLIES = 24
_MIN_CLUSTERS = 3  # one odd caption spoils all its questions, and says little about the rest
_FALSE_ALARM_RATE = 0.001


def find_fault(task: TaskDefinition, doc: Doc, reply: Reply) -> Reason | None:
    """Returns why a reply is unfinished, or None if it can be scored."""
    if reply.refusal is not None:
        return "refused"
    if reply.is_missing:
        return "missing"
    if reply.repeats:
        return "repeats"
    if reply.in_reasoning:
        return "in_reasoning"
    if (runs_away := task.config.get("runs_away")) and runs_away(reply, doc):
        return "runs_away"
    if not reply.cut_off:
        return None
    if not reply.strip():
        return "no_text"
    if task.writes_captions or _has_complete_answer(task, doc, reply):
        return None
    return "no_option" if doc.get("options") else "no_answer"


def needs_more_tokens(task: TaskDefinition, doc: Doc, reply: Reply) -> bool:
    """Returns whether the token limit cut a reply off before its answer."""
    if not reply.cut_off or reply.filled_context or task.writes_captions:
        return False
    return find_fault(task, doc, reply) in _CUT_SHORT


def _has_complete_answer(task: TaskDefinition, doc: Doc, reply: Reply) -> bool:
    """Returns whether a cut-off reply has an answer that no continuation could change."""
    # The official parser would take the "a" of "Let me take a" for an option.
    filter_name = "flexible" if "flexible" in task.filters else next(iter(task.filters))
    if doc.get("options") and _OPENS_WITH_A_LABEL.match(reply):
        return True
    text, words = reply.rstrip(), reply.split()
    continued = text + ("7" if re.search(r"\d[.,]?$", reply) else " thing")
    opening = " ".join(words[:_OPENING_WORDS])
    texts = [reply, reply.with_changes(continued), reply.with_changes(opening)]
    reading, if_continued, from_opening = task.parse_replies(filter_name, [doc] * len(texts), texts)
    if reading in _UNPARSED or if_continued != reading:
        return False
    if task.config.get("reads_only_whole_answers") or reply.boxed:
        return True
    if text.count("{") + text.count("[") > text.count("}") + text.count("]"):
        return False  # a list or an object, of which the filter has read only the start
    if _STATES_AN_ANSWER.search(text) or text.startswith(("{", "[", "```")):
        return True
    # In a script without spaces, a whole sentence would pass for one word.
    is_spaced = not any(east_asian_width(letter) == "W" for letter in text if letter.isalpha())
    return is_spaced and (len(words) <= _MAX_ANSWER_WORDS or from_opening == reading)


def is_clearly_too_many(count: int, seen: int, share: float) -> bool:
    """Returns whether `count` of `seen` is significantly more than `share`."""
    from scipy.stats import binom

    return share < 1 and bool(binom.sf(count - 1, seen, share) < _FALSE_ALARM_RATE)


@dataclass(frozen=True)
class Unfinished:
    task: TaskDefinition
    by_id: Mapping[str, tuple[Reason, Reply]]  # by document id
    total: int  # of the documents looked at

    @property
    def reasons(self) -> dict[str, str]:
        """Why each unfinished reply is unfinished, such as "refused", by its document's id."""
        return {name: why for name, (why, _) in self.by_id.items()}

    def alarms(self) -> list[Note]:
        """Returns a note that counts the unfinished replies by reason, if there are any."""
        kind = kinds.UNFINISHED_CAPTIONS if self.task.writes_captions else kinds.UNFINISHED
        note = kind(self.by_id, total=self.total, stage=self.task.name, reasons=self._summarise())
        return [note] if self.by_id else []

    def _summarise(self) -> str:
        """Returns the number of replies, and a few ids, for each reason."""
        ids = map_reduce(self.by_id, lambda name: self.by_id[name][0])
        return "; ".join(f"{len(ids[why])} {_LABELS[why]} ({join_few(ids[why])})" for why in ids)

    def prevents_score(self, count: int, total: int) -> bool:
        """Returns whether any reply is refused or missing, or `count` of `total` is too many."""
        is_never_allowed = any(why in _NEVER_ALLOWED for why, _ in self.by_id.values())
        return bool(self.by_id) and (is_never_allowed or count > MAX_UNFINISHED * total)

    def check(
        self,
        decoding: Decoding | None,
        *,
        allow: str = ALLOW,
        role: Role | None = None,
        dashes: str = "--",
        so_far: tuple[int, int] | None = None,
        is_early: bool = False,
    ) -> None:
        """Raises if any reply was refused, or if too many are unfinished. With a `decoding`, the
        error suggests flags for `role`. `so_far` overrides the unfinished and total counts."""
        count, total = so_far or (len(self.by_id), self.total)
        if not self.prevents_score(count, total):
            return
        remedy = (
            self._suggest_remedy(decoding, role or self.task.answered_by, dashes)
            if decoding
            else ""
        )
        name, (_, reply) = next(iter(self.by_id.items()))
        sample = excerpt(reply.refusal or reply or reply.reasoning, 160)
        scope = f"the first {self.total}" if is_early else self.total
        sentences = [
            f"{self.task.name} has no score, because {len(self.by_id)} of {scope} replies are "
            f"unfinished: {self._summarise()}.",
            "" if reply.is_missing else f"For example, {name}: {sample}.",
            remedy,
            f"To score them as unparsed{' instead' if remedy else ''}, add {allow}",
        ]
        raise RunError(" ".join(filter(None, sentences)))

    def _suggest_remedy(self, decoding: Decoding, role: Role, dashes: str) -> str:
        """Returns advice for the reason of at least half of the replies, or else more tokens."""
        flag, args_flag = dashes + role_setting_name(role, "gen_kwargs"), f"{dashes}{role}_args"
        reasons = [why for why, _ in self.by_id.values() if why not in _NEVER_ALLOWED]
        if not reasons:
            return ""
        if 2 * reasons.count("repeats") >= len(reasons):
            return (
                "That is what logits that are not finite give. Check the weights for NaN, and run "
                "the model in bfloat16 or float32 instead of float16."
            )
        if 2 * sum(reply.filled_context for _, reply in self.by_id.values()) >= len(reasons):
            return f"The server's context was full. {LARGER_CONTEXT_ADVICE}"
        if 2 * reasons.count("runs_away") >= len(reasons):
            return f"More room would not help, so use a stronger {role}."
        if 2 * reasons.count("in_reasoning") >= len(reasons):
            is_off = any(r.settings.get("enable_thinking") is False for _, r in self.by_id.values())
            switch = f", or put enable_thinking=False in {args_flag} if it has that switch"
            return (
                f"Add {flag} max_think_toks={max(2 * decoding.thinking_budget, 1024)} to give "
                f"it more room to reason{'' if is_off else switch}."
            )
        limits = (reply.settings.get("max_gen_toks", 0) for _, reply in self.by_id.values())
        longer = max(2 * decoding.max_gen_toks, 2 * max(limits), 64)
        return f"Add {flag} max_gen_toks={longer} to give it more room to answer."


class UnfinishedMonitor:
    """Stops a stage as soon as it is clear that too many of its replies are unfinished."""

    def __init__(
        self, task: TaskDefinition, docs: Sequence[Doc], decoding: Decoding, *, asks_again: bool
    ) -> None:
        """Starts an empty tally. With `asks_again`, cut-off replies do not count as unfinished."""
        self._task, self._docs, self._decoding = task, docs, decoding
        self._ignored = _CUT_SHORT if asks_again else ()
        self._seen: set[str] = set()
        self._found: dict[str, tuple[Reason, Reply]] = {}
        self._clusters: set[str] = set()
        self._new_count = 0

    def add_replies(self, answered: Iterable[tuple[Doc, Reply]], *, are_new: bool) -> None:
        """Records these replies. `are_new` is false for replies from the cache."""
        for doc, reply in answered:
            self._seen.add(doc["id"])
            self._new_count += int(are_new)
            if (why := find_fault(self._task, doc, reply)) and why not in self._ignored:
                self._found.setdefault(doc["id"], (why, reply))
                self._clusters.add(doc["cluster"])

    def check_so_far(self) -> None:
        """Raises if the replies so far show that too many will be unfinished."""
        count, seen, total = len(self._found), len(self._seen), len(self._docs)
        if self._new_count < _MIN_REPLIES or count <= MAX_UNFINISHED * seen:
            return
        is_certain = count > MAX_UNFINISHED * total
        is_spread = len(self._clusters) >= _MIN_CLUSTERS
        if is_certain or (is_spread and is_clearly_too_many(count, seen, MAX_UNFINISHED)):
            ids = (doc["id"] for doc in self._docs)
            in_order = {name: self._found[name] for name in ids if name in self._found}
            Unfinished(self._task, in_order, seen).check(self._decoding, is_early=seen < total)
