import numpy as np
import pytest
from scipy.special import softmax

from brainpace import Design, Results
from brainpace.data.cohort import build_cohort
from brainpace.evaluation.jobs import Job, JobResult
from brainpace.evaluation.label_issues import compute_detection_auc, find_label_issues
from brainpace.evaluation.splits import make_splits

CLASSES = np.array(["AD", "MCI", "NC"])
PARTICIPANTS = np.arange(120) // 2
TRUTH = PARTICIPANTS % 3
IS_MISLABELED = PARTICIPANTS < 6


def simulate_results(labels, design, has_margins=True, signals=(("informed", 3),)):
    """Simulate methods whose probabilities follow `TRUTH`, with a given signal-to-noise ratio."""
    cohort, rng = build_cohort(120, CLASSES[labels], PARTICIPANTS), np.random.default_rng(0)
    job_results = {}
    for method, signal in signals:
        for split in make_splits(cohort, design):
            train, test = split.train, split.test
            scores = softmax(signal * np.eye(3)[TRUTH] + rng.normal(size=(120, 3)), 1)
            losses = -np.log(scores[train, split.labels[train]])[None]
            job_results[Job(method, split.repeat, split.fold)] = JobResult(
                *(train, split.validation, test, split.labels, scores[test], losses),
                *(np.ones_like(losses), np.array(0.0), {}, {}),
                margins=scores[train] if has_margins else None,
            )
    return Results(cohort, tuple(dict(signals)), job_results)


@pytest.mark.parametrize("has_margins", [True, False])
def test_find_label_issues_ranks_mislabeled_participants_first(has_margins):
    signals = ("informed", 3), ("inverted", -9)
    results = simulate_results((TRUTH + IS_MISLABELED) % 3, Design(), has_margins, signals)
    issues = find_label_issues(results)
    assert list(issues) == ["participant_id", "session_id", "label", "suggested_label", "score"]
    assert len(issues) == 120
    participants = issues["participant_id"].astype(int)
    assert set(participants[:12]) == set(range(6))
    assert (issues["suggested_label"] == CLASSES[participants % 3]).all()
    assert issues["score"].is_monotonic_decreasing
    assert compute_detection_auc(results).empty


def test_find_label_issues_does_not_suspect_a_uniformly_hard_class():
    results = simulate_results(TRUTH, Design(folds=2))
    # MCI is never the most probable class: training and test average to (0.4, 0.3, 0.3) for it.
    test_scores = np.array([[0.8, 0.1, 0.1], [0.5, 0.2, 0.3], [0.1, 0.1, 0.8]])[TRUTH]
    train_scores = np.array([[0.8, 0.1, 0.1], [0.3, 0.4, 0.3], [0.1, 0.1, 0.8]])[TRUTH]
    for job, result in results.job_results.items():
        results.job_results[job] = result._replace(
            probabilities=test_scores[result.test], margins=train_scores[result.train]
        )
    issues = find_label_issues(results)
    assert (issues["suggested_label"] == issues["label"]).all()
    expected = 1 - 1 / (0.4 / 0.8 + 1 + 0.3 / 0.8)
    np.testing.assert_allclose(issues.query("label == 'MCI'")["score"], expected)


@pytest.mark.parametrize("fold", [None, 0])
def test_detection_auc_separates_informed_from_uninformed_method(fold):
    design = Design(label_noise=0.25, fold=fold)
    results = simulate_results(TRUTH, design, signals=(("informed", 3), ("uninformed", 0)))
    means = compute_detection_auc(results).groupby("method")["auc"].mean()
    assert means["informed"] > 0.99
    assert means["uninformed"] == pytest.approx(0.5, abs=0.2)


def test_detection_auc_is_empty_for_shuffled_labels():
    assert compute_detection_auc(simulate_results(TRUTH, Design(shuffle_labels=True))).empty
