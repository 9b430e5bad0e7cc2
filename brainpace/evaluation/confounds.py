"""How well demographics, acquisition variables and clinical scores predict the label."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Float

from brainpace.data.cohort import Cohort
from brainpace.data.labels import compute_strata
from brainpace.evaluation.jobs import JobResult
from brainpace.evaluation.metrics import compute_metrics, compute_nan_mean
from brainpace.evaluation.splits import Split
from brainpace.io.tables import normalize_column_name, parse_numeric_column

# Columns of `Cohort.scans`, and their names as predictors.
_PREDICTOR_NAMES = {
    "site": "site",
    "age": "age",
    "sex": "sex",
    "motion": "head motion",
    "length": "scan length",
}
_CLINICAL_SCORE_NAMES = (
    "MMSE", "MMSCORE", "MOCA", "CDR", "CDGLOBAL", "CDRSB", "ADAS", "ADAS11", "ADAS13", "FAQ",
    "ADOS", "ADOS_TOTAL", "SRS_RAW_TOTAL", "FIQ",
)  # fmt: skip
_CONSTANT_PREDICTORS: dict[str, Callable] = {"training mean": np.mean, "training median": np.median}
_SCORE_PREFIX = "score_"
_MAX_CATEGORY_COUNT = 500
# A score that one class mostly lacks would predict the label by being missing.
_MIN_CLASS_COVERAGE = 0.5
_MIN_SCALE = 1e-9


def get_clinical_scores(
    cohort: Cohort, column_names: Sequence[str] = ()
) -> dict[str, Float[np.ndarray, " scans"]]:
    """Collect the clinical scores of a cohort's table, and those stored by `add_clinical_scores`.

    Args:
        cohort: The cohort.
        column_names: Columns that are scores, besides well-known ones such as MMSE and CDR.
            Absent ones are ignored.

    Returns:
        Each score by its column name, shape (scans,), with NaN where it is missing.
    """
    scores = {
        name.removeprefix(_SCORE_PREFIX): pd.to_numeric(values, errors="coerce").to_numpy(float)
        for name, values in cohort.scans.items()
        if name.startswith(_SCORE_PREFIX)
    }
    keys = set(map(normalize_column_name, [*_CLINICAL_SCORE_NAMES, *column_names]))
    keys -= {normalize_column_name(cohort.label_column)}
    columns = cohort.table.cells.columns
    for name in columns[~columns.duplicated(keep=False)]:
        if isinstance(name, str) and normalize_column_name(name) in keys:
            scores[name] = parse_numeric_column(cohort.table, name, strict=False)
    return {name: values for name, values in scores.items() if np.isfinite(values).any()}


def add_clinical_scores(cohort: Cohort, column_names: Sequence[str] = ()) -> Cohort:
    """Copy the clinical scores into `cohort.scans`, which a run directory stores.

    Args:
        cohort: The cohort.
        column_names: As for `get_clinical_scores`.

    Returns:
        The cohort, with a column "score_<name>" for each score.
    """
    scores = get_clinical_scores(cohort, column_names)
    columns = {_SCORE_PREFIX + name: values for name, values in scores.items()}
    return replace(cohort, scans=cohort.scans.assign(**columns))


def _build_predictors(cohort: Cohort) -> dict[str, Float[np.ndarray, "scans _"]]:
    def is_target(values: np.ndarray) -> bool:
        return cohort.is_regression and cohort.is_label_copy(values)

    predictors = {}
    for column, name in _PREDICTOR_NAMES.items():
        values = cohort.scans.get(column, pd.Series())
        is_numeric = pd.api.types.is_numeric_dtype(values)
        if is_numeric and len(values) and is_target(values.to_numpy(float)):
            continue
        if values.nunique() > 1 and (is_numeric or values.nunique() <= _MAX_CATEGORY_COUNT):
            encoded = values.to_frame() if is_numeric else pd.get_dummies(values)
            predictors[name] = encoded.to_numpy(float)
    combined = {"all of these": np.hstack(list(predictors.values()))} if len(predictors) > 1 else {}
    strata = compute_strata(cohort.labels)
    scores = {
        name: values[:, None]
        for name, values in get_clinical_scores(cohort).items()
        if pd.Series(values).notna().groupby(strata).mean().min() >= _MIN_CLASS_COVERAGE
        and not is_target(values)
    }
    if scores and len(predictors) + len(scores) > 1:
        scores["all, with clinical scores"] = np.hstack([*predictors.values(), *scores.values()])
    return predictors | combined | scores


def _build_design_matrix(
    features: Float[np.ndarray, "scans features"], train_indices: np.ndarray
) -> Float[np.ndarray, "scans _"]:
    """Impute, expand and standardize `features` with statistics of the training rows."""
    features = np.nan_to_num(features - compute_nan_mean(features[train_indices], 0))
    # Knots at the quartiles let a class lie in the middle of a range, or at both of its ends.
    continuous = features[:, [len(np.unique(column)) > 2 for column in features[train_indices].T]]
    knots = np.quantile(continuous[train_indices], [0.25, 0.5, 0.75], 0)
    expanded = np.hstack([features, *(np.maximum(continuous, knot) for knot in knots)])
    mean, scale = expanded[train_indices].mean(0), expanded[train_indices].std(0)
    standardized = (expanded - mean) / np.where(scale > _MIN_SCALE, scale, np.inf)
    return np.column_stack([standardized, np.ones(len(features))])


def _score_fold(
    features: Float[np.ndarray, "scans features"], fold: Split | JobResult, cohort: Cohort
) -> dict[str, np.ndarray]:
    """Fit ridge regression or a class-balanced ridge classifier, and return its test metrics.

    It is solved in NumPy because scikit-learn would double the start-up time of `check`.
    """
    train_indices, class_count = np.r_[fold.train, fold.validation], len(cohort.classes)
    labels, design = fold.labels[train_indices], _build_design_matrix(features, train_indices)
    weighted = design[train_indices].T

    def predict_targets(weighted: np.ndarray, targets: np.ndarray) -> np.ndarray:
        gram = weighted @ design[train_indices] + np.eye(design.shape[1])
        return design[fold.test] @ np.linalg.solve(gram, weighted @ targets)

    if cohort.is_regression:
        outputs = labels.mean() + predict_targets(weighted, labels[:, None] - labels.mean())
    else:
        weighted = weighted * len(labels) / class_count / np.bincount(labels)[labels]
        # Rounding keeps equal rows tied, which the AUC depends on.
        outputs = predict_targets(weighted, np.eye(class_count)[labels]).round(9)
    return compute_metrics(fold.labels[fold.test], outputs, cohort.positive or 0)


def _score_constant(statistic: Callable, fold: Split | JobResult) -> dict[str, np.ndarray]:
    """Predict `statistic` of the training targets for every test scan, and return the metrics."""
    constant = statistic(fold.labels[np.r_[fold.train, fold.validation]])
    return compute_metrics(fold.labels[fold.test], np.full((len(fold.test), 1), constant), None)


def compute_confound_scores(cohort: Cohort, folds: Iterable[Split | JobResult]) -> pd.DataFrame:
    """Cross-validate models that use no scan.

    Args:
        cohort: The cohort. Each of site, age, sex, head motion, scan length and the clinical
            scores that it has is one predictor, and so are their combinations.
        folds: The folds to train and test on.

    Returns:
        A row for each predictor: predictor, balanced_accuracy and auc, as means over folds. A
        regression has mae and r2, and two first rows for chance: "training mean", the best constant
        for R², and "training median", the best one for the MAE.
    """
    folds, records = list(folds), []
    metrics = ["mae", "r2"] if cohort.is_regression else ["balanced_accuracy", "auc"]
    constants = _CONSTANT_PREDICTORS if cohort.is_regression else {}
    fold_scores = {
        name: [_score_constant(f, fold) for fold in folds] for name, f in constants.items()
    }
    for name, values in _build_predictors(cohort).items():
        fold_scores[name] = [_score_fold(values, fold, cohort) for fold in folds]
    for name, scores in fold_scores.items():
        means = [compute_nan_mean(np.array([each[m] for each in scores])) for m in metrics]
        records.append((name, *map(float, means)))
    return pd.DataFrame(records, columns=["predictor", *metrics])
