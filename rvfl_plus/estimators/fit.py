"""An estimator's fit as one compiled function: scale, tune by leave-one-out, solve, calibrate."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from brainpace.runtime.jit import jit_top_level
from rvfl_plus.core import cascade, self_paced
from rvfl_plus.core.calibration import fit_inverse_temperature
from rvfl_plus.core.cascade import Network, Penalty, RandomWeights
from rvfl_plus.core.model_selection import compute_squared_losses, select_candidate
from rvfl_plus.core.random_features import sketch_features
from rvfl_plus.core.scaling import Scaler, fit_scaler
from rvfl_plus.core.self_paced import MethodSpec
from rvfl_plus.core.solve import SampleWeights, Targets, dot

# Exact leave-one-out scores of this many rows suffice to tune the ridge and to calibrate.
SCORED_ROW_COUNT = 1024
# The evidence that a cascade or a self-paced round needs to replace the plain model.
_STANDARD_ERRORS = 1.0


class TrainingData(NamedTuple):
    """The padded float32 arrays of one call to `fit`."""

    x: Float[Array, "n d"]
    privileged: Float[Array, "n p"]
    targets: Targets
    weights: SampleWeights


class Pacing(NamedTuple):
    """The outcome of self-pacing."""

    round_index: Int[Array, ""]
    selection_mask: Bool[Array, " n"]
    losses: Float[Array, " n"]


class EstimatorFit(NamedTuple):
    """The result of a compiled fit."""

    scaler: Scaler
    model: Any
    """A `Network`, or a kernel expansion."""
    penalty: Penalty
    inverse_temperature: Float[Array, ""] | None
    """None for a regressor."""
    inverse_cascade_epsilon: Float[Array, ""] | None = None
    pacing: Pacing | None = None


def standardize_data(data: TrainingData, is_enabled: bool) -> tuple[Scaler, TrainingData]:
    """Z-score the regular and the privileged features, and return the scaler of the former."""
    scaler = fit_scaler(data.x, data.weights, is_enabled)
    privileged = fit_scaler(data.privileged, data.weights, is_enabled).transform(data.privileged)
    return scaler, data._replace(x=scaler.transform(data.x), privileged=privileged)


def select_penalty(
    compute_held_out: Callable[[Penalty], Array],
    data: TrainingData,
    candidates: Penalty,
    is_classifier: bool,
) -> Penalty:
    """Select the ridge and ε with the best leave-one-out scores.

    Args:
        compute_held_out: A function from a penalty to the scores of the leading rows.
        data: The training data.
        candidates: Vectors of equal length in `ridge` and `epsilon`.
        is_classifier: Whether to compare by cosine; otherwise by squared error.

    Returns:
        The selected penalty, with a cascade strength of 0.
    """
    ridges, epsilons = jnp.asarray(candidates.ridge), jnp.asarray(candidates.epsilon)
    index: Array | int = 0
    if len(ridges) > 1:
        scores = lax.map(lambda pair: compute_held_out(Penalty(*pair)), (ridges, epsilons))
        targets, weights = data.targets[: scores.shape[1]], data.weights[: scores.shape[1]]
        if is_classifier:
            index = select_candidate(scores, targets, weights, 0.0)
        else:
            errors = dot(jax.vmap(compute_squared_losses, (0, None))(scores, targets), weights)
            index = jnp.where(jnp.isfinite(errors), errors, jnp.inf).argmin()
    return Penalty(ridges[index], epsilons[index])


def calibrate_scores(held_out: Float[Array, "scored outputs"], data: TrainingData) -> Array:
    """Fit the inverse temperature to the leave-one-out scores of the leading rows."""
    count = min(len(held_out), SCORED_ROW_COUNT)
    return fit_inverse_temperature(held_out[:count], data.targets[:count], data.weights[:count])


@jit_top_level(static_argnums=(0, 1, 2))
def fit_network(
    method: MethodSpec,
    is_classifier: bool,
    standardizes: bool,
    random_weights: RandomWeights,
    data: TrainingData,
    candidates: Penalty,
) -> EstimatorFit:
    """Tune and fit a random network.

    Args:
        method: The network and its self-paced rounds.
        is_classifier: Whether the targets are centered one-hot labels.
        standardizes: Whether to z-score the features.
        random_weights: The random layers.
        data: The training data.
        candidates: Paired vectors of ridges and epsilons, and a vector of cascade strengths
            whose first entry is the baseline.

    Returns:
        The fit, with a `Network` as its model.
    """
    architecture, (scaler, data) = method.architecture, standardize_data(data, standardizes)
    x, privileged, targets, weights = data
    is_dual = cascade.prefers_dual(architecture, *x.shape)
    links = (None, dot(x, x.T)) if is_dual else (x, None)
    sketch = sketch_features(x, random_weights.signs)
    design = cascade.build_design_matrices(architecture, random_weights, sketch, privileged, *links)
    fit_column = cascade.build_first_column_solver(
        architecture, design, targets, weights, SCORED_ROW_COUNT
    )
    penalty = select_penalty(lambda p: fit_column(p).held_out, data, candidates, is_classifier)
    problem, pacing = (random_weights, design, targets, weights), None

    if architecture.layer_count == architecture.column_count == 1:
        solution = fit_column(penalty)
    else:
        strengths = jnp.asarray(candidates.cascade_strength)
        strengths = strengths if architecture.has_cascade_strength else jnp.zeros(1, x.dtype)
        solutions = lax.map(
            cascade.build_cascade_solver(architecture, *problem, penalty), strengths
        )
        index: Array | int = 0
        if len(strengths) > 1:
            index = select_candidate(solutions.held_out, targets, weights, _STANDARD_ERRORS)
        solution = jax.tree.map(lambda array: array[index], solutions)
        penalty = penalty._replace(cascade_strength=strengths[index])
    if method.fractions:
        rounds = self_paced.fit_rounds(method, *problem, penalty, jnp.min(candidates.ridge))
        held_out = rounds.solutions.held_out
        round_weights = self_paced.select_rounds(
            method.stopping, held_out, rounds.losses, targets, weights, _STANDARD_ERRORS
        )
        solution = self_paced.combine_rounds(round_weights.coefficients, rounds.solutions)
        pacing = Pacing(
            round_weights.proportions.argmax(),
            self_paced.compute_inclusion(rounds, round_weights) > 0.501,
            self_paced.combine_rounds(round_weights.proportions, rounds.losses),
        )
    direct = cascade.compute_direct_coefficients(architecture, solution, x, is_dual)
    return EstimatorFit(
        scaler,
        cascade.build_network(architecture, random_weights, solution, direct),
        penalty,
        calibrate_scores(solution.held_out, data) if is_classifier else None,
        solution.inverse_epsilon,
        pacing,
    )


@jit_top_level(static_argnums=0)
def compute_network_scores(
    activation: str, scaler: Scaler, network: Network, x: Float[Array, "n d"]
) -> Targets:
    """Apply a fitted scaler and network to `x`, and return scores of shape (n, outputs)."""
    return cascade.compute_scores(network, scaler.transform(x), activation)
