"""The models of a stored CNN run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from flax import nnx
from jaxtyping import Float

from brainpace.data.cohort import build_cohort
from brainpace.data.dataset import PathLike, list_paths
from brainpace.data.options import CohortOptions
from brainpace.data.validation import raise_validation_errors
from brainpace.errors import require
from brainpace.evaluation.probabilities import Probabilities
from brainpace.evaluation.results import Results
from brainpace.io.files import Arrays, compute_hash
from brainpace.io.tables import Table
from brainpace.runs.output_directory import check_output_directory
from brainpace.runs.prediction import (
    Methods,
    Prediction,
    Prevalence,
    ScanMask,
    open_predictors,
    predict_dataset,
)
from brainpace.runs.stored_run import FoldModel, StoredRun
from cl_ad.config import TrainConfig
from cl_ad.data.covariates import CovariateEncoding
from cl_ad.data.loading import VolumeDataset, get_input_shape, read_dataset
from cl_ad.data.options import VolumeOptions
from cl_ad.data.preprocessing import Space
from cl_ad.data.volumes import Volumes
from cl_ad.deployment.model_function import resolve_strategy
from cl_ad.deployment.scan_saliency import SALIENCY_MANIFEST_NAME, write_scan_saliency
from cl_ad.strategies import Strategy
from cl_ad.study import get_stored_network, predict_outputs
from cl_ad.training.model import CnnModel
from cl_ad.transfer import find_seen_scans


def _require_shape(volumes: Volumes, shape: tuple[int, ...]) -> None:
    require(
        tuple(volumes.shape[1:]) == shape,
        f"volumes must have shape (n, {str(shape)[1:]}; got {volumes.shape}.",
    )


@dataclass(frozen=True, eq=False, repr=False)
class Model(FoldModel):
    """The trained model of one job, as `load_model` returns it.

    Attributes:
        config: The settings that it was trained with.
        shape: The shape (D, H, W) or (C, D, H, W) of one input volume.
        strategy: Its strategy; None for the linear model.
        arrays: Its stored parameters.
    """

    config: TrainConfig
    shape: tuple[int, ...]
    strategy: Strategy | None
    arrays: Arrays

    @property
    def module(self) -> nnx.Module:
        """The first of `modules`."""
        return self.modules[0]

    @property
    def modules(self) -> list[nnx.Module]:
        """The Flax module of each ensemble member, in inference mode.

        Each maps (volumes, mask) to outputs: the classes', then one for each `privileged` column.
        `predict_proba` adds the voxel standardization of `standardize`, and the mean over members
        and mirror images. The module's call omits the term of any `covariates`.
        """
        require(self.strategy, "The linear model has no Flax module.")
        assert self.strategy
        compiled = get_stored_network(
            self.strategy, self.arrays, self.shape, len(self.classes), self.config
        )
        return list(map(compiled.build_module, CnnModel.from_arrays(self.arrays, compiled).states))

    def _compute_outputs(
        self, volumes: Volumes, table: pd.DataFrame | dict | Table | None
    ) -> Probabilities:
        _require_shape(volumes, self.shape)
        if not isinstance(table, Table):
            count = volumes.shape[0]
            table = build_cohort(count, np.zeros(count), None, table=table).table
        return predict_outputs(
            self.strategy, self.arrays, volumes, len(self.classes), self.config, table
        )

    def predict_proba(
        self, volumes: Volumes, *, table: pd.DataFrame | dict | Table | None = None
    ) -> Float[np.ndarray, "n classes"]:
        """Compute class probabilities.

        Args:
            volumes: Preprocessed scans of shape (n, *shape), such as a dataset's `volumes`.
            table: The columns of `config.covariates`, such as a dataset's `cohort.table`.

        Returns:
            Probabilities of shape (n, n_classes), in the order of `classes`.
        """
        return self._calibrate(self._compute_outputs(volumes, table))

    def predict(
        self, volumes: Volumes, *, table: pd.DataFrame | dict | Table | None = None
    ) -> np.ndarray:
        """Predict classes, with the decision threshold of the run, or a regression's targets.

        Args:
            volumes: Preprocessed scans of shape (n, *shape).
            table: The columns of `config.covariates`, with one row for each scan.

        Returns:
            Class names or targets, shape (n,).
        """
        return self._decide(self._compute_outputs(volumes, table))


def load_model(
    run: PathLike | Results,
    method: str | None = None,
    fold: int | Literal["final"] = 0,
    repeat: int = 0,
    *,
    strategy: Strategy | None = None,
) -> Model:
    """Load the model of one job.

    Args:
        run: The run directory, or results that have one.
        method: The method; by default, the best in cross-validation.
        fold: The index of the fold, or "final" for the model of `fit_final_model`.
        repeat: The index of the repeat.
        strategy: For a method that was given as a value with your own network, that value.

    Returns:
        The model. Its `module` is the Flax module.
    """
    stored = StoredRun(run, "cnn", method)
    job, result = stored.get_job(repeat, fold)
    arrays = stored.directory.load_model(job)
    return Model(
        job,
        stored.metadata.classes,
        result.decision_prior,
        stored.restore_config(TrainConfig, arrays),
        get_input_shape(stored.reference),
        resolve_strategy(stored, arrays, bool(method), strategy),
        arrays,
    )


def _check_dataset(run: StoredRun, dataset: VolumeDataset) -> None:
    """Refuse a dataset that was preprocessed differently from the run's."""
    _require_shape(dataset.volumes, get_input_shape(run.reference))
    if dataset.space and "box" in run.reference:
        spaces = dataset.space, Space.from_arrays(run.reference)
        require(
            len({compute_hash(*space.to_arrays().values()) for space in spaces}) == 1,
            "The dataset has another grid, template or intensity scaling than the run. Give the "
            "paths in `data` and `cohort`, so that the files are preprocessed as the run's were.",
        )


def _find_training_scans(run: StoredRun, dataset: VolumeDataset, by_id: bool) -> ScanMask:
    return find_seen_scans(run, run.prediction_jobs, dataset, by_id)


def _check_covariates(run: StoredRun, table: Table) -> list[str]:
    """Raise `InputError` if a covariate is absent, and return notes on unusual values."""
    encoding = CovariateEncoding.from_arrays(run.directory.load_model(min(run.prediction_jobs)))
    if encoding is None:
        return []
    encoding.encode(table)
    return encoding.describe_unusual_values(table)


def predict(
    run: PathLike | Results,
    data: PathLike | Sequence[PathLike] | VolumeDataset,
    cohort: PathLike | Sequence[PathLike] | None = None,
    method: Methods = None,
    *,
    options: CohortOptions | None = None,
    first_axis: Literal["left", "right"] | None = None,
    different_people: bool = False,
    prevalence: Prevalence | None = None,
    strategy: Strategy | Mapping[str, Strategy] | None = None,
    channel_files: Sequence[str] = (),
    saliency_directory: PathLike | None = None,
) -> Prediction:
    """Preprocess image files as a run did, and apply each method's models.

    That is its final model if it has one, and otherwise the mean of its folds' models.

    Args:
        run: The run directory, or results that have one.
        data: The directory of new images, or one for each channel. Or a dataset, which has its
            own table and labels.
        cohort: A table with the new scans' IDs and sites. Labels in it give external validation.
        method: One method or several; by default, the best in cross-validation.
        options: How to read `cohort` and select files. Column names default to the run's.
        different_people: Whether an ID that also occurs in the run is another participant.
        prevalence: The class fractions to calibrate the probabilities to, in place of the training
            set's: the patient class's of two classes, or every class's, in order or by name.
        first_axis: For headers with no orientation, the side that the first axis points to.
        strategy: For a method that was given as a value with your own network, that value. For
            several methods, a mapping from their names to their values.
        channel_files: As in `VolumeOptions`; by default, the run's.
        saliency_directory: Where to write a NIfTI saliency map for each scan and method: a new
            directory, or that of earlier maps, which are replaced.

    Returns:
        The predictions, and the metrics if there are labels.
    """
    predictors = open_predictors(run, "cnn", method, prevalence)
    runs = [predictor.run for predictor in predictors]
    stored = runs[0]
    require(
        len(runs) == 1 or not isinstance(strategy, Strategy),
        "With several methods, `strategy` must map their names to their strategies.",
    )
    if saliency_directory:
        check_output_directory(Path(saliency_directory), SALIENCY_MANIFEST_NAME)
    if isinstance(data, VolumeDataset):
        require(not cohort, "`data` is a dataset, which has its own table. Omit `cohort`.")
        _check_dataset(stored, dataset := data)
    else:
        require(
            "thumbnail" in stored.reference,
            "The run was trained on arrays, so it cannot preprocess files. In Python, pass a "
            "dataset of cl_ad.build_dataset.",
        )
        require(
            cohort or not stored.metadata.restore(TrainConfig).covariates,
            "The run uses `covariates`, so give them in `cohort`.",
        )
        read_options = (
            stored.inherit_options(list_paths(cohort), options),
            VolumeOptions(first_axis=first_axis, channel_files=tuple(channel_files)),
        )
        decisions = stored.metadata.decisions
        dataset = read_dataset(cohort, data, read_options, stored.reference, decisions)
        raise_validation_errors(dataset.read_errors)
    table = dataset.cohort.table
    notes = dict.fromkeys(note for each in runs for note in _check_covariates(each, table))
    dataset = replace(dataset, notes=(*dataset.notes, *notes))

    def find_strategy(run: StoredRun, arrays: Arrays) -> Strategy | None:
        value = strategy.get(run.method) if isinstance(strategy, Mapping) else strategy
        return resolve_strategy(run, arrays, bool(method), value)

    def compute_outputs(run: StoredRun, arrays: Arrays) -> Probabilities:
        config, class_count = run.restore_config(TrainConfig, arrays), len(run.metadata.classes)
        resolved = find_strategy(run, arrays)
        return predict_outputs(resolved, arrays, dataset.volumes, class_count, config, table)

    prediction = predict_dataset(
        predictors, dataset, compute_outputs, different_people, _find_training_scans
    )
    if saliency_directory:
        write_scan_saliency(runs, dataset, prediction, find_strategy, Path(saliency_directory))
    return prediction
