"""How often the report's interval for balanced accuracy lies above chance on null cohorts.

The cohorts are synthetic: Gaussian features that are independent of the labels. A 95 % interval
should lie above chance in at most 2.5 % of them.

    python benchmarks/interval_coverage.py [COHORT_COUNT]
"""

import sys

import numpy as np

from brainpace.evaluation.statistics import ALPHA, compute_wilson_interval, estimate_variance

FOLD_COUNT = 5
DRAW_COUNT = 200


def simulate_null_cohort(rng, size, feature_count, repeat_count, method_count):
    """Return balanced accuracies of nearest-mean classifiers, shape (methods, folds, 1 + draws)."""
    labels = np.arange(size) % 2
    features = rng.normal(size=(method_count, size, feature_count))
    weights = np.vstack([np.ones(size), rng.multinomial(size, np.ones(size) / size, DRAW_COUNT)])
    scores = []
    for _ in range(repeat_count):
        folds = np.repeat(rng.permutation(size // 2) % FOLD_COUNT, 2)
        for is_test in folds == np.arange(FOLD_COUNT)[:, None]:
            means = [features[:, ~is_test & (labels == c)].mean(1, keepdims=True) for c in (0, 1)]
            predicted = np.argmin([np.square(features - mean).sum(2) for mean in means], axis=0)
            masks = [is_test & (labels == c) for c in (0, 1)]
            with np.errstate(invalid="ignore"):
                recalls = [((predicted == labels) & m) @ weights.T / (weights @ m) for m in masks]
            scores.append(np.mean(recalls, axis=0))
    return np.stack(scores, axis=1)


def check_intervals(scores):
    """Return whether the best method's (fixed-model, reported) interval lies above chance."""
    best = scores[scores[:, :, 0].mean(1).argmax()]
    mean = best[:, 0].mean()
    variance = estimate_variance(best[:, 0], best[:, 1:], 1 / (FOLD_COUNT - 1))
    low, _ = compute_wilson_interval(mean, mean * (1 - mean) / variance, ALPHA / len(scores))
    return np.quantile(np.nanmean(best[:, 1:], axis=0), ALPHA / 2) > 0.5, low > 0.5


def main(cohort_count=2000):
    print("| Participants | Features | Repeats | Methods | Fixed models, % | Reported, % |")
    print("| --- | --- | --- | --- | --- | --- |")
    rng = np.random.default_rng(1)
    for design in [
        (40, 20, 1, 1),
        (100, 1, 1, 1),
        (100, 20, 1, 1),
        (60, 100, 10, 1),
        (400, 20, 1, 1),
        (100, 20, 1, 5),
    ]:
        outcomes = [
            check_intervals(simulate_null_cohort(rng, *design)) for _ in range(cohort_count)
        ]
        rates = [f"{100 * rate:.1f}" for rate in np.mean(outcomes, axis=0)]
        print(f"| {' | '.join([*map(str, design), *rates])} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
