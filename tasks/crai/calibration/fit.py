"""Fit a calibrator on train, apply it to another split, and lay out what came of it."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from tellback.judging.agreement import Dimensions, agreement
from tellback.judging.calibrator import Calibrator
from tellback.judging.controls import Evaluation, summary_of
from tellback.judging.records import Calibration, calibration_tables
from tellback.judging.ridge import (
    SYSTEM,
    JudgedItems,
    Predictions,
    Ridge,
    check_alpha,
    predict_all,
)
from tellback.results.notes import Note, NoteKind, add_notes
from tellback.tasks.crai import data
from tellback.tasks.crai.calibration.judges import Judge
from tellback.tasks.crai.scoring import DIMENSIONS, LARGEST_ERROR, WEIGHTS, Scores, composite
from tellback.utils.errors import InputError, first_few
from tellback.utils.files import file_digest
from tellback.utils.stats.correlations import Floats
from tellback.utils.stats.intervals import TRUSTED_CLUSTERS

TRAIN_SPLIT = "train"
RUBRIC = Dimensions(DIMENSIONS, (0, 1), LARGEST_ERROR, composite, list(WEIGHTS.values()))
_TRAIN_UNPARSED = NoteKind(
    "train_unparsed", "{count} train item(s) are unparsed and fit only the controls[: {ids}]."
)
_FEW_PHOTOS = NoteKind(
    "few_reference_images",
    "{count} reference images are too few for an interval to be trusted; it takes about {total}.",
)


class CraiCalibrator(Calibrator):
    format_version: Literal[1] = 1
    train_photos: dict[str, str | None]  # each reference photo's id, and its file's digest

    @property
    def dimension_names(self) -> Sequence[str]:
        return DIMENSIONS


def as_rows(scores: Iterable[Scores]) -> Floats:
    return np.array([[each[name] for name in DIMENSIONS] for each in scores])


def evaluation(items: JudgedItems, predicted: Predictions, gold: Sequence[Scores]) -> Evaluation:
    stated = [scores["composite"] for scores in gold]
    return Evaluation(items, predicted, as_rows(gold), stated, "reference images")


@dataclass(frozen=True)
class Split:
    folder: Path
    triples: list[data.Triple]

    @classmethod
    def load(cls, root: str | Path | None, name: str) -> "Split":
        folder = data.split_folder(root, name)
        return cls(folder, data.load(folder))

    def only(self, ids: Container[str]) -> "Split":
        return Split(self.folder, [triple for triple in self.triples if triple.id in ids])

    def photos(self) -> dict[str, str | None]:
        found = {t.image_id: data.find_image(self.folder, "ref", t.image_id) for t in self.triples}
        return {name: file_digest(path) if path else None for name, path in found.items()}

    def levels(self, covariate: str) -> list[str]:
        for triple in self.triples:
            if covariate not in triple.labels:
                raise triple.row.error(
                    f"no value for the covariate '{covariate}'. Add it, or choose another column "
                    f"with --covariate ({first_few(triple.labels, 8)})."
                )
        return [triple.labels[covariate] for triple in self.triples]

    def items(self, judges: Sequence[Judge], covariate: str) -> JudgedItems:
        for judge in judges:
            if missing := [t.id for t in self.triples if t.id not in judge.scores]:
                raise InputError(
                    f"{judge.source}: no scores for {len(missing)} of the {len(self.triples)} ids "
                    f"of {self.folder.name}: {first_few(missing)}. Judge the whole split."
                )
        levels = zip(self.triples, self.levels(covariate), strict=True)
        scores = ([judge.scores[triple.id] for triple in self.triples] for judge in judges)
        return JudgedItems.of(
            RUBRIC,
            [(triple.id, triple.image_id, level) for triple, level in levels],
            [[[s[name] for name in DIMENSIONS] if s else None for s in each] for each in scores],
        )


def check_train(train: Split, covariate: str, alpha: float | None) -> None:
    check_alpha(alpha)
    if train.triples[0].gold is None:
        raise InputError(f"{train.folder}: has no gold_human.tsv to fit to. Add it.")
    train.levels(covariate)


def refuse_leakage(train_photos: dict[str, str | None], split: Split) -> None:
    digests = set(filter(None, train_photos.values()))
    if shared := [n for n, d in split.photos().items() if n in train_photos or d in digests]:
        raise InputError(
            f"{split.folder}: this split leaks into train, since {len(shared)} reference image(s) "
            f"are also in train, by id or by content: {first_few(shared)}. Keep each image's "
            "items within one split."
        )


def fit(
    train: Split, judges: Sequence[Judge], covariate: str, alpha: float | None
) -> tuple[CraiCalibrator, list[Note]]:
    check_train(train, covariate, alpha)
    items = train.items(judges, covariate)
    if len(set(items.clusters[items.is_parsed])) < 2:
        raise InputError(
            f"{judges[0].source}: parsed scores for fewer than two reference images of train, too "
            "few to fit. For a judge that cannot keep to JSON, use --task crai_dimensions."
        )
    human = [triple.gold for triple in train.triples if triple.gold]
    gold, stated = as_rows(human), [scores["composite"] for scores in human]
    systems = Ridge.with_alpha(alpha).fit(items, gold)
    chosen = Ridge({name: system.alpha for name, system in systems.items()})
    validated = {
        name: agreement(RUBRIC.overall(predicted), stated)
        for name, predicted in (chosen.out_of_fold(items, gold) or {}).items()
    }
    calibrator = CraiCalibrator(
        covariate=covariate,
        levels=items.known_levels,
        judges=[judge.origin.name for judge in judges],
        setups=[dict(judge.origin.setup) for judge in judges],
        train_photos=train.photos(),
        systems=systems,
        cross_validation={
            n: {"spearman": f["spearman"], "mae": f["mae"]} for n, f in validated.items()
        },
    )
    unparsed = items.ids[~items.is_parsed].tolist()
    notes = [note for judge in judges for note in judge.origin.notes]
    return calibrator, notes + ([_TRAIN_UNPARSED(unparsed)] if unparsed else [])


def apply(
    calibrator: CraiCalibrator, split: Split, judges: Sequence[Judge]
) -> tuple[dict[str, Scores], Calibration]:
    """The system's predictions for every item of the split, and the figures around them."""
    if len(judges) != len(calibrator.judges):
        raise InputError(
            f"The fit has {len(calibrator.judges)} judge(s) and --apply has {len(judges)}. "
            "Give one file for each, in the same order."
        )
    notes = [
        note
        for index, judge in enumerate(judges)
        for note in calibrator.check_judge(index, judge.origin, judge.source)
    ]
    refuse_leakage(calibrator.train_photos, split)
    items, name = split.items(judges, calibrator.covariate), split.folder.name
    predicted = predict_all(calibrator.systems, items)
    result = summary_of(calibrator, items, "crai", name, notes)
    if gold := [triple.gold for triple in split.triples if triple.gold]:
        evaluated = evaluation(items, predicted, gold)
        evaluated.add_to(result, [judge.origin.name or f"in {judge.source}" for judge in judges])
        result["categories"] = evaluated.by_label([t.labels.get("category") for t in split.triples])
        if (photos := len(set(items.clusters))) < TRUSTED_CLUSTERS:
            add_notes(result, [_FEW_PHOTOS(count=photos, total=TRUSTED_CLUSTERS)])
    title = f"Composite on {name}; CV is on train, by reference image, and optimistic"
    result["tables"] = calibration_tables(result, title, str.upper)
    scores = (dict(zip(DIMENSIONS, row, strict=True)) for row in predicted[SYSTEM].tolist())
    return dict(zip(items.ids, scores, strict=True)), result
