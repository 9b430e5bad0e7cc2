"""A stored model as a pure JAX function, which can be differentiated and exported."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from brainpace.errors import require
from brainpace.io.files import Arrays
from brainpace.runs.stored_run import StoredRun
from cl_ad.config import TrainConfig
from cl_ad.data.loading import get_input_shape
from cl_ad.nn.batch_norm import MaskedBatchNorm
from cl_ad.nn.convnet import Shape
from cl_ad.regression import TargetScale
from cl_ad.strategies import Strategy
from cl_ad.study import find_strategy, get_stored_network
from cl_ad.training.linear_baseline import LINEAR_MODEL_KEY, LinearModel
from cl_ad.training.model import NEEDS_STRATEGY_KEY, CnnModel
from cl_ad.training.steps import CompiledModel, InputNormalization, ModelState

VolumeBatch = Float[Array, "batch *shape"]
Covariates = Float[Array, "batch features"] | None
Scores = Float[Array, "batch outputs"]
_STATIC = {"static": True}


def resolve_strategy(
    run: StoredRun, arrays: Arrays, is_named: bool, strategy: Strategy | None
) -> Strategy | None:
    """Find a strategy that has the network of a stored model.

    Args:
        run: The model's method.
        arrays: The stored model.
        is_named: Whether the user named the method, which permits importing its module.
        strategy: The strategy that the user passed, if any.

    Returns:
        The strategy; None for the linear model.
    """
    if LINEAR_MODEL_KEY in arrays:
        return None
    if strategy or not arrays[NEEDS_STRATEGY_KEY]:
        return strategy or Strategy()
    # A run directory must never decide what code is imported.
    require(
        is_named and ":" in run.method,
        "These models need your own network or compute_probabilities. To import the strategy, give "
        f'`method="{run.method}"`, or in Python pass it as a value.',
    )
    return find_strategy(run.method, run.restore_config(TrainConfig, arrays))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _LinearFunction:
    """The linear model, with one weight for each voxel."""

    weights: Float[ArrayLike, "voxels outputs"]
    intercept: Float[ArrayLike, " outputs"]
    covariate_weights: Float[ArrayLike, "features outputs"] | None

    @classmethod
    def from_model(cls, model: LinearModel, shape: Shape) -> "_LinearFunction":
        counts = [max(size // model.block, 1) for size in shape[-3:]]
        weights = model.coefficients.reshape(*shape[:-3], *counts, -1) / model.block**3
        for axis, count in enumerate(counts, len(shape) - 3):
            cubes = np.minimum(np.arange(shape[axis]) // model.block, count - 1)
            weights = weights.take(cubes, axis)
        flat = weights.reshape(-1, weights.shape[-1])
        return cls(flat, model.intercept, model.covariate_coefficients)

    def __call__(self, volumes: VolumeBatch, covariates: Covariates) -> Scores:
        outputs = volumes.reshape(len(volumes), -1) @ self.weights + self.intercept
        if covariates is not None and self.covariate_weights is not None:
            outputs += covariates @ self.covariate_weights
        return outputs if outputs.shape[1] == 1 else jax.nn.log_softmax(outputs)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _NetworkFunction:
    """The mean over an ensemble's members, which `states` stacks, and over mirror images."""

    states: ModelState
    normalization: InputNormalization
    compiled: CompiledModel = field(metadata=_STATIC)
    compute_probabilities: Callable[[Array], Array] = field(metadata=_STATIC)
    averages_mirror: bool = field(metadata=_STATIC)
    is_portable: bool = field(metadata=_STATIC)

    def __call__(self, volumes: VolumeBatch, covariates: Covariates) -> Scores:
        compiled, views = self.compiled, [volumes, volumes[..., ::-1]][: 1 + self.averages_mirror]
        inputs = compiled.normalize_inputs(jnp.concatenate(views), self.normalization)
        repeated = None if covariates is None else jnp.tile(covariates, (len(views), 1))

        def apply_member(state: ModelState) -> Array:
            module = compiled.build_module(state)
            module.set_attributes(
                MaskedBatchNorm, is_portable=self.is_portable, raise_if_not_found=False
            )
            outputs = compiled.apply_module(module, inputs, jnp.ones(len(inputs), bool), repeated)
            return outputs[:, : compiled.output_count].astype(jnp.float32)

        outputs = jax.lax.map(apply_member, self.states)
        outputs = outputs.reshape(-1, len(volumes), compiled.output_count)
        if compiled.is_regression:
            return outputs.mean(0)[:, :1]
        if self.compute_probabilities is not jax.nn.softmax:
            probabilities = jax.vmap(jax.vmap(self.compute_probabilities))(outputs)
            outputs = jnp.log(jnp.maximum(probabilities, 1e-12))
        return jax.nn.logsumexp(jax.nn.log_softmax(outputs), 0) - jnp.log(len(outputs))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ModelFunction:
    """A stored model as a callable pytree. The models of one method share compiled code.

    Attributes:
        compute_scores: Maps volumes and covariates to log probabilities, or to z-scores.
        target_scale: For a regression, the mean and the SD of the target.
    """

    compute_scores: Any
    target_scale: tuple[float, float] | None

    def __call__(self, volumes: VolumeBatch, covariates: Covariates = None) -> Scores:
        """Map preprocessed volumes and encoded covariates to log probabilities, or to targets."""
        scores = self.compute_scores(volumes, covariates)
        if self.target_scale is None:
            return scores
        return self.target_scale[0] + self.target_scale[1] * scores


def build_model_function(
    run: StoredRun, arrays: Arrays, strategy: Strategy | None, is_portable: bool = False
) -> ModelFunction:
    """Build the function that `predict_log_probabilities` computes in batches on the host.

    Args:
        run: The model's method.
        arrays: The stored model.
        strategy: The result of `resolve_strategy`.
        is_portable: Whether to avoid the kernels that are specific to the current backend.

    Returns:
        The function.
    """
    shape, scale = get_input_shape(run.reference), TargetScale.from_arrays(arrays)
    if strategy is None:
        linear = _LinearFunction.from_model(LinearModel.from_arrays(arrays), shape)
        return ModelFunction(linear, scale)
    config = run.restore_config(TrainConfig, arrays)
    compiled = get_stored_network(strategy, arrays, shape, len(run.metadata.classes), config)
    model = CnnModel.from_arrays(arrays, compiled)
    network = _NetworkFunction(
        jax.tree.map(lambda *members: np.stack(members), *model.states),
        model.normalization,
        compiled,
        strategy.compute_probabilities,
        model.averages_mirror,
        is_portable,
    )
    return ModelFunction(network, scale)
