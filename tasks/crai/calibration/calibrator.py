"""One ridge regression per dimension, from a judge's raw scores to the human ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, FiniteFloat, ValidationError, model_validator

from tellback.tasks.crai.scoring import DIMENSIONS, WEIGHTS, Scores
from tellback.utils.errors import InputError
from tellback.utils.files.text import read_json

Floats = NDArray[np.float64]

ALPHAS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 1000.0)
FOLDS = 6
SYSTEM, CONTROL = "calibrated_version", "version_only"
# Whether each fitted system sees the judges' scores, and whether it sees the covariate.
INPUTS = {
    "calibrated": (True, False),
    SYSTEM: (True, True),
    CONTROL: (False, True),
    "train_mean": (False, False),
}


@dataclass(frozen=True)
class JudgedItem:
    """All that a prediction may depend on. Human scores are kept apart, so none can leak."""

    id: str
    photo: str
    level: str  # of the covariate, which is the caption's version unless another is chosen
    judges: tuple[Scores | None, ...]

    @property
    def is_parsed(self) -> bool:
        return None not in self.judges


class Linear(BaseModel):
    """Feature weights for each dimension, in the order of `features`."""

    alpha: FiniteFloat | None
    features: list[str]
    intercepts: dict[str, FiniteFloat]
    weights: dict[str, list[FiniteFloat]]

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        complete = set(self.intercepts) == set(self.weights) == set(DIMENSIONS)
        if not complete or any(len(row) != len(self.features) for row in self.weights.values()):
            raise ValueError("each dimension needs an intercept and a weight for every feature")
        return self

    def predict(self, items: Sequence[JudgedItem]) -> Floats:
        weights = np.array([self.weights[name] for name in DIMENSIONS])
        intercepts = np.array([self.intercepts[name] for name in DIMENSIONS])
        return np.asarray(np.clip(_matrix(items, self.features) @ weights.T + intercepts, 0, 1))


class Calibrator(BaseModel):
    """Saved as plain JSON. This is a stored format, which every later release must open."""

    model_config = ConfigDict(extra="ignore")

    format_version: Literal[1] = 1
    covariate: str
    levels: list[str]
    judges: list[str | None]  # the models' names, where the scores came from run folders
    setups: list[dict[str, str]] = []  # digests of each one's rubric, weights and decoding
    train_photos: dict[str, str | None]  # each reference photo's id, and its file's digest
    systems: dict[str, Linear]
    cross_validation: dict[str, dict[str, float | None]] = {}

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        for name, inputs in INPUTS.items():
            expected = _features(len(self.judges), self.levels, *inputs)
            if name not in self.systems or self.systems[name].features != expected:
                raise ValueError(f"the system '{name}' is missing or has other features")
        return self

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_json(path))
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(
                f"{path}: not a calibrator that this release can read "
                f"({'.'.join(map(str, first['loc']))}: {first['msg']}). Fit it again."
            ) from None

    def predict(self, items: Sequence[JudgedItem]) -> dict[str, Floats]:
        return _predict_all(self.systems, items)


def fit_systems(
    items: Sequence[JudgedItem], gold: Floats, alpha: float | None
) -> dict[str, Linear]:
    """Without `alpha`, each system takes the one with the least cross-validated error."""
    levels = sorted({item.level for item in items})
    systems = {}
    for name, inputs in INPUTS.items():
        features = _features(len(items[0].judges), levels, *inputs)
        usable = [index for index, item in enumerate(items) if item.is_parsed or not inputs[0]]
        part = [items[index] for index in usable]
        chosen = alpha if alpha is not None else _best_alpha(part, gold[usable], features)
        systems[name] = _fit(part, gold[usable], features, chosen)
    return systems


def out_of_fold(
    items: Sequence[JudgedItem], gold: Floats, systems: dict[str, Linear]
) -> dict[str, Floats] | None:
    """Each train item predicted by systems that saw nothing of its photo."""
    predicted = {name: np.zeros_like(gold) for name in ["raw", *INPUTS]}
    for kept, held in _folds(items):
        refitted = {}
        for name, system in systems.items():
            usable = [i for i in kept if items[i].is_parsed or not INPUTS[name][0]]
            if not usable:
                return None
            part = [items[index] for index in usable]
            refitted[name] = _fit(part, gold[usable], system.features, system.alpha or 0.0)
        for name, scores in _predict_all(refitted, [items[index] for index in held]).items():
            predicted[name][held] = scores
    return predicted


def _predict_all(systems: dict[str, Linear], items: Sequence[JudgedItem]) -> dict[str, Floats]:
    """`raw` is the judges' mean, and NaN for an unparsed item; the others use the control there."""
    unparsed = np.array([not item.is_parsed for item in items])
    judged = _matrix(items, _features(len(items[0].judges), [], True, False))
    predicted = {"raw": judged.reshape(len(items), -1, len(DIMENSIONS)).mean(axis=1)}
    predicted["raw"][unparsed] = np.nan
    predicted |= {name: systems[name].predict(items) for name in INPUTS}
    for name in ("calibrated", SYSTEM):
        predicted[name][unparsed] = predicted[CONTROL][unparsed]
    return predicted


def _features(judges: int, levels: Sequence[str], scores: bool, covariate: bool) -> list[str]:
    names = [f"judge{n}.{name}" for n in range(1, judges + 1) for name in DIMENSIONS]
    return (names if scores else []) + ([f"level={level}" for level in levels] if covariate else [])


def _matrix(items: Sequence[JudgedItem], features: Sequence[str]) -> Floats:
    rows = []
    for item in items:
        known = {f"level={item.level}": 1.0}
        for number, scores in enumerate(item.judges, 1):
            known |= {f"judge{number}.{name}": score for name, score in (scores or {}).items()}
        rows.append([known.get(feature, 0.0) for feature in features])
    return np.array(rows, dtype=np.float64).reshape(len(items), len(features))


def _fit(items: Sequence[JudgedItem], gold: Floats, features: list[str], alpha: float) -> Linear:
    from sklearn.linear_model import Ridge

    weights, intercepts = np.zeros((len(DIMENSIONS), 0)), gold.mean(axis=0)
    if features:
        ridge = Ridge(alpha=alpha, solver="svd").fit(_matrix(items, features), gold)
        weights, intercepts = ridge.coef_, ridge.intercept_
    return Linear(
        alpha=alpha if features else None,
        features=features,
        intercepts=dict(zip(DIMENSIONS, intercepts.tolist(), strict=True)),
        weights=dict(zip(DIMENSIONS, weights.tolist(), strict=True)),
    )


def _best_alpha(items: Sequence[JudgedItem], gold: Floats, features: list[str]) -> float:
    from sklearn.linear_model import Ridge

    if not features:
        return 0.0
    matrix, errors = _matrix(items, features), np.zeros(len(ALPHAS))
    weights = np.array(list(WEIGHTS.values()))
    # One fit for all: each alpha gets its own copy of the five targets.
    ridge = Ridge(alpha=np.repeat(ALPHAS, len(DIMENSIONS)), solver="svd")
    for kept, held in _folds(items):
        ridge.fit(matrix[kept], np.tile(gold[kept], len(ALPHAS)))
        predicted = np.clip(ridge.predict(matrix[held]), 0, 1).reshape(len(held), len(ALPHAS), -1)
        errors += (((predicted - gold[held, None]) @ weights) ** 2).sum(axis=0)
    return ALPHAS[int(np.argmin(errors.round(12)))]


def _folds(items: Sequence[JudgedItem]) -> list[tuple[list[int], list[int]]]:
    from sklearn.model_selection import GroupKFold

    photos = [item.photo for item in items]
    splits = GroupKFold(min(FOLDS, len(set(photos)))).split(photos, groups=photos)
    return [(kept.tolist(), held.tolist()) for kept, held in splits]
