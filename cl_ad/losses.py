"""Losses of one sample. The trainer maps them over a batch.

Below, p is the probability of the labeled class. Bind settings with `functools.partial`.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import ArrayLike, Bool, Float, Int

from cl_ad.samples import Samples

Logits = Float[ArrayLike, " classes"]
Label = Int[ArrayLike, ""]
Scalar = Float[Array, ""]
Loss = Callable[[Array, Any], Array]
"""(outputs, target) -> scalar. The target is one sample's part of `Strategy.build_targets`."""
_LAMBERT_ITERATIONS = 12


def cross_entropy(logits: Logits, label: Label) -> Scalar:
    """Compute the softmax cross-entropy, -log p.

    Args:
        logits: Unnormalized log probabilities, shape (n_classes,).
        label: Class index, a scalar.

    Returns:
        The scalar loss.

    Examples:
        >>> round(float(cross_entropy(jnp.zeros(2), 0)), 3)
        0.693
    """
    return -jax.nn.log_softmax(logits)[label]


def focal(logits: Logits, label: Label, alpha: float = 0.25, focus: float = 2.0) -> Scalar:
    """Compute the focal loss, -α (1 - p)^δ log p (Lin et al. 2017).

    Args:
        logits: Unnormalized log probabilities, shape (n_classes,).
        label: Class index, a scalar.
        alpha: The scale α.
        focus: The exponent δ.

    Returns:
        The scalar loss.
    """
    base_loss = cross_entropy(logits, label)
    # The floor keeps the gradient finite at p = 1 when δ is under 1.
    return alpha * jnp.maximum(-jnp.expm1(-base_loss), 1e-12) ** focus * base_loss


def label_smoothing(logits: Logits, label: Label, smoothing: float = 0.1) -> Scalar:
    """Compute the cross-entropy with a smoothed target.

    Args:
        logits: Unnormalized log probabilities, shape (n_classes,).
        label: Class index, a scalar.
        smoothing: Fraction of the target that is spread uniformly over all classes.

    Returns:
        The scalar loss.
    """
    uniform_loss = -jax.nn.log_softmax(logits).mean()
    return (1 - smoothing) * cross_entropy(logits, label) + smoothing * uniform_loss


def generalised_cross_entropy(logits: Logits, label: Label, q: float = 0.7) -> Scalar:
    """Compute (1 - p^q) / q, which is bounded (Zhang and Sabuncu 2018).

    Args:
        logits: Unnormalized log probabilities, shape (n_classes,).
        label: Class index, a scalar.
        q: From the cross-entropy near 0 to the mean absolute error at 1.

    Returns:
        The scalar loss.
    """
    return -jnp.expm1(-q * cross_entropy(logits, label)) / q


def superloss(logits: Logits, label: Label, regularization: float = 1.0) -> Scalar:
    """Compute SuperLoss (Castells et al. 2020): the minimum over σ of (l - τ) σ + λ (log σ)².

    Here l is the cross-entropy and τ = log(n_classes). The gradient is that of l times σ, which
    is under 1 where l exceeds τ, and at most e.

    Args:
        logits: Unnormalized log probabilities, shape (n_classes,).
        label: Class index, a scalar.
        regularization: λ. Lower values suppress high losses more.

    Returns:
        The scalar loss, which is negative where l is under τ.

    Examples:
        >>> round(float(superloss(jnp.array([0.0, 3.0]), 0)), 2)
        1.65
    """
    excess = cross_entropy(logits, label) - math.log(np.shape(logits)[0])
    argument = jnp.maximum(jax.lax.stop_gradient(excess) / (2 * regularization), -1 / math.e)
    # log σ = -W(argument). Newton's method approaches Lambert's W from above.
    lambert = jnp.log1p(argument)
    for _ in range(_LAMBERT_ITERATIONS):
        lambert -= (lambert - argument * jnp.exp(-lambert)) / jnp.maximum(lambert + 1, 1e-3)
    return excess * jnp.exp(-lambert) + regularization * lambert**2


def huber(outputs: Float[ArrayLike, " 1"], target: Float[ArrayLike, ""]) -> Scalar:
    """Compute the default loss of regression: e² / 2 for an error |e| ≤ 1, and else |e| - 1/2.

    Args:
        outputs: The predicted z-score, shape (1,).
        target: The true z-score, a scalar.

    Returns:
        The scalar loss.

    Examples:
        >>> float(huber(jnp.array([3.0]), 0.0))
        2.5
    """
    return optax.huber_loss(jnp.asarray(outputs)[0] - target)


def build_ordinal_targets(samples: Samples) -> Bool[np.ndarray, "n thresholds classes"]:
    """Build the targets of `ordinal`, in the order of `Samples.get_class_ranks`.

    Args:
        samples: The training samples.

    Returns:
        Whether each class is on the label's side of each threshold between adjacent classes,
        shape (n, n_classes - 1, n_classes).
    """
    ranks = samples.get_class_ranks()
    is_above = ranks > np.arange(len(ranks) - 1)[:, None]
    return is_above == is_above.T[samples.labels, :, None]


def ordinal(logits: Logits, target: Bool[ArrayLike, "thresholds classes"]) -> Scalar:
    """Sum the binary cross-entropies of the cumulative softmax probabilities.

    Probability on a distant class costs more than on an adjacent one. The outputs remain logits.

    Args:
        logits: Unnormalized log probabilities, shape (n_classes,).
        target: One sample's part of `build_ordinal_targets`, shape (n_classes - 1, n_classes).

    Returns:
        The scalar loss.
    """
    log_probabilities = jax.nn.log_softmax(logits)[None]
    return -jax.nn.logsumexp(jnp.where(target, log_probabilities, -jnp.inf), axis=1).sum()


def coral(outputs: Logits, rank: Label) -> Scalar:
    """Sum the binary cross-entropies of "the rank exceeds k" (Niu et al. 2016; Cao et al. 2020).

    Use it with `compute_coral_probabilities`.

    Args:
        outputs: The logit of each threshold k, then one unused value, shape (n_classes,).
        rank: Class index, a scalar. The classes must be in their ordinal order.

    Returns:
        The scalar loss.
    """
    logits = jnp.asarray(outputs)[:-1]
    return optax.sigmoid_binary_cross_entropy(logits, rank > jnp.arange(len(logits))).sum()


def compute_coral_probabilities(outputs: Logits) -> Float[Array, " classes"]:
    """Convert the outputs that `coral` trains to class probabilities.

    Args:
        outputs: The logit of each threshold, then one unused value, shape (n_classes,).

    Returns:
        Differences of the exceedance probabilities, made monotonic, shape (n_classes,).

    Examples:
        >>> compute_coral_probabilities(jnp.array([20.0, 0.0, 0.0])).tolist()
        [0.0, 0.5, 0.5]
    """
    exceedance = jax.lax.cummin(jax.nn.sigmoid(jnp.asarray(outputs)[:-1]))
    return jnp.append(1.0, exceedance) - jnp.append(exceedance, 0.0)


def build_class_balanced_targets(
    samples: Samples, beta: float = 0.999
) -> tuple[Int[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """Weight each class by its inverse effective number of samples (Cui et al. 2019).

    Args:
        samples: The training samples.
        beta: A class of m samples has the effective number (1 - β^m) / (1 - β).

    Returns:
        The targets of `weighted_cross_entropy`: labels, and weights with mean 1, shapes (n,).
    """
    weights = (1 - beta) / (1 - beta ** np.bincount(samples.labels)[samples.labels])
    return samples.labels, weights / weights.mean()


def weighted_cross_entropy(logits: Logits, target: tuple[Label, Float[ArrayLike, ""]]) -> Scalar:
    """Compute the cross-entropy times a weight.

    Args:
        logits: Unnormalized log probabilities, shape (n_classes,).
        target: The class index and the weight, both scalars.

    Returns:
        The scalar loss.
    """
    label, weight = target
    return cross_entropy(logits, label) * weight
