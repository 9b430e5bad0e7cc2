"""The published 3D-CNN, and the interface of any network.

The attribute names of `Block` and `ConvNet` are the storage keys of their weights.
"""

from collections.abc import Callable
from itertools import pairwise
from math import prod

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float

from brainpace.errors import InputError
from cl_ad.config import TrainConfig
from cl_ad.nn.batch_norm import MaskedBatchNorm, reshape_to_rows, tile_channels
from cl_ad.nn.conv_accelerator import conv_pool_folded
from cl_ad.nn.conv_pool import conv_pool
from cl_ad.nn.sharding import replicate

Shape = tuple[int, ...]
Mask = Bool[Array, " batch"]
Network = Callable[[Shape, int, TrainConfig, nnx.Rngs], nnx.Module]
"""Builds a module from (volume shape, output count, config, rngs). The module maps (volumes, mask)
to outputs, excludes masked samples from its batch statistics, and names its last layer `head`.
The volume shape is (D, H, W) for one channel, and (C, D, H, W) for several."""

_PUBLISHED_WIDTHS = (8, 16, 32)
_MIN_MAP_VOXEL_COUNT = 256


def count_channels(shape: Shape) -> int:
    """Return the number of channels of a volume whose `shape` is (D, H, W) or (C, D, H, W)."""
    return prod(shape[:-3])


def move_channels_last(
    volumes: Float[Array, "batch *channels D H W"],
) -> Float[Array, "batch D H W C"]:
    """Map `volumes`, shape (batch, D, H, W) or (batch, C, D, H, W), to (batch, D, H, W, C)."""
    return volumes[..., None] if volumes.ndim == 4 else jnp.moveaxis(volumes, 1, -1)


class Block(MaskedBatchNorm):
    """Convolution, ReLU, max-pool and batch norm. ReLU commutes with the pool, so it follows it.

    Args:
        c_in: Number of input channels.
        c_out: Number of filters.
        rngs: Random streams for the initial weights.
        centered_count: Number of filters whose mean over the 27 taps is subtracted. If it is
            positive, the other filters start as local averages, so that brightness is not lost.
    """

    def __init__(self, c_in: int, c_out: int, rngs: nnx.Rngs, centered_count: int = 0) -> None:
        super().__init__(c_out)
        kernel = nnx.initializers.glorot_uniform()(rngs.params(), (3, 3, 3, c_in, c_out))
        if centered_count:
            kernel = jnp.where(jnp.arange(c_out) < centered_count, kernel, jnp.abs(kernel))
        self.kernel = nnx.Param(kernel)
        self.bias = nnx.Param(jnp.zeros(c_out))
        self.centered_count = centered_count

    def __call__(
        self, batch: Float[Array, "batch D H W c_in"], mask: Mask
    ) -> Float[Array, "batch d h w c_out"]:
        convolve = conv_pool_folded if self.is_portable else conv_pool
        kernel = self.kernel[...]
        if self.centered_count:
            is_centered = jnp.arange(kernel.shape[-1]) < self.centered_count
            kernel = kernel - is_centered * kernel.mean((0, 1, 2))
        pooled = convolve(kernel.astype(batch.dtype), batch, mask)
        rows = reshape_to_rows(pooled)
        rows = jax.nn.relu(rows + tile_channels(self.bias[...], rows))
        self.update_statistics(rows, mask)
        return self.normalize_rows(rows).reshape(pooled.shape).astype(batch.dtype)


def compute_feature_shape(shape: Shape, block_count: int) -> Shape:
    """Compute the spatial shape of the last block's output.

    Args:
        shape: Shape (D, H, W) of a volume.
        block_count: Number of blocks.

    Returns:
        The shape (d, h, w).

    Raises:
        InputError: If a side of `shape` is too short.

    Examples:
        >>> compute_feature_shape((40, 98, 98), 3)
        (3, 10, 10)
    """
    grid = shape
    for _ in range(block_count):
        grid = tuple((size - 2) // 2 for size in grid)
    if min(grid) < 1:
        raise InputError(
            f"The shape {shape} is too small for {block_count} blocks: each side needs at least "
            f"{3 * 2**block_count - 2} voxels. Use a larger `shape` or fewer `widths`."
        )
    return grid


def choose_widths(shape: Shape) -> tuple[int, ...]:
    """Return the default `TrainConfig.widths` for volumes of `shape`, which ends in (D, H, W).

    On a coarse grid, a third block discards the spatial detail that the dense layer needs.

    Examples:
        >>> choose_widths((38, 46, 38)), choose_widths((40, 98, 98))
        ((8, 16), (8, 16, 32))
    """
    voxel_count = prod(max((size - 14) // 8, 0) for size in shape[-3:])
    return _PUBLISHED_WIDTHS if voxel_count >= _MIN_MAP_VOXEL_COUNT else _PUBLISHED_WIDTHS[:2]


class ConvNet(nnx.Module):
    """The published network: blocks of 8, 16 and 32 filters, and 64 dense units.

    Args:
        shape: Shape (D, H, W) or (C, D, H, W) of a volume.
        n_classes: Number of outputs.
        config: Supplies `widths`, `center_filters`, `readout`, `dense` and `dropout`.
        rngs: Random streams for the initial weights and dropout.

    Examples:
        >>> module = nnx.eval_shape(lambda: ConvNet((40, 98, 98), 3, TrainConfig(), nnx.Rngs(0)))
        >>> module.hidden.kernel.shape
        (9600, 64)
    """

    def __init__(self, shape: Shape, n_classes: int, config: TrainConfig, rngs: nnx.Rngs) -> None:
        widths = config.widths or choose_widths(shape)
        voxel_count = prod(compute_feature_shape(shape[-3:], len(widths)))
        self.averages_maps = config.readout == "average"
        feature_count = widths[-1] * (1 if self.averages_maps else voxel_count)
        initializer = nnx.initializers.glorot_uniform()
        centered_count = 3 * widths[0] // 4 * config.center_filters
        first_block = Block(count_channels(shape), widths[0], rngs, centered_count)
        self.blocks = nnx.List([first_block, *(Block(*pair, rngs) for pair in pairwise(widths))])
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)
        self.hidden = nnx.Linear(feature_count, config.dense, kernel_init=initializer, rngs=rngs)
        self.head = nnx.Linear(config.dense, n_classes, kernel_init=initializer, rngs=rngs)

    def compute_features(
        self, volumes: Float[Array, "batch *channels D H W"], mask: Mask
    ) -> Float[Array, "batch d h w channels"]:
        """Apply the blocks.

        Args:
            volumes: The scans, shape (batch, D, H, W) or (batch, C, D, H, W).
            mask: False for padding, shape (batch,).

        Returns:
            The last block's output, shape (batch, d, h, w, channels).
        """
        maps = move_channels_last(volumes)
        for block in self.blocks:
            maps = block(maps, mask)
        return maps

    def classify(self, maps: Float[Array, "batch d h w channels"]) -> Float[Array, "batch classes"]:
        """Apply the dense layers.

        Args:
            maps: The last block's output, shape (batch, d, h, w, channels).

        Returns:
            Logits, shape (batch, n_classes).
        """
        features = (
            maps.mean((1, 2, 3), jnp.float32) if self.averages_maps else maps.reshape(len(maps), -1)
        )
        # Sharing a batch's features costs less than summing the dense gradient over devices.
        return self.head(jax.nn.relu(self.hidden(replicate(self.dropout(features)))))

    def __call__(
        self, volumes: Float[Array, "batch *channels D H W"], mask: Mask
    ) -> Float[Array, "batch classes"]:
        """Compute logits.

        Args:
            volumes: The scans, shape (batch, D, H, W) or (batch, C, D, H, W).
            mask: False for padding, shape (batch,).

        Returns:
            Logits, shape (batch, n_classes).
        """
        return self.classify(self.compute_features(volumes, mask))
