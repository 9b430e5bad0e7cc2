"""The published pipeline in SciPy, mrmrs and NumPy, tuned and calibrated on inner folds."""

import mrmrs
import numpy as np
import polars as pl
from scipy import linalg, optimize, special, stats
from sklearn.model_selection import RepeatedStratifiedKFold, StratifiedKFold

RIDGE, HIDDEN_COUNT, FEATURE_COUNT = 10, 100, 50
CASCADE_STRENGTHS = (0.1, 1, 10, 100)
FRACTIONS = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)


def select_features(x, y):
    passed = np.flatnonzero(stats.ttest_ind(x[y == 0], x[y == 1]).pvalue < 0.05)
    frame = pl.DataFrame(x[:, passed], [str(column) for column in passed])
    count = min(FEATURE_COUNT, len(passed))
    selected = mrmrs.mrmr(frame, pl.Series("y", y), count, "classification")
    return [int(feature.name) for feature in selected]


def sample_layer(rng, input_count):
    return rng.uniform(-1, 1, (input_count, HIDDEN_COUNT)).astype("f"), rng.random(
        HIDDEN_COUNT, "f"
    )


def append_hidden_units(x, layer):
    return np.hstack([x, special.expit(x @ layer[0] + layer[1])])


def fit_column(h, privileged, targets, indices, computes_held_out):
    """Return every row's scores, and optionally the leave-one-out scores of the rows `indices`."""
    z, y, width = np.hstack([h, privileged])[indices], targets[indices], h.shape[1]
    is_dual = len(z) < z.shape[1]
    system = z @ z.T if is_dual else z.T @ z
    factor = linalg.cho_factor(system + RIDGE * np.eye(len(system), dtype="f"), check_finite=False)

    def solve_system(right):
        return linalg.cho_solve(factor, right, check_finite=False)

    beta = z.T @ solve_system(y) if is_dual else solve_system(z.T @ y)
    scores = h @ beta[:width]
    held_out = scores.copy()
    if computes_held_out:
        leverages = (solve_system(z) if is_dual else solve_system(z.T).T) * z
        shift = leverages[:, :width].sum(1) / (1 - leverages.sum(1))
        held_out[indices] -= shift[:, None] * (y - z @ beta)
    return scores, held_out


def build_cascade(train, y, test, seed):
    """Return a function from (strength, training indices) to (test scores, training losses)."""
    selected, rng, count = select_features(train, y), np.random.default_rng(seed), len(y)
    x = np.vstack([train[:, selected], test[:, selected]])
    x = (x - x[:count].mean(0)) / x[:count].std(0)
    targets = np.eye(2, dtype="f")[np.r_[y, np.zeros(len(test), int)]] - 0.5

    def sample_column():
        return append_hidden_units(x, sample_layer(rng, len(selected))), sample_layer(rng, 2)

    layers = [[sample_column(), sample_column()] for _ in range(4)]

    def fit_cascade(strength, indices, computes_held_out=True):
        scores = None
        for layer in layers:
            fits, is_last = [], layer is layers[-1]
            for h, score_layer in layer:
                privileged = x[:, :0]
                if scores is not None:
                    privileged = append_hidden_units(scores, score_layer)
                    eigenvalue = RIDGE + np.square(h[indices]).sum(1).mean()
                    privileged *= np.sqrt(
                        strength * eigenvalue / np.square(privileged[indices]).sum()
                    )
                fits.append(
                    fit_column(h, privileged, targets, indices, is_last and computes_held_out)
                )
            scores, held_out = np.mean(fits, axis=0)
        return scores[count:], np.square(held_out - targets).sum(1)[:count]

    return fit_cascade


def run_rounds(fit_cascade, strength, y):
    """Return the test scores of the last self-paced round before the loss stops falling."""
    losses, best_loss, best_scores = fit_cascade(strength, np.arange(len(y)))[1], np.inf, None
    for fraction in FRACTIONS:
        classes = (np.flatnonzero(y == label) for label in (0, 1))
        selected = [c[losses[c].argsort()[: int(np.ceil(fraction * len(c)))]] for c in classes]
        scores, losses = fit_cascade(strength, np.concatenate(selected))
        if losses.mean() >= best_loss:
            break
        best_loss, best_scores = losses.mean(), scores
    return best_scores


def predict_fold(train, y, test, seed):
    splits = list(StratifiedKFold(3).split(train, y))
    cascades = [build_cascade(train[fit], y[fit], train[held], seed) for fit, held in splits]

    def compute_margins(compute_scores):
        scores = np.empty((len(y), 2))
        for cascade, (fit, held) in zip(cascades, splits, strict=True):
            scores[held] = compute_scores(cascade, y[fit])
        return (scores[:, 1] - scores[:, 0]) * (2 * y - 1)

    def compute_cosine(strength):
        margins = compute_margins(
            lambda fit, labels: fit(strength, np.arange(len(labels)), False)[0]
        )
        return margins.mean() / np.sqrt(np.square(margins).mean())

    strength = max(CASCADE_STRENGTHS, key=compute_cosine)
    margins = compute_margins(lambda fit, labels: run_rounds(fit, strength, labels))
    scale = optimize.minimize_scalar(
        lambda scale: -special.log_expit(scale * margins).mean(), bounds=(0.01, 100)
    ).x
    return special.softmax(scale * run_rounds(build_cascade(train, y, test, seed), strength, y), 1)


def cross_validate(series, y, repeats):
    x = np.array([np.corrcoef(scan.T)[np.triu_indices(scan.shape[1], 1)] for scan in series], "f")
    splits = RepeatedStratifiedKFold(n_repeats=repeats, random_state=0).split(x, y)
    return np.mean(
        [
            np.mean(predict_fold(x[train], y[train], x[test], seed).argmax(1) == y[test])
            for seed, (train, test) in enumerate(splits)
        ]
    )
