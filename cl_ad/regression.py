"""Strategies for a continuous target, and the scaling of that target."""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from brainpace.errors import require
from brainpace.io.files import Arrays
from cl_ad import losses
from cl_ad.config import TrainConfig
from cl_ad.curricula import Curriculum, SampleWeights
from cl_ad.samples import Samples
from cl_ad.strategies import MATCHED_PACE_PREFIX, Strategy, compute_class_probabilities, match_pace

_CLASS_METHODS = ("focal", "mmse", "task", "superloss", "ordinal", "class_balanced")
_PRIOR_METHODS = ("spcl1", "spcl2")
_SCALE_KEY = "target_scale"
_MAD_TO_SD = 1.4826
# In SDs of the target. Training residuals approach 0, and a relative threshold would follow them.
_MIN_EXCLUDED_RESIDUAL = 0.5


class TargetScale(NamedTuple):
    """The mean and the SD of the training targets. A model predicts (target - mean) / sd."""

    mean: float
    sd: float

    @classmethod
    def fit(cls, targets: Float[np.ndarray, " n"]) -> "TargetScale":
        """Compute the scale of the training `targets`, shape (n,)."""
        require(np.ptp(targets) > 0, f"Every target of a training fold is {targets[0]:g}.")
        return cls(float(targets.mean()), float(targets.std()))

    def to_arrays(self) -> Arrays:
        """Return the scale by storage key."""
        return {_SCALE_KEY: np.array(self)}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "TargetScale | None":
        """Return the scale of the stored model `arrays`, or None if it is a classifier."""
        return cls(*arrays[_SCALE_KEY].tolist()) if _SCALE_KEY in arrays else None


def pair_output_with_target(
    outputs: Float[Array, " outputs"], target: Float[ArrayLike, ""]
) -> Float[Array, " 2"]:
    """Return the predicted and the true z-score, as a strategy's `compute_difficulty`.

    Args:
        outputs: The network's outputs for one sample, shape (n_outputs,).
        target: The sample's z-scored target, a scalar.

    Returns:
        The first output and the target, shape (2,).
    """
    return jnp.stack([outputs[0], target])


def build_residual_curriculum(
    threshold: float = 3.0, memory: float = 0.7, max_fraction: float = 0.25, span: float = 0.3
) -> Curriculum:
    """Build self-paced regression that excludes the samples whose targets are probably wrong.

    A moving average of the training predictions is regressed on the targets of the included
    samples. An underfitted network shrinks every prediction toward the mean, and the line absorbs
    that, so an extreme target is not suspect in itself. A sample is excluded while its residual
    from the line exceeds both `threshold` robust SDs of the residuals and half an SD of the target.

    It needs `Strategy(compute_difficulty=pair_output_with_target)`.

    Args:
        threshold: The largest included residual, in units of 1.4826 times the median residual.
        memory: Weight of the past in the moving average, for each epoch.
        max_fraction: Upper limit of the excluded fraction.
        span: Fraction of the epochs at which the exclusion is complete. It starts at a third of it.

    Returns:
        The curriculum, which never includes the excluded samples by force.
    """

    def init(samples: Samples, key: Array) -> tuple[Any, SampleWeights]:
        weights = jnp.ones(len(samples))
        return (jnp.zeros(len(samples)), jnp.float32(0), weights), weights

    def update(state: Any, pairs: Array, progress: Array) -> tuple[Any, SampleWeights]:
        (total, mass, weights), (predictions, targets) = state, pairs.T
        total, mass = memory * total + predictions, memory * mass + 1
        x, y = (v - jnp.average(v, weights=weights) for v in (targets, total / mass))
        slope = (weights * x * y).sum() / jnp.maximum((weights * x * x).sum(), 1e-12)
        residuals = jnp.abs(y - slope * x)
        limit = jnp.maximum(threshold * _MAD_TO_SD * jnp.median(residuals), _MIN_EXCLUDED_RESIDUAL)
        suspect_count = jnp.minimum((residuals > limit).sum(), max_fraction * len(residuals))
        excluded_count = jnp.clip(1.5 * progress - 0.5, 0, 1) * suspect_count
        weights = jnp.asarray(
            jnp.argsort(jnp.argsort(-residuals)) + 0.5 >= excluded_count, "float32"
        )
        return (total, mass, weights), weights

    return Curriculum(init, update, span, ends_with_all=False, scores_in_training=True)


@cache
def _build_robust_strategy() -> Strategy:
    return Strategy(
        curriculum=build_residual_curriculum(), compute_difficulty=pair_output_with_target
    )


def find_regression_strategy(name: str, config: TrainConfig) -> Strategy | None:
    """Look up a built-in method that has another form in regression.

    Args:
        name: The name of a method.
        config: The settings of the study.

    Returns:
        The strategy, or None if `adapt_to_regression` of the usual one applies.

    Raises:
        InputError: If the method needs classes.
    """
    base = name.removeprefix(MATCHED_PACE_PREFIX)
    require(
        base not in _CLASS_METHODS,
        f'The method {name} needs classes, and `task="regression"` has none. Choose from simple, '
        "roi, spl, robust_spl, teacher, random_pace, anti_spl and linear.",
    )
    require(
        base not in _PRIOR_METHODS or config.prior,
        f'The prior of {name} needs classes. With `task="regression"`, name a column in `prior`.',
    )
    if base != "robust_spl":
        return None
    return _build_robust_strategy() if base == name else match_pace(_build_robust_strategy())


def adapt_to_regression(strategy: Strategy) -> Strategy:
    """Replace the default loss of `strategy`, and of its pace reference, by `losses.huber`."""
    require(
        strategy.compute_difficulty is not compute_class_probabilities,
        'A strategy uses compute_class_probabilities, and `task="regression"` has no classes.',
    )
    loss = losses.huber if strategy.loss is losses.cross_entropy else strategy.loss
    reference = strategy.pace_reference and adapt_to_regression(strategy.pace_reference)
    return replace(strategy, loss=loss, pace_reference=reference)
