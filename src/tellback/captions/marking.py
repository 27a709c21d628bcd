"""Parses an open answer or its grade, and marks an answer by a rule."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from rapidfuzz.distance import Levenshtein

from tellback.tasks.definition import reading
from tellback.tasks.documents import Doc
from tellback.utils.answers.verdicts import VerdictParser
from tellback.utils.numbers import find_numerals, read_number

CORRECT, INCORRECT = "correct", "incorrect"
_GRADES = VerdictParser(
    {CORRECT: "correct", INCORRECT: "incorrect|not correct|wrong"},
    alone={CORRECT: "yes", INCORRECT: "no"},
)
_LABEL = re.compile(r"^\W*(?:the )?(?:final )?answer(?:\W*:| is\b:?)\**\s*", re.IGNORECASE)
_ABSTAINS = re.compile(
    r"unknown|unanswerable|unclear|n a|not (?:mentioned|specified|stated|given)(?: in caption)?"
    r"|(?:i )?(?:dont|do not) know|(?:i )?cannot (?:answer|tell|be determined).*"
    r"|(?:.* )?caption (?:does not|doesnt) (?:say|mention|specify|state|give|provide|tell).*"
)
_WRAPPED = re.compile(r"<answer>(.*?)(?:</answer>|\Z)|\\boxed\{([^{}]*)\}", re.DOTALL | re.I)
_OPENING = re.compile(r"^(?:it is|its|they are|this is|there is|there are) (?=\S)")
_CURRENCIES = {"$": r"\$|\d dollar", "€": r"€|\d euro", "£": r"£|\d pound", "¥": r"¥|\d yen"}
# With these, the one number that is read may not be the amount that is meant, as in "two dozen".
_CHANGES_A_NUMBER = re.compile(
    r"\b(?:and|plus|dozens?|pairs?|couples?|cents?|pence|below)\b|\d[a-z]\b", re.IGNORECASE
)
_YES_OR_NO = re.compile(r"\W*(yes|no|true|false)\s*(?:[,.!;:\n]|$)", re.IGNORECASE)
_IS_YES = {"yes": True, "true": True, "no": False, "false": False}
_UNIT = re.compile(
    r"(?:year|month|week|day|hour|minute|second|dollar|euro|pound|cent|degree|mile|yard|gram"
    r"|(?:kilo|centi|milli)?(?:met(?:er|re)|lit(?:er|re)|gram)|ounce|point|time)s?"
    r"|years? old|percent|feet|foot|inch(?:es)?|[kcm]?m|[km]?g|m?l|lbs?|oz|mph"
)
# Marks that change a meaning stay: those inside a number, a minus sign, and the + of "C++".
_PUNCTUATION = re.compile(r"(?!(?<=\d)[.:/](?=\d)|(?<!\w)[-.](?=\d)|[+#<>=])[^\w\s]|_")
_YEAR = re.compile(r"(?:1[5-9]|20)\d\d")
_DECIMAL_TOLERANCE = 0.05
_MIN_SIMILARITY = 0.5  # as ANLS is defined


def strip_answer_markup(reply: str) -> str:
    """Returns the answer without a label, tags or a box around it."""
    if wrapped := _WRAPPED.findall(reply):
        reply = "".join(wrapped[-1])
    return _LABEL.sub("", reply.strip()).strip("*` \n")


def extract_answer(reply: str) -> str | None:
    """Returns the bare answer, or None if the reply is empty or was cut off."""
    return None if getattr(reply, "cut_off", False) else strip_answer_markup(reply) or None


@reading
def parse_answer(reply: str, _: Doc) -> str | None:
    return extract_answer(reply)


@reading
def parse_grade(reply: str, _: Doc) -> str | None:
    """Parses the grading model's reply as correct or incorrect, or returns None."""
    return _GRADES.read(reply)


@lru_cache(maxsize=1024)  # marking one answer normalises it several times
def normalise_answer(text: str) -> str:
    """Returns the text in lower case, without articles and punctuation, with numbers in digits."""
    text = re.sub(r"['’]|(?<=\d),(?=\d{3}\b)", "", unicodedata.normalize("NFKC", text).casefold())
    for number in reversed([n for n in find_numerals(text) if n.is_word and n.value is not None]):
        text = f"{text[: number.start]}{number.value:.12g}{text[number.end :]}"
    words = _PUNCTUATION.sub(_blank_unless_combining, text).split()
    # "A" may be the whole answer, or end one such as "vitamin A".
    kept = [word for word in words[:-1] if word not in ("a", "an", "the")] + words[-1:]
    return " ".join(kept) or text.strip()


def _blank_unless_combining(match: re.Match[str]) -> str:
    """Returns a space for punctuation, but keeps vowel signs and tone marks, which `re` counts as
    punctuation."""
    return match[0] if unicodedata.category(match[0]).startswith("M") else " "


def is_abstention(answer: str, accepted: Sequence[str]) -> bool:
    """Returns whether the answer is such as "unknown", where that is not an accepted answer."""
    return _says_unknown(answer) and not any(map(_says_unknown, accepted))


def _says_unknown(text: str) -> bool:
    return bool(_ABSTAINS.fullmatch(normalise_answer(text)))


def may_be_misread(answer: str, truth: str) -> bool:
    """Returns whether the truth is a number that the answer may state in other terms."""
    if (right := parse_plain_number(truth)) is None:
        return False
    differs_in_percent = ("%" in truth) != ("%" in answer)
    is_a_fraction = differs_in_percent and parse_plain_number(answer) in (right / 100, right * 100)
    return is_a_fraction or bool(_CHANGES_A_NUMBER.search(answer))


def _find_currencies(text: str) -> set[str]:
    return {sign for sign, names in _CURRENCIES.items() if re.search(names, text, re.IGNORECASE)}


def parse_plain_number(text: str) -> float | None:
    """Returns the text as a number, if it has nothing else but a currency or a percent sign."""
    bare = text.strip().strip("$€£¥%° ").removesuffix(".")
    first = next(find_numerals(bare), None)
    return first.value if first and (first.start, first.end) == (0, len(bare)) else None


@lru_cache(maxsize=2**17)  # a run marks each answer in both of its stages
def match_answer(answer: str, truth: str, question: str, tolerance: float | None) -> bool | None:
    """Returns whether the answer is right, or None if only its meaning could tell."""
    signs = _find_currencies(answer), _find_currencies(truth)
    if all(signs) and signs[0] != signs[1]:
        return False
    actual, expected = normalise_answer(answer), normalise_answer(truth)
    if expected in (actual, _OPENING.sub("", actual)) or (
        _says_unknown(answer) and _says_unknown(truth)
    ):
        return True
    if expected in _IS_YES:
        opening = _YES_OR_NO.match(answer)
        return _IS_YES[opening[1].lower()] == _IS_YES[expected] if opening else None
    if (right := parse_plain_number(truth)) is not None:
        number = 0 if actual in ("none", "nothing") else read_number(answer, question)
        return None if number is None else _is_close(number, right, truth, tolerance)
    # "10" answers "10 years", and "3" answers "3 dogs" if the question names the dogs.
    amount, _, unit = expected.partition(" ")
    is_unit = _UNIT.fullmatch(unit) or f" {unit} " in f" {normalise_answer(question)} "
    right, number = parse_plain_number(amount), parse_plain_number(actual.removesuffix(f" {unit}"))
    if is_unit and right is not None and number is not None:
        return _is_close(number, right, amount, tolerance)
    return None


def _is_close(number: float, right: float, right_text: str, tolerance: float | None) -> bool:
    """Returns whether a number is within the relative tolerance. A year must be exact, and by
    default so must any whole number, which may be a count or a code."""
    if tolerance is None:
        tolerance = 0 if right.is_integer() else _DECIMAL_TOLERANCE
    if _YEAR.fullmatch(right_text.strip()):
        tolerance = 0
    return round(abs(number - right) - tolerance * abs(right), 12) <= 0


def compute_anls(answer: str, truth: str) -> float:
    """Returns the normalised Levenshtein similarity, or 0 if the truth is a number, yes or no."""
    if parse_plain_number(truth) is not None or normalise_answer(truth) in _IS_YES:
        return 0
    pair = (" ".join(text.lower().split()) for text in (answer, truth))
    similarity = Levenshtein.normalized_similarity(*pair)
    return similarity if similarity > _MIN_SIMILARITY else 0
