"""The scores of a run's control stages, such as `blind`, on that run's own questions."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from statistics import fmean
from typing import Any, Protocol

from more_itertools import map_reduce

from tellback.results import kinds, migration
from tellback.results.notes import Note
from tellback.results.observed import Observed
from tellback.results.record import TaskRecord
from tellback.results.scored import Scored
from tellback.results.unfinished import MAX_UNFINISHED
from tellback.tasks.control_tasks import list_requested_controls, parse_word_limit
from tellback.utils.errors import InputError


@dataclass(frozen=True)
class Baseline:
    """A control or another system, scored by a run's headline metric."""

    label: str
    observed: Observed | None = None  # its value on each item, without which it gets no column
    fixed_value: float | None = None  # in place of `observed`, such as a published score
    is_ranked: bool = False  # a control that sees nothing is never marked best
    is_separate_task: bool = False  # then the table already has columns for it
    word_limit: int | None = None  # to which each caption was cut
    scored: Scored | None = None  # for a word limit, the replies to the cut captions


class StageResult(Protocol):
    @property
    def name(self) -> str:
        """The name of the run's checkpoint."""

    @property
    def record(self) -> TaskRecord:
        """The stage's entry in run.json."""

    @property
    def scored(self) -> Scored:
        """The stage's replies and their scores."""


def is_control_of(control: TaskRecord, record: TaskRecord) -> bool:
    """Returns whether a stage is a control of `record`, on its questions and with its reader. An
    audit may have left one that is not."""
    has_its_questions = control.control_items in (None, record.provenance.questions)
    if control.control_of != record.label or not has_its_questions:
        return False
    first, second = (
        (each.model and each.model.identity, each.asked_generation_kwargs)
        for each in (record, control)
    )
    return control.answered_by == "model" or first == second


def score_controls(
    run: StageResult, controls: Sequence[StageResult]
) -> tuple[list[Baseline], list[Note]]:
    """Returns a baseline for each of a run's controls, and the notes on their replies."""
    scored, notes, separate = run.scored, list[Note](), []
    by_question = migration.read_old_control_scores(run.record)
    observed: dict[str, Observed] = {}
    with_cut_captions: dict[str, Scored] = {}
    for control in controls:
        with suppress(InputError):  # its files are lost, which a note below says
            name = str(control.scored.task.control)
            if not control.record.control_of:
                scores = control.scored.observed(scored.headline[1])
                separate.append(Baseline(f"{name}: {control.name}", scores, is_separate_task=True))
                continue
            if control.scored.task.has_varying_items:
                observed[name] = control.scored.observed()
            else:
                by_question[name] = average_by_question(control.scored)
            if parse_word_limit(name):
                with_cut_captions[name] = control.scored
            notes += _list_gaps(control, _format_label(name))
    for name, values in by_question.items():
        pairs = ((doc, values.get(doc["id"])) for doc in scored.docs)
        observed[name] = Observed.of(scored.metric, pairs)
    for name in list_requested_controls(scored.task, run.record.options):
        if name not in observed:
            notes.append(kinds.CONTROL_LOST(control=_format_label(name)))
    baselines = [
        Baseline(
            _format_label(name),
            observed[name],
            is_ranked=name != "blind",
            word_limit=parse_word_limit(name),
            scored=with_cut_captions.get(name),
        )
        for name in sorted(observed, key=lambda name: (parse_word_limit(name) or 0, name))
    ]
    return baselines + separate, notes


def average_by_question(control: Scored) -> dict[str, Any]:
    """Returns a control's headline value for each question, as a mean if it asked several times."""
    observed = control.observed()
    ids = (doc.get("request_id", doc["id"]) for doc in observed.items.docs)
    by_id = map_reduce(zip(ids, observed.observations, strict=True), itemgetter(0), itemgetter(1))
    return {name: fmean(values) if len(values) > 1 else values[0] for name, values in by_id.items()}


def _format_label(control: str) -> str:
    """Returns a control's name for display, with spaces for underscores."""
    return control.replace("_", " ")


def _list_gaps(control: StageResult, label: str) -> Iterator[Note]:
    """Yields notes on a control's unparsed replies, withheld score and captions without items."""
    scored, total = control.scored, len(control.scored.docs)
    count = sum(o.get("unparsed", 0) - o.get("partly_read", 0) for _, o in scored.marked())
    if count:
        kind = kinds.CONTROL_LEFT_OUT if scored.left_out else kinds.CONTROL_UNREAD
        what, is_many = "items, whose replies are unparsed", count > MAX_UNFINISHED * total
        yield kind(count=count, total=total, control=label, what=what, is_warning=is_many)
    if why := scored.withheld.get(scored.metric.name):
        yield kinds.WITHHELD(metrics=f"the {label} score", why=why)
    for note in control.record.typed_caveats:
        if note.kind == kinds.NO_DOCUMENTS.name:
            what = "captions, which gave nothing to ask about"
            yield kinds.CONTROL_LEFT_OUT(
                count=note.count, total=note.total, control=label, what=what
            )
