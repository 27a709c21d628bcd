"""Finds the questions whose options mean something else in another order.

In doubt an option counts as such. Keeping an order costs little, and a shuffle may cost the answer.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from string import ascii_uppercase

_ALONE = r"(?<![^\W\u2e80-\ud7ff])(?<!['’-])({})(?![^\W\u2e80-\ud7ff]|['’-]\w)"  # or beside CJK
_CAPITAL = re.compile(_ALONE.format("[A-Z]"))
_LABEL = _ALONE.format(r"[a-z]|\d\d?")
_JOINS = (
    r"(?:[\s()]*+(?:[,&+/、]|\b(?:and|n?or|but not|und|oder|noch|et|ou|ni|y|и|или)\b"
    r"|[和与與及或と와과])){1,2}[\s()]*+(?:the )?"
)
_NOUN = r"(?:options?|choices?|answers?|alternatives?|选项|選項|選択肢)"
_BY_LABEL = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_LABEL}{_JOINS}{_LABEL}",
        rf"{_NOUN} ?[(#]?{_LABEL}",
        r"(?<=\W)\(([a-z])\)",  # at the very start, that would be the option's own label
        r"(?:\b(?:only|just|not|except|but|as|than|like)|只有|仅|僅|同|除了?) ?([a-z])\W*$",
        r"^([a-z]) ?(?:only|alone|(?:is )?(?:correct|true)|正确|正確)\W*$",
    )
]
_RUN_OF_LETTERS = re.compile(r"(?=[A-H]{2})A?B?C?D?E?F?G?H?|[A-H] ?(?:-|–|to|through) ?[A-H]")
_ORDINAL = r"(?:first|second|third|fourth|last|1st|2nd|3rd|4th)"
_BY_ORDINAL = re.compile(
    rf"\b{_ORDINAL} (?:two |three )?{_NOUN}|\b(?:first|last) (?:two|three)\W*$"
    rf"|\b{_ORDINAL} (?:and|n?or) (?:the )?{_ORDINAL}\W*$|\bthe (?:former|latter)\b"
    r"|[前后後][两兩二三][者项項]",
    re.IGNORECASE,
)
_ALL_OR_NONE = r"\b(?:all|none|both|neither|either|any|each|no|nothing|some|one|two|three)\b"
_BY_POSITION = re.compile(
    rf"{_ALL_OR_NONE}(?: (?:of|the|{_NOUN}|listed|mentioned|are))* (?:above|below|preceding"
    rf"|previous|foregoing|following|aforementioned)(?:\W*$|[- ](?:{_NOUN}|are|is|mentioned)\b)"
    rf"|\b(?:of|than|as) the (?:above|below)\b|\b(?:above|previous|preceding|other) {_NOUN}"
    rf"|{_NOUN} (?:above|below)|{_ALL_OR_NONE} of (?:these|those|the (?:others|{_NOUN}))\b"
    r"|^\W*(?:both|neither)(?: of them| (?:are|is) (?:correct|true))?\W*$"
    r"|^(?:以上|以下|上述|前述|上記)|(?:以上|上述)[都均皆全]|^都不?[是对對]"
    r"|(?:위|상기)의? ?(?:모[두든]|보기)"
    r"|\b(?:las|los|as|os|das|dos) anteriores|ci-dessus|réponses précédentes|\bobigen?\b"
    r"|\b(?:oben ?)?genannten\b|\bprecedenti\b|\bbovenstaande\b"
    r"|(?:das|as|alternativas|opções) acima"
    r"|перечисленн|вышеуказанн|(?:ما|مما) (?:سبق|ذكر)|उपरोक्त|उपर्युक्त|yukarıdakiler|semua di atas",  # noqa: RUF001
    re.IGNORECASE,
)
_IN_THE_QUESTION = re.compile(rf"(?i:options?|choices?|选项|選項) ?\(?{_CAPITAL.pattern}")


def depends_on_order(question: str, options: Sequence[str]) -> bool:
    """Returns whether an option refers to others, as in "Both A and B" or "None of the above"."""
    return (
        refers_by_label(options)
        or any(map(_refers_by_position, options))
        or bool(_IN_THE_QUESTION.search(question))
    )


def refers_by_label(options: Sequence[str]) -> bool:
    """Returns whether an option names another by its letter or number, so none may be dropped."""
    return not set(map(_find_highest_index, options)).isdisjoint(range(len(options)))


@lru_cache(maxsize=4096)
def _refers_by_position(option: str) -> bool:
    """Returns whether an option has words such as "all of the above"."""
    return bool(_BY_POSITION.search(" ".join(option.split())))


@lru_cache(maxsize=4096)
def _find_highest_index(option: str) -> int | None:
    """Returns the highest option index that an option's text names, such as 1 for "A and B". Of
    several such phrases, the one with the lowest result counts."""
    text = " ".join(unicodedata.normalize("NFKC", option).split())
    if _BY_ORDINAL.search(text):
        return 0
    references = [match.groups() for pattern in _BY_LABEL for match in pattern.finditer(text)]
    # Two capitals that stand alone are two options in any language.
    if len(capitals := set(_CAPITAL.findall(text))) > 1 or _RUN_OF_LETTERS.fullmatch(text):
        references.append(tuple(sorted(capitals)[:2] or re.findall("[A-H]", text)))
    indexes = [[_label_to_index(label) for label in labels] for labels in references]
    return min((max(group) for group in indexes if min(group) >= 0), default=None)


def _label_to_index(label: str) -> int:
    """Converts an option's letter or number, such as "B" or "2", to a zero-based index."""
    return int(label) - 1 if label.isdecimal() else ascii_uppercase.find(label.upper())
