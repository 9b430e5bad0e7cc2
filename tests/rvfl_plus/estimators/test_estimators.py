import jax
import numpy as np
import pytest
import sklearn
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_breast_cancer, load_digits, make_classification
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KernelCenterer, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import rvfl_plus as rp
from brainpace import NumericalError
from rvfl_plus.config import ACTIVATIONS

NETWORKS = [
    rp.ELMClassifier(),
    rp.RVFLClassifier(),
    rp.RVFLPlusClassifier(),
    rp.KernelRVFLPlusClassifier(),
    rp.CascadedRVFLPlusClassifier(n_layers=2),
    rp.SelfPacedCascadeClassifier(n_layers=1, n_columns=1, shares=(0.8, 1.0)),
    rp.RVFLRegressor(),
    rp.RVFLPlusRegressor(),
]
X, Y = make_classification(400, 12, n_informative=6, n_classes=3, random_state=0)


def list_expected_failures(estimator):
    reason = (
        "Leave-one-out drops a weighted row whole but only one of repeated rows, and float32 "
        "cannot meet 1e-7. test_sample_weights_equal_repeated_rows checks a fixed ridge."
    )
    expected = {"check_sample_weight_equivalence_on_dense_data": reason}
    if jax.default_backend() != "cpu":
        expected["check_methods_subset_invariance"] = "Kernels vary with the rows, by about 1e-6."
    return expected


@parametrize_with_checks(
    [*NETWORKS, rp.TTestSelector(), rp.MRMRSelector(2), rp.Connectivity()],
    expected_failed_checks=list_expected_failures,
)
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", [rp.RVFLClassifier(), rp.KernelRVFLPlusClassifier()])
def test_tables_of_similar_shape_share_compiled_code(estimator):
    model = clone(estimator).fit(X[:100], Y[:100])
    model.predict(X[:100])
    with jax.no_tracing():
        model.fit(X[:30, :5], Y[:30]).predict(X[:1, :5])


def test_sample_weights_equal_repeated_rows():
    counts, model = np.arange(400) % 3, rp.RVFLClassifier(ridge=1.0)
    weighted = clone(model).fit(X, Y, sample_weight=counts)
    repeated = clone(model).fit(X.repeat(counts, 0), Y.repeat(counts))
    scores = [m.decision_function(X) / m.inverse_temperature_ for m in (weighted, repeated)]
    np.testing.assert_allclose(*scores, atol=1e-3)


@pytest.mark.parametrize("row_count", [40, 400])
def test_regressor_matches_scikit_learn_ridge(row_count):
    x, y = X[:row_count], 1e6 + X[:row_count, 0] ** 2
    model = rp.RVFLRegressor(ridge=2.0).fit(x, y)
    z = StandardScaler().fit_transform(x)
    weights, biases = model.model_.weights[0, :12], model.model_.biases[0]
    h = np.hstack([z, 1 / (1 + np.exp(-z @ weights - biases))])
    np.testing.assert_allclose(model.predict(x), Ridge(2.0).fit(h, y).predict(h), rtol=0, atol=2e-3)


def test_kernel_classifier_matches_kernel_ridge():
    model, z = rp.KernelRVFLPlusClassifier(ridge=0.5).fit(X, Y), StandardScaler().fit_transform(X)
    gram, targets = (
        KernelCenterer().fit_transform(z @ z.T / 12 + rbf_kernel(z)),
        np.eye(3)[Y] - 1 / 3,
    )
    expected = (
        KernelRidge(0.5, kernel="precomputed").fit(gram, targets - targets.mean(0)).predict(gram)
    )
    np.testing.assert_allclose(
        model.decision_function(X) / model.inverse_temperature_,
        expected + targets.mean(0),
        atol=1e-3,
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_fits_xor(activation):
    x = np.random.default_rng(0).normal(size=(800, 2))
    y = x[:, 0] * x[:, 1] > 0
    assert (
        rp.RVFLClassifier(activation=activation).fit(x[:400], y[:400]).score(x[400:], y[400:])
        > 0.85
    )


def test_probabilities_are_calibrated_on_new_rows():
    x, y = make_classification(6000, 40, flip_y=0.2, random_state=0)
    p = rp.RVFLClassifier(ridge=1.0).fit(x[:400], y[:400]).predict_proba(x[400:])
    assert p.max(1).mean() == pytest.approx((p.argmax(1) == y[400:]).mean(), abs=0.04)


def test_fit_is_insensitive_to_row_order_and_offset():
    x, y = make_classification(3000, 12, random_state=0)
    order, model = np.argsort(y), rp.RVFLClassifier()
    plain = clone(model).fit(x, y).predict_proba(x)
    assert np.abs(model.fit(x[order] + 1e9, y[order]).predict_proba(x + 1e9) - plain).mean() < 0.03


def test_privileged_features_are_routed_through_a_grid_search():
    privileged = Y + np.random.default_rng(0).normal(size=400)
    pipeline = make_pipeline(StandardScaler(), rp.RVFLPlusClassifier(ridge=1.0))
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(pipeline, {"rvflplusclassifier__epsilon": [0.1]}, cv=2).fit(
            X, Y, privileged=privileged
        )
    direct = rp.RVFLPlusClassifier(ridge=1.0, epsilon=0.1)
    np.testing.assert_allclose(
        search.predict_proba(X), direct.fit(X, Y, privileged=privileged).predict_proba(X), atol=1e-3
    )
    assert not np.allclose(search.predict_proba(X), direct.fit(X, Y).predict_proba(X), atol=0.02)


@pytest.mark.parametrize("estimator_class", [rp.RVFLPlusClassifier, rp.KernelRVFLPlusClassifier])
def test_privileged_label_noise_improves_accuracy(estimator_class):
    gains = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x, noise = rng.normal(size=(600, 10)), 4 * rng.normal(size=100)
        truth, noisy = x.sum(1) > 0, x[:100].sum(1) + noise > 0
        scores = [
            estimator_class().fit(x[:100], noisy, privileged=p).score(x[100:], truth[100:])
            for p in (noise, None)
        ]
        gains.append(scores[0] - scores[1])
    assert np.mean(gains) > 0.015


# The default 100 units barely overfit wrong labels, so self-pacing could gain little.
WIDE = {"n_hidden": 500, "weight_scale": 1.0, "n_layers": 1, "n_columns": 1}


@pytest.mark.parametrize("load", [load_breast_cancer, load_digits])
@pytest.mark.parametrize(("flipped", "min_gain"), [(0.3, 0.05), (0.0, -0.01)])
def test_self_pacing_excludes_wrong_labels(load, flipped, min_gain):
    (x, y), rng, gains = load(return_X_y=True), np.random.default_rng(0), []
    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(x, y):
        wrong = rng.random(len(train)) < flipped
        labels = (y[train] + wrong * rng.integers(1, y.max() + 1, len(train))) % (y.max() + 1)
        classes = rp.SelfPacedCascadeClassifier, rp.CascadedRVFLPlusClassifier
        paced, plain = (cls(ridge=1.0, **WIDE).fit(x[train], labels) for cls in classes)
        gains.append(paced.score(x[test], y[test]) - plain.score(x[test], y[test]))
        if flipped:
            assert wrong[~paced.admitted_].mean() > 2 * wrong[paced.admitted_].mean()
            assert paced.losses_[wrong].mean() > 1.5 * paced.losses_[~wrong].mean()
    assert np.mean(gains) >= min_gain


def test_failed_solve_raises_numerical_error():
    with pytest.raises(NumericalError, match="Raise `ridge`"):
        rp.RVFLClassifier(ridge=1e-20, standardize=False).fit(1e6 * X[:, [0] * 12], Y)


def test_calibrated_pipeline_is_not_overconfident_after_selector():
    rng = np.random.default_rng(0)
    x, y, privileged = rng.normal(size=(1100, 1000)), np.arange(1100) % 2, rng.normal(size=100)
    pipeline = make_pipeline(rp.MRMRSelector(12), rp.RVFLPlusClassifier())
    with sklearn.config_context(enable_metadata_routing=True):
        calibrated = CalibratedClassifierCV(pipeline, ensemble=False)
        leaky, actual = (
            model.fit(x[:100], y[:100], privileged=privileged).predict_proba(x[100:]).max(1).mean()
            for model in (pipeline, calibrated)
        )
    assert leaky > 0.75
    assert actual < 0.62


def test_probabilities_follow_prevalence_without_effect():
    x, y = np.random.default_rng(0).normal(size=(1400, 12)), np.arange(400) % 10 == 0
    actual = rp.RVFLClassifier().fit(x[:400], y).predict_proba(x[400:])[:, 1].mean()
    assert actual == pytest.approx(0.1, abs=0.02)


def test_tuned_cascade_epsilon_changes_predictions():
    x, y = make_classification(3000, 12, n_informative=6, n_classes=3, flip_y=0.3, random_state=0)
    tuned, disconnected = (
        rp.CascadedRVFLPlusClassifier(30, n_layers=2, ridge=1.0, cascade_epsilon=epsilon)
        for epsilon in ("auto", 1e12)
    )
    predictions = [model.fit(x[:400], y[:400]).predict(x[400:]) for model in (tuned, disconnected)]
    assert np.isfinite(tuned.cascade_epsilon_)
    assert np.mean(predictions[0] != predictions[1]) > 0.005
