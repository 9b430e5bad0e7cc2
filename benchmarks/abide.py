"""The ABIDE tables of docs/results.md.

    python benchmarks/abide.py ABIDE_DIRECTORY TABLE[:REPEATS] ...

ABIDE_DIRECTORY holds the phenotype table and the directories cc200, aal, freesurfer and
nyu50_aal_text. Each TABLE is a key of `TABLES`. Rows are printed as they finish.
"""

import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from nilearn.connectome import ConnectivityMeasure
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import brainpace
import rvfl_plus
from brainpace import Design
from rvfl_plus import PipelineConfig

SEEDS = (0, 1, 2)
DEFAULT = PipelineConfig()
VERSION_0_1 = PipelineConfig(**PipelineConfig.FORMAT_1_DEFAULTS)
PHENOTYPES = "Phenotypic_V1_0b_preprocessed1.csv"
SIZES = "cmc_4x7,cmc_4x5,cmc_4x3,cmc,spl_cmc,cmc_4x1,cmc_1x2,cmc_2x2,cmc_3x2,cmc_5x2,cmc_6x2"


@cache
def load_views(root, *names):
    return rvfl_plus.load_dataset(root / PHENOTYPES, [root / name for name in names])


def report_run(title, dataset, methods, config, design):
    """Run the methods, print their mean metrics and choices, and return the results."""
    results = rvfl_plus.run_study(dataset, methods, config=config, design=design)
    metrics = ["accuracy", "balanced_accuracy", "specificity", "sensitivity", "auc", "brier"]
    table = results.metrics.groupby("method", sort=False)[metrics].mean()
    choices = results.choices.assign(paced=results.choices["share"] < 1)
    if "cascade_strength" in choices:
        choices["cascaded"] = choices["cascade_strength"] > 0
    choices = choices.set_index("method").filter(regex="paced|cascaded|inner|view_|covariate_")
    table = table.join(choices.groupby("method").mean())
    print(f"{title}, seed {design.seed}\n{table.round(4).to_string()}", flush=True)
    return results


def run_default(root, repeats=5):
    for seed in SEEDS:
        methods = ["elm", "rvfl"] * (seed == 0) + ["linear", "cmc", "spl_cmc"]
        design = Design(repeats=repeats, seed=seed)
        report_run("CC200", load_views(root, "cc200"), methods, DEFAULT, design)


def run_version_0_1(root, repeats=5):
    for seed in SEEDS:
        design = Design(repeats=repeats, seed=seed)
        report_run("CC200, 0.1", load_views(root, "cc200"), ["spl_cmc"], VERSION_0_1, design)


def run_views(root, repeats=5):
    dataset = load_views(root, "cc200", "aal", "freesurfer")
    config = PipelineConfig(covariates="AGE_AT_SCAN")
    for seed in SEEDS:
        report_run(
            "All views", dataset, ["linear", "spl_cmc"], config, Design(repeats=repeats, seed=seed)
        )


def run_wrong_labels(root, repeats=2):
    dataset = load_views(root, "cc200")
    for seed in SEEDS:
        design = Design(repeats=repeats, seed=seed, label_noise=0.2)
        report_run("20 % wrong", dataset, ["linear", "cmc", "spl_cmc"], DEFAULT, design)
        no_margin = replace(DEFAULT, standard_errors=0)
        report_run("20 % wrong, no margin", dataset, ["linear"], no_margin, design)


def run_cascade(root):
    """Fix the cascade's strength, and count the predictions that the earlier layers change."""
    dataset, predictions = load_views(root, "cc200"), []
    for scores, strength in (("held_out", 0), ("held_out", 5), ("residuals", 1.5)):
        config = PipelineConfig(cascade_scores=scores, cascade_strengths=strength)
        results = report_run(f"{scores} at {strength}", dataset, ["cmc"], config, Design())
        predictions.append(results.predictions["predicted"])
        print(f"changed: {np.mean(predictions[-1] != predictions[0]):.4f}", flush=True)


def run_sites(root):
    dataset = load_views(root, "cc200")
    report_run("Leave one site out", dataset, ["rvfl", "spl_cmc"], DEFAULT, Design(split="site"))


def iterate_small_cohorts(root, atlas):
    """Yield the name, time series and table of three random subsets of 150 and three sites."""
    paths = {int(path.name.split("_rois")[0][-5:]): path for path in (root / atlas).glob("*.npy")}
    table = pd.read_csv(root / PHENOTYPES, index_col="SUB_ID").loc[sorted(paths)]
    rng = np.random.default_rng(0)
    cohorts = {
        f"subset{index}": table.iloc[np.sort(rng.choice(len(table), 150, replace=False))]
        for index in range(3)
    } | {site: table[table["SITE_ID"] == site] for site in ("NYU", "UM_1", "USM")}
    for name, rows in cohorts.items():
        yield name, [np.load(paths[key]).astype(float) for key in rows.index], rows


def score_nilearn(series, job):
    measure = ConnectivityMeasure(kind="tangent", vectorize=True)
    x = measure.fit_transform([series[index] for index in job.train])
    model = LogisticRegression().fit(x, job.labels[job.train])
    scores = model.decision_function(measure.transform([series[index] for index in job.test]))
    return roc_auc_score(job.labels[job.test], scores)


def run_small_cohorts(root, includes_nilearn=False):
    for atlas in ("aal", "cc200"):
        for name, series, rows in iterate_small_cohorts(root, atlas):
            dataset = rvfl_plus.build_dataset(
                series, rows["DX_GROUP"], rows.index, sites=rows["SITE_ID"], positive=1
            )
            records = []
            for seed in SEEDS:
                methods = ["linear", "spl_cmc"]
                results = rvfl_plus.run_study(dataset, methods, design=Design(seed=seed))
                records.append(results.metrics.groupby("method")["auc"].mean())
                if includes_nilearn:
                    jobs = results.get_method_results("linear").values()
                    records[-1]["nilearn"] = np.mean([score_nilearn(series, job) for job in jobs])
            print(atlas, name, pd.DataFrame(records).mean().round(4).to_dict(), flush=True)


def run_narrow_tables(root):
    """Compare with logistic regression on synthetic tables with three ordered classes."""
    labels = np.arange(450) % 3
    for width in (1, 2, 3):
        records = []
        for seed in SEEDS:
            noise = np.random.default_rng(seed).normal(size=(450, width))
            x = 2.5 / width**0.5 * labels[:, None] + noise
            results = rvfl_plus.compare(x, labels, methods=["spl_cmc"], design=Design(seed=seed))
            for job, score in zip(
                results.job_results.values(), results.metrics["balanced_accuracy"], strict=True
            ):
                predicted = (
                    LogisticRegression().fit(x[job.train], labels[job.train]).predict(x[job.test])
                )
                records.append((score, balanced_accuracy_score(labels[job.test], predicted)))
        print(f"{width} features: spl_cmc, logistic", np.mean(records, 0).round(4), flush=True)


def run_paper(root, view, repeats):
    methods, config = ["elm", "rvfl", *SIZES.split(",")], PipelineConfig.paper()
    report_run(view, load_views(root, view), methods, config, Design(repeats=repeats))


def run_shuffled(root):
    methods, design = ["linear", "spl_cmc"], Design(repeats=10, shuffle_labels=True)
    for title, config in (("default", DEFAULT), ("paper", PipelineConfig.paper())):
        report_run(
            f"Shuffled, {title}", load_views(root, "nyu50_aal_text"), methods, config, design
        )
    config = PipelineConfig(covariates="AGE_AT_SCAN", combat=True, cascade_scores="residuals")
    dataset = load_views(root, "cc200", "aal", "freesurfer")
    report_run("Shuffled, all options", dataset, methods, config, replace(design, repeats=2))


TABLES = {
    "default": run_default,
    "version_0_1": run_version_0_1,
    "views": run_views,
    "wrong_labels": run_wrong_labels,
    "cascade": run_cascade,
    "sites": run_sites,
    "small_cohorts": run_small_cohorts,
    "small_cohorts_with_nilearn": lambda root: run_small_cohorts(root, includes_nilearn=True),
    "narrow_tables": run_narrow_tables,
    "paper_nyu": lambda root: run_paper(root, "nyu50_aal_text", 10),
    "paper_aal": lambda root: run_paper(root, "aal", 2),
    "shuffled": run_shuffled,
}

if __name__ == "__main__":
    brainpace.setup()
    for argument in sys.argv[2:]:
        table_name, *repeat_count = argument.split(":")
        TABLES[table_name](Path(sys.argv[1]), *map(int, repeat_count))
