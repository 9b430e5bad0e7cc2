"""The models of one method of a stored run."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from brainpace.data.cohort_table import inherit_options
from brainpace.data.dataset import PathLike, list_paths
from brainpace.data.labels import describe_task
from brainpace.data.options import CohortOptions
from brainpace.errors import format_items, require
from brainpace.evaluation.jobs import Job, JobResult
from brainpace.evaluation.probabilities import (
    ClassPrior,
    Probabilities,
    decide_labels,
    reweight_classes,
)
from brainpace.evaluation.results import Results
from brainpace.evaluation.splits import FINAL_KEY
from brainpace.io.files import Arrays
from brainpace.runs.directory import RunDirectory
from brainpace.runs.resume import PATH_SETTINGS
from brainpace.runs.tuning import apply_tuned_settings
from brainpace.settings import Settings


class StoredRun:
    """One method's models, and what the run recorded of its training data.

    Args:
        run: The run directory, or results that have one.
        study: The study that the run must belong to.
        method: The method; by default, the first of `Results.ranking`.
    """

    def __init__(self, run: PathLike | Results, study: str, method: str | None) -> None:
        path = run.directory if isinstance(run, Results) else run
        require(path, "These results have no stored models. Give run_study an `output_directory`.")
        self.directory = RunDirectory(Path(path or ""))
        self.metadata = self.directory.read_metadata()
        require(
            self.metadata.study == study, f"{path} is a run of `brainpace {self.metadata.study}`."
        )
        self.results = self.directory.read_results()
        methods = self.results.methods
        require(
            method is None or method in methods,
            f"{path} has no finished job of `method` {method!r}. It has "
            f"{format_items(methods, 20)}.",
        )
        self.method = method or self.results.ranking()[0]
        self.is_method_ranked = method is None and len(methods) > 1
        self.job_results = self.results.get_method_results(self.method)
        self.final_job = Job(self.method, *FINAL_KEY)
        self.reference = self.directory.read_reference()

    @cached_property
    def prediction_jobs(self) -> dict[Job, JobResult]:
        """The jobs whose models `predict` averages: the final one, or else those of the folds."""
        if self.directory.is_done(self.final_job):
            return {self.final_job: self.directory.read_job_result(self.final_job)}
        return self.job_results

    def get_job(self, repeat: int, fold: int | Literal["final"]) -> tuple[Job, JobResult]:
        """Return the method's job for `repeat` and `fold`, which must have finished."""
        job = self.final_job if fold == "final" else Job(self.method, repeat, fold)
        require(
            self.directory.is_done(job),
            f"{self.directory.path} has no finished job {job}. Its (repeat, fold) pairs are "
            f"{format_items([other[1:] for other in self.job_results], 25)}.",
        )
        return job, self.directory.read_job_result(job)

    def restore_config[S: Settings](self, config_class: type[S], model: Arrays) -> S:
        """Return the settings that `model` was trained with, including any that were tuned."""
        return apply_tuned_settings(self.metadata.restore(config_class), model)

    def get_source_paths(self, name: str) -> list[Path]:
        """Return the paths that the run read for the parameter `name`, such as "data"."""
        sources = self.metadata.sources
        require("data" in sources, "The run was trained on arrays. From Python, pass its dataset.")
        base = Path(str(sources.get("working_directory", "")))
        return [base / path for path in list_paths(sources.get(name))]

    def restore_options[S: Settings](self, options_class: type[S]) -> S:
        """Return the run's instance of `options_class`, with the paths of its images."""
        names = {setting.name for setting in fields(options_class)} & set(PATH_SETTINGS)
        paths = {name: path for name in names for path in self.get_source_paths(name)}
        return replace(self.metadata.restore(options_class), **paths)

    def inherit_options(self, tables: list[Path], options: CohortOptions | None) -> CohortOptions:
        """Fill unset column names of `options` with the run's, where one of `tables` has them."""
        stored_options = self.metadata.restore(CohortOptions)
        if self.metadata.format > 1 and "label" not in self.metadata.settings:
            stored_options = CohortOptions(task=self.metadata.task)  # It was built from arrays.
        return inherit_options(options or CohortOptions(), stored_options, tables)


@dataclass(frozen=True, eq=False, repr=False)
class FoldModel:
    """The model of one job. Each study subclasses it with its own `predict_proba`.

    Attributes:
        job: The method, repeat and fold.
        classes: The class names, in the order of the probability columns; none for a regression.
        decision_prior: The prevalence that the model's output is multiplied by, if any.
    """

    job: Job
    classes: tuple[str, ...]
    decision_prior: ClassPrior | None

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.job}; {describe_task(self.classes)}>"

    @property
    def is_regression(self) -> bool:
        """Whether the model predicts a number."""
        return not self.classes

    def _calibrate(self, outputs: Probabilities) -> Probabilities:
        require(self.classes, "A regression model has no probabilities. Call its method predict.")
        return reweight_classes(outputs, self.decision_prior)

    def _decide(self, outputs: Probabilities) -> np.ndarray:
        return decide_labels(outputs, self.classes)
