"""Layers of RVFL+ columns. ELM, RVFL and RVFL+ are cascades of one layer and one column."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from rvfl_plus.core import solve
from rvfl_plus.core.padding import pad_rows
from rvfl_plus.core.random_features import (
    SKETCH_WIDTH,
    Layer,
    apply_hidden_layer,
    sample_layer,
    sample_signs,
    sketch_features,
)
from rvfl_plus.core.solve import Gram, SampleWeights, Targets, dot


@dataclass(frozen=True)
class Architecture:
    """The static description of a cascade."""

    layer_count: int = 1
    column_count: int = 1
    hidden_count: int = 100
    activation: str = "sigmoid"
    hidden_scale: float = 1.0
    has_direct_links: bool = True
    has_intercept: bool = True
    cascade_epsilon: float | int | None = None
    """A fixed ε for the previous layer's output. If None, `Penalty.cascade_strength` sets it."""
    cascade_scores: str = "held_out"
    """A layer's output: "held_out" or "in_sample" scores, or leave-one-out "residuals"."""

    @property
    def has_cascade_strength(self) -> bool:
        """Whether the fit depends on `Penalty.cascade_strength`."""
        return self.layer_count > 1 and self.cascade_epsilon is None

    @property
    def first_column(self) -> "Architecture":
        """The architecture of the first column alone."""
        return replace(
            self, layer_count=1, column_count=1, cascade_epsilon=None, cascade_scores="held_out"
        )


class RandomWeights(NamedTuple):
    """The random layers of every (layer, column), for inputs, privileged inputs and scores."""

    signs: Int[ArrayLike, " d"]
    inputs: Layer
    privileged_signs: Int[ArrayLike, " p"]
    privileged: Layer
    scores: Layer


class Penalty(NamedTuple):
    """The hyperparameters that are tuned without recompilation: scalars, or candidate vectors."""

    ridge: ArrayLike
    epsilon: ArrayLike = 1000.0
    cascade_strength: ArrayLike = 0.0
    """tr(K̃) / ε for the previous layer's output, over the mean eigenvalue of K + ridge I."""


class DesignMatrices(NamedTuple):
    """The features of every column. Rounds and penalties share them."""

    direct: Float[Array, "n d"] | None
    """The direct links, to solve the primal."""
    gram: Gram | None
    """Their Gram matrix, to solve the dual."""
    hidden: Float[Array, "layers columns n hidden"]
    privileged: Float[Array, "layers columns n privileged"]


class CascadeSolution(NamedTuple):
    """The mean over the columns of the last layer."""

    direct: Float[Array, "basis outputs"]
    """Coefficients of the direct links, or of the Gram matrix's columns."""
    hidden: Float[Array, "columns hidden outputs"]
    intercept: Float[Array, " outputs"]
    fitted: Targets
    held_out: Targets
    inverse_epsilon: Float[Array, ""]
    """One over the ε of the previous layer's output; 0 if it had no effect."""


class Network(NamedTuple):
    """The last layer, which is all that prediction needs."""

    signs: Int[ArrayLike, " d"]
    weights: Float[ArrayLike, "columns inputs hidden"]
    biases: Float[ArrayLike, "columns hidden"]
    direct: Float[ArrayLike, "d outputs"]
    hidden: Float[ArrayLike, "columns hidden outputs"]
    intercept: Float[ArrayLike, " outputs"]


def sample_input_signs(seed: int, input_count: int) -> Int[np.ndarray, " inputs"]:
    """Sample the signs of the input sketch, which all architectures share."""
    return sample_signs(np.random.default_rng(seed), input_count)


def sample_random_weights(
    seed: int,
    architecture: Architecture,
    input_count: int,
    privileged_count: int,
    output_count: int,
    scales: tuple[float | int, ...] = (1, 1),
) -> RandomWeights:
    """Sample every random layer of a cascade.

    Args:
        seed: With one seed, all architectures have the same input weights in the first column.
        architecture: The cascade.
        input_count: Number of regular features.
        privileged_count: Number of privileged features; 0 for none.
        output_count: Number of classes or targets.
        scales: Bounds of the uniform weights on the regular and on the privileged features.

    Returns:
        The weights, as host arrays.
    """
    input_rng, sign_rng, privileged_rng, score_rng = np.random.default_rng(seed).spawn(4)
    shape = architecture.layer_count, architecture.column_count
    hidden_count = architecture.hidden_count
    privileged_hidden_count = hidden_count if privileged_count else 0
    return RandomWeights(
        sample_input_signs(seed, input_count),
        sample_layer(input_rng, input_count, hidden_count, shape, scales[0]),
        sample_signs(sign_rng, privileged_count),
        sample_layer(privileged_rng, privileged_count, privileged_hidden_count, shape, scales[1]),
        sample_layer(score_rng, output_count, hidden_count, shape),
    )


def pad_input_weights(random_weights: RandomWeights, input_count: int) -> RandomWeights:
    """Extend the input layers to `input_count` features, of which the additional ones are 0."""
    weights, biases = map(np.asarray, random_weights.inputs)
    padded = np.zeros((*weights.shape[:2], min(input_count, SKETCH_WIDTH), weights.shape[3]), "f")
    padded[:, :, : weights.shape[2]] = weights
    signs = pad_rows(np.asarray(random_weights.signs), input_count)
    return random_weights._replace(signs=signs, inputs=Layer(padded, biases))


def select_first_column(random_weights: RandomWeights) -> RandomWeights:
    """Return the weights of the first layer's first column, as a cascade of that one column."""
    return jax.tree.map(lambda array: array[:1, :1] if array.ndim > 1 else array, random_weights)


def prefers_dual(architecture: Architecture, row_count: int, input_count: int) -> bool:
    """Return whether a column has more features than there are rows."""
    hidden_count = architecture.hidden_count * (1 + (architecture.layer_count > 1))
    return row_count < input_count * architecture.has_direct_links + hidden_count


def _append_hidden_units(architecture: Architecture, layer: Layer, x: Array) -> Array:
    """Compute h̃(x): the direct links, then the hidden units."""
    units = apply_hidden_layer(layer, x, architecture.activation)
    return jnp.hstack([x, architecture.hidden_scale * units])


def build_design_matrices(
    architecture: Architecture,
    random_weights: RandomWeights,
    sketch: Float[Array, "n inputs"],
    privileged: Float[Array, "n p"],
    direct: Float[Array, "n d"] | None = None,
    gram: Gram | None = None,
) -> DesignMatrices:
    """Apply every column's random layers.

    Args:
        architecture: The cascade.
        random_weights: Its random layers.
        sketch: `sketch_features` of the inputs, shape (n, inputs).
        privileged: Privileged features, shape (n, p); p may be 0.
        direct: The direct links, shape (n, d), to solve the primal.
        gram: Their Gram matrix, shape (n, n), in place of `direct`, to solve the dual.

    Returns:
        The design matrices.
    """
    privileged_sketch = sketch_features(privileged, random_weights.privileged_signs)

    def compute_column(inputs: Layer, privileged: Layer) -> tuple[Array, Array]:
        units = apply_hidden_layer(inputs, sketch, architecture.activation)
        privileged_features = _append_hidden_units(architecture, privileged, privileged_sketch)
        return architecture.hidden_scale * units, privileged_features

    if not architecture.has_direct_links:
        direct = None if direct is None else direct[:, :0]
        gram = None if gram is None else jnp.zeros_like(gram)
    columns = jax.vmap(jax.vmap(compute_column))(random_weights.inputs, random_weights.privileged)
    return DesignMatrices(direct, gram, *columns)


def _center_columns(architecture: Architecture, features: Array, weights: SampleWeights) -> Array:
    return features - dot(weights, features) / weights.sum() * architecture.has_intercept


def _build_column_solver(
    architecture: Architecture,
    design: DesignMatrices,
    units: Float[Array, "n hidden"],
    privileged: Float[Array, "n p"],
    targets: Targets,
    weights: SampleWeights,
    scored_count: int | None = None,
    inverse: solve.DualInverse | None = None,
) -> Callable[[Penalty], CascadeSolution]:
    """Return one column's fit as a function of the penalty. `inverse` fixes the ridge."""
    has_intercept, zero = architecture.has_intercept, jnp.zeros((), targets.dtype)
    # Prediction drops β̃, so with an intercept its features must have mean 0.
    privileged = _center_columns(architecture, privileged, weights)
    if design.direct is None:
        # With an intercept, centered units give the same fit from a better conditioned system.
        centered, gram = _center_columns(architecture, units, weights), jnp.asarray(design.gram)
        column_gram = gram + dot(centered, centered.T)

        def solve_dual(penalty: Penalty) -> CascadeSolution:
            problem = privileged / jnp.sqrt(penalty.epsilon), targets, weights
            multipliers, intercept, fitted, held_out = (
                solve.solve_dual(column_gram, *problem, penalty.ridge, has_intercept)
                if inverse is None
                else solve.solve_updated_dual(gram, inverse, centered, *problem, has_intercept)
            )
            hidden = dot(centered.T, multipliers)
            intercept -= dot(units[0] - centered[0], hidden)
            return CascadeSolution(multipliers, hidden[None], intercept, fitted, held_out, zero)

        return solve_dual

    link_count, features = design.direct.shape[1], jnp.hstack([design.direct, units, privileged])
    moments = solve.compute_moments(features, targets, weights, has_intercept)
    scored = features[:scored_count], targets[:scored_count], weights[:scored_count]

    def solve_primal(penalty: Penalty) -> CascadeSolution:
        coefficients, intercept, fitted, held_out = solve.solve_primal(
            moments, *scored, link_count + units.shape[1], penalty.ridge, penalty.epsilon
        )
        direct, hidden = coefficients[:link_count], coefficients[None, link_count:]
        return CascadeSolution(direct, hidden, intercept, fitted, held_out, zero)

    return solve_primal


def build_first_column_solver(
    architecture: Architecture,
    design: DesignMatrices,
    targets: Targets,
    weights: SampleWeights,
    scored_count: int | None = None,
) -> Callable[[Penalty], CascadeSolution]:
    """Prepare to fit the first column alone, on which the ridge and ε are tuned.

    Args:
        architecture: The cascade.
        design: Its design matrices.
        targets: Shape (n, outputs).
        weights: Shape (n,); 0 excludes a row.
        scored_count: In the primal, score only this many leading rows.

    Returns:
        A function from a penalty to the solution. Calls share the Gram matrix.
    """
    units, privileged = design.hidden[0, 0], design.privileged[0, 0]
    return _build_column_solver(
        architecture, design, units, privileged, targets, weights, scored_count
    )


def _compute_mean_eigenvalue(
    design: DesignMatrices, units: Array, weights: SampleWeights, ridge: ArrayLike
) -> Array:
    """Compute the mean eigenvalue of a column's weighted K + ridge I, over the included rows."""
    squared_norms = jnp.square(units).sum(1) + (
        jnp.diagonal(jnp.asarray(design.gram))
        if design.direct is None
        else jnp.square(design.direct).sum(1)
    )
    return dot(weights, squared_norms) / (weights > 0).sum() + ridge


def build_cascade_solver(
    architecture: Architecture,
    random_weights: RandomWeights,
    design: DesignMatrices,
    targets: Targets,
    weights: SampleWeights,
    penalty: Penalty,
    is_connected: ArrayLike = True,
) -> Callable[[ArrayLike], CascadeSolution]:
    """Prepare to fit every layer, with the previous layer's output as privileged features.

    Args:
        architecture: The cascade.
        random_weights: Its random layers.
        design: Its design matrices.
        targets: Shape (n, outputs).
        weights: Shape (n,); 0 excludes a row.
        penalty: The ridge and the ε of the user's privileged features.
        is_connected: False if every strength will be 0. Then only the last layer is fitted.

    Returns:
        A function from the cascade strength to the solution. Calls share the first layer and,
        in a large dual, one factorization of the Gram matrix.
    """
    last_index, inverse = architecture.layer_count - 1, None
    update_rank = 2 * architecture.hidden_count + design.privileged.shape[-1]
    shares_gram = architecture.layer_count * architecture.column_count > 1
    if design.gram is not None and shares_gram and len(targets) > 2 * update_rank:
        inverse = solve.invert_dual_system(
            design.gram, weights, penalty.ridge, architecture.has_intercept
        )

    def compute_inverse_epsilon(units: Array, features: Array, strength: ArrayLike) -> Array:
        if architecture.cascade_epsilon is not None:
            return jnp.asarray(1 / architecture.cascade_epsilon, targets.dtype)
        units, features = (_center_columns(architecture, x, weights) for x in (units, features))
        trace = jnp.maximum(dot(weights, jnp.square(features).sum(1)), 1e-12)
        return strength * _compute_mean_eigenvalue(design, units, weights, penalty.ridge) / trace

    def fit_layer(index: ArrayLike, previous: Array | None, strength: ArrayLike) -> CascadeSolution:
        def fit_column(units: Array, privileged: Array, layer: Layer) -> CascadeSolution:
            inverse_epsilon = jnp.zeros((), targets.dtype)
            if previous is not None:
                features = _append_hidden_units(architecture, layer, previous)
                inverse_epsilon = compute_inverse_epsilon(units, features, strength)
                # The solve divides all privileged features by the square root of `epsilon`.
                scale = jnp.sqrt(penalty.epsilon * inverse_epsilon)
                privileged = jnp.hstack([privileged, scale * features])
            solution = _build_column_solver(
                architecture, design, units, privileged, targets, weights, None, inverse
            )(penalty)
            return solution._replace(inverse_epsilon=inverse_epsilon)

        layers = design.hidden, design.privileged, random_weights.scores
        columns = jax.vmap(fit_column)(*jax.tree.map(lambda x: jnp.asarray(x)[index], layers))
        mean = CascadeSolution(*(field.mean(0) for field in columns))
        return mean._replace(hidden=columns.hidden[:, 0] / architecture.column_count)

    first_index: ArrayLike = 0
    end_index: ArrayLike = last_index + 1
    if architecture.has_cascade_strength and is_connected is not True:
        first_index, end_index = jnp.where(is_connected, 0, last_index), end_index * is_connected
    first = fit_layer(first_index, None, 0.0)

    def fit_cascade(strength: ArrayLike) -> CascadeSolution:
        if not last_index:
            return first
        # At strength 0 no layer depends on the previous one, so only the last is fitted.
        start: ArrayLike = 1
        if architecture.has_cascade_strength:
            start = jnp.where(jnp.greater(strength, 0), 1, last_index)
        if architecture.cascade_scores == "in_sample":
            # Carrying only `fitted` lets the compiler omit the leave-one-out scores.
            scores = lax.fori_loop(
                start, last_index, lambda i, x: fit_layer(i, x, strength).fitted, first.fitted
            )
            return fit_layer(last_index, scores, strength)

        def fit_next_layer(index: Array | int, previous: CascadeSolution) -> CascadeSolution:
            uses_residuals = architecture.cascade_scores == "residuals"
            output = targets - previous.held_out if uses_residuals else previous.held_out
            return fit_layer(index, output, strength)

        return lax.fori_loop(start, end_index, fit_next_layer, first)

    return fit_cascade


def compute_direct_coefficients(
    architecture: Architecture, solution: CascadeSolution, x: Float[Array, "n d"], is_dual: bool
) -> Float[Array, "d outputs"]:
    """Return the coefficients of the direct links `x`, shape (d, outputs); Xᵀλ in the dual."""
    if not architecture.has_direct_links:
        return jnp.zeros((x.shape[1], len(solution.intercept)), x.dtype)
    return dot(solution.direct.T, x).T if is_dual else solution.direct


def build_network(
    architecture: Architecture,
    random_weights: RandomWeights,
    solution: CascadeSolution,
    direct: Float[Array, "d outputs"],
) -> Network:
    """Extract the last layer of a fitted cascade.

    Args:
        architecture: The cascade.
        random_weights: Its random layers.
        solution: Its solution.
        direct: The result of `compute_direct_coefficients`, shape (d, outputs).

    Returns:
        The network for `compute_scores`.
    """
    weights, biases = (jnp.asarray(array)[-1] for array in random_weights.inputs)
    hidden = architecture.hidden_scale * solution.hidden
    return Network(random_weights.signs, weights, biases, direct, hidden, solution.intercept)


def compute_scores(network: Network, x: Float[Array, "n d"], activation: str) -> Targets:
    """Apply a network to inputs of shape (n, d), and return scores of shape (n, outputs)."""
    sketch = sketch_features(x, network.signs)

    def score_column(weights: ArrayLike, biases: ArrayLike, coefficients: ArrayLike) -> Array:
        return dot(apply_hidden_layer(Layer(weights, biases), sketch, activation), coefficients)

    columns = jax.vmap(score_column)(network.weights, network.biases, network.hidden)
    return dot(x, network.direct) + columns.sum(0) + network.intercept
