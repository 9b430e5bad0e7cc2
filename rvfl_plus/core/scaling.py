"""Standardization with sample weights."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from rvfl_plus.core.solve import SampleWeights, dot


class Scaler(NamedTuple):
    """The map `(x - mean) * scale`."""

    mean: Float[Array, " d"]
    scale: Float[Array, " d"]

    def transform(self, x: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """Standardize the columns of `x`, shape (n, d)."""
        return (x - self.mean) * self.scale


def compute_inverse_sd(
    deviations: Float[Array, "n d"], weights: SampleWeights, mean: Float[Array, " d"]
) -> Float[Array, " d"]:
    """Compute one over each column's weighted standard deviation.

    Args:
        deviations: Centered values, shape (n, d).
        weights: Shape (n,); 0 excludes a row.
        mean: The value that was subtracted, shape (d,). It sets the size of rounding errors.

    Returns:
        The factors, shape (d,); 0 for a column that is constant up to rounding.
    """
    variance = dot(weights, jnp.square(deviations)) / jnp.maximum(weights.sum(), 1e-30)
    varies = variance > 1e-11 * jnp.square(mean)
    return jnp.where(varies, lax.rsqrt(jnp.where(varies, variance, 1)), 0)


def fit_scaler(x: Float[Array, "n d"], weights: SampleWeights, is_enabled: bool = True) -> Scaler:
    """Fit z-scoring.

    Args:
        x: Features, shape (n, d).
        weights: Shape (n,); 0 excludes a row.
        is_enabled: If false, return the identity map.

    Returns:
        The scaler.
    """
    if not is_enabled:
        return Scaler(jnp.zeros(x.shape[1], x.dtype), jnp.ones(x.shape[1], x.dtype))
    mean = dot(weights, x) / weights.sum()
    return Scaler(mean, compute_inverse_sd(x - mean, weights, mean))
