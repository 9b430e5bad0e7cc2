"""Which comparisons the report makes, and its summary of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from brainpace.errors import format_items, require
from brainpace.evaluation.confounds import compute_confound_scores
from brainpace.evaluation.design import Design
from brainpace.evaluation.results import Results
from brainpace.evaluation.statistics import ALPHA, PairedTest, adjust_holm, compare_methods
from brainpace.report.combination import Runs, qualify_method
from brainpace.report.formats import MetricFormat, get_target_name, list_main_formats
from brainpace.report.reporter import StudyReporter, render_summary

Contrast = tuple[str, str]
Role = Literal["primary", "post hoc", "secondary"]
# Below this, the t-distribution has so few degrees of freedom that a null result means nothing.
_MIN_FOLD_COUNT = 5
# The rows of `compute_confound_scores` that are neither constants nor clinical scores.
_CONFOUNDS = ("site", "age", "sex", "head motion", "scan length", "all of these")


class Comparison(NamedTuple):
    """One paired test of the primary metric.

    Attributes:
        method: The method whose score comes first in the difference.
        baseline: The method whose score is subtracted.
        role: Whether the contrast was planned, was requested later, or is one of the rest.
        test: The test.
        max_difference: The largest difference that the metric allows.
        adjusted_p: Holm's p-value; NaN for the primary contrast, which is not adjusted.
    """

    method: str
    baseline: str
    role: Role
    test: PairedTest
    max_difference: float
    adjusted_p: float = np.nan

    @property
    def has_too_few_folds(self) -> bool:
        """Whether the test found no difference, and could hardly have found one."""
        test = self.test
        is_powerless = test.detectable_difference > self.max_difference
        return (is_powerless or test.fold_count < _MIN_FOLD_COUNT) and not test.p < ALPHA

    @property
    def interval(self) -> tuple[float, float]:
        """The interval to show, within the possible range; NaN if the folds are too few."""
        if self.has_too_few_folds:
            return np.nan, np.nan
        return max(self.test.low, -self.max_difference), min(self.test.high, self.max_difference)


def get_split_scheme(results: Results) -> Literal["kfold", "site", "holdout", "custom"]:
    """Return how the run's test sets were formed."""
    design = results.metadata.restore(Design)
    if "splits" in results.metadata.sources:
        return "custom"
    return "holdout" if design.test_fraction else design.split


def compute_baseline_scores(results: Results) -> pd.DataFrame:
    """Score the predictors that use no scan, on the best method's folds."""
    folds = results.get_method_results(results.ranking()[0]).values()
    return compute_confound_scores(results.cohort, folds)


def compute_chance_levels(results: Results) -> Mapping[str, float]:
    """Return the two main metrics at chance; for a regression, those of the best constant."""
    if results.is_regression:
        scores = compute_baseline_scores(results).set_index("predictor")
        return {"mae": scores.at["training median", "mae"], "r2": scores.at["training mean", "r2"]}
    return {"balanced_accuracy": 1 / len(results.cohort.classes), "auc": 0.5}


def _describe_best_confound(results: Results, metric: MetricFormat) -> list[str]:
    """Name the demographic or technical predictor that scores best, if the cohort has one."""
    scores = compute_baseline_scores(results).set_index("predictor")[metric.name]
    scores = scores[scores.index.isin(_CONFOUNDS)].dropna()
    if scores.empty:
        return []
    best = scores.idxmin() if results.is_regression else scores.idxmax()
    return [render_summary("best_confound", best, scores[best], metric)]


def _choose_baseline(methods: Sequence[str], reporter: StudyReporter) -> str:
    return next((name for name in reporter.baselines if name in methods), methods[0])


def _parse_contrast(contrast: Sequence[str] | None, methods: Sequence[str]) -> Contrast | None:
    if not contrast:
        return None
    require(
        len(set(contrast) & set(methods)) == len(contrast) == 2 and not isinstance(contrast, str),
        f"`contrast` must name two of {format_items(methods, 20)}; got {contrast!r}.",
    )
    return contrast[0], contrast[1]


def _choose_default_contrast(methods: Sequence[str], reporter: StudyReporter) -> Contrast | None:
    """Return the user's method, or else the proposed one, against the baseline."""
    baseline = _choose_baseline(methods, reporter)
    others = [name for name in methods if name != baseline]
    candidates = [
        *(name for name in others if not reporter.is_builtin(name)),
        *(name for name in reporter.proposed_methods if name in others),
        *others,
    ]
    return (candidates[0], baseline) if candidates else None


def choose_contrasts(
    results: Results, reporter: StudyReporter, contrast: Sequence[str] | None
) -> tuple[Contrast | None, Contrast | None]:
    """Return the primary contrast and the post hoc one.

    The primary contrast is the one that was planned before its methods had results, or else the
    study's default. It never depends on the scores or on which jobs have finished. Any other
    `contrast`, or one that a resumed run stored, is post hoc.
    """
    metadata, methods = results.metadata, list(results.metadata.methods)
    primary = _parse_contrast(metadata.planned_contrast, methods)
    primary = primary or _choose_default_contrast(methods, reporter)
    latest = _parse_contrast(contrast or metadata.contrast, methods)
    if latest is None or set(latest) == set(primary or ()):
        return latest or primary, None
    return primary, latest


def _run_tests(
    results: Results, candidates: Iterable[tuple[Contrast | None, Role]]
) -> list[Comparison]:
    """Test each distinct pair once, and adjust all but the primary contrast as one family."""
    max_difference = np.inf if results.is_regression else 1.0
    comparisons: dict[frozenset[str], Comparison] = {}
    for pair, role in candidates:
        if pair is None or len(key := frozenset(pair).intersection(results.methods)) < 2:
            continue
        if key not in comparisons and (test := compare_methods(results, *pair)):
            comparisons[key] = Comparison(*pair, role, test, max_difference)
    family = [item for item in comparisons.values() if item.role != "primary"]
    adjusted = adjust_holm(np.array([item.test.p for item in family]))
    return [item for item in comparisons.values() if item.role == "primary"] + [
        item._replace(adjusted_p=float(p)) for item, p in zip(family, adjusted, strict=True)
    ]


def compare_all_methods(
    results: Results, reporter: StudyReporter, primary: Contrast | None, post_hoc: Contrast | None
) -> list[Comparison]:
    """Compare each method with the baseline and with each control.

    Returns:
        The primary contrast, the post hoc one, then the rest. All but the primary contrast form
        one family for Holm's adjustment.
    """
    methods = results.methods
    baselines = [*(primary or ())[1:], _choose_baseline(methods, reporter), *reporter.controls]
    candidates: list[tuple[Contrast | None, Role]] = [(primary, "primary"), (post_hoc, "post hoc")]
    candidates += [
        ((method, baseline), "secondary") for baseline in baselines for method in methods
    ]
    return _run_tests(results, candidates)


def compare_runs(runs: Runs, combined: Results, contrast: Sequence[str] | None) -> list[Comparison]:
    """Compare the methods of several runs. None of these contrasts was planned.

    Args:
        runs: The runs by name.
        combined: The result of `combine_runs(runs)`.
        contrast: The two methods to put first. By default, the first method that two runs share,
            or else the first method of the second run against that of the first.

    Returns:
        That contrast, each method against itself in the first run that has it, and every method
        against that contrast's baseline. All of them form one family for Holm's adjustment.
    """
    originals: dict[str, str] = {}
    pairs: list[Contrast] = []
    for name, results in runs.items():
        for method in results.methods:
            if method in originals:
                pairs.append((qualify_method(name, method), originals[method]))
            originals.setdefault(method, qualify_method(name, method))
    first, second, *_ = (qualify_method(name, run.methods[0]) for name, run in runs.items())
    leading = _parse_contrast(contrast, combined.methods) or (*pairs, (second, first))[0]
    pairs += [(method, leading[1]) for method in combined.methods]
    candidates: list[tuple[Contrast | None, Role]] = [(leading, "post hoc")]
    return _run_tests(combined, candidates + [(pair, "secondary") for pair in pairs])


def build_summary(
    results: Results,
    primary: Contrast | None,
    comparisons: Sequence[Comparison],
    intervals: pd.DataFrame,
    run_count: int = 1,
) -> list[str]:
    """Return the paragraphs at the top of the page. The first is the headline."""
    metric = list_main_formats(results.cohort)[0]
    scores = intervals[intervals["metric"] == metric.name].set_index("method")
    if scores["mean"].isna().all():
        return [render_summary("undefined_headline")]
    best, chance = results.ranking()[0], compute_chance_levels(results)[metric.name]
    target = get_target_name(results.cohort) if results.is_regression else None
    score = scores.loc[best].to_dict()
    paragraphs = [render_summary("headline", best, score, len(scores), chance, metric, target)]
    if run_count > 1:
        paragraphs.append(render_summary("several_runs", run_count, bool(comparisons)))
    elif not any(item.role == "primary" for item in comparisons):
        paragraphs.append(render_summary("missing_contrast", primary))
    for item in comparisons:
        if item.role != "secondary":
            pair = scores.loc[[item.method, item.baseline]]
            paragraphs.append(
                render_summary(
                    "contrast",
                    item,
                    metric,
                    ALPHA,
                    is_method_better=(item.test.difference > 0) != results.is_regression,
                    are_disjoint=pair["low"].max() > pair["high"].min(),
                    split_scheme=get_split_scheme(results),
                    is_between_runs=run_count > 1,
                )
            )
    if primary and best not in primary and len(scores) > 1:
        paragraphs.append(render_summary("selected_method", best))
    paragraphs += _describe_best_confound(results, metric)
    fold_scores = results.metrics.loc[results.metrics["method"] == best, metric.name]
    if undefined_count := int(fold_scores.isna().sum()):
        paragraphs.append(render_summary("undefined_folds", undefined_count, len(fold_scores)))
    return paragraphs
