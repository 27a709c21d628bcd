"""Read the option, or the options, that a reply picks. When in doubt the result is None."""

from collections.abc import Sequence

from tellback.utils.answers.choice import Choice
from tellback.utils.answers.cleaning import cleaned
from tellback.utils.answers.members import Members, bare_list
from tellback.utils.answers.mentions import (
    in_runs,
)
from tellback.utils.answers.options import (
    Offer,
)
from tellback.utils.answers.precedence import read_answer
from tellback.utils.answers.question import QuestionCues


def read_choice(
    reply: str, options: Sequence[str], *, lettered: bool = True, question: str = ""
) -> int | None:
    """The index of the one option that a reply picks.

    With `lettered`, options were shown as A, B, C…. Otherwise a letter only names an option
    whose own text is that letter.
    """
    asked, text = QuestionCues(question), cleaned(reply)
    offer = Offer(options, asked, lettered=lettered)
    if (whole := offer.whole(text)) is not None:
        return whole
    return read_answer(Choice(offer, asked), in_runs(offer.masked(text)))


def read_set(reply: str, options: Sequence[str], question: str = "") -> list[str] | None:
    """The options that a reply lists, lower-cased and sorted. Foreign entries are kept."""
    asked, text = QuestionCues(question), cleaned(reply)
    offer = Offer(options, asked, lettered=False)
    if text.endswith((" and", " or")):  # it was cut off
        return None
    if (listed := bare_list(text, offer)) is not None:
        return listed
    members = Members(offer, asked)
    picked = read_answer(members, gathered := members.gathered(text))
    if picked is None or not members.afterthoughts(gathered) <= picked:
        return None
    return sorted({options[i].strip().lower() for i in picked})
