"""The default optimizer and its learning-rate schedules."""

from functools import cache, lru_cache
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Float

from cl_ad.config import TrainConfig
from cl_ad.strategies import Strategy

_WARMUP_FRACTION = 0.1
_MAX_UNSCALED_FAN_IN = 256


def scale_dense_kernels(tree: Any) -> Any:
    """Scale the wide matrices of `tree`, the initial parameters or an update, by 256 / inputs.

    Under Adam, the change of a dense unit's input is proportional to its fan-in. Registered scans
    are nearly equal, so that change has the same sign for all of them. Unbounded, a few steps make
    a ReLU unit inactive for every scan, and it never receives a gradient again. The initial
    weights need the same factor, or their noise would outweigh what the small updates learn.
    """

    def scale_leaf(leaf: Any) -> Any:
        return leaf * min(1, _MAX_UNSCALED_FAN_IN / len(leaf)) if leaf.ndim == 2 else leaf

    return jax.tree.map(scale_leaf, tree)


def _find_kernels(params: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


@cache
def _build_adamw(scale_dense_updates: bool) -> optax.GradientTransformationExtraArgs:
    """Build AdamW whose learning rate and decay are arguments of `update`, and so are traced."""

    def build_chain(weight_decay: Any) -> optax.GradientTransformation:
        decay = optax.add_decayed_weights(weight_decay, _find_kernels)
        return optax.chain(optax.scale_by_adam(), decay)

    def update(
        gradients: Any, state: Any, params: Any = None, **hyperparameters: Any
    ) -> tuple[Any, Any]:
        updates, state = build_chain(hyperparameters["weight_decay"]).update(
            gradients, state, params
        )
        if scale_dense_updates:
            updates = scale_dense_kernels(updates)
        return optax.tree.scale(-hyperparameters["learning_rate"], updates), state

    return optax.GradientTransformationExtraArgs(build_chain(0.0).init, update)


@lru_cache(maxsize=32)
def _build_custom_optimizer(
    build: Any, config: TrainConfig, step_count: int
) -> optax.GradientTransformationExtraArgs:
    return optax.with_extra_args_support(build(config, step_count))


def get_optimizer(
    strategy: Strategy, config: TrainConfig, step_count: int
) -> optax.GradientTransformationExtraArgs:
    """Return the optimizer of one round. Equal arguments give the same object.

    Args:
        strategy: Supplies `build_optimizer`, if it has one.
        config: The settings of the study.
        step_count: Number of gradient steps in the round, if every epoch is full.

    Returns:
        A transformation whose `update` accepts `learning_rate`, `weight_decay` and `value`.
    """
    if strategy.build_optimizer is None:
        return _build_adamw(config.scale_dense_updates)
    return _build_custom_optimizer(strategy.build_optimizer, config, step_count)


def compute_learning_rates(
    config: TrainConfig, round_lengths: list[int], round_index: int, epoch: int, step_count: int
) -> Float[np.ndarray, " steps"]:
    """Evaluate `config.schedule` for one epoch.

    Args:
        config: Supplies the schedule and the peak learning rate.
        round_lengths: Number of epochs in each round.
        round_index: The round of the epoch.
        epoch: Index of the epoch within its round.
        step_count: Number of gradient steps in the epoch.

    Returns:
        The learning rate of each step, shape (step_count,).

    Examples:
        >>> compute_learning_rates(TrainConfig(learning_rate=1), [10], 0, 0, 2).round(3).tolist()
        [0.25, 0.75]
    """
    factors = np.ones(step_count)
    if config.schedule == "cosine":
        factors *= (1 + np.cos(np.pi * epoch / round_lengths[round_index])) / 2
    elif config.schedule == "warmup_cosine":
        midpoints = (np.arange(step_count) + 0.5) / step_count
        progress = (sum(round_lengths[:round_index]) + epoch + midpoints) / sum(round_lengths)
        decay = (1 + np.cos(np.pi * (progress - _WARMUP_FRACTION) / (1 - _WARMUP_FRACTION))) / 2
        factors = np.where(progress < _WARMUP_FRACTION, progress / _WARMUP_FRACTION, decay)
    return config.learning_rate * factors
