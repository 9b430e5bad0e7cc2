"""Checks of a strategy before training, and of a network after it."""

from copy import copy
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from brainpace.errors import InputError, NumericalError, require
from brainpace.runtime.jit import jit_top_level
from cl_ad import losses
from cl_ad.curricula import Curriculum
from cl_ad.nn.convnet import Shape
from cl_ad.samples import Samples
from cl_ad.strategies import Strategy, get_labels
from cl_ad.training.epochs import (
    compute_log_probabilities,
    compute_outputs,
    decode_outputs,
    map_over_samples,
    take_rows,
)
from cl_ad.training.rounds import (
    LoadedSplit,
    build_privileged_targets,
    compute_round_lengths,
    select_round_indices,
)
from cl_ad.training.steps import CompiledModel, InputNormalization, ModelState, get_training_model
from cl_ad.training.transfer import list_frozen_layers

_MIN_CURRICULUM_EPOCHS = 3
_DESCENT_STEP_COUNT = 20
_MAX_SCANS_PER_CLASS = 32
_CONSTANT_TOLERANCE = 1e-5
_CONSTANT_FRACTION = 0.75
_MIN_PROBABILITY_SD = 0.01
_MAX_DEAD_FRACTION = 0.9


def _check_budget(curriculum: Curriculum, epoch_count: int) -> None:
    """Require an epoch whose weights come from `update`, before the last one."""
    min_count = _MIN_CURRICULUM_EPOCHS
    if curriculum.ends_with_all:
        require(curriculum.span > 0, f"Curriculum.span must be positive; got {curriculum.span}.")
        min_count = max(min_count, int(1 / curriculum.span) + 1)
    require(
        epoch_count >= min_count,
        f"Its curriculum needs at least {min_count} epochs in a round to act; got {epoch_count}. "
        "Raise `epochs`.",
    )


@lru_cache(maxsize=16)
def _build_loss_minimizer(loss: losses.Loss, output_count: int) -> Any:
    """Build a function from one target to the outputs that descent on `loss` reaches from 0."""

    def minimize_loss(target: Any) -> jax.Array:
        def descend(_: jax.Array, outputs: jax.Array) -> jax.Array:
            gradient = jax.grad(loss)(outputs, target)
            return outputs - 0.25 * gradient / (jnp.linalg.norm(gradient) + 1e-12)

        return jax.lax.fori_loop(0, _DESCENT_STEP_COUNT, descend, jnp.zeros(output_count))

    return minimize_loss


def _check_loss(strategy: Strategy, samples: Samples, output_count: int) -> None:
    """Require a target for each sample, and a scalar loss."""
    targets = strategy.build_targets(samples)
    shapes = [np.shape(array) for array in jax.tree.leaves(targets)]
    require(
        shapes and all(shape[:1] == (len(samples),) for shape in shapes),
        f"build_targets returned shapes {shapes}; expected {len(samples)} rows in each.",
    )
    outputs = np.zeros(output_count, np.float32)
    try:
        shape = jax.eval_shape(strategy.loss, outputs, take_rows(targets, np.array(0))).shape
    except (TypeError, IndexError) as error:
        if not samples.is_regression:
            raise
        raise InputError(
            f'Its loss fails with `task="regression"`, whose targets are z-scores: {error}'
        ) from error
    require(shape == (), f"Its loss returned shape {shape}; expected a scalar for one sample.")


def _check_values(strategy: Strategy, samples: Samples, output_count: int) -> None:
    """Require that the loss moves the first output toward the continuous target."""
    require(
        strategy.compute_probabilities is jax.nn.softmax,
        'It sets compute_probabilities, and `task="regression"` has no probabilities.',
    )
    if strategy.loss is losses.huber and strategy.build_targets is get_labels:
        return
    minimize_loss = _build_loss_minimizer(strategy.loss, output_count)
    optima = map_over_samples(minimize_loss, strategy.build_targets(samples))[:, 0]
    errors = np.abs(np.nan_to_num(optima) - np.clip(get_labels(samples), -5, 5))
    require(
        errors.mean() < 0.5 * np.abs(get_labels(samples)).mean(),
        'With `task="regression"`, the first output must predict the z-score in samples.targets. '
        "The outputs that minimize its loss do not.",
    )


def _check_probabilities(strategy: Strategy, samples: Samples, output_count: int) -> None:
    """Require that outputs with a low loss are decoded as the labeled class."""
    class_count, targets = len(samples.classes), strategy.build_targets(samples)
    outputs = np.zeros(output_count, np.float32)
    shape = jax.eval_shape(strategy.compute_probabilities, outputs).shape
    require(
        shape == (class_count,),
        f"Its {output_count} outputs give probabilities of shape {shape}; expected "
        f"({class_count},). Set the strategy's compute_probabilities.",
    )
    if strategy.loss is losses.cross_entropy and strategy.compute_probabilities is jax.nn.softmax:
        return
    optima = map_over_samples(_build_loss_minimizer(strategy.loss, output_count), targets)
    predicted = compute_log_probabilities(strategy, optima).argmax(1)
    has_moved = np.isfinite(optima).all(1) & optima.any(1)
    # A regression on the class index may leave a middle class undecided, but never an end.
    for label in (0, class_count - 1):
        decoded = predicted[has_moved & (samples.labels == label)]
        require(
            not len(decoded) or label in decoded,
            f"Outputs that minimize its loss for the class {samples.classes[label]!r} are decoded "
            "as another class. Set the strategy's compute_probabilities to match its loss.",
        )


def check_strategy(strategy: Strategy, samples: Samples, shape: Shape, has_roi: bool) -> None:
    """Run every part of a strategy that needs no training.

    Args:
        strategy: The strategy to check.
        samples: The training samples of one fold.
        shape: Shape (D, H, W) or (C, D, H, W) of a volume.
        has_roi: Whether there is a region-of-interest mask.

    Raises:
        InputError: If the strategy cannot be applied.
    """
    config = samples.config
    if strategy.pace_reference:
        check_strategy(strategy.pace_reference, samples, shape, has_roi)
    require(strategy.rounds, "It has no rounds.")
    model = get_training_model(strategy.network, shape, samples)
    params = model.state_shapes.params
    frozen_layers = list_frozen_layers(params, config.freeze)
    lengths = compute_round_lengths(strategy, config)
    for stage, epoch_count in zip(strategy.rounds, lengths, strict=True):
        included = samples.take(select_round_indices(stage, samples))
        require(has_roi or not stage.roi_only, "It needs a mask in `roi`.")
        require("head" in params or not stage.new_head, "Its network has no layer 'head'.")
        require(
            not (stage.new_head and "head" in frozen_layers),
            "It initializes the layer 'head' again, which `freeze` names.",
        )
        if strategy.curriculum:
            weights = strategy.curriculum.init(included, jax.random.key(0))[1]
            require(
                np.shape(weights) == (len(included),),
                f"curriculum.init returned weights of shape {np.shape(weights)}; expected "
                f"({len(included)},).",
            )
            if config.budget == "steps":
                _check_budget(strategy.curriculum, epoch_count)
    if strategy.augment:
        volume = jax.ShapeDtypeStruct(shape[-3:], jnp.float32)
        actual = jax.eval_shape(strategy.augment, jax.random.key(0), volume).shape
        require(
            actual == volume.shape, f"Its augment returned shape {actual}; expected {volume.shape}."
        )
    build_privileged_targets(samples)
    _check_loss(strategy, samples, model.output_count)
    check_outputs = _check_values if samples.is_regression else _check_probabilities
    check_outputs(strategy, samples, model.output_count)


def is_constant(outputs: Float[np.ndarray, "n outputs"], labels: Int[np.ndarray, " n"]) -> bool:
    """Return whether three quarters of each class in `labels` have one common row of `outputs`."""
    is_median = np.abs(outputs - np.median(outputs, 0)).max(1) < _CONSTANT_TOLERANCE
    return all(is_median[labels == c].mean() >= _CONSTANT_FRACTION for c in np.unique(labels))


@jit_top_level(static_argnums=0)
def _compute_dead_fraction(
    model: CompiledModel, state: ModelState, normalization: InputNormalization, volumes: jax.Array
) -> jax.Array:
    """Compute the fraction of the inputs of `head` that are 0 for all `volumes`."""

    def sum_outputs(params: Any) -> jax.Array:
        module = model.build_module(state._replace(params=params))
        inputs = model.normalize_inputs(volumes, normalization)
        return module(inputs, jnp.ones(len(volumes), bool)).astype(jnp.float32).sum()

    kernel_gradient = max(
        jax.tree.leaves(jax.grad(sum_outputs)(state.params)["head"]), key=jnp.size
    )
    return (kernel_gradient == 0).mean()


def raise_if_collapsed(
    model: CompiledModel,
    strategy: Strategy,
    state: ModelState,
    normalization: InputNormalization,
    train: LoadedSplit,
) -> None:
    """Refuse a network whose outputs no longer depend on its input.

    A network that is merely uninformed, as with shuffled labels or few epochs, passes: outputs
    that are only nearly constant count as a collapse if the last layer's inputs are dead too.

    Args:
        model: The network.
        strategy: Supplies `compute_probabilities`.
        state: The trained state.
        normalization: The normalization of the inputs.
        train: The training scans, of which up to 32 of each class are evaluated.

    Raises:
        NumericalError: If the network has collapsed.
    """
    labels, loader = train.samples.labels, copy(train.loader)
    loader.covariates = None  # Their term would hide a constant output of the network.
    by_class = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    indices = np.concatenate([c[:: -(-len(c) // _MAX_SCANS_PER_CLASS)] for c in by_class])
    mesh_state, mesh_normalization = loader.put_on_mesh((state, normalization))
    outputs = compute_outputs(model, mesh_state, loader, indices, mesh_normalization)
    deviation = decode_outputs(strategy, outputs, model.is_regression).std(0).max()
    has_collapsed = is_constant(outputs, labels[indices])
    if not has_collapsed and deviation < _MIN_PROBABILITY_SD and "head" in state.params:
        volumes = loader.volumes[np.resize(indices[:: len(indices) // 8 or 1], 8)]
        dead_fraction = _compute_dead_fraction(model, state, normalization, volumes)
        has_collapsed = bool(dead_fraction >= _MAX_DEAD_FRACTION)
    if has_collapsed:
        remedy = (
            "raise `dense`"
            if train.samples.config.scale_dense_updates
            else "set `scale_dense_updates`"
        )
        raise NumericalError(
            "the network collapsed: it gives the training scans nearly the same output (SD of the "
            f"predictions {deviation:.2g}). Lower `learning_rate`, or {remedy}."
        )
