"""The authors' parser for a reply, quirks included."""

import re
from string import ascii_uppercase

_LONE_LETTER = re.compile(r"\b[A-Z]\b")
_LONE_NUMBER = re.compile(r"\b[1-9][0-9]?\b")


def parse_official_letter(reply: str, option_count: int) -> str | None:
    """Returns the letter that the authors' script reads from a reply, if any."""
    text = reply.strip()
    for marker in ("</think>", "Answer: ", "\n"):
        text = text.split(marker, 1)[-1]
    letters = ascii_uppercase[:option_count]
    if (letter := _LONE_LETTER.search(text.upper())) and letter.group() in letters:
        return letter.group()
    if (number := _LONE_NUMBER.search(text)) and int(number.group()) <= option_count:
        return letters[int(number.group()) - 1]
    return None
