"""The names, units and precision that the report uses for metrics and for a regression target."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from brainpace.data.cohort import Cohort

_CLASSIFICATION_HEADERS = {
    "balanced_accuracy": "Balanced accuracy",
    "auc": "AUC",
    "accuracy": "Accuracy",
    "f1": "F1",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "brier": "Brier score",
}
_ERROR_HEADERS = {"mae": "MAE", "rmse": "RMSE"}
_UNITLESS_HEADERS = {"r2": "R²", "pearson_r": "Pearson's r"}
_TERTILE_BOUNDARIES = (1 / 3, 2 / 3)


class MetricFormat(NamedTuple):
    """How one metric is shown, in every table, figure and sentence.

    Attributes:
        name: The metric's column in `Results.metrics`.
        header: Its name for a reader.
        is_percent: Whether it is a fraction that is shown in percent.
        decimals: The number of decimals shown.
    """

    name: str
    header: str
    is_percent: bool = True
    decimals: int = 1

    @property
    def scale(self) -> int:
        """The factor from a stored value to the one that is shown."""
        return 100 if self.is_percent else 1

    @property
    def label(self) -> str:
        """The header with its unit, for an axis or a column."""
        return f"{self.header}, %" if self.is_percent else self.header

    @property
    def noun(self) -> str:
        """The header within a sentence."""
        return self.header if self.header.isupper() else self.header.lower()

    def format(self, value: float, sign: str = "") -> str:
        """Format a stored value without its unit, or NaN as an empty string.

        >>> MetricFormat("auc", "AUC").format(0.05, "+")
        '+5.0'
        """
        return "" if pd.isna(value) else f"{self.scale * value:{sign}z.{self.decimals}f}"

    def format_interval(self, low: float, high: float, sign: str = "") -> str:
        """Format two bounds, or NaN as an empty string. A dash would collide with a sign."""
        if pd.isna(low) or pd.isna(high):
            return ""
        separator = "–" if self.is_percent and not sign else " to "
        return f"{self.format(low, sign)}{separator}{self.format(high, sign)}"

    def format_mean_and_sd(self, values: pd.Series) -> str:
        """Format the mean of the defined `values`, and their SD if there are several."""
        return " ± ".join(map(self.format, [values.mean(), values.std()][: values.count()]))


def format_message(message: str) -> str:
    """Remove the backticks that mark settings in `message`: the report renders no Markdown."""
    return message.replace("`", "")


def get_target_name(cohort: Cohort) -> str:
    """Return the name of a regression's target."""
    return cohort.label_column or "target"


def build_target_format(cohort: Cohort) -> MetricFormat:
    """Return the format of a regression's target: three digits at a third of its SD."""
    standard_deviation = float(np.nanstd(cohort.labels)) or 1.0
    decimals = max(2 - math.floor(math.log10(standard_deviation / 3)), 0)
    return MetricFormat("label", get_target_name(cohort), False, decimals)


def build_metric_formats(cohort: Cohort) -> dict[str, MetricFormat]:
    """Return the format of each metric of the cohort's task, by name.

    The first is the primary metric, and the second is the one that is shown beside it.
    """
    if not cohort.is_regression:
        return {name: MetricFormat(name, text) for name, text in _CLASSIFICATION_HEADERS.items()}
    decimals = build_target_format(cohort).decimals
    formats = {n: MetricFormat(n, text, False, decimals) for n, text in _ERROR_HEADERS.items()}
    formats |= {n: MetricFormat(n, text, False, 3) for n, text in _UNITLESS_HEADERS.items()}
    return {name: formats[name] for name in ("mae", "r2", "rmse", "pearson_r")}


def list_main_formats(cohort: Cohort) -> list[MetricFormat]:
    """Return the formats of balanced accuracy and AUC, or of MAE and R²."""
    return list(build_metric_formats(cohort).values())[:2]


def get_positive_name(cohort: Cohort) -> str | None:
    """Return the name of the positive class, if the cohort has one."""
    return None if cohort.positive is None else cohort.classes[cohort.positive]


def describe_direction(cohort: Cohort, class_index: int) -> str:
    """Name what a positive weight or saliency favors: "class AD", or "a higher age"."""
    if cohort.is_regression:
        return f"a higher {get_target_name(cohort)}"
    return f"class {cohort.classes[class_index]}"


class Strata(NamedTuple):
    """The groups of labels that are shown apart: the classes, or the tertiles of a target.

    Attributes:
        names: The name of each stratum.
        boundaries: The inclusive upper bound of each tertile but the last; None for classes.
    """

    names: tuple[str, ...]
    boundaries: np.ndarray | None = None

    @classmethod
    def from_cohort(cls, cohort: Cohort) -> "Strata":
        """Build the strata of `cohort`. Tertiles that tied targets leave empty are merged."""
        if not cohort.is_regression:
            return cls(cohort.classes)
        bounds = np.unique(np.nanquantile(cohort.labels, _TERTILE_BOUNDARIES, method="lower"))
        bounds, target = bounds[bounds < np.nanmax(cohort.labels)], get_target_name(cohort)
        texts = [f"{bound:.4g}" for bound in bounds]
        names = [
            *(f"{target} ≤ {text}" for text in texts[:1]),
            *(f"{low} < {target} ≤ {high}" for low, high in itertools.pairwise(texts)),
            *(f"{target} > {text}" for text in texts[-1:]),
        ]
        return cls(tuple(names or ["All"]), bounds)

    def assign(self, labels: np.ndarray) -> Int[np.ndarray, " n"]:
        """Return the index into `names` of each of `labels`, shape (n,)."""
        return labels if self.boundaries is None else np.searchsorted(self.boundaries, labels)
