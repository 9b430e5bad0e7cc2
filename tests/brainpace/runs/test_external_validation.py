import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from brainpace import ExternalValidation, Results
from brainpace.data.cohort import build_cohort
from brainpace.evaluation.statistics import HeldOutPredictions
from brainpace.runs.external_validation import compute_metric_interval, resample_metrics


def build_predictions(labels, logits):
    outputs = np.column_stack([expit(-logits), expit(logits)])
    return HeldOutPredictions(np.arange(len(labels)), labels, outputs, outputs)


def build_validation(labels, logits_by_method, groups=None, sites=None):
    cohort = build_cohort(len(labels), labels, groups, sites, positive=1)
    return ExternalValidation(
        run=Results(cohort, (), {}),
        cohort=cohort,
        is_training=np.zeros(len(labels), bool),
        predictions={k: build_predictions(labels, v) for k, v in logits_by_method.items()},
        models=dict.fromkeys(logits_by_method, "the final model"),
    )


@pytest.fixture
def sample():
    labels = np.arange(200) % 2
    return labels, labels - 0.5 + np.random.default_rng(0).normal(0, 0.6, 200)


@pytest.mark.parametrize("visit_count", [1, 4])
def test_accuracy_interval_is_wilson_interval_over_participants(sample, visit_count):
    labels, logits = sample
    expected = stats.binomtest(((logits > 0) == labels).sum(), 200).proportion_ci(method="wilson")
    groups = np.repeat(np.arange(200), visit_count)
    metrics = build_validation(labels[groups], {"a": logits[groups]}, groups).metrics
    actual = metrics.set_index("metric").loc["accuracy"]
    assert (actual["scans"], actual["participants"]) == (200 * visit_count, 200)
    np.testing.assert_allclose([actual["low"], actual["high"]], expected, atol=0.004)


def test_perfect_score_has_interval_of_smallest_class():
    labels = np.repeat([0, 1], [30, 5])
    metrics = build_validation(labels, {"a": labels - 0.5}).metrics.set_index("metric")
    expected = stats.binomtest(5, 5).proportion_ci(method="wilson")
    np.testing.assert_allclose(list(metrics.loc["sensitivity", ["low", "high"]]), expected)


def test_one_class_site_has_no_balanced_accuracy(sample):
    labels, logits = sample
    sites = np.where(np.arange(200) == 1, "single", "other")
    metrics = build_validation(labels, {"a": logits}, sites=sites).metrics
    single = metrics[metrics["site"] == "single"].set_index("metric")[["value", "low", "high"]]
    assert single.loc[["balanced_accuracy", "auc", "specificity"]].isna().all(axis=None)
    assert single.loc["sensitivity", "high"] - single.loc["sensitivity", "low"] > 0.7


def test_difference_interval_matches_paired_t_test(sample):
    labels, logits = sample
    table = build_validation(labels, {"a": logits, "b": logits + 0.3, "c": logits}).differences
    is_correct = [((values > 0) == labels).astype(float) for values in (logits + 0.3, logits)]
    actual = table.set_index(["method", "metric"])[["low", "high"]]
    expected = stats.ttest_rel(*is_correct).confidence_interval()
    np.testing.assert_allclose(actual.loc["b", "accuracy"], expected, atol=0.004)
    assert actual.loc["c"].isna().all(axis=None)


def test_mae_interval_covers_true_value_with_repeated_visits():
    rng, groups, covered_count = np.random.default_rng(0), np.repeat(np.arange(30), 3), 0
    for _ in range(100):
        targets = rng.normal(size=30)[groups]
        outputs = (targets + rng.normal(size=30)[groups])[:, None]
        predictions = HeldOutPredictions(np.arange(90), targets, outputs, outputs)
        values = resample_metrics(predictions, groups, None)["mae"]
        low, high = compute_metric_interval("mae", values, groups, targets)
        covered_count += low < np.sqrt(2 / np.pi) < high
    assert 89 <= covered_count <= 99  # Resampling scans would cover about 74.
