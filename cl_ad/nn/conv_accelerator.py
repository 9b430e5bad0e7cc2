"""Convolution then max-pool for accelerators.

Their matrix units idle at 1 to 16 channels. So each 2x2x2 cell of voxels is folded into channels,
and one matrix product over eight neighboring cells gives all eight candidates of a pool.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from cl_ad.nn.conv_cpu import CORNERS, Kernel, fold_cells, fold_kernel

Batch = Float[Array, "batch D H W c_in"]
PooledBatch = Float[Array, "batch d h w c_out"]
Mask = Bool[Array, " batch"]
Candidates = Float[Array, "batch d h w 8 c_out"]
ArgmaxIndices = Int[Array, "batch d h w c_out"]


@jax.custom_vjp
def _pool_candidates(candidates: Candidates) -> PooledBatch:
    """Max-pool. The gradient needs only the argmax, so the full-size map is not stored."""
    return candidates.max(-2)


def _pool_forward(candidates: Candidates) -> tuple[PooledBatch, ArgmaxIndices]:
    maximum = candidates[..., 0, :]
    argmax_indices = jnp.zeros(maximum.shape, jnp.int8)
    for corner in range(1, 8):
        argmax_indices = jnp.where(
            candidates[..., corner, :] > maximum, jnp.int8(corner), argmax_indices
        )
        maximum = jnp.maximum(candidates[..., corner, :], maximum)
    return maximum, argmax_indices


def _pool_backward(argmax_indices: ArgmaxIndices, cotangent: PooledBatch) -> tuple[Candidates]:
    is_argmax = argmax_indices[..., None, :] == jnp.arange(8, dtype=jnp.int8)[:, None]
    return (jnp.where(is_argmax, cotangent[..., None, :], 0),)


_pool_candidates.defvjp(_pool_forward, _pool_backward)


def conv_pool_folded(kernel: Kernel, batch: Batch, mask: Mask) -> PooledBatch:
    """Compute `conv_pool` as one matrix product. The arguments and the result are the same."""
    c_out = kernel.shape[-1]
    cells = fold_cells(batch)
    d, h, w = (size - 1 for size in cells.shape[1:4])
    neighbors = [cells[:, i : i + d, j : j + h, k : k + w] for i, j, k in CORNERS]
    candidates = jnp.concatenate(neighbors, -1) @ fold_kernel(kernel).reshape(8 * c_out, -1).T
    pooled = _pool_candidates(candidates.reshape(*candidates.shape[:4], 8, c_out))
    return jnp.where(mask[:, None, None, None, None], pooled, 0)
