from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from helpers import TINY, make_toy_split
from scipy.optimize import minimize_scalar
from scipy.special import expit, softmax

from cl_ad import losses

LOGITS, LABEL = np.array([0.3, -1.2, 2.0], np.float32), np.int32(0)
P = softmax(LOGITS)[LABEL]
SMOOTHED = optax.softmax_cross_entropy(LOGITS, optax.smooth_labels(np.eye(3)[LABEL], 0.1))
EXPECTED = {
    losses.cross_entropy: -np.log(P),
    losses.focal: -0.25 * (1 - P) ** 2 * np.log(P),
    losses.label_smoothing: SMOOTHED,
    losses.generalised_cross_entropy: (1 - P**0.7) / 0.7,
    losses.coral: -np.log(expit(-LOGITS[:2])).sum(),
}


@pytest.mark.parametrize("loss", EXPECTED)
def test_loss_matches_formula_and_has_finite_gradients(loss):
    assert float(loss(LOGITS, LABEL)) == pytest.approx(float(EXPECTED[loss]), rel=1e-5)
    gradients = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(1e3 * LOGITS, np.arange(3))
    assert np.isfinite(gradients).all()


@pytest.mark.parametrize("scale", [0, 1, 30])
def test_superloss_matches_numerical_minimum_over_confidence(scale):
    compute = jax.jit(jax.value_and_grad(losses.superloss))
    for label in np.arange(3):
        probabilities = softmax(scale * LOGITS.astype(float))
        excess = -np.log(probabilities[label]) - np.log(3)
        expected = minimize_scalar(
            lambda s, excess=excess: excess * np.exp(s) + s**2, bounds=(-9, 1), method="bounded"
        )
        value, gradient = compute(scale * LOGITS, label)
        assert value == pytest.approx(expected.fun, abs=1e-3)
        expected_gradient = np.exp(expected.x) * (probabilities - np.eye(3)[label])
        np.testing.assert_allclose(gradient, expected_gradient, atol=2e-3)


@pytest.mark.parametrize(
    ("changes", "order"),
    [
        ({}, [0, 1, 2]),
        ({"intermediate": "AD"}, [1, 0, 2]),
        ({"class_order": ("NC", "AD", "MCI")}, [2, 0, 1]),
    ],
)
def test_ordinal_sums_cumulative_cross_entropies_in_class_order(changes, order):
    samples = make_toy_split(6, config=replace(TINY, **changes)).samples
    targets, cumulative = losses.build_ordinal_targets(samples), softmax(LOGITS)[order].cumsum()[:2]
    for label, target in zip(samples.labels, targets, strict=True):
        expected = -np.log(np.where(order.index(label) <= np.arange(2), cumulative, 1 - cumulative))
        assert losses.ordinal(LOGITS, target) == pytest.approx(expected.sum(), rel=1e-5)


def test_class_balanced_targets_use_effective_numbers():
    samples = make_toy_split(9).samples.take(np.array([0, 3, 6, 1]))
    _, weights = losses.build_class_balanced_targets(samples, beta=0.5)
    assert weights[3] / weights[0] == pytest.approx(1 + 0.5 + 0.25)
    assert weights.mean() == pytest.approx(1)
