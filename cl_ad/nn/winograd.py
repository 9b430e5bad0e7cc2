"""Winograd's F(m, 3): m outputs of a three-tap filter from m + 2 products instead of 3m.

Lavin and Gray (2016) describe its use in convolutional networks. The `transform_` functions are
F(2, 3) as gathers and unrolled sums, which XLA fuses into one vectorized loop on CPUs.
"""

import itertools
from collections.abc import Iterable, Sequence
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Integer

# Each of the four factors is a signed sum of two of the four inputs.
_INPUT_INDICES = np.array([[0, 1, 2, 1], [2, 2, 1, 3]], np.uint32)
_INPUT_SIGNS = np.array([[1, 1, 1, 1], [-1, 1, -1, -1]], np.float32)
_KERNEL_TRANSFORM = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
# The polynomials are evaluated here and at infinity. More points would lose float32's precision.
_POINTS = (0, 1, -1, 2, -2, 0.5)


def sum_terms(terms: Iterable[Array]) -> Array:
    """Add `terms` without a reduction operation, which would end a fused loop."""
    return reduce(lax.add, terms)


def gather_slices(
    flat: Float[Array, " n"], starts: Integer[Array, "*positions"], length: int
) -> Float[Array, "*positions length"]:
    """Return the slice of `flat` of size `length` at each of `starts`."""
    dimensions = lax.GatherDimensionNumbers((starts.ndim,), (), (0,))
    return lax.gather(flat, starts[..., None], dimensions, (length,), mode="promise_in_bounds")


def transform_kernel(
    kernel: Float[Array, "3 3 3 c_in c_out"], axis_count: int
) -> Float[Array, "factors taps c_out"]:
    """Transform the first `axis_count` axes of `kernel`.

    Returns:
        A matrix for each factor, shape (4 ** axis_count, remaining taps * c_in, c_out).
    """
    matrix = reduce(np.kron, [_KERNEL_TRANSFORM] * axis_count)
    factors = jnp.matmul(matrix, kernel.reshape(3**axis_count, -1))
    return factors.reshape(len(matrix), -1, kernel.shape[-1])


def transform_inputs(
    flat: Float[Array, " n"], starts: Integer[Array, "*tiles"], strides: Sequence[int], length: int
) -> Float[Array, "factors *tiles length"]:
    """Transform tiles whose side is 4 along each transformed axis.

    Args:
        flat: The flattened inputs.
        starts: The index in `flat` at which each tile starts, of any shape.
        strides: The stride in `flat` of each transformed axis.
        length: Number of adjacent values at each position of a tile.

    Returns:
        The factors, shape (4 ** len(strides), *starts.shape, length).
    """
    shape = (-1, *[1] * starts.ndim)

    def gather_term(rows: tuple[int, ...]) -> Array:
        axis_offsets = [_INPUT_INDICES[i] * stride for i, stride in zip(rows, strides, strict=True)]
        offsets = reduce(np.add.outer, axis_offsets).reshape(shape)
        signs = reduce(np.kron, _INPUT_SIGNS[list(rows)]).reshape(*shape, 1)
        return lax.mul(gather_slices(flat, starts + offsets, length), signs)

    return sum_terms(map(gather_term, itertools.product((0, 1), repeat=len(strides))))


def transform_outputs(products: Sequence[Array]) -> list[Array]:
    """Combine the 4 ** k `products` of k transformed axes into 2 ** k outputs, both in C order."""
    if len(products) == 1:
        return list(products)
    size = len(products) // 4
    parts = [transform_outputs(products[i * size : (i + 1) * size]) for i in range(4)]
    first = [sum_terms(terms) for terms in zip(*parts[:3], strict=True)]
    return first + [reduce(lax.sub, terms) for terms in zip(*parts[1:], strict=True)]


def choose_tile_size(length: int) -> int:
    """Return the m that covers an axis of `length` outputs with the fewest products.

    Examples:
        >>> [choose_tile_size(length) for length in (3, 10, 12)]
        [3, 5, 4]
    """
    return min(range(2, len(_POINTS)), key=lambda size: -(-length // size) * (size + 2))


def build_transforms(tile_sizes: Sequence[int]) -> list[np.ndarray]:
    """Build the input, kernel and output transforms of F(m, 3), with each m of `tile_sizes`.

    Returns:
        Matrices of shapes (factors, factors), (factors, taps) and (outputs, factors).
    """

    def build_for_axis(size: int) -> tuple[np.ndarray, ...]:
        def evaluate(count: int) -> np.ndarray:
            return np.vstack([np.vander(_POINTS[: size + 1], count, True), np.eye(count)[-1]])

        return np.linalg.inv(evaluate(size + 2)).T, evaluate(3), evaluate(size).T

    by_kind = zip(*map(build_for_axis, tile_sizes), strict=True)
    return [reduce(np.kron, matrices).astype(np.float32) for matrices in by_kind]
