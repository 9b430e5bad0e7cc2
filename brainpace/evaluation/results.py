"""Finished jobs, as the tables of a run directory."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from brainpace.data.cohort import Cohort
from brainpace.evaluation.jobs import Job, JobResult
from brainpace.evaluation.metadata import RunMetadata
from brainpace.evaluation.metrics import (
    LOWER_IS_BETTER,
    METRICS,
    REGRESSION_METRICS,
    compute_class_recalls,
    compute_metrics,
    compute_nan_mean,
)
from brainpace.evaluation.probabilities import Probabilities, decide_labels
from brainpace.evaluation.splits import Indices, Split

HISTORY_COLUMNS = ("round", "epoch", "n_selected", "train_loss", "validation_loss", "seconds")
ID_COLUMNS = ["participant_id", "session_id"]
Columns = Mapping[str, object]


def build_prediction_columns(
    probabilities: Probabilities, decision_scores: Probabilities, classes: tuple[str, ...]
) -> dict[str, np.ndarray]:
    """Return the columns `predicted` and `p_<class>` from arrays of shape (n, n_outputs)."""
    columns = {f"p_{name}": probabilities[:, index] for index, name in enumerate(classes)}
    return {"predicted": decide_labels(decision_scores, classes)} | columns


def get_primary_metric(task: str) -> str:
    """Return the name of the metric that ranks methods in `task`."""
    return "mae" if task == "regression" else "balanced_accuracy"


def _join_items(value: object) -> object:
    """Write a list as `Tuning.tune` does, such as "8+16", so that it fits in one cell."""
    return "+".join(map(str, value)) if isinstance(value, list) else value


def build_splits_table(cohort: Cohort, splits: Iterable[Split]) -> pd.DataFrame:
    """Return the content of splits.csv: one row for each scan in each of `splits`."""
    frames = [
        cohort.scans[ID_COLUMNS].iloc[indices].assign(repeat=s.repeat, fold=s.fold, role=role)
        for s in splits
        for role, indices in (("train", s.train), ("validation", s.validation), ("test", s.test))
    ]
    return pd.concat(frames, ignore_index=True)[["repeat", "fold", *ID_COLUMNS, "role"]]


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """The finished jobs of a run. Each table is also a CSV file of the run directory.

    Attributes:
        cohort: The scans, with their participants, labels and sites.
        methods: The methods that have a finished job.
        job_results: The result of each finished job.
        metadata: The run's settings, inputs and versions.
        directory: The run directory; None for a run in memory.
    """

    cohort: Cohort
    methods: tuple[str, ...]
    job_results: dict[Job, JobResult]
    metadata: RunMetadata = field(default_factory=RunMetadata)
    directory: Path | None = None

    def __repr__(self) -> str:
        scans = f"{len(self.cohort)} {'synthetic ' if self.cohort.synthetic else ''}scans"
        return f"<Results: {', '.join(self.methods)}; {len(self.job_results)} jobs; {scans}>"

    def _repr_html_(self) -> str:
        caption = "<p>SYNTHETIC data</p>" if self.cohort.synthetic else ""
        return caption + self.summary().to_html(index=False, float_format="{:.3f}".format)

    @property
    def is_regression(self) -> bool:
        """Whether the run predicts a number."""
        return self.cohort.is_regression

    @property
    def metric_names(self) -> tuple[str, ...]:
        """The metric columns of `metrics`."""
        return REGRESSION_METRICS if self.is_regression else METRICS

    @property
    def primary_metric(self) -> str:
        """The metric that ranks and compares methods: "balanced_accuracy", or "mae"."""
        return get_primary_metric(self.cohort.task)

    def get_method_results(self, method: str) -> dict[Job, JobResult]:
        """Select the jobs of one method.

        Args:
            method: One of `methods`.

        Returns:
            Its results, ordered by repeat and fold.
        """
        return {j: self.job_results[j] for j in sorted(self.job_results) if j.method == method}

    def _build_table(self, build_columns: Callable[[JobResult], Columns]) -> pd.DataFrame:
        frames = [
            pd.DataFrame(
                {"method": method, "repeat": job.repeat, "fold": job.fold, **build_columns(result)}
            )
            for method in self.methods
            for job, result in self.get_method_results(method).items()
        ]
        return pd.concat(frames, ignore_index=True)

    def _get_scan_columns(self, result: JobResult, indices: Indices) -> dict[str, np.ndarray]:
        ids = {name: self.cohort.scans[name].to_numpy()[indices] for name in ID_COLUMNS}
        labels, classes = result.labels[indices], np.array(self.cohort.classes)
        return ids | {"label": labels if self.is_regression else classes[labels]}

    @cached_property
    def splits(self) -> pd.DataFrame:
        """The role of each scan in each fold."""
        splits = {
            (job.repeat, job.fold): Split(job.repeat, job.fold, *result[:4], seed=0)
            for job, result in self.job_results.items()
        }
        return build_splits_table(self.cohort, (splits[key] for key in sorted(splits)))

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """The predicted class and the probabilities, or the predicted target, of each test scan."""
        classes = self.cohort.classes
        return self._build_table(
            lambda result: (
                self._get_scan_columns(result, result.test)
                | build_prediction_columns(result.probabilities, result.decision_scores, classes)
            )
        )

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """The test metrics, the times and the number of gradient steps of each job."""

        def build_columns(result: JobResult) -> Columns:
            metrics = compute_metrics(
                result.labels[result.test],
                result.probabilities,
                self.cohort.positive,
                decision_scores=result.decision_scores,
            )
            scores = {name: float(value) for name, value in metrics.items()}
            # Newer columns come last, so that those of format 1 keep their positions.
            values = {
                **{name: score for name, score in scores.items() if name != "brier"},
                "seconds": float(result.seconds),
                "gradient_steps": result.gradient_steps,
                **scores,
                "compile_seconds": result.compile_seconds,
            }
            return {name: [np.nan if value is None else value] for name, value in values.items()}

        return self._build_table(build_columns)

    @cached_property
    def class_metrics(self) -> pd.DataFrame:
        """The accuracy of each job on each class; empty for a regression."""
        classes = self.cohort.classes

        def build_columns(result: JobResult) -> Columns:
            if self.is_regression:
                return {"label": [], "accuracy": []}
            recalls = compute_class_recalls(
                result.labels[result.test], result.predicted, len(classes)
            )
            return {"label": classes, "accuracy": recalls}

        return self._build_table(build_columns)

    @cached_property
    def history(self) -> pd.DataFrame:
        """One row for each epoch or self-paced round of each job."""
        return self._build_table(lambda r: {name: r.history[name] for name in HISTORY_COLUMNS})

    @cached_property
    def choices(self) -> pd.DataFrame:
        """What each job tuned, and its score on held-out training participants."""
        return self._build_table(lambda r: {name: [float(v)] for name, v in r.choices.items()})

    @cached_property
    def samples(self) -> pd.DataFrame:
        """Each training scan's loss, and the step from which it stayed included (-1: none)."""

        def build_columns(result: JobResult) -> Columns:
            final_run_lengths = np.cumprod(result.weights[::-1] > 0, axis=0).sum(0)
            first_steps = len(result.weights) - final_run_lengths
            return self._get_scan_columns(result, result.train) | {
                "admitted": np.where(final_run_lengths > 0, first_steps, -1),
                "mean_loss": compute_nan_mean(result.losses, 0),
                "last_loss": result.losses[-1],
            }

        return self._build_table(build_columns)

    @cached_property
    def tuning(self) -> pd.DataFrame:
        """The inner-fold metrics of each candidate in each job; empty if nothing was tuned."""

        def build_columns(result: JobResult) -> Columns:
            if result.search is None:
                return {"candidate": []}
            candidates = pd.DataFrame(map(json.loads, result.search.candidates)).map(_join_items)
            indices = np.arange(len(candidates))
            metrics = result.search.compute_metrics(
                result.labels[result.train], self.cohort.positive
            )
            is_chosen = indices == result.choices["candidate"]
            return {"candidate": indices, **candidates, "chosen": is_chosen, **metrics}

        return self._build_table(build_columns)

    @cached_property
    def validation_predictions(self) -> pd.DataFrame:
        """Each candidate's output for each training scan, from the inner fold that held it out."""

        def build_columns(result: JobResult) -> Columns:
            if result.search is None:
                return {"candidate": []}
            count, scan_count, class_count = result.search.probabilities.shape
            outputs = result.search.probabilities.reshape(-1, class_count)
            return {
                "candidate": np.repeat(np.arange(count), scan_count),
                "inner_fold": np.tile(result.search.folds, count),
                **self._get_scan_columns(result, np.tile(result.train, count)),
                **build_prediction_columns(outputs, outputs, self.cohort.classes),
            }

        table = self._build_table(build_columns)
        return table.dropna()  # A failed fit has no predictions.

    def losses(self, method: str, repeat: int = 0, fold: int = 0) -> pd.DataFrame:
        """Return the loss of each training scan at each step of one job.

        Args:
            method: One of `methods`.
            repeat: The index of the repeat.
            fold: The index of the fold.

        Returns:
            A row for each training scan, and a column for each of the job's rows in `history`.
        """
        result = self.job_results[Job(method, repeat, fold)]
        scans = pd.MultiIndex.from_frame(self.cohort.scans[ID_COLUMNS].iloc[result.train])
        return pd.DataFrame(result.losses.T, scans)

    def ranking(self) -> list[str]:
        """Rank the methods.

        Returns:
            The method names, from the best mean of `primary_metric` to the worst.
        """
        means = self.metrics.groupby("method", sort=False)[self.primary_metric].mean()
        return list(
            means.sort_values(ascending=self.primary_metric in LOWER_IS_BETTER, kind="stable").index
        )

    def summary(self) -> pd.DataFrame:
        """Summarize the test metrics.

        Returns:
            A row for each method: each metric's mean over folds, the SD of `primary_metric`, the
            number of folds and the total time.
        """
        groups = self.metrics.groupby("method", sort=False)
        names = ["balanced_accuracy", "auc", "accuracy", "f1", "sensitivity", "specificity"]
        table = groups[list(REGRESSION_METRICS) if self.is_regression else names].mean()
        table.insert(1, "sd", groups[self.primary_metric].std())
        return table.assign(folds=groups.size(), seconds=groups["seconds"].sum()).reset_index()
