"""Age from ABIDE's CC200 connectomes, beside scikit-learn's ridge on the same folds.

    python benchmarks/abide_age.py ABIDE_DIRECTORY

ABIDE_DIRECTORY holds the phenotype table and the directory cc200.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV
from sklearn.metrics import mean_absolute_error, r2_score
from sklearn.preprocessing import StandardScaler

import brainpace
import rvfl_plus
from brainpace import Design
from brainpace.evaluation.confounds import compute_confound_scores
from rvfl_plus import PipelineConfig

RUNS = {
    "default": (["linear", "elm", "rvfl", "cmc", "spl_cmc"], PipelineConfig(), Design()),
    "site means kept": (["linear"], PipelineConfig(remove_site=False), Design()),
    "20 % wrong targets": (["linear", "spl_cmc"], PipelineConfig(), Design(label_noise=0.2)),
    "shuffled targets": (["linear"], PipelineConfig(), Design(shuffle_labels=True)),
}


def compute_correlations(path):
    with np.errstate(invalid="ignore"):  # A flat region has no correlations.
        matrix = np.nan_to_num(np.corrcoef(np.load(path).astype(float).T))
    return matrix[np.triu_indices(len(matrix), 1)].astype(np.float32)


def score_ridge(features, job):
    """Fit ridge regression to z-scored edges, with its penalty chosen by leave-one-out."""
    x = StandardScaler().fit(features[job.train]).transform(features).astype(float)
    ridge = RidgeCV(np.logspace(1, 6, 11)).fit(x[job.train], job.labels[job.train])
    targets, predicted = job.labels[job.test], ridge.predict(x[job.test])
    return {"mae": mean_absolute_error(targets, predicted), "r2": r2_score(targets, predicted)}


def run_benchmark(root):
    options = brainpace.CohortOptions(label="AGE_AT_SCAN", task="regression")
    table = root / "Phenotypic_V1_0b_preprocessed1.csv"
    dataset = rvfl_plus.load_dataset(table, root / "cc200", options)
    cohort = dataset.cohort
    features = np.array([compute_correlations(root / "cc200" / f) for f in cohort.scans["file"]])
    for title, (methods, config, design) in RUNS.items():
        results = rvfl_plus.run_study(dataset, methods, config=config, design=design)
        print(f"\n{title}\n{results.summary().round(3).to_string()}", flush=True)
        jobs = results.get_method_results("linear").values()
        scores = pd.DataFrame(score_ridge(features, job) for job in jobs)
        print("scikit-learn ridge:", scores.mean().round(3).to_dict(), flush=True)
        if title in ("default", "shuffled targets"):
            print(compute_confound_scores(cohort, jobs).round(3).to_string())
        if "spl_cmc" in methods:
            print(brainpace.compare_methods(results, "spl_cmc", "linear"))


if __name__ == "__main__":
    brainpace.setup()
    run_benchmark(Path(sys.argv[1]))
