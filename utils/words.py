"""A caption as text: its words, and how it stands in a prompt."""

import json
import re
from itertools import islice

from more_itertools import last

# How spreadsheets and data frames spell a missing value.
NULL_WORDS = {
    *("none", "nan", "null", "n/a", "na", "<na>", "nat"),
    *("#n/a", "#value!", "#name?", "#ref!"),
}
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}][^\w\s]*|[^\s{_UNSPACED}]+")
# Line breaks that JSON leaves as they are, and the starts of tokens such as </s> and [INST].
_ACTS_ON_A_PROMPT = re.compile(r"[\x85\u2028\u2029]|<(?=[^\s\d])|\[(?=/?[A-Z_]{3,}\])")
_LOOP = re.compile(r"(?<!\S)(\S.{0,200}?\s+)\1{4,}", re.DOTALL)


def word_count(text: str) -> int:
    return len(text.split() if text.isascii() else _WORD.findall(text))


def vocabulary(text: str) -> set[str]:
    """Its different words, whatever their case and punctuation."""
    return set(_WORD.findall(re.sub(r"[^\w\s]", " ", text.casefold())))


def first_words(text: str, count: int) -> str:
    """A text that is short enough stays exactly as it is, so its replies can be reused."""
    if word_count(text) <= count:
        return text
    return text[: last(islice(_WORD.finditer(text), count)).end()]


def without_loops(text: str) -> str:
    """Words that stand five times or more in a row are kept only twice."""
    return _LOOP.sub(r"\1\1", text)


def quoted(text: str) -> str:
    """The text as a JSON string on one line, in which nothing can pass for a part of the prompt."""
    spelt = json.dumps(text, ensure_ascii=False)
    return _ACTS_ON_A_PROMPT.sub(lambda found: f"\\u{ord(found[0]):04x}", spelt)
