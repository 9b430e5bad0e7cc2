import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from brainpace.runtime.devices import BATCH_AXIS, build_batch_mesh
from brainpace.runtime.jit import jit_top_level
from cl_ad.nn.conv_norm import ConvNorm

MASK = np.array([True, False, True, True])


def apply_lax_reference(kernel, scale, maps, stride, has_pool):
    layout = "NDHWC", "DHWIO", "NDHWC"
    y = lax.conv_general_dilated(maps, kernel, (stride,) * 3, "SAME", dimension_numbers=layout)
    mean, variance = y[MASK].mean((0, 1, 2, 3)), y[MASK].var((0, 1, 2, 3))
    y, window = scale * (y - mean) / jnp.sqrt(variance + 1e-5), (1, 2, 2, 2, 1)
    if has_pool:
        y = lax.reduce_window(y, -jnp.inf, lax.max, window, window, "SAME")
    return y[MASK], (mean, variance)


def apply_layer(kernel, scale, maps, stride, has_pool):
    layer = ConvNorm(*kernel.shape[3:], nnx.Rngs(0), len(kernel), stride)
    layer.kernel[...], layer.scale[...] = kernel, scale
    outputs = (layer.apply_with_pool if has_pool else layer)(maps, jnp.asarray(MASK))
    return outputs[MASK], (layer.mean[...], layer.variance[...])


@pytest.mark.parametrize(
    ("shape", "size", "stride", "has_pool"),
    [
        ((6, 4, 8, 2), 3, 1, True),  # A first layer, whose moments come from the patches.
        ((5, 4, 7, 1), 3, 1, True),
        ((9, 7, 3, 9), 3, 1, True),  # Winograd, with tiles of 5 and 4.
        ((5, 6, 3, 8), 3, 2, False),
        ((4, 5, 3, 8), 1, 2, False),
    ],
)
def test_conv_norm_values_statistics_and_gradients_match_lax(shape, size, stride, has_pool):
    rng = np.random.default_rng(0)
    kernel = np.float32(rng.normal(0, 0.3, (size, size, size, shape[-1], 3)))
    scale, maps = np.float32([1.5, -0.5, 0.7]), np.float32(rng.normal(0.5, size=(4, *shape)))
    # In training, a first layer's input has no gradient.
    argnums = (0, 1, 2) if shape[-1] > 2 else (0, 1)

    @jit_top_level(static_argnums=0)
    def compute_leaves(function, *arguments):
        def compute_loss(*arguments):
            outputs, statistics = function(*arguments, stride, has_pool)
            return jnp.sin(outputs).sum(), (outputs, statistics)

        return jax.tree.leaves(jax.grad(compute_loss, argnums, has_aux=True)(*arguments))

    mesh = build_batch_mesh(2)
    with jax.default_matmul_precision("highest"):
        references = compute_leaves(apply_lax_reference, kernel, scale, maps)
        with jax.set_mesh(mesh):
            shards = jax.device_put(maps, jax.NamedSharding(mesh, jax.P(BATCH_AXIS)))
            results = compute_leaves(apply_layer, kernel, scale, shards)
    for actual, expected in zip(results, references, strict=True):
        np.testing.assert_allclose(actual, expected, atol=3e-4, rtol=1e-4)
