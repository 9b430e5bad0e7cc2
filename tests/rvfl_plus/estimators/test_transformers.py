import numpy as np
import pytest
from nilearn.connectome import ConnectivityMeasure
from scipy import linalg, stats
from sklearn.base import clone
from sklearn.covariance import ShrunkCovariance
from sklearn.feature_selection import f_classif
from sklearn.metrics import mutual_info_score
from sklearn.pipeline import make_pipeline

from rvfl_plus import Connectivity, MRMRSelector, RVFLClassifier, TTestSelector
from rvfl_plus.synthetic import simulate

SERIES, TABLE = simulate(40, 12, effect=0.8)
SERIES = [stats.zscore(scan) for scan in SERIES]
UPPER = np.triu_indices(12, 1)
RNG = np.random.default_rng(0)
Y = np.arange(70) % 2
X = (
    RNG.normal(size=(70, 8)) @ RNG.normal(size=(8, 30))
    + RNG.normal(size=(70, 30))
    + np.outer(Y, RNG.normal(size=30))
)


@pytest.mark.parametrize(
    ("kind", "nilearn_kind", "shrinkage", "postprocess"),
    [
        ("correlation", "correlation", 0, lambda m: m),
        ("fisher_z", "correlation", 0, lambda m: np.arctanh(np.triu(m, 1))),
        ("partial", "partial correlation", 0.2, lambda m: m),
        ("log_euclidean", "covariance", 0.5, linalg.logm),
        ("tangent", "tangent", 0.1, lambda m: m),
    ],
)
def test_connectivity_agrees_with_nilearn(kind, nilearn_kind, shrinkage, postprocess):
    measure = ConnectivityMeasure(ShrunkCovariance(shrinkage=shrinkage), kind=nilearn_kind).fit(
        SERIES[:30]
    )
    expected = [postprocess(matrix)[UPPER] for matrix in measure.transform(SERIES[30:])]
    actual = clone(Connectivity(kind, shrinkage)).fit(SERIES[:30]).transform(SERIES[30:])
    np.testing.assert_allclose(actual, expected, atol=1e-3 if kind == "tangent" else 1e-5)


@pytest.mark.parametrize("kind", ["correlation", "fisher_z", "partial", "log_euclidean", "tangent"])
def test_connectivity_handles_flat_regions_short_scans_and_scale(kind):
    fitted, flat = Connectivity(kind).fit(SERIES), SERIES[0].copy()
    flat[:, 0] = 1234.1
    plain, scaled, with_flat, short = fitted.transform(
        [SERIES[0], 15000 * SERIES[0] + 7, flat, SERIES[0][:6]]
    )
    np.testing.assert_allclose(scaled, plain, atol=1e-5)
    assert np.array_equal(with_flat[:11], fitted.mean_[:11])
    assert np.isfinite([with_flat, short]).all()


def test_pipeline_classifies_time_series():
    pipeline = make_pipeline(Connectivity(), TTestSelector(), MRMRSelector(5), RVFLClassifier())
    assert (
        pipeline.fit(SERIES[:30], TABLE["diagnosis"][:30]).score(
            SERIES[30:], TABLE["diagnosis"][30:]
        )
        >= 0.8
    )


def test_t_test_agrees_with_scipy():
    actual = TTestSelector().fit(np.column_stack([X, np.full(70, 0.1)]), Y)
    expected = np.r_[stats.ttest_ind(X[Y == 0], X[Y == 1]).pvalue, 1]
    np.testing.assert_allclose(actual.pvalues_, expected, rtol=1e-3)
    assert np.array_equal(actual.get_support(), expected < 0.05)
    assert TTestSelector(1e-30).fit(X, Y).get_support(indices=True) == [expected.argmin()]


@pytest.mark.parametrize("form", ["difference", "quotient"])
@pytest.mark.parametrize("relevance", ["f_test", "mutual_information"])
def test_mrmr_matches_full_matrix_reference(relevance, form):
    if relevance == "f_test":
        relevances, redundancy = f_classif(X, Y)[0], np.abs(np.corrcoef(X.T))
    else:
        levels = np.digitize(stats.zscore(X), [-0.5, 0.5]).T
        relevances = np.array([mutual_info_score(a, Y) for a in levels])
        redundancy = np.array([[mutual_info_score(a, b) for b in levels] for a in levels])
    order = [relevances.argmax()]
    while len(order) < 8:
        mean = redundancy[order].mean(0)
        merit = relevances - mean if form == "difference" else relevances / mean
        merit[order] = -np.inf
        order.append(merit.argmax())
    assert list(MRMRSelector(8, relevance, form).fit(X, Y).order_) == order
