import numpy as np
import pytest
from simulated_results import simulate_results

from brainpace import Design
from brainpace.evaluation.statistics import adjust_holm, compute_intervals
from brainpace.report.comparisons import (
    build_summary,
    choose_contrasts,
    compare_all_methods,
)
from brainpace.report.performance_figures import plot_overview
from brainpace.report.reporter import load_reporter

ACCURACIES = {"simple": 0.7, "spl": 0.85, "focal": 0.8, "linear": 0.6}


def summarize(results, contrast=None):
    """Return the comparisons, and the summary as one string."""
    reporter = load_reporter(results.metadata.study)
    primary, post_hoc = choose_contrasts(results, reporter, contrast)
    comparisons = compare_all_methods(results, reporter, primary, post_hoc)
    paragraphs = build_summary(results, primary, comparisons, compute_intervals(results))
    return comparisons, " ".join(paragraphs)


@pytest.mark.parametrize(
    ("study", "methods", "contrast", "expected"),
    [
        ("cnn", ["focal", "spl", "simple"], None, ("spl", "simple")),
        ("cnn", ["simple", "spl", "custom"], None, ("custom", "simple")),
        ("cnn", ["simple", "spl", "focal"], ("focal", "spl"), ("focal", "spl")),
        ("cnn", ["simple"], None, None),
        ("rvfl", ["elm", "rvfl", "cmc", "spl_cmc"], None, ("spl_cmc", "rvfl")),
    ],
)
def test_primary_contrast_follows_configuration(study, methods, contrast, expected):
    results = simulate_results(
        dict.fromkeys(methods, 0.7),
        size=20,
        study=study,
        contrast=contrast,
        planned_contrast=contrast,
    )
    assert choose_contrasts(results, load_reporter(study), None) == (expected, None)


def test_primary_contrast_is_outside_holm_family():
    (primary, *family), _ = summarize(simulate_results(ACCURACIES))
    assert primary[:3] == ("spl", "simple", "primary")
    assert np.isnan(primary.adjusted_p)
    assert len(family) == 4
    expected = adjust_holm(np.array([item.test.p for item in family]))
    assert [item.adjusted_p for item in family] == pytest.approx(expected)


@pytest.mark.parametrize("is_stored", [False, True])
def test_later_contrast_is_post_hoc_and_adjusted(is_stored):
    contrast = "linear", "focal"
    results = simulate_results(ACCURACIES, contrast=contrast if is_stored else None)
    (primary, post_hoc, *_), text = summarize(results, None if is_stored else contrast)
    assert primary[:3] == ("spl", "simple", "primary")
    assert post_hoc[:3] == ("linear", "focal", "post hoc")
    assert post_hoc.adjusted_p > post_hoc.test.p
    assert "primary contrast is spl against simple" in text
    assert "chosen after the run had started, is linear against focal" in text
    assert f"adjusted p = {post_hoc.adjusted_p:.3f}" in text


def test_unfinished_primary_contrast_is_not_replaced():
    methods = dict.fromkeys(["simple", "focal", "spl"], "")
    comparisons, text = summarize(simulate_results({"simple": 0.7, "focal": 0.9}, methods=methods))
    assert [item.role for item in comparisons] == ["secondary"]
    assert "spl against simple, and they have no scored fold" in text


@pytest.mark.parametrize(
    ("accuracy", "expected"), [(0.95, "more than noise: spl"), (0.7, "These 5 folds would detect")]
)
def test_summary_states_test_result(accuracy, expected):
    assert expected in summarize(simulate_results({"spl": accuracy, "simple": 0.7}, size=500))[1]


@pytest.mark.parametrize(("accuracy", "rules_out_chance"), [(0.5, False), (0.8, True)])
def test_headline_compares_interval_with_chance(accuracy, rules_out_chance):
    text = summarize(simulate_results({"simple": accuracy}))[1]
    assert ("does not rule out chance" not in text) == rules_out_chance


@pytest.mark.parametrize(
    ("design", "expected"),
    [
        (Design(folds=2), "2 folds are too few to tell"),
        (Design(fold=0), "One fold is too few to tell"),
        (Design(split="site", repeats=5), "2 folds are too few to tell"),
    ],
)
def test_summary_with_too_few_folds_quotes_no_test(design, expected):
    sites = np.arange(200) // 100
    results = simulate_results({"spl": 0.8, "simple": 0.7}, sites=sites, design=design)
    (comparison,), text = summarize(results)
    assert expected in text
    assert "p =" not in text
    assert np.isnan(comparison.interval).all()


def test_summary_explains_one_class_sites():
    sites, design = np.arange(200) % 4, Design(split="site")
    results = simulate_results({"spl": 0.8, "simple": 0.7}, sites=sites, design=design)
    comparisons, text = summarize(results)
    assert not comparisons
    assert text.startswith("No test fold contains every class")


def test_overview_draws_intervals_of_summary():
    results = simulate_results({"spl": 0.9, "simple": 0.7})
    comparisons, text = summarize(results)
    scores, _, differences = plot_overview(
        results, compute_intervals(results), comparisons, True
    ).axes
    low, high = scores.collections[0].get_segments()[0][:, 0]
    assert f"interval {low:.1f} to {high:.1f}" in text
    low, high = differences.lines[1].get_xdata()
    assert f"interval {low:+.1f} to {high:+.1f}" in text
