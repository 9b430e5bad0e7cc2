import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from rvfl_plus.core.calibration import fit_score_map
from rvfl_plus.core.model_selection import compute_cosine, select_candidate
from rvfl_plus.core.self_paced import select_rounds

N = 200
TARGETS = np.eye(2, dtype=np.float32)[np.arange(N) % 2] - 0.5
ONES = np.ones(N, np.float32)
select_in_batch = jax.jit(jax.vmap(select_candidate, (0, None, None, None, None)))


def sample_scores(signals, draw_count, repeat_count=1):
    """Return scores with independent noise, shape (draws, candidates, N, 2)."""
    noise = np.random.default_rng(0).normal(size=(draw_count, len(signals), N // repeat_count, 1))
    noise = np.tile(noise, (repeat_count, 1)) * [1, -1]
    return np.float32(np.reshape(signals, (-1, 1, 1)) * TARGETS + noise)


def test_cosine_standard_error_matches_simulation():
    scores = sample_scores([2], 2000)[:, 0]
    cosines, influences = jax.jit(jax.vmap(compute_cosine, (0, None, None)))(scores, TARGETS, ONES)
    assert np.mean(cosines) == pytest.approx(0.5**0.5, abs=0.01)
    assert np.linalg.norm(influences, axis=1).mean() == pytest.approx(
        float(cosines.std()), rel=0.07
    )


@pytest.mark.parametrize(
    ("signals", "standard_errors", "repeat_count", "expected_rate"),
    [((1, 1), 0.0, 1, 0.5), ((1, 1), 1.0, 1, 0.16), ((1, 1), 1.0, 4, 0.16), ((1, 3), 1.0, 1, 1.0)],
)
def test_select_candidate_leaves_baseline_at_nominal_rate(
    signals, standard_errors, repeat_count, expected_rate
):
    scores = sample_scores(signals, 2000, repeat_count)
    group_indices = np.arange(N) % (N // repeat_count)
    selected = select_in_batch(scores, TARGETS, ONES, standard_errors, group_indices)
    assert selected.mean() == pytest.approx(expected_rate, abs=0.035)


@pytest.mark.parametrize("failed_index", [0, 1])
def test_select_candidate_skips_failed_solve(failed_index):
    scores = sample_scores((1, 1), 2000)
    scores[:, failed_index] = np.nan
    assert (select_in_batch(scores, TARGETS, ONES, 1.0, np.arange(N)) == 1 - failed_index).all()


@pytest.mark.parametrize(
    ("stopping", "signals", "expected"),
    [
        ("held_out", (0, 6, 1), (0, 1, 0)),
        ("blend", (6, 6, 0), (0.5, 0.5, 0)),
        ("blend", (1, 1, 1), (0.25, 0.25, 0.5)),
        ("blend", (0, 0, 6), (0, 0, 1)),
    ],
)
def test_select_rounds_returns_best_combination(stopping, signals, expected):
    scores = sample_scores(signals, 1)[0] * np.float32([[[10]], [[1]], [[1]]])
    select = jax.jit(select_rounds, static_argnums=0)
    actual = select(stopping, scores, jnp.zeros((3, N)), TARGETS, ONES, 1.0)
    np.testing.assert_allclose(actual.proportions, expected)


def test_score_map_recovers_posterior_of_masked_class():
    rng, means = np.random.default_rng(0), np.array([-2.0, 0, 2])
    labels = np.arange(6000) % 3
    x, targets = means[labels] + rng.normal(size=6000), np.eye(3)[labels] - 1 / 3
    scores = np.outer(x, x @ targets / (x @ x))
    assert np.mean(scores.argmax(1) == 1) < 0.02
    actual = softmax(fit_score_map(scores, targets, np.ones(6000)).transform(scores), 1)
    assert np.abs(actual - softmax(-((x[:, None] - means) ** 2) / 2, 1)).mean() < 0.01


def test_score_map_never_reverses_two_classes():
    scores = sample_scores([-2], 1)[0, 0]
    logits = fit_score_map(scores, TARGETS, ONES).transform(scores)
    assert np.corrcoef(logits[:, 1], scores[:, 1])[0, 1] > 0.99
    assert np.abs(softmax(logits, 1) - 0.5).max() < 0.05
