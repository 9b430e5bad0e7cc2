"""A 3x3x3 convolution and 2x2x2 max-pool of one volume, in the forms that are fast on CPUs.

XLA's own 3-D convolution is slow on CPUs at these channel counts, and stores the full-size map.
Everything is float32 with channels last.
"""

import itertools
from collections.abc import Iterable, Sequence
from functools import cache, partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from cl_ad.nn.winograd import sum_terms, transform_inputs, transform_kernel, transform_outputs

CORNERS = list(itertools.product((0, 1), repeat=3))
MAX_FUSED_CHANNEL_COUNT = 3
VECTOR_LANES = 8

Kernel = Float[Array, "3 3 3 c_in c_out"]
FeatureMap = Float[Array, "D H W c_in"]
Pooled = Float[Array, "d h w c_out"]


def fold_cells(
    batch: Float[Array, "batch D H W c_in"],
) -> Float[Array, "batch D//2 H//2 W//2 8*c_in"]:
    """Fold each 2x2x2 cell of voxels of `batch` into channels, in the order of `CORNERS`."""
    n, d, h, w = len(batch), *(size // 2 for size in batch.shape[1:4])
    cells = batch[:, : 2 * d, : 2 * h, : 2 * w].reshape(n, d, 2, h, 2, w, 2, -1)
    return cells.transpose(0, 1, 3, 5, 2, 4, 6, 7).reshape(n, d, h, w, -1)


def fold_kernel(kernel: Kernel) -> Float[Array, "8*c_out 2 2 2 8*c_in"]:
    """Shift `kernel` to each of `CORNERS` in the 4x4x4 patch under a pool, and fold the patches."""
    shifted = [jnp.pad(kernel, [(o, 1 - o) for o in corner] + [(0, 0)] * 2) for corner in CORNERS]
    return fold_cells(jnp.concatenate([jnp.moveaxis(part, -1, 0) for part in shifted]))


def _interleave(sequences: Iterable[Sequence[Array]]) -> list[Array]:
    return [item for items in zip(*sequences, strict=True) for item in items]


def _pool_corners(corners: Sequence[Array], tag: bool) -> Array:
    """Compute the maximum of eight arrays. With `tag`, its lowest three bits hold the argmax.

    One output instead of two keeps the convolution and the pool in a single fused loop.
    """
    if tag:
        corners = [((y.view(jnp.int32) & ~7) | k).view(jnp.float32) for k, y in enumerate(corners)]
    return reduce(lambda maximum, y: lax.select(lax.gt(y, maximum), y, maximum), corners)


def split_tagged(
    tagged: Float[Array, "*shape"],
) -> tuple[Float[Array, "*shape"], Int[Array, "*shape"]]:
    """Separate the output of `apply_conv_pool(..., tag=True)`.

    Args:
        tagged: Pooled values with the argmax in the lowest three bits, of any shape.

    Returns:
        The pooled values, and the index into `CORNERS` of each pool's maximum.
    """
    bits = tagged.view(jnp.int32)
    return (bits & ~7).view(jnp.float32), bits & 7


def _convolve_in_registers(filters: Array, rows: Array, w: int) -> list[Array]:
    """Convolve directly along the width, in the same loop as the pool."""
    c_in, c_out, rows = filters.shape[1] // 3, filters.shape[2], rows[..., None]

    @cache
    def get_column(i: int, start: int) -> Array:
        end = start + 2 * c_in * (w - 1) + 1
        return lax.slice(rows, (i, start, 0), (i + 1, end, 1), (1, 2 * c_in, 1))

    @cache
    def get_tap(i: int, j: int) -> Array:
        return lax.slice(filters, (i, j, 0), (i + 1, j + 1, c_out))

    def compute_product(i: int, x: int) -> Array:
        return sum_terms(
            lax.mul(get_column(i, x * c_in + j), get_tap(i, j)) for j in range(3 * c_in)
        )

    pairs = [transform_outputs([compute_product(i, x) for i in range(16)]) for x in (0, 1)]
    return _interleave(pairs)


def _convolve_unrolled(filters: Array, rows: Array, w: int) -> list[Array]:
    """Transform along the width too, and unroll the sum over channels."""
    c_in = filters.shape[1]
    columns = rows[:, : (2 * w + 2) * c_in].reshape(16, -1, c_in)
    p, q, r, s = (lax.slice_in_dim(columns, x, x + 2 * w - 1, 2, 1) for x in range(4))

    def compute_products(x: int, factors: Array) -> Sequence[Array]:
        taps = lax.split(filters[x::4], [1] * c_in, 1)
        products = sum_terms(map(lax.mul, lax.split(factors, [1] * c_in, 2), taps))
        return lax.split(products.reshape(16, -1), [1] * 16)

    factors = p - r, q + r, r - q, q - s
    return transform_outputs(_interleave(map(compute_products, range(4), factors)))


def _convolve_by_matmul(filters: Array, patches: Array) -> list[Array]:
    """Multiply four voxels along the width by a matrix that gives both outputs."""
    products = lax.split(patches @ filters, [1] * 16)
    return _interleave(
        transform_outputs(half)
        for half in zip(*(jnp.split(part, 2, -1) for part in products), strict=True)
    )


def apply_conv_pool(kernel: Kernel, inputs: FeatureMap, tag: bool) -> Pooled:
    """Apply the unpadded convolution and the max-pool, with Winograd's F(2, 3) in depth and height.

    Args:
        kernel: Filters, shape (3, 3, 3, c_in, c_out).
        inputs: Input, shape (D, H, W, c_in).
        tag: Whether to store each pool's argmax in the lowest three bits of its value.

    Returns:
        Pooled values, shape (D//2 - 1, H//2 - 1, W//2 - 1, c_out).
    """
    _, height, width, c_in = inputs.shape
    d, h, w = (size // 2 - 1 for size in inputs.shape[:3])
    stride = width * c_in
    padding = -stride % VECTOR_LANES
    starts: np.ndarray = 2 * stride * np.add.outer(np.arange(d) * height, np.arange(h))
    length, filters = stride + padding, transform_kernel(kernel, 2)
    # Matrix products are slow at few channels. The unrolled form is faster only at one vector.
    if c_in <= MAX_FUSED_CHANNEL_COUNT:
        starts, convolve = starts.ravel(), partial(_convolve_in_registers, filters, w=w)
    elif c_in == VECTOR_LANES:
        starts, convolve = (
            starts.ravel(),
            partial(_convolve_unrolled, transform_kernel(kernel, 3), w=w),
        )
    else:
        shifted = [jnp.pad(filters, ((0, 0), (x, c_in - x), (0, 0))) for x in (0, c_in)]
        starts, length = np.add.outer(starts, 2 * c_in * np.arange(w)).reshape(d, -1), 4 * c_in
        convolve = partial(_convolve_by_matmul, jnp.concatenate(shifted, -1))
    flat = jnp.pad(inputs.ravel(), (0, padding))

    def pool_tiles(start: Array) -> Array:
        factors = transform_inputs(flat, start, (height * stride, stride), length)
        return _pool_corners(convolve(factors), tag)

    return lax.map(pool_tiles, starts.astype(np.uint32)).reshape(d, h, w, -1)
