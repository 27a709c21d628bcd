"""What the question says about which statement answers it."""

import re
from functools import cached_property

from tellback.utils.answers.cleaning import respelt

_FILLER_WORDS = (
    "a an the of in on at to for from by with and or is are was were be been do does did has "
    "have had it its this that these those there their they what which who how many much when "
    "where than as s we i you can so therefore thus hence yes no not t isn aren doesn don didn "
    "indeed based according given shown image chart graph figure plot picture provided answer "
    "present between "
)
_FILLER = frozenset(_FILLER_WORDS.split())
_OPPOSITES = [
    (re.compile(rf"\b(?:{high})\b"), re.compile(rf"\b(?:{low})\b"))
    for high, low in [
        (
            r"(?:long|larg|high|bigg|tall|great)e(?:r|st)|most|more|max\w*|above|over|exceed\w*"
            r"|dominat\w+",
            r"(?:short|small|low|few|rar)e(?:r|st)|least|less|min|minimum|below|under",
        ),
        (r"darke(?:r|st)", r"(?:light|bright)e(?:r|st)"),
        (r"top\w*|highest", r"bottom\w*|lowest"),
        (r"rightmost|the right", r"leftmost|the left"),
    ]
]
# A quantity that must be worked out, and the words by which a statement gives it.
_WORKED_OUT = [
    (re.compile(asked), re.compile(rf"[=≈]|\b(?:result|gives?|get|leaves|{given})\b"))
    for asked, given in [
        (r"\bdifferen\w+ (?:between|of|in)\b|\bhow much (?:more|less)", r"differ\w+|gap|by|than"),
        (r"\bratio\b|\bhow many times\b", r"ratio|times"),
        (r"\bhow many\b", r"\w+"),
        (r"\bwhat\b.{0,12}\b(?:average|mean)\b", r"averag\w+|mean|per|each"),
        (r"\bwhat\b.{0,12}\b(?:sum|total)\b", r"sum|total\w*|\w*together|combined|adds?"),
    ]
]
_ENDING = re.compile(r"(?<=...)(?:s|er|est)$")
_GAP = re.compile(r"\b(?:differ|gap|how (?:much|many) (?:more|less|times|\w+er))")
_COUNTS = re.compile(r"\bhow many\b(?! times)")
_ASKS_FOR_A_LABEL = re.compile(r"\b(?:which|when|what year)\b")


def content_words(text: str) -> list[str]:
    """The stems of the meaningful words, in order. A lone capital counts: it may be a label."""
    found = re.findall(r"[^\W_]+", re.sub(r"^A (?=[a-z]{4})|\bI\b", "", text))
    kept = (word for word in found if word == "A" or word.lower() not in _FILLER)
    return [word if len(word) == 1 else _ENDING.sub("", word.lower())[:6] for word in kept]


def has_a_direction(text: str) -> bool:
    """Whether it has a word such as "longest" or "below"."""
    return any(side.search(text.lower()) for pair in _OPPOSITES for side in pair)


class QuestionCues:
    def __init__(self, text: str) -> None:
        self._given = text  # cleaned lazily, since most replies are read without it

    @cached_property
    def text(self) -> str:
        return respelt(self._given)

    @cached_property
    def _lower(self) -> str:
        return self.text.lower()

    @cached_property
    def words(self) -> list[str]:
        return content_words(self.text)

    @property
    def counts(self) -> bool:
        return bool(_COUNTS.search(self._lower))

    @property
    def asks_for_a_gap(self) -> bool:
        return bool(_GAP.search(self._lower))

    @property
    def asks_for_a_label(self) -> bool:
        return bool(_ASKS_FOR_A_LABEL.search(self._lower))

    def overlap(self, statement: str) -> float:
        """The share of the question's words that a statement repeats."""
        asked = set(self.words)
        return len(asked.intersection(content_words(statement))) / max(1, len(asked))

    def is_worked_out_in(self, statement: str) -> bool:
        """False for the height of one bar, when the question asks for the average of several."""
        given = next((given for asked, given in _WORKED_OUT if asked.search(self._lower)), None)
        return given is None or bool(given.search(statement.lower()))

    def is_about_another(self, statement: str) -> bool:
        """Whether it speaks of the shortest bar when asked for the longest, or of A for B."""
        said = re.sub(r"at (?:least|most)", "", statement.lower())
        asked = re.sub(r"at (?:least|most)", "", self._lower)
        for pair in _OPPOSITES:
            wanted, found = ([bool(side.search(text)) for side in pair] for text in (asked, said))
            if sum(wanted) == 1 and found == wanted[::-1]:
                return True
        ours, theirs = (_labels(stems) for stems in (self.words, content_words(statement)))
        return len(ours) == 1 and bool(theirs) and ours.isdisjoint(theirs)


def _labels(words: list[str]) -> set[str]:
    return {word for word in words if len(word) == 1 and word.isupper()}
