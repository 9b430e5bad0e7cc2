"""The scores of trained models on another cohort, with intervals."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.special import ndtri, stdtrit

from brainpace.data.cohort import Cohort
from brainpace.data.labels import Labels
from brainpace.evaluation.metrics import REGRESSION_METRICS
from brainpace.evaluation.results import Results
from brainpace.evaluation.statistics import (
    ALPHA,
    DRAW_COUNT,
    HeldOutPredictions,
    compute_regression_interval,
    compute_wilson_interval,
)

_MIN_VARIANCE = 1e-24
_METRIC_COLUMNS = ["method", "site", "metric", "scans", "participants", "value", "low", "high"]
_DIFFERENCE_COLUMNS = ["method", "baseline", "metric", "difference", "low", "high"]
Resampled = Float[np.ndarray, " 1+draws"]
"""A statistic on the sample itself, and then on each bootstrap draw."""


def resample_metrics(
    predictions: HeldOutPredictions, groups: Int[np.ndarray, " n"], positive: int | None
) -> dict[str, Resampled]:
    """Compute every metric on a sample and on bootstrap draws of its groups.

    Args:
        predictions: The predictions for n scans.
        groups: The participant or family of each scan, shape (n,).
        positive: The index of the patient class.

    Returns:
        Each metric by name, shape (1 + draws,). Equal `groups` give equal draws.
    """
    distinct, codes = np.unique(groups, return_inverse=True)
    count = len(distinct)
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), DRAW_COUNT)
    return predictions.compute_metrics(positive, np.vstack([np.ones(count), draws])[:, codes])


def _estimate_variance(values: Resampled, group_count: int) -> float:
    """Return the bootstrap variance, without its bias of (n - 1) / n; NaN for one group."""
    if group_count < 2:
        return np.nan
    return float(pd.Series(values[1:]).var() * group_count / (group_count - 1))


def compute_metric_interval(
    metric: str, values: Resampled, groups: Int[np.ndarray, " n"], labels: Labels
) -> tuple[float, float]:
    """Compute a metric's 95 % interval from its bootstrap variance.

    A fraction gets Wilson's interval at the sample size that the variance implies. If the draws do
    not vary, as for a perfect score, the sample size is that of the smallest class.

    Args:
        metric: The metric's name.
        values: Its entry in the result of `resample_metrics`.
        groups: The participant or family of each scan, shape (n,).
        labels: The class index or the target of each scan, shape (n,).

    Returns:
        The lower and the upper bound; NaN if the metric is undefined.
    """
    group_count = len(np.unique(groups))
    value, variance = float(values[0]), _estimate_variance(values, group_count)
    # Student's quantile in place of the normal one, since the variance is an estimate.
    variance *= float(stdtrit(group_count - 1, 1 - ALPHA / 2) / ndtri(1 - ALPHA / 2)) ** 2
    if metric in REGRESSION_METRICS:
        return compute_regression_interval(metric, values[0], variance, ALPHA)
    if variance > _MIN_VARIANCE:
        return compute_wilson_interval(value, value * (1 - value) / variance, ALPHA)
    min_class_size = pd.Series(groups).groupby(labels).nunique().min()
    return compute_wilson_interval(value, float(min_class_size), ALPHA)


def compute_t_interval(values: Resampled, group_count: int) -> tuple[float, float]:
    """Compute Student's 95 % interval from the bootstrap variance; NaN if the draws do not vary."""
    variance = _estimate_variance(values, group_count)
    if not variance > _MIN_VARIANCE:
        return np.nan, np.nan
    radius = stdtrit(group_count - 1, 1 - ALPHA / 2) * np.sqrt(variance)
    return float(values[0] - radius), float(values[0] + radius)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ExternalValidation:
    """A run's models, scored on the labeled scans of participants whom they were not trained on.

    Intervals are 95 % intervals for these trained models. They come from a bootstrap of
    participants, or of families if the cohort has them.

    Attributes:
        run: The run that trained the models.
        cohort: All new scans, with their labels mapped to the run's classes.
        is_training: Whether each scan is of a training participant, shape (n,).
        predictions: Each method's predictions. All methods have the same scans.
        models: For each method, a phrase such as "the final model".
        notes: What a reader of the results should know.
    """

    run: Results
    cohort: Cohort
    is_training: Bool[np.ndarray, " n"]
    predictions: Mapping[str, HeldOutPredictions]
    models: Mapping[str, str]
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<ExternalValidation: {', '.join(self.predictions)}; {self.is_scored.sum()} scans>"

    @cached_property
    def is_scored(self) -> Bool[np.ndarray, " n"]:
        """Whether each scan counts in the metrics, shape (n,)."""
        return np.isin(np.arange(len(self.cohort)), next(iter(self.predictions.values())).indices)

    def _iterate_sites(self, method: str) -> Iterator[tuple[str, HeldOutPredictions]]:
        """Yield the predictions for all scans as site "", and then those for each site."""
        predictions = self.predictions[method]
        yield "", predictions
        sites = self.cohort.scans["site"].to_numpy()[predictions.indices]
        for site in self.cohort.site_names:
            if (mask := sites == site).any():
                yield site, HeldOutPredictions(*(values[mask] for values in predictions))

    def _resample(self, predictions: HeldOutPredictions) -> dict[str, Resampled]:
        groups = self.cohort.group_indices[predictions.indices]
        return resample_metrics(predictions, groups, self.cohort.positive)

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """The columns method, site, metric, scans, participants, value, low and high.

        The site "" stands for all scans. A metric that needs an absent class is NaN.
        """
        records = []
        for method in self.predictions:
            for site, predictions in self._iterate_sites(method):
                indices = predictions.indices
                groups = self.cohort.group_indices[indices]
                counts = len(indices), len(np.unique(self.cohort.participant_indices[indices]))
                for metric, values in self._resample(predictions).items():
                    bounds = compute_metric_interval(metric, values, groups, predictions.labels)
                    records.append((method, site, metric, *counts, values[0], *bounds))
        return pd.DataFrame(records, columns=_METRIC_COLUMNS)

    @cached_property
    def differences(self) -> pd.DataFrame:
        """The columns method, baseline, metric, difference, low and high.

        Each method is compared with the first, on all scans and on the same bootstrap draws. The
        intervals are not adjusted for the number of comparisons.
        """
        (baseline, reference), *others = self.predictions.items()
        baseline_values = self._resample(reference) if others else {}
        group_count = len(np.unique(self.cohort.group_indices[reference.indices]))
        records = []
        for method, predictions in others:
            for metric, values in self._resample(predictions).items():
                differences = values - baseline_values[metric]
                bounds = compute_t_interval(differences, group_count)
                records.append((method, baseline, metric, differences[0], *bounds))
        return pd.DataFrame(records, columns=_DIFFERENCE_COLUMNS)
