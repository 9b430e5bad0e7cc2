"""Confidence intervals and paired tests that allow for overlapping training sets."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, Real
from scipy.special import ndtri, stdtr, stdtrit

from brainpace.data.labels import is_continuous
from brainpace.errors import format_items, require
from brainpace.evaluation.jobs import JobResult
from brainpace.evaluation.metrics import compute_metrics, compute_nan_mean
from brainpace.evaluation.results import Results

ALPHA = 0.05
DRAW_COUNT = 1000
_POWER = 0.8
_MIN_STANDARD_DEVIATION = 1e-12


class PairedTest(NamedTuple):
    """A paired test between two methods. Differences are in the metric's unit, never in percent.

    Attributes:
        difference: The mean difference over folds.
        low: The lower bound of its 95 % interval; NaN if the folds do not vary.
        high: The upper bound.
        p: The two-sided p-value.
        fold_count: The number of distinct test sets.
        detectable_difference: The true difference that `fold_count` folds detect with 80 % power.
        min_detectable_difference: The same in the limit of many repeats.
    """

    difference: float
    low: float
    high: float
    p: float
    fold_count: int
    detectable_difference: float
    min_detectable_difference: float


class HeldOutPredictions(NamedTuple):
    """Predictions for test scans. `indices` are rows of the cohort."""

    indices: Int[np.ndarray, " n"]
    labels: Real[np.ndarray, " n"]
    probabilities: Float[np.ndarray, "n classes"]
    decision_scores: Float[np.ndarray, "n classes"]

    def compute_metrics(
        self, positive: int | None, weights: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Compute every metric, for each row of `weights`, shape (*draws, n)."""
        return compute_metrics(
            self.labels, self.probabilities, positive, weights, decision_scores=self.decision_scores
        )


def pool_predictions(job_results: Iterable[JobResult]) -> HeldOutPredictions:
    """Concatenate the test predictions of `job_results`."""
    parts = [(r.test, r.labels[r.test], r.probabilities, r.decision_scores) for r in job_results]
    return HeldOutPredictions(*map(np.concatenate, zip(*parts, strict=True)))


def run_corrected_t_test(
    differences: Float[np.ndarray, " folds"], test_train_ratio: float
) -> PairedTest:
    """Run the corrected resampled t-test of Nadeau and Bengio (2003).

    Args:
        differences: The paired difference on each distinct test set, shape (folds,).
        test_train_ratio: The test set's size divided by the training set's.

    Returns:
        The test. With one fold or constant differences, its interval is NaN.
    """
    fold_count, mean = len(differences), float(np.mean(differences))
    standard_deviation = float(np.std(differences, ddof=1)) if fold_count > 1 else 0.0
    if standard_deviation < _MIN_STANDARD_DEVIATION:
        p = 1.0 if fold_count > 1 and abs(mean) < _MIN_STANDARD_DEVIATION else np.nan
        return PairedTest(mean, np.nan, np.nan, p, fold_count, np.nan, np.nan)
    standard_error = standard_deviation * np.sqrt(1 / fold_count + test_train_ratio)
    min_standard_error = standard_deviation * np.sqrt(test_train_ratio)
    critical_value = stdtrit(fold_count - 1, 1 - ALPHA / 2)
    return PairedTest(
        mean,
        float(mean - critical_value * standard_error),
        float(mean + critical_value * standard_error),
        float(2 * stdtr(fold_count - 1, -abs(mean) / standard_error)),
        fold_count,
        float((critical_value + stdtrit(fold_count - 1, _POWER)) * standard_error),
        float((ndtri(1 - ALPHA / 2) + ndtri(_POWER)) * min_standard_error),
    )


def adjust_holm(p_values: Float[np.ndarray, " tests"]) -> Float[np.ndarray, " tests"]:
    """Apply Holm's adjustment. A NaN stays NaN, and still counts as a test."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    scaled = p_values[order] * np.arange(len(p_values), 0, -1)
    adjusted[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return adjusted


def _average_identical_test_sets(values: np.ndarray, test_sets: list[np.ndarray]) -> np.ndarray:
    """Average the rows of `values` that share a test set, as repeats of a site split do."""
    keys = np.array([np.sort(indices).tobytes() for indices in test_sets], object)
    return pd.DataFrame(values).groupby(keys, sort=False).mean().to_numpy()


def _compute_test_train_ratio(results: Results) -> float:
    """Use the folds' own sizes, since predefined splits need not cover the cohort."""
    folds = results.job_results.values()
    return sum(len(r.test) for r in folds) / sum(len(r.train) + len(r.validation) for r in folds)


def compare_methods(
    results: Results, method: str, baseline: str, metric: str | None = None
) -> PairedTest | None:
    """Test whether two methods differ, by the corrected resampled t-test.

    The test uses the folds in which `metric` is defined for both methods. Repeats that have the
    same test set, as under `split="site"`, are averaged and count as one fold.

    Args:
        results: A run that has both methods.
        method: The method whose score comes first in the difference.
        baseline: The method whose score is subtracted.
        metric: A metric column of `results.metrics`; by default balanced accuracy, or the MAE of a
            regression, for which a negative difference favors `method`.

    Returns:
        The test of `method` minus `baseline`, or None if they have no such fold in common.

    Raises:
        InputError: If a method or the metric is unknown.
    """
    metric = metric or results.primary_metric
    for name, value, choices in (
        ("method", method, results.methods),
        ("baseline", baseline, results.methods),
        ("metric", metric, results.metric_names),
    ):
        require(
            value in choices, f"`{name}` must be one of {format_items(choices, 20)}; got {value!r}."
        )
    scores = results.metrics.pivot(index=["repeat", "fold"], columns="method", values=metric)
    differences = (scores[method] - scores[baseline]).dropna()
    if differences.empty:
        return None
    test_sets = {job[1:]: r.test for job, r in results.get_method_results(method).items()}
    shared_test_sets = [test_sets[key] for key in differences.index]
    return run_corrected_t_test(
        _average_identical_test_sets(differences.to_numpy(), shared_test_sets)[:, 0],
        _compute_test_train_ratio(results),
    )


def _average_by_participant(
    predictions: HeldOutPredictions, participant_indices: np.ndarray
) -> HeldOutPredictions:
    """Merge a participant's scans into one case: those of one class, or all for a regression."""
    keys, labels = [participant_indices[predictions.indices]], pd.Series(predictions.labels)
    if is_continuous(predictions.labels):
        labels = labels.groupby(keys).transform("mean")
    keys.append(labels.to_numpy())
    score_groups = [pd.DataFrame(values).groupby(keys) for values in predictions[2:]]
    return HeldOutPredictions(
        *(
            pd.Series(values).groupby(keys).first().to_numpy()
            for values in (predictions.indices, labels)
        ),
        # Clipping undoes the rounding error of a mean of equal scores, which would break ties.
        *(
            np.clip(g.mean().to_numpy(), g.min().to_numpy(), g.max().to_numpy())
            for g in score_groups
        ),
    )


def estimate_variance(
    scores: Float[np.ndarray, " folds"],
    resampled_scores: Float[np.ndarray, "folds draws"],
    test_train_ratio: float,
) -> float:
    """Estimate the variance of the mean of `scores` over cohorts, training included.

    A participant affects a cross-validated score as a test case and as a training case. A bootstrap
    with fixed models measures the first effect only, and without signal the two are about equal.
    So its variance is multiplied by `2 + test_train_ratio`, which is the factor of Nadeau and
    Bengio's correction for one k-fold cross-validation.

    Args:
        scores: A metric on each distinct test set, shape (folds,).
        resampled_scores: The same under each bootstrap draw, shape (folds, draws). A NaN marks
            a draw that lacks a class.
        test_train_ratio: The test set's size divided by the training set's.

    Returns:
        The corrected bootstrap variance, plus the variance that folds show beyond their sampling
        noise, as unstable training or heterogeneous sites cause.
    """
    bootstrap_variance = pd.Series(compute_nan_mean(resampled_scores, 0)).var()
    sampling_variance = pd.DataFrame(resampled_scores).var(axis=1).mean()
    excess_variance = np.fmax(pd.Series(scores).var() - sampling_variance, 0)
    return float((2 + test_train_ratio) * bootstrap_variance + excess_variance / len(scores))


def compute_wilson_interval(mean: float, sample_size: float, alpha: float) -> tuple[float, float]:
    """Compute Wilson's two-sided interval for a fraction, which stays within [0, 1]."""
    shrinkage = ndtri(1 - alpha / 2) ** 2 / sample_size
    center = mean + shrinkage / 2
    radius = np.sqrt(shrinkage * mean * (1 - mean) + shrinkage**2 / 4)
    low, high = np.clip(np.array([center - radius, center + radius]) / (1 + shrinkage), 0, 1)
    return float(low), float(high)


def compute_regression_interval(
    metric: str, mean: float, variance: float, alpha: float
) -> tuple[float, float]:
    """Compute a two-sided normal interval on a scale that keeps it within the metric's range.

    Args:
        metric: "mae" or "rmse", on the log scale; "r2", on the log scale of 1 - R²; or
            "pearson_r", on Fisher's z scale.
        mean: The estimate.
        variance: Its variance, which the delta method transforms.
        alpha: One minus the coverage.

    Returns:
        The lower and the upper bound.
    """
    radius = ndtri(1 - alpha / 2) * np.sqrt(variance) * np.array([-1, 1])
    with np.errstate(all="ignore"):  # A perfect fit has no interval.
        if metric == "pearson_r":
            low, high = np.tanh(np.arctanh(mean) + radius / (1 - mean**2))
        elif metric == "r2":
            low, high = 1 - (1 - mean) * np.exp(-radius / (1 - mean))
        else:
            low, high = mean * np.exp(radius / mean)
    return float(low), float(high)


def _summarize_metric(
    results: Results,
    metric: str,
    values: np.ndarray,
    test_sets: list[np.ndarray],
    min_class_size: int,
) -> list[float]:
    """Summarize `values`, shape (folds, 1 + draws), whose first column is not resampled."""
    scores = pd.Series(values[:, 0])
    if not scores.count():
        return [np.nan] * 6
    distinct = _average_identical_test_sets(values, test_sets)
    distinct = distinct[np.isfinite(distinct[:, 0])]
    mean, ratio = scores.mean(), _compute_test_train_ratio(results)
    variance = estimate_variance(distinct[:, 0], distinct[:, 1:], ratio)
    alphas = ALPHA, ALPHA / len(results.methods)
    if results.is_regression:
        intervals = [compute_regression_interval(metric, mean, variance, a) for a in alphas]
        return [mean, scores.std(), *intervals[0], *intervals[1]]
    # A perfect or constant classifier has no bootstrap variance, but its sample is still finite.
    has_variance = variance > _MIN_STANDARD_DEVIATION**2
    sample_size = mean * (1 - mean) / variance if has_variance else float(min_class_size)
    intervals = [compute_wilson_interval(mean, sample_size, alpha) for alpha in alphas]
    return [mean, scores.std(), *intervals[0], *intervals[1]]


def compute_intervals(results: Results, by_participant: bool = False) -> pd.DataFrame:
    """Compute each metric's mean over folds, with 95 % confidence intervals.

    Each is a Wilson interval at the effective sample size that `estimate_variance` implies, or
    for a regression `compute_regression_interval`. Folds in which a metric is undefined are
    skipped.

    Args:
        results: The finished jobs.
        by_participant: Average the predictions for each participant's scans first.

    Returns:
        A row for each method and metric, with the columns method, metric, mean, sd, low, high,
        simultaneous_low and simultaneous_high. The last two hold for all methods at once
        (Bonferroni), and so for a method that was selected by its score.
    """
    cohort, records = results.cohort, []
    groups = cohort.group_indices
    group_count = groups.max() + 1
    rng = np.random.default_rng(0)
    draws = rng.multinomial(group_count, np.full(group_count, 1 / group_count), DRAW_COUNT)
    weights = np.vstack([np.ones(group_count), draws])
    for method in results.methods:
        job_results = list(results.get_method_results(method).values())
        pooled, test_sets = pool_predictions(job_results), [r.test for r in job_results]
        class_sizes = pd.Series(groups[pooled.indices]).groupby(pooled.labels).nunique()
        min_class_size = int(class_sizes.min())
        folds = [pool_predictions([job_result]) for job_result in job_results]
        if by_participant:
            folds = [_average_by_participant(fold, cohort.participant_indices) for fold in folds]
        scores = [f.compute_metrics(cohort.positive, weights[:, groups[f.indices]]) for f in folds]
        for metric in results.metric_names:
            values = np.array([fold_scores[metric] for fold_scores in scores])
            summary = _summarize_metric(results, metric, values, test_sets, min_class_size)
            records.append((method, metric, *summary))
    bounds = ["low", "high", "simultaneous_low", "simultaneous_high"]
    return pd.DataFrame(records, columns=["method", "metric", "mean", "sd", *bounds])
