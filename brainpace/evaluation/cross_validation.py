"""The cross-validation loop. A study takes part by implementing `Study`."""

__lazy_modules__ = ["jax"]  # `brainpace report` imports this module, and runs no job.

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Float

from brainpace.data.cohort import Cohort
from brainpace.data.labels import Labels
from brainpace.errors import NumericalError
from brainpace.evaluation.design import Design
from brainpace.evaluation.jobs import Job, JobResult, SearchRecord
from brainpace.evaluation.probabilities import (
    ClassPrior,
    Probabilities,
    compute_prevalence,
    reweight_classes,
)
from brainpace.evaluation.results import Results
from brainpace.evaluation.splits import Indices, Split, make_final_split, make_splits
from brainpace.io.console import track_progress
from brainpace.io.files import Arrays


class TrainingSplit(NamedTuple):
    """All that a fit may know of a split. It holds no test indices.

    Labels are class indices, or the float64 targets of a regression in their own unit.
    """

    indices: Indices
    labels: Labels
    validation_indices: Indices
    validation_labels: Labels
    seed: int

    @classmethod
    def from_split(cls, split: Split) -> "TrainingSplit":
        """Drop the test part of `split`."""
        train, validation, labels = split.train, split.validation, split.labels
        return cls(train, labels[train], validation, labels[validation], split.seed)


class FitResult(NamedTuple):
    """A fitted model and the record of its training.

    Attributes:
        model: The model in its storage form.
        history: The columns of history.csv from "round" on; one value for each step, which is
            an epoch or a self-paced round.
        losses: Loss of each training scan at each step.
        weights: Weight of each training scan at each step; 0 if it was excluded.
        choices: What was tuned, and its score on held-out training participants.
        is_balanced: Whether the model's probabilities assume classes of equal size.
        margins: Mean training score of each training scan for each class, if recorded.
        gradient_steps: Number of optimizer steps, 0 for a closed-form or linear model.
        search: The validation predictions, if settings were tuned.
    """

    model: Arrays
    history: Arrays
    losses: Float[np.ndarray, "steps train"]
    weights: Float[np.ndarray, "steps train"]
    choices: dict[str, float]
    is_balanced: bool = True
    margins: Float[np.ndarray, "train classes"] | None = None
    gradient_steps: int = 0
    search: SearchRecord | None = None


class TrainingCallback:
    """Receives the progress of a long fit. This base class stores nothing."""

    def load(self) -> Arrays | None:
        """Return the last state that `save` stored, if any."""
        return None

    def is_save_due(self) -> bool:
        """Return whether to call `save` now. Building a state costs copies from the device."""
        return True

    def save(self, state: Arrays) -> None:
        """Store the state after an epoch."""

    def log(self, step: int, scalars: dict[str, float]) -> None:
        """Record the scalars of an epoch."""


class Study(Protocol):
    """The methods of a study, applied to the scans of one cohort."""

    @property
    def methods(self) -> Sequence[str]:
        """The names of the methods."""

    @property
    def validation_parts(self) -> int:
        """One part in this many of the training participants is for validation; 0 for none."""

    def check(self, method: str, training: TrainingSplit, /) -> None:
        """Raise `InputError` if `method` cannot be applied to `training`."""

    def fit(self, method: str, training: TrainingSplit, callback: TrainingCallback, /) -> FitResult:
        """Train `method`."""

    def predict(self, method: str, model: Arrays, indices: Indices, /) -> Probabilities:
        """Return the probabilities or targets of the scans `indices`, shape (n, output_count)."""


@contextmanager
def record_compilation() -> Iterator[list[tuple[float, float]]]:
    """Yield a list that receives the start and end time of each trace, lowering and compilation."""
    spans: list[tuple[float, float]] = []

    def record_span(event: str, start_time: float, end_time: float, **_: str | int) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))

    jax.monitoring.register_event_time_span_listener(record_span)
    try:
        yield spans
    finally:
        jax.monitoring.unregister_event_time_span_listener(record_span)


def compute_covered_seconds(spans: Sequence[tuple[float, float]]) -> float:
    """Return the length of the union of `spans`, which overlap where compiled functions nest."""
    total, covered_until = 0.0, -np.inf
    for start, end in sorted(spans):
        total += max(end - max(start, covered_until), 0)
        covered_until = max(covered_until, end)
    return total


@dataclass(frozen=True, eq=False)
class Experiment:
    """A study on the splits of a design, or with `is_final` on every scan."""

    study: Study
    cohort: Cohort
    design: Design = field(default_factory=Design)
    is_final: bool = False

    @cached_property
    def splits(self) -> dict[tuple[int, int], Split]:
        """The splits, by (repeat, fold)."""
        args = self.cohort, self.design, self.study.validation_parts
        splits = [make_final_split(*args)] if self.is_final else make_splits(*args)
        return {(split.repeat, split.fold): split for split in splits}

    @property
    def jobs(self) -> list[Job]:
        """The jobs, fold by fold, so that methods can share a fold's preprocessing."""
        return [Job(method, *key) for key in self.splits for method in self.study.methods]

    def check(self) -> None:
        """Raise `InputError` if any job cannot run."""
        for job in self.jobs:
            split = self.splits[job.repeat, job.fold]
            self.study.check(job.method, TrainingSplit.from_split(split))

    def _compute_priors(
        self, split: Split, is_balanced: bool
    ) -> tuple[ClassPrior | None, ClassPrior | None]:
        """Return `JobResult.decision_prior` and `JobResult.model_prior`."""
        if self.cohort.is_regression:
            return None, None
        class_count = len(self.cohort.classes)
        prevalence = compute_prevalence(split.labels[split.train], class_count)
        if not is_balanced:
            return None, prevalence
        calibrates = self.design.probabilities == "prevalence"
        return prevalence if calibrates else None, np.full(class_count, 1 / class_count)

    def run(self, job: Job, callback: TrainingCallback) -> tuple[Arrays, JobResult]:
        """Train and test one job.

        Args:
            job: One of `jobs`.
            callback: Stores and restores the state of the fit.

        Returns:
            The model and the job's result.

        Raises:
            NumericalError: If training fails, or a prediction is not finite.
        """
        split, start_time = self.splits[job.repeat, job.fold], time.perf_counter()
        try:
            with record_compilation() as compile_spans:
                fit = self.study.fit(job.method, TrainingSplit.from_split(split), callback)
                outputs = np.zeros((0, self.cohort.output_count))
                if len(split.test):
                    outputs = self.study.predict(job.method, fit.model, split.test)
            if not np.isfinite(outputs).all():
                raise NumericalError("its predictions are NaN. Run `brainpace check` on the data.")
        except NumericalError as error:
            raise NumericalError(f"{job}: {error}") from error
        # A resumed job's history includes the epochs of earlier processes.
        seconds = max(time.perf_counter() - start_time, float(fit.history["seconds"].sum()))
        decision_prior, model_prior = self._compute_priors(split, fit.is_balanced)
        return fit.model, JobResult(
            train=split.train,
            validation=split.validation,
            test=split.test,
            labels=split.labels,
            probabilities=reweight_classes(outputs, decision_prior),
            losses=fit.losses,
            weights=fit.weights,
            seconds=np.array(seconds),
            history=fit.history,
            choices={name: np.array(value) for name, value in fit.choices.items()},
            decision_prior=decision_prior,
            model_prior=model_prior,
            margins=fit.margins,
            gradient_steps=fit.gradient_steps,
            device=jax.devices()[0].device_kind,
            search=fit.search,
            compile_seconds=compute_covered_seconds(compile_spans),
        )

    def run_in_memory(self) -> Results:
        """Run every job in this process, and store nothing."""
        self.check()
        jobs = track_progress(self.jobs, "Jobs", len(self.jobs))
        job_results = {job: self.run(job, TrainingCallback())[1] for job in jobs}
        return Results(self.cohort, tuple(self.study.methods), job_results)
