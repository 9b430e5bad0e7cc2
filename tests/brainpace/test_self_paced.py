import jax.numpy as jnp
import numpy as np
import pytest

from brainpace.pacing import SCHEDULES
from brainpace.self_paced import WEIGHTINGS, select_lowest_scores

REGULARIZERS = {
    "hard": lambda v, t: -t * v,
    "linear": lambda v, t: t * (v**2 / 2 - v),
    "logarithmic": lambda v, t: 2 * t * (v / 2 - 0.5**v / np.log(0.5)),
    "mixture": lambda v, t: -t * np.log(v + 1),
}
MIDPOINTS = {"linear": 0.6, "root": 0.766, "quadratic": 0.4, "exponential": 0.447}
MIDPOINTS |= {"logarithmic": 0.881, "step": 0.6}


@pytest.mark.parametrize("threshold", [0.4, 1.7])
@pytest.mark.parametrize("name", WEIGHTINGS)
def test_weighting_minimizes_its_regularizer(name, threshold):
    losses, grid = np.linspace(0, 2, 38), np.linspace(0, 1, 2001)[:, None]
    expected = grid[(grid * losses + REGULARIZERS[name](grid, threshold)).argmin(0), 0]
    np.testing.assert_allclose(WEIGHTINGS[name](jnp.array(losses), threshold), expected, atol=1e-3)


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule_increases_from_start_to_one(name):
    fractions = np.asarray(SCHEDULES[name](jnp.linspace(0, 1, 21), 0.2))
    np.testing.assert_allclose(fractions[[0, 10, 20]], [0.2, MIDPOINTS[name], 1], atol=1e-3)
    assert (np.diff(fractions) >= 0).all()


def test_select_lowest_scores_counts_quotas_toward_count():
    selected = select_lowest_scores(
        jnp.arange(6.0), 3, jnp.array([0, 0, 0, 0, 1, 1]), jnp.array([1, 1])
    )
    assert np.flatnonzero(selected).tolist() == [0, 1, 4]
