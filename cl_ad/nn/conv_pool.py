"""Convolution then max-pool of a batch, in the form that suits the device."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from cl_ad.nn import conv_cpu, conv_cpu_gradients
from cl_ad.nn.conv_accelerator import Batch, Mask, PooledBatch, conv_pool_folded
from cl_ad.nn.conv_cpu import Kernel
from cl_ad.nn.sharding import map_over_shards, map_valid_samples

_convolve = jax.jit(conv_cpu.apply_conv_pool, static_argnames="tag")
_compute_kernel_gradient = jax.jit(conv_cpu_gradients.compute_kernel_gradient)
_compute_input_gradient = jax.jit(conv_cpu_gradients.compute_input_gradient, static_argnums=3)


@jax.custom_vjp
def _conv_pool_shard(kernel: Kernel, batch: Batch, mask: Mask) -> PooledBatch:
    return map_valid_samples(partial(_convolve, kernel, tag=False), mask, batch)


def _run_forward(kernel: Kernel, batch: Batch, mask: Mask) -> tuple[PooledBatch, tuple]:
    tagged = map_valid_samples(partial(_convolve, kernel, tag=True), mask, batch)
    return conv_cpu.split_tagged(tagged)[0], (kernel, batch, mask, tagged)


def _run_backward(residuals: tuple, cotangent: PooledBatch) -> tuple[Kernel, Batch, None]:
    kernel, batch, mask, tagged = residuals

    def differentiate_kernel(inputs: Array, tags: Array, upstream: Array) -> Array:
        return _compute_kernel_gradient(inputs, conv_cpu.split_tagged(tags)[1], upstream)

    def differentiate_input(tags: Array, upstream: Array) -> Array:
        argmax_indices = conv_cpu.split_tagged(tags)[1]
        return _compute_input_gradient(kernel, argmax_indices, upstream, batch.shape[1:4])

    # Two loops, so that the compiler drops the second where the input needs no gradient.
    return (
        map_valid_samples(differentiate_kernel, mask, batch, tagged, cotangent).sum(0),
        map_valid_samples(differentiate_input, mask, tagged, cotangent),
        None,
    )


_conv_pool_shard.defvjp(_run_forward, _run_backward)


def conv_pool_cpu(kernel: Kernel, batch: Batch, mask: Mask) -> PooledBatch:
    """Compute `conv_pool` in float32, with the batch sharded over the current mesh."""
    operands = kernel.astype(jnp.float32), batch.astype(jnp.float32), mask
    return map_over_shards(_conv_pool_shard, *operands).astype(batch.dtype)


def conv_pool(kernel: Kernel, batch: Batch, mask: Mask) -> PooledBatch:
    """Apply an unpadded 3x3x3 convolution and a 2x2x2 max-pool.

    Args:
        kernel: Filters, shape (3, 3, 3, c_in, c_out).
        batch: Inputs, shape (batch, D, H, W, c_in).
        mask: False for padding, shape (batch,).

    Returns:
        Pooled values, zero for padding, shape (batch, D//2 - 1, H//2 - 1, W//2 - 1, c_out).
    """
    function = conv_pool_cpu if jax.default_backend() == "cpu" else conv_pool_folded
    return function(kernel, batch, mask)
