"""Starting a run directory, or resuming one that holds the same experiment."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace

import pandas as pd

from brainpace.data.cohort import Cohort
from brainpace.errors import format_items, require
from brainpace.evaluation.cross_validation import Experiment
from brainpace.evaluation.metadata import RunMetadata
from brainpace.evaluation.results import build_splits_table
from brainpace.evaluation.splits import make_splits
from brainpace.io.console import print_status
from brainpace.io.files import Arrays, write_arrays
from brainpace.io.tables import write_csv
from brainpace.runs.directory import IDENTITY_COLUMNS, DamagedFileError, RunDirectory
from brainpace.settings import Settings

# Files may move, so their contents are compared through `RunMetadata.inputs`.
PATH_SETTINGS = ("roi", "template", "atlas", "splits", "init_from", "reference_region")
_EXTENSIBLE_SETTINGS = ("repeats", "fold")


def require_usable_directory(directory: RunDirectory) -> None:
    """Raise `InputError` if the path holds anything other than a run."""
    path = directory.path
    require(not path.is_file(), f"`output_directory` {path} is a file. Name a new directory.")
    is_run = directory.has_run or (path / ".locks").is_dir()
    require(
        is_run or not path.exists() or not any(path.iterdir()),
        f"`output_directory` {path} holds other files, and is not a run directory. "
        "Name a new or empty directory.",
    )


def raise_if_changed(directory: RunDirectory, differences: list[str]) -> None:
    """Raise an `InputError` that lists `differences`, if there are any."""
    require(
        not differences,
        f"{directory.path} holds a different run, which was not modified:\n  "
        + "\n  ".join(differences)
        + "\nUndo the change to resume it, or name a new `output_directory`.",
    )


def require_same_settings(directory: RunDirectory, settings: Iterable[Settings]) -> None:
    """Raise `InputError` if `directory` holds a run with other settings."""
    if not directory.has_run:
        return
    metadata, differences = directory.read_metadata(), []
    for current in settings:
        stored = metadata.restore(type(current))
        for name in (setting.name for setting in fields(current)):
            old, new = getattr(stored, name), getattr(current, name)
            if old != new and name not in PATH_SETTINGS + _EXTENSIBLE_SETTINGS:
                differences.append(f"`{name}`: was {old!r}, is now {new!r}")
    raise_if_changed(directory, differences)


def adopt_class_order(directory: RunDirectory, cohort: Cohort) -> Cohort:
    """Order the classes as a stored run does. Format 1 sorted them, whatever `classes` said."""
    classes = directory.read_metadata().classes if directory.has_run else ()
    if classes == cohort.classes or set(classes) != set(cohort.classes):
        return cohort
    positive = None if cohort.positive is None else classes.index(cohort.classes[cohort.positive])
    return replace(cohort, classes=classes, positive=positive)


def _list_changed_scans(stored: Cohort, current: Cohort) -> list[str]:
    old, new = (
        {tuple(row[:2]): row[2:] for row in cohort.scans[IDENTITY_COLUMNS].to_numpy()}
        for cohort in (stored, current)
    )
    names = {
        (row.person, row.session_id): f"{row.participant_id} {row.session_id}".strip()
        for row in pd.concat([stored.scans, current.scans]).itertuples()
    }
    changes = {"scans removed": old.keys() - new.keys(), "scans added": new.keys() - old.keys()}
    for index, column in enumerate(IDENTITY_COLUMNS[2:]):
        shared_keys = old.keys() & new.keys()
        changes[f"{column} changed"] = {k for k in shared_keys if old[k][index] != new[k][index]}
    differences = [
        f"{change}: {format_items(sorted(names[key] for key in keys))}"
        for change, keys in changes.items()
        if keys
    ]
    # Stored jobs refer to scans by index.
    return differences or (["the order of the scans changed"] if list(old) != list(new) else [])


def _list_changed_inputs(stored: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    return [
        f"the input {name} has changed"
        for name, value in current.items()
        if stored.get(name, value) != value
    ]


def _write_cohort(directory: RunDirectory, cohort: Cohort, reference: Arrays) -> None:
    write_csv(directory.path / "cohort.csv", cohort.scans)
    write_csv(directory.path / "left_out.csv", cohort.left_out)
    write_arrays(directory.path / "models" / "reference.npz", reference)


def _discard_damaged_jobs(directory: RunDirectory, experiment: Experiment) -> None:
    for job in filter(directory.is_done, experiment.jobs):
        try:
            directory.read_job_result(job)
            directory.load_model(job)
        except DamagedFileError as error:
            print_status(f"{error.path} is damaged. Recomputing {job}.")
            directory.get_job_path("jobs", job, ".npz").unlink()


def _merge_with_stored_run(
    directory: RunDirectory, experiment: Experiment, metadata: RunMetadata, reference: Arrays
) -> RunMetadata:
    stored, is_damaged = directory.read_metadata(), False
    if stored.task != metadata.task:
        raise_if_changed(directory, [f"`task`: was {stored.task!r}, is now {metadata.task!r}"])
    try:
        differences = _list_changed_scans(directory.read_cohort(), experiment.cohort)
        directory.read_reference()
    except DamagedFileError as error:
        is_damaged = True
        differences = [] if stored.fingerprint == metadata.fingerprint else ["the scans changed"]
        print_status(f"{error.path} is damaged. Rewriting it.")
    raise_if_changed(directory, differences or _list_changed_inputs(stored.inputs, metadata.inputs))
    if is_damaged:
        _write_cohort(directory, experiment.cohort, reference)
    _discard_damaged_jobs(directory, experiment)
    if metadata.contrast and metadata.contrast != stored.contrast:
        finished_methods = {job.method for job in stored.jobs if directory.is_done(job)}
        is_post_hoc = finished_methods.issuperset(metadata.contrast)
        planned = stored.planned_contrast if is_post_hoc else metadata.contrast
        stored = replace(stored, contrast=metadata.contrast, planned_contrast=planned)
    return replace(
        stored,
        settings=metadata.settings,
        sources=metadata.sources,
        inputs={**stored.inputs, **metadata.inputs},
        methods={**stored.methods, **metadata.methods},
        definitions={**stored.definitions, **metadata.definitions},
        jobs=tuple(dict.fromkeys(stored.jobs + metadata.jobs)),
    )


def start_run(
    directory: RunDirectory, experiment: Experiment, metadata: RunMetadata, reference: Arrays
) -> None:
    """Record a new run, or add the experiment's new jobs to the stored one.

    Damaged files are rewritten, and damaged jobs are marked as not done. The caller holds
    `directory.lock()`.

    Args:
        directory: The run directory.
        experiment: The jobs to run.
        metadata: The description of `experiment`.
        reference: What prediction needs to know of the training data, besides the models.

    Raises:
        InputError: If the directory holds a run on other scans or inputs.
    """
    cohort = experiment.cohort
    if directory.has_run:
        metadata = _merge_with_stored_run(directory, experiment, metadata, reference)
    else:
        _write_cohort(directory, cohort, reference)
    if experiment.is_final:
        return  # It has no test fold, so it is in none of the run's tables.
    requested = {(job.repeat, job.fold) for job in metadata.jobs}
    full_design = replace(experiment.design, repeats=max(requested)[0] + 1, fold=None)
    splits = make_splits(cohort, full_design, experiment.study.validation_parts)
    table = build_splits_table(cohort, (s for s in splits if (s.repeat, s.fold) in requested))
    write_csv(directory.path / "splits.csv", table)
    settings = {**metadata.settings, "repeats": full_design.repeats}
    directory.write_metadata(replace(metadata, settings=settings))
