from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import KernelCenterer, StandardScaler

import brainpace
import rvfl_plus
from brainpace import Design, InputError, NumericalError
from brainpace.evaluation.cross_validation import Experiment, TrainingCallback
from rvfl_plus import PipelineConfig
from rvfl_plus.data.features import measure_connectivity
from rvfl_plus.study import ConnectomeStudy
from rvfl_plus.synthetic import simulate

SERIES, TABLE = simulate(48, 16, effect=0.8)
LABELS, SITES, AGES = np.arange(48) % 2, np.arange(48) % 3, TABLE["age"].to_numpy()
NOISE = np.random.default_rng(0).normal(size=(48, 120))
FIRST_FOLD = Design(3, 0)
ALL_OPTIONS = PipelineConfig(
    confounds="motion", covariates="age", combat=True, cascade_scores="residuals", layers=2
)
CONFIGS = {
    "all_options": ALL_OPTIONS,
    "paper": PipelineConfig.paper(),
    "tangent": PipelineConfig(connectivity="tangent", layers=1, columns=1),
}


def compare(scans, labels=LABELS, methods=("linear",), design=FIRST_FOLD, **kwargs):
    return rvfl_plus.compare(scans, labels, methods=methods, design=design, positive=1, **kwargs)


def assert_log_odds_are_affine_in(results, compute_scores):
    [job] = results.job_results.values()
    log_odds, scores = (
        np.log(job.probabilities[:, 1] / job.probabilities[:, 0]),
        compute_scores(job),
    )
    coefficients = np.polyfit(scores, log_odds, 1)
    assert coefficients[0] > 0
    np.testing.assert_allclose(
        log_odds, np.polyval(coefficients, scores), atol=2e-3 * log_odds.std()
    )


def test_linear_matches_scikit_learn_ridge():
    def compute_scores(job):
        x = StandardScaler().fit(NOISE[job.train]).transform(NOISE) / 120**0.5
        return Ridge(0.5).fit(x[job.train], LABELS[job.train]).predict(x[job.test])

    assert_log_odds_are_affine_in(compare(NOISE, config=PipelineConfig(ridge=0.5)), compute_scores)


@pytest.mark.parametrize("widths", [(2, 1), (900, 300)], ids=["primal", "dual"])
def test_views_and_covariates_match_kernel_ridge(widths):
    rng, labels = np.random.default_rng(0), np.arange(120) % 2
    views = {
        name: rng.normal(size=(120, width)) + labels[:, None] * width**-0.25
        for name, width in zip("ab", widths, strict=True)
    }
    views["b"][::7], ages = np.nan, rng.normal(size=120) + labels
    config = PipelineConfig(ridge=0.5, covariates="age", covariate_weights=0.3, hidden=4)
    results = compare(views, labels, config=config, table={"age": ages})
    views["covariates"] = ages[:, None]
    weights = results.choices[[f"view_weight:{name}" for name in views]].to_numpy()[0]
    assert np.count_nonzero(weights[:2]) == 2

    def compute_scores(job):
        z = [StandardScaler().fit(x[job.train]).transform(x) for x in views.values()]
        row_weights = np.column_stack([~np.isnan(x[:, 0]) for x in z]) * weights
        scales = np.sqrt(row_weights / row_weights.sum(1, keepdims=True) / [*widths, 1])
        x = np.hstack([np.nan_to_num(x) * scales[:, [i]] for i, x in enumerate(z)])
        basis = np.exp(-((z[2].clip(-3, 3) - np.arange(-3, 4)) ** 2))
        basis /= np.linalg.norm(basis, axis=1, keepdims=True)
        gram = (x @ x.T * (0.7 + 0.3 * basis @ basis.T))[:, job.train]
        gram = KernelCenterer().fit(gram[job.train]).transform(gram)
        model = KernelRidge(0.5, kernel="precomputed").fit(gram[job.train], labels[job.train])
        return model.predict(gram[job.test])

    assert_log_odds_are_affine_in(results, compute_scores)


def build_dataset(series=SERIES, labels=LABELS, noise=NOISE, ages=AGES):
    """Return 48 participants with a connectome, and a table of noise that every fifth lacks."""
    views = {"atlas": series, "noise": [row if i % 5 else None for i, row in enumerate(noise)]}
    table = {"age": ages, "motion": noise[:, 0] ** 2}
    return rvfl_plus.build_dataset(
        views, labels, table=table, sites=SITES, privileged=ages, positive=1
    )


def build_experiment(dataset, config):
    blocks = [measure_connectivity(block, config) for block in dataset.blocks]
    study = ConnectomeStudy(blocks, dataset.cohort, ["spl_cmc"], config, [dataset.privileged])
    return Experiment(study, dataset.cohort, FIRST_FOLD)


@pytest.mark.parametrize("name", CONFIGS)
def test_fit_is_independent_of_test_fold(name):
    original = build_experiment(build_dataset(), CONFIGS[name])
    split, other_series = original.splits[0, 0], simulate(48, 16, seed=1)[0]
    is_test = np.isin(np.arange(48), split.test)
    series = [other_series[i] if is_test[i] else SERIES[i] for i in range(48)]
    labels, noise, ages = LABELS * ~is_test, NOISE * (1 + 9 * is_test[:, None]), AGES + 50 * is_test
    modified = build_experiment(build_dataset(series, labels, noise, ages), CONFIGS[name])
    modified.splits[0, 0] = split._replace(labels=labels)
    expected, result = original.run(original.jobs[0], TrainingCallback())
    actual, _ = modified.run(original.jobs[0], TrainingCallback())
    np.testing.assert_equal(actual, expected)
    assert (result.probabilities.argmax(1) == LABELS[split.test]).mean() > 0.8


@pytest.mark.parametrize("name", ["all_options", "paper"])
def test_shuffled_labels_score_chance_on_test_and_inner_folds(name):
    # Two nearly equal scans of each participant: inner folds of scans would score 100 %.
    participants, rng = np.arange(48) // 2, np.random.default_rng(0)
    series = [SERIES[i] + 0.05 * rng.normal(size=SERIES[i].shape) for i in participants]
    results = compare(
        {"atlas": series, "noise": NOISE[participants]},
        participants % 2,
        ["spl_cmc"],
        Design(3, repeats=30, shuffle_labels=True),
        groups=participants,
        config=CONFIGS[name],
        table={"age": AGES[participants], "motion": NOISE[participants, 0] ** 2},
        sites=SITES[participants],
        privileged=AGES,
    )
    assert results.metrics["auc"].mean() == pytest.approx(0.5, abs=0.07)
    assert results.metrics["balanced_accuracy"].mean() == pytest.approx(0.5, abs=0.06)
    # Selection among candidates makes this optimistic, but far less than a leak would.
    assert results.choices["inner_accuracy"].mean() == pytest.approx(0.5, abs=0.17)


def test_stored_run_with_views_predicts_and_reports_weights(tmp_path):
    dataset, arguments = build_dataset(), {"config": ALL_OPTIONS, "design": FIRST_FOLD}
    results = rvfl_plus.run_study(dataset, ["spl_cmc"], output_directory=tmp_path, **arguments)
    [job] = results.job_results.values()
    actual = rvfl_plus.load_model(tmp_path).predict_proba(dataset)
    np.testing.assert_allclose(actual[job.test], job.probabilities, atol=1e-5)
    brainpace.write_report(results)
    views = pd.read_csv(tmp_path / "tables" / "views.csv", index_col="view")
    assert list(views.index) == ["atlas", "noise", "covariates"]
    assert views["weight"].sum() == pytest.approx(1)
    assert views["weight"].idxmax() == "atlas"
    assert views["auc"]["atlas"] > 0.9 > 0.75 > views["auc"]["noise"]
    assert "ComBat" in (tmp_path / "report.html").read_text()


def test_covariates_recover_main_effect_and_interaction():
    rng = np.random.default_rng(0)
    x, ages = rng.normal(size=(120, 2)), rng.normal(size=120)
    config = PipelineConfig(ridge=0.5, covariates="age", hidden=4)
    for labels in (ages > 0, x[:, 0] * ages > 0):
        table = {"age": np.where(np.arange(120) % 30, ages, np.nan)}
        results = compare(x, labels.astype(int), config=config, table=table)
        assert results.metrics["auc"].item() > 0.9


@pytest.mark.parametrize(
    ("column", "message"), [(LABELS + 1.0, "copy of the label"), (AGES * np.nan, "is empty")]
)
def test_invalid_covariate_is_rejected(column, message):
    with pytest.raises(InputError, match=message):
        compare(NOISE, config=PipelineConfig(covariates="age"), table={"age": column})


@pytest.mark.parametrize("width", [1, 3])
def test_ordered_classes_in_narrow_table_match_logistic_regression(width):
    labels = np.arange(450) % 3
    x = 2.5 / width**0.5 * labels[:, None] + np.random.default_rng(0).normal(size=(450, width))
    results = compare(x, labels, ["rvfl"], Design())
    expected = [
        balanced_accuracy_score(
            labels[job.test],
            LogisticRegression().fit(x[job.train], labels[job.train]).predict(x[job.test]),
        )
        for job in results.job_results.values()
    ]
    assert results.metrics["balanced_accuracy"].mean() > np.mean(expected) - 0.03


def test_cascade_strength_makes_predictions_depend_on_earlier_layers():
    def compute_log_odds(strength):
        config = PipelineConfig(ridge=1.0, hidden=4, cascade_strengths=strength)
        results = compare(NOISE, methods=["cmc"], config=config)
        [job] = results.job_results.values()
        assert np.isfinite(results.choices["cascade_epsilon"].item()) == (strength > 0)
        return np.log(job.probabilities[:, 1] / job.probabilities[:, 0])

    assert np.corrcoef(compute_log_odds(0), compute_log_odds(5))[0, 1] < 0.995


def test_privileged_features_are_required_by_rvfl_plus_and_ignored_by_rvfl():
    config = PipelineConfig(epsilon=1.0)
    with pytest.raises(InputError, match="`privileged`"):
        compare(SERIES, methods=["rvfl_plus"], config=config)
    [expected] = compare(SERIES, methods=["rvfl"], config=config).job_results.values()
    results = compare(SERIES, methods=["rvfl", "rvfl_plus"], config=config, privileged=AGES)
    plain, plus = results.job_results.values()
    assert np.array_equal(plain.probabilities, expected.probabilities)
    assert not np.allclose(plus.probabilities, plain.probabilities, atol=1e-3)


def test_failed_solve_names_the_job():
    config = replace(PipelineConfig.paper(), ridge=1e-12, features=0, p_threshold=1.0)
    with pytest.raises(NumericalError, match=r"linear, repeat 0, fold 0: .*Raise `ridge`"):
        compare(NOISE[:, [0] * 120], config=config)
