"""Records that a benchmark's hooks get and return. docs/hooks.md describes them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

from tellback.results.notes import Notes, Printable
from tellback.results.observed import Observed
from tellback.results.scored import Scored
from tellback.tasks.documents import Doc
from tellback.tasks.metrics import SHARE, Outcome
from tellback.tasks.options import user_path
from tellback.utils.errors import InputError
from tellback.utils.media.images import LazyImage
from tellback.utils.plots import UNFINISHED
from tellback.utils.render.tables import Table


@dataclass(frozen=True)
class ItemView:
    """How the report's item browser shows a document."""

    question: Callable[[Doc], str] | None = None  # by default its `question`, or else its prompt
    spell: Callable[[Any], str] = str  # formats a target or a parsed reply
    truth: Callable[[Doc], str] | None = None  # by default its formatted target
    verdict: Callable[[Outcome], str] | None = None  # by default from the headline metric
    # For all items at once, in place of `verdict`. The browser lists the items in this order.
    verdicts: Callable[[Scored], Mapping[str, str]] | None = None
    order: str = ""  # that order, in words
    target: Callable[[Doc], Any] = itemgetter("target")  # comparable with a parsed reply
    pictures: Callable[[Doc], list[LazyImage]] | None = None  # by default the model's images
    picture_labels: Sequence[str] = ()  # by default a frame's time, or an image's number
    hidden_groups: Sequence[str] = ()

    def classify_items(self, scored: Scored) -> dict[str, str]:
        """Returns each item's verdict, such as "correct" or "unparsed", by the item's id."""
        given = self.verdicts(scored) if self.verdicts else {}
        return {
            doc["id"]: given.get(doc["id"]) or self._classify_item(scored, doc, outcome)
            for doc, outcome in scored.marked()
        }

    def _classify_item(self, scored: Scored, doc: Doc, outcome: Outcome) -> str:
        """Returns one item's verdict, from the hook `verdict` or else from the headline metric."""
        if doc["id"] in scored.unfinished.by_id:
            return UNFINISHED
        if self.verdict:
            return self.verdict(outcome)
        metric = scored.metric
        is_pass_fail = scored.limits == SHARE and metric.higher_is_better is not None
        if is_pass_fail and (observed := metric.observe(doc, outcome)) in (0, 1):
            if observed == metric.higher_is_better:
                return "correct"
            return "unparsed" if outcome.get("unparsed") else "wrong"
        return "unparsed" if outcome.get("unparsed") else "rated"


@dataclass(frozen=True)
class Findings:
    """Further systems, controls and notes that the table and the report show with a run."""

    # Other systems on the same items and metric, by label. A control is never the best.
    systems: Mapping[str, Observed] = field(default_factory=dict)
    controls: Mapping[str, Observed] = field(default_factory=dict)
    verdict: str = ""
    footnotes: Sequence[str] = ()
    notes: Notes = ()
    tables: Sequence[Table] = ()
    main_tables: Sequence[Table] = ()  # the report shows these without a click
    submitted: str | None = None  # the system that `export` gives, which is then the one ranked


@dataclass(frozen=True)
class ExportFlags:
    data: str | Path | None = None
    split: str | None = None
    output: Path | None = None  # None where the command only checks
    snap_cs: bool = False
    raw: bool = False


@dataclass(frozen=True)
class Submission:
    n: int
    files: Mapping[str, str | bytes]  # their contents, by name
    notes: Notes = ()
    tables: Sequence[Table] = ()
    outdates: Sequence[str] = ()  # stale files that an earlier export may have left


@dataclass(frozen=True)
class CalibrationFlags:
    alpha: float | None
    covariate: str | None
    calibrator: Path | None = None  # a saved fit, to apply in place of a new one

    @classmethod
    def parse(
        cls, calibrate: bool, alpha: float | None, covariate: str | None, saved: str | Path | None
    ) -> Self | None:
        """Validates the calibration flags, and returns them, or None if they ask for none."""
        if (alpha is not None or covariate) and saved:
            raise InputError(
                "A saved calibrator has its own alpha and covariate. Leave out --alpha and "
                "--covariate."
            )
        if (alpha is not None or covariate) and not calibrate:
            raise InputError(
                "--alpha and --covariate only apply to a calibration. Add --calibrate, or leave "
                "them out."
            )
        if saved:
            return cls(alpha, covariate, user_path(saved))
        return cls(alpha, covariate) if calibrate else None


class Summary(Printable):
    title: str
    verdict: str


@dataclass(frozen=True)
class TaskChoice:
    """The input of the hook `choose_tasks`."""

    named: Sequence[str]  # by the user
    options: Any  # of the benchmark's own class
    has_checker: bool
