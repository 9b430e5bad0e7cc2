"""Convolutions with "SAME" padding as matrix products, for CPUs.

XLA's own are 2 to 60 times slower there. Everything is float32 with channels last.
"""

from collections.abc import Sequence
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, UInt32

from cl_ad.nn.sharding import map_over_shards, map_valid_samples
from cl_ad.nn.winograd import build_transforms, choose_tile_size, gather_slices, sum_terms

FeatureMaps = Float[Array, "batch _ _ _ _"]
Kernel = Float[Array, "size size size c_in c_out"]
# Rows of one matrix product. More would not stay in the cache, and fewer would reload the filters.
_CHUNK_ROW_COUNT = 200
_MIN_WINOGRAD_CHANNEL_COUNT = 8


def pad_maps(maps: FeatureMaps, padding: Sequence[tuple[int, int]]) -> FeatureMaps:
    """Add (before, after) zeros to each spatial axis of `maps`, as `padding` lists.

    XLA's own padding, alone or fused into a gather, costs a branch for each value.
    """
    if not np.any(padding):
        return maps
    count, *shape, channel_count = maps.shape
    depth, height, width = (size + sum(pair) for size, pair in zip(shape, padding, strict=True))
    background = jnp.zeros((count, depth, height, width * channel_count), maps.dtype)
    starts = 0, padding[0][0], padding[1][0], padding[2][0] * channel_count
    background, rows = lax.optimization_barrier((background, lax.collapse(maps, 3, 5)))
    padded = lax.optimization_barrier(lax.dynamic_update_slice(background, rows, starts))
    return padded.reshape(count, depth, height, width, channel_count)


def _pad_and_flatten(
    maps: FeatureMaps, padding: Sequence[tuple[int, int]]
) -> tuple[Float[Array, " n"], list[int]]:
    """Return the padded values, and the strides of the batch axis and the spatial axes."""
    padded = pad_maps(maps, padding)
    return padded.ravel(), [prod(padded.shape[axis + 1 :]) for axis in range(4)]


def _build_offsets(counts: Sequence[int], steps: Sequence[int]) -> UInt32[Array, "*counts"]:
    """Return the flat index of each point of a grid, whose axes have `counts` and `steps`."""
    return sum_terms(
        np.uint32(s) * lax.broadcasted_iota(jnp.uint32, counts, i) for i, s in enumerate(steps)
    )


def _gather_separately(flat: Array, starts: Array, length: int) -> Float[Array, "slices length"]:
    """Gather in a loop of its own. Fused with a reshape, it would divide for each value."""
    slices = gather_slices(flat, lax.optimization_barrier(starts.ravel()), length)
    return lax.optimization_barrier(slices)


def _convolve_patches(kernel: Kernel, maps: FeatureMaps, stride: int) -> FeatureMaps:
    """Multiply the patch under each output voxel by the filters."""
    (count, *shape, c_in), size = maps.shape, len(kernel)
    padding = lax.padtype_to_pads(shape, [size] * 3, [stride] * 3, "SAME")
    flat, (sample_stride, *strides) = _pad_and_flatten(maps, padding)
    grid = count, *(-(-side // stride) for side in shape)
    steps = sample_stride, *(stride * step for step in strides), *strides[:2]
    patches = _gather_separately(flat, _build_offsets((*grid, size, size), steps), size * c_in)
    return (patches.reshape(prod(grid), -1) @ lax.collapse(kernel, 0, 4)).reshape(*grid, -1)


@jax.jit
def _apply_winograd(kernel: Kernel, maps: FeatureMaps) -> FeatureMaps:
    """Winograd's method along depth and height, on tiles of whole rows."""
    count, depth, height, width, c_in = maps.shape
    d, h = choose_tile_size(depth), choose_tile_size(height)
    input_transform, kernel_transform, output_transform = build_transforms((d, h))
    filters = (kernel_transform @ kernel.reshape(9, -1)).reshape(-1, 3 * c_in, kernel.shape[4])
    padding = (1, 1 + -depth % d), (1, 1 + -height % h), (1, 1)
    flat, (sample_stride, plane_stride, row_stride, _) = _pad_and_flatten(maps, padding)
    grid = count, -(-depth // d), -(-height // h)
    max_tile_count = max(_CHUNK_ROW_COUNT // width, 1)
    tile_count = max(n for n in range(1, max_tile_count + 1) if prod(grid) % n == 0)
    row_offsets = _build_offsets((d + 2, h + 2, 1), (plane_stride, row_stride, 0))
    patch_starts = _build_offsets((len(filters) * tile_count, width), (row_stride, c_in))

    @jax.checkpoint
    def convolve_chunk(tile_starts: Array) -> Array:
        rows = _gather_separately(flat, row_offsets + tile_starts, row_stride)
        factors = input_transform @ rows.reshape(len(filters), -1)
        patches = _gather_separately(factors.ravel(), patch_starts, 3 * c_in)
        products = patches.reshape(len(filters), -1, 3 * c_in) @ filters
        return output_transform @ products.reshape(len(filters), -1)

    starts = _build_offsets(grid, (sample_stride, d * plane_stride, h * row_stride))
    chunks = lax.map(convolve_chunk, starts.reshape(-1, tile_count))
    tiles = (
        chunks.reshape(len(chunks), d * h, tile_count, -1).swapaxes(1, 2).reshape(*grid, d, h, -1)
    )
    rows = tiles.swapaxes(2, 3).reshape(count, d * grid[1], h * grid[2], -1)
    # The barriers keep each copy, and its transpose, a loop over whole rows.
    cropped = lax.optimization_barrier(lax.optimization_barrier(rows)[:, :depth, :height])
    return cropped.reshape(*maps.shape[:4], -1)


def _differentiate_winograd(
    inputs: tuple[Kernel, FeatureMaps], cotangent: FeatureMaps
) -> tuple[Kernel, FeatureMaps]:
    """The transpose of the gathers would be slow scatters, but it is itself a convolution."""
    kernel, maps = inputs
    [kernel_gradient] = jax.vjp(partial(_apply_winograd, maps=maps), kernel)[1](cotangent)
    return kernel_gradient, _apply_winograd(jnp.flip(kernel, (0, 1, 2)).swapaxes(3, 4), cotangent)


_convolve_winograd = jax.custom_vjp(_apply_winograd)
_convolve_winograd.defvjp(
    lambda *inputs: (_apply_winograd(*inputs), inputs), _differentiate_winograd
)


def convolve_padded(kernel: Kernel, maps: FeatureMaps, stride: int) -> FeatureMaps:
    """Convolve a batch, which is sharded over the current mesh.

    Args:
        kernel: Filters, shape (size, size, size, c_in, c_out).
        maps: Inputs, shape (batch, D, H, W, c_in).
        stride: The step between output voxels along each axis.

    Returns:
        Outputs, shape (batch, ceil(D / stride), ceil(H / stride), ceil(W / stride), c_out).
    """
    # On a tiny map, transforming the filters costs more than it saves.
    is_large = kernel.shape[3] >= _MIN_WINOGRAD_CHANNEL_COUNT and min(maps.shape[1:3]) > 2
    if is_large and stride == 1 and len(kernel) == 3:
        return map_over_shards(_convolve_winograd, kernel, maps)
    return map_over_shards(partial(_convolve_patches, stride=stride), kernel, maps)


def _sum_patch_products(volume: Float[Array, "D H W c_in"]) -> Float[Array, "taps taps"]:
    """Sum the outer product of each 3x3x3 patch, followed by a 1, with itself."""
    depth, height, width, c_in = volume.shape
    padded = jnp.pad(jnp.moveaxis(volume, -1, 0), [(0, 0), (1, 2), (1, 1), (1, 1)])
    strides = prod(padded.shape[2:]), width + 2, 1, prod(padded.shape[1:])
    flat, starts = lax.optimization_barrier(
        (padded.ravel(), _build_offsets((3, 3, 3, c_in), strides))
    )
    is_inside = np.tile(np.arange(width + 2) < width, height).astype(np.float32)

    def add_plane(z: Array, total: Array) -> Array:
        taps = gather_slices(flat, starts.ravel() + z * strides[0], len(is_inside)) * is_inside
        taps = jnp.concatenate([taps, is_inside[None]])
        return total + taps @ taps.T

    start = jnp.zeros((starts.size + 1, starts.size + 1))
    return lax.fori_loop(jnp.uint32(0), jnp.uint32(depth), add_plane, start)


def compute_output_moments(
    kernel: Float[Array, "3 3 3 c_in c_out"], maps: FeatureMaps, mask: Bool[Array, " batch"]
) -> tuple[Float[Array, " c_out"], Float[Array, " c_out"]]:
    """Compute the mean and the mean square of a convolution of stride 1, without computing it.

    They are a linear and a quadratic form in `kernel`, so their gradient is cheap too. The cost
    grows with the square of c_in, and `maps` has no gradient.

    Args:
        kernel: Filters, shape (3, 3, 3, c_in, c_out).
        maps: Inputs, shape (batch, D, H, W, c_in).
        mask: False for samples to ignore, shape (batch,).

    Returns:
        Both moments over the voxels of all samples, each of shape (c_out,).
    """
    sums = map_over_shards(
        lambda _, *shard: map_valid_samples(_sum_patch_products, *shard), jnp.zeros(()), mask, maps
    ).sum(0)
    moments, filters = sums / jnp.maximum(sums[-1, -1], 1), lax.collapse(kernel, 0, 4)
    return moments[-1, :-1] @ filters, (filters * (moments[:-1, :-1] @ filters)).sum(0)
