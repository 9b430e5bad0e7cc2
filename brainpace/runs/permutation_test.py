"""The permutation test: the whole pipeline again, on labels shuffled within sites."""

from itertools import batched

import numpy as np
import pandas as pd

from brainpace.errors import InputError
from brainpace.evaluation.cross_validation import Experiment, TrainingCallback, TrainingSplit
from brainpace.evaluation.metrics import compute_metrics, compute_nan_mean, orient_scores
from brainpace.evaluation.results import Results, get_primary_metric
from brainpace.evaluation.splits import make_splits
from brainpace.io.console import track_progress
from brainpace.io.tables import read_csv, write_csv
from brainpace.runs.directory import RunDirectory
from brainpace.runtime.threads import map_in_threads

_SAVE_INTERVAL = 50
_KEY_TYPES = {"method": str, "jobs": int, "permutation": int}


def compute_null_scores(experiment: Experiment, permutation_index: int) -> dict[str, float]:
    """Return each method's mean primary metric on new folds of the shuffled labels."""
    study, cohort = experiment.study, experiment.cohort
    scores: dict[str, list[float]] = {method: [] for method in study.methods}
    for split in make_splits(cohort, experiment.design, study.validation_parts, permutation_index):
        for method, per_fold_scores in scores.items():
            model = study.fit(method, TrainingSplit.from_split(split), TrainingCallback()).model
            outputs = study.predict(method, model, split.test)
            metrics = compute_metrics(split.labels[split.test], outputs, cohort.positive)
            per_fold_scores.append(float(metrics[get_primary_metric(cohort.task)]))
    return {method: float(compute_nan_mean(np.array(each))) for method, each in scores.items()}


def read_permutations(directory: RunDirectory) -> pd.DataFrame:
    """Read permutations.csv; an empty table if the run has none."""
    metric = get_primary_metric(directory.read_metadata().task)
    path, columns = directory.path / "permutations.csv", [*_KEY_TYPES, metric]
    try:
        table = read_csv(path)[columns] if path.exists() else pd.DataFrame(columns=columns)
        return table.replace({metric: {"": "nan"}}).astype(_KEY_TYPES | {metric: float})
    except (ValueError, KeyError) as error:
        raise InputError(f"{path} is damaged. Delete it, and resume the run.") from error


def run_permutations(
    experiment: Experiment, directory: RunDirectory, count: int, use_threads: bool
) -> None:
    """Extend permutations.csv to `count` permutations of each method, saving periodically.

    Args:
        experiment: The study and the design to repeat.
        directory: The run directory.
        count: The total number of permutations.
        use_threads: Whether to run permutations concurrently, which suits small cohorts.
    """
    methods, job_count = experiment.study.methods, len(experiment.splits)
    stored = read_permutations(directory)
    is_usable = (stored["jobs"] == job_count) & stored["method"].isin(methods)
    method_counts = stored.loc[is_usable, "permutation"].value_counts()
    pending = [index for index in range(count) if method_counts.get(index, 0) < len(methods)]

    def compute_records(index: int) -> list[tuple[str, int, int, float]]:
        scores = compute_null_scores(experiment, index)
        return [(method, job_count, index, score) for method, score in scores.items()]

    records = (map_in_threads if use_threads else map)(compute_records, pending)
    for batch in batched(track_progress(records, "Permutations", len(pending)), _SAVE_INTERVAL):
        added = pd.DataFrame([record for part in batch for record in part], columns=stored.columns)
        with directory.lock():
            table = pd.concat([read_permutations(directory), added])
            table = table.drop_duplicates(["method", "jobs", "permutation"])
            write_csv(directory.path / "permutations.csv", table)


def compute_p_values(results: Results, permutations: pd.DataFrame) -> pd.DataFrame:
    """Test each method against the permutations that ran as many folds as it has.

    Args:
        results: The run's results.
        permutations: The table of `read_permutations`.

    Returns:
        A row for each method that has such permutations and a defined primary metric.
    """
    records, metric = [], results.primary_metric
    for method, scores in results.metrics.groupby("method", sort=False)[metric]:
        is_match = (permutations["method"] == method) & (permutations["jobs"] == len(scores))
        null_scores = permutations[metric][is_match].dropna()
        if len(null_scores) and scores.count():
            advantages = orient_scores(null_scores.to_numpy() - scores.mean(), metric)
            p = (1 + (advantages >= -1e-12).sum()) / (1 + len(null_scores))
            records.append((method, scores.mean(), null_scores.mean(), len(null_scores), p))
    columns = ["method", metric, "null_mean", "permutations", "p"]
    return pd.DataFrame(records, columns=columns)
