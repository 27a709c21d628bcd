"""Tests of a reader for claims, in an audit and in a run. A reader that never says "contradicted",
or whose lists leave claims out, would make every caption look truthful."""

import re
from collections import Counter
from collections.abc import Sequence

from more_itertools import circular_shifts, flatten, unique_everseen

from tellback.results.scored import Scored
from tellback.tasks.benchmark import ReaderTest
from tellback.tasks.claims import data
from tellback.tasks.claims.data import ClaimsOptions
from tellback.tasks.claims.reading import CONTRADICTED, SUPPORTED, UNMENTIONED, parse_claims
from tellback.tasks.documents import Doc, get_caption_id
from tellback.utils.words import find_distinct_words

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
# A checker is asked these about the set's own images or clips.
_ABSURD = [
    "A purple elephant is playing a piano.",
    "Seven giraffes are sitting in a bathtub.",
    "A submarine is parked on top of a birthday cake.",
    "A penguin is riding a bicycle across a desert.",
]
_RARE_SHARE = 0.01  # a verdict with a smaller share may be one that the reader never gives
_MAX_FAULTY_SHARE = 0.3
_NEED_ALL_VERDICTS = ("factuality", "mentioned", "f1", "invented", "unverified")
_NEED_SUPPORT = ("coverage", "precision", *_NEED_ALL_VERDICTS)
_NEED_LISTS = ("precision", "invented", "unverified", "claims")


def list_audit_tests(options: ClaimsOptions, docs: Sequence[Doc]) -> list[ReaderTest]:
    """Returns all sanity tests of the reader model. `docs` are claims with true captions."""
    tests = [
        _build_verdict_test(right, as_questions=form)
        for form in _list_question_flags(docs)
        for right in (CONTRADICTED, UNMENTIONED)
    ]
    if not data.load_claim_set(options).media.references:  # then a run makes no lists by default
        return tests
    captions = [doc | {"id": get_caption_id(doc)} for doc in unique_everseen(docs, get_caption_id)]
    return tests + _build_list_tests(captions)


def choose_verdict_tests(scored: Scored) -> list[ReaderTest]:
    """Returns tests for each verdict that the reader rarely gave, perhaps for lack of occasion."""
    tests, rare = [], _find_rare_verdicts(scored)
    for as_questions in _list_question_flags(scored.docs):
        for verdict in rare:
            test = _build_verdict_test(verdict, as_questions=as_questions)
            if verdict != SUPPORTED:  # the reader may say "supported" in its place
                tests.append(_build_rejection_test(test.docs))
            tests.append(test)
    return tests


def choose_checker_tests(scored: Scored) -> list[ReaderTest]:
    """Returns tests with absurd claims, if the checker rarely denied a claim."""
    if CONTRADICTED not in _find_rare_verdicts(scored):
        return []
    items = list(unique_everseen(scored.docs, get_caption_id))[:3]
    docs = [
        item | {"id": f"{get_caption_id(item)}/absurd{number}", "question": claim, "among": 1}
        for item in items
        for number, claim in enumerate(_ABSURD)
    ]
    denial = ReaderTest(
        "absurd claims denied",
        docs,
        lambda _, verdict: verdict == CONTRADICTED,
        "it fails to deny {failed} of plainly false claims",
        metrics=_NEED_ALL_VERDICTS,
    )
    return [_build_rejection_test(docs), denial]


def choose_list_tests(scored: Scored) -> list[ReaderTest]:
    """Returns each test that many of the run's lists fail, set on tellback's own captions. That
    shows whether the reader is at fault, or the captions, as refusals would be."""
    with_caption = {doc["id"] for doc in scored.docs if doc["inputs"]["caption"].strip()}
    if not (finished := with_caption - scored.unfinished.by_id.keys()):
        return []
    captions = map(" ".join, circular_shifts(_CONTRADICTED))
    docs = [_build_caption_document(f"list{at}", caption) for at, caption in enumerate(captions)]
    lists = scored.restrict(finished)
    return [
        test
        for test in _build_list_tests(docs)
        if (passed := test.measure(lists)) is not None and 1 - passed > _MAX_FAULTY_SHARE
    ]


def _list_question_flags(docs: Sequence[Doc]) -> list[bool]:
    """Returns False if there are statements among the claims, and True if there are questions."""
    return sorted({"is_question" in doc for doc in docs})


def _find_rare_verdicts(scored: Scored) -> list[str]:
    """Returns the verdicts that make up only a tiny share of those that the model gave."""
    verdicts = (CONTRADICTED, UNMENTIONED, SUPPORTED)
    counts = Counter(reading for reading in flatten(scored.readings()) if reading in verdicts)
    return [verdict for verdict in verdicts if counts[verdict] < _RARE_SHARE * counts.total()]


def _build_caption_document(name: str, caption: str) -> Doc:
    item = {"id": name, "cluster": name, "groups": {}, "target": caption}
    return item | {"inputs": {"caption": caption}}


def _build_verdict_test(expected: str, *, as_questions: bool) -> ReaderTest:
    """Builds a test whose claims all deserve the `expected` verdict. The set's own claims cannot
    serve, since they are all true."""
    captions, docs = list(_CONTRADICTED), []
    for number, falsehoods in enumerate(_CONTRADICTED.values()):
        texts = [f"{clause.capitalize()}." for clause in falsehoods]
        caption = {
            CONTRADICTED: captions[number],
            UNMENTIONED: captions[number - 1],
            SUPPORTED: " ".join(texts),
        }[expected]
        if as_questions:
            of_the_caption = (f"Does the caption mention that {clause}?" for clause in falsehoods)
            texts = [*falsehoods.values(), *of_the_caption]
        item = _build_caption_document(f"{expected}{number}", caption)
        # claims_made takes its caption from the target.
        as_reference = {"target": caption, "among": len(texts)}
        for index, text in enumerate(texts):
            docs.append(
                data.build_claim_document(item, f"{expected}{number}/{index}", text, "none")
                | as_reference
            )
    claims = f"{expected} {'questions' if as_questions else 'statements'}"
    return ReaderTest(
        f"{claims} found",
        docs,
        lambda _, verdict: verdict == expected,
        f"it gives the wrong verdict on {{failed}} of plainly {claims}",
        metrics=_NEED_SUPPORT if expected == SUPPORTED else _NEED_ALL_VERDICTS,
    )


def _build_rejection_test(unsupported: Sequence[Doc]) -> ReaderTest:
    """Builds a test that passes on any verdict but "supported"."""
    return ReaderTest(
        "unsupported claims rejected",
        unsupported,
        lambda _, verdict: verdict != SUPPORTED,
        "it accepts {failed} of plainly unsupported claims",
        metrics=_NEED_SUPPORT,
        finds_leniency=True,
    )


def _build_list_tests(docs: Sequence[Doc]) -> list[ReaderTest]:
    """Builds tests that the claims listed for a caption are complete, faithful and split up."""
    return [
        ReaderTest(
            name, docs, passes, f"{{failed}} of its lists {fault}", "claims_list", _NEED_LISTS
        )
        for name, passes, fault in (
            ("complete lists", _is_list_complete, "leave out most of their caption's words"),
            ("faithful lists", _is_list_faithful, "are mostly of words that their caption lacks"),
            (
                "divided lists",
                _has_enough_claims,
                "have less than one claim for every two sentences",
            ),
        )
    ]


def _contains_half_the_words(text: str, of: str) -> bool:
    """Returns whether `text` has at least half of the distinct words of `of`."""
    return 2 * len(find_distinct_words(text) & find_distinct_words(of)) >= len(
        find_distinct_words(of)
    )


def _is_list_complete(doc: Doc, reply: str | None) -> bool:
    """Returns whether the listed claims have at least half of the caption's words."""
    claims = " ".join(parse_claims(reply or ""))
    return _contains_half_the_words(claims, of=doc["inputs"]["caption"])


def _is_list_faithful(doc: Doc, reply: str | None) -> bool | None:
    """Returns whether half of the claims' words are in the caption, or None without claims."""
    claims = " ".join(parse_claims(reply or ""))
    return _contains_half_the_words(doc["inputs"]["caption"], of=claims) if claims else None


def _has_enough_claims(doc: Doc, reply: str | None) -> bool:
    """Returns whether the list has at least one claim for every two sentences of the caption."""
    sentences = 1 + len(_SENTENCE_END.findall(doc["inputs"]["caption"]))
    return 2 * len(parse_claims(reply or "")) >= sentences
