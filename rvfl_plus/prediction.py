"""The models of a stored connectome run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike

from brainpace.data.cohort import Cohort, build_cohort
from brainpace.data.dataset import PathLike, list_paths
from brainpace.data.labels import find_class_index
from brainpace.data.loading import get_file_column
from brainpace.data.options import CohortOptions
from brainpace.data.validation import raise_validation_errors
from brainpace.errors import require
from brainpace.evaluation.probabilities import Probabilities
from brainpace.evaluation.results import Results
from brainpace.io.files import Arrays
from brainpace.runs.prediction import (
    Methods,
    Prediction,
    Prevalence,
    open_predictors,
    predict_dataset,
)
from brainpace.runs.stored_run import FoldModel, StoredRun
from rvfl_plus.config import PipelineConfig
from rvfl_plus.data import loading
from rvfl_plus.data.atlas_check import prepare_new_block
from rvfl_plus.data.features import FeatureBlock, measure_connectivity
from rvfl_plus.data.loading import ConnectomeDataset
from rvfl_plus.data.options import ConnectivityOptions
from rvfl_plus.pipeline.views import Scans
from rvfl_plus.study import compute_probabilities, gather_views


def _build_inputs(
    run: StoredRun, cohort: Cohort, blocks: Sequence[FeatureBlock], config: PipelineConfig
) -> Scans:
    """Check the atlas of new scans, and convert them to the inputs of a model with `config`."""
    run_config, site_names = run.metadata.restore(PipelineConfig), run.results.cohort.site_names
    blocks, view_count = list(blocks), sum(key.startswith("mean-") for key in run.reference)
    require(
        len(blocks) == view_count,
        f"The run has {view_count} views, which must be given in order; got {len(blocks)}.",
    )
    for index, block in enumerate(blocks):
        names = list(cohort.scans.get(get_file_column(index), cohort.scans.index))
        blocks[index] = prepare_new_block(block, run_config, run.reference, index, names)
        if config != run_config:  # A search may have chosen another connectivity.
            normalizes = config.normalize_frames and bool(
                run.reference.get(f"is_time_series-{index}")
            )
            blocks[index] = measure_connectivity(
                block, replace(config, normalize_frames=normalizes)
            )
    indices = {name: find_class_index(site_names, name) for name in cohort.scans["site"].unique()}
    sites = np.array([-1 if indices[s] is None else indices[s] for s in cohort.scans["site"]])
    return Scans(
        gather_views(blocks, np.arange(len(cohort))),
        sites,
        loading.parse_numeric_columns(cohort, config.confounds),
        loading.parse_numeric_columns(cohort, config.covariates),
    )


@dataclass(frozen=True, eq=False, repr=False)
class Model(FoldModel):
    """The fitted pipeline of one job, as `load_model` returns it.

    Attributes:
        run: The run that it belongs to.
        arrays: Its stored parameters.
    """

    run: StoredRun
    arrays: Arrays

    def _compute_outputs(
        self,
        scans: ConnectomeDataset | loading.Scans,
        sites: ArrayLike | None,
        table: pd.DataFrame | dict | None,
    ) -> Probabilities:
        if isinstance(scans, ConnectomeDataset):
            cohort, blocks = scans.cohort, scans.blocks
        else:
            blocks = loading.build_blocks(scans)
            count = len(blocks[0].contents)
            cohort = build_cohort(count, np.zeros(count), None, sites, table)
        config = self.run.restore_config(PipelineConfig, self.arrays)
        inputs = _build_inputs(self.run, cohort, blocks, config)
        return compute_probabilities(config, self.arrays, inputs)

    def predict_proba(
        self,
        scans: ConnectomeDataset | loading.Scans,
        *,
        sites: ArrayLike | None = None,
        table: pd.DataFrame | dict | None = None,
    ) -> Float[np.ndarray, "n classes"]:
        """Compute class probabilities.

        Args:
            scans: A dataset, or the `scans` of `build_dataset`.
            sites: For arrays, the site of each scan, shape (n,). An unknown site gets the pooled
                training mean.
            table: For arrays, the columns that the run's configuration names.

        Returns:
            Probabilities of shape (n, n_classes), in the order of `classes`.
        """
        return self._calibrate(self._compute_outputs(scans, sites, table))

    def predict(
        self,
        scans: ConnectomeDataset | loading.Scans,
        *,
        sites: ArrayLike | None = None,
        table: pd.DataFrame | dict | None = None,
    ) -> np.ndarray:
        """Predict classes, with the decision threshold of the run.

        Args:
            scans: A dataset, or the `scans` of `build_dataset`.
            sites: For arrays, the site of each scan, shape (n,).
            table: For arrays, the columns that the run's configuration names.

        Returns:
            Class names, shape (n,).
        """
        return self._decide(self._compute_outputs(scans, sites, table))


def load_model(
    run: PathLike | Results,
    method: str | None = None,
    fold: int | Literal["final"] = 0,
    repeat: int = 0,
) -> Model:
    """Load the model of one job.

    Args:
        run: The run directory, or results that have one.
        method: The method; by default, the best in cross-validation.
        fold: The index of the fold, or "final" for the model of `fit_final_model`.
        repeat: The index of the repeat.

    Returns:
        The model, with its preprocessing.
    """
    stored = StoredRun(run, "rvfl", method)
    job, result = stored.get_job(repeat, fold)
    return Model(
        job,
        stored.metadata.classes,
        result.decision_prior,
        stored,
        stored.directory.load_model(job),
    )


def _read_new_scans(
    run: StoredRun,
    data: PathLike | Sequence[PathLike],
    cohort: PathLike | Sequence[PathLike] | None,
    options: CohortOptions | None,
    overrides: Mapping[str, Any],
) -> ConnectomeDataset:
    """Read files with the run's options, but for the `overrides` that are not None."""
    config = run.metadata.restore(PipelineConfig)
    require(
        cohort or not config.confounds, "The run removed `confounds`, so give them in `cohort`."
    )
    require(cohort or not config.covariates, "The run uses `covariates`, so give them in `cohort`.")
    changes = {name: value for name, value in overrides.items() if value is not None}
    read_options = (
        run.inherit_options(list_paths(cohort), options),
        replace(run.metadata.restore(ConnectivityOptions), **changes),
    )
    dataset = loading.read_dataset(
        cohort, data, read_options, None, run.reference, run.metadata.decisions
    )
    raise_validation_errors(dataset.read_errors)
    return dataset


def predict(
    run: PathLike | Results,
    data: PathLike | Sequence[PathLike] | ConnectomeDataset,
    cohort: PathLike | Sequence[PathLike] | None = None,
    method: Methods = None,
    *,
    options: CohortOptions | None = None,
    different_people: bool = False,
    prevalence: Prevalence | None = None,
    matrix_kind: str | None = None,
    repetition_time: float | None = None,
    roi_set: str | None = None,
) -> Prediction:
    """Read files as a run did, and apply each method's models.

    That is its final model if it has one, and otherwise the mean of its folds' models.

    Args:
        run: The run directory, or results that have one.
        data: The new scans: one source for each of the run's, in its order. Or a dataset, which
            has its own table and labels.
        cohort: A table with the new scans' IDs and sites. Labels in it give external validation.
        method: One method or several; by default, the best in cross-validation.
        options: How to read `cohort` and select files. Column names default to the run's.
        different_people: Whether an ID that also occurs in the run is another participant.
        prevalence: The class fractions to calibrate the probabilities to, in place of the training
            set's: the patient class's of two classes, or every class's, in order or by name.
        matrix_kind: Overrides the run's `ConnectivityOptions.matrix_kind`.
        repetition_time: Overrides the run's `ConnectivityOptions.repetition_time`.
        roi_set: Overrides the run's `ConnectivityOptions.roi_set`.

    Returns:
        The predictions, and the metrics if there are labels.
    """
    predictors = open_predictors(run, "rvfl", method, prevalence)
    stored = predictors[0].run
    config = stored.metadata.restore(PipelineConfig)
    if isinstance(data, ConnectomeDataset):
        require(not cohort, "`data` is a dataset, which has its own table. Omit `cohort`.")
        dataset = data
    else:
        overrides = {
            "matrix_kind": matrix_kind,
            "repetition_time": repetition_time,
            "roi_set": roi_set,
        }
        dataset = _read_new_scans(stored, data, cohort, options, overrides)
    build_inputs = lru_cache(1)(partial(_build_inputs, stored, dataset.cohort, dataset.blocks))
    unknown_count = int((build_inputs(config).site_indices < 0).sum())
    if config.removes_site_means and stored.results.cohort.site_names and unknown_count:
        note = (
            f"{unknown_count} scans have no site, or one that is absent from training. They get "
            "the pooled training mean."
        )
        dataset = replace(dataset, notes=(*dataset.notes, note))

    def compute_outputs(run: StoredRun, arrays: Arrays) -> Probabilities:
        model_config = run.restore_config(PipelineConfig, arrays)
        return compute_probabilities(model_config, arrays, build_inputs(model_config))

    return predict_dataset(predictors, dataset, compute_outputs, different_people)
