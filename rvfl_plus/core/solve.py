"""The RVFL+ solve, with exact leave-one-out scores.

It minimizes ½‖β‖² + ½‖β̃‖² + Σᵢ wᵢ ‖yᵢ - h(xᵢ)β - h̃(pᵢ)β̃ - b‖² / (2 ridge) and predicts with
h(x)β + b. With h̃ scaled by 1/√ε and ridge = 1/C, that is RVFL+ except for one published term,
which is equal in every class column and so vanishes from centered scores. A row with weight 0 is
excluded from the fit, and its held-out score is its ordinary score.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from brainpace.errors import NumericalError

Targets = Float[Array, "n outputs"]
SampleWeights = Float[Array, " n"]
Gram = Float[Array, "n n"]

# A dual inverse is computed at the smallest of these fractions of n that holds the included rows.
_CAPACITY_FRACTIONS = (0.55, 0.7, 0.85, 1.0)
# With fewer rows, compaction costs more time to compile (about 5 s) than it saves.
_MIN_COMPACTED_ROW_COUNT = 2048
_BLOCK_COUNT = 4


def dot(left: ArrayLike, right: ArrayLike) -> Array:
    """Multiply matrices in full float32; accelerators would round to TF32 or bfloat16."""
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


class Solution(NamedTuple):
    """The result of one ridge solve."""

    coefficients: Float[Array, "basis outputs"]
    """β from the primal; from the dual, λ with β = Hᵀλ."""
    intercept: Float[Array, " outputs"]
    fitted: Targets
    held_out: Targets


def _factor(system: Float[Array, "m m"], diagonal: ArrayLike) -> tuple[Array, Array]:
    """Return the Cholesky factor of `system + diag(diagonal)`, and its inverse.

    The compiler removes the inverse if it is unused.
    """
    identity = jnp.eye(len(system), dtype=system.dtype)
    lower = jnp.linalg.cholesky(system + diagonal * identity, symmetrize_input=False)
    return lower, solve_triangular(lower, identity, lower=True)


def _stack_right_sides(targets: Targets, privileged: Float[Array, "n p"]) -> Float[Array, "n m"]:
    return jnp.column_stack([jnp.ones(len(targets), targets.dtype), targets, privileged])


def _build_dual_solution(
    solved: Float[Array, "n m"],
    diagonal: Float[Array, " n"],
    apply_gram: Callable[[Array], Array],
    privileged: Float[Array, "n p"],
    targets: Targets,
    weights: SampleWeights,
    has_intercept: bool,
) -> Solution:
    """Finish a dual solve, given A⁻¹ times the right sides and the diagonal of A⁻¹."""
    offsets = jnp.zeros(solved.shape[1], solved.dtype)
    if has_intercept:
        ones = solved[:, 0]
        offsets = solved.sum(0) / ones.sum()
        solved, diagonal = solved - ones[:, None] * offsets, diagonal - ones**2 / ones.sum()
    end = 1 + targets.shape[1]
    multipliers, intercept = solved[:, 1:end], offsets[1:end]
    fitted = apply_gram(multipliers) + intercept
    residuals = multipliers / jnp.where(weights > 0, diagonal, 1)[:, None]
    privileged_scores = dot(privileged, dot(privileged.T, multipliers))
    privileged_leverage = (privileged * solved[:, end:]).sum(1, keepdims=True)
    held_out = targets - residuals - (privileged_scores - privileged_leverage * residuals)
    held_out = jnp.where(weights[:, None] > 0, held_out, fitted)
    return Solution(multipliers, intercept, fitted, held_out)


def solve_dual(
    gram: Gram,
    privileged: Float[Array, "n p"],
    targets: Targets,
    weights: SampleWeights,
    ridge: ArrayLike,
    has_intercept: bool,
) -> Solution:
    """Solve in the space of samples, for fewer rows than features.

    Args:
        gram: HHᵀ, shape (n, n).
        privileged: H̃ / √ε, shape (n, p).
        targets: Shape (n, outputs).
        weights: Shape (n,).
        ridge: 1/C, a positive scalar.
        has_intercept: Whether to fit an unpenalized intercept.

    Returns:
        The solution, with λ as its coefficients.
    """
    root = jnp.sqrt(weights)[:, None]
    lower, inverse = _factor(root * (gram + dot(privileged, privileged.T)) * root.T, ridge)
    return _build_dual_solution(
        root * cho_solve((lower, True), root * _stack_right_sides(targets, privileged)),
        weights * jnp.square(inverse).sum(0),
        lambda multipliers: dot(gram, multipliers),
        privileged,
        targets,
        weights,
        has_intercept,
    )


class DualInverse(NamedTuple):
    """(K + ridge W⁻¹)⁻¹. It is 0 in the row and the column of an excluded sample."""

    matrix: Gram
    """The inverse, with its rows and columns permuted by `order`."""
    order: Int[Array, " n"] | None
    """The row indices, with the included rows first; None if the rows are not compacted."""
    diagonal: Float[Array, " n"]
    """The diagonal, in the original order."""
    included_count: Int[Array, ""]


def _switch_on_capacity(
    function: Callable[[int], Array], included_count: Array, row_count: int
) -> Array:
    """Call `function` with the smallest static size that is at least `included_count`."""
    capacities = [int(fraction * row_count) for fraction in _CAPACITY_FRACTIONS]
    branch_index = (included_count > np.array(capacities[:-1])).sum()
    return lax.switch(branch_index, [partial(function, capacity) for capacity in capacities])


def _invert_in_blocks(system: Float[Array, "m m"], diagonal: ArrayLike) -> Array:
    """Invert `system + diag(diagonal)`. Omitting the factor's zero blocks halves the operations."""
    lower, size = _factor(system, diagonal)[0], len(system)
    bounds = list(itertools.pairwise(size * i // _BLOCK_COUNT for i in range(_BLOCK_COUNT + 1)))
    columns = []
    for start, end in bounds:
        identity = jnp.eye(size - start, end - start, dtype=system.dtype)
        block = solve_triangular(lower[start:, start:], identity, lower=True)
        columns.append(jnp.pad(block, ((start, 0), (0, 0))))
    whitening, rows = jnp.hstack(columns), []
    for start, end in bounds:
        block = dot(whitening[start:, start:end].T, whitening[start:, :end])
        rows.append(jnp.pad(block, ((0, 0), (0, size - end))))
    inverse = jnp.vstack(rows)
    return jnp.where(jnp.tri(size, dtype=bool), inverse, inverse.T)


def _multiply_inverse(inverse: DualInverse, columns: Float[Array, "n m"]) -> Float[Array, "n m"]:
    if inverse.order is None:
        return dot(inverse.matrix, columns)
    permuted, row_count = columns[inverse.order], len(columns)

    def multiply_leading_block(size: int) -> Array:
        product = dot(inverse.matrix[:size, :size], permuted[:size])
        return jnp.pad(product, ((0, row_count - size), (0, 0)))

    product = _switch_on_capacity(multiply_leading_block, inverse.included_count, row_count)
    return jnp.zeros_like(product).at[inverse.order].set(product, unique_indices=True)


def invert_dual_system(
    gram: Gram, weights: SampleWeights, ridge: ArrayLike, has_intercept: bool
) -> DualInverse:
    """Compute (K + ridge W⁻¹)⁻¹ for `solve_updated_dual`.

    From 2,048 rows on, the cost depends on the number of included rows. An inner fold's self-paced
    rounds exclude a third to a half of them.

    Args:
        gram: K, shape (n, n).
        weights: The diagonal of W, shape (n,).
        ridge: 1/C, a positive scalar.
        has_intercept: Whether the solves fit an unpenalized intercept.

    Returns:
        The inverse.
    """
    included_count, row_count = (weights > 0).sum(), len(gram)
    # Centered features make K singular. An intercept absorbs this constant, which removes that.
    constant = has_intercept * dot(weights, gram.diagonal()) / weights.sum() ** 2
    if row_count < _MIN_COMPACTED_ROW_COUNT:
        root = jnp.sqrt(weights)[:, None]
        whitening = _factor(root * (gram + constant) * root.T, ridge)[1] * root.T
        matrix = dot(whitening.T, whitening)
        return DualInverse(matrix, None, matrix.diagonal(), included_count)

    order = jnp.argsort(weights <= 0, stable=True)
    root = jnp.sqrt(weights[order])[:, None]
    system = root * (gram[order][:, order] + constant) * root.T

    def invert_leading_block(size: int) -> Array:
        return jnp.pad(_invert_in_blocks(system[:size, :size], ridge), (0, row_count - size))

    matrix = root * _switch_on_capacity(invert_leading_block, included_count, row_count) * root.T
    diagonal = jnp.zeros_like(weights).at[order].set(matrix.diagonal(), unique_indices=True)
    return DualInverse(matrix, order, diagonal, included_count)


def solve_updated_dual(
    gram: Gram,
    inverse: DualInverse,
    features: Float[Array, "n hidden"],
    privileged: Float[Array, "n p"],
    targets: Targets,
    weights: SampleWeights,
    has_intercept: bool,
) -> Solution:
    """Compute `solve_dual(gram + features @ features.T, ...)` by a Woodbury update.

    It takes O(n² (hidden + p)) operations, where a new factorization takes O(n³).

    Args:
        gram: The shared Gram matrix, shape (n, n).
        inverse: `invert_dual_system` of `gram`.
        features: Additional regular features, shape (n, hidden).
        privileged: H̃ / √ε, shape (n, p).
        targets: Shape (n, outputs).
        weights: The weights that `inverse` was computed with, shape (n,).
        has_intercept: Whether to fit an unpenalized intercept.

    Returns:
        The solution, with λ as its coefficients.
    """
    right_sides = _stack_right_sides(targets, privileged)
    columns, start = jnp.hstack([right_sides, features]), 1 + targets.shape[1]
    products = _multiply_inverse(inverse, columns)
    inner_products = dot(products[:, start:].T, columns)
    whitening = _factor(inner_products[:, start:], 1.0)[1]
    correction = dot(products[:, start:], whitening.T)
    width = right_sides.shape[1]
    return _build_dual_solution(
        products[:, :width] - dot(correction, dot(whitening, inner_products[:, :width])),
        inverse.diagonal - jnp.square(correction).sum(1),
        lambda multipliers: dot(gram, multipliers) + dot(features, dot(features.T, multipliers)),
        privileged,
        targets,
        weights,
        has_intercept,
    )


class Moments(NamedTuple):
    """The sufficient statistics of the primal. They do not depend on the ridge."""

    feature_mean: Float[Array, " d"]
    target_mean: Float[Array, " outputs"]
    gram: Float[Array, "d d"]
    cross_products: Float[Array, "d outputs"]
    intercept_leverage: Float[Array, ""]


def compute_moments(
    features: Float[Array, "n d"], targets: Targets, weights: SampleWeights, has_intercept: bool
) -> Moments:
    """Compute the weighted moments for `solve_primal`.

    Args:
        features: Regular features, then privileged ones, shape (n, d).
        targets: Shape (n, outputs).
        weights: Shape (n,).
        has_intercept: Whether to center the features and the targets.

    Returns:
        The moments.
    """
    leverage = has_intercept / weights.sum()
    feature_mean, target_mean = dot(weights, features) * leverage, dot(weights, targets) * leverage
    root = jnp.sqrt(weights)[:, None]
    scaled = root * (features - feature_mean)
    cross_products = dot((root * (targets - target_mean)).T, scaled).T
    return Moments(feature_mean, target_mean, dot(scaled.T, scaled), cross_products, leverage)


def solve_primal(
    moments: Moments,
    features: Float[Array, "n d"],
    targets: Targets,
    weights: SampleWeights,
    regular_count: int,
    ridge: ArrayLike,
    epsilon: ArrayLike,
) -> Solution:
    """Solve in the space of features, for more rows than features.

    Args:
        moments: The result of `compute_moments`.
        features: The rows to score, shape (n, d): all the rows in `moments`, or a subset.
        targets: Their targets, shape (n, outputs).
        weights: Their weights, shape (n,).
        regular_count: The number of leading columns that are H. The others are H̃.
        ridge: 1/C, a positive scalar.
        epsilon: ε, a positive scalar.

    Returns:
        The solution, with β as its coefficients.
    """
    is_regular = jnp.arange(len(moments.gram)) < regular_count
    lower, inverse = _factor(moments.gram, ridge * jnp.where(is_regular, 1, epsilon))
    all_coefficients = cho_solve((lower, True), moments.cross_products)
    coefficients = all_coefficients[:regular_count]
    intercept = moments.target_mean - dot(moments.feature_mean, all_coefficients)
    fitted = dot(features[:, :regular_count], coefficients) + intercept
    whitened = dot(features - moments.feature_mean, inverse.T)
    leverage = weights * (jnp.square(whitened).sum(1) + moments.intercept_leverage)
    whitened_privileged = dot(
        features[:, regular_count:], inverse.T[regular_count:, regular_count:]
    )
    privileged_leverage = weights * (whitened[:, regular_count:] * whitened_privileged).sum(1)
    residuals = targets - dot(features, all_coefficients) - intercept
    shift = (leverage - privileged_leverage) / jnp.maximum(1 - leverage, 1e-6)
    return Solution(coefficients, intercept, fitted, fitted - shift[:, None] * residuals)


def require_finite(*arrays: ArrayLike) -> None:
    """Raise `NumericalError` unless all values are finite.

    A float32 Cholesky factorization returns NaN without an error if the ridge is too small.
    """
    if not all(np.isfinite(np.asarray(array)).all() for array in arrays):
        raise NumericalError("the ridge solve failed. Raise `ridge`, or rescale the features.")
