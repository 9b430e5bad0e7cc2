"""Ranks scans by the evidence that their label is wrong, from the stored results of any study."""

# Only runs with label noise need scikit-learn, which is slow to import.
__lazy_modules__ = ["sklearn.metrics"]

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.metrics import roc_auc_score

from brainpace.evaluation.jobs import JobResult
from brainpace.evaluation.metrics import compute_nan_mean
from brainpace.evaluation.results import ID_COLUMNS, Results
from brainpace.evaluation.splits import Codes

Evidence = Float[np.ndarray, "scans classes"]
"""Class probabilities of every scan of the cohort, NaN where there are none."""
# Methods whose mean AUC is further below the best one's are not used.
_AUC_TOLERANCE = 0.02
_MIN_CONFIDENCE = 0.01


def _average(arrays: list[Evidence]) -> Evidence:
    return compute_nan_mean(np.array(arrays), 0)


def _collect_out_of_fold(job_results: list[JobResult]) -> Evidence:
    """Average each scan's test predictions, without any calibration to the prevalence."""
    arrays = []
    for result in job_results:
        arrays.append(np.full((len(result.labels), result.probabilities.shape[1]), np.nan))
        arrays[-1][result.test] = result.decision_scores
    return _average(arrays)


def _collect_training(result: JobResult) -> Evidence:
    """Return a job's margins. Without them, a label's probability falls with its loss's rank."""
    class_count, labels = result.probabilities.shape[1], result.labels[result.train]
    margins = result.margins
    if margins is None:
        mean_losses = compute_nan_mean(result.losses, 0)
        ranks = pd.Series(mean_losses).groupby(labels).rank(pct=True).to_numpy()[:, None]
        # Ranks carry no scale, so the worst is mapped to chance and not to a wrong label.
        margins = np.eye(class_count)[labels] * (1 - ranks) + ranks / class_count
    evidence = np.full((len(result.labels), class_count), np.nan)
    evidence[result.train] = margins
    return evidence


def _pool_visits(evidence: Evidence, participants: Codes, labels: Codes) -> Evidence:
    """Average over the scans that have the same participant and label."""
    return pd.DataFrame(evidence).groupby([participants, labels]).transform("mean").to_numpy()


def _normalize_by_class(evidence: Evidence, labels: Codes) -> Evidence:
    """Divide by each class's mean over its own scans, so that a hard class is not suspect."""
    is_labeled = np.eye(evidence.shape[1], dtype=bool)[labels]
    confidence = compute_nan_mean(np.where(is_labeled, evidence, np.nan), 0)
    relative = evidence / np.fmax(confidence, _MIN_CONFIDENCE)
    return relative / relative.sum(1, keepdims=True)


def _compute_scores(evidence: Evidence, labels: Codes) -> Float[np.ndarray, " scans"]:
    return 1 - evidence[np.arange(len(labels)), labels]


def select_methods(results: Results) -> list[str]:
    """Return the methods of `results` whose mean AUC is within 0.02 of the best one's."""
    means = results.metrics.groupby("method", sort=False)["auc"].mean().fillna(0)
    return list(means.index[means >= means.max() - _AUC_TOLERANCE])


def find_label_issues(results: Results) -> pd.DataFrame:
    """Build the content of label_issues.csv.

    A scan's class probabilities are the mean of its training margins and its out-of-fold
    predictions, over `select_methods` and over the participant's visits with the same label. Each
    is then divided by its mean over the scans of that class, and they are normalized again. The
    labels are the cohort's: a job in which a control changed a scan's label adds no margin for it.

    Args:
        results: The finished jobs of a run.

    Returns:
        participant_id, session_id, label, suggested_label (the most probable class) and score (in
        [0, 1]; high is suspect), by descending score. A scan with no evidence has no row, and
        neither has any scan of a regression.
    """
    cohort, labels = results.cohort, results.cohort.labels
    if results.is_regression:
        return pd.DataFrame(columns=[*ID_COLUMNS, "label", "suggested_label", "score"])
    job_results = [
        r for m in select_methods(results) for r in results.get_method_results(m).values()
    ]
    training = [
        np.where((result.labels == labels)[:, None], _collect_training(result), np.nan)
        for result in job_results
    ]
    evidence = _average([_average(training), _collect_out_of_fold(job_results)])
    evidence, classes = (
        _pool_visits(evidence, cohort.participant_indices, labels),
        np.array(cohort.classes),
    )
    evidence = _normalize_by_class(evidence, labels)
    table = cohort.scans[ID_COLUMNS].assign(
        label=classes[labels],
        suggested_label=classes[evidence.argmax(1)],
        score=_compute_scores(evidence, labels),
    )
    return table.dropna(subset="score").sort_values(
        ["score", *ID_COLUMNS], ascending=[False, True, True], ignore_index=True
    )


def compute_detection_auc(results: Results) -> pd.DataFrame:
    """Measure how well the score of `find_label_issues` finds the labels that noise changed.

    `Design.label_noise` changes other labels in each fold. So each job is scored separately, from
    its own margins and its method's out-of-fold predictions in the same repeat.

    Args:
        results: The finished jobs of a run.

    Returns:
        method, repeat, fold and auc over the job's training scans. It is empty without label noise,
        with shuffled labels, and for a regression.
    """
    cohort, records = results.cohort, []
    for method in () if results.is_regression else results.methods:
        jobs = results.get_method_results(method)
        for job, result in jobs.items():
            is_changed = result.labels != cohort.labels
            if is_changed[result.test].any() or len(set(is_changed[result.train])) < 2:
                continue
            repeat = [other for key, other in jobs.items() if key.repeat == job.repeat]
            evidence = _average([_collect_training(result), _collect_out_of_fold(repeat)])
            evidence = _pool_visits(evidence, cohort.participant_indices, result.labels)
            labels = result.labels[result.train]
            evidence = _normalize_by_class(evidence[result.train], labels)
            scores = np.nan_to_num(_compute_scores(evidence, labels))
            records.append((*job, roc_auc_score(is_changed[result.train], scores)))
    return pd.DataFrame(records, columns=["method", "repeat", "fold", "auc"])
