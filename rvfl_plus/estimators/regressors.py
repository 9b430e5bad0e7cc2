"""RVFL and RVFL+ as scikit-learn regressors, for one target or several."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin, RegressorMixin

from rvfl_plus.estimators.base import PrivilegedEstimator, RandomNetwork


@dataclass(repr=False, eq=False)
class RVFLRegressor(MultiOutputMixin, RegressorMixin, RandomNetwork):
    """Ridge regression from the features and a random hidden layer.

    It has the parameters of `RVFLClassifier`, except `class_weight`.
    """

    def _encode_targets(self, X: Any, y: Any, sample_weight: Any) -> tuple[np.ndarray, ...]:
        X, y, weights = self._validate_inputs(
            X, y, sample_weight, multi_output=True, y_numeric=True
        )
        self.target_mean_ = np.average(y, axis=0, weights=weights)
        return X, (y - self.target_mean_).reshape(len(y), -1), weights

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the targets.

        Args:
            X: Features, shape (n, d).

        Returns:
            Predictions, shape (n,) or (n, outputs) as in training.
        """
        scores = self._compute_scores(X)
        return scores.reshape(-1, *np.shape(self.target_mean_)) + self.target_mean_


@dataclass(repr=False, eq=False)
class RVFLPlusRegressor(PrivilegedEstimator, RVFLRegressor):
    """An `RVFLRegressor` that also learns from privileged features, in training only.

    Args:
        epsilon: The penalty ε of the privileged coefficients. "auto" tunes it with the ridge.
    """
