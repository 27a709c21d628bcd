"""One ridge regression for each dimension, from a judge's raw scores to the human ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, FiniteFloat, model_validator

from tellback.judging.agreement import Dimensions
from tellback.utils.errors import InputError
from tellback.utils.stats.correlations import Floats, Ints

ALPHAS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 1000.0)
FOLDS = 6
RAW, SYSTEM, CONTROL, CONSTANT = "raw", "calibrated_version", "version_only", "train_mean"
# Whether each fitted system sees the judges' scores, and whether it sees the covariate.
INPUTS = {
    "calibrated": (True, False),
    SYSTEM: (True, True),
    CONTROL: (False, True),
    CONSTANT: (False, False),
}
_MIN_ALPHA = 1e-6  # a full one-hot beside an intercept is singular without a penalty
_DECIMALS = 10  # so that a constant stays one, whatever noise the solver left in it
Predictions = dict[str, Floats]  # items × dimensions, by system
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class JudgedItems:
    """The inputs of a prediction. Human scores are kept apart, so that none can leak."""

    dimensions: Dimensions
    ids: NDArray[np.object_]
    clusters: NDArray[np.object_]
    levels: NDArray[np.object_]  # of the covariate; empty text where there is none
    scores: Floats  # items × judges × dimensions, with NaN for an unparsed reply

    @classmethod
    def from_scores(
        cls,
        dimensions: Dimensions,
        labels: Sequence[tuple[str, str, str]],  # each item's id, cluster and level
        judges: Sequence[Sequence[Sequence[float] | None]],
    ) -> Self:
        """Builds the items from each judge's score rows, in which None is an unparsed reply."""
        blank = [np.nan] * len(dimensions.names)
        scores = np.array([[row or blank for row in judge] for judge in judges], dtype=float)
        ids, clusters, levels = np.array(labels, dtype=object).T
        return cls(dimensions, ids, clusters, levels, scores.swapaxes(0, 1))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Ints | Mask) -> Self:
        columns = ("ids", "clusters", "levels", "scores")
        return replace(self, **{name: getattr(self, name)[rows] for name in columns})

    @property
    def is_parsed(self) -> Mask:
        """A mask of the items that have a score from every judge on every dimension."""
        return np.asarray(~np.isnan(self.scores).any(axis=(1, 2)))

    @property
    def known_levels(self) -> list[str]:
        """The covariate's distinct non-empty values, sorted."""
        return sorted(set(self.levels) - {""})

    def build_feature_matrix(self, features: Sequence[str]) -> Floats:
        """Builds the regression's inputs: judge scores and one-hot covariate values."""
        names = list_feature_names(self.dimensions.names, self.scores.shape[1], [], True, False)
        judged = dict(zip(names, np.nan_to_num(self.scores.reshape(len(self), -1)).T, strict=True))
        columns = [
            judged[name] if name in judged else self.levels == name.removeprefix("level=")
            for name in features
        ]
        return np.array(columns, dtype=float).reshape(len(features), len(self)).T

    @cached_property
    def folds(self) -> list[tuple[Ints, Ints]]:
        """The training rows and the held-out rows of each fold. A cluster is never divided."""
        from sklearn.model_selection import GroupKFold

        names, numbers = np.unique(self.clusters.astype(str), return_inverse=True)
        return list(GroupKFold(min(FOLDS, len(names))).split(numbers, groups=numbers))


def list_feature_names(
    dimensions: Sequence[str],
    judges: int,
    levels: Sequence[str],
    with_scores: bool,
    with_covariate: bool,
) -> list[str]:
    """Returns the regression's feature names: `judgeN.dimension` and `level=value`."""
    names = [f"judge{n}.{name}" for n in range(1, judges + 1) for name in dimensions]
    level_names = [f"level={level}" for level in levels] if with_covariate else []
    return [*names, *level_names] if with_scores else level_names


class Linear(BaseModel):
    """Feature weights for each dimension, in the order of `features`."""

    alpha: FiniteFloat | None
    features: list[str]
    intercepts: dict[str, FiniteFloat]
    weights: dict[str, list[FiniteFloat]]

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        """Raises unless each dimension has an intercept, and a weight for every feature."""
        complete = set(self.intercepts) == set(self.weights)
        if not complete or any(len(row) != len(self.features) for row in self.weights.values()):
            raise ValueError("each dimension needs an intercept and a weight for every feature")
        return self

    def predict(self, items: JudgedItems) -> Floats:
        """Predicts each item's human ratings, clipped to the rating scale."""
        weights = np.array([self.weights[name] for name in items.dimensions.names])
        intercepts = np.array([self.intercepts[name] for name in items.dimensions.names])
        predicted = items.build_feature_matrix(self.features) @ weights.T + intercepts
        return np.asarray(np.clip(predicted, *items.dimensions.scale).round(_DECIMALS))


def predict_all(systems: Mapping[str, Linear], items: JudgedItems) -> Predictions:
    """Returns every system's predictions. `raw` is the judges' mean, and NaN for an unparsed item.
    The calibrated systems fall back on the control for such an item."""
    raw, unparsed = items.scores.mean(axis=1), ~items.is_parsed
    predicted = {RAW: raw.round(_DECIMALS) if items.scores.shape[1] > 1 else raw}
    predicted |= {name: systems[name].predict(items) for name in INPUTS}
    for name in ("calibrated", SYSTEM):
        predicted[name][unparsed] = predicted[CONTROL][unparsed]
    return predicted


def check_alpha(alpha: float | None) -> None:
    """Raises if the ridge penalty is given and is too small or not finite."""
    if alpha is not None and not _MIN_ALPHA <= alpha < inf:
        raise InputError(f"--alpha is {alpha}. Give a number of {_MIN_ALPHA:g} or more.")


@dataclass(frozen=True)
class Ridge:
    # A system that is not named takes the penalty with the least cross-validated error.
    alphas: Mapping[str, float | None]
    standardises: bool = False  # so that the penalty means the same for a judge on any scale

    @classmethod
    def with_alpha(cls, alpha: float | None, *, standardises: bool = False) -> Self:
        """Returns a fitter with one penalty for all regressions. None cross-validates it."""
        return cls(dict.fromkeys(INPUTS, alpha), standardises)

    def fit(self, items: JudgedItems, human: Floats) -> dict[str, Linear]:
        """Fits each named regression to the ratings. Those on judge scores skip unparsed items."""
        systems, is_parsed, judges = {}, items.is_parsed, items.scores.shape[1]
        parsed, levels = items if is_parsed.all() else items[is_parsed], items.known_levels
        for name, inputs in INPUTS.items():
            features = list_feature_names(items.dimensions.names, judges, levels, *inputs)
            uses_scores = inputs[0]
            usable = (parsed, human[is_parsed]) if uses_scores else (items, human)
            systems[name] = self._fit_system(*usable, features, self.alphas[name])
        return systems

    def predict_out_of_fold(self, items: JudgedItems, human: Floats) -> Predictions | None:
        """Predicts each item by fits that saw nothing of its cluster. Returns None if a fold has
        no parsed item to fit to.

        A fold that people rated high is predicted from lower ratings. Pooled as they are, such
        predictions rank the folds in reverse, which hurts a control with its many ties far more
        than a judge. So each fold's fit only ranks the items, on a scale that all folds share.
        """
        if not all(items.is_parsed[train].any() for train, _ in items.folds):
            return None
        by_fold = [
            predict_all(self.fit(items[train], human[train]), items) for train, _ in items.folds
        ]
        predicted = {RAW: by_fold[0][RAW]}
        for name in INPUTS:
            predicted[name] = np.empty_like(human)
            normalised = _normalise_quantiles(np.array([fold[name] for fold in by_fold]))
            for (_, held_out), scores in zip(items.folds, normalised, strict=True):
                predicted[name][held_out] = scores[held_out]
        return predicted

    def _fit_system(
        self, items: JudgedItems, human: Floats, features: list[str], alpha: float | None
    ) -> Linear:
        """Fits one ridge regression to the ratings. Without `alpha`, it cross-validates one."""
        from sklearn import linear_model

        names = items.dimensions.names
        weights, intercepts = np.zeros((len(names), 0)), human.mean(axis=0)
        if features:
            matrix, units = items.build_feature_matrix(features), np.ones(len(features))
            if self.standardises:
                is_judged = np.char.startswith(features, "judge") & (np.ptp(matrix, axis=0) > 0)
                units[is_judged] = matrix.std(axis=0)[is_judged]
            alpha = alpha or _choose_alpha(items, matrix / units, human)
            ridge = linear_model.Ridge(alpha=alpha, solver="svd").fit(matrix / units, human)
            weights, intercepts = ridge.coef_.reshape(len(names), -1) / units, ridge.intercept_
        return Linear(
            alpha=alpha if features else None,
            features=features,
            intercepts=dict(zip(names, intercepts.tolist(), strict=True)),
            weights=dict(zip(names, weights.tolist(), strict=True)),
        )


def _normalise_quantiles(by_fold: Floats) -> Floats:
    """Replaces each score with the mean, over all folds, of the scores at its rank. The array is
    folds × items × dimensions. Tied scores stay tied."""
    by_rank, normalised = np.sort(by_fold, axis=1).mean(axis=0), np.empty_like(by_fold)
    for fold, dimension in np.ndindex(by_fold.shape[0], by_fold.shape[2]):
        scores = by_fold[fold, :, dimension]
        _, places, counts = np.unique(scores, return_inverse=True, return_counts=True)
        means = np.add.reduceat(by_rank[:, dimension], np.cumsum(counts) - counts) / counts
        normalised[fold, :, dimension] = means[places]
    return normalised.round(_DECIMALS)


def _choose_alpha(items: JudgedItems, matrix: Floats, human: Floats) -> float:
    """Returns the penalty with the least cross-validated squared error."""
    from sklearn import linear_model

    dimensions, errors = items.dimensions, np.zeros(len(ALPHAS))
    # One fit for all: each alpha gets its own copy of the targets.
    ridge = linear_model.Ridge(alpha=np.repeat(ALPHAS, len(dimensions.names)), solver="svd")
    for train, held_out in items.folds:
        ridge.fit(matrix[train], np.tile(human[train], len(ALPHAS)))
        predicted = np.clip(ridge.predict(matrix[held_out]), *dimensions.scale)
        gaps = predicted.reshape(len(held_out), len(ALPHAS), -1) - human[held_out, None]
        if dimensions.weights:
            gaps = gaps @ np.array(dimensions.weights)[:, None]
        errors += (gaps**2).sum(axis=(0, 2))
    return ALPHAS[int(np.argmin(errors.round(12)))]
