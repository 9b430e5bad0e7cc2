import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from simulated_results import simulate_regression

from brainpace import Design, write_report
from brainpace.data.cohort import build_cohort
from brainpace.evaluation.statistics import pool_predictions
from brainpace.report import tables
from brainpace.report.formats import Strata, build_target_format
from brainpace.report.regression_figures import plot_residuals


@pytest.fixture(scope="module")
def results():
    return simulate_regression({"simple": 12, "spl": 2}, design=Design(label_noise=0.1))


@pytest.fixture(scope="module")
def report(results, tmp_path_factory):
    return write_report(results, tmp_path_factory.mktemp("regression"))


def test_summary_favors_lower_error(results, report):
    predictions = results.predictions.eval("error = abs(predicted - label)")
    errors = predictions.groupby(["method", "fold"])["error"].mean().groupby("method").mean()
    ages, folds = results.cohort.labels, results.get_method_results("spl").values()
    chance = np.mean([np.abs(ages[f.test] - np.median(f.labels[f.train])).mean() for f in folds])
    html = report.read_text()
    for expected in (
        f"spl predicted age best, with a mean absolute error (MAE) of {errors['spl']:.2f} (95 %",
        f"predicting the training median gives {chance:.2f})",
        f"spl against simple: {errors['spl'] - errors['simple']:.2f} in MAE",
        "spl did better",
        "With no scan, site alone gives an MAE of",
    ):
        assert expected in html
    assert "rule out" not in html


def test_page_has_no_classification_terms(report):
    text = re.sub(r'src="[^"]*"|<[^>]*>', " ", report.read_text())
    assert not re.findall(r"\b(?:class|classes|accuracy|AUC|probabilit\w+|nan)\b", text, re.I)
    assert {"predictions", "residuals"} <= {path.stem for path in report.parent.glob("figures/*")}


def test_target_is_no_predictor_and_is_listed_once(report):
    baselines, cohort = (
        pd.read_csv(report.parent / f"tables/{n}.csv") for n in ("confounds", "cohort")
    )
    assert baselines["predictor"].tolist() == ["training mean", "training median", "site"]
    assert list(cohort) == ["class", "participants", "sites", "target: age"]


def test_residual_figure_states_least_squares_slope(results):
    pooled = pool_predictions(results.get_method_results("spl").values())
    expected = stats.linregress(pooled.labels, pooled.probabilities[:, 0]).slope - 1
    (text,) = plot_residuals({"spl": pooled}, "age").axes[0].texts
    assert text.get_text() == f"slope {expected:.2f}"
    assert expected == pytest.approx(-0.2, abs=0.03)


def test_tertile_table_matches_direct_computation(results):
    predictions = results.predictions.query("method == 'simple'")
    oldest = predictions.nlargest(len(predictions) // 3, "label")
    expected = (oldest["predicted"] - oldest["label"]).abs().groupby(oldest["fold"]).mean()
    cells = tables.build_tertile_table(results).cells
    assert cells.columns[-1].startswith("age > ")
    assert cells.iloc[0, -1] == f"{expected.mean():.2f} ± {expected.std():.2f}"


def test_strata_merge_tied_tertiles():
    scores = np.array([20.0, 25, 28, 30, 30, 30, 30, 30])
    cohort = replace(build_cohort(8, scores, None, task="regression"), label_column="MMSE")
    strata = Strata.from_cohort(cohort)
    assert strata.names == ("MMSE ≤ 28", "MMSE > 28")
    assert strata.assign(scores).tolist() == [0] * 3 + [1] * 5


@pytest.mark.parametrize(("scale", "expected"), [(1e-3, "0.00612"), (1, "6.12"), (1e3, "6123")])
def test_target_format_follows_scale(scale, expected):
    cohort = build_cohort(3, scale * np.array([30.0, 50, 70]), None, task="regression")
    assert build_target_format(cohort).format(6.1234 * scale) == expected
