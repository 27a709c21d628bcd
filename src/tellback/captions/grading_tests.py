"""Tests of a reader that grades all answers alike, which would hide every difference in them."""

from tellback.captions.marking import CORRECT, INCORRECT
from tellback.captions.reader_checks import ReaderTest
from tellback.results.scored import Scored

# Each question with its right answer, that answer in a sentence, and a wrong one.
_QUESTIONS = [
    ("What colour is the bus?", "yellow", "The bus is yellow.", "purple"),
    ("What animal stands in the field?", "horse", "There is a horse in it.", "tiger"),
    ("What does the woman hold?", "book", "She holds a book in her hand.", "umbrella"),
    ("What is the table made of?", "wood", "It is made of wood.", "glass"),
    ("Which fruit lies on the plate?", "pears", "Some pears lie on it.", "bananas"),
    ("Where is the gate?", "left", "The gate is on the left.", "in the middle"),
]


def choose_grading_tests(scored: Scored) -> list[ReaderTest]:
    """Returns a sanity test of the grading model for each grade that it never gave."""
    known = scored.task.find_known_replies(scored.docs)
    readings = zip(scored.docs, scored.readings(), strict=True)
    grades_given = {grades[0] for doc, grades in readings if doc["id"] not in known}
    unused = [grade for grade in (CORRECT, INCORRECT) if grade not in grades_given]
    return list(map(_build_grading_test, unused)) if grades_given else []


def _build_grading_test(expected_grade: str) -> ReaderTest:
    """Builds a sanity test of the grading model, from answers that plainly deserve this grade."""
    docs = [
        {
            "id": f"{expected_grade}{number}",
            "cluster": str(number),
            "groups": {},
            "grading": "reader",
        }
        | {"question": question, "target": truth, "accepted": [truth]}
        | {"inputs": {"reply": sentence if expected_grade == CORRECT else wrong}}
        for number, (question, truth, sentence, wrong) in enumerate(_QUESTIONS)
    ]
    return ReaderTest(
        f"{expected_grade} answers found",
        docs,
        lambda _, grade: grade == expected_grade,
        f"it gives the wrong grade to {{failed}} of plainly {expected_grade} answers",
        metrics=["acc"],
        finds_leniency=expected_grade == INCORRECT,
    )
