from dataclasses import replace

import numpy as np
import pytest
from simulated_results import STEP_COUNT, simulate_results

from brainpace import Design
from brainpace.report.style import get_line_style
from brainpace.report.training_figures import plot_class_weights, plot_losses, plot_soft_weights


def set_weights(results, compute_weights):
    job_results = {
        job: result._replace(weights=np.tile(compute_weights(result), (STEP_COUNT, 1)))
        for job, result in results.job_results.items()
    }
    return replace(results, job_results=job_results)


def test_line_styles_are_distinct():
    assert len({tuple(get_line_style(index).values()) for index in range(28)}) == 28


def test_weight_figures_show_soft_weights():
    results = simulate_results({"spl": 0.7}, size=20)
    assert plot_class_weights(results, "Epoch", False) is None
    results = set_weights(results, lambda r: np.where(r.labels[r.train], 1.0, 0.25))
    lines = plot_class_weights(results, "Epoch", False).axes[0].lines
    assert [line.get_ydata()[-1] for line in lines] == pytest.approx([25, 100])
    image = plot_soft_weights(results, "Epoch").axes[0].images[0].get_array()
    assert image[:, 0].tolist() == [25] * 8 + [100] * 8


def test_class_weights_figure_follows_changed_labels():
    results = simulate_results({"spl": 0.7}, size=40, design=Design(label_noise=0.25))
    results = set_weights(results, lambda r: 1.0 * (r.labels == results.cohort.labels)[r.train])
    assert not plot_class_weights(results, "Epoch", True).axes[0].lines[-1].get_ydata().any()
    assert plot_soft_weights(results, "Epoch") is None


def test_loss_figure_omits_absent_validation():
    legend = plot_losses(simulate_results({"spl": 0.7}, size=20), "Epoch").legends[0]
    assert [text.get_text() for text in legend.texts] == ["Training"]
