"""Random transformations of one volume, computed on the device.

Each takes a PRNG key and a volume of shape (D, H, W), and returns a volume of that shape.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import ArrayLike, Float

Volume = Float[ArrayLike, "D H W"]
_TRANSLATION_FRACTION = 0.025


def flip_volume(key: Array, volume: Volume) -> Array:
    """Swap left and right with probability 0.5."""
    return jnp.where(jax.random.bernoulli(key), jnp.flip(volume, -1), volume)


def shift_volume(key: Array, volume: Volume) -> Array:
    """Shift by whole voxels: up to 2 % of each side, or one voxel if that is more."""
    shape = jnp.shape(volume)
    max_shifts = [max(1, round(0.02 * size)) for size in shape]
    start = jax.random.randint(key, (3,), 0, 2 * jnp.array(max_shifts) + 1)
    return lax.dynamic_slice(jnp.pad(volume, [(s, s) for s in max_shifts]), start, shape)


def scale_intensity(key: Array, volume: Volume) -> Array:
    """Multiply by a factor in [0.9, 1.1]."""
    return jax.random.uniform(key, minval=0.9, maxval=1.1) * volume


def add_noise(key: Array, volume: Volume) -> Array:
    """Add Gaussian noise with an SD of 0.02."""
    return 0.02 * jax.random.normal(key, jnp.shape(volume)) + volume


def translate_volume(key: Array, volume: Volume) -> Array:
    """Translate by up to 2.5 % of each side, with linear interpolation and repeated edges."""
    fractions = jax.random.uniform(key, (3,), minval=-1, maxval=1) * _TRANSLATION_FRACTION
    # One axis at a time is several times faster on CPUs than `map_coordinates` or matrix products.
    for axis, size in enumerate(jnp.shape(volume)):
        whole, remainder = jnp.divmod(fractions[axis] * size, 1)
        sources = jnp.arange(size) + whole.astype(int)
        lower, upper = (jnp.take(volume, sources + i, axis, mode="clip") for i in (0, 1))
        volume = (1 - remainder) * lower + remainder * upper
    return jnp.asarray(volume)


def adjust_contrast(key: Array, volume: Volume) -> Array:
    """Apply a random gain and gamma curve, each with an SD of about 0.1 in the logarithm."""
    gain, curvature = jax.random.normal(key, (2,))
    magnitude = jnp.abs(volume)
    relative = magnitude / jnp.maximum(magnitude.max(), 1e-30)
    # A parabola approximates the power curve, and needs no logarithm for each voxel.
    return jnp.exp(0.1 * gain) * volume * (1 + 0.15 * curvature * (1 - relative))


# An entry's position selects its random stream, so new entries go at the end.
TRANSFORMATIONS = {
    "flip": flip_volume,
    "shift": shift_volume,
    "intensity": scale_intensity,
    "noise": add_noise,
    "translate": translate_volume,
    "contrast": adjust_contrast,
}


@dataclass(frozen=True)
class Augmentation:
    """A composition of `TRANSFORMATIONS`. Equal instances share compiled code.

    Attributes:
        names: The keys to apply. They are applied in the order of `TRANSFORMATIONS`.
    """

    names: frozenset[str]

    def __call__(self, key: Array, volume: Volume) -> Array:
        for index, (name, transform) in enumerate(TRANSFORMATIONS.items()):
            if name in self.names:
                volume = transform(jax.random.fold_in(key, index), volume)
        return jnp.asarray(volume)
