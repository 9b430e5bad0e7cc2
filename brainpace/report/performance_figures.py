"""Figures of test performance. `predictions` maps each method to its test scans."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, roc_curve

from brainpace.data.cohort import Cohort
from brainpace.evaluation.results import Results
from brainpace.evaluation.statistics import HeldOutPredictions
from brainpace.report.comparisons import Comparison, compute_chance_levels
from brainpace.report.formats import MetricFormat, list_main_formats
from brainpace.report.style import COLORS, add_legend, create_subplots, get_line_style

Predictions = Mapping[str, HeldOutPredictions]
_MAX_ANNOTATED_CLASSES = 10
_MIN_BIN_SIZE = 15
_MAX_BIN_COUNT = 8


def create_method_rows(methods: Sequence[str], panel_count: int) -> tuple[Figure, list[Any]]:
    """Create `panel_count` axes side by side, with one row for each method from the top."""
    figure, axes = create_subplots(panel_count, row_height=0.7 + 0.27 * len(methods), share_y=True)
    axes[0].set_yticks(range(len(methods)), methods)
    axes[0].set_ylim(len(methods) - 0.4, -0.6)
    return figure, axes


def plot_differences(
    axis: Any, differences: Mapping[int, Sequence[float]], baseline: str, metric: MetricFormat
) -> None:
    """Plot (difference, low, high) from `baseline`, in the rows that key `differences`."""
    axis.axvline(0, color="0.6", linestyle=":")
    for position, values in differences.items():
        difference, *interval = metric.scale * np.array(values)
        axis.plot(interval, [position] * 2, color=COLORS[1], linewidth=2.5)
        axis.plot(difference, position, "o", color=COLORS[1])
    unit = "points" if metric.is_percent else metric.noun
    axis.set_xlabel(f"Difference in {unit}\nfrom {baseline}")


def plot_overview(
    results: Results,
    intervals: pd.DataFrame,
    comparisons: Sequence[Comparison],
    draw_intervals: bool,
) -> Figure:
    """Plot the two main metrics, and `comparisons`, which must share one baseline."""
    methods, positions = results.methods, np.arange(len(results.methods))
    formats, chance_levels = list_main_formats(results.cohort), compute_chance_levels(results)
    figure, axes = create_method_rows(methods, 2 + bool(comparisons))
    fold_positions = results.metrics["method"].map(methods.index) + 0.25
    for axis, metric in zip(axes, formats, strict=False):
        summary = intervals[intervals["metric"] == metric.name].select_dtypes("number")
        summary, fold_scores = metric.scale * summary, metric.scale * results.metrics[metric.name]
        axis.axvline(metric.scale * chance_levels[metric.name], color="0.6", linestyle=":")
        axis.plot(fold_scores, fold_positions, "|", color="0.55", markersize=4)
        for prefix, width in (("simultaneous_", 0.8), ("", 2.5)) if draw_intervals else ():
            bounds = summary[f"{prefix}low"], summary[f"{prefix}high"]
            axis.hlines(positions, *bounds, COLORS[0], linewidth=width)
        axis.plot(summary["mean"], positions, "o", color=COLORS[0])
        axis.set_xlabel(metric.label)
    if comparisons:
        rows = {methods.index(c.method): (c.test.difference, *c.interval) for c in comparisons}
        plot_differences(axes[2], rows, comparisons[0].baseline, formats[0])
    return figure


def plot_confusion_matrices(predictions: Predictions, cohort: Cohort) -> Figure:
    """Plot each method's confusion matrix."""
    classes, class_indices = cohort.classes, np.arange(len(cohort.classes))
    max_columns, row_height = (4, 2.0) if len(classes) < 5 else (2, 3.8)
    figure, axes = create_subplots(len(predictions), max_columns, row_height)
    figure.set_figwidth(min(figure.get_figwidth(), 1.3 * row_height * len(axes) + 0.4))
    for axis, (method, pooled) in zip(axes, predictions.items(), strict=True):
        predicted = pooled.decision_scores.argmax(1)
        counts = confusion_matrix(pooled.labels, predicted, labels=class_indices)
        fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
        axis.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
        if len(classes) <= _MAX_ANNOTATED_CLASSES:
            for (row, column), count in np.ndenumerate(counts):
                color = "white" if fractions[row, column] > 0.6 else "black"
                axis.text(column, row, count, ha="center", va="center", color=color)
        axis.set_xticks(class_indices, classes)
        axis.set_yticks(class_indices, classes)
        axis.set_title(method)
    figure.supxlabel("Predicted class", fontsize=9)
    figure.supylabel("True class", fontsize=9)
    return figure


def _plot_curves(
    predictions: Predictions,
    cohort: Cohort,
    compute_curve: Callable[[HeldOutPredictions, int], Sequence[np.ndarray]],
    axis_labels: tuple[str, str],
    marker: str,
) -> Figure:
    """Plot the positive class of two, or else each class against the rest."""
    classes = cohort.classes
    class_indices = [cohort.positive or 0] if len(classes) == 2 else range(len(classes))
    figure, axes = create_subplots(len(class_indices), 3, 2.7, share_y=True)
    for axis, class_index in zip(axes, class_indices, strict=True):
        axis.plot([0, 100], [0, 100], color="0.75", linewidth=0.8)
        for method_index, pooled in enumerate(predictions.values()):
            has_both_sides = 0 < np.mean(pooled.labels == class_index) < 1
            points = compute_curve(pooled, class_index) if has_both_sides else ([], [])
            axis.plot(*100 * np.array(points), marker=marker, **get_line_style(method_index))
        axis.set(title=f"Class {classes[class_index]}", xlabel=axis_labels[0])
    axes[0].set_ylabel(axis_labels[1])
    add_legend(figure, axes[0].lines[1:], list(predictions))
    return figure


def plot_roc_curves(predictions: Predictions, cohort: Cohort) -> Figure:
    """Plot each method's ROC curve."""

    def compute_curve(pooled: HeldOutPredictions, index: int) -> Sequence[np.ndarray]:
        return roc_curve(pooled.labels == index, pooled.probabilities[:, index])[:2]

    axis_labels = "100 − specificity, %", "Sensitivity, %"
    return _plot_curves(predictions, cohort, compute_curve, axis_labels, "")


def plot_calibration_curves(predictions: Predictions, cohort: Cohort) -> Figure:
    """Plot each method's reliability diagram."""

    def compute_curve(pooled: HeldOutPredictions, index: int) -> Sequence[np.ndarray]:
        bin_count = min(max(len(pooled.labels) // _MIN_BIN_SIZE, 1), _MAX_BIN_COUNT)
        probabilities = pooled.probabilities[:, index].clip(0, 1)
        return calibration_curve(
            pooled.labels == index, probabilities, n_bins=bin_count, strategy="quantile"
        )[::-1]

    axis_labels = "Predicted probability, %", "Observed frequency, %"
    return _plot_curves(predictions, cohort, compute_curve, axis_labels, ".")
