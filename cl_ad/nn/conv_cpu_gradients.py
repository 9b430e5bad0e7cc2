"""The gradients of `conv_cpu`, which touch only the argmax voxel of each pool.

XLA compiles each loop here into one function, so an iteration costs nanoseconds. Indices are
unsigned, which halves the cost of clamping them.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Float, Int, UInt32

from cl_ad.nn.conv_cpu import (
    MAX_FUSED_CHANNEL_COUNT,
    VECTOR_LANES,
    FeatureMap,
    Kernel,
    Pooled,
    fold_kernel,
)
from cl_ad.nn.winograd import sum_terms

ArgmaxIndices = Int[Array, "d h w c_out"]
# With fewer terms, LLVM unrolls a loop of one vector into scalar code. More run out of registers.
_TERM_COUNT = 8


def _locate_patches(argmax_indices: ArgmaxIndices) -> list[UInt32[Array, " pools"]]:
    """Return the depth, height and width at which the patch under each argmax voxel starts."""
    corners = argmax_indices.astype(jnp.uint32)
    cells = (lax.broadcasted_iota(jnp.uint32, corners.shape, axis) for axis in range(3))
    return [(2 * cell + (corners >> 2 - axis & 1)).ravel() for axis, cell in enumerate(cells)]


def _fold_over_range(
    apply_step: Callable[[Array, Array], Array], start: Array, count: int
) -> Array:
    return lax.fori_loop(jnp.uint32(0), jnp.uint32(count), apply_step, start)


def _add_at(total: Array, starts: Sequence[ArrayLike], update: Array) -> Array:
    previous = lax.dynamic_slice(total, starts, update.shape)
    return lax.dynamic_update_slice(total, previous + update, starts)


def compute_kernel_gradient(
    inputs: FeatureMap, argmax_indices: ArgmaxIndices, cotangent: Pooled
) -> Kernel:
    """Sum the input patch under each argmax voxel, times its cotangent.

    Args:
        inputs: Input of the forward pass, shape (D, H, W, c_in).
        argmax_indices: Argmax of each pool, shape (d, h, w, c_out).
        cotangent: Gradient with respect to the pooled values, shape (d, h, w, c_out).

    Returns:
        The gradient with respect to the kernel, shape (3, 3, 3, c_in, c_out).
    """
    (_, height, width, c_in), c_out = inputs.shape, cotangent.shape[-1]
    z, y, x = _locate_patches(argmax_indices)
    padding = (0, -cotangent.size % (_TERM_COUNT * c_out))
    starts = jnp.pad(((z * height + y) * width + x) * c_in, padding)
    weights = jnp.pad(cotangent.ravel(), padding)
    # A patch is nine slices of adjacent values, each read as whole vectors.
    length, span = 3 * c_in + -3 * c_in % VECTOR_LANES, 3 * height * width * c_in
    length = min(length, width * c_in)
    flat = jnp.pad(inputs.ravel(), (0, span // 3))

    def add_patches(i: Array, total: Array) -> Array:
        channel = i % c_out
        first, size = (i - channel) * _TERM_COUNT + channel, _TERM_COUNT * c_out
        positions, factors = (
            lax.dynamic_slice(part, [first], [size - c_out + 1]) for part in (starts, weights)
        )

        def compute_term(j: int) -> Array:
            planes = lax.dynamic_slice(flat, [positions[j]], [span]).reshape(1, 3, height, -1)
            return lax.mul(factors[j], lax.slice(planes, (0, 0, 0, 0), (1, 3, 3, length)))

        terms = map(compute_term, range(0, size, c_out))
        return _add_at(total, (channel, *[np.uint32(0)] * 3), sum_terms(terms))

    total = _fold_over_range(
        add_patches, jnp.zeros((c_out, 3, 3, length)), len(starts) // _TERM_COUNT
    )
    return jnp.moveaxis(total[..., : 3 * c_in].reshape(c_out, 3, 3, 3, c_in), 0, -1)


def _add_folded_filters(
    kernel: Kernel, argmax_indices: ArgmaxIndices, cotangent: Pooled
) -> Float[Array, "D H W c_in"]:
    """Compute the input gradient in folded cells, since a row of a narrow filter is no vector."""
    (d, h, w, c_out), filters = cotangent.shape, fold_kernel(kernel)
    filters, size = filters.reshape(len(filters), 2, 2, -1), filters.shape[-1]
    # Surplus terms have a weight of zero.
    rows, weights = (
        jnp.pad(part.reshape(-1, c_out), ((0, 0), (0, -c_out % _TERM_COUNT))).reshape(
            -1, _TERM_COUNT
        )
        for part in ((argmax_indices * c_out + jnp.arange(c_out)).astype(jnp.uint32), cotangent)
    )

    def add_filters(i: Array, total: Array) -> Array:
        pool = i // -(-c_out // _TERM_COUNT)
        terms = (weights[i][j] * filters[rows[i][j]] for j in range(_TERM_COUNT))
        return _add_at(total, (pool // (h * w), pool // w % h, pool % w * size), sum_terms(terms))

    cells = _fold_over_range(add_filters, jnp.zeros((d + 1, h + 1, (w + 1) * size)), len(rows))
    corners = cells.reshape(d + 1, h + 1, w + 1, 2, 2, -1)
    return corners.transpose(0, 3, 1, 4, 2, 5).reshape(2 * d + 2, 2 * h + 2, 2 * w + 2, -1)


def compute_input_gradient(
    kernel: Kernel, argmax_indices: ArgmaxIndices, cotangent: Pooled, shape: tuple[int, ...]
) -> FeatureMap:
    """Add each argmax voxel's filter, times its cotangent, to the patch under it.

    Args:
        kernel: Filters, shape (3, 3, 3, c_in, c_out).
        argmax_indices: Argmax of each pool, shape (d, h, w, c_out).
        cotangent: Gradient with respect to the pooled values, shape (d, h, w, c_out).
        shape: Spatial shape (D, H, W) of the input.

    Returns:
        The gradient with respect to the input, shape (D, H, W, c_in).
    """
    c_in, c_out = kernel.shape[3:]
    if c_in <= MAX_FUSED_CHANNEL_COUNT:
        even_part = _add_folded_filters(kernel, argmax_indices, cotangent)
        return jnp.pad(even_part, [*((0, size % 2) for size in shape), (0, 0)])
    filters = jnp.moveaxis(kernel, -1, 0).reshape(c_out, 3, 3, -1)
    (z, y, x), weights = _locate_patches(argmax_indices), cotangent.ravel()

    def add_filter(i: Array, total: Array) -> Array:
        return _add_at(total, (z[i], y[i], x[i] * c_in), weights[i] * filters[i % c_out])

    depth, height, width = shape
    total = jnp.zeros((depth, height, width * c_in))
    total = _fold_over_range(add_filter, total, len(weights))
    return total.reshape(depth, height, width, c_in)
