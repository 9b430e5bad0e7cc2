from dataclasses import dataclass

import jax
import numpy as np
import pytest
from cohort_files import format_table, match_names
from scipy.stats import pearsonr
from sklearn import metrics
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score

from brainpace import CohortOptions, Design, InputError, compare_methods
from brainpace.data.cohort import build_cohort
from brainpace.data.labels import compute_strata
from brainpace.evaluation.confounds import compute_confound_scores
from brainpace.evaluation.cross_validation import Experiment, FitResult, compute_covered_seconds
from brainpace.evaluation.metrics import compute_metrics
from brainpace.evaluation.splits import make_splits
from brainpace.evaluation.statistics import compute_intervals
from brainpace.runs.tuning import TunedStudy

X = np.random.default_rng(0).normal(size=(100, 5))
TARGETS = 50 + X @ [6, 3, 0, 0, 0] + 2 * np.random.default_rng(1).normal(size=100)
COHORT = build_cohort(100, TARGETS, None, task="regression")


@dataclass
class RidgeStudy:
    """The method "ridge" uses every feature, and "weak" all but the first."""

    alpha: float = 1.0
    methods = ("weak", "ridge")
    validation_parts = 0

    def check(self, method, training):
        pass

    def fit(self, method, training, callback):
        mask = np.arange(5) >= (method == "weak")
        ridge = Ridge(self.alpha).fit(X[training.indices] * mask, training.labels)
        ones = np.ones((1, len(training.indices)))
        model = {"coefficients": ridge.coef_, "intercept": ridge.intercept_}
        return FitResult(model, {"seconds": np.zeros(1)}, ones, ones, {})

    def predict(self, method, model, indices):
        return (X[indices] @ model["coefficients"] + model["intercept"])[:, None]


def read_ages(directory, cells, **options):
    rows = [(f"sub-{index}", index % 2, cell) for index, cell in enumerate(cells)]
    table = format_table("participant_id,diagnosis,age", rows)
    return match_names(directory, table, [f"{row[0]}.nii" for row in rows], **options)[0]


@pytest.mark.parametrize("offset", [0, 1e9])
def test_regression_metrics_match_scikit_learn(offset):
    targets, predicted = TARGETS + offset, 48 + 5 * X[:, 0] + offset
    weights = np.random.default_rng(0).integers(0, 3, (2, 100))
    actual = compute_metrics(targets, predicted[:, None], None, weights.astype(float))
    for draw, counts in enumerate(weights):
        pair = np.repeat(targets, counts), np.repeat(predicted, counts)
        expected = {
            "mae": metrics.mean_absolute_error(*pair),
            "rmse": metrics.root_mean_squared_error(*pair),
            "r2": metrics.r2_score(*pair),
            "pearson_r": pearsonr(*pair).statistic,
        }
        assert {name: values[draw] for name, values in actual.items()} == pytest.approx(expected)


def test_regression_metrics_are_nan_without_variance():
    targets, weights = np.array([5.0, 0.1, 0.1, 0.1]), np.array([0.0, 1, 1, 1])
    actual = compute_metrics(targets, np.arange(4.0)[:, None], None, weights)
    assert np.isnan([actual["r2"], actual["pearson_r"]]).all()
    assert actual["mae"] == pytest.approx(1.9)


def test_strata_are_quantile_bins_that_keep_ties_together():
    expected = np.digitize(TARGETS, np.quantile(TARGETS, [0.2, 0.4, 0.6, 0.8]))
    np.testing.assert_array_equal(compute_strata(TARGETS), expected)
    assert compute_strata(np.array([30.0] * 8 + [12, 25])).tolist() == [1] * 8 + [0, 0]


def test_regression_folds_hold_equal_parts_of_each_quintile():
    for split in make_splits(COHORT, Design(), validation_parts=4):
        assert np.bincount(compute_strata(TARGETS)[split.test]).tolist() == [4] * 5
        assert len(split.validation) == 20


def test_regression_folds_do_not_make_site_predict_random_targets():
    correlations, sites = [], np.arange(200) % 10
    for seed in range(20):
        targets = np.random.default_rng(seed).normal(size=200)
        cohort = build_cohort(200, targets, None, sites, task="regression")
        for s in make_splits(cohort, Design(seed=seed)):
            means = np.bincount(sites[s.train], targets[s.train]) / np.bincount(sites[s.train])
            correlations.append(np.corrcoef(means[sites[s.test]], targets[s.test])[0, 1])
    assert np.mean(correlations) == pytest.approx(0, abs=0.06)


def test_regression_split_is_independent_of_test_targets(tmp_path):
    rows = [(index, "test" if index < 30 else "train") for index in range(100)]
    (tmp_path / "splits.csv").write_text(format_table("participant_id,role", rows))
    design = Design(splits=tmp_path / "splits.csv", label_noise=0.2)
    modified = build_cohort(100, TARGETS + 99 * (np.arange(100) < 30), None, task="regression")
    [expected], [actual] = (make_splits(cohort, design, 4) for cohort in (COHORT, modified))
    np.testing.assert_array_equal(actual.validation, expected.validation)
    np.testing.assert_array_equal(actual.labels[30:], expected.labels[30:])
    assert (expected.labels != TARGETS).reshape(10, 10).sum(1).cumsum()[[2, 9]].tolist() == [0, 14]


def test_shuffled_targets_are_a_permutation_without_signal():
    results = Experiment(RidgeStudy(), COHORT, Design(shuffle_labels=True)).run_in_memory()
    labels = results.predictions.query("method == 'ridge'")["label"]
    np.testing.assert_array_equal(np.sort(labels), np.sort(TARGETS))
    assert results.metrics["r2"].mean() < 0.05


def test_regression_results_prefer_lower_mae():
    results = Experiment(RidgeStudy(), COHORT).run_in_memory()
    assert results.ranking() == ["ridge", "weak"]
    maes, test = results.summary()["mae"], compare_methods(results, "ridge", "weak")
    assert test.difference == pytest.approx(maes[1] - maes[0])
    assert test.high < 0
    intervals = compute_intervals(results).set_index(["method", "metric"]).loc["ridge"]
    # The noise has an SD of 2, and the targets a variance of 49.
    for metric, expected in {"mae": 2 * (2 / np.pi) ** 0.5, "rmse": 2, "r2": 45 / 49}.items():
        low, mean, high = intervals.loc[metric, ["low", "mean", "high"]]
        assert 0.5 * expected < low < min(mean, expected) <= max(mean, expected) < high
        assert high < (1 if metric == "r2" else 1.5 * expected)


def test_participant_level_mae_compares_means_over_visits():
    cohort = build_cohort(100, TARGETS, np.arange(100) // 2, task="regression")
    results = Experiment(RidgeStudy(), cohort, Design(fold=0)).run_in_memory()
    means = results.predictions.groupby(["method", "participant_id"])[["label", "predicted"]].mean()
    actual = compute_intervals(results, by_participant=True).set_index(["method", "metric"])
    expected = metrics.mean_absolute_error(*means.loc["ridge"].to_numpy().T)
    assert actual.loc[("ridge", "mae"), "mean"] == pytest.approx(expected)


def test_regression_search_selects_lowest_inner_mae():
    alphas = [1e4, 1.0, 300.0]
    study = TunedStudy(list(map(RidgeStudy, alphas)), [{"alpha": a} for a in alphas], COHORT, 3)
    results = Experiment(study, COHORT, Design(fold=0)).run_in_memory()
    predictions = results.validation_predictions.query("method == 'ridge' and candidate == 1")
    errors = (predictions["predicted"] - predictions["label"]).abs()
    [chosen] = results.tuning.query("method == 'ridge' and chosen").itertuples()
    assert chosen.alpha == 1
    assert chosen.mae == pytest.approx(errors.groupby(predictions["inner_fold"]).mean().mean())


def test_no_scan_baselines_omit_copies_of_target():
    table = {"MMSE": X[:, 0], "FAQ": (12 * TARGETS).round()}
    cohort = build_cohort(100, TARGETS, None, table=table, task="regression")
    cohort.scans["age"] = TARGETS
    splits = make_splits(cohort, Design())
    scores = compute_confound_scores(cohort, splits).set_index("predictor")
    assert list(scores.index) == ["training mean", "training median", "MMSE"]
    for strategy in ("mean", "median"):
        folds = [(split.train, split.test) for split in splits]
        arguments = {"cv": folds, "scoring": "neg_mean_absolute_error"}
        expected = -cross_val_score(DummyRegressor(strategy=strategy), X, TARGETS, **arguments)
        assert scores.loc[f"training {strategy}", "mae"] == pytest.approx(expected.mean())
    assert scores.loc["MMSE", "r2"] == pytest.approx(36 / 49, abs=0.1)


def test_read_cohort_parses_targets_and_missing_codes(tmp_path):
    cells = ["71.50", "-3", "", "999", "8e1", "90+"]
    options = {"label": "age", "task": "regression"}
    cohort = read_ages(tmp_path, cells, where="participant_id!=sub-5", **options)
    assert cohort.labels.tolist() == [71.5, -3, 80]
    with pytest.raises(InputError, match=r"row 7: age is '90\+'"):
        read_ages(tmp_path, cells, **options)
    with pytest.raises(InputError, match="name the column to predict"):
        read_ages(tmp_path, cells, task="regression")


@pytest.mark.parametrize("value_count", [12, 60])
def test_numeric_label_with_many_values_suggests_regression(tmp_path, value_count):
    with pytest.raises(InputError, match='task="regression"'):
        make_splits(read_ages(tmp_path, np.arange(value_count) + 0.5, label="age"), Design())


@pytest.mark.parametrize(
    ("labels", "arguments", "message"),
    [
        (["AD", 1, 2, 3], {}, "must be finite numbers.*'AD'"),
        ([np.inf, 1, 2, 3], {}, "must be finite numbers"),
        ([np.nan, 1, 2, 3], {}, "no value for 1 scans"),
        ([0, 1, 2, 3], {"positive": 1}, "`positive` applies to classes"),
        ([0, 1, 2, 3], {"task": "ordinal"}, "`task` must be"),
        ([2, 2, 2, 2], {}, "do not vary"),
        ([2], {}, "Fewer participants than the 2 folds"),
    ],
)
def test_invalid_regression_cohort_raises(labels, arguments, message):
    arguments = {"task": "regression"} | arguments
    with pytest.raises(InputError, match=message):
        make_splits(build_cohort(len(labels), labels, None, **arguments), Design(2))


def test_cohort_options_refuse_classes_for_regression():
    with pytest.raises(InputError, match="`classes` applies to classes"):
        CohortOptions(task="regression", classes=["CN", "AD"])


def test_covered_seconds_count_nested_spans_once():
    assert compute_covered_seconds([(2, 3), (1, 5), (4, 6), (10, 11)]) == 6


def test_compile_seconds_are_recorded_for_jobs_that_compile():
    compiled = jax.jit(lambda x: x + 1)

    class CompilingStudy(RidgeStudy):
        def fit(self, *args):
            compiled(np.zeros(3))
            return super().fit(*args)

    table = Experiment(CompilingStudy(), COHORT, Design(fold=0)).run_in_memory().metrics
    assert table["compile_seconds"][0] > 0 == table["compile_seconds"][1]
