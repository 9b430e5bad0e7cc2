"""The steps that `run_study` of both studies shares: check, record, run, and collect."""

import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jax

from brainpace.data.cohort import Cohort
from brainpace.data.dataset import Dataset, PathLike
from brainpace.data.split_files import read_split_roles
from brainpace.errors import InputError, JobError, NumericalError, format_items, require
from brainpace.evaluation.confounds import add_clinical_scores
from brainpace.evaluation.cross_validation import Experiment, Study
from brainpace.evaluation.design import Design, Tuning
from brainpace.evaluation.metadata import RunMetadata
from brainpace.evaluation.results import Results
from brainpace.execution import plugins, slurm
from brainpace.execution.local import run_locally
from brainpace.execution.options import Execution
from brainpace.io.files import Arrays, compute_hash
from brainpace.runs import resume
from brainpace.runs.directory import RunDirectory, compute_fingerprint
from brainpace.runs.stored_run import StoredRun
from brainpace.runs.tuning import TunedStudy, list_candidates
from brainpace.runtime import devices
from brainpace.settings import Settings

_PACKAGES = ("brainpace", "jax", "flax", "optax", "orbax-checkpoint", "numpy", "scipy", "nibabel")


class StudyPlan(NamedTuple):
    """What a study contributes to a run.

    Attributes:
        name: The study's name in run.json.
        build_study: Applies the methods to the dataset, under the given settings.
        inputs: Hashes of inputs other than scans and table columns, by storage key.
        build_reference: Returns what prediction needs to know of the training data.
        jobs_per_task: How many jobs make a Slurm task worth queueing.
        settings: Entries for the metadata's settings that no settings class has.
        define_methods: Returns `RunMetadata.definitions`. It may call the user's code.
        prefers_workers: Whether concurrent jobs should be the default on CPUs.
    """

    name: str
    build_study: Callable[[Any], Study]
    inputs: Mapping[str, str]
    build_reference: Callable[[], Arrays]
    jobs_per_task: int
    settings: Mapping[str, object] = {}
    define_methods: Callable[[], Mapping[str, str]] = dict
    prefers_workers: bool = False


@dataclass(frozen=True)
class RunRequest:
    """The arguments of `run_study` other than the dataset.

    Attributes:
        methods: By name, each method's own value, or the string that it is looked up by.
        config: The study's settings.
        design: The cross-validation.
        execution: Where the jobs run.
        output_directory: The run directory; None to run in memory.
        contrast: The two methods of the report's primary contrast.
        tuning: The search over `config`.
        is_final: Whether to train one model on every scan, in place of the folds.
    """

    methods: Mapping[str, object]
    config: Settings
    design: Design
    execution: Execution
    output_directory: PathLike | None
    contrast: Sequence[str] | None
    tuning: Tuning = field(default_factory=Tuning)
    is_final: bool = False

    @property
    def directory(self) -> RunDirectory | None:
        """The run directory, if there is one."""
        return None if self.output_directory is None else RunDirectory(Path(self.output_directory))

    @property
    def settings(self) -> tuple[Settings, ...]:
        """The settings that decide what the jobs compute."""
        return self.design, self.config, self.tuning

    @classmethod
    def for_final_model(
        cls,
        run: StoredRun,
        config_class: type[Settings],
        method: object,
        execution: Execution | None,
    ) -> "RunRequest":
        """Request the final model of `run.method`, whose value or name is `method`."""
        metadata = run.metadata
        design = metadata.restore(Design)
        require(
            not (design.shuffle_labels or design.label_noise),
            "The run is a control with `shuffle_labels` or `label_noise`. It has no final model.",
        )
        config, tuning = metadata.restore(config_class), metadata.restore(Tuning)
        methods, path = {run.method: method}, run.directory.path
        return cls(methods, config, design, execution or Execution(), path, None, tuning, True)

    def check(self, options: Sequence[Settings], is_regression: bool = False) -> None:
        """Raise `InputError` for all that can be refused before a scan is read.

        Args:
            options: The settings that the dataset is read with.
            is_regression: Whether the dataset is a regression, for one that has no `options`.
        """
        execution, contrast, names = self.execution, self.contrast, list(self.methods)
        require(names, "`methods` names no method.")
        candidates = list_candidates(self.tuning, self.config, self.design.seed)
        configs = [replace(self.config, **each) for each in candidates]  # It validates the values.
        if is_regression or any(getattr(each, "task", None) == "regression" for each in options):
            for settings in (*self.settings, *configs):
                settings.check_for_regression()
        require(
            not contrast or len(set(contrast) & set(names)) == len(contrast) == 2,
            f"`contrast` must name two of {format_items(names, 20)}; got {contrast}.",
        )
        uses_workers = execution.executor != "local" or (execution.jobs or 1) > 1
        require(
            not (execution.coordinator and uses_workers),
            "`coordinator` trains one job at a time on all hosts. Omit `executor` and `jobs`.",
        )
        require(
            execution.coordinator in (None, "auto")
            or (execution.host_index or 0) < (execution.hosts or 0),
            "`coordinator` needs `hosts`, and a `host_index` below it.",
        )
        if self.directory is None:
            require(
                not (uses_workers or execution.coordinator),
                "`jobs`, `executor` and `coordinator` need an `output_directory`.",
            )
        else:
            resume.require_usable_directory(self.directory)
            resume.require_same_settings(self.directory, [*options, *self.settings])
        if execution.executor == "slurm":
            slurm.require_slurm()

    def prepare[D: Dataset](self, dataset: D, score_columns: Sequence[str] = ()) -> D:
        """Check the request and `dataset`, and return the dataset in the run's class order."""
        self.check(dataset.options, dataset.cohort.is_regression)
        dataset.validate()
        execution = self.execution
        coordinator = None if jax.distributed.is_initialized() else execution.coordinator
        if execution.cpu_devices or coordinator:
            devices.setup(execution.cpu_devices, coordinator, execution.hosts, execution.host_index)
        # A run stores these columns, for the report's no-scan baselines.
        cohort = add_clinical_scores(dataset.cohort, score_columns)
        if self.directory is not None:
            cohort = resume.adopt_class_order(self.directory, cohort)
        return replace(dataset, cohort=cohort)


def build_experiment(request: RunRequest, dataset: Dataset, plan: StudyPlan) -> Experiment:
    """Combine the study, under a search if `request` has one, with the request's splits."""
    config, cohort = request.config, dataset.cohort
    study = plan.build_study(config)
    if candidates := list_candidates(request.tuning, config, request.design.seed):
        studies = [plan.build_study(replace(config, **candidate)) for candidate in candidates]
        study = TunedStudy(studies, candidates, cohort, request.tuning.tune_folds)
    return Experiment(study, cohort, request.design, request.is_final)


def _hash_splits(request: RunRequest, cohort: Cohort) -> dict[str, str]:
    """Hash the user's own splits by content, since their file may move."""
    if request.is_final:
        return {}
    path = request.design.splits
    roles = read_split_roles(Path(path), cohort) if path else {}
    return {"--splits": compute_hash([(key, each.tolist()) for key, each in roles.items()])}


def _build_metadata(
    request: RunRequest, dataset: Dataset, plan: StudyPlan, experiment: Experiment
) -> RunMetadata:
    cohort, contrast = dataset.cohort, tuple(request.contrast or ()) or None
    settings = {
        name: value
        for each in (*dataset.options, *request.settings)
        for name, value in asdict(each).items()
        if name not in resume.PATH_SETTINGS
    }
    columns = {f"column {k}": compute_hash(list(v)) for k, v in cohort.table.cells.items()}
    sources = {**dataset.sources, "working_directory": str(Path.cwd())}
    sources |= {"splits": request.design.splits} if request.design.splits else {}
    return RunMetadata(
        study=plan.name,
        recipe="paper" if request.config.is_published else "default",
        settings={**settings, **plan.settings},
        sources=sources,
        inputs={**plan.inputs, **columns, **_hash_splits(request, cohort)},
        methods=dict.fromkeys(request.methods, ""),
        contrast=contrast,
        planned_contrast=contrast,
        fingerprint=compute_fingerprint(cohort.scans),
        classes=cohort.classes,
        positive=cohort.positive,
        synthetic=cohort.synthetic,
        versions={"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
        devices=tuple(device.device_kind for device in jax.devices()),
        jobs=tuple(experiment.jobs),
        decisions=cohort.decisions,
        task=cohort.task,
    )


def _require_same_code(request: RunRequest, directory: RunDirectory) -> None:
    stored = directory.read_metadata().methods if directory.has_run else {}
    differences = [
        f"the code of {name} has changed"
        for name, method in request.methods.items()
        if name in stored and not plugins.matches_code_hash(stored[name], method)
    ]
    resume.raise_if_changed(directory, differences)


def execute_study(request: RunRequest, dataset: Dataset, plan: StudyPlan) -> Results:
    """Run every job of a study that is not done yet.

    Args:
        request: The methods, the settings and the run directory.
        dataset: The result of `request.prepare`.
        plan: The study's part.

    Returns:
        All finished jobs of the run, including those of earlier calls.
    """
    experiment, directory = build_experiment(request, dataset, plan), request.directory
    metadata = _build_metadata(request, dataset, plan, experiment)
    if directory is None:
        results = experiment.run_in_memory()
        return replace(results, metadata=replace(metadata, definitions=plan.define_methods()))
    # Before any of the user's code is called, since it may modify its own global variables.
    _require_same_code(request, directory)
    hashes = {name: plugins.compute_code_hash(method) for name, method in request.methods.items()}
    experiment.check()
    if devices.is_primary_host():
        with directory.lock():
            # Again under the lock: another command may have started a run here in the meantime.
            request.check(dataset.options)
            metadata = replace(metadata, methods=hashes, definitions=plan.define_methods())
            resume.start_run(directory, experiment, metadata, plan.build_reference())
    try:
        if request.execution.executor == "slurm":
            slurm.run_on_slurm(experiment, directory, request.execution, plan.jobs_per_task)
        else:
            run_locally(experiment, directory, request.execution, plan.prefers_workers)
    except (NumericalError, JobError):
        with suppress(InputError):  # No job has finished.
            directory.write_tables()
        raise
    # A barrier, so that other hosts read the directory after the last job is stored.
    devices.broadcast_from_primary_host(True)
    return directory.write_tables() if devices.is_primary_host() else directory.read_results()
