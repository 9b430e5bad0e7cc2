"""One pass over some samples, for training or for inference."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, UInt32
from scipy.special import log_softmax

from brainpace.runtime.devices import BATCH_AXIS
from brainpace.runtime.jit import compile_in_background, jit_top_level
from cl_ad.strategies import Strategy
from cl_ad.training.batch_loader import BatchIndices, BatchLoader
from cl_ad.training.steps import (
    Batches,
    CompiledModel,
    Hyperparameters,
    InputNormalization,
    ModelState,
    TrainingRule,
)

_PADDED_SAMPLE_COUNT = 1024
_compile_mapped = lru_cache(maxsize=64)(
    lambda function: jit_top_level(is_small=True)(jax.vmap(function))
)


class Supervision(NamedTuple):
    """The fields of `Batches` that describe a sample, with one row for each training sample."""

    targets: Any
    privileged: Float[np.ndarray, "n columns"]
    weights: Float[np.ndarray, " n"]


def take_rows(tree: Any, indices: np.ndarray) -> Any:
    """Index the leading axis of each array in `tree` with `indices`."""
    return jax.tree.map(lambda array: np.asarray(array)[indices], tree)


def map_over_samples(function: Callable, *arguments: Any) -> Any:
    """Apply a function of one sample to many, padded so that it compiles once.

    Args:
        function: A pure function that returns a pytree of arrays.
        *arguments: Pytrees of host arrays of shape (n, ...).

    Returns:
        A pytree of host arrays of shape (n, ...).
    """
    count = len(jax.tree.leaves(arguments)[0])
    padded = np.arange(count + -count % _PADDED_SAMPLE_COUNT) % count
    return take_rows(_compile_mapped(function)(*take_rows(arguments, padded)), np.arange(count))


def compute_log_probabilities(
    strategy: Strategy, outputs: Float[np.ndarray, "n outputs"]
) -> Float[np.ndarray, "n classes"]:
    """Apply `strategy.compute_probabilities` to each row of `outputs`, and take the logarithm."""
    if strategy.compute_probabilities is not jax.nn.softmax:
        probabilities = map_over_samples(strategy.compute_probabilities, outputs)
        outputs = np.log(np.maximum(probabilities, 1e-12))
    return log_softmax(outputs.astype(float), 1)


def decode_outputs(
    strategy: Strategy, outputs: Float[np.ndarray, "n outputs"], is_regression: bool
) -> Float[np.ndarray, "n predictions"]:
    """Convert each row of `outputs` to class probabilities, or in regression to one z-score."""
    if is_regression:
        return outputs[:, :1].astype(float)
    return np.exp(compute_log_probabilities(strategy, outputs))


def train_epoch(
    model: CompiledModel,
    rule: TrainingRule,
    states: tuple[ModelState, Any],
    loader: BatchLoader,
    order: Int[np.ndarray, " draws"],
    supervision: Supervision,
    normalization: InputNormalization,
    key: UInt32[np.ndarray, " 2"],
    hyperparameters: Hyperparameters,
) -> tuple[tuple[ModelState, Any], Float[np.ndarray, " n"], Float[np.ndarray, "n outputs"]]:
    """Train on samples in a given order.

    Args:
        model: The network.
        rule: The loss, the augmentation and the optimizer.
        states: The model's and the optimizer's state, on the mesh. They are donated.
        loader: The training volumes.
        order: Sample indices, which may repeat, shape (n_draws,).
        supervision: Targets and weights of all n training samples.
        normalization: Applied after the augmentation.
        key: Seeds the augmentation and dropout.
        hyperparameters: The traced settings, with one learning rate for each step of the epoch.

    Returns:
        The new states; and each sample's latest loss, shape (n,), and outputs, shape
        (n, n_outputs), which are NaN for samples that are not in `order`.
    """
    losses = np.full(len(supervision.weights), np.nan, np.float32)
    outputs = np.full((len(losses), model.output_count), np.nan, np.float32)
    calls = loader.split_into_batches(order)
    rates, *scalars = (np.asarray(value, np.float32) for value in hyperparameters)
    results: list[Any] = []
    with jax.set_mesh(loader.mesh):
        for call, (indices, call_rates) in enumerate(
            zip(calls, np.resize(rates, calls.shape[:2]), strict=True)
        ):
            rows = *take_rows(supervision, indices), indices >= 0
            fields = *loader.put_on_mesh(rows, None, BATCH_AXIS), loader.gather_covariates(indices)
            batches = Batches(loader.gather_volumes(indices), *fields)
            # The previous call ran while this one's inputs were read. No more are read ahead.
            jax.block_until_ready(results[-1:])
            states, *result = model.run_steps(
                rule,
                states,
                batches,
                normalization,
                key,
                Hyperparameters(call_rates, *scalars),
                np.int32(call * len(indices)),
            )
            results.append(result)
    valid = calls >= 0
    losses[calls[valid]], outputs[calls[valid]] = (
        np.stack(parts)[valid] for parts in zip(*jax.device_get(results), strict=True)
    )
    return states, losses, outputs


def _gather_inference_inputs(
    loader: BatchLoader, batches: BatchIndices, normalization: InputNormalization, is_mirrored: bool
) -> tuple:
    volumes, covariates = loader.gather_volumes(batches), loader.gather_covariates(batches)
    mask = loader.put_on_mesh(batches >= 0, None, BATCH_AXIS)
    return volumes, mask, normalization, np.bool(is_mirrored), covariates


def precompile_inference(
    model: CompiledModel, loader: BatchLoader, normalization: InputNormalization
) -> Future:
    """Compile what `compute_outputs` calls with these arguments, beside the training step."""
    replicated = jax.NamedSharding(loader.mesh, jax.P())
    state = jax.tree.map(lambda leaf: leaf.update(sharding=replicated), model.state_shapes)
    [batches] = loader.split_into_batches(np.arange(1))
    with jax.set_mesh(loader.mesh):
        inputs = _gather_inference_inputs(loader, batches, loader.put_on_mesh(normalization), False)
    return compile_in_background(CompiledModel.run_inference, loader.mesh, model, state, *inputs)


def compute_outputs(
    model: CompiledModel,
    state: ModelState,
    loader: BatchLoader,
    indices: Int[np.ndarray, " n"],
    normalization: InputNormalization,
    is_mirrored: bool = False,
) -> Float[np.ndarray, "n outputs"]:
    """Run the network in inference mode.

    Args:
        model: The network.
        state: Its state, on the mesh.
        loader: The volumes.
        indices: The samples to run on, shape (n,).
        normalization: Applied after any mirroring.
        is_mirrored: Whether to swap left and right.

    Returns:
        The outputs, shape (n, n_outputs).
    """
    outputs = np.empty((loader.volumes.shape[0], model.output_count), np.float32)
    calls = loader.split_into_batches(indices)
    results: list[Any] = []
    with jax.set_mesh(loader.mesh):
        for batches in calls:
            arguments = _gather_inference_inputs(loader, batches, normalization, is_mirrored)
            jax.block_until_ready(results[-1:])
            results.append(model.run_inference(state, *arguments))
    outputs[calls[calls >= 0]] = np.stack(jax.device_get(results))[calls >= 0]
    return outputs[indices]
