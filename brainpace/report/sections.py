"""The order of the page's shared sections, and the text of its Methods section."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from brainpace.data.cohort import Cohort
from brainpace.evaluation.design import Design, Tuning
from brainpace.evaluation.results import Results
from brainpace.evaluation.statistics import (
    DRAW_COUNT,
    HeldOutPredictions,
    compute_intervals,
    pool_predictions,
)
from brainpace.report import performance_figures, regression_figures, tables, training_figures
from brainpace.report.combination import Runs, build_settings_table, qualify_method
from brainpace.report.comparisons import Comparison, get_split_scheme
from brainpace.report.formats import get_target_name, list_main_formats
from brainpace.report.reporter import (
    Block,
    FigureBlock,
    Heading,
    StudyReporter,
    load_reporter,
    render_caption,
    render_methods,
    render_summary,
)

_REFERENCES = {
    "Holm 1979": "S. Holm. A simple sequentially rejective multiple test procedure. Scandinavian "
    "Journal of Statistics 6(2):65–70, 1979.",
    "Nadeau and Bengio 2003": "C. Nadeau and Y. Bengio. Inference for the generalization error. "
    "Machine Learning 52(3):239–281, 2003.",
    "Wilson 1927": "E. B. Wilson. Probable inference, the law of succession, and statistical "
    "inference. Journal of the American Statistical Association 22(158):209–212, 1927.",
}


class MethodsText(NamedTuple):
    """The Methods section, as plain text.

    Attributes:
        design: The paragraph on the cohort and its splits.
        pipelines: The paragraph on the model and its training, for each run that has its own.
        definitions: Each method's definition, by name.
        statistics: The paragraph on the metrics, intervals and tests.
        references: The works that the section cites.
    """

    design: str
    pipelines: list[str]
    definitions: dict[str, str]
    statistics: str
    references: list[str]


def has_groups(cohort: Cohort) -> bool:
    """Return whether any participants are related, and so are resampled together."""
    return cohort.group_indices.max() < cohort.participant_indices.max()


def _attribute_to_runs(texts: Mapping[str, Sequence[str]]) -> list[str]:
    """Return each distinct one of the runs' `texts`, with their names unless all runs have it."""
    distinct = dict.fromkeys(text for run_texts in texts.values() for text in run_texts)
    names = {text: [name for name in texts if text in texts[name]] for text in distinct}
    return [
        text if len(names[text]) == len(texts) else render_methods("runs", names[text], text)
        for text in distinct
    ]


def _describe_pipeline(results: Results, reporter: StudyReporter) -> str:
    metadata = results.metadata
    sentences = [
        reporter.describe_pipeline(results),
        render_methods("controls", metadata.restore(Design), results.is_regression),
    ]
    if names := tables.list_tuned_settings(results):
        count, metric = results.tuning["candidate"].nunique(), tables.get_tuning_metric(results)
        sentences.append(render_methods("tuning", metadata.restore(Tuning), names, count, metric))
    return " ".join(filter(None, sentences))


def describe_statistics(results: Results, comparisons: Sequence[Comparison]) -> str:
    """Return the paragraph on the metrics, intervals and tests of a cross-validation."""
    return render_methods(
        "statistics",
        results.metadata.restore(Design),
        results.cohort,
        list_main_formats(results.cohort)[0],
        DRAW_COUNT,
        comparisons,
        decision_rule=tables.describe_decision_rule(results),
        has_groups=has_groups(results.cohort),
    )


def build_methods_text(
    runs: Runs, statistics: str, methods: Collection[str] | None = None
) -> MethodsText:
    """Describe runs from their settings, and list the works that the description cites.

    Args:
        runs: The runs by name. They have the same cohort and splits.
        statistics: The paragraph on the statistics.
        methods: The methods to define; by default, all.

    Returns:
        The Methods section.
    """
    pipelines, definitions, references = {}, {}, dict(_REFERENCES)
    for run_name, results in runs.items():
        reporter = load_reporter(results.metadata.study)
        references |= reporter.references
        pipelines[run_name] = [_describe_pipeline(results, reporter)]
        for method in methods or results.methods:
            name = qualify_method(run_name, method) if len(runs) > 1 else method
            stored = results.metadata.definitions.get(method)
            definitions[name] = stored or reporter.describe_method(method, results)
    first, paragraphs = next(iter(runs.values())), _attribute_to_runs(pipelines)
    cohort, text = first.cohort, " ".join([*paragraphs, *definitions.values(), statistics])
    software = [render_methods("software", run.metadata.versions) for run in runs.values()]
    return MethodsText(
        render_methods(
            "design",
            cohort,
            get_target_name(cohort),
            cohort.participant_indices.max() + 1,
            cohort.group_indices.max() + 1,
            first.metadata.restore(Design),
            get_split_scheme(first),
        ),
        paragraphs,
        definitions,
        " ".join([statistics, *dict.fromkeys(software)]),
        [reference for citation, reference in sorted(references.items()) if citation in text],
    )


def _build_warnings(results: Results) -> Iterator[str]:
    design = results.metadata.restore(Design)
    if results.cohort.synthetic:
        yield render_summary("synthetic_warning")
    if len(results.job_results) < len(results.metadata.jobs):
        yield render_summary(
            "partial_warning", len(results.job_results), len(results.metadata.jobs)
        )
    if design.shuffle_labels:
        yield render_summary("shuffle_warning")
    if design.label_noise:
        yield render_summary("noise_warning", design.label_noise, results.is_regression)


def list_warnings(runs: Runs) -> list[str]:
    """Return the notices that a reader must see before any result."""
    return _attribute_to_runs({name: list(_build_warnings(run)) for name, run in runs.items()})


def _has_changed_labels(results: Results) -> bool:
    """Return whether the labels that differ from the cohort's are exactly the noisy ones."""
    design = results.metadata.restore(Design)
    return bool(design.label_noise) and not design.shuffle_labels


def describe_changed_labels(results: Results, method: str, step_name: str) -> str:
    """State how `method` treated the labels that noise changed; empty without label noise."""
    if not _has_changed_labels(results) or method not in results.methods:
        return ""
    table = tables.compute_label_detection(results)
    scores = table[table["method"] == method].mean(numeric_only=True).to_dict()
    return render_summary("changed_labels", method, scores, step_name)


def _build_score_blocks(
    results: Results, intervals: pd.DataFrame, comparisons: Sequence[Comparison]
) -> Iterator[Block]:
    metric = list_main_formats(results.cohort)[0]
    # Where the summary says that the folds cannot tell, the figure must not suggest otherwise.
    has_intervals = not (comparisons and comparisons[0].has_too_few_folds)
    baseline = comparisons[0].baseline if comparisons and has_intervals else None
    differences = [item for item in comparisons if item.baseline == baseline]
    yield FigureBlock(
        "overview",
        render_caption(
            "overview", len(results.methods), baseline, has_intervals, metric, results.is_regression
        ),
        performance_figures.plot_overview(results, intervals, differences, has_intervals),
    )
    yield Heading("Metrics")
    yield tables.build_metrics_table("metrics_by_scan", "by scan", results, intervals)
    if tables.has_repeated_visits(results.cohort):
        unit = "by participant, after averaging the predictions for their scans"
        by_participant = compute_intervals(results, by_participant=True)
        yield tables.build_metrics_table("metrics_by_person", unit, results, by_participant)
    yield tables.build_comparisons_table(comparisons, metric)
    yield tables.build_permutations_table(results)
    yield tables.build_confounds_table(results)


def _build_cohort_blocks(results: Results) -> Iterator[Block]:
    yield Heading("Cohort and splits")
    yield tables.build_demographics_table(results.cohort)
    yield tables.build_left_out_table(results.cohort)
    yield tables.build_decisions_table(results)
    yield tables.build_splits_table(results)


def build_prediction_figures(
    predictions: Mapping[str, HeldOutPredictions], cohort: Cohort, scans: str
) -> Iterator[FigureBlock]:
    """Yield the figures of each method's `predictions`. `scans` names them in the captions."""
    if cohort.is_regression:
        target = get_target_name(cohort)
        for name, plot in (
            ("predictions", regression_figures.plot_predictions),
            ("residuals", regression_figures.plot_residuals),
        ):
            yield FigureBlock(name, render_caption(name, target, scans), plot(predictions, target))
        return
    yield FigureBlock(
        "confusion",
        render_caption("confusion", scans),
        performance_figures.plot_confusion_matrices(predictions, cohort),
    )
    yield FigureBlock(
        "roc",
        render_caption("roc", len(cohort.classes), scans),
        performance_figures.plot_roc_curves(predictions, cohort),
    )
    yield FigureBlock(
        "calibration",
        render_caption("calibration"),
        performance_figures.plot_calibration_curves(predictions, cohort),
    )


def _pool_shown_predictions(results: Results, method: str) -> HeldOutPredictions:
    """Pool the folds. A scatter plot shows each scan once, so a regression keeps one repeat."""
    jobs = results.get_method_results(method)
    first_repeat = min(jobs).repeat
    return pool_predictions(
        r for job, r in jobs.items() if job.repeat == first_repeat or not results.is_regression
    )


def _build_detail_blocks(results: Results, comparisons: Sequence[Comparison]) -> Iterator[Block]:
    if results.is_regression:
        yield Heading("Predictions and errors")
        yield tables.build_tertile_table(results)
    else:
        yield Heading("Performance by class and subgroup")
    # With two classes, these would repeat sensitivity, specificity and AUC.
    if len(results.cohort.classes) > 2:
        yield tables.build_class_accuracy_table(results)
        yield tables.build_pairwise_auc_table(results)
    predictions = {method: _pool_shown_predictions(results, method) for method in results.methods}
    scans = render_caption("test_scans", results.metrics["repeat"].nunique(), results.is_regression)
    yield from build_prediction_figures(predictions, results.cohort, scans)
    contrasts = [(item.method, item.baseline) for item in comparisons if item.role != "secondary"]
    leading = {results.ranking()[0]}.union(*contrasts)
    for column in ("site", "sex"):
        yield tables.build_subgroup_table(
            results, column, [m for m in results.methods if m in leading]
        )


def _build_training_blocks(results: Results, step_name: str) -> Iterator[Block]:
    show_changed, stratum = (
        _has_changed_labels(results),
        "tertile" if results.is_regression else "class",
    )
    yield Heading("Training and curriculum")
    yield tables.build_budget_table(results)
    yield tables.build_tuning_table(results)
    yield FigureBlock(
        "learning",
        render_caption("learning", step_name),
        training_figures.plot_losses(results, step_name),
    )
    yield FigureBlock(
        "admission",
        render_caption("admission", step_name, stratum, show_changed),
        training_figures.plot_class_weights(results, step_name, show_changed),
    )
    yield FigureBlock(
        "sample_weights",
        render_caption("sample_weights", step_name, stratum),
        training_figures.plot_soft_weights(results, step_name),
    )


def build_run_blocks(
    results: Results,
    reporter: StudyReporter,
    intervals: pd.DataFrame,
    comparisons: Sequence[Comparison],
) -> Iterator[Block]:
    """Yield the headings, tables and figures of one run's page, in order."""
    yield from _build_score_blocks(results, intervals, comparisons)
    if _has_changed_labels(results):
        yield Heading("Labels that were changed on purpose")
        yield tables.build_label_detection_table(results, reporter.step_name)
        yield FigureBlock(
            "changed_labels",
            render_caption("changed_label_losses", reporter.step_name),
            training_figures.plot_changed_label_losses(results, reporter.step_name),
        )
    yield from _build_cohort_blocks(results)
    yield from _build_detail_blocks(results, comparisons)
    yield from _build_training_blocks(results, reporter.step_name)
    if not results.metadata.restore(Design).shuffle_labels:
        yield Heading("Suspected label errors")
        yield tables.build_label_issues_table(results)
    yield from reporter.build_blocks(results)


def build_combined_blocks(
    runs: Runs, combined: Results, intervals: pd.DataFrame, comparisons: Sequence[Comparison]
) -> Iterator[Block]:
    """Yield the blocks of a page that compares runs. Each run's own page shows its training."""
    overview, *score_blocks = _build_score_blocks(combined, intervals, comparisons)
    yield from (overview, Heading("Runs"), build_settings_table(runs), *score_blocks)
    yield Heading("Cohort and splits")
    yield tables.build_demographics_table(combined.cohort)
    yield tables.build_splits_table(combined)
    yield from _build_detail_blocks(combined, comparisons)
    yield Heading("Training")
    yield tables.build_budget_table(combined)
