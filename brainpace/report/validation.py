"""The page of an external validation: trained models, scored on another cohort."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from brainpace.data.cohort import Cohort
from brainpace.evaluation.metrics import compute_metrics
from brainpace.evaluation.statistics import DRAW_COUNT
from brainpace.report import page, sections, tables
from brainpace.report.formats import (
    MetricFormat,
    format_message,
    get_target_name,
    list_main_formats,
)
from brainpace.report.performance_figures import create_method_rows, plot_differences
from brainpace.report.reporter import (
    Block,
    FigureBlock,
    Heading,
    TableBlock,
    render_caption,
    render_methods,
    render_summary,
)
from brainpace.report.style import COLORS
from brainpace.runs.external_validation import ExternalValidation


def _select_scans(cohort: Cohort, mask: np.ndarray) -> Cohort:
    indices = np.flatnonzero(mask)
    table = cohort.table.take(indices) if len(cohort.table.cells) else cohort.table
    return replace(cohort, scans=cohort.scans.iloc[indices], table=table)


def _get_pooled_scores(validation: ExternalValidation, metric: MetricFormat) -> pd.DataFrame:
    """Return the rows of `metric` for all sites together, by method."""
    metrics = validation.metrics
    return metrics[(metrics["site"] == "") & (metrics["metric"] == metric.name)].set_index("method")


def _get_differences(validation: ExternalValidation, metric: MetricFormat) -> pd.DataFrame:
    return validation.differences[validation.differences["metric"] == metric.name]


def _compute_cross_validated_scores(
    validation: ExternalValidation, metric: MetricFormat
) -> pd.Series:
    means = validation.run.metrics.groupby("method")[metric.name].mean()
    return means.reindex(list(validation.predictions))


def compute_chance_levels(validation: ExternalValidation) -> list[float]:
    """Return the two main metrics at chance; for a regression, those of the best constant."""
    if not validation.cohort.is_regression:
        return [1 / len(validation.cohort.classes), 0.5]
    labels, targets = (
        next(iter(validation.predictions.values())).labels,
        validation.run.cohort.labels,
    )
    return [
        float(compute_metrics(labels, np.full((len(labels), 1), constant), None)[metric])
        for metric, constant in (("mae", np.median(targets)), ("r2", np.mean(targets)))
    ]


def count_scans(validation: ExternalValidation) -> pd.DataFrame:
    """Count the participants and scans that were scored, and those excluded for each reason."""
    is_scored, is_training = validation.is_scored, validation.is_training
    masks = {
        "Read": np.ones_like(is_scored),
        "Excluded: a participant of the training run": is_training,
        "Excluded: no label": ~is_scored & ~is_training,
        "Scored": is_scored,
    }
    participants = validation.cohort.participant_indices
    return pd.DataFrame(
        [(name, len(np.unique(participants[mask])), mask.sum()) for name, mask in masks.items()],
        columns=["Status", "Participants", "Scans"],
    )


def build_summary(validation: ExternalValidation) -> list[str]:
    """Return the paragraphs at the top of the page. They follow the user's order of methods."""
    cohort, metric = validation.cohort, list_main_formats(validation.cohort)[0]
    scores = _get_pooled_scores(validation, metric)
    method, (_, excluded, _, scored) = scores.index[0], count_scans(validation).to_dict("records")
    paragraphs = [
        render_summary(
            "external_headline",
            method,
            scores.iloc[0].to_dict(),
            _compute_cross_validated_scores(validation, metric)[method],
            compute_chance_levels(validation)[0],
            metric,
            get_target_name(cohort) if cohort.is_regression else None,
        ),
        render_summary("external_counts", scored, excluded),
    ]
    differences = _get_differences(validation, metric).dropna(subset="difference")
    if len(differences):
        paragraphs.append(
            render_summary("external_differences", differences.to_dict("records"), metric)
        )
    paragraphs.append(format_message(" ".join(validation.notes)))
    return list(filter(None, paragraphs))


def plot_overview(validation: ExternalValidation) -> Figure:
    """Plot the two main metrics beside their cross-validated means, and the paired differences."""
    methods, formats = list(validation.predictions), list_main_formats(validation.cohort)
    figure, axes = create_method_rows(methods, 2 + (len(methods) > 1))
    positions = np.arange(len(methods))
    for axis, metric, chance in zip(axes, formats, compute_chance_levels(validation), strict=False):
        scores = metric.scale * _get_pooled_scores(validation, metric)[["value", "low", "high"]]
        cross_validated = metric.scale * _compute_cross_validated_scores(validation, metric)
        axis.axvline(metric.scale * chance, color="0.6", linestyle=":")
        axis.hlines(positions, scores["low"], scores["high"], COLORS[0], linewidth=2.5)
        axis.plot(scores["value"], positions, "o", color=COLORS[0])
        axis.plot(cross_validated, positions + 0.3, "^", color="0.45", markersize=5)
        axis.set_xlabel(metric.label)
    if len(methods) > 1:
        differences = _get_differences(validation, formats[0])[["difference", "low", "high"]]
        rows = dict(enumerate(differences.to_numpy().tolist(), 1))
        plot_differences(axes[2], rows, methods[0], formats[0])
    return figure


def _format_estimates(
    table: pd.DataFrame, column: str, metric: MetricFormat, sign: str = ""
) -> list[str]:
    """Format each row's `column`, above its interval."""
    estimates = [metric.format(value, sign) for value in table[column]]
    intervals = [metric.format_interval(row.low, row.high, sign) for row in table.itertuples()]
    return [f"{e}\n({i})" if i else e for e, i in zip(estimates, intervals, strict=True)]


def _build_metrics_table(validation: ExternalValidation) -> TableBlock:
    cohort, data = validation.cohort, validation.metrics[validation.metrics["site"] == ""]
    formats = tables.list_distinct_formats(
        cohort, data.pivot(index="method", columns="metric", values="value")
    )
    cells = {"Method": list(validation.predictions)} | {
        metric.header: _format_estimates(_get_pooled_scores(validation, metric), "value", metric)
        for metric in formats
    }
    caption = render_caption("external_metrics", *tables.get_caption_subjects(cohort))
    return TableBlock("metrics", caption, pd.DataFrame(cells), data)


def _build_differences_table(validation: ExternalValidation) -> TableBlock:
    baseline, *methods = validation.predictions
    cells = {"Method": methods, "Against": [baseline] * len(methods)} | {
        metric.header: _format_estimates(
            _get_differences(validation, metric), "difference", metric, "+"
        )
        for metric in list_main_formats(validation.cohort)
    }
    caption = render_caption("external_differences", validation.cohort.is_regression)
    return TableBlock("differences", caption, pd.DataFrame(cells), validation.differences)


def _build_site_table(validation: ExternalValidation) -> TableBlock:
    metric, data = list_main_formats(validation.cohort)[0], validation.metrics
    data = data[data["site"] != ""]
    rows = data[data["metric"] == metric.name]
    sites = rows.drop_duplicates("site")[["site", "participants"]].reset_index(drop=True)
    scores = {
        method: _format_estimates(rows[rows["method"] == method], "value", metric)
        for method in validation.predictions
    }
    cells = pd.concat([sites.rename(columns=str.capitalize), pd.DataFrame(scores)], axis=1)
    caption = render_caption("external_sites", metric)
    return TableBlock("by_site", caption, cells if len(sites) > 1 else pd.DataFrame(), data)


def _build_blocks(validation: ExternalValidation) -> Iterator[Block]:
    cohort, metric = validation.cohort, list_main_formats(validation.cohort)[0]
    baseline = next(iter(validation.predictions)) if len(validation.predictions) > 1 else None
    caption = render_caption("external_overview", baseline, metric, cohort.is_regression)
    yield FigureBlock("overview", caption, plot_overview(validation))
    yield Heading("Metrics")
    yield _build_metrics_table(validation)
    yield _build_differences_table(validation)
    yield _build_site_table(validation)
    yield Heading("Cohorts")
    yield TableBlock("scans", render_caption("external_scans"), count_scans(validation))
    scored_cohort = _select_scans(cohort, validation.is_scored)
    yield tables.build_demographics_table(scored_cohort, "cohort", "of the scored participants")
    yield tables.build_demographics_table(validation.run.cohort, "training", "of the training run")
    yield tables.build_left_out_table(cohort, is_stored=False)
    yield Heading("Predictions")
    yield from sections.build_prediction_figures(validation.predictions, cohort, "the scored scans")


def write_validation_report(validation: ExternalValidation, output_directory: str | Path) -> Path:
    """Write the report of an external validation, with its figures and tables as files.

    Args:
        validation: The scores of a run's models on another cohort.
        output_directory: Where to write report.html, figures/ and tables/.

    Returns:
        The path of report.html.

    Raises:
        InputError: If `output_directory` is a file or a run directory.
    """
    directory, run, cohort = (
        page.check_report_directory(output_directory),
        validation.run,
        validation.cohort,
    )
    statistics = render_methods(
        "external_statistics",
        validation.models,
        cohort,
        DRAW_COUNT,
        has_groups=sections.has_groups(cohort),
    )
    is_synthetic = cohort.synthetic or run.cohort.synthetic
    warnings = [render_summary("synthetic_warning")] * is_synthetic
    content = page.PageContent(
        f"external validation of {(run.directory or directory).resolve().name}",
        list(dict.fromkeys([*warnings, *sections.list_warnings({"": run})])),
        build_summary(validation),
        _build_blocks(validation),
        sections.build_methods_text({"": run}, statistics, list(validation.predictions)),
        is_synthetic,
    )
    return page.write_page(content, directory)
