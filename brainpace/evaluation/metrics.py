"""Metrics from a model's outputs. Weights with leading axes give a whole bootstrap in one call."""

import numpy as np
from jaxtyping import Bool, Float, Int

from brainpace.data.labels import Labels, is_continuous
from brainpace.evaluation.probabilities import Probabilities

METRICS = ("accuracy", "balanced_accuracy", "f1", "auc", "sensitivity", "specificity", "brier")
REGRESSION_METRICS = ("mae", "rmse", "r2", "pearson_r")
LOWER_IS_BETTER = frozenset({"mae", "rmse", "brier"})
ClassIndices = Int[np.ndarray, " n"]
BootstrapWeights = Float[np.ndarray, "*draws n"]
# A variance below this fraction of the mean square is rounding error.
_MIN_RELATIVE_VARIANCE = 1e-12


def orient_scores(scores: np.ndarray, metric: str) -> np.ndarray:
    """Negate `scores` if a lower `metric` is better, so that the best score is the largest."""
    return -scores if metric in LOWER_IS_BETTER else scores


def _divide(numerator: np.ndarray | np.number, denominator: np.ndarray | np.number) -> np.ndarray:
    """Divide, with NaN where the denominator is 0."""
    return np.asarray(numerator / np.where(denominator > 0, denominator, np.nan))


def compute_nan_mean(values: np.ndarray, axis: int = -1) -> np.ndarray:
    """Average the finite `values` along `axis`; NaN, with no warning, where there are none."""
    return _divide(np.nansum(values, axis), np.isfinite(values).sum(axis))


def _compute_auc(
    is_positive: Bool[np.ndarray, " n"], scores: Float[np.ndarray, " n"], weights: BootstrapWeights
) -> Float[np.ndarray, "*draws"]:
    order = np.argsort(scores)
    tie_starts = np.flatnonzero(np.diff(scores[order], prepend=-np.inf))
    positives, negatives = (
        np.add.reduceat((weights * mask)[..., order], tie_starts, -1)
        for mask in (is_positive, ~is_positive)
    )
    concordant = (positives * (negatives.cumsum(-1) - negatives / 2)).sum(-1)
    return _divide(concordant, positives.sum(-1) * negatives.sum(-1))


def compute_class_recalls(
    labels: ClassIndices,
    predicted: ClassIndices,
    class_count: int,
    weights: BootstrapWeights | None = None,
) -> Float[np.ndarray, "*draws classes"]:
    """Compute the recall of each class.

    Args:
        labels: True class indices, shape (n,).
        predicted: Predicted class indices, shape (n,).
        class_count: Number of classes.
        weights: Sample weights, shape (*draws, n).

    Returns:
        Recalls of shape (*draws, class_count); NaN for a class with no samples.
    """
    weights = np.ones(len(labels)) if weights is None else weights
    one_hot = np.eye(class_count)[labels]
    return _divide(weights @ (one_hot * (labels == predicted)[:, None]), weights @ one_hot)


def _compute_regression_metrics(
    targets: Float[np.ndarray, " n"], predicted: Float[np.ndarray, " n"], weights: BootstrapWeights
) -> dict[str, Float[np.ndarray, "*draws"]]:
    def compute_mean(values: np.ndarray) -> np.ndarray:
        return _divide(weights @ values, weights.sum(-1))

    def compute_covariance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.asarray(compute_mean(first * second) - compute_mean(first) * compute_mean(second))

    def compute_variance(values: np.ndarray) -> np.ndarray:
        variance = compute_covariance(values, values)
        return np.where(variance > _MIN_RELATIVE_VARIANCE * compute_mean(values**2), variance, 0)

    errors = predicted - targets
    # A shift leaves the moments unchanged, and prevents cancellation under a large mean.
    targets, predicted = targets - targets[0], predicted - predicted[0]
    squared_error, variance = compute_mean(errors**2), compute_variance(targets)
    scale = np.sqrt(variance * compute_variance(predicted))
    metrics = {
        "mae": compute_mean(np.abs(errors)),
        "rmse": np.sqrt(squared_error),
        "r2": 1 - _divide(squared_error, variance),
        "pearson_r": np.clip(_divide(compute_covariance(targets, predicted), scale), -1, 1),
    }
    return {name: np.asarray(values) for name, values in metrics.items()}


def compute_metrics(
    labels: Labels,
    probabilities: Probabilities,
    positive: int | None,
    weights: BootstrapWeights | None = None,
    *,
    decision_scores: Probabilities | None = None,
) -> dict[str, Float[np.ndarray, "*draws"]]:
    """Compute every metric in `METRICS`, or in `REGRESSION_METRICS` if `labels` are floats.

    With two classes, the metrics refer to `positive`. With more, they are one-vs-rest macro
    averages. The Brier score is half the squared distance from the one-hot label, so it lies in
    [0, 1] and is the usual one for two classes.

    Args:
        labels: True class indices or targets, shape (n,).
        probabilities: Shape (n, n_classes). AUC and the Brier score use them. For a regression,
            the predicted targets, shape (n, 1).
        positive: Index of the patient class; required with two classes.
        weights: Sample weights, shape (*draws, n).
        decision_scores: Scores whose argmax is the predicted class; `probabilities` by default.

    Returns:
        Each metric by name, shape (*draws,). A metric that needs an absent class, or a variance
        that is 0, is NaN.
    """
    weights = np.ones(len(labels)) if weights is None else weights
    if is_continuous(labels):
        return _compute_regression_metrics(labels, probabilities[:, 0].astype(float), weights)
    class_count = probabilities.shape[1]
    predicted = (probabilities if decision_scores is None else decision_scores).argmax(1)
    one_hot, one_hot_predicted = np.eye(class_count)[labels], np.eye(class_count)[predicted]
    true_positives = weights @ (one_hot * one_hot_predicted)
    positives, predicted_positives = weights @ one_hot, weights @ one_hot_predicted
    negatives = positives.sum(-1, keepdims=True) - positives
    aucs = [_compute_auc(labels == index, p, weights) for index, p in enumerate(probabilities.T)]
    per_class = {
        "f1": _divide(2 * true_positives, (positives + predicted_positives) * (positives > 0)),
        "auc": np.stack(aucs, -1),
        "sensitivity": _divide(true_positives, positives),
        "specificity": _divide(negatives - predicted_positives + true_positives, negatives),
    }
    squared_errors = np.square(probabilities - one_hot).sum(1) / 2
    metrics = {
        "accuracy": _divide(true_positives.sum(-1), positives.sum(-1)),
        "balanced_accuracy": per_class["sensitivity"].mean(-1),
        **{
            name: values[..., positive] if class_count == 2 else values.mean(-1)
            for name, values in per_class.items()
        },
        "brier": _divide(weights @ squared_errors, weights.sum(-1)),
    }
    return {name: np.asarray(values) for name, values in metrics.items()}
