"""Random hidden layers: g(xW + b), with fixed W ~ U(-1, 1) and b ~ U(0, 1)."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from rvfl_plus.core.solve import dot

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "sigmoid": lambda z: 0.5 * jnp.tanh(0.5 * z) + 0.5,
    "sine": jnp.sin,
    "hard_limit": lambda z: (z >= 0).astype(z.dtype),
    "triangular": lambda z: jnp.maximum(1 - jnp.abs(z), 0),
    "radial_basis": lambda z: jnp.exp(-jnp.square(z)),
}
SKETCH_WIDTH = 1024


class Layer(NamedTuple):
    """One random hidden layer, or a batch of them."""

    weights: Float[ArrayLike, "*batch inputs hidden"]
    biases: Float[ArrayLike, "*batch hidden"]


def sample_layer(
    rng: np.random.Generator,
    input_count: int,
    hidden_count: int,
    batch_shape: tuple[int, ...] = (),
    scale: float | int = 1,
) -> Layer:
    """Sample layers on the host, which needs no compilation and is equal on every device.

    Args:
        rng: The generator.
        input_count: Number of inputs before sketching.
        hidden_count: Number of hidden units.
        batch_shape: Leading dimensions of the result.
        scale: Weights are uniform within ± this.

    Returns:
        The layers.
    """
    weights = rng.random((*batch_shape, min(input_count, SKETCH_WIDTH), hidden_count), np.float32)
    biases = rng.random((*batch_shape, hidden_count), np.float32)
    return Layer((2 * weights - 1) * np.float32(scale), biases)


def sample_signs(rng: np.random.Generator, input_count: int) -> Int[np.ndarray, " inputs"]:
    """Sample the ±1 signs of a sketch, shape (input_count,); all 1 if no sketch is needed."""
    signs = 2 * rng.integers(2, size=input_count, dtype=np.int8) - 1
    return signs if input_count > SKETCH_WIDTH else np.ones(input_count, np.int8)


def sketch_features(
    x: Float[Array, "n d"], signs: Int[ArrayLike, " inputs"], offset: int = 0
) -> Float[Array, "n width"]:
    """Reduce wide rows to 1,024 signed sums, which approximately preserves inner products.

    A hidden layer on the sketch needs a twentieth of the weights for a connectome. The sketch is
    linear, so that of concatenated blocks is the sum of the blocks' sketches.

    Args:
        x: The inputs, or a block of their columns, shape (n, d).
        signs: The result of `sample_signs` for all inputs, shape (inputs,).
        offset: Index of the block's first column among the inputs.

    Returns:
        The sketch, shape (n, min(inputs, 1024)). Narrow rows are unchanged.
    """
    signs = jnp.asarray(signs)
    width, end = min(len(signs), SKETCH_WIDTH), offset + x.shape[1]
    if not width:
        return x
    padded = jnp.pad(x * signs[offset:end], ((0, 0), (offset % width, -end % width)))
    return padded.reshape(len(x), -1, width).sum(1)


def apply_hidden_layer(
    layer: Layer, x: Float[Array, "n inputs"], activation: str
) -> Float[Array, "n hidden"]:
    """Compute g(xW + b), shape (n, hidden), for sketched inputs and a key of `ACTIVATIONS`."""
    return ACTIVATIONS[activation](dot(x, layer.weights) + layer.biases)
