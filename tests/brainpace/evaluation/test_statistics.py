import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from simulated_results import simulate_results

from brainpace import Design, InputError, compare_methods
from brainpace.evaluation.statistics import (
    adjust_holm,
    compute_intervals,
    compute_wilson_interval,
    run_corrected_t_test,
)

COVERAGE_BENCHMARK = Path(__file__).parents[3] / "benchmarks/interval_coverage.py"


def get_interval(results, metric="balanced_accuracy", **kwargs):
    return compute_intervals(results, **kwargs).set_index("metric").loc[[metric]].iloc[0]


def simulate_fold_differences(rng, size=100, repeat_count=5):
    """Compare two nearest-mean classifiers with equally informative features on a new cohort."""
    labels = np.arange(size) % 2
    features = rng.normal(size=(2, size, 5)) + 0.4 * labels[:, None]
    for _ in range(repeat_count):
        folds = np.repeat(rng.permutation(size // 2) % 5, 2)
        for is_test in folds == np.arange(5)[:, None]:
            means = [features[:, ~is_test & (labels == c)].mean(1, keepdims=True) for c in (0, 1)]
            distances = [np.square(features[:, is_test] - mean).sum(2) for mean in means]
            yield np.subtract(*(np.argmin(distances, axis=0) == labels[is_test]).mean(1))


def test_corrected_t_test_holds_level_where_plain_test_fails():
    rng = np.random.default_rng(0)
    cohorts = np.array([list(simulate_fold_differences(rng)) for _ in range(600)])
    rejection_rate = np.mean([run_corrected_t_test(each, 1 / 4).p < 0.05 for each in cohorts])
    assert 0.01 < rejection_rate < 0.075
    assert np.mean(stats.ttest_1samp(cohorts, 0, axis=1).pvalue < 0.05) > 0.3


def test_corrected_t_test_without_overlap_matches_student():
    differences = np.array([0.1, 0.3, -0.05, 0.2])
    actual, expected = run_corrected_t_test(differences, 0.0), stats.ttest_1samp(differences, 0)
    assert (actual.p, actual.low, actual.high) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval())
    )


def test_adjust_holm_matches_worked_example():
    assert adjust_holm(np.array([0.04, 0.01, 0.03, 0.5])) == pytest.approx([0.09, 0.04, 0.09, 0.5])


@pytest.mark.parametrize("success_count", [0, 7, 20])
def test_wilson_interval_matches_scipy(success_count):
    expected = stats.binomtest(success_count, 20).proportion_ci(0.99, "wilson")
    assert compute_wilson_interval(success_count / 20, 20.0, 0.01) == pytest.approx(expected)


@pytest.mark.parametrize(("method_count", "cohort_count"), [(1, 500), (5, 200)])
def test_interval_holds_level_on_null_cohorts(method_count, cohort_count):
    benchmark, rng = runpy.run_path(COVERAGE_BENCHMARK), np.random.default_rng(0)
    simulate, check = benchmark["simulate_null_cohort"], benchmark["check_intervals"]
    outcomes = [check(simulate(rng, 60, 20, 1, method_count)) for _ in range(cohort_count)]
    fixed_model_rate, reported_rate = np.mean(outcomes, axis=0)
    assert reported_rate <= 0.025
    assert fixed_model_rate > 0.04


@pytest.mark.parametrize("visits", [1, 4])
@pytest.mark.parametrize("by_participant", [False, True])
def test_intervals_count_participants_not_scans(visits, by_participant):
    results = simulate_results({"simple": 0.8}, size=500, visits=visits)
    row = get_interval(results, by_participant=by_participant)
    standard_error = np.sqrt(2.25 * row["mean"] * (1 - row["mean"]) / 500)
    assert row["high"] - row["low"] == pytest.approx(2 * 1.96 * standard_error, rel=0.15)


def test_intervals_resample_families():
    results = simulate_results({"simple": 0.8}, size=100, visits=4)
    scans = results.cohort.scans
    families = scans.assign(group=scans["person"], person=[f"{i:03}" for i in range(len(scans))])
    actual = get_interval(replace(results, cohort=replace(results.cohort, scans=families)))
    assert actual["low"] == pytest.approx(get_interval(results)["low"], abs=0.01)


def test_simultaneous_interval_is_bonferroni_adjusted():
    row = get_interval(simulate_results(dict.fromkeys("abcde", 0.6), size=1000))
    ratio = (row["simultaneous_high"] - row["simultaneous_low"]) / (row["high"] - row["low"])
    assert ratio == pytest.approx(stats.norm.ppf(0.995) / stats.norm.ppf(0.975), rel=0.01)


def test_interval_of_perfect_classifier_has_width():
    row = get_interval(simulate_results({"simple": 1.0}, size=40), "sensitivity")
    expected = stats.binomtest(20, 20).proportion_ci(method="wilson")
    assert (row["low"], row["high"]) == pytest.approx(expected)


def test_site_repeats_count_as_one_fold():
    single, repeated = (
        simulate_results(
            {"spl": 0.8, "simple": 0.7},
            sites=np.arange(200) % 3,
            design=Design(split="site", repeats=repeat_count),
        )
        for repeat_count in (1, 5)
    )
    actual = compare_methods(repeated, "spl", "simple")
    assert actual.fold_count == 3
    assert list(actual) == pytest.approx(list(compare_methods(single, "spl", "simple")))
    assert get_interval(repeated)["low"] == pytest.approx(get_interval(single)["low"])


def test_one_class_site_is_excluded():
    indices = np.arange(200)
    sites = np.where((indices < 40) & (indices % 2 == 0), 3, indices % 3)
    results = simulate_results(
        {"spl": 0.8, "simple": 0.7}, sites=sites, design=Design(split="site")
    )
    assert compare_methods(results, "spl", "simple").fold_count == 3
    row = get_interval(results)
    assert row["mean"] == pytest.approx(results.metrics["balanced_accuracy"][:3].mean())
    assert row["low"] < row["mean"] < row["high"]


@pytest.mark.parametrize("args", [("x", "a"), ("a", "x"), ("a", "b", "x")])
def test_compare_methods_rejects_unknown_names(args):
    with pytest.raises(InputError, match="got 'x'"):
        compare_methods(simulate_results({"a": 0.8, "b": 0.7}, size=20), *args)
