"""Parses a reply that should be one of a few words, such as a verdict or a grade."""

import re
from collections.abc import Mapping

from tellback.utils.answers.cleaning import clean_reply

_LABEL = re.compile(r"\b(?:verdict|answer|grade|label)(?:\"?\s*:|\s+is\b:?)")
_NEGATION = re.compile(r"\b(?:not|no|never|neither|nor|nothing|cannot|partly|partially)\b|n't\b")
_SENTENCE_END = re.compile(r"[.!;\n]|\s[-–—]\s|:\s|\b(?:because|since)\b")


class VerdictParser:
    """The verdicts, each with the pattern of its spellings. A word that counts only `alone`, such
    as "yes", must open the reply, and gives way to any verdict in the same sentence."""

    def __init__(self, spellings: Mapping[str, str], alone: Mapping[str, str]) -> None:
        """Compiles each verdict's regexes: its spellings, and words that count only alone."""
        self._spellings = {
            name: re.compile(rf"(?:\b|(?=n't))(?:{words})\b") for name, words in spellings.items()
        }
        self._alone = {
            name: re.compile(rf"\W*(?:{words})\s*(?:$|[^\w\s])") for name, words in alone.items()
        }

    def read(self, reply: str) -> str | None:
        """Returns the reply's verdict, or None. One after a label like "Answer:" goes first."""
        text = clean_reply(reply).lower().replace("*", "")
        labels = list(_LABEL.finditer(text))
        if labels and (verdict := self._parse_verdict(text[labels[-1].end() :])):
            return verdict
        return self._parse_verdict(text)

    def _parse_verdict(self, text: str) -> str | None:
        """Returns the verdict that the first sentence is, or else that all sentences agree on."""
        sentences = [s for s in _SENTENCE_END.split(text) if s.strip()] or [""]
        first = sentences[0]
        is_doubted = re.match(r"\W*\w+\s*(?::\s*(?:no|false)\b|\?)", text)
        for name, pattern in self._spellings.items():
            if pattern.fullmatch(first.strip(" \"'`()[]{},")) and not is_doubted:
                return name
        opening = {name for name, pattern in self._alone.items() if pattern.match(first)}
        if opening and not self._find_verdicts(first):
            is_denied = len(first.split()) != 1 and _NEGATION.search(first.partition(",")[2])
            return None if is_denied else opening.pop()
        named = {name for sentence in sentences for name in self._find_verdicts(sentence)}
        return named.pop() if len(named) == 1 and not is_doubted else None

    def _find_verdicts(self, sentence: str) -> set[str | None]:
        """Returns a sentence's verdicts. If it is denied, two placeholders make it ambiguous."""
        rest, names = sentence, set[str | None]()
        for name, pattern in self._spellings.items():
            rest, count = pattern.subn(" ", rest)
            if count:
                names.add(name)
        # A "no" that opens the sentence answers the question, and denies nothing.
        is_denied = _NEGATION.search(re.sub(r"^\W*no\s*,", "", rest)) or "?" in sentence
        return {None, ""} if names and is_denied else names
