"""Trains the networks of one job: its rounds, its ensemble, and any teacher or pace reference."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from brainpace.errors import NumericalError
from brainpace.evaluation.cross_validation import FitResult, TrainingCallback
from brainpace.evaluation.metrics import compute_nan_mean
from brainpace.evaluation.results import HISTORY_COLUMNS
from brainpace.io.console import show_progress
from brainpace.io.files import Arrays
from brainpace.runtime.pytrees import flatten_pytree, unflatten_pytree
from cl_ad.curricula import build_random_curriculum
from cl_ad.data.volumes import VolumeSubset, fit_standardization
from cl_ad.nn.architectures import NETWORKS
from cl_ad.strategies import Round, Strategy
from cl_ad.training.augmentation import Augmentation
from cl_ad.training.batch_loader import BatchLoader
from cl_ad.training.checks import raise_if_collapsed
from cl_ad.training.epochs import precompile_inference
from cl_ad.training.laterality import is_lateralized
from cl_ad.training.linear_baseline import DatasetSplit
from cl_ad.training.model import CnnModel
from cl_ad.training.optimizer import scale_dense_kernels
from cl_ad.training.rounds import (
    EpochRecord,
    LoadedSplit,
    RoundState,
    RoundTrainer,
    compute_round_lengths,
    copy_to_host,
    has_class_weights,
)
from cl_ad.training.steps import CompiledModel, InputNormalization, ModelState, get_training_model
from cl_ad.training.transfer import copy_source_state

_TEACHER_FOLD_COUNT = 3
_MAX_RESTART_COUNT = 2


@dataclass
class _TrainingRecord:
    """What a network's finished epochs measured. The lists have one entry for each epoch."""

    history: list[np.ndarray]
    losses: list[np.ndarray]
    sample_weights: list[np.ndarray]
    probability_sums: Float[np.ndarray, "n classes"]
    step_count: int

    def append(self, epoch: EpochRecord) -> None:
        self.history.append(np.array(epoch.history))
        self.losses.append(epoch.losses)
        self.sample_weights.append(epoch.sample_weights)
        self.probability_sums = self.probability_sums + np.nan_to_num(epoch.probabilities)
        self.step_count += epoch.step_count

    def to_arrays(self) -> Arrays:
        return {
            "history": np.array(self.history),
            "losses": np.array(self.losses),
            "weights": np.array(self.sample_weights),
            "probability_sums": self.probability_sums,
            "steps": np.array(self.step_count),
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays, split: LoadedSplit) -> "_TrainingRecord":
        """Restore a record, or start one. Format-1 checkpoints lack the last two fields."""
        history, losses, weights = (
            list(arrays.get(k, ())) for k in ("history", "losses", "weights")
        )
        zeros = np.zeros((len(split.samples), split.samples.output_count))
        step_count = sum(split.loader.count_batches(int(np.count_nonzero(w))) for w in weights)
        sums = arrays.get("probability_sums", zeros)
        return cls(history, losses, weights, sums, int(arrays.get("steps", step_count)))

    def get_column(self, name: str) -> np.ndarray:
        values = np.array(self.history)[:, HISTORY_COLUMNS.index(name)]
        return values.astype(int) if name in ("round", "epoch", "n_selected") else values

    def compute_mean_probabilities(self) -> Float[np.ndarray, "n classes"]:
        """Average over the epochs that scored each sample; NaN if there was none."""
        totals = self.probability_sums.sum(1, keepdims=True)
        return self.probability_sums / np.where(totals > 0, totals, np.nan)


class _TrainedNetwork(NamedTuple):
    state: ModelState
    normalization: InputNormalization
    record: _TrainingRecord
    kept_step: int


def _load_split(split: DatasetSplit) -> LoadedSplit:
    volumes, samples = split
    return LoadedSplit(BatchLoader(volumes, samples.config.batch_size, samples.covariates), samples)


@dataclass
class _JobTrainer:
    """Trains the networks of one job, which share one checkpoint under different key prefixes.

    A network that had finished before an interruption is restored without a gradient step.
    """

    model: CompiledModel
    roi: Float[np.ndarray, "D H W"] | None
    averages_mirror: bool
    callback: TrainingCallback
    checkpoint: Arrays = field(default_factory=dict)
    teacher_step_count: int = 0
    restart_count: int = 0

    def _update_checkpoint(self, prefix: str, state: RoundState, record: _TrainingRecord) -> None:
        stored = record.to_arrays() | {"state": state.to_storage()}
        self.checkpoint = self.checkpoint | flatten_pytree(stored, prefix)

    def _finish_epoch(self, prefix: str, state: RoundState, record: _TrainingRecord) -> None:
        if not prefix:
            scalars = zip(HISTORY_COLUMNS[2:], record.history[-1][2:], strict=True)
            self.callback.log(len(record.history) - 1, {k: v for k, v in scalars if np.isfinite(v)})
        if self.callback.is_save_due():
            self._update_checkpoint(prefix, state, record)
            self.callback.save(self.checkpoint)

    def train_rounds(
        self,
        strategy: Strategy,
        splits: tuple[LoadedSplit, LoadedSplit | None],
        seed: int,
        prefix: str,
        source: Arrays | None = None,
    ) -> _TrainedNetwork:
        """Train one network: from its last checkpoint under `prefix`, or from any `source`."""
        train, config = splits[0], splits[0].samples.config
        reference, pace = strategy.pace_reference, None
        if reference:
            reference = replace(reference, augment=reference.augment or strategy.augment)
            pace = self.train_rounds(reference, splits, seed, f"{prefix}reference.", source).record
        center, scale = (
            fit_standardization(train.loader.volumes) if config.standardize else (None, None)
        )
        precompile_inference(self.model, train.loader, InputNormalization(center, scale))
        saved = {
            k.removeprefix(prefix): v for k, v in self.checkpoint.items() if k.startswith(prefix)
        }
        record = _TrainingRecord.from_arrays(saved, train)
        last_round, last_epoch = map(int, record.history[-1][:2]) if record.history else (0, -1)
        model_state = copy_to_host(self.model.init_state(jax.random.key(seed)))
        if config.scale_dense_updates:
            model_state = model_state._replace(params=scale_dense_kernels(model_state.params))
        if source is not None:
            model_state = ModelState.from_storage(
                copy_source_state(model_state.to_storage(), source)
            )
        with show_progress(
            "Epochs", sum(compute_round_lengths(strategy, config))
        ) as update_progress:
            for round_index in range(last_round, len(strategy.rounds)):
                normalization = InputNormalization(center, scale)
                if strategy.rounds[round_index].roi_only and self.roi is not None:
                    masked_scale = self.roi if scale is None else self.roi * scale
                    normalization = InputNormalization(center, masked_scale)
                if reference and pace:
                    counts = pace.get_column("n_selected")[pace.get_column("round") == round_index]
                    curriculum = build_random_curriculum(counts, reference.curriculum)
                    strategy = replace(strategy, curriculum=curriculum)
                trainer = RoundTrainer(
                    self.model, strategy, round_index, splits, normalization, seed
                )
                state, first_epoch = trainer.init_state(model_state), 0
                if round_index == last_round and last_epoch >= 0:
                    stored = unflatten_pytree(state.to_storage(), saved, "state-")
                    state, first_epoch = RoundState.from_storage(stored), last_epoch + 1
                state = trainer.put_on_mesh(state)
                for epoch in range(first_epoch, trainer.epoch_count):
                    if config.patience and state.stale_epoch_count >= config.patience:
                        break
                    state, epoch_record = trainer.run_epoch(state, epoch)
                    record.append(epoch_record)
                    self._finish_epoch(prefix, state, record)
                    update_progress(len(record.history))
                model_state = state.best_state or copy_to_host(state.model_state)
        # A checkpoint that is saved during a later network must hold this one's final state.
        self._update_checkpoint(prefix, state, record)
        kept_step = len(record.history) - 1 - int(state.stale_epoch_count)
        return _TrainedNetwork(model_state, normalization, record, kept_step)

    def train_member(
        self,
        strategy: Strategy,
        splits: tuple[LoadedSplit, LoadedSplit | None],
        seed: int,
        index: int,
        source: Arrays | None,
    ) -> _TrainedNetwork:
        """Train one member of the ensemble, and restart it from a new seed if it collapses."""
        # The published protocol has no measure against collapse, and so no restarts.
        max_restart_count = _MAX_RESTART_COUNT * splits[0].samples.config.scale_dense_updates
        attempt = 0
        while True:
            attempt_seed, prefix = seed, ""
            if index or attempt:
                attempt_seed = int(np.random.default_rng([seed, index, attempt]).integers(2**31))
                prefix = f"member{index}.attempt{attempt}."
            network = self.train_rounds(strategy, splits, attempt_seed, prefix, source)
            try:
                raise_if_collapsed(self.model, strategy, *network[:2], splits[0])
                return network
            except NumericalError:
                if attempt == max_restart_count:
                    raise
            attempt += 1
            self.restart_count += 1

    def predict_out_of_fold(
        self, strategy: Strategy, train: DatasetSplit, seed: int
    ) -> Float[np.ndarray, "n classes"]:
        """Cross-validate `strategy` within `train`, with no curriculum and half the epochs.

        The teachers start from random weights: a transfer source may have seen their test scans.
        """
        config = train.samples.config
        config = replace(config, epochs=-(-config.epochs // 2), keep="last", freeze=())
        samples = replace(train.samples, config=config)
        teacher = replace(strategy, rounds=(Round(),), curriculum=None, pace_reference=None)
        probabilities = samples.predict_out_of_fold()
        for fold, held_out in enumerate(samples.split_into_folds(_TEACHER_FOLD_COUNT, seed)):
            indices = np.flatnonzero(~held_out)
            inner = DatasetSplit(VolumeSubset(train.volumes, indices), samples.take(indices))
            splits = _load_split(inner), None
            network = self.train_rounds(teacher, splits, seed, f"teacher{fold}.")
            self.teacher_step_count += network.record.step_count
            model = CnnModel((network.state,), network.normalization, self.averages_mirror, False)
            indices = np.flatnonzero(held_out)
            volumes, covariates = (
                VolumeSubset(train.volumes, indices),
                samples.take(indices).covariates,
            )
            scores = model.predict_log_probabilities(
                self.model, teacher, volumes, config.batch_size, covariates
            )
            probabilities[held_out] = scores if samples.is_regression else np.exp(scores)
        return probabilities


def train_network(
    strategy: Strategy,
    train: DatasetSplit,
    validation: DatasetSplit | None,
    roi: Float[np.ndarray, "D H W"] | None,
    seed: int,
    callback: TrainingCallback,
    sources: Sequence[Arrays] = (),
) -> FitResult:
    """Train `config.ensemble` networks. With one seed, all strategies start from equal weights.

    Args:
        strategy: How to train.
        train: The training scans. Their samples hold the config.
        validation: The validation scans, or None.
        roi: The mask for rounds with `roi_only`, shape (D, H, W).
        seed: Seeds the initial weights and all sampling.
        callback: Stores checkpoints between epochs, and supplies one to resume from.
        sources: For transfer, the states that the members start from in turn, as `split_members`
            returns them. Layers that they lack are initialized at random.

    Returns:
        The model. The history, losses and weights are those of the first member; the margins are
        training probabilities, averaged over epochs and members, and None in regression.

    Raises:
        NumericalError: If a loss is not finite, or a network collapses in every attempt.
    """
    config = train.samples.config
    model = get_training_model(strategy.network, train.volumes.shape[1:], train.samples)
    flips = config.flip and not strategy.augment and not is_lateralized(*train)
    names = frozenset([*config.augment, *["flip"] * flips])
    strategy = replace(strategy, augment=strategy.augment or Augmentation(names))
    trainer = _JobTrainer(model, roi, flips, callback, callback.load() or {})
    teacher = cache(lambda: trainer.predict_out_of_fold(strategy, train, seed))
    splits = (
        _load_split(train._replace(samples=replace(train.samples, teacher=teacher))),
        validation and _load_split(validation),
    )
    members = [
        trainer.train_member(
            strategy, splits, seed, i, sources[i % len(sources)] if sources else None
        )
        for i in range(config.ensemble)
    ]

    _, normalization, record, kept_step = members[0]
    needs_strategy = (
        model.network is not NETWORKS[config.network]
        or strategy.compute_probabilities is not jax.nn.softmax
    )
    history = {name: record.get_column(name) for name in HISTORY_COLUMNS}
    choices = {
        "kept_step": kept_step,
        "validation_loss": float(history["validation_loss"][kept_step]),
    }
    if config.flip:
        choices["flip"] = flips
    if trainer.restart_count:
        choices["restarts"] = trainer.restart_count
    if trainer.teacher_step_count:
        choices["teacher_steps"] = trainer.teacher_step_count
    margins = np.array([member.record.compute_mean_probabilities() for member in members])
    return FitResult(
        CnnModel(tuple(m.state for m in members), normalization, flips, needs_strategy).to_arrays(),
        history,
        np.array(record.losses),
        np.array(record.sample_weights),
        choices,
        is_balanced=has_class_weights(strategy, config) or strategy.loss_balances_classes,
        margins=None if model.is_regression else compute_nan_mean(margins, 0),
        gradient_steps=sum(member.record.step_count for member in members),
    )
