"""A run's models on new scans: the average over folds, and external validation."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from brainpace.data.cohort import Cohort
from brainpace.data.dataset import Dataset, PathLike
from brainpace.data.duplicates import find_matching_signatures
from brainpace.data.identifiers import normalize_participant_id
from brainpace.data.labels import find_class_index, get_class_index, merge_classes
from brainpace.data.options import CohortOptions
from brainpace.errors import NumericalError, format_items, require
from brainpace.evaluation.design import Design
from brainpace.evaluation.probabilities import ClassPrior, Probabilities, reweight_classes
from brainpace.evaluation.results import ID_COLUMNS, Results, build_prediction_columns
from brainpace.evaluation.statistics import HeldOutPredictions
from brainpace.io.console import track_progress
from brainpace.io.files import Arrays
from brainpace.runs.external_validation import ExternalValidation
from brainpace.runs.stored_run import StoredRun

Prevalence = float | Sequence[float] | Mapping[str, float]
ScanMask = Bool[np.ndarray, " n"]
Methods = str | Sequence[str] | None


@dataclass(frozen=True, eq=False)
class Prediction:
    """Predictions for new scans. `brainpace.write_prediction` saves them.

    Attributes:
        table: The columns participant_id, session_id, predicted and, for classes, p_<class>. If
            there are labels, label and in_training follow. With several methods, each scan has a
            row for each, and the last column is method.
        method: The method; the first of several.
        validation: The metrics of `external`, with a row for all scans and one for each site.
        notes: What a reader of the predictions should know.
        cohort: The scans that were read.
        external: The metrics with their intervals; None if there are no labels.
    """

    table: pd.DataFrame
    method: str
    validation: pd.DataFrame | None
    notes: list[str]
    cohort: Cohort
    external: ExternalValidation | None = None


class Predictor(NamedTuple):
    """One method's models, and the factors that turn their mean output into probabilities."""

    run: StoredRun
    prior_factors: ClassPrior | None

    def describe_models(self) -> str:
        """Return a phrase that says which models are applied."""
        count = len(self.run.prediction_jobs)
        if self.run.final_job in self.run.prediction_jobs:
            return "the final model"
        return f"the mean of {count} models" if count > 1 else "one fold's model"


def _get_prior_factors(run: StoredRun, prevalence: Prevalence | None) -> ClassPrior | None:
    """Return the factors that turn the mean model output into probabilities.

    Args:
        run: The stored run.
        prevalence: The patient class's fraction of two classes, or every class's fraction, in
            order or by name. None gives the run's own prior.

    Returns:
        The factors for `reweight_classes`, shape (n_classes,).
    """
    results, classes = list(run.prediction_jobs.values()), run.metadata.classes
    if prevalence is None:
        priors = [r.decision_prior for r in results if r.decision_prior is not None]
        return np.mean(priors, axis=0) if priors else None
    require(classes, "`prevalence` applies to classes, and the run is a regression.")
    if isinstance(prevalence, Mapping):
        fractions = np.zeros(len(classes))
        for name, fraction in prevalence.items():
            fractions[get_class_index(classes, name, "`prevalence`")] = fraction
    else:
        fractions = np.ravel(np.asarray(prevalence, float))
    if len(fractions) == 1 and len(classes) == 2:
        fractions = np.where(np.arange(2) == run.metadata.positive, fractions, 1 - fractions)
    require(
        len(fractions) == len(classes)
        and (fractions > 0).all()
        and abs(fractions.sum() - 1) < 0.02,
        f"`prevalence` needs a positive fraction for each of {', '.join(classes)}, with a sum of "
        f"1 (of two classes, the patient class's alone); got {prevalence}.",
    )
    model_priors = [r.model_prior for r in results if r.model_prior is not None]
    require(
        model_priors,
        "`prevalence` needs the class prior of each model, which a format-1 run does not record. "
        "Train the run again.",
    )
    return fractions / np.mean(model_priors, axis=0)


def open_predictors(
    run: PathLike | Results, study: str, methods: Methods, prevalence: Prevalence | None
) -> list[Predictor]:
    """Open methods of a stored run, and check the arguments before any scan is read.

    Args:
        run: The run directory, or results that have one.
        study: The study that the run must belong to.
        methods: One method or several; by default, the run's best.
        prevalence: The class fractions to calibrate to; None for those of the training set.

    Returns:
        A predictor for each distinct method, in order.
    """
    names: Sequence[str | None] = [methods] if isinstance(methods, str) else methods or [None]
    runs = [StoredRun(run, study, name) for name in dict.fromkeys(names)]
    return [Predictor(stored, _get_prior_factors(stored, prevalence)) for stored in runs]


def _find_training_scans(run: StoredRun, dataset: Dataset, by_id: bool) -> ScanMask:
    """Mark the scans that match, by content or by ID, one that any of the models was trained on."""
    parts = [np.r_[result.train, result.validation] for result in run.prediction_jobs.values()]
    indices, scans = np.unique(np.concatenate(parts)), dataset.cohort.scans
    trained = run.results.cohort.scans.iloc[indices]
    is_match = scans["content"].isin(trained["content"]).to_numpy(copy=True)
    pairs = find_matching_signatures(dataset.signatures, run.reference["signatures"][indices])
    is_match[[index for index, _ in pairs]] = True
    if by_id:
        # A cohort from arrays keeps its IDs as they were given.
        new_ids, trained_ids = (
            table["person"].map(lambda text: normalize_participant_id(text) or text)
            for table in (scans, trained)
        )
        is_match |= new_ids.isin(trained_ids).to_numpy()
    if by_id and "group" in scans and "group" in trained:
        is_match |= scans["group"].isin(set(trained["group"]) - {""}).to_numpy()
    return is_match


def _map_labels(run: StoredRun, cohort: Cohort) -> Cohort:
    """Return `cohort` with the run's classes, after the run's merges of labels."""
    require(
        cohort.task == run.metadata.task,
        f"The run's `task` is {run.metadata.task}, and that of the new scans is {cohort.task}.",
    )
    if cohort.is_regression:
        return cohort
    classes, labels = run.metadata.classes, list(cohort.scans["label"])
    merged = merge_classes(labels, run.metadata.restore(CohortOptions).classes, strict=False)
    indices = [
        find_class_index(classes, m or label) for label, m in zip(labels, merged, strict=True)
    ]
    unknown = {label for label, i in zip(labels, indices, strict=True) if label and i is None}
    require(
        not unknown,
        f"The table has labels that the run lacks: {format_items(sorted(unknown))}. Its classes "
        f"are {format_items(classes)}. Select or rename labels with `classes`.",
    )
    scans = cohort.scans.assign(label=["" if i is None else classes[i] for i in indices])
    return replace(cohort, scans=scans, classes=classes, positive=run.metadata.positive)


def describe_predictors(predictors: Sequence[Predictor]) -> list[str]:
    """Return sentences on which models are applied, how they decide and what they learned from."""
    notes, methods_by_thresholds = [], defaultdict(list)
    for predictor in predictors:
        run, factors = predictor
        reason = ", the best method in cross-validation" if run.is_method_ranked else ""
        notes.append(f"Using {predictor.describe_models()} of {run.method}{reason}.")
        if factors is not None:
            pairs = zip(run.metadata.classes, factors / factors.sum(), strict=True)
            methods_by_thresholds[", ".join(f"{c} {v:.3f}" for c, v in pairs)].append(run.method)
    notes += [
        f"Probabilities of {', '.join(methods)} are calibrated to the class prevalence, and the "
        "decision is not: the predicted class has the largest probability relative to its "
        f"threshold ({thresholds})."
        for thresholds, methods in methods_by_thresholds.items()
    ]
    metadata = predictors[0].run.metadata
    design = metadata.restore(Design)
    if metadata.synthetic:
        notes.append("These models were trained on SYNTHETIC scans.")
    if design.shuffle_labels or design.label_noise:
        notes.append("These models were trained on deliberately corrupted labels.")
    return notes


def _tabulate_metrics(validation: ExternalValidation) -> pd.DataFrame:
    """Return the metrics without their intervals, with a column for each."""
    groups = validation.metrics.groupby(["method", "site", "scans"], sort=False)
    table = pd.DataFrame(
        {"site": site or "all", "scans": count, **rows.set_index("metric")["value"], "method": name}
        for (name, site, count), rows in groups
    )
    return table if len(validation.predictions) > 1 else table.drop(columns="method")


def _compute_mean_outputs(
    run: StoredRun, compute_outputs: Callable[[StoredRun, Arrays], Probabilities]
) -> Probabilities:
    jobs = track_progress(run.prediction_jobs, f"Models of {run.method}", len(run.prediction_jobs))
    outputs = np.mean([compute_outputs(run, run.directory.load_model(job)) for job in jobs], 0)
    if not np.isfinite(outputs).all():
        raise NumericalError("The predictions are NaN. Run `brainpace check` on the scans.")
    return outputs


def predict_dataset(
    predictors: Sequence[Predictor],
    dataset: Dataset,
    compute_outputs: Callable[[StoredRun, Arrays], Probabilities],
    different_people: bool,
    find_training_scans: Callable[[StoredRun, Any, bool], ScanMask] = _find_training_scans,
) -> Prediction:
    """Apply each method's models to a dataset, and score the scans that are new and labeled.

    Args:
        predictors: The result of `open_predictors`.
        dataset: The new scans.
        compute_outputs: Maps a method and one of its stored models to the outputs for `dataset`.
        different_people: Whether an ID that also occurs in the run is another participant.
        find_training_scans: Maps a method, `dataset` and whether IDs count to the scans that its
            models saw, for a study whose models can see more than their own jobs' scans.

    Returns:
        The predictions. A scan that any of the methods was trained on is scored for none.
    """
    runs = [predictor.run for predictor in predictors]
    cohort = _map_labels(runs[0], dataset.cohort)
    model_notes = (*describe_predictors(predictors), *dataset.notes)
    notes = list(model_notes)
    is_match = np.any([find_training_scans(run, dataset, not different_people) for run in runs], 0)
    is_training = np.isin(cohort.group_indices, cohort.group_indices[is_match])
    is_labeled = (cohort.scans["label"] != "").to_numpy()
    scored = np.flatnonzero(is_labeled & ~is_training)
    if is_training.any():
        ids = list(cohort.scans["participant_id"][is_training].unique())
        relatives = " or of their relatives" if "group" in cohort.scans else ""
        notes.append(
            f"{is_training.sum()} scans are of participants that the run was trained on"
            f"{relatives}: {format_items(ids)}. They count in no metric, and their predictions are "
            "not those that a new participant would get."
        )
    require(
        len(scored) or not is_labeled.any(),
        "Every labeled scan is of a participant that the run was trained on, so this is no "
        "external validation. Omit `cohort` to predict only, or if the IDs merely coincide, set "
        "`different_people`.",
    )
    labels = cohort.labels if cohort.is_regression else cohort.scans["label"]
    frames, predictions = [], {}
    for run, prior_factors in predictors:
        outputs = _compute_mean_outputs(run, compute_outputs)
        probabilities = reweight_classes(outputs, prior_factors)
        columns: dict[str, object] = {
            **build_prediction_columns(probabilities, outputs, cohort.classes)
        }
        if len(scored):
            columns |= {"label": labels, "in_training": is_training}
        if len(runs) > 1:
            columns["method"] = run.method
        frames.append(cohort.scans[ID_COLUMNS].assign(**columns))
        predictions[run.method] = HeldOutPredictions(
            scored, cohort.labels[scored], probabilities[scored], outputs[scored]
        )
    table = pd.concat(frames, ignore_index=True)
    if not len(scored):
        return Prediction(table, runs[0].method, None, notes, dataset.cohort)
    external = ExternalValidation(
        run=runs[0].results,
        cohort=cohort,
        is_training=is_training,
        predictions=predictions,
        models={predictor.run.method: predictor.describe_models() for predictor in predictors},
        notes=model_notes,
    )
    summary = _tabulate_metrics(external)
    return Prediction(table, runs[0].method, summary, notes, dataset.cohort, external)
