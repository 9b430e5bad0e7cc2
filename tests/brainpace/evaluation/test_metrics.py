import numpy as np
import pytest
from sklearn import metrics

from brainpace.evaluation.metrics import compute_metrics


@pytest.mark.parametrize(("class_count", "positive"), [(2, 0), (2, 1), (4, None)])
def test_metrics_match_scikit_learn_with_ties_and_weights(class_count, positive):
    rng = np.random.default_rng(0)
    labels, weights = rng.integers(class_count, size=90), rng.integers(3, size=90).astype(float)
    p = rng.integers(1, 5, (90, class_count)) + np.eye(class_count)[labels]
    p /= p.sum(1, keepdims=True)
    decision_scores = p * np.linspace(1, 1.5, class_count)
    predicted, kwargs = decision_scores.argmax(1), {"sample_weight": weights}

    def average_classes(compute):
        return np.mean(
            [compute(c) for c in (range(class_count) if positive is None else [positive])]
        )

    def compute_recall(is_actual, is_predicted):
        return metrics.recall_score(is_actual, is_predicted, **kwargs)

    expected = {
        "accuracy": metrics.accuracy_score(labels, predicted, **kwargs),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted, **kwargs),
        "f1": average_classes(lambda c: metrics.f1_score(labels == c, predicted == c, **kwargs)),
        "auc": average_classes(lambda c: metrics.roc_auc_score(labels == c, p[:, c], **kwargs)),
        "sensitivity": average_classes(lambda c: compute_recall(labels == c, predicted == c)),
        "specificity": average_classes(lambda c: compute_recall(labels != c, predicted != c)),
        "brier": metrics.brier_score_loss(labels, p, scale_by_half=True, **kwargs),
    }
    draws = np.stack([np.ones(90), weights])
    actual = compute_metrics(labels, p, positive, draws, decision_scores=decision_scores)
    assert {name: values[1] for name, values in actual.items()} == pytest.approx(expected)


def test_metrics_that_need_an_absent_class_are_nan():
    probabilities = np.array([[0.9, 0.1]] * 3 + [[0.2, 0.8]])
    actual = compute_metrics(np.zeros(4, int), probabilities, positive=1)
    assert actual["accuracy"] == actual["specificity"] == 0.75
    undefined = [actual[name] for name in ("balanced_accuracy", "auc", "sensitivity", "f1")]
    assert np.isnan(undefined).all()
