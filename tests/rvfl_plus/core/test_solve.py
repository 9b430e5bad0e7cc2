from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from rvfl_plus.core import cascade, solve
from rvfl_plus.core.cascade import Architecture, Penalty
from rvfl_plus.core.random_features import sample_signs, sketch_features
from rvfl_plus.core.self_paced import MethodSpec, find_published_stop, fit_rounds, run_rounds

RNG = np.random.default_rng(0)
N, C, EPSILON = 30, 0.7, 3.0
H, PRIVILEGED, LABELS = RNG.normal(size=(N, 8)), RNG.normal(size=(N, 4)), np.arange(N) % 3
Y = np.eye(3)[LABELS]
WEIGHTS = RNG.uniform(0.5, 2, N) * (np.arange(N) % 7 > 0)
FORMS = ["primal", "dual", "woodbury"]


@partial(jax.jit, static_argnums=(0, 3))
def solve_in_form(form, targets, weights, has_intercept, ridge=1 / C):
    """Return β and the solution."""
    h, privileged = jnp.asarray(H), jnp.asarray(PRIVILEGED)
    if form == "primal":
        features = jnp.hstack([h, privileged])
        moments = solve.compute_moments(features, targets, weights, has_intercept)
        solution = solve.solve_primal(moments, features, targets, weights, 8, ridge, EPSILON)
        return solution.coefficients, solution
    problem = privileged / EPSILON**0.5, targets, weights
    if form == "dual":
        solution = solve.solve_dual(solve.dot(h, h.T), *problem, ridge, has_intercept)
    else:
        gram = solve.dot(h[:, :5], h[:, :5].T)
        inverse = solve.invert_dual_system(gram, weights, ridge, has_intercept)
        solution = solve.solve_updated_dual(gram, inverse, h[:, 5:], *problem, has_intercept)
    return solve.dot(h.T, solution.coefficients), solution


def compute_reference(h, privileged, targets, weights, has_intercept, ridge, epsilon):
    """Return the fitted and leave-one-out h(x)β + b from refits of the normal equations."""
    z = np.hstack([h, np.ones((N, int(has_intercept))), privileged])
    width = h.shape[1] + has_intercept
    penalties = [ridge] * h.shape[1] + [0] * has_intercept + [ridge * epsilon] * privileged.shape[1]

    def refit(weights):
        system = z.T * weights @ z + np.diag(penalties)
        return z[:, :width] @ np.linalg.solve(system, z.T * weights @ targets)[:width]

    return refit(weights), np.array([refit(weights * (np.arange(N) != i))[i] for i in range(N)])


@pytest.mark.parametrize("form", FORMS)
def test_solve_matches_published_primal_up_to_centering(form):
    # The stationary point of ½‖β‖² + (ε/2)‖β̃‖² + C Σ h̃β̃ + (C/2)‖Hβ + H̃β̃ - Y‖².
    z, linear_term = np.hstack([H, PRIVILEGED]), np.r_[np.zeros(8), PRIVILEGED.sum(0)][:, None]
    system = C * z.T @ z + np.diag([1] * 8 + [EPSILON] * 4)
    expected = np.linalg.solve(system, C * (z.T @ Y - linear_term))[:8]
    actual, _ = solve_in_form(form, Y - 1 / 3, np.ones(N), False)
    np.testing.assert_allclose(actual, expected - expected.mean(1, keepdims=True), atol=1e-5)


@pytest.mark.parametrize("has_intercept", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_held_out_scores_equal_refits_without_each_row(form, has_intercept):
    _, actual = solve_in_form(form, Y, WEIGHTS, has_intercept)
    expected = compute_reference(H, PRIVILEGED, Y, WEIGHTS, has_intercept, 1 / C, EPSILON)
    np.testing.assert_allclose([actual.fitted, actual.held_out], expected, atol=5e-5)


def test_compacted_blocked_inverse_equals_refits_at_every_capacity(monkeypatch):
    monkeypatch.setattr(solve, "_MIN_COMPACTED_ROW_COUNT", N)
    # A new function, since JAX has cached the traces of `solve_in_form` with the default limit.
    solve_woodbury = jax.jit(
        lambda w: solve_in_form.__wrapped__("woodbury", jnp.asarray(Y), w, True)
    )
    rng = np.random.default_rng(1)
    for included_count in (9, 16, 17, 21, 22, 25, 26, 30):  # The capacities are 16, 21, 25 and 30.
        weights = rng.uniform(0.5, 2, N) * (rng.permutation(N) < included_count)
        _, actual = solve_woodbury(weights)
        expected = compute_reference(H, PRIVILEGED, Y, weights, True, 1 / C, EPSILON)
        np.testing.assert_allclose([actual.fitted, actual.held_out], expected, atol=5e-5)


def test_solve_dual_gradient_matches_finite_difference():
    def compute_error(ridge):
        return jnp.square(solve_in_form("dual", Y, np.ones(N), True, ridge)[1].held_out - Y).sum()

    expected = (compute_error(2.1) - compute_error(1.9)) / 0.2
    assert jax.grad(compute_error)(2.0) == pytest.approx(float(expected), rel=0.02)


def build_design(architecture, random_weights, is_dual):
    x = jnp.asarray(H)
    links = (None, solve.dot(x, x.T)) if is_dual else (x, None)
    return cascade.build_design_matrices(architecture, random_weights, x, x[:, :0], *links)


def compute_reference_cascade(architecture, random_weights, ridge, strength):
    def append_units(x, layer, index):
        return np.hstack([x, expit(x @ layer.weights[index] + layer.biases[index])])

    def center(x):
        return x - WEIGHTS @ x / WEIGHTS.sum()

    targets, output = Y - 1 / 3, None
    for layer_index in range(architecture.layer_count):
        columns = []
        for index in ((layer_index, 0), (layer_index, 1)):
            h, privileged, epsilon = append_units(H, random_weights.inputs, index), H[:, :0], 1
            if layer_index:
                privileged = center(append_units(output, random_weights.scores, index))
                squared_norms = (H**2).sum(1) + (center(h[:, 8:]) ** 2).sum(1)
                eigenvalue = ridge + WEIGHTS @ squared_norms / np.count_nonzero(WEIGHTS)
                epsilon = WEIGHTS @ (privileged**2).sum(1) / (strength * eigenvalue)
                epsilon = architecture.cascade_epsilon or epsilon
            columns.append(compute_reference(h, privileged, targets, WEIGHTS, True, ridge, epsilon))
        fitted, held_out = np.mean(columns, axis=0)
        outputs = {"in_sample": fitted, "held_out": held_out, "residuals": targets - held_out}
        output = outputs[architecture.cascade_scores]
    return fitted


# With 30 rows, the dual uses Woodbury updates for 5 hidden units and not for 10.
@pytest.mark.parametrize(
    ("is_dual", "hidden_count", "cascade_scores", "cascade_epsilon"),
    [
        (False, 5, "in_sample", 0.5),
        (True, 5, "in_sample", None),
        (False, 5, "residuals", None),
        (True, 5, "residuals", None),
        (True, 10, "held_out", None),
    ],
)
def test_cascade_matches_reference_and_depends_on_first_layer(
    is_dual, hidden_count, cascade_scores, cascade_epsilon
):
    architecture = Architecture(
        3, 2, hidden_count, cascade_epsilon=cascade_epsilon, cascade_scores=cascade_scores
    )

    @jax.jit
    def predict(random_weights, strength):
        x, design = jnp.asarray(H), build_design(architecture, random_weights, is_dual)
        problem = jnp.asarray(Y - 1 / 3), jnp.asarray(WEIGHTS), Penalty(2.0)
        solver = cascade.build_cascade_solver(architecture, random_weights, design, *problem)
        solution = solver(strength)
        direct = cascade.compute_direct_coefficients(architecture, solution, x, is_dual)
        network = cascade.build_network(architecture, random_weights, solution, direct)
        return cascade.compute_scores(network, x, "sigmoid")

    random_weights = cascade.sample_random_weights(0, architecture, 8, 0, 3)
    actual, disconnected = np.array(predict(random_weights, 3.0)), predict(random_weights, 0.0)
    expected = compute_reference_cascade(architecture, random_weights, 2.0, 3.0)
    np.testing.assert_allclose(actual, expected, atol=2e-4)

    perturbed = jax.tree.map(np.copy, random_weights)
    perturbed.inputs.weights[0] = perturbed.inputs.weights[1]
    assert np.abs(predict(perturbed, 3.0) - actual).max() > 1e-3
    assert np.array_equal(predict(perturbed, 0.0), disconnected) == (cascade_epsilon is None)


def test_fit_rounds_matches_reference_with_and_without_connected_layers():
    architecture = Architecture(3, 2, 5)
    random_weights = cascade.sample_random_weights(0, architecture, 8, 0, 3)

    @jax.jit
    def fit_scores(strength):
        design, penalty = build_design(architecture, random_weights, True), Penalty(2, 1, strength)
        problem = random_weights, design, jnp.asarray(Y - 1 / 3), jnp.asarray(WEIGHTS), penalty
        return fit_rounds(MethodSpec(architecture), *problem, 2.0).solutions.fitted[0]

    for actual_strength, reference_strength in ((0.0, 1e-9), (3.0, 3.0)):
        expected = compute_reference_cascade(architecture, random_weights, 2.0, reference_strength)
        np.testing.assert_allclose(fit_scores(actual_strength), expected, atol=2e-4)


def test_rounds_select_lowest_losses_of_each_class_and_end_with_plain_fit():
    architecture, traces = Architecture(hidden_count=5), []
    random_weights = cascade.sample_random_weights(0, architecture, 8, 0, 3)
    targets, weights = jnp.asarray(Y - 1 / 3), jnp.ones(N)

    def fit_cascade(round_weights, fraction):
        traces.append(fraction)
        design = build_design(architecture, random_weights, False)
        solver = cascade.build_first_column_solver(architecture, design, targets, round_weights)
        return solver(Penalty(1.0))

    rounds = jax.jit(lambda: run_rounds(fit_cascade, targets, weights, (0.5, 0.8, 1.0)))()
    assert len(traces) == 1
    rounds = jax.device_get(rounds)
    previous_losses = rounds.losses[[2, 0, 1]]
    for mask, losses, count in zip(
        rounds.selection_masks, previous_losses, (5, 8, 10), strict=True
    ):
        expected = [
            np.flatnonzero(c == LABELS)[losses[c == LABELS].argsort()[:count]] for c in range(3)
        ]
        assert set(np.flatnonzero(mask)) == set(np.concatenate(expected))
    plain = jax.jit(fit_cascade)(weights, 1.0)
    np.testing.assert_allclose(rounds.solutions.fitted[2], plain.fitted, atol=1e-5)


def test_published_stop_precedes_first_increase_in_loss():
    assert find_published_stop(jnp.array([[3.0], [2], [2.5], [1]]), jnp.ones(1)) == 1


def test_sketch_preserves_inner_products_and_is_additive_over_blocks():
    x, signs = (
        jnp.asarray(RNG.normal(size=(5, 5000)) + RNG.normal(size=5000)),
        sample_signs(RNG, 5000),
    )
    sketch = np.array(sketch_features(x, signs))
    np.testing.assert_allclose(sketch @ sketch.T, x @ x.T, rtol=0.2)
    blocks = sketch_features(x[:, :1500], signs) + sketch_features(x[:, 1500:], signs, 1500)
    np.testing.assert_allclose(blocks, sketch, atol=1e-5)
