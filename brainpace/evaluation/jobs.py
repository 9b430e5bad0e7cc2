"""A job, the unit of resuming and of scaling out, and its result."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

from brainpace.data.labels import Labels, is_continuous
from brainpace.evaluation.metrics import compute_metrics
from brainpace.evaluation.probabilities import Probabilities, reweight_classes
from brainpace.evaluation.splits import FINAL_KEY, Codes, Indices
from brainpace.io.files import Arrays


class Job(NamedTuple):
    """One method on one fold of one repeat."""

    method: str
    repeat: int
    fold: int

    @property
    def is_final(self) -> bool:
        """Whether the job trains the method's final model, on every scan."""
        return (self.repeat, self.fold) == FINAL_KEY

    def __str__(self) -> str:
        position = "final model" if self.is_final else f"repeat {self.repeat}, fold {self.fold}"
        return f"{self.method}, {position}"


class SearchRecord(NamedTuple):
    """The validation predictions of one job's search.

    Attributes:
        candidates: The settings of each candidate, as JSON.
        folds: The inner fold of each training scan.
        probabilities: Each candidate's output for each training scan, from the fit that held the
            scan out; NaN if that fit failed.
    """

    candidates: Shaped[np.ndarray, " candidates"]
    folds: Codes
    probabilities: Float[np.ndarray, "candidates train classes"]

    def compute_metrics(self, labels: Labels, positive: int | None) -> Arrays:
        """Return each metric's mean over inner folds, shape (n_candidates,); NaN if one failed."""
        masks = (self.folds == np.unique(self.folds)[:, None]).astype(float)
        scores = [
            compute_metrics(labels, np.nan_to_num(p), positive, masks) for p in self.probabilities
        ]
        has_failed = np.isnan(self.probabilities).any((1, 2))
        return {
            name: np.where(has_failed, np.nan, [each[name].mean() for each in scores])
            for name in scores[0]
        }


class JobResult(NamedTuple):
    """Everything that a finished job records, except its model.

    Attributes:
        train: Indices of the training scans.
        validation: Indices of the validation scans.
        test: Indices of the test scans.
        labels: Class index or target of every scan, after any shuffling or label noise.
        probabilities: Class probabilities of the test scans, or one column of predicted targets.
        losses: Loss of each training scan at each step.
        weights: Weight of each training scan at each step; 0 if it was excluded.
        seconds: Wall-clock time of the job.
        history: The columns of history.csv.
        choices: The columns of choices.csv.
        decision_prior: The prevalence that the model's output was multiplied by, if any.
        model_prior: The class prior that the model's own output assumes. None in format 1.
        margins: Mean training score of each training scan for each class, if recorded.
        gradient_steps: Number of optimizer steps. None in format 1.
        device: The kind of device that ran the job.
        search: The validation predictions, if settings were tuned.
        compile_seconds: The part of `seconds` that JAX traced, lowered and compiled, if recorded.
    """

    train: Indices
    validation: Indices
    test: Indices
    labels: Labels
    probabilities: Float[np.ndarray, "test classes"]
    losses: Float[np.ndarray, "steps train"]
    weights: Float[np.ndarray, "steps train"]
    seconds: Float[np.ndarray, ""]
    history: Arrays
    choices: Arrays
    decision_prior: Float[np.ndarray, " classes"] | None = None
    model_prior: Float[np.ndarray, " classes"] | None = None
    margins: Float[np.ndarray, "train classes"] | None = None
    gradient_steps: int | None = None
    device: str | None = None
    search: SearchRecord | None = None
    compile_seconds: float | None = None

    @property
    def predicted(self) -> Labels:
        """The predicted class index or target of each test scan, shape (n_test,)."""
        scores = self.decision_scores
        return scores[:, 0] if is_continuous(self.labels) else scores.argmax(1)

    @property
    def decision_scores(self) -> Probabilities:
        """The model's own output, shape (n_test, n_classes). Its argmax is the predicted class."""
        if self.decision_prior is None:
            return self.probabilities
        return reweight_classes(self.probabilities, 1 / self.decision_prior)

    def to_arrays(self) -> Arrays:
        """Return the arrays of the job's file."""
        values = {key: getattr(self, name) for key, name in _STORAGE_KEYS.items()}
        values |= {f"history.{name}": column for name, column in self.history.items()}
        values |= {f"choices.{name}": value for name, value in self.choices.items()}
        values |= dict(zip(_SEARCH_KEYS, self.search or (), strict=False))
        return {key: np.asarray(value) for key, value in values.items() if value is not None}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "JobResult":
        """Invert `to_arrays`.

        Raises:
            TypeError: If a required key is absent.
        """
        values: dict = {name: arrays[key] for key, name in _STORAGE_KEYS.items() if key in arrays}
        for name in values.keys() & {"gradient_steps", "device", "compile_seconds"}:
            values[name] = values[name].item()
        history, choices = (
            {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
            for prefix in ("history.", "choices.")
        )
        if _SEARCH_KEYS[0] in arrays:
            values["search"] = SearchRecord(*(arrays[key] for key in _SEARCH_KEYS))
        return cls(history=history, choices=choices, **values)


_SEARCH_KEYS = ("search.candidates", "search.folds", "search.probabilities")
# Storage key -> field of JobResult.
_STORAGE_KEYS = {
    "train": "train",
    "validation": "validation",
    "test": "test",
    "labels": "labels",
    "probabilities": "probabilities",
    "losses": "losses",
    "weights": "weights",
    "seconds": "seconds",
    "decision_prior": "decision_prior",
    "model_prior": "model_prior",
    "margins": "margins",
    "gradient_steps": "gradient_steps",
    "device": "device",
    "compile_seconds": "compile_seconds",
}
