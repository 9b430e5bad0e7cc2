"""The connectome study's part of the report. It does not import JAX; its prose is report.jinja."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from brainpace.evaluation.results import Results
from brainpace.io.files import Arrays
from brainpace.io.tables import read_csv
from brainpace.report.formats import MetricFormat, build_metric_formats, describe_direction
from brainpace.report.reporter import (
    Block,
    FigureBlock,
    Heading,
    StudyReporter,
    TableBlock,
    format_percent,
    read_explanation,
    render_text,
)
from brainpace.report.style import MAX_WIDTH_INCHES, add_legend, create_subplots, get_line_style
from rvfl_plus.config import PipelineConfig

_REFERENCES = {
    "Huang et al. 2006": "G.-B. Huang, Q.-Y. Zhu and C.-K. Siew. Extreme learning machine: theory "
    "and applications. Neurocomputing 70(1–3):489–501, 2006.",
    "Johnson et al. 2007": "W. E. Johnson, C. Li and A. Rabinovic. Adjusting batch effects in "
    "microarray expression data using empirical Bayes methods. Biostatistics 8(1):118–127, 2007.",
    "Pao et al. 1994": "Y.-H. Pao, G.-H. Park and D. J. Sobajic. Learning and generalization "
    "characteristics of the random vector functional-link net. Neurocomputing 6(2):163–180, 1994.",
    "Zhang and Yang 2020": "P.-B. Zhang and Z.-X. Yang. A new learning paradigm for random vector "
    "functional-link network: RVFL+. Neural Networks 122:94–105, 2020.",
    "Zhang, Peng et al.": "Y. Zhang, B. Peng, Z. Xue et al. Self-Paced Learning and Privileged "
    "Information based Cascaded Multi-column Classification algorithm for ASD diagnosis. 43rd "
    "Annual International Conference of the IEEE Engineering in Medicine and Biology Society, "
    "2021.",
}
_DRAWN_EDGE_COUNT = 40
_LISTED_EDGE_COUNT = 15
_render = partial(render_text, "rvfl_plus", "report.jinja")


class _CascadeSize(NamedTuple):
    family: str
    layers: int
    columns: int


def _parse_cascade_size(method: str, config: PipelineConfig) -> _CascadeSize | None:
    match = re.fullmatch(r"(cmc|spl_cmc)(?:_(\d+)x(\d+))?", method)
    if match is None:
        return None
    return _CascadeSize(match[1], int(match[2] or config.layers), int(match[3] or config.columns))


def plot_size_sweeps(
    results: Results, config: PipelineConfig, metric: MetricFormat
) -> Figure | None:
    """Plot `metric` against the cascade's columns and layers, if the run has several sizes."""
    sizes = {m: size for m in results.methods if (size := _parse_cascade_size(m, config))}
    table = pd.DataFrame(sizes.values(), list(sizes), list(_CascadeSize._fields))
    table = table.join(
        metric.scale * results.metrics.groupby("method")[metric.name].agg(["mean", "std"])
    )
    sweeps = [
        (varied, f"At {value} {fixed}", table[table[fixed] == value])
        for varied, fixed, value in (
            ("columns", "layers", config.layers),
            ("layers", "columns", config.columns),
        )
        if table[table[fixed] == value][varied].nunique() > 1
    ]
    if not sweeps:
        return None
    figure, axes = create_subplots(len(sweeps), share_y=True)
    families, handles = sorted(set(table["family"])), {}
    for axis, (varied, title, sweep) in zip(axes, sweeps, strict=True):
        for family, points in sweep.sort_values(varied).groupby("family"):
            index = families.index(family)
            x = points[varied] + 0.06 * index
            style = get_line_style(index)
            handles[family] = axis.errorbar(x, points["mean"], points["std"], marker="o", **style)
        axis.set(title=title, xlabel=varied.capitalize(), xticks=sorted(set(sweep[varied])))
    axes[0].set_ylabel(metric.label)
    add_legend(figure, list(handles.values()), list(handles))
    return figure


def plot_edge_matrices(explanation: Arrays) -> Figure:
    """Plot the arrays "weights" and "stability", shape (regions, regions), side by side."""
    figure, (left, right) = create_subplots(2, row_height=3.1)
    weights, stability = explanation["weights"], 100 * explanation["stability"]
    color_limit, end = np.abs(weights).max() or 1, len(weights) + 0.5
    image = left.imshow(
        weights, "RdBu_r", vmin=-color_limit, vmax=color_limit, extent=(0.5, end, end, 0.5)
    )
    figure.colorbar(image, shrink=0.8)
    rows, columns = np.nonzero(stability)
    order = np.argsort(stability[rows, columns])
    rows, columns = rows[order], columns[order]
    style = {"cmap": "cividis_r", "vmin": 0, "vmax": 100, "linewidths": 0, "rasterized": True}
    points = right.scatter(columns + 1, rows + 1, 9, stability[rows, columns], **style)
    figure.colorbar(points, shrink=0.8)
    left.set(title="Mean weight", xlabel="Region", ylabel="Region")
    right.set(title="Stability, % of folds", xlabel="Region")
    right.set(xlim=left.get_xlim(), ylim=left.get_ylim(), aspect="equal")
    for axis in (left, right):
        axis.locator_params(integer=True, nbins=5)
    return figure


def plot_glass_brain(explanation: Arrays) -> Figure:
    """Plot the largest "weights" between the region coordinates "centres", shape (regions, 3)."""
    from nilearn.plotting import plot_connectome  # Slow to import, and only an atlas needs it.

    weights, figure = explanation["weights"], Figure((MAX_WIDTH_INCHES, 2.9))
    threshold = np.sort(np.abs(weights).ravel())[-2 * _DRAWN_EDGE_COUNT :][0]
    largest = np.where(np.abs(weights) >= threshold, weights, 0)
    node_sizes = 2 + 8 * np.count_nonzero(largest, axis=0)
    style = {"edge_cmap": "RdBu_r", "edge_kwargs": {"linewidth": 1.5}}
    plot_connectome(largest, explanation["centres"], "0.3", node_sizes, figure=figure, **style)
    return figure


def _build_view_table(results: Results) -> TableBlock:
    """Tabulate each view's weight and inner-fold score, which all methods of a fold share."""
    choices = results.choices.drop_duplicates(["repeat", "fold"])
    prefix = "view_weight:"
    names = [name.removeprefix(prefix) for name in choices if name.startswith(prefix)]
    key, name = ("r", "pearson_r") if results.is_regression else ("auc", "auc")
    metric = build_metric_formats(results.cohort)[name]
    weights, scores = (choices[[f"view_{kind}:{n}" for n in names]] for kind in ("weight", key))
    statistics = {"weight": weights.mean(), "weight_sd": weights.std(), name: scores.mean()}
    data = pd.DataFrame({"view": names} | {key: list(value) for key, value in statistics.items()})
    cells = {
        "View": data["view"],
        "Weight, %": data["weight"].map(format_percent),
        "SD over folds": data["weight_sd"].map(format_percent),
        metric._replace(header=f"{metric.header} alone").label: data[name].map(metric.format),
    }
    covariate_weight = choices["covariate_weight"].mean() if "covariate_weight" in choices else None
    caption = _render("views_caption", covariate_weight, metric)
    return TableBlock("views", caption, pd.DataFrame(cells), data)


def _build_weight_blocks(results: Results) -> Iterator[Block]:
    explanation = read_explanation(results)
    if results.directory is None or "top" not in explanation:
        return
    method, top_count = str(explanation["method"]), int(explanation["top"])
    target = describe_direction(results.cohort, int(explanation["target"]))
    yield Heading("Feature weights")
    if "weights" in explanation:
        caption = _render("edge_matrix_caption", method, target, top_count)
        yield FigureBlock("edges", caption, plot_edge_matrices(explanation))
    if "centres" in explanation:
        caption = _render("glass_brain_caption", method, target, _DRAWN_EDGE_COUNT)
        yield FigureBlock("glass_brain", caption, plot_glass_brain(explanation))
    data = read_csv(results.directory / "edges.csv").head(_LISTED_EDGE_COUNT)
    data = data.astype({"weight": float, "stability": float})
    cells = data.assign(
        weight=data["weight"].map("{:+#.3g}".format),
        stability=data["stability"].map(format_percent),
    ).rename(columns={"stability": "stability, %"})
    cells = cells.rename(columns=lambda name: name.replace("_", " ").capitalize())
    yield TableBlock("edges", _render("edge_table_caption", method, target, top_count), cells, data)


class RvflReporter:
    """Implements `StudyReporter` for the connectome study."""

    baselines: Sequence[str] = ("rvfl", "cmc", "linear", "elm")
    proposed_methods: Sequence[str] = ("spl_cmc", "cmc", "rvfl_plus")
    controls: Sequence[str] = ("linear", "cmc")
    step_name = "Round"
    references: Mapping[str, str] = _REFERENCES

    def is_builtin(self, method: str) -> bool:
        """Return True: this study takes no user-defined methods."""
        return True

    def describe_method(self, method: str, results: Results) -> str:
        """Return the definition of `method` under the run's settings."""
        config = results.metadata.restore(PipelineConfig)
        size = _parse_cascade_size(method, config)
        return _render(
            "definition", size.family if size else method, size, config, results.is_regression
        )

    def describe_pipeline(self, results: Results) -> str:
        """Return the paragraph on features, preprocessing and tuning."""
        return _render(
            "pipeline",
            results.metadata.restore(PipelineConfig),
            results.metadata.settings.get("feature_table", False),
            len(results.cohort.site_names),
            results.metadata.settings.get("time_series", False),
            any(name.startswith("view_weight:") for name in results.choices),
            results.is_regression,
        )

    def build_blocks(self, results: Results) -> Iterator[Block]:
        """Yield the views' weights, the sweeps over the cascade's size and the feature weights."""
        yield Heading("Views")
        yield _build_view_table(results)
        metric = build_metric_formats(results.cohort)[
            "mae" if results.is_regression else "accuracy"
        ]
        sweeps = plot_size_sweeps(results, results.metadata.restore(PipelineConfig), metric)
        yield Heading("Cascade size")
        yield FigureBlock("sweeps", _render("sweeps_caption", metric), sweeps)
        yield from _build_weight_blocks(results)


REPORTER: StudyReporter = RvflReporter()
