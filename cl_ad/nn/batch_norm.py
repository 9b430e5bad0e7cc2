"""Batch normalization that ignores padding, in the layout that is fast on CPUs.

Sums over rows of width * channels values vectorize; sums over rows of 8 channels do not.
"""

from math import prod

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Bool, Float

Rows = Float[Array, "batch rows columns"]


def reshape_to_rows(maps: Float[Array, "batch d h w channels"]) -> Rows:
    """Reshape `maps` to (batch, d * h, w * channels)."""
    count, depth, height, *_ = maps.shape
    return maps.reshape(count, depth * height, -1)


def tile_channels(values: Float[Array, " channels"], rows: Rows) -> Float[Array, " columns"]:
    """Repeat one value for each channel along a row of `rows`."""
    # Fused into its consumer, the repetition's index arithmetic would prevent vectorization.
    return lax.optimization_barrier(jnp.tile(values, rows.shape[2] // len(values)))


class MaskedBatchNorm(nnx.Module):
    """The base of a layer that ends in batch norm. Its attribute names are storage keys.

    Args:
        channel_count: Number of channels.
    """

    def __init__(self, channel_count: int) -> None:
        self.scale = nnx.Param(jnp.ones(channel_count))
        self.shift = nnx.Param(jnp.zeros(channel_count))
        self.mean = nnx.BatchStat(jnp.zeros(channel_count))
        self.variance = nnx.BatchStat(jnp.ones(channel_count))
        self.use_running_average = False
        # Export sets it: an exported model must not depend on the backend that traced it.
        self.is_portable = False

    def store_moments(
        self, mean: Float[Array, " channels"], mean_square: Float[Array, " channels"]
    ) -> None:
        """Store a batch's statistics. The trainer averages them over steps."""
        self.mean[...], self.variance[...] = mean, jnp.maximum(mean_square - mean**2, 0)

    def update_statistics(self, rows: Rows, mask: Bool[Array, " batch"]) -> None:
        """In training mode, store the statistics of the samples of `rows` that `mask` selects."""
        channel_count = len(self.scale[...])
        value_count = jnp.maximum(mask.sum(), 1) * (prod(rows.shape[1:]) // channel_count)

        def compute_mean(values: Array) -> Array:
            # This barrier does for the gradient what that of `tile_channels` does.
            column_sums = jnp.where(mask[:, None], lax.optimization_barrier(values.sum(1)), 0)
            return column_sums.reshape(-1, channel_count).sum(0) / value_count

        if not self.use_running_average:
            self.store_moments(compute_mean(rows), compute_mean(rows * rows))

    def normalize_rows(self, rows: Rows) -> Rows:
        """Normalize each channel of `rows` with the stored statistics."""
        multiplier = self.scale[...] * lax.rsqrt(self.variance[...] + 1e-5)
        offset = self.shift[...] - multiplier * self.mean[...]
        return rows * tile_channels(multiplier, rows) + tile_channels(offset, rows)
