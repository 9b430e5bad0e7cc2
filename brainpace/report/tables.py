"""The shared tables of the report. Cells show percentages; the CSV files keep exact values."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from brainpace.data.cohort import Cohort
from brainpace.data.validation import summarize_left_out
from brainpace.evaluation.confounds import get_clinical_scores
from brainpace.evaluation.design import Design
from brainpace.evaluation.jobs import Job
from brainpace.evaluation.label_issues import compute_detection_auc, find_label_issues
from brainpace.evaluation.results import Results
from brainpace.evaluation.statistics import pool_predictions
from brainpace.report.comparisons import Comparison, compute_baseline_scores
from brainpace.report.formats import (
    MetricFormat,
    Strata,
    build_metric_formats,
    format_message,
    get_positive_name,
    get_target_name,
    list_main_formats,
)
from brainpace.report.reporter import TableBlock, format_p_value, format_percent, render_caption
from brainpace.report.training_figures import find_changed_labels
from brainpace.runs.directory import RunDirectory
from brainpace.runs.permutation_test import compute_p_values, read_permutations

_NUMERIC_DEMOGRAPHICS = {"age": "Age", "motion": "Head motion", "length": "Scan length"}
_MAX_CATEGORY_COUNT = 6
_MAX_PAIRWISE_CLASSES = 10
_LABEL_ISSUE_COUNT = 15
_DETECTION_HEADERS = {
    "changed_excluded": "Changed labels excluded, %",
    "unchanged_excluded": "Other labels excluded, %",
    "auc": "Detection AUC, %",
}
_PERCENT = MetricFormat("", "")


def _summarize_folds(table: pd.DataFrame, column: str, metric: MetricFormat) -> pd.DataFrame:
    """Format `metric`, with a row per method and a column per value of `column`."""
    groups = table.groupby(["method", column], sort=False)[metric.name]
    cells = groups.agg(metric.format_mean_and_sd).unstack(fill_value="")
    cells = cells.reindex(index=table["method"].unique(), columns=table[column].unique())
    return cells.rename_axis("Method").reset_index(allow_duplicates=True)


def has_repeated_visits(cohort: Cohort) -> bool:
    """Return whether any participant has more than one scan."""
    return len(cohort) > cohort.participant_indices.max() + 1


def describe_decision_rule(results: Results) -> str:
    """State how probabilities become a predicted class, with the threshold for two classes."""
    if results.is_regression:
        return ""
    priors = {job: result.decision_prior for job, result in results.job_results.items()}
    calibrated = {job: prior for job, prior in priors.items() if prior is not None}
    other_methods = list(dict.fromkeys(job.method for job in priors if job not in calibrated))
    cohort, index = results.cohort, results.cohort.positive or 0
    threshold = np.mean([prior[index] for prior in calibrated.values()]) if calibrated else None
    positive = cohort.classes[index] if len(cohort.classes) == 2 else None
    return render_caption("decision_rule", positive, threshold, other_methods)


def list_distinct_formats(cohort: Cohort, scores: pd.DataFrame) -> list[MetricFormat]:
    """Return the formats of the columns of `scores`, without those that repeat another."""
    formats = build_metric_formats(cohort)
    # Macro-averaged sensitivity is the balanced accuracy, and so is accuracy with equal classes.
    if len(cohort.classes) > 2:
        del formats["sensitivity"]
    if cohort.classes and np.allclose(scores["accuracy"], scores["balanced_accuracy"]):
        del formats["accuracy"]
    return list(formats.values())


def get_caption_subjects(cohort: Cohort) -> tuple[str | None, str | None]:
    """Return the positive class of two classes and a regression's target; None where absent."""
    positive = get_positive_name(cohort) if len(cohort.classes) == 2 else None
    return positive, get_target_name(cohort) if cohort.is_regression else None


def build_metrics_table(
    name: str, unit: str, results: Results, intervals: pd.DataFrame
) -> TableBlock:
    """Tabulate the output of `compute_intervals`, with a row for each method."""

    def format_cell(row: pd.Series, metric: MetricFormat) -> str:
        estimate = " ± ".join(filter(None, map(metric.format, row[["mean", "sd"]])))
        interval = metric.format_interval(row["low"], row["high"])
        return f"{estimate}\n({interval})" if interval else estimate

    means = intervals.pivot(index="method", columns="metric", values="mean")
    rows = intervals.set_index(["metric", "method"])
    cells = {"Method": list(results.methods)} | {
        metric.header: [format_cell(rows.loc[metric.name, m], metric) for m in results.methods]
        for metric in list_distinct_formats(results.cohort, means)
    }
    subjects = get_caption_subjects(results.cohort)
    caption = render_caption("metrics", unit, *subjects, describe_decision_rule(results))
    return TableBlock(name, caption, pd.DataFrame(cells), intervals)


def build_comparisons_table(comparisons: Sequence[Comparison], metric: MetricFormat) -> TableBlock:
    """Tabulate the paired tests. The CSV file has the differences in the unit that is shown."""
    has_adjustment = sum(item.role != "primary" for item in comparisons) > 1
    has_primary = any(item.role == "primary" for item in comparisons)
    cells, records = [], []
    for item in comparisons:
        test, interval = item.test, metric.format_interval(*item.interval, "+")
        cells.append(
            {
                "Method": item.method,
                "Against": item.baseline,
                "Contrast": item.role,
                "Folds": test.fold_count,
                "Difference": metric.format(test.difference, "+"),
                "95 % interval": "too few folds" if item.has_too_few_folds else interval,
                "p": format_p_value(test.p),
                "Adjusted p": format_p_value(item.adjusted_p) if has_adjustment else "",
            }
        )
        records.append(
            {"method": item.method, "against": item.baseline}
            | {name: metric.scale * getattr(test, name) for name in ("difference", "low", "high")}
            | {"p": test.p, "p_adjusted": item.adjusted_p}
            | {"role": item.role, "folds": test.fold_count}
        )
    caption = render_caption("comparisons", metric, has_adjustment, has_primary)
    return TableBlock("comparisons", caption, pd.DataFrame(cells), pd.DataFrame(records))


def build_permutations_table(results: Results) -> TableBlock:
    """Tabulate the permutation test, which only a run directory can have."""
    if results.directory is None:
        return TableBlock("permutations", "", pd.DataFrame())
    data = compute_p_values(results, read_permutations(RunDirectory(results.directory)))
    metric = list_main_formats(results.cohort)[0]
    cells = {
        "Method": data["method"],
        metric.label: data[metric.name].map(metric.format),
        metric._replace(header="Mean with shuffled labels").label: data["null_mean"].map(
            metric.format
        ),
        "Permutations": data["permutations"],
        "p": data["p"].map(format_p_value),
    }
    return TableBlock("permutations", render_caption("permutations"), pd.DataFrame(cells), data)


def build_confounds_table(results: Results) -> TableBlock:
    """Tabulate the baselines that use no scan."""
    data = compute_baseline_scores(results)
    cells = {"Predictor": data["predictor"]} | {
        metric.label: data[metric.name].map(metric.format)
        for metric in list_main_formats(results.cohort)
    }
    has_clinical_scores = data["predictor"].isin(list(get_clinical_scores(results.cohort))).any()
    caption = render_caption("confounds", has_clinical_scores, results.is_regression)
    return TableBlock("confounds", caption, pd.DataFrame(cells), data)


def _list_numeric_characteristics(cohort: Cohort) -> dict[str, np.ndarray]:
    """Return the target if there is one, and the demographics and scores that are not it."""
    scans = cohort.scans
    values = {
        text: scans[name].to_numpy(float)
        for name, text in _NUMERIC_DEMOGRAPHICS.items()
        if name in scans
    }
    values |= get_clinical_scores(cohort)
    if not cohort.is_regression:
        return values
    others = {name: v for name, v in values.items() if not cohort.is_label_copy(v)}
    return {
        f"Target: {cohort.label_column}" if cohort.label_column else "Target": cohort.labels
    } | others


def build_demographics_table(cohort: Cohort, name: str = "cohort", subject: str = "") -> TableBlock:
    """Tabulate counts, demographics and clinical scores, with a column for each class.

    Args:
        cohort: The scans, all of which have a label.
        name: The stem of the table's files.
        subject: The words that follow "Demographics" in the caption.

    Returns:
        The table. That of a regression has one column.
    """
    scans, has_visits = cohort.scans.reset_index(drop=True), has_repeated_visits(cohort)
    headers = cohort.classes or ("All",)
    labels = np.zeros(len(cohort), int) if cohort.is_regression else cohort.labels
    keys = [labels, cohort.participant_indices]
    participant_counts = scans.groupby(keys).size().groupby(level=0).size()
    rows = [("Participants", participant_counts.reindex(range(len(headers)), fill_value=0))]
    if has_visits:
        rows.append(("Scans", scans.groupby(labels).size()))
    if len(cohort.site_names) > 1:
        rows.append(("Sites", scans["site"].replace("", None).groupby(labels).nunique()))
    if "sex" in scans:
        sexes = scans["sex"].replace("", None).groupby(keys).first()
        for sex in sorted(sexes.value_counts().index[:_MAX_CATEGORY_COUNT]):
            counts = (sexes == sex).groupby(level=0).sum()
            percentages = (counts / participant_counts).map(format_percent)
            rows.append((f"Sex: {sex}", counts.astype(str) + " (" + percentages + " %)"))
    for label, values in _list_numeric_characteristics(cohort).items():
        means = pd.Series(values, dtype=float).groupby(keys).mean()
        if means.count():
            rows.append((label, means.groupby(level=0).agg(_summarize_participants, means.std())))
    cells = pd.DataFrame([values.astype(str) for _, values in rows], [label for label, _ in rows])
    cells = cells.reindex(columns=range(len(headers))).set_axis(headers, axis=1)
    positive, subject = get_positive_name(cohort), subject and f" {subject}"
    caption = render_caption("cohort", positive, has_visits, cohort.is_regression, subject)
    data = cells.T.rename(columns=str.lower).rename_axis("class").reset_index(allow_duplicates=True)
    cells = cells.rename_axis("Characteristic").reset_index(allow_duplicates=True)
    return TableBlock(name, caption, cells, data)


def _summarize_participants(values: pd.Series, overall_sd: float) -> str:
    """Format the mean and SD with two digits of `overall_sd`, and the count if some are missing."""
    decimals = 1 - math.floor(math.log10(overall_sd)) if 0 < overall_sd < 1 else 1
    text = MetricFormat("", "", False, decimals).format_mean_and_sd(values)
    return f"{text} (n = {values.count()})" if 0 < values.count() < len(values) else text


def build_left_out_table(cohort: Cohort, is_stored: bool = True) -> TableBlock:
    """Tabulate the excluded rows and files by reason. `is_stored`: left_out.csv lists them."""
    data = summarize_left_out(cohort)
    cells = data.assign(reason=data["reason"].map(format_message)).rename(columns=str.capitalize)
    return TableBlock("left_out", render_caption("left_out", is_stored), cells, data)


def build_decisions_table(results: Results) -> TableBlock:
    """Tabulate what was inferred about the cohort."""
    data = pd.DataFrame(list(results.metadata.decisions), columns=["name", "value", "reason"])
    cells = pd.DataFrame(
        [
            (name.replace("_", " "), value or "none", format_message(reason))
            for name, value, reason in results.metadata.decisions
        ],
        columns=["Decision", "Value", "Reason"],
    )
    return TableBlock("decisions", render_caption("decisions"), cells, data)


def build_splits_table(results: Results) -> TableBlock:
    """Tabulate the size of each fold's sets in the first repeat."""
    cohort, has_visits = results.cohort, has_repeated_visits(results.cohort)

    def format_size(indices: np.ndarray) -> str:
        count = len(np.unique(cohort.participant_indices[indices]))
        return "" if not count else f"{count} ({len(indices)})" if has_visits else str(count)

    first_repeat = min(job.repeat for job in results.job_results)
    folds = {job.fold: r for job, r in results.job_results.items() if job.repeat == first_repeat}
    cells = pd.DataFrame(
        [
            (fold, *map(format_size, (result.train, result.validation, result.test)))
            for fold, result in sorted(folds.items())
        ],
        columns=["Fold", "Training", "Validation", "Test"],
    )
    if results.metadata.restore(Design).split == "site":
        cells.insert(1, "Test site", [cohort.site_names[fold] for fold in cells["Fold"]])
    return TableBlock("splits", render_caption("splits", has_visits), cells)


def build_class_accuracy_table(results: Results) -> TableBlock:
    """Tabulate each method's accuracy within each class."""
    cells = _summarize_folds(results.class_metrics, "label", MetricFormat("accuracy", ""))
    return TableBlock("classes", render_caption("classes"), cells, results.class_metrics)


def build_tertile_table(results: Results) -> TableBlock:
    """Tabulate each method's MAE within each tertile of a regression's target."""
    strata, predictions = Strata.from_cohort(results.cohort), results.predictions
    errors = predictions.assign(
        tertile=strata.assign(predictions["label"].to_numpy()),
        mae=(predictions["predicted"] - predictions["label"]).abs(),
    ).sort_values("tertile", kind="stable")
    data = errors.groupby(["method", "repeat", "fold", "tertile"], sort=False)["mae"].mean()
    data = data.rename(dict(enumerate(strata.names)), level="tertile").reset_index()
    cells = _summarize_folds(data, "tertile", list_main_formats(results.cohort)[0])
    caption = render_caption("tertiles", get_target_name(results.cohort))
    return TableBlock("tertiles", caption, cells, data)


def compute_pairwise_aucs(results: Results) -> pd.DataFrame:
    """Compute the AUC of each pair of classes in each job; NaN if the fold lacks one of them."""
    classes, records = results.cohort.classes, []
    pairs = list(itertools.combinations(range(len(classes)), 2))
    for method in results.methods:
        for job, job_result in results.get_method_results(method).items():
            _, labels, _, scores = pool_predictions([job_result])
            log_scores = np.log(np.maximum(scores, np.finfo(scores.dtype).tiny))
            for first, second in pairs:
                mask, auc = np.isin(labels, (first, second)), np.nan
                if first in labels and second in labels:
                    log_ratios = log_scores[mask, first] - log_scores[mask, second]
                    auc = roc_auc_score(labels[mask] == first, log_ratios)
                records.append((*job, f"{classes[first]} vs {classes[second]}", auc))
    return pd.DataFrame(records, columns=["method", "repeat", "fold", "classes", "auc"])


def build_pairwise_auc_table(results: Results) -> TableBlock:
    """Tabulate the pairwise AUCs, unless the classes are too many to list their pairs."""
    if len(results.cohort.classes) > _MAX_PAIRWISE_CLASSES:
        return TableBlock("pairwise_auc", "", pd.DataFrame())
    data = compute_pairwise_aucs(results)
    cells = _summarize_folds(data, "classes", MetricFormat("auc", ""))
    if data["classes"].nunique() > max(len(results.methods), _MAX_CATEGORY_COUNT):
        cells = cells.set_index("Method").T.rename_axis("Classes").reset_index()
    return TableBlock("pairwise_auc", render_caption("pairwise_auc"), cells, data)


def build_subgroup_table(results: Results, column: str, methods: Sequence[str]) -> TableBlock:
    """Tabulate the primary metric of `methods` within each value of a column of the scans."""
    values = results.cohort.scans.get(column, pd.Series()).to_numpy()
    names = np.array(sorted(set(values) - {""}), object)
    if len(names) < 2:
        return TableBlock(f"by_{column}", "", pd.DataFrame())
    masks = values == names[:, None]
    scores, metric = pd.DataFrame(), list_main_formats(results.cohort)[0]
    for method in methods:
        pooled = pool_predictions(results.get_method_results(method).values())
        weights = masks[:, pooled.indices].astype(float)
        metrics = pooled.compute_metrics(results.cohort.positive, weights)
        scores[method] = metrics[metric.name]
    groups = pd.DataFrame({column: names, "scans": masks.sum(1)})
    cells = pd.concat([groups.rename(columns=str.capitalize), scores.map(metric.format)], axis=1)
    caption = render_caption("subgroups", column, metric)
    return TableBlock(f"by_{column}", caption, cells, pd.concat([groups, scores], axis=1))


def build_budget_table(results: Results) -> TableBlock:
    """Tabulate each method's gradient steps, and its training time apart from compilation."""
    metrics = results.metrics.astype({"gradient_steps": float})
    # A difference would not be comparable between jobs that recorded it and jobs that did not.
    has_compile_time = metrics["compile_seconds"].notna().all()
    if has_compile_time:
        metrics["seconds"] -= metrics["compile_seconds"]
    groups = metrics.groupby("method", sort=False)
    data = groups.agg(
        gradient_steps=("gradient_steps", "mean"),
        median_seconds=("seconds", "median"),
        max_seconds=("seconds", "max"),
    ).reset_index()
    header, format_seconds = "Training seconds" if has_compile_time else "Seconds", "{:.2f}".format
    cells = {
        "Method": data["method"],
        "Gradient steps, mean": data["gradient_steps"].map(lambda n: f"{n:.0f}" if n > 0 else ""),
        f"{header}, median": data["median_seconds"].map(format_seconds),
    }
    if groups.size().max() > 1:
        cells[f"{header}, longest fold"] = data["max_seconds"].map(format_seconds)
    if has_compile_time:
        data["compile_seconds"] = groups["compile_seconds"].sum().to_numpy()
        cells["Compilation seconds, total"] = data["compile_seconds"].map(format_seconds)
    caption = render_caption("budget", has_compile_time)
    return TableBlock("budget", caption, pd.DataFrame(cells), data)


def get_tuning_metric(results: Results) -> MetricFormat:
    """Return the format of the metric that a search selects by."""
    return build_metric_formats(results.cohort)["mae" if results.is_regression else "auc"]


def list_tuned_settings(results: Results) -> list[str]:
    """Return the names of the settings that the run's search varied."""
    if results.tuning.empty:
        return []
    return list(results.tuning.loc[:, "candidate":"chosen"].columns[1:-1])


def build_tuning_table(results: Results) -> TableBlock:
    """Tabulate how often each candidate of the search was chosen."""
    names, metric, cells = list_tuned_settings(results), get_tuning_metric(results), []
    for (method, _), jobs in results.tuning.groupby(["method", "candidate"], sort=False):
        cells.append(
            {"Method": method}
            | {name.replace("_", " ").capitalize(): str(jobs[name].iloc[0]) for name in names}
            | {"Chosen": f"{jobs['chosen'].sum()} of {len(jobs)}"}
            | {f"Inner {metric.label}": metric.format_mean_and_sd(jobs[metric.name])}
        )
    caption = render_caption("tuning", metric)
    return TableBlock("tuning", caption, pd.DataFrame(cells), results.tuning)


def build_label_issues_table(results: Results) -> TableBlock:
    """Tabulate the most suspect labels, once for each participant and label."""
    data = find_label_issues(results).drop_duplicates(["participant_id", "label"])
    data = data[data["label"] != data["suggested_label"]].head(_LABEL_ISSUE_COUNT)
    cells = {
        "Participant": data["participant_id"],
        "Label": data["label"],
        "Suggested label": data["suggested_label"],
        "Suspicion, %": data["score"].map(format_percent),
    }
    caption = render_caption("label_issues", results.metadata.restore(Design).label_noise > 0)
    return TableBlock("label_issues", caption, pd.DataFrame(cells), data)


def compute_label_detection(results: Results) -> pd.DataFrame:
    """Measure how each job treated the labels that `Design.label_noise` changed.

    Returns:
        method, repeat and fold; changed_excluded and unchanged_excluded, the fractions of those
        training scans whose last weight is 0; and the auc of `compute_detection_auc`.
    """
    records = []
    for method in results.methods:
        for job, result in results.get_method_results(method).items():
            is_excluded = pd.Series(result.weights[-1] == 0)
            is_changed = find_changed_labels(results, result)
            records.append((*job, is_excluded[is_changed].mean(), is_excluded[~is_changed].mean()))
    table = pd.DataFrame(records, columns=[*Job._fields, "changed_excluded", "unchanged_excluded"])
    aucs = compute_detection_auc(results).astype({"repeat": int, "fold": int, "auc": float})
    return table.merge(aucs, "left", list(Job._fields))


def build_label_detection_table(results: Results, step_name: str) -> TableBlock:
    """Tabulate `compute_label_detection` by method."""
    data = compute_label_detection(results)
    cells = data.groupby("method", sort=False)[list(_DETECTION_HEADERS)]
    cells = cells.agg(_PERCENT.format_mean_and_sd).rename(columns=_DETECTION_HEADERS)
    caption = render_caption("label_detection", step_name, data["auc"].notna().any())
    return TableBlock("label_detection", caption, cells.rename_axis("Method").reset_index(), data)
