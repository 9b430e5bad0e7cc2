import jax
import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import StandardScaler

from rvfl_plus import MRMRSelector, PipelineConfig, TTestSelector
from rvfl_plus.connectivity import compute_connectomes
from rvfl_plus.pipeline.preprocessing import Nuisance, fit_block, transform_block
from rvfl_plus.synthetic import simulate

SERIES, TABLE = simulate(48, 16, effect=0.8)
EDGES = compute_connectomes(SERIES, "correlation", 0.0)
LABELS, SITES, AGES = np.arange(48) % 2, np.arange(48) % 3, TABLE[["age"]].to_numpy(np.float32)
Z_SCORES = {"weight_edges": False, "unit_rows": False, "shrink_site_means": False}
fit_compiled = jax.jit(fit_block, static_argnums=(0, 1, 2))


def preprocess(config, edges=EDGES, sites=SITES, confounds=AGES[:, :0], critical_value=0.0):
    """Fit on the first 36 scans, and check that `transform_block` agrees on the other 12."""
    one_hot_labels, nuisance = (
        np.eye(2)[LABELS] * (np.arange(48) < 36)[:, None],
        Nuisance(sites, confounds),
    )
    arguments = edges, nuisance, one_hot_labels, critical_value
    preprocessor, x = fit_compiled(config, 3 * config.remove_site, False, *arguments)
    transformed = jax.jit(transform_block)(preprocessor, edges, nuisance)
    np.testing.assert_allclose(np.array(transformed)[36:], np.array(x)[36:], atol=1e-4)
    return jax.device_get((preprocessor, x))


def standardize(values):
    return StandardScaler().fit(values[:36]).transform(values)


def test_sites_and_confounds_are_removed_by_regression_on_training_rows():
    _, actual = preprocess(PipelineConfig(**Z_SCORES), confounds=AGES)
    regressors = np.hstack([np.eye(3)[SITES], AGES])
    residuals = EDGES - LinearRegression().fit(regressors[:36], EDGES[:36]).predict(regressors)
    np.testing.assert_allclose(actual, standardize(residuals), atol=1e-3)


@pytest.mark.parametrize("combat", [False, True])
def test_unseen_and_single_scan_sites_get_pooled_mean_and_missing_edges_get_zero(combat):
    sites, edges = np.r_[1, [0] * 35, [2] * 6, [-1] * 6], EDGES.copy()
    edges[3, :5], edges[:, 7] = np.nan, 0.3
    preprocessor, x = preprocess(PipelineConfig(combat=combat, **Z_SCORES), edges, sites)
    expected = (edges - np.nanmean(edges[:36], 0)) * preprocessor.scales
    np.testing.assert_allclose(x[[0, 40, 47]], expected[[0, 40, 47]], atol=1e-4)
    assert not x[3, :5].any()
    assert not x[:, 7].any()


def test_site_means_are_shrunk_for_test_rows_only():
    _, actual = preprocess(PipelineConfig(**Z_SCORES | {"shrink_site_means": True}))
    centered = EDGES - EDGES[:36].mean(0)
    site_means = np.array([centered[:36][SITES[:36] == site].mean(0) for site in range(3)])
    factors = np.where(np.arange(48) < 36, 1, 12**3 / (12**3 + 10**3))[:, None]
    np.testing.assert_allclose(
        actual, standardize(centered - factors * site_means[SITES]), atol=1e-3
    )


def test_combat_matches_reference_and_equalizes_site_variances():
    edges = EDGES * np.float32([1, 2, 4])[SITES, None]
    _, actual = preprocess(PipelineConfig(combat=True, **Z_SCORES), edges)
    masks = [(site == SITES) & (np.arange(48) < 36) for site in range(3)]
    z = standardize(edges - np.array([edges[mask].mean(0) for mask in masks])[SITES])
    for site, mask in enumerate(masks):
        # The inverse gamma prior and the posterior mean of Johnson, Li and Rabinovic (2007).
        variances = z[mask].var(0, ddof=1)
        m, s2 = variances.mean(), variances.var()
        a, b = (2 * s2 + m**2) / s2, (m * s2 + m**3) / s2
        z[site == SITES] /= np.sqrt((b + (z[mask] ** 2).sum(0) / 2) / (12 / 2 + a - 1))
    np.testing.assert_allclose(actual, standardize(z), atol=1e-3)
    np.testing.assert_allclose([actual[36 + site :: 3].std() for site in range(3)], 1.1, atol=0.2)


@pytest.mark.parametrize("width", [3, 120])
def test_rows_have_unit_norm_only_in_wide_blocks(width):
    squared_norms = np.square(preprocess(PipelineConfig(), EDGES[:, :width])[1][:36]).sum(1)
    assert squared_norms.mean() == pytest.approx(1, abs=1e-4)
    assert (squared_norms.std() < 1e-4) == (width == 120)


@pytest.mark.parametrize(("p", "critical_value"), [(0.05, 4.130), (0.9, 0.016), (1e-30, 1e9)])
def test_paper_recipe_selects_same_edges_as_transformers(p, critical_value):
    preprocessor, _ = preprocess(PipelineConfig.paper(features=10), critical_value=critical_value)
    passed = TTestSelector(p).fit(EDGES[:36], LABELS[:36]).get_support(indices=True)
    expected = passed[MRMRSelector(10).fit(EDGES[:36, passed], LABELS[:36]).order_]
    assert list(preprocessor.selected_indices[preprocessor.scales > 0]) == list(expected)
