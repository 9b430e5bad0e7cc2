"""Running the connectome study on a dataset."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from brainpace.data.dataset import PathLike
from brainpace.data.options import CohortOptions, Task
from brainpace.errors import require
from brainpace.evaluation.design import Design, Tuning
from brainpace.evaluation.results import Results
from brainpace.execution.options import Execution
from brainpace.execution.study_run import RunRequest, StudyPlan, build_experiment, execute_study
from brainpace.io.files import Arrays
from brainpace.runs.permutation_test import run_permutations
from brainpace.runs.stored_run import StoredRun
from rvfl_plus import importance
from rvfl_plus.config import DEFAULT_METHODS, PipelineConfig
from rvfl_plus.data.atlas_check import describe_block
from rvfl_plus.data.features import Block, FeatureBlock, measure_connectivity
from rvfl_plus.data.loading import (
    PRIVILEGED_DIRECTORY_KEY,
    ConnectomeDataset,
    Scans,
    build_dataset,
    read_dataset,
)
from rvfl_plus.data.options import ConnectivityOptions
from rvfl_plus.pipeline.methods import find_method
from rvfl_plus.study import ConnectomeStudy

# Permutations run in threads up to this many feature values. Larger fits use every core anyway.
_MAX_THREADED_VALUES = 2**21
_FEATURE_SETTINGS = ("connectivity", "shrinkage", "normalize_frames")


def name_methods(
    methods: Sequence[str] | None, config: PipelineConfig, has_privileged: bool
) -> dict[str, str]:
    """Return the methods to run, by name. An unknown method is an `InputError`."""
    if methods is None:
        methods = (*DEFAULT_METHODS, "rvfl_plus") if has_privileged else DEFAULT_METHODS
    names = [methods] if isinstance(methods, str) else methods
    for name in names:
        find_method(name, config)
    return {name: name for name in names}


def adapt_config(config: PipelineConfig, is_feature_table: bool) -> PipelineConfig:
    """Turn off, for feature files, the settings that apply to connectomes only.

    The pipeline ignores them for a table in any case, but a resumed run compares them.
    """
    if not is_feature_table:
        return config
    return replace(config, connectivity="correlation", weight_edges=False)


def _build_reference(dataset: ConnectomeDataset, blocks: Sequence[FeatureBlock]) -> Arrays:
    reference = {
        "signatures": dataset.signatures,
        "plain_features": np.array(dataset.is_feature_table),
    }
    for index, block in enumerate(blocks):
        reference |= describe_block(block, index)
    if dataset.atlas:
        reference |= {"atlas": dataset.atlas.labels, "atlas_affine": dataset.atlas.affine}
    return reference


def _plan_study(
    dataset: ConnectomeDataset, request: RunRequest, calibrate: bool = True
) -> StudyPlan:
    """Describe the study. Candidates of a search share features that have equal settings."""
    features: dict[tuple, tuple[list[FeatureBlock], list[Block]]] = {}

    def build_study(config: PipelineConfig) -> ConnectomeStudy:
        key = tuple(getattr(config, name) for name in _FEATURE_SETTINGS)
        if key not in features:
            privileged: list[Block] = [] if dataset.privileged is None else [dataset.privileged]
            if dataset.privileged_scans:
                privileged.append(measure_connectivity(dataset.privileged_scans, config).features)
            features[key] = [measure_connectivity(b, config) for b in dataset.blocks], privileged
        blocks, privileged = features[key]
        methods = list(request.methods)
        return ConnectomeStudy(blocks, dataset.cohort, methods, config, privileged, calibrate)

    assert isinstance(request.config, PipelineConfig)
    blocks = build_study(request.config).blocks
    return StudyPlan(
        "rvfl",
        build_study,
        {"--privileged": dataset.privileged_key},
        lambda: _build_reference(dataset, blocks),
        jobs_per_task=5 * len(request.methods),
        settings={
            "feature_table": dataset.is_feature_table,
            "time_series": any(block.autocorrelation is not None for block in blocks),
        },
    )


def run_study(
    dataset: ConnectomeDataset,
    methods: Sequence[str] | None = None,
    *,
    config: PipelineConfig | None = None,
    design: Design | None = None,
    output_directory: PathLike | None = None,
    execution: Execution | None = None,
    contrast: Sequence[str] | None = None,
    tuning: Tuning | None = None,
    permutations: int = 0,
    explain: bool = True,
) -> Results:
    """Cross-validate RVFL+ methods on the same folds of participants.

    Args:
        dataset: The result of `load_dataset` or `build_dataset`.
        methods: Method names. The default is "elm", "rvfl", "cmc" and "spl_cmc", and "rvfl_plus"
            if the dataset has privileged features.
        config: The study's settings.
        design: The folds, repeats, seed and label controls.
        output_directory: Where to store the run, with its models. The same call resumes it, and
            more methods or repeats extend it. By default the run stays in memory.
        execution: Where the jobs run. Worker processes need an `output_directory`.
        contrast: The two methods of the report's primary contrast.
        tuning: A search over `config`, on inner folds of each training fold.
        permutations: The number of label permutations to test against. That needs an
            `output_directory`.
        explain: Whether to store the best method's edge weights in the `output_directory`.

    Returns:
        All finished jobs of the run.

    Raises:
        InputError: Before any fit, if a method cannot be applied or the directory holds another
            run.
        NumericalError: If a solve fails. Finished jobs are kept.
    """
    has_only_files = all(Path(path).is_file() for path in dataset.sources.get("data", ()))
    config = adapt_config(config or PipelineConfig(), dataset.is_feature_table and has_only_files)
    design, execution = design or Design(), execution or Execution()
    require(permutations >= 0, f"`permutations` must be at least 0; got {permutations}.")
    require(
        not permutations or (design.fold is None and output_directory is not None),
        "`permutations` needs an `output_directory` and every fold. Omit `fold`.",
    )
    require(not execution.coordinator, 'A connectome fit runs on one host. Use `executor="slurm"`.')
    named = name_methods(methods, config, bool(dataset.privileged_key))
    request = RunRequest(
        named, config, design, execution, output_directory, contrast, tuning or Tuning()
    )
    dataset = request.prepare(dataset)
    plan = _plan_study(dataset, request)
    results = execute_study(request, dataset, plan)
    if request.directory and permutations:
        # Calibration does not change the predicted class, but a search compares probabilities.
        if not request.tuning.tune:
            plan = _plan_study(dataset, request, calibrate=False)
        value_count = len(dataset) * sum(block.feature_count for block in dataset.blocks)
        experiment, use_threads = (
            build_experiment(request, dataset, plan),
            value_count < _MAX_THREADED_VALUES,
        )
        run_permutations(experiment, request.directory, permutations, use_threads)
    if request.directory and explain:
        importance.write_explanation(request.directory, results, dataset.atlas)
    return results


def fit_final_model(
    run: PathLike | Results,
    method: str | None = None,
    *,
    dataset: ConnectomeDataset | None = None,
    execution: Execution | None = None,
) -> str:
    """Train one method of a stored run on all participants, with that run's settings.

    A run with a search repeats it on all participants. `predict` then uses this model in place of
    the folds' models, and `load_model(run, method, fold="final")` loads it.

    Args:
        run: The run directory, or results that have one.
        method: The method; by default, the one with the best balanced accuracy or MAE.
        dataset: The run's dataset. By default, its files are read again.
        execution: Where the job runs.

    Returns:
        The name of the method.

    Raises:
        InputError: If the scans or the labels differ from the run's.
    """
    stored = StoredRun(run, "rvfl", method)
    request = RunRequest.for_final_model(stored, PipelineConfig, stored.method, execution)
    dataset = request.prepare(dataset or read_run_dataset(stored))
    execute_study(request, dataset, _plan_study(dataset, request))
    return stored.method


def read_run_dataset(
    run: StoredRun, cohort: Sequence[PathLike] = (), data: Sequence[PathLike] = ()
) -> ConnectomeDataset:
    """Read the files of `run` again, from `cohort` and `data` if they have moved."""
    privileged, paths = run.metadata.inputs["--privileged"], run.get_source_paths("privileged")
    if paths and privileged == PRIVILEGED_DIRECTORY_KEY:
        privileged = str(paths[0])
        require(paths[0].exists(), f"The run's privileged scans must be in {paths[0]} again.")
    return read_dataset(
        cohort or run.get_source_paths("cohort"),
        data or run.get_source_paths("data"),
        [run.restore_options(CohortOptions), run.restore_options(ConnectivityOptions)],
        privileged,
    )


def compare(
    scans: Scans,
    labels: ArrayLike,
    groups: ArrayLike | None = None,
    methods: Sequence[str] = DEFAULT_METHODS,
    *,
    config: PipelineConfig | None = None,
    design: Design | None = None,
    table: pd.DataFrame | dict | None = None,
    sites: ArrayLike | None = None,
    privileged: ArrayLike | None = None,
    positive: object = None,
    families: ArrayLike | None = None,
    task: Task = "classification",
) -> Results:
    """Call `build_dataset`, and then `run_study` in memory.

    Args:
        scans: One (time, regions) array for each scan, or ready features of shape (n, d).
        labels: The class or the target of each scan, shape (n,).
        groups: The participant of each scan, shape (n,). By default, each scan is a participant.
        methods: Method names.
        config: The connectivity, the feature selection, the cascade and its tuning.
        design: The folds, repeats, seed and label controls.
        table: The columns that `config` names, with one row for each scan.
        sites: The site of each scan, shape (n,).
        privileged: Features to use in training only, shape (n, p).
        positive: The patient class; required if the names of two classes leave it unclear.
        families: The family of each scan, shape (n,). A family is never split between folds.
        task: "classification", or "regression" if `labels` are numbers to predict.

    Returns:
        The results of every job.
    """
    dataset = build_dataset(
        scans,
        labels,
        groups,
        table=table,
        sites=sites,
        privileged=privileged,
        positive=positive,
        families=families,
        task=task,
    )
    return run_study(dataset, methods, config=config, design=design)
