"""Tests a suspect reader, and withholds the metrics that depend on the tests that it fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tellback.results.scored import Scored
from tellback.stage import Stage
from tellback.tasks.documents import Doc
from tellback.utils import stats

# The audit demands more. Here the only question is whether the reader can do the job at all.
_MIN_PASSED = 0.5


@dataclass(frozen=True)
class ReaderTest:
    """Documents whose right readings are known, for `tellback audit reader` or `reader_checks`."""

    name: str
    docs: Sequence[Doc]
    passes: Callable[[Doc, Any], bool | None]  # takes a reading; None leaves a document out
    fault: str  # a clause for the verdict, in which `{failed}` is the share that failed
    task: str | None = None  # another of the reader's tasks, in place of the audited one
    metrics: Sequence[str] = ()  # those that a run withholds if the reader fails
    # A failure shows that the reader accepts what is false. No other run's replies can disprove
    # that, so the metrics are withheld from every run beside this one too.
    finds_leniency: bool = False

    def measure(self, scored: Scored) -> float | None:
        """Returns the share of the scored documents that pass."""
        pairs = zip(scored.docs, scored.readings(), strict=True)
        marks = (self.passes(doc, readings[0]) for doc, readings in pairs)
        return stats.mean([mark for mark in marks if mark is not None])

    def describe_fault(self, passed: float) -> str:
        """Returns the test's failure message, given the share of documents that passed."""
        return self.fault.format(failed=f"{1 - passed:.0%}")


def check_reader(stage: Stage, scored: Scored, ask: Callable[[Stage], Scored]) -> Scored:
    """Runs the tests that the task's hook `reader_checks` chooses for these replies. Returns the
    result without the metrics whose tests the reader fails."""
    choose_tests = stage.task.config.get("reader_checks")
    for test in choose_tests(scored) if choose_tests else []:
        test_stage = stage.with_documents(stage.task, map(dict, test.docs), "reader_checks")
        passed = test.measure(ask(replace(test_stage, tests_reader=True)))
        if passed is not None and passed < _MIN_PASSED:
            reason = f"the {stage.task.answered_by} fails a test: {test.describe_fault(passed)}"
            reasons = dict.fromkeys(test.metrics, reason)
            scored = scored.withhold(reasons, is_lenient=test.finds_leniency)
    return scored
