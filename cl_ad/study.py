"""The CNN study as the cross-validation loop sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from brainpace.data.cohort import Cohort
from brainpace.data.labels import Labels, compute_strata
from brainpace.errors import InputError, require
from brainpace.evaluation.cross_validation import FitResult, TrainingCallback, TrainingSplit
from brainpace.evaluation.probabilities import Probabilities
from brainpace.evaluation.splits import Indices
from brainpace.execution import plugins
from brainpace.io.files import Arrays
from brainpace.io.tables import Table
from cl_ad.config import TrainConfig
from cl_ad.data.covariates import CovariateEncoding
from cl_ad.data.volumes import Volumes, VolumeSubset
from cl_ad.nn.convnet import Shape
from cl_ad.regression import TargetScale, adapt_to_regression, find_regression_strategy
from cl_ad.samples import Samples
from cl_ad.strategies import Strategy, get_builtin_strategy
from cl_ad.training import fit
from cl_ad.training.checks import check_strategy
from cl_ad.training.linear_baseline import DatasetSplit, LinearModel, fit_linear_model
from cl_ad.training.model import CnnModel
from cl_ad.training.steps import CompiledModel, get_compiled_model, get_training_model
from cl_ad.training.transfer import check_source_state, select_source_state
from cl_ad.transfer import TransferSource

_STRATUM_NAMES = ("stratum 0", "stratum 1", "stratum 2")


def find_strategy(name: str, config: TrainConfig) -> Strategy | None:
    """Resolve the name of a method.

    Args:
        name: A built-in method, or the user's "module:name".
        config: The settings of the study.

    Returns:
        The strategy, or None for "linear".
    """
    if ":" not in name:
        return get_builtin_strategy(name, config)
    plugin = plugins.load_plugin(name)
    strategy = plugin(config) if callable(plugin) else plugin
    require(
        isinstance(strategy, Strategy),
        f"{name} must be a cl_ad.Strategy, or a function from a TrainConfig to one.",
    )
    return strategy


def resolve_method(
    method: Strategy | str, config: TrainConfig, is_regression: bool
) -> Strategy | None:
    """Return the strategy that trains `method` for the task; None for the linear model."""
    if isinstance(method, str):
        variant = find_regression_strategy(method, config) if is_regression else None
        strategy = variant or find_strategy(method, config)
    else:
        strategy = method
    return adapt_to_regression(strategy) if strategy and is_regression else strategy


def get_stored_network(
    strategy: Strategy, model: Arrays, shape: Shape, class_count: int, config: TrainConfig
) -> CompiledModel:
    """Return the network of a stored model.

    Args:
        strategy: The model's strategy.
        model: The model in its storage form.
        shape: Shape (D, H, W) or (C, D, H, W) of a volume.
        class_count: Number of classes. It is ignored for a regression model.
        config: The settings that the model was trained with.

    Returns:
        The network, with the model's covariates.
    """
    encoding = CovariateEncoding.from_arrays(model)
    output_count = 1 if TargetScale.from_arrays(model) else class_count
    covariate_count = encoding.feature_count if encoding else 0
    return get_compiled_model(strategy.network, shape, output_count, config, covariate_count)


def predict_log_probabilities(
    strategy: Strategy | None,
    model: Arrays,
    volumes: Volumes,
    class_count: int,
    config: TrainConfig,
    table: Table | None = None,
    covariates: Float[np.ndarray, "n features"] | None = None,
) -> Float[np.ndarray, "n outputs"]:
    """Apply a stored model.

    Args:
        strategy: The model's strategy, or None for the linear model.
        model: The model in its storage form.
        volumes: The scans, shape (n, D, H, W) or (n, C, D, H, W).
        class_count: Number of classes. It is ignored for a regression model.
        config: The settings that the model was trained with.
        table: One row for each scan, if the model has covariates.
        covariates: In place of `table`, its encoding, shape (n, n_features).

    Returns:
        Log probabilities, shape (n, class_count). A regression model gives values in the unit of
        its target, shape (n, 1).

    Raises:
        InputError: If the model's covariates are not given.
    """
    if (encoding := CovariateEncoding.from_arrays(model)) and covariates is None:
        covariates = encoding.encode(table)
        require(
            len(covariates) == volumes.shape[0],
            f"`table` has {len(covariates)} rows; expected {volumes.shape[0]}, one for each scan.",
        )
    if strategy is None:
        scores = LinearModel.from_arrays(model).predict_log_probabilities(volumes, covariates)
    else:
        compiled = get_stored_network(strategy, model, volumes.shape[1:], class_count, config)
        scores = CnnModel.from_arrays(model, compiled).predict_log_probabilities(
            compiled, strategy, volumes, config.batch_size, covariates
        )
    scale = TargetScale.from_arrays(model)
    return scale.mean + scale.sd * scores if scale else scores


def predict_outputs(
    strategy: Strategy | None,
    model: Arrays,
    volumes: Volumes,
    class_count: int,
    config: TrainConfig,
    table: Table | None = None,
    covariates: Float[np.ndarray, "n features"] | None = None,
) -> Float[np.ndarray, "n outputs"]:
    """Call `predict_log_probabilities`, and return probabilities, or a regression's values."""
    scores = predict_log_probabilities(
        strategy, model, volumes, class_count, config, table, covariates
    )
    return scores if TargetScale.from_arrays(model) else np.exp(scores)


@dataclass(frozen=True, eq=False)
class CnnStudy:
    """Implements `Study` for volumes.

    Attributes:
        volumes: The cohort's scans, shape (n, D, H, W) or (n, C, D, H, W).
        cohort: Their labels, participants and table.
        named_methods: Each method's strategy, or the name that `find_strategy` resolves.
        config: The settings of the study.
        roi: The mask for rounds with `roi_only`, shape (D, H, W).
        source: The models of `config.init_from`.
    """

    volumes: Volumes
    cohort: Cohort
    named_methods: Mapping[str, Strategy | str]
    config: TrainConfig
    roi: Float[np.ndarray, "D H W"] | None = None
    source: TransferSource | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Omit the resolved strategies, which a worker process resolves again by name."""
        return {name: value for name, value in vars(self).items() if name != "strategies"}

    @property
    def methods(self) -> Sequence[str]:
        """The names of the methods."""
        return list(self.named_methods)

    @property
    def validation_parts(self) -> int:
        """One part in this many of the training participants is for validation; 0 for none."""
        return self.config.validation_parts

    @cached_property
    def strategies(self) -> dict[str, Strategy | None]:
        """The strategy of each method; None for the linear model."""
        return {
            name: resolve_method(value, self.config, self.cohort.is_regression)
            for name, value in self.named_methods.items()
        }

    def _build_samples(self, indices: Indices, labels: Labels) -> Samples:
        cohort = self.cohort
        return Samples(
            compute_strata(labels, len(_STRATUM_NAMES)),
            cohort.classes or _STRATUM_NAMES,
            cohort.table.take(indices),
            self.config,
            cohort.positive,
            cohort.participant_indices[indices],
            cohort.group_indices[indices],
        )

    def describe_hard_scans(self) -> str:
        """Return a sentence that counts the scans that `Samples.hard` selects."""
        samples = self._build_samples(np.arange(len(self.cohort)), self.cohort.labels)
        score = self.config.score
        try:
            is_hard = samples.hard()
        except InputError as error:
            raise InputError(f"mmse and spcl1 use `score`, and cannot apply. {error}") from error
        missing_count = (is_hard & np.isnan(samples.column(score))).sum()
        return (
            f"Hard scans: {is_hard.sum() - missing_count} at odds with {score}, "
            f"{missing_count} without it."
        )

    def _prepare_fold(
        self, training: TrainingSplit
    ) -> tuple[DatasetSplit, DatasetSplit | None, Arrays]:
        """Return the training part, any validation part, and the encodings fitted to the first."""
        scale = TargetScale.fit(training.labels) if self.cohort.is_regression else None
        table, names = self.cohort.table.take(training.indices), self.config.covariates
        encoding = CovariateEncoding.fit(table, names) if names else None

        def select_split(indices: Indices, labels: Labels) -> DatasetSplit:
            samples = self._build_samples(indices, labels)
            if scale:
                targets = ((labels - scale.mean) / scale.sd).astype(np.float32)
                samples = replace(samples, targets=targets)
            if encoding:
                samples = replace(samples, covariates=encoding.encode(samples.table))
            return DatasetSplit(VolumeSubset(self.volumes, indices), samples)

        validation = None
        if len(training.validation_indices):
            validation = select_split(training.validation_indices, training.validation_labels)
        arrays = (scale.to_arrays() if scale else {}) | (encoding.to_arrays() if encoding else {})
        return select_split(training.indices, training.labels), validation, arrays

    def _check_covariates(self, encoding: CovariateEncoding) -> None:
        """Refuse a cell that would fail after training, and a column that restates the label."""
        encoding.encode(self.cohort.table)
        for column in encoding.columns:
            features = column.encode(self.cohort.table)
            codes = features @ np.arange(1, features.shape[1] + 1)
            require(
                column.name != self.cohort.label_column and not self.cohort.is_label_copy(codes),
                f"The `covariates` column {column.name!r} restates the label. Remove it.",
            )

    def _check_source(self, strategy: Strategy, samples: Samples, training: TrainingSplit) -> None:
        assert self.source
        model = self.source.select_model(training)
        require(
            model.config.standardize == self.config.standardize,
            f"`standardize` must be {model.config.standardize}, as in `init_from`.",
        )
        shapes = select_source_state(model.shapes, self.source.keeps_head(model, self.config))
        network = get_training_model(strategy.network, self.volumes.shape[1:], samples)
        check_source_state(network.state_shapes.to_storage(), shapes)
        require(
            "head" not in self.config.freeze or self.source.keeps_head(model, self.config),
            "`freeze` names the head, which is new: `init_from` predicts something else.",
        )

    def check(self, method: str, training: TrainingSplit) -> None:
        """Raise `InputError` if `method` cannot be applied to `training`."""
        (_, samples), _, encodings = self._prepare_fold(training)
        if encoding := CovariateEncoding.from_arrays(encodings):
            self._check_covariates(encoding)
        if (strategy := self.strategies[method]) is None:
            return
        try:
            check_strategy(strategy, samples, self.volumes.shape[1:], self.roi is not None)
            if self.source:
                self._check_source(strategy, samples, training)
        except InputError as error:
            raise InputError(f"The method {method} cannot apply. {error}") from error

    def fit(self, method: str, training: TrainingSplit, callback: TrainingCallback) -> FitResult:
        """Train `method` on `training`, with checkpoints through `callback`."""
        train, validation, arrays = self._prepare_fold(training)
        choices: dict[str, float] = {}
        if (strategy := self.strategies[method]) is None:
            result = fit_linear_model(train, validation, training.seed)
        else:
            states = []
            if self.source:
                source = self.source.select_model(training)
                states = self.source.load_states(source, self.config)
                arrays |= source.seen.to_arrays()
                choices = {"source_repeat": source.job.repeat, "source_fold": source.job.fold}
            result = fit.train_network(
                strategy, train, validation, self.roi, training.seed, callback, states
            )
        return result._replace(model=result.model | arrays, choices=result.choices | choices)

    def predict_log_probabilities(
        self, method: str, model: Arrays, volumes: Volumes
    ) -> Float[np.ndarray, "n outputs"]:
        """Apply a stored `model` of `method` to `volumes`, with covariates at the training mean."""
        encoding, covariates = CovariateEncoding.from_arrays(model), None
        if encoding:
            covariates = np.zeros((volumes.shape[0], encoding.feature_count), np.float32)
        strategy, class_count = self.strategies[method], len(self.cohort.classes)
        return predict_log_probabilities(
            strategy, model, volumes, class_count, self.config, covariates=covariates
        )

    def predict(self, method: str, model: Arrays, indices: Indices) -> Probabilities:
        """Return the probabilities or the values of the scans at `indices`, shape (n, outputs)."""
        volumes, table = VolumeSubset(self.volumes, indices), self.cohort.table.take(indices)
        strategy, class_count = self.strategies[method], len(self.cohort.classes)
        return predict_outputs(strategy, model, volumes, class_count, self.config, table)
