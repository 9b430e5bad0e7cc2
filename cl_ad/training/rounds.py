"""One round of a strategy, epoch by epoch: the sample weights, and the model state to keep."""

import math
import time
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int

from brainpace.errors import NumericalError, require
from brainpace.runtime.jit import jit_top_level
from cl_ad.config import TrainConfig
from cl_ad.samples import Samples
from cl_ad.strategies import Round, Strategy
from cl_ad.training.batch_loader import BatchLoader
from cl_ad.training.epochs import (
    Supervision,
    compute_outputs,
    decode_outputs,
    map_over_samples,
    take_rows,
    train_epoch,
)
from cl_ad.training.optimizer import compute_learning_rates, get_optimizer
from cl_ad.training.steps import (
    CompiledModel,
    Hyperparameters,
    InputNormalization,
    ModelState,
    TrainingRule,
)
from cl_ad.training.transfer import list_frozen_layers

_DECAYED_HEAD_SCALE = 0.01
_compile_update = lru_cache(maxsize=32)(jit_top_level(is_small=True))


class LoadedSplit(NamedTuple):
    """The training or the validation part of a fold, ready for batches."""

    loader: BatchLoader
    samples: Samples


class RoundState(NamedTuple):
    """All that the next epoch of a round depends on. `best_state` is None if the last is kept."""

    model_state: ModelState
    optimizer_state: Any
    curriculum_state: Any
    sample_weights: Float[np.ndarray, " in_round"]
    best_state: ModelState | None
    best_loss: Any = math.inf
    stale_epoch_count: Any = 0

    def to_storage(self) -> dict[str, Any]:
        """Return the fields by storage key."""
        return {
            "weights": self.model_state.to_storage(),
            "optimiser": self.optimizer_state,
            "pace": self.curriculum_state,
            "admitted": self.sample_weights,
            "best": self.best_state and self.best_state.to_storage(),
            "best_loss": self.best_loss,
            "stale_epochs": self.stale_epoch_count,
        }

    @classmethod
    def from_storage(cls, stored: dict[str, Any]) -> "RoundState":
        """Invert `to_storage`."""
        return cls(
            ModelState.from_storage(stored["weights"]),
            stored["optimiser"],
            stored["pace"],
            stored["admitted"],
            stored["best"] and ModelState.from_storage(stored["best"]),
            stored["best_loss"],
            stored["stale_epochs"],
        )


class EpochRecord(NamedTuple):
    """What an epoch measured. Arrays have one row for each training sample, NaN if unscored.

    Attributes:
        history: The values of `HISTORY_COLUMNS`.
        losses: Shape (n,).
        sample_weights: Shape (n,).
        probabilities: Shape (n, n_classes); in regression the predicted z-scores, shape (n, 1).
        step_count: Number of gradient steps.
    """

    history: tuple[float, ...]
    losses: Float[np.ndarray, " n"]
    sample_weights: Float[np.ndarray, " n"]
    probabilities: Float[np.ndarray, "n classes"]
    step_count: int


def compute_round_lengths(strategy: Strategy, config: TrainConfig) -> list[int]:
    """Return the number of epochs in each round of `strategy` under `config`."""
    count = len(strategy.rounds)
    if config.epochs_per_round:
        return [config.epochs] * count
    require(
        config.epochs >= count,
        f"Its {count} rounds need `epochs` of at least {count}; got {config.epochs}.",
    )
    return [(config.epochs + i) // count for i in range(count)]


def select_round_indices(stage: Round, samples: Samples) -> Int[np.ndarray, " in_round"]:
    """Return the indices of the `samples` that `stage` trains on, shape (n_in_round,)."""
    mask = np.asarray(stage.include(samples))
    require(
        mask.shape == (len(samples),),
        f"Round.include returned shape {mask.shape}; expected ({len(samples)},).",
    )
    require(mask.any(), "One of its rounds would train on no scan.")
    require(
        samples.is_regression or len(np.unique(samples.labels[mask.astype(bool)])) > 1,
        "One of its rounds would train on fewer than two classes. Check `score` and `cutoff`.",
    )
    return np.flatnonzero(mask)


def has_class_weights(strategy: Strategy, config: TrainConfig) -> bool:
    """Return whether the trainer weights the classes of `strategy` under `config`."""
    is_selected = {"balanced": True, "published": strategy.published_class_weights, "none": False}
    return is_selected[config.class_weights] and not strategy.loss_balances_classes


def compute_class_weights(strategy: Strategy, samples: Samples) -> Float[np.ndarray, " classes"]:
    """Return inverse frequencies with mean 1 over `samples`, or ones, shape (n_classes,)."""
    weights = np.ones(len(samples.classes))
    if has_class_weights(strategy, samples.config) and not samples.is_regression:
        present, counts = np.unique(samples.labels, return_counts=True)
        weights[present] = counts.mean() / counts
    return weights


def build_privileged_targets(samples: Samples) -> Float[np.ndarray, "n columns"]:
    """Z-score the `config.privileged` columns over `samples`. Missing values stay NaN."""
    targets = np.empty((len(samples), len(samples.config.privileged)), np.float32)
    for index, name in enumerate(samples.config.privileged):
        values = samples.column(name)
        require(
            len(np.unique(values[np.isfinite(values)])) > 1,
            f"The `privileged` column {name!r} has fewer than two distinct values in training.",
        )
        targets[:, index] = (values - np.nanmean(values)) / np.nanstd(values)
    return targets


@jit_top_level(is_small=True)
def _derive_round_keys(key: jax.Array, round_index: Int[ArrayLike, ""]) -> tuple[jax.Array, ...]:
    """Return the keys of a round's new head and of its curriculum."""
    return tuple(jax.random.split(jax.random.fold_in(key, round_index + 1)))


def copy_to_host(state: ModelState) -> ModelState:
    """Copy `state`, whose device buffers the next step overwrites."""
    return jax.tree.map(np.array, state)


def _require_finite(losses: np.ndarray, epoch: int) -> np.ndarray:
    if not np.isfinite(losses).all():
        raise NumericalError(
            f"the loss is not finite in epoch {epoch}. Lower `learning_rate`, use "
            '`precision="float32"`, or check your own loss for log(0) and missing targets.'
        )
    return losses


class RoundTrainer:
    """Runs the epochs of one round.

    Args:
        model: The network.
        strategy: The strategy, with this round's curriculum and a resolved `augment`.
        round_index: Index into `strategy.rounds`.
        splits: The training part, and the validation part if there is one.
        normalization: The normalization of this round's inputs.
        seed: Seeds the order of samples, the augmentation and the curriculum.
    """

    def __init__(
        self,
        model: CompiledModel,
        strategy: Strategy,
        round_index: int,
        splits: tuple[LoadedSplit, LoadedSplit | None],
        normalization: InputNormalization,
        seed: int,
    ) -> None:
        self.model, self.strategy, self.round_index, self.seed = model, strategy, round_index, seed
        (self.loader, samples), self.validation = splits
        self.config, self.labels, self.curriculum = (
            samples.config,
            samples.labels,
            strategy.curriculum,
        )
        self.round_lengths = compute_round_lengths(strategy, self.config)
        self.epoch_count = self.round_lengths[round_index]
        self.paced_epochs = self.curriculum.span * self.epoch_count if self.curriculum else 0
        self.indices = select_round_indices(strategy.rounds[round_index], samples)
        self.samples = samples.take(self.indices)
        self.class_weights = compute_class_weights(strategy, self.samples)
        self.targets = strategy.build_targets(samples)
        self.privileged = build_privileged_targets(samples)
        self.normalization = self.loader.put_on_mesh(normalization)
        self.scores_in_training = bool(self.curriculum and self.curriculum.scores_in_training)
        draw_count = len(samples) if self.config.budget == "steps" else len(self.indices)
        step_count = self.epoch_count * self.loader.count_batches(draw_count)
        assert strategy.augment
        optimizer = get_optimizer(strategy, self.config, step_count)
        frozen_layers = list_frozen_layers(model.state_shapes.params, self.config.freeze)
        self.rule = TrainingRule(strategy.loss, strategy.augment, optimizer, frozen_layers)

    def init_state(self, model_state: ModelState) -> RoundState:
        """Build the state before the first epoch, from the previous round's `model_state`."""
        if self.strategy.rounds[self.round_index].new_head:
            head_key, _ = _derive_round_keys(jax.random.key(self.seed), self.round_index)
            # A schedule that has already decayed could not undo random weights of the usual size.
            scale = _DECAYED_HEAD_SCALE if self.config.schedule == "warmup_cosine" else 1
            params = jax.tree.map_with_path(
                lambda path, old, new: np.asarray(scale * new if path[0].key == "head" else old),
                model_state.params,
                self.model.init_state(head_key).params,
            )
            model_state = model_state._replace(params=params)
        curriculum_state = ()
        weights: Any = np.ones(len(self.indices))
        if self.curriculum and self._is_paced(0):
            _, curriculum_key = _derive_round_keys(jax.random.key(self.seed), self.round_index)
            curriculum_state, weights = self.curriculum.init(self.samples, curriculum_key)
        return RoundState(
            model_state,
            self.model.init_optimizer(self.rule.optimizer, model_state),
            curriculum_state,
            np.asarray(weights, np.float32),
            model_state if self.config.keeps_best else None,
        )

    def put_on_mesh(self, state: RoundState) -> RoundState:
        """Replicate the parts of `state` that gradient steps read."""
        model_state, optimizer_state = self.loader.put_on_mesh(state[:2])
        return state._replace(model_state=model_state, optimizer_state=optimizer_state)

    def _is_paced(self, epoch: int) -> bool:
        """Return whether the curriculum sets the sample weights of `epoch`."""
        if self.curriculum and not self.curriculum.ends_with_all:
            return epoch < self.epoch_count
        return epoch < min(self.paced_epochs, self.epoch_count - 1)

    def _draw_order(self, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Shuffle the epoch's samples. For equal steps, repeat them to fill the epoch."""
        pool = self.indices if self.scores_in_training else np.flatnonzero(weights)
        draw_count = len(weights) if self.config.budget == "steps" else len(pool)
        passes = [rng.permutation(pool) for _ in range(-(-draw_count // len(pool)))]
        return np.concatenate(passes)[:draw_count]

    def _compute_validation_loss(self, model_state: ModelState, epoch: int) -> float:
        """Compute the class-weighted loss on the validation scans of this round's classes."""
        if self.validation is None:
            return math.nan
        loader, samples = self.validation
        is_trained = np.isin(samples.labels, self.samples.labels) | samples.is_regression
        indices = np.flatnonzero(is_trained if is_trained.any() else ~is_trained)
        outputs = compute_outputs(self.model, model_state, loader, indices, self.normalization)
        targets = take_rows(self.strategy.build_targets(samples), indices)
        losses = _require_finite(map_over_samples(self.strategy.loss, outputs, targets), epoch)
        return float(np.average(losses, weights=self.class_weights[samples.labels[indices]]))

    def _update_curriculum(
        self, state: RoundState, losses: np.ndarray, outputs: np.ndarray, epoch: int
    ) -> RoundState:
        """Set the weights that follow `epoch`. Scoring overwrites `losses` and `outputs`."""
        if not (self.curriculum and self._is_paced(epoch + 1)):
            return state._replace(sample_weights=np.ones_like(state.sample_weights))
        indices, targets = self.indices, take_rows(self.targets, self.indices)
        if not self.scores_in_training:
            outputs[indices] = compute_outputs(
                self.model, state.model_state, self.loader, indices, self.normalization
            )
            scored = map_over_samples(self.strategy.loss, outputs[indices], targets)
            losses[indices] = _require_finite(scored, epoch)
        difficulties = losses[indices]
        if self.strategy.compute_difficulty:
            difficulties = map_over_samples(
                self.strategy.compute_difficulty, outputs[indices], targets
            )
        progress = np.float32((epoch + 1) / max(self.paced_epochs, epoch + 1))
        curriculum_state, weights = _compile_update(self.curriculum.update)(
            state.curriculum_state, difficulties, progress
        )
        return state._replace(
            curriculum_state=curriculum_state, sample_weights=np.asarray(weights, np.float32)
        )

    def _update_best_state(
        self, state: RoundState, weights: np.ndarray, validation_loss: float, epoch: int
    ) -> RoundState:
        """Track the best epoch, given the `weights` of this epoch and the `state` after it."""
        if not self.config.keeps_best:
            return state
        # Reset early stopping while the curriculum still has samples to add.
        if self.curriculum and not self.curriculum.ends_with_all:
            resets = epoch < self.paced_epochs
        else:
            resets = not (weights.all() and state.sample_weights.all())
        if not resets and validation_loss >= state.best_loss:
            return state._replace(stale_epoch_count=state.stale_epoch_count + 1)
        return state._replace(
            best_state=copy_to_host(state.model_state),
            best_loss=math.inf if resets else validation_loss,
            stale_epoch_count=0,
        )

    def run_epoch(self, state: RoundState, epoch: int) -> tuple[RoundState, EpochRecord]:
        """Train for one epoch, validate, and compute the next epoch's sample weights.

        Args:
            state: The state before the epoch, on the mesh.
            epoch: Index of the epoch within the round.

        Returns:
            The state after the epoch, and what the epoch measured.

        Raises:
            NumericalError: If a loss is not finite, or the curriculum's weights are invalid.
        """
        start_time, config = time.perf_counter(), self.config
        weights = np.zeros(len(self.labels), np.float32)
        weights[self.indices] = state.sample_weights
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise NumericalError(
                f"the curriculum's weights for epoch {epoch} are all zero, negative or NaN. "
                "It must include at least one scan."
            )
        rng = np.random.default_rng([self.seed, self.round_index, epoch])
        order, class_weights = self._draw_order(weights, rng), self.class_weights[self.labels]
        step_count = self.loader.count_batches(len(order))
        rates = compute_learning_rates(
            config, self.round_lengths, self.round_index, epoch, step_count
        )
        (model_state, optimizer_state), losses, outputs = train_epoch(
            self.model,
            self.rule,
            (state.model_state, state.optimizer_state),
            self.loader,
            order,
            Supervision(self.targets, self.privileged, np.float32(weights * class_weights)),
            self.normalization,
            rng.integers(2**32, size=2, dtype=np.uint32),
            Hyperparameters(rates, config.weight_decay, config.privileged_weight),
        )
        _require_finite(losses[order], epoch)
        train_loss = np.average(losses[order], weights=(class_weights * (weights > 0))[order])
        validation_loss = self._compute_validation_loss(model_state, epoch)
        state = state._replace(model_state=model_state, optimizer_state=optimizer_state)
        state = self._update_curriculum(state, losses, outputs, epoch)
        state = self._update_best_state(state, weights[self.indices], validation_loss, epoch)
        probabilities = decode_outputs(self.strategy, outputs, self.model.is_regression)
        selected_count = int(np.count_nonzero(weights))
        history = (self.round_index, epoch, selected_count, train_loss, validation_loss)
        seconds = time.perf_counter() - start_time
        return state, EpochRecord((*history, seconds), losses, weights, probabilities, step_count)
