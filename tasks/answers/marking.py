"""Reading an open answer, and marking it by a rule or reading its grade."""

import re
import unicodedata
from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein

from tellback.tasks.definition import reading
from tellback.tasks.documents import Doc
from tellback.utils.answers.verdicts import Vocabulary
from tellback.utils.numbers import numerals, read_number

CORRECT, INCORRECT = "correct", "incorrect"
_GRADES = Vocabulary(
    {CORRECT: "correct", INCORRECT: "incorrect|not correct|wrong"},
    alone={CORRECT: "yes", INCORRECT: "no"},
)
_LABEL = re.compile(r"^\W*(?:the )?(?:final )?answer(?:\W*:| is\b:?)\**\s*", re.IGNORECASE)
_ABSTAINS = re.compile(
    r"unknown|unanswerable|unclear|n a|not (?:mentioned|specified|stated|given)(?: in caption)?"
    r"|(?:i )?(?:dont|do not) know|(?:i )?cannot (?:answer|tell|be determined).*"
    r"|(?:.* )?caption (?:does not|doesnt) (?:say|mention|specify|state|give|provide|tell).*"
)
_OPENING = re.compile(r"^(?:it is|its|they are|this is|there is|there are) (?=\S)")
_CURRENCY = re.compile("[$€£¥]")
_YES_OR_NO = re.compile(r"\W*(yes|no)\s*[,.!;:\n]", re.IGNORECASE)
# Marks that change a meaning stay: those inside a number, a minus sign, and the + of "C++".
_PUNCTUATION = re.compile(r"(?!(?<=\d)[.:/](?=\d)|(?<!\w)[-.](?=\d)|[+#<>=])[^\w\s]|_")
_YEAR = re.compile(r"(?:1[5-9]|20)\d\d")
_LEAST_SIMILARITY = 0.5  # as ANLS is defined


def as_given(reply: str) -> str:
    return _LABEL.sub("", reply.strip()).strip("*` \n")


@reading
def answer(reply: str, _: Doc) -> str | None:
    """An answer that was cut off could have gone on."""
    return None if getattr(reply, "cut_off", False) else as_given(reply) or None


@reading
def grade(reply: str, _: Doc) -> str | None:
    return _GRADES.read(reply)


def normalised(text: str) -> str:
    """In lower case, without articles and punctuation, and with numbers in digits."""
    text = re.sub(r"['’]|(?<=\d),(?=\d{3}\b)", "", unicodedata.normalize("NFKC", text).casefold())
    for number in reversed([n for n in numerals(text) if n.is_word and n.value is not None]):
        text = f"{text[: number.start]}{number.value:.12g}{text[number.end :]}"
    words = _PUNCTUATION.sub(" ", text).split()
    # "A" may be the whole answer, or end one such as "vitamin A".
    kept = [word for word in words[:-1] if word not in ("a", "an", "the")] + words[-1:]
    return " ".join(kept) or text.strip()


def abstains(given: str, accepted: Sequence[str]) -> bool:
    text = normalised(given)
    return bool(_ABSTAINS.fullmatch(text)) and text not in map(normalised, accepted)


def number_in(truth: str) -> float | None:
    """The right answer as a number, if it is nothing else but for a currency or a percent sign."""
    bare = truth.strip().strip("$€£¥%° ").removesuffix(".")
    first = next(numerals(bare), None)
    return first.value if first and (first.start, first.end) == (0, len(bare)) else None


def mark(given: str, truth: str, question: str, *, tolerance: float, by_anls: bool) -> float:
    signs = [set(_CURRENCY.findall(text)) for text in (given, truth)]
    if all(signs) and signs[0] != signs[1]:
        return 0
    if normalised(truth) in ((said := normalised(given)), _OPENING.sub("", said)):
        return 1
    if (right := number_in(truth)) is not None:
        number = 0 if said in ("none", "nothing") else read_number(given, question)
        room = 0 if _YEAR.fullmatch(truth.strip()) else tolerance * abs(right)
        return int(number is not None and round(abs(number - right) - room, 12) <= 0)
    if normalised(truth) in ("yes", "no"):
        opening = _YES_OR_NO.match(given)
        return int(opening is not None and opening[1].lower() == normalised(truth))
    return anls(given, truth) if by_anls else 0


def anls(given: str, truth: str) -> float:
    pair = (" ".join(text.lower().split()) for text in (given, truth))
    similarity = Levenshtein.normalized_similarity(*pair)
    return similarity if similarity > _LEAST_SIMILARITY else 0
