"""Which of the options that a clause names it also asserts."""

import re

from tellback.utils.answers.options import (
    MENTION,
)
from tellback.utils.answers.question import QuestionCues, has_a_direction
from tellback.utils.answers.statements import words

NOUN = r"(?:(?:the|an?|option|choice|letter|bars?|circles?|marks?) ){0,2}"
_DETAIL = r"(?: ?\([^()\ue000-\uf8ff]{0,60}\))?"
WRAPPING = r"[\"'()\[\]*]{0,4}"
_JOINED = words(
    rf"(?<={MENTION})(?:{_DETAIL}|(?: (?!or|but|not|than|is|over|then|to|vs)[a-z]{{2,9}}"
    rf"(?= and))?){WRAPPING}(?:,? and |, ?|; | ?& ?| ){NOUN}{WRAPPING}(?={MENTION})"
)
DISMISSES = words(
    r"n't\b|\b(?:not|no|never|nothing|neither|nor|cannot|without|except|than|instead of|unlike"
    r"|compared (?:to|with)|versus|vs|followed by|rul(?:es?|ing) out|eliminat\w+|exclud\w+)\b"
)
_DISMISSED = words(
    rf"{WRAPPING}{_DETAIL}(?: \w{{1,12}}){{0,3}}?(?:n't| not| cannot| wrong| incorrect| unlikely"
    r"| false"
    r"| fails?| ruled out| eliminated| excluded| (?:little|no) sense| a distractor| too(?= \w)"
    r"| absent)\b"
)
_BARE = words(
    rf"\W*?(?:(?:it(?:'s| is)|I think|probably) )?{NOUN}\W*?{MENTION}++(?: \w{{1,9}})?{_DETAIL}\W*"
)
_READS_OFF = words(rf"{MENTION}(?::| is| has| =)[a-z ]{{0,30}}\d")
_DESCRIBES = words(
    r"\b(?:labell?ed|(?:chart|graph|plot|image|figure) (?:shows|has|contains)|options are)\b"
)


def in_runs(masked: str) -> str:
    """Mentions that only commas and "and" separate are put side by side, to stay in one clause."""
    return _JOINED.sub("", masked)


def is_bare_mention(text: str) -> bool:
    return len(text) < 200 and bool(_BARE.fullmatch(text))


def compares_if_asked(question: QuestionCues, clause: str) -> bool:
    """ "A is 10" does not say which bar is the longest."""
    return not (has_a_direction(question.text) and _READS_OFF.search(clause)) or has_a_direction(
        clause
    )


def asserted_runs(clause: str) -> list[str]:
    """The mentions that a clause neither denies nor only compares with."""
    if _DESCRIBES.search(clause) and re.search(f"{MENTION}{{3}}", clause):
        return []
    denial = DISMISSES.search(clause)
    runs = re.finditer(f"{MENTION}+", clause[: denial.start() if denial else None])
    kept = [run[0] for run in runs if not _DISMISSED.match(clause, run.end())]
    if denial and (
        after := re.search(
            rf"(?:, |: |\bit(?:'s| is) ){NOUN}\W?({MENTION}+)\W*$", clause[denial.end() :][-60:]
        )
    ):
        kept.append(after[1])
    return kept
