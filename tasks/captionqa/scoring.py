"""The authors' reading of a reply, quirks included, and the score of one question."""

import re
from string import ascii_uppercase

_LONE_LETTER = re.compile(r"\b[A-Z]\b")
_LONE_NUMBER = re.compile(r"\b[1-9][0-9]?\b")
_ABSTENTION_BONUS = 0.05


def official_letter(reply: str, option_count: int) -> str | None:
    text = reply.strip()
    for marker in ("</think>", "Answer: ", "\n"):
        text = text.split(marker, 1)[-1]
    letters = ascii_uppercase[:option_count]
    if (letter := _LONE_LETTER.search(text.upper())) and letter.group() in letters:
        return letter.group()
    if (number := _LONE_NUMBER.search(text)) and int(number.group()) <= option_count:
        return letters[int(number.group()) - 1]
    return None


def question_score(*, correct: bool, abstained: bool, choice_count: int) -> float:
    """1 if correct, a little above chance for abstaining (1/K + 0.05), else 0."""
    return 1 / choice_count + _ABSTENTION_BONUS if abstained else float(correct)
