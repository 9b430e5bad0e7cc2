"""Figures of training: losses, and the weights that a curriculum gave the samples."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from brainpace.evaluation.jobs import JobResult
from brainpace.evaluation.results import Results
from brainpace.report.formats import Strata
from brainpace.report.style import add_legend, create_method_subplots, get_line_style

_LOSS_LABELS = {"train_loss": "Training", "validation_loss": "Validation"}
_CHANGED_LABEL_STYLE = {"color": "black", "linewidth": 2}


def _create_step_subplots(
    methods: Sequence[str], step_name: str, y_label: str, share_y: bool
) -> tuple[Figure, list[Any]]:
    figure, axes = create_method_subplots(methods, step_name, y_label, share_y=share_y)
    for axis in axes:
        axis.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    return figure, axes


def _find_methods(results: Results, predicate: Callable[[np.ndarray], Any]) -> list[str]:
    """Return the methods that have a sample weight for which `predicate` holds."""
    return [
        method
        for method in results.methods
        if any(np.any(predicate(r.weights)) for r in results.get_method_results(method).values())
    ]


def plot_losses(results: Results, step_name: str) -> Figure | None:
    """Plot the mean losses of each method that has more than one step."""
    history = results.history
    history = history.assign(step=history.groupby(["method", "repeat", "fold"]).cumcount())
    methods = list(history.loc[history["step"] > 0, "method"].unique())
    history = history[history["method"].isin(methods)]
    columns = [column for column in _LOSS_LABELS if history[column].notna().any()]
    if not columns:
        return None
    figure, axes = _create_step_subplots(methods, step_name, "Loss", share_y=False)
    for axis, method in zip(axes, methods, strict=True):
        means = history[history["method"] == method].groupby("step")[columns].mean()
        for index, column in enumerate(columns):
            axis.plot(means[column], **get_line_style(index))
    add_legend(figure, axes[0].lines, [_LOSS_LABELS[column] for column in columns])
    return figure


def _average_steps(values: Sequence[np.ndarray], masks: Sequence[np.ndarray]) -> pd.Series:
    """Average each fold's `values`, shape (steps, train), within its mask and then over folds."""
    means = [pd.DataFrame(v.T[mask]).mean() for v, mask in zip(values, masks, strict=True)]
    return pd.concat(means, axis=1).mean(axis=1)


def find_changed_labels(results: Results, job_result: JobResult) -> np.ndarray:
    """Mark the job's training scans whose label differs from the cohort's, shape (train,)."""
    return (job_result.labels != results.cohort.labels)[job_result.train]


def plot_changed_label_losses(results: Results, step_name: str) -> Figure | None:
    """Plot the mean loss of changed and of unchanged labels, for methods with several steps."""
    methods = list(
        dict.fromkeys(j.method for j, r in results.job_results.items() if len(r.losses) > 1)
    )
    if not methods:
        return None
    figure, axes = _create_step_subplots(methods, step_name, "Training loss", share_y=True)
    for axis, method in zip(axes, methods, strict=True):
        folds = list(results.get_method_results(method).values())
        losses, masks = [f.losses for f in folds], [find_changed_labels(results, f) for f in folds]
        axis.plot(_average_steps(losses, [~mask for mask in masks]), **get_line_style(0))
        axis.plot(_average_steps(losses, masks), **_CHANGED_LABEL_STYLE)
    add_legend(figure, axes[0].lines, ["Unchanged labels", "Changed labels"])
    return figure


def plot_class_weights(results: Results, step_name: str, show_changed: bool) -> Figure | None:
    """Plot each stratum's mean sample weight, and with `show_changed` that of changed labels."""
    methods = _find_methods(results, lambda weights: weights != 1)
    if not methods:
        return None
    strata = Strata.from_cohort(results.cohort)
    figure, axes = _create_step_subplots(methods, step_name, "Mean weight, %", share_y=True)
    for axis, method in zip(axes, methods, strict=True):
        folds = list(results.get_method_results(method).values())
        weights = [100 * fold.weights for fold in folds]
        for index in range(len(strata.names)):
            masks = [strata.assign(fold.labels[fold.train]) == index for fold in folds]
            axis.plot(_average_steps(weights, masks), **get_line_style(index))
        if show_changed:
            masks = [find_changed_labels(results, fold) for fold in folds]
            axis.plot(_average_steps(weights, masks), **_CHANGED_LABEL_STYLE)
    axes[0].set_ylim(-4, max(104, axes[0].get_ylim()[1]))
    add_legend(figure, axes[0].lines, [*strata.names, *["Changed labels"] * show_changed])
    return figure


def _find_soft_weights(weights: np.ndarray) -> np.ndarray:
    return (weights != 0) & (weights != 1)


def plot_soft_weights(results: Results, step_name: str) -> Figure | None:
    """Plot every sample's weight in each method's first fold with weights other than 0 or 1."""
    methods = _find_methods(results, _find_soft_weights)
    if not methods:
        return None
    strata = Strata.from_cohort(results.cohort)
    figure, axes = _create_step_subplots(methods, step_name, "Training samples", share_y=False)
    folds = [
        next(
            r for r in results.get_method_results(m).values() if _find_soft_weights(r.weights).any()
        )
        for m in methods
    ]
    max_weight = max(100, *(100 * fold.weights.max() for fold in folds))
    for axis, fold in zip(axes, folds, strict=True):
        indices = strata.assign(fold.labels[fold.train])
        weights = 100 * fold.weights.T[np.lexsort((-fold.weights.mean(0), indices))]
        image = axis.imshow(
            weights, "cividis", aspect="auto", interpolation="nearest", vmin=0, vmax=max_weight
        )
        counts = np.bincount(indices, minlength=len(strata.names))
        axis.set_yticks(counts.cumsum() - counts / 2 - 0.5, strata.names)
        for boundary in counts.cumsum()[:-1]:
            axis.axhline(boundary - 0.5, color="white", linewidth=1)
    figure.colorbar(image, ax=axes, label="Weight, %")
    return figure
