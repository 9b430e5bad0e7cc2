"""The rule that selects among candidate models by their held-out scores.

The pipeline applies it to inner-fold scores, and the estimators to leave-one-out scores.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from rvfl_plus.core.solve import SampleWeights, Targets, dot


def compute_squared_losses(scores: Targets, targets: Targets) -> Float[Array, " n"]:
    """Compute each row's squared error, summed over the outputs; shape (n,)."""
    return jnp.square(scores - targets).sum(-1)


def compute_rms(scores: Targets, weights: SampleWeights) -> Float[Array, ""]:
    """Compute the weighted root mean square of the row norms. It is always positive."""
    return jnp.sqrt(dot(jnp.square(scores).sum(-1), weights) / weights.sum()) + 1e-12


def compute_cosine(
    scores: Targets, targets: Targets, weights: SampleWeights
) -> tuple[Float[Array, ""], Float[Array, " n"]]:
    """Compute the weighted cosine between scores and targets.

    It ignores the scale of the scores, as the argmax and the calibration of a regression do, and
    is less noisy than the accuracy.

    Args:
        scores: Held-out scores, shape (n, outputs).
        targets: Centered one-hot labels or a standardized target, shape (n, outputs).
        weights: Shape (n,); 0 excludes a row.

    Returns:
        The cosine, which is -inf for a failed solve, and each row's influence on it, shape (n,).
        By the delta method, the cosine's variance is the sum of the squared influences.
    """
    u, v = scores / compute_rms(scores, weights), targets / compute_rms(targets, weights)
    products, fractions = (u * v).sum(-1), weights / weights.sum()
    cosine = dot(products, fractions)
    influences = fractions * (products - cosine / 2 * (jnp.square(u) + jnp.square(v)).sum(-1))
    return jnp.where(jnp.isfinite(cosine), cosine, -jnp.inf), influences


def select_candidate(
    scores: Float[Array, "candidates n outputs"],
    targets: Targets,
    weights: SampleWeights,
    standard_errors: ArrayLike,
    group_indices: Int[Array, " n"] | None = None,
    baseline_index: int = 0,
) -> Int[Array, ""]:
    """Select the best candidate among those that clearly beat the baseline, else the baseline.

    Args:
        scores: Each candidate's held-out scores, shape (candidates, n, outputs).
        targets: Centered one-hot labels or a standardized target, shape (n, outputs).
        weights: Shape (n,); 0 excludes a row.
        standard_errors: The required gain in cosine, in standard errors of the paired
            difference from the baseline. 0 selects the first candidate with the highest cosine.
        group_indices: Values in [0, n), shape (n,). Rows of one group count as one observation.
        baseline_index: Index of the baseline among the candidates.

    Returns:
        The index of the selected candidate.

    Examples:
        >>> targets = jnp.array([[0.5, -0.5], [-0.5, 0.5]] * 10)
        >>> scores = jnp.stack([targets.at[:8].multiply(-1), targets.at[:7].multiply(-1), targets])
        >>> int(select_candidate(scores[:2], targets, jnp.ones(20), standard_errors=2))
        0
        >>> int(select_candidate(scores, targets, jnp.ones(20), standard_errors=2))
        2
    """
    cosines, influences = jax.vmap(compute_cosine, (0, None, None))(scores, targets, weights)
    differences = (influences - influences[baseline_index]).T
    if group_indices is not None:
        differences = jax.ops.segment_sum(differences, group_indices, len(group_indices))
    margins = standard_errors * jnp.linalg.norm(differences, axis=0)
    # A failed baseline has NaN margins, which every other candidate passes.
    is_rejected = (cosines - cosines[baseline_index] <= margins) & jnp.greater(standard_errors, 0)
    return jnp.where(is_rejected.at[baseline_index].set(False), -jnp.inf, cosines).argmax()
