"""Pacing schedules: from training progress to the fraction of samples that are included.

The family follows Wu, Dyer and Neyshabur (2021). Every schedule has the signature of `linear`.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

Schedule = Callable[[ArrayLike, float], Array]


def linear(progress: ArrayLike, start: float) -> Array:
    """Compute `start + (1 - start) * progress`.

    Args:
        progress: Values in [0, 1], of any shape.
        start: The fraction at progress 0.

    Returns:
        Fractions in [start, 1], with the shape of `progress`.

    Examples:
        >>> round(float(linear(0.5, start=0.2)), 3)
        0.6
    """
    return start + (1 - start) * jnp.asarray(progress)


def root(progress: ArrayLike, start: float) -> Array:
    """Compute `linear(sqrt(progress), start)`.

    Args:
        progress: Values in [0, 1], of any shape.
        start: The fraction at progress 0.

    Returns:
        Fractions in [start, 1], with the shape of `progress`.
    """
    return linear(jnp.sqrt(progress), start)


def quadratic(progress: ArrayLike, start: float) -> Array:
    """Compute `linear(progress ** 2, start)`.

    Args:
        progress: Values in [0, 1], of any shape.
        start: The fraction at progress 0.

    Returns:
        Fractions in [start, 1], with the shape of `progress`.
    """
    return linear(jnp.square(progress), start)


def exponential(progress: ArrayLike, start: float) -> Array:
    """Compute `start ** (1 - progress)`, the published schedule of SPCL.

    Args:
        progress: Values in [0, 1], of any shape.
        start: The fraction at progress 0.

    Returns:
        Fractions in [start, 1], with the shape of `progress`.
    """
    return start ** (1 - jnp.asarray(progress))


def logarithmic(progress: ArrayLike, start: float) -> Array:
    """Compute `linear(log(1 + 99 * progress) / log(100), start)`.

    Args:
        progress: Values in [0, 1], of any shape.
        start: The fraction at progress 0.

    Returns:
        Fractions in [start, 1], with the shape of `progress`.
    """
    return linear(jnp.log1p(99 * progress) / jnp.log(100), start)


def step(progress: ArrayLike, start: float) -> Array:
    """Compute `linear(floor(4 * progress) / 4, start)`.

    Args:
        progress: Values in [0, 1], of any shape.
        start: The fraction at progress 0.

    Returns:
        Fractions in [start, 1], with the shape of `progress`.
    """
    return linear(jnp.floor(4 * progress) / 4, start)


SCHEDULES: dict[str, Schedule] = {
    "linear": linear,
    "root": root,
    "quadratic": quadratic,
    "exponential": exponential,
    "logarithmic": logarithmic,
    "step": step,
}
