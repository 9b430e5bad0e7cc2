"""`Results` of simulated methods with known errors, for tests that need no training."""

from dataclasses import asdict, replace

import numpy as np
import pandas as pd
from scipy.special import softmax

from brainpace import Design, Results, RunMetadata
from brainpace.data.cohort import build_cohort
from brainpace.evaluation.jobs import Job, JobResult
from brainpace.evaluation.results import HISTORY_COLUMNS
from brainpace.evaluation.splits import make_splits

STEP_COUNT = 3


def _simulate_jobs(method, cohort, design, outputs, losses):
    history = {name: np.arange(STEP_COUNT, dtype=float) for name in HISTORY_COLUMNS}
    return {
        Job(method, split.repeat, split.fold): JobResult(
            train=split.train,
            validation=split.validation,
            test=split.test,
            labels=split.labels,
            probabilities=outputs[split.test],
            losses=np.tile(losses[split.train], (STEP_COUNT, 1)),
            weights=np.ones((STEP_COUNT, len(split.train))),
            seconds=np.array(1.0),
            history=history | {"validation_loss": np.full(STEP_COUNT, np.nan)},
            choices={"step": np.array(0.0)},
        )
        for split in make_splits(cohort, design)
    }


def _build_results(cohort, design, job_results, metadata):
    methods = dict.fromkeys((job.method for job in job_results), "")
    defaults = {
        "study": "cnn",
        "settings": asdict(design),
        "methods": methods,
        "jobs": tuple(job_results),
        "versions": {"brainpace": "0", "jax": "0"},
    }
    return Results(cohort, tuple(methods), job_results, RunMetadata(**defaults | metadata))


def simulate_results(
    accuracies,
    *,
    size=200,
    classes=("AD", "CN"),
    visits=1,
    sites=None,
    design=None,
    seed=0,
    **metadata,
):
    """Each method classifies a participant correctly with the probability in `accuracies`."""
    rng, design = np.random.default_rng(seed), design or Design()
    participants = np.repeat(np.arange(size), visits)
    names = np.array(classes)[participants % len(classes)]
    table = pd.DataFrame(index=participants)
    cohort = build_cohort(len(names), names, participants, sites, table, classes[0])
    job_results = {}
    for method, accuracy in accuracies.items():
        is_wrong = (rng.random(size) >= accuracy)[participants]
        logits = 2 * np.eye(len(classes))[(cohort.labels + is_wrong) % len(classes)]
        probabilities = softmax(logits + rng.random((size, len(classes)))[participants], axis=1)
        job_results |= _simulate_jobs(method, cohort, design, probabilities, 1.0 * is_wrong)
    return _build_results(cohort, design, job_results, metadata)


def simulate_regression(noise_levels, *, size=120, design=None, **metadata):
    """Each method predicts the mean age plus 0.8 of the deviation, with noise of the given SD."""
    rng, design = np.random.default_rng(0), design or Design()
    ages = rng.uniform(20, 80, size)
    cohort = build_cohort(size, ages, None, np.arange(size) % 2, task="regression")
    cohort = replace(cohort, label_column="age", scans=cohort.scans.assign(age=ages))
    job_results = {}
    for method, noise_level in noise_levels.items():
        outputs = 50 + 0.8 * (ages - 50) + rng.normal(0, noise_level, size)
        job_results |= _simulate_jobs(method, cohort, design, outputs[:, None], ages * 0)
    return _build_results(cohort, design, job_results, metadata | {"task": "regression"})
