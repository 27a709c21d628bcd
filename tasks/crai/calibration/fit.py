"""CRAI's part in a calibration: its rubric, its splits and its composite."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from tellback.judging.agreement import Dimensions
from tellback.judging.calibration import Labels, apply_calibrator, fit_calibrator
from tellback.judging.calibrator import Calibrator
from tellback.judging.controls import JudgedSet
from tellback.judging.records import Calibration
from tellback.judging.ridge import SYSTEM, JudgedItems, check_alpha
from tellback.results.kinds import FEW_CLUSTERS
from tellback.results.notes import Note, NoteKind, add_notes
from tellback.tasks.crai import data
from tellback.tasks.crai.calibration.judges import CraiJudge
from tellback.tasks.crai.scoring import (
    DIMENSIONS,
    LARGEST_ERROR,
    WEIGHTS,
    Scores,
    compute_composite,
)
from tellback.utils.errors import InputError, join_few
from tellback.utils.files import file_digest
from tellback.utils.stats.correlations import Floats
from tellback.utils.stats.intervals import MIN_TRUSTED_CLUSTERS

TRAIN_SPLIT = "train"
RUBRIC = Dimensions(DIMENSIONS, (0, 1), LARGEST_ERROR, compute_composite, list(WEIGHTS.values()))
_UNRATED = dict.fromkeys([*DIMENSIONS, "composite"], np.nan)
_TRAIN_UNPARSED = NoteKind(
    "train_unparsed", "{count} train item(s) are unparsed and fit only the controls[: {ids}]."
)
_FEW_PHOTOS = NoteKind(
    "few_reference_images",
    "{count} reference images are too few for an interval to be trusted; it takes about {total}.",
    summary=FEW_CLUSTERS.summary,
)


class CraiCalibrator(Calibrator):
    min_clusters = 2
    advice_if_unparsed = "For a judge that cannot keep to JSON, use --task crai_dimensions."
    stores_cross_validation = True

    format_version: Literal[1] = 1
    train_photos: dict[str, str | None]  # each reference photo's id, and its file's digest

    @property
    def dimension_names(self) -> Sequence[str]:
        return DIMENSIONS


def to_score_matrix(scores: Iterable[Scores]) -> Floats:
    """Returns the scores as an array of items × dimensions."""
    return np.array([[row[name] for name in DIMENSIONS] for row in scores])


def attach_human_scores(
    items: JudgedItems, gold: Sequence[Scores], categories: Sequence[str | None] | None = None
) -> JudgedSet:
    stated = [scores["composite"] for scores in gold]
    return JudgedSet(items, to_score_matrix(gold), stated, "reference images", True, categories)


@dataclass(frozen=True)
class Split:
    folder: Path
    triples: list[data.Triple]

    @classmethod
    def load(cls, root: str | Path | None, name: str, options: object = None) -> "Split":
        folder = data.find_split_folder(root, name)
        return cls(folder, data.load_triples(folder, options=options))

    def select(self, ids: Container[str]) -> "Split":
        """Returns a copy of the split with only the items of these ids."""
        return Split(self.folder, [triple for triple in self.triples if triple.id in ids])

    def digest_photos(self) -> dict[str, str | None]:
        """Returns each reference photo's digest by its id, with None for a missing file."""
        paths = {t.image_id: data.find_image(self.folder, "ref", t.image_id) for t in self.triples}
        return {name: file_digest(path) if path else None for name, path in paths.items()}

    def read_levels(self, covariate: str) -> dict[str, str]:
        """Returns each item's value of the covariate by its id. Raises if an item has none."""
        for triple in self.triples:
            if covariate not in triple.labels:
                raise triple.row.error(
                    f"no value for the covariate '{covariate}'. Add it, or choose another column "
                    f"with --covariate ({join_few(triple.labels, 8)})."
                )
        return {triple.id: triple.labels[covariate] for triple in self.triples}

    def join_judges(self, judges: Sequence[CraiJudge], covariate: str) -> JudgedSet:
        """Returns the split's items with their human scores and each judge's. Raises if a judge
        lacks an item."""
        triples, by_judge = self.triples, []
        for judge in judges:
            if missing := [triple.id for triple in triples if triple.id not in judge.scores]:
                raise InputError(
                    f"{judge.source}: no scores for {len(missing)} of the {len(triples)} ids "
                    f"of {self.folder.name}: {join_few(missing)}. Judge the whole split."
                )
            scores = (judge.scores[triple.id] for triple in triples)
            by_judge.append([[row[name] for name in DIMENSIONS] if row else None for row in scores])
        levels = self.read_levels(covariate)
        labels = [(triple.id, triple.image_id, levels[triple.id]) for triple in triples]
        return attach_human_scores(
            JudgedItems.from_scores(RUBRIC, labels, by_judge),
            [triple.gold or _UNRATED for triple in triples],
            [triple.labels.get("category") for triple in triples],
        )


def check_train(train: Split, covariate: str, alpha: float | None) -> None:
    """Raises if alpha is invalid, or if the split lacks human scores or the covariate."""
    check_alpha(alpha)
    if train.triples[0].gold is None:
        raise InputError(f"{train.folder}: has no gold_human.tsv to fit to. Add it.")
    train.read_levels(covariate)


def check_leakage(train_photos: Mapping[str, str | None], split: Split) -> None:
    """Raises if the split shares a reference photo with train, by id or by content."""
    digests, photos = set(filter(None, train_photos.values())), split.digest_photos()
    if shared := [name for name in photos if name in train_photos or photos[name] in digests]:
        raise InputError(
            f"{split.folder}: this split leaks into train, since {len(shared)} reference image(s) "
            f"are also in train, by id or by content: {join_few(shared)}. Keep each image's "
            "items within one split."
        )


def fit(
    train: Split, judges: Sequence[CraiJudge], covariate: str, alpha: float | None
) -> tuple[CraiCalibrator, list[Note]]:
    """Fits a calibrator on the train split, and returns it with the notes on that split."""
    check_train(train, covariate, alpha)
    judged = train.join_judges(judges, covariate)
    calibrator = fit_calibrator(
        CraiCalibrator, judged, judges, covariate, alpha, train_photos=train.digest_photos()
    )
    notes = [note for judge in judges for note in judge.notes]
    if unparsed := judged.items.ids[~judged.items.is_parsed].tolist():
        notes.append(_TRAIN_UNPARSED(unparsed))
    return calibrator, notes


def predict_split(
    calibrator: CraiCalibrator, split: Split, judges: Sequence[CraiJudge]
) -> tuple[dict[str, Scores], Calibration]:
    """Returns the calibrated scores of the split's items by id, and the calibration's summary."""
    notes = calibrator.check_judges(judges)
    check_leakage(calibrator.train_photos, split)
    judged, name = split.join_judges(judges, calibrator.covariate), split.folder.name
    labels = Labels(
        benchmark="crai",
        split=name,
        judges=[judge.name or f"in {judge.source}" for judge in judges],
        unscored_verdict="This split has no gold, so it cannot tell whether the judge beats the "
        "control.",
        table_title=f"Composite on {name}; CV is on train, by reference image, and optimistic",
        format_dimension=str.upper,
    )
    predicted, summary = apply_calibrator(calibrator, judged, judged.is_rated, labels, notes)
    if judged.is_rated.any() and (photos := len(set(judged.items.clusters))) < MIN_TRUSTED_CLUSTERS:
        add_notes(summary, [_FEW_PHOTOS(count=photos, total=MIN_TRUSTED_CLUSTERS)])
    scores = (dict(zip(DIMENSIONS, row, strict=True)) for row in predicted[SYSTEM].tolist())
    return dict(zip(judged.items.ids, scores, strict=True)), summary
