"""The parameters, input validation and padding that the scikit-learn estimators share."""

import itertools
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Self, get_args

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted, validate_data

from brainpace.runtime.threads import limit_solver_threads
from rvfl_plus.config import ACTIVATIONS, CascadeScores, Stopping
from rvfl_plus.core import cascade
from rvfl_plus.core.cascade import Architecture, Penalty
from rvfl_plus.core.padding import pad_rows, round_up_row_count
from rvfl_plus.core.self_paced import MethodSpec
from rvfl_plus.core.solve import require_finite
from rvfl_plus.estimators.fit import (
    SCORED_ROW_COUNT,
    EstimatorFit,
    TrainingData,
    compute_network_scores,
    fit_network,
)

POSITIVE_INTEGER = Interval(Integral, 1, None, closed="left")
_POSITIVE = Interval(Real, 0, None, closed="neither")
_AUTO_OR_POSITIVE = [StrOptions({"auto"}), _POSITIVE]
_RIDGES = np.logspace(-2.5, 3.5, 9)
_EPSILONS = np.logspace(3, -1, 5)
_PREDICTION_BATCH_SIZE = 8192
# Smaller tables share compiled code. With the default 100 hidden units, this size solves the dual.
_MIN_ROW_COUNT = 112


def _round_up_table_rows(row_count: int) -> int:
    return round_up_row_count(max(row_count, _MIN_ROW_COUNT))


def _validate_sample_weight(sample_weight: Any, row_count: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(row_count, np.float32)
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float32, input_name="sample_weight"
    )
    if weights.shape != (row_count,) or weights.min() < 0:
        raise ValueError(
            f"`sample_weight` must be non-negative with shape ({row_count},); "
            f"got shape {weights.shape} and minimum {weights.min()}."
        )
    if not weights.any():
        raise ValueError("Sample weights must contain at least one non-zero number.")
    return weights


def _sample_row_swaps(seed: int, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the destination and source indices that move a random sample to the leading rows."""
    size = min(row_count, SCORED_ROW_COUNT)
    sample = np.random.default_rng(seed).choice(row_count, size, replace=False)
    swap_out, swap_in = np.setdiff1d(np.arange(size), sample), sample[sample >= size]
    return np.r_[swap_out, swap_in], np.r_[swap_in, swap_out]


@dataclass(repr=False, eq=False, kw_only=True)
class Estimator(BaseEstimator):
    """Base class. Subclasses define `_encode_targets`, `_solve` and `_score_batch`."""

    ridge: float | str = "auto"
    standardize: bool = True
    random_state: Any = 0

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "n_hidden": [POSITIVE_INTEGER],
        "activation": [StrOptions(set(ACTIVATIONS))],
        "ridge": _AUTO_OR_POSITIVE,
        "epsilon": _AUTO_OR_POSITIVE,
        "weight_scale": _AUTO_OR_POSITIVE,
        "standardize": ["boolean"],
        "class_weight": [StrOptions({"balanced"}), dict, None],
        "random_state": ["random_state"],
        "gamma": [_POSITIVE, None],
        "n_layers": [POSITIVE_INTEGER],
        "n_columns": [POSITIVE_INTEGER],
        "cascade_epsilon": _AUTO_OR_POSITIVE,
        "cascade_scores": [StrOptions(set(get_args(CascadeScores)))],
        "shares": ["array-like"],
        "stopping": [StrOptions(set(get_args(Stopping)))],
    }

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Tune the "auto" parameters by leave-one-out, and fit.

        Args:
            X: Features, shape (n, d).
            y: Labels or targets, shape (n,). A regressor also takes shape (n, outputs).
            sample_weight: Non-negative weights, shape (n,).

        Returns:
            The estimator.
        """
        return self._fit(X, y, sample_weight, None)

    def _validate_inputs(
        self, X: Any, y: Any, sample_weight: Any, **checks: bool
    ) -> tuple[np.ndarray, ...]:
        X, y = validate_data(self, X, y, dtype=[np.float64, np.float32], **checks)
        return X, y, _validate_sample_weight(sample_weight, len(X))

    def _list_candidates(self, weights: np.ndarray, has_privileged: bool) -> Penalty:
        """Return the values among which "auto" selects."""
        epsilon = getattr(self, "epsilon", "auto")
        ridges = _RIDGES * weights[weights > 0].mean() if self.ridge == "auto" else [self.ridge]
        epsilons = _EPSILONS[: None if has_privileged else 1] if epsilon == "auto" else [epsilon]
        return Penalty(*np.array(list(itertools.product(ridges, epsilons)), np.float32).T)

    def _fit(self, X: Any, y: Any, sample_weight: Any, privileged: Any) -> Self:
        self._validate_params()
        X, targets, weights = self._encode_targets(X, y, sample_weight)
        row_count, padded_count = len(X), _round_up_table_rows(len(X))
        if privileged is None:
            privileged = np.zeros((row_count, 0))
        else:
            privileged = check_array(np.column_stack([privileged]), input_name="privileged")
            check_consistent_length(X, privileged)
            privileged = privileged - privileged[0] * self.standardize
        # Subtracted in float64: a column such as a timestamp would lose its variance in float32.
        self.origin_ = X[weights.argmax()] * self.standardize
        seed = self.random_state
        self.seed_ = int(
            seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31 - 1)
        )
        arrays: list[Any] = [self._shift_and_pad(X, padded_count)]
        for array in (privileged, targets, weights):
            arrays.append(pad_rows(np.asarray(array, np.float32), padded_count))
        destination_indices, source_indices = _sample_row_swaps(self.seed_, row_count)
        for array in arrays:
            array[destination_indices] = array[source_indices]
        candidates = self._list_candidates(weights, privileged.shape[1] > 0)
        with limit_solver_threads(
            min(row_count, X.shape[1] + getattr(self, "n_hidden", row_count))
        ):
            result = jax.tree.map(np.array, self._solve(TrainingData(*arrays), candidates))
        require_finite(*jax.tree.leaves(result))
        self._store_fit(result)
        if result.pacing is not None:
            order = np.arange(row_count)
            order[destination_indices] = source_indices
            self.round_ = result.pacing.round_index.item()
            self.admitted_ = result.pacing.selection_mask[order]
            self.losses_ = result.pacing.losses[order]
        return self

    def _store_fit(self, result: Any) -> None:
        """Set the fitted attributes from an `EstimatorFit` of host arrays."""
        self.scaler_, self.model_ = result.scaler, result.model
        self.ridge_, self.epsilon_ = result.penalty.ridge.item(), result.penalty.epsilon.item()
        if result.inverse_temperature is not None:
            self.inverse_temperature_ = result.inverse_temperature.item()

    def _shift_and_pad(self, X: np.ndarray, row_count: int) -> Float[np.ndarray, "rows d"]:
        """Columns are padded too, because a selector's output width can differ in every fold."""
        shifted = np.zeros((row_count, round_up_row_count(X.shape[1])), np.float32)
        np.subtract(X, self.origin_, out=shifted[: len(X), : X.shape[1]], casting="same_kind")
        return shifted

    def _compute_scores(self, X: Any) -> Float[np.ndarray, "n outputs"]:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=[np.float64, np.float32], reset=False)
        size = min(_round_up_table_rows(len(X)), _PREDICTION_BATCH_SIZE)
        batches = [
            self._score_batch(self._shift_and_pad(X[start : start + size], size))
            for start in range(0, len(X), size)
        ]
        return np.concatenate(batches)[: len(X)].astype(float)


@dataclass(repr=False, eq=False)
class RandomNetwork(Estimator):
    """Base class of the estimators with a random hidden layer."""

    n_hidden: int = 100
    _: KW_ONLY
    activation: str = "sigmoid"
    weight_scale: float | str = "auto"

    def _build_method(self, **changes: Any) -> MethodSpec:
        hidden_count = int(self.n_hidden)
        return MethodSpec(
            Architecture(hidden_count=hidden_count, activation=self.activation, **changes)
        )

    def _solve(self, data: TrainingData, candidates: Penalty) -> EstimatorFit:
        method, widths = self._build_method(), (self.n_features_in_, data.privileged.shape[1])
        # For z-scored features, "auto" gives pre-activations with an SD of about 2.
        scales = tuple(
            (12 / max(width, 1)) ** 0.5 if self.weight_scale == "auto" else float(self.weight_scale)
            for width in widths
        )
        random_weights = cascade.sample_random_weights(
            self.seed_, method.architecture, *widths, data.targets.shape[1], scales
        )
        random_weights = cascade.pad_input_weights(random_weights, data.x.shape[1])
        is_classifier, standardizes = isinstance(self, ClassifierMixin), bool(self.standardize)
        return fit_network(method, is_classifier, standardizes, random_weights, data, candidates)

    def _score_batch(self, x: np.ndarray) -> jax.Array:
        return compute_network_scores(self.activation, self.scaler_, self.model_, x)


@dataclass(repr=False, eq=False, kw_only=True)
class PrivilegedEstimator(Estimator):
    """Base class of the estimators whose `fit` takes privileged features."""

    epsilon: float | str = "auto"

    # Requested by default, so that metadata routing needs no `set_fit_request`.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"privileged": True}

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        privileged: ArrayLike | None = None,
    ) -> Self:
        """Tune the "auto" parameters by leave-one-out, and fit.

        Args:
            X: Features, shape (n, d).
            y: Labels or targets, shape (n,). A regressor also takes shape (n, outputs).
            sample_weight: Non-negative weights, shape (n,).
            privileged: Features that only training uses, shape (n,) or (n, p).

        Returns:
            The estimator.
        """
        return self._fit(X, y, sample_weight, privileged)
