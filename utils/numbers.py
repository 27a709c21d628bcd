"""Parses the one number that a reply gives as its answer. When in doubt the result is None."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from text_to_num import text2num

from tellback.utils.answers.cleaning import clean_reply
from tellback.utils.answers.precedence import UNCLEAR, Claim, select_answer
from tellback.utils.answers.question import QuestionCues, has_comparative
from tellback.utils.answers.statements import regex

_CONTEXT = 48  # characters on each side of a number
_ROUGHLY = (
    r"(?:(?:approx(?:imately|\.)?|about|around|roughly|nearly|almost|close to|exactly|only|just"
    r"|likely|probably|also|still|then|therefore|thus|equal to|a total of) |[~≈\"'(\[]|[:=] ){0,4}"
)
_UNIT = r" ?(?:%|°|[a-z]{1,12}\b)?"
# A number after these words is not the answer.
_BEFORE_A_NON_ANSWER = regex(
    rf"(?:\b(?:than(?: or equal to)?|above|below|over|under|at (?:least|most)|exceed(?:s|ing)?"
    r"|(?<!adds )(?<!add )(?<!sum )(?<!sums )up to|out of|beyond|past|every|steps of|threshold"
    r"(?: of| is)?"
    r"|not(?: be)?|isn't|aren't|instead of|near(?:est)?(?= 10\b)|decimal places?)"
    rf"|[<>≤≥]=?) ?{_ROUGHLY}$"
    r"|(?:\b(?:the|these|those|both|first|last|other|next|top|bottom|remaining|each|its|per)"
    r"|. all) $"
)
_LABELS = regex(
    r"(?:\b(?:panel|figure|fig\.|step|chart|graph|plot|image|bar|circle|group|category|item|row"
    r"|column|option|week|day|month|year|age|var|label|dataset|level|grade|class|version|no\.)"
    r"|#) ?$"
)
_DATED = regex(
    r"\b(?:in|for|from|since|during|until|to|and|as of|(?-i:[A-Z][a-z]{2,8})) (?:19|20)\d\d\b"
    r"(?![.,]\d)"
)
_PRONOUN_ONE = regex(
    r"(?:\b(?:which|this|(?<!is )that|no|any|an?|\w{2,12}(?:er|est)|(?:the|a) \w{1,12}) one\b)"
    r"|\bone (?:of(?! them\b)|another|that|who|with|can|could|would|must|might|should|by one"
    r"|decimal|side)\b"
)
_ALTERNATIVE = regex(rf"[: ]|{_UNIT},? ?(?:-|to|or|or maybe|or possibly|/) ?{_ROUGHLY}")
_LISTED = regex(rf"{_UNIT}[\"']?(?:,|,? and) ?{_ROUGHLY}")
_OPERATOR = r"(?:[+×÷^/]|\b(?:x|plus|minus|times|divided by|multiplied by)\b| - )"
_COMPUTED = regex(rf"{_UNIT}[ )]{{0,3}}{_OPERATOR}[ (]{{0,3}}")
_AFTER_A_NON_ANSWER = regex(
    rf"{_UNIT} (?:or (?:more|less|fewer|higher|lower|greater|above|below)"
    r"|(?:is|was) (?:not the|wrong|incorrect)|decimal)\b"
)
_SPAN = regex(r"\b(?:between|from|scale|(?:sum|product|average|mean|difference) of) \D{0,14}$")
_MARKS = regex(
    r"(?: \w{1,12})? (?:bars|circles|dots|points|marks|segments|categories|shapes|colou?rs)\b"
)
_GAP = regex(rf"{_UNIT} (?:more|less|\w{{2,8}}er) than\b")
_A_SINGLE = regex(r"\ba single\b|^(?:only |just )?one of the(?= \w+ (?:is|has))")
_COUNTING = regex(r"[=:]|\b(?:number|count|total|there|see|found|leaves|so|only)\b")
_THINGS = regex(r" [a-z]{2}")
_ALSO = regex(rf"\b(?:and|or) {_ROUGHLY}$")
_ALSO_BETWEEN = re.compile(r",\s|\band\b")
_EQUALS = re.compile(r"[=≈] ?\W?$")
_STATED = regex(
    rf"(?:\b(?:is|are|was|were|be|equals?|get|gives?|totals?|to|at|reads?)|[:=≈]) ?{_ROUGHLY}$"
)
_HAD = regex(
    rf"(?:^|\b(?:has|have|had|shows?|contains?|see|count|by|(?:value|total) of) ){_ROUGHLY}$"
)
_NOT_ANY = regex(
    r"^none\W*$|^(?:\w+, )?(?:none of|no(?: [a-z]+){1,3} (?:is|are|has|have))\b"
    r"|\b(?:there (?:is|are|were) (?:no|none)|do(?:n't| not) see any)\b(?! way| other| more)"
)
_AROUND_A_BARE_NUMBER = regex(rf"\W*+{_ROUGHLY}0(?: ?[^\s\d]{{1,14}})?(?: \([^()]{{0,60}}\))?\W*+")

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
    """Returns the number that a reply answers with, ignoring those that only echo `question`."""
    return select_answer(_NumberParser(QuestionCues(question)), clean_reply(reply))


@dataclass(frozen=True)
class _NumberParser:
    """The `AnswerParser` for a single number."""

    question: QuestionCues

    @cached_property
    def _question_values(self) -> set[float | None]:
        """The numbers that appear in the question."""
        return {number.value for number in find_numerals(self.question.text)}

    def is_bare(self, text: str) -> bool:
        """Returns whether the text is one number and almost nothing else."""
        first = next(find_numerals(text), None) if len(text) < 200 else None
        return first is not None and bool(
            _AROUND_A_BARE_NUMBER.fullmatch(f"{text[: first.start]}0{text[first.end :]}")
        )

    def is_plausible(self, clause: str, value: float, *, is_alone: bool) -> bool:
        """Returns whether the number is of the kind asked for, such as a whole count."""
        question = self.question
        if not question.words or question.asks_for_label:
            return True
        after = [
            clause[n.end : n.end + _CONTEXT] for n in find_numerals(clause) if n.value == value
        ]
        if not question.asks_for_difference and after and all(map(_GAP.match, after)):
            return False
        if question.asks_for_count:
            is_a_count = _COUNTING.search(clause) or not after or any(map(_THINGS.match, after))
            is_whole = value.is_integer() and not any(text.startswith("%") for text in after)
            return is_alone or (is_whole and bool(is_a_count))
        describes_the_chart = any(map(_MARKS.match, after)) and not has_comparative(clause)
        return "numb" in question.words or not describes_the_chart

    def parse_clause(self, clause: str) -> Claim[float]:
        """Returns the number that a clause answers with, UNCLEAR if several, or None."""
        clause = _A_SINGLE.sub("one", clause)
        runs = [run for run in _group_numbers(clause) if self._could_be_answer(clause, run)]
        runs = [run for run in runs if not _is_in_brackets(clause, run)] or runs
        if not runs:
            return 0.0 if self.question.asks_for_count and _NOT_ANY.search(clause) else None
        likeliest = _pick_likeliest_runs(clause, runs)
        values = {run[0].value if len(run) == 1 else None for run in likeliest}
        value = values.pop()
        return UNCLEAR if values or value is None else value

    def _could_be_answer(self, clause: str, run: list[Numeral]) -> bool:
        """Returns False for numbers that are a label, a bound, operands or the question's own."""
        first, last = run[0], run[-1]
        before, after = _get_text_before(clause, first), clause[last.end : last.end + _CONTEXT]
        if _BEFORE_A_NON_ANSWER.search(before) or _AFTER_A_NON_ANSWER.match(after):
            return False
        is_quoted = first.is_word and before.endswith('"') and not _STATED.search(before)
        is_list_number = after.startswith(") ") and not _is_in_brackets(clause, run)
        if is_quoted or is_list_number:
            return False
        if len(run) > 1 and (_SPAN.search(before) or _COMPUTED.match(clause, first.end)):
            return False
        if _is_label(clause, first) and not self.question.asks_for_label:
            return False
        is_stressed = bool(_STATED.search(before) or _HAD.search(before))
        if first.is_word and first.value == 1 and len(run) == 1:
            is_pronoun = _PRONOUN_ONE.search(clause[max(0, first.start - 20) : last.end + 12])
            is_an_article = before.endswith("of ") and _THINGS.match(after)
            is_expected = is_stressed or self.question.asks_for_count
            return is_expected and not (is_pronoun or is_an_article)
        if all(number.value in self._question_values for number in run):
            return is_stressed and not self._echoes_question(clause, first)
        return True

    def _echoes_question(self, clause: str, number: Numeral) -> bool:
        """Returns whether the question has this number after the same word."""
        word = re.findall(r"\w+\W*$", clause[max(0, number.start - 20) : number.start])
        phrase = "".join([*word, clause[number.start : number.end]]).replace(" ", "").lower()
        is_verb = bool(word) and word[0].strip() in ("is", "are")
        return bool(word) and not is_verb and phrase in self.question.text.replace(" ", "").lower()


def _pick_likeliest_runs(clause: str, runs: list[list[Numeral]]) -> list[list[Numeral]]:
    """Picks among runs of numbers: an equation's result first, then one after "is", then "has"."""
    if labels := [run for run in runs if _is_label(clause, run[0])]:
        return labels
    if len(runs) == 2 and len(runs[1]) > 1 and _get_text_before(clause, runs[1][0]).endswith(": "):
        return runs[:1]  # "3 bars: 10, 20 and 30"
    results, stated, had, added = (
        [run for run in runs if pattern.search(_get_text_before(clause, run[0]))]
        for pattern in (_EQUALS, _STATED, _HAD, _ALSO)
    )
    if results and not _ALSO_BETWEEN.search(clause, results[0][0].end, results[-1][0].start):
        return results[-1:] + [run for run in stated if run[0].start > results[-1][0].start]
    return (stated or had or runs) + added


def _is_label(clause: str, number: Numeral) -> bool:
    """Returns whether a number names something, as in "panel 3" or "in 2019"."""
    dated = _DATED.search(clause[max(0, number.start - 10) : number.end + 2])
    is_year = dated and number.end - number.start == 4
    return bool(is_year or _LABELS.search(_get_text_before(clause, number)))


def _get_text_before(clause: str, number: Numeral) -> str:
    return clause[max(0, number.start - _CONTEXT) : number.start]


def _is_in_brackets(clause: str, run: list[Numeral]) -> bool:
    before = _get_text_before(clause, run[0])
    return before.rfind("(") > before.rfind(")")


def _group_numbers(clause: str) -> list[list[Numeral]]:
    """Groups a clause's numbers into runs that belong together: a range, a list or a sum."""
    runs: list[list[Numeral]] = []
    for number in find_numerals(clause):
        gap = clause[runs[-1][-1].end : number.start] if runs else "?"
        follows_pair = runs and len(runs[-1]) == 2
        ends_a_span = follows_pair and "between" in _get_text_before(clause, runs[-1][0])
        is_near = len(gap) < _CONTEXT and not ends_a_span
        if is_near and any(p.fullmatch(gap) for p in (_ALTERNATIVE, _LISTED, _COMPUTED)):
            runs[-1].append(number)
        else:
            runs.append([number])
    return runs


def find_numerals(text: str) -> Iterator[Numeral]:
    """Yields every number in the text, whether in digits or in English words."""
    for match in _NUMERAL.finditer(text):
        phrase = match["words"]
        value = _parse_number_words(phrase.lower()) if phrase else _parse_digits(match)
        if value is not None:
            value += 0.5 if match["half"] else 0
            value = -value if match["minus"] else value
        finite = value + 0.0 if value is not None and math.isfinite(value) else None
        yield Numeral(*match.span(), finite, bool(match["words"]))


def _parse_digits(match: re.Match[str]) -> float | None:
    """Returns the value of matched digits or a fraction, or None if a scale word follows."""
    value = float(match["digits"].replace(",", ""))
    if match["top"]:
        value += int(match["top"]) / int(match["bottom"])
    elif match["bottom"]:
        value /= int(match["bottom"])
    return None if match["scale"] else value  # "3 million" may be 3, on an axis in millions


def _parse_number_words(phrase: str) -> float | None:
    whole, _, decimals = phrase.partition(" point ")
    try:
        places = [text2num(word, "en") for word in re.split("[ -]", decimals) if word]
        if whole.startswith(("zero ", "zero-")) or (len(places) > 1 and max(places) > 9):
            return None
        return float(f"{text2num(whole, 'en')}.{''.join(map(str, places))}")
    except ValueError:
        return None
