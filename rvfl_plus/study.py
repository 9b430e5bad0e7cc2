"""The connectome study, as the cross-validation loop calls it."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.special import softmax

from brainpace.data.cohort import Cohort
from brainpace.errors import require
from brainpace.evaluation.cross_validation import FitResult, TrainingCallback, TrainingSplit
from brainpace.io.files import Arrays, compute_hash
from rvfl_plus.config import PipelineConfig
from rvfl_plus.data.features import Block, FeatureBlock, gather_features
from rvfl_plus.data.loading import parse_numeric_columns
from rvfl_plus.pipeline.fold_features import Layout, TrainingData
from rvfl_plus.pipeline.fold_trainer import FoldTrainer
from rvfl_plus.pipeline.methods import find_method
from rvfl_plus.pipeline.model import PipelineModel, compute_model_logits
from rvfl_plus.pipeline.views import Scans, View

MAX_SCANS = 20_000


def gather_views(
    blocks: Sequence[FeatureBlock], indices: Int[np.ndarray, " n"]
) -> tuple[View, ...]:
    """Copy the scans `indices`, shape (n,), from blocks that `measure_connectivity` returned."""
    return tuple(
        View(
            gather_features([block.features], indices),
            None if block.autocorrelation is None else block.autocorrelation[indices],
        )
        for block in blocks
    )


def compute_probabilities(
    config: PipelineConfig, arrays: Arrays, scans: Scans
) -> Float[np.ndarray, "n classes"]:
    """Apply the stored model `arrays`. With `config.balance`, the result assumes equal classes.

    A regression model has one output, the target, which is returned as it is.
    """
    outputs = compute_model_logits(config, PipelineModel.from_arrays(arrays, config), scans)
    return outputs if outputs.shape[1] == 1 else softmax(outputs, 1)


@dataclass(frozen=True, eq=False)
class ConnectomeStudy:
    """Implements `Study` for the RVFL+ methods.

    Attributes:
        blocks: The views, as `measure_connectivity` returns them.
        cohort: The cohort.
        methods: The method names.
        config: The settings.
        privileged: Features for training only.
        calibrate: If false, omit a calibration that cannot change the predicted classes.
        validation_parts: Always 0, since inner folds replace a validation part.
    """

    blocks: Sequence[FeatureBlock]
    cohort: Cohort
    methods: Sequence[str]
    config: PipelineConfig
    privileged: Sequence[Block] = ()
    calibrate: bool = True
    validation_parts: int = 0

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_trainer_cache"}

    @cached_property
    def _trainer_cache(self) -> threading.local:
        """Each thread's last `FoldTrainer`, which the next method on that fold reuses."""
        return threading.local()

    @cached_property
    def _layout(self) -> Layout:
        return Layout(
            self.cohort.output_count,
            len(self.cohort.site_names) if self.config.removes_site_means else 0,
            tuple(block.name for block in self.blocks),
            tuple(block.kind == "table" for block in self.blocks),
        )

    def _read_test_time_columns(self, setting: str) -> Float[np.ndarray, "n columns"]:
        """Parse the columns that `setting` names. A model reads them for test scans too."""
        names = getattr(self.config, setting)
        values = parse_numeric_columns(self.cohort, names)
        for name, column in zip(names, values.T, strict=True):
            require(
                not self.cohort.is_label_copy(column),
                f"The column {name!r} in `{setting}` is a copy of the label. Remove it.",
            )
        return values

    @cached_property
    def _confounds(self) -> Float[np.ndarray, "n confounds"]:
        return self._read_test_time_columns("confounds")

    @cached_property
    def _covariates(self) -> Float[np.ndarray, "n covariates"]:
        return self._read_test_time_columns("covariates")

    def _gather_scans(self, indices: Int[np.ndarray, " n"]) -> Scans:
        return Scans(
            gather_views(self.blocks, indices),
            self.cohort.site_indices[indices],
            self._confounds[indices],
            self._covariates[indices],
        )

    def check(self, method: str, training: TrainingSplit) -> None:
        """Raise `InputError` if `method` cannot be fitted to `training`."""
        find_method(method, self.config)
        require(
            len(self.cohort) <= MAX_SCANS,
            f"The cohort has {len(self.cohort):,} scans; the limit is {MAX_SCANS:,}.",
        )
        require(
            method != "rvfl_plus" or self.privileged,
            "The method rvfl_plus needs `privileged`: table columns or a directory of scans.",
        )
        group_count = len(np.unique(self.cohort.group_indices[training.indices]))
        require(
            group_count >= 2 * max(self.cohort.output_count, 2),
            f"A training fold has {group_count} independent participants, too few to tune on. "
            "Add participants, or raise `folds`.",
        )
        for setting, names, values in (
            ("confounds", self.config.confounds, self._confounds),
            ("covariates", self.config.covariates, self._covariates),
        ):
            for name, column in zip(names, values[training.indices].T, strict=True):
                require(
                    np.isfinite(column).any(),
                    f"The column {name!r} in `{setting}` is empty in a whole training fold.",
                )

    def fit(self, method: str, training: TrainingSplit, callback: TrainingCallback) -> FitResult:
        """Fit `method` to the training rows. The fit is too short to need `callback`."""
        indices, trainers = training.indices, vars(self._trainer_cache)
        key = compute_hash(indices, training.labels, training.seed)
        if key not in trainers:
            trainers.clear()
            data = TrainingData(
                self._gather_scans(indices),
                gather_features(self.privileged, indices),
                training.labels,
                self.cohort.group_indices[indices],
            )
            trainers[key] = FoldTrainer(self.config, self._layout, data, training.seed)
            del data  # The trainer has its own copy on the device.
        return trainers[key].fit(find_method(method, self.config), self.calibrate)

    def predict(
        self, method: str, model: Arrays, indices: Int[np.ndarray, " n"]
    ) -> Float[np.ndarray, "n classes"]:
        """Return the probabilities or the targets of the scans `indices`, shape (n, outputs)."""
        return compute_probabilities(self.config, model, self._gather_scans(indices))
