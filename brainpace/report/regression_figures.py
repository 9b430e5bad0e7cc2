"""Figures of a regression's predictions. `predictions` maps each method to its test scans."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from brainpace.evaluation.statistics import HeldOutPredictions
from brainpace.report.style import COLORS, create_method_subplots

_POINT_STYLE = {"s": 9, "color": COLORS[0], "alpha": 0.5, "linewidths": 0, "rasterized": True}


def plot_predictions(predictions: Mapping[str, HeldOutPredictions], target: str) -> Figure:
    """Plot each method's predicted against the true `target`, on equal axes."""
    figure, axes = create_method_subplots(
        list(predictions), f"True {target}", f"Predicted {target}", row_height=2.4
    )
    values = np.hstack([np.r_[p.labels, p.decision_scores[:, 0]] for p in predictions.values()])
    limits = [values.min(), values.max()]
    for axis, pooled in zip(axes, predictions.values(), strict=True):
        axis.plot(limits, limits, color="0.6", linewidth=0.8)
        axis.scatter(pooled.labels, pooled.decision_scores[:, 0], **_POINT_STYLE)
        axis.set_box_aspect(1)
        axis.locator_params(nbins=5)
    figure.set_figwidth(min(figure.get_figwidth(), 2.5 * len(axes) + 0.4))
    return figure


def plot_residuals(predictions: Mapping[str, HeldOutPredictions], target: str) -> Figure:
    """Plot each method's error against the true `target`, with its least-squares line."""
    figure, axes = create_method_subplots(
        list(predictions), f"True {target}", f"Predicted − true {target}", row_height=2.4
    )
    for axis, pooled in zip(axes, predictions.values(), strict=True):
        labels, residuals = pooled.labels, pooled.decision_scores[:, 0] - pooled.labels
        axis.axhline(0, color="0.6", linewidth=0.8)
        axis.scatter(labels, residuals, **_POINT_STYLE)
        if np.ptp(labels):
            coefficients, limits = np.polyfit(labels, residuals, 1), [labels.min(), labels.max()]
            axis.plot(limits, np.polyval(coefficients, limits), color=COLORS[1])
            text = f"slope {coefficients[0]:z.2f}"
            axis.text(1, 1, text, color=COLORS[1], ha="right", va="top", transform=axis.transAxes)
    return figure
