"""Maps from scores to logits or to a regression target, fitted to held-out scores."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from scipy.optimize import least_squares, minimize
from scipy.special import log_softmax

from rvfl_plus.core.model_selection import compute_rms
from rvfl_plus.core.solve import SampleWeights, Targets, dot

# Bounds of the log inverse temperature, for scores with a root mean square of 1.
_LOG_SCALE_BOUNDS = (-4.0, 5.0)
_BIAS_PENALTY = 1.0
_MATRIX_PENALTY = 0.3
# The residual, in SDs of the target, beyond which the loss of a line grows linearly.
_ROBUST_SCALE = 0.5


class ScoreMap(NamedTuple):
    """The map `logits = scores @ matrix + bias`."""

    matrix: Float[np.ndarray, "classes classes"]
    bias: Float[np.ndarray, " classes"]

    @classmethod
    def from_inverse_temperature(cls, inverse_temperature: float, class_count: int) -> "ScoreMap":
        """Build the map that multiplies the scores by `inverse_temperature`."""
        return cls(inverse_temperature * np.eye(class_count), np.zeros(class_count))

    def transform(self, scores: Float[np.ndarray, "n classes"]) -> Float[np.ndarray, "n classes"]:
        """Convert scores, shape (n, classes), to float64 logits."""
        return scores.astype(float) @ self.matrix + self.bias


def _smooth_targets[T: (Array, np.ndarray)](targets: T, weights: T) -> T:
    """Return Platt's smoothed class probabilities, which keep a perfect fit's logits finite."""
    return targets * (1 - 1 / ((weights > 0).sum() / 2 + 2)) + 1 / targets.shape[1]


def fit_inverse_temperature(
    scores: Targets, targets: Targets, weights: SampleWeights
) -> Float[Array, ""]:
    """Find the s > 0 that minimizes the log-loss of softmax(s * scores), by bisection.

    Args:
        scores: Held-out scores, shape (n, classes).
        targets: Centered one-hot labels, shape (n, classes).
        weights: Shape (n,); 0 excludes a row.

    Returns:
        The scalar s. It does not change the argmax.
    """
    rms, probabilities = compute_rms(scores, weights), _smooth_targets(targets, weights)
    normalized = scores / rms

    def bisect_bounds(_: Array | int, bounds: Array) -> Array:
        middle = bounds.mean()
        errors = jax.nn.softmax(jnp.exp(middle) * normalized) - probabilities
        is_too_large = dot((errors * normalized).sum(-1), weights) > 0
        return jnp.where(jnp.arange(2) == is_too_large, middle, bounds)

    bounds = jax.lax.fori_loop(0, 12, bisect_bounds, jnp.array(_LOG_SCALE_BOUNDS, jnp.float32))
    return jnp.exp(bounds.mean()) / rms


def fit_score_line(scores: Float[np.ndarray, " n"], targets: Float[np.ndarray, " n"]) -> ScoreMap:
    """Fit a line with a non-negative slope from a regression's scores to its targets.

    The slope undoes the shrinkage of the ridge, and is near 0 if the scores carry no signal. The
    loss is pseudo-Huber, since under least squares wrong targets would shrink the slope again.

    Args:
        scores: Held-out scores, shape (n,).
        targets: Standardized targets, shape (n,).

    Returns:
        The map, for one output.
    """
    rms = np.sqrt(np.square(scores, dtype=float).mean()) + 1e-12
    design = np.column_stack([scores / rms, np.ones(len(scores))])
    slope, bias = least_squares(
        lambda parameters: design @ parameters - targets,
        [0.5, 0.0],
        lambda _: design.copy(),  # A robust loss scales the Jacobian in place.
        bounds=([0, -np.inf], np.inf),
        loss="soft_l1",
        f_scale=_ROBUST_SCALE,
    ).x
    # The slope of scores that are all 0 is undetermined.
    return ScoreMap(np.array([[slope / rms * scores.any()]]), np.array([bias]))


def fit_score_map(
    scores: Float[np.ndarray, "n classes"],
    targets: Float[np.ndarray, "n classes"],
    weights: Float[np.ndarray, " n"],
) -> ScoreMap:
    """Fit a multinomial regression on the scores, penalized toward temperature scaling.

    Least squares masks a class that lies between two others: its score is never the highest. The
    bias and, with three classes or more, the full matrix undo that.

    Args:
        scores: Held-out scores, shape (n, classes).
        targets: Centered one-hot labels, shape (n, classes).
        weights: Shape (n,), with a mean of about 1; 0 excludes a row.

    Returns:
        The map.
    """
    class_count, identity = scores.shape[1], np.eye(scores.shape[1])
    rms = np.sqrt(np.average(np.square(scores, dtype=float).sum(1), weights=weights)) + 1e-12
    normalized, probabilities = scores / rms, _smooth_targets(targets, weights)
    # The parameters are the inverse temperature, the bias, and the matrix that is added to it.
    penalties = np.repeat([0, _BIAS_PENALTY, _MATRIX_PENALTY], [1, class_count, class_count**2])

    def build_map(parameters: np.ndarray) -> ScoreMap:
        matrix = parameters[1 + class_count :].reshape(identity.shape)
        return ScoreMap(parameters[0] * identity + matrix, parameters[1 : 1 + class_count])

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = log_softmax(build_map(parameters).transform(normalized), 1)
        errors = weights[:, None] * (np.exp(log_probabilities) - probabilities)
        matrix_gradient = normalized.T @ errors
        gradient = np.r_[matrix_gradient.trace(), errors.sum(0), matrix_gradient.ravel()]
        loss = penalties @ parameters**2 / 2 - weights @ (probabilities * log_probabilities).sum(1)
        return loss, gradient + penalties * parameters

    # With two classes the matrix could only reverse the ranking, so it is fixed at 0.
    limit = np.inf if class_count > 2 else 0
    bounds = [np.exp(_LOG_SCALE_BOUNDS), *[(-np.inf, np.inf)] * class_count]
    bounds += [(-limit, limit)] * class_count**2
    start = np.eye(1, len(penalties))[0]
    matrix, bias = build_map(minimize(compute_loss_and_gradient, start, jac=True, bounds=bounds).x)
    return ScoreMap(matrix / rms, bias)
