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


def reader_tests(options: ClaimsOptions, docs: Sequence[Doc]) -> list[ReaderTest]:
    """`docs` are the set's claims, with true captions."""
    denied = [doc | {"inputs": {"caption": _denial(doc["question"])}} for doc in docs]
    tests = [
        ReaderTest(
            "denied claims called contradicted",
            docs=denied,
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


def _denial(claim: str) -> str:
    if claim.endswith("?"):
        return f"{claim} No."
    return f"It is not true that {claim[0].lower()}{claim[1:]}"


def _holds_half(text: str, of: str) -> bool:
    return 2 * len(vocabulary(text) & vocabulary(of)) >= len(vocabulary(of))


def _is_complete(doc: Doc, listed: str | None) -> bool:
    return _holds_half(" ".join(claims_in(listed or "")), of=doc["inputs"]["caption"])


def _is_faithful(doc: Doc, listed: str | None) -> bool:
    return _holds_half(doc["inputs"]["caption"], of=" ".join(claims_in(listed or "")))


def _is_divided(doc: Doc, listed: str | None) -> bool:
    sentences = 1 + len(_SENTENCE_END.findall(doc["inputs"]["caption"]))
    return 2 * len(claims_in(listed or "")) >= sentences
