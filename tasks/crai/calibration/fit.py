"""Fit a calibrator on train, apply it to another split, and lay out what came of it."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tellback.results.notes import Note, NoteKind, add_notes
from tellback.tasks.crai import data
from tellback.tasks.crai.calibration import controls
from tellback.tasks.crai.calibration.calibrator import (
    SYSTEM,
    Calibrator,
    JudgedItem,
    fit_systems,
    out_of_fold,
)
from tellback.tasks.crai.calibration.judges import Judge
from tellback.tasks.crai.calibration.records import Calibration, System, calibration_tables
from tellback.tasks.crai.scoring import DIMENSIONS, Scores
from tellback.utils.errors import InputError, first_few
from tellback.utils.files import file_digest
from tellback.utils.stats.intervals import TRUSTED_CLUSTERS

TRAIN_SPLIT = "train"
_TRAIN_UNPARSED = NoteKind(
    "train_unparsed", "{count} train item(s) are unparsed and fit only the controls[: {ids}]."
)
_FROM_COVARIATE = NoteKind(
    "from_covariate_alone",
    "{count} item(s) had an unparsed reply, are predicted from their {covariate} alone, and are "
    "left out of raw[: {every}].",
)
_UNSEEN_LEVELS = NoteKind(
    "unseen_levels", "Train lacks the {covariate} {ids}, which therefore has no effect."
)
_FEW_PHOTOS = NoteKind(
    "few_reference_images",
    "{count} reference images are too few for an interval to be trusted; it takes about {total}.",
)
_LEAST_ALPHA = 1e-6  # a full one-hot beside an intercept is singular without a penalty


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

    def items(self, judges: Sequence[Judge], covariate: str) -> list[JudgedItem]:
        for judge in judges:
            if missing := [t.id for t in self.triples if t.id not in judge.scores]:
                raise InputError(
                    f"{judge.source}: no scores for {len(missing)} of the {len(self.triples)} ids "
                    f"of {self.folder.name}: {first_few(missing)}. Judge the whole split."
                )
        return [
            JudgedItem(t.id, t.image_id, level, tuple(judge.scores[t.id] for judge in judges))
            for t, level in zip(self.triples, self.levels(covariate), strict=True)
        ]


def check_train(train: Split, covariate: str, alpha: float | None) -> None:
    if alpha is not None and not _LEAST_ALPHA <= alpha < math.inf:
        raise InputError(f"--alpha is {alpha}. Give a number of {_LEAST_ALPHA:g} or more.")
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
) -> tuple[Calibrator, list[Note]]:
    check_train(train, covariate, alpha)
    items = train.items(judges, covariate)
    if len({item.photo for item in items if item.is_parsed}) < 2:
        raise InputError(
            f"{judges[0].source}: parsed scores for fewer than two reference images of train, too "
            "few to fit. For a judge that cannot keep to JSON, use --task crai_dimensions."
        )
    human = [triple.gold for triple in train.triples if triple.gold]
    gold = np.array([[scores[name] for name in DIMENSIONS] for scores in human])
    systems = fit_systems(items, gold, alpha)
    stated = np.array([scores["composite"] for scores in human])
    validated = {
        name: controls.agreement(controls.composites(predicted), stated)
        for name, predicted in (out_of_fold(items, gold, systems) or {}).items()
    }
    if validated:  # a constant differs between folds, which is no ranking
        validated["train_mean"]["spearman"] = None
    calibrator = Calibrator(
        covariate=covariate,
        levels=sorted({item.level for item in items}),
        judges=[judge.name for judge in judges],
        setups=[dict(judge.setup) for judge in judges],
        train_photos=train.photos(),
        systems=systems,
        cross_validation={
            n: {"spearman": f["spearman"], "mae": f["mae"]} for n, f in validated.items()
        },
    )
    unparsed = [item.id for item in items if not item.is_parsed]
    notes = [note for judge in judges for note in judge.notes]
    return calibrator, notes + ([_TRAIN_UNPARSED(unparsed)] if unparsed else [])


def apply(
    calibrator: Calibrator, split: Split, judges: Sequence[Judge]
) -> tuple[dict[str, Scores], Calibration]:
    """The system's predictions for every item of the split, and the figures around them."""
    warnings = _check_judges(calibrator, judges)
    refuse_leakage(calibrator.train_photos, split)
    items = split.items(judges, calibrator.covariate)
    predicted = calibrator.predict(items)
    result: Calibration = {
        "title": f"crai calibration · {split.folder.name} · n = {len(items)}",
        "split": split.folder.name,
        "n": len(items),
        "covariate": calibrator.covariate,
        "systems": {
            name: System(
                spearman=None,
                mae=None,
                alpha=calibrator.systems[name].alpha if name != "raw" else None,
                cv=calibrator.cross_validation.get(name, {}),
            )
            for name in predicted
        },
        "verdict": "This split has no gold, so it cannot tell whether the judge beats the control.",
        "from_covariate_alone": [item.id for item in items if not item.is_parsed],
        "unseen_levels": sorted({item.level for item in items} - set(calibrator.levels)),
        "tables": [],
        "notes": [],
        "typed_notes": [],
        "files": {},
    }
    add_notes(result, warnings + _notes(result))
    if gold := [triple.gold for triple in split.triples if triple.gold]:
        _evaluate(result, controls.Evaluation(items, predicted, gold), split, judges)
    result["tables"] = calibration_tables(result)
    scores = map(controls.as_scores, predicted[SYSTEM])
    return dict(zip((item.id for item in items), scores, strict=True)), result


def _check_judges(calibrator: Calibrator, judges: Sequence[Judge]) -> list[Note]:
    if len(judges) != len(calibrator.judges):
        raise InputError(
            f"The fit has {len(calibrator.judges)} judge(s) and --apply has {len(judges)}. "
            "Give one file for each, in the same order."
        )
    setups = calibrator.setups or [{}] * len(judges)
    fitted = zip(judges, calibrator.judges, setups, strict=False)
    return [
        n
        for judge, name, setup in fitted
        for n in [*judge.check_against(name, setup), *judge.notes]
    ]


def _evaluate(
    result: Calibration, evaluation: controls.Evaluation, split: Split, judges: Sequence[Judge]
) -> None:
    for name, figures in result["systems"].items():
        figures.update(evaluation.system(name))
    result["difference"] = evaluation.against_control()
    names = [judge.name or f"in {judge.source}" for judge in judges]
    result["verdict"] = controls.verdict(result["difference"], result["covariate"], names)
    result["within"] = evaluation.by_label([item.level for item in evaluation.items])
    result["categories"] = evaluation.by_label([t.labels.get("category") for t in split.triples])
    if evaluation.photos < TRUSTED_CLUSTERS:
        add_notes(result, [_FEW_PHOTOS(count=evaluation.photos, total=TRUSTED_CLUSTERS)])


def _notes(result: Calibration) -> list[Note]:
    covariate, notes = result["covariate"], []
    if alone := result["from_covariate_alone"]:
        notes.append(_FROM_COVARIATE(alone, covariate=covariate, every=", ".join(alone)))
    if unseen := result["unseen_levels"]:
        notes.append(_UNSEEN_LEVELS(unseen, covariate=covariate))
    return notes
