"""Several runs on the same splits, as one `Results` whose methods are named "run/method"."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from brainpace.data.cohort import Cohort
from brainpace.errors import format_items, require
from brainpace.evaluation.jobs import Job, JobResult
from brainpace.evaluation.results import Results
from brainpace.report.reporter import TableBlock, render_caption

Runs = Mapping[str, Results]
_SCAN_KEY = ["person", "session_id"]


def name_runs(runs: Results | Sequence[Results] | Runs) -> dict[str, Results]:
    """Name each run by the shortest distinct end of its path, or by its position."""
    values = runs.values() if isinstance(runs, Mapping) else runs
    items: list = list(values) if isinstance(values, Collection) else [values]
    require(
        items and all(isinstance(item, Results) for item in items),
        f"`results` must be one or more Results, as `open_run` returns; got {runs!r}.",
    )
    if isinstance(runs, Mapping):
        return {str(name): results for name, results in runs.items()}
    paths = [
        run.directory.resolve() if run.directory else Path(f"run{number}")
        for number, run in enumerate(items, 1)
    ]
    repeated = [path for index, path in enumerate(paths) if path in paths[:index]]
    require(not repeated, f"The run {format_items(repeated)} was given more than once.")
    part_count = 1
    while len({path.parts[-part_count:] for path in paths}) < len(paths):
        part_count += 1
    names = [Path(*path.parts[-part_count:]).as_posix() for path in paths]
    return dict(zip(names, items, strict=True))


def qualify_method(run_name: str, method: str) -> str:
    """Return the name that `method` of one run has among several runs."""
    return f"{run_name}/{method}"


def _get_scan_keys(cohort: Cohort) -> pd.MultiIndex:
    return pd.MultiIndex.from_frame(cohort.scans[_SCAN_KEY])


def _format_scans(cohort: Cohort, selection: np.ndarray) -> str:
    scans = cohort.scans.iloc[selection]
    return format_items(list((scans["participant_id"] + " " + scans["session_id"]).str.strip()), 4)


def _list_cohort_differences(first: Cohort, other: Cohort, names: Sequence[str]) -> Iterator[str]:
    tasks = [
        f"{c.task} of {format_items(c.classes)}" if c.classes else c.task for c in (first, other)
    ]
    if first.classes != other.classes:
        yield f"the tasks are {tasks[0]} and {tasks[1]}"
        return
    if first.positive != other.positive:
        yield "the positive class differs"
    keys = [_get_scan_keys(first), _get_scan_keys(other)]
    is_unshared = [~keys[0].isin(keys[1]), ~keys[1].isin(keys[0])]
    for cohort, mask, name in zip((first, other), is_unshared, names, strict=True):
        if mask.any():
            yield f"scans only in {name}: {_format_scans(cohort, mask)}"
    if any(mask.any() for mask in is_unshared):
        return
    order = keys[1].get_indexer(keys[0])
    for column, expected, actual in (
        ("label", first.labels, other.labels),
        ("site", first.scans["site"].to_numpy(), other.scans["site"].to_numpy()),
        ("group", first.group_indices, other.group_indices),
    ):
        if (mask := expected != actual[order]).any():
            yield f"the {column} differs for {_format_scans(first, mask)}"


def _reindex_results(results: Results, cohort: Cohort) -> Results:
    """Express the jobs of `results` in the row order of `cohort`, which has the same scans."""
    positions = _get_scan_keys(cohort).get_indexer(_get_scan_keys(results.cohort))
    job_results = {
        job: result._replace(
            train=positions[result.train],
            validation=positions[result.validation],
            test=positions[result.test],
            labels=result.labels[np.argsort(positions)],
        )
        for job, result in results.job_results.items()
    }
    return replace(results, cohort=cohort, job_results=job_results)


def _compare_folds(first: JobResult, other: JobResult, cohort: Cohort) -> str:
    """Name the first difference of two folds. A validation part counts as training data."""
    training = [np.r_[result.train, result.validation] for result in (first, other)]
    for part, indices in (
        ("test set", np.setxor1d(first.test, other.test)),
        ("training set", np.setxor1d(training[0], training[1])),
        ("test labels", first.test[(first.labels != other.labels)[first.test]]),
    ):
        if len(indices):
            return f"a difference in the {part}: {_format_scans(cohort, indices)}"
    return ""


def _list_split_differences(first: Results, other: Results, names: Sequence[str]) -> Iterator[str]:
    planned = [{job[1:] for job in results.metadata.jobs} for results in (first, other)]
    for name, keys in zip(names, (planned[0] - planned[1], planned[1] - planned[0]), strict=True):
        if keys:
            yield f"(repeat, fold) only in {name}: {format_items(sorted(keys), 4)}"
    folds = [{job[1:]: r for job, r in results.job_results.items()} for results in (first, other)]
    for key in sorted(folds[0].keys() & folds[1].keys()):
        if difference := _compare_folds(folds[0][key], folds[1][key], first.cohort):
            yield f"repeat {key[0]}, fold {key[1]} has {difference}"
            return


def _require_no_differences(differences: Iterator[str], subject: str, remedy: str) -> None:
    lines = list(differences)
    require(not lines, "\n  ".join([f"{subject}, so they cannot be compared:", *lines]) + remedy)


def combine_runs(runs: Runs) -> Results:
    """Merge runs that have the same scans, labels and folds.

    The scans' contents and the training labels may differ, so that one modality can be compared
    with another, and noisy labels with clean ones.

    Args:
        runs: The runs by name.

    Returns:
        Results with the first run's cohort and settings, and no directory.

    Raises:
        InputError: If the cohorts or the splits differ. The message lists the differences.
    """
    first_name, first = next(iter(runs.items()))
    aligned: dict[str, Results] = {}
    for name, results in runs.items():
        _require_no_differences(
            _list_cohort_differences(first.cohort, results.cohort, (first_name, name)),
            f"The runs {first_name} and {name} have different cohorts",
            "",
        )
        results = _reindex_results(results, first.cohort)
        # Against every earlier run, since the first may lack a finished job of some fold.
        for earlier_name, earlier in aligned.items():
            _require_no_differences(
                _list_split_differences(earlier, results, (earlier_name, name)),
                f"The runs {earlier_name} and {name} have different splits",
                "\nGive both the same `seed`, `folds` and `repeats`, or the same `splits`.",
            )
        aligned[name] = results
    job_results = {
        Job(qualify_method(name, job.method), job.repeat, job.fold): result
        for name, results in aligned.items()
        for job, result in results.job_results.items()
    }
    methods = tuple(qualify_method(name, m) for name, run in runs.items() for m in run.methods)
    require(len(set(methods)) == len(methods), f"Rename the runs: {methods} has a name twice.")
    cohort = replace(first.cohort, synthetic=any(run.cohort.synthetic for run in runs.values()))
    return Results(cohort, methods, job_results, first.metadata)


def _format_setting(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value)) or "none"
    return "none" if value is None else str(value)


def build_settings_table(runs: Runs) -> TableBlock:
    """Tabulate the settings, inputs and software that are not the same in all runs."""
    columns, scan_sets = {}, []
    source_keys = sorted(
        {key for run in runs.values() for key in run.metadata.sources} - {"working_directory"}
    )
    for name, results in runs.items():
        metadata = results.metadata
        values: dict[str, object] = {"study": metadata.study, **metadata.settings}
        values |= {key: metadata.sources.get(key) for key in source_keys}
        values["devices"] = sorted(set(metadata.devices))
        values |= {f"{key} version": metadata.versions[key] for key in ("brainpace", "jax")}
        scan_sets.append(set(results.cohort.scans.get("content", ())))
        values["scan contents"] = f"as in {list(runs)[scan_sets.index(scan_sets[-1])]}"
        columns[name] = {key: _format_setting(value) for key, value in values.items()}
    cells = pd.DataFrame(columns)
    if len({results.metadata.study for results in runs.values()}) > 1:
        cells = cells.dropna()  # Most settings belong to one study.
    # A setting that is newer than one run, and that no other run uses, is no difference.
    cells = cells[~cells.fillna("none").isin(["none", "False"]).all(axis=1)].fillna("not recorded")
    cells = cells[cells.nunique(axis=1) > 1].rename_axis("Setting")
    return TableBlock("runs", render_caption("runs"), cells.reset_index(allow_duplicates=True))
