"""Counts, truncates and quotes the words of a caption."""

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
_PROMPT_SYNTAX = re.compile(r"[\x85\u2028\u2029]|<(?=[^\s\d])|\[(?=/?[A-Z_]{3,}\])")
_LOOP = re.compile(r"(?<!\S)(\S.{0,200}?\s+)\1{4,}", re.DOTALL)


def count_words(text: str) -> int:
    return len(text.split() if text.isascii() else _WORD.findall(text))


def find_distinct_words(text: str) -> set[str]:
    """Returns the set of a text's words, ignoring case and punctuation."""
    return set(_WORD.findall(re.sub(r"[^\w\s]", " ", text.casefold())))


def truncate_to_words(text: str, count: int) -> str:
    """Returns the first `count` words. A shorter text is unchanged, so its replies stay cached."""
    if count_words(text) <= count:
        return text
    return text[: last(islice(_WORD.finditer(text), count)).end()]


def collapse_repetitions(text: str) -> str:
    """Reduces a phrase that repeats five times or more in a row to two occurrences."""
    return _LOOP.sub(r"\1\1", text)


def quote_for_prompt(text: str) -> str:
    """Returns the text as a one-line JSON string, with special tokens escaped."""
    as_json = json.dumps(text, ensure_ascii=False)
    return _PROMPT_SYNTAX.sub(lambda match: f"\\u{ord(match[0]):04x}", as_json)
