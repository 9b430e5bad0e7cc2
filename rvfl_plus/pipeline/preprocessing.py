"""Site and confound removal, scaling and selection for one block of features.

All of it is learned from the rows whose one-hot label is nonzero. NaN marks a missing value, and
-1 a missing site.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from rvfl_plus.config import PipelineConfig
from rvfl_plus.core import feature_selection
from rvfl_plus.core.feature_selection import OneHotLabels
from rvfl_plus.core.scaling import compute_inverse_sd
from rvfl_plus.core.solve import dot

# A site with fewer training scans takes the pooled mean: one scan minus its own mean is 0.
MIN_SITE_SIZE = 2
# At this many training scans, a site's mean is shrunk halfway to the pooled mean.
_HALF_SHRINKAGE_SITE_SIZE = 10
# With fewer features, the norm of a row carries much of its information.
_MIN_UNIT_ROW_WIDTH = 50

Features = Float[Array, "n d"]
Mask = Float[Array, " n"]


class Nuisance(NamedTuple):
    """The variables whose effect is removed from the features."""

    site_indices: Int[Array, " n"]
    confounds: Float[Array, "n confounds"]


class Preprocessor(NamedTuple):
    """The fitted preprocessing of one block. The last row of a per-site array is for site -1."""

    means: Float[Array, "sites_and_pooled d"]
    confound_means: Float[Array, "sites_and_pooled confounds"]
    confound_coefficients: Float[Array, "confounds d"]
    site_scales: Float[Array, "sites_and_pooled d"] | None
    """One over ComBat's scale factors."""
    selected_indices: Int[Array, " selected"] | None
    scales: Float[Array, " selected"]
    """Each feature's weight over its SD; 0 if it is constant or failed the t-test."""
    normalizes_rows: Bool[Array, ""]


def compute_site_mean_weights[T: (Array, np.ndarray)](sizes: T) -> T:
    """Return the weight of a site's own mean beside the pooled one, given its training `sizes`."""
    return sizes**3 / (sizes**3 + _HALF_SHRINKAGE_SITE_SIZE**3)


def _subtract_means(values: Array, site_indices: Array, means: Array) -> Array:
    """Subtract each row's site mean, and replace missing values with 0."""
    row_means = means[site_indices] if len(means) > 1 else means
    return jnp.where(jnp.isnan(values), 0, values - row_means)


def _build_site_masks(site_indices: Array, mask: Mask, site_count: int) -> Array:
    """Return the training mask of each site and of all sites, shape (sites + 1, n)."""
    return jnp.vstack([jax.nn.one_hot(site_indices, site_count).T, jnp.ones_like(mask)]) * mask


def _fit_means(values: Array, site_masks: Array) -> Array:
    is_missing = jnp.isnan(values)
    counts = dot(site_masks, 1.0 - is_missing)
    means = dot(site_masks, jnp.where(is_missing, 0, values)) / jnp.maximum(counts, 1)
    return jnp.where(counts >= MIN_SITE_SIZE, means, means[-1])


def _remove_confounds(
    features: Features, centered: Features, confounds: Array, coefficients: Array
) -> Features:
    if not confounds.shape[1]:
        return centered
    return jnp.where(jnp.isnan(features), 0, centered - dot(confounds, coefficients))


def _fit_combat_scales(
    features: Features, residuals: Features, site_masks: Array, pooled_mean: Array
) -> Array:
    """Return one over ComBat's empirical Bayes scale factors (Johnson, Li and Rabinovic 2007).

    Each site's variances have an inverse gamma prior, fitted across features by moments.
    """
    counts = dot(site_masks, 1.0 - jnp.isnan(features))
    inverse_sd = compute_inverse_sd(residuals, site_masks[-1], pooled_mean)
    sums = dot(site_masks, jnp.square(residuals * inverse_sd))
    sums *= counts[-1] / jnp.maximum(site_masks[-1].sum(), 1)
    is_valid = (counts >= MIN_SITE_SIZE) & (inverse_sd > 0)
    variances = sums / jnp.maximum(counts - 1, 1)
    prior_mean = variances.mean(1, keepdims=True, where=is_valid)
    prior_variance = jnp.maximum(variances.var(1, keepdims=True, where=is_valid), 1e-12)
    shape = 2 + prior_mean**2 / prior_variance
    posterior = (prior_mean * (shape - 1) + sums / 2) / (counts / 2 + shape - 1)
    return jnp.where(is_valid & (posterior > 0), lax.rsqrt(posterior), 1).at[-1].set(1)


def _scale_residuals(preprocessor: Preprocessor, residuals: Features) -> Float[Array, "n selected"]:
    indices = preprocessor.selected_indices
    x = (residuals if indices is None else residuals[:, indices]) * preprocessor.scales
    inverse_norms = lax.rsqrt(jnp.maximum(jnp.square(x).sum(1, keepdims=True), 1e-12))
    return x * jnp.where(preprocessor.normalizes_rows, inverse_norms, 1)


def transform_block(
    preprocessor: Preprocessor, features: Features, nuisance: Nuisance
) -> Float[Array, "n selected"]:
    """Apply a fitted preprocessor to new rows.

    Args:
        preprocessor: The result of `fit_block`.
        features: Shape (n, d).
        nuisance: The sites and confounds of the rows.

    Returns:
        The features of the model, shape (n, selected); 0 where a value was missing.
    """
    site_indices = nuisance.site_indices
    residuals = _remove_confounds(
        features,
        _subtract_means(features, site_indices, preprocessor.means),
        _subtract_means(nuisance.confounds, site_indices, preprocessor.confound_means),
        preprocessor.confound_coefficients,
    )
    if preprocessor.site_scales is not None:
        residuals *= preprocessor.site_scales[site_indices]
    return _scale_residuals(preprocessor, residuals)


def _select_features(
    config: PipelineConfig, residuals: Features, one_hot_labels: OneHotLabels, critical_value: Array
) -> tuple[Array | None, Array]:
    """Return the selected column indices, or None for all, and the mask of the valid ones."""
    width = residuals.shape[1]
    candidate_mask = jnp.ones(width, bool)
    if config.p_threshold < 1:
        statistic = feature_selection.compute_f_statistic(residuals, one_hot_labels)
        candidate_mask = feature_selection.select_significant(statistic, critical_value)
    if not config.features:
        return None, candidate_mask

    def select_among_candidates(capacity: int) -> tuple[Array, Array]:
        columns = jnp.flatnonzero(candidate_mask, size=capacity)
        indices, valid_mask = feature_selection.select_mrmr(
            residuals[:, columns],
            one_hot_labels,
            jnp.arange(capacity) < candidate_mask.sum(),
            min(config.features, width),
            config.relevance,
            config.mrmr_form,
        )
        return columns[indices], valid_mask

    # Few edges usually pass the t-test, so mRMR runs on the smallest array that holds them.
    capacities = [width] if config.p_threshold == 1 else [-(-width // k) for k in (12, 3, 1)]
    branch_index = sum(candidate_mask.sum() > capacity for capacity in capacities[:-1])
    branches = [lambda size=capacity: select_among_candidates(size) for capacity in capacities]
    return lax.switch(branch_index, branches)


def fit_block(
    config: PipelineConfig,
    site_count: int,
    is_table: bool,
    features: Features,
    nuisance: Nuisance,
    one_hot_labels: OneHotLabels,
    critical_value: Float[Array, ""],
) -> tuple[Preprocessor, Float[Array, "n selected"]]:
    """Fit the preprocessing of one block on the training rows, and transform all rows.

    Args:
        config: The settings.
        site_count: Number of sites whose means are removed; 0 for none.
        is_table: Whether the columns are arbitrary features, not values of a connectome.
        features: Shape (n, d).
        nuisance: The sites and confounds of the rows.
        one_hot_labels: Shape (n, classes). Rows that are all zero are transformed as test rows.
        critical_value: The F statistic that corresponds to `config.p_threshold`.

    Returns:
        The preprocessor, and the transformed rows, shape (n, selected).
    """
    mask, site_indices = one_hot_labels.sum(1), nuisance.site_indices
    site_masks = _build_site_masks(site_indices, mask, site_count)
    site_means = [_fit_means(values, site_masks) for values in (features, nuisance.confounds)]
    test_means, pooled_mean = site_means, site_means[0][-1]
    mean_indices = site_indices
    if config.shrink_site_means and site_count and not is_table:
        # Training rows keep their exact site mean, so that no site's prevalence can be learned.
        factors = compute_site_mean_weights(site_masks.sum(1, keepdims=True))
        test_means = [means[-1] + factors * (means - means[-1]) for means in site_means]
        site_means = [jnp.vstack(pair) for pair in zip(site_means, test_means, strict=True)]
        mean_indices = site_indices % (site_count + 1) + (mask == 0) * (site_count + 1)
    centered = _subtract_means(features, mean_indices, site_means[0])
    confounds = _subtract_means(nuisance.confounds, mean_indices, site_means[1])
    # Both are centered by site, so this is one joint regression on sites and confounds.
    regressors = confounds * mask[:, None]
    norms = jnp.maximum(jnp.linalg.norm(regressors, axis=0), 1e-12)
    coefficients = dot(jnp.linalg.pinv(regressors / norms), centered) / norms[:, None]
    residuals, site_scales = _remove_confounds(features, centered, confounds, coefficients), None
    if config.combat and site_count:
        site_scales = _fit_combat_scales(features, residuals, site_masks, pooled_mean)
        residuals *= site_scales[site_indices]

    inverse_sd = compute_inverse_sd(residuals, mask, pooled_mean)
    indices, valid_mask = _select_features(config, residuals, one_hot_labels, critical_value)
    weights = (inverse_sd > 0).astype(inverse_sd.dtype)
    # Tangent edges have mean 0 by construction, so their mean is no measure of strength.
    if config.weight_edges and config.connectivity != "tangent" and not is_table:
        mean_strength = jnp.maximum(jnp.abs(pooled_mean).mean(), 1e-30)
        weights *= jnp.sqrt(1 + jnp.maximum(pooled_mean, 0) / mean_strength)
    if indices is not None:
        inverse_sd, weights = inverse_sd[indices], weights[indices]
    weights *= valid_mask
    normalizes_rows = jnp.asarray(config.unit_rows)
    if config.unit_rows and not config.unit_table_rows:
        normalizes_rows = ((weights > 0).sum() >= _MIN_UNIT_ROW_WIDTH) & (not is_table)
        weights /= jnp.maximum(jnp.linalg.norm(weights), 1e-12)
    means, confound_means = test_means
    preprocessor = Preprocessor(
        means,
        confound_means,
        coefficients,
        site_scales,
        indices,
        inverse_sd * weights,
        normalizes_rows,
    )
    return preprocessor, _scale_residuals(preprocessor, residuals)


def fit_z_scores(values: Features, mask: Mask) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
    """Return each column's mean and inverse SD over the rows in `mask`, ignoring NaN."""
    [mean] = _fit_means(values, mask[None])
    deviations = jnp.where(jnp.isnan(values), 0, values - mean)
    return mean, compute_inverse_sd(deviations, mask, mean)


def standardize_privileged(values: Features, mask: Mask) -> Features:
    """Z-score privileged features, with missing ones at the mean, to a mean squared norm of 1."""
    mean, inverse_sd = fit_z_scores(values, mask)
    return jnp.nan_to_num((values - mean) * inverse_sd) / max(values.shape[1], 1) ** 0.5
