"""What `tellback audit reader` also demands for claims. A reader that never says "contradicted",
or whose lists leave claims out, would make every caption look truthful."""

import re
from collections.abc import Sequence

from more_itertools import unique_everseen

from tellback.tasks.benchmark import ReaderTest
from tellback.tasks.claims import data
from tellback.tasks.claims.data import ClaimsOptions
from tellback.tasks.claims.reading import CONTRADICTED, claims_in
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
    tests = [
        ReaderTest(
            "contradictions found",
            docs=_contradictions(docs),
            passes=lambda _, verdict: verdict == CONTRADICTED,
            fault="it misses {failed} of the plain contradictions",
        )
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


def _contradictions(docs: Sequence[Doc]) -> list[Doc]:
    """Statements, questions or both, as the set has them. The set's own claims cannot serve, since
    they are all true."""
    kinds, made = {"is_question" in doc for doc in docs}, []
    for number, (caption, falsehoods) in enumerate(_CONTRADICTED.items()):
        name = f"contradiction{number}"
        item = {"id": name, "cluster": name, "groups": {}, "inputs": {"caption": caption}}
        statements = [f"{clause.capitalize()}." for clause in falsehoods]
        of_the_caption = [f"Does the caption mention that {clause}?" for clause in falsehoods]
        texts = statements * (False in kinds)
        texts += [*falsehoods.values(), *of_the_caption] * (True in kinds)
        made += [data.claim_document(item, at, text, "none") for at, text in enumerate(texts)]
    return made


def _holds_half(text: str, of: str) -> bool:
    return 2 * len(vocabulary(text) & vocabulary(of)) >= len(vocabulary(of))


def _is_complete(doc: Doc, listed: str | None) -> bool:
    return _holds_half(" ".join(claims_in(listed or "")), of=doc["inputs"]["caption"])


def _is_faithful(doc: Doc, listed: str | None) -> bool:
    return _holds_half(doc["inputs"]["caption"], of=" ".join(claims_in(listed or "")))


def _is_divided(doc: Doc, listed: str | None) -> bool:
    sentences = 1 + len(_SENTENCE_END.findall(doc["inputs"]["caption"]))
    return 2 * len(claims_in(listed or "")) >= sentences
