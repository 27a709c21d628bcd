"""What `tellback audit reader` also demands for claims. A reader that never says "contradicted",
or whose lists leave claims out, would make every caption look truthful."""

import re
from collections.abc import Sequence

from more_itertools import unique_everseen

from tellback.tasks.benchmark import ReaderTest
from tellback.tasks.claims import data
from tellback.tasks.claims.data import ClaimsOptions
from tellback.tasks.claims.reading import CONTRADICTED, UNMENTIONED, claims_in
from tellback.tasks.documents import Doc, caption_id
from tellback.utils.words import vocabulary

_SENTENCE_END = re.compile(r"[.!?](?=\s+\w)|[\u3002\uff01\uff1f](?=.)")
# For each caption, what it contradicts, as a clause and as a question.
_CONTRADICTED = {
    "A yellow bus stands beside a stone bridge. The street is empty. The sky is cloudy.": {
        "the bus is red": "Is the bus red?",
        "the street is crowded": "Is the street crowded?",
        "the sky is clear": "Is the sky clear?",
    },
    "A woman holds a book in a small room. The door is closed. Her coat is black.": {
        "the room is large": "Is the room large?",
        "the door is open": "Is the door open?",
        "her coat is white": "Is her coat white?",
    },
    "Three pears lie on a round plate. The table is wooden. The lamp is off.": {
        "the plate is square": "Is the plate square?",
        "the table is metal": "Is the table metal?",
        "the lamp is on": "Is the lamp on?",
    },
    "A brown horse stands in a field. The grass is wet. The gate is on the left.": {
        "the horse is grey": "Is the horse grey?",
        "the grass is dry": "Is the grass dry?",
        "the gate is on the right": "Is the gate on the right?",
    },
}


def reader_tests(options: ClaimsOptions, docs: Sequence[Doc]) -> list[ReaderTest]:
    """`docs` are the set's claims, with true captions."""
    forms = sorted({"is_question" in doc for doc in docs})
    tests = [
        _verdict_test(right, as_questions=form)
        for form in forms
        for right in (CONTRADICTED, UNMENTIONED)
    ]
    if not data.load(options).media.references:  # then a run makes no lists by default
        return tests
    captions = [doc | {"id": caption_id(doc)} for doc in unique_everseen(docs, caption_id)]
    return tests + [
        ReaderTest(name, captions, passes, f"{{failed}} of its lists {fault}", task="claims_list")
        for name, passes, fault in (
            ("complete lists", _is_complete, "leave out most of their caption's words"),
            ("faithful lists", _is_faithful, "are mostly of words that their caption lacks"),
            ("divided lists", _is_divided, "have less than one claim for every two sentences"),
        )
    ]


def _verdict_test(right: str, *, as_questions: bool) -> ReaderTest:
    """The set's own claims cannot serve, since they are all true. Those that one of our captions
    contradicts go unmentioned in another."""
    captions, docs = list(_CONTRADICTED), []
    for number, falsehoods in enumerate(_CONTRADICTED.values()):
        name, caption = f"{right}{number}", captions[number - (right == UNMENTIONED)]
        item = {"id": name, "cluster": name, "groups": {}, "inputs": {"caption": caption}}
        texts = [f"{clause.capitalize()}." for clause in falsehoods]
        if as_questions:
            of_the_caption = (f"Does the caption mention that {clause}?" for clause in falsehoods)
            texts = [*falsehoods.values(), *of_the_caption]
        docs += [data.claim_document(item, at, text, "none") for at, text in enumerate(texts)]
    claims = f"{right} {'questions' if as_questions else 'statements'}"
    fault = f"it gives the wrong verdict on {{failed}} of plainly {claims}"
    return ReaderTest(f"{claims} found", docs, lambda _, verdict: verdict == right, fault)


def _holds_half(text: str, of: str) -> bool:
    return 2 * len(vocabulary(text) & vocabulary(of)) >= len(vocabulary(of))


def _is_complete(doc: Doc, listed: str | None) -> bool:
    return _holds_half(" ".join(claims_in(listed or "")), of=doc["inputs"]["caption"])


def _is_faithful(doc: Doc, listed: str | None) -> bool | None:
    claims = " ".join(claims_in(listed or ""))
    return _holds_half(doc["inputs"]["caption"], of=claims) if claims else None


def _is_divided(doc: Doc, listed: str | None) -> bool:
    sentences = 1 + len(_SENTENCE_END.findall(doc["inputs"]["caption"]))
    return 2 * len(claims_in(listed or "")) >= sentences
