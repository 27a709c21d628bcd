"""Cues in a question that help to tell which statement of a reply answers it."""

import re
from functools import cached_property

from tellback.utils.answers.cleaning import normalize_markup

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
_COMPUTED_QUANTITIES = [
    (re.compile(asked), re.compile(rf"[=≈]|\b(?:result|gives?|get|leaves|{stated})\b"))
    for asked, stated in [
        (r"\bdifferen\w+ (?:between|of|in)\b|\bhow much (?:more|less)", r"differ\w+|gap|by|than"),
        (r"\bratio\b|\bhow many times\b", r"ratio|times"),
        (r"\bhow many\b", r"\w+"),
        (r"\bwhat\b.{0,12}\b(?:average|mean)\b", r"averag\w+|mean|per|each"),
        (r"\bwhat\b.{0,12}\b(?:sum|total)\b", r"sum|total\w*|\w*together|combined|adds?"),
    ]
]
_ENDING = re.compile(r"(?<=...)(?:s|er|est)$")
_ASKS_FOR_DIFFERENCE = re.compile(r"\b(?:differ|gap|how (?:much|many) (?:more|less|times|\w+er))")
_COUNTS = re.compile(r"\bhow many\b(?! times)")
_ASKS_FOR_A_LABEL = re.compile(r"\b(?:which|when|what year)\b")


def stem_content_words(text: str) -> list[str]:
    """Returns the stems of the meaningful words, in order. A lone capital counts, as a label."""
    tokens = re.findall(r"[^\W_]+", re.sub(r"^A (?=[a-z]{4})|\bI\b", "", text))
    kept = (word for word in tokens if word == "A" or word.lower() not in _FILLER)
    return [word if len(word) == 1 else _ENDING.sub("", word.lower())[:6] for word in kept]


def has_comparative(text: str) -> bool:
    """Returns whether the text has a comparing word such as "longest" or "below"."""
    return any(side.search(text.lower()) for pair in _OPPOSITES for side in pair)


class QuestionCues:
    def __init__(self, text: str) -> None:
        self._raw_text = text  # cleaned lazily, since most replies are read without it

    @cached_property
    def text(self) -> str:
        """The question as plain text, without LaTeX or Markdown other than bold."""
        return normalize_markup(self._raw_text)

    @cached_property
    def _lower(self) -> str:
        return self.text.lower()

    @cached_property
    def words(self) -> list[str]:
        """The stems of the question's content words, in order."""
        return stem_content_words(self.text)

    @property
    def asks_for_count(self) -> bool:
        return bool(_COUNTS.search(self._lower))

    @property
    def asks_for_difference(self) -> bool:
        return bool(_ASKS_FOR_DIFFERENCE.search(self._lower))

    @property
    def asks_for_label(self) -> bool:
        """Whether the question asks for a number that names something, such as a year."""
        return bool(_ASKS_FOR_A_LABEL.search(self._lower))

    def measure_overlap(self, statement: str) -> float:
        """Returns the share of the question's words that a statement repeats."""
        asked = set(self.words)
        return len(asked.intersection(stem_content_words(statement))) / max(1, len(asked))

    def is_computed_in(self, statement: str) -> bool:
        """Returns False if the question asks for, say, a sum or mean that the statement lacks."""
        for asked, stated in _COMPUTED_QUANTITIES:
            if asked.search(self._lower):
                return bool(stated.search(statement.lower()))
        return True

    def is_off_target(self, statement: str) -> bool:
        """Returns whether a statement is about the opposite extreme, or about another label."""
        stated = re.sub(r"at (?:least|most)", "", statement.lower())
        asked = re.sub(r"at (?:least|most)", "", self._lower)
        for pair in _OPPOSITES:
            wanted = [bool(side.search(asked)) for side in pair]
            present = [bool(side.search(stated)) for side in pair]
            if sum(wanted) == 1 and present == wanted[::-1]:
                return True
        question_labels = _find_letter_labels(self.words)
        labels = _find_letter_labels(stem_content_words(statement))
        return len(question_labels) == 1 and bool(labels) and question_labels.isdisjoint(labels)


def _find_letter_labels(words: list[str]) -> set[str]:
    """Returns the words that are a single capital letter, like the B of "bar B"."""
    return {word for word in words if len(word) == 1 and word.isupper()}
