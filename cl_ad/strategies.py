"""A strategy is a value whose parts are pure functions. The built-in strategies are made here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float, Real

from brainpace.errors import format_items, require
from brainpace.pacing import SCHEDULES
from brainpace.self_paced import WEIGHTINGS
from cl_ad import curricula, losses
from cl_ad.config import METHODS, TrainConfig
from cl_ad.curricula import Curriculum
from cl_ad.nn.convnet import Network
from cl_ad.samples import (
    Prior,
    SampleMask,
    Samples,
    column_prior,
    score_prior,
    task_prior,
    teacher_prior,
)

MATCHED_PACE_PREFIX = "random_pace@"


def include_all_samples(samples: Samples) -> SampleMask:
    """Return a mask that selects all of `samples`, shape (n,)."""
    return np.ones(len(samples), bool)


def get_labels(samples: Samples) -> Real[np.ndarray, " n"]:
    """Return the default targets of `samples`: class indices, or z-scores, shape (n,)."""
    return samples.labels if samples.targets is None else samples.targets


def compute_class_probabilities(
    logits: Float[Array, " classes"], target: Any
) -> Float[Array, " classes"]:
    """Compute the softmax, as a strategy's `compute_difficulty`.

    Args:
        logits: The outputs for one sample, shape (n_classes,).
        target: Unused.

    Returns:
        The probabilities, shape (n_classes,).
    """
    return jax.nn.softmax(logits)


@dataclass(frozen=True)
class Round:
    """A stage of training with a new optimizer state.

    Attributes:
        include: Maps the samples to the mask of those that the round trains on, shape (n,).
        roi_only: Whether scans are multiplied by the region-of-interest mask.
        new_head: Whether the layer `head` is initialized again before the round.
    """

    include: Callable[[Samples], SampleMask] = include_all_samples
    roi_only: bool = False
    new_head: bool = False


@dataclass(frozen=True)
class Strategy:
    """How a network is trained. Functions of `outputs` see one sample, and run under `jit`.

    Attributes:
        rounds: The stages, which share `config.epochs`.
        loss: (outputs, target) -> scalar. In regression, the default stands for `losses.huber`.
        curriculum: The rule that weights samples in each epoch of a round.
        network: (shape, output count, config, rngs) -> module. By default, `config.network`.
        published_class_weights: Whether `class_weights="published"` weights the classes.
        build_targets: (samples) -> pytree of arrays of shape (n, ...), whose rows are the targets.
        compute_probabilities: (outputs) -> probabilities, shape (n_classes,).
        compute_difficulty: (outputs, target) -> array, for `curriculum.update`. By default, `loss`.
        build_optimizer: (config, the round's step count) -> optax transformation. By default,
            AdamW with the schedule of the config.
        augment: (key, volume) -> volume of shape (D, H, W). It replaces `config.augment` and
            `config.flip`. It is called for each channel of a scan with the same key.
        loss_balances_classes: Whether `loss` weights the classes, so that the trainer must not.
        pace_reference: A strategy whose sample counts this one follows. `match_pace` sets it.

    Examples:
        >>> smoothed = Strategy(loss=losses.label_smoothing, curriculum=curricula.self_paced())
    """

    rounds: tuple[Round, ...] = (Round(),)
    loss: losses.Loss = losses.cross_entropy
    curriculum: Curriculum | None = None
    network: Network | None = None
    published_class_weights: bool = True
    build_targets: Callable[[Samples], Any] = get_labels
    compute_probabilities: Callable[[Array], Array] = jax.nn.softmax
    compute_difficulty: Callable[[Array, Any], Any] | None = None
    build_optimizer: Callable[[TrainConfig, int], optax.GradientTransformation] | None = None
    augment: Callable[[Array, Array], Array] | None = None
    loss_balances_classes: bool = False
    pace_reference: "Strategy | None" = None


def match_pace(strategy: Strategy) -> Strategy:
    """Build the control that includes as many samples in each epoch as `strategy`, at random.

    A pace can depend on the losses, so each job first trains `strategy` to record its counts.

    Args:
        strategy: The strategy whose order is in question.

    Returns:
        A strategy that differs from `strategy` only in which samples it includes.
    """
    rounds = tuple(replace(stage, include=include_all_samples) for stage in strategy.rounds)
    return replace(strategy, rounds=rounds, curriculum=None, pace_reference=strategy)


def _select_consistent(samples: Samples) -> SampleMask:
    return ~samples.hard()


def _select_consistent_extremes(samples: Samples) -> SampleMask:
    return ~samples.hard() & ~samples.intermediate(required=False)


def _select_extremes(samples: Samples) -> SampleMask:
    return ~samples.intermediate()


@lru_cache(maxsize=8)
def build_strategies(config: TrainConfig) -> dict[str, Strategy]:
    """Build the built-in strategies. Equal configs share them, and so share compiled code.

    Args:
        config: Supplies the pacing, the weighting and the prior.

    Returns:
        The strategy of each name in `METHODS` but "linear".
    """
    schedule, start = SCHEDULES[config.pacing], config.start_share
    build_unweighted = partial(Strategy, published_class_weights=False)

    def build_spcl(prior: Callable[[Samples], Prior]) -> Strategy:
        prior = partial(column_prior, name=config.prior) if config.prior else prior
        curriculum = curricula.self_paced_curriculum(prior, schedule, start, config.memory)
        return build_unweighted(curriculum=curriculum)

    return {
        "simple": Strategy(),
        "focal": build_unweighted(loss=losses.focal),
        "mmse": Strategy(
            (
                Round(_select_consistent_extremes),
                Round(_select_consistent, new_head=True),
                Round(new_head=True),
            )
        ),
        "task": Strategy((Round(_select_extremes), Round(new_head=True))),
        "roi": Strategy((Round(roi_only=True), Round())),
        "spl": build_unweighted(curriculum=curricula.self_paced(WEIGHTINGS[config.weighting])),
        "spcl1": build_spcl(score_prior),
        "spcl2": build_spcl(task_prior),
        "robust_spl": Strategy(
            curriculum=curricula.build_robust_curriculum(),
            compute_difficulty=compute_class_probabilities,
        ),
        "superloss": Strategy(loss=losses.superloss),
        "teacher": Strategy(curriculum=curricula.build_prior_curriculum(teacher_prior)),
        "ordinal": Strategy(loss=losses.ordinal, build_targets=losses.build_ordinal_targets),
        "class_balanced": Strategy(
            loss=losses.weighted_cross_entropy,
            build_targets=losses.build_class_balanced_targets,
            loss_balances_classes=True,
        ),
        "random_pace": build_unweighted(
            curriculum=curricula.in_order(jnp.zeros_like, schedule, start)
        ),
        "anti_spl": build_unweighted(curriculum=curricula.in_order(jnp.negative, schedule, start)),
    }


def get_builtin_strategy(name: str, config: TrainConfig) -> Strategy | None:
    """Look up a built-in method.

    Args:
        name: One of `METHODS`, or "random_pace@" followed by the name of a strategy.
        config: The settings of the study.

    Returns:
        The strategy, or None for "linear".

    Raises:
        InputError: If `name` is unknown.
    """
    strategies, reference = build_strategies(config), name.removeprefix(MATCHED_PACE_PREFIX)
    require(
        name in METHODS or reference in strategies,
        f"There is no method {name!r}. Choose from {format_items(METHODS, len(METHODS))}, or "
        f"{MATCHED_PACE_PREFIX} followed by a strategy.",
    )
    return strategies.get(name) if name in METHODS else match_pace(strategies[reference])
