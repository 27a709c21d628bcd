"""Read a reply that should be one word of a few, such as a verdict or a grade."""

import re
from collections.abc import Mapping

from tellback.utils.answers.cleaning import cleaned

_LABEL = re.compile(r"\b(?:verdict|answer|grade|label)(?:\"?\s*:|\s+is\b:?)")
_NEGATION = re.compile(r"\b(?:not|no|never|neither|nor|nothing|cannot|partly|partially)\b|n't\b")
_SENTENCE_END = re.compile(r"[.!;\n]|\s[-–—]\s|:\s|\b(?:because|since)\b")


class Vocabulary:
    """The verdicts, each with the pattern of its spellings. A word that counts only `alone`, such
    as "yes", must open the reply, and gives way to any verdict in the same sentence."""

    def __init__(self, spellings: Mapping[str, str], alone: Mapping[str, str]) -> None:
        self._spellings = {
            name: re.compile(rf"(?:\b|(?=n't))(?:{words})\b") for name, words in spellings.items()
        }
        self._alone = {
            name: re.compile(rf"\W*(?:{words})\s*(?:$|[^\w\s])") for name, words in alone.items()
        }

    def read(self, reply: str) -> str | None:
        """A verdict under a label such as "Answer:" goes first. Otherwise the first sentence
        decides if it is just the verdict, and else all the sentences must agree."""
        text = cleaned(reply).lower().replace("*", "")
        if (labels := list(_LABEL.finditer(text))) and (
            found := self._in(text[labels[-1].end() :])
        ):
            return found
        return self._in(text)

    def _in(self, text: str) -> str | None:
        first, *_ = sentences = [s for s in _SENTENCE_END.split(text) if s.strip()] or [""]
        is_doubted = re.match(r"\W*\w+\s*(?::\s*(?:no|false)\b|\?)", text)
        for name, pattern in self._spellings.items():
            if pattern.fullmatch(first.strip(" \"'`()[]{},")) and not is_doubted:
                return name
        opening = {name for name, pattern in self._alone.items() if pattern.match(first)}
        if opening and not self._named(first):
            is_bare = len(first.split()) == 1
            return (
                opening.pop() if is_bare or not _NEGATION.search(first.partition(",")[2]) else None
            )
        named = {name for sentence in sentences for name in self._named(sentence)}
        return named.pop() if len(named) == 1 and not is_doubted else None

    def _named(self, sentence: str) -> set[str | None]:
        """None stands for a verdict that is denied or asked about, which leaves the others open."""
        rest, names = sentence, set[str | None]()
        for name, pattern in self._spellings.items():
            rest, count = pattern.subn(" ", rest)
            names |= {name} if count else set()
        # A "no" that opens the sentence answers the question, and denies nothing.
        is_denied = _NEGATION.search(re.sub(r"^\W*no\s*,", "", rest)) or "?" in sentence
        return {None, ""} if names and is_denied else names
