"""Read a model's reply as a careful person would. When in doubt the result is None, not a guess.

Every pattern here runs in time linear in the reply, and no reply is ever evaluated as code.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from string import ascii_uppercase

from tellback.utils import reasoning

_BOXED = re.compile(r"\\boxed\{(?:\\(?:text|mathrm|textbf)\{)?([^{}]{1,200})\}")
_MARKUP = re.compile(r"[*`$]|__|</?answer>")
# From the most explicit to the least.
_MARKERS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"\bfinal answer(?: is| would be)?\b ?[:=]?",
        r"\banswer[\"']? ?[:=]",
        r"\b(?:answers?|(?:correct|best|right) (?:option|choice)) (?:is|are|would be)\b:?",
        r"\bI(?: would|'d| will)? (?:choose|pick|select|go with)\b:?",
    )
]
_EXPLANATION = re.compile(r"\b(?:rationale|explanation|reasoning|reason) ?:", re.IGNORECASE)
_CONCLUSION = re.compile(r"\b(?:so|therefore|thus|hence)\b,?", re.IGNORECASE)
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|\n|\b(?:because|since)\b")
_NEGATED = re.compile(
    r"(?:\bnot|n't|\bneither|\bnor|\bexcept|rather than|instead of)"
    r"(?: be)?(?: (?:an?|the|option))? [(\"']?$",
    re.IGNORECASE,
)
_DENIED = re.compile(r"[)\"']? (?:is not\b|isn't|is (?:wrong|incorrect)\b)", re.IGNORECASE)
_LETTER = re.compile(
    r"(?<![\w'’-])(?<!\w\.)[A-Z](?![\w’-]|'\w|\.\w)|(?<=\()[a-z](?=\))|(?<=\b[Oo]ption )[a-z]\b"
    r"|^[a-z](?=[.):,]|\s*$|\n| is\b| or\b| and\b)"
)
# After one of these, "A" is a label; after any other lower-case word it is the article.
_AFTER_A_LABEL = r"(?:is|has|was|and|or|because|since|as|for|with|seems|looks|appears|would|fits)\b"
_ARTICLE = re.compile(rf"A (?!{_AFTER_A_LABEL})[a-z0-9]")
_PRONOUN = re.compile(r"I [a-z]")
_JOINER = re.compile(r"(?:[\s,;&/\"'()\[\]•-]|\band\b|\bor\b|\bthe\b)*+", re.IGNORECASE)
_TRIMMED = " \t\n.,:;!\"'()[]{}“”"
_PASSAGE_CHARACTERS = 4000


def plain(reply: str) -> str:
    """The reply without reasoning or Markdown emphasis."""
    return _MARKUP.sub("", reasoning.split(reply).answer).strip()


def marked_answers(text: str) -> Iterator[str]:
    """The passages that a reply marks as its answer: the most explicit first, then the latest."""
    yield from reversed(_BOXED.findall(text)[-3:])
    for marker in _MARKERS:
        for match in reversed(list(marker.finditer(text))[-3:]):
            passage = text[match.end() : match.end() + _PASSAGE_CHARACTERS]
            yield _EXPLANATION.split(passage, maxsplit=1)[0].strip()


def first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text, maxsplit=1)[0]


def unmarked_passages(text: str) -> Iterator[str]:
    """Where to look in a reply that marks no answer: its conclusion, then all of it."""
    parts = _CONCLUSION.split(text)
    if len(parts) > 1:
        yield first_sentence(parts[-1].strip())[:_PASSAGE_CHARACTERS]
    opening = _EXPLANATION.split(text, maxsplit=1)[0].strip()
    if len(opening or text) <= _PASSAGE_CHARACTERS:
        yield opening or text


@dataclass(frozen=True)
class _Mention:
    start: int
    end: int
    option: int | None  # None is a letter that names no option


def read_choice(reply: str, options: Sequence[str], *, lettered: bool = True) -> int | None:
    """The index of the one option that a reply picks.

    With `lettered`, options were shown as A, B, C…. Otherwise a letter only names an option
    whose own text is that letter.
    """
    text = plain(reply)
    letters = _letters(options, lettered)
    if (whole := _whole_match(text, options, letters)) is not None:
        return whole
    for passage in marked_answers(text):
        for part in (passage, first_sentence(passage)):
            if (whole := _whole_match(part, options, letters)) is not None:
                return whole
        if mentions := _mentions(first_sentence(passage), options, letters):
            return _single(first_sentence(passage), mentions)
    for passage in unmarked_passages(text):
        if mentions := _mentions(passage, options, letters):
            return _single(passage, mentions)
    return None


def read_set(reply: str, options: Sequence[str]) -> list[str] | None:
    """The options that a reply lists, lower-cased and sorted. Foreign entries are kept."""
    text = plain(reply)
    letters = _letters(options, lettered=False)
    marked = list(marked_answers(text))
    for index, passage in enumerate([*marked, *unmarked_passages(text)]):
        if (listed := _bare_list(passage, options, letters)) is not None:
            return listed
        if not (runs := _runs(passage, _mentions(passage, options, letters))):
            continue
        picked = [{mention.option for mention in run} for run in runs]
        hedged = re.search(r"\bor\b", passage[runs[0][0].start : runs[0][-1].end])
        conflicting = index >= len(marked) and any(other != picked[0] for other in picked)
        if hedged or conflicting or None in picked[0]:
            return None
        return sorted(options[i].strip().lower() for i in picked[0] if i is not None)
    return None


def _letters(options: Sequence[str], lettered: bool) -> dict[str, int]:
    if lettered:
        return dict(zip(ascii_uppercase, range(len(options)), strict=False))
    return {text.upper(): i for i, text in enumerate(options) if len(text) == 1 and text.isalpha()}


def _normal(text: str) -> str:
    return " ".join(text.strip(_TRIMMED).lower().split())


def _without_article(text: str) -> str:
    return re.sub(r"^(?:an?|the) (?=\S\S)", "", text)


def _whole_match(text: str, options: Sequence[str], letters: dict[str, int]) -> int | None:
    """The option that the whole text is: its letter, its words, or their cut-off start."""
    said = _normal(text[:_PASSAGE_CHARACTERS])
    if said.upper() in letters:
        return letters[said.upper()]
    known = [_normal(option) for option in options]
    bare = _without_article(said)
    for matching in (
        [i for i, option in enumerate(known) if option == said],
        [i for i, option in enumerate(known) if _without_article(option) == bare],
        [i for i, option in enumerate(known) if " " in bare and option.startswith(said + " ")],
    ):
        if said and len(matching) == 1:
            return matching[0]
    return None


@lru_cache(maxsize=1024)
def _option_pattern(option: str) -> re.Pattern[str]:
    words = r"\s+".join(map(re.escape, _without_article(option).split()))
    # "no" is an answer in "No, it is red" and not in "there is no way to tell".
    ending = r"(?= *(?:[^\w\s]|\n|$|or\b|and\b))" if option == "no" else r"(?:e?s)?(?!\w|\.\d)"
    return re.compile(rf"(?:\b(?:an?|the) )?(?<!\w)(?<!\d\.){words}{ending}", re.IGNORECASE)


def _mentions(text: str, options: Sequence[str], letters: dict[str, int]) -> list[_Mention]:
    """Every place where the text names an option without denying it, in order."""
    found = [
        _Mention(*match.span(), index)
        for index, option in enumerate(map(_normal, options))
        if option and not (len(option) == 1 and option.isalpha())
        for match in _option_pattern(option).finditer(text)
    ]
    if letters:
        found += [
            _Mention(*match.span(), letters.get(match.group().upper()))
            for match in _LETTER.finditer(text)
            if not _is_word(text, match.start())
        ]
    kept: list[_Mention] = []
    for mention in sorted(found, key=lambda m: (m.start, -m.end)):  # "dark blue" hides "blue"
        if not kept or mention.start >= kept[-1].end:
            kept.append(mention)
    return [
        mention
        for mention in kept
        if not _NEGATED.search(text[max(0, mention.start - 24) : mention.start])
        and not _DENIED.match(text, mention.end)
    ]


def _is_word(text: str, position: int) -> bool:
    before = text[max(0, position - 8) : position].rstrip(" ")
    opens_sentence = not before or before[-1] in ".!?:\n"
    is_article = opens_sentence and _ARTICLE.match(text, position)
    return bool(is_article or _PRONOUN.match(text, position))


def _runs(text: str, mentions: list[_Mention]) -> list[list[_Mention]]:
    """Group mentions that only commas, `and` and `or` separate."""
    runs: list[list[_Mention]] = []
    for mention in mentions:
        if runs and _JOINER.fullmatch(text, runs[-1][-1].end, mention.start):
            runs[-1].append(mention)
        else:
            runs.append([mention])
    return runs


def _single(text: str, mentions: list[_Mention]) -> int | None:
    if len({mention.option for mention in mentions}) == 1:
        return mentions[0].option
    # A reply may open with its answer and go on to discuss the others.
    first, second = mentions[:2]
    opens = not text[: first.start].strip(_TRIMMED)
    between = text[first.end : second.start]
    set_off = re.match(r"[)\"']? ?(?:[.:)\n]|[,-] |because\b|since\b)", between)
    listed = _JOINER.fullmatch(between) and not re.search(r"[)\n]", between)
    labels_a_list = re.search(r"\n\(?[A-Z][.)] ", text) is not None
    alternative = re.search(r"\b(?:or|maybe|perhaps)\b", between, re.IGNORECASE)
    if opens and set_off and not (listed or labels_a_list or alternative):
        return first.option
    return None


def _bare_list(text: str, options: Sequence[str], letters: dict[str, int]) -> list[str] | None:
    """The entries of a reply that is nothing but a list of single words."""
    if _normal(text) in {"none", "none of them", "none of the options"} or text.strip() == "[]":
        return []
    entries = [_normal(entry.strip(" -•")) for entry in re.split(r"[,;&\n]|\band\b", text)]
    known = {_normal(option) + plural: option for plural in ("es", "s", "") for option in options}
    named = [known.get(entry) for entry in entries if entry]
    foreign = [entry for entry in entries if entry and entry not in known]
    label_like = all(len(entry) == 1 if letters else entry.isalpha() for entry in foreign)
    if not any(named) or not label_like or {"yes", "no", "sure"}.intersection(foreign):
        return None
    return sorted({option.strip().lower() for option in named if option} | set(foreign))
