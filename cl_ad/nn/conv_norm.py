"""A padded convolution and a batch norm, with an optional max-pool: the other networks' layer."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from cl_ad.nn.batch_norm import MaskedBatchNorm, reshape_to_rows, tile_channels
from cl_ad.nn.conv_accelerator import Mask
from cl_ad.nn.conv_cpu import MAX_FUSED_CHANNEL_COUNT
from cl_ad.nn.conv_padded import (
    FeatureMaps,
    Kernel,
    compute_output_moments,
    convolve_padded,
    pad_maps,
)
from cl_ad.nn.conv_pool import conv_pool_cpu


def _apply_max_pool(maps: FeatureMaps) -> FeatureMaps:
    """Max-pool by 2, rounding odd sizes up. `reduce_window` has a much slower gradient on CPUs."""
    padding = [(0, 0), *((0, size % 2) for size in maps.shape[1:4]), (0, 0)]
    padded = jnp.pad(maps, padding, constant_values=-jnp.inf)
    n, d, h, w, channels = padded.shape
    return padded.reshape(n, d // 2, 2, h // 2, 2, w // 2, 2, channels).max((2, 4, 6))


class ConvNorm(MaskedBatchNorm):
    """A convolution with "SAME" padding and a masked batch norm, in the type of the input.

    Args:
        c_in: Number of input channels.
        c_out: Number of filters.
        rngs: Random streams for the initial weights.
        size: The side of a filter.
        stride: The step between output voxels along each axis.
    """

    def __init__(
        self, c_in: int, c_out: int, rngs: nnx.Rngs, size: int = 3, stride: int = 1
    ) -> None:
        super().__init__(c_out)
        initializer = nnx.initializers.he_normal()
        self.kernel = nnx.Param(initializer(rngs.params(), (size, size, size, c_in, c_out)))
        self.stride = stride

    @property
    def _uses_cpu_kernels(self) -> bool:
        return jax.default_backend() == "cpu" and not self.is_portable

    def _convolve(self, kernel: Kernel, maps: FeatureMaps, mask: Mask) -> FeatureMaps:
        """Convolve, and update the statistics."""
        kernel, layout = kernel.astype(maps.dtype), ("NDHWC", "DHWIO", "NDHWC")
        if self._uses_cpu_kernels:
            convolved = convolve_padded(kernel, maps, self.stride)
        else:
            convolved = lax.conv_general_dilated(
                maps, kernel, (self.stride,) * 3, "SAME", dimension_numbers=layout
            )
        self.update_statistics(reshape_to_rows(convolved).astype(jnp.float32), mask)
        return convolved

    def __call__(self, maps: FeatureMaps, mask: Mask) -> FeatureMaps:
        convolved = self._convolve(self.kernel[...], maps, mask)
        rows = self.normalize_rows(reshape_to_rows(convolved).astype(jnp.float32))
        return rows.reshape(convolved.shape).astype(maps.dtype)

    def apply_with_pool(self, maps: FeatureMaps, mask: Mask) -> FeatureMaps:
        """Apply the layer to `maps` and `mask`, then max-pool by 2, rounding odd sizes up.

        The pool comes before the normalization, which then handles an eighth of the values. That
        is the same function if a filter whose scale is negative is negated during the pool.
        """
        signs = jnp.where(self.scale[...] < 0, -1.0, 1.0)
        kernel, is_even = signs * self.kernel[...], all(size % 2 == 0 for size in maps.shape[1:4])
        is_narrow = maps.shape[4] <= MAX_FUSED_CHANNEL_COUNT
        if self._uses_cpu_kernels and is_narrow and is_even and self.stride == 1:
            # The full-size map of a first layer is never stored.
            pooled = conv_pool_cpu(kernel, pad_maps(maps, [(1, 1)] * 3), mask)
            if not self.use_running_average:
                self.store_moments(*compute_output_moments(kernel, maps, mask))
        else:
            pooled = _apply_max_pool(self._convolve(kernel, maps, mask))
        if not self.use_running_average:
            self.mean[...] *= signs
        rows = reshape_to_rows(pooled).astype(jnp.float32)
        rows = self.normalize_rows(rows * tile_channels(signs, rows))
        return rows.reshape(pooled.shape).astype(maps.dtype)
