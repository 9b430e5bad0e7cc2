"""The RVFL family as scikit-learn classifiers.

They are dataclasses, so that each parameter is declared once. scikit-learn supplies the repr.
"""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from rvfl_plus.core.cascade import Penalty
from rvfl_plus.core.self_paced import MethodSpec
from rvfl_plus.estimators.base import Estimator, PrivilegedEstimator, RandomNetwork
from rvfl_plus.estimators.fit import EstimatorFit, TrainingData
from rvfl_plus.estimators.kernel import Kernel, compute_kernel_scores, fit_kernel_classifier

MAX_KERNEL_ROWS = 20_000
# Leave-one-out scores overrate a cascade of residuals, so its candidates are weaker.
_CASCADE_STRENGTHS = {
    "held_out": (0, 0.1, 1, 10),
    "in_sample": (0, 1, 10, 100),
    "residuals": (0, 0.01, 0.03, 0.1),
}


@dataclass(repr=False, eq=False, kw_only=True)
class _Classifier(ClassifierMixin, Estimator):
    class_weight: str | dict | None = None

    def _encode_targets(self, X: Any, y: Any, sample_weight: Any) -> tuple[np.ndarray, ...]:
        X, y, weights = self._validate_inputs(X, y, sample_weight)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if np.count_nonzero(np.bincount(labels, weights)) < 2:
            raise ValueError("A classifier needs two classes or more, but `y` has one class.")
        if self.class_weight is not None:
            class_weights = compute_class_weight(
                self.class_weight, classes=self.classes_, y=y, sample_weight=weights
            )
            weights = np.where(weights > 0, weights * class_weights[labels], 0)
        targets = np.eye(len(self.classes_), dtype=np.float32) - 1 / len(self.classes_)
        return X, targets.take(labels, axis=0), weights

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Compute calibrated logits.

        Args:
            X: Features, shape (n, d).

        Returns:
            Logits, shape (n, classes); for two classes, the log-odds of the second, shape (n,).
        """
        logits = self._compute_scores(X) * self.inverse_temperature_
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: ArrayLike) -> Float[np.ndarray, "n classes"]:
        """Compute a softmax whose temperature was fitted to leave-one-out scores.

        Those scores are optimistic if an earlier step, such as a selector, was fitted on the same
        rows. Then wrap the whole pipeline in `CalibratedClassifierCV(pipeline, ensemble=False)`.

        Args:
            X: Features, shape (n, d).

        Returns:
            Probabilities in the order of `classes_`, shape (n, classes).
        """
        return softmax(self._compute_scores(X) * self.inverse_temperature_, axis=1)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the class with the highest score.

        Args:
            X: Features, shape (n, d).

        Returns:
            Labels, shape (n,).
        """
        class_indices = self._compute_scores(X).argmax(1)
        return self.classes_[class_indices]


@dataclass(repr=False, eq=False)
class RVFLClassifier(_Classifier, RandomNetwork):
    """Ridge regression onto the classes, from the features and a random hidden layer.

    Args:
        n_hidden: Number of hidden units.
        activation: "sigmoid", "sine", "hard_limit", "triangular" or "radial_basis".
        weight_scale: Weights are uniform within ± this. "auto" is √(12/d); 1 is published.
        ridge: 1/C. "auto" tunes it by exact leave-one-out on up to 1,024 random rows.
        standardize: Whether to z-score the features.
        class_weight: None, "balanced", or a dictionary from label to weight.
        random_state: Seed of the random layer.

    Attributes:
        classes_: The sorted labels.
        ridge_: The ridge that was used.

    Examples:
        >>> X = np.random.default_rng(0).normal(size=(200, 2))
        >>> y = X[:, 0] * X[:, 1] > 0
        >>> RVFLClassifier().fit(X, y).predict([[1, 1], [1, -1]])
        array([ True, False])
    """


@dataclass(repr=False, eq=False)
class ELMClassifier(_Classifier, RandomNetwork):
    """An extreme learning machine: `RVFLClassifier`, with its parameters, without direct links."""

    def _build_method(self, **changes: Any) -> MethodSpec:
        return super()._build_method(has_direct_links=False)


@dataclass(repr=False, eq=False)
class RVFLPlusClassifier(PrivilegedEstimator, _Classifier, RandomNetwork):
    """An `RVFLClassifier` that also learns from privileged features, in training only.

    Args:
        epsilon: The penalty ε of the privileged coefficients. "auto" tunes it with the ridge.

    Attributes:
        epsilon_: The ε that was used.
    """


@dataclass(repr=False, eq=False, kw_only=True)
class CascadedRVFLPlusClassifier(PrivilegedEstimator, _Classifier, RandomNetwork):
    """Layers of RVFL+ columns, each with the previous layer's output as privileged features.

    It also has the parameters of `RVFLPlusClassifier`.

    Args:
        n_layers: Number of layers.
        n_columns: Number of columns in each layer. Their scores are averaged.
        cascade_epsilon: The ε of the previous layer's output. "auto" scales it to the Gram
            matrices and tunes it by leave-one-out; it is infinite unless a finite value is
            better by one standard error.
        cascade_scores: A layer's output: leave-one-out scores ("held_out"), leave-one-out
            "residuals", or "in_sample" scores.

    Attributes:
        cascade_epsilon_: The last layer's ε; infinite if the earlier layers have no effect.
    """

    n_layers: int = 4
    n_columns: int = 2
    cascade_epsilon: float | str = "auto"
    cascade_scores: str = "held_out"

    def _build_method(self, **changes: Any) -> MethodSpec:
        return super()._build_method(
            layer_count=int(self.n_layers),
            column_count=int(self.n_columns),
            cascade_epsilon=None if self.cascade_epsilon == "auto" else float(self.cascade_epsilon),
            cascade_scores=self.cascade_scores,
        )

    def _list_candidates(self, weights: np.ndarray, has_privileged: bool) -> Penalty:
        strengths = np.array(_CASCADE_STRENGTHS[self.cascade_scores], np.float32)
        candidates = super()._list_candidates(weights, has_privileged)
        return candidates._replace(cascade_strength=strengths)

    def _store_fit(self, result: Any) -> None:
        super()._store_fit(result)
        inverse = result.inverse_cascade_epsilon.item()
        self.cascade_epsilon_ = 1 / inverse if inverse else np.inf


@dataclass(repr=False, eq=False, kw_only=True)
class SelfPacedCascadeClassifier(CascadedRVFLPlusClassifier):
    """A cascade that is refitted on growing fractions of each class, lowest losses first.

    It also has the parameters of `CascadedRVFLPlusClassifier`.

    Args:
        shares: The fraction of each class in each round, in (0, 1].
        stopping: "held_out" selects one round and "blend" a weighted mean of rounds; both use
            the last round unless another choice is better by one standard error. A single
            round must also be more accurate. "published" stops when the loss stops falling.

    Attributes:
        round_: Index of the selected round; in a blend, of the one with the largest weight.
        admitted_: Mask of the rows in that round, or in more than half of a blend; shape (n,).
        losses_: Each row's held-out squared loss, shape (n,).
    """

    shares: tuple[float, ...] = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
    stopping: str = "held_out"

    def _build_method(self, **changes: Any) -> MethodSpec:
        fractions = tuple(float(fraction) for fraction in self.shares)
        if not fractions or not all(0 < fraction <= 1 for fraction in fractions):
            raise ValueError(f"`shares` must have values in (0, 1]; got {self.shares}.")
        return super()._build_method()._replace(fractions=fractions, stopping=self.stopping)


@dataclass(repr=False, eq=False, kw_only=True)
class KernelRVFLPlusClassifier(PrivilegedEstimator, _Classifier):
    """RVFL+ with a linear plus a Gaussian kernel, for up to 20,000 rows.

    It also has the parameters of `RVFLPlusClassifier`, except those of the hidden layer.

    Args:
        gamma: The γ of exp(-γ ‖x - z‖²); None for 1/d.
    """

    gamma: float | None = None

    def _solve(self, data: TrainingData, candidates: Penalty) -> EstimatorFit:
        self.kernel_ = Kernel(self.n_features_in_, float(self.gamma or 1 / self.n_features_in_))
        return fit_kernel_classifier(self.kernel_, bool(self.standardize), data, candidates)

    def _validate_inputs(self, *args: Any, **checks: bool) -> tuple[np.ndarray, ...]:
        arrays = super()._validate_inputs(*args, **checks)
        if (row_count := len(arrays[0])) > MAX_KERNEL_ROWS:
            raise ValueError(
                f"`X` has {row_count:,} rows; the kernel form's limit is {MAX_KERNEL_ROWS:,}."
            )
        return arrays

    def _score_batch(self, x: np.ndarray) -> jax.Array:
        return compute_kernel_scores(self.kernel_, self.scaler_, self.model_, x)
