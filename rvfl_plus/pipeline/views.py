"""Views of a scan: one atlas or table each, preprocessed separately and then weighted."""

from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from rvfl_plus import connectivity
from rvfl_plus.config import PipelineConfig
from rvfl_plus.core.feature_selection import OneHotLabels
from rvfl_plus.core.padding import pad_rows
from rvfl_plus.pipeline.preprocessing import Nuisance, Preprocessor, fit_block, transform_block

Whitenings = tuple[connectivity.Matrix | None, ...]
"""Each view's tangent reference; None if it is not projected."""


class View(NamedTuple):
    """The features of one atlas or table. A scan that lacks the view has a row of NaN."""

    features: Float[ArrayLike, "n d"]
    autocorrelation: Float[ArrayLike, "n lags_and_regions"] | None = None


class Scans(NamedTuple):
    """Everything that is known about scans at test time. NaN, or a site of -1, is missing."""

    views: tuple[View, ...]
    site_indices: Int[np.ndarray, " n"]
    confounds: Float[np.ndarray, "n confounds"]
    covariates: Float[np.ndarray, "n covariates"]


class ModelInputs(NamedTuple):
    """Scans as the compiled functions take them: padded, and in the views that get a weight."""

    views: tuple[View, ...]
    presence: Float[Array, "n views"]
    """1 where a scan has a view, and 0 otherwise."""
    nuisance: Nuisance
    covariates: Float[Array, "n covariates"]


class ViewPreprocessor(NamedTuple):
    """The fitted preprocessing of a view's blocks."""

    features: Preprocessor
    autocorrelation: Preprocessor | None


def find_present_rows(view: View, xp: ModuleType = np) -> Any:
    """Return the mask of the scans that have any value in `view`, shape (n,)."""
    return ~xp.isnan(xp.asarray(view.features)).all(1)


def _concatenate_views(views: Sequence[View], xp: ModuleType) -> View:
    autocorrelations = [view.autocorrelation for view in views if view.autocorrelation is not None]
    return View(
        xp.hstack([view.features for view in views]) if len(views) > 1 else views[0].features,
        xp.hstack(autocorrelations) if autocorrelations else None,
    )


def group_views(config: PipelineConfig, scans: Scans, xp: ModuleType = np) -> ModelInputs:
    """Form the views that get a weight.

    Args:
        config: The settings.
        scans: The scans, after any tangent projection.
        xp: NumPy, or jax.numpy inside a traced function.

    Returns:
        The unpadded inputs. With covariates, their main effects are an additional, last view.
    """
    views = [view if config.autocorrelation else View(view.features) for view in scans.views]
    if config.combine_views == "concatenated":
        views, presence = [_concatenate_views(views, xp)], [xp.ones(scans.site_indices.shape, bool)]
    else:
        presence = [find_present_rows(view, xp) for view in views]
    if config.covariates:
        views.append(View(scans.covariates))
        presence.append(find_present_rows(views[-1], xp))
    fields: Any = scans.site_indices, scans.confounds, scans.covariates
    presence_matrix = xp.stack(presence, 1).astype(np.float32)
    return ModelInputs(tuple(views), presence_matrix, Nuisance(*fields[:2]), fields[2])


def build_model_inputs(
    config: PipelineConfig, scans: Scans, whitenings: Whitenings, row_count: int
) -> ModelInputs:
    """Project, group and pad the views, and move them to the device.

    Args:
        config: The settings.
        scans: The scans.
        whitenings: One entry for each of `scans.views`.
        row_count: The padded number of rows.

    Returns:
        The padded result of `group_views`.
    """
    views = [
        View(
            features
            if whitening is None
            else connectivity.project_to_tangent(np.asarray(features), whitening, config.shrinkage),
            autocorrelation,
        )
        for (features, autocorrelation), whitening in zip(scans.views, whitenings, strict=True)
    ]
    inputs = group_views(config, scans._replace(views=tuple(views)))
    return jax.device_put(jax.tree.map(lambda array: pad_rows(array, row_count), inputs))


def count_view_features(config: PipelineConfig, view: View) -> int:
    """Return the number of columns that `fit_view` returns for `view`."""
    width = np.shape(view.features)[1]
    extra_width = 0 if view.autocorrelation is None else np.shape(view.autocorrelation)[1]
    return min(config.features or width, width) + extra_width


def _join_blocks(config: PipelineConfig, features: Array, autocorrelation: Array) -> Array:
    weight = config.autocorrelation / (1 + config.autocorrelation)
    return jnp.hstack([(1 - weight) ** 0.5 * features, weight**0.5 * autocorrelation])


def fit_view(
    config: PipelineConfig,
    site_count: int,
    is_table: bool,
    view: View,
    nuisance: Nuisance,
    one_hot_labels: OneHotLabels,
    critical_value: Float[Array, ""],
) -> tuple[ViewPreprocessor, Float[Array, "n d"]]:
    """Apply `fit_block`, whose arguments these are, to each block of a view.

    Returns:
        The preprocessors, and the joined blocks, shape (n, `count_view_features`).
    """
    arguments = nuisance, one_hot_labels, critical_value
    features, autocorrelation = view
    fitted, x = fit_block(config, site_count, is_table, jnp.asarray(features), *arguments)
    if autocorrelation is None:
        return ViewPreprocessor(fitted, None), x
    unselected = replace(config, weight_edges=False, p_threshold=1.0, features=0)
    second, extra = fit_block(
        unselected, site_count, False, jnp.asarray(autocorrelation), *arguments
    )
    return ViewPreprocessor(fitted, second), _join_blocks(config, x, extra)


def transform_view(
    config: PipelineConfig, preprocessor: ViewPreprocessor, view: View, nuisance: Nuisance
) -> Float[Array, "n d"]:
    """Apply `transform_block` to each block of a view. An absent autocorrelation is missing."""
    x = transform_block(preprocessor.features, jnp.asarray(view.features), nuisance)
    if preprocessor.autocorrelation is None:
        return x
    extra = jnp.zeros((len(x), len(preprocessor.autocorrelation.scales)), x.dtype)
    if view.autocorrelation is not None:
        values = jnp.asarray(view.autocorrelation)
        extra = transform_block(preprocessor.autocorrelation, values, nuisance)
    return _join_blocks(config, x, extra)


def compute_view_scales(
    view_weights: Float[Array, " views"], presence: Float[Array, "n views"]
) -> Float[Array, "views n 1"]:
    """Compute the factor of each view's features in each row.

    Args:
        view_weights: The weights of the views' Gram matrices, shape (views,).
        presence: `ModelInputs.presence`, shape (n, views).

    Returns:
        The square roots of the weights, normalized over the views that a row has.
    """
    weights = view_weights * presence
    return jnp.sqrt(weights / jnp.maximum(weights.sum(1, keepdims=True), 1e-12)).T[..., None]


def concatenate_weighted_views(
    view_features: Sequence[Array], view_weights: Array, presence: Float[Array, "n views"]
) -> Float[Array, "n d"]:
    """Scale the preprocessed views by `compute_view_scales`, and join their columns."""
    scales = compute_view_scales(view_weights, presence)
    return jnp.hstack([scale * x for scale, x in zip(scales, view_features, strict=True)])
