"""Parses a verdict on one claim, and a list of claims. A doubtful reply is unparsed."""

import re
from contextlib import suppress
from functools import lru_cache

from more_itertools import unique_everseen
from pydantic import TypeAdapter, ValidationError

from tellback.tasks.definition import reading
from tellback.tasks.documents import Doc
from tellback.utils.answers.verdicts import VerdictParser
from tellback.utils.words import count_words, find_distinct_words

SUPPORTED, CONTRADICTED, UNMENTIONED = "supported", "contradicted", "unmentioned"
DENIED = "not supported"  # without saying which of the other two verdicts holds
# The token limit may end a word early. "No" could mean either of the last two, so it is neither.
_WORDS = {
    SUPPORTED: r"supported|supports?|entail(?:ed|ment|s)",
    CONTRADICTED: r"contrad\w*",
    UNMENTIONED: r"unment\w*|(?:not|n't)(?: explicitly)?[ _-]mention(?:ed)?|neutral",
}
_TRUTH_VALUES = {SUPPORTED: "true", CONTRADICTED: "false", UNMENTIONED: "unknown"}
_STATEMENT_VERDICTS = VerdictParser(_WORDS, alone={SUPPORTED: "yes"})
_QUESTION_VERDICTS = VerdictParser(
    {name: f"{word}|{_WORDS[name]}" for name, word in _TRUTH_VALUES.items()},
    alone={SUPPORTED: "yes"},
)
_CHECKER_VERDICTS = VerdictParser(
    {
        SUPPORTED: r"true|supported",
        CONTRADICTED: r"false|contrad\w*",
        UNMENTIONED: r"unclear|unment\w*|cannot (?:be seen|tell)",
    },
    alone={SUPPORTED: "yes", CONTRADICTED: "no"},
)
_DENIAL = re.compile(r"\W*(?:no|false|unsupported|not[ _-]supported)[ ]*(?:$|[^\w ])", re.I)
_BULLET = re.compile(r"(?:[-*+•–]|\(?\d{1,3}[.)]|claim ?\d{0,3}:)(?:\s+|$)", re.IGNORECASE)
_NO_CLAIM = re.compile(
    r"\W*(?:none|(?:(?:the|this) caption|there|it)\b.{0,20}\b(?:no|any) claims?\b.*|no claims?)\W*",
    re.IGNORECASE,
)
_REMARK = re.compile(
    r".*:\**|\W*(?:note:|let me know|i hope|(?:here|these) are (?:all )?the claims).*",
    re.IGNORECASE,
)
# A sentence of only these words, such as "This is a picture.", would be supported by any reference.
_EMPTY_WORDS = find_distinct_words(
    "a an the this that it its s there here is are be has have can of in on with and some "
    "i we you none show shows shown showing depict depicts depicted contain contains see seen "
    "visible present picture image photo photograph video clip frame frames scene view content "
    "something thing things object objects item items detail details element elements "
    "several various many multiple different color colors colour colours shapes"
)
_JSON_LIST = TypeAdapter(list[str])
_SPARE_LINES = 3
_LOOP_LINES, _LOOP_CHARACTERS = 5, 200  # repeated at the end of a list


@reading
def parse_verdict(reply: str, _: Doc) -> str | None:
    """Parses a reply as supported, contradicted or unmentioned, or returns None."""
    return _STATEMENT_VERDICTS.read(reply)


@reading
def parse_checker_verdict(reply: str, _: Doc) -> str | None:
    """Parses the verdict of the vision model that checked a claim against the image or clip."""
    return _CHECKER_VERDICTS.read(reply)


@reading
def parse_verdict_or_denial(reply: str, doc: Doc) -> str | None:
    """Parses a verdict on a claim. A bare "no" that names no verdict gives `DENIED`."""
    words = _QUESTION_VERDICTS if doc.get("is_question") else _STATEMENT_VERDICTS
    return words.read(reply) or (DENIED if is_bare_denial(reply) else None)


def read_truth_value(reply: str) -> str | None:
    """Returns the verdict for a reply that is just "true", "false" or "unknown"."""
    word = reply.strip(" .\n").lower()
    return next((name for name in _TRUTH_VALUES if _TRUTH_VALUES[name] == word), None)


def is_bare_denial(reply: str) -> bool:
    """Returns whether a reply is such as "no", which may mean contradicted or unmentioned."""
    return bool(_DENIAL.match(reply)) and _STATEMENT_VERDICTS.read(reply) is None


@lru_cache(maxsize=256)
def _split_list(reply: str) -> tuple[str, ...]:
    """Returns a list's entries without bullets or numbers. If most lines have one, the other lines
    are the reader's remarks, and are dropped. Only a line feed ends an entry."""
    lines = [line.strip() for line in reply.split("\n") if not line.lstrip().startswith("```")]
    with suppress(ValidationError):
        lines = _JSON_LIST.validate_json("\n".join(lines))
    lines = [line for line in lines if any(map(str.isalnum, line))]
    stripped = [line[bullet.end() :] if (bullet := _BULLET.match(line)) else None for line in lines]
    if 2 * stripped.count(None) > len(lines):
        stripped = [text or line for text, line in zip(stripped, lines, strict=True)]
    return tuple(" ".join(line.split()) for line in stripped if line)


def parse_claims(reply: str) -> list[str]:
    """Returns each claim once, without headings, remarks and what is true of any picture."""
    claims = [line for line in _split_list(reply) if not _REMARK.fullmatch(line)]
    claims = [claim for claim in claims if not find_distinct_words(claim) <= _EMPTY_WORDS]
    claims = list(unique_everseen(claims, lambda claim: claim.casefold().rstrip(".")))
    return [] if len(claims) == 1 and _NO_CLAIM.fullmatch(claims[0]) else claims


@reading
def parse_finished_list(reply: str, _: Doc) -> str | None:
    """Returns the text of a list of claims, or None if the reply was cut off."""
    return None if getattr(reply, "cut_off", False) else reply.strip()


def is_runaway_list(reply: str, doc: Doc) -> bool:
    """Returns whether a list was cut off in a loop, or has more lines than its caption has
    words."""
    lines = _split_list(reply)
    earlier, last = lines[: -_LOOP_LINES - 1], lines[-_LOOP_LINES - 1 : -1]
    repeats_lines = len(lines) > 2 * _LOOP_LINES and set(last) <= set(earlier)
    repeats_text = len(reply) > 2 * _LOOP_CHARACTERS and reply[-_LOOP_CHARACTERS:] in reply[:-1]
    if (repeats_lines or repeats_text) and getattr(reply, "cut_off", False):
        return True
    caption = doc.get("inputs", {}).get("caption", "")
    return bool(caption.strip()) and len(lines) > count_words(caption) + _SPARE_LINES
