"""Reading a verdict on one claim, and a list of claims. What is in doubt is unparsed."""

import re
from contextlib import suppress
from functools import lru_cache

from more_itertools import unique_everseen
from pydantic import TypeAdapter, ValidationError

from tellback.tasks.definition import reading
from tellback.tasks.documents import Doc
from tellback.utils.answers.verdicts import Vocabulary
from tellback.utils.words import vocabulary, word_count

SUPPORTED, CONTRADICTED, UNMENTIONED = "supported", "contradicted", "unmentioned"
DENIED = "not supported"  # without saying which of the other two verdicts holds
# The token limit may end a word early. "No" could mean either of the last two, so it is neither.
_WORDS = {
    SUPPORTED: r"supported|supports?|entail(?:ed|ment|s)",
    CONTRADICTED: r"contrad\w*",
    UNMENTIONED: r"unment\w*|(?:not|n't)(?: explicitly)?[ _-]mention(?:ed)?|neutral",
}
_FOR_A_QUESTION = {SUPPORTED: "true", CONTRADICTED: "false", UNMENTIONED: "unknown"}
_OF_A_CAPTION = Vocabulary(_WORDS, alone={SUPPORTED: "yes"})
_OF_A_QUESTION = Vocabulary(
    {name: f"{word}|{_WORDS[name]}" for name, word in _FOR_A_QUESTION.items()},
    alone={SUPPORTED: "yes"},
)
_OF_A_PICTURE = Vocabulary(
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
_EMPTY_WORDS = vocabulary(
    "a an the this that it its s there here is are be has have can of in on with and some "
    "i we you none show shows shown showing depict depicts depicted contain contains see seen "
    "visible present picture image photo photograph video clip frame frames scene view content "
    "something thing things object objects item items detail details element elements "
    "several various many multiple different color colors colour colours shapes"
)
_JSON_LIST = TypeAdapter(list[str])
_SPARE_LINES = 3
_LOOP, _ECHO = 5, 200  # so many lines, or characters, at a list's end that came before are a loop


@reading
def verdict(reply: str, _: Doc) -> str | None:
    return _OF_A_CAPTION.read(reply)


@reading
def seen_verdict(reply: str, _: Doc) -> str | None:
    return _OF_A_PICTURE.read(reply)


@reading
def verdict_or_denial(reply: str, doc: Doc) -> str | None:
    words = _OF_A_QUESTION if doc.get("is_question") else _OF_A_CAPTION
    return words.read(reply) or (DENIED if only_denies(reply) else None)


def read_truth_value(reply: str) -> str | None:
    """Returns the verdict for a reply that is just "true", "false" or "unknown"."""
    word = reply.strip(" .\n").lower()
    return next((name for name in _FOR_A_QUESTION if _FOR_A_QUESTION[name] == word), None)


def only_denies(reply: str) -> bool:
    return bool(_DENIAL.match(reply)) and _OF_A_CAPTION.read(reply) is None


@lru_cache(maxsize=256)
def _lines(reply: str) -> tuple[str, ...]:
    """Only a line feed ends a claim, and the reader gets its caption without any. If most lines
    have a bullet or a number, the others are the reader's own remarks."""
    lines = [line.strip() for line in reply.split("\n") if not line.lstrip().startswith("```")]
    with suppress(ValidationError):
        lines = _JSON_LIST.validate_json("\n".join(lines))
    lines = [line for line in lines if any(map(str.isalnum, line))]
    bare = [line[bullet.end() :] if (bullet := _BULLET.match(line)) else None for line in lines]
    if 2 * bare.count(None) > len(lines):
        bare = [listed or line for listed, line in zip(bare, lines, strict=True)]
    return tuple(" ".join(line.split()) for line in bare if line)


def claims_in(reply: str) -> list[str]:
    """Each claim once, without headings, remarks and what is true of any picture."""
    claims = [line for line in _lines(reply) if not _REMARK.fullmatch(line)]
    claims = [claim for claim in claims if not vocabulary(claim) <= _EMPTY_WORDS]
    claims = list(unique_everseen(claims, lambda claim: claim.casefold().rstrip(".")))
    return [] if len(claims) == 1 and _NO_CLAIM.fullmatch(claims[0]) else claims


@reading
def whole_list(reply: str, _: Doc) -> str | None:
    return None if getattr(reply, "cut_off", False) else reply.strip()


def runs_away(reply: str, doc: Doc) -> bool:
    """A list with more lines than its caption has words, or one that was cut off in a loop."""
    lines = _lines(reply)
    is_looping = len(lines) > 2 * _LOOP and set(lines[-_LOOP - 1 : -1]) <= set(lines[: -_LOOP - 1])
    is_looping |= len(reply) > 2 * _ECHO and reply[-_ECHO:] in reply[:-1]
    if is_looping and getattr(reply, "cut_off", False):
        return True
    caption = doc.get("inputs", {}).get("caption", "")
    return bool(caption.strip()) and len(lines) > word_count(caption) + _SPARE_LINES
