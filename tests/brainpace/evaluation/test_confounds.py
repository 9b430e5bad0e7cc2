from dataclasses import replace

import numpy as np
import pytest

from brainpace import Design
from brainpace.data.cohort import build_cohort
from brainpace.evaluation.confounds import add_clinical_scores, compute_confound_scores
from brainpace.evaluation.splits import make_splits
from brainpace.io.tables import Table, read_csv, write_csv

AGE = np.random.default_rng(0).uniform(20, 80, 300)


def compute_accuracies(cohort):
    scores = compute_confound_scores(cohort, make_splits(cohort, Design(), 0))
    return scores.set_index("predictor")["balanced_accuracy"]


@pytest.mark.parametrize(
    ("labels", "low", "high"),
    [
        (np.digitize(AGE, [40, 60]), 0.85, 1),
        ((abs(AGE - 50) > 15).astype(int), 0.85, 1),
        (np.arange(300) % 2, 0.4, 0.6),
    ],
    ids=["ordered", "both ends", "unrelated"],
)
def test_confound_scores_detect_dependence_on_age(labels, low, high):
    cohort = build_cohort(300, labels, None, np.arange(300) // 100, positive=1)
    accuracies = compute_accuracies(replace(cohort, scans=cohort.scans.assign(age=AGE)))
    assert low <= accuracies["age"] <= high
    assert accuracies["site"] < 0.6


def test_clinical_scores_are_baselines_after_storage(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(300) % 2
    table = {
        "mmse": rng.normal(28 - 2 * labels),
        "memory": rng.normal(size=300),
        "ADOS": np.where(labels, rng.normal(size=300), np.nan),
        "height": rng.normal(labels),
    }
    cohort = add_clinical_scores(build_cohort(300, labels, None, None, table, 1), ["memory", "x"])
    write_csv(tmp_path / "cohort.csv", cohort.scans)
    stored_scans = read_csv(tmp_path / "cohort.csv")
    accuracies = compute_accuracies(
        replace(cohort, scans=stored_scans, table=Table(stored_scans[[]]))
    )
    assert list(accuracies.index) == ["mmse", "memory", "all, with clinical scores"]
    # Unit normal distributions 2 apart have a Bayes accuracy of 84 %.
    assert accuracies["mmse"] == pytest.approx(0.84, abs=0.05)
    assert accuracies["memory"] < 0.6
