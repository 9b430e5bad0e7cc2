import numpy as np
from scipy import signal, stats

from rvfl_plus.connectivity import compute_autocorrelation, compute_correlation, normalize_frames
from rvfl_plus.synthetic import simulate

[SERIES], _ = simulate(1, 12)


def test_normalize_frames_matches_scipy_and_preserves_missing_regions():
    series = np.column_stack([5 + 3 * SERIES, np.full(120, 7.1), np.full(120, np.nan)])
    z_scores = stats.zscore(SERIES)
    expected = np.corrcoef((z_scores / np.sqrt(np.mean(z_scores**2, 1, keepdims=True))).T)
    actual = compute_correlation(normalize_frames(series))
    np.testing.assert_allclose(actual[:12, :12], expected, atol=1e-10)
    assert np.isnan(actual[12:]).all()


def test_normalize_frames_suppresses_a_motion_spike():
    corrupted = SERIES + 15 * np.outer(np.arange(120) == 60, np.resize([1, -1], 12))
    raw_error = np.abs(compute_correlation(corrupted) - compute_correlation(SERIES)).mean()
    actual, expected = (compute_correlation(normalize_frames(x)) for x in (corrupted, SERIES))
    assert np.abs(actual - expected).mean() < raw_error / 3


def test_autocorrelation_recovers_centered_ar1_coefficients():
    coefficients, rng = np.array([0.1, 0.5, 0.8]), np.random.default_rng(0)
    regions = [signal.lfilter([1], [1, -value], rng.normal(size=20_000)) for value in coefficients]
    actual = compute_autocorrelation(np.column_stack([*regions, np.ones(20_000)])).reshape(3, 4)
    expected = coefficients ** np.array([[1], [2], [3]])
    np.testing.assert_allclose(actual[:, :3], expected - expected.mean(1, keepdims=True), atol=0.02)
    assert np.isnan(actual[:, 3]).all()
