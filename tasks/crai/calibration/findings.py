"""A run's calibrated judge beside its control, worked out from the files that the run kept."""

from pathlib import Path

import numpy as np

from tellback.results import kinds, migration
from tellback.results.notes import notes_of, warning
from tellback.results.observed import Observed
from tellback.results.task_run import TaskRun
from tellback.tasks.benchmark import Findings
from tellback.tasks.crai.calibration import controls
from tellback.tasks.crai.calibration.calibrator import CONTROL, SYSTEM, Calibrator, Item
from tellback.tasks.crai.calibration.fit import Split
from tellback.tasks.crai.scoring import DIMENSIONS
from tellback.tasks.crai.tables import read_judgements
from tellback.utils.errors import InputError
from tellback.utils.files.text import read_json

_MISSING = (
    "The version-only control is missing from {}, so its score does not show that the judge "
    "knows more than the caption's version."
)


def findings(run: TaskRun) -> Findings:
    if run.scored.docs[0]["target"] is None:
        return Findings()
    files = [run.record.file(kind) for kind in ("calibrator", "calibrated", "calibration")]
    calibrator, calibrated, summary = files
    missing = _MISSING.format(run.name)
    if not (calibrator and calibrated and summary):
        return Findings(verdict=f"{missing} Run it with --calibrate.")
    try:
        return _calibrated(run, Calibrator.load(calibrator), calibrated, summary)
    except InputError as error:
        return Findings(verdict=missing, notes=[warning(f"The calibration is left out. {error}")])


def _calibrated(run: TaskRun, fitted: Calibrator, table: Path, summary: Path) -> Findings:
    docs, scores = run.scored.docs, read_judgements(table)
    rows = [[own[name] for name in DIMENSIONS] for doc in docs if (own := scores.get(doc["id"]))]
    if len(rows) < len(docs):
        raise InputError(f"{table}: lacks some of the run's items. Run its command again.")
    levels = _levels(run, fitted.covariate)
    items = [Item(doc["id"], doc["cluster"], levels[doc["id"]], (None,)) for doc in docs]
    predicted = {SYSTEM: np.array(rows), CONTROL: fitted.systems[CONTROL].predict(items)}
    evaluation = controls.Evaluation(items, predicted, [doc["target"] for doc in docs])

    def observed(name: str) -> Observed:
        pairs = zip(evaluation.composites[name].tolist(), evaluation.human.tolist(), strict=True)
        return Observed.of(run.scored.metric, zip(docs, pairs, strict=True))

    stored = migration.calibration(read_json(summary))
    edited = [kinds.EDITED_SCORES(file=str(table))] if run.record.is_edited("calibrated") else []
    return Findings(
        systems={"calibrated": observed(SYSTEM)},
        controls={f"{fitted.covariate} only": observed(CONTROL)},
        verdict=controls.verdict(evaluation.against_control(), fitted.covariate, [run.name]),
        notes=[*notes_of(stored), *edited],
        tables=stored["tables"],
    )


def _levels(run: TaskRun, covariate: str) -> dict[str, str]:
    """A run keeps each item's version and category. Another covariate is only in the data."""
    docs = run.scored.docs
    if all(covariate in doc["groups"] for doc in docs):
        return {doc["id"]: doc["groups"][covariate] for doc in docs}
    split = Split.load(run.options.data, docs[0]["split"])
    levels = dict(
        zip((triple.id for triple in split.triples), split.levels(covariate), strict=True)
    )
    if any(doc["id"] not in levels for doc in docs):
        raise InputError(f"{split.folder}: no longer has all of the run's items.")
    return levels
