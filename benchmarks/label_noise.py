"""Self-pacing against the plain cascade on scikit-learn's bundled sets, with labels flipped."""

import itertools

import numpy as np
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.model_selection import RepeatedStratifiedKFold

from rvfl_plus import CascadedRVFLPlusClassifier, SelfPacedCascadeClassifier


def compute_accuracies(load, noise_rate, **settings):
    """Return the plain and the self-paced accuracy in percent, over 3 x 5 folds."""
    (x, y), rng, scores = load(return_X_y=True), np.random.default_rng(1), []
    for train, test in RepeatedStratifiedKFold(n_repeats=3, random_state=1).split(x, y):
        offsets = (rng.random(len(train)) < noise_rate) * rng.integers(1, y.max() + 1, len(train))
        labels = (y[train] + offsets) % (y.max() + 1)
        classes = CascadedRVFLPlusClassifier, SelfPacedCascadeClassifier
        scores.append(
            [cls(**settings).fit(x[train], labels).score(x[test], y[test]) for cls in classes]
        )
    return 100 * np.mean(scores, axis=0)


if __name__ == "__main__":
    wide = {"n_hidden": 500, "weight_scale": 1.0, "n_layers": 1, "n_columns": 1}
    sizes = {"Defaults": {}, "One wide column": wide}
    for load, size, ridge in itertools.product(
        (load_breast_cancer, load_digits), sizes, (1.0, "auto")
    ):
        cells = [
            compute_accuracies(load, noise_rate, ridge=ridge, **sizes[size])
            for noise_rate in (0, 0.3)
        ]
        formatted = " | ".join(f"{plain:.1f} / {paced:.1f}" for plain, paced in cells)
        print(f"| {load.__name__[5:]} | {size} | {ridge} | {formatted} |", flush=True)
