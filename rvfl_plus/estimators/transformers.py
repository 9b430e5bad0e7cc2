"""Connectivity and feature selection as scikit-learn transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import Bool
from numpy.typing import ArrayLike
from scipy.special import fdtrc
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.feature_selection import SelectorMixin
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from brainpace.evaluation.metrics import compute_nan_mean
from rvfl_plus import connectivity
from rvfl_plus.config import CONNECTIVITIES
from rvfl_plus.connectivity import Edges
from rvfl_plus.core import feature_selection
from rvfl_plus.core.padding import pad_rows, round_up_row_count
from rvfl_plus.estimators.base import POSITIVE_INTEGER

Series = Sequence[np.ndarray] | np.ndarray
_compute_f_statistic = jax.jit(feature_selection.compute_f_statistic)
_select_mrmr = jax.jit(feature_selection.select_mrmr, static_argnums=(3, 4, 5))


@dataclass(repr=False, eq=False)
class Connectivity(TransformerMixin, BaseEstimator):
    """Convert time series to edges: each matrix's upper triangle, in row-major order.

    The edges of a flat region take their training mean.

    Args:
        kind: "log_euclidean", "correlation", "fisher_z", "partial", or "tangent", whose
            reference is the geometric mean of the training scans.
        shrinkage: Weight of the identity, for "partial", "log_euclidean" and "tangent".
        normalize_frames: Whether to scale each frame to the same norm before correlating.

    Examples:
        >>> series = np.random.default_rng(0).normal(size=(3, 50, 5))
        >>> Connectivity().fit_transform(series).shape
        (3, 10)
    """

    kind: str = "log_euclidean"
    shrinkage: float = 0.5
    normalize_frames: bool = False

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "kind": [StrOptions(set(CONNECTIVITIES))],
        "shrinkage": [Interval(Real, 0, 1, closed="left")],
        "normalize_frames": ["boolean"],
    }

    def _compute_edges(self, X: Series) -> Edges:
        return connectivity.compute_connectomes(
            X, self.kind, float(self.shrinkage), bool(self.normalize_frames)
        )

    def _project_edges(self, edges: Edges) -> Edges:
        if self.kind == "tangent":
            return connectivity.project_to_tangent(edges, self.whitening_, float(self.shrinkage))
        return edges

    def fit_transform(self, X: Series, y: Any = None) -> Edges:
        """Fit, and return the edges of the training scans.

        Args:
            X: One array of shape (time, regions) for each scan.
            y: Ignored.

        Returns:
            The edges, shape (scans, edges).
        """
        self._validate_params()
        edges = self._compute_edges(X)
        if self.kind == "tangent":
            self.whitening_ = connectivity.fit_tangent_whitening(edges, float(self.shrinkage))
        edges = self._project_edges(edges)
        self.mean_ = np.nan_to_num(compute_nan_mean(edges, 0)).astype(np.float32)
        return np.where(np.isnan(edges), self.mean_, edges)

    def fit(self, X: Series, y: Any = None) -> Self:
        """Fit the mean edges, and the reference of the tangent space.

        Args:
            X: One array of shape (time, regions) for each scan.
            y: Ignored.

        Returns:
            The transformer.
        """
        self.fit_transform(X)
        return self

    def transform(self, X: Series) -> Edges:
        """Compute the edges of new scans.

        Args:
            X: One array of shape (time, regions) for each scan.

        Returns:
            The edges, shape (scans, edges).
        """
        check_is_fitted(self)
        edges = self._compute_edges(X)
        if edges.shape[1] != len(self.mean_):
            expected, actual = map(connectivity.count_regions, (len(self.mean_), edges.shape[1]))
            raise ValueError(f"`X` has {actual} regions; Connectivity was fitted with {expected}.")
        edges = self._project_edges(edges)
        return np.where(np.isnan(edges), self.mean_, edges)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags


class _Selector(SelectorMixin, BaseEstimator):
    support_: Bool[np.ndarray, " d"]

    def _prepare_inputs(self, X: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return padded features, and one-hot labels that are 0 in the padding."""
        self._validate_params()
        x, labels = validate_data(self, X, y, ensure_min_samples=2, dtype=np.float64)
        check_classification_targets(labels)
        classes, class_indices = np.unique(labels, return_inverse=True)
        one_hot_labels = np.eye(len(classes), dtype=np.float32)[class_indices]
        shifted, row_count = (x - x[0]).astype(np.float32), round_up_row_count(len(x))
        return pad_rows(shifted, row_count), pad_rows(one_hot_labels, row_count)

    def _get_support_mask(self) -> Bool[np.ndarray, " d"]:
        check_is_fitted(self)
        return self.support_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


@dataclass(repr=False, eq=False)
class TTestSelector(_Selector):
    """Select features by a t-test, or by ANOVA for more than two classes.

    Args:
        alpha: Features with a lower p-value are selected; if there are none, the best one.

    Attributes:
        scores_: The F statistics, shape (d,).
        pvalues_: Their p-values, shape (d,).
    """

    alpha: float = 0.05

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "alpha": [Interval(Real, 0, 1, closed="right")]
    }

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Test each feature against the labels.

        Args:
            X: Features, shape (n, d).
            y: Labels, shape (n,).

        Returns:
            The selector.
        """
        x, one_hot_labels = self._prepare_inputs(X, y)
        class_count, sample_count = one_hot_labels.shape[1], one_hot_labels.sum(dtype=float)
        self.scores_ = np.asarray(_compute_f_statistic(x, one_hot_labels), float)
        self.pvalues_ = fdtrc(class_count - 1, sample_count - class_count, self.scores_)
        self.support_ = self.pvalues_ < self.alpha
        self.support_[self.scores_.argmax()] = True
        return self


@dataclass(repr=False, eq=False)
class MRMRSelector(_Selector):
    """Select features by minimum redundancy and maximum relevance.

    Args:
        n_features: Number of features to select.
        relevance: "f_test" or "mutual_information".
        form: Whether relevance and redundancy form a "difference" or a "quotient".

    Attributes:
        order_: The indices of the features, in order of selection.
    """

    n_features: int = 50
    relevance: str = "f_test"
    form: str = "quotient"

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "n_features": [POSITIVE_INTEGER],
        "relevance": [StrOptions({"f_test", "mutual_information"})],
        "form": [StrOptions({"difference", "quotient"})],
    }

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Select the features one at a time.

        Args:
            X: Features, shape (n, d).
            y: Labels, shape (n,).

        Returns:
            The selector.
        """
        x, one_hot_labels = self._prepare_inputs(X, y)
        width = x.shape[1]
        count, candidate_mask = min(int(self.n_features), width), np.ones(width, bool)
        order, _ = _select_mrmr(x, one_hot_labels, candidate_mask, count, self.relevance, self.form)
        self.order_ = np.array(order)
        self.support_ = np.isin(np.arange(width), self.order_)
        return self
