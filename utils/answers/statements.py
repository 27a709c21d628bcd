"""Splits a reply into statements, each labelled by its wording and position."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import zip_longest

from tellback.utils.answers.cleaning import BOLD


def regex(pattern: str) -> re.Pattern[str]:
    """Compiles a case-insensitive regular expression."""
    return re.compile(pattern, re.IGNORECASE)


class Mood(Enum):
    ASSERTS = auto()
    ASIDE = auto()  # a reason or a contrast
    DETAIL = auto()  # adds to the clause before it
    TENTATIVE = auto()
    SUPPOSES = auto()  # a supposition or a question
    PLANS = auto()
    DECLINES = auto()


_LONGEST_SENTENCE = 1000
_ITEM = regex(r"(?:-|\d{1,2}[.)]|step \d{1,2} ?[.:)-]?) +(?=\S)")
# A line such as "B: 20", a table's row, or an option alone.
_ENTRY = re.compile(r"[^:=]{1,30}[:=] ?[~-]?\d[^:=]{0,20}$|\d+ - |.*\||\W*[\ue000-\uf8ff]\W*$")
_SENTENCE_END = re.compile(r"(?<!approx\.)(?<!e\.g\.)(?<!i\.e\.)(?<!vs\.)(?<=[.!?])(?:\*\*|\")? ")
_CONCLUDING = (
    r"therefore|thus|hence|so(?! that| far| on)|consequently|in (?:conclusion|summary|short)"
)
_CLAUSE_START = regex(
    r"; | - (?=[a-z]{2})|,? (?=(?:because|since|whereas|while|although|though|but|given that)\b)"
    rf"|,? (?=(?:and )?(?:{_CONCLUDING})\b)|, (?=(?:which|as|with|where|meaning|making|giving)\b)"
    r"|(?:,? (?=and )|, )(?=(?!or\b)(?:and )?(?:(?!and\b)[^\s,]{1,20} ){1,7}?(?:is|are|was|were|has"
    r"|have|=) )"
    r"|(?<=[a-z]{2}) (?=and (?:\d++|no|one|two|three|four|five) [a-z]{3})"
    r"|, (?=and \w{2,12}ing )"
    r"|(?<!same)(?<!such)(?<!well) (?=as (?:it|they|there|its|the (?:\w{1,15} ){1,3}(?:is|are|has"
    r"|says))\b)"
)
_INSERTED = regex(r", (?:which|who) [^,]{1,80},(?= (?:is|are|was|were|has|have) )")
_VERB = regex(r"=|\b(?:is|are|was|were|be|has|have|had|equals?|\w{2,20}(?:s|ed)(?= \d))\b")
_INTRODUCES = regex(
    rf"\W*+(?:(?:{_CONCLUDING}|and|overall|finally),? ?)*+(?:(?:in|on|for|from|after|of|among|based"
    r"|according|given|looking|by)\b[^:=]{0,100})?"
)
_COMPARES = regex(r"\b(?:than|as \w+ as) [^,]{1,30}, (?:which|with)\b")
_CONDITION = regex(r"(?:but only )?(?:if|unless)\b")
_CONCLUDES = regex(rf"\W{{0,3}}(?:and )?(?:{_CONCLUDING}|overall|this means|that means)\b")
_ASIDE = regex(
    r"(?:because|since|(?-i:While|Whereas)|although|though|given|as|with|where|which|note)\b"
)
_RESULT = regex(r"[=≈]|\b(?:gives?|giving|yields?|get|got|results? in|comes? to|adds? up to)\b")
_PLAN = regex(
    r"\b(?:(?:we|I|you)(?:'ll| will| would| first| can| then)? (?:need|must|should|have to)"
    r"|let(?:'s| us| me)|(?:we|I|you)(?:'ll| will| can) (?:now )?(?:count|look|find|add|calculate"
    r"|check|compare))\b"
    r"|^(?:(?:first|next|then|now),? )?(?:in order to|to (?!sum)[a-z]+|count|look|check|compare"
    r"|find"
    r"|identify|determine|calculate|add|subtract|divide|multiply|please|pick|choose|select)\b"
    r"(?! ?[:=]| of\b| is\b)|\b(?:question|problem|task) (?:asks|is asking)"
)
_SUPPOSES = regex(
    r"(?<!as )\b(?:if(?! (?:we|you|I) (?:add|sum|divide|subtract|count|look|take|read|compare))"
    r"|unless|whether|suppose|otherwise|for (?:example|instance)|at first|initially"
    r"|confidence(?=:)|I first|originally|doubt that|do(?:n't| not) (?:think|believe))\b"
)
_TENTATIVE = regex(r"\b(?:maybe|perhaps|possibly|might|could be|may be)\b")
_DECLINES = regex(
    r"(?:\bcannot|\bcan ?not|n't|\bunable to|\bimpossible to|\bnot possible to|\bno way to"
    r"|\b(?:hard|difficult) to|\bnot(?: able to)?) (?:be |\w{3,12}ly |really |quite )?"
    r"(?:tell|say|determin|answer|read|calculat|comput|know|provid|specif|identif|count|infer"
    r"|access|confirm|estimat|find|sure|certain|clear\b|see\b(?! any (?!image|chart|data|value))"
    r"|solv|have (?:access|enough|(?:the"
    r"|any) (?:\w+ )?(?:data|ability|image|values)))"
    r"|\b(?:not enough|insufficient|no|more|additional|without(?: \w{1,12})?) "
    r"(?:\w{1,12} )?(?:information|context)|\bun(?:clear|known|certain|answerable)\b|\bN/A\b"
)
_EMPHASIS = re.compile(r"\*\*([^*\n]{1,80})\*\*")
_LEADS_IN = regex(r"(?:[:=]|\b(?:is|are))(?:\*\*)?$")


@dataclass(frozen=True)
class Statement:
    """One clause of a reply."""

    text: str
    sentence: str
    number: int  # its index among the reply's statements
    sentence_index: int
    mood: Mood
    is_listed: bool
    concludes: bool
    opens_sentence: bool
    emphasised: tuple[str, ...]

    @property
    def is_plan_or_guess(self) -> bool:
        return self.mood in (Mood.SUPPOSES, Mood.PLANS)


def split_statements(text: str) -> list[Statement]:
    """Splits a reply into its clauses, each with its mood and its position."""
    result: list[Statement] = []
    lines = [(_SENTENCE_END.split(line), is_listed) for line, is_listed in _split_lines(text)]
    sentences = [(part, is_listed) for parts, is_listed in lines for part in parts if part.strip()]
    for index, (sentence, is_listed) in enumerate(sentences):
        bold, bare = _EMPHASIS.findall(sentence)[:8], sentence.replace(BOLD, "").strip()
        opens, concludes = True, False
        for clause, mood in _classify_clauses(_split_clauses(bare), bare):
            concludes = concludes or bool(_CONCLUDES.match(clause))
            emphasised = tuple(part for part in bold if part.strip(" .") in clause)
            context = bare[:_LONGEST_SENTENCE]
            statement = Statement(
                clause, context, len(result), index, mood, is_listed, concludes, opens, emphasised
            )
            result.append(statement)
            if not _INTRODUCES.fullmatch(clause):
                opens = concludes = False
    return result


def _split_clauses(sentence: str) -> list[str]:
    clauses: list[str] = []
    for part in filter(None, map(str.strip, _CLAUSE_START.split(_INSERTED.sub("", sentence)))):
        # "and" joins two clauses only if a verb stands before it.
        if clauses and part.startswith("and ") and not _is_complete_clause(clauses[-1][-200:]):
            clauses[-1] += f" {part}"
        else:
            clauses.append(part)
    return clauses


def _is_complete_clause(clause: str) -> bool:
    """Returns whether a clause has a verb, and no "between" that still awaits its "and"."""
    return bool(_VERB.search(clause)) and not re.search(r"\bbetween\b(?!.* and )", clause)


def _classify_clauses(clauses: list[str], sentence: str) -> Iterator[tuple[str, Mood]]:
    """Yields each clause of a sentence with its mood: assertion, plan, refusal and so on."""
    is_question = sentence.rstrip("\"')").endswith("?")
    is_supposed = is_plan = was_a_reason = False
    for clause, following in zip_longest(clauses, clauses[1:], fillvalue=""):
        continues = not _CONCLUDES.match(clause) and not clause.startswith("but ")
        is_supposed = bool(
            _SUPPOSES.search(clause) or (is_supposed and continues) or _CONDITION.match(following)
        )
        is_plan = bool(_PLAN.search(clause) or (is_plan and continues and not was_a_reason))
        was_a_reason = bool(_ASIDE.match(clause))
        gives_a_result = _RESULT.search(clause)
        if _DECLINES.search(clause):
            yield clause, Mood.DECLINES
        elif is_question or is_supposed:
            yield clause, Mood.SUPPOSES
        elif is_plan and not gives_a_result:
            yield clause, Mood.PLANS
        elif _TENTATIVE.search(clause):
            yield clause, Mood.TENTATIVE
        elif _ASIDE.match(clause) and not gives_a_result and len(clauses) > 1:
            # After "taller than B", a "which" is about B, and so is no detail of the answer.
            compares = _COMPARES.search(sentence[:_LONGEST_SENTENCE])
            is_detail = clause.startswith(("which", "with")) and not compares
            yield clause, Mood.DETAIL if is_detail else Mood.ASIDE
        else:
            yield clause, Mood.ASSERTS


def _split_lines(text: str) -> list[tuple[str, bool]]:
    """Returns (line, is in a list) pairs. A lead-in such as "The total is:" joins the next line."""
    lines = [line.strip() for line in text.split("\n") if line.strip(" -=*_")]
    items = [_ITEM.match(line) for line in lines]
    entries = [bool(item or _ENTRY.match(line)) for line, item in zip(lines, items, strict=True)]
    joined: list[tuple[str, bool]] = []
    for index, (line, item) in enumerate(zip(lines, items, strict=True)):
        is_listed = entries[index] and sum(entries[max(0, index - 1) : index + 2]) > 1
        is_an_answer = not is_listed and re.match(r"(?!1\.)\d+\. ", line)  # "4. All are there."
        body = line[item.end() :] if item and not is_an_answer else line
        if joined and not is_listed and len(body) < 60 and _LEADS_IN.search(joined[-1][0][-9:]):
            joined[-1] = (f"{joined[-1][0]} {body}", joined[-1][1])
        else:
            joined.append((body, is_listed))
    return joined
