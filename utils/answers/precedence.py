"""Which of the things that a reply says is its answer. The order is the same for every kind:

1. Reasoning, invented further questions, and whatever the model took back are set aside.
2. An answer that is marked as one counts: in a box, after "Answer:", or after "the answer is".
3. Otherwise the one thing that the reply asserts counts. Of several, it is the one that stands
   alone, concludes the reply, is in bold, restates the question, or sums up at the end.
4. Otherwise the reply is unparsed. So is one that hedges or contradicts itself at any step.
"""

import re

from tellback.utils.answers.assertions import asserted, concluded
from tellback.utils.answers.claims import UNCLEAR, Claim, Kind, T
from tellback.utils.answers.statements import Mood, statements, words

_MARKS_TRIED = 6
_WRAPPED = words(r"\\(?:boxed|fbox)\{([^{}]{1,400})\}|<answer>([^<]{1,2000})(?:</answer>|\Z)")
_LABEL = words(
    r"(?:(?<!\bto )(?<!to the )\b(?:answers?|ans)"
    r"|\bfinal (?:\w{1,10} )?(?:value|result|count|choice|number|option|rating|score)"
    r"|(?:^|(?<=[\n\"*]))rating)"
    r"(?: is)?(?:\*\*|[\"'])? ?(?:[:=]|(?=\n))(?:\*\*(?=\s))?"
)
_EXPLANATION = words(
    r"\b(?:rationale|explanation|reasoning|reason|justification|confidence)(?:\*\*)? ?:"
    r"|,\s{0,9}\"\w{1,30}\" ?:"  # the next key of a JSON object
)
_DECLARES = words(
    r"\b(?:(?<!\bto )(?<!this )(?<!that )answers?(?! (?:is )?(?:choices|options))|final (?:value"
    r"|result)|(?:correct|best|right|closest|likely) (?:option|choice"
    r"|letter|match|response))\b(?:[^.:;]{0,200}?\b(?:is|are|be)\b|:)"
    r"|\bI(?: would|'d| will|'ll)? (?:choose|pick|select|go with|say|answer|rate|give)\b"
    r"|(?=\b(?:is|are) (?:the )?(?:most )?(?:correct|best|answer|right (?:answer|option|choice))\b)"
)
_RETRACTS = words(
    r"(?:^|(?<=[.!?,-] )|(?<=\n))(?:(?:but|oh|no|hmm),? )?(?:wait|actually|correction|oops"
    r"|on second thoughts?|scratch that|let me redo|(?:sorry, )?I meant?(?= ))\b[,.:!]?"
)
_ADMITS = words(r"\b(?:misread|miscounted|mistake|error|wrong|incorrect|not right)\b")


def read_answer(kind: Kind[T], text: str) -> T | None:
    *taken_back, rest = _RETRACTS.split(text)
    if (found := _marked(kind, rest)) is None:
        found = asserted(kind, statements(rest))
        if "".join(taken_back).strip() and not _ADMITS.search(rest[:80]):
            found = _unless_contradicted(_marked(kind, text), found)
    return None if found is UNCLEAR else found


def _marked(kind: Kind[T], text: str) -> Claim[T]:
    """The last box or label, or else the last sentence that declares an answer."""
    marks = sorted([*_WRAPPED.finditer(text), *_LABEL.finditer(text)], key=re.Match.start)
    for mark in reversed(marks[-_MARKS_TRIED:]):
        rest = text[mark.end() :]
        passage = mark[mark.lastindex] if mark.lastindex else _EXPLANATION.split(rest)[0]
        if passage.strip(" \n*"):
            found = _unless_contradicted(_passage(kind, passage), _declared(kind, rest))
            found = _unless_contradicted(found, concluded(kind, statements(rest)[1:]))
            return UNCLEAR if found is None else found  # its working is no answer instead
    return _declared(kind, text)


def _passage(kind: Kind[T], passage: str) -> Claim[T]:
    every = statements(passage)
    if every and kind.is_bare(every[0].text):
        is_firm = not every[0].is_working
        return kind.claim(every[0].text) if is_firm else UNCLEAR
    declared = _declared(kind, passage)
    return asserted(kind, every) if declared is None else declared


def _declared(kind: Kind[T], text: str) -> Claim[T]:
    """The last such sentence. To overrule an earlier one, it must be a conclusion."""
    found: Claim[T] = None
    every, place = statements(text), 0
    for statement in every:
        if statement.is_working or statement.mood is Mood.TENTATIVE:
            continue
        if verb := _DECLARES.search(statement.text):
            claim = kind.claim(statement.text[verb.end() :])
            claim = kind.claim(statement.text) if claim is None else claim
            if statement.mood is Mood.DECLINES:
                found = None
            elif claim is not None:
                overrules = statement.concludes or "final" in statement.text.lower()
                found, place = (
                    claim if overrules else _unless_contradicted(found, claim),
                    statement.number,
                )
    return (
        None if found is None else _unless_contradicted(found, concluded(kind, every[place + 1 :]))
    )


def _unless_contradicted(first: Claim[T], later: Claim[T]) -> Claim[T]:
    if first is None or later is None:
        return later if first is None else first
    return first if first == later else UNCLEAR
