"""The compiled part of training: gradient steps and inference for one network."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax
from jaxtyping import ArrayLike, Bool, Float, Int

from brainpace.runtime.jit import jit_top_level
from brainpace.runtime.pytrees import is_prng_key
from cl_ad.config import TrainConfig
from cl_ad.losses import Loss
from cl_ad.nn.architectures import NETWORKS
from cl_ad.nn.convnet import Network, Shape
from cl_ad.nn.sharding import replicate
from cl_ad.samples import Samples
from cl_ad.training.transfer import COVARIATE_LAYER, is_in_layers, map_frozen_leaves

# Running statistics are the mean over the epoch's steps, so they never lag by more than an
# epoch. In a long epoch, the newest step has at least this weight.
_MIN_STATISTICS_WEIGHT = 0.1
# Adam moves a weight by about the learning rate in each step. Without this factor, a covariate's
# coefficient could not reach 1 in a short run.
_COVARIATE_SCALE = 10.0
_ARCHITECTURE_FIELDS = (
    "widths", "center_filters", "readout", "dense", "dropout", "precision", "privileged",
)  # fmt: skip


class ModelState(NamedTuple):
    """The trainable parameters of a network, and its batch statistics."""

    params: Any
    statistics: Any

    def to_storage(self) -> dict[str, Any]:
        """Return the fields, in order, by storage key."""
        return {"params": self.params, "statistics": self.statistics}

    @classmethod
    def from_storage(cls, stored: dict[str, Any]) -> "ModelState":
        """Invert `to_storage`."""
        return cls(stored["params"], stored["statistics"])


class InputNormalization(NamedTuple):
    """The network's input is (volume - center) * scale. None stands for the identity."""

    center: Float[ArrayLike, "*shape"] | None = None
    scale: Float[ArrayLike, "*shape"] | None = None


class Batches(NamedTuple):
    """The inputs of consecutive steps. Each array has the leading axes (steps, batch).

    Attributes:
        volumes: The scans, with trailing axes (D, H, W) or (C, D, H, W).
        targets: A pytree of the loss's targets.
        privileged: Z-scored auxiliary targets, NaN where missing, with a trailing axis of columns.
        weights: The weight of each sample's loss.
        valid_mask: False for padding, which changes neither gradients nor statistics.
        covariates: The encoded covariates, with a trailing axis of features, or None.
    """

    volumes: Any
    targets: Any
    privileged: Any
    weights: Any
    valid_mask: Any
    covariates: Any = None


class TrainingRule(NamedTuple):
    """The functions of a gradient step, and its frozen layers. A new value is compiled again."""

    loss: Loss
    augment: Callable[[Array, Array], Array]
    optimizer: optax.GradientTransformationExtraArgs
    frozen_layers: tuple[str, ...] = ()


class Hyperparameters(NamedTuple):
    """The traced scalars of consecutive steps. A new value is not compiled again."""

    learning_rates: Float[ArrayLike, " steps"]
    weight_decay: Float[ArrayLike, ""]
    privileged_weight: Float[ArrayLike, ""]


def _fold_over_steps(
    apply_step: Callable, start: Any, valid_mask: Bool[Array, "steps batch"]
) -> Any:
    """Fold `apply_step` over the leading batches that are not all padding."""
    if len(valid_mask) == 1:
        end = apply_step(jnp.int32(0), start)
    else:
        end = lax.fori_loop(0, valid_mask.any(1).sum(), apply_step, start)
    return replicate(end)  # So that every host can read all of it.


@dataclass(frozen=True)
class CompiledModel:
    """A network's pure functions. Equal instances share compiled code.

    Attributes:
        network: Builds the module.
        shape: Shape (D, H, W) or (C, D, H, W) of a volume.
        class_count: Number of classes, or 1 for regression. The module has one more output for
            each privileged column.
        config: The settings that `network` receives.
        covariate_count: Number of encoded covariates.
    """

    network: Network
    shape: Shape
    class_count: int
    config: TrainConfig
    covariate_count: int = 0

    @property
    def is_regression(self) -> bool:
        """Whether the network predicts one continuous value."""
        return self.class_count == 1

    def _create_module(self, key: ArrayLike) -> nnx.Module:
        output_count = self.class_count + len(self.config.privileged)
        module = self.network(self.shape, output_count, self.config, nnx.Rngs(jnp.asarray(key)))
        module.set_attributes(nnx.BatchNorm, momentum=0.0, raise_if_not_found=False)
        if self.covariate_count:
            shape = self.covariate_count, self.output_count + len(self.config.privileged)
            setattr(module, COVARIATE_LAYER, nnx.Param(jnp.zeros(shape)))
        return module

    @staticmethod
    def apply_module(
        module: Any,
        inputs: Float[Array, "batch *shape"],
        mask: Bool[ArrayLike, " batch"],
        covariates: Float[ArrayLike, "batch features"] | None,
    ) -> Float[Array, "batch outputs"]:
        """Compute the outputs of `module`, plus a linear function of any `covariates`."""
        outputs = module(inputs, mask)
        if covariates is None:
            return outputs
        return outputs + _COVARIATE_SCALE * (covariates @ getattr(module, COVARIATE_LAYER)[...])

    @cached_property
    def _graphs(self) -> tuple[dict[bool, Any], Any]:
        module = nnx.eval_shape(lambda: self._create_module(jax.random.key(0)))
        graphs: dict[bool, Any] = {}
        for is_training, set_mode in ((True, module.train), (False, module.eval)):
            set_mode()
            graphs[is_training], streams, *_ = nnx.split(module, nnx.RngState, ...)
        return graphs, streams

    def build_module(self, state: ModelState, key: Array | None = None) -> Any:
        """Build the Flax module that holds `state`: in training mode only if `key` is given."""
        graphs, streams = self._graphs
        leaves, tree = jax.tree.flatten(streams)
        root = jax.random.key(0) if key is None else key
        seeded = [
            jax.random.fold_in(root, i) if is_prng_key(leaf) else jnp.zeros(leaf.shape, leaf.dtype)
            for i, leaf in enumerate(leaves)
        ]
        return nnx.merge(
            graphs[key is not None], *state, jax.tree.unflatten(tree, seeded), copy=True
        )

    @staticmethod
    def _extract_state(module: nnx.Module) -> ModelState:
        states: Any = nnx.state(module, nnx.Param, nnx.RngState, ...)
        return ModelState(states[0], states[2])

    @cached_property
    def state_shapes(self) -> ModelState:
        """The shape and type of each leaf of the state."""
        return jax.eval_shape(lambda: self._extract_state(self._create_module(jax.random.key(0))))

    def _split_outputs(self, outputs: Array) -> tuple[Array, Array]:
        """Separate the strategy's outputs from the auxiliary ones, in float32."""
        outputs, count = outputs.astype(jnp.float32), outputs.shape[1] - len(self.config.privileged)
        return outputs[:, :count], outputs[:, count:]

    @cached_property
    def output_count(self) -> int:
        """The number of outputs that the strategy's functions receive."""
        if self.covariate_count:
            return replace(self, covariate_count=0).output_count
        volumes = jax.ShapeDtypeStruct((2, *self.shape), jnp.float32)
        outputs = jax.eval_shape(
            lambda state, batch: self.build_module(state)(batch, jnp.ones(2, bool)),
            self.state_shapes,
            volumes,
        )
        return outputs.shape[-1] - len(self.config.privileged)

    @jit_top_level(static_argnums=0)
    def init_state(self, key: Array) -> ModelState:
        """Sample the initial state from `key`."""
        return self._extract_state(self._create_module(key))

    @jit_top_level(static_argnums=(0, 1))
    def init_optimizer(self, optimizer: optax.GradientTransformation, state: ModelState) -> Any:
        """Build the initial state of `optimizer` for the parameters in `state`."""
        return optimizer.init(state.params)

    def normalize_inputs(
        self, volumes: Float[ArrayLike, "batch *shape"], normalization: InputNormalization
    ) -> Float[Array, "batch *shape"]:
        """Apply `normalization` to `volumes`, and on an accelerator `config.precision`."""
        inputs = jnp.asarray(volumes, jnp.float32)
        inputs = inputs if normalization.center is None else inputs - normalization.center
        inputs = inputs if normalization.scale is None else inputs * normalization.scale
        # The CPU kernels compute in float32, so bfloat16 would only add conversions.
        return inputs if jax.default_backend() == "cpu" else inputs.astype(self.config.precision)

    def compute_gradients(
        self,
        rule: TrainingRule,
        state: ModelState,
        batch: Batches,
        normalization: InputNormalization,
        key: Array,
        privileged_weight: ArrayLike,
    ) -> tuple[tuple[Array, tuple[Any, Array, Array]], Any]:
        """Differentiate the weighted mean loss of one batch.

        Args:
            rule: Supplies the loss and the augmentation.
            state: The parameters to differentiate at.
            batch: One step's inputs, without the leading axis of steps.
            normalization: Applied after the augmentation.
            key: Seeds the augmentation and dropout.
            privileged_weight: Weight of the auxiliary mean squared error.

        Returns:
            ((objective, (batch statistics, per-sample losses, outputs)), gradients).
        """
        mask = batch.valid_mask
        network_key, augment_key = jax.random.split(key)
        keys = jax.vmap(partial(jax.random.fold_in, augment_key))(jnp.arange(len(mask)))
        # The channels of a scan share a key, so that they stay aligned.
        augment = jax.vmap(rule.augment, (None, 0)) if len(self.shape) == 4 else rule.augment
        augmented = jax.vmap(augment)(keys, batch.volumes.astype(jnp.float32))
        inputs = self.normalize_inputs(augmented, normalization)

        def compute_objective(params: Any) -> tuple[Array, tuple[Any, Array, Array]]:
            params = map_frozen_leaves(rule.frozen_layers, lax.stop_gradient, params, params)
            module = self.build_module(state._replace(params=params), network_key)
            for path, layer in nnx.iter_modules(module):
                if is_in_layers(path, rule.frozen_layers):
                    layer.eval()
            outputs, auxiliary = self._split_outputs(
                jnp.where(
                    mask[:, None], self.apply_module(module, inputs, mask, batch.covariates), 0
                )
            )
            losses = jax.vmap(rule.loss)(outputs, batch.targets)
            total = jnp.where(mask, batch.weights * losses, 0).sum()
            if self.config.privileged:
                is_known = mask[:, None] & ~jnp.isnan(batch.privileged)
                errors = jnp.where(is_known, auxiliary - batch.privileged, 0)
                total += privileged_weight * jnp.square(errors).mean(1).sum()
            return total / mask.sum(), (self._extract_state(module).statistics, losses, outputs)

        return jax.value_and_grad(compute_objective, has_aux=True)(state.params)

    @jit_top_level(static_argnums=(0, 1), donate_argnums=2)
    def run_steps(
        self,
        rule: TrainingRule,
        states: tuple[ModelState, Any],
        batches: Batches,
        normalization: InputNormalization,
        key: Array,
        hyperparameters: Hyperparameters,
        first_step: Int[ArrayLike, ""],
    ) -> tuple[tuple[ModelState, Any], Array, Array]:
        """Take one gradient step for each leading batch that is not all padding.

        Args:
            rule: The loss, the augmentation and the optimizer.
            states: The model's and the optimizer's state. Their buffers are donated.
            batches: The inputs.
            normalization: Applied after the augmentation.
            key: The epoch's PRNG key.
            hyperparameters: The traced settings.
            first_step: Index within the epoch of the first of `batches`.

        Returns:
            The new states; the losses, shape (steps, batch); and the outputs before each step's
            update, shape (steps, batch, n_outputs).
        """

        def apply_step(i: Array, carry: tuple) -> tuple:
            (state, optimizer_state), all_losses, all_outputs = carry
            (objective, (statistics, losses, outputs)), gradients = self.compute_gradients(
                rule,
                state,
                jax.tree.map(lambda array: array[i], batches),
                normalization,
                jax.random.fold_in(key, first_step + i),
                hyperparameters.privileged_weight,
            )
            updates, optimizer_state = rule.optimizer.update(
                gradients,
                optimizer_state,
                state.params,
                learning_rate=jnp.asarray(hyperparameters.learning_rates)[i],
                weight_decay=hyperparameters.weight_decay,
                value=objective,
            )
            weight = jnp.maximum(1 / (first_step + i + 1), _MIN_STATISTICS_WEIGHT)
            updated = (
                optax.apply_updates(state.params, updates),
                optax.incremental_update(statistics, state.statistics, weight),
            )
            # Weight decay and rounding would change a frozen layer, although it has no gradient.
            restore_frozen = partial(map_frozen_leaves, rule.frozen_layers, jnp.asarray)
            state = ModelState(*map(restore_frozen, state, updated))
            all_losses, all_outputs = all_losses.at[i].set(losses), all_outputs.at[i].set(outputs)
            return (state, optimizer_state), all_losses, all_outputs

        shape = batches.valid_mask.shape
        start = states, jnp.zeros(shape), jnp.zeros((*shape, self.output_count))
        return _fold_over_steps(apply_step, start, batches.valid_mask)

    @jit_top_level(static_argnums=0)
    def run_inference(
        self,
        state: ModelState,
        volumes: Float[Array, "steps batch *shape"],
        valid_mask: Bool[Array, "steps batch"],
        normalization: InputNormalization,
        is_mirrored: Bool[ArrayLike, ""],
        covariates: Float[Array, "steps batch features"] | None = None,
    ) -> Float[Array, "steps batch outputs"]:
        """Compute outputs in inference mode.

        Args:
            state: The network's state.
            volumes: The scans, shape (steps, batch, D, H, W).
            valid_mask: False for padding, shape (steps, batch).
            normalization: Applied after any mirroring.
            is_mirrored: Whether to swap left and right.
            covariates: The encoded covariates, shape (steps, batch, n_features), or None.

        Returns:
            The outputs without the auxiliary ones, shape (steps, batch, n_outputs).
        """

        def apply_step(i: Array, all_outputs: Array) -> Array:
            batch = jnp.where(is_mirrored, jnp.flip(volumes[i], -1), volumes[i])
            inputs = self.normalize_inputs(batch, normalization)
            rows = None if covariates is None else covariates[i]
            outputs = self.apply_module(self.build_module(state), inputs, valid_mask[i], rows)
            return all_outputs.at[i].set(self._split_outputs(outputs)[0])

        start = jnp.zeros((*valid_mask.shape, self.output_count))
        return _fold_over_steps(apply_step, start, valid_mask)


_get_cached_model = lru_cache(maxsize=16)(CompiledModel)


def get_compiled_model(
    network: Network | None,
    shape: Shape,
    class_count: int,
    config: TrainConfig,
    covariate_count: int = 0,
) -> CompiledModel:
    """Return the shared `CompiledModel` of a network.

    Args:
        network: Builds the module, or None for `config.network`.
        shape: Shape (D, H, W) or (C, D, H, W) of a volume.
        class_count: Number of classes, or 1 for regression.
        config: The settings of the study.
        covariate_count: Number of encoded covariates.

    Returns:
        The same object for equal arguments. A built-in network ignores the training settings.
    """
    network = network or NETWORKS[config.network]
    if network in NETWORKS.values():
        config = TrainConfig(**{name: getattr(config, name) for name in _ARCHITECTURE_FIELDS})
    return _get_cached_model(network, tuple(shape), class_count, config, covariate_count)


def get_training_model(network: Network | None, shape: Shape, samples: Samples) -> CompiledModel:
    """Return the `CompiledModel` of `network` for volumes of `shape` and training `samples`."""
    covariate_count = 0 if samples.covariates is None else samples.covariates.shape[1]
    return get_compiled_model(network, shape, samples.output_count, samples.config, covariate_count)
