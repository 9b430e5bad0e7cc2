"""Covariates as a product kernel: scans with similar covariates share more of their model.

The Gram matrix is multiplied elementwise by `1 - weight + weight * Φ Φᵀ`, where Φ holds radial
basis functions of the covariates. So each feature's coefficient is a smooth function of them.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from rvfl_plus.pipeline.preprocessing import Mask, fit_z_scores

Covariates = Float[Array, "n covariates"]
_MAX_Z = 3
BASIS_SIZE = 2 * _MAX_Z + 1
"""Basis functions for each covariate: one at each integer z-score."""


class CovariateKernel(NamedTuple):
    """The fitted kernel."""

    mean: Float[Array, " covariates"]
    inverse_sd: Float[Array, " covariates"]
    missing_basis: Float[Array, "covariates basis"]
    """The training mean of the basis functions, which replaces them for a missing value."""
    weight: Float[Array, ""]


def _evaluate_basis(z_scores: Covariates) -> Float[Array, "n covariates basis"]:
    distances = jnp.clip(z_scores, -_MAX_Z, _MAX_Z)[..., None] - jnp.arange(-_MAX_Z, _MAX_Z + 1)
    basis = jnp.exp(-jnp.square(distances))
    return basis / jnp.linalg.norm(basis, axis=-1, keepdims=True)


def fit_covariate_kernel(covariates: Covariates, mask: Mask) -> CovariateKernel:
    """Fit the kernel to the training rows.

    Args:
        covariates: Shape (n, covariates); NaN where missing.
        mask: 1 for a training row and 0 otherwise, shape (n,).

    Returns:
        The kernel, with a weight of 0.
    """
    mean, inverse_sd = fit_z_scores(covariates, mask)
    basis = _evaluate_basis((covariates - mean) * inverse_sd)
    missing_basis = jnp.nanmean(jnp.where(mask[:, None, None] > 0, basis, jnp.nan), 0)
    return CovariateKernel(mean, inverse_sd, jnp.nan_to_num(missing_basis), jnp.zeros(()))


def compute_covariate_features(
    kernel: CovariateKernel | None, covariates: Covariates
) -> Float[Array, "n terms"]:
    """Compute the features whose inner products are the kernel.

    Args:
        kernel: The fitted kernel; None if the model has no covariates.
        covariates: Shape (n, covariates); NaN where missing.

    Returns:
        A constant column and then the basis functions, shape (n, 1 + 7 * covariates).
    """
    ones = jnp.ones((len(covariates), 1), jnp.float32)
    if kernel is None:
        return ones
    basis = _evaluate_basis((covariates - kernel.mean) * kernel.inverse_sd)
    basis = jnp.where(jnp.isnan(basis), kernel.missing_basis, basis).reshape(len(covariates), -1)
    scale = jnp.sqrt(kernel.weight / covariates.shape[1])
    return jnp.hstack([jnp.sqrt(1 - kernel.weight) * ones, scale * basis])
