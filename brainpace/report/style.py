"""The figures' style. The colors are Okabe and Ito's, and lines differ in dashes too."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MAX_WIDTH_INCHES = 8.0
_MAX_METHOD_COLUMNS = 4
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "brainpace",
    # A label such as $x$ is text.
    "text.parse_math": False,
}


def get_line_style(index: int) -> dict[str, Any]:
    """Return the keyword arguments of `plot` for a line. The first 28 styles are distinct."""
    dashes = ("-", "--", ":", "-.")[index % 4]
    return {"color": COLORS[index % len(COLORS)], "linestyle": dashes, "linewidth": 1.5}


def create_subplots(
    count: int, max_columns: int = 4, row_height: float = 2.3, share_y: bool = False
) -> tuple[Figure, list[Any]]:
    """Create a figure with a grid of `count` axes, in rows of `row_height` inches."""
    row_count = math.ceil(count / max_columns)
    column_count = math.ceil(count / row_count)
    size = min(MAX_WIDTH_INCHES, 4.0 * column_count), row_height * row_count + 0.4
    figure = Figure(size, layout="constrained")
    axes = list(figure.subplots(row_count, column_count, squeeze=False, sharey=share_y).flat)
    for unused_axis in axes[count:]:
        unused_axis.remove()
    return figure, axes[:count]


def create_method_subplots(
    methods: Sequence[str],
    x_label: str,
    y_label: str,
    row_height: float = 2.0,
    share_y: bool = True,
) -> tuple[Figure, list[Any]]:
    """Create a figure with labeled axes for each of `methods`, as `create_subplots` does."""
    figure, axes = create_subplots(len(methods), _MAX_METHOD_COLUMNS, row_height, share_y)
    for axis, method in zip(axes, methods, strict=True):
        axis.set(title=method, xlabel=x_label)
        if axis.get_subplotspec().is_first_col():
            axis.set_ylabel(y_label)
    return figure, axes


def add_legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Add a legend below the axes, with as many columns as fit the figure's width."""
    entry_width = 0.65 + 0.07 * max(map(len, labels))
    column_count = max(int(figure.get_figwidth() / entry_width), 1)
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count)
    figure.set_figheight(figure.get_figheight() + 0.2 * ((len(labels) - 1) // column_count))
