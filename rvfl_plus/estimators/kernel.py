"""RVFL+ with kernels in place of random layers: a linear one for the links, plus a Gaussian."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from brainpace.runtime.jit import jit_top_level
from rvfl_plus.core.cascade import Penalty
from rvfl_plus.core.scaling import Scaler
from rvfl_plus.core.solve import Solution, Targets, dot, solve_dual
from rvfl_plus.estimators.fit import (
    EstimatorFit,
    TrainingData,
    calibrate_scores,
    select_penalty,
    standardize_data,
)


class KernelExpansion(NamedTuple):
    """The function `kernel(x, samples) @ coefficients + intercept`."""

    samples: Float[Array, "n d"]
    coefficients: Float[Array, "n outputs"]
    intercept: Float[Array, " outputs"]


class Kernel(NamedTuple):
    """The kernel x·z / `feature_count` + exp(-`gamma` ‖x - z‖²). No field causes a compilation."""

    feature_count: ArrayLike
    """The number of features before padding."""
    gamma: ArrayLike


def _compute_kernel(
    kernel: Kernel, left: Float[Array, "m d"], right: Float[Array, "n d"]
) -> Float[Array, "m n"]:
    products = dot(left, right.T)
    distances = jnp.square(left).sum(1)[:, None] + jnp.square(right).sum(1) - 2 * products
    return products / kernel.feature_count + jnp.exp(-jnp.maximum(distances, 0) * kernel.gamma)


@jit_top_level(static_argnums=1)
def fit_kernel_classifier(
    kernel: Kernel, standardizes: bool, data: TrainingData, candidates: Penalty
) -> EstimatorFit:
    """Tune and fit the kernel form.

    Args:
        kernel: The kernel of the regular features.
        standardizes: Whether to z-score the features.
        data: The training data.
        candidates: Paired vectors of ridges and epsilons.

    Returns:
        The fit, with a `KernelExpansion` as its model.
    """
    scaler, data = standardize_data(data, standardizes)
    x, privileged, targets, weights = data
    gram = _compute_kernel(kernel, x, x)
    if privileged_count := privileged.shape[1]:
        privileged_kernel = Kernel(privileged_count, 1 / privileged_count)
        values, vectors = jnp.linalg.eigh(
            _compute_kernel(privileged_kernel, privileged, privileged)
        )
        privileged = vectors * jnp.sqrt(jnp.maximum(values, 0))
        privileged -= dot(weights, privileged) / weights.sum()

    def solve_with_penalty(penalty: Penalty) -> Solution:
        scaled = privileged / jnp.sqrt(penalty.epsilon)
        return solve_dual(gram, scaled, targets, weights, penalty.ridge, has_intercept=True)

    penalty = select_penalty(lambda p: solve_with_penalty(p).held_out, data, candidates, True)
    solution = solve_with_penalty(penalty)
    expansion = KernelExpansion(x, solution.coefficients, solution.intercept)
    return EstimatorFit(scaler, expansion, penalty, calibrate_scores(solution.held_out, data))


@jit_top_level()
def compute_kernel_scores(
    kernel: Kernel, scaler: Scaler, expansion: KernelExpansion, x: Float[Array, "n d"]
) -> Targets:
    """Apply a fitted scaler and expansion to `x`, and return scores of shape (n, outputs)."""
    gram = _compute_kernel(kernel, scaler.transform(x), expansion.samples)
    return dot(gram, expansion.coefficients) + expansion.intercept
