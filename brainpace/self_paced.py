"""Self-paced weights, and selection of the samples with the lowest scores.

Each weighting is the v in [0, 1] that minimizes v * loss + f(v) for a regularizer f (Jiang et
al. 2014). Samples whose loss reaches the threshold t get 0.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, Real

Losses = Float[Array, " n"]
Weighting = Callable[[Losses, ArrayLike], Float[Array, " n"]]


def hard(losses: Losses, threshold: ArrayLike) -> Float[Array, " n"]:
    """Compute the binary weights of f(v) = -t v.

    Args:
        losses: Loss of each sample, shape (n,).
        threshold: The positive scalar t.

    Returns:
        Weights in [0, 1], shape (n,).

    Examples:
        >>> hard(jnp.array([0.2, 0.9]), 0.5).tolist()
        [1.0, 0.0]
    """
    return jnp.asarray(losses < threshold, jnp.float32)


def linear(losses: Losses, threshold: ArrayLike) -> Float[Array, " n"]:
    """Compute the weights of f(v) = t (v²/2 - v).

    Args:
        losses: Loss of each sample, shape (n,).
        threshold: The positive scalar t.

    Returns:
        Weights in [0, 1], shape (n,).
    """
    return jnp.clip(1 - losses / threshold, 0, 1)


def logarithmic(losses: Losses, threshold: ArrayLike) -> Float[Array, " n"]:
    """Compute the weights of f(v) = 2t (v/2 - 2^-v / ln ½).

    This is the published form at ζ = ½, scaled to hold for any t.

    Args:
        losses: Loss of each sample, shape (n,).
        threshold: The positive scalar t.

    Returns:
        Weights in [0, 1], shape (n,).
    """
    return jnp.clip(-jnp.log2(0.5 + 0.5 * losses / threshold), 0, 1)


def mixture(losses: Losses, threshold: ArrayLike) -> Float[Array, " n"]:
    """Compute the weights of f(v) = -t ln(v + 1), which are 1 up to half the threshold.

    Args:
        losses: Loss of each sample, shape (n,).
        threshold: The positive scalar t.

    Returns:
        Weights in [0, 1], shape (n,).
    """
    return jnp.clip(threshold / jnp.maximum(losses, 1e-30) - 1, 0, 1)


WEIGHTINGS: dict[str, Weighting] = {
    "hard": hard,
    "linear": linear,
    "logarithmic": logarithmic,
    "mixture": mixture,
}


def rank_in_class(scores: Float[Array, " n"], labels: Int[Array, " n"]) -> Int[Array, " n"]:
    """Rank samples within their class. Ties go to the lower index.

    Args:
        scores: Sort key of each sample, shape (n,).
        labels: Class index of each sample, shape (n,).

    Returns:
        Ranks, 0 for the lowest score of each class, shape (n,).
    """
    order = jnp.lexsort((scores, labels))
    sorted_labels = labels[order]
    ranks = jnp.arange(len(order)) - jnp.searchsorted(sorted_labels, sorted_labels)
    return jnp.zeros_like(ranks).at[order].set(ranks)


def select_lowest_scores(
    scores: Float[Array, " n"],
    count: ArrayLike,
    labels: Int[Array, " n"],
    quotas: Real[Array, " classes"],
) -> Bool[Array, " n"]:
    """Fill each class's quota, then select the lowest scores. Ties go to the lower index.

    Args:
        scores: Sort key of each sample, shape (n,).
        count: Number of samples to select. It is exceeded only if the quotas sum to more.
        labels: Class index of each sample, shape (n,).
        quotas: Minimum number of samples of each class, shape (n_classes,).

    Returns:
        The selection mask, shape (n,).
    """
    within_quota = rank_in_class(scores, labels) < quotas[labels]
    ranks = jnp.argsort(jnp.lexsort((scores, ~within_quota)))
    return within_quota | (ranks < count)
