from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from simulated_results import simulate_regression, simulate_results
from sklearn.metrics import balanced_accuracy_score

from brainpace.evaluation.statistics import HeldOutPredictions, pool_predictions
from brainpace.report import write_validation_report
from brainpace.report.validation import build_summary, plot_overview
from brainpace.runs.external_validation import ExternalValidation

TRAINING_SCAN_COUNT = 6


def build_validation(run, external, is_labeled=True):
    """Use the predictions of `external`, whose first scans are of training participants."""
    is_training = np.arange(len(external.cohort)) < TRAINING_SCAN_COUNT
    predictions = {}
    for method in external.methods:
        pooled = pool_predictions(external.get_method_results(method).values())
        mask = (~is_training & is_labeled)[pooled.indices]
        predictions[method] = HeldOutPredictions(*(values[mask] for values in pooled))
    return ExternalValidation(
        run=run,
        cohort=external.cohort,
        is_training=is_training,
        predictions=predictions,
        models=dict.fromkeys(predictions, "the final model"),
    )


@pytest.fixture(scope="module")
def validation():
    run = simulate_results({"simple": 0.8, "spl": 0.9, "focal": 0.7}, size=20)
    sites = np.arange(120) // 60
    external = simulate_results({"simple": 0.7, "spl": 0.95}, size=60, visits=2, sites=sites)
    return build_validation(run, external, is_labeled=np.arange(120) < 118)


def test_page_counts_excluded_scans_and_names_first_method(validation, tmp_path):
    html = write_validation_report(validation, tmp_path).read_text()
    predictions = validation.predictions["simple"]
    score = balanced_accuracy_score(predictions.labels, predictions.probabilities.argmax(1))
    assert f"simple reached {100 * score:.1f} % balanced accuracy" in html
    assert "cover 112 scans of 56 participants. They exclude 6 scans of 3 participants" in html
    assert pd.read_csv(tmp_path / "tables/scans.csv")["Scans"].tolist() == [120, 6, 2, 112]
    assert pd.read_csv(tmp_path / "tables/cohort.csv")["participants"].sum() == 56
    assert set(pd.read_csv(tmp_path / "tables/by_site.csv")["site"]) == {0, 1}
    assert "<dt>spl</dt>" in html
    assert "focal" not in html


def test_overview_draws_intervals_of_summary(validation):
    text, (scores, _, differences) = (
        " ".join(build_summary(validation)),
        plot_overview(validation).axes,
    )
    low, high = scores.collections[0].get_segments()[0][:, 0]
    assert f"interval {low:.1f} to {high:.1f}" in text
    low, high = differences.lines[1].get_xdata()
    assert f"interval {low:+.1f} to {high:+.1f}" in text


def test_page_of_one_class_cohort_states_undefined_metric(tmp_path):
    run = simulate_results({"simple": 0.8, "spl": 0.9}, size=40)
    validation = build_validation(run, run, is_labeled=run.cohort.labels == 0)
    html = write_validation_report(validation, tmp_path).read_text()
    assert "balanced accuracy is undefined" in html
    assert '<th class="numeric">Sensitivity' in html
    assert ">Specificity" not in html


def test_regression_summary_uses_median_of_training_run():
    external = simulate_regression({"simple": 5})
    cohort = external.cohort
    run = replace(
        external,
        cohort=replace(
            cohort, scans=cohort.scans.assign(label=["-50"] + ["10"] * (len(cohort) - 1))
        ),
    )
    expected = (cohort.labels[TRAINING_SCAN_COUNT:] - 10).mean()
    headline = build_summary(build_validation(run, external))[0]
    assert f"predicting the training median gives {expected:.2f})" in headline
