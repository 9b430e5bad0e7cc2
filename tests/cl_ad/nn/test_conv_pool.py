import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from cl_ad.nn.conv_accelerator import conv_pool_folded
from cl_ad.nn.conv_pool import conv_pool_cpu


def apply_lax_reference(kernel, batch, mask):
    y = lax.conv(jnp.moveaxis(batch, -1, 1), kernel.transpose(4, 3, 0, 1, 2), (1, 1, 1), "VALID")
    y = lax.reduce_window(y, -jnp.inf, lax.max, (1, 1, 2, 2, 2), (1, 1, 2, 2, 2), "VALID")
    return jnp.moveaxis(y, 1, -1) * mask[:, None, None, None, None]


@pytest.mark.parametrize(
    ("function", "shape", "c_in", "c_out"),
    [
        (conv_pool_cpu, (19, 22, 31), 1, 8),
        (conv_pool_cpu, (4, 5, 4), 2, 21),
        (conv_pool_cpu, (6, 7, 13), 8, 16),
        (conv_pool_cpu, (7, 6, 9), 5, 3),
        (conv_pool_folded, (19, 22, 31), 1, 8),
        (conv_pool_folded, (4, 5, 4), 3, 21),
    ],
)
def test_conv_pool_values_and_gradients_match_lax(function, shape, c_in, c_out):
    rng = np.random.default_rng(0)
    kernel = jnp.float32(rng.normal(0, 0.3, (3, 3, 3, c_in, c_out)))
    batch, mask = (
        jnp.float32(rng.normal(size=(3, *shape, c_in))),
        jnp.array([True, False, True]),
    )

    def compute_values_and_gradients(convolve):
        values, backward = jax.vjp(lambda k, x: convolve(k, x, mask), kernel, batch)
        return values, convolve(kernel, batch, mask), *backward(jnp.cos(values))

    with jax.default_matmul_precision("highest"):
        results, references = (
            jax.jit(compute_values_and_gradients, static_argnums=0)(f)
            for f in (function, apply_lax_reference)
        )
    for actual, expected in zip(results, references, strict=True):
        np.testing.assert_allclose(actual, expected, atol=3e-4, rtol=1e-4)
