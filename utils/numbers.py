"""Read the one number that a reply gives as its answer."""

import math
import re

from tellback.utils.answers import first_sentence, marked_answers, plain, unmarked_passages

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORD_VALUES = {word: value for value, word in enumerate(_SMALL.split())} | {
    word: 10 * tens for tens, word in enumerate(_TENS.split(), 2)
}
_WORD = rf"(?:{'|'.join(_WORD_VALUES)}|hundred|thousand)\b"
_IN_WORDS = re.compile(
    rf"\b(?:(?:minus|negative) )?{_WORD}(?:(?:[ -]|(?<=hundred) and | point ){_WORD}){{0,8}}"
)
_PRONOUN_ONE = re.compile(r"\b(?:which|the|this|that|no|each|any|every) one\b")
_IN_DIGITS = re.compile(
    r"(?<![\w.])(?:-(?=[\d.]))?(?:[0-9]{1,3}(?:,[0-9]{3})++(?![0-9])|[0-9]++|(?=\.[0-9]))"
    r"(?:\.[0-9]++)?(?:e[+-]?[0-9]++)?(?!st\b|nd\b|rd\b|th\b)"
)
_FRACTION = re.compile(r"([0-9]{1,9}) ?/ ?([1-9][0-9]{0,8})\.?")
_EQUALS = re.compile(r"[=≈]|\b(?:is|are|equals)\b")


def read_number(reply: str) -> float | None:
    """The number in a reply. Several different ones with no clear result give None."""
    text = plain(reply).replace("−", "-")
    marked = [first_sentence(passage) for passage in marked_answers(text)]
    for passage in [*marked, *unmarked_passages(text)]:
        if found := _numbers(passage):
            number = found[0] if len(set(found)) == 1 else _result(passage)
            return number if number is not None and math.isfinite(number) else None
    return None


def _result(passage: str) -> float | None:
    """A number alone at the start, or else the right-hand side of a lone or final equation."""
    opening = first_sentence(passage).strip()
    if _IN_DIGITS.fullmatch(opening) and not re.search(r"\n\d\. ", passage):
        return _numbers(opening)[0]
    sides = _EQUALS.split(passage)
    found = set(_numbers(sides[-1]))
    is_result = len(sides) == 2 or re.search(r"[=≈][^=≈\n]{1,30}$", passage)
    return found.pop() if is_result and len(found) == 1 else None


def _numbers(passage: str) -> list[float]:
    text = passage.lower().strip()
    if fraction := _FRACTION.fullmatch(text):
        return [int(fraction[1]) / int(fraction[2])]
    digits = [float(match.replace(",", "")) for match in _IN_DIGITS.findall(text)]
    return digits or [_spelled(match) for match in _IN_WORDS.findall(_PRONOUN_ONE.sub("", text))]


def _spelled(words: str) -> float:
    whole, _, decimals = words.partition(" point ")
    total = group = 0
    for word in re.split(r"[ -]", whole):
        if word == "hundred":
            group = 100 * (group or 1)
        elif word == "thousand":
            total, group = total + 1000 * (group or 1), 0
        else:
            group += _WORD_VALUES.get(word, 0)
    places = "".join(str(_WORD_VALUES.get(word, "")) for word in re.split(r"[ -]", decimals))
    sign = -1 if words.startswith(("minus", "negative")) else 1
    return sign * float(f"{total + group}.{places}")
