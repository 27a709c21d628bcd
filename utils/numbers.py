"""Read the one number that a reply gives as its answer. When in doubt the result is None."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from text_to_num import text2num

from tellback.utils.answers.cleaning import cleaned
from tellback.utils.answers.precedence import UNCLEAR, Claim, read_answer
from tellback.utils.answers.question import QuestionCues, has_a_direction
from tellback.utils.answers.statements import words

_CONTEXT = 48  # characters on each side of a number
_ROUGHLY = (
    r"(?:(?:approx(?:imately|\.)?|about|around|roughly|nearly|almost|close to|exactly|only|just"
    r"|likely|probably|also|still|then|therefore|thus|equal to|a total of) |[~≈\"'(\[]|[:=] ){0,4}"
)
_UNIT = r" ?(?:%|°|[a-z]{1,12}\b)?"
# A number after these words is not the answer.
_MERELY_NAMED = words(
    rf"(?:\b(?:than(?: or equal to)?|above|below|over|under|at (?:least|most)|exceed(?:s|ing)?"
    r"|(?<!adds )(?<!add )(?<!sum )(?<!sums )up to|out of|beyond|past|every|steps of|threshold"
    r"(?: of| is)?"
    r"|not(?: be)?|isn't|aren't|instead of|near(?:est)?(?= 10\b)|decimal places?)"
    rf"|[<>≤≥]=?) ?{_ROUGHLY}$"
    r"|(?:\b(?:the|these|those|both|first|last|other|next|top|bottom|remaining|each|its|per)"
    r"|. all) $"
)
_LABELS = words(
    r"(?:\b(?:panel|figure|fig\.|step|chart|graph|plot|image|bar|circle|group|category|item|row"
    r"|column|option|week|day|month|year|age|var|label|dataset|level|grade|class|version|no\.)"
    r"|#) ?$"
)
_DATED = words(
    r"\b(?:in|for|from|since|during|until|to|and|as of|(?-i:[A-Z][a-z]{2,8})) (?:19|20)\d\d\b"
    r"(?![.,]\d)"
)
_PRONOUN_ONE = words(
    r"(?:\b(?:which|this|(?<!is )that|no|any|an?|\w{2,12}(?:er|est)|(?:the|a) \w{1,12}) one\b)"
    r"|\bone (?:of(?! them\b)|another|that|who|with|can|could|would|must|might|should|by one"
    r"|decimal|side)\b"
)
_ALTERNATIVE = words(rf"[: ]|{_UNIT},? ?(?:-|to|or|or maybe|or possibly|/) ?{_ROUGHLY}")
_LISTED = words(rf"{_UNIT}[\"']?(?:,|,? and) ?{_ROUGHLY}")
_OPERATOR = r"(?:[+×÷^/]|\b(?:x|plus|minus|times|divided by|multiplied by)\b| - )"
_COMPUTED = words(rf"{_UNIT}[ )]{{0,3}}{_OPERATOR}[ (]{{0,3}}")
_SET_ASIDE = words(
    rf"{_UNIT} (?:or (?:more|less|fewer|higher|lower|greater|above|below)"
    r"|(?:is|was) (?:not the|wrong|incorrect)|decimal)\b"
)
_SPAN = words(r"\b(?:between|from|scale|(?:sum|product|average|mean|difference) of) \D{0,14}$")
_MARKS = words(
    r"(?: \w{1,12})? (?:bars|circles|dots|points|marks|segments|categories|shapes|colou?rs)\b"
)
_GAP = words(rf"{_UNIT} (?:more|less|\w{{2,8}}er) than\b")
_A_SINGLE = words(r"\ba single\b|^(?:only |just )?one of the(?= \w+ (?:is|has))")
_COUNTING = words(r"[=:]|\b(?:number|count|total|there|see|found|leaves|so|only)\b")
_THINGS = words(r" [a-z]{2}")
_ALSO = words(rf"\b(?:and|or) {_ROUGHLY}$")
_ALSO_BETWEEN = re.compile(r",\s|\band\b")
_EQUALS = re.compile(r"[=≈] ?\W?$")
_STATED = words(
    rf"(?:\b(?:is|are|was|were|be|equals?|get|gives?|totals?|to|at|reads?)|[:=≈]) ?{_ROUGHLY}$"
)
_HAD = words(
    rf"(?:^|\b(?:has|have|had|shows?|contains?|see|count|by|(?:value|total) of) ){_ROUGHLY}$"
)
_NOT_ANY = words(
    r"^none\W*$|^(?:\w+, )?(?:none of|no(?: [a-z]+){1,3} (?:is|are|has|have))\b"
    r"|\b(?:there (?:is|are|were) (?:no|none)|do(?:n't| not) see any)\b(?! way| other| more)"
)
_AROUND_A_BARE_NUMBER = words(rf"\W*+{_ROUGHLY}0(?: ?[^\s\d]{{1,14}})?(?: \([^()]{{0,60}}\))?\W*+")

_SCALES = {"thousand": 1e3, "million": 1e6, "billion": 1e9}
_WORD = (
    r"(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|hundred|thousand"
    r"|(?:thir|four|fif|six|seven|eigh|nine)teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
    r"|million|billion)\b"
)
_NUMERAL = re.compile(
    r"(?P<minus>\b(?:minus|negative) (?<![\d)] minus )|(?<![\w)%])(?<![\d)%] )-)?(?:"
    r"(?<![\w.])(?<![A-Za-z]-)(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})++(?![0-9])|[0-9]++|(?=\.[0-9]))"
    r"(?:\.[0-9]++)?+(?:e[+-]?[0-9]++)?+)(?!st\b|nd\b|rd\b|th\b|[kMB]\b|-[A-Za-z])"
    r"(?:(?: (?P<top>[0-9]{1,2}))?/(?P<bottom>[1-9][0-9]{0,8})\b(?!\.[0-9]))?"
    rf"(?: (?P<scale>{'|'.join(_SCALES)})\b)?"
    rf"|\b(?P<words>{_WORD}(?:(?:[ -]|(?:(?<=hundred)|(?<=thousand)) and | point ){_WORD}){{0,9}})"
    r"(?![ -](?:half|halves|thirds?|quarters?|fourths?|fifths?)\b)"
    r")(?P<half> and (?:a|one) half\b)?",
    re.IGNORECASE | re.ASCII,
)


@dataclass(frozen=True)
class Numeral:
    start: int
    end: int
    value: float | None  # None for words that are no one number, such as "five-six"
    is_word: bool


def read_number(reply: str, question: str = "") -> float | None:
    """With the `question`, a number that only repeats it is not taken for the answer."""
    return read_answer(_Number(QuestionCues(question)), cleaned(reply))


@dataclass(frozen=True)
class _Number:
    """The kind of answer that is one number."""

    question: QuestionCues

    @cached_property
    def _asked(self) -> set[float | None]:
        return {number.value for number in numerals(self.question.text)}

    def is_bare(self, text: str) -> bool:
        first = next(numerals(text), None) if len(text) < 200 else None
        return first is not None and bool(
            _AROUND_A_BARE_NUMBER.fullmatch(f"{text[: first.start]}0{text[first.end :]}")
        )

    def suits(self, clause: str, value: float, *, is_alone: bool) -> bool:
        question = self.question
        if not question.words or question.asks_for_a_label:
            return True
        after = [clause[n.end : n.end + _CONTEXT] for n in numerals(clause) if n.value == value]
        if not question.asks_for_a_gap and after and all(map(_GAP.match, after)):
            return False
        if question.counts:
            is_a_count = _COUNTING.search(clause) or not after or any(map(_THINGS.match, after))
            is_whole = value.is_integer() and not any(text.startswith("%") for text in after)
            return is_alone or (is_whole and bool(is_a_count))
        describes_the_chart = any(map(_MARKS.match, after)) and not has_a_direction(clause)
        return "numb" in question.words or not describes_the_chart

    def claim(self, clause: str) -> Claim[float]:
        clause = _A_SINGLE.sub("one", clause)
        runs = [run for run in _runs(clause) if self._may_answer(clause, run)]
        runs = [run for run in runs if not _in_brackets(clause, run)] or runs
        if not runs:
            return 0.0 if self.question.counts and _NOT_ANY.search(clause) else None
        values = {run[0].value if len(run) == 1 else None for run in _most_stressed(clause, runs)}
        value = values.pop()
        return UNCLEAR if values or value is None else value

    def _may_answer(self, clause: str, run: list[Numeral]) -> bool:
        first, last = run[0], run[-1]
        before, after = _before(clause, first), clause[last.end : last.end + _CONTEXT]
        if _MERELY_NAMED.search(before) or _SET_ASIDE.match(after):
            return False
        is_quoted = first.is_word and before.endswith('"') and not _STATED.search(before)
        if is_quoted or (after.startswith(") ") and not _in_brackets(clause, run)):  # a list's "1)"
            return False
        if len(run) > 1 and (_SPAN.search(before) or _COMPUTED.match(clause, first.end)):
            return False
        if _is_a_label(clause, first) and not self.question.asks_for_a_label:
            return False
        is_stressed = bool(_STATED.search(before) or _HAD.search(before))
        if first.is_word and first.value == 1 and len(run) == 1:
            is_pronoun = _PRONOUN_ONE.search(clause[max(0, first.start - 20) : last.end + 12])
            is_an_article = before.endswith("of ") and _THINGS.match(after)
            return not (is_pronoun or is_an_article) and (is_stressed or self.question.counts)
        if all(number.value in self._asked for number in run):
            return is_stressed and not self._echoes(clause, first)
        return True

    def _echoes(self, clause: str, number: Numeral) -> bool:
        """Whether the question has this number after the same word."""
        word = re.findall(r"\w+\W*$", clause[max(0, number.start - 20) : number.start])
        phrase = "".join([*word, clause[number.start : number.end]]).replace(" ", "").lower()
        is_verb = bool(word) and word[0].strip() in ("is", "are")
        return bool(word) and not is_verb and phrase in self.question.text.replace(" ", "").lower()


def _most_stressed(clause: str, runs: list[list[Numeral]]) -> list[list[Numeral]]:
    """Prefer the result of an equation, then a number after "is", then one after "has"."""
    if labels := [run for run in runs if _is_a_label(clause, run[0])]:
        return labels
    if len(runs) == 2 and len(runs[1]) > 1 and _before(clause, runs[1][0]).endswith(": "):
        return runs[:1]  # "3 bars: 10, 20 and 30"
    results, stated, had, added = (
        [run for run in runs if pattern.search(_before(clause, run[0]))]
        for pattern in (_EQUALS, _STATED, _HAD, _ALSO)
    )
    if results and not _ALSO_BETWEEN.search(clause, results[0][0].end, results[-1][0].start):
        return results[-1:] + [run for run in stated if run[0].start > results[-1][0].start]
    return (stated or had or runs) + added


def _is_a_label(clause: str, number: Numeral) -> bool:
    dated = _DATED.search(clause[max(0, number.start - 10) : number.end + 2])
    return bool(
        _LABELS.search(_before(clause, number)) or (dated and number.end - number.start == 4)
    )


def _before(clause: str, number: Numeral) -> str:
    return clause[max(0, number.start - _CONTEXT) : number.start]


def _in_brackets(clause: str, run: list[Numeral]) -> bool:
    before = _before(clause, run[0])
    return before.rfind("(") > before.rfind(")")


def _runs(clause: str) -> list[list[Numeral]]:
    """Numbers that belong together, as a range, a list or a sum does."""
    runs: list[list[Numeral]] = []
    for number in numerals(clause):
        gap = clause[runs[-1][-1].end : number.start] if runs else "?"
        ends_a_span = runs and len(runs[-1]) == 2 and "between" in _before(clause, runs[-1][0])
        if (
            len(gap) < _CONTEXT
            and not ends_a_span
            and any(p.fullmatch(gap) for p in (_ALTERNATIVE, _LISTED, _COMPUTED))
        ):
            runs[-1].append(number)
        else:
            runs.append([number])
    return runs


def numerals(text: str) -> Iterator[Numeral]:
    for match in _NUMERAL.finditer(text):
        value = _in_words(match["words"].lower()) if match["words"] else _in_digits(match)
        if value is not None:
            value = (value + 0.5 * bool(match["half"])) * (-1 if match["minus"] else 1)
        finite = value + 0.0 if value is not None and math.isfinite(value) else None
        yield Numeral(*match.span(), finite, bool(match["words"]))


def _in_digits(match: re.Match[str]) -> float | None:
    value = float(match["digits"].replace(",", ""))
    if match["top"]:
        value += int(match["top"]) / int(match["bottom"])
    elif match["bottom"]:
        value /= int(match["bottom"])
    return None if match["scale"] else value  # "3 million" may be 3, on an axis in millions


def _in_words(spelt: str) -> float | None:
    whole, _, decimals = spelt.partition(" point ")
    try:
        places = [text2num(word, "en") for word in re.split("[ -]", decimals) if word]
        if whole.startswith(("zero ", "zero-")) or (len(places) > 1 and max(places) > 9):
            return None
        return float(f"{text2num(whole, 'en')}.{''.join(map(str, places))}")
    except ValueError:
        return None
