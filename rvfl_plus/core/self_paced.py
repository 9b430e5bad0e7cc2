"""Self-paced rounds of a closed-form model. Selection is a mask, so no round recompiles."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from brainpace.self_paced import rank_in_class
from rvfl_plus.core import cascade
from rvfl_plus.core.cascade import (
    Architecture,
    CascadeSolution,
    DesignMatrices,
    Penalty,
    RandomWeights,
)
from rvfl_plus.core.model_selection import compute_rms, compute_squared_losses, select_candidate
from rvfl_plus.core.solve import SampleWeights, Targets, dot

# The candidates of "blend": the proportion of the earlier rounds beside the last one.
_BLEND_PROPORTIONS = (1.0, 0.5, 0.0)
# Excluding hard samples acts as a larger ridge, so the rounds of a blend use a smaller one.
_BLEND_RIDGE_DIVISOR = 10


class MethodSpec(NamedTuple):
    """The static description of a method, for the pipeline and the estimators."""

    architecture: Architecture
    uses_privileged: bool = True
    fractions: tuple[float, ...] = ()
    """The fraction of each class in each round; empty for no self-pacing."""
    stopping: str = "held_out"
    """The value "held_out" selects a round, "blend" a weighted mean, "published" by the loss."""


class Rounds(NamedTuple):
    """The fit of each round, in order of increasing fraction, along a leading axis."""

    solutions: CascadeSolution
    selection_masks: Float[Array, "rounds n"]
    losses: Float[Array, "rounds n"]
    """Leave-one-out losses of the selected rows, and ordinary losses of the others."""


class RoundWeights(NamedTuple):
    """How the final model combines the rounds."""

    proportions: Float[Array, " rounds"]
    """Each round's part in the model. They sum to 1."""
    coefficients: Float[Array, " rounds"]
    """The proportions, corrected for the different scales of the rounds' scores."""


def run_rounds(
    fit_cascade: Callable[[Array, Array], CascadeSolution],
    targets: Targets,
    weights: SampleWeights,
    fractions: tuple[float, ...],
    stops_early: bool = False,
    strata: Float[Array, "n strata"] | None = None,
) -> Rounds:
    """For each fraction, refit on that fraction of each class with the lowest losses.

    A fit on all samples gives the first ranking. A closed-form fit has no state, so that fit is
    also the round whose fraction is 1.

    Args:
        fit_cascade: A function of the sample weights and the round's fraction.
        targets: Centered one-hot labels or a standardized target, shape (n, outputs).
        weights: Shape (n,); 0 excludes a row from every round.
        fractions: Values in (0, 1].
        stops_early: Whether to skip, and fill with 0, the rounds after the loss stops falling.
        strata: One-hot groups that have a quota each, shape (n, strata); by default the classes.

    Returns:
        One round for each distinct fraction.
    """
    strata = targets if strata is None else strata
    valid_mask, class_count = weights > 0, strata.shape[1]
    labels = jnp.where(valid_mask, strata.argmax(1), class_count)
    class_sizes = jnp.bincount(labels, length=class_count + 1)

    @jax.jit
    def fit_round(losses: Array, fraction: Array) -> Rounds:
        quotas = jnp.ceil(fraction * class_sizes * (1 - 1e-6))
        mask = (valid_mask & (rank_in_class(losses, labels) < quotas[labels])).astype(jnp.float32)
        solution = fit_cascade(weights * mask, fraction)
        return Rounds(solution, mask, compute_squared_losses(solution.held_out, targets))

    zeros = jnp.zeros_like(weights)
    skipped = jax.tree.map(jnp.zeros_like, jax.eval_shape(fit_round, zeros, jnp.float32(1)))

    def advance_round(carry: tuple[Array, Array], fraction: Array) -> tuple[tuple, Rounds]:
        losses, best_total = carry  # A best total of 0 marks a stopped schedule.
        current = lax.cond(best_total > 0, fit_round, lambda *_: skipped, losses, fraction)
        total = (current.losses * weights).sum()
        if stops_early:
            best_total = jnp.where(fraction == 1, best_total, total * (total < best_total))
        return (current.losses, best_total), current

    partial_fractions = sorted(fraction for fraction in set(fractions) if fraction < 1)
    schedule = jnp.array([1, *partial_fractions], jnp.float32)
    _, rounds = lax.scan(advance_round, (zeros, jnp.float32(jnp.inf)), schedule)
    order = jnp.array([*range(1, len(schedule))] + [0] * (max(fractions) >= 1))
    return jax.tree.map(lambda array: array[order], rounds)


def fit_rounds(
    method: MethodSpec,
    random_weights: RandomWeights,
    design: DesignMatrices,
    targets: Targets,
    weights: SampleWeights,
    penalty: Penalty,
    min_ridge: ArrayLike,
    strata: Float[Array, "n strata"] | None = None,
) -> Rounds:
    """Fit a method's cascade in each of its rounds.

    Args:
        method: The method.
        random_weights: Its random layers.
        design: Its design matrices.
        targets: Shape (n, outputs).
        weights: Shape (n,); 0 excludes a row.
        penalty: The tuned hyperparameters.
        min_ridge: The smallest candidate ridge, which bounds the ridge of a blend's rounds.
        strata: As in `run_rounds`.

    Returns:
        The rounds; one if the method is not self-paced.
    """

    def fit_cascade(round_weights: Array, fraction: ArrayLike) -> CascadeSolution:
        ridge = penalty.ridge
        if method.stopping == "blend":
            reduced_ridge = jnp.maximum(ridge / _BLEND_RIDGE_DIVISOR, min_ridge)
            ridge = jnp.where(jnp.less(fraction, 1), reduced_ridge, ridge)
        return cascade.build_cascade_solver(
            method.architecture,
            random_weights,
            design,
            targets,
            round_weights,
            penalty._replace(ridge=ridge),
            is_connected=jnp.greater(penalty.cascade_strength, 0),
        )(penalty.cascade_strength)

    if method.fractions:
        stops_early = method.stopping == "published"
        return run_rounds(fit_cascade, targets, weights, method.fractions, stops_early, strata)
    solution, mask = fit_cascade(weights, 1.0), (weights > 0).astype(jnp.float32)
    single = Rounds(solution, mask, compute_squared_losses(solution.held_out, targets))
    return jax.tree.map(lambda array: array[None], single)


def find_published_stop(losses: Float[Array, "rounds n"], weights: SampleWeights) -> Int[Array, ""]:
    """Return the index of the last round before the weighted loss stops falling."""
    totals = (losses * weights).sum(1)
    return jnp.cumprod(totals[1:] < totals[:-1]).sum()


def combine_rounds[T](coefficients: Float[Array, " rounds"], tree: T) -> T:
    """Sum each array of `tree` over its leading axis, weighted by `coefficients`."""

    def combine_array(array: Array) -> Array:
        factors = coefficients.reshape(-1, *[1] * (array.ndim - 1))
        return jnp.where(factors != 0, factors * array, 0).sum(0)  # An unused round may be NaN.

    return jax.tree.map(combine_array, tree)


def select_rounds(
    stopping: str,
    scores: Float[Array, "rounds n outputs"],
    losses: Float[Array, "rounds n"],
    targets: Targets,
    weights: SampleWeights,
    standard_errors: ArrayLike,
    group_indices: Int[Array, " n"] | None = None,
) -> RoundWeights:
    """Select the round, or the blend of rounds, that becomes the model.

    Args:
        stopping: As in `MethodSpec`. Except for "published", the last round is the baseline.
        scores: Each round's held-out scores, shape (rounds, n, outputs).
        losses: `Rounds.losses`, shape (rounds, n).
        targets: Centered one-hot labels or a standardized target, shape (n, outputs).
        weights: Shape (n,); 0 excludes a row.
        standard_errors: As in `select_candidate`.
        group_indices: As in `select_candidate`.

    Returns:
        The weight of each round.
    """
    round_count = len(scores)
    identity = jnp.eye(round_count, dtype=scores.dtype)
    if stopping == "published":
        selected = identity[find_published_stop(losses, weights)]
        return RoundWeights(selected, selected)
    proportions = coefficients = identity
    if stopping == "blend" and round_count > 1:
        blends = jnp.array(_BLEND_PROPORTIONS, scores.dtype)[:, None]
        proportions = (1 - blends) * identity[-1] + blends * identity[:-1].mean(0)
        rms = jax.vmap(compute_rms, (0, None))(scores, weights)
        coefficients = jnp.where(proportions > 0, proportions * rms[-1] / rms, 0)
    candidates = jax.vmap(combine_rounds, (0, None))(coefficients, scores)
    if stopping == "held_out":
        # A fit on low-loss rows can raise the cosine and worsen the accuracy or the MAE, so
        # a margin requires both. A copy of the baseline never passes that margin.
        is_correct = jnp.float32(scores.argmax(-1) == targets.argmax(-1))
        is_regression = targets.shape[1] == 1
        totals = dot(-jnp.abs(scores - targets)[..., 0] if is_regression else is_correct, weights)
        is_eligible = (totals > totals[-1]) | jnp.equal(standard_errors, 0)
        candidates = jnp.where(is_eligible[:, None, None], candidates, candidates[-1])
    index = select_candidate(candidates, targets, weights, standard_errors, group_indices, -1)
    return RoundWeights(proportions[index], coefficients[index])


def compute_inclusion(rounds: Rounds, round_weights: RoundWeights) -> Float[Array, " n"]:
    """Compute the proportion of the model that each row was fitted in, shape (n,)."""
    return dot(round_weights.proportions, rounds.selection_masks)
