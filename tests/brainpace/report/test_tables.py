from dataclasses import replace

import numpy as np
import pytest
from simulated_results import simulate_results
from sklearn.metrics import balanced_accuracy_score

from brainpace import Design
from brainpace.data.cohort import build_cohort
from brainpace.evaluation.jobs import SearchRecord
from brainpace.evaluation.statistics import compute_intervals
from brainpace.report import tables
from brainpace.report.sections import build_methods_text, describe_changed_labels


def test_demographics_count_each_participant_once():
    labels, participants = ["AD", "AD", "AD", "CN", "CN"], ["a", "a", "b", "c", "d"]
    cohort = build_cohort(5, labels, participants, table={"MMSE": [18, 20, 23, 29, np.nan]})
    scans = cohort.scans.assign(age=[70.0, 72, 75, 60, 64], sex=list("FFMFF"))
    cells = tables.build_demographics_table(replace(cohort, scans=scans)).cells
    assert cells.set_index("Characteristic").T.to_dict("list") == {
        "Participants": ["2", "2"],
        "Scans": ["3", "2"],
        "Sex: F": ["1 (50.0 %)", "2 (100.0 %)"],
        "Sex: M": ["1 (50.0 %)", "0 (0.0 %)"],
        "Age": ["73.0 ± 2.8", "62.0 ± 2.8"],
        "MMSE": ["21.0 ± 2.8", "29.0 (n = 1)"],
    }


def test_pairwise_auc_matches_pair_counting():
    results = simulate_results({"simple": 0.6}, size=90, classes=("AD", "CN", "MCI"))
    actual = tables.compute_pairwise_aucs(results).query("classes == 'AD vs MCI' and fold == 0")
    predictions = results.predictions.query("fold == 0").eval("ratio = p_AD / p_MCI")
    first, second = (predictions.query(f"label == '{name}'")["ratio"] for name in ("AD", "MCI"))
    assert actual["auc"].item() == pytest.approx(np.mean(first.values[:, None] > second.values))


def test_subgroup_table_omits_score_of_one_class_site():
    indices = np.arange(200)
    sites = np.where((indices < 40) & (indices % 2 == 0), "B", "A")
    results = simulate_results({"simple": 0.7}, sites=sites)
    predictions = results.predictions
    predictions = predictions[sites[predictions["participant_id"].astype(int)] == "A"]
    expected = balanced_accuracy_score(predictions["label"], predictions["predicted"])
    cells = tables.build_subgroup_table(results, "site", ["simple"]).cells
    assert cells.to_numpy().tolist() == [["A", 180, f"{100 * expected:.1f}"], ["B", 20, ""]]


def test_decision_rule_states_prevalence_threshold():
    results = simulate_results({"simple": 0.7}, size=20)
    assert "AD is a probability of 50 %" in tables.describe_decision_rule(results)
    job_results = {
        job: result._replace(decision_prior=np.array([0.1, 0.9]))
        for job, result in results.job_results.items()
    }
    text = tables.describe_decision_rule(replace(results, job_results=job_results))
    assert "AD is its training prevalence (10.0 % on average)" in text


def test_budget_table_shows_gradient_steps():
    results = simulate_results({"simple": 0.7, "linear": 0.7}, size=20)
    job_results = {
        job: result._replace(gradient_steps=120 if job.method == "simple" else None)
        for job, result in results.job_results.items()
    }
    cells = tables.build_budget_table(replace(results, job_results=job_results)).cells
    assert cells["Gradient steps, mean"].tolist() == ["120", ""]


@pytest.mark.parametrize(("size", "has_accuracy"), [(200, False), (201, True)])
def test_metrics_table_omits_accuracy_for_equal_classes(size, has_accuracy):
    results = simulate_results({"simple": 0.7}, size=size)
    cells = tables.build_metrics_table("metrics", "", results, compute_intervals(results)).cells
    assert ("Accuracy" in cells) == has_accuracy


def test_splits_table_names_test_site():
    sites = np.repeat(["B", "A"], [12, 8])
    results = simulate_results({"simple": 0.7}, size=20, sites=sites, design=Design(split="site"))
    cells = tables.build_splits_table(results).cells
    assert cells[["Test site", "Test"]].to_numpy().tolist() == [["A", "8"], ["B", "12"]]


def test_label_issues_table_lists_misclassified_participants_once():
    results = simulate_results({"simple": 0.8}, visits=3)
    misclassified = results.predictions.query("label != predicted")["participant_id"]
    cells = tables.build_label_issues_table(results).cells
    assert cells["Participant"].nunique() == len(cells) == 15
    assert cells["Participant"].isin(misclassified).all()


def test_label_detection_counts_excluded_scans():
    results, job_results = simulate_results({"spl": 1.0}, design=Design(label_noise=0.2)), {}
    for job, result in results.job_results.items():
        # Of 160 training scans, exclude 24 of the 32 with a changed label and 16 of the others.
        is_changed = (result.labels != results.cohort.labels)[result.train]
        weights = result.weights.copy()
        weights[-1, np.r_[np.flatnonzero(is_changed)[:24], np.flatnonzero(~is_changed)[:16]]] = 0
        job_results[job] = result._replace(weights=weights)
    results = replace(results, job_results=job_results)
    cells = tables.build_label_detection_table(results, "Epoch").cells
    assert cells.to_numpy().tolist() == [["spl", "75.0 ± 0.0", "12.5 ± 0.0", "100.0 ± 0.0"]]
    text = describe_changed_labels(results, "spl", "Epoch")
    assert "excluded 75.0 % of the training scans whose label was changed, and 12.5 %" in text
    assert describe_changed_labels(simulate_results({"spl": 1.0}, size=20), "spl", "Epoch") == ""


def test_budget_table_separates_compilation():
    results = simulate_results({"simple": 0.7}, size=20)
    assert "Compilation seconds, total" not in tables.build_budget_table(results).cells
    job_results = {
        job: result._replace(
            seconds=np.array(9.0 if job.fold == 0 else 2.0),
            compile_seconds=6.0 if job.fold == 0 else 0.5,
        )
        for job, result in results.job_results.items()
    }
    cells = tables.build_budget_table(replace(results, job_results=job_results)).cells
    assert cells.iloc[0, 2:].to_dict() == {
        "Training seconds, median": "1.50",
        "Training seconds, longest fold": "3.00",
        "Compilation seconds, total": "8.00",
    }


def test_tuning_table_counts_choices():
    results, job_results = simulate_results({"simple": 0.7}, size=40), {}
    assert tables.build_tuning_table(results).cells.empty
    candidates = np.array(['{"weight_decay": 0.0}', '{"weight_decay": 0.05}'])
    for job, result in results.job_results.items():
        one_hot = np.eye(2)[result.labels[result.train]]
        folds = np.arange(len(one_hot)) % 3
        search = SearchRecord(candidates, folds, np.array([1 - one_hot, one_hot]))
        choices = {"candidate": np.array(float(job.fold > 0))}
        job_results[job] = result._replace(search=search, choices=choices)
    results = replace(results, job_results=job_results)
    assert tables.build_tuning_table(results).cells.to_dict("list") == {
        "Method": ["simple", "simple"],
        "Weight decay": ["0.0", "0.05"],
        "Chosen": ["1 of 5", "4 of 5"],
        "Inner AUC, %": ["0.0 ± 0.0", "100.0 ± 0.0"],
    }
    (text,) = build_methods_text({"run": results}, "").pipelines
    assert "weight_decay was tuned among 2 candidates" in text
