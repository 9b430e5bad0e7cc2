"""Running the CNN study on a dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike

from brainpace.data.dataset import PathLike
from brainpace.data.options import CohortOptions
from brainpace.errors import require
from brainpace.evaluation.design import Design, Tuning
from brainpace.evaluation.results import Results
from brainpace.execution.options import Execution
from brainpace.execution.study_run import RunRequest, StudyPlan, execute_study
from brainpace.io.console import print_status
from brainpace.io.files import compute_hash
from brainpace.runs.directory import RunDirectory
from brainpace.runs.resume import raise_if_changed
from brainpace.runs.stored_run import StoredRun
from cl_ad import saliency
from cl_ad.config import DEFAULT_METHODS, TrainConfig
from cl_ad.data.loading import VolumeDataset, build_dataset, read_dataset
from cl_ad.data.options import VolumeOptions
from cl_ad.nn.convnet import choose_widths
from cl_ad.report.definitions import define_methods
from cl_ad.strategies import Strategy
from cl_ad.study import CnnStudy, resolve_method
from cl_ad.training.batch_loader import SharedVolumes
from cl_ad.transfer import TransferSource, open_transfer_source

# About 10 s of training, and the published batch.
_MIN_WORKER_VOXEL_COUNT = 2e8
_MAX_WORKER_BATCH_VOXEL_COUNT = 16 * 40 * 98 * 98
Methods = Sequence[str] | Mapping[str, Strategy | str]
_SOURCE_SETTINGS = ("init_from", "init_method", "different_people")


def name_methods(
    methods: Methods, config: TrainConfig, is_regression: bool = False
) -> dict[str, Strategy | str]:
    """Return `methods` as a dictionary by name. One that cannot apply is an `InputError`."""
    names = [methods] if isinstance(methods, str) else methods
    require(all(isinstance(name, str) for name in names), "Give strategies as {name: strategy}.")
    named: dict[str, Strategy | str] = {
        n: names[n] if isinstance(names, Mapping) else n for n in names
    }
    for value in named.values():
        resolve_method(value, config, is_regression)
    return named


def _open_source(
    request: RunRequest, dataset: VolumeDataset, config: TrainConfig
) -> TransferSource | None:
    """Open `config.init_from`, if it is set. A stored run must have been started likewise."""
    directory, stored_inputs = request.directory, []
    if directory and directory.has_run:
        metadata = directory.read_metadata()
        stored_path, stored_inputs = metadata.sources.get("init_from"), list(metadata.inputs)
        if bool(stored_path) != bool(config.init_from):
            difference = f"`init_from`: was {stored_path!r}, is now {config.init_from!r}"
            raise_if_changed(directory, [difference])
    return open_transfer_source(dataset, config, stored_inputs) if config.init_from else None


def _prefers_workers(study: CnnStudy) -> bool:
    """Return whether jobs outlast a worker's start, need under 1 GB, and run no user code."""
    config, (scan_count, *shape) = study.config, study.volumes.shape
    networks = [value for value in study.named_methods.values() if value != "linear"]
    return (
        bool(networks)
        and all(isinstance(value, str) and ":" not in value for value in networks)
        and config.network == "published"
        and config.epochs * scan_count * prod(shape) >= _MIN_WORKER_VOXEL_COUNT
        and config.batch_size * prod(shape) <= _MAX_WORKER_BATCH_VOXEL_COUNT
    )


def _plan_study(
    request: RunRequest,
    dataset: VolumeDataset,
    methods: Mapping[str, Strategy | str],
    config: TrainConfig,
) -> tuple[VolumeDataset, CnnStudy, StudyPlan]:
    """Return the dataset with any folds that transfer fixes, its study, and the study's plan."""
    space = dataset.space
    inputs = {"--template": compute_hash(*space.to_arrays().values())} if space else {}
    if source := _open_source(request, dataset, config):
        inputs |= source.hash_inputs(request.design)
        dataset = replace(
            dataset,
            cohort=replace(dataset.cohort, fixed_folds=source.assign_folds(request.design)),
            sources={**dataset.sources, "init_from": str(source.directory.path)},
        )
    study = CnnStudy(SharedVolumes(dataset.volumes), dataset.cohort, methods, config, source=source)
    if any(r.roi_only for s in study.strategies.values() if s for r in s.rounds):
        study = replace(study, roi=dataset.build_roi())
        inputs["--roi"] = compute_hash(study.roi)

    def build_study(candidate: TrainConfig) -> CnnStudy:
        require(
            all(getattr(candidate, name) == getattr(config, name) for name in _SOURCE_SETTINGS),
            f"`tune` cannot search {', '.join(_SOURCE_SETTINGS)}. Use one run for each source.",
        )
        require(
            source or not (candidate.freeze or candidate.init_method or candidate.different_people),
            "`freeze`, `init_method` and `different_people` need a run in `init_from`.",
        )
        return replace(study, config=candidate)

    plan = StudyPlan(
        "cnn",
        build_study,
        inputs,
        dataset.build_reference,
        jobs_per_task=1,
        prefers_workers=_prefers_workers(study),
        settings={"default_widths": choose_widths(dataset.volumes.shape)},  # For the report.
        define_methods=partial(define_methods, study),
    )
    return dataset, study, plan


def run_study(
    dataset: VolumeDataset,
    methods: Methods = DEFAULT_METHODS,
    *,
    config: TrainConfig | None = None,
    design: Design | None = None,
    output_directory: PathLike | None = None,
    execution: Execution | None = None,
    contrast: Sequence[str] | None = None,
    tuning: Tuning | None = None,
    explain: bool = True,
) -> Results:
    """Cross-validate training strategies on the same folds of participants.

    Args:
        dataset: The result of `load_dataset` or `build_dataset`.
        methods: Names of built-in methods or "module:name", or a dictionary from names of your
            choice to such names or to `Strategy` values.
        config: The study's settings.
        design: The folds, repeats, seed and label controls.
        output_directory: Where to store the run, with its models. The same call resumes it, and
            more methods or repeats extend it. By default the run stays in memory.
        execution: Where the jobs run. Worker processes need an `output_directory`.
        contrast: The two methods of the report's primary contrast.
        tuning: A search over `config`, on inner folds of each training fold.
        explain: Whether to store the best network's saliency maps for the report. That needs an
            `output_directory` and a dataset from files.

    Returns:
        All finished jobs of the run.

    Raises:
        InputError: Before any training, if a method cannot be applied or the directory holds
            another run.
        NumericalError: If a loss is not finite or a network collapses. Finished jobs are kept.
    """
    config, execution = config or TrainConfig(), execution or Execution()
    named = name_methods(methods, config, dataset.cohort.is_regression)
    request = RunRequest(
        named, config, design or Design(), execution, output_directory, contrast, tuning or Tuning()
    )
    dataset = request.prepare(dataset, [config.score])
    dataset, study, plan = _plan_study(request, dataset, named, config)
    space = dataset.space
    if space and {"mmse", "spcl1"} & set(named) and not config.prior:
        print_status(study.describe_hard_scans())
    gains = {"contrast", "intensity"} & set(config.augment)
    if space and set(space.intensity) != {"range"} and gains:
        print_status(
            f"`augment` includes {min(gains)}, which scales training scans by about 10 %. If the "
            'overall level carries the signal, as in amyloid PET, use `augment="shift"`.'
        )
    results = execute_study(request, dataset, plan)
    # A network spans every host's devices, and only the primary host may write the maps.
    if explain and space and results.directory and not execution.coordinator:
        saliency.write_saliency_maps(study, space.grid, RunDirectory(results.directory), results)
    return results


def fit_final_model(
    run: PathLike | Results,
    method: str | None = None,
    *,
    dataset: VolumeDataset | None = None,
    execution: Execution | None = None,
    strategy: Strategy | None = None,
) -> str:
    """Train one method of a stored run on all participants, with that run's settings.

    A run with a search repeats it on all participants. `predict` then uses this model in place of
    the folds' models, and `load_model(run, method, fold="final")` loads it.

    Args:
        run: The run directory, or results that have one.
        method: The method; by default, the one with the best balanced accuracy or MAE.
        dataset: The run's dataset. By default, its files are read again.
        execution: Where the job runs.
        strategy: For a method that was given as a value, that value.

    Returns:
        The name of the method.

    Raises:
        InputError: If the scans or the labels differ from the run's.
    """
    stored = StoredRun(run, "cnn", method)
    # A run directory must never decide what code is imported.
    require(
        method or strategy or ":" not in stored.method,
        f'The best method is your own. To import it, give `method="{stored.method}"`.',
    )
    value = strategy or stored.method
    request = RunRequest.for_final_model(stored, TrainConfig, value, execution)
    dataset = request.prepare(dataset or read_run_dataset(stored))
    init_from = str(stored.metadata.sources.get("init_from", "")) or None
    config = replace(stored.metadata.restore(TrainConfig), init_from=init_from)
    request = replace(request, config=config)
    dataset, _, plan = _plan_study(request, dataset, {stored.method: value}, config)
    execute_study(request, dataset, plan)
    return stored.method


def read_run_dataset(
    run: StoredRun, cohort: Sequence[PathLike] = (), data: Sequence[PathLike] = ()
) -> VolumeDataset:
    """Read the files of `run` again, from `cohort` and `data` if they have moved."""
    return read_dataset(
        cohort or run.get_source_paths("cohort"),
        data or run.get_source_paths("data"),
        [run.restore_options(CohortOptions), run.restore_options(VolumeOptions)],
    )


def compare(
    volumes: Float[np.ndarray, "n *channels D H W"],
    labels: ArrayLike,
    groups: ArrayLike | None = None,
    strategies: Methods = DEFAULT_METHODS,
    *,
    config: TrainConfig | None = None,
    design: Design | None = None,
    table: pd.DataFrame | dict | None = None,
    sites: ArrayLike | None = None,
    roi: Float[np.ndarray, "D H W"] | None = None,
    positive: object = None,
    families: ArrayLike | None = None,
    task: str = "classification",
) -> Results:
    """Call `build_dataset`, and then `run_study` in memory.

    Args:
        volumes: Shape (n, D, H, W) or (n, C, D, H, W), each scaled to about [0, 1].
        labels: The class or the target of each scan, shape (n,).
        groups: The participant of each scan, shape (n,). By default, each scan is a participant.
        strategies: The `methods` of `run_study`.
        config: The network, its training and the curricula's settings.
        design: The folds, repeats, seed and label controls.
        table: Columns that curricula and `covariates` use, with one row for each scan.
        sites: The site of each scan, shape (n,).
        roi: The mask of the "roi" method, shape (D, H, W).
        positive: The patient class; required if the names of two classes leave it unclear.
        families: The family of each scan, shape (n,). A family is never split between folds.
        task: "classification", or "regression" if `labels` are numbers to predict.

    Returns:
        The results of every job.
    """
    dataset = build_dataset(
        volumes,
        labels,
        groups,
        table=table,
        sites=sites,
        roi=roi,
        positive=positive,
        families=families,
        task=task,
    )
    return run_study(dataset, strategies, config=config, design=design)
