"""Curricula: pairs of pure functions from difficulties to the sample weights of an epoch."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from brainpace import pacing
from brainpace import self_paced as weightings
from brainpace.errors import require
from brainpace.self_paced import Losses, rank_in_class, select_lowest_scores
from cl_ad.samples import Prior, SampleMask, Samples

SampleWeights = Float[Array, " n"]
_LOSS_FLOOR = 1e-6
_THRESHOLD_GROWTH = 1.5


class Curriculum(NamedTuple):
    """A rule that weights the training samples in each epoch.

    Attributes:
        init: (samples, key) -> (state, the first epoch's weights). The state is a pytree of arrays,
            and the weights have shape (n,).
        update: (state, difficulties, progress) -> (state, the next epoch's weights). It runs under
            `jit`. The difficulties are the losses, shape (n,), unless the strategy sets
            `compute_difficulty`.
        span: Fraction of the epochs at which `progress` reaches 1.
        ends_with_all: Whether all samples are included from `span` on, and in the last epoch. If
            False, `update` is called until the end, with `progress` held at 1.
        scores_in_training: Whether the difficulties come from the training steps themselves, where
            excluded samples stay in the batches with weight 0. If False, they come from an extra
            pass in inference mode, and excluded samples are in no batch.
    """

    init: Callable[[Samples, Array], tuple[Any, SampleWeights]]
    update: Callable[[Any, Any, Array], tuple[Any, SampleWeights]]
    span: float = 0.75
    ends_with_all: bool = True
    scores_in_training: bool = False


class _SelectionState(TypedDict):
    """Class quotas and a tie-breaking order. The keys are storage keys of checkpoints."""

    labels: Array
    shuffled: Array
    guaranteed_shares: Array


def _init_selection(
    samples: Samples, key: Array, has_quota: SampleMask | None = None
) -> _SelectionState:
    """Give each class with a `has_quota` sample (default: all) half its proportional fraction."""
    sizes = np.bincount(samples.labels, minlength=len(samples.classes))
    quota_labels = samples.labels if has_quota is None else samples.labels[has_quota]
    fractions = np.isin(np.arange(len(sizes)), quota_labels) * sizes / len(samples) / 2
    order = np.random.default_rng(np.asarray(jax.random.key_data(key))).permutation(len(samples))
    return {
        "labels": jnp.asarray(samples.labels),
        "shuffled": jnp.asarray(order),
        "guaranteed_shares": jnp.asarray(fractions),
    }


@jax.jit
def _select_samples(selection: _SelectionState, scores: Array, count: ArrayLike) -> SampleWeights:
    """Select the `count` lowest scores, with at least one sample of each class that has a quota."""
    fractions, order = selection["guaranteed_shares"], selection["shuffled"]
    quotas = jnp.where(fractions > 0, jnp.maximum(jnp.floor(fractions * count), 1), 0)
    selected = select_lowest_scores(scores[order], count, selection["labels"][order], quotas)
    return jnp.zeros(len(order)).at[order].set(selected)


def _select_exact_count(selection: _SelectionState, scores: Array, count: Array) -> SampleWeights:
    """Disable the quotas when count < n_classes, so that exactly `count` samples are selected."""
    fractions = selection["guaranteed_shares"]
    return _select_samples(
        {**selection, "guaranteed_shares": fractions * (count >= len(fractions))}, scores, count
    )


def _compute_count(fraction: ArrayLike, sample_count: int | Array) -> Array:
    # The margin keeps float32's 0.02 * 100 from rounding up to 3.
    return jnp.maximum(jnp.ceil(fraction * sample_count * (1 - 1e-6)), 2)


def _evaluate_prior(prior: Callable[[Samples], Prior], samples: Samples) -> Prior:
    values = np.asarray(prior(samples), np.float32)
    require(
        values.shape == (len(samples),) and (values > 0).all() and np.isfinite(values).all(),
        f"A prior must return one positive, finite number for each of the {len(samples)} scans.",
    )
    return values


def self_paced_curriculum(
    prior: Callable[[Samples], Prior],
    schedule: pacing.Schedule = pacing.exponential,
    start: float = 0.02,
    memory: float = 1.0,
) -> Curriculum:
    """Build SPCL, which includes the lowest γ: the prior times each epoch's normalized losses.

    Args:
        prior: Maps the samples to positive values, shape (n,). Low values are easy.
        schedule: The fraction of samples that is included, by progress.
        start: The fraction in the first epoch.
        memory: Weight of past losses: 1 is published, and 0 uses only the latest loss.

    Returns:
        The curriculum.
    """

    def init(samples: Samples, key: Array) -> tuple[Any, SampleWeights]:
        values = _evaluate_prior(prior, samples)
        selection = _init_selection(samples, key, values == values.min())
        log_prior, count = jnp.log(values), _compute_count(schedule(0.0, start), len(samples))
        state = selection, log_prior, jnp.zeros_like(log_prior)
        return state, _select_samples(selection, log_prior, count)

    def update(state: Any, losses: Losses, progress: Array) -> tuple[Any, SampleWeights]:
        selection, log_prior, log_product = state
        # A product of many numbers under 1 would underflow, so γ is kept as its logarithm.
        normalized = losses / jnp.maximum(losses.max(), 1e-30)
        log_product = memory * log_product + jnp.log(jnp.maximum(normalized, _LOSS_FLOOR))
        count = _compute_count(schedule(progress, start), len(losses))
        weights = _select_samples(selection, log_prior + log_product, count)
        return (selection, log_prior, log_product), weights

    return Curriculum(init, update)


def in_order(
    rank: Callable[[Losses], Array],
    schedule: pacing.Schedule = pacing.exponential,
    start: float = 0.02,
) -> Curriculum:
    """Build a curriculum that includes as many samples as SPCL does, in any order.

    Args:
        rank: Maps the difficulties to sort keys, shape (n,). The lowest are included first, and
            ties keep one random order.
        schedule: The fraction of samples that is included, by progress.
        start: The fraction in the first epoch.

    Returns:
        The curriculum.
    """

    def select_samples(selection: _SelectionState, scores: Array, progress: ArrayLike) -> Array:
        count = _compute_count(schedule(progress, start), len(scores))
        return _select_exact_count(selection, scores, count)

    def init(samples: Samples, key: Array) -> tuple[Any, SampleWeights]:
        selection = _init_selection(samples, key)
        return selection, select_samples(selection, jnp.zeros(len(samples)), 0.0)

    def update(state: Any, difficulties: Any, progress: Array) -> tuple[Any, SampleWeights]:
        return state, select_samples(state, rank(difficulties), progress)

    return Curriculum(init, update)


def self_paced(weighting: weightings.Weighting = weightings.hard) -> Curriculum:
    """Build SPL, which includes the samples whose loss is under a growing threshold.

    The first epoch includes all samples. The threshold starts at the median loss, and is
    multiplied by 1.5 at even intervals so as to pass the largest loss when progress reaches 1.

    Args:
        weighting: Maps (losses, threshold) to weights, shape (n,).

    Returns:
        The curriculum.
    """

    def init(samples: Samples, key: Array) -> tuple[Any, SampleWeights]:
        zero = jnp.float32(0)
        return (_init_selection(samples, key), zero, zero, zero), jnp.ones(len(samples))

    def update(state: Any, losses: Losses, progress: Array) -> tuple[Any, SampleWeights]:
        selection, initial, start, threshold = state
        start = jnp.where(initial > 0, start, progress)
        initial = jnp.where(initial > 0, initial, jnp.maximum(jnp.median(losses), _LOSS_FLOOR))
        log_range = jnp.log(jnp.maximum(losses.max() / initial, 1))
        increase_count = jnp.floor(log_range / np.log(_THRESHOLD_GROWTH)) + 1
        exponent = jnp.floor(increase_count * (progress - start) / (1 - start))
        threshold = jnp.maximum(threshold, initial * _THRESHOLD_GROWTH**exponent)
        weights = weighting(losses, threshold)
        count = jnp.maximum((weights > 0).sum(), 1)
        # A sample that is selected only by its class's quota gets the mean weight.
        weights = jnp.where(
            weights > 0, weights, jnp.where(weights.any(), weights.sum() / count, 1)
        )
        selected = _select_samples(selection, losses, count)
        return (selection, initial, start, threshold), selected * weights

    return Curriculum(init, update)


def build_prior_curriculum(
    prior: Callable[[Samples], Prior],
    schedule: pacing.Schedule = pacing.linear,
    start: float = 0.5,
) -> Curriculum:
    """Build a curriculum that follows a fixed order within each class, whatever the losses.

    Args:
        prior: Maps the samples to positive values, shape (n,). Low values are included first.
        schedule: The fraction of each class that is included, by progress.
        start: The fraction in the first epoch.

    Returns:
        The curriculum.
    """

    def update(state: Any, difficulties: Any, progress: ArrayLike) -> tuple[Any, SampleWeights]:
        ranks, class_sizes = state
        counts = _compute_count(schedule(progress, start), class_sizes)
        return state, jnp.asarray(ranks < counts, jnp.float32)

    def init(samples: Samples, key: Array) -> tuple[Any, SampleWeights]:
        values, labels = jnp.asarray(_evaluate_prior(prior, samples)), jnp.asarray(samples.labels)
        class_sizes = jnp.asarray(np.bincount(samples.labels)[samples.labels])
        return update((rank_in_class(values, labels), class_sizes), None, 0.0)

    return Curriculum(init, update)


def _select_next_count(state: Any, difficulties: Any, progress: Any) -> tuple[Any, SampleWeights]:
    selection, counts, epoch = state
    scores, count = jnp.zeros(len(selection["labels"])), counts[jnp.minimum(epoch, len(counts) - 1)]
    return (selection, counts, epoch + 1), _select_exact_count(selection, scores, count)


def build_random_curriculum(
    counts: Int[np.ndarray, " epochs"], reference: Curriculum | None
) -> Curriculum:
    """Build the control that includes a given number of samples in each epoch, in a random order.

    Args:
        counts: Number of samples in each epoch, shape (n_epochs,). The last one is repeated.
        reference: The curriculum that produced `counts`, whose other fields are copied.

    Returns:
        The curriculum.
    """

    def init(samples: Samples, key: Array) -> tuple[Any, SampleWeights]:
        state = _init_selection(samples, key), jnp.asarray(counts), jnp.int32(0)
        return _select_next_count(state, None, 0.0)

    if reference is None:
        return Curriculum(init, _select_next_count, span=0.0, ends_with_all=False)
    return reference._replace(init=init, update=_select_next_count)


def build_robust_curriculum(
    threshold: float = 0.25, memory: float = 0.7, max_fraction: float = 0.5, span: float = 0.3
) -> Curriculum:
    """Build self-paced learning that excludes the samples whose labels are probably wrong.

    A moving average of each sample's training probabilities is pooled over a participant's visits
    with the same label. Each class's probability is divided by its mean over that class, so that
    a class that is hard as a whole is not suspect. The margin is the log ratio of the label's value
    to the best other class's. In each class, the fraction of participants with a margin under
    `-threshold` estimates the noise rate, and that fraction with the lowest margins is excluded.

    It needs `Strategy(compute_difficulty=compute_class_probabilities)`.

    Args:
        threshold: How far below 0 a margin must be to count as a wrong label.
        memory: Weight of the past in the moving average, for each epoch.
        max_fraction: Upper limit of the excluded fraction of each class.
        span: Fraction of the epochs at which the exclusion is complete. It starts at a third of it.

    Returns:
        The curriculum, which never includes the excluded samples by force.
    """

    def init(samples: Samples, key: Array) -> tuple[Any, SampleWeights]:
        class_count = len(samples.classes)
        pairs = samples.participant_indices * class_count + samples.labels
        groups = np.unique(pairs, return_inverse=True)[1]
        # The arrays of groups are padded to one row for each sample.
        membership = np.zeros((len(samples), class_count), np.float32)
        membership[groups, samples.labels] = 1
        state = {"groups": groups, "membership": membership, "average": np.zeros_like(membership)}
        return state, jnp.ones(len(samples))

    def update(state: Any, probabilities: Array, progress: Array) -> tuple[Any, SampleWeights]:
        groups, membership = state["groups"], state["membership"]
        require(
            probabilities.shape == membership.shape,
            f"The robust curriculum needs difficulties of shape {membership.shape}; got "
            f"{probabilities.shape}. Set the strategy's compute_difficulty to "
            "cl_ad.compute_class_probabilities.",
        )
        visit_sums = jax.ops.segment_sum(probabilities, groups, len(groups))
        average = memory * state["average"] + visit_sums
        pooled = average / jnp.maximum(average.sum(1, keepdims=True), 1e-30) + 1e-9
        class_sizes = jnp.maximum(membership.sum(0), 1)
        confidence = jnp.maximum((membership * pooled).sum(0) / class_sizes, 1e-2)
        scores, is_group = jnp.log(pooled / confidence), membership.any(1)
        margins = (scores * membership).sum(1) - jnp.where(membership, -jnp.inf, scores).max(1)
        suspect_counts = (membership * (margins < -threshold)[:, None]).sum(0)
        ramp = jnp.clip(1.5 * progress - 0.5, 0, 1)
        excluded_counts = ramp * jnp.minimum(suspect_counts, max_fraction * class_sizes)
        labels = membership.argmax(1)
        ranks = rank_in_class(jnp.where(is_group, margins, jnp.inf), labels)
        weights = jnp.asarray(ranks + 0.5 >= excluded_counts[labels], jnp.float32)
        return state | {"average": average}, weights[groups]

    return Curriculum(init, update, span, ends_with_all=False, scores_in_training=True)
